"""The Gram matrix of many columns, as a sum of outer products of rows in register tiles.

Each chunk of rows is shifted and packed into panels that fit in the L1 cache, and the next chunk is prefetched while
the tiles are computed. Only tiles that touch the lower triangle are computed.
"""

import numpy as np
from numba import uint64

from fitline.arrays import Floats, Ints, Mask
from fitline.linalg.cpu import CACHE_LINE_BYTES, FLOAT_BYTES, ROWS_PER_PREFETCH, TARGET_CPU
from fitline.linalg.gram_kernels import ColumnSource, allocate_aligned
from fitline.linalg.jit import jit_compile
from fitline.linalg.vector_intrinsics import define_tile_product, define_vector_packing

_WIDTH = TARGET_CPU.vector_width
_PANEL_WIDTH = TARGET_CPU.panel_width
_TILE_HEIGHT = TARGET_CPU.tile_height
_CONSTANTS = np.array([1.0, 0.0])  # The constant column and the padding columns read these with a stride of zero.

_add_narrow_tile = define_tile_product(1)
_add_medium_tile = define_tile_product(2)
_add_full_tile = define_tile_product(3)
_pack_adjacent_columns = define_vector_packing(is_adjacent=True)
_pack_separate_columns = define_vector_packing(is_adjacent=False)


@jit_compile()
def _select_rows(source: ColumnSource, start: int, row_count: int, row_indices: Ints, scales: Floats) -> None:
    """Write the source index and the square root of the weight of `row_count` rows, from the row at `start`."""
    for i in range(row_count):
        row_indices[i] = source.row_indices[uint64(start + i)] if len(source.row_indices) else start + i
        scales[i] = source.sqrt_weights[uint64(start + i)] if len(source.sqrt_weights) else 1.0


@jit_compile()
def _list_cache_lines(streams: Ints, row_indices: Ints, row_count: int, out: Ints) -> int:
    """List an address in each cache line of the given rows, and return their number.

    Args:
        streams: Address, stride and row step of each sequence of cache lines, shape (stream_count, 3).
    """
    line_count = 0
    for stream in range(len(streams)):
        for i in range(0, row_count, streams[stream, 2]):
            out[uint64(line_count)] = streams[stream, 0] + row_indices[uint64(i)] * streams[stream, 1]
            line_count += 1
    return line_count


@jit_compile()
def _add_tiles(panels: Floats, size: int, row_count: int, gram: Floats, cache_lines: Ints, line_count: int) -> None:
    """Add the products of the first `size` columns of `panels` to the lower triangle of `gram`."""
    out_stride = gram.strides[0]
    line_index = 0
    for left_start in range(0, size, _PANEL_WIDTH):
        left_panel = panels.ctypes.data + left_start // _PANEL_WIDTH * panels.strides[0]
        for right_start in range(0, left_start + 1, _PANEL_WIDTH):
            right = panels.ctypes.data + right_start // _PANEL_WIDTH * panels.strides[0]
            for top in range(left_start, min(left_start + _PANEL_WIDTH, size), _TILE_HEIGHT):
                left = left_panel + (top - left_start) * FLOAT_BYTES
                out = gram.ctypes.data + top * out_stride + right_start * FLOAT_BYTES
                prefetch_list = cache_lines.ctypes.data + min(line_index, line_count) * cache_lines.itemsize
                line_index += row_count // ROWS_PER_PREFETCH
                tile_width = min(top + _TILE_HEIGHT, size) - right_start
                if tile_width > 2 * _WIDTH:
                    _add_full_tile(left, right, row_count, out, out_stride, prefetch_list)
                elif tile_width > _WIDTH:
                    _add_medium_tile(left, right, row_count, out, out_stride, prefetch_list)
                else:
                    _add_narrow_tile(left, right, row_count, out, out_stride, prefetch_list)


