"""Average marginal effects, against linear combinations of coefficients and differences of predictions."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from oracles import get_estimates
from synthetic_datasets import generate_factorial_data

import fitline as fl

pytestmark = pytest.mark.filterwarnings("ignore::fitline.FitlineWarning")

CONDITIONAL_FORMULA = 'y ~ a + zone + b:I(zone == "west") + I((a - 3) * (a > 3))'


@pytest.fixture
def factorial_data():
    return generate_factorial_data()


def test_effects_by_group_match_group_slopes(factorial_data):
    model = fl.fit(factorial_data, "y ~ x * b")
    actual = model.effects(factorial_data, by="b", step=2)
    expected = model.estimate("2 * x", "2 * (x + x:b[v])")
    assert_allclose(actual.select("effect", "ci_low"), expected.select("estimate", "ci_low"))


def test_log_target_effect_is_percent_change(factorial_data):
    model = fl.fit(factorial_data, "log(y) ~ b")
    assert_allclose(model.effects(factorial_data)["percent"], 100 * np.expm1(model.coef["b[v]"]))


def test_level_effect_reevaluates_conditions(frame):
    model = fl.fit(frame, CONDITIONAL_FORMULA)
    east_predictions = model.predict(frame.with_columns(zone=pl.lit("east")))
    west_predictions = model.predict(frame.with_columns(zone=pl.lit("west")))
    actual = model.effects(frame, step={"a": 1}).filter(column="zone", change="east → west")["effect"].item()
    assert_allclose(actual, np.mean(west_predictions - east_predictions))


def test_numeric_effect_reevaluates_conditions(frame):
    model = fl.fit(frame, CONDITIONAL_FORMULA)
    shifted_predictions = model.predict(frame.with_columns(pl.col("a") + 1))
    actual = model.effects(frame, step={"a": 1}).filter(column="a", change="+1")["effect"].item()
    assert_allclose(actual, np.mean(shifted_predictions - model.predict(frame)))


def test_effect_of_single_condition_equals_coefficient(frame):
    model = fl.fit(frame, 'y ~ I(zone == "west")')
    assert_allclose(model.effects(frame)["effect"], get_estimates(model)[1:])


@pytest.fixture
def data_with_case_variants(frame):
    return frame.with_columns(side=pl.Series(["North", "north", "SOUTH"] * 100))


def test_effects_by_group_merge_case_variants(data_with_case_variants):
    model = fl.fit(data_with_case_variants, "y ~ a")
    effects = model.effects(data_with_case_variants, by="side")
    assert effects["side"].to_list() == ["North", "SOUTH"]
    assert_allclose(effects["effect"], model.coef["a"])


def test_effects_reject_multiple_group_columns(data_with_case_variants):
    model = fl.fit(data_with_case_variants, "y ~ a")
    with pytest.raises(fl.FitlineError, match="single column name"):
        model.effects(data_with_case_variants, by=["side", "zone"])
