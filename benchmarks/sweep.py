"""Common cases that fitline was not tuned for, versus scikit-learn and statsmodels. fitline should never be slower."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import statsmodels.api as sm
import statsmodels.formula.api as smf
from sklearn.linear_model import LinearRegression

import fitline as fl
from benchmarks import data
from benchmarks.timing import compare_speed, print_table_header


def compare_r_squared(workload, source, load_peer_frame, *, weights=None, tolerance=1e-6):
    """Compare fits of y on all other columns. Each library returns R².

    Args:
        source: The data that fitline reads.
        load_peer_frame: Returns the same data as a pandas frame. It is part of the peers' time.
    """

    def load_features_and_target():
        frame = load_peer_frame()
        return frame.drop(columns="y"), frame["y"]

    def run_scikit_learn():
        X, y = load_features_and_target()
        return LinearRegression().fit(X, y, weights).score(X, y, weights)

    def run_statsmodels():
        X, y = load_features_and_target()
        return sm.WLS(y, sm.add_constant(X), 1.0 if weights is None else weights).fit().rsquared

    compare_speed(
        workload,
        lambda: fl.fit(source, "y ~ .", weights=weights).stats.r2,
        {"scikit-learn": run_scikit_learn, "statsmodels": run_statsmodels},
        target_speedup=1,
        tolerance=tolerance,
    )


def benchmark_input_formats(shape_label, frame, directory):
    pandas_frame = frame.to_pandas()
    float32_frame = pandas_frame.astype(np.float32)
    csv_path = directory / "rows.csv"
    parquet_path = directory / "rows.parquet"
    frame.write_csv(csv_path)
    frame.write_parquet(parquet_path)
    compare_r_squared(f"{shape_label}, float32", float32_frame, lambda: float32_frame, tolerance=1e-3)
    compare_r_squared(f"{shape_label}, Arrow", frame.to_arrow(), lambda: pandas_frame)
    compare_r_squared(f"{shape_label}, CSV", csv_path, lambda: pd.read_csv(csv_path))
    compare_r_squared(f"{shape_label}, Parquet", parquet_path, lambda: pd.read_parquet(parquet_path))


def benchmark_data_variants(shape_label, frame):
    pandas_frame = frame.to_pandas()
    weights = np.random.default_rng(1).uniform(0.5, 2, frame.height)
    compare_r_squared(f"{shape_label}, weights", pandas_frame, lambda: pandas_frame, weights=weights)

    incomplete_frame = data.add_missing_values(frame, ["x1", "x2"], fraction=0.03).to_pandas()
    compare_r_squared(f"{shape_label}, missing values", incomplete_frame, incomplete_frame.dropna)

    collinear_frame = frame.with_columns(x2=pl.col("x1") + 1e-5 * pl.col("x2")).to_pandas()
    compare_r_squared(f"{shape_label}, two nearly collinear columns", collinear_frame, lambda: collinear_frame)

    text_frame = data.add_categorical_columns(frame, kind=7).to_pandas()
    compare_r_squared(
        f"{shape_label}, a text column", text_frame, lambda: pd.get_dummies(text_frame, drop_first=True, dtype=float)
    )

    formula = "y ~ x1 * x2 + x3 * kind"
    compare_speed(
        f"{shape_label}, interactions",
        lambda: fl.fit(text_frame, formula).stats.r2,
        {"statsmodels": lambda: smf.ols(formula, text_frame).fit().rsquared},
        target_speedup=1,
    )


def benchmark_decimal_commas(directory):
    """Compare reading and fitting a CSV file with the time that Polars takes only to stream the standard file."""
    frame = data.generate_frame(1_000_000, 7, seed=3)
    standard_path = directory / "standard.csv"
    decimal_comma_path = directory / "decimal_comma.csv"
    frame.write_csv(standard_path, float_precision=4)
    frame.write_csv(decimal_comma_path, float_precision=4, separator=";", decimal_comma=True)

    def count_rows_with_polars():
        return sum(batch.height for batch in pl.scan_csv(standard_path).collect_batches())

    peers = {"Polars, reading only": count_rows_with_polars}
    compare_speed(
        "1,000,000 × 7, a standard CSV, with the fit",
        lambda: fl.fit(standard_path, "y ~ .").stats.n,
        peers,
        target_speedup=1,
    )
    compare_speed(
        "The same with decimal commas", lambda: fl.fit(decimal_comma_path, "y ~ .").stats.n, peers, target_speedup=0.5
    )


def main():
    print_table_header("Common cases")
    with tempfile.TemporaryDirectory() as directory:
        for row_count, feature_count in ((100, 7), (100_000, 7), (100_000, 150), (10_000_000, 4)):
            frame = data.generate_frame(row_count, feature_count, seed=row_count + feature_count)
            shape_label = f"{row_count:,} × {feature_count}"
            benchmark_input_formats(shape_label, frame, Path(directory))
            benchmark_data_variants(shape_label, frame)
        benchmark_decimal_commas(Path(directory))
