"""Mixed models and autoregressive errors against generalized least squares with a dense covariance matrix."""

import numpy as np
import polars as pl
import pytest
import statsmodels.formula.api as smf
from oracles import assert_close, get_estimates
from scipy.optimize import minimize
from statsmodels.tsa.arima_process import arma_acf

import fitline as fl

ROW_COUNT = 150


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    g = rng.integers(0, 14, ROW_COUNT)
    h = rng.integers(0, 6, ROW_COUNT)
    x = rng.normal(size=ROW_COUNT)
    y = rng.normal(size=14)[g] + rng.normal(size=6)[h] + (1 + rng.normal(size=14)[g]) * x + rng.normal(size=ROW_COUNT)
    time = np.sort(rng.choice(200, ROW_COUNT, replace=False))
    return pl.DataFrame({"g": g, "h": h, "x": x, "y": y, "time": time, "w": rng.uniform(0.5, 2, ROW_COUNT)})


def compute_dense_reml(data, relative_covariance):
    """Return the profiled restricted log-likelihood and the coefficients of y ~ x."""
    X = np.c_[np.ones(data.height), data["x"]]
    y = data["y"].to_numpy()
    precision = np.linalg.inv(relative_covariance)
    information = X.T @ precision @ X
    coefficients = np.linalg.solve(information, X.T @ precision @ y)
    residuals = y - X @ coefficients
    df = data.height - 2
    log_determinants = np.linalg.slogdet(relative_covariance)[1] + np.linalg.slogdet(information)[1]
    return -(log_determinants + df * (1 + np.log(2 * np.pi * residuals @ precision @ residuals / df))) / 2, coefficients


def test_weighted_crossed_model_maximizes_dense_likelihood(data):
    same_g, same_h = (np.equal.outer(data[name].to_numpy(), data[name].to_numpy()) for name in "gh")

    def evaluate(scales):
        return compute_dense_reml(data, np.diag(1 / data["w"]) + scales[0] ** 2 * same_g + scales[1] ** 2 * same_h)

    optimum = minimize(lambda scales: -evaluate(scales)[0], [1, 1])
    model = fl.fit(data, "y ~ x + (1 | g) + (1 | h)", weights="w")
    assert_close(model.stats.log_likelihood, -optimum.fun, 1e-8)
    assert_close(get_estimates(model), evaluate(optimum.x)[1], 1e-4)


def test_random_slopes_match_statsmodels(data):
    expected = smf.mixedlm("y ~ x", data.to_pandas(), groups="g", re_formula="~x").fit(reml=False)
    model = fl.fit(data, "y ~ x + (x | g)", likelihood="ml")
    assert_close(model.stats.log_likelihood, expected.llf, 1e-7)
    assert_close(model.predict(data), expected.fittedvalues, atol=2e-3)


@pytest.mark.parametrize("ar_order", [1, 3])
def test_autoregression_with_missing_periods_matches_dense_likelihood(data, ar_order):
    model = fl.fit(data, "y ~ x", order="time", correlation=fl.AR(ar_order))
    time = data["time"].to_numpy()
    autocorrelations = arma_acf(np.r_[1, -np.array(model.ar_coefficients)], [1], 200)
    log_likelihood, coefficients = compute_dense_reml(data, autocorrelations[abs(time[:, None] - time)])
    assert_close(model.stats.log_likelihood, log_likelihood, 1e-8)
    assert_close(get_estimates(model), coefficients, 1e-7)


@pytest.mark.parametrize("group", [pl.lit(1), pl.int_range(pl.len())], ids=["one level", "one row in each level"])
def test_unidentifiable_grouping_is_named(data, group):
    with pytest.raises(fl.FitlineError, match="cohort"):
        fl.fit(data.with_columns(cohort=group), "y ~ x + (1 | cohort)")
