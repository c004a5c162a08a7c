"""Written files contain the values of their source."""

import polars as pl
import pytest

import fitline as fl


def test_lazy_table_round_trips_through_parquet(tmp_path):
    path = tmp_path / "train.parquet"
    training_table, _ = fl.split(fl.scan(fl.example("houses")), lazy=True)
    fl.write(training_table, path)
    actual = fl.fit(path, "price ~ area + zone")
    expected = fl.fit(training_table, "price ~ area + zone")
    assert actual.coef == pytest.approx(expected.coef)


@pytest.mark.filterwarnings("ignore::fitline.FitlineWarning")
def test_large_integer_round_trips_through_workbook(tmp_path):
    path = tmp_path / "ids.xlsx"
    fl.write(pl.DataFrame({"id": [2**60 + 1], "k": [1]}), path)
    assert fl.read(path)["id"].item() == 2**60 + 1
