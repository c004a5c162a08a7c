"""JIT-compiled epochs of stochastic and mini-batch gradient descent (Robbins and Monro, 1951).

Objective: minimize the mean of (xᵀ·θ − y)² / 2 over the parameters θ, for rows with features x and target y.

Each epoch:

1. Shuffles the shards, and the rows within each shard.
2. Averages the row gradients (xᵀ·θ − y)·x over each batch of `batch_size` consecutive rows.
3. Applies the heavy-ball update of `fitline.optimize.gradient_descent` after each batch.
"""

from collections.abc import Callable, Sequence

import numpy as np

from fitline.arrays import Floats, Ints
from fitline.linalg.jit import jit_compile, prefetch
from fitline.optimize.gradient_descent import EpochFunction

_PREFETCH_DISTANCE = 8  # rows
_FLOATS_PER_CACHE_LINE = 8
_BYTES_PER_FLOAT = 8


@jit_compile(fastmath={"reassoc", "contract"})
def _apply_batch_update(
    theta: Floats, velocity: Floats, gradient_sum: Floats, divisor: int, learning_rate: float, momentum: float
) -> None:
    """Take a step with the gradient `gradient_sum` / `divisor`, and reset `gradient_sum`.

    All arrays have shape (parameter_count,) and are updated in place.
    """
    row_weight = 1.0 / divisor
    for column in range(len(theta)):
        velocity[column] = momentum * velocity[column] + row_weight * gradient_sum[column]
        theta[column] -= learning_rate * velocity[column]
        gradient_sum[column] = 0.0


@jit_compile(fastmath={"reassoc", "contract"})
def _process_shard(
    rows: Floats,
    row_order: Ints,
    state: Floats,
    pending_count: int,
    batch_size: int,
    learning_rate: float,
    momentum: float,
) -> int:
    """Process `rows` in `row_order`, and return the number of rows in the incomplete last batch.

    `rows` holds the features and, last, the target, with shape (row_count, parameter_count + 1). `state` holds θ, the
    velocity and the gradient sum of the `pending_count` rows of the incomplete batch. It has shape
    (3, parameter_count) and is updated in place.
    """
    theta = state[0]
    velocity = state[1]
    gradient_sum = state[2]
    parameter_count = state.shape[1]
    for position in range(len(row_order)):
        if position + _PREFETCH_DISTANCE < len(row_order):
            row_offset = row_order[position + _PREFETCH_DISTANCE] * (parameter_count + 1)
            for column in range(0, parameter_count + _FLOATS_PER_CACHE_LINE, _FLOATS_PER_CACHE_LINE):
                prefetch(rows.ctypes.data + _BYTES_PER_FLOAT * (row_offset + column))

        row_index = row_order[position]
        prediction = 0.0
        for column in range(parameter_count):
            prediction += rows[row_index, column] * theta[column]
        prediction_error = prediction - rows[row_index, parameter_count]

        if batch_size == 1 and not momentum:
            for column in range(parameter_count):
                theta[column] -= learning_rate * prediction_error * rows[row_index, column]
            continue
        for column in range(parameter_count):
            gradient_sum[column] += prediction_error * rows[row_index, column]
        pending_count += 1
        if pending_count == batch_size:
            _apply_batch_update(theta, velocity, gradient_sum, pending_count, learning_rate, momentum)
            pending_count = 0
    return pending_count


def make_stochastic_epoch(
    shard_loaders: Sequence[Callable[[], Floats]],
    batch_size: int,
    momentum: float,
    rng: np.random.Generator,
    weight_rows_equally: bool,
) -> EpochFunction:
    """Make an epoch function that takes one step for each batch of shuffled rows.

    Each of `shard_loaders` returns a representative sample of the rows, with shape (row_count, parameter_count + 1)
    and the target in the last column. A batch may span shards, so only the last batch of an epoch can be incomplete.

    If `weight_rows_equally` is true, the gradient sum of that batch is divided by `batch_size`, not its row count.
    Every row then has the same weight, so most of the gradient noise cancels over an epoch.
    """

    def run_epoch(theta: Floats, velocity: Floats, _full_gradient: Floats, learning_rate: float) -> None:
        state = np.array([theta, velocity, np.zeros(len(theta))])
        pending_count = 0
        for shard_index in rng.permutation(len(shard_loaders)):
            rows = shard_loaders[shard_index]()
            pending_count = _process_shard(
                rows, rng.permutation(len(rows)), state, pending_count, batch_size, learning_rate, momentum
            )
        if pending_count:
            divisor = batch_size if weight_rows_equally else pending_count
            _apply_batch_update(state[0], state[1], state[2], divisor, learning_rate, momentum)
        theta[:] = state[0]
        velocity[:] = state[1]

    return run_epoch
