"""Lagged terms against joins and array shifts, and inference of the time step."""

from datetime import date, datetime

import dask.dataframe
import numpy as np
import pandas as pd
import polars as pl
import pytest
from oracles import assert_close, get_estimates
from synthetic_datasets import generate_shop_panel, simulate_ar1

import fitline as fl

pytestmark = pytest.mark.filterwarnings("ignore::fitline.FitlineWarning")

PANEL_OPTIONS = {"order": "month", "panel": "shop"}


@pytest.fixture(scope="module")
def shop_panel():
    return generate_shop_panel(np.random.default_rng(0))


@pytest.fixture(scope="module")
def shuffled_panel(shop_panel):
    """A random 85% of the rows in random order, so that some lagged values are missing."""
    return shop_panel.sample(fraction=0.85, shuffle=True, seed=1)


@pytest.fixture(scope="module")
def joined_model(shuffled_panel):
    """The equivalent of `lagged_model`, with lagged columns from a self-join."""
    later_month = pl.col("month").dt.offset_by("2mo").dt.month_end()
    lagged_columns = shuffled_panel.select("shop", month=later_month, y2="y", x2="x", kind2="kind")
    data = shuffled_panel.join(lagged_columns, ["shop", "month"])
    return fl.fit(data, "y ~ log(y2) + I(x - x2) + kind2")


@pytest.fixture(scope="module", params=["frame", "files", "dask"])
def source(request, shuffled_panel, tmp_path_factory):
    if request.param == "frame":
        return shuffled_panel
    if request.param == "dask":
        return dask.dataframe.from_pandas(shuffled_panel.to_pandas(), 3)
    directory = tmp_path_factory.mktemp("partitions")
    for index, partition in enumerate(shuffled_panel.iter_slices(70)):
        partition.write_csv(directory / f"{index}.csv")
    return str(directory / "*.csv")


@pytest.fixture(scope="module")
def lagged_model(source):
    return fl.fit(source, "y ~ log(lag(y, 2)) + diff(x, 2) + lag(kind, 2)", **PANEL_OPTIONS)


def test_lags_match_self_join_in_any_row_order(lagged_model, joined_model):
    assert_close(get_estimates(lagged_model), get_estimates(joined_model))


def test_loaded_model_predicts_rows_with_lagged_values(source, lagged_model, joined_model, tmp_path):
    lagged_model.save(tmp_path / "model.json")
    predictions = fl.load(tmp_path / "model.json").predict(source)
    assert np.isfinite(predictions).sum() == joined_model.stats.n


def test_lag_formula_string_reproduces_estimates(shuffled_panel, lagged_model):
    refitted_model = fl.fit(shuffled_panel, lagged_model.formula, **PANEL_OPTIONS)
    assert_close(get_estimates(refitted_model), get_estimates(lagged_model))


@pytest.mark.parametrize(
    ("times", "expected_next_time"),
    [
        (np.round(1949 + np.arange(40) / 12, 3), pytest.approx(1949 + 40 / 12, abs=2e-3)),
        (np.arange(40) * 5 + 1700, 1900),
        (10**18 + np.arange(40), 10**18 + 40),
        (pl.date_range(date(2001, 1, 1), date(2010, 10, 1), "3mo", eager=True), date(2011, 1, 1)),
        (pl.date_range(date(2001, 1, 1), date(2003, 12, 29), "4w", eager=True), date(2004, 1, 26)),
        (pl.datetime_range(datetime(2021, 3, 1), datetime(2021, 3, 2, 15), "1h", eager=True), datetime(2021, 3, 2, 16)),
        (
            pl.datetime_range(date(2021, 3, 1), date(2021, 4, 9), "1d", time_zone="Europe/Oslo", eager=True),
            pd.Timestamp("2021-04-10", tz="Europe/Oslo"),
        ),
    ],
)
def test_time_step_is_inferred_from_spacing(rng, times, expected_next_time):
    y = simulate_ar1(rng, 40, 0.5)
    data = pl.DataFrame({"t": times, "y": y})
    model = fl.fit(data, "y ~ lag(y, 3)", order="t")
    assert_close(get_estimates(model), np.polyfit(y[:-3], y[3:], 1)[::-1])
    assert model.forecast(data, 1)["t"][0] == expected_next_time


@pytest.fixture
def trading_days(rng):
    """13 weeks from Monday to Friday."""
    days = pl.date_range(date(2024, 1, 1), date(2024, 3, 29), eager=True)
    weekdays = days.filter(days.dt.weekday() < 6)
    return pl.DataFrame({"day": weekdays, "y": simulate_ar1(rng, 65, 0.5)})


def test_weekends_cause_missing_lags_and_note(trading_days):
    model = fl.fit(trading_days, "y ~ lag(y)", order="day")
    assert model.stats.n == 52
    assert model.notes[0].startswith("Dropped 13 rows (20.0%)")
    assert 'step="row"' in model.notes[0]


def test_row_step_skips_weekends(trading_days):
    model = fl.fit(trading_days, "y ~ lag(y)", order=fl.Order("day", "row"))
    assert model.stats.n == 64
    assert model.forecast(trading_days, 1)["day"][0] == date(2024, 4, 1)


def test_lags_cross_batch_boundaries(rng):
    y = rng.standard_normal(2_100_000)
    model = fl.fit({"t": np.arange(len(y)), "y": y}, "y ~ lag(y, 7) + diff(lag(y))", order="t")
    X = np.c_[y[:-7], y[6:-1] - y[5:-2]]
    expected = get_estimates(fl.fit(X, y[7:]))
    assert_close(get_estimates(model), expected, rtol=1e-8)


@pytest.mark.parametrize(
    ("formula", "options", "expected_message"),
    [
        ("y ~ lag(y)", {}, "order="),
        ("y ~ lag(y)", {"order": "month"}, "panel="),
        ("y ~ lag(y)", {"order": "x"}, "step"),
        ("y ~ diff(y)", PANEL_OPTIONS, "target's value"),
        ("y ~ lag(y, 0)", PANEL_OPTIONS, "from 1"),
        ("y ~ lag(log(x))", PANEL_OPTIONS, "no finite value"),
        ("y ~ season(x, 2)", {}, "period="),
    ],
)
def test_invalid_time_series_term_raises(shop_panel, formula, options, expected_message):
    with pytest.raises(fl.FitlineError, match=expected_message):
        fl.fit(shop_panel, formula, **options)


def test_sql_export_rejects_lags(shop_panel):
    model = fl.fit(shop_panel, "y ~ lag(y)", **PANEL_OPTIONS)
    with pytest.raises(fl.FitlineError, match="lag"):
        model.to_sql("t")


def test_update_rejects_lags(shop_panel):
    model = fl.fit(shop_panel, "y ~ lag(y)", **PANEL_OPTIONS)
    with pytest.raises(fl.FitlineError, match="lags"):
        model.update(shop_panel)


def test_yyyymm_integer_times_are_rejected():
    data = {"t": [202311, 202312, 202401, 202402], "y": [1, 3, 2, 5]}
    with pytest.raises(fl.FitlineError, match="Convert them to dates"):
        fl.fit(data, "y ~ lag(y)", order="t")
