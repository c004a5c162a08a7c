"""Fixed effects (absorbed) against dummy variables and an iterative solver."""

import numpy as np
import polars as pl
import pytest
from estimator_data import make_panel
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.sparse.linalg import lsqr

import fitline as fl

pytestmark = pytest.mark.filterwarnings("ignore::fitline.FitlineWarning")


def get_estimates_and_standard_errors(model, terms):
    return model.coefficients().filter(pl.col("term").is_in(terms)).select("estimate", "std_error")


def build_indicator_matrix(level_codes):
    row_count = len(level_codes)
    return sparse.csr_array((np.ones(row_count), (np.arange(row_count), level_codes)))


@pytest.fixture(scope="module")
def panel():
    return make_panel()


@pytest.fixture(scope="module")
def within_model(panel):
    return fl.fit(panel, "y ~ x | firm")


@pytest.fixture(scope="module")
def dummy_model(panel):
    return fl.fit(panel, "y ~ x + firm")


@pytest.fixture(scope="module", params=[1e-9, 1, 1e9])
def column_scale(request):
    return request.param


@pytest.fixture(scope="module")
def collinear_coef(panel, column_scale):
    """The fixed effects span `a`. With `x` they span `b`, and they span `c` except for a relative 1e-7 of `price`."""
    spanned = (pl.col("year").sqrt() + pl.col("sector").exp()) * column_scale
    data = panel.with_columns(
        a=spanned,
        b=spanned + pl.col("x") * column_scale,
        c=spanned + pl.col("price") * column_scale * 1e-7,
    )
    return fl.fit(data, "y ~ a + x + b + c | firm + year").coef


@pytest.mark.parametrize(
    "options", [{}, {"weights": "w"}, {"counts": "w"}, {"se": "HC1"}, {"se": fl.Cluster("w", "jackknife")}]
)
@pytest.mark.parametrize(("fixed_effects", "dummies"), [("firm", "firm"), ("year + firm + sector", "C(year) + firm")])
def test_fit_matches_dummy_variable_fit(panel, options, fixed_effects, dummies):
    actual = fl.fit(panel, f"y ~ x + kind | {fixed_effects}", **options)
    expected = fl.fit(panel, f"y ~ x + kind + {dummies}", **options)
    terms = ["x", "kind[b]"]
    assert_allclose(
        get_estimates_and_standard_errors(actual, terms), get_estimates_and_standard_errors(expected, terms), rtol=1e-9
    )
    assert_allclose(actual.predict(panel), expected.predict(panel), atol=1e-9)
    assert_allclose(actual.stats.r2, expected.stats.r2)
    assert_allclose(actual.stats.aic, expected.stats.aic)


def test_one_way_residuals_and_leverage_match_dummy_variable_fit(panel, within_model, dummy_model):
    assert_allclose(within_model.residuals(panel), dummy_model.residuals(panel), atol=1e-9)


def test_one_way_intervals_match_dummy_variable_fit(panel, within_model, dummy_model):
    assert_allclose(within_model.intervals(panel)[:, :5], dummy_model.intervals(panel)[:, :5])


def test_one_way_cross_validation_matches_dummy_variable_fit(panel, within_model, dummy_model):
    actual = fl.cross_validate(panel, within_model.formula, folds=4)
    expected = fl.cross_validate(panel, dummy_model.formula, folds=4)
    assert_allclose(actual.rmse, expected.rmse)


def test_one_way_marginal_effect_matches_dummy_variable_fit(panel, within_model, dummy_model):
    assert_allclose(within_model.effects(panel)[0, 2:], dummy_model.effects(panel)[0, 2:])


@pytest.mark.parametrize("has_random_levels", [True, False])
def test_high_dimensional_fit_matches_lsqr(has_random_levels):
    rng = np.random.default_rng(0)
    row_count = 20_000
    row_indices = np.arange(row_count)
    factors = {
        "a": row_indices // 10,
        "b": row_indices % 10,
        "c": rng.integers(0, 801, row_count) if has_random_levels else row_indices % 801,
    }
    x = rng.normal(size=row_count) + factors["c"] / 50
    y = x + np.sqrt(factors["c"]) + rng.normal(size=row_count)
    design_matrix = sparse.hstack([x[:, None], *map(build_indicator_matrix, factors.values())])
    expected_coef = lsqr(design_matrix, y, atol=1e-15, btol=1e-15, iter_lim=20_000)[0]
    model = fl.fit({"x": x, "y": y} | factors, "y ~ x | a + b + c")
    assert_allclose(model.coef["x"], expected_coef[0], rtol=1e-10)
    assert model.notes == []


def test_columns_collinear_with_fixed_effects_are_aliased(collinear_coef):
    assert np.isnan(collinear_coef["a"])
    assert np.isnan(collinear_coef["b"])


def test_column_nearly_collinear_with_fixed_effects_is_estimated(panel, collinear_coef, column_scale):
    expected = fl.fit(panel, "y ~ x + price | firm + year").coef["price"]
    assert_allclose(collinear_coef["c"] * column_scale * 1e-7, expected, rtol=1e-6)
