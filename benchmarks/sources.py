"""Fits in databases and Spark. The PostgreSQL row needs a connection string in FITLINE_POSTGRES."""

import os
import sys

import adbc_driver_postgresql.dbapi
import duckdb
import polars as pl
import polars_ds as pds
import psycopg
from pyspark.ml.feature import VectorAssembler
from pyspark.ml.regression import LinearRegression as SparkRegression
from pyspark.sql import SparkSession
from pyspark.sql.functions import randn
from sklearn.linear_model import LinearRegression

import fitline as fl
from benchmarks.timing import compare_speed, print_table_header, run_command

QUERY = "SELECT * FROM fitline_benchmark"
FEATURE_NAMES = [f"x{index}" for index in range(1, 11)]
_MEMORY_SCRIPT = """
import os, psycopg, sys, fitline as fl
fl.fit(fl.scan_sql(psycopg.connect(os.environ["FITLINE_POSTGRES"]), sys.argv[1]), "y ~ .")
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


def build_create_statement(row_count, extra_columns=""):
    features = ", ".join(f"100 + random() AS {name}" for name in FEATURE_NAMES)
    rows = f"SELECT {features}{extra_columns} FROM generate_series(1, {row_count})"
    return f"CREATE TABLE fitline_benchmark AS SELECT *, {' + '.join(FEATURE_NAMES)} + random() AS y FROM ({rows}) AS r"


def get_slopes(model):
    return [model.coef[name] for name in FEATURE_NAMES]


def benchmark_postgres(row_count, connection_string):
    def fetch_and_fit():
        with adbc_driver_postgresql.dbapi.connect(connection_string) as peer_connection:
            frame = pl.DataFrame(peer_connection.execute(QUERY).fetch_arrow_table())
        return LinearRegression().fit(frame.select(FEATURE_NAMES).to_numpy(), frame["y"].to_numpy()).coef_

    with psycopg.connect(connection_string, autocommit=True) as connection:
        connection.execute(build_create_statement(row_count))
        try:
            connection.execute("VACUUM ANALYZE fitline_benchmark")
            peak_kibibytes = int(run_command(sys.executable, "-c", _MEMORY_SCRIPT, QUERY))
            compare_speed(
                f"PostgreSQL, {row_count:,} × 10 (client peak {peak_kibibytes / 1024:.0f} MiB)",
                lambda: get_slopes(fl.fit(fl.scan_sql(connection, QUERY), "y ~ .")),
                {"ADBC + scikit-learn": fetch_and_fit},
                target_speedup=1,
            )
        finally:
            connection.execute("DROP TABLE fitline_benchmark")


def benchmark_duckdb(row_count):
    """duckreg compresses by distinct rows, which continuous columns defeat, so it is not a peer here."""
    with duckdb.connect() as connection:
        connection.execute(build_create_statement(row_count, ", 'level ' || FLOOR(8 * random()) AS zone"))

        def fetch_and_fit():
            frame = pl.DataFrame(connection.sql(QUERY).to_arrow_table()).to_dummies("zone", drop_first=True)
            return frame.select(
                pds.lin_reg(*map(pl.col, frame.drop("y").columns), target="y", add_bias=True, singular_x_tol=0.0)
            ).item()[:10]

        compare_speed(
            f"DuckDB, {row_count:,} × 10 and a factor",
            lambda: get_slopes(fl.fit(fl.scan_sql(connection, QUERY), "y ~ .")),
            {"fetching + polars-ds": fetch_and_fit},
            target_speedup=2,
            tolerance=1e-4,
        )


def benchmark_spark(row_count):
    names = [f"x{index}" for index in range(1, 21)]
    builder = SparkSession.builder.master("local[*]").config("spark.driver.memory", "8g")
    builder = builder.config("spark.ui.enabled", "false").config("spark.ui.showConsoleProgress", "false")
    with builder.config("spark.driver.host", "127.0.0.1").getOrCreate() as spark:
        frame = spark.range(row_count).select([randn(seed).alias(name) for seed, name in enumerate(names)])
        frame = frame.withColumn("y", sum(frame[name] for name in names) + randn(99)).cache()
        vectors = VectorAssembler(inputCols=names, outputCol="features").transform(frame)
        vectors = vectors.select("features", "y").cache()
        frame.count()
        vectors.count()
        compare_speed(
            f"Spark in local mode, {row_count:,} × 20, cached",
            lambda: get_slopes(fl.fit(frame, "y ~ .")),
            {"MLlib": lambda: SparkRegression(labelCol="y", solver="normal").fit(vectors).coefficients[:10]},
            target_speedup=2,
        )


def main():
    print_table_header("Databases and Spark")
    if "FITLINE_POSTGRES" in os.environ:
        benchmark_postgres(5_000_000, os.environ["FITLINE_POSTGRES"])
    benchmark_duckdb(20_000_000)
    benchmark_spark(8_000_000)
