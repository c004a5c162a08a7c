"""Least squares by Gram-Schmidt with reorthogonalization, on an extended-precision Gram matrix.

Minimizes Σ w·(y − x·β)². This is the solver for ill-conditioned or aliased columns. Each iteration orthogonalizes the
columns in order, in float64. A column that loses digits to cancellation is replaced by its residual, whose inner
products are recomputed in extended precision. An iteration gains about 13 digits, so a few iterations handle condition
numbers of 1e20.

In array shapes, `size` is the number of columns, including the constant (first) and the target (last).
"""

from dataclasses import dataclass

import numpy as np

from fitline.arrays import EPSILON, Floats, Ints, Mask
from fitline.linalg import extended
from fitline.linalg.solution import MAX_FLOAT64_CANCELLATION, Basis, ColumnRounding, LinearMap, Solution
from fitline.linalg.sufficient_statistics import SufficientStatistics

# Thresholds for a pivot, relative to the sum of the squared norms of the terms that cancel in it.
_CANCELLATION_THRESHOLD = 1 / 256  # A smaller pivot has lost digits.
_RESOLUTION_THRESHOLD = 1e-13  # A smaller pivot may consist entirely of rounding error.

_INPUT_ROUNDING_MARGIN = 2.0  # Multiple of a column's epsilon that is treated as rounding noise.
_EXTENDED_GRAM_ERROR = 1e-45  # Relative error of a Gram matrix entry, by the precision of its accumulation.
_FLOAT64_GRAM_ERROR = 2e-14
_MAX_ITERATIONS = 40
_REQUIRED_STABLE_ITERATIONS = 2

# The tolerance of an alias is the sum of these multiples of the magnitude of its terms and of its rounding noise.
_ALIAS_RELATIVE_TOLERANCE = 1e-9
_ALIAS_NOISE_MARGIN = 30


@dataclass(frozen=True)
class _ColumnTransform:
    """A matrix T whose column j expresses working column j as a linear combination of the original columns.

    Attributes:
        refined_indices: The columns in which T differs from the identity. Each of these combines the original column
            with preceding columns.
        combinations: Those columns of T in extended precision, shape (component_count, refined_count, size).
    """

    refined_indices: Ints
    combinations: Floats

    def multiply_float64(self, vector: Floats) -> Floats:
        """Compute T·`vector` in float64, shape (size,)."""
        product = vector.copy()
        product[self.refined_indices] = 0
        product += self.combinations[0].T @ vector[self.refined_indices]
        return product

    def multiply_extended(self, matrix: Floats) -> Floats:
        """Compute (T·`matrix`)ᵀ in extended precision, shape (3, k, size), for `matrix` of shape (size, k)."""
        identity_part = matrix.copy()
        identity_part[self.refined_indices] = 0
        refined_rows = matrix[self.refined_indices]
        refined_part = extended.multiply_transposed(refined_rows.T[None], self.combinations.swapaxes(1, 2))
        return extended.sum_terms([*refined_part, identity_part.T])

    def transform_gram(self, gram: Floats) -> Floats:
        """Compute Tᵀ·`gram`·T in extended precision and round it to float64, shape (size, size)."""
        indices = self.refined_indices
        refined_rows = extended.multiply_transposed(self.combinations, gram)
        working_gram: Floats = gram[0].copy()
        working_gram[indices] = refined_rows[0]
        working_gram[:, indices] = refined_rows[0].T
        working_gram[np.ix_(indices, indices)] = extended.multiply_transposed(refined_rows, self.combinations)[0]
        return working_gram

    def find_dropped_dependencies(self, is_estimated: Mask) -> Mask:
        """Mark where a refined column uses another column that is not estimated, shape (refined_count, size)."""
        is_dropped_dependency: Mask = (self.combinations[0] != 0) & ~is_estimated
        is_dropped_dependency[np.arange(len(self.refined_indices)), self.refined_indices] = False
        return is_dropped_dependency


@dataclass(frozen=True)
class _NoiseModel:
    """A matrix N such that rounding errors alone give the linear combination t of the columns a squared norm of tᵀNt.

    N is the sum of diag(`diagonal`) and of `correlated_block` in the rows and columns `correlated_indices`.
    """

    diagonal: Floats
    correlated_indices: Ints
    correlated_block: Floats

    @staticmethod
    def from_statistics(statistics: SufficientStatistics, rounding: ColumnRounding) -> "_NoiseModel":
        """Combine the rounding errors of the input data and of the accumulation of the Gram matrix."""
        gram = statistics.gram[0]
        epsilon = _INPUT_ROUNDING_MARGIN * np.append(rounding.epsilon, 0.0)
        group_sizes = np.bincount(rounding.error_groups)
        correlated_indices = np.flatnonzero(group_sizes[rounding.error_groups] > 1)

        groups = rounding.error_groups[correlated_indices]
        correlated_epsilon = epsilon[correlated_indices]
        block = gram[np.ix_(correlated_indices, correlated_indices)] * np.outer(correlated_epsilon, correlated_epsilon)
        block[groups != groups[:, None]] = 0.0

        input_noise = epsilon**2 * gram.diagonal()
        input_noise[correlated_indices] *= 4 * EPSILON  # These entries only cover the rounding error of `block`.
        extended_noise = _EXTENDED_GRAM_ERROR * gram.diagonal()
        float64_noise = _FLOAT64_GRAM_ERROR * np.r_[0, statistics.float64_squares[1:]]
        return _NoiseModel(input_noise + extended_noise + float64_noise, correlated_indices, block)

    def compute_squared_norm(self, combination: Floats) -> float:
        """Compute tᵀNt for t = `combination`, shape (size,)."""
        correlated_part = combination[self.correlated_indices]
        correlated_noise = max(0.0, float(correlated_part @ self.correlated_block @ correlated_part))
        return float(self.diagonal @ (combination * combination) + correlated_noise)


