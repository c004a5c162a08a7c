"""Huber, quantile, MM and non-negative fits. fitline's times include standard errors; the peers' times need not."""

from functools import partial

import numpy as np
from sklearn.linear_model import HuberRegressor, LinearRegression

import fitline as fl
from benchmarks.r_timing import RPeer, compare_speed_with_r
from benchmarks.timing import print_table_header

LARGE_ROW_COUNT = 1_000_000
SMALL_ROW_COUNT = 100
MAX_MM_ROW_COUNT = 100_000
R_DESIGN_MATRIX = "X <- cbind(1, as.matrix(d[, -1]))"


def benchmark_estimator(name, row_count, fit_options, *, r_peers, estimators, target_speedup):
    """Compare one kind of fit on data with heavy-tailed noise. On small data, the target speedup is always 1.

    Args:
        fit_options: Keyword arguments of `fl.fit`.
        estimators: The scikit-learn peers, by name.
    """
    is_large = row_count > SMALL_ROW_COUNT
    feature_count = 10 if is_large else 3
    rng = np.random.default_rng(row_count)
    X = rng.standard_normal((row_count, feature_count))
    y = X @ np.linspace(-1, 2, feature_count) + rng.standard_t(3, row_count)
    columns = {"y": y} | {f"x{index}": column for index, column in enumerate(X.T)}

    def run_estimator(estimator):
        estimator.fit(X, y)
        return np.r_[estimator.intercept_, estimator.coef_]

    compare_speed_with_r(
        f"{name}, {row_count:,} × {feature_count}",
        lambda: list(fl.fit(X, y, **fit_options).coef.values()),
        columns,
        r_peers,
        {peer_name: partial(run_estimator, estimator) for peer_name, estimator in estimators.items()},
        target_speedup=target_speedup if is_large else 1 if r_peers else 2,
        tolerance=0.05,
    )


def benchmark_huber(row_count):
    r_peers = {"MASS::rlm": RPeer(f"library(MASS); {R_DESIGN_MATRIX}", "coef(rlm(X, d$y))")}
    estimators = {"scikit-learn": HuberRegressor()}
    benchmark_estimator("Huber", row_count, {"loss": "huber"}, r_peers=r_peers, estimators=estimators, target_speedup=8)


def benchmark_quantile(row_count, quantile):
    method = "pfn" if row_count > SMALL_ROW_COUNT else "br"
    expression = f"rq.fit(X, d$y, {quantile}, method = '{method}')$coefficients"
    r_peers = {f"quantreg {method}": RPeer(f"library(quantreg); {R_DESIGN_MATRIX}", expression)}
    options = {"loss": fl.Quantile(quantile)}
    benchmark_estimator(f"Quantile {quantile}", row_count, options, r_peers=r_peers, estimators={}, target_speedup=3)


def benchmark_mm(row_count):
    r_peers = {"robustbase::lmrob": RPeer("library(robustbase)", "coef(lmrob(y ~ ., d))")}
    benchmark_estimator("MM", row_count, {"loss": "mm"}, r_peers=r_peers, estimators={}, target_speedup=4)


def benchmark_nonnegative(row_count):
    estimators = {"scikit-learn": LinearRegression(positive=True)}
    options = {"bounds": "nonnegative"}
    benchmark_estimator("Non-negative", row_count, options, r_peers={}, estimators=estimators, target_speedup=10)


def main():
    print_table_header("Other losses, and bounds")
    for row_count in (LARGE_ROW_COUNT, SMALL_ROW_COUNT):
        benchmark_huber(row_count)
        benchmark_quantile(row_count, 0.5)
        benchmark_quantile(row_count, 0.9)
        benchmark_mm(min(row_count, MAX_MM_ROW_COUNT))
        benchmark_nonnegative(row_count)
