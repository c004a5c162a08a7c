"""The inner loops of `panel_kernels`, in explicit LLVM vectors. LLVM lowers them to any architecture's instructions.

A panel holds `panel_width` adjacent columns in row-major order. All addresses are integers, and offsets are in bytes.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fitline.linalg.cpu import FLOAT_BYTES, ROWS_PER_PREFETCH, TARGET_CPU
from fitline.linalg.jit import PREFETCH_TO_L2, emit_prefetch

_WIDTH = TARGET_CPU.vector_width
_VECTOR_BYTES = _WIDTH * FLOAT_BYTES
_PANEL_ROW_BYTES = TARGET_CPU.panel_width * FLOAT_BYTES
_DOUBLE = ir.DoubleType()
_INT32 = ir.IntType(32)
_INT64 = ir.IntType(64)
_VECTOR = ir.VectorType(_DOUBLE, _WIDTH)


class _VectorBuilder:
    """Emits loads, stores and vector arithmetic through an LLVM `builder`."""

    def __init__(self, builder: Any) -> None:
        self._builder = builder

    def advance_address(self, address: Any, index: Any, stride: Any) -> Any:
        """Emit `address` + `index`·`stride`. The last two may be Python integers."""
        index_value = _INT64(index) if isinstance(index, int) else index
        stride_value = _INT64(stride) if isinstance(stride, int) else stride
        return self._builder.add(address, self._builder.mul(index_value, stride_value))

    def load_value(self, value_type: Any, address: Any, offset: int = 0) -> Any:
        return self._builder.load(self._get_pointer(value_type, address, offset), align=FLOAT_BYTES, typ=value_type)

    def store_vector(self, vector: Any, address: Any, offset: int = 0) -> None:
        self._builder.store(vector, self._get_pointer(_VECTOR, address, offset), align=FLOAT_BYTES)

    def build_vector(self, scalars: list[Any]) -> Any:
        vector = ir.Constant(_VECTOR, ir.Undefined)
        for lane, scalar in enumerate(scalars):
            vector = self._builder.insert_element(vector, scalar, _INT32(lane))
        return vector

    def load_broadcast(self, address: Any, offset: int = 0) -> Any:
        return self.build_vector([self.load_value(_DOUBLE, address, offset)] * _WIDTH)

    def call_intrinsic(self, name: str, *vectors: Any, fastmath: tuple[str, ...] = ()) -> Any:
        function_type = ir.FunctionType(_VECTOR, [_VECTOR] * len(vectors))
        function = cgutils.get_or_insert_function(self._builder.module, function_type, f"llvm.{name}.v{_WIDTH}f64")
        return self._builder.call(function, vectors, fastmath=fastmath)

    def _get_pointer(self, value_type: Any, address: Any, offset: int) -> Any:
        pointer = self._builder.inttoptr(address, ir.IntType(8).as_pointer())
        return self._builder.bitcast(self._builder.gep(pointer, [_INT64(offset)]), value_type.as_pointer())


def define_tile_product(vector_count: int) -> Any:
    """Define `add_tile(left, right, row_count, out, out_stride, prefetch_list)`.

    It adds the products of `tile_height` columns at `left` with `vector_count` vectors of columns at `right` to the
    tile at `out`. `row_count` is a multiple of `ROWS_PER_PREFETCH`, and each such group of rows prefetches the next
    address in `prefetch_list`, so that reading the next chunk overlaps with the arithmetic.
    """
    cells = [(row, column) for row in range(TARGET_CPU.tile_height) for column in range(vector_count)]

    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        left, right, row_count, out, out_stride, prefetch_list = arguments
        vectors = _VectorBuilder(builder)
        sums = {cell: cgutils.alloca_once_value(builder, ir.Constant(_VECTOR, [0.0] * _WIDTH)) for cell in cells}
        out_rows = [vectors.advance_address(out, row, out_stride) for row in range(TARGET_CPU.tile_height)]
        for row, column in cells:
            emit_prefetch(builder, vectors.advance_address(out_rows[row], column, _VECTOR_BYTES))
        with cgutils.for_range(builder, builder.sdiv(row_count, _INT64(ROWS_PER_PREFETCH))) as loop:
            list_entry = vectors.advance_address(prefetch_list, loop.index, _INT64.width // 8)
            emit_prefetch(builder, vectors.load_value(_INT64, list_entry), PREFETCH_TO_L2)
            left_rows = vectors.advance_address(left, loop.index, ROWS_PER_PREFETCH * _PANEL_ROW_BYTES)
            right_rows = vectors.advance_address(right, loop.index, ROWS_PER_PREFETCH * _PANEL_ROW_BYTES)
            for offset in range(0, ROWS_PER_PREFETCH * _PANEL_ROW_BYTES, _PANEL_ROW_BYTES):
                right_vectors = [
                    vectors.load_value(_VECTOR, right_rows, offset + column * _VECTOR_BYTES)
                    for column in range(vector_count)
                ]
                for row in range(TARGET_CPU.tile_height):
                    broadcast = vectors.load_broadcast(left_rows, offset + row * FLOAT_BYTES)
                    for column, right_vector in enumerate(right_vectors):
                        total = sums[row, column]
                        updated = vectors.call_intrinsic("fmuladd", broadcast, right_vector, builder.load(total))
                        builder.store(updated, total)
        for row, column in cells:
            previous = vectors.load_value(_VECTOR, out_rows[row], column * _VECTOR_BYTES)
            updated = builder.fadd(previous, builder.load(sums[row, column]))
            vectors.store_vector(updated, out_rows[row], column * _VECTOR_BYTES)

    def define_intrinsic(
        _typing_context: Any, left: Any, right: Any, row_count: Any, out: Any, out_stride: Any, prefetch_list: Any
    ) -> Any:
        return types.void(*[types.int64] * 6), generate_code

    return intrinsic(define_intrinsic)


def define_vector_packing(*, is_adjacent: bool) -> Any:
    """Define `pack_vector(descriptor, row_indices, scales, row_count, out)`, which packs one vector of columns.

    `descriptor` is the address of five vectors: the columns' addresses, strides, shifts, minima and maxima. The last
    two are updated. Row i of the panel at `out` becomes (row `row_indices[i]` − shifts)·`scales[i]`. With
    `is_adjacent`, a row's values are consecutive in memory.
    """

    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        descriptor, row_indices, scales, row_count, out = arguments
        vectors = _VectorBuilder(builder)
        lane_offsets = range(0, _VECTOR_BYTES, FLOAT_BYTES)
        addresses = [vectors.load_value(_INT64, descriptor, offset) for offset in lane_offsets]
        strides = [vectors.load_value(_INT64, descriptor, _VECTOR_BYTES + offset) for offset in lane_offsets]
        shifts = vectors.load_value(_VECTOR, descriptor, 2 * _VECTOR_BYTES)
        extreme_offsets = {"minnum": 3 * _VECTOR_BYTES, "maxnum": 4 * _VECTOR_BYTES}
        extremes = {
            name: cgutils.alloca_once_value(builder, vectors.load_value(_VECTOR, descriptor, offset))
            for name, offset in extreme_offsets.items()
        }
        with cgutils.for_range(builder, row_count) as loop:
            row_index = vectors.load_value(_INT64, vectors.advance_address(row_indices, loop.index, FLOAT_BYTES))
            sources = [
                vectors.advance_address(address, row_index, stride)
                for address, stride in zip(addresses, strides, strict=True)
            ]
            if is_adjacent:
                values = vectors.load_value(_VECTOR, sources[0])
            else:
                values = vectors.build_vector([vectors.load_value(_DOUBLE, source) for source in sources])
            for name, extreme in extremes.items():
                updated = vectors.call_intrinsic(name, builder.load(extreme), values, fastmath=("nnan", "nsz"))
                builder.store(updated, extreme)
            scale = vectors.load_broadcast(vectors.advance_address(scales, loop.index, FLOAT_BYTES))
            packed = builder.fmul(builder.fsub(values, shifts), scale)
            vectors.store_vector(packed, vectors.advance_address(out, loop.index, _PANEL_ROW_BYTES))
        for name, offset in extreme_offsets.items():
            vectors.store_vector(builder.load(extremes[name]), descriptor, offset)

    def define_intrinsic(
        _typing_context: Any, descriptor: Any, row_indices: Any, scales: Any, row_count: Any, out: Any
    ) -> Any:
        return types.void(*[types.int64] * 5), generate_code

    return intrinsic(define_intrinsic)