@dataclass(frozen=True)
class _Orthogonalization:
    """The result of one float64 Gram-Schmidt iteration on the working columns.

    Attributes:
        elimination: Column j is the combination that gives the residual of working column j on the preceding
            estimated columns. Shape (size, size).
        pivots: Squared norm of each residual, shape (size,).
        is_estimated: Whether each residual is distinguishable from rounding error. False for the target.
        has_cancellation: Whether each residual lost digits and needs refinement.
    """

    elimination: Floats
    pivots: Floats
    is_estimated: Mask
    has_cancellation: Mask


def solve_least_squares(statistics: SufficientStatistics, has_intercept: bool, rounding: ColumnRounding) -> Solution:
    """Regress the last column of `statistics` on the other columns, dropping the aliased columns.

    If `statistics` was accumulated in float64, its rounding error limits the accuracy of the solution.
    """
    statistics = statistics.to_extended()
    size = len(statistics.keys)
    noise = _NoiseModel.from_statistics(statistics, rounding)
    transform = _ColumnTransform(np.array([size - 1]), np.eye(size)[None, -1:])  # The target is always refined.
    stable_iteration_count = 0
    for _ in range(_MAX_ITERATIONS):
        result = _orthogonalize(transform.transform_gram(statistics.gram), transform, noise, has_intercept)
        if result.has_cancellation[:-1].any() or transform.find_dropped_dependencies(result.is_estimated).any():
            stable_iteration_count = 0
        else:
            stable_iteration_count += 1
        if stable_iteration_count == _REQUIRED_STABLE_ITERATIONS:
            break
        transform = _refine_transform(transform, result)
    return _build_solution(statistics, transform, result, noise, has_intercept)


def _orthogonalize(
    working_gram: Floats, transform: _ColumnTransform, noise: _NoiseModel, has_intercept: bool
) -> _Orthogonalization:
    """Run classical Gram-Schmidt in the inner product `working_gram`, shape (size, size)."""
    size = len(working_gram)
    squares = working_gram.diagonal().clip(0)
    residual_combinations = np.eye(size)
    orthonormal_combinations = np.zeros((size, size))
    pivots = np.zeros(size)
    is_estimated = np.zeros(size, dtype=bool)
    has_cancellation = np.zeros(size, dtype=bool)
    first_column = 0 if has_intercept else 1
    for j in range(first_column, size):
        projections = orthonormal_combinations[:j, :j] @ working_gram[j, :j]
        residual_combinations[j, :j] = -projections @ orthonormal_combinations[:j, :j]
        pivots[j] = squares[j] - projections @ projections
        term_squares = squares @ residual_combinations[j] ** 2
        noise_squares = noise.compute_squared_norm(transform.multiply_float64(residual_combinations[j]))
        has_cancellation[j] = pivots[j] < _CANCELLATION_THRESHOLD * term_squares and squares[j] > noise_squares
        is_estimated[j] = j < size - 1 and pivots[j] > max(noise_squares, _RESOLUTION_THRESHOLD * term_squares)
        if is_estimated[j]:
            orthonormal_combinations[j] = residual_combinations[j] / np.sqrt(pivots[j])
    return _Orthogonalization(residual_combinations.T, pivots, is_estimated, has_cancellation)


def _refine_transform(transform: _ColumnTransform, result: _Orthogonalization) -> _ColumnTransform:
    """Replace each working column that has had cancellation by its residual, and remove its dropped dependencies."""
    indices = np.union1d(transform.refined_indices, np.flatnonzero(result.has_cancellation))
    refined = _ColumnTransform(indices, transform.multiply_extended(result.elimination[:, indices]))
    is_dropped_dependency = refined.find_dropped_dependencies(result.is_estimated)
    return _ColumnTransform(indices, np.where(is_dropped_dependency, 0.0, refined.combinations))


