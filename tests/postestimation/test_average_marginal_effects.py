"""Average marginal effects against finite differences, coefficients and the delta method."""

import numpy as np
import polars as pl
import statsmodels.formula.api as smf
from oracles import assert_close

import fitline as fl

T_CRITICAL_VALUE = 1.96796  # the 0.975 quantile of Student's t with 298 degrees of freedom


def compute_mean_prediction(model, data, **columns):
    return model.predict(data.with_columns(**columns)).mean()


def compute_effect(model, data, change):
    return model.effects(data).filter(change=change)["effect"].item()


def test_numeric_effect_matches_finite_difference_in_target_units(frame):
    model = fl.fit(frame, "log(y) ~ log(a) * zone + lift")
    step = 1e-6
    shifted_mean = compute_mean_prediction(model, frame, a=pl.col("a") + step)
    expected = (shifted_mean - compute_mean_prediction(model, frame)) / step
    assert_close(compute_effect(model, frame, "+1"), expected, 1e-5)


def test_categorical_effect_matches_counterfactual_difference_in_target_units(frame):
    model = fl.fit(frame, "log(y) ~ log(a) * zone + lift")
    west_mean = compute_mean_prediction(model, frame, zone=pl.lit("west"))
    east_mean = compute_mean_prediction(model, frame, zone=pl.lit("east"))
    assert_close(compute_effect(model, frame, "east → west"), west_mean - east_mean, 1e-5)


def test_effects_of_additive_model_match_coefficients(frame):
    model = fl.fit(frame, "y ~ a + zone", se="HC3")
    expected = model.coefficients()[1:].select("estimate", "ci_low", "ci_high")
    assert_close(model.effects(frame)[:, 2:], expected, 1e-7)


def test_effect_interval_for_log_target_matches_delta_method(frame):
    reference_fit = smf.ols("np.log(y) ~ a", frame.to_pandas()).fit()
    predictions = np.exp(reference_fit.fittedvalues)
    slope = reference_fit.params["a"]
    intercept_derivative = slope * predictions.mean()
    slope_derivative = (predictions * (1 + slope * frame["a"].to_numpy())).mean()
    gradient = np.array([intercept_derivative, slope_derivative])
    standard_error = np.sqrt(gradient @ reference_fit.cov_params() @ gradient)
    effect = fl.fit(frame, "log(y) ~ a").effects(frame).row(0, named=True)
    assert_close(effect["ci_high"] - effect["effect"], T_CRITICAL_VALUE * standard_error, 1e-4)


def test_effect_is_defined_at_zero_for_column_that_was_positive_in_training(frame):
    model = fl.fit(frame, "y ~ a")
    assert_close(model.effects({"a": [0.0, 1.0]})["effect"], [model.coef["a"]], 1e-7)


def test_effects_omit_zero_weight_rows_at_large_target_offset(frame):
    data = frame.with_columns(y=pl.col("y") + 2.0**40, w=(pl.col("b") > 50).cast(pl.Float64))
    model = fl.fit(data, "y ~ a * b", weights="w")
    expected = model.coef["a"] + model.coef["a:b"] * data.filter(w=1)["b"].mean()
    assert_close(model.effects(data)["effect"][0], expected, 1e-8)


def test_effects_are_invariant_to_ill_conditioning_from_feature_offset(frame):
    formula = "log(y) ~ poly(b, 5) + a * zone"
    shifted_frame = frame.with_columns(pl.col("b") + 2000)
    actual = fl.fit(shifted_frame, formula).effects(shifted_frame)
    expected = fl.fit(frame, formula).effects(frame)
    assert_close(actual[:, 2:], expected[:, 2:], 1e-5)
