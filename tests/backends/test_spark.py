"""Spark frames in local mode give the results of the same rows in memory."""

import shutil

import numpy as np
import polars as pl
import pytest
from oracles import assert_close
from pyspark.sql import SparkSession
from test_invariants import ESTIMATORS, fit_estimator, fit_in_memory, get_estimates_and_standard_errors, make_data

import fitline as fl
from fitline.backends import spark as spark_backend

FORMULA = "y ~ `a.b` + zone"


@pytest.fixture(scope="module")
def spark():
    if not shutil.which("java"):
        pytest.skip("java is not on the PATH")
    builder = SparkSession.builder.master("local[2]").config("spark.ui.enabled", "false")
    builder = builder.config("spark.driver.host", "127.0.0.1").config("spark.sql.session.timeZone", "Europe/Berlin")
    with builder.config("spark.sql.shuffle.partitions", "2").getOrCreate() as session:
        yield session


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    x = rng.normal(size=300)
    columns = {"a.b": x, "zone": rng.choice(["o'k", "a\\b", "${x}"], 300), "firm": rng.integers(0, 20, 300)}
    time = pl.Series(rng.integers(1.6e15, 1.7e15, 300)).cast(pl.Datetime("us", "Europe/Berlin"))
    return pl.DataFrame(columns | {"time": time, "y": x + rng.normal(size=300)})


@pytest.fixture(scope="module")
def frame(spark, data):
    return spark.createDataFrame(data.to_arrow())


@pytest.mark.parametrize("options", [{"se": fl.Cluster("firm")}, {"loss": "huber"}], ids=["cluster", "huber"])
def test_fit_is_independent_of_partitioning(frame, data, options):
    actual = fl.fit(frame.repartition(3), FORMULA, **options).coefficients()
    expected = fl.fit(data, FORMULA, **options).coefficients()
    assert_close(actual["estimate", "std_error"], expected["estimate", "std_error"], 1e-6)


@pytest.mark.parametrize("estimator_name", ESTIMATORS)
def test_every_estimator_matches_memory(spark, estimator_name):
    model = fit_estimator(estimator_name, spark.createDataFrame(make_data().to_arrow()))
    assert_close(
        get_estimates_and_standard_errors(model), get_estimates_and_standard_errors(fit_in_memory(estimator_name)), 1e-6
    )


def test_tree_reduction_merges_every_partition(frame, data, monkeypatch):
    monkeypatch.setattr(spark_backend, "_MERGE_FAN_IN", 3)
    assert fl.fit(frame.repartition(5), FORMULA).summary() == fl.fit(data, FORMULA).summary()


def test_checks_and_cross_validation_match_memory(frame, data):
    model = fl.fit(data, FORMULA)
    assert model.check(frame, remedies=False).line() == model.check(data, remedies=False).line()
    assert_close(fl.cross_validate(frame, FORMULA).rmse, fl.cross_validate(data, FORMULA).rmse)


def test_executor_error_keeps_its_type(frame):
    with pytest.raises(fl.DataError, match="has no finite value"):
        fl.fit(frame, "y ~ log(`a.b`)")


def test_predictions_and_sql_match_predict(spark, frame, data):
    model = fl.fit(data, "y ~ spline(`a.b`, 3) + zone + time + season(time, 1) + C(weekday(time)) | firm")
    scored = model.add_predictions(frame, level=0.9).toArrow()
    assert_close(scored["pi_high"], model.intervals(data, 0.9)["pi_high"])
    frame.createOrReplaceTempView("data")
    rows = pl.DataFrame(spark.sql(model.to_sql("data", dialect="spark")).toArrow())
    assert_close(rows["prediction"], model.predict(rows), atol=1e-7)
