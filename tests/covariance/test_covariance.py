"""Standard errors and Wald tests against statsmodels, and their degenerate cases."""

import numpy as np
import polars as pl
import pytest
import statsmodels.formula.api as smf
from oracles import assert_close

import fitline as fl


def compute_standard_errors(data, formula, **options):
    return fl.fit(data, formula, **options).coefficients()["std_error"]


def compute_statsmodels_standard_errors(data, cov_type, **cov_kwds):
    model = smf.wls("y ~ zone + a", data.to_pandas(), weights=data["w"].to_numpy())
    return model.fit(cov_type=cov_type, cov_kwds=cov_kwds).bse


@pytest.mark.parametrize("se", ["HC0", "HC1", "HC2", "HC3"])
def test_heteroscedasticity_consistent_standard_errors_match_statsmodels(frame, se):
    actual = compute_standard_errors(frame, "y ~ zone + a", weights="w", se=se)
    assert_close(actual, compute_statsmodels_standard_errors(frame, se))


def test_clustered_standard_errors_match_statsmodels(frame):
    actual = compute_standard_errors(frame, "y ~ zone + a", weights="w", se=fl.Cluster("firm"))
    assert_close(actual, compute_statsmodels_standard_errors(frame, "cluster", groups=frame["firm"].to_numpy()))


def test_newey_west_standard_errors_match_statsmodels(frame):
    actual = compute_standard_errors(frame, "y ~ zone + a", weights="w", se=fl.NeweyWest(4))
    assert_close(actual, compute_statsmodels_standard_errors(frame, "HAC", maxlags=4))


def test_newey_west_sorts_rows_by_time_column(frame):
    actual = compute_standard_errors(frame, "y ~ zone + a", weights="w", se=fl.NeweyWest(4, "sold"))
    assert_close(actual, compute_statsmodels_standard_errors(frame.sort("sold"), "HAC", maxlags=4))


@pytest.mark.parametrize(
    "cluster_column",
    [pl.col("firm").cast(pl.String), pl.col("firm") / 7, pl.col("firm").cast(pl.Date), pl.col("firm") + 2**60],
    ids=["string", "float", "date", "large_integer"],
)
def test_clustered_standard_errors_are_invariant_to_cluster_dtype(frame, cluster_column):
    actual = compute_standard_errors(frame.with_columns(cluster_column), "y ~ a", se=fl.Cluster("firm"))
    expected = compute_standard_errors(frame, "y ~ a", se=fl.Cluster("firm"))
    assert_close(actual, expected)


def test_unit_leverage_row_sets_only_its_hc3_standard_error_to_nan(frame):
    data = frame.with_columns(is_first=pl.int_range(frame.height) == 0)
    actual = compute_standard_errors(data, "y ~ a + is_first", se="HC3")
    reduced_standard_errors = compute_standard_errors(data[1:], "y ~ a", se="HC3")
    assert_close(actual, [*reduced_standard_errors, np.nan])


@pytest.mark.parametrize("se", ["classical", "HC3"])
@pytest.mark.parametrize(
    ("target", "expected_p_values"),
    [(pl.lit(0.1), [np.nan, np.nan]), (2.1 * pl.col("a") + 1, [0, np.nan])],
    ids=["constant", "linear"],
)
def test_rounding_error_in_exact_fit_is_not_significant(frame, se, target, expected_p_values):
    model = fl.fit(frame.with_columns(y=target), "y ~ a + b", se=se)
    assert_close(model.coefficients()["p_value"][1:], expected_p_values, atol=1e-100)
    assert_close(model.anova()["p_value"], expected_p_values, atol=1e-100)


def test_joint_wald_test_matches_statsmodels(frame):
    formula = "y ~ zone + a + b + a:zone"
    actual = fl.fit(frame, formula).wald_test("a = 2", "zone[north] = b")
    expected = smf.ols(formula, frame.to_pandas()).fit().f_test("a = 2, zone[T.north] = b")
    assert_close(actual.f, expected.fvalue)


def test_wald_test_evaluates_linear_expressions(frame):
    actual = fl.fit(frame, "y ~ a + b").wald_test("-(a - 1) / 2 + 3 * b = b * 2 - 0.25")
    expected = smf.ols("y ~ a + b", frame.to_pandas()).fit().f_test(([[0, -0.5, 1]], [-0.75]))
    assert_close(actual.f, expected.fvalue)


def test_wald_test_rejects_nonlinear_hypothesis(frame):
    model = fl.fit(frame, "y ~ a + b")
    with pytest.raises(fl.FormulaError, match="not linear"):
        model.wald_test("a * b = 1")
