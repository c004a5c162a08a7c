"""Least squares by Cholesky factorization of a float64 Gram matrix, for one system or a batch of systems.

Minimizes Σ w·(y − x·β)² through the normal equations. This is the solver for well-conditioned data. Forming the Gram
matrix squares the condition number, so the solver estimates its own error and reports when that exceeds the tolerance.

Python call overhead dominates small fits, so the steps of `solve_normal_equations` are not separate functions.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fitline.arrays import Floats, Mask
from fitline.linalg.solution import Basis, ColumnRounding, LinearMap, Solution
from fitline.linalg.sufficient_statistics import SufficientStatistics, TargetStatistics

# Error of a Gram matrix entry relative to the norms of its two columns; about five times the typical error.
_GRAM_RELATIVE_ERROR = 1e-15

# Extended precision is inexpensive for small data, so its tolerance is stricter.
_SMALL_DATA_MAX_ELEMENTS = 20_000
_SMALL_DATA_TOLERANCE = 1e-12
_LARGE_DATA_TOLERANCE = 1e-10

# In large data, a coefficient that explains less than this fraction of the target's norm has its error measured
# relative to the coefficient that would explain this fraction.
_NEGLIGIBLE_EFFECT_FRACTION = 1e-3

# A column may be aliased if input rounding accounts for more than this fraction of its squared orthogonal component.
_MAX_NOISE_FRACTION = 0.01

_MIN_BLOCK_SIZE = 32  # Smaller diagonal blocks are inverted together by LAPACK.
_MAX_LAPACK_BATCH_SIZE = 100  # Larger batches are inverted by vectorized back substitution.


class CholeskyResult(NamedTuple):
    """The solution of the normal equations. Leading axes are batch axes.

    Attributes:
        inverse_factor: Upper triangular U with UᵀGU = I for the Gram matrix G, shape (..., size, size). Its last
            column is the linear combination of the columns that gives the residual, scaled to unit norm.
        coef: Shape (..., size − 1).
        variances: Coefficient variances for an error variance of 1, shape (..., size − 1).
        residual_norm: √(Σ w·e²) for the residuals e, shape (...).
        is_accurate: Whether the estimated error is within the tolerance, shape (...).
        has_accurate_factor: Whether that holds for the factor alone, whatever the target, shape (...).
        sensitivities: How rounding errors of the features' Gram matrix reach each coefficient, shape (..., size − 1).
    """

    inverse_factor: Floats
    coef: Floats
    variances: Floats
    residual_norm: Floats
    is_accurate: Mask
    has_accurate_factor: Mask
    sensitivities: Floats


def get_error_tolerance(row_count: float, column_count: int) -> float:
    """Return the maximum relative error of an estimate for data of this size."""
    return _SMALL_DATA_TOLERANCE if row_count * column_count <= _SMALL_DATA_MAX_ELEMENTS else _LARGE_DATA_TOLERANCE


def solve_least_squares(
    statistics: SufficientStatistics, has_intercept: bool, rounding: ColumnRounding
) -> Solution | None:
    """Regress the last column of `statistics` on the other columns.

    Returns:
        None if `statistics` is in extended precision, or if the coefficients, standard errors or residual sum of
        squares may have fewer than 10 correct digits (12 in small data).
    """
    if statistics.is_extended:
        return None
    size = len(statistics.keys)
    if not has_intercept:
        statistics = statistics.shift_origin(np.zeros(size))
    is_active = np.ones(size, dtype=bool)
    is_active[0] = has_intercept
    is_small_data = statistics.row_count * size <= _SMALL_DATA_MAX_ELEMENTS
    try:
        result = solve_normal_equations(
            statistics.gram[0],
            statistics.origin,
            is_active,
            statistics.float64_squares,
            rounding.epsilon,
            is_small_data,
        )
    except np.linalg.LinAlgError:
        return None
    if not result.is_accurate:
        return None

    origin = statistics.origin[:-1]
    column_count = size - 1
    first_column = 0 if has_intercept else 1
    residual_norm = float(result.residual_norm)
    axes = LinearMap(origin, result.inverse_factor[None, :-1, first_column:-1].copy())
    no_aliases = LinearMap(origin, np.empty((1, column_count, 0)))
    return Solution(
        linear_predictor=LinearMap(origin, result.inverse_factor[None, :-1, -1:] * -residual_norm),
        target_offset=float(statistics.origin[-1]),
        coef=result.coef,
        is_estimated=is_active[:-1],
        residual_norm=residual_norm,
        df_model=float(column_count - first_column),
        basis=Basis(axes, no_aliases, np.empty(0), np.empty(0)),
    )


def solve_normal_equations(
    gram: Floats, origin: Floats, is_active: Mask, float64_squares: Floats, epsilon: Floats, is_small_data: bool = False
) -> CholeskyResult:
    """Regress the last column on the other active columns, and estimate the error. Leading axes are batch axes.

    To first order, a perturbation δG of the Gram matrix changes the coefficients by U·Uᵀ·δG·t, where U is the inverse
    Cholesky factor and t is the linear combination of the columns that gives the residual.

    Args:
        gram: Gram matrix of the constant, the features and the target, shape (..., size, size).
        origin: Value that was subtracted from each column, shape (..., size).
        is_active: False for the columns to exclude, shape (..., size).
        float64_squares: Sums of squares that bound the rounding error of `gram`, shape (..., size).
        epsilon: Relative input rounding error of each column except the target, shape (size − 1,).
        is_small_data: Whether the stricter tolerance applies.

    Raises:
        np.linalg.LinAlgError: If any system is singular.
    """
    with np.errstate(all="ignore"):
        # Factor the matrix with a unit diagonal. An inactive column becomes a column of the identity.
        squares = gram.diagonal(axis1=-2, axis2=-1)
        scales = np.where(is_active, squares**-0.5, 0.0)
        scaled_gram = gram * scales[..., None] * scales[..., None, :]
        scaled_diagonal = np.einsum("...ii->...i", scaled_gram)  # A writable view.
        scaled_diagonal += ~is_active
        inverse_factor = invert_upper_triangular(np.linalg.cholesky(scaled_gram, upper=True)) * scales[..., None]

        # Read the estimates from the inverse factor for a zero origin.
        uncentered_inverse = inverse_factor[..., :-1, :].copy()
        uncentered_inverse[..., :1, :] -= origin[..., None, :-1] @ inverse_factor[..., :-1, :]
        residual_norm = 1 / inverse_factor[..., -1, -1]
        coef = uncentered_inverse[..., -1] * -residual_norm[..., None]
        coef[..., 0] += origin[..., -1]
        variance_terms = uncentered_inverse[..., :-1] ** 2
        variances = variance_terms.sum(axis=-1)

        # Test whether a column differs from a combination of the preceding columns by little more than input rounding.
        squared_inverse = inverse_factor * inverse_factor
        uncentered_squares = squares[..., :-1] + squares[..., :1] * origin[..., :-1] ** 2
        noise_fractions = np.vecmat(epsilon**2 * uncentered_squares, squared_inverse[..., :-1, :-1])
        may_be_aliased = noise_fractions.max(axis=-1) > _MAX_NOISE_FRACTION

        # Propagate the rounding error of the Gram matrix to the coefficients and to the factor.
        error_growth = np.vecmat(float64_squares, squared_inverse)
        sensitivities = np.matvec(variance_terms, error_growth[..., :-1])
        tolerance = _SMALL_DATA_TOLERANCE if is_small_data else _LARGE_DATA_TOLERANCE
        has_accurate_factor = (_GRAM_RELATIVE_ERROR * error_growth.max(axis=-1) <= tolerance) & ~may_be_aliased
        coef_error_growth = residual_norm[..., None] * np.sqrt(error_growth[..., -1:] * sensitivities)
        has_accurate_coef = _are_coefficients_accurate(
            coef, coef_error_growth, variances * squares[..., -1:], is_small_data
        )
        is_accurate = has_accurate_coef & has_accurate_factor
    # Adding 0.0 converts -0.0 to 0.0.
    return CholeskyResult(
        inverse_factor, coef + 0.0, variances, residual_norm, is_accurate, has_accurate_factor, sensitivities
    )


def _are_coefficients_accurate(coef: Floats, error_growth: Floats, squared_scales: Floats, is_small_data: bool) -> Mask:
    """Return whether all coefficients along the last axis meet the tolerance.

    `error_growth` multiplies the Gram matrix's relative error, and `squared_scales` are the squares of the coefficients
    that would explain the whole target.
    """
    errors = _GRAM_RELATIVE_ERROR * error_growth
    if is_small_data:
        return np.asarray((errors <= _SMALL_DATA_TOLERANCE * np.abs(coef)).all(axis=-1))
    magnitudes = np.maximum(np.abs(coef), _NEGLIGIBLE_EFFECT_FRACTION * np.sqrt(squared_scales))
    return np.asarray((errors <= _LARGE_DATA_TOLERANCE * magnitudes).all(axis=-1))


@dataclass(frozen=True)
class MultiTargetSolution:
    """The least-squares solutions of several targets, which share one basis.

    Attributes:
        shifted_coef: The coefficients of the shifted columns for each shifted target, shape (target_count, size).
        coef: The coefficients in the data's units, shape (target_count, size).
        target_origins: The shift of each target, shape (target_count,).
        residual_norms: Shape (target_count,).
        is_accurate: Whether each target's solution meets the tolerance, shape (target_count,).
    """

    basis: Basis
    is_estimated: Mask
    shifted_coef: Floats
    coef: Floats
    target_origins: Floats
    residual_norms: Floats
    is_accurate: Mask

    def select_target(self, target_index: int) -> Solution:
        """Return the solution of one target."""
        return Solution(
            linear_predictor=LinearMap(
                self.basis.orthonormal_map.origin, self.shifted_coef[None, target_index, :, None]
            ),
            target_offset=float(self.target_origins[target_index]),
            coef=self.coef[target_index],
            is_estimated=self.is_estimated,
            residual_norm=float(self.residual_norms[target_index]),
            df_model=float(self.is_estimated.sum()),
            basis=self.basis,
        )


def solve_multiple_targets(
    features: SufficientStatistics, targets: TargetStatistics, has_intercept: bool, rounding: ColumnRounding
) -> MultiTargetSolution | None:
    """Regress every target on the constant and the features from one factorization.

    Without an intercept, both sets of statistics must have an origin of zero. Returns None if the factor is inaccurate.
    """
    size = len(features.keys)
    is_small_data = features.row_count * (size + 1) <= _SMALL_DATA_MAX_ELEMENTS
    gram = np.eye(size + 1)  # The last column is a placeholder target that is orthogonal to the features.
    gram[:-1, :-1] = features.gram[0]
    is_active = np.r_[has_intercept, np.ones(size, dtype=bool)]
    origin = features.origin
    try:
        shared = solve_normal_equations(
            gram, np.r_[origin, 0.0], is_active, np.r_[features.float64_squares, 1.0], rounding.epsilon, is_small_data
        )
    except np.linalg.LinAlgError:
        return None
    if not shared.has_accurate_factor:
        return None

    inverse_factor = shared.inverse_factor[:-1, 0 if has_intercept else 1 : -1].copy()
    projections = targets.cross_products @ inverse_factor
    shifted_coef = projections @ inverse_factor.T
    coef = shifted_coef.copy()
    coef[:, 0] += targets.origins - shifted_coef @ origin
    residual_squares = (targets.squares - np.vecdot(projections, projections)).clip(0)
    rounding_squares = np.square(shifted_coef) @ features.float64_squares + targets.squares
    error_growth = np.sqrt(rounding_squares[:, None] * shared.sensitivities)
    is_accurate = _are_coefficients_accurate(
        coef, error_growth, targets.squares[:, None] * shared.variances, is_small_data
    )
    tolerance = get_error_tolerance(features.row_count, size + 1)
    is_accurate &= (_GRAM_RELATIVE_ERROR * rounding_squares <= tolerance * residual_squares) & (residual_squares > 0)
    no_aliases = LinearMap(origin, np.empty((1, size, 0)))
    basis = Basis(LinearMap(origin, inverse_factor[None]), no_aliases, np.empty(0), np.empty(0))
    return MultiTargetSolution(
        basis, is_active[:-1], shifted_coef, coef, targets.origins, np.sqrt(residual_squares), is_accurate
    )


def invert_upper_triangular(upper: Any) -> Floats:
    """Invert upper triangular matrices, shape (..., size, size), by recursive 2 × 2 block partitioning.

    This takes an eighth of the operations of a general inverse and avoids importing scipy.linalg.
    """
    if upper.ndim == 3 and len(upper) > _MAX_LAPACK_BATCH_SIZE:
        return _invert_upper_triangular_batch(upper)
    half = upper.shape[-1] // 2
    if half < _MIN_BLOCK_SIZE:
        return np.linalg.inv(upper).astype(np.float64, copy=False)
    top_left = invert_upper_triangular(upper[..., :half, :half])
    bottom_right = invert_upper_triangular(upper[..., half:, half:])
    inverse = np.zeros(upper.shape)
    inverse[..., :half, :half] = top_left
    inverse[..., half:, half:] = bottom_right
    inverse[..., :half, half:] = -top_left @ upper[..., :half, half:] @ bottom_right
    return inverse


def _invert_upper_triangular_batch(matrices: Floats) -> Floats:
    """Invert many small matrices, shape (batch_size, size, size), by back substitution vectorized over the batch."""
    upper = np.moveaxis(matrices, 0, -1).copy()
    inverse = np.zeros(upper.shape)
    for i in reversed(range(len(upper))):
        inverse[i, i] = 1 / upper[i, i]
        inverse[i, i + 1 :] = np.einsum("kg,kjg->jg", upper[i, i + 1 :], inverse[i + 1 :, i + 1 :]) * -inverse[i, i]
    return np.moveaxis(inverse, -1, 0).copy()
