"""The coefficient table, fit statistics, intervals, influence measures and ANOVA against statsmodels."""

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from oracles import assert_close

import fitline as fl

# The terms are in the order of statsmodels' columns.
ADDITIVE_FORMULA = "y ~ zone + a + b"
INTERACTION_FORMULA = "y ~ zone + a + b + a:zone"


@pytest.fixture(params=[None, "w"])
def weight_column(request):
    return request.param


@pytest.fixture
def model(frame, weight_column):
    return fl.fit(frame, ADDITIVE_FORMULA, weights=weight_column)


@pytest.fixture
def expected(frame, weight_column):
    weights = frame[weight_column].to_numpy() if weight_column else 1.0
    return smf.wls(ADDITIVE_FORMULA, frame.to_pandas(), weights=weights).fit()


def test_coefficient_table_matches_statsmodels(model, expected):
    actual_table = model.coefficients().select("estimate", "std_error", "statistic", "p_value", "ci_low", "ci_high")
    expected_table = np.c_[expected.params, expected.bse, expected.tvalues, expected.pvalues, expected.conf_int()]
    assert_close(actual_table, expected_table, 1e-7)


def test_fit_statistics_match_statsmodels(model, expected):
    assert_close(model.stats.r2, expected.rsquared)
    assert_close(model.stats.adj_r2, expected.rsquared_adj)
    assert_close(model.stats.f, expected.fvalue)
    assert_close(model.stats.aic, expected.aic + 2)  # statsmodels does not count the variance as a parameter


def test_intervals_match_statsmodels(frame, model, expected):
    expected_intervals = expected.get_prediction().summary_frame().drop(columns="mean_se")
    assert_close(model.intervals(frame)[:, :5], expected_intervals)


def test_residuals_and_influence_measures_match_statsmodels(frame):
    reference_fit = smf.ols(INTERACTION_FORMULA, frame.to_pandas()).fit()
    influence = reference_fit.get_influence()
    expected_table = np.c_[
        reference_fit.fittedvalues,
        reference_fit.resid,
        influence.resid_studentized_external,
        influence.hat_matrix_diag,
        influence.cooks_distance[0],
    ]
    assert_close(fl.fit(frame, INTERACTION_FORMULA).residuals(frame), expected_table, 1e-7)


def test_type_two_anova_matches_statsmodels(frame):
    expected_table = sm.stats.anova_lm(smf.ols(INTERACTION_FORMULA, frame.to_pandas()).fit(), typ=2)
    actual_table = fl.fit(frame, INTERACTION_FORMULA).anova()
    assert_close(actual_table["f"], expected_table.loc[["zone", "a", "b", "a:zone"], "F"])


def test_unit_leverage_row_has_nan_studentized_residual_and_cooks_distance(frame):
    data = frame.with_columns(is_first=pl.int_range(frame.height) == 0)
    residuals = fl.fit(data, "y ~ a + is_first", se="HC3").residuals(data)
    assert_close(residuals[0, 2:], [[np.nan, 1, np.nan]])
