"""A dense or sparse design matrix in memory, with implicit weighting, centering and scaling.

The operator is A = diag(√w)·(X − 1·μᵀ)·diag(1 / s), for row weights w that sum to 1, column centers μ and column scales
s. X is shared and never modified, so a sparse X stays sparse, and a fold is only another weight vector.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fitline.arrays import EPSILON, Floats, Ints

Matrix = Any  # a NumPy array, or a SciPy sparse array in CSC layout


def is_sparse(values: object) -> bool:
    """Return whether `values` is a SciPy sparse array or matrix, without importing SciPy."""
    return hasattr(values, "tocsc") and hasattr(values, "nnz")


@dataclass(frozen=True)
class FeatureMatrix:
    """The operator A of the module's description.

    Attributes:
        values: X, shape (row_count, column_count).
        sqrt_weights: √w, shape (row_count,).
        centers: μ, shape (column_count,).
        scales: s, shape (column_count,).
        squared_norms: The squared norm of each column of A, shape (column_count,). It is 0 for a constant column.
    """

    values: Matrix
    sqrt_weights: Floats
    centers: Floats
    scales: Floats
    squared_norms: Floats

    @staticmethod
    def from_moments(
        values: Matrix, weights: Floats, moments: "ColumnMoments", *, standardize: bool, centers: Floats | None = None
    ) -> "FeatureMatrix":
        """Create the operator for normalized `weights` and the columns' `moments`. `centers` defaults to the means."""
        scales = np.ones(len(moments.means))
        if standardize:
            scales = np.where(moments.variances > 0, np.sqrt(moments.variances), 1.0)
        centers = moments.means if centers is None else centers
        second_moments = moments.variances + np.square(moments.means - centers)
        return FeatureMatrix(values, np.sqrt(weights), centers, scales, second_moments / np.square(scales))

    @staticmethod
    def from_values(values: Floats, scales: Floats) -> "FeatureMatrix":
        """Create the operator of a dense matrix that is already weighted and centered."""
        squared_norms = np.square(values / scales).sum(axis=0)
        return FeatureMatrix(values, np.ones(len(values)), np.zeros(len(scales)), scales, squared_norms)

    @property
    def row_count(self) -> int:
        """The number of rows, including those of weight zero."""
        return len(self.sqrt_weights)

    @property
    def column_count(self) -> int:
        """The number of columns."""
        return len(self.scales)

    def matvec(self, coef: Floats) -> Floats:
        """Compute A·coef, shape (row_count,)."""
        slopes = coef / self.scales
        product: Floats = self.values @ slopes
        product -= self.centers @ slopes
        product *= self.sqrt_weights
        return product

    def rmatvec(self, vectors: Floats) -> Floats:
        """Compute vectors·A, for `vectors` of shape (..., row_count). The result has shape (..., column_count)."""
        weighted = vectors * self.sqrt_weights
        product: Floats = (self.values.T @ weighted.T).T if is_sparse(self.values) else weighted @ self.values
        product -= weighted.sum(axis=-1, keepdims=True) * self.centers
        product /= self.scales
        return product

    def compute_gram(self) -> Floats:
        """Compute AᵀA, shape (column_count, column_count)."""
        if not is_sparse(self.values):
            columns = self.to_dense_columns()
            return columns @ columns.T
        weighted = self.values * self.sqrt_weights[:, None]
        means = self.sqrt_weights @ weighted
        gram: Floats = (weighted.T @ weighted).toarray()
        gram -= np.outer(means, self.centers)
        gram -= np.outer(self.centers, means - self.centers)
        return gram / np.outer(self.scales, self.scales)

    def compute_dual_gram(self) -> Floats:
        """Compute AAᵀ, shape (row_count, row_count)."""
        if not is_sparse(self.values):
            columns = self.to_dense_columns()
            return columns.T @ columns
        scaled = self.values * (1 / self.scales)
        offsets = self.centers / self.scales
        row_offsets = scaled @ offsets
        gram: Floats = (scaled @ scaled.T).toarray()
        gram -= row_offsets
        gram -= (row_offsets - offsets @ offsets)[:, None]
        return gram * np.outer(self.sqrt_weights, self.sqrt_weights)

    def select_columns(self, column_indices: Ints) -> "FeatureMatrix":
        """Return the operator of some columns, with a copy of their values."""
        return replace(
            self,
            values=self.values[:, column_indices] if is_sparse(self.values) else self.values.T[column_indices].T,
            centers=self.centers[column_indices],
            scales=self.scales[column_indices],
            squared_norms=self.squared_norms[column_indices],
        )

    def to_dense_columns(self) -> Floats:
        """Return Aᵀ as a new C-contiguous array of shape (column_count, row_count). A sparse X must be small."""
        values = self.values.toarray() if is_sparse(self.values) else self.values
        columns: Floats = np.subtract(values.T, self.centers[:, None], order="C")
        columns *= self.sqrt_weights
        columns /= self.scales[:, None]
        return columns


@dataclass(frozen=True)
class ColumnMoments:
    """The weighted mean and population variance of each column, each of shape (column_count,)."""

    means: Floats
    variances: Floats


def compute_column_moments(values: Matrix, weights: Floats) -> ColumnMoments:
    """Compute the moments of the columns under `weights`, shape (row_count,), which sum to 1.

    The variance of a sparse column sums the squared deviations of its stored entries and adds those of its zeros, so a
    large mean costs no digits. A dense matrix must already be shifted to about its means.
    """
    means = weights @ values
    if is_sparse(values):
        entry_counts = np.diff(values.indptr)
        entry_weights = weights[values.indices]
        deviations = values.data - np.repeat(means, entry_counts)
        stored_weights = _sum_by_column(entry_weights, values.indptr)
        zero_weights = np.where(entry_counts < len(weights), (1 - stored_weights).clip(0), 0.0)
        variances = _sum_by_column(entry_weights * deviations * deviations, values.indptr) + zero_weights * means**2
    else:
        variances = np.einsum("ij,ij,i->j", values, values, weights) - means**2
    variances[variances <= 64 * EPSILON * means**2] = 0.0  # rounding error in a constant column
    return ColumnMoments(means, variances)


def _sum_by_column(entries: Floats, column_starts: Ints) -> Floats:
    sums = np.zeros(len(column_starts) - 1)
    is_nonempty = column_starts[1:] > column_starts[:-1]
    if is_nonempty.any():
        sums[is_nonempty] = np.add.reduceat(entries, column_starts[:-1][is_nonempty])
    return sums
