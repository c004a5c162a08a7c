"""The sufficient statistics of a sparse matrix, in time linear in the products of each row's stored values."""

from dataclasses import replace
from typing import Any

import numpy as np

from fitline.arrays import Floats, Ints
from fitline.data.sparse import SparseTable
from fitline.design.batch_statistics import MAX_SUM_OF_SQUARES, MIN_SUM_OF_SQUARES, try_compute_float64_statistics
from fitline.design.design import Design
from fitline.design.design_batch import DesignBatch, encode_complete_cases
from fitline.linalg.sufficient_statistics import SufficientStatistics


def try_encode_target(table: SparseTable, design: Design) -> DesignBatch | None:
    """Encode the target and weights of all rows, if the design is the whole matrix and every row is complete."""
    is_whole_matrix = design.has_only_raw_columns and design.feature_columns == table.feature_names
    if not is_whole_matrix or len(design.components) != len(table.feature_names) or design.auxiliary_columns:
        return None
    if not table.known_row_count or not np.isfinite(table.matrix.data).all():
        return None
    design_batch = encode_complete_cases(replace(design, components=()), table.dense_table.to_batch())
    return design_batch if design_batch.row_count == table.known_row_count else None


def try_compute_sparse_statistics(
    matrix: Any, target_batch: DesignBatch, row_indices: Ints | None
) -> SufficientStatistics | None:
    """Compute the statistics of some rows, with the features' origin at zero. Return None beyond float64's range."""
    if row_indices is not None:
        matrix = matrix[row_indices]
        target_batch = target_batch.take(row_indices)
    reduction = try_compute_float64_statistics(target_batch)
    if reduction is None:
        return None
    target_statistics, _ = reduction
    matrix = matrix.astype(np.float64, copy=False)
    weights = target_batch.total_weights
    weighted = matrix if weights is None else matrix * weights[:, None]
    shifted_target = target_batch.adjusted_target - target_statistics.origin[1]
    column_count = matrix.shape[1]
    gram: Floats = np.empty((column_count + 2, column_count + 2))
    gram[:2, :2] = target_statistics.gram[0]
    gram[2:, :2] = weighted.T @ np.column_stack([np.ones(len(shifted_target)), shifted_target])
    gram[:2, 2:] = gram[2:, :2].T
    gram[2:, 2:] = (matrix.T @ weighted).toarray()
    squares = gram.diagonal()
    may_underflow = (squares[2:] < MIN_SUM_OF_SQUARES) & (abs(matrix).sum(axis=0) > 0)
    if may_underflow.any() or not squares.sum() < MAX_SUM_OF_SQUARES:
        return None
    return replace(
        target_statistics,
        keys=(*target_statistics.keys, *((index, ()) for index in range(column_count))),
        origin=np.r_[target_statistics.origin, np.zeros(column_count)],
        exponent=np.zeros(column_count + 2, dtype=int),
        gram=gram[None],
        float64_squares=squares,
    )
