"""Ridge, lasso and elastic net, for many or correlated columns where prediction matters more than inference.

A penalty biases the estimates, so there are no standard errors. The prediction error is estimated by cross-validation.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fitline import progress
from fitline.arrays import Floats
from fitline.data.aggregation import Aggregation, ColumnRequest
from fitline.data.batch import Batch
from fitline.data.table import Table
from fitline.design.accumulation import (
    ALL_ROWS,
    DesignStatistics,
    LevelStatistics,
    RowSummary,
    compute_design_statistics,
    select_design_columns,
    validate_target_magnitude,
)
from fitline.design.design import Design, get_stateful_nodes
from fitline.design.design_batch import encode_complete_cases
from fitline.design.design_matrix import build_dense_matrix
from fitline.design.design_spec import DesignSpec
from fitline.design.folds import FoldAssignment, FoldModels, assign_folds, validate_fold_count
from fitline.design.reference_columns import build_reference_columns
from fitline.errors import DataError, Unavailable, format_count
from fitline.estimators.base import Estimator, EstimatorResult, MomentEstimator, RegressionProblem, TrainingSummary
from fitline.estimators.bounded import BoundedLeastSquares, Bounds, build_slope_limits
from fitline.estimators.capabilities import PenaltyPath, Regularization, UpdateState
from fitline.estimators.least_squares import LeastSquares
from fitline.estimators.penalties import ElasticNet, get_penalty_name
from fitline.linalg.covariance_factor import CovarianceFactor
from fitline.linalg.solution import Solution
from fitline.linalg.sufficient_statistics import SufficientStatistics
from fitline.optimize import active_set
from fitline.optimize.active_set import ElasticNetProblem
from fitline.options.rows import Folds
from fitline.text.numbers import format_number

_BIASED = Unavailable("a penalty biases the estimates on purpose")
_STRENGTH_COUNT = 100
_MIN_STRENGTH = 1e-300  # the path solver needs a positive strength
_MAX_TEST_DISTANCE = 10  # in training standard deviations
_MIN_ROWS_PER_COLUMN_WITHOUT_FOLDS = 200  # the training RMSE is then within about 0.5% of the held-out RMSE
_MAX_PATH_COLUMNS = 100  # the number of slopes that are kept for the path plot
_MAX_NARROW_COMPONENTS = 100  # up to this count, Gram matrices are used even if there are fewer rows
_MAX_CORRELATION_FACTOR_ELEMENTS = 1001**2


@dataclass(frozen=True)
class FoldCovariances:
    """The means and covariance factors of one fold's training rows and held-out rows.

    Attributes:
        column_scales: The scales that standardize the features and then the target, shape (feature_count + 1,).
    """

    train: CovarianceFactor
    test: CovarianceFactor
    test_row_count: float
    fold_index: int
    column_scales: Floats

    @staticmethod
    def from_split(
        train: CovarianceFactor, test: CovarianceFactor, test_row_count: float, fold_index: int
    ) -> "FoldCovariances":
        """Standardize by the training rows, except for a column whose held-out values lie far outside them.

        The final fit includes those values in its scale. Without them, their prediction error alone would select the
        strongest penalty.
        """
        test_distances = np.hypot(test.standard_deviations, test.means - train.means)
        is_extrapolated = test_distances > _MAX_TEST_DISTANCE * train.standard_deviations
        column_scales = np.where(is_extrapolated, test_distances, train.standard_deviations)
        return FoldCovariances(train, test, test_row_count, fold_index, column_scales)


class SlopeConstraints(NamedTuple):
    """The reference levels' columns, which are penalized too, or else the bounds of the slopes.

    A bound applies to a difference from the reference level, so with bounds that level has no column.
    """

    reference_columns: Floats | None
    limits: Floats | None

    @staticmethod
    def from_design_spec(design_spec: DesignSpec, bounds: Bounds | None) -> "SlopeConstraints":
        """Validate any `bounds` against the design's columns."""
        if bounds:
            return SlopeConstraints(None, build_slope_limits(bounds, design_spec))
        return SlopeConstraints(build_reference_columns(design_spec), None)


