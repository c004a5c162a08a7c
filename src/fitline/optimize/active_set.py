"""Ridge, lasso and elastic net solvers.

Objective: minimize ‖y − X·β‖² / 2 + λ₁·‖β‖₁ + λ₂·‖β‖² / 2, where β holds the coefficients of the scaled columns X,
λ₁ = strength·l1_ratio and λ₂ = strength·(1 − l1_ratio).

A ridge path (λ₁ = 0) is computed from one eigendecomposition. Other paths use the active-set method (Osborne, Presnell
and Turlach, 2000), warm-started from the previous strength:

1. Minimize the objective over the active columns with their signs fixed. If a coefficient reaches zero during the
   step, remove its column from the active set and repeat.
2. Add the inactive columns with the largest violations of the Karush-Kuhn-Tucker (KKT) conditions, and repeat from
   step 1. Stop if there are none.

The method terminates at the exact optimum regardless of the correlation between the columns. It is slow when thousands
of columns are active at once.
"""

import logging
from dataclasses import dataclass, replace

import numpy as np

from fitline.arrays import Floats, Ints, compute_norms
from fitline.caching import cached_property
from fitline.errors import warn
from fitline.linalg.covariance_factor import CovarianceFactor
from fitline.linalg.feature_matrix import FeatureMatrix
from fitline.linalg.solution import LinearMap, Solution
from fitline.optimize.coordinate_descent import BoundedProblem
from fitline.optimize.matrix_solvers import iterate_path

_logger = logging.getLogger("fitline")

_JITTER = 1e-13  # relative increase of the diagonal, which keeps a system with duplicate columns nonsingular
_TINY = 1e-300
_CANCELLATION_TOLERANCE = 1e-5  # above the jitter of a covariance factor

_RIDGE_GRID_EXPONENTS = (3, -7)  # powers of 10, relative to the mean squared column norm
_MIN_GRID_L1_RATIO = 1e-3
_MIN_STRENGTH_RATIO = 1e-4
_MIN_STRENGTH_RATIO_WIDE = 1e-3
_WARM_START_GRID_SIZE = 20

_BASE_ITERATIONS = 100
_ITERATIONS_PER_COLUMN = 10
_KKT_PENALTY_TOLERANCE = 1e-9
_KKT_ROUNDING_TOLERANCE = 1e-12

# An iteration adds at most _BASE_ENTERING_COLUMNS + active_count // divisor columns.
_BASE_ENTERING_COLUMNS = 3
_ELASTIC_NET_ENTERING_DIVISOR = 4
_LASSO_ENTERING_DIVISOR = 20


