"""Dask worker processes on the loopback interface give the same results as a single process."""

import os

import dask.dataframe as dd
import pandas as pd
import polars as pl
import pytest
from distributed import Client
from oracles import assert_close, get_estimates

import fitline as fl
from fitline.backends.dask import DaskTable

FORMULA = "y ~ spline(a, 3) + zone"


@pytest.fixture(scope="module")
def client():
    with Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None, silence_logs=60) as client:
        yield client


@pytest.fixture
def pandas_frame(frame):
    return frame.sort("zone", descending=True).cast({"sold": pl.Datetime}).to_pandas()


@pytest.fixture
def dask_frame(client, pandas_frame):
    """The rows of `pandas_frame` in 11 partitions. Their categories differ, and the last partition is empty."""
    padding = pandas_frame[:30].assign(y=-1.0)
    padded_frame = dd.from_pandas(pd.concat([pandas_frame, padding], ignore_index=True), npartitions=11)
    return padded_frame[padded_frame["y"] > 0].astype({"zone": "category"})


class TestWithoutRowTransfer:
    """These operations must aggregate on the workers. Transferring rows to the client raises `TypeError`."""

    @pytest.fixture(autouse=True)
    def disable_row_transfer(self, monkeypatch):
        monkeypatch.setattr(DaskTable, "iter_batches", None)

    @pytest.mark.parametrize("se", ["HC3", fl.Cluster("firm"), fl.NeweyWest(3)], ids=["HC3", "cluster", "HAC"])
    def test_coefficients_match_local_fit(self, pandas_frame, dask_frame, se):
        actual = fl.fit(dask_frame, FORMULA, se=se).coefficients()
        expected = fl.fit(pandas_frame, FORMULA, se=se).coefficients()
        assert_close(actual["estimate", "std_error"], expected["estimate", "std_error"])

    def test_automatic_fit_matches_local_fit(self, pandas_frame, dask_frame):
        assert_close(get_estimates(fl.fit(dask_frame, "y")), get_estimates(fl.fit(pandas_frame, "y")))

    def test_check_statistics_match_local_checks(self, pandas_frame, dask_frame):
        model = fl.fit(pandas_frame, "y")
        actual = [finding.statistic for finding in model.check(dask_frame).values()]
        expected = [finding.statistic for finding in model.check(pandas_frame).values()]
        assert_close(actual, expected, rtol=1e-6)

    def test_selection_matches_local_selection(self, pandas_frame, dask_frame):
        actual = fl.select(dask_frame, "y", folds=3)
        expected = fl.select(pandas_frame, "y", folds=3)
        assert_close(actual.validation.rmse, expected.validation.rmse, rtol=1e-6)

    def test_grouped_fit_matches_local_fit(self, pandas_frame, dask_frame):
        actual = fl.fit_by(dask_frame, "y ~ a", "zone")
        expected = fl.fit_by(pandas_frame, "y ~ a", "zone")
        assert_close(actual["estimate"], expected["estimate"])

    def test_report_shows_row_count_and_estimates(self, pandas_frame, dask_frame, tmp_path):
        path = tmp_path / "report.html"
        fl.fit(dask_frame, "y").report(dask_frame, path)
        expected_slope = fl.fit(pandas_frame, "y").coef["a"]
        assert "300 rows used" in path.read_text()
        assert f"{expected_slope:.4g}·a" in path.read_text()


def test_lazy_predictions_match_local_predictions(pandas_frame, dask_frame):
    model = fl.fit(pandas_frame, FORMULA)
    assert_close(model.predict(dask_frame).compute(), model.predict(pandas_frame))


def test_lazy_intervals_match_local_intervals(pandas_frame, dask_frame):
    model = fl.fit(pandas_frame, FORMULA)
    assert_close(model.intervals(dask_frame).compute()["pi_low"], model.intervals(pandas_frame)["pi_low"])


def test_worker_crash_does_not_change_estimates(client, pandas_frame, tmp_path):
    log_path = tmp_path / "reads.log"  # one character for each read of the partition that contains row 150

    def exit_on_second_read(partition):
        if 150 in partition.index:
            with log_path.open("a") as log_file:
                log_file.write("x")
            if log_path.read_text() == "xx":
                os._exit(1)
        return partition

    dask_frame = dd.from_pandas(pandas_frame, npartitions=6).map_partitions(exit_on_second_read, meta=pandas_frame[:0])
    actual = fl.fit(dask_frame, "y ~ a + zone")
    expected = fl.fit(pandas_frame, "y ~ a + zone")
    assert_close(get_estimates(actual), get_estimates(expected))
    assert len(log_path.read_text()) > 2


def test_scheduler_option_reads_and_writes_on_workers(client, cli, frame, tmp_path):
    frame[:100].write_csv(tmp_path / "1.part")
    frame[100:].write_parquet(tmp_path / "2.part")
    scheduler_flags = ["--scheduler", client.scheduler.address]
    cli("fit", "*.part", FORMULA, "--save", "model.json", "--test", "0.2", *scheduler_flags)
    cli("predict", "model.json", "*.part", "-o", "out-*.parquet", *scheduler_flags)
    actual = pl.concat(pl.read_parquet(path)["prediction"] for path in sorted(tmp_path.glob("out-*")))
    training_frame, _ = fl.split(frame)
    assert_close(actual, fl.fit(training_frame, FORMULA).predict(frame))