def _create_unpenalized(bounds: Bounds | None) -> MomentEstimator:
    return BoundedLeastSquares(bounds) if bounds else LeastSquares()


class FoldPath(NamedTuple):
    """The regularization path of one fold's training rows."""

    center: Floats  # the point that every fit passes through, shape (feature_count + 1,)
    slopes: Floats  # shape (feature_count, strength_count)


class _CrossValidationData(NamedTuple):
    row_summary: RowSummary
    design_statistics: DesignStatistics
    covariance_factor: CovarianceFactor  # of all rows
    folds: Iterator[FoldCovariances]  # lazy, so that the folds are not all in memory at once


@dataclass(frozen=True)
class PenalizedRegression(Estimator):
    """Minimizes Σ w·e² / 2Σw + strength·(l1_ratio·‖β‖₁ + (1 − l1_ratio)·‖β‖² / 2) (Zou and Hastie, 2005).

    The solver is an active-set method. A penalty without a strength is tuned by cross-validation.
    """

    penalty: ElasticNet
    bounds: Bounds | None = None

    @property
    def label(self) -> str:
        return get_penalty_name(self.penalty)

    def fit(self, problem: RegressionProblem) -> EstimatorResult:
        return _fit_penalized(problem, self.penalty, self.bounds)

    def describe_result(self, result: EstimatorResult) -> Iterator[str]:
        if result.regularization:
            is_tuned = bool(result.regularization.path or result.selection)
            yield describe_penalty(result.regularization.penalty, result.solution.coef[1:], is_tuned=is_tuned)
        if self.bounds:
            yield "The slopes are also subject to bounds."

    def get_update_obstacle(self) -> Unavailable | None:
        return Unavailable("cross-validating its penalty needs the original training data")


@dataclass(frozen=True)
class FixedPenalty(PenalizedRegression, MomentEstimator):
    """A penalty of known strength, which needs only sufficient statistics."""

    def fit(self, problem: RegressionProblem) -> EstimatorResult:
        """Fit in one pass. Folds are computed only if the training errors would understate the prediction errors."""
        folds = Folds.from_option(self.penalty.folds)
        min_row_count = _MIN_ROWS_PER_COLUMN_WITHOUT_FOLDS * (len(problem.design.components) + 1)
        has_few_rows = (problem.table.known_row_count or min_row_count) < min_row_count
        if not (folds.groups or folds.order or has_few_rows):
            pass_result, design_statistics = compute_design_statistics(problem.table, problem.design)
            if _has_negligible_optimism(design_statistics.statistics):
                return self.build_result(design_statistics, pass_result.row_summary)
        return super().fit(problem)

    def get_update_obstacle(self) -> Unavailable | None:
        return Unavailable("of the penalties, only ridge keeps its sums") if self.penalty.l1_ratio else None

    def build_result(self, design_statistics: DesignStatistics, row_summary: RowSummary) -> EstimatorResult:
        validate_target_magnitude(design_statistics.statistics, "A penalty")
        return _build_result(
            self.penalty,
            design_statistics,
            CovarianceFactor.from_statistics(design_statistics.statistics),
            self.solve_from_statistics(design_statistics),
            row_summary,
            keeps_sums=not self.penalty.l1_ratio,
        )

    def solve_from_statistics(self, design_statistics: DesignStatistics) -> Solution:
        if not self.penalty.strength:
            return _create_unpenalized(self.bounds).solve_from_statistics(design_statistics)
        factor = CovarianceFactor.from_statistics(design_statistics.statistics)
        design = design_statistics.design_spec.design
        constraints = SlopeConstraints.from_design_spec(design_statistics.design_spec, self.bounds)
        objective = build_penalty_problem(factor, design, self.penalty, constraints=constraints)
        return active_set.solve_elastic_net(factor, objective, self.penalty.strength, design.formula.has_intercept)


def _has_negligible_optimism(statistics: SufficientStatistics) -> bool:
    return statistics.row_count >= _MIN_ROWS_PER_COLUMN_WITHOUT_FOLDS * (len(statistics.keys) - 1)


