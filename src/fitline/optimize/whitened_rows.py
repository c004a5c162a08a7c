"""Whitened rows and the linear algebra that the multi-pass solvers share.

Whitening transforms the design matrix to orthogonal columns of equal norm, so the solvers see a well-conditioned
problem regardless of the units and correlations of the features.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Final, Protocol, TypeVar

import numpy as np

from fitline.arrays import Floats, Ints
from fitline.caching import cached_property
from fitline.linalg.packing import compute_weighted_gram

Value = TypeVar("Value")

TINY: Final = 1e-300  # keeps a denominator or a scale strictly positive
_RIDGE_PER_DIAGONAL = 1e-14
_RIDGE_PER_MAX_DIAGONAL = 1e-20


class WhitenedRowSource(Protocol):
    """A source of whitened rows that is processed one chunk at a time."""

    def map_reduce(
        self, map_chunk: Callable[["WhitenedRows"], Value], merge: Callable[[Value, Value], Value], /
    ) -> Value:
        """Apply `map_chunk` to each chunk and combine the results with `merge`."""


@dataclass(frozen=True)
class WhitenedRows:
    """A chunk of rows in memory, in whitened coordinates.

    Attributes:
        coordinates: The transposed whitened design matrix, shape (parameter_count, row_count). Formulas write z for
            one of its columns.
        target: The response y, shape (row_count,).
        frequencies: The number of observations that each row represents, shape (row_count,). It includes inverse
            sampling probabilities, so it may be fractional.
        row_indices: The index of each row in the source table, shape (row_count,).
        use_jit: Whether the source table is large enough to amortize JIT compilation.
    """

    coordinates: Floats
    target: Floats
    frequencies: Floats
    row_indices: Ints
    use_jit: bool = False

    def map_reduce(
        self, map_chunk: Callable[["WhitenedRows"], Value], merge: Callable[[Value, Value], Value], /
    ) -> Value:
        """Implement `WhitenedRowSource` with these rows as the only chunk."""
        return map_chunk(self)

    def take_rows(self, indices: Ints) -> "WhitenedRows":
        """Copy the rows at `indices`, which are relative to this chunk."""
        return WhitenedRows(
            coordinates=self.coordinates.take(indices, axis=1),
            target=self.target[indices],
            frequencies=self.frequencies[indices],
            row_indices=self.row_indices[indices],
        )

    @staticmethod
    def concatenate(chunks: Sequence["WhitenedRows"]) -> "WhitenedRows":
        """Concatenate the rows of `chunks` in order."""
        return WhitenedRows(
            coordinates=np.concatenate([chunk.coordinates for chunk in chunks], axis=-1),
            target=np.concatenate([chunk.target for chunk in chunks]),
            frequencies=np.concatenate([chunk.frequencies for chunk in chunks]),
            row_indices=np.concatenate([chunk.row_indices for chunk in chunks]),
        )

    @cached_property
    def row_norms(self) -> Floats:
        """‖z‖ for each row: the largest change in its residual when the coefficients change by a unit vector."""
        row_norms: Floats = np.sqrt(np.einsum("ij,ij->j", self.coordinates, self.coordinates))
        return row_norms

    def compute_residuals(self, coef: Floats) -> Floats:
        """Compute y − zᵀ·coef for each row.

        `coef` has shape (..., parameter_count), and the result has shape (..., row_count).
        """
        return self.target - coef @ self.coordinates

    def compute_gram(self, weights: Floats) -> Floats:
        """Compute the Gram matrix Σ frequency·weight·z·zᵀ, shape (parameter_count, parameter_count).

        `weights` must broadcast to shape (row_count,), and may be negative.
        """
        total_weights = weights * self.frequencies
        if self.use_jit and total_weights.min() >= 0:
            return compute_weighted_gram(self.coordinates, total_weights, self.use_jit)
        gram: Floats = (self.coordinates * total_weights) @ self.coordinates.T
        return gram


def solve_regularized(matrix: Floats, vector: Floats) -> Floats:
    """Solve positive semidefinite systems, with a ridge term near rounding level added to the diagonal.

    The ridge term keeps a singular system solvable, with a zero solution in the directions that no row determines.

    Args:
        matrix: One matrix or a stack, shape (..., size, size).
        vector: The right-hand sides, shape (..., size).
    """
    diagonal = np.einsum("...ii->...i", matrix)
    max_diagonal = diagonal.max(axis=-1, keepdims=True)
    ridge = _RIDGE_PER_DIAGONAL * diagonal + _RIDGE_PER_MAX_DIAGONAL * max_diagonal + TINY
    regularized = matrix + np.eye(matrix.shape[-1]) * ridge[..., None]
    solution: Floats = np.linalg.solve(regularized, vector[..., None])[..., 0]
    return solution


def compute_weighted_quantile(values: Floats, frequencies: Floats, rank: float) -> float:
    """Compute the value at which the cumulative frequency reaches `rank`.

    If `rank` is exactly on the boundary between two values, the result is their midpoint.
    """
    order = np.argsort(values)
    cumulative_frequencies = np.cumsum(frequencies[order])
    last_index = len(order) - 1
    lower_index = min(int(np.searchsorted(cumulative_frequencies, rank, "left")), last_index)
    upper_index = min(int(np.searchsorted(cumulative_frequencies, rank, "right")), last_index)
    return float(values[order[lower_index]] / 2 + values[order[upper_index]] / 2)
