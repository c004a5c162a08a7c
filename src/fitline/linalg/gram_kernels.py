"""Numba kernels for `packing`. Columns are passed by address and stride, so one compilation handles every layout."""

import math
from typing import NamedTuple

import numpy as np
from numba import uint64

from fitline.arrays import Floats, Ints
from fitline.linalg.cpu import CACHE_LINE_BYTES, FLOAT_BYTES, FLOATS_PER_CACHE_LINE
from fitline.linalg.jit import as_float_pointer, fast_max, fast_min, jit_compile, prefetch

CHUNK_ROWS = 256  # A buffer of this many rows stays in the cache.

_BUFFER_STRIDE = CHUNK_ROWS + FLOATS_PER_CACHE_LINE  # The padding maps the buffer's rows to different cache sets.
_TILE_SIZE = 3  # `_accumulate_gram_tiles` is unrolled for this size.


class ColumnSource(NamedTuple):
    """The input columns and the working memory of the kernels.

    Attributes:
        layout: Address (row 0) and stride in bytes (row 1) of each column, shape (2, column_count).
        row_indices: The rows to read; empty for all rows.
        shift: Value subtracted from each column, shape (column_count,).
        sqrt_weights: Square root of each row's weight; empty for unit weights.
        column_ranges: Running minimum and maximum of each column, shape (2, column_count).
        gather_buffer: Scratch space for one chunk of a noncontiguous column, shape (CHUNK_ROWS,).
    """

    layout: Ints
    row_indices: Ints
    shift: Floats
    sqrt_weights: Floats
    column_ranges: Floats
    gather_buffer: Floats


@jit_compile()
def _shift_and_scale(values: Floats, scales: Floats, shift: float, out: Floats, row_count: int) -> tuple[float, float]:
    """Write (`values` − `shift`)·`scales` to `out`, and return the minimum and maximum of `values`."""
    minimum = maximum = values[0]
    for i in range(row_count):
        value = values[i]
        minimum = fast_min(minimum, value)
        maximum = fast_max(maximum, value)
        out[i] = (value - shift) * scales[i]
    return minimum, maximum


@jit_compile()
def _gather_rows(address: int, stride: int, row_indices: Ints, start: int, row_count: int, out: Floats) -> None:
    """Copy `row_count` values of one strided or indexed column to `out`."""
    if len(row_indices):
        for i in range(row_count):
            out[i] = as_float_pointer(address + row_indices[uint64(start + i)] * stride)[0]
    else:
        for i in range(row_count):
            out[i] = as_float_pointer(address + (start + i) * stride)[0]


