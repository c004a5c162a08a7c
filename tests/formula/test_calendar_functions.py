"""Calendar functions of timestamps with a time zone use the local date."""

import datetime as dt
from zoneinfo import ZoneInfo

import duckdb
import polars as pl
import pytest
from numpy.testing import assert_allclose
from oracles import get_estimates

import fitline as fl

pytestmark = pytest.mark.filterwarnings("ignore::fitline.FitlineWarning")


@pytest.fixture
def zoned_frame():
    """Timestamps at 00:30 in Berlin, which is the previous day in UTC. `y` is the local ISO weekday."""
    timestamps = [dt.datetime(2024, 1, day, 0, 30, tzinfo=ZoneInfo("Europe/Berlin")) for day in range(1, 15)]
    frame = pl.DataFrame({"t": timestamps, "y": [timestamp.isoweekday() for timestamp in timestamps]})
    return frame.with_columns(pl.col("t").dt.convert_time_zone("Europe/Berlin"))


def test_weekday_uses_local_date(zoned_frame):
    model = fl.fit(zoned_frame, "y ~ weekday(t)")
    assert_allclose(get_estimates(model), [0, 1], atol=1e-9)


def test_weekday_uses_local_date_in_sql(zoned_frame):
    query = fl.fit(zoned_frame, "y ~ weekday(t)").to_sql("zoned_frame")
    actual = duckdb.sql(query).select("prediction").fetchnumpy()["prediction"]
    assert_allclose(actual, zoned_frame["y"])
