"""Numba kernels of `SparseBlocks`. Their time is the sum, over the levels, of the squared number of entries."""

from numba import uint64

from fitline.arrays import Floats, Ints
from fitline.linalg.jit import jit_compile


@jit_compile(fastmath={"contract"})
def add_weighted_grams(starts: Ints, indices: Ints, values: Floats, weights: Floats, lower: Floats) -> None:
    """Add the lower triangle of Σ BᵢᵀWᵢBᵢ to `lower`. Each level's `indices` must increase."""
    for level in range(len(starts) - 1):
        start = uint64(starts[level])
        for entry in range(start, uint64(starts[level + 1])):
            row = lower[indices[entry]]
            for right in range(len(values)):
                scale = 0.0
                for left in range(len(values)):
                    scale += values[left, entry] * weights[left, right, level]
                for other in range(start, entry + uint64(1)):
                    row[uint64(indices[other])] += scale * values[right, other]


@jit_compile(fastmath={"contract", "reassoc"})
def add_quadratic_forms(starts: Ints, indices: Ints, values: Floats, matrix: Floats, forms: Floats) -> None:
    """Add Bᵢ·`matrix`·Bᵢᵀ to `forms[:, :, i]`."""
    for level in range(len(starts) - 1):
        start = uint64(starts[level])
        stop = uint64(starts[level + 1])
        for entry in range(start, stop):
            row = matrix[indices[entry]]
            for right in range(len(values)):
                total = 0.0
                for other in range(start, stop):
                    total += row[uint64(indices[other])] * values[right, other]
                for left in range(len(values)):
                    forms[left, right, level] += values[left, entry] * total
