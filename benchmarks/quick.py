"""One or two workloads for each speed target, in about five minutes."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import statsmodels.api as sm
import statsmodels.formula.api as smf
from sklearn.linear_model import LinearRegression

import fitline as fl
from benchmarks import data, edge_cases, fits, inference, levels, losses, panels
from benchmarks.timing import compare_speed, print_table_header

DENSE_SHAPES = (  # The row count, the feature count and the target speedup.
    (7_000_000, 2, 3),
    (2_500_000, 13, 3),
    (1_000_000, 32, 2),
    (700_000, 60, 2),
    (300_000, 125, 2),
    (120_000, 260, 1.5),
    (30_000, 900, 1.5),
)


def benchmark_small_arrays(row_count, feature_count):
    X, y = data.generate_arrays(row_count, feature_count)
    compare_speed(
        f"{row_count:,} × {feature_count} arrays",
        lambda: fits.fit_with_fitline(X, y),
        {"statsmodels": lambda: fits.fit_with_statsmodels(X, y)},
        target_speedup=2,
    )


def benchmark_small_formula(row_count, formula):
    frame = data.add_categorical_columns(data.generate_frame(row_count, 3), kind=5).to_pandas()
    compare_speed(
        f"{row_count:,} rows, `{formula}`",
        lambda: fl.fit(frame, formula).stats.r2,
        {"statsmodels": lambda: smf.ols(formula, frame).fit().rsquared},
        target_speedup=5,
    )


def benchmark_single_predictions():
    X, y = data.generate_arrays(1000, 5)
    row = X[:1]
    estimator = LinearRegression().fit(X, y)
    peers = {"scikit-learn, array": lambda: estimator.predict(row)}
    array_model = fl.fit(X, y)
    compare_speed("`predict` of one array row", lambda: array_model.predict(row), peers, target_speedup=5)
    frame = data.add_categorical_columns(data.generate_frame(1000, 4), kind=5)
    record = frame.drop("y").row(0, named=True)
    model = fl.fit(frame, "y ~ .")
    workload = "`predict` of one dict with a factor"
    compare_speed(workload, lambda: model.predict(record), peers, target_speedup=2, tolerance=None)


def benchmark_csv(row_count, directory, *, target_speedup):
    path = Path(directory, "rows.csv")
    data.generate_frame(row_count, 7).write_csv(path)

    def fit_with_pandas(engine):
        frame = pd.read_csv(path, engine=engine)
        return fits.fit_with_estimator(LinearRegression(), frame.drop(columns="y"), frame["y"])

    compare_speed(
        f"A CSV of {row_count:,} × 7",
        lambda: fits.fit_with_fitline(path, "y ~ ."),
        {
            "pandas (C) + scikit-learn": lambda: fit_with_pandas("c"),
            "pandas (pyarrow) + scikit-learn": lambda: fit_with_pandas("pyarrow"),
        },
        target_speedup=target_speedup,
    )


def benchmark_checks():
    X, y = data.generate_arrays(300_000, 6)
    model = fl.fit(X, y)
    result = sm.OLS(y, sm.add_constant(X)).fit()
    compare_speed(
        "The six checks, 300,000 × 6",
        lambda: model.check(X, y),
        {"statsmodels": lambda: np.array(inference.compute_statsmodels_diagnostics(result))},
        target_speedup=10,
        tolerance=None,
    )


def main():
    print_table_header("Speed targets")
    for row_count, feature_count, target_speedup in DENSE_SHAPES:
        fits.benchmark_shape(row_count, feature_count, target_speedup=target_speedup, has_slow_peers=False)
    edge_cases.benchmark_near_collinearity()
    benchmark_small_arrays(130, 5)
    benchmark_small_arrays(1000, 8)
    benchmark_small_formula(200, "y ~ x1 + x2 + kind")
    benchmark_small_formula(800, "y ~ x1 * x2 + x3 * kind")
    losses.benchmark_huber(losses.SMALL_ROW_COUNT)
    losses.benchmark_quantile(losses.SMALL_ROW_COUNT, 0.5)
    losses.benchmark_nonnegative(losses.SMALL_ROW_COUNT)
    benchmark_single_predictions()
    with tempfile.TemporaryDirectory() as directory:
        benchmark_csv(100, directory, target_speedup=1)
        benchmark_csv(1_000_000, directory, target_speedup=2)
    losses.benchmark_huber(losses.LARGE_ROW_COUNT)
    for feature_count in (1, 4):
        panels.benchmark_fixed_effects(1_000_000, feature_count, is_well_connected=True, has_text_ids=False)
    inference.benchmark_clusters(data.generate_frame(1_000_000, 10), 7000)
    benchmark_checks()
    edge_cases.benchmark_lower_bounds()
    levels.main()
