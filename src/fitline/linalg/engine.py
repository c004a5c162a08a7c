"""The choice between NumPy and the compiled kernels.

The two sum in different orders, so their results can differ in the last digit. The choice therefore depends on the
size of the input alone, never on earlier calls, and identical calls give identical results.
"""

import os
import sys

# Starting Numba takes a third of a second, once per process. Below this size a whole NumPy fit takes a tenth of that.
MIN_JIT_ELEMENT_COUNT = 4_000_000


def should_use_jit(element_count: int) -> bool:
    """Return whether a table with `element_count` values is processed by the compiled kernels."""
    return element_count >= MIN_JIT_ELEMENT_COUNT and not is_jit_disabled()


def is_jit_disabled() -> bool:
    """Return whether Numba is switched off. The kernels that read memory by address cannot run as Python."""
    return os.environ.get("NUMBA_DISABLE_JIT", "0") not in ("", "0")


def is_jit_loaded() -> bool:
    """Return whether the compiled kernels have started. Only a kernel that matches NumPy bit for bit may rely on it."""
    return "fitline.linalg.gram_kernels" in sys.modules
