"""Automatic detection of seasonal terms."""

from datetime import datetime

import duckdb
import numpy as np
import polars as pl
import pytest
from oracles import assert_close

import fitline as fl

pytestmark = pytest.mark.filterwarnings("ignore::fitline.FitlineWarning")

TIMES = pl.datetime_range(datetime(2020, 1, 1), datetime(2023, 1, 1), "3h", eager=True)


@pytest.fixture(scope="module")
def noise():
    return np.random.default_rng(0).standard_normal(len(TIMES))


@pytest.fixture(scope="module")
def seasonal_data(noise):
    """A series with yearly and daily seasonality, but no weekly seasonality."""
    days = np.arange(len(TIMES)) / 8
    y = np.sin(2 * np.pi * days / 365.25) + np.cos(2 * np.pi * days) + noise
    return pl.DataFrame({"t": TIMES, "y": y})


@pytest.fixture(scope="module")
def selected_model(seasonal_data):
    return fl.select(seasonal_data, "y ~ t")


def assert_only_yearly_and_daily_terms(formula):
    assert "season(t, 1)" in formula
    assert "period=1)" in formula
    assert "period=7" not in formula


def test_automatic_formula_detects_seasonal_periods(seasonal_data):
    assert_only_yearly_and_daily_terms(fl.fit(seasonal_data, "y").formula)


def test_search_detects_seasonal_periods(selected_model):
    assert_only_yearly_and_daily_terms(selected_model.formula)


def test_sql_of_detected_terms_matches_predict(seasonal_data, selected_model):
    relation = duckdb.from_arrow(seasonal_data.to_arrow())
    actual = relation.query("d", selected_model.to_sql("d")).pl()["prediction"]
    assert_close(actual, selected_model.predict(seasonal_data), atol=1e-7)


def test_random_walk_has_no_seasonal_terms(noise):
    data = pl.DataFrame({"t": TIMES, "y": noise.cumsum()})
    assert "season" not in fl.fit(data, "y").formula


def test_independence_check_recommends_seasonal_terms(seasonal_data):
    checks = fl.fit(seasonal_data, "y ~ t").check(seasonal_data)
    assert "season(t" in checks["independence"].formula
