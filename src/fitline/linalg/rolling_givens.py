"""Weighted least squares on every rolling window, by square-root-free Givens rotations (Gentleman, 1973; Miller, 1992).

The rows are split into blocks of the window's length, so a window is a suffix of one block and a prefix of the next.
Factorizations are only updated and never downdated, so a row outside the window contributes no rounding error.

Several blocks are processed at once, one per SIMD lane; the lane is the last axis of every work array. The indices
i, j and k denote columns, of which the target is the last. These arrays are passed between the kernels:

    factor    (column_count, column_count, lane_count)  The Gram matrix as RᵀDR: D on the diagonal, and the unit upper
                                                        triangular R above it.
    inverse   (column_count, column_count, lane_count)  The inverse of R.
    origin    (column_count, lane_count)                The values subtracted from the rows of each block.
    row       (column_count, lane_count)                The row to add to a factorization.
    rotation  (3, lane_count)                           The weight of `row`, and the current rotation.
    squares   (2, column_count, lane_count)             Sums of squares about `origin`, and their rounding errors.
    sums      (3, column_count, lane_count)             The quantities that `_invert_factor` computes.
    blocks    (3, lane_count)                           The row indices that delimit each block.
"""

from typing import NamedTuple

import numpy as np

from fitline.arrays import Floats, Ints, Mask
from fitline.linalg.jit import jit_compile

_MAX_LANE_COUNT = 32
_MAX_SUFFIX_ELEMENTS = 8_000_000
_ROTATION_ERROR = (8 * 2.0**-52) ** 2  # as a fraction of a column's sum of squares
_MAX_MAGNITUDE_RATIO = 1e4  # in an exact fit, between the target's origin or variation and a term's contribution
_MAX_ERROR_GROWTH = 3e5**2  # the squared amplification of that error that leaves nine correct digits
_MIN_PIVOT_TO_ERROR_RATIO = 400  # below this, the rank is ambiguous
_MIN_SUM_OF_SQUARES = 1e-250  # closer to underflow or overflow, a window is refitted
_MAX_SUM_OF_SQUARES = 1e250
_ESTIMABILITY_TOLERANCE = 1e-7  # relative to the value to predict from
_ESTIMABILITY_ERROR_MULTIPLE = 8  # of the column's rounding error

# Indices along the first axis of `rotation`, `squares`, `sums` and `blocks`.
_ROW_WEIGHT, _COSINE, _SINE = range(3)
_SUM_OF_SQUARES, _ROUNDING_ERROR = range(2)
_INVERSE_PIVOT, _ERROR_GROWTH, _UNSCALED_VARIANCE = range(3)
_BLOCK_START, _ENTITY_START, _BLOCK_STOP = range(3)


class WindowInputs(NamedTuple):
    """The rows of a rolling regression, in time order within each entity.

    Attributes:
        values: Shape (column_count, row_count), with NaN for missing values. The constant, if any, is the first column
            and the target is the last.
        weights: Shape (row_count,). Zero for a dropped row.
        counts: The number of observations in the window that ends at each row, or zero to skip that window.
        epsilon: The relative rounding error of each column, shape (column_count,).
        is_dummy: Whether each column encodes a categorical level, shape (column_count,).
        has_constant: Whether the first column is the constant.
    """

    values: Floats
    weights: Floats
    counts: Floats
    epsilon: Floats
    is_dummy: Mask
    has_constant: bool


class WindowResults(NamedTuple):
    """The results of the window that ends at each row.

    Attributes:
        statistics: Shape (2 * column_count, row_count): the coefficients, their standard errors, R², and the fitted
            value of the next row.
        needs_refit: Whether the window is too ill-conditioned for this solver or lacks a reference level.
    """

    statistics: Floats
    needs_refit: Mask


