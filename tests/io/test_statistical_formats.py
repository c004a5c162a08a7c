"""Stata, SPSS and SAS files, JSON arrays and Parquet directories."""

import sys
from datetime import date

import pandas as pd
import polars as pl
import pyreadstat
import pytest

import fitline as fl

FRAME = pd.DataFrame({"dose": [1.0, 2, 3, 9], "age": [20.0, 90, 41, 35], "day": [date(2020, 1, 31)] * 4})
VALUE_LABELS = {"dose": {1: "low", 2: "mid", 3: "high", 9: "Refused"}, "age": {90: "90 or older"}}


def write_survey(path):
    options = {"variable_value_labels": VALUE_LABELS, "column_labels": {"dose": "Daily dose"}}
    pyreadstat.write_sav(FRAME, path, missing_ranges={"dose": [9]}, **options)
    return path


def test_labels_missing_codes_and_dates_are_applied(tmp_path):
    path = write_survey(tmp_path / "survey.sav")
    frame = fl.read(path)
    assert frame.row(0) == ("low", 20, date(2020, 1, 31))
    assert frame.row(3)[0] is None
    assert frame["dose"].dtype == pl.Enum(["low", "mid", "high"])
    assert fl.describe(path).columns["label"].to_list() == ["Daily dose", None, None]
    assert "Kept the codes of `age`" in fl.describe(path).notes[0]


@pytest.mark.parametrize("write", [pyreadstat.write_dta, pyreadstat.write_xport])
def test_other_formats_are_detected_by_content(tmp_path, write):
    write(FRAME, tmp_path / "data")
    assert fl.read(tmp_path / "data").row(1) == (2, 90, date(2020, 1, 31))


def test_truncated_file_is_a_data_error(tmp_path):
    path = write_survey(tmp_path / "survey.sav")
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(fl.DataError, match="Cannot read"):
        fl.read(path)


def test_missing_extra_gives_install_command(tmp_path, monkeypatch):
    path = write_survey(tmp_path / "survey.sav")
    monkeypatch.setitem(sys.modules, "pyreadstat", None)
    with pytest.raises(fl.FitlineError, match=r"pip install '.\[readstat\]'"):
        fl.read(path)


def test_directory_with_a_transaction_log_is_rejected(tmp_path):
    FRAME.to_parquet(tmp_path / "part-0.parquet")
    assert fl.read(tmp_path).height == 4
    (tmp_path / "_delta_log").mkdir()
    with pytest.raises(fl.DataError, match="deleted rows"):
        fl.read(tmp_path)
