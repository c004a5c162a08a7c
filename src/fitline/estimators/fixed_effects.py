"""The within estimator: least squares with a dummy for every fixed-effect level, without building those columns.

One pass encodes the levels, one sums each column by level, and one fits the demeaned rows. Only the level codes are
kept in memory for each row.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fitline.arrays import EPSILON, Floats, Ints, Mask
from fitline.data.aggregation import Aggregation, ColumnRequest
from fitline.data.batch import Batch
from fitline.data.schema import ColumnSchema
from fitline.data.table import Table
from fitline.data.threads import map_in_threads
from fitline.data.views import ComputedColumnsView, FilteredView
from fitline.design.accumulation import compute_column_rounding, compute_design_statistics
from fitline.design.design import Design, expand_terms
from fitline.design.design_batch import encode_complete_cases, try_encode_unchecked
from fitline.design.design_matrix import build_dense_matrix
from fitline.design.design_spec import DesignSpec
from fitline.design.fixed_effects import FixedEffect, FixedEffects, sum_level_values, take_batch_rows
from fitline.errors import DataError, Unavailable
from fitline.estimators.base import Estimator, EstimatorResult, RegressionProblem, TrainingSummary
from fitline.estimators.least_squares import build_least_squares_result, build_normal_equations, solve_least_squares
from fitline.estimators.level_codes import LevelCodes, encode_levels
from fitline.formula.expression import make_column_node
from fitline.formula.terms import Formula
from fitline.linalg.packing import ColumnPacker
from fitline.linalg.solution import Solution

if TYPE_CHECKING:
    from fitline.linalg.demeaning import FixedEffectsSystem

# The NUL prefix keeps the demeaned columns distinct from the user's.
_FEATURE_COLUMN_TEMPLATE = "\0{index}"
_TARGET_COLUMN = "\0target"

_SOLVER_RELATIVE_ERROR = 1e-9
_MIN_NORM_TO_ERROR_RATIO = 10  # a demeaned column with a smaller norm is collinear with the fixed effects
_MIN_WITHIN_FRACTION = 1e-4  # of a column's sum of squares; below it, the effects are refined in a second pass
_MAX_COLUMN_NORM = 1e150
_ALIAS_TOLERANCE_PER_SD = 1e-6
_ALIAS_TOLERANCE_PER_MEAN = 1e-13
_SUM_BATCH_ELEMENTS = 600_000
_FIT_BATCH_ELEMENTS = 400_000
_MIN_FIT_BATCH_ROWS = 1000


class WithinLeastSquares(Estimator):
    """Minimizes Σ w·(y − xᵀβ − Σₖ αₖ[levelₖ])² over the slopes β and the fixed effects α.

    By the Frisch-Waugh-Lovell theorem, β is the least-squares fit after projecting the fixed effects out of x and y.
    """

    @property
    def label(self) -> str:
        return ""

    def get_update_obstacle(self) -> Unavailable | None:
        return Unavailable("its fixed effects need the original training data")

    def fit(self, problem: RegressionProblem) -> EstimatorResult:
        table = problem.table
        design = problem.design
        table.freeze_row_order()
        levels, row_summary, singleton_count, table_row_count = encode_levels(problem)
        codes_by_row = levels.expand_codes(table_row_count)
        if len(levels.row_indices) < table_row_count:
            table = FilteredView(table, partial(_is_in_estimation_sample, codes_by_row[0]))

        pooled_design = replace(design, auxiliary_columns=(), formula=replace(design.formula, fixed_effects=()))
        pass_result, design_statistics = compute_design_statistics(table, pooled_design)
        row_summary = replace(row_summary, ranges=pass_result.row_summary.ranges)
        summary = TrainingSummary.from_statistics(design_statistics.statistics, row_summary)
        _validate_column_norms(summary)

        solver = _EffectsSolver.from_levels(levels)
        zero_effects = [np.zeros((keys.height, len(summary.means))) for keys in levels.keys]
        demeaner = _Demeaner(design_statistics.design_spec, summary.means, codes_by_row, zero_effects)
        absorption = _absorb_effects(table, demeaner, solver)
        fixed_effects = _build_fixed_effects(levels, solver, absorption, singleton_count)
        within_result = self._fit_within(_build_within_problem(table, absorption, summary))
        solution = _restore_means(within_result.solution, summary)
        solution = replace(solution, df_model=solution.df_model + fixed_effects.df)

        design_spec = DesignSpec(design, design_statistics.design_spec.level_counts, fixed_effects)
        equations = within_result.estimating_equations
        if equations:
            training_spec = replace(design_spec, fixed_effects=replace(fixed_effects, training_codes=codes_by_row))
            equations = build_normal_equations(training_spec, solution, summary.row_count)
        return EstimatorResult(design_spec, solution, summary, equations, regularization=within_result.regularization)

    def _fit_within(self, problem: RegressionProblem) -> EstimatorResult:
        pass_result, design_statistics, solution = solve_least_squares(problem)
        return build_least_squares_result(design_statistics, solution, pass_result.row_summary)


@dataclass(frozen=True)
class PenalizedWithin(WithinLeastSquares):
    """Penalizes the slopes, and not the fixed effects. Standardization and tuning use the demeaned columns."""

    penalized: Estimator

    @property
    def label(self) -> str:
        return self.penalized.label

    def describe_result(self, result: EstimatorResult) -> Iterator[str]:
        return self.penalized.describe_result(result)

    def _fit_within(self, problem: RegressionProblem) -> EstimatorResult:
        return self.penalized.fit(problem)


def _is_in_estimation_sample(codes: Ints, batch: Batch) -> Mask:
    has_level: Mask = take_batch_rows(codes, batch) >= 0
    return has_level


def _validate_column_norms(summary: TrainingSummary) -> None:
    column_norms = summary.standard_deviations * math.sqrt(summary.total_weight)
    if not (column_norms < _MAX_COLUMN_NORM).all():
        raise DataError(
            "Absorbing fixed effects computes sums of squares, which overflow for a column with a norm beyond 1e150. "
            "Rescale the columns."
        )


@dataclass(frozen=True)
class _EffectsSolver:
    """Adapts `FixedEffectsSystem`, which needs the factors by descending level count, to the formula's order.

    Attributes:
        factor_order: The formula index of each factor of `system`.
    """

    system: "FixedEffectsSystem"
    factor_order: list[int]

    @staticmethod
    def from_levels(levels: LevelCodes) -> "_EffectsSolver":
        from fitline.linalg.demeaning import FixedEffectsSystem

        factor_order = sorted(range(len(levels.keys)), key=lambda index: -levels.keys[index].height)
        level_weights = levels.compute_level_weights()
        system = FixedEffectsSystem(
            [levels.codes[index] for index in factor_order],
            [level_weights[index] for index in factor_order],
            levels.total_weights,
            map_in_threads,
        )
        return _EffectsSolver(system, factor_order)

    @property
    def system_indices(self) -> list[int]:
        """The index in `system` of each factor of the formula."""
        return [int(index) for index in np.argsort(self.factor_order)]

    @property
    def level_weights(self) -> list[Floats]:
        return [self.system.level_weights[index] for index in self.system_indices]

    def solve_effects(self, level_sums: list[Floats], column_norms: Floats) -> tuple[list[Floats], bool]:
        """Return the effects, with the shapes of `level_sums`, and whether the iteration converged."""
        effects, has_converged = self.system.solve([level_sums[index] for index in self.factor_order], column_norms)
        return [effects[index] for index in self.system_indices], has_converged


@dataclass(frozen=True)
class _Demeaner:
    """Subtracts the means and the fixed effects from the columns, which are the features and then the target.

    Attributes:
        means: Shape (column_count,).
        codes_by_row: For each factor, the level index of each table row.
        effects: For each factor, shape (level_count, column_count).
    """

    design_spec: DesignSpec
    means: Floats
    codes_by_row: tuple[Ints, ...]
    effects: list[Floats]

    def demean_batch(self, batch: Batch, *, subtract_effects: bool = True) -> tuple[Floats, Floats | None]:
        """Return the demeaned columns, shape (column_count, row_count), and the total weights of the rows, if any."""
        design = self.design_spec.design
        design_batch = try_encode_unchecked(design, batch) or encode_complete_cases(design, batch)
        if design_batch.dummy_groups:
            features = list(build_dense_matrix(design_batch, self.design_spec)[0, 1:])
        else:
            features = [extended_column[0] for extended_column in design_batch.dense_columns]
        packer = ColumnPacker(
            [*features, design_batch.adjusted_target], design_batch.row_count, self.means, batch.use_jit
        )
        values = packer.packed_matrix[1:]
        if subtract_effects:
            values -= sum_level_values(self.effects, [take_batch_rows(codes, batch) for codes in self.codes_by_row]).T
        return values, design_batch.total_weights


class _LevelSums(NamedTuple):
    by_factor: list[Floats]  # weighted sums, each of shape (level_count, column_count)
    sums_of_squares: Floats  # weighted, over all rows, shape (column_count,)


@dataclass(frozen=True)
class _LevelSumsAggregation(Aggregation[_LevelSums]):
    """Sum the demeaned columns by level. `subtract_effects` is False while the effects are still zero."""

    demeaner: _Demeaner
    subtract_effects: bool

    @property
    def required_columns(self) -> ColumnRequest:
        # Every batch allocates sums for all levels, so it should have at least that many rows.
        max_level_count = max(len(effects) for effects in self.demeaner.effects)
        batch_size = max(_SUM_BATCH_ELEMENTS // len(self.demeaner.means), max_level_count)
        return replace(self.demeaner.design_spec.design.build_column_request(), batch_size=batch_size)

    def compute_batch(self, batch: Batch) -> _LevelSums:
        from scipy import sparse

        values, weights = self.demeaner.demean_batch(batch, subtract_effects=self.subtract_effects)
        if weights is None:
            sums_of_squares = np.einsum("ij,ij->i", values, values)
            weights = np.ones(batch.row_count)
        else:
            sums_of_squares = np.square(values) @ weights
        column_pointers = np.arange(batch.row_count + 1, dtype=np.int32)
        values = values.T.copy()
        level_sums = []
        for codes, effects in zip(self.demeaner.codes_by_row, self.demeaner.effects, strict=True):
            shape = (len(effects), batch.row_count)
            weighted_dummies = sparse.csc_array((weights, take_batch_rows(codes, batch), column_pointers), shape)
            level_sums.append(weighted_dummies @ values)
        return _LevelSums(level_sums, sums_of_squares)

    def merge(self, earlier: _LevelSums, later: _LevelSums) -> _LevelSums:
        for earlier_sums, later_sums in zip(earlier.by_factor, later.by_factor, strict=True):
            earlier_sums += later_sums  # in place, because these arrays can be large
        return _LevelSums(earlier.by_factor, earlier.sums_of_squares + later.sums_of_squares)


class _Absorption(NamedTuple):
    demeaner: _Demeaner
    input_norms: Floats  # of the columns before the last solve, shape (column_count,)
    within_norms: Floats  # of the demeaned columns, shape (column_count,)
    has_converged: bool


def _absorb_effects(table: Table, demeaner: _Demeaner, solver: _EffectsSolver) -> _Absorption:
    """Estimate the fixed effects of every column. If they explain nearly all of one, refine them in a second pass."""
    for is_refinement in (False, True):
        level_sums, sums_of_squares = table.aggregate(_LevelSumsAggregation(demeaner, subtract_effects=is_refinement))
        increments, has_converged = solver.solve_effects(level_sums, np.sqrt(sums_of_squares))
        explained_squares = sum(
            np.einsum("ij,ij->j", sums, increment) for sums, increment in zip(level_sums, increments, strict=True)
        )
        within_squares = (sums_of_squares - explained_squares).clip(0)
        updated_effects = []
        for effects, increment, weights in zip(demeaner.effects, increments, solver.level_weights, strict=True):
            mean_increment = weights @ increment / weights.sum()
            updated_effects.append(effects + (increment - mean_increment))
        demeaner = replace(demeaner, effects=updated_effects)
        if (within_squares >= _MIN_WITHIN_FRACTION * sums_of_squares).all():
            break
    return _Absorption(demeaner, np.sqrt(sums_of_squares), np.sqrt(within_squares), has_converged)


def _build_fixed_effects(
    levels: LevelCodes, solver: _EffectsSolver, absorption: _Absorption, singleton_count: int
) -> FixedEffects:
    collinear_level_count, null_vectors = solver.system.compute_null_space()
    leverage_coordinates = solver.system.compute_leverage_coordinates()
    factors = tuple(
        FixedEffect(
            levels.keys[index],
            levels.level_row_counts[index],
            solver.system.level_weights[system_index],
            absorption.demeaner.effects[index],
            null_vectors[system_index],
            leverage_coordinates[system_index] if leverage_coordinates else None,
        )
        for index, system_index in enumerate(solver.system_indices)
    )
    level_count = sum(keys.height for keys in levels.keys)
    absorbed_df = level_count - collinear_level_count - 1  # the intercept is counted separately
    target_within_norm = float(absorption.within_norms[-1])
    return FixedEffects(factors, absorbed_df, target_within_norm, singleton_count, absorption.has_converged)


def _build_within_problem(table: Table, absorption: _Absorption, summary: TrainingSummary) -> RegressionProblem:
    """Build the regression of the demeaned columns, with the numerical error of each so that aliases are detected."""
    demeaner = absorption.demeaner
    design = demeaner.design_spec.design
    uncentered_norms = np.hypot(summary.means, summary.standard_deviations) * math.sqrt(summary.total_weight)
    input_epsilons = np.r_[compute_column_rounding(demeaner.design_spec).epsilon[1:], EPSILON].clip(EPSILON)
    error_norms = input_epsilons * uncentered_norms + _SOLVER_RELATIVE_ERROR * absorption.input_norms
    has_within_variation = absorption.within_norms > _MIN_NORM_TO_ERROR_RATIO * error_norms
    relative_errors = error_norms / np.where(has_within_variation, absorption.within_norms, np.inf)

    feature_names = [_FEATURE_COLUMN_TEMPLATE.format(index=index) for index in range(len(summary.means) - 1)]
    names = [*feature_names, _TARGET_COLUMN]
    schemas = {name: ColumnSchema("number", error) for name, error in zip(names, relative_errors, strict=True)}
    terms = tuple((make_column_node(name),) for name in feature_names)
    formula = Formula(make_column_node(_TARGET_COLUMN), terms)
    within_design = Design(formula, schemas, expand_terms(terms), design.weighting)

    def compute_columns(batch: Batch) -> Floats:
        values, _ = demeaner.demean_batch(batch)
        values[~has_within_variation] = 0.0
        return values

    column_request = replace(
        design.build_column_request(), batch_size=_FIT_BATCH_ELEMENTS // len(names) + _MIN_FIT_BATCH_ROWS
    )
    within_table = ComputedColumnsView(table, names, compute_columns, column_request)
    return RegressionProblem(within_table, within_design)


def _restore_means(solution: Solution, summary: TrainingSummary) -> Solution:
    """Translate a solution for centered columns to the original columns."""
    basis = solution.basis
    feature_means = summary.means[:-1]
    target_mean = summary.means[-1]
    shift = np.r_[0.0, feature_means]
    feature_tolerances = _ALIAS_TOLERANCE_PER_SD * summary.standard_deviations[:-1]
    feature_tolerances += _ALIAS_TOLERANCE_PER_MEAN * np.abs(feature_means)
    basis = basis and replace(
        basis,
        orthonormal_map=replace(basis.orthonormal_map, origin=basis.orthonormal_map.origin + shift),
        alias_map=replace(basis.alias_map, origin=basis.alias_map.origin + shift),
        alias_tolerance=basis.alias_tolerance + feature_tolerances @ np.abs(basis.alias_map.components[0, 1:]),
    )
    coef = solution.coef.copy()
    coef[0] += target_mean - shift @ coef
    return replace(
        solution,
        linear_predictor=replace(solution.linear_predictor, origin=solution.linear_predictor.origin + shift),
        coef=coef,
        target_offset=solution.target_offset + target_mean,
        basis=basis,
    )
