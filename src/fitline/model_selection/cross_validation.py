"""Cross-validation in two passes: one accumulates each fold's statistics, and one scores the held-out rows.

Every held-out row is scored. An unseen level gets the mean effect of the known levels, and a non-estimable
combination follows the rule in `design.aliasing`.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from fitline import progress
from fitline.arrays import Ints
from fitline.data.aggregation import NO_COLUMNS, Aggregation, ColumnRequest
from fitline.data.batch import Batch
from fitline.data.table import Table, merge_all
from fitline.design.accumulation import DesignStatistics, LevelStatistics, compute_design_statistics
from fitline.design.aliasing import resolve_alias_effects
from fitline.design.design import Design
from fitline.design.design_spec import DesignSpec
from fitline.design.fitted_rows import FittedRows, build_fitted_rows_request
from fitline.design.folds import FoldAssignment, FoldModels, assign_folds, validate_fold_count
from fitline.errors import DataError, FitlineError
from fitline.estimators.base import EstimatorResult, MomentEstimator, RegressionProblem
from fitline.fitting.pipeline import FitPlan, fit_problem
from fitline.linalg.covariance_factor import compute_standard_deviations
from fitline.linalg.solution import Solution
from fitline.options.rows import Folds
from fitline.prediction.metrics import UNIT_LEVERAGE_THRESHOLD, ErrorSums, sum_leave_one_out_errors

FoldFit = tuple[DesignSpec, Solution]

_MAX_UNIT_LEVERAGE_ROWS = 500


def cross_validate_plan(plan: FitPlan, folds: Folds | None) -> list[ErrorSums]:
    """Compute the held-out errors of each fold. If `folds` is None, return the pooled leave-one-out errors."""
    problem = plan.problem
    estimator = plan.estimator
    if folds is None:
        if not (estimator.has_hat_matrix and isinstance(estimator, MomentEstimator)):
            raise FitlineError("folds='loo' requires ordinary least squares. Set `folds` to a number of folds.")
        return [_compute_leave_one_out_errors(problem, estimator)]
    assignment = assign_folds(problem.table, problem.design, folds)
    if assignment.is_forward_chaining and problem.design.has_learned_state:
        fold_models = refit_each_fold(problem.table, assignment, partial(_fit_with_new_design, plan))
    elif isinstance(estimator, MomentEstimator):
        partitioned, design_statistics = estimator.accumulate_statistics(problem, assignment.row_partition)
        validate_fold_count(folds.k, design_statistics.statistics.row_count, "row")
        fold_models = _solve_each_fold(
            problem.design, estimator, assignment, assignment.iter_training_statistics(partitioned.partitions)
        )
    else:
        validate_fold_count(folds.k, problem.table.count(), "row")
        fold_models = refit_each_fold(problem.table, assignment, partial(_fit_with_same_design, plan))
    return score_folds(problem.table, fold_models)


def compute_held_out_errors(plan: FitPlan, folds: Folds) -> ErrorSums:
    """Pool the held-out errors of the folds.

    Of time-ordered folds only the later half count, as the early training sets are too short to represent the model.
    """
    fold_errors = cross_validate_plan(plan, folds)
    if folds.order:
        fold_errors = fold_errors[len(fold_errors) // 2 :]
    return reduce(ErrorSums.merge, fold_errors)


def _fit_with_new_design(plan: FitPlan, table: Table) -> EstimatorResult:
    fold_plan = plan.replan_for_table(table)
    return fit_problem(fold_plan.spec, fold_plan.problem).result


def _fit_with_same_design(plan: FitPlan, table: Table) -> EstimatorResult:
    return fit_problem(plan.spec, replace(plan.problem, table=table)).result


def solve_fold(estimator: MomentEstimator, design_statistics: DesignStatistics) -> FoldFit:
    """Fit one fold from its statistics, and resolve aliases so that non-estimable held-out rows get a prediction."""
    design_spec = design_statistics.design_spec
    solution = estimator.solve_from_statistics(design_statistics)
    if solution.has_aliases and not design_spec.design.imputation:
        standard_deviations = compute_standard_deviations(design_statistics.statistics)
        solution = resolve_alias_effects(design_spec, solution, standard_deviations)
    # Without aliases a prediction does not need the basis, whose size is quadratic in the columns.
    return design_spec, solution if solution.has_aliases else replace(solution, basis=None)


def _solve_each_fold(
    design: Design,
    estimator: MomentEstimator,
    assignment: FoldAssignment,
    training_sets: Iterable[tuple[int, LevelStatistics]],
) -> FoldModels:
    fold_fits = {
        test_partition: solve_fold(estimator, DesignStatistics.from_level_statistics(design, training))
        for test_partition, training in training_sets
    }
    return FoldModels(assignment, fold_fits)


def refit_each_fold(
    table: Table, assignment: FoldAssignment, fit_rows: Callable[[Table], EstimatorResult]
) -> FoldModels:
    """Call `fit_rows` on each fold's training rows, for fits that need more than sufficient statistics."""
    test_partitions = range(1 if assignment.is_forward_chaining else 0, assignment.partition_count)
    fold_fits: dict[int, FoldFit] = {}
    for fold_number, test_partition in enumerate(test_partitions, 1):
        progress.report_progress(f"Fitting fold {fold_number} of {len(test_partitions)}")
        try:
            result = fit_rows(assignment.select_training_rows(table, test_partition))
        except DataError:
            # The first time-ordered folds may have too little history, such as one period of a panel.
            if assignment.is_forward_chaining and not fold_fits and fold_number <= len(test_partitions) // 2:
                continue
            raise
        design_spec = result.design_spec
        fixed_effects = design_spec.fixed_effects
        if fixed_effects:
            fixed_effects = replace(fixed_effects, allows_unseen_levels=True)
        design_spec = replace(design_spec, fixed_effects=fixed_effects)
        solution = resolve_alias_effects(design_spec, result.solution, result.training_summary.standard_deviations)
        fold_fits[test_partition] = (design_spec, solution)
    return FoldModels(assignment, fold_fits)


