"""Gradient descent on standardized features, which SGDRegressor requires."""

import numpy as np
from sklearn.linear_model import SGDRegressor

import fitline as fl
from benchmarks import data
from benchmarks.timing import compare_speed, measure_time, print_comparison, print_table_header

EXTRA_EPOCH_COUNT = 10


def measure_epoch_time(fit_for_epochs):
    """Return the marginal time of one epoch, which excludes the fixed cost of a fit."""
    long_run = measure_time(lambda: fit_for_epochs(1 + EXTRA_EPOCH_COUNT))
    short_run = measure_time(lambda: fit_for_epochs(1))
    return (long_run.seconds - short_run.seconds) / EXTRA_EPOCH_COUNT


def benchmark_stochastic_epoch(X, y):
    fitline_seconds = measure_epoch_time(
        lambda epoch_count: fl.fit(X, y, solver=fl.GradientDescent(batch_size=1, epochs=epoch_count, tolerance=0))
    )
    peer_seconds = measure_epoch_time(
        lambda epoch_count: SGDRegressor(max_iter=epoch_count, tol=None, random_state=0).fit(X, y)
    )
    print_comparison("One more stochastic epoch", fitline_seconds, {"SGDRegressor": peer_seconds}, target_speedup=2)


def print_suboptimality(X, y, fitted_peer):
    min_mse = fl.fit(X, y).evaluate(X, y).mse
    fitline_mse = fl.fit(X, y, solver=fl.GradientDescent()).evaluate(X, y).mse
    peer_mse = np.mean((fitted_peer.predict(X) - y) ** 2)
    print(
        f"\nRelative suboptimality after a default run: fitline {fitline_mse / min_mse - 1:.0e}, "
        f"SGDRegressor {peer_mse / min_mse - 1:.0e}."
    )


def main():
    X, y = data.generate_arrays(500_000, 50)
    X = data.standardize_columns(X)
    print_table_header("Gradient descent, 500,000 × 50")
    peer = SGDRegressor(random_state=0)
    compare_speed(
        "Default run",
        lambda: fl.fit(X, y, solver=fl.GradientDescent()),
        {"SGDRegressor": lambda: peer.fit(X, y)},
        target_speedup=20,
        tolerance=None,
    )
    benchmark_stochastic_epoch(X, y)
    print_suboptimality(X, y, peer)
