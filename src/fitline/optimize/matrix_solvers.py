"""Choose and run the solver for penalized least squares on a `FeatureMatrix`, from the penalty and the shape.

| Problem | Solver | Memory beyond the matrix |
|---|---|---|
| An L1 term, or bounds | Coordinate descent on working sets | Linear in the nonzeros |
| Ridge, few columns | Eigendecomposition of AᵀA | column_count² |
| Ridge, few rows | Eigendecomposition of AAᵀ, the dual form | row_count² |
| Other ridge | Conjugate gradients (Hestenes and Stiefel, 1952), Jacobi preconditioner | Linear in the dimensions |

At a strength of zero each ridge solver gives the least-squares solution of minimum norm.
"""

import logging
from collections.abc import Iterator
from functools import partial

import numpy as np

from fitline.arrays import EPSILON, Floats
from fitline.linalg.feature_matrix import FeatureMatrix, is_sparse
from fitline.optimize.coordinate_descent import (
    BoundedProblem,
    PathBlock,
    Penalties,
    iterate_descent_path,
    solve_small_path,
)

_logger = logging.getLogger("fitline")

_MAX_SPARSE_FACTORED_SIZE = 500
_MAX_DENSE_FACTORED_SIZE = 5000
_MAX_GRADIENT_ITERATIONS = 10_000
_MAX_SMALL_ELEMENT_COUNT = 20_000
_STRENGTHS_PER_RIDGE_BLOCK = 10


def iterate_path(problem: BoundedProblem, strengths: Floats, l1_ratio: float) -> Iterator[PathBlock]:
    """Yield the solutions at decreasing `strengths` in blocks, so that a caller can stop early."""
    matrix = problem.matrix
    shape = f"{matrix.row_count} x {matrix.column_count}"
    max_factored_size = _MAX_SPARSE_FACTORED_SIZE if is_sparse(matrix.values) else _MAX_DENSE_FACTORED_SIZE
    if (l1_ratio and strengths.any()) or np.isfinite(problem.limits).any():
        _logger.debug("Solving %s by coordinate descent on working sets", shape)
        penalties = [Penalties(strength * l1_ratio, strength * (1 - l1_ratio)) for strength in strengths.tolist()]
        if matrix.row_count * matrix.column_count <= _MAX_SMALL_ELEMENT_COUNT:
            return iter([solve_small_path(problem, penalties)])
        return iterate_descent_path(problem, penalties)
    if min(matrix.row_count, matrix.column_count) <= max_factored_size:
        is_dual = matrix.row_count < matrix.column_count
        _logger.debug("Solving %s by the %s Gram matrix", shape, "dual" if is_dual else "primal")
        return _iterate_factored_path(matrix, problem.target, strengths, is_dual)
    _logger.debug("Solving %s by preconditioned conjugate gradients", shape)
    return _iterate_gradient_path(problem, strengths)


def _iterate_factored_path(
    matrix: FeatureMatrix, target: Floats, strengths: Floats, is_dual: bool
) -> Iterator[PathBlock]:
    gram = matrix.compute_dual_gram() if is_dual else matrix.compute_gram()
    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    is_nonzero = eigenvalues > EPSILON * len(gram) * eigenvalues[-1]
    eigenvalues = eigenvalues[is_nonzero]
    eigenvectors = eigenvectors[:, is_nonzero]
    projections = (target if is_dual else matrix.rmatvec(target)) @ eigenvectors
    for start in range(0, len(strengths), _STRENGTHS_PER_RIDGE_BLOCK):
        shifts = strengths[start : start + _STRENGTHS_PER_RIDGE_BLOCK, None]
        solutions = (projections / (eigenvalues + shifts)) @ eigenvectors.T
        yield PathBlock(np.arange(matrix.column_count), matrix.rmatvec(solutions) if is_dual else solutions, True)


def _iterate_gradient_path(problem: BoundedProblem, strengths: Floats) -> Iterator[PathBlock]:
    """Solve (AᵀA + λ·I)·β = Aᵀb for each λ, until the gradient's norm is `tolerance` times its norm at zero."""
    from scipy.sparse.linalg import LinearOperator, cg

    matrix = problem.matrix
    shape = (matrix.column_count, matrix.column_count)
    correlations = matrix.rmatvec(problem.target)
    coef = np.zeros(matrix.column_count)
    for strength in strengths.tolist():
        operator = LinearOperator(shape, partial(_apply_normal_matrix, matrix, strength), dtype=np.float64)
        preconditioner = None  # Without a penalty it would change which of the equally good solutions is found.
        if strength:
            preconditioner = LinearOperator(
                shape, partial(np.multiply, 1 / (matrix.squared_norms + strength)), dtype=np.float64
            )
        coef, status = cg(
            operator, correlations, coef, rtol=problem.tolerance, maxiter=_MAX_GRADIENT_ITERATIONS, M=preconditioner
        )
        yield PathBlock(np.arange(matrix.column_count), coef[None], status == 0)


def _apply_normal_matrix(matrix: FeatureMatrix, strength: float, coef: Floats) -> Floats:
    return matrix.rmatvec(matrix.matvec(coef)) + strength * coef
