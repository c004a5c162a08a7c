"""Penalized least squares on a whole matrix in memory, in the data's units, with strengths tuned on folds.

The objective is Σ w·(y − b − x·β)² / (2·Σ w) + strength·(l1_ratio·‖s∘β‖₁ + (1 − l1_ratio)·‖s∘β‖² / 2), where s is
each column's standard deviation or 1. Long dense matrices are first reduced to a factor of their Gram matrix, and all
others are used as they are, so memory is linear in the stored values.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from fitline.arrays import EPSILON, Floats, Ints
from fitline.caching import cached_property
from fitline.data.threads import get_core_count, map_in_threads
from fitline.errors import DataError
from fitline.linalg.engine import should_use_jit
from fitline.linalg.feature_matrix import FeatureMatrix, Matrix, compute_column_moments, is_sparse
from fitline.linalg.packing import ColumnPacker
from fitline.optimize.coordinate_descent import BoundedProblem
from fitline.optimize.matrix_solvers import iterate_path

_MIN_ROWS_PER_REDUCED_COLUMN = 3
_MAX_REDUCED_COLUMNS = 2000
_MIN_PACKED_ELEMENT_COUNT = 100_000
_SHIFT_SAMPLE_SIZE = 64
# Tuning may stop once the held-out error has exceeded its minimum by this fraction for this many strengths.
_STOPPING_ERROR_RATIO = 1.005
_STOPPING_STRENGTH_COUNT = 8


@dataclass(frozen=True)
class MatrixObjective:
    """The objective apart from its strength, and the solver's limits.

    Attributes:
        limits: The lower and upper bound of each slope, shape (2, column_count) or (2, 1). None for no bounds.
        tolerance: The largest duality gap or gradient norm, relative to its value at zero slopes.
    """

    l1_ratio: float
    has_intercept: bool = True
    standardize: bool = False
    limits: Floats | None = None
    tolerance: float = 1e-11
    max_epoch_count: int = 100_000


class SlopeBlock(NamedTuple):
    """The solutions at some strengths. `slopes` has shape (strength_count, len(column_indices)); others are zero."""

    column_indices: Ints
    slopes: Floats
    intercepts: Floats
    has_converged: bool
    iteration_count: int
    duality_gap: float

    def expand_slopes(self, column_count: int) -> Floats:
        """Return all slopes, shape (strength_count, `column_count`)."""
        slopes = np.zeros((len(self.slopes), column_count))
        slopes[:, self.column_indices] = self.slopes
        return slopes


@dataclass(frozen=True)
class ScaledProblem:
    """The solver's problem for one set of rows, and the means and scales that convert its solution."""

    problem: BoundedProblem
    l1_ratio: float
    column_centers: Floats
    target_center: float
    standard_deviations: Floats

    def compute_correlations(self) -> Floats:
        """Compute the negative gradient at zero slopes, shape (column_count,)."""
        return self.problem.matrix.rmatvec(self.problem.target)

    def iterate_blocks(self, strengths: Floats) -> Iterator[SlopeBlock]:
        """Yield the solutions at decreasing `strengths`."""
        for block in iterate_path(self.problem, strengths, self.l1_ratio):
            indices = block.column_indices
            slopes = block.coefs / self.problem.matrix.scales[indices]
            intercepts = self.target_center - slopes @ self.column_centers[indices]
            yield SlopeBlock(indices, slopes, intercepts, block.has_converged, block.iteration_count, block.duality_gap)

    def solve(self, strengths: Floats) -> SlopeBlock:
        """Return the solution at the last of `strengths`. The others are warm starts."""
        *_, block = self.iterate_blocks(strengths)
        return block._replace(slopes=block.slopes[-1:], intercepts=block.intercepts[-1:])


def _build_scaled_problem(
    matrix: FeatureMatrix, target: Floats, centers: Floats, deviations: Floats, objective: MatrixObjective
) -> ScaledProblem:
    """Combine the parts. `centers` has the target's last, and `target` is centered and weighted."""
    limits = np.array([[-np.inf], [np.inf]]) if objective.limits is None else objective.limits
    problem = BoundedProblem(matrix, target, limits * matrix.scales, objective.tolerance, objective.max_epoch_count)
    return ScaledProblem(problem, objective.l1_ratio, centers[:-1], float(centers[-1]), deviations)


def validate_finite_matrix(values: Matrix, parameter_name: str = "X") -> None:
    """Raise `DataError` if a dense or sparse matrix has a missing or infinite value."""
    entries = values.data if is_sparse(values) else values
    with np.errstate(all="ignore"):
        if not np.isfinite(entries.sum()) and not np.isfinite(entries).all():
            raise DataError(f"`{parameter_name}` contains NaN or infinity. Impute those values, or drop their rows.")


