"""Type III tests and comparisons of nested models."""

import polars as pl
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from statsmodels.stats.anova import anova_lm
from synthetic_datasets import generate_factorial_data

import fitline as fl

pytestmark = pytest.mark.filterwarnings("ignore::fitline.FitlineWarning")


@pytest.fixture
def factorial_data():
    return generate_factorial_data()


def compare_formulas(data, reduced_formula, full_formula):
    """Return the full model's row of the ANOVA table, as a dictionary."""
    reduced_model = fl.fit(data, reduced_formula)
    full_model = fl.fit(data, full_formula)
    return fl.anova(reduced_model, full_model).row(1, named=True)


def test_type_3_matches_statsmodels_with_sum_coding(factorial_data):
    reference = smf.ols("y ~ C(a, Sum) * C(b, Sum) * x", factorial_data).fit()
    expected = anova_lm(reference, typ=3)["F"].drop(["Intercept", "Residual"])
    actual = fl.fit(factorial_data, "y ~ a * b * x").anova(3)["f"]
    assert_allclose(sorted(actual), sorted(expected))


@pytest.mark.parametrize("indicator", ["lift", "stairs", "I(lift > 0)"])
def test_type_3_is_invariant_to_indicator_coding(frame, indicator):
    data = frame.with_columns(stairs=~pl.col("lift"))
    expected = fl.fit(data, "y ~ zone * C(lift)").anova(type=3)["f"]
    actual = fl.fit(data, f"y ~ zone * {indicator}").anova(type=3)["f"]
    assert_allclose(actual, expected)


def test_robust_model_comparison_matches_wald_test(factorial_data):
    reduced_model = fl.fit(factorial_data, "y ~ x", se="HC1")
    full_model = fl.fit(factorial_data, "y ~ x + z", se="HC1")
    assert_allclose(fl.anova(reduced_model, full_model)["f"][1], full_model.wald_test("z = 0").f)


def test_comparison_rejects_disjoint_terms(factorial_data):
    first_model = fl.fit(factorial_data, "y ~ b")
    second_model = fl.fit(factorial_data, "y ~ x + z", se="HC1")
    with pytest.raises(fl.FitlineError, match="nested"):
        fl.anova(first_model, second_model)


@pytest.mark.parametrize(
    ("reduced_formula", "full_formula"),
    [
        pytest.param("y ~ a | zone", "y ~ a + b + w + lift", id="no_fixed_effects"),
        pytest.param("y ~ a | zone", "y ~ a + b | rooms", id="different_fixed_effects"),
        pytest.param("y ~ a", "y ~ a + b + lift - 1", id="no_intercept"),
    ],
)
def test_comparison_rejects_non_nested_models(frame, reduced_formula, full_formula):
    with pytest.raises(fl.FitlineError, match="not strictly nested"):
        compare_formulas(frame, reduced_formula, full_formula)


def test_comparison_treats_fixed_effects_as_dummy_variables(frame):
    actual = compare_formulas(frame, "y ~ a | zone", "y ~ a + b | zone")
    expected = compare_formulas(frame, "y ~ a | zone", "y ~ a + b + zone")
    assert_allclose(actual["f"], expected["f"])


def test_comparison_is_invariant_to_target_scale(frame):
    scaled_data = frame.with_columns(pl.col("y") * 1e160)
    actual = compare_formulas(scaled_data, "y ~ a", "y ~ a + b")
    expected = compare_formulas(frame, "y ~ a", "y ~ a + b")
    assert_allclose(actual["f"], expected["f"])


@pytest.mark.parametrize(
    ("reduced_formula", "full_formula", "expected_df"),
    [("y ~ a | lift", "y ~ a + lift + b", 1), ("y ~ a", "y ~ a + zone - 1", 2)],
)
def test_comparison_df_accounts_for_indicators_and_intercept(frame, reduced_formula, full_formula, expected_df):
    assert compare_formulas(frame, reduced_formula, full_formula)["df"] == expected_df
