"""Convert a fitted model to the records of the model file."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from fitline.covariance.matrix import Covariance
from fitline.covariance.registry import COVARIANCE_TYPES
from fitline.data.schema import ColumnSchema
from fitline.design.accumulation import LevelStatistics
from fitline.design.design import Design
from fitline.design.design_spec import DesignSpec
from fitline.design.fixed_effects import FixedEffects
from fitline.design.missing_values import Imputation, LevelPool
from fitline.design.timeline import Timeline
from fitline.errors import Note, Unavailable
from fitline.estimators.base import EstimatorResult, TrainingSummary
from fitline.estimators.capabilities import DescentRun, Regularization, SearchRecord
from fitline.estimators.registry import ESTIMATOR_TYPES
from fitline.formula.expression import Node
from fitline.linalg.solution import Basis
from fitline.results.error_quantiles import ErrorQuantiles, ErrorSummary
from fitline.results.fitted_model import FittedModel
from fitline.scores import Scores
from fitline.serialization import schema
from fitline.serialization.bordered import compress_gram, find_dummy_block, try_compress_axes
from fitline.serialization.random_effects import encode_level_counts, encode_random_factor
from fitline.specification.model_spec import ModelSpec


def encode_model(fit: FittedModel) -> schema.ModelRecord:
    """Convert a fitted model to its file record."""
    design = fit.design
    formula = design.formula
    solution = fit.solution
    return schema.ModelRecord(
        spec=encode_spec(fit.spec),
        target=_encode_expression(formula.target),
        intercept=formula.has_intercept,
        terms=[_encode_expressions(term) for term in formula.terms],
        offsets=_encode_expressions(formula.offsets),
        fixed_effect_columns=formula.fixed_effects,
        fixed_effects=_encode_fixed_effects(fit.design_spec.fixed_effects),
        endogenous=[_encode_expressions(term) for term in formula.endogenous],
        instruments=[_encode_expressions(term) for term in formula.instruments],
        inputs={name: _encode_input(column_schema) for name, column_schema in design.schemas.items()},
        canonical_labels=design.canonical_labels,
        pools={name: _encode_pool(pool) for name, pool in design.level_pools.items()},
        imputation=_encode_imputation(design.imputation),
        components=[
            schema.ComponentRecord(component.term_index, _encode_expressions(component.factors))
            for component in design.components
        ],
        factors=encode_level_counts(fit.design_spec.level_counts),
        random_terms=[
            schema.RandomTermRecord(term.group, list(map(_encode_expressions, term.terms)), term.has_intercept)
            for term in formula.random_terms
        ],
        random_effects=[
            encode_random_factor(factor, formula.random_terms) for factor in fit.design_spec.random_effects
        ],
        columns=[schema.ColumnRecord(component, levels) for component, levels in fit.design_spec.column_keys[1:]],
        weighting=schema.WeightingRecord(design.weighting.weight_column, design.weighting.count_column),
        required=design.auxiliary_columns,
        automatic=design.is_automatic,
        timeline=_encode_timeline(design.timeline),
        line=schema.LineRecord(
            solution.target_offset, solution.linear_predictor.origin, solution.linear_predictor.components[:, :, 0]
        ),
        estimates=solution.coef,
        is_estimated=solution.is_estimated,
        residual_norm=solution.residual_norm,
        df_model=solution.df_model,
        basis=_encode_basis(solution.basis, fit.design_spec),
        sample=_encode_sample(fit.training_summary),
        result=_encode_result(fit.result),
        covariance=_encode_covariance(fit.covariance),
        error_quantiles=_encode_error_quantiles(fit.error_quantiles),
        error_summary=_encode_error_summary(fit.error_summary),
        instrument_tests=[
            schema.InstrumentTestRecord(
                test.test, test.column, test.statistic, test.p_value, test.instrument, test.std_error
            )
            for test in fit.instrument_tests
        ],
        notes=_encode_notes(fit.notes),
    )


def encode_spec(spec: ModelSpec) -> schema.SpecRecord:
    search = None
    if spec.search:
        search = schema.SearchSpecRecord(spec.search.method, spec.search.criterion, encode_options(spec.search.folds))
    return schema.SpecRecord(
        formula=spec.formula,
        weights=spec.weights,
        counts=spec.counts,
        missing=spec.missing,
        se=encode_options(spec.se),
        penalty=encode_options(spec.penalty),
        solver=encode_options(spec.solver),
        spread=spec.spread,
        loss=encode_options(spec.loss),
        bounds=encode_options(spec.bounds),
        order=encode_options(spec.order),
        panel=spec.panel,
        search=search,
        user_specified=spec.is_user_specified,
        ar_order=spec.correlation.p if spec.correlation else None,
        likelihood=spec.likelihood,
    )


def encode_options(options: Any) -> Any:
    """Encode a public options object by its constructor's parameters, whose names are stable. Keep other values."""
    if not dataclasses.is_dataclass(options):
        return options
    parameter_names = [parameter.name for parameter in dataclasses.fields(options) if parameter.init]
    arguments = {name: encode_options(getattr(options, name)) for name in parameter_names}
    registered_type = ESTIMATOR_TYPES.get(type(options)) or COVARIANCE_TYPES.get(type(options))
    return {"type": registered_type.file_name, **arguments} if registered_type else arguments