@dataclass(frozen=True)
class _FoldErrorAggregation(Aggregation[dict[int, ErrorSums]]):
    """Sums the prediction errors of each partition under the model that was fitted without it."""

    fold_models: FoldModels

    @property
    def required_columns(self) -> ColumnRequest:
        return self.fold_models.build_column_request()

    def compute_batch(self, batch: Batch) -> dict[int, ErrorSums]:
        formula = next(iter(self.fold_models.models.values()))[0].design.formula
        return {
            partition: ErrorSums.from_residuals(design_batch, formula, residuals, row_indices)
            for partition, design_batch, row_indices, residuals in self.fold_models.iter_held_out_residuals(batch)
        }

    def merge(self, earlier: dict[int, ErrorSums], later: dict[int, ErrorSums]) -> dict[int, ErrorSums]:
        merged = dict(earlier)
        for partition, errors in later.items():
            merged[partition] = earlier[partition].merge(errors) if partition in earlier else errors
        return merged


def score_folds(table: Table, fold_models: FoldModels) -> list[ErrorSums]:
    """Compute the held-out errors of each partition, in partition order."""
    if not fold_models.models:
        raise DataError("There are too few complete rows for cross-validation. Use fewer terms, or missing='fill'.")
    errors_by_partition = table.aggregate(_FoldErrorAggregation(fold_models))
    return [errors_by_partition[partition] for partition in sorted(errors_by_partition)]


class _LeaveOneOutSums(NamedTuple):
    errors: ErrorSums | None
    unit_leverage_rows: Ints


@dataclass(frozen=True)
class _LeaveOneOutAggregation(Aggregation[_LeaveOneOutSums]):
    """Sums the leave-one-out errors, residual / (1 − leverage), and collects the rows where they are undefined."""

    design_spec: DesignSpec
    solution: Solution

    @property
    def required_columns(self) -> ColumnRequest:
        return build_fitted_rows_request(self.design_spec)

    def compute_batch(self, batch: Batch) -> _LeaveOneOutSums:
        rows = FittedRows.from_complete_cases(batch, self.design_spec, self.solution)
        return _LeaveOneOutSums(
            sum_leave_one_out_errors(rows), rows.batch.row_indices[rows.total_leverage >= UNIT_LEVERAGE_THRESHOLD]
        )

    def merge(self, earlier: _LeaveOneOutSums, later: _LeaveOneOutSums) -> _LeaveOneOutSums:
        return _LeaveOneOutSums(
            merge_all([earlier.errors, later.errors], ErrorSums.merge),
            np.concatenate([earlier.unit_leverage_rows, later.unit_leverage_rows]),
        )


def _compute_leave_one_out_errors(problem: RegressionProblem, estimator: MomentEstimator) -> ErrorSums:
    result = estimator.fit(problem)
    validate_fold_count(2, result.training_summary.row_count, "row")
    sums = problem.table.aggregate(_LeaveOneOutAggregation(result.design_spec, result.solution))
    errors = [] if sums.errors is None else [sums.errors]
    errors += _score_unit_leverage_rows(problem, estimator, sums.unit_leverage_rows)
    return reduce(ErrorSums.merge, errors)


def _score_unit_leverage_rows(
    problem: RegressionProblem, estimator: MomentEstimator, row_indices: Ints
) -> list[ErrorSums]:
    """Refit without each row of leverage 1, such as the only row of a level. `row_indices` must be sorted."""
    row_count = len(row_indices)
    if not row_count:
        return []
    if row_count > _MAX_UNIT_LEVERAGE_ROWS:
        raise DataError(
            f"{row_count:,} rows have leverage 1 (each alone determines a coefficient), "
            f"and folds='loo' supports at most {_MAX_UNIT_LEVERAGE_ROWS}. Use folds=10, or pool rare levels."
        )

    def assign_partitions(batch: Batch) -> Ints:
        """Give each of `row_indices` its own partition, and all other rows the last one."""
        matches = np.searchsorted(row_indices, batch.row_indices).clip(max=row_count - 1)
        return np.where(row_indices[matches] == batch.row_indices, matches, row_count)

    assignment = FoldAssignment(row_count + 1, assign_partitions, NO_COLUMNS)
    partitioned, _ = compute_design_statistics(problem.table, problem.design, assignment.row_partition, exact=True)
    training_sets = (
        (partition, training)
        for partition, training in assignment.iter_training_statistics(partitioned.partitions)
        if partition < row_count
    )
    return score_folds(problem.table, _solve_each_fold(problem.design, estimator, assignment, training_sets))
