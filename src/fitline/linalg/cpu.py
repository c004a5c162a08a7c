"""The properties of the target CPU, and the tile shapes of the Gram kernels that follow from them."""

import platform
from dataclasses import dataclass
from pathlib import Path

from llvmlite.binding import get_host_cpu_features
from numba import config

FLOAT_BYTES = 8
CACHE_LINE_BYTES = 64
FLOATS_PER_CACHE_LINE = CACHE_LINE_BYTES // FLOAT_BYTES
# With three vectors per tile row, each broadcast value feeds three multiply-adds, so loads are not the bottleneck.
VECTORS_PER_PANEL = 3
ROWS_PER_PREFETCH = 4

_DEFAULT_L1_BYTES = 32 * 1024
_L1_SIZE_PATH = Path("/sys/devices/system/cpu/cpu0/cache/index0/size")
_MAX_L1_FRACTION = 0.75  # of the L1 cache that the two panels of a product may occupy


@dataclass(frozen=True)
class Cpu:
    """A CPU's floats per vector register, number of vector registers, and L1 data cache size in bytes."""

    vector_width: int
    register_count: int
    l1_bytes: int

    @property
    def panel_width(self) -> int:
        """The number of columns in a panel, which is also the width of a tile."""
        return VECTORS_PER_PANEL * self.vector_width

    @property
    def tile_height(self) -> int:
        """The largest divisor of the panel width whose sums fit in registers, beside one row and one broadcast."""
        max_height = (self.register_count - VECTORS_PER_PANEL - 1) // VECTORS_PER_PANEL
        return max(height for height in range(1, max_height + 1) if self.panel_width % height == 0)

    @property
    def panel_rows(self) -> int:
        """The number of rows per panel at which two panels stay in the L1 cache."""
        row_count = int(_MAX_L1_FRACTION * self.l1_bytes) // (2 * self.panel_width * FLOAT_BYTES)
        return row_count - row_count % FLOATS_PER_CACHE_LINE

    def get_min_panel_columns(self, *, is_row_major: bool) -> int:
        """Return the column count from which outer products beat dot products.

        Outer products need full tiles, and each method is cheaper for the layout that it need not transpose.
        """
        return self.panel_width - 1 if is_row_major else 2 * self.panel_width


def describe_cpu(features: str, machine: str, l1_bytes: int) -> Cpu:
    """Describe a CPU from its LLVM feature string, such as "+avx2,-avx512f", and its architecture's name."""
    enabled_features = {feature[1:] for feature in features.split(",") if feature.startswith("+")}
    if "avx512f" in enabled_features:
        return Cpu(8, 32, l1_bytes)
    if enabled_features & {"avx", "avx2"}:
        return Cpu(4, 16, l1_bytes)
    is_arm = machine.lower() in ("aarch64", "arm64")
    return Cpu(2, 32 if is_arm else 16, l1_bytes)


def _read_l1_bytes() -> int:
    try:
        return int(_L1_SIZE_PATH.read_text().strip().removesuffix("K")) * 1024
    except (OSError, ValueError):
        return _DEFAULT_L1_BYTES


def _get_target_features() -> str:
    """Return the features that Numba compiles for. NUMBA_CPU_FEATURES overrides the host's."""
    return str(get_host_cpu_features().flatten() if config.CPU_FEATURES is None else config.CPU_FEATURES)


TARGET_CPU = describe_cpu(_get_target_features(), platform.machine(), _read_l1_bytes())
