"""Sufficient statistics of one design batch, in float64 or exactly at about twenty times the cost."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from fitline.arrays import Floats, Ints
from fitline.design.design_batch import CONSTANT_KEY, TARGET_KEY, DesignBatch, DummyColumns
from fitline.linalg import extended
from fitline.linalg.packing import ColumnPacker
from fitline.linalg.sufficient_statistics import SufficientStatistics, compute_scale_exponents

# A sum of squares outside this range may have underflowed or overflowed.
MIN_SUM_OF_SQUARES = 1e-270
MAX_SUM_OF_SQUARES = 1 / MIN_SUM_OF_SQUARES
_SHIFT_SAMPLE_SIZE = 32

# Up to these sizes, BLAS on dense dummy columns is faster than one `bincount` for each pair of dummy groups.
_MAX_DENSE_DUMMY_ELEMENT_COUNT = 1_500_000
_MAX_DENSE_DUMMIES_PER_GROUP = 16


def try_compute_float64_statistics(
    design_batch: DesignBatch, row_indices: Ints | None = None
) -> tuple[SufficientStatistics, Floats] | None:
    """Compute the sufficient statistics of the selected rows (all if `row_indices` is None) in float64.

    Returns:
        The statistics, and the minimums and maximums of the dense columns and the adjusted target, shape
        (2, dense_column_count + 1). None if a sum is not finite or may have underflowed or overflowed.
    """
    dense_column_count = len(design_batch.dense_columns)
    if row_indices is not None and (design_batch.dummy_groups or design_batch.total_weights is not None):
        design_batch = design_batch.take(row_indices)
        row_indices = None
    design_batch = _densify_dummies(design_batch)
    columns = [column[0] for column in design_batch.dense_columns]
    columns.append(design_batch.adjusted_target)
    with np.errstate(all="ignore"):
        shift = _estimate_shift(columns, row_indices)
        if not np.isfinite(shift.sum()):
            return None
        packer = ColumnPacker(
            columns, design_batch.row_count, shift, design_batch.batch.use_jit, design_batch.total_weights, row_indices
        )
        if design_batch.dummy_groups:
            gram = _compute_gram_with_dummies(design_batch, packer)
        else:
            gram = packer.compute_gram()[None]
        shifted_columns = slice(1, len(shift) + 1)
        sums_of_squares = gram[0].diagonal()
        column_ranges = packer.column_ranges
        is_nonconstant = column_ranges[0] < column_ranges[1]
        may_underflow = (sums_of_squares[shifted_columns] < MIN_SUM_OF_SQUARES) & is_nonconstant
        if may_underflow.any() or not MIN_SUM_OF_SQUARES < sums_of_squares.sum() < MAX_SUM_OF_SQUARES:
            return None
    dummy_keys = [key for dummies in design_batch.dummy_groups for key in dummies.keys]
    keys = (CONSTANT_KEY, *design_batch.dense_keys, TARGET_KEY, *dummy_keys)
    origin = np.zeros(len(keys))
    origin[shifted_columns] = shift
    exponents = np.zeros(len(keys), dtype=int)
    row_totals = _compute_row_totals(design_batch) if row_indices is None else (float(len(row_indices)), 0.0)
    statistics = SufficientStatistics(keys, origin, exponents, gram, sums_of_squares, *row_totals)
    return statistics, column_ranges[:, [*range(dense_column_count), -1]]


def _estimate_shift(columns: list[Floats], row_indices: Ints | None) -> Floats:
    """Estimate each column's mean from evenly spaced rows. The estimate is exact for a constant column."""
    row_count = len(columns[0] if row_indices is None else row_indices)
    stride = slice(None, None, max(1, row_count // _SHIFT_SAMPLE_SIZE))
    sampled_rows = stride if row_indices is None else row_indices[stride]
    sample = np.array([column[sampled_rows] for column in columns])
    shift: Floats = sample[:, 0] + (sample - sample[:, :1]).sum(axis=1) / sample.shape[1]
    return shift


def _compute_gram_with_dummies(design_batch: DesignBatch, packer: ColumnPacker) -> Floats:
    """Compute the float64 Gram matrix of the packed columns and the dummies, shape (1, column_count, column_count)."""
    packed_matrix = packer.packed_matrix
    dummy_groups = design_batch.dummy_groups
    root_weights = packed_matrix[0]
    is_unweighted = design_batch.total_weights is None
    entries = [root_weights if dummies.values is None else root_weights * dummies.values[0] for dummies in dummy_groups]
    has_unit_entries = [is_unweighted and dummies.values is None for dummies in dummy_groups]

    def compute_dense_products(group: int) -> Floats:
        dummies = dummy_groups[group]
        products = packed_matrix if has_unit_entries[group] else packed_matrix * entries[group]
        return compute_group_sums(dummies.codes, len(dummies.keys), products)[None]

    def compute_dummy_products(group: int, other_group: int, cell_codes: Ints, cell_count: int) -> Floats:
        is_count = has_unit_entries[group] and has_unit_entries[other_group]
        products = None if is_count else entries[group] * entries[other_group]
        sums = np.bincount(cell_codes, products, cell_count)
        return sums.astype(np.float64, copy=False)[None]

    dense_gram = (packed_matrix @ packed_matrix.T)[None]
    return _assemble_gram(dense_gram, dummy_groups, compute_dense_products, compute_dummy_products)


def compute_exact_statistics(design_batch: DesignBatch) -> SufficientStatistics:
    """Compute, without rounding, the sufficient statistics of a batch that was encoded with `exact=True`."""
    design_batch = _densify_dummies(design_batch, include_interactions=True)
    constant = np.ones((1, design_batch.row_count))
    columns, exponents = _stack_and_scale([constant, *design_batch.dense_columns, design_batch.exact_adjusted_target])
    weights, half_weight_exponent = _scale_weights(design_batch)
    weighted_columns = columns
    if design_batch.total_weights is not None:
        weighted_columns = extended.multiply_elementwise(columns, weights[:, None])
    gram = extended.multiply_transposed(weighted_columns, columns, extended.DATA_SLICE_COUNT)
    gram = np.triu(gram) + np.triu(gram, 1).swapaxes(1, 2)
    dummy_exponent = exponents[0]  # a dummy column has the same scale as the constant
    dummy_products = np.ldexp(weights[:, None], -2 * dummy_exponent)

    def compute_dense_products(group: int) -> Floats:
        dummies = design_batch.dummy_groups[group]
        sums = _compute_exact_group_sums(dummies.codes, len(dummies.keys), weighted_columns)
        return np.ldexp(sums, -int(dummy_exponent))

    def compute_dummy_products(_group: int, _other_group: int, cell_codes: Ints, cell_count: int) -> Floats:
        return _compute_exact_group_sums(cell_codes, cell_count, dummy_products)[:, 0]

    gram = _assemble_gram(gram, design_batch.dummy_groups, compute_dense_products, compute_dummy_products)
    dummy_keys = [key for dummies in design_batch.dummy_groups for key in dummies.keys]
    keys = (CONSTANT_KEY, *design_batch.dense_keys, TARGET_KEY, *dummy_keys)
    exponents = np.r_[exponents, np.full(len(dummy_keys), dummy_exponent)] + half_weight_exponent
    row_totals = _compute_row_totals(design_batch)
    return SufficientStatistics(keys, np.zeros(len(keys)), exponents, gram, np.zeros(len(keys)), *row_totals)


def _compute_exact_group_sums(codes: Ints, group_count: int, columns: Floats) -> Floats:
    """Compute `compute_group_sums` of extended-precision columns, shape (component_count, column_count, row_count)."""
    return extended.compute_exact_sums(lambda values: compute_group_sums(codes, group_count, values), columns)


def _stack_and_scale(columns: list[Floats]) -> tuple[Floats, Ints]:
    """Stack extended-precision columns, and scale each by a power of two to a magnitude below 1.

    Returns:
        The scaled columns, shape (component_count, column_count, row_count), and the exponent of each.
    """
    stacked = np.zeros((max(map(len, columns)), len(columns), columns[0].shape[1]))
    for index, column in enumerate(columns):
        stacked[: len(column), index] = column
    exponents = compute_scale_exponents(np.abs(stacked[0]).max(axis=1))
    return np.ldexp(stacked, -exponents[:, None], out=stacked), exponents


def _scale_weights(design_batch: DesignBatch) -> tuple[Floats, int]:
    """Return the total weights divided by an even power of two, shape (1, row_count), and half of that exponent."""
    total_weights = design_batch.total_weights
    if total_weights is None:
        return np.ones((1, design_batch.row_count)), 0
    half_exponent = int(np.frexp(total_weights.max())[1]) // 2
    return np.ldexp(total_weights, -2 * half_exponent)[None], half_exponent


def _compute_row_totals(design_batch: DesignBatch) -> tuple[float, float]:
    """Return the row count and the sum of the log precision weights, both weighted by the frequency counts."""
    counts = design_batch.counts
    row_count = float(design_batch.row_count if counts is None else counts.sum())
    if design_batch.weights is None:
        return row_count, 0.0
    log_weights = np.log(design_batch.weights)
    return row_count, float(log_weights.sum() if counts is None else log_weights @ counts)


def _densify_dummies(design_batch: DesignBatch, *, include_interactions: bool = False) -> DesignBatch:
    """Convert all dummy groups to dense columns if they are small.

    With `include_interactions`, the groups that have numeric factors are converted regardless of size.
    """
    dummy_groups = design_batch.dummy_groups
    if not dummy_groups:
        return design_batch
    dummy_count = sum(len(dummies.keys) for dummies in dummy_groups)
    has_few_elements = dummy_count * design_batch.row_count <= _MAX_DENSE_DUMMY_ELEMENT_COUNT
    is_small = has_few_elements and dummy_count <= _MAX_DENSE_DUMMIES_PER_GROUP * len(dummy_groups)
    keys = list(design_batch.dense_keys)
    columns = list(design_batch.dense_columns)
    sparse_groups = []
    for dummies in dummy_groups:
        if is_small or (include_interactions and dummies.values is not None):
            keys.extend(dummies.keys)
            columns.extend(dummies.to_dense().swapaxes(0, 1))
        else:
            sparse_groups.append(dummies)
    if len(sparse_groups) == len(dummy_groups):
        return design_batch
    return replace(
        design_batch, dense_keys=tuple(keys), dense_columns=tuple(columns), dummy_groups=tuple(sparse_groups)
    )


def compute_group_sums(codes: Ints, group_count: int, columns: Floats) -> Floats:
    """Sum `columns`, shape (column_count, row_count), by group code into shape (column_count, group_count)."""
    return np.array([np.bincount(codes, column, group_count) for column in columns])


def _assemble_gram(
    dense_gram: Floats,
    dummy_groups: Sequence[DummyColumns],
    compute_dense_products: Callable[[int], Floats],
    compute_dummy_products: Callable[[int, int, Ints, int], Floats],
) -> Floats:
    """Assemble the Gram matrix of the dense columns followed by each dummy group.

    Args:
        dense_gram: Shape (component_count, dense_column_count, dense_column_count).
        compute_dense_products: Maps a group index to its cross-products with the dense columns, shape
            (component_count, dense_column_count, level_count).
        compute_dummy_products: Maps two group indices, each row's cell in their cross-tabulation, and the cell count
            to the sum of products in each cell, shape (component_count, cell_count).

    Returns:
        Shape (component_count, column_count, column_count).
    """
    boundaries = np.cumsum([dense_gram.shape[1], *(len(dummies.keys) for dummies in dummy_groups)])
    dense_slice = slice(boundaries[0])
    gram = np.zeros((len(dense_gram), boundaries[-1], boundaries[-1]))
    gram[:, dense_slice, dense_slice] = dense_gram
    for group, dummies in enumerate(dummy_groups):
        level_count = len(dummies.keys)
        group_slice = slice(boundaries[group], boundaries[group + 1])
        gram[:, dense_slice, group_slice] = compute_dense_products(group)
        gram[:, group_slice, dense_slice] = gram[:, dense_slice, group_slice].swapaxes(1, 2)
        diagonal = np.arange(boundaries[group], boundaries[group + 1])
        gram[:, diagonal, diagonal] = compute_dummy_products(group, group, dummies.codes, level_count)
        for other_group, other_dummies in enumerate(dummy_groups[:group]):
            cell_codes = other_dummies.codes * level_count + dummies.codes
            products = compute_dummy_products(group, other_group, cell_codes, len(other_dummies.keys) * level_count)
            products = products.reshape(len(products), -1, level_count)
            other_slice = slice(boundaries[other_group], boundaries[other_group + 1])
            gram[:, other_slice, group_slice] = products
            gram[:, group_slice, other_slice] = products.swapaxes(1, 2)
    return gram