@dataclass(frozen=True)
class ElasticNetProblem:
    """The data of the objective, compressed to a matrix with the same mean cross-products as the original rows.

    Attributes:
        columns: Xᵀ, shape (column_count, row_count), where row_count refers to the compressed matrix.
        target: y, shape (row_count,).
        column_scales: The divisor of each column, shape (column_count,). The slopes are β / `column_scales`.
        center: The values subtracted from the columns and, last, from the target, shape (column_count + 1,).
        l1_ratio: The L1 fraction of the penalty: 0 for ridge, and 1 for lasso.
    """

    columns: Floats
    target: Floats
    column_scales: Floats
    center: Floats
    l1_ratio: float
    redundant_columns: Floats | None = None  # how the last columns combine the features, shape (feature_count, count)

    limits: Floats | None = None  # the lower and upper bound of each slope, shape (2, feature_count)

    def add_redundant_columns(self, combinations: Floats, *, standardize: bool) -> "ElasticNetProblem":
        """Add penalized columns that are linear `combinations` of the features, shape (feature_count, count)."""
        if not combinations.size:
            return self
        raw_columns = self.columns * self.column_scales[:, None]
        columns = combinations.T @ raw_columns
        norms = compute_norms(columns)
        is_constant = norms <= _CANCELLATION_TOLERANCE * (np.abs(combinations.T) @ compute_norms(raw_columns))
        scales = np.where(is_constant, 1.0, norms) if standardize else np.ones(len(norms))
        return replace(
            self,
            columns=np.vstack([self.columns, np.where(is_constant[:, None], 0.0, columns / scales[:, None])]),
            column_scales=np.r_[self.column_scales, scales],
            redundant_columns=combinations,
        )

    def convert_to_slopes(self, coef: Floats) -> Floats:
        """Convert coefficients of the scaled columns, shape (column_count, model_count), to the features' slopes."""
        slopes = coef / self.column_scales[:, None]
        if self.redundant_columns is None:
            return slopes
        feature_count = len(self.redundant_columns)
        return slopes[:feature_count] + self.redundant_columns @ slopes[feature_count:]

    @staticmethod
    def from_scatter(
        scatter: CovarianceFactor, has_intercept: bool, scales: Floats, l1_ratio: float
    ) -> "ElasticNetProblem":
        """Build the problem from sufficient statistics, dividing each column by its nonzero entry in `scales`.

        `scales` has shape (column_count + 1,). Its last entry, which belongs to the target, is ignored.
        """
        center = scatter.means.copy() if has_intercept else np.zeros_like(scatter.means)
        compressed_rows = scatter.compute_second_moment_factor(center)
        column_scales = np.where(scales[:-1] > 0, scales[:-1], 1.0)
        return ElasticNetProblem(
            columns=(compressed_rows[:, :-1] / column_scales).T.copy(),
            target=compressed_rows[:, -1].copy(),
            column_scales=column_scales,
            center=center,
            l1_ratio=l1_ratio,
        )

    @property
    def is_wide(self) -> bool:
        """Whether there are more columns than rows."""
        return len(self.columns) > len(self.target)

    @cached_property
    def _full_gram(self) -> Floats:
        return self.columns @ self.columns.T

    @cached_property
    def correlations(self) -> Floats:
        """Xᵀy, the negative gradient of the squared error at β = 0, shape (column_count,)."""
        return self.columns @ self.target

    def compute_gram(self, column_indices: Ints) -> Floats:
        """Compute the Gram matrix of the columns at `column_indices`, as a new array."""
        if self.is_wide:
            columns = self.columns[column_indices]
            return columns @ columns.T
        return self._full_gram.take(column_indices, axis=0).take(column_indices, axis=1)

    def build_strength_grid(self, grid_size: int) -> Floats:
        """Build a decreasing geometric grid of penalty strengths.

        At the first strength the slopes are zero or nearly zero. At the last, both penalty terms have little effect.
        """
        mean_squared_norm = float(np.square(self.columns).sum()) / max(1, len(self.columns))
        max_correlation = float(np.abs(self.correlations).max(initial=0.0))
        return build_strength_grid(mean_squared_norm, max_correlation, self.l1_ratio, grid_size, is_wide=self.is_wide)


def build_strength_grid(
    mean_squared_norm: float, max_correlation: float, l1_ratio: float, grid_size: int, *, is_wide: bool
) -> Floats:
    """Build decreasing strengths from the columns' mean squared norm and their largest product with the target."""
    if mean_squared_norm == 0:
        mean_squared_norm = 1.0
    if l1_ratio == 0:
        return mean_squared_norm * np.logspace(*_RIDGE_GRID_EXPONENTS, grid_size)
    max_strength = max_correlation / max(l1_ratio, _MIN_GRID_L1_RATIO)
    if max_strength == 0:
        max_strength = 1.0
    reference_strength = max_strength
    if l1_ratio != 1:
        reference_strength = min(max_strength, mean_squared_norm / (1 - l1_ratio))
    min_ratio = _MIN_STRENGTH_RATIO_WIDE if is_wide else _MIN_STRENGTH_RATIO
    return np.geomspace(max_strength, reference_strength * min_ratio, grid_size, dtype=np.float64)


def _compute_bounded_path(problem: ElasticNetProblem, limits: Floats, strengths: Floats) -> Floats:
    """Solve by coordinate descent, in which a bound is a clipped step. The result has a column for each strength."""
    matrix = FeatureMatrix.from_values(problem.columns.T, np.ones(len(problem.columns)))
    bounded_problem = BoundedProblem(matrix, problem.target, limits * problem.column_scales)
    blocks = []
    for block in iterate_path(bounded_problem, strengths, problem.l1_ratio):
        if not block.has_converged:
            warn("The bounded, penalized fit did not converge, so it is inaccurate. Use a larger `strength`.")
        blocks.append(np.zeros((matrix.column_count, len(block.coefs))))
        blocks[-1][block.column_indices] = block.coefs.T
    return np.hstack(blocks)


