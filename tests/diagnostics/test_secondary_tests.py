"""The violations that a check's usual test misses, and the correct models that it would flag."""

import numpy as np
import pytest
from scipy.signal import lfilter

import fitline as fl

pytestmark = pytest.mark.filterwarnings("ignore::fitline.FitlineWarning")
ROW_COUNT = 600


def run_check(name, compute_target, formula="y ~ x", **options):
    x, error = np.random.default_rng(0).normal(size=(2, ROW_COUNT))
    data = {"t": np.arange(ROW_COUNT), "unit": np.arange(ROW_COUNT) // 3, "x": x, "y": compute_target(x, error)}
    return fl.fit(data, formula, **options).check(data, remedies=False)[name]


def test_symmetric_variance_is_detected():
    check = run_check("constant_variance", lambda x, error: x + (0.2 + abs(x)) * error)
    assert check.verdict in ("warn", "fail")


@pytest.mark.parametrize("loss", ["squared", "huber", fl.Quantile(0.9)])
def test_linear_mean_with_skewed_errors_passes(loss):
    assert run_check("linearity", lambda x, error: x + np.exp(error), loss=loss).verdict == "ok"


def test_periodic_mean_is_detected():
    assert run_check("linearity", lambda x, error: x + 1.5 * np.sin(6 * x) + 0.5 * error).verdict in ("warn", "fail")


def test_seasonal_autocorrelation_is_detected():
    check = run_check("independence", lambda x, error: x + error + np.roll(error, 12), order="t")
    assert check.verdict == "fail"
    assert "12 periods" in check.effect


def test_autocorrelation_with_lagged_target_is_reported_as_bias():
    check = run_check("independence", lambda _, error: lfilter([1], [1, -1, 0.25], error), "y ~ lag(y)", order="t")
    assert (check.test, check.verdict) == ("Breusch-Godfrey", "fail")
    assert "biased" in check.meaning


def test_random_walk_residuals_are_reported_as_spurious():
    assert "spurious" in run_check("independence", lambda _, error: error.cumsum(), "y ~ t", order="t").meaning


@pytest.mark.parametrize(
    ("formula", "options"),
    [("y ~ x | unit", {}), ("y ~ x + C(unit)", {}), ("y ~ x", {"loss": fl.Quantile(0.9), "order": "t"})],
)
def test_independent_errors_pass(formula, options):
    assert run_check("independence", np.add, formula, **options).verdict == "ok"
