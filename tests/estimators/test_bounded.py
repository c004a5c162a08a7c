"""Least squares with bounds on the coefficients."""

import numpy as np
import polars as pl
import pytest
from estimator_data import make_heavy_tailed_data
from numpy.testing import assert_allclose
from scipy.optimize import nnls

import fitline as fl

pytestmark = pytest.mark.filterwarnings("ignore::fitline.FitlineWarning")


@pytest.fixture(scope="module")
def bounded_p_values():
    """The p-values of a fit whose lower bound on `x2` is active."""
    X, y = make_heavy_tailed_data(80)
    return fl.fit(X, y, bounds={"x2": (0, None)}).coefficients()["p_value"]


def test_nonnegative_fit_with_collinear_columns_matches_scipy():
    X, y = make_heavy_tailed_data(80)
    collinear_X = np.c_[X, -X[:, 1]]
    features = {f"x{index}": column for index, column in enumerate(collinear_X.T)}
    model = fl.fit(features | {"y": y}, "y ~ . - 1", bounds="nonnegative")
    expected_coef, _ = nnls(collinear_X, y)
    assert_allclose(model.predict(collinear_X), collinear_X @ expected_coef, atol=1e-8)


def test_active_bound_sets_p_value_to_nan(bounded_p_values):
    assert np.isnan(bounded_p_values[2])


def test_free_p_values_match_reduced_model(bounded_p_values):
    X, y = make_heavy_tailed_data(80)
    expected = fl.fit(X[:, [0, 2]], y).coefficients()["p_value"]
    assert_allclose(bounded_p_values[[0, 1, 3]], expected)


def test_prediction_intervals_cover_targets_with_collinear_columns(frame):
    data = frame.with_columns(doubled_a=2 * pl.col("a"), y=100 - pl.col("y"))
    intervals = fl.fit(data, "y ~ a + doubled_a", bounds="nonnegative", spread="varying").intervals(data)
    coverage = data["y"].is_between(intervals["pi_low"], intervals["pi_high"]).mean()
    assert 0.9 < coverage < 1


def test_constant_column_does_not_change_fit(frame):
    data = frame.with_columns(constant=pl.lit(1.0), a=-pl.col("a"))
    actual = fl.fit(data, "y ~ a + b + constant", bounds="nonnegative")
    expected = fl.fit(data, "y ~ a + b", bounds="nonnegative")
    assert actual.coef == pytest.approx(expected.coef | {"constant": 0})
    assert_allclose(actual.predict(data), expected.predict(data))
