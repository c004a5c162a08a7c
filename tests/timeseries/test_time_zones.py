"""Fits and forecasts use local time, for named time zones, fixed UTC offsets and offsets in CSV files."""

import numpy as np
import pandas as pd
import pytest
from oracles import assert_close, get_estimates

import fitline as fl

pytestmark = pytest.mark.filterwarnings("ignore::fitline.FitlineWarning")

FORECAST_TIME_ZONES = ["America/New_York", "+05:30", "-03:00"]
CALENDAR_FORMULA = 'y ~ season(t, 1, period="day") + C(weekday(t))'
WEEKDAY_FORMULA = "y ~ C(weekday(t))"


def generate_hourly_data(start, row_count, time_zone):
    """Generate a series with a daily cycle in local time."""
    times = pd.date_range(start, periods=row_count, freq="h", tz=time_zone)
    noise = np.random.default_rng(0).standard_normal(row_count) / 10
    return pd.DataFrame({"t": times, "y": np.sin(times.hour * np.pi / 12) + noise})


def forecast_next_times(history):
    return fl.fit(history, "y ~ lag(y)", order="t").forecast(history, 8)["t"]


@pytest.mark.parametrize("time_zone", FORECAST_TIME_ZONES)
def test_hourly_forecast_uses_local_time(time_zone):
    data = generate_hourly_data("2021-03-05", 243, time_zone)
    history = data[:240]
    model = fl.fit(history, 'y ~ season(t, 1, period="day")', order="t")
    assert_close(model.forecast(history, 3)["prediction"], model.predict(data[240:]))


@pytest.fixture(params=FORECAST_TIME_ZONES)
def monthly_data(request):
    data = generate_hourly_data("2021-03-05", 48, request.param)
    return data.assign(t=pd.date_range("2021-01-01", periods=48, freq="MS", tz=request.param))


def test_monthly_forecast_uses_local_calendar(monthly_data):
    expected = [time.timestamp() for time in monthly_data["t"][40:]]
    actual = forecast_next_times(monthly_data[:40])
    assert actual.dt.epoch("s").to_list() == expected


def test_time_zone_is_preserved_after_reading_parquet(monthly_data, tmp_path):
    history = monthly_data[:40]
    history_path = tmp_path / "history.parquet"
    output_path = tmp_path / "output.csv"
    history.to_parquet(history_path)
    expected = [time.timestamp() for time in monthly_data["t"][40:]]
    # The order matters: after it has read Parquet, Polars accepts fixed UTC offsets that it cannot use.
    for source in (history_path, history):
        times = forecast_next_times(source)
        assert times.dt.epoch("s").to_list() == expected
        fl.fit(source, "y ~ 1").write_predictions(source, output_path)
        assert_close(pd.read_csv(output_path)["prediction"], [history["y"].mean()] * 40)
        fl.write(times.to_frame(), output_path)
        assert pd.Timestamp(pd.read_csv(output_path)["t"][0]) == monthly_data["t"][40]


@pytest.fixture(scope="module", params=["Europe/Berlin", "Australia/Sydney", "Asia/Tokyo", "Asia/Kolkata", None])
def hourly_data(request):
    return generate_hourly_data("2024-03-01", 1500, request.param)


@pytest.fixture(scope="module")
def hourly_path(hourly_data, tmp_path_factory):
    path = tmp_path_factory.mktemp("hourly") / "data.csv"
    hourly_data.to_csv(path, index=False)
    return path


@pytest.fixture(scope="module")
def data_frame_model(hourly_data):
    return fl.fit(hourly_data, CALENDAR_FORMULA, order="t")


def test_csv_estimates_match_data_frame(hourly_path, data_frame_model):
    for source in (hourly_path, fl.read(hourly_path)):
        model = fl.fit(source, CALENDAR_FORMULA, order="t")
        assert_close(get_estimates(model), get_estimates(data_frame_model))


def test_csv_forecast_matches_data_frame(hourly_data, hourly_path, data_frame_model):
    actual = fl.fit(hourly_path, CALENDAR_FORMULA, order="t").forecast(hourly_path, 30)
    expected = data_frame_model.forecast(hourly_data, 30)
    assert_close(actual.drop("t"), expected.drop("t"), rtol=1e-6)
    assert actual["t"].dt.epoch("s").equals(expected["t"].dt.epoch("s"))


def test_csv_times_match_fixed_effect_levels_of_data_frame(hourly_data, hourly_path):
    shifted_data = hourly_data.assign(y=hourly_data["y"] + 1)
    model = fl.fit(pd.concat([hourly_data, shifted_data]), "y ~ 1 | t")
    assert_close(model.predict(hourly_path), hourly_data["y"] + 0.5)


@pytest.fixture(params=["Europe/Berlin", "Europe/London", "America/New_York"])
def daily_data(request):
    """Local midnights from January to July. `y` is 101 on Mondays and 1 on other days."""
    days = pd.date_range("2024-01-01", periods=210, tz=request.param)
    return pd.DataFrame({"t": days, "y": np.where(days.day_of_week == 0, 101.0, 1.0)})


@pytest.fixture
def winter_and_summer_paths(daily_data, tmp_path):
    """Two CSV files with different UTC offsets."""
    winter_path = tmp_path / "winter.csv"
    summer_path = tmp_path / "summer.csv"
    daily_data[:63].to_csv(winter_path, index=False)
    daily_data[140:].to_csv(summer_path, index=False)
    return [winter_path, summer_path]


def test_model_fitted_in_standard_time_predicts_daylight_saving_time(daily_data, winter_and_summer_paths):
    winter_path, summer_path = winter_and_summer_paths
    model = fl.fit(winter_path, WEEKDAY_FORMULA)
    assert_close(model.predict(summer_path), daily_data["y"][140:])


def test_fit_across_utc_offsets_uses_local_weekday(daily_data, winter_and_summer_paths):
    for source in (winter_and_summer_paths, fl.read(winter_and_summer_paths)):
        model = fl.fit(source, WEEKDAY_FORMULA)
        assert_close(model.predict(daily_data), daily_data["y"])


def test_forecast_across_utc_offsets_continues_at_local_midnight(daily_data, winter_and_summer_paths):
    model = fl.fit(winter_and_summer_paths, WEEKDAY_FORMULA, order="t")
    forecast = model.forecast(winter_and_summer_paths, 7)
    assert_close(forecast["prediction"], daily_data["y"][:7])
    assert forecast["t"].dt.hour().to_list() == [0] * 7