def compute_path(problem: ElasticNetProblem, strengths: Floats) -> Floats:
    """Compute the slopes in the data's units at the decreasing `strengths`, shape (column_count, strength_count)."""
    return problem.convert_to_slopes(_compute_scaled_path(problem, strengths))


def _compute_scaled_path(problem: ElasticNetProblem, strengths: Floats) -> Floats:
    if problem.limits is not None:
        return _compute_bounded_path(problem, problem.limits, strengths)
    if problem.l1_ratio == 0:
        return _compute_ridge_path(problem, strengths)
    coef = np.zeros(len(problem.columns))
    path_coef = []
    for strength in strengths:
        l1_penalty = strength * problem.l1_ratio
        l2_penalty = strength * (1 - problem.l1_ratio)
        coef = _run_active_set(problem, coef, l1_penalty, l2_penalty)
        path_coef.append(coef)
    return np.array(path_coef).T


def _compute_ridge_path(problem: ElasticNetProblem, strengths: Floats) -> Floats:
    """Compute β at each strength, shape (column_count, strength_count). A wide problem is solved in its dual form."""
    columns = problem.columns
    if problem.is_wide:
        dual_coefs = _solve_shifted_systems(columns.T @ columns, problem.target, strengths)
        return columns @ dual_coefs
    return _solve_shifted_systems(columns @ columns.T, problem.correlations, strengths)


def _solve_shifted_systems(gram: Floats, right_hand_side: Floats, shifts: Floats) -> Floats:
    """Solve (`gram` + shift·I)·x = `right_hand_side` for each shift. The result has shape (size, shift_count)."""
    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    projections = right_hand_side @ eigenvectors
    shifted_eigenvalues = eigenvalues.clip(0)[:, None] + shifts
    solutions: Floats = eigenvectors @ (projections[:, None] / shifted_eigenvalues)
    return solutions


def _run_active_set(problem: ElasticNetProblem, start: Floats, l1_penalty: float, l2_penalty: float) -> Floats:
    """Compute the optimal β for one pair of penalties, warm-started from `start`, shape (column_count,)."""
    coef = start.copy()
    signs = np.sign(start)
    entering_divisor = _ELASTIC_NET_ENTERING_DIVISOR if l2_penalty else _LASSO_ENTERING_DIVISOR
    for _ in range(_BASE_ITERATIONS + _ITERATIONS_PER_COLUMN * len(coef)):
        active_indices = _minimize_with_fixed_signs(problem, coef, signs, l1_penalty, l2_penalty)
        residuals = problem.target - coef[active_indices] @ problem.columns[active_indices]
        residual_correlations = problem.columns @ residuals
        rounding_errors = _KKT_ROUNDING_TOLERANCE * np.abs(problem.correlations)
        violations = np.abs(residual_correlations) - l1_penalty * (1 + _KKT_PENALTY_TOLERANCE) - rounding_errors
        violations[active_indices] = 0
        violating_indices = np.flatnonzero(violations > 0)
        if not len(violating_indices):
            break
        max_entering = _BASE_ENTERING_COLUMNS + len(active_indices) // entering_divisor
        largest_first = np.argsort(-violations[violating_indices])
        entering_indices = violating_indices[largest_first[:max_entering]]
        signs[entering_indices] = np.sign(residual_correlations[entering_indices])
    return coef


def _minimize_with_fixed_signs(
    problem: ElasticNetProblem, coef: Floats, signs: Floats, l1_penalty: float, l2_penalty: float
) -> Ints:
    """Minimize the objective subject to `signs`, and return the indices of the columns that remain active.

    `coef` and `signs` have shape (column_count,) and are updated in place. A sign of 0 marks an inactive column.
    """
    active_indices = np.flatnonzero(signs)
    while len(active_indices):
        current_coef = coef[active_indices]
        active_signs = signs[active_indices]
        right_hand_side = problem.correlations[active_indices] - l1_penalty * active_signs
        proposed_coef = _solve_ridge_system(problem, active_indices, right_hand_side, l2_penalty)
        crossing_indices = np.flatnonzero(proposed_coef * active_signs <= 0)
        if not len(crossing_indices):
            coef[active_indices] = proposed_coef
            break

        # Stop at the first zero crossing, and deactivate the columns that cross there.
        step = proposed_coef - current_coef
        crossing_fractions = np.abs(current_coef[crossing_indices]) / (np.abs(step[crossing_indices]) + _TINY)
        step_length = crossing_fractions.min()
        leaving_indices = active_indices[crossing_indices[crossing_fractions == step_length]]
        coef[active_indices] = current_coef + step_length * step
        coef[leaving_indices] = 0
        signs[leaving_indices] = 0
        active_indices = np.flatnonzero(signs)
    return active_indices


