"""Estimated marginal means and their contrasts, against predictions on a grid, SciPy and statsmodels."""

import itertools

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from statsmodels.stats.multitest import multipletests
from synthetic_datasets import generate_factorial_data

import fitline as fl

pytestmark = pytest.mark.filterwarnings("ignore::fitline.FitlineWarning")


@pytest.fixture
def factorial_data():
    return generate_factorial_data()


@pytest.fixture
def log_model(factorial_data):
    return fl.fit(factorial_data, "log(y) ~ a * b + poly(x, 2) + offset(x / 9)")


@pytest.fixture
def expected_means(factorial_data, log_model):
    """The geometric mean over `b` of the predictions for each level of `a`, at the mean of `x`."""
    grid = pd.DataFrame(itertools.product("pqrs", "uv"), columns=["a", "b"])
    grid["x"] = factorial_data["x"].mean()
    log_predictions = np.log(log_model.predict(grid)).reshape(4, 2)
    return np.exp(log_predictions.mean(axis=1))


def test_means_average_predictions_over_balanced_grid(factorial_data, log_model, expected_means):
    assert_allclose(log_model.means(factorial_data, "a")["mean"], expected_means)


def test_log_target_contrasts_are_ratios_of_means(factorial_data, log_model, expected_means):
    contrasts = log_model.contrasts(factorial_data, "a", against="reference")
    assert_allclose(contrasts["estimate"], expected_means[1:] / expected_means[0])


def test_tukey_adjustment_matches_scipy(factorial_data):
    samples = [group["y"] for _, group in factorial_data.groupby("a")]
    expected = stats.tukey_hsd(*samples)
    first_indices, second_indices = np.triu_indices(4, 1)
    actual = fl.fit(factorial_data, "y ~ a").contrasts(factorial_data, "a")
    assert_allclose(actual["p_value"], expected.pvalue[second_indices, first_indices], atol=1e-7)
    assert_allclose(actual["ci_low"], expected.confidence_interval().low[second_indices, first_indices], rtol=1e-6)


@pytest.mark.parametrize("method", ["holm", "bonferroni"])
def test_p_value_adjustment_matches_statsmodels(factorial_data, method):
    model = fl.fit(factorial_data, "y ~ a")
    unadjusted_p_values = model.contrasts(factorial_data, "a", adjust="none")["p_value"].to_numpy()
    expected = multipletests(unadjusted_p_values, method=method)[1]
    assert_allclose(model.contrasts(factorial_data, "a", adjust=method)["p_value"], expected)


@pytest.mark.parametrize(("terms", "expected_mean"), [('C(g == "bb")', 5), ("C(k > 1)", 5), ("C(k > 1) + k", 10)])
def test_means_balance_categorical_condition(terms, expected_mean):
    data = pl.DataFrame({"h": ["u", "v"] * 6, "g": ["aa", "bb", "bb"] * 4, "k": [1, 4, 5] * 4, "y": [0.0, 10, 10] * 4})
    model = fl.fit(data, f"y ~ h + {terms}")
    assert_allclose(model.means(data, "h")["mean"], [expected_mean] * 2)
