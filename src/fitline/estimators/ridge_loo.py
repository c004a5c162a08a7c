"""Exact leave-one-out residuals of ridge regression at many strengths, from one eigendecomposition.

With the left singular vectors U and squared singular values λ of the weighted design, the residuals at strength s are
the least-squares residuals plus U·diag(s / (λ + s))·Uᵀy, and one minus the leverage is built in the same way.
"""

from collections.abc import Iterator

import numpy as np

from fitline.arrays import EPSILON, Floats
from fitline.errors import DataError
from fitline.estimators.matrix_regression import MatrixObjective, MatrixRows
from fitline.linalg.feature_matrix import is_sparse

_MAX_FACTORED_SIZE = 10_000
_CHUNK_ELEMENT_COUNT = 200_000


def compute_leave_one_out_residuals(rows: MatrixRows, has_intercept: bool, strengths: Floats) -> Floats:
    """Compute each row's residual when it is held out, shape (row_count, strength_count)."""
    row_count, column_count = rows.features.shape
    if min(row_count, column_count) > _MAX_FACTORED_SIZE:
        raise DataError(
            f"Leave-one-out needs at most {_MAX_FACTORED_SIZE:,} rows or columns; got {row_count:,} × "
            f"{column_count:,}. Set `cv` to a number of folds."
        )
    scaled = rows.build_problem(MatrixObjective(0.0, has_intercept))
    matrix = scaled.problem.matrix
    is_dual = row_count <= column_count
    eigenvalues, eigenvectors = np.linalg.eigh(matrix.compute_dual_gram() if is_dual else matrix.compute_gram())
    is_nonzero = eigenvalues > EPSILON * len(eigenvalues) * eigenvalues[-1]
    eigenvalues = eigenvalues[is_nonzero]
    axes = eigenvectors[:, is_nonzero] if is_dual else eigenvectors[:, is_nonzero] / np.sqrt(eigenvalues)
    projections = (scaled.problem.target if is_dual else scaled.compute_correlations()) @ axes
    shrinkages = strengths / (eigenvalues[:, None] + strengths)
    weights = np.ones(row_count) if rows.weights is None else rows.weights
    sqrt_weights = np.sqrt(weights / weights.sum())

    def iterate_singular_vectors() -> Iterator[tuple[slice, Floats]]:
        """Yield the rows of U without their weights."""
        if is_dual:
            yield slice(None), axes / np.where(sqrt_weights > 0, sqrt_weights, np.inf)[:, None]
            return
        features = rows.features.tocsr() if is_sparse(rows.features) else rows.features
        chunk_size = max(1, _CHUNK_ELEMENT_COUNT // column_count)
        for start in range(0, row_count, chunk_size):
            chunk = features[start : start + chunk_size]
            if is_sparse(chunk):
                yield slice(start, start + chunk_size), chunk @ axes - scaled.column_centers @ axes
            else:
                yield slice(start, start + chunk_size), (chunk - scaled.column_centers) @ axes

    spans_all_rows = len(eigenvalues) + has_intercept >= np.count_nonzero(weights)
    # Column 0 gives the least-squares fit, and the others what each strength returns to its residuals.
    factors = np.column_stack([np.ones(len(eigenvalues)), shrinkages])
    residuals = np.empty((row_count, len(strengths)))
    for row_range, vectors in iterate_singular_vectors():
        row_weights = np.square(sqrt_weights[row_range, None])
        fitted = vectors @ (factors * projections[:, None])
        leverages = np.square(vectors, out=vectors) @ factors * row_weights
        numerators = fitted[:, 1:]
        denominators = leverages[:, 1:]
        if not spans_all_rows:
            numerators += rows.target[row_range, None] - scaled.target_center - fitted[:, :1]
            denominators += (1 - leverages[:, :1] - (row_weights if has_intercept else 0.0)).clip(0)
        residuals[row_range] = numerators / np.where(denominators > 0, denominators, np.inf)
    return residuals