def _encode_expression(node: Node) -> schema.ExpressionRecord:
    return schema.ExpressionRecord(node.op, _encode_expressions(node.args), node.name, list(node.values))


def _encode_expressions(nodes: Iterable[Node]) -> list[schema.ExpressionRecord]:
    return [_encode_expression(node) for node in nodes]


def _encode_input(column_schema: ColumnSchema) -> schema.InputRecord:
    return schema.InputRecord(
        dtype=column_schema.dtype,
        epsilon=column_schema.machine_epsilon,
        levels=column_schema.declared_levels,
        decimal=column_schema.decimal_separator,
        date_formats=column_schema.date_formats,
        is_plain=column_schema.is_plain_numeric,
        time_zone=column_schema.time_zone,
        unit=column_schema.temporal_unit,
        suffix=column_schema.unit_suffix,
        currency=column_schema.currency,
        has_ambiguous_thousands=column_schema.has_ambiguous_grouping,
        percent=column_schema.percent_scale,
        null_tokens=column_schema.null_tokens,
    )


def _encode_pool(pool: LevelPool) -> schema.PoolRecord:
    return schema.PoolRecord(
        pool.rare_levels,
        pool.has_missing_level,
        pool.pooled_level,
        pool.missing_level,
        pool.null_tokens,
        pool.singleton_levels,
        pool.singleton_digests,
    )


def _encode_imputation(imputation: Imputation | None) -> schema.ImputationRecord | None:
    if imputation is None:
        return None
    return schema.ImputationRecord(
        names=imputation.column_names,
        means=imputation.means,
        low=imputation.minimums,
        high=imputation.maximums,
        base=imputation.intercepts,
        slopes=imputation.slopes,
        flags=imputation.indicator_slopes,
        level_columns=list(imputation.levels),
        levels=imputation.levels,
        effects=imputation.level_effects,
        errors=imputation.relative_errors,
        sds=imputation.standard_deviations,
        correlations=imputation.correlations,
    )


def _encode_fixed_effects(effects: FixedEffects | None) -> schema.FixedEffectsRecord | None:
    if effects is None:
        return None
    factors = [
        schema.FixedEffectRecord(
            factor.keys.to_dict(as_series=False),
            factor.row_counts,
            factor.level_weights,
            factor.level_effects,
            factor.component_codes,
            factor.leverage_coordinates,
        )
        for factor in effects.factors
    ]
    return schema.FixedEffectsRecord(
        factors, effects.df, effects.within_norm, effects.singleton_count, effects.has_converged
    )


def _encode_timeline(timeline: Timeline) -> schema.TimelineRecord:
    step = schema.TimeStepRecord(timeline.step.size, timeline.step.unit) if timeline.step else None
    return schema.TimelineRecord(timeline.time_column, timeline.entity_column, step)


def _encode_basis(basis: Basis | None, design_spec: DesignSpec) -> schema.BasisRecord | None:
    if basis is None:
        return None
    axes = schema.MapRecord(basis.orthonormal_map.origin, basis.orthonormal_map.components)
    aliases = schema.MapRecord(basis.alias_map.origin, basis.alias_map.components)
    record = schema.BasisRecord(axes, aliases, basis.alias_tolerance, basis.alias_effects)
    block_indices = find_dummy_block(design_spec.design, design_spec.column_keys)
    if block_indices is not None and (compressed := try_compress_axes(basis.orthonormal_map, block_indices)):
        origin, record.border = compressed
        record.axes = schema.MapRecord(origin, np.empty(0))
    return record


def _encode_sample(sample: TrainingSummary) -> schema.SampleRecord:
    counts = schema.RowCountsRecord(
        sample.row_summary.dropped_count, sample.row_summary.dropped_by_reason, sample.row_summary.ranges
    )
    return schema.SampleRecord(
        sample.row_count, sample.total_weight, sample.log_weight_sum, sample.means, sample.standard_deviations, counts
    )


def _encode_notes(notes: Iterable[Note]) -> list[schema.NoteRecord]:
    return [schema.NoteRecord(note.text, note.summary_text, note.is_warning) for note in notes]


def _encode_covariance(covariance: Covariance | Unavailable) -> schema.CovarianceRecord:
    if isinstance(covariance, Unavailable):
        return schema.CovarianceRecord(reason=covariance.reason)
    bootstrap = covariance.bootstrap
    return schema.CovarianceRecord(
        scale=covariance.scale,
        df=covariance.df,
        unscaled=covariance.unscaled,
        coefficient_df=dataclasses.astuple(covariance.coefficient_df) if covariance.coefficient_df else None,
        gradients=covariance.gradients,
        unknown_directions=covariance.unidentified_directions,
        label=covariance.label,
        notes=_encode_notes(covariance.notes),
        bootstrap=schema.BootstrapRecord(bootstrap.p_values, bootstrap.half_widths, bootstrap.draw_count)
        if bootstrap
        else None,
    )


