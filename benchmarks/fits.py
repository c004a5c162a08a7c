"""Least-squares fits of in-memory data. Each peer's input is converted to its preferred format before timing starts."""

from functools import partial

import numpy as np
import polars_ds as pds
import statsmodels.api as sm
from glum import GeneralizedLinearRegressor
from sklearn.linear_model import LinearRegression
from sklearnex.linear_model import LinearRegression as IntelexLinearRegression

import fitline as fl
from benchmarks import data
from benchmarks.timing import compare_speed, print_table_header

# Each `fit_with_*` function returns the coefficients with the intercept first.


def fit_with_fitline(*arguments):
    return list(fl.fit(*arguments).coef.values())


def fit_with_estimator(estimator, X, y):
    """Fit an estimator that has the scikit-learn interface."""
    estimator.fit(X, y)
    return np.r_[estimator.intercept_, estimator.coef_]


def fit_with_statsmodels(X, y):
    return sm.OLS(y, sm.add_constant(X)).fit().params


def fit_with_polars_ds(frame):
    regression = pds.lin_reg(*data.get_feature_names(frame), target="y", add_bias=True, singular_x_tol=0.0)
    return np.roll(frame.select(regression).item().to_numpy(), 1)


def benchmark_shape(row_count, feature_count, *, target_speedup, input_formats=("C array",), has_slow_peers=True):
    frame = data.generate_frame(row_count, feature_count)
    y = frame["y"].to_numpy()
    pandas_frame = frame.to_pandas()
    c_array = frame.drop("y").to_numpy(order="c")
    fortran_array = frame.drop("y").to_numpy()

    def benchmark_input_format(input_format):
        if input_format == "pandas":
            X = pandas_frame.drop(columns="y")
            run_fitline = partial(fit_with_fitline, pandas_frame, "y ~ .")
        elif input_format == "Polars":
            X = fortran_array
            run_fitline = partial(fit_with_fitline, frame, "y ~ .")
        else:
            X = c_array if input_format == "C array" else fortran_array
            run_fitline = partial(fit_with_fitline, X, y)
        peers = {
            "intelex": lambda: fit_with_estimator(IntelexLinearRegression(), X, y),
            "polars-ds": lambda: fit_with_polars_ds(frame),
        }
        if input_format == "C array" and has_slow_peers:
            peers["scikit-learn"] = lambda: fit_with_estimator(LinearRegression(), X, y)
            peers["statsmodels"] = lambda: fit_with_statsmodels(X, y)
        workload = f"{row_count:,} × {feature_count:,}, {input_format}"
        compare_speed(workload, run_fitline, peers, target_speedup=target_speedup)

    for input_format in input_formats:
        benchmark_input_format(input_format)


def benchmark_categorical_features():
    frame = data.add_categorical_columns(data.generate_frame(1_000_000, 5), a=100, b=20)
    frame = frame.to_pandas().astype({"a": "category", "b": "category"})
    glum_estimator = GeneralizedLinearRegressor(family="normal", alpha=0, drop_first=True)
    X = frame.drop(columns="y")
    compare_speed(
        "1,000,000 × 5 and factors of 100 and 20 levels",
        lambda: fit_with_fitline(frame, "y ~ ."),
        {"glum": lambda: fit_with_estimator(glum_estimator, X, frame["y"])},
        target_speedup=4,
    )


def benchmark_small_fits():
    datasets = [data.generate_arrays(100, 3, seed) for seed in range(100)]
    compare_speed(
        "100 × 3, a hundred times",
        lambda: [fit_with_fitline(X, y) for X, y in datasets],
        {"statsmodels": lambda: [fit_with_statsmodels(X, y) for X, y in datasets]},
        target_speedup=1,
    )
    compare_speed(
        "The same, with standard errors and p-values",
        lambda: [fl.fit(X, y).coefficients()["p_value"] for X, y in datasets],
        {"statsmodels": lambda: [sm.OLS(y, sm.add_constant(X)).fit().pvalues for X, y in datasets]},
        target_speedup=1,
    )


def main():
    print_table_header("Least-squares fits")
    all_formats = ("C array", "Fortran array", "Polars", "pandas")
    for row_count, feature_count in ((10_000_000, 1), (4_000_000, 10), (2_000_000, 20)):
        benchmark_shape(row_count, feature_count, target_speedup=3, input_formats=all_formats)
    benchmark_shape(1_000_000, 50, target_speedup=2)
    benchmark_shape(400_000, 100, target_speedup=2)
    benchmark_shape(200_000, 200, target_speedup=1.5)
    benchmark_shape(60_000, 500, target_speedup=1.5)
    benchmark_shape(20_000, 2000, target_speedup=1)
    benchmark_categorical_features()
    benchmark_small_fits()