def convert_to_csc(values: Matrix) -> Matrix:
    """Return a sparse matrix as float64 in canonical CSC layout. The input is not modified."""
    from scipy import sparse

    matrix = sparse.csc_array(values, dtype=np.float64)
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    return matrix


@dataclass(frozen=True)
class MatrixRows:
    """Finite features, shape (row_count, column_count), a target, and nonnegative weights or None."""

    features: Matrix
    target: Floats
    weights: Floats | None = None

    @property
    def is_reduced(self) -> bool:
        """Whether the rows are replaced by a factor of their Gram matrix."""
        row_count, column_count = self.features.shape
        is_long = row_count >= _MIN_ROWS_PER_REDUCED_COLUMN * column_count and column_count <= _MAX_REDUCED_COLUMNS
        return is_long and not is_sparse(self.features)

    @cached_property
    def _shifts(self) -> Floats:
        """Approximate means of the columns and the target. A constant column's shift is exactly its value."""
        if is_sparse(self.features):
            return np.zeros(self.features.shape[1] + 1)
        rows = slice(None) if self.weights is None or self.weights.all() else np.flatnonzero(self.weights)
        step = max(1, len(self.target[rows]) // _SHIFT_SAMPLE_SIZE)
        sampled_rows = slice(None, None, step) if isinstance(rows, slice) else rows[::step]
        sample = np.column_stack([self.features[sampled_rows], self.target[sampled_rows]])
        shifts: Floats = sample[0] + (sample - sample[0]).mean(axis=0)
        return shifts

    @cached_property
    def _shifted_features(self) -> Matrix:
        if is_sparse(self.features):
            return convert_to_csc(self.features)
        return np.subtract(self.features, self._shifts[:-1], order="F")

    def _get_weights(self, row_indices: Ints | None) -> Floats:
        if row_indices is None:
            return np.ones(len(self.target)) if self.weights is None else self.weights
        return np.ones(len(row_indices)) if self.weights is None else self.weights[row_indices]

    def compute_gram(self, row_indices: Ints | None = None) -> Floats:
        """Compute the weighted Gram matrix of the constant, the shifted features and the shifted target."""
        if self.features.size < _MIN_PACKED_ELEMENT_COUNT:
            rows = slice(None) if row_indices is None else row_indices
            values = np.ones((len(self.target[rows]), len(self._shifts) + 1))
            values[:, 1:-1] = self.features[rows]
            values[:, -1] = self.target[rows]
            values[:, 1:] -= self._shifts
            weighted = values if self.weights is None else values * self.weights[rows, None]
            return values.T @ weighted
        columns = [*self.features.T, self.target]
        use_jit = should_use_jit(self.features.size)

        def compute_part(indices: Ints) -> Floats:
            weights = None if self.weights is None else self.weights[indices]
            if row_indices is not None:
                return ColumnPacker(columns, len(self.target), self._shifts, use_jit, weights, indices).compute_gram()
            part = [column[indices[0] : indices[-1] + 1] for column in columns]
            return ColumnPacker(part, len(indices), self._shifts, use_jit, weights).compute_gram()

        all_indices = np.arange(len(self.target)) if row_indices is None else row_indices
        parts = [indices for indices in np.array_split(all_indices, get_core_count()) if len(indices)]
        return reduce(np.add, map_in_threads(compute_part, parts))

    @cached_property
    def gram(self) -> Floats:
        """`compute_gram` of all rows."""
        return self.compute_gram()

    def build_problem(self, objective: MatrixObjective, row_indices: Ints | None = None) -> ScaledProblem:
        """Build the problem of all rows, or of the rows at `row_indices`."""
        if self.is_reduced:
            return self.reduce_problem(objective, self.gram if row_indices is None else self.compute_gram(row_indices))
        weights = self._get_weights(None)
        if row_indices is not None:
            weights = weights * np.bincount(row_indices, minlength=len(weights))
        weights = weights / weights.sum()
        values = self._shifted_features
        shifts = self._shifts[:-1]
        moments = compute_column_moments(values, weights)
        matrix = FeatureMatrix.from_moments(
            values,
            weights,
            moments,
            standardize=objective.standardize,
            centers=None if objective.has_intercept else -shifts,
        )
        target_center = float(weights @ self.target) if objective.has_intercept else 0.0
        target = (self.target - target_center) * matrix.sqrt_weights
        centers = np.append(matrix.centers + shifts, target_center)
        return _build_scaled_problem(matrix, target, centers, np.sqrt(moments.variances), objective)

    def reduce_problem(self, objective: MatrixObjective, gram: Floats) -> ScaledProblem:
        """Build an equivalent problem with one row for each column, from a result of `compute_gram`."""
        moments = gram[1:] / gram[0, 0]
        shifted_means = moments[:, 0]
        covariance = moments[:, 1:] - np.outer(shifted_means, shifted_means)
        variances = covariance.diagonal()
        is_varying = variances > 64 * EPSILON * moments[:, 1:].diagonal()
        deviations = np.sqrt(np.where(is_varying, variances, 0.0))
        factor = _factor_covariance(covariance, deviations)
        centers = shifted_means + self._shifts
        if not objective.has_intercept:
            factor = np.vstack([factor, centers])
            centers = np.zeros(len(centers))
        scales = np.where(is_varying[:-1], deviations[:-1], 1.0) if objective.standardize else np.ones(len(centers) - 1)
        matrix = FeatureMatrix.from_values(factor[:, :-1], scales)
        return _build_scaled_problem(matrix, factor[:, -1].copy(), centers, deviations[:-1], objective)

    def compute_errors(self, block: SlopeBlock, row_indices: Ints) -> Floats:
        """Compute the residuals of some rows, shape (strength_count, len(`row_indices`))."""
        columns = block.column_indices
        values = self._shifted_features
        is_complete = len(columns) == values.shape[1] and (np.diff(columns) > 0).all()
        selected = values if is_complete else values[:, columns]
        constants = block.intercepts + block.slopes @ self._shifts[columns]
        errors: Floats = self.target[row_indices] - (selected[row_indices] @ block.slopes.T + constants).T
        return errors

    def iterate_fold_errors(
        self, objective: MatrixObjective, strengths: Floats, train_indices: Ints, test_indices: Ints
    ) -> Iterator[tuple[Floats, bool]]:
        """Yield the test rows' mean squared errors at a block of strengths, and whether its solver converged."""
        if not self.is_reduced:
            weights = self._get_weights(test_indices)
            for block in self.build_problem(objective, train_indices).iterate_blocks(strengths):
                yield np.square(self.compute_errors(block, test_indices)) @ weights / weights.sum(), block.has_converged
            return
        test_gram = self.compute_gram(test_indices)
        is_partition = (np.bincount(np.r_[train_indices, test_indices], minlength=len(self.target)) == 1).all()
        train_gram = self.gram - test_gram if is_partition else None
        # A column that varies only in the test rows would keep the rounding error of the subtraction.
        if train_gram is None or (train_gram.diagonal() < 1e-4 * self.gram.diagonal()).any():
            train_gram = self.compute_gram(train_indices)
        for block in self.reduce_problem(objective, train_gram).iterate_blocks(strengths):
            slopes = block.expand_slopes(self.features.shape[1])
            constants = block.intercepts + slopes @ self._shifts[:-1] - self._shifts[-1]
            residual_maps = np.column_stack([constants, slopes, -np.ones(len(slopes))])
            yield np.vecdot(residual_maps @ test_gram, residual_maps).clip(0) / test_gram[0, 0], block.has_converged


def _factor_covariance(covariance: Floats, deviations: Floats) -> Floats:
    """Return R with RᵀR = `covariance`, whose columns are zero where `deviations` is."""
    inverse_deviations = 1 / np.where(deviations > 0, deviations, np.inf)
    correlations = covariance * inverse_deviations * inverse_deviations[:, None]
    eigenvalues, eigenvectors = np.linalg.eigh(correlations)
    eigenvalues[eigenvalues < EPSILON * len(eigenvalues) * eigenvalues[-1]] = 0.0
    factor: Floats = (eigenvectors * np.sqrt(eigenvalues)).T * deviations
    return factor


class HeldOutErrors(NamedTuple):
    """Mean squared errors, shape (strength_count, fold_count), and whether every solver converged."""

    mean_squared_errors: Floats
    has_converged: bool


def cross_validate_path(
    rows: MatrixRows,
    objective: MatrixObjective,
    strengths: Floats,
    splits: Sequence[tuple[Ints, Ints]],
    *,
    may_stop_early: bool = False,
) -> HeldOutErrors:
    """Score decreasing `strengths` on each pair of training and test row indices.

    With `may_stop_early`, the smaller strengths, which cost the most, are omitted once the error is clearly rising.
    """
    rows.build_problem(replace(objective, standardize=False))  # fills the caches before threads share them
    fold_paths = [rows.iterate_fold_errors(objective, strengths, *split) for split in splits]
    errors = np.empty((0, len(splits)))
    has_converged = True
    map_folds = map if rows.is_reduced else map_in_threads
    while len(errors) < len(strengths):
        blocks = list(map_folds(next, fold_paths))
        errors = np.vstack([errors, np.column_stack([block_errors for block_errors, _ in blocks])])
        has_converged &= all(is_solved for _, is_solved in blocks)
        totals = errors.sum(axis=1)
        is_rising = totals[-_STOPPING_STRENGTH_COUNT:].min() > _STOPPING_ERROR_RATIO * totals.min()
        if may_stop_early and is_rising:
            break
    return HeldOutErrors(errors, has_converged)
