"""One small matrix Bᵢ for each level of a factor, and the sums over the levels that a mixed model needs.

Bᵢ has a row for each of the factor's k random columns, and `size` columns. The level axis is last, so that NumPy
loops over the levels and not over the small axes.
"""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from fitline.arrays import Floats, Ints


class LevelBlocks(Protocol):
    """The matrices Bᵢ, in dense or sparse storage."""

    def sum_weighted_grams(self, weights: Floats) -> Floats:
        """Compute Σ BᵢᵀWᵢBᵢ, shape (size, size), for symmetric `weights` of shape (k, k, level_count)."""

    def compute_quadratic_forms(self, matrix: Floats) -> Floats:
        """Compute Bᵢ·`matrix`·Bᵢᵀ, shape (k, k, level_count)."""

    def multiply(self, vectors: Floats) -> Floats:
        """Compute Bᵢ·`vectors`, shape (k, vector_count, level_count), for shape (size, vector_count)."""

    def multiply_transposed(self, vectors: Floats) -> Floats:
        """Compute Σ Bᵢᵀvᵢ, shape (size, vector_count), for shape (k, vector_count, level_count)."""


def multiply_blocks(left: Floats, right: Floats) -> Floats:
    """Multiply the matrices of each level: shapes (a, b, level_count) and (b, c, level_count)."""
    product: Floats = np.einsum("abl,bcl->acl", left, right)
    return product


def transform_blocks(matrix: Floats, blocks: Floats) -> Floats:
    """Compute `matrix`·Sᵢ·`matrix`ᵀ for symmetric `blocks` of shape (k, k, level_count)."""
    size, _, level_count = blocks.shape
    return (np.kron(matrix, matrix) @ blocks.reshape(size * size, level_count)).reshape(len(matrix), len(matrix), -1)


def invert_blocks(blocks: Floats) -> tuple[Floats, float]:
    """Invert positive definite matrices by Gauss-Jordan elimination. Also return the sum of their log determinants."""
    inverse = blocks.copy()
    log_determinant = 0.0
    for index in range(len(blocks)):
        pivots = inverse[index, index].copy()
        log_determinant += float(np.log(pivots).sum())
        column = inverse[:, index] / pivots
        row = inverse[index].copy()
        inverse -= column[:, None] * row
        inverse[index] = row / pivots
        inverse[:, index] = -column
        inverse[index, index] = 1 / pivots
    return inverse, log_determinant


@dataclass(frozen=True)
class DenseBlocks:
    """`values` has shape (k, size, level_count)."""

    values: Floats

    def sum_weighted_grams(self, weights: Floats) -> Floats:
        return self.multiply_transposed(multiply_blocks(weights, self.values))

    def compute_quadratic_forms(self, matrix: Floats) -> Floats:
        forms: Floats = np.einsum("aml,bml->abl", matrix @ self.values, self.values)
        return forms

    def multiply(self, vectors: Floats) -> Floats:
        return vectors.T @ self.values

    def multiply_transposed(self, vectors: Floats) -> Floats:
        total: Floats = (self.values @ vectors.swapaxes(1, 2)).sum(axis=0)
        return total


@dataclass(frozen=True)
class SparseBlocks:
    """Level i has the columns `indices[starts[i]:starts[i + 1]]`, whose entries are those columns of `values`."""

    starts: Ints
    indices: Ints
    values: Floats
    size: int

    def sum_weighted_grams(self, weights: Floats) -> Floats:
        from fitline.linalg.level_kernels import add_weighted_grams

        lower = np.zeros((self.size, self.size))
        add_weighted_grams(self.starts, self.indices, self.values, np.ascontiguousarray(weights), lower)
        gram = lower + lower.T
        np.fill_diagonal(gram, lower.diagonal())
        return gram

    def compute_quadratic_forms(self, matrix: Floats) -> Floats:
        from fitline.linalg.level_kernels import add_quadratic_forms

        forms = np.zeros((len(self.values), len(self.values), len(self.starts) - 1))
        add_quadratic_forms(self.starts, self.indices, self.values, np.ascontiguousarray(matrix), forms)
        return forms

    def _build_matrices(self) -> list[Any]:
        from scipy import sparse

        return [
            sparse.csr_array((row, self.indices, self.starts), (len(self.starts) - 1, self.size)) for row in self.values
        ]

    def multiply(self, vectors: Floats) -> Floats:
        return np.array([(matrix @ vectors).T for matrix in self._build_matrices()])

    def multiply_transposed(self, vectors: Floats) -> Floats:
        products = [matrix.T @ rows.T for matrix, rows in zip(self._build_matrices(), vectors, strict=True)]
        total: Floats = np.sum(products, axis=0)
        return total
