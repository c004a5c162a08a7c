"""No output destroys another file, and no read loses or changes a value."""

import datetime as dt
import pickle
from decimal import Decimal
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import fitline as fl

pytestmark = pytest.mark.filterwarnings("ignore::fitline.FitlineWarning")
ROWS = pl.DataFrame({"x": np.arange(12.0), "y": np.arange(12.0) ** 2})


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_wildcard_output_deletes_only_its_own_files():
    model = fl.fit(ROWS, "y ~ x")
    Path("out-202401.csv").write_text("unrelated")
    for partition_count in (3, 2):
        model.write_predictions(dd.from_pandas(ROWS.to_pandas(), npartitions=partition_count), "out-*.csv")
    assert sorted(path.name for path in Path().glob("*.csv")) == ["out-00000.csv", "out-00001.csv", "out-202401.csv"]


@pytest.mark.parametrize("file_count", [1, 2, 4])
@pytest.mark.parametrize("scan", [pl.scan_csv, dd.read_csv])
def test_output_cannot_replace_source_of_lazy_frame(scan, file_count):
    names = [f"{index}.csv" for index in range(file_count)]
    for name in names:
        ROWS.write_csv(name)
    with pytest.raises(fl.FitlineError, match="overwritten"):
        fl.fit(ROWS, "y ~ x").write_predictions(scan(names), names[-1])


@pytest.mark.parametrize(
    ("directories", "expected"),
    [(["01", "1"], ["01", "1"]), (["1", "2.5"], [1.0, 2.5]), (["3", "__HIVE_DEFAULT_PARTITION__"], [3, None])],
)
def test_hive_column_has_one_type(directories, expected):
    for value in directories:
        Path(f"code={value}").mkdir()
        ROWS.head(1).write_parquet(f"code={value}/part.parquet")
    assert fl.read("*/*.parquet")["code"].to_list() == expected


def test_read_keeps_microseconds():
    Path("rows.csv").write_text("t,y\n2020-01-01T10:00:00.000123,1\n2020-01-01T10:00:00.999999,2\n")
    assert fl.read("rows.csv")["t"].dt.microsecond().to_list() == [123, 999_999]


def test_training_null_tokens_apply_to_new_rows():
    ROWS.write_csv("rows.csv")
    model = fl.fit(fl.scan("rows.csv", gaps=["-999"]), "y ~ x")
    assert np.isnan(model.predict({"x": [1.0, -999.0]})).tolist() == [False, True]


@pytest.mark.parametrize(
    "values",
    [
        [Decimal(1), 2.0, 4, 8.0],
        [1.0, pd.NA, 3, 5],
        [pd.Timestamp("2020-01-01"), dt.datetime(2020, 1, 3), dt.date(2020, 1, 9), pd.NaT],
        pd.date_range("2020-01-01", periods=4, tz="Asia/Tokyo"),
    ],
)
def test_mixed_python_types_give_one_column(values):
    assert list(fl.fit({"x": values, "y": [1.0, 3.0, 2.0, 5.0]}, "y ~ x").coef) == ["Intercept", "x"]


def test_ordered_arrow_dictionary_keeps_level_order():
    size = pa.DictionaryArray.from_arrays([0, 1] * 6, ["small", "large"], ordered=True)
    assert "size[large]" in fl.fit(pa.table({"size": size, "y": ROWS["y"].to_numpy()}), "y ~ size").coef


def test_year_quarter_integers_are_rejected():
    quarters = [10 * year + quarter for year in (2019, 2020, 2021) for quarter in (1, 2, 3, 4)]
    with pytest.raises(fl.DataError, match="20194"):
        fl.fit(ROWS.with_columns(t=np.array(quarters)), "y ~ lag(y)", order="t")


def test_forecast_continues_business_month_ends():
    times = pd.date_range("2020-01-01", periods=14, freq="BME")
    history = pd.DataFrame({"t": times[:12], "y": np.sin(np.arange(12))})
    assert fl.fit(history, "y ~ lag(y)", order="t").forecast(history, 2)["t"].to_list() == list(times[12:])


def test_pattern_like_column_name_is_rejected():
    Path("rows.csv").write_text("^x$,y\n1,2\n2,4\n3,5\n")
    with pytest.raises(fl.DataError, match="Rename"):
        fl.read("rows.csv")


@pytest.mark.parametrize("options", [{}, {"groups": "x"}, {"order": "x"}])
def test_lazy_split_can_be_pickled(options):
    ROWS.write_csv("rows.csv")
    train, test = pickle.loads(pickle.dumps(fl.split("rows.csv", 0.25, lazy=True, **options)))
    assert (train.count(), test.count()) == (9, 3)