@jit_compile()
def _accumulate_gram(
    source: ColumnSource,
    row_count: int,
    descriptors: Floats,
    is_adjacent: Mask,
    streams: Ints,
    panels: Floats,
    gram: Floats,
) -> None:
    panel_rows = panels.shape[1]
    row_indices = np.empty(panel_rows, dtype=np.int64)
    scales = np.empty(panel_rows)
    cache_lines = np.full((len(streams) + 1) * panel_rows, panels.ctypes.data, dtype=np.int64)
    zero = row_count - row_count  # A literal 0 would make Numba compile a second version of `_select_rows`.
    _select_rows(source, zero, min(panel_rows, row_count), row_indices, scales)
    for start in range(0, row_count, panel_rows):
        chunk_rows = min(panel_rows, row_count - start)
        for vector in range(len(descriptors)):
            descriptor = descriptors.ctypes.data + vector * descriptors.strides[0]
            panel, column = divmod(vector * _WIDTH, _PANEL_WIDTH)
            out = panels.ctypes.data + panel * panels.strides[0] + column * FLOAT_BYTES
            if is_adjacent[vector]:
                _pack_adjacent_columns(descriptor, row_indices.ctypes.data, scales.ctypes.data, chunk_rows, out)
            else:
                _pack_separate_columns(descriptor, row_indices.ctypes.data, scales.ctypes.data, chunk_rows, out)
        padded_rows = chunk_rows + -chunk_rows % ROWS_PER_PREFETCH
        panels[:, chunk_rows:padded_rows] = 0.0
        next_rows = min(panel_rows, row_count - start - chunk_rows)
        _select_rows(source, start + chunk_rows, next_rows, row_indices, scales)
        line_count = _list_cache_lines(streams, row_indices, next_rows, cache_lines)
        _add_tiles(panels, len(source.shift) + 1, padded_rows, gram, cache_lines, line_count)


def _find_streams(source: ColumnSource) -> Ints:
    """Return the address, stride and row step of the columns that begin a new cache line, shape (stream_count, 3)."""
    addresses, strides = source.layout
    _, first_indices = np.unique(addresses // CACHE_LINE_BYTES, return_index=True)
    rows_per_line = CACHE_LINE_BYTES // np.abs(strides).clip(FLOAT_BYTES, CACHE_LINE_BYTES)
    row_steps = np.ones_like(strides) if len(source.row_indices) else rows_per_line
    return np.column_stack([addresses, strides, row_steps])[first_indices]


def should_use_panels(source: ColumnSource) -> bool:
    """Return whether this kernel is faster for `source` than the dot products of `gram_kernels`."""
    return len(source.shift) >= TARGET_CPU.get_min_panel_columns(is_row_major=source.layout[1, 0] > FLOAT_BYTES)


def compute_panel_gram(source: ColumnSource, row_count: int) -> Floats:
    """Compute the weighted Gram matrix of the constant and the shifted columns, and update `source.column_ranges`."""
    column_count = len(source.shift)
    size = column_count + 1  # The constant follows the columns, so that it does not misalign their vectors.
    vector_count = -(-size // _WIDTH)
    layout = np.zeros((2, vector_count * _WIDTH), dtype=np.int64)
    layout[0] = _CONSTANTS[1:].ctypes.data
    layout[0, column_count] = _CONSTANTS.ctypes.data
    layout[:, :column_count] = source.layout
    fields = np.zeros((5, vector_count * _WIDTH))
    fields[:2] = layout.view(np.float64)
    fields[2, :column_count] = source.shift
    fields[3:, :column_count] = source.column_ranges
    descriptors = fields.reshape(5, vector_count, _WIDTH).swapaxes(0, 1).copy()
    address_steps, stride_steps = np.diff(layout.reshape(2, vector_count, _WIDTH))
    is_adjacent = ((address_steps == FLOAT_BYTES) & (stride_steps == 0)).all(axis=1)

    panel_count = -(-size // _PANEL_WIDTH)
    panels = allocate_aligned((panel_count, TARGET_CPU.panel_rows, _PANEL_WIDTH))
    lower = allocate_aligned((panel_count * _PANEL_WIDTH, panel_count * _PANEL_WIDTH))
    _accumulate_gram(source, row_count, descriptors, is_adjacent, _find_streams(source), panels, lower)
    source.column_ranges[:] = descriptors[:, 3:].swapaxes(0, 1).reshape(2, -1)[:, :column_count]
    gram = np.empty((size, size))
    _mirror_with_constant_first(lower, gram)
    return gram


@jit_compile()
def _mirror_with_constant_first(lower: Floats, out: Floats) -> None:
    """Fill the symmetric matrix `out` from a lower triangle whose constant is in the last position of `out`."""
    size = len(out)
    for i in range(size):
        row = (i + 1) % size
        out[row, 0] = out[0, row] = lower[size - 1, i]
        for j in range(min(i + 1, size - 1)):
            out[row, j + 1] = out[j + 1, row] = lower[i, j]