def _build_solution(
    statistics: SufficientStatistics,
    transform: _ColumnTransform,
    result: _Orthogonalization,
    noise: _NoiseModel,
    has_intercept: bool,
) -> Solution:
    """Convert the final orthogonalization to a solution in the units of the data."""
    # Row j is the residual of column j as a linear combination of the original scaled columns.
    combinations = transform.multiply_extended(result.elimination)
    is_estimated = result.is_estimated[:-1]
    exponent = statistics.exponent
    origin, column_norms = _compute_origin_and_norms(statistics, has_intercept)

    coef_exponents = np.where(is_estimated, exponent[-1] - exponent[:-1], 0)
    coef = np.ldexp(-combinations[:, -1:, :-1], coef_exponents)
    linear_predictor = _build_linear_map(coef, origin[:-1], column_norms[:-1], column_norms[-1], offset=origin[-1])
    is_perfect_fit = result.pivots[-1] <= noise.compute_squared_norm(combinations[0, -1])
    residual_norm = 0.0 if is_perfect_fit else float(np.ldexp(np.sqrt(result.pivots[-1]), exponent[-1]))

    is_nonzero_column = statistics.gram[0].diagonal()[:-1] > 0
    unscaled_combinations = np.ldexp(combinations[:, :-1, :-1], np.where(is_nonzero_column, -exponent[:-1], 0))
    axes = _scale_rows(unscaled_combinations[:, is_estimated], result.pivots[:-1][is_estimated, None] ** -0.5)

    aliased_indices = np.flatnonzero(~is_estimated)
    if not has_intercept:
        aliased_indices = aliased_indices[1:]
    aliases = unscaled_combinations[:, aliased_indices]
    total_weight = statistics.total_weight
    alias_noise = np.sqrt([noise.compute_squared_norm(row) / total_weight for row in combinations[0, aliased_indices]])
    term_tolerance = _ALIAS_RELATIVE_TOLERANCE * np.abs(aliases[0]) @ column_norms[:-1] / np.sqrt(total_weight)

    basis = Basis(
        orthonormal_map=_build_linear_map(axes, origin[:-1], column_norms[:-1], output_norm=1.0),
        alias_map=_build_linear_map(aliases, origin[:-1], column_norms[:-1], output_norm=1.0),
        alias_tolerance=term_tolerance + _ALIAS_NOISE_MARGIN * alias_noise,
        alias_effects=np.full(len(aliased_indices), np.nan),
    )
    return Solution(
        linear_predictor=linear_predictor,
        target_offset=float(origin[-1]),
        coef=coef[0, 0] + 0.0,  # Converts -0.0 to 0.0.
        is_estimated=is_estimated,
        residual_norm=residual_norm,
        df_model=float(is_estimated.sum()),
        basis=basis,
    )


def _compute_origin_and_norms(statistics: SufficientStatistics, has_intercept: bool) -> tuple[Floats, Floats]:
    """Return the origin (the means with an intercept, else zero) and the norms of the shifted columns, each (size,)."""
    if has_intercept:
        gram, scales = statistics.compute_centered_gram()
        origin = np.r_[0.0, statistics.means[1:]]
    else:
        gram = statistics.gram[0]
        scales = np.ldexp(1.0, statistics.exponent)
        origin = np.zeros(len(gram))
    return origin, np.sqrt(gram.diagonal().clip(0)) * scales


def _scale_rows(matrix: Floats, factors: Floats) -> Floats:
    """Multiply the rows of an extended-precision matrix by `factors`, shape (row_count, 1).

    The products are exact, so terms that canceled before scaling still cancel.
    """
    products = [extended.multiply_elementwise(component[None], factors[None]) for component in matrix]
    return extended.sum_terms([term for product in products for term in product])


def _build_linear_map(
    combinations: Floats, origin: Floats, column_norms: Floats, output_norm: float, offset: float = 0.0
) -> LinearMap:
    """Build a float64 map centered on `origin`, or an uncentered extended-precision map if its terms would cancel.

    Args:
        combinations: Coefficients of the uncentered columns, shape (component_count, output_count, column_count).
        column_norms: Norms of the columns after subtracting `origin`, shape (column_count,).
        output_norm: Norm of an output, to which the norms of its terms are compared.
        offset: Constant to subtract from every output.
    """
    combinations = combinations.copy()
    combinations[..., 0] = extended.sum_terms([*combinations[..., 0], np.full(combinations.shape[1], -offset)])
    max_term_norm = np.abs(combinations[0] * column_norms).max(initial=0.0)
    if max_term_norm > MAX_FLOAT64_CANCELLATION * output_norm:
        return LinearMap(np.zeros(len(origin)), combinations.swapaxes(1, 2).copy())

    origin_row = np.r_[1.0, origin[1:]]
    exponent = np.frexp(origin_row)[1]
    scaled_origin_row = np.ldexp(origin_row, -exponent)
    outputs_at_origin = extended.multiply_transposed(np.ldexp(combinations, exponent), scaled_origin_row[None, None])
    matrix = combinations[0].T.copy()
    matrix[0] = outputs_at_origin[0, :, 0]
    return LinearMap(origin, matrix[None])
