"""Least squares of many targets on the same features, from one factorization for each pattern of missing targets.

One target of a pattern is fitted as usual. A second pass sums the other targets' products with its design matrix.
A target that this cannot solve to the usual accuracy, and any model but least squares, is fitted on its own.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from fitline.arrays import Floats, Ints
from fitline.covariance.matrix import Covariance
from fitline.data.aggregation import Aggregation, ColumnRequest
from fitline.data.batch import Batch
from fitline.data.collect import hash_rows
from fitline.data.schema import ColumnSchema
from fitline.data.sentinels import check_column_for_sentinels, check_sentinel_values
from fitline.data.table import Table
from fitline.design.accumulation import LevelStatistics, compute_column_rounding, merge_ranges
from fitline.design.design_batch import TARGET_KEY
from fitline.design.design_matrix import build_complete_case_matrix
from fitline.design.design_spec import DesignSpec
from fitline.estimators.base import EstimatorResult, TrainingSummary
from fitline.estimators.capabilities import UpdateState
from fitline.estimators.least_squares import LeastSquares, build_normal_equations
from fitline.fitting.pipeline import FitPlan, finish_fit, run_fit
from fitline.formula.expression import Node, get_input_columns
from fitline.formula.operations import evaluate_node
from fitline.linalg.cholesky import MultiTargetSolution, solve_multiple_targets
from fitline.linalg.packing import ColumnPacker
from fitline.linalg.solution import LinearMap
from fitline.linalg.sufficient_statistics import SufficientStatistics, TargetStatistics
from fitline.prediction.tables import predict_table
from fitline.results.fitted_model import EQUATIONS_DISCARDED, FittedModel

_BATCH_ELEMENT_COUNT = 12_000_000
_MAX_BATCH_ROW_COUNT = 100_000
_ORIGIN_SAMPLE_SIZE = 64


class TargetFit(NamedTuple):
    """One target's coefficients, and a function that builds its whole model without reading the data."""

    coef: Floats
    build_fit: Callable[[], FittedModel]
    shared_solution: "SharedSolution | None" = None
    target_index: int = 0

    @staticmethod
    def from_fit(fit: FittedModel) -> "TargetFit":
        """Wrap a model that is already built."""
        return TargetFit(fit.solution.coef, partial(replace, fit))


class _TargetSums(NamedTuple):
    """Sums over the first target's rows. `missing_digests` identifies the rows in which each target is missing."""

    statistics: TargetStatistics
    ranges: Floats
    missing_digests: Ints


