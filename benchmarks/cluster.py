"""Distributed fits with two workers on this machine. Each library starts with the rows in its cluster's memory."""

import logging
import pickle
import tempfile
from pathlib import Path

import dask.dataframe as dd
import numpy as np
from dask_ml.linear_model import LinearRegression as DaskLinearRegression
from distributed import Client, wait
from pyspark.ml.feature import VectorAssembler
from pyspark.ml.regression import LinearRegression as SparkLinearRegression
from pyspark.sql import SparkSession

import fitline as fl
from benchmarks import data
from benchmarks.fits import fit_with_estimator, fit_with_fitline
from benchmarks.timing import Measurement, compare_speed, measure_time, print_comparison, print_table_header

ROW_COUNT = 8_000_000
FEATURE_COUNT = 20
PARTITION_COUNT = 8
WORKER_COUNT = 2


def measure_spark(file_pattern, feature_names):
    """Return Spark MLlib's coefficients and time."""
    builder = (
        SparkSession.builder.master(f"local[{WORKER_COUNT}]")
        .config("spark.driver.memory", "8g")
        .config("spark.ui.enabled", "false")
        .config("spark.driver.host", "127.0.0.1")
        .config("spark.ui.showConsoleProgress", "false")
        .config("spark.log.level", "OFF")
    )
    with builder.getOrCreate() as session:
        assembler = VectorAssembler(inputCols=feature_names, outputCol="features")
        spark_frame = assembler.transform(session.read.parquet(file_pattern)).select("features", "y").cache()
        spark_frame.count()  # Populates the cache.
        model, seconds = measure_time(lambda: SparkLinearRegression(labelCol="y", solver="normal").fit(spark_frame))
        return Measurement(np.r_[model.intercept, model.coefficients.toArray()], seconds)


def benchmark_dask(file_pattern, feature_names):
    """Print the comparison with dask-ml, and return fitline's coefficients and time."""
    with Client(
        n_workers=WORKER_COUNT,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        silence_logs=logging.CRITICAL,
    ):
        dask_frame = dd.read_parquet(file_pattern).persist()
        X = dask_frame[feature_names].to_dask_array(lengths=True).persist()
        y = dask_frame["y"].to_dask_array(lengths=True).persist()
        wait([dask_frame, X, y])

        def run_fitline():
            return fit_with_fitline(dask_frame, "y ~ .")

        def run_dask_ml():
            return fit_with_estimator(DaskLinearRegression(penalty="l2", C=1e12, solver="newton"), X, y)

        compare_speed("Dask", run_fitline, {"dask-ml": run_dask_ml}, target_speedup=5)
        return measure_time(run_fitline)


def main():
    print_table_header(f"Distributed fits, {ROW_COUNT:,} × {FEATURE_COUNT}")
    frame = data.generate_frame(ROW_COUNT, FEATURE_COUNT)
    feature_names = data.get_feature_names(frame)
    in_memory_model = fl.fit(frame, "y ~ .")
    with tempfile.TemporaryDirectory() as directory:
        for index, partition in enumerate(frame.iter_slices(ROW_COUNT // PARTITION_COUNT)):
            partition.write_parquet(Path(directory, f"{index}.parquet"))
        file_pattern = f"{directory}/*.parquet"
        fitline_run = benchmark_dask(file_pattern, feature_names)
        spark_run = measure_spark(file_pattern, feature_names)
    np.testing.assert_allclose(fitline_run.result, list(in_memory_model.coef.values()), rtol=1e-10)
    np.testing.assert_allclose(fitline_run.result, spark_run.result, rtol=1e-5)
    peer_seconds = {"Spark MLlib": spark_run.seconds}
    print_comparison("Dask versus Spark in local mode", fitline_run.seconds, peer_seconds, target_speedup=3)
    rows_per_core_second = ROW_COUNT / fitline_run.seconds / WORKER_COUNT
    statistics_bytes = len(pickle.dumps(in_memory_model._fit.result.update_state.level_statistics))
    print(f"\n{rows_per_core_second:,.0f} rows per second per core; {statistics_bytes:,} bytes per merge.")