def _build_result(
    penalty: ElasticNet,
    design_statistics: DesignStatistics,
    factor: CovarianceFactor,
    solution: Solution,
    row_summary: RowSummary,
    keeps_sums: bool,
) -> EstimatorResult:
    """Build a result without held-out statistics. `penalty` has its strength."""
    statistics = design_statistics.statistics
    training_summary = TrainingSummary(
        statistics.row_count,
        statistics.total_weight,
        statistics.log_weight_sum,
        factor.means,
        factor.standard_deviations,
        row_summary,
    )
    is_factor_small = factor.correlation_factor.size <= _MAX_CORRELATION_FACTOR_ELEMENTS
    return EstimatorResult(
        design_statistics.design_spec,
        solution,
        training_summary,
        _BIASED,
        regularization=Regularization(penalty),
        update_state=UpdateState(design_statistics.level_statistics) if keeps_sums and is_factor_small else None,
        correlation_factor=factor.correlation_factor[:, :-1] if is_factor_small else None,
    )


def describe_penalty(penalty: ElasticNet, slopes: Floats, *, is_tuned: bool) -> str:
    """State the type and strength of the penalty and, if it has an L1 part, the number of nonzero slopes."""
    names_by_ratio = {0.0: "Ridge penalty", 1.0: "Lasso penalty"}
    name = names_by_ratio.get(penalty.l1_ratio, f"Elastic net (l1_ratio {penalty.l1_ratio:g})")
    scaling = "standardized" if penalty.standardize else "raw"
    text = f"{name} of strength {format_number(penalty.strength or 0.0, 3)} on {scaling} columns"
    text += ", chosen by cross-validation." if is_tuned else "."
    if penalty.l1_ratio:
        text += f" It keeps {np.count_nonzero(slopes):,} of {format_count(len(slopes), 'column')}."
    return text


def _fit_penalized(problem: RegressionProblem, penalty: ElasticNet, bounds: Bounds | None) -> EstimatorResult:
    """Cross-validate the candidate strengths, and fit all rows at the best one."""
    design = problem.design
    has_intercept = design.formula.has_intercept
    is_tuned = penalty.strength is None
    folds = Folds.from_option(penalty.folds)
    assignment = assign_folds(problem.table, design, folds)
    data = _collect_folds(problem.table, design, folds, assignment)
    design_spec = data.design_statistics.design_spec
    statistics = data.design_statistics.statistics
    factor = data.covariance_factor
    validate_target_magnitude(statistics, "A penalty")

    constraints = SlopeConstraints.from_design_spec(design_spec, bounds)
    objective = build_penalty_problem(factor, design, penalty, constraints=constraints)
    fold_specs: dict[int, DesignSpec] = {}
    fold_covariances = data.folds
    if assignment.is_forward_chaining and problem.relearn_design and get_stateful_nodes(design):
        fold_covariances = _build_folds_from_history(
            problem.table, problem.relearn_design, design_spec, assignment, fold_specs
        )
    if is_tuned:
        strengths = objective.build_strength_grid(_STRENGTH_COUNT)
    else:
        strengths = np.array([penalty.strength], dtype=np.float64)
    errors, fold_paths = cross_validate_strengths(
        _report_fold_progress(fold_covariances), design, penalty, strengths, constraints
    )
    if is_tuned and math.isnan(errors[0]):
        raise DataError("There are too few rows to tune the penalty by cross-validation. Set `strength` explicitly.")

    best_index = int(errors.argmin())
    strength = float(strengths[best_index])
    if strength:
        solution = active_set.solve_elastic_net(factor, objective, strength, has_intercept)
    else:
        solution = _create_unpenalized(bounds).solve_from_statistics(data.design_statistics)
    path = None
    if is_tuned:
        path = _compute_penalty_path(objective, strengths, errors * statistics.row_count / statistics.total_weight)
    models_by_fold = {
        fold_index: (
            fold_specs.get(fold_index, design_spec),
            active_set.build_solution(center, slopes[:, best_index], has_intercept),
        )
        for fold_index, (center, slopes) in fold_paths.items()
    }
    keeps_sums = not (is_tuned or penalty.l1_ratio)
    chosen_penalty = replace(penalty, strength=strength)
    return replace(
        _build_result(chosen_penalty, data.design_statistics, factor, solution, data.row_summary, keeps_sums),
        regularization=Regularization(chosen_penalty, path),
        held_out_sd=math.sqrt(errors[best_index]),
        fold_models=FoldModels(assignment, models_by_fold) if models_by_fold else None,
    )