@dataclass(frozen=True)
class _TargetAggregation(Aggregation[_TargetSums]):
    """Sums `targets`, the first of which is the design's own, about `origins` and the features' `feature_origin`."""

    design_spec: DesignSpec
    feature_origin: Floats
    targets: Sequence[Node]
    origins: Floats

    @property
    def required_columns(self) -> ColumnRequest:
        request = self.design_spec.design.build_column_request().with_columns(*get_input_columns(*self.targets))
        element_count = len(self.targets) + len(self.feature_origin)
        return replace(request, batch_size=min(_MAX_BATCH_ROW_COUNT, max(256, _BATCH_ELEMENT_COUNT // element_count)))

    def compute_batch(self, batch: Batch) -> _TargetSums:
        size = len(self.feature_origin)
        matrix = build_complete_case_matrix(batch, self.design_spec, self.feature_origin)
        rows = matrix.design_batch
        features = matrix.apply_map(LinearMap(self.feature_origin, np.eye(size)[None]))
        if rows.total_weights is not None:
            features *= np.sqrt(rows.total_weights)
        columns = [evaluate_node(target, rows.batch) for target in self.targets]
        packer = ColumnPacker(columns, rows.row_count, self.origins, batch.use_jit, rows.total_weights)
        products = np.zeros((len(columns), size))
        squares = np.zeros(len(columns))
        with np.errstate(all="ignore"):
            for row_range, chunk in packer.iterate_chunks() if rows.row_count else ():
                products += chunk[1:] @ features[:, row_range].T
                squares += np.vecdot(chunk[1:], chunk[1:])
        digests = np.zeros(len(columns), dtype=np.uint64)
        is_suspect = ~np.isfinite(squares) | (rows.row_count < batch.row_count)
        row_hashes = hash_rows(batch.row_indices, 0).astype(np.uint64) if is_suspect.any() else digests
        for index in np.flatnonzero(is_suspect).tolist():
            digests[index] = row_hashes[np.isnan(evaluate_node(self.targets[index], batch))].sum()
        return _TargetSums(TargetStatistics(self.origins, products, squares), packer.column_ranges, digests)

    def merge(self, earlier: _TargetSums, later: _TargetSums) -> _TargetSums:
        ranges = merge_ranges(earlier.ranges, later.ranges)
        digests = earlier.missing_digests + later.missing_digests
        return _TargetSums(earlier.statistics.merge(later.statistics), ranges, digests)


@dataclass(frozen=True)
class SharedSolution:
    """The solutions of targets that have the rows and the design matrix of `first_fit`."""

    first_fit: FittedModel
    targets: Sequence[Node]
    schemas: dict[str, ColumnSchema]
    features: SufficientStatistics
    statistics: TargetStatistics
    solutions: MultiTargetSolution

    def build_result(self, index: int) -> EstimatorResult:
        """Build one target's result, with its estimating equations."""
        first_fit = self.first_fit
        formula = replace(first_fit.design.formula, target=self.targets[index])
        schemas = {formula.target_column: self.schemas[formula.target_column]} | first_fit.design.schemas
        if formula.target_column != first_fit.design.formula.target_column:
            del schemas[first_fit.design.formula.target_column]
        design_spec = first_fit.with_design(formula=formula, schemas=schemas).design_spec
        solution = self.solutions.select_target(index)
        statistics = self.statistics.append_target(self.features, index, TARGET_KEY)
        summary = TrainingSummary.from_statistics(statistics, first_fit.training_summary.row_summary)
        equations = build_normal_equations(design_spec, solution, summary.row_count)
        # The sums lack the reference levels' columns, which an update needs.
        update_state = None if design_spec.level_counts else UpdateState(LevelStatistics(statistics, {}))
        return EstimatorResult(design_spec, solution, summary, equations, update_state=update_state)

    def predict_batch(self, indices: list[int], batch: Batch) -> Floats:
        """Predict the untransformed targets at `indices`, shape (row_count, len(`indices`))."""
        rows = self.first_fit.evaluate_all_rows(batch)
        linear_map = LinearMap(self.features.origin, self.solutions.shifted_coef[indices].T[None])
        predictions: Floats = rows.apply_map(linear_map).T + self.solutions.target_origins[indices]
        predictions[np.isnan(rows.fitted_values)] = np.nan
        return predictions

    def build_classical_fit(self, index: int) -> FittedModel:
        """Build the model of a target whose standard errors and intervals need no pass over the data."""
        result = replace(self.build_result(index), estimating_equations=EQUATIONS_DISCARDED)
        spec = replace(self.first_fit.spec, formula=str(result.design_spec.design.formula))
        return replace(
            self.first_fit, spec=spec, result=result, covariance=Covariance(result.sigma, result.df_residual)
        )


def fit_many_targets(targets: Sequence[Node], plan_target: Callable[[Node], FitPlan]) -> list[TargetFit]:
    """Fit each of `targets`. `plan_target` plans the fit of one, with the same features for each."""
    fits: dict[Node, TargetFit] = {}
    pending_groups = [list(targets)]
    while pending_groups:
        group = pending_groups.pop()
        plan = plan_target(group[0])
        first_fit = run_fit(plan)
        fits[group[0]] = TargetFit.from_fit(first_fit)
        if len(group) == 1:
            continue
        if not _can_share_factorization(plan, first_fit):
            pending_groups += [[target] for target in group[1:]]
            continue
        other_patterns = defaultdict(list)
        for target, digest, target_fit in _solve_group(plan, first_fit, group):
            if target_fit is not None:
                fits[target] = target_fit
            elif digest is None:
                pending_groups.append([target])
            else:
                other_patterns[digest].append(target)
        pending_groups += other_patterns.values()
    return [fits[target] for target in targets]


def _can_share_factorization(plan: FitPlan, fit: FittedModel) -> bool:
    design = fit.design
    state = fit.result.update_state
    if (
        not isinstance(plan.estimator, LeastSquares)
        or state is None
        or state.first_pass_statistics.statistics.is_extended
    ):
        return False
    has_target_specific_rows = design.imputation or design.timeline.time_column or design.formula.offsets
    return not (has_target_specific_rows or fit.solution.has_aliases)


def _estimate_origins(targets: Sequence[Node], batch: Batch) -> Floats:
    sample = np.array([evaluate_node(target, batch)[:_ORIGIN_SAMPLE_SIZE] for target in targets])
    is_finite = np.isfinite(sample)
    origins: Floats = np.where(is_finite, sample, 0.0).sum(axis=1) / is_finite.sum(axis=1).clip(1)
    return origins


def _solve_group(
    plan: FitPlan, first_fit: FittedModel, targets: Sequence[Node]
) -> Iterator[tuple[Node, int | None, TargetFit | None]]:
    """Yield each target but the first with its fit. Without a fit, a digest means that other rows are missing."""
    table = plan.problem.table
    design_spec = first_fit.design_spec
    has_intercept = design_spec.design.formula.has_intercept
    assert first_fit.result.update_state is not None
    features = first_fit.result.update_state.first_pass_statistics.statistics.select_columns(design_spec.column_keys)
    target_columns = get_input_columns(*targets)
    schemas = {name: table.get_schema(name) for name in target_columns}
    if any(schema.dtype == "text" for schema in schemas.values()):
        yield from ((target, None, None) for target in targets[1:])
        return
    origins = None
    if has_intercept:
        request = ColumnRequest(target_columns, batch_size=_ORIGIN_SAMPLE_SIZE)
        origins = table.map_first_batch(request, partial(_estimate_origins, targets))
    else:
        features = features.shift_origin(np.zeros(len(features.keys)))
    origins = np.zeros(len(targets)) if origins is None else origins
    sums = table.aggregate(_TargetAggregation(design_spec, features.origin, targets, origins))
    with np.errstate(all="ignore"):
        solutions = solve_multiple_targets(
            features, sums.statistics, has_intercept, compute_column_rounding(design_spec)
        )
    shared = solutions and SharedSolution(first_fit, targets, schemas, features, sums.statistics, solutions)
    is_classical = first_fit.spec.se == "classical" and first_fit.error_summary is None
    digests = sums.missing_digests.tolist()
    ranges = sums.ranges.T.tolist()
    for index, target in enumerate(targets[1:], 1):
        if digests[index] != digests[0]:
            yield target, digests[index], None
        elif not shared or not shared.solutions.is_accurate[index]:
            yield target, None, None
        elif is_classical and target.is_column:
            check_sentinel_values(table, {target.name: ranges[index]})
            build_fit = partial(shared.build_classical_fit, index)
            yield target, None, TargetFit(shared.solutions.coef[index], build_fit, shared, index)
        else:
            result = shared.build_result(index)
            check_column_for_sentinels(table, result.design_spec.design.formula.target_column)
            design = result.design_spec.design
            target_plan = replace(
                plan, problem=replace(plan.problem, design=design), spec=replace(plan.spec, formula=str(design.formula))
            )
            yield target, None, TargetFit.from_fit(finish_fit(target_plan, result))


def predict_targets(fits: Sequence[TargetFit], table: Table) -> Floats:
    """Predict each target, shape (row_count, target_count). Those that share a factorization share one product."""
    predictions = np.empty((table.count(), len(fits)))
    indices_by_solution = defaultdict(list)
    for index, fit in enumerate(fits):
        if fit.shared_solution is None:
            predictions[:, index] = predict_table(fit.build_fit(), table)
        else:
            indices_by_solution[id(fit.shared_solution)].append(index)
    for indices in indices_by_solution.values():
        shared = fits[indices[0]].shared_solution
        assert shared is not None
        request = shared.first_fit.design.build_column_request(include_target=False, elements_per_row=len(indices))
        predict_batch = partial(shared.predict_batch, [fits[index].target_index for index in indices])
        predictions[:, indices] = np.vstack([np.empty((0, len(indices))), *table.map_batches(request, predict_batch)])
    return predictions
