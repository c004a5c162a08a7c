"""Linear maps applied to a design batch without materializing its dummy columns."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fitline.arrays import Floats, Ints
from fitline.caching import cached_property
from fitline.data.batch import Batch
from fitline.design.design_batch import CONSTANT_KEY, DesignBatch, encode_complete_cases, try_encode_unchecked
from fitline.design.design_spec import DesignSpec
from fitline.linalg import extended
from fitline.linalg.packing import ColumnPacker
from fitline.linalg.solution import LinearMap, Solution

# Chunk size of extended-precision products.
_CHUNK_ELEMENT_COUNT = 100_000
_MIN_CHUNK_ROW_COUNT = 64


class DesignMatrix:
    """A design batch whose dense columns are centered at `origin` and packed once, for reuse by several linear maps."""

    def __init__(self, design_batch: DesignBatch, design_spec: DesignSpec, origin: Floats) -> None:
        self.design_batch = design_batch
        self.design_spec = design_spec
        self._shift = origin[self._get_packed_column_indices(design_spec)]

    def _get_packed_column_indices(self, design_spec: DesignSpec) -> Ints:
        """Return the indices in `design_spec` of the constant and of the batch's dense columns."""
        return np.array([design_spec.index_by_key[key] for key in (CONSTANT_KEY, *self.design_batch.dense_keys)])

    @cached_property
    def _packer(self) -> ColumnPacker:
        columns = [column[0] for column in self.design_batch.dense_columns]
        return ColumnPacker(columns, self.design_batch.row_count, self._shift[1:], self.design_batch.batch.use_jit)

    @property
    def packed_matrix(self) -> Floats:
        """The constant and the centered dense columns, shape (1 + dense_column_count, row_count)."""
        return self._packer.packed_matrix

    @property
    def column_ranges(self) -> Floats:
        """The minimum and maximum of each dense column, shape (2, dense_column_count). Invalid with missing values."""
        _ = self.packed_matrix  # packing computes the ranges
        return self._packer.column_ranges

    def apply_map(self, linear_map: LinearMap) -> Floats:
        """Apply a linear map to every row. The result has shape (output_count, row_count)."""
        return self.apply_maps([(self.design_spec, linear_map)])

    def apply_maps(self, maps: Sequence[tuple[DesignSpec, LinearMap]]) -> Floats:
        """Apply several linear maps and stack their outputs. Their design specs may have different levels."""
        if any(linear_map.is_extended for _, linear_map in maps):
            return np.vstack([self._apply_extended_map(spec, linear_map) for spec, linear_map in maps])
        with np.errstate(invalid="ignore", over="ignore"):
            coefficients = np.hstack([self._get_packed_coefficients(spec, linear_map) for spec, linear_map in maps])
            outputs = self._packer.apply_matrix(coefficients)
            for dummies in self.design_batch.dummy_groups:
                lookup_table = np.hstack(
                    [spec.build_lookup_table(dummies, linear_map.components[0]) for spec, linear_map in maps]
                )
                effects = lookup_table.T.take(dummies.codes, axis=1)
                outputs += effects if dummies.values is None else effects * dummies.values[0]
        return outputs

    def _get_packed_coefficients(self, design_spec: DesignSpec, linear_map: LinearMap) -> Floats:
        """Return the map's coefficients for the packed columns, shape (1 + dense_column_count, output_count).

        The coefficient of the constant compensates for the difference between the two origins.
        """
        column_indices = self._get_packed_column_indices(design_spec)
        origin_difference = -linear_map.origin
        origin_difference[column_indices] += self._shift
        coefficients: Floats = linear_map.components[0][column_indices]
        coefficients[0] += origin_difference @ linear_map.components[0]
        return coefficients

    def _apply_extended_map(self, design_spec: DesignSpec, linear_map: LinearMap) -> Floats:
        """Apply a map in extended precision, skipping the zero columns of components that were not encoded."""
        design_batch = self.design_batch
        dummy_keys = [key for dummies in design_batch.dummy_groups for key in dummies.keys]
        encoded_components = {index for index, _ in (CONSTANT_KEY, *design_batch.dense_keys, *dummy_keys)}
        is_encoded = np.array([index in encoded_components for index, _ in design_spec.column_keys])
        is_used = is_encoded | (linear_map.origin != 0)
        reduced_map = LinearMap(linear_map.origin[is_used], linear_map.components[:, is_used])
        chunk_size = _CHUNK_ELEMENT_COUNT // int(is_used.sum()) + _MIN_CHUNK_ROW_COUNT
        outputs = np.empty((linear_map.components.shape[2], design_batch.row_count))
        for start in range(0, design_batch.row_count, chunk_size):
            stop = min(start + chunk_size, design_batch.row_count)
            chunk = design_batch.take(np.arange(start, stop))
            columns = build_dense_matrix(chunk, design_spec)[:, is_used]
            outputs[:, start:stop] = _multiply_extended(reduced_map, columns)
        return outputs

    def compute_weighted_sum(self, linear_map: LinearMap, weights: Floats) -> Floats:
        """Compute `apply_map(linear_map) @ weights`. In float64, the cost per row is independent of the outputs."""
        if linear_map.is_extended:
            return self.apply_map(linear_map) @ weights
        total: Floats = (self.packed_matrix @ weights) @ self._get_packed_coefficients(self.design_spec, linear_map)
        for dummies in self.design_batch.dummy_groups:
            weighted_entries = weights if dummies.values is None else weights * dummies.values[0]
            level_sums = np.bincount(dummies.codes, weighted_entries, len(dummies.keys))
            total += level_sums @ self.design_spec.build_lookup_table(dummies, linear_map.components[0])[:-1]
        return total

    def to_sparse_matrix(self) -> Any:
        """Return a SciPy CSR array of shape (row_count, column_count). Only the dense columns are centered."""
        from scipy import sparse

        packed_indices = self._get_packed_column_indices(self.design_spec)
        index_blocks = [np.broadcast_to(packed_indices[:, None], self.packed_matrix.shape)]
        value_blocks = [self.packed_matrix]
        for dummies in self.design_batch.dummy_groups:
            # A level without a column, such as the reference, is stored as an explicit zero in column 0.
            index_by_code = np.array([self.design_spec.index_by_key.get(key, -1) for key in dummies.keys])
            dummy_indices = index_by_code[dummies.codes][None]
            dummy_values = 1.0 if dummies.values is None else dummies.values[:1]
            index_blocks.append(dummy_indices.clip(0))
            value_blocks.append(np.where(dummy_indices >= 0, dummy_values, 0.0))
        values = np.vstack(value_blocks).T
        column_indices = np.vstack(index_blocks).T
        row_starts = np.arange(self.design_batch.row_count + 1) * values.shape[1]
        shape = (self.design_batch.row_count, len(self.design_spec.column_keys))
        return sparse.csr_array((values.ravel(), column_indices.ravel(), row_starts), shape)


