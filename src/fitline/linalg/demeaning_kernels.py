"""Compiled matrix products for fixed effects in large tables. `demeaning` defines the notation.

The kernel processes four columns at a time, which fill one vector register.
"""

import numpy as np
from numba import uint64

from fitline.arrays import Floats, Ints
from fitline.linalg.jit import jit_compile


@jit_compile()
def project_through_primary_factor(
    row_starts: Ints, secondary_levels: Ints, entry_weights: Floats, primary_weights: Floats, values: Floats
) -> Floats:
    """Compute Cᵀ·D⁻¹·C·values: average `values` within each primary level, and scatter-add the means back.

    Args:
        row_starts: The CSR row pointers of C, shape (primary_level_count + 1,).
        secondary_levels: The CSR column indices of C, shape (entry_count,).
        entry_weights: The CSR entries of C, shape (entry_count,), or an empty array if all are 1.
        primary_weights: The diagonal of D, shape (primary_level_count,).
        values: Shape (secondary_level_count, 4), which is also the shape of the result.
    """
    result = np.zeros_like(values)
    is_weighted = len(entry_weights) > 0
    for primary_level in range(len(primary_weights)):
        # Unsigned indices avoid Numba's handling of negative indices.
        start = uint64(row_starts[primary_level])
        stop = uint64(row_starts[primary_level + 1])
        sum_0 = sum_1 = sum_2 = sum_3 = 0.0
        for entry in range(start, stop):
            level = uint64(secondary_levels[entry])
            weight = entry_weights[entry] if is_weighted else 1.0
            sum_0 += weight * values[level, 0]
            sum_1 += weight * values[level, 1]
            sum_2 += weight * values[level, 2]
            sum_3 += weight * values[level, 3]
        inverse_weight = 1 / primary_weights[primary_level]
        for entry in range(start, stop):
            level = uint64(secondary_levels[entry])
            weight = entry_weights[entry] * inverse_weight if is_weighted else inverse_weight
            # All loads precede the stores, so that the compiler can vectorize them.
            updated_0 = result[level, 0] + weight * sum_0
            updated_1 = result[level, 1] + weight * sum_1
            updated_2 = result[level, 2] + weight * sum_2
            updated_3 = result[level, 3] + weight * sum_3
            result[level, 0] = updated_0
            result[level, 1] = updated_1
            result[level, 2] = updated_2
            result[level, 3] = updated_3
    return result
