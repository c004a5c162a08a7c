"""Penalties, cross-validation, subset selection and grouped fits. Libraries' folds differ, so tolerances are looser."""

import numpy as np
import polars as pl
import polars_ds as pds
from sklearn.feature_selection import SequentialFeatureSelector
from sklearn.linear_model import LassoCV, LinearRegression, Ridge
from sklearn.model_selection import cross_val_score

import fitline as fl
from benchmarks import data
from benchmarks.timing import compare_speed, print_table_header

NONZERO_COEFFICIENT_COUNT = 10
TEST_ROW_COUNT = 1000


def generate_sparse_problem(row_count, feature_count, seed=0):
    """Return standardized features X, and a target y that depends on only the first ten."""
    X, _ = data.generate_arrays(row_count, feature_count, seed)
    X = data.standardize_columns(X)
    signal = X[:, :NONZERO_COEFFICIENT_COUNT] @ np.linspace(1, 3, NONZERO_COEFFICIENT_COUNT)
    return X, signal + 2 * np.random.default_rng(seed + 1).standard_normal(row_count)


def benchmark_lasso(row_count, feature_count, *, target_speedup, tolerance):
    """Compare cross-validated lasso fits. Their test RMSEs must agree within `tolerance`."""
    X, y = generate_sparse_problem(row_count + TEST_ROW_COUNT, feature_count)
    X_train, X_test = np.split(X, [row_count])
    y_train, y_test = np.split(y, [row_count])

    def compute_test_rmse(model):
        return np.sqrt(np.mean((model.predict(X_test) - y_test) ** 2))

    compare_speed(
        f"Lasso tuned in 10 folds, {row_count:,} × {feature_count:,}",
        lambda: compute_test_rmse(fl.fit(X_train, y_train, penalty=fl.Lasso())),
        {"LassoCV": lambda: compute_test_rmse(LassoCV(cv=10).fit(X_train, y_train))},
        target_speedup=target_speedup,
        tolerance=tolerance,
    )


def benchmark_cross_validation(row_count, feature_count):
    X, y = data.generate_arrays(row_count, feature_count)
    ridge = Ridge(1e-6, solver="cholesky")
    compare_speed(
        f"10-fold cross-validation, {row_count:,} × {feature_count}",
        lambda: fl.cross_validate(X, y).mse,
        {"cross_val_score": lambda: -cross_val_score(ridge, X, y, cv=10, scoring="neg_mean_squared_error").mean()},
        target_speedup=15,
        tolerance=1e-3,
    )


def benchmark_forward_selection():
    X, y = generate_sparse_problem(20_000, 50)
    selector = SequentialFeatureSelector(LinearRegression(), n_features_to_select="auto", tol=1e-5, cv=10)
    compare_speed(
        "Forward selection, 20,000 × 50",
        lambda: fl.select(X, y, method="forward").stats.r2,
        {"SequentialFeatureSelector": lambda: fl.fit(selector.fit_transform(X, y), y).stats.r2},
        target_speedup=100,
        tolerance=1e-3,
    )


def benchmark_grouped_fits(group_count, group_size, feature_count, *, is_shuffled=False):
    """Compare one fit per group. Each library returns the coefficient of x1 in each group."""
    frame = data.generate_frame(group_count * group_size, feature_count)
    feature_names = data.get_feature_names(frame)
    frame = frame.with_columns(group=pl.int_range(pl.len()) // group_size)
    frame = frame.sample(fraction=1, shuffle=is_shuffled, seed=0)

    def run_polars_ds_estimates():
        regression = pds.lin_reg(*feature_names, target="y", add_bias=True).alias("result")
        return frame.group_by("group").agg(regression).sort("group")["result"].list.first()

    def run_polars_ds_report():
        regression = pds.lin_reg_report(*feature_names, target="y", add_bias=True).alias("result")
        report = frame.group_by("group").agg(regression).sort("group").explode("result").unnest("result")
        return report.filter(pl.col("features") == "x1")["beta"]

    workload = f"{group_count:,} groups of {group_size} × {feature_count}"
    if is_shuffled:
        workload += ", shuffled"
    compare_speed(
        workload,
        lambda: fl.fit_by(frame, "y ~ .", "group").filter(term="x1")["estimate"],
        {
            "polars-ds, estimates only": run_polars_ds_estimates,
            "polars-ds with standard errors and p-values": run_polars_ds_report,
        },
        target_speedup=2,
    )


def main():
    print_table_header("Model selection")
    benchmark_lasso(500_000, 50, target_speedup=20, tolerance=1e-3)
    benchmark_lasso(200, 5000, target_speedup=1, tolerance=0.05)
    benchmark_cross_validation(500_000, 50)
    benchmark_cross_validation(600_000, 40)
    benchmark_forward_selection()
    benchmark_grouped_fits(10_000, 100, 3)
    benchmark_grouped_fits(8_000, 150, 5, is_shuffled=True)
