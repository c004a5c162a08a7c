"""The Numba decorator and LLVM intrinsics of the kernels. Importing Numba takes about 0.3 s, so import this lazily."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

from llvmlite import ir
from numba import njit, types
from numba.core.caching import FunctionCache
from numba.extending import intrinsic

Function = TypeVar("Function", bound=Callable[..., Any])

# Arguments of llvm.prefetch.
_PREFETCH_READ = 0
PREFETCH_TO_L2 = 2
_PREFETCH_TO_L1 = 3
_PREFETCH_DATA_CACHE = 1


class _FaultTolerantCache(FunctionCache):  # type: ignore[misc]
    """Numba's disk cache, modified to treat a corrupt or unwritable file as a cache miss."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except Exception:  # Unpickling a corrupt file can raise any exception.
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, result: Any) -> None:
        with suppress(Exception):  # Saving also unpickles the index file.
            super().save_overload(signature, result)


def jit_compile(**options: Any) -> Callable[[Function], Function]:
    """Return a decorator that compiles a function on its first call, passing `options` to `numba.njit`.

    The compiled function releases the GIL, and is cached on disk if Numba finds a writable directory.
    """

    def decorate(function: Function) -> Function:
        dispatcher = njit(nogil=True, error_model="numpy", **options)(function)
        with suppress(RuntimeError):  # Neither the installation directory nor the home directory is writable.
            dispatcher._cache = _FaultTolerantCache(function)
        return cast(Function, dispatcher)

    return decorate


def _define_float_pointer(_typing_context: Any, address: Any) -> Any:
    """Define `as_float_pointer(address)`, which casts an integer address to a float64 pointer."""
    pointer_type = types.CPointer(types.float64)

    def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(pointer_type))

    return pointer_type(address), generate_code


def emit_prefetch(builder: Any, address: Any, locality: int = _PREFETCH_TO_L1) -> None:
    """Emit an instruction that starts loading a cache line, and never faults on an invalid address."""
    byte_pointer = ir.IntType(8).as_pointer()
    int32 = ir.IntType(32)
    function_type = ir.FunctionType(ir.VoidType(), [byte_pointer, int32, int32, int32])
    function = builder.module.declare_intrinsic("llvm.prefetch", [byte_pointer], function_type)
    pointer = builder.inttoptr(address, byte_pointer)
    builder.call(function, [pointer, int32(_PREFETCH_READ), int32(locality), int32(_PREFETCH_DATA_CACHE)])


def _define_prefetch(_typing_context: Any, address: Any) -> Any:
    """Define `prefetch(address)`."""

    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        emit_prefetch(builder, arguments[0])

    return types.void(types.int64), generate_code


def _wrap_binary_intrinsic(llvm_name: str) -> Any:
    """Wrap an LLVM intrinsic of two float64 arguments. The result is undefined if an argument is NaN."""

    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        double = ir.DoubleType()
        function = builder.module.declare_intrinsic(llvm_name, [double], ir.FunctionType(double, [double, double]))
        return builder.call(function, arguments, fastmath=("nnan", "nsz"))

    def define_intrinsic(_typing_context: Any, left: Any, right: Any) -> Any:
        return types.float64(types.float64, types.float64), generate_code

    return intrinsic(define_intrinsic)


# LLVM vectorizes these intrinsics, whereas it compiles a comparison to a branch.
fast_min = _wrap_binary_intrinsic("llvm.minnum")
fast_max = _wrap_binary_intrinsic("llvm.maxnum")
as_float_pointer = intrinsic(_define_float_pointer)
prefetch = intrinsic(_define_prefetch)
