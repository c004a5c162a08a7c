"""Forecasts against explicit recursion and simulation."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from oracles import assert_close
from synthetic_datasets import generate_shop_panel, simulate_ar1

import fitline as fl

pytestmark = pytest.mark.filterwarnings("ignore::fitline.FitlineWarning")

PANEL_OPTIONS = {"order": "month", "panel": "shop"}


@pytest.fixture
def shop_panel(rng):
    return generate_shop_panel(rng)


@pytest.fixture
def history(shop_panel):
    return shop_panel.filter(pl.col("month").dt.year() < 2022)


@pytest.fixture
def future(shop_panel):
    return shop_panel.filter(pl.col("month").dt.year() == 2022)


@pytest.fixture
def panel_model(history):
    return fl.fit(history, "log(y) ~ x + log(lag(y)) | shop", **PANEL_OPTIONS)


def test_panel_forecast_matches_explicit_recursion(panel_model, history, future):
    extended_history = history
    for period_rows in future.partition_by("month"):
        predictions = panel_model.predict(pl.concat([extended_history, period_rows]))
        predicted_rows = period_rows.with_columns(y=predictions[-period_rows.height :])
        extended_history = pl.concat([extended_history, predicted_rows])
    expected = extended_history[history.height :].sort("shop", "month")["y"]
    actual = panel_model.forecast(history, future.reverse())["prediction"].reverse()
    assert_close(actual, expected)


def test_forecast_preserves_order_of_future_rows(panel_model, history, future):
    reversed_future = future.reverse()
    forecast = panel_model.forecast(history, reversed_future)
    assert forecast.select("month", "shop").equals(reversed_future.select("month", "shop"))


def test_trailing_rows_with_missing_target_supply_future_inputs(panel_model, history, future):
    future_inputs = future.with_columns(y=pl.lit(None, pl.Float64))
    actual = panel_model.forecast(pl.concat([history, future_inputs]), 12)
    expected = panel_model.forecast(history, future.reverse()).reverse()
    assert_close(actual["pi_high"], expected["pi_high"])


def test_forecast_rejects_missing_future_inputs(shop_panel):
    model = fl.fit(shop_panel, "y ~ x", **PANEL_OPTIONS)
    with pytest.raises(fl.FitlineError, match="x is missing"):
        model.forecast(shop_panel, 2)


def test_forecast_rejects_future_rows_before_end_of_history(shop_panel):
    model = fl.fit(shop_panel, "y ~ x", **PANEL_OPTIONS)
    with pytest.raises(fl.FitlineError, match="after the last"):
        model.forecast(shop_panel[2:], shop_panel[:2])


def test_forecast_requires_order(shop_panel):
    model = fl.fit(shop_panel, "y ~ x")
    with pytest.raises(fl.FitlineError, match="order="):
        model.forecast(shop_panel, 2)


@pytest.mark.parametrize("formula", ["y ~ t", "y ~ t + lag(y)"])
def test_interval_coverage_with_autocorrelated_errors(rng, formula):
    t = np.arange(112)
    is_covered = []
    for _ in range(150):
        data = pl.DataFrame({"t": t, "y": 0.1 * t + simulate_ar1(rng, 112, 0.85)})
        history = data[:100]
        forecast = fl.fit(history, formula, order="t").forecast(history, 12)
        is_covered.append(data["y"][100:].is_between(forecast["pi_low"], forecast["pi_high"]))
    coverage_by_horizon = np.mean(is_covered, axis=0)
    assert coverage_by_horizon.min() > 0.86
    assert 0.9 < coverage_by_horizon.mean() < 0.99


@pytest.fixture
def duration_series(rng):
    """A series whose time column has a duration dtype."""
    return {"t": np.arange(80).astype("m8[h]"), "y": 50 + simulate_ar1(rng, 80, 0.7)}


def test_differenced_target_forecast_sums_to_level_forecast(duration_series):
    differences = fl.fit(duration_series, "diff(y) ~ lag(y)", order="t").forecast(duration_series, 5)
    levels = fl.fit(duration_series, "y ~ lag(y)", order="t").forecast(duration_series, 5)
    assert_close(duration_series["y"][-1] + differences["prediction"].cum_sum(), levels["prediction"])


def test_forecast_extends_duration_time_column(duration_series):
    forecast = fl.fit(duration_series, "y ~ lag(y)", order="t").forecast(duration_series, 5)
    assert forecast["t"].dt.total_hours().to_list() == [80, 81, 82, 83, 84]


def test_dot_excludes_column_of_differenced_target(duration_series):
    assert fl.fit(duration_series, "diff(y) ~ .", order="t").formula == "diff(y) ~ t"


def test_monthly_forecast_restores_day_of_month_after_february():
    times = [pd.Timestamp("2016-03-30") + pd.DateOffset(months=index) for index in range(60)]
    data = pd.DataFrame({"t": times, "y": np.sin(np.arange(60.0) ** 2)})
    forecast = fl.fit(data, "y ~ lag(y)", order="t").forecast(data, 3)
    assert forecast["t"].dt.day().to_list() == [30] * 3


def test_future_rows_may_differ_in_dtype_from_history(rng, tmp_path):
    times = pd.date_range("2024-01-01", periods=62, tz="Asia/Tokyo")
    groups = pd.Categorical(rng.choice(["a", "b"], 62))
    data = pd.DataFrame({"t": times, "g": groups, "y": rng.random(62) < 0.5})
    history_path = tmp_path / "history.parquet"
    future_path = tmp_path / "future.csv"
    data[:60].to_parquet(history_path)
    data[60:].to_csv(future_path, index=False)
    model = fl.fit(history_path, "y ~ lag(y) + g", order="t")
    actual = model.forecast(history_path, future_path)
    expected = model.forecast(history_path, data[60:])
    assert_close(actual["prediction"], expected["prediction"])