def _collect_folds(table: Table, design: Design, folds: Folds, assignment: FoldAssignment) -> _CrossValidationData:
    """Compute each fold's statistics in one pass. With more columns than rows, load the rows themselves instead."""
    component_count = len(design.components)
    is_wide = component_count > _MAX_NARROW_COMPONENTS and table.count() < component_count
    pass_result, design_statistics = compute_design_statistics(
        table, design, ALL_ROWS if is_wide else assignment.row_partition
    )
    design_spec = design_statistics.design_spec
    if folds.k != Folds().k:  # the default fold count is reduced to the row count instead
        validate_fold_count(folds.k, design_statistics.statistics.row_count, "row")
    if is_wide:
        factor, fold_covariances = _build_folds_from_rows(table, design_spec, assignment)
    else:
        factor = CovarianceFactor.from_statistics(design_statistics.statistics)
        fold_covariances = _build_folds_from_statistics(pass_result.partitions, design_spec, assignment)
    return _CrossValidationData(pass_result.row_summary, design_statistics, factor, fold_covariances)


def _report_fold_progress(folds: Iterable[FoldCovariances]) -> Iterator[FoldCovariances]:
    for fold_number, fold in enumerate(folds, 1):
        progress.report_progress(f"Cross-validating the penalty on fold {fold_number}")
        yield fold


def build_penalty_problem(
    covariance_factor: CovarianceFactor,
    design: Design,
    penalty: ElasticNet,
    column_scales: Floats | None = None,
    constraints: SlopeConstraints | None = None,
) -> ElasticNetProblem:
    """Build the solver's objective. `column_scales`, shape (feature_count + 1,), defaults to the columns' SDs."""
    if not penalty.standardize:
        column_scales = np.zeros(len(covariance_factor.standard_deviations))  # the solver leaves these unscaled
    elif column_scales is None:
        column_scales = covariance_factor.standard_deviations
    has_intercept = design.formula.has_intercept
    objective = ElasticNetProblem.from_scatter(covariance_factor, has_intercept, column_scales, penalty.l1_ratio)
    if constraints is None:
        return objective
    if constraints.reference_columns is None:
        return replace(objective, limits=constraints.limits)
    return objective.add_redundant_columns(constraints.reference_columns, standardize=penalty.standardize)


def cross_validate_strengths(
    folds: Iterable[FoldCovariances],
    design: Design,
    penalty: ElasticNet,
    strengths: Floats,
    constraints: SlopeConstraints | None = None,
) -> tuple[Floats, dict[int, FoldPath]]:
    """Fit each fold at each strength.

    Returns:
        The mean of w·e² over the held-out rows, shape (strength_count,), which is NaN if there are no folds; and the
        paths by fold index.
    """
    squared_error_sums = np.zeros(len(strengths))
    test_row_count = 0.0
    paths = {}
    for fold in folds:
        objective = build_penalty_problem(fold.train, design, penalty, fold.column_scales, constraints)
        slopes = active_set.compute_path(objective, strengths.clip(_MIN_STRENGTH))
        squared_error_sums += fold.test.total_weight * fold.test.compute_mean_squared_errors(slopes, objective.center)
        test_row_count += fold.test_row_count
        paths[fold.fold_index] = FoldPath(objective.center, slopes)
    return squared_error_sums / (test_row_count or math.nan), paths


def _compute_penalty_path(objective: ElasticNetProblem, strengths: Floats, mean_squared_errors: Floats) -> PenaltyPath:
    """Compute the path on all rows, and keep the features with the largest standardized slopes."""
    slopes = active_set.compute_path(objective, strengths)
    magnitudes = np.abs(slopes * objective.column_scales[: len(slopes), None]).sum(axis=1)
    feature_indices = np.sort(np.argsort(-magnitudes)[:_MAX_PATH_COLUMNS])
    column_indices = feature_indices + 1  # column 0 is the intercept
    return PenaltyPath(strengths, mean_squared_errors, column_indices, slopes[feature_indices])


