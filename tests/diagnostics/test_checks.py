"""Assumption checks: test statistics, false positive rates, power, and the effect of the recommendations."""

import numpy as np
import polars as pl
import pytest
import statsmodels.formula.api as smf
from oracles import assert_close
from statsmodels.stats import diagnostic, outliers_influence, stattools
from synthetic_datasets import simulate_ar1

import fitline as fl
from benchmarks.calibration import FORMULA, VIOLATIONS, find_flagged_checks, generate_data


def test_residual_statistics_match_statsmodels(frame):
    reference = smf.ols("y ~ a + b + zone", frame.to_pandas()).fit()
    expected_reset = diagnostic.linear_reset(reference, 3, use_f=True).fvalue
    expected_breusch_pagan = diagnostic.het_breuschpagan(reference.resid, reference.model.exog)[0]
    checks = fl.fit(frame, "y ~ a + b + zone").check(frame)
    assert_close(checks["linearity"].statistic, expected_reset, rtol=1e-6)
    assert_close(checks["constant_variance"].statistic, expected_breusch_pagan)
    assert_close(checks["independence"].statistic, stattools.durbin_watson(reference.resid))
    assert_close(checks["normality"].statistic, stattools.jarque_bera(reference.resid)[0])
    assert_close(checks["influence"].statistic, reference.get_influence().cooks_distance[0].max())


def test_max_variance_inflation_factor_matches_statsmodels(frame):
    design_matrix = smf.ols("y ~ a + b + w", frame.to_pandas()).exog
    expected = max(outliers_influence.variance_inflation_factor(design_matrix, index) for index in (1, 2, 3))
    checks = fl.fit(frame, "y ~ a + b + w").check(frame)
    assert_close(checks["collinearity"].statistic, expected)


@pytest.mark.parametrize("row_count", [30, 300])
def test_false_positive_rate_is_below_8_percent(row_count):
    is_flagged = [bool(find_flagged_checks(generate_data(row_count, seed))) for seed in range(200)]
    assert np.mean(is_flagged) < 0.08


@pytest.mark.parametrize("violation", VIOLATIONS)
def test_detection_rate_is_at_least_95_percent(violation):
    is_detected = [violation in find_flagged_checks(generate_data(300, seed, violation)) for seed in range(60)]
    assert np.mean(is_detected) >= 0.95


def test_significant_but_negligible_violations_pass(rng):
    x, noise = rng.standard_normal((2, 1_000_000))
    errors = (1 + 0.01 * x) * (noise + 0.02 * np.roll(noise, 1) + 0.01 * noise**2)
    data = {"x": x, "y": x + 0.01 * x**2 + errors}
    checks = fl.fit(data, "y ~ x").check(data)
    assert {check.verdict for check in checks.values()} == {"ok"}
    assert checks["linearity"].p_value < 1e-6


@pytest.mark.parametrize("violation", ["linearity", "collinearity"])
def test_recommended_formula_passes_check(violation):
    data = generate_data(300, 0, violation)
    recommended_formula = fl.fit(data, FORMULA).check(data)[violation].formula
    checks = fl.fit(data, recommended_formula).check(data)
    assert checks[violation].verdict == "ok"


@pytest.mark.parametrize(
    ("violation", "expected_advice", "se"),
    [("constant_variance", 'se="HC3"', "HC3"), ("independence", 'fl.NeweyWest(order="t")', fl.NeweyWest(order="t"))],
)
def test_recommended_standard_errors_downgrade_failure_to_warning(violation, expected_advice, se):
    data = generate_data(600, 0, violation)
    classical_check = fl.fit(data, FORMULA, se="classical").check(data, order="t")[violation]
    assert classical_check.verdict == "fail"
    assert expected_advice in classical_check.advice
    robust_check = fl.fit(data, FORMULA, se=se).check(data, order="t")[violation]
    assert robust_check.verdict == "warn"
    assert "account for this" in robust_check.meaning


def test_recommended_log_transform_passes_normality_check(rng):
    x = rng.uniform(0, 1, 500)
    data = {"x": x, "y": np.exp(4 * x + 0.3 * rng.standard_normal(500))}
    recommended_formula = fl.fit(data, "y ~ x").check(data)["normality"].formula
    assert recommended_formula == "log(y) ~ x"
    checks = fl.fit(data, recommended_formula).check(data)
    assert checks["normality"].verdict == "ok"


def test_dropping_reported_row_passes_influence_check():
    data = generate_data(300, 0, "influence")
    checks = fl.fit(data, FORMULA).check(data)
    assert "row 1 " in checks["influence"].advice
    remaining_rows = {name: values[1:] for name, values in data.items()}
    assert "influence" not in find_flagged_checks(remaining_rows)


def test_only_inapplicable_checks_are_skipped(frame):
    checks = fl.fit(frame, "y ~ a + b", penalty=fl.Ridge(0.01)).check(frame.sort("y"))
    skipped_names = [name for name, check in checks.items() if check.verdict == "skipped"]
    assert skipped_names == ["independence", "collinearity", "influence"]


def test_nonlinearity_undetected_by_reset_reports_column_p_value(rng):
    a, b, noise = rng.standard_normal((3, 200))
    data = {"a": a, "b": b, "y": 50 * a + 0.6 * b**2 + noise}
    check = fl.fit(data, "y ~ a + b").check(data)["linearity"]
    assert check.verdict == "fail"
    assert check.p_value > 0.05
    assert "nonlinear term in b" in check.effect
    assert check.effect.endswith("the test of that column has p <0.0001.")


def test_intercept_only_model_skips_linearity_check(frame):
    data = frame.with_columns(pl.col("a").exp())
    checks = fl.fit(data, "a ~ 1").check(data)
    assert checks["linearity"].verdict == "skipped"


def test_wild_bootstrap_does_not_downgrade_autocorrelation_failure(rng):
    data = {"t": np.arange(300.0), "y": rng.standard_normal(300).cumsum()}
    model = fl.fit(data, "y ~ t", se=fl.WildBootstrap(draws=99), order="t")
    assert model.check(data)["independence"].verdict == "fail"


def test_quantile_regression_downgrades_heteroscedasticity_to_warning(rng):
    t = np.arange(300.0)
    _, noise = rng.standard_normal((2, 300))
    data = {"t": t, "y": t * noise}
    model = fl.fit(data, "y ~ t", loss=fl.Quantile(0.9))
    assert model.check(data)["constant_variance"].verdict == "warn"


@pytest.mark.filterwarnings("ignore::fitline.FitlineWarning")
def test_independence_check_recommends_lagged_target(rng):
    data = {"t": np.arange(200), "y": simulate_ar1(rng, 200, 0.8)}
    checks = fl.fit(data, "y ~ t", order="t").check(data)
    assert checks["independence"].formula == "y ~ t + lag(y)"
