"""The elastic net with bounds, by coordinate descent on working sets, for dense or sparse columns.

Objective: minimize ‖b − A·β‖² / 2 + λ₁·‖β‖₁ + λ₂·‖β‖² / 2 subject to lower ≤ β ≤ upper, for a `FeatureMatrix` A.

1. The working set is the current support plus the columns that violate the optimality conditions most (Massias,
   Gramfort and Salmon, 2018).
2. Cyclic coordinate descent solves the problem on that set, with Anderson extrapolation every few epochs (Bertrand and
   Massias, 2021).
3. One product with Aᵀ checks all columns. The solver stops when the duality gap is below the tolerance.

Along a path, several strengths share one working set and one product.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from fitline.arrays import Floats, Ints
from fitline.linalg.feature_matrix import FeatureMatrix, is_sparse

_EPOCHS_PER_EXTRAPOLATION = 5
_MIN_WORKING_SET_SIZE = 50
_MAX_WORKING_SET_COUNT = 100
_STRENGTHS_PER_BLOCK = 5
_MAX_SMALL_PATH_EPOCHS = 1000
_SMALL_PATH_STEP_RATIO = 0.01  # of the tolerance; so small a step within that many epochs bounds the error too
_ROUNDING_TOLERANCE = 1e-13  # of a gradient, relative to the norms of its column and of the target
_INITIAL_TOLERANCE = 1e-4  # of the duality gap, while the working set may still be incomplete


class Penalties(NamedTuple):
    """λ₁ and λ₂."""

    l1: float
    l2: float


@dataclass(frozen=True)
class BoundedProblem:
    """The data of the objective.

    Attributes:
        matrix: A.
        target: b, shape (row_count,).
        limits: The lower and upper bound of each coefficient, shape (2, column_count).
        tolerance: The largest duality gap to accept, relative to ‖b‖² / 2.
        max_epoch_count: The limit on the epochs for one working set and strength.
    """

    matrix: FeatureMatrix
    target: Floats
    limits: Floats
    tolerance: float = 1e-11
    max_epoch_count: int = 100_000

    def select_columns(self, column_indices: Ints) -> "BoundedProblem":
        """Return the problem in which all other coefficients are zero."""
        limits = np.ascontiguousarray(self.limits[:, column_indices])
        return replace(self, matrix=self.matrix.select_columns(column_indices), limits=limits)


class PathBlock(NamedTuple):
    """The solutions at consecutive strengths.

    Attributes:
        column_indices: The columns whose coefficients may be nonzero.
        coefs: Their coefficients β, shape (strength_count, len(column_indices)).
        has_converged: Whether every solution met the tolerance.
        iteration_count: The number of epochs or iterations that the block took.
        duality_gap: That of the last solution, or NaN for a solver that computes none.
    """

    column_indices: Ints
    coefs: Floats
    has_converged: bool
    iteration_count: int = 0
    duality_gap: float = np.nan


class _Iterate(NamedTuple):
    coef: Floats
    residuals: Floats


def iterate_descent_path(problem: BoundedProblem, penalties: list[Penalties]) -> Iterator[PathBlock]:
    """Yield the solutions for decreasing `penalties`, a block at a time, each warm-started from the one before."""
    coef = np.zeros(problem.matrix.column_count).clip(*problem.limits)
    residuals = problem.target - problem.matrix.matvec(coef) if coef.any() else problem.target.copy()
    correlations = problem.matrix.rmatvec(residuals)
    for start in range(0, len(penalties), _STRENGTHS_PER_BLOCK):
        block_penalties = penalties[start : start + _STRENGTHS_PER_BLOCK]
        block, residuals, correlations = _solve_block(problem, block_penalties, _Iterate(coef, residuals), correlations)
        coef = np.zeros(len(coef))
        coef[block.column_indices] = block.coefs[-1]
        yield block


def solve_small_path(problem: BoundedProblem, penalties: list[Penalties]) -> PathBlock:
    """Solve a small dense problem at every strength in one compiled call, and accelerate those that are slow."""
    from fitline.optimize import coordinate_kernels

    matrix = problem.matrix
    columns = matrix.to_dense_columns()
    coefs = np.zeros((len(penalties) + 1, matrix.column_count))
    coefs[0] = coefs[0].clip(*problem.limits)
    epoch_counts = np.zeros(len(penalties), dtype=np.int64)
    max_epoch_count = min(problem.max_epoch_count, _MAX_SMALL_PATH_EPOCHS)
    coordinate_kernels.run_dense_path(
        columns,
        matrix.squared_norms,
        problem.limits,
        np.array(penalties),
        problem.target - coefs[0] @ columns,
        (_SMALL_PATH_STEP_RATIO * min(problem.tolerance, 1e-4)) ** 2 * float(problem.target @ problem.target),
        max_epoch_count,
        coefs,
        epoch_counts,
    )
    coefs = coefs[1:]
    has_converged = True
    for index in sorted({*np.flatnonzero(epoch_counts == max_epoch_count).tolist(), len(penalties) - 1}):
        iterate = _Iterate(coefs[index], problem.target - coefs[index] @ columns)
        gap = _compute_duality_gap(problem, iterate, columns @ iterate.residuals, penalties[index])
        is_solved = epoch_counts[index] < max_epoch_count or gap <= _get_gap_threshold(problem)
        if not is_solved and problem.max_epoch_count > max_epoch_count:
            iterate, is_solved = _WorkingSetSolver(problem).solve(iterate, penalties[index])
            coefs[index] = iterate.coef
        has_converged &= bool(is_solved)
    return PathBlock(np.arange(matrix.column_count), coefs, has_converged, int(epoch_counts[-1]), gap)


def _solve_block(
    problem: BoundedProblem, penalties: list[Penalties], start: _Iterate, correlations: Floats
) -> tuple[PathBlock, Floats, Floats]:
    """Solve a few strengths on one growing working set. Also return the last residuals and their `correlations` Aᵀr."""
    indices = np.flatnonzero(start.coef)
    coefs = np.tile(start.coef[indices], (len(penalties), 1))
    residuals = np.tile(start.residuals, (len(penalties), 1))
    violations = _compute_violations(problem, correlations, penalties[-1].l1)
    tolerance = max(problem.tolerance, _INITIAL_TOLERANCE)
    epoch_count = 0
    for round_index in range(_MAX_WORKING_SET_COUNT):
        violations[indices] = 0.0
        added_indices = _select_largest(violations, max(_MIN_WORKING_SET_SIZE, len(indices)))
        if not len(added_indices):
            tolerance = problem.tolerance
        indices = np.concatenate([indices, added_indices])
        coefs = np.pad(coefs, ((0, 0), (0, len(added_indices))))
        solver = _WorkingSetSolver(replace(problem.select_columns(indices), tolerance=tolerance))
        has_converged = True
        for index, strength in enumerate(penalties):
            start_index = max(0, index - 1) if round_index == 0 else index
            iterate, is_solved = solver.solve(_Iterate(coefs[start_index], residuals[start_index]), strength)
            coefs[index], residuals[index] = iterate
            has_converged &= is_solved
        epoch_count += solver.epoch_count

        all_correlations = problem.matrix.rmatvec(residuals)
        l1_penalties = np.array([[strength.l1] for strength in penalties])
        violations = _compute_violations(problem, all_correlations, l1_penalties).max(axis=0)
        violations[indices] = 0.0
        gaps = [
            _compute_duality_gap(problem, _Iterate(coef, row_residuals), row_correlations, strength, indices)
            for coef, row_residuals, row_correlations, strength in zip(
                coefs, residuals, all_correlations, penalties, strict=True
            )
        ]
        is_complete = tolerance == problem.tolerance and not (violations > 0).any()
        if is_complete or not has_converged or max(gaps) <= _get_gap_threshold(problem):
            break
    else:
        has_converged = False
    return PathBlock(indices, coefs, has_converged, epoch_count, gaps[-1]), residuals[-1], all_correlations[-1]


def _select_largest(violations: Floats, max_count: int) -> Ints:
    """Return the sorted indices of the largest positive `violations`."""
    indices = np.flatnonzero(violations > 0)
    if len(indices) > max_count:
        indices = np.sort(indices[np.argpartition(-violations[indices], max_count)[:max_count]])
    return indices


def _compute_violations(problem: BoundedProblem, correlations: Floats, l1_penalty: float | Floats) -> Floats:
    """Compute how far each column, with a coefficient of zero, is from optimal, per unit of its norm."""
    lower, upper = problem.limits
    slopes = np.abs(correlations)
    slopes[((upper <= 0) & (correlations > 0)) | ((lower >= 0) & (correlations < 0))] = 0.0
    norms = np.sqrt(problem.matrix.squared_norms)
    violations: Floats = (slopes - l1_penalty) / np.where(norms > 0, norms, np.inf)
    return violations - _ROUNDING_TOLERANCE * float(np.linalg.norm(problem.target))


def _get_gap_threshold(problem: BoundedProblem) -> float:
    return problem.tolerance * float(problem.target @ problem.target) / 2


def _compute_objective(iterate: _Iterate, penalties: Penalties) -> float:
    penalty = penalties.l1 * np.abs(iterate.coef).sum() + penalties.l2 * (iterate.coef @ iterate.coef) / 2
    return float(iterate.residuals @ iterate.residuals / 2 + penalty)


def _compute_duality_gap(
    problem: BoundedProblem, iterate: _Iterate, correlations: Floats, penalties: Penalties, indices: Ints | None = None
) -> float:
    """Bound the suboptimality of `iterate`, with its residuals, scaled to be feasible, as the dual point.

    `correlations` is Aᵀr for all columns. `iterate.coef` is that of the columns at `indices`, or of all.
    """
    is_relevant = np.abs(correlations) > penalties.l1  # the conjugate of the penalty is zero elsewhere
    is_relevant[slice(None) if indices is None else indices] = True
    lower, upper = problem.limits[:, is_relevant]
    correlations = correlations[is_relevant]
    scale = 1.0
    if penalties.l2:
        shrunk = np.sign(correlations) * (np.abs(correlations) - penalties.l1).clip(0)
        maximizers = (shrunk / penalties.l2).clip(lower, upper)
    else:
        bounds = np.where(correlations > 0, upper, lower)
        is_unbounded = np.isinf(bounds)
        largest = np.abs(correlations[is_unbounded]).max(initial=0.0)
        if largest > penalties.l1:
            scale = penalties.l1 / largest
        is_at_bound = ~is_unbounded & (scale * np.abs(correlations) > penalties.l1)
        maximizers = np.where(is_at_bound, bounds, 0.0).clip(lower, upper)
    conjugate = scale * (correlations @ maximizers) - _compute_objective(_Iterate(maximizers, np.empty(0)), penalties)
    residuals = iterate.residuals
    dual = scale * (residuals @ problem.target) - scale**2 * (residuals @ residuals) / 2 - conjugate
    return _compute_objective(iterate, penalties) - float(dual)


class _WorkingSetSolver:
    """Accelerated coordinate descent on all columns of a problem, which are prepared once for several strengths."""

    def __init__(self, problem: BoundedProblem) -> None:
        from fitline.optimize import coordinate_kernels

        matrix = problem.matrix
        self.epoch_count = 0
        self._problem = problem
        self._coef_history = np.empty((_EPOCHS_PER_EXTRAPOLATION + 1, matrix.column_count))
        self._residual_history = np.empty((_EPOCHS_PER_EXTRAPOLATION + 1, matrix.row_count))
        self._compute_correlations: Callable[[Floats], Floats] = matrix.rmatvec
        if is_sparse(matrix.values):
            values = matrix.values
            entries = (
                values.data * matrix.sqrt_weights[values.indices] / np.repeat(matrix.scales, np.diff(values.indptr))
            )
            columns = (entries, values.indices, values.indptr, matrix.sqrt_weights, matrix.centers / matrix.scales)
            self._run_epochs = partial(
                coordinate_kernels.run_sparse_epochs, *columns, matrix.squared_norms, problem.limits
            )
        else:
            dense_columns = matrix.to_dense_columns()
            self._compute_correlations = dense_columns.__matmul__
            self._run_epochs = partial(
                coordinate_kernels.run_dense_epochs, dense_columns, matrix.squared_norms, problem.limits
            )

    def solve(self, start: _Iterate, penalties: Penalties) -> tuple[_Iterate, bool]:
        """Return the solution, and whether it met the tolerance within the epoch limit."""
        iterate = start
        threshold = _get_gap_threshold(self._problem)
        step_threshold = _ROUNDING_TOLERANCE**2 * float(self._problem.target @ self._problem.target)
        for _ in range(0, self._problem.max_epoch_count, _EPOCHS_PER_EXTRAPOLATION):
            self._coef_history[0], self._residual_history[0] = iterate
            self._run_epochs(penalties.l1, penalties.l2, self._coef_history, self._residual_history)
            self.epoch_count += _EPOCHS_PER_EXTRAPOLATION
            iterate = _Iterate(self._coef_history[-1].copy(), self._residual_history[-1].copy())
            steps = np.diff(self._coef_history, axis=0)
            last_decrease = np.square(steps[-1]) @ self._problem.matrix.squared_norms
            if last_decrease <= step_threshold:
                return iterate, True
            if last_decrease <= threshold:  # otherwise the gap, which costs as much as an epoch, is surely too large
                correlations = self._compute_correlations(iterate.residuals)
                if _compute_duality_gap(self._problem, iterate, correlations, penalties) <= threshold:
                    return iterate, True
            iterate = self._extrapolate(iterate, steps, penalties)
        return iterate, False

    def _extrapolate(self, iterate: _Iterate, steps: Floats, penalties: Penalties) -> _Iterate:
        """Return the Anderson combination of the last epochs if it is feasible and better than `iterate`."""
        with suppress(np.linalg.LinAlgError), np.errstate(all="ignore"):
            weights = np.linalg.solve(steps @ steps.T, np.ones(len(steps)))
            weights /= weights.sum()
            if not np.abs(weights).max() < 1e4:  # larger weights would cancel, and the residuals would drift
                return iterate
            coef = iterate.coef + weights @ (self._coef_history[1:] - iterate.coef)
            candidate = _Iterate(coef, weights @ self._residual_history[1:])
            lower, upper = self._problem.limits
            is_feasible = bool(((lower <= coef) & (coef <= upper)).all())
            if is_feasible and _compute_objective(candidate, penalties) < _compute_objective(iterate, penalties):
                return candidate
        return iterate
