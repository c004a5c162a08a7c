"""Fits of sparse or very wide matrices, which go to the matrix solvers without a design of named columns."""

import math
import re
from dataclasses import replace
from typing import Any

import numpy as np

from fitline.arrays import Floats, Ints
from fitline.data.memory import MemoryTable
from fitline.data.table import Table
from fitline.design.accumulation import compute_design_statistics, validate_target_magnitude
from fitline.design.design_batch import encode_complete_cases
from fitline.design.folds import assign_folds, validate_fold_count
from fitline.errors import DataError, FitlineError
from fitline.estimators.bounded import Bounds
from fitline.estimators.matrix_regression import (
    MatrixObjective,
    MatrixRows,
    ScaledProblem,
    cross_validate_path,
    validate_finite_matrix,
)
from fitline.estimators.penalties import ElasticNet
from fitline.fitting.arrays import is_numeric_matrix, plan_array_fit
from fitline.formula.terms import MAX_COLUMNS
from fitline.linalg.feature_matrix import Matrix, is_sparse
from fitline.optimize.active_set import build_strength_grid
from fitline.options.rows import Folds
from fitline.prediction.metrics import ErrorSums
from fitline.results.wide_fit import WideFit
from fitline.specification.model_spec import ModelSpec

MAX_WIDE_COLUMNS = 50_000_000
# Up to these widths a sparse matrix gets an ordinary model, from its Gram matrix. A penalty needs one for each fold.
_MAX_SPARSE_GRAM_COLUMNS = 1000
_MAX_PENALIZED_SPARSE_GRAM_COLUMNS = 300
_STRENGTH_COUNT = 100
_RIDGE_STRENGTH_COUNT = 41
_TUNING_TOLERANCE = 1e-5  # Held-out errors need fewer digits than the final coefficients.
_WARM_START_STEP = 10  # Every tenth strength of the grid leads to the chosen one.


def is_wide_matrix(data: Any, penalty: ElasticNet | None) -> bool:
    """Return whether `data` is a matrix with too many columns for an ordinary model."""
    if not is_sparse(data):
        return is_numeric_matrix(data) and data.shape[1] > MAX_COLUMNS and penalty is not None
    max_column_count = _MAX_PENALIZED_SPARSE_GRAM_COLUMNS if penalty else _MAX_SPARSE_GRAM_COLUMNS
    return bool(data.ndim == 2 and data.shape[1] > max_column_count)


class WideData:
    """The validated rows of a wide fit. A row with a missing target or a weight of zero gets a weight of zero.

    Args:
        table: The target, named y, and the columns of the spec's weights.
    """

    def __init__(self, features: Matrix, table: Table, spec: ModelSpec) -> None:
        _validate_options(spec, features.shape[1])
        if features.shape[0] != table.count():
            raise DataError(
                f"X has {features.shape[0]:,} rows and y has {table.count():,}. Pass one target for each row."
            )
        if features.dtype.kind not in "fiub":
            raise DataError(f"X has the unsupported type {features.dtype}; expected real numbers.")
        features = features.tocsc() if is_sparse(features) else features
        validate_finite_matrix(features)
        self.spec = spec
        design = plan_array_fit(table, spec, "y").problem.design
        _, design_statistics = compute_design_statistics(table, design)
        validate_target_magnitude(design_statistics.statistics, "A wide fit")
        request = replace(design.build_column_request(), batch_size=table.count())
        complete = encode_complete_cases(design, next(table.iter_batches(request)))
        self.row_indices = complete.batch.row_indices
        self.counts = np.zeros(table.count())
        self.counts[self.row_indices] = 1.0 if complete.counts is None else complete.counts
        target = np.zeros(table.count())
        target[self.row_indices] = complete.observed_target
        self.weights = np.zeros(table.count())
        self.weights[self.row_indices] = 1.0 if complete.total_weights is None else complete.total_weights
        self.rows = MatrixRows(features, target, self.weights)

    def split_rows(self, folds: Folds, row_indices: Ints) -> list[tuple[Ints, Ints]]:
        """Split some of the usable rows into the training and test rows of each fold."""
        validate_fold_count(2 if folds.k == Folds().k else folds.k, len(row_indices), "row")
        table = MemoryTable({"y": np.zeros(len(row_indices))})
        design = plan_array_fit(table, ModelSpec("y ~ 1"), "y").problem.design
        parts = assign_folds(table, design, folds).split_rows(table.to_batch())
        return [(np.delete(row_indices, indices), row_indices[indices]) for _, indices in parts]

    def sum_errors(self, fit: WideFit, row_indices: Ints) -> ErrorSums:
        """Sum the prediction errors of some of the usable rows."""
        observed = self.rows.target[row_indices]
        errors = observed - fit.predict(self.rows.features)[row_indices]
        return ErrorSums.from_arrays(
            observed, errors, errors, self.weights[row_indices], self.counts[row_indices].sum()
        )