@jit_compile()
def _prefetch_chunk(address: int, stride: int, row_indices: Ints, start: int, column_index: int) -> None:
    """Prefetch one column's portion of the chunk that begins at row `start`.

    For a contiguous column, that is its own values. In row-major data, each column prefetches a different range of
    the chunk's memory.
    """
    if not len(row_indices):
        offset = 0 if stride == FLOAT_BYTES else FLOAT_BYTES * CHUNK_ROWS * column_index
        for cache_line in range(CHUNK_ROWS // FLOATS_PER_CACHE_LINE):
            prefetch(address + start * stride + CACHE_LINE_BYTES * cache_line + offset)
    elif stride > FLOAT_BYTES and column_index % FLOATS_PER_CACHE_LINE == 0:
        for i in range(start, min(start + CHUNK_ROWS, len(row_indices))):
            prefetch(address + row_indices[uint64(i)] * stride)


@jit_compile()
def _pack_chunk(source: ColumnSource, start: int, row_count: int, out: Floats, out_offset: int) -> None:
    """Pack at most `CHUNK_ROWS` rows into `out[:, out_offset:]`, and update `source.column_ranges`."""
    layout, row_indices, shift, sqrt_weights, column_ranges, gather_buffer = source
    out_address = out.ctypes.data + FLOAT_BYTES * out_offset
    out_stride = out.strides[0]
    gathered_values = as_float_pointer(gather_buffer.ctypes.data)
    scales = as_float_pointer(out_address)  # Row 0 of `out`, the weighted constant.
    for i in range(row_count):
        scales[i] = sqrt_weights[uint64(start + i)] if len(sqrt_weights) else 1.0
    for j in range(len(shift)):
        address = layout[0, j]
        stride = layout[1, j]
        if stride == FLOAT_BYTES and not len(row_indices):
            values = as_float_pointer(address + FLOAT_BYTES * start)
        else:
            _gather_rows(address, stride, row_indices, start, row_count, gathered_values)
            values = gathered_values
        _prefetch_chunk(address, stride, row_indices, start + CHUNK_ROWS, j)
        destination = as_float_pointer(out_address + (j + 1) * out_stride)
        minimum, maximum = _shift_and_scale(values, scales, shift[j], destination, row_count)
        column_ranges[0, j] = fast_min(column_ranges[0, j], minimum)
        column_ranges[1, j] = fast_max(column_ranges[1, j], maximum)


@jit_compile()
def pack_rows(source: ColumnSource, start: int, row_count: int, out: Floats) -> None:
    """Pack `row_count` rows from index `start` into `out`, shape (column_count + 1, at least `row_count`)."""
    for offset in range(0, row_count, CHUNK_ROWS):
        _pack_chunk(source, start + offset, min(CHUNK_ROWS, row_count - offset), out, offset)


@jit_compile(fastmath={"reassoc", "contract"})
def _accumulate_gram_tiles(buffer: Floats, row_count: int, gram: Floats) -> None:
    """Add the upper triangle of `buffer`·`buffer`ᵀ to `gram` in 3 × 3 tiles, whose sums stay in vector registers."""
    for top in range(0, len(buffer), _TILE_SIZE):
        for left in range(top, len(buffer), _TILE_SIZE):
            s00 = s01 = s02 = s10 = s11 = s12 = s20 = s21 = s22 = 0.0
            for i in range(row_count):
                x0, x1, x2 = buffer[top, i], buffer[top + 1, i], buffer[top + 2, i]
                y0, y1, y2 = buffer[left, i], buffer[left + 1, i], buffer[left + 2, i]
                s00 += x0 * y0
                s01 += x0 * y1
                s02 += x0 * y2
                s10 += x1 * y0
                s11 += x1 * y1
                s12 += x1 * y2
                s20 += x2 * y0
                s21 += x2 * y1
                s22 += x2 * y2
            for k, tile_sum in enumerate((s00, s01, s02, s10, s11, s12, s20, s21, s22)):
                gram[top + k // _TILE_SIZE, left + k % _TILE_SIZE] += tile_sum


@jit_compile()
def _accumulate_segment_grams(
    source: ColumnSource, boundaries: Ints, shifts: Floats, buffer: Floats, grams: Floats
) -> None:
    """Add each segment's upper triangle to `grams`, shape (segment_count, padded_size, padded_size)."""
    for segment in range(len(grams)):
        for j in range(len(source.shift)):
            source.shift[j] = shifts[segment, j]
        for start in range(boundaries[segment], boundaries[segment + 1], CHUNK_ROWS):
            row_count = min(CHUNK_ROWS, boundaries[segment + 1] - start)
            zero_offset = start - start  # A literal 0 would make Numba compile a second version of `_pack_chunk`.
            _pack_chunk(source, start, row_count, buffer, zero_offset)
            _accumulate_gram_tiles(buffer, row_count, grams[segment])


def allocate_aligned(shape: tuple[int, ...]) -> Floats:
    """Allocate zeros that start at a cache line, because vector loads are fastest when they do not cross one."""
    element_count = math.prod(shape)
    allocation = np.zeros(element_count + FLOATS_PER_CACHE_LINE)
    start = -allocation.ctypes.data % CACHE_LINE_BYTES // FLOAT_BYTES
    return allocation[start : start + element_count].reshape(shape)


def compute_segment_grams(source: ColumnSource, boundaries: Ints, shifts: Floats) -> Floats:
    """Compute the weighted Gram matrix of the constant and the shifted columns for each segment of rows.

    Args:
        boundaries: Start index of each segment, then the end of the last segment; shape (segment_count + 1,).
        shifts: Shape (segment_count, column_count). Each row in turn overwrites `source.shift`.

    Returns:
        Shape (column_count + 1, column_count + 1, segment_count).
    """
    size = shifts.shape[1] + 1
    padded_size = size + -size % _TILE_SIZE
    buffer = allocate_aligned((padded_size, _BUFFER_STRIDE))
    upper_triangles = np.zeros((len(shifts), padded_size, padded_size))
    _accumulate_segment_grams(source, boundaries, shifts, buffer, upper_triangles)
    i, j = np.indices((size, size))
    return np.asarray(upper_triangles.transpose(1, 2, 0)[np.minimum(i, j), np.maximum(i, j)])


@jit_compile(fastmath={"contract"})
def _write_linear_combination(layout: Ints, shift: Floats, coefficients: Floats, out: Floats) -> None:
    no_row_indices = layout[0, :0]
    for start in range(0, len(out), CHUNK_ROWS):
        row_count = min(CHUNK_ROWS, len(out) - start)
        totals = as_float_pointer(out.ctypes.data + FLOAT_BYTES * start)
        for i in range(row_count):
            totals[i] = coefficients[0]
        for j in range(len(shift)):
            stride = layout[1, j]
            coefficient = coefficients[j + 1]
            column_shift = shift[j]
            address = layout[0, j] + start * stride
            _prefetch_chunk(layout[0, j], stride, no_row_indices, start + CHUNK_ROWS, j)
            if stride == FLOAT_BYTES:  # A separate loop, so that LLVM vectorizes the contiguous case.
                for i in range(row_count):
                    totals[i] += coefficient * (as_float_pointer(address)[i] - column_shift)
            else:
                for i in range(row_count):
                    totals[i] += coefficient * (as_float_pointer(address + i * stride)[0] - column_shift)


def compute_linear_combination(source: ColumnSource, coefficients: Floats, row_count: int) -> Floats:
    """Compute `coefficients[0]` + Σ `coefficients[j + 1]`·(column j − shift j), shape (row_count,).

    The row indices and weights of `source` are ignored.
    """
    out = np.empty(row_count)
    _write_linear_combination(source.layout, source.shift, np.array(coefficients), out)
    return out