def choose_lane_count(column_count: int, window_length: int) -> int:
    """Choose how many blocks to process at once, so that their suffix factorizations fit in memory."""
    elements_per_lane = (window_length + 1) * column_count * column_count
    return max(1, min(_MAX_LANE_COUNT, _MAX_SUFFIX_ELEMENTS // elements_per_lane))


@jit_compile(fastmath={"contract"})
def _add_row(factor: Floats, row: Floats, first_column: int, rotation: Floats) -> None:
    """Update `factor` with a row whose entries before `first_column` are zero. Overwrites `row` and `rotation`."""
    column_count, lane_count = row.shape
    for i in range(first_column, column_count):
        for lane in range(lane_count):
            weighted_value = rotation[_ROW_WEIGHT, lane] * row[i, lane]
            old_pivot = factor[i, i, lane]
            new_pivot = old_pivot + weighted_value * row[i, lane]
            inverse_pivot = 1 / new_pivot if new_pivot > 0 else 0.0
            cosine = old_pivot * inverse_pivot if new_pivot > 0 else 1.0
            factor[i, i, lane] = new_pivot
            rotation[_COSINE, lane] = cosine
            rotation[_SINE, lane] = weighted_value * inverse_pivot
            rotation[_ROW_WEIGHT, lane] *= cosine
        for k in range(i + 1, column_count):
            for lane in range(lane_count):
                value = row[k, lane]
                old_entry = factor[i, k, lane]
                row[k, lane] = value - row[i, lane] * old_entry
                factor[i, k, lane] = rotation[_COSINE, lane] * old_entry + rotation[_SINE, lane] * value


@jit_compile()
def _load_row(inputs: WindowInputs, blocks: Ints, offset: int, origin: Floats, row: Floats, rotation: Floats) -> None:
    """Load the row at `offset` from each block's start. Its weight is zero before the entity or after the block."""
    values = inputs.values
    weights = inputs.weights
    for lane in range(blocks.shape[1]):
        row_index = blocks[_BLOCK_START, lane] + offset
        is_in_range = blocks[_ENTITY_START, lane] <= row_index < blocks[_BLOCK_STOP, lane]
        weight = weights[row_index] if is_in_range else 0.0
        rotation[_ROW_WEIGHT, lane] = weight
        for k in range(len(row)):
            row[k, lane] = values[k, row_index] - origin[k, lane] if weight > 0 else 0.0


@jit_compile()
def _copy_factor(source: Floats, destination: Floats) -> None:
    flat_source = source.ravel()
    flat_destination = destination.ravel()
    for index in range(len(flat_source)):
        flat_destination[index] = flat_source[index]


@jit_compile()
def _merge_factors(factor: Floats, other_factor: Floats, row: Floats, rotation: Floats) -> None:
    """Update `factor` with each row of the R of `other_factor`, weighted by its pivot."""
    column_count, lane_count = row.shape
    for i in range(column_count):
        for k in range(i + 1, column_count):
            for lane in range(lane_count):
                row[k, lane] = other_factor[i, k, lane]
        for lane in range(lane_count):
            rotation[_ROW_WEIGHT, lane] = other_factor[i, i, lane]
            row[i, lane] = 1.0
        _add_row(factor, row, i, rotation)


@jit_compile(fastmath={"contract"})
def _drop_aliased_columns(
    inputs: WindowInputs, factor: Floats, origin: Floats, squares: Floats, row: Floats, rotation: Floats
) -> None:
    """Fill `squares`, and drop each column whose pivot does not exceed its rounding error.

    The column's row of `factor` is zeroed, and its entries are rotated into the later columns.
    """
    column_count, lane_count = row.shape
    for j in range(column_count):
        squared_epsilon = inputs.epsilon[j] ** 2
        aliased_lane_count = 0
        for lane in range(lane_count):
            squares[_SUM_OF_SQUARES, j, lane] = factor[j, j, lane]
        for i in range(j):
            for lane in range(lane_count):
                squares[_SUM_OF_SQUARES, j, lane] += factor[i, i, lane] * factor[i, j, lane] ** 2
        for lane in range(lane_count):
            sum_of_squares = squares[_SUM_OF_SQUARES, j, lane]
            uncentered_squares = sum_of_squares + factor[0, 0, lane] * origin[j, lane] ** 2
            rounding_error = _ROTATION_ERROR * sum_of_squares + squared_epsilon * uncentered_squares / 4
            squares[_ROUNDING_ERROR, j, lane] = rounding_error
            aliased_lane_count += factor[j, j, lane] <= rounding_error
        if aliased_lane_count and j < column_count - 1:
            for lane in range(lane_count):
                is_aliased = factor[j, j, lane] <= squares[_ROUNDING_ERROR, j, lane]
                rotation[_ROW_WEIGHT, lane] = factor[j, j, lane] if is_aliased else 0.0
                for k in range(j, column_count):
                    row[k, lane] = factor[j, k, lane] if is_aliased else 0.0
                    factor[j, k, lane] -= row[k, lane]
            _add_row(factor, row, j + 1, rotation)


@jit_compile(fastmath={"contract"})
def _invert_factor(factor: Floats, squares: Floats, origin: Floats, inverse: Floats, sums: Floats) -> None:
    """Invert R by back substitution, and shift the constant's row of the inverse to an origin of zero.

    For each column, `sums` receives the inverse pivot, the growth of rounding error, and the variance of the
    coefficient for a residual variance of 1.
    """
    column_count, lane_count = origin.shape
    for j in range(column_count):
        for lane in range(lane_count):
            sums[_INVERSE_PIVOT, j, lane] = 1 / factor[j, j, lane] if factor[j, j, lane] > 0 else 0.0
            sums[_ERROR_GROWTH, j, lane] = squares[_SUM_OF_SQUARES, j, lane]
            sums[_UNSCALED_VARIANCE, j, lane] = 0.0
            inverse[j, j, lane] = 1.0
        for i in range(j - 1, -1, -1):
            for lane in range(lane_count):
                inverse[i, j, lane] = -factor[i, j, lane]
            for k in range(i + 1, j):
                for lane in range(lane_count):
                    inverse[i, j, lane] -= factor[i, k, lane] * inverse[k, j, lane]
            for lane in range(lane_count):
                sums[_ERROR_GROWTH, j, lane] += inverse[i, j, lane] ** 2 * squares[_SUM_OF_SQUARES, i, lane]
        for i in range(1, j + 1):
            for lane in range(lane_count):
                inverse[0, j, lane] -= origin[i, lane] * inverse[i, j, lane]
        if j < column_count - 1:
            for i in range(j + 1):
                for lane in range(lane_count):
                    sums[_UNSCALED_VARIANCE, i, lane] += inverse[i, j, lane] ** 2 * sums[_INVERSE_PIVOT, j, lane]


@jit_compile()
def _write_results(
    inputs: WindowInputs,
    results: WindowResults,
    blocks: Ints,
    offset: int,
    factor: Floats,
    origin: Floats,
    squares: Floats,
    sums: Floats,
    inverse: Floats,
    row: Floats,
) -> None:
    """Store the results of the window that ends at `offset` from each block's start. Overwrites `row`."""
    values = inputs.values
    statistics = results.statistics
    target = len(origin) - 1
    for lane in range(blocks.shape[1]):
        row_index = blocks[_BLOCK_START, lane] + offset
        if row_index >= blocks[_BLOCK_STOP, lane] or not inputs.counts[row_index] > 0:
            continue

        # Determine the rank, the explained sum of squares, and whether the solution is accurate.
        residual_df = inputs.counts[row_index]
        explained_squares = 0.0
        min_column_squares = np.inf
        needs_refit = False
        for j in range(target + 1):
            pivot = factor[j, j, lane]
            sum_of_squares = squares[_SUM_OF_SQUARES, j, lane]
            rounding_error = squares[_ROUNDING_ERROR, j, lane]
            if pivot > rounding_error:
                needs_refit |= sums[_ERROR_GROWTH, j, lane] * sums[_INVERSE_PIVOT, j, lane] > _MAX_ERROR_GROWTH
                needs_refit |= pivot < _MIN_PIVOT_TO_ERROR_RATIO * rounding_error
                if j < target:
                    residual_df -= 1
            else:
                # The window may lack the reference level, in which case a separate fit would choose another.
                needs_refit |= inputs.is_dummy[j] and sum_of_squares > 0
                if j == target and inputs.has_constant:
                    # In an exact fit, an origin far from the window's targets has rounded their differences away.
                    target_mean = origin[target, lane] + factor[0, target, lane]
                    needs_refit |= abs(origin[target, lane]) > _MAX_MAGNITUDE_RATIO * abs(target_mean)
            needs_refit |= not (sum_of_squares == 0 or _MIN_SUM_OF_SQUARES < sum_of_squares < _MAX_SUM_OF_SQUARES)
            is_constant = inputs.has_constant and j == 0
            if j < target and not is_constant:
                explained_squares += pivot * factor[j, target, lane] ** 2
                if pivot > 0:
                    min_column_squares = min(min_column_squares, pivot * inverse[j, target, lane] ** 2)
        # An exact fit has no residual whose accuracy would show that one huge target has dominated the rest.
        needs_refit |= residual_df <= 0 and min_column_squares * _MAX_MAGNITUDE_RATIO**2 < explained_squares
        residual_squares = factor[target, target, lane]
        residual_variance = residual_squares / residual_df if residual_df > 0 else np.nan

        # Store the coefficients, and predict the next row by forward substitution.
        next_row_index = min(row_index + 1, len(inputs.weights) - 1)
        next_fitted = origin[target, lane]
        for j in range(target):
            is_estimated = factor[j, j, lane] > 0
            if is_estimated:
                statistics[j, row_index] = -inverse[j, target, lane]
                statistics[target + j, row_index] = np.sqrt(residual_variance * sums[_UNSCALED_VARIANCE, j, lane])
            else:
                statistics[j, row_index] = np.nan
                statistics[target + j, row_index] = np.nan
            centered_value = values[j, next_row_index] - origin[j, lane]
            orthogonal_value = centered_value
            for i in range(j):
                orthogonal_value -= row[i, lane] * factor[i, j, lane]
            row[j, lane] = orthogonal_value
            is_estimable = is_estimated
            if not is_estimated:
                error_bound = _ESTIMABILITY_ERROR_MULTIPLE * np.sqrt(squares[_ROUNDING_ERROR, j, lane])
                is_estimable = abs(orthogonal_value) <= _ESTIMABILITY_TOLERANCE * abs(centered_value) + error_bound
            next_fitted += orthogonal_value * factor[j, target, lane] if is_estimable else np.nan

        statistics[2 * target, row_index] = explained_squares / (explained_squares + residual_squares)
        statistics[2 * target + 1, row_index] = next_fitted
        results.needs_refit[row_index] = needs_refit


@jit_compile()
def solve_blocks(
    inputs: WindowInputs, blocks: Ints, origin: Floats, window_length: int, results: WindowResults
) -> None:
    """Solve every window that ends in one of `blocks`, and store its statistics in `results`.

    `blocks` holds each block's first row, the first row of its entity, and its exclusive end. A `window_length` of zero
    selects an expanding window from the block's first row.
    """
    column_count, lane_count = origin.shape
    suffix_factors = np.zeros((window_length + 1, column_count, column_count, lane_count))
    prefix_factor = np.zeros((column_count, column_count, lane_count))
    inverse = np.zeros_like(prefix_factor)
    row = np.zeros((column_count, lane_count))
    rotation = np.zeros((3, lane_count))
    squares = np.zeros((2, column_count, lane_count))
    sums = np.zeros((3, column_count, lane_count))
    first_column = np.int64(0).item()  # for a literal 0, Numba would compile a second version of `_add_row`

    for suffix_length in range(1, window_length):
        _copy_factor(suffix_factors[suffix_length - 1], suffix_factors[suffix_length])
        _load_row(inputs, blocks, -suffix_length, origin, row, rotation)
        _add_row(suffix_factors[suffix_length], row, first_column, rotation)

    max_block_length = (blocks[_BLOCK_STOP] - blocks[_BLOCK_START]).max()
    for offset in range(max_block_length):
        _load_row(inputs, blocks, offset, origin, row, rotation)
        _add_row(prefix_factor, row, first_column, rotation)
        factor = suffix_factors[max(window_length - 1 - offset, 0)]
        if window_length:
            _merge_factors(factor, prefix_factor, row, rotation)
        else:
            _copy_factor(prefix_factor, factor)
        _drop_aliased_columns(inputs, factor, origin, squares, row, rotation)
        _invert_factor(factor, squares, origin, inverse, sums)
        _write_results(inputs, results, blocks, offset, factor, origin, squares, sums, inverse, row)
