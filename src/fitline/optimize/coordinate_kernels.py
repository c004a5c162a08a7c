"""Compiled epochs of cyclic coordinate descent (Friedman, Hastie and Tibshirani, 2010), for dense and sparse columns.

Each kernel runs one epoch for each row of `coef_history` after the first, which holds the starting coefficients, and
stores the coefficients and residuals after it. `limits` has the lower and upper bound of each coefficient, shape
(2, column_count).
"""

import numpy as np

from fitline.arrays import Floats, Ints
from fitline.linalg.jit import jit_compile

_REASSOCIATE = {"reassoc", "contract"}


@jit_compile(inline="always")
def _minimize_coordinate(
    correlation: float, curvature: float, l1_penalty: float, lower_bound: float, upper_bound: float
) -> float:
    """Minimize curvature·β² / 2 − correlation·β + l1_penalty·|β| within the bounds."""
    magnitude = abs(correlation) - l1_penalty
    minimizer = 0.0
    if magnitude > 0 and curvature > 0:
        minimizer = magnitude / curvature if correlation > 0 else -magnitude / curvature
    return min(max(minimizer, lower_bound), upper_bound)


@jit_compile(fastmath=_REASSOCIATE)
def run_dense_epochs(
    columns: Floats,
    squared_norms: Floats,
    limits: Floats,
    l1_penalty: float,
    l2_penalty: float,
    coef_history: Floats,
    residual_history: Floats,
) -> None:
    """Run epochs over explicit `columns`, shape (column_count, row_count)."""
    for epoch in range(1, len(coef_history)):
        coef = coef_history[epoch]
        residuals = residual_history[epoch]
        for row in range(len(residuals)):
            residuals[row] = residual_history[epoch - 1, row]
        for index in range(len(coef)):
            column = columns[index]
            old_value = coef_history[epoch - 1, index]
            correlation = 0.0
            for row in range(len(residuals)):
                correlation += column[row] * residuals[row]
            correlation += squared_norms[index] * old_value
            curvature = squared_norms[index] + l2_penalty
            coef[index] = _minimize_coordinate(correlation, curvature, l1_penalty, limits[0, index], limits[1, index])
            step = coef[index] - old_value
            if step != 0:
                for row in range(len(residuals)):
                    residuals[row] -= step * column[row]


@jit_compile()
def run_dense_path(
    columns: Floats,
    squared_norms: Floats,
    limits: Floats,
    penalties: Floats,
    residuals: Floats,
    step_threshold: float,
    max_epoch_count: int,
    coefs: Floats,
    epoch_counts: Ints,
) -> None:
    """Solve for each (L1, L2) pair in `penalties`, until an epoch changes the fit by at most `step_threshold`.

    Row 0 of `coefs` is the start, with `residuals`, and row i + 1 receives solution i. `epoch_counts` starts at zero
    and receives the epochs of each pair, which are at most `max_epoch_count`.
    """
    coef_history = np.empty((2, len(columns)))
    residual_history = np.empty((2, len(residuals)))
    coef_history[1] = coefs[0]
    residual_history[1] = residuals
    for index in range(len(penalties)):
        squared_step = np.inf
        while squared_step > step_threshold and epoch_counts[index] < max_epoch_count:
            for column in range(len(columns)):
                coef_history[0, column] = coef_history[1, column]
            for row in range(len(residuals)):
                residual_history[0, row] = residual_history[1, row]
            l1_penalty, l2_penalty = penalties[index, 0], penalties[index, 1]
            run_dense_epochs(columns, squared_norms, limits, l1_penalty, l2_penalty, coef_history, residual_history)
            epoch_counts[index] += 1
            squared_step = 0.0
            for column in range(len(columns)):
                squared_step += squared_norms[column] * (coef_history[1, column] - coef_history[0, column]) ** 2
        coefs[index + 1] = coef_history[1]


@jit_compile(fastmath=_REASSOCIATE)
def run_sparse_epochs(
    entries: Floats,
    row_indices: Ints,
    column_starts: Ints,
    sqrt_weights: Floats,
    offsets: Floats,
    squared_norms: Floats,
    limits: Floats,
    l1_penalty: float,
    l2_penalty: float,
    coef_history: Floats,
    residual_history: Floats,
) -> None:
    """Run epochs over the columns V − sqrt_weights·offsetsᵀ, where V is in CSC layout and `offsets` are its means or 0.

    The dense part of the residual is a multiple of `sqrt_weights`, which is tracked as one number during an epoch.
    """
    for epoch in range(1, len(coef_history)):
        coef = coef_history[epoch]
        residuals = residual_history[epoch]
        for row in range(len(residuals)):
            residuals[row] = residual_history[epoch - 1, row]
        dense_multiple = 0.0
        for index in range(len(coef)):
            start = np.uint64(column_starts[index])
            stop = np.uint64(column_starts[index + 1])
            old_value = coef_history[epoch - 1, index]
            correlation = dense_multiple * offsets[index] + squared_norms[index] * old_value
            for entry in range(start, stop):
                correlation += entries[entry] * residuals[np.uint64(row_indices[entry])]
            curvature = squared_norms[index] + l2_penalty
            coef[index] = _minimize_coordinate(correlation, curvature, l1_penalty, limits[0, index], limits[1, index])
            step = coef[index] - old_value
            if step != 0:
                for entry in range(start, stop):
                    residuals[np.uint64(row_indices[entry])] -= step * entries[entry]
                dense_multiple += step * offsets[index]
        for row in range(len(residuals)):
            residuals[row] += dense_multiple * sqrt_weights[row]