def _encode_error_quantiles(quantiles: ErrorQuantiles | None) -> schema.ErrorQuantilesRecord | None:
    if quantiles is None:
        return None
    return schema.ErrorQuantilesRecord(
        quantiles.bin_centers,
        quantiles.quantiles,
        quantiles.fitted_range,
        quantiles.target_lower_bound,
        quantiles.needs_leverage_adjustment,
        quantiles.max_widening,
    )


def _encode_error_summary(summary: ErrorSummary | None) -> schema.ErrorSummaryRecord | None:
    if summary is None:
        return None
    return schema.ErrorSummaryRecord(
        summary.rmse, summary.median_absolute_error, summary.median_relative_error, summary.is_held_out, summary.loss_r2
    )


def _encode_result(result: EstimatorResult) -> schema.ResultRecord:
    record = schema.ResultRecord(active_bounds=result.active_bounds, correlation_factor=result.correlation_factor)
    if not math.isnan(result.loss.scale):
        record.robust_scale = result.loss.scale
    if not math.isnan(result.held_out_sd):
        record.held_out_sd = result.held_out_sd
    record.ar_coefficients = result.ar_coefficients
    if likelihood := result.marginal_likelihood:
        record.marginal_likelihood = schema.LikelihoodRecord(
            likelihood.parameter_count, likelihood.log_likelihood, likelihood.is_restricted, likelihood.sigma
        )
    if result.convergence:
        record.converged = result.convergence.has_converged
    if downweighting := result.downweighting:
        record.downweighting = schema.DownweightingRecord(downweighting.row_count, downweighting.worst_row_numbers)
    if instrumentation := result.instrumentation:
        record.instrumentation = schema.InstrumentationRecord(
            instrumentation.sargan_statistic, instrumentation.overidentification_df
        )
    if result.regularization:
        record.regularization = _encode_regularization(result.regularization)
    if result.descent:
        record.descent = _encode_descent(result.descent)
    if result.selection:
        record.selection = _encode_selection(result.selection)
    if result.update_state:
        record.sums = _encode_statistics(result.update_state.level_statistics, result.design_spec.design)
    return record


def _encode_regularization(regularization: Regularization) -> schema.RegularizationRecord:
    path = regularization.path
    path_record = (
        schema.PathRecord(path.strengths, path.mean_squared_errors, path.column_indices, path.slopes) if path else None
    )
    return schema.RegularizationRecord(encode_options(regularization.penalty), path_record)


def _encode_descent(run: DescentRun) -> schema.DescentRecord:
    return schema.DescentRecord(
        rate=run.plan.rate,
        schedule=run.plan.schedule,
        decay=run.plan.decay,
        momentum=run.plan.momentum,
        epochs=run.plan.epochs,
        tolerance=run.plan.tolerance,
        optimality_gap=run.plan.gap,
        stable_rate=run.plan.stable_rate,
        coordinates=run.coordinates,
        suboptimality=run.suboptimality,
        history=run.history,
        best_coef=run.exact_coef,
        best_cost=run.min_cost,
    )


def _encode_selection(search: SearchRecord) -> schema.SelectionRecord:
    return schema.SelectionRecord(
        method=search.method,
        criterion=search.criterion,
        folds=encode_options(search.folds),
        steps=[schema.SearchStepRecord(step.change, step.terms, step.score, step.chosen) for step in search.steps],
        scores=_encode_scores(search.scores),
        fold_scores=[_encode_scores(scores) for scores in search.fold_scores],
    )


def _encode_scores(scores: Scores) -> schema.ScoresRecord:
    return schema.ScoresRecord(
        scores.n, scores.cost, scores.mse, scores.rmse, scores.mae, scores.r2, scores.quantile_loss
    )


def _encode_statistics(sums: LevelStatistics, design: Design) -> schema.StatisticsRecord:
    statistics = sums.statistics
    block_indices = None if statistics.is_extended else find_dummy_block(design, statistics.keys)
    border = None
    if block_indices is not None:
        origin = statistics.origin.copy()
        origin[block_indices] = 0.0
        statistics = statistics.shift_origin(origin)
        border = compress_gram(statistics.gram[0], block_indices)
    return schema.StatisticsRecord(
        keys=statistics.keys,
        origin=statistics.origin,
        exponent=statistics.exponent,
        gram=statistics.gram if border is None else np.empty(0),
        border=border,
        rounded=statistics.float64_squares,
        row_count=statistics.row_count,
        log_weight_sum=statistics.log_weight_sum,
        level_counts=sums.level_counts,
    )