def _validate_options(spec: ModelSpec, column_count: int) -> None:
    if column_count > MAX_WIDE_COLUMNS:
        raise DataError(f"X has {column_count:,} columns; the limit is {MAX_WIDE_COLUMNS:,}. Hash or drop features.")
    supported = ModelSpec(
        spec.formula, weights=spec.weights, counts=spec.counts, penalty=spec.penalty, bounds=spec.bounds
    )
    names = [name for name, value in vars(spec).items() if value != getattr(supported, name)]
    if names:
        raise FitlineError(
            f"`{names[0]}` is unavailable for a matrix of {column_count:,} columns, which supports only `weights`, "
            "`counts`, `penalty` and `bounds`. Select fewer columns first, as with penalty=fl.Lasso()."
        )


def _build_limits(bounds: Bounds | None, column_count: int) -> Floats | None:
    if not bounds:
        return None
    if isinstance(bounds, str):
        return np.array([[0.0], [np.inf]])
    limits = np.repeat([[-np.inf], [np.inf]], column_count, axis=1)
    for name, (lower, upper) in bounds.items():
        if not re.fullmatch(r"x[1-9]\d*", name) or int(name[1:]) > column_count:
            raise FitlineError(f"`bounds` names `{name}`, but a wide fit bounds only the slopes x1 to x{column_count}.")
        limits[:, int(name[1:]) - 1] = (-np.inf if lower is None else lower, np.inf if upper is None else upper)
    return limits


def _build_grid(problem: ScaledProblem, row_count: int) -> Floats:
    squared_norms = problem.problem.matrix.squared_norms
    return build_strength_grid(
        float(squared_norms.mean()),
        float(np.abs(problem.compute_correlations()).max()),
        problem.l1_ratio,
        _STRENGTH_COUNT if problem.l1_ratio else _RIDGE_STRENGTH_COUNT,
        is_wide=len(squared_norms) > row_count,
    )


def fit_wide(data: WideData, row_indices: Ints | None = None, *, has_intercept: bool = True) -> WideFit:
    """Fit all usable rows, or those at `row_indices`."""
    row_indices = data.row_indices if row_indices is None else row_indices
    column_count = data.rows.features.shape[1]
    penalty = data.spec.penalty
    objective = MatrixObjective(
        penalty.l1_ratio if penalty else 0.0,
        has_intercept,
        standardize=bool(penalty and penalty.standardize),
        limits=_build_limits(data.spec.bounds, column_count),
    )
    problem = data.rows.build_problem(objective, row_indices)
    strengths = np.array([(penalty.strength or 0.0) if penalty else 0.0])
    held_out_rmse = math.nan
    if penalty and penalty.strength is None:
        grid = _build_grid(problem, len(row_indices))
        splits = data.split_rows(Folds.from_option(penalty.folds), row_indices)
        tuning_objective = replace(objective, tolerance=_TUNING_TOLERANCE)
        fold_errors, _ = cross_validate_path(data.rows, tuning_objective, grid, splits, may_stop_early=True)
        errors = np.average(fold_errors, axis=1, weights=[data.weights[test].sum() for _, test in splits])
        best_index = int(errors.argmin())
        held_out_rmse = math.sqrt(errors[best_index])
        strengths = grid[best_index::-_WARM_START_STEP][::-1] if penalty.l1_ratio else grid[[best_index]]
        penalty = replace(penalty, strength=float(grid[best_index]))

    block = problem.solve(strengths)
    slopes = block.expand_slopes(column_count)[0]
    column_indices = np.flatnonzero(slopes)
    weights = data.weights[row_indices]
    target = data.rows.target[row_indices]
    return WideFit(
        spec=data.spec,
        penalty=penalty,
        column_count=column_count,
        column_indices=column_indices,
        slopes=slopes[column_indices],
        standard_deviations=problem.standard_deviations[column_indices],
        intercept=float(block.intercepts[0]),
        row_count=int(data.counts[row_indices].sum()),
        dropped_count=len(data.weights) - len(data.row_indices),
        target_standard_deviation=math.sqrt(np.average(np.square(target - problem.target_center), weights=weights)),
        rmse=math.sqrt(np.average(np.square(data.rows.compute_errors(block, row_indices)[0]), weights=weights)),
        has_converged=block.has_converged,
        held_out_rmse=held_out_rmse,
    )


def cross_validate_wide(data: WideData, folds: Folds) -> list[ErrorSums]:
    """Score each fold with a model, and any tuned strength, from the other folds."""
    return [data.sum_errors(fit_wide(data, train), test) for train, test in data.split_rows(folds, data.row_indices)]
