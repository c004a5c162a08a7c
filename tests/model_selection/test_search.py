"""Subset selection against exhaustive search, and the automatic formula search."""

import itertools

import numpy as np
import polars as pl
import pytest
from oracles import assert_close

import fitline as fl


@pytest.mark.parametrize("criterion", ["aic", "bic"])
@pytest.mark.parametrize("method", ["best", "forward", "backward", "stepwise"])
def test_search_matches_exhaustive_minimum(frame, method, criterion):
    terms = ["a", "b", "zone", "rooms", "w", "lift"]
    criterion_values = []
    for term_count in range(1, len(terms) + 1):
        for subset in itertools.combinations(terms, term_count):
            candidate = fl.fit(frame, "y ~ " + " + ".join(subset))
            criterion_values.append(getattr(candidate.stats, criterion))
    expected = min(criterion_values)
    model = fl.select(frame, "y ~ " + " + ".join(terms), method=method, criterion=criterion)
    assert_close(getattr(model.stats, criterion), expected)
    assert_close(model.selection.filter("chosen")[criterion].item(), expected)


@pytest.fixture(scope="module")
def noise_model():
    """A model selected from 40 features that are independent of the target."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((60, 40))
    y = rng.standard_normal(60)
    return fl.select(X, y, method="forward")


def test_validation_score_excludes_selection_bias(noise_model):
    assert noise_model.stats.r2 > 0
    assert noise_model.validation.r2 < 0


def test_selection_sets_p_values_to_nan(noise_model):
    assert noise_model.coefficients()["p_value"].is_nan().all()


@pytest.fixture(scope="module")
def nonlinear_model():
    """The automatic search's model of y = sin(2a) + bc + noise, where the noise has a standard deviation of 0.2."""
    rng = np.random.default_rng(0)
    a, b, c, irrelevant = rng.uniform(-2, 2, (4, 800))
    y = np.sin(2 * a) + b * c + rng.normal(0, 0.2, 800)
    return fl.select({"a": a, "b": b, "c": c, "irrelevant": irrelevant, "y": y}, "y")


def test_automatic_search_fits_nonlinearity_and_interaction(nonlinear_model):
    assert nonlinear_model.validation.rmse < 0.25


def test_automatic_search_drops_irrelevant_feature(nonlinear_model):
    assert "irrelevant" not in nonlinear_model.formula


def test_automatic_search_extrapolation_is_bounded(nonlinear_model):
    prediction = nonlinear_model.predict({"a": [20.0], "b": [20.0], "c": [20.0], "irrelevant": [0.0]})[0]
    assert abs(prediction) < 20


def test_automatic_search_keeps_predictive_rare_levels(rng):
    codes = np.arange(600) % 100
    level_effects = rng.normal(0, 5, 100)
    data = {"shop": [f"s{code}" for code in codes], "y": level_effects[codes] + rng.standard_normal(600)}
    assert fl.select(data, "y").validation.rmse < 1.5


def test_automatic_search_is_robust_to_feature_outlier(rng):
    x = rng.standard_normal(200)
    contaminated = np.r_[1e6, rng.standard_normal(199)]
    data = pl.DataFrame({"x": x, "contaminated": contaminated, "y": 3 * x + rng.standard_normal(200)})
    assert fl.select(data, "y").stats.r2 > 0.8


def test_search_without_intercept_keeps_one_term(rng):
    x, y = rng.standard_normal((2, 100))
    model = fl.select({"x": x, "y": y}, "y ~ 0 + x", method="forward", criterion="bic")
    assert fl.fit({"x": x, "y": y}, model.formula).coef == pytest.approx({"x": x @ y / (x @ x)})


@pytest.mark.parametrize("method", ["best", "forward", "backward"])
def test_search_without_intercept_can_drop_first_factor(rng, method):
    a, noise = rng.standard_normal((2, 300))
    g = rng.choice(list("pqr"), 300)
    h = rng.choice(list("uv"), 300)
    data = {"a": a, "g": g, "h": h, "y": a + 5 * (h == "u") + noise}
    model = fl.select(data, "y ~ a + g + h - 1", method=method, criterion="bic")
    assert model.formula == "y ~ a + h - 1"


def test_best_subset_selects_collinear_column_in_near_exact_fit(rng):
    a, b, d, noise = rng.standard_normal((4, 300))
    data = {"a": a, "b": b, "c": a + b, "d": d, "y": a + b + 1e-4 * noise}
    assert fl.select(data, "y ~ .", method="best", criterion="bic").formula == "y ~ c"


def test_automatic_search_adds_no_curve_to_exact_model():
    rng = np.random.default_rng(0)
    price = rng.lognormal(11, 0.4, 300)
    frame = pl.DataFrame({"price": price, "log_price": np.log(price).round(6), "y": np.log(price)})
    frame = frame.sort("price")
    with pytest.warns(fl.FitlineWarning):
        model = fl.select(frame[:-3], "y")
        predictions = model.predict(frame[-3:])
    assert "held" not in model.formula
    np.testing.assert_allclose(predictions, frame["y"][-3:], atol=1e-3)


def test_automatic_search_estimates_effects_of_repeated_periods():
    rng = np.random.default_rng(0)
    periods = np.repeat(np.arange(41), 8)
    index_values = 100 + periods + rng.normal(0, 2, 41)[periods]
    dates = np.datetime64("2000-01-01") + 91 * periods
    frame = pl.DataFrame({"date": dates, "x": rng.normal(size=len(periods)), "y": index_values})
    model = fl.select(frame[:-8], "y")
    np.testing.assert_allclose(model.predict(frame[:-8]), index_values[:-8], atol=0.1)
    np.testing.assert_allclose(model.predict(frame[-8:]), 140, atol=8)