def _solve_ridge_system(
    problem: ElasticNetProblem, active_indices: Ints, right_hand_side: Floats, l2_penalty: float
) -> Floats:
    """Solve (XᵀX + λ₂·I)·β = `right_hand_side` over the active columns. Both vectors have shape (active_count,)."""
    row_count = len(problem.target)
    if l2_penalty and len(active_indices) > row_count:
        # The Woodbury identity reduces the system to row_count equations.
        columns = problem.columns[active_indices]
        dual_gram = columns.T @ columns + l2_penalty * np.eye(row_count)
        dual_solution = np.linalg.solve(dual_gram, right_hand_side @ columns)
        return (right_hand_side - columns @ dual_solution) / l2_penalty
    gram = problem.compute_gram(active_indices)
    diagonal_stride = len(gram) + 1
    gram.flat[::diagonal_stride] += l2_penalty + _JITTER * gram.diagonal()
    return np.linalg.solve(gram, right_hand_side).astype(np.float64, copy=False)


def solve_elastic_net(
    scatter: CovarianceFactor, problem: ElasticNetProblem, strength: float, has_intercept: bool
) -> Solution:
    """Compute the solution at one positive `strength`. `problem` must have been built from `scatter`."""
    _logger.debug("Solving a penalized fit of %d columns from the factor of their Gram matrix", len(problem.columns))
    l2_penalty = strength * (1 - problem.l1_ratio)
    if problem.l1_ratio or problem.limits is not None:
        grid = problem.build_strength_grid(_WARM_START_GRID_SIZE)
        strengths = np.append(grid[grid > strength], strength)
        coef = _compute_scaled_path(problem, strengths)[:, -1]
    else:
        all_indices = np.arange(len(problem.columns))
        coef = _solve_ridge_system(problem, all_indices, problem.correlations, l2_penalty)
    slopes = problem.convert_to_slopes(coef[:, None])[:, 0]
    if problem.limits is not None:
        slopes = slopes.clip(*problem.limits)  # Unscaling may have rounded a slope past its bound.

    mean_squared_residual = scatter.compute_mean_squared_errors(slopes[:, None], problem.center)[0]
    residual_norm = float(np.sqrt(scatter.total_weight * mean_squared_residual))
    df_model = int(has_intercept) + _compute_effective_df(problem, coef, l2_penalty)
    solution = build_solution(problem.center, slopes, has_intercept)
    return replace(solution, residual_norm=residual_norm, df_model=df_model)


def build_solution(center: Floats, slopes: Floats, has_intercept: bool) -> Solution:
    """Build the solution with `slopes` that passes through `center`. Its residual norm is NaN.

    `center` has shape (column_count + 1,), and its last entry is the value of the target.
    """
    linear_predictor = LinearMap(np.r_[0.0, center[:-1]], np.r_[0.0, slopes][None, :, None])
    intercept = center[-1] + linear_predictor.uncentered_matrix[0, 0]
    coef = np.r_[intercept, slopes] + 0.0  # adding 0.0 converts -0.0 to 0.0
    is_estimated = np.r_[has_intercept, np.ones(len(slopes), dtype=bool)]
    return Solution(linear_predictor, float(center[-1]), coef, is_estimated, np.nan, float(is_estimated.sum()))


def _compute_effective_df(problem: ElasticNetProblem, coef: Floats, l2_penalty: float) -> float:
    """Compute the trace of the hat matrix of the active columns (Zou, Hastie and Tibshirani, 2007)."""
    columns = problem.columns[coef != 0]
    active_count, row_count = columns.shape
    if not l2_penalty:
        return float(active_count)
    gram = columns @ columns.T if active_count <= row_count else columns.T @ columns
    eigenvalues = np.linalg.eigvalsh(gram).clip(0)
    return float((eigenvalues / (eigenvalues + l2_penalty)).sum())
