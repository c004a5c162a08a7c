"""Least squares with bounds on some coefficients, such as fractions or costs that cannot be negative.

The standard errors of the free coefficients treat the coefficients at an active bound as known constants.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Literal

import numpy as np

from fitline.arrays import Floats, Mask, compute_norms
from fitline.design.accumulation import DesignStatistics, PartitionedStatistics, RowPartition
from fitline.design.design_spec import DesignSpec
from fitline.design.shifted_powers import build_raw_power_transform
from fitline.errors import FitlineError, Unavailable, format_name_list, suggest_name, validate_choice
from fitline.estimators.base import EstimatorResult, MomentEstimator, RegressionProblem
from fitline.estimators.least_squares import LeastSquares, build_least_squares_result, solve_least_squares
from fitline.linalg.covariance_factor import compute_standard_deviations
from fitline.linalg.solution import LinearMap, Solution

Bounds = Literal["nonnegative"] | Mapping[str, tuple[float | None, float | None]]

_NOT_UNIQUE = Unavailable("bounds on aliased (collinear) columns do not determine unique estimates")
_BVLS_TOLERANCE = 1e-14
_BVLS_ITERATIONS_PER_COEFFICIENT = 20


def validate_bounds(bounds: Any) -> None:
    """Raise an error unless `bounds` is "nonnegative" or maps names to ordered (lower, upper) pairs."""
    if not isinstance(bounds, Mapping):
        validate_choice("bounds", bounds, ["nonnegative"])
        return
    for name, interval in bounds.items():
        if not _is_valid_interval(interval):
            raise FitlineError(
                f"The bounds of `{name}` must be (lower, upper) with lower ≤ upper and None for no bound; "
                f"got {interval!r}."
            )


def _is_valid_interval(interval: Any) -> bool:
    if not isinstance(interval, tuple | list) or len(interval) != 2:
        return False
    endpoints = [endpoint for endpoint in interval if endpoint is not None]
    are_numbers = all(isinstance(endpoint, Real) and not math.isnan(endpoint) for endpoint in endpoints)
    return are_numbers and endpoints == sorted(endpoints)


@dataclass(frozen=True)
class BoundedLeastSquares(MomentEstimator):
    """Minimizes Σ w·(y − xᵀβ)² subject to lower ≤ β ≤ upper.

    The method is bounded-variable least squares (BVLS; Stark and Parker, 1995) on a factor of the Gram matrix.
    """

    bounds: Bounds

    @property
    def label(self) -> str:
        return "bounded"

    def describe_result(self, result: EstimatorResult) -> Iterator[str]:
        if result.active_bounds:
            names = format_name_list(result.active_bounds)
            yield f"Fixed at a bound, and so without standard errors or tests: {names}."
        else:
            yield "No bound is active."

    def fit(self, problem: RegressionProblem) -> EstimatorResult:
        pass_result, design_statistics, unconstrained = solve_least_squares(problem)
        design_spec = design_statistics.design_spec
        _validate_design(self.bounds, design_spec)
        solution, is_at_bound = self._apply_bounds(design_statistics, unconstrained)
        result = build_least_squares_result(design_statistics, solution, pass_result.row_summary)
        active_bounds = tuple(design_spec.column_names[index] for index in np.flatnonzero(is_at_bound))
        result = replace(result, active_bounds=active_bounds, update_state=None)
        if solution.basis is None or not result.estimating_equations:
            return replace(result, estimating_equations=_NOT_UNIQUE)
        if not is_at_bound.any():
            return result

        # Only the orthogonal complement of the active constraints has sampling variance.
        constraint_basis = np.linalg.qr(solution.basis.orthonormal_map.uncentered_matrix[is_at_bound].T)[0]
        projection = np.eye(len(constraint_basis)) - constraint_basis @ constraint_basis.T
        equations = replace(result.estimating_equations, bread=projection, classical_covariance=projection)
        return replace(result, estimating_equations=equations)

    def accumulate_statistics(
        self, problem: RegressionProblem, partition: RowPartition
    ) -> tuple[PartitionedStatistics, DesignStatistics]:
        pass_result, design_statistics = LeastSquares().accumulate_statistics(problem, partition)
        _validate_design(self.bounds, design_statistics.design_spec)
        return pass_result, design_statistics

    def solve_from_statistics(self, design_statistics: DesignStatistics) -> Solution:
        unconstrained = LeastSquares().solve_from_statistics(design_statistics)
        solution, _ = self._apply_bounds(design_statistics, unconstrained)
        return solution

    def _apply_bounds(self, design_statistics: DesignStatistics, unconstrained: Solution) -> tuple[Solution, Mask]:
        """Return the bounded solution, and a mask of the coefficients at a bound, shape (column_count,)."""
        statistics = design_statistics.statistics
        has_intercept = design_statistics.design_spec.design.formula.has_intercept
        lower, upper = _build_bound_arrays(self.bounds, design_statistics.design_spec)
        if ((lower <= unconstrained.coef) & (unconstrained.coef <= upper)).all():
            return unconstrained, np.zeros(len(lower), dtype=bool)

        # Centering eliminates an unbounded intercept from the problem.
        is_centered = has_intercept and lower[0] == -np.inf and upper[0] == np.inf
        gram_factor = unconstrained.compute_gram_factor(center=is_centered)
        if is_centered:
            # A centered constant column contains only rounding error.
            is_varying = compute_standard_deviations(statistics)[:-1] > 0
            gram_factor[:, 1:] = np.where(is_varying, gram_factor[:, 1:], 0.0)
        coef = _solve_bvls(gram_factor, unconstrained.coef, lower, upper)
        if is_centered:
            coef[0] = unconstrained.coef[0] - (coef - unconstrained.coef)[1:] @ statistics.means[1:-1]

        is_at_bound = (coef == lower) | (coef == upper)
        first_column = 1 if is_centered else 0
        step = gram_factor[:, first_column:] @ (coef - unconstrained.coef)[first_column:]
        df_model = unconstrained.df_model - (is_at_bound & unconstrained.is_estimated).sum()
        solution = replace(unconstrained.apply_step(step), coef=coef, df_model=df_model)
        if unconstrained.has_aliases:
            # An aliased column may now have a nonzero coefficient, which the basis cannot represent.
            solution = replace(
                solution,
                linear_predictor=LinearMap(np.zeros(len(coef)), coef[None, :, None]),
                target_offset=0.0,
                is_estimated=np.r_[has_intercept, np.ones(len(coef) - 1, dtype=bool)],
                basis=None,
            )
        return solution, is_at_bound


def _validate_design(bounds: Bounds, design_spec: DesignSpec) -> None:
    """Raise an error if `bounds` has an unknown name, or the design matrix holds shifted powers."""
    names = design_spec.column_names if design_spec.design.formula.has_intercept else design_spec.column_names[1:]
    unknown_names = set() if isinstance(bounds, str) else bounds.keys() - set(names)
    if unknown_names:
        name = unknown_names.pop()
        raise FitlineError(f"`bounds` names the unknown coefficient `{name}`. {suggest_name(str(name), names)}")
    if build_raw_power_transform(design_spec) is not None:
        raise FitlineError(
            "`bounds` is not supported with powers of a column whose values are far from zero. "
            "Use centered(x) in the formula."
        )


def _build_bound_arrays(bounds: Bounds, design_spec: DesignSpec) -> tuple[Floats, Floats]:
    """Build the lower and upper bounds, each of shape (column_count,), with infinities for absent bounds."""
    names = design_spec.column_names
    intervals: Mapping[str, tuple[float | None, float | None]]
    intervals = dict.fromkeys(names[1:], (0, None)) if isinstance(bounds, str) else bounds
    lower, upper = np.array([intervals.get(name, (None, None)) for name in names], dtype=np.float64).T
    return np.where(np.isnan(lower), -np.inf, lower), np.where(np.isnan(upper), np.inf, upper)


def build_slope_limits(bounds: Bounds, design_spec: DesignSpec) -> Floats:
    """Return the bounds of the slopes for a penalized fit, shape (2, feature_count)."""
    _validate_design(bounds, design_spec)
    limits = np.array(_build_bound_arrays(bounds, design_spec))
    if np.isfinite(limits[:, 0]).any():
        raise FitlineError("With a penalty, `bounds` cannot limit the intercept. Remove that bound, or the penalty.")
    return limits[:, 1:].copy()


def _solve_bvls(gram_factor: Floats, unconstrained_coef: Floats, lower: Floats, upper: Floats) -> Floats:
    """Minimize ‖gram_factor·(coef − unconstrained_coef)‖ subject to lower ≤ coef ≤ upper.

    The columns and the right-hand side are scaled to unit norm for the solver. `gram_factor` has shape
    (rank, column_count); the other arrays and the result have shape (column_count,).
    """
    from scipy.optimize import lsq_linear

    coef = unconstrained_coef.clip(lower, upper)
    column_norms = compute_norms(gram_factor, axis=0)
    free_indices = np.flatnonzero((column_norms > 0) & (lower < upper))
    right_hand_side = gram_factor @ (unconstrained_coef - coef)
    right_hand_norm = float(compute_norms(right_hand_side))
    if not len(free_indices) or not right_hand_norm:
        return coef

    scales = column_norms[free_indices] / right_hand_norm
    step_bounds = ((lower - coef)[free_indices] * scales, (upper - coef)[free_indices] * scales)
    bvls_result = lsq_linear(
        gram_factor[:, free_indices] / column_norms[free_indices],
        right_hand_side / right_hand_norm,
        step_bounds,
        "bvls",
        tol=_BVLS_TOLERANCE,
        max_iter=_BVLS_ITERATIONS_PER_COEFFICIENT * len(free_indices),
    )
    # Coefficients at an active bound are set to it exactly, because the caller detects them by equality.
    coef[free_indices] = np.select(
        [bvls_result.active_mask < 0, bvls_result.active_mask > 0],
        [lower[free_indices], upper[free_indices]],
        default=coef[free_indices] + bvls_result.x / scales,
    )
    return coef.clip(lower, upper)
