"""Huber, MM and quantile fits against independent solvers and their optimality conditions."""

import numpy as np
import pytest
import statsmodels.api as sm
from estimator_data import HEAVY_TAILED_SLOPES, make_heavy_tailed_data
from numpy.testing import assert_allclose
from oracles import get_estimates
from scipy import sparse
from scipy.optimize import linprog

import fitline as fl
from fitline.estimators import preconditioning

pytestmark = pytest.mark.filterwarnings("ignore::fitline.FitlineWarning")


def get_estimates_and_standard_errors(model):
    return model.coefficients().select("estimate", "std_error")


def compute_mad_scale(_, residuals):
    return np.median(np.abs(residuals)) / 0.6745


def solve_quantile_linear_program(X, y, quantile):
    """Return the minimum total pinball loss. Each residual is split into its positive and negative parts."""
    design_matrix = sm.add_constant(X)
    row_count, parameter_count = design_matrix.shape
    constraints = sparse.hstack([design_matrix, sparse.eye(row_count), -sparse.eye(row_count)])
    costs = np.r_[np.zeros(parameter_count), np.repeat([quantile, 1 - quantile], row_count)]
    bounds = [(None, None)] * parameter_count + [(0, None)] * (2 * row_count)
    return linprog(costs, A_eq=constraints, b_eq=y, bounds=bounds).fun


def fit_with_outlier(loss, row_count, outlier):
    """Fit rows with an aliased column and a level of three rows, where the last target value is `outlier`."""
    x = np.random.default_rng(1).normal(size=row_count)
    levels = np.r_[["rare"] * 3, np.resize(["a", "b", "c", "d"], row_count - 3)]
    y = 2 * x + np.where(levels == "rare", 5, 0) + np.random.default_rng(2).normal(size=row_count) / 10
    y[-1] = outlier
    return fl.fit({"x": x, "doubled_x": 2 * x, "g": levels, "y": y}, "y ~ x + doubled_x + g", loss=loss)


@pytest.fixture(scope="module", params=["huber", "mm", "absolute"])
def loss(request):
    return request.param


@pytest.fixture(scope="module", params=[60, 30_000])
def models_by_outlier(request, loss):
    return {outlier: fit_with_outlier(loss, request.param, outlier) for outlier in (1e3, 1e12)}


@pytest.fixture(scope="module")
def zero_scale_model(loss):
    """A fit in which 90% of the residuals are exactly zero."""
    X, y = make_heavy_tailed_data(40_000)
    is_noisy = np.arange(len(y)) % 10 == 0
    return fl.fit(X, np.where(is_noisy, y, X @ HEAVY_TAILED_SLOPES), loss=loss)


@pytest.mark.parametrize("row_count", [40, 60_000])
def test_huber_fit_matches_statsmodels(row_count):
    X, y = make_heavy_tailed_data(row_count)
    expected = sm.RLM(y, sm.add_constant(X)).fit(scale_est=compute_mad_scale, conv="coefs", tol=1e-13, maxiter=500)
    model = fl.fit(X, y, loss="huber")
    assert_allclose(get_estimates(model), expected.params, atol=1e-7)
    assert_allclose(model.coefficients()["std_error"], expected.bse, rtol=2e-3)


@pytest.mark.parametrize(
    ("row_count", "quantile", "has_ties"), [(50, 0.3, False), (300, 0.5, True), (3000, 0.02, False), (3000, 0.7, True)]
)
def test_quantile_loss_matches_linear_program_optimum(row_count, quantile, has_ties):
    X, y = make_heavy_tailed_data(row_count)
    if has_ties:
        X = X.round()
        y = y.round()
    mean_loss = fl.fit(X, y, loss=fl.Quantile(quantile)).evaluate(X, y).quantile_loss
    assert_allclose(mean_loss * row_count, solve_quantile_linear_program(X, y, quantile), rtol=1e-9)


@pytest.mark.parametrize("quantile", [0.5, 0.97])
def test_large_quantile_fit_satisfies_subgradient_condition(quantile):
    X, y = make_heavy_tailed_data(150_000)
    design_matrix = sm.add_constant(X)
    residuals = y - fl.fit(X, y, loss=fl.Quantile(quantile)).predict(X)
    is_basic = np.abs(residuals) < 1e-10
    nonbasic_gradients = np.where(residuals[~is_basic] < 0, quantile - 1, quantile)
    subgradients = np.linalg.solve(design_matrix[is_basic].T, -design_matrix[~is_basic].T @ nonbasic_gradients)
    assert subgradients.min() >= quantile - 1
    assert subgradients.max() <= quantile


def test_streamed_fit_matches_cached_fit(monkeypatch, loss):
    X, y = make_heavy_tailed_data(50_000)
    expected = get_estimates_and_standard_errors(fl.fit(X, y, loss=loss, se="HC1"))
    monkeypatch.setattr(preconditioning, "_MAX_CACHED_ELEMENTS", 0)
    actual = get_estimates_and_standard_errors(fl.fit(X, y, loss=loss, se="HC1"))
    assert_allclose(actual, expected, rtol=1e-7)


def test_hc1_standard_error_matches_sampling_standard_deviation(loss):
    models = [fl.fit(*make_heavy_tailed_data(300, seed), loss=loss, se="HC1") for seed in range(40)]
    slopes, standard_errors = np.transpose([get_estimates_and_standard_errors(model).row(1) for model in models])
    assert 0.7 < standard_errors.mean() / slopes.std() < 1.4


def test_coefficients_are_recovered_with_rare_level_aliased_column_and_outlier(models_by_outlier):
    coef = models_by_outlier[1e12].coef
    assert_allclose([coef["x"], coef["g[rare]"]], [2, 5], atol=0.3)


def test_slope_is_invariant_to_outlier_magnitude(models_by_outlier):
    assert_allclose(models_by_outlier[1e12].coef["x"], models_by_outlier[1e3].coef["x"], rtol=1e-6)


def test_zero_scale_fit_recovers_exact_coefficients(zero_scale_model):
    assert_allclose(get_estimates(zero_scale_model), [0, *HEAVY_TAILED_SLOPES], atol=1e-9)


def test_zero_scale_fit_has_no_standard_errors(zero_scale_model):
    assert zero_scale_model.coefficients()["std_error"].is_nan().to_list() == [True] * 4
    assert "There are no standard errors" in zero_scale_model.summary()


def test_mm_summary_lists_downweighted_rows():
    data = sm.datasets.stackloss.load_pandas().data
    summary = fl.fit(data, "STACKLOSS ~ .", loss="mm").summary()
    assert "largest residual first: rows 21 and 4." in " ".join(summary.split())


def test_loss_with_penalty_raises_error(frame):
    with pytest.raises(fl.FitlineError, match="Leave out `penalty` or `loss`"):
        fl.fit(frame, "y ~ a", loss="mm", penalty=fl.Ridge())
