"""Every type of data source gives the same fit, and pandas inputs must have equal indexes."""

import duckdb
import pandas as pd
import pytest
from oracles import assert_close, get_estimates

import fitline as fl

FORMULA = "y ~ a + zone + lift + C(rooms) + sold + C(month(sold))"
CONVERTERS = {
    "pandas": lambda frame: frame.to_pandas(),
    "Arrow table": lambda frame: frame.to_arrow(),
    "lazy frame": lambda frame: frame.lazy(),
    "dictionary": lambda frame: frame.to_dict(as_series=False),
    "Arrow stream": lambda frame: duckdb.from_arrow(frame.to_arrow()).to_arrow_reader(50),
}


@pytest.mark.parametrize("source_type", CONVERTERS)
def test_source_type_does_not_change_estimates(frame, source_type):
    source = CONVERTERS[source_type](frame)
    actual = fl.fit(source, FORMULA, se="HC3")
    assert_close(get_estimates(actual), get_estimates(fl.fit(frame, FORMULA)))


def test_glob_concatenates_files_of_different_formats(frame, tmp_path):
    frame[:100].write_csv(tmp_path / "1.part")
    frame[100:].select(reversed(frame.columns)).write_parquet(tmp_path / "2.part")
    frame.clear().write_ipc(tmp_path / "3.part")
    actual = fl.fit(tmp_path / "*.part", FORMULA, se="HC3")
    assert_close(get_estimates(actual), get_estimates(fl.fit(frame, FORMULA)))


def test_target_with_reordered_index_is_rejected(frame):
    pandas_frame = frame.to_pandas()
    with pytest.raises(fl.DataError, match="different order"):
        fl.fit(pandas_frame[["a"]], pandas_frame["y"].sort_values())


def test_weights_with_reordered_index_are_rejected(frame):
    pandas_frame = frame.to_pandas()
    with pytest.raises(fl.DataError, match="different order"):
        fl.fit(pandas_frame, "y ~ a", weights=pandas_frame["w"].sort_values())


def test_series_with_different_indexes_are_rejected():
    series = pd.Series([1.0, 2, 4], index=[0, 1, 2])
    with pytest.raises(fl.DataError, match="index"):
        fl.fit({"x": series, "y": series[::-1]}, "y ~ x")
