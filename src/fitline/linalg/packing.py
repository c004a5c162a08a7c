"""Pack columns of any memory layout into a contiguous buffer for BLAS, and compute their Gram matrices."""

import sys
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from fitline.arrays import Floats, Ints
from fitline.caching import cached_property
from fitline.linalg.engine import is_jit_loaded

if TYPE_CHECKING:
    from fitline.linalg.gram_kernels import ColumnSource

_CACHE_ELEMENT_COUNT = 60_000  # A buffer of this size fits in the L2 cache.
_MIN_CHUNK_ROWS = 512
_WIDE_COLUMN_COUNT = 1000  # From this width on a chunk is square, which limits its memory.
_BUFFER_PADDING = 8  # Keeps the rows of a buffer from mapping to the same cache sets.
_NO_WEIGHTS = np.empty(0)


_MIN_JIT_PACK_ELEMENTS = 10_000


class ColumnPacker:
    """Copies columns into the rows of a buffer of shape (column_count + 1, row_count).

    Buffer row 0 is √weight, and buffer row j + 1 is (`columns[j]` − `shift[j]`)·√weight.

    Args:
        row_count: Length of each column.
        use_jit: Whether to sum with the compiled kernels, as `engine.should_use_jit` decides for the whole table.
        weights: One weight for each packed row, or None for unit weights.
        row_indices: The rows to pack, or None for all rows.

    Attributes:
        column_ranges: Minimum and maximum of the unshifted values packed so far, shape (2, column_count).
    """

    def __init__(
        self,
        columns: Sequence[Floats],
        row_count: int,
        shift: Floats,
        use_jit: bool,
        weights: Floats | None = None,
        row_indices: Ints | None = None,
    ) -> None:
        self._columns = columns
        self._shift = np.array(shift)  # A copy, because the kernels overwrite it.
        self._row_indices = row_indices
        self._row_count = row_count if row_indices is None else len(row_indices)
        self._use_jit = use_jit and bool(columns)
        self._sqrt_weights = _NO_WEIGHTS if weights is None else np.sqrt(weights)
        self.column_ranges = np.empty((2, len(columns)))
        self.column_ranges[0] = sys.float_info.max
        self.column_ranges[1] = -sys.float_info.max

    @cached_property
    def _kernel_source(self) -> "ColumnSource":
        kernels = _load_kernels()
        addresses = [column.ctypes.data for column in self._columns]
        strides = [column.strides[0] for column in self._columns]
        source: ColumnSource = kernels.ColumnSource(
            layout=np.array([addresses, strides], dtype=np.int64),
            row_indices=np.array(() if self._row_indices is None else self._row_indices, dtype=np.int64),
            shift=self._shift,
            sqrt_weights=self._sqrt_weights,
            column_ranges=self.column_ranges,
            gather_buffer=np.empty(kernels.CHUNK_ROWS),
        )
        return source

    @cached_property
    def packed_matrix(self) -> Floats:
        """The buffer of all rows, shape (column_count + 1, row_count)."""
        buffer = np.empty((len(self._columns) + 1, self._row_count))
        with np.errstate(invalid="ignore"):
            return self._pack_rows(0, self._row_count, buffer)

    def apply_matrix(self, matrix: Floats) -> Floats:
        """Compute `matrix`ᵀ·`packed_matrix`, shape (output_count, row_count).

        For one output the compiled kernel reads the columns without packing, and does not update `column_ranges`.
        """
        if self._use_jit and matrix.shape[1] == 1:
            is_selected_or_weighted = self._row_indices is not None or len(self._sqrt_weights) > 0
            is_packed = "packed_matrix" in vars(self)
            if not is_selected_or_weighted and not is_packed:
                output = _load_kernels().compute_linear_combination(self._kernel_source, matrix[:, 0], self._row_count)
                return np.asarray(output)[None]
        return matrix.T @ self.packed_matrix

    def iterate_chunks(self) -> Iterator[tuple[slice, Floats]]:
        """Yield the row range and the packed values of each chunk. Each chunk overwrites the previous chunk."""
        size = len(self._columns) + 1
        rows_for_width = 4 * size if size < _WIDE_COLUMN_COUNT else size
        chunk_rows = min(self._row_count, max(_CACHE_ELEMENT_COUNT // size, _MIN_CHUNK_ROWS, rows_for_width))
        buffer = np.empty((size, chunk_rows + _BUFFER_PADDING))
        for start in range(0, self._row_count, chunk_rows):
            row_count = min(chunk_rows, self._row_count - start)
            yield slice(start, start + row_count), self._pack_rows(start, row_count, buffer)

    def compute_gram(self) -> Floats:
        """Compute the weighted Gram matrix of the constant and the shifted columns."""
        if self._use_jit:
            from fitline.linalg import panel_kernels

            if panel_kernels.should_use_panels(self._kernel_source):
                return panel_kernels.compute_panel_gram(self._kernel_source, self._row_count)
            boundaries = np.array([0, self._row_count])
            grams = _load_kernels().compute_segment_grams(self._kernel_source, boundaries, self._shift[None])
            return np.asarray(grams[..., 0])
        size = len(self._columns) + 1
        gram = np.zeros((size, size))
        for _, chunk in self.iterate_chunks():
            gram += chunk @ chunk.T
        return gram

    def _pack_rows(self, start: int, row_count: int, buffer: Floats) -> Floats:
        """Pack `row_count` rows from index `start` into `buffer`, and return the view `buffer[:, :row_count]`."""
        packed = buffer[:, :row_count]
        # Packing sums nothing, so the kernel matches NumPy exactly and serves smaller tables once it is loaded.
        if self._use_jit or (row_count * len(self._columns) >= _MIN_JIT_PACK_ELEMENTS and is_jit_loaded()):
            _load_kernels().pack_rows(self._kernel_source, start, row_count, buffer)
            return packed
        row_range = slice(start, start + row_count)
        source_rows = row_range if self._row_indices is None else self._row_indices[row_range]
        packed[0] = 1.0
        values = packed[1:]
        for destination, column in zip(values, self._columns, strict=True):
            destination[:] = column[source_rows]
        minima = self.column_ranges[0]
        maxima = self.column_ranges[1]
        np.minimum(minima, values.min(axis=1, initial=np.inf), out=minima)
        np.maximum(maxima, values.max(axis=1, initial=-np.inf), out=maxima)
        values -= self._shift[:, None]
        if len(self._sqrt_weights):
            packed *= self._sqrt_weights[row_range]
        return packed


def _load_kernels() -> ModuleType:
    """Import the kernels on first use, because importing Numba takes about 0.3 s."""
    from fitline.linalg import gram_kernels

    return gram_kernels


def compute_weighted_gram(values: Floats, weights: Floats | None, use_jit: bool) -> Floats:
    """Compute `values`·diag(`weights`)·`values`ᵀ for `values` of shape (column_count, row_count)."""
    if values.size and use_jit:
        packer = ColumnPacker(list(values), values.shape[1], np.zeros(len(values)), use_jit, weights)
        return packer.compute_gram()[1:, 1:]
    weighted_values = values if weights is None else values * np.sqrt(weights)
    return weighted_values @ weighted_values.T


def compute_segment_grams(
    columns: Sequence[Floats], row_order: Ints, boundaries: Ints, shifts: Floats, weights: Floats | None, use_jit: bool
) -> Floats:
    """Compute the weighted Gram matrix of the constant and the shifted columns for each segment of rows.

    Args:
        row_order: Row indices, sorted by segment.
        boundaries: Segment k is `row_order[boundaries[k]:boundaries[k + 1]]`. Shape (segment_count + 1,).
        shifts: Value subtracted from each column in each segment, shape (column_count, segment_count).
        weights: Row weights in the order of `row_order`, or None for unit weights.

    Returns:
        Shape (column_count + 1, column_count + 1, segment_count).
    """
    size = len(columns) + 1
    if use_jit:
        packer = ColumnPacker(columns, len(row_order), shifts[:, 0], use_jit, weights, row_order)
        return np.asarray(_load_kernels().compute_segment_grams(packer._kernel_source, boundaries, shifts.T.copy()))

    segment_sizes = np.diff(boundaries)
    values = np.ones((size, len(row_order)))
    for destination, column, shift in zip(values[1:], columns, shifts, strict=True):
        np.subtract(column[row_order], np.repeat(shift, segment_sizes), out=destination)
    weighted_values = values if weights is None else values * weights

    is_nonempty = segment_sizes > 0
    segment_starts = boundaries[:-1][is_nonempty]
    grams = np.zeros((size, size, len(segment_sizes)))
    for i in range(size):
        for j in range(i + 1):
            segment_sums = np.add.reduceat(weighted_values[i] * values[j], segment_starts)
            grams[i, j, is_nonempty] = segment_sums
            grams[j, i, is_nonempty] = segment_sums
    return grams