def _build_folds_from_statistics(
    statistics_by_fold: Mapping[int, LevelStatistics], design_spec: DesignSpec, assignment: FoldAssignment
) -> Iterator[FoldCovariances]:
    """Yield every fold in the columns of `design_spec`."""
    for fold_index, training_statistics in assignment.iter_training_statistics(statistics_by_fold):
        train = select_design_columns(training_statistics, design_spec)
        test = select_design_columns(statistics_by_fold[fold_index], design_spec)
        yield FoldCovariances.from_split(
            CovarianceFactor.from_statistics(train), CovarianceFactor.from_statistics(test), test.row_count, fold_index
        )


def _build_folds_from_history(
    table: Table,
    relearn_design: Callable[[Design, Table], Design],
    design_spec: DesignSpec,
    assignment: FoldAssignment,
    fold_specs: dict[int, DesignSpec],
) -> Iterator[FoldCovariances]:
    """Yield folds whose knots are learned from their earlier rows alone, and record their designs in `fold_specs`."""
    for fold_index in range(1, assignment.partition_count):
        try:
            design = relearn_design(design_spec.design, assignment.select_training_rows(table, fold_index))
        except DataError:
            continue  # The history has too few distinct values for the knots.
        fold_specs[fold_index] = replace(design_spec, design=design)
        partitions = compute_design_statistics(table, design, assignment.row_partition)[0].partitions
        folds = _build_folds_from_statistics(partitions, fold_specs[fold_index], assignment)
        yield from (fold for fold in folds if fold.fold_index == fold_index)


@dataclass(frozen=True)
class _DenseRowsAggregation(Aggregation[Floats]):
    """Load the complete cases, shape (row_count, feature_count + 4).

    The columns are the features, the target, the total weight, the frequency weight and the fold index.
    """

    design_spec: DesignSpec
    assignment: FoldAssignment

    @property
    def required_columns(self) -> ColumnRequest:
        column_request = self.design_spec.design.build_column_request().union(self.assignment.required_columns)
        return replace(column_request, batch_size=len(self.design_spec.column_keys))

    def compute_batch(self, batch: Batch) -> Floats:
        design_batch = encode_complete_cases(self.design_spec.design, batch)
        features = build_dense_matrix(design_batch, self.design_spec)[0, 1:]
        ones = np.ones(design_batch.row_count)
        total_weights = ones if design_batch.total_weights is None else design_batch.total_weights
        frequencies = ones if design_batch.counts is None else design_batch.counts
        fold_indices = self.assignment.assign_partitions(design_batch.batch)
        return np.vstack([features, design_batch.adjusted_target, total_weights, frequencies, fold_indices]).T

    def merge(self, earlier: Floats, later: Floats) -> Floats:
        return np.vstack([earlier, later])


def _build_folds_from_rows(
    table: Table, design_spec: DesignSpec, assignment: FoldAssignment
) -> tuple[CovarianceFactor, Iterator[FoldCovariances]]:
    """Load the rows, and return the covariance factor of all of them and an iterator over the folds."""
    matrix = table.aggregate(_DenseRowsAggregation(design_spec, assignment))
    values = matrix[:, :-3]
    total_weights, frequencies, fold_indices = matrix[:, -3:].T

    def iterate_folds() -> Iterator[FoldCovariances]:
        for fold_index in np.unique(fold_indices):
            is_test = fold_indices == fold_index
            is_train = fold_indices < fold_index if assignment.is_forward_chaining else ~is_test
            if is_train.any():
                yield FoldCovariances.from_split(
                    CovarianceFactor.from_rows(values[is_train], total_weights[is_train]),
                    CovarianceFactor.from_rows(values[is_test], total_weights[is_test]),
                    float(frequencies[is_test].sum()),
                    int(fold_index),
                )

    return CovarianceFactor.from_rows(values, total_weights), iterate_folds()