def _multiply_extended(linear_map: LinearMap, columns: Floats) -> Floats:
    """Apply a map in extended precision to `columns`, shape (component_count, column_count, row_count).

    The product is exact only relative to its largest term, so the coefficients are first brought to a common scale.

    Returns:
        Shape (output_count, row_count), with NaN for rows that have a non-finite value.
    """
    magnitudes = np.abs(linear_map.components[0]).max(axis=1, initial=0.0)
    exponents = np.frexp(magnitudes)[1][:, None]
    is_finite_row = np.isfinite(columns[0]).all(axis=0)
    negated_origin = -np.broadcast_to(linear_map.origin[:, None], columns[0].shape)
    centered_columns = extended.sum_terms([*np.where(is_finite_row, columns, 0.0), negated_origin])
    scaled_coefficients = np.ldexp(linear_map.components, -exponents)
    scaled_columns = np.ldexp(np.where(magnitudes[:, None] > 0, centered_columns, 0.0), exponents)
    outputs = extended.multiply_transposed(scaled_coefficients.swapaxes(1, 2), scaled_columns.swapaxes(1, 2))
    return np.where(is_finite_row, outputs[0], np.nan)


def build_dense_matrix(design_batch: DesignBatch, design_spec: DesignSpec) -> Floats:
    """Materialize the design matrix in two extended-precision components, shape (2, column_count, row_count)."""
    column_keys = design_spec.column_keys
    matrix = np.zeros((2, len(column_keys), design_batch.row_count))
    matrix[0, 0] = 1.0
    for key, column in zip(design_batch.dense_keys, design_batch.dense_columns, strict=True):
        matrix[: len(column), design_spec.index_by_key[key]] = column
    for dummies in design_batch.dummy_groups:
        if not dummies.keys:
            continue
        component_index, _ = dummies.keys[0]
        column_indices = np.flatnonzero([key[0] == component_index for key in column_keys])
        selector = np.equal.outer(np.arange(len(column_keys)), column_indices).astype(np.float64)
        indicators = design_spec.build_lookup_table(dummies, selector).T.take(dummies.codes, axis=1)
        values = np.ones((1, design_batch.row_count)) if dummies.values is None else dummies.values
        matrix[: len(values), column_indices] = indicators * values[:, None]
    return matrix


def requires_extended_precision(solution: Solution) -> bool:
    """Return whether any linear map of the solution requires powers and products to be encoded without rounding."""
    if solution.linear_predictor.is_extended:
        return True
    return solution.basis is not None and solution.basis.orthonormal_map.is_extended


def build_complete_case_matrix(
    batch: Batch, design_spec: DesignSpec, origin: Floats, exact: bool = False
) -> DesignMatrix:
    """Build the design matrix of a batch's complete cases. A finite sum of all values avoids the per-column scan."""
    design_batch = None if exact else try_encode_unchecked(design_spec.design, batch)
    if design_batch is not None:
        design_matrix = DesignMatrix(design_batch, design_spec, origin)
        with np.errstate(all="ignore"):
            if np.isfinite(design_matrix.packed_matrix.sum() + design_batch.observed_target.sum()):
                return design_matrix
    return DesignMatrix(encode_complete_cases(design_spec.design, batch, exact=exact), design_spec, origin)
