"""Convert the records of a model file to a fitted model. Nothing in a record is evaluated as code."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import msgspec
import polars as pl

from fitline.covariance.matrix import BootstrapResult, CoefficientDf, Covariance
from fitline.covariance.registry import COVARIANCE_TYPES
from fitline.data.schema import ColumnSchema
from fitline.design.accumulation import LevelStatistics, RowSummary
from fitline.design.design import Design, TermComponent, Weighting
from fitline.design.design_spec import DesignSpec
from fitline.design.fixed_effects import FixedEffect, FixedEffects
from fitline.design.missing_values import Imputation, LevelPool
from fitline.design.timeline import Timeline, TimeStep
from fitline.errors import Note, Unavailable, validate_choice
from fitline.estimators.autoregressive import AR
from fitline.estimators.base import EstimatorResult, TrainingSummary
from fitline.estimators.capabilities import (
    Convergence,
    DescentRun,
    Downweighting,
    Instrumentation,
    InstrumentTest,
    MarginalLikelihood,
    PenaltyPath,
    Regularization,
    SearchRecord,
    SearchStep,
    UpdateState,
)
from fitline.estimators.registry import ESTIMATOR_TYPES
from fitline.formula.expression import Node
from fitline.formula.operations import OPERATIONS
from fitline.formula.terms import Formula, RandomTerm
from fitline.linalg.solution import Basis, LinearMap, Solution
from fitline.linalg.sufficient_statistics import SufficientStatistics
from fitline.optimize.gradient_descent import DescentPlan
from fitline.options.rows import Folds, Order
from fitline.results.error_quantiles import ErrorQuantiles, ErrorSummary
from fitline.results.fitted_model import EQUATIONS_DISCARDED, FittedModel
from fitline.scores import Scores
from fitline.serialization import schema
from fitline.serialization.bordered import expand_axes, expand_gram
from fitline.serialization.random_effects import decode_level_counts, decode_random_factor
from fitline.specification.model_spec import ModelSpec, SearchSpec, create_spec_estimator

_OPTIONS_CLASSES = {
    registered_type.file_name: options_class
    for registry in (ESTIMATOR_TYPES, COVARIANCE_TYPES)
    for options_class, registered_type in registry.items()
}


def decode_model(record: schema.ModelRecord) -> FittedModel:
    """Convert a file record to a fitted model. Raise `ValueError` if its parts are inconsistent."""
    spec = decode_spec(record.spec)
    return FittedModel(
        spec=spec,
        result=_decode_result(record, spec),
        covariance=_decode_covariance(record.covariance),
        notes=_decode_notes(record.notes),
        error_quantiles=_decode_error_quantiles(record.error_quantiles),
        error_summary=_decode_error_summary(record.error_summary),
        instrument_tests=tuple(
            InstrumentTest(test.test, test.column, test.statistic, test.p_value, test.instrument, test.std_error)
            for test in record.instrument_tests
        ),
    )


def decode_spec(record: schema.SpecRecord) -> ModelSpec:
    search = None
    if record.search:
        search = msgspec.convert(record.search, SearchSpec, from_attributes=True)
    return ModelSpec(
        record.formula,
        weights=record.weights,
        counts=record.counts,
        missing=record.missing,
        se=decode_options(record.se),
        penalty=decode_options(record.penalty),
        solver=decode_options(record.solver),
        spread=record.spread,
        loss=decode_options(record.loss),
        bounds=record.bounds,
        order=Order(**record.order) if isinstance(record.order, dict) else record.order,
        panel=record.panel,
        correlation=None if record.ar_order is None else AR(record.ar_order),
        likelihood=record.likelihood,
        search=search,
        is_user_specified=record.user_specified,
    )


def decode_options(options: str | schema.Options | None) -> Any:
    if not isinstance(options, dict):
        return options
    return msgspec.convert(options, _OPTIONS_CLASSES[options["type"]], strict=False)


def _decode_expression(record: schema.ExpressionRecord) -> Node:
    validate_choice("op", record.op, list(OPERATIONS))
    return Node(record.op, _decode_expressions(record.args), record.name, tuple(record.values))


def _decode_expressions(records: Iterable[schema.ExpressionRecord]) -> tuple[Node, ...]:
    return tuple(map(_decode_expression, records))


def _decode_design(record: schema.ModelRecord) -> Design:
    formula = Formula(
        target=_decode_expression(record.target),
        terms=tuple(map(_decode_expressions, record.terms)),
        has_intercept=record.intercept,
        offsets=_decode_expressions(record.offsets),
        fixed_effects=record.fixed_effect_columns,
        endogenous=tuple(map(_decode_expressions, record.endogenous)),
        instruments=tuple(map(_decode_expressions, record.instruments)),
        random_terms=tuple(
            RandomTerm(term.group, tuple(map(_decode_expressions, term.terms)), term.intercept)
            for term in record.random_terms
        ),
    )
    step = record.timeline.step
    return Design(
        formula=formula,
        schemas={name: _decode_input(input_record) for name, input_record in record.inputs.items()},
        components=tuple(
            TermComponent.from_factors(component.term, _decode_expressions(component.factors))
            for component in record.components
        ),
        weighting=Weighting(record.weighting.weights, record.weighting.counts),
        auxiliary_columns=record.required,
        level_pools={name: _decode_pool(pool) for name, pool in record.pools.items()},
        imputation=_decode_imputation(record.imputation),
        is_automatic=record.automatic,
        canonical_labels=record.canonical_labels,
        timeline=Timeline(
            record.timeline.order, record.timeline.panel, TimeStep(step.size, step.unit) if step else None
        ),
    )


def _decode_encoding(record: schema.ModelRecord) -> DesignSpec:
    design = _decode_design(record)
    random_effects = tuple(
        decode_random_factor(factor, design.formula.random_terms) for factor in record.random_effects
    )
    encoding = DesignSpec(design, decode_level_counts(record.factors), _decode_fixed_effects(record), random_effects)
    if record.columns is None:
        return replace(encoding, orders_reference_last=False)
    saved_keys = tuple((column.component, column.levels) for column in record.columns)
    if saved_keys != encoding.column_keys[1:]:
        encoding = replace(encoding, orders_reference_last=False)
    # Format 2 kept the order of levels in the order of an object's keys, which a JSON tool may have changed.
    if saved_keys != encoding.column_keys[1:]:
        raise ValueError("The order of the levels does not match the columns.")
    return encoding


def _decode_input(record: schema.InputRecord) -> ColumnSchema:
    return ColumnSchema(
        dtype=record.dtype,
        machine_epsilon=record.epsilon,
        declared_levels=record.levels,
        decimal_separator=record.decimal,
        date_formats=record.date_formats,
        is_plain_numeric=record.is_plain,
        time_zone=record.time_zone,
        temporal_unit=record.unit,
        unit_suffix=record.suffix,
        currency=record.currency,
        has_ambiguous_grouping=record.has_ambiguous_thousands,
        percent_scale=record.percent,
        null_tokens=record.null_tokens,
    )


def _decode_pool(record: schema.PoolRecord) -> LevelPool:
    return LevelPool(
        record.rare_levels,
        record.keeps_missing,
        record.rare_level,
        record.missing_level,
        record.null_tokens,
        record.singleton_levels,
        record.singleton_digests,
    )


def _decode_imputation(record: schema.ImputationRecord | None) -> Imputation | None:
    if record is None:
        return None
    return Imputation(
        column_names=record.names,
        means=record.means,
        minimums=record.low,
        maximums=record.high,
        intercepts=record.base,
        slopes=record.slopes,
        indicator_slopes=record.flags,
        levels={name: record.levels[name] for name in record.level_columns},
        level_effects={name: record.effects[name] for name in record.level_columns},
        relative_errors=record.errors,
        standard_deviations=record.sds,
        correlations=record.correlations,
    )


def _decode_fixed_effects(model: schema.ModelRecord) -> FixedEffects | None:
    record = model.fixed_effects
    if record is None:
        return None
    factors = []
    for factor, column_names in zip(record.factors, model.fixed_effect_columns, strict=True):
        keys = pl.DataFrame({name: factor.keys[name] for name in column_names})
        factors.append(
            FixedEffect(
                keys,
                factor.row_counts,
                factor.weights,
                factor.level_effects,
                factor.component_codes,
                factor.leverage_coordinates,
            )
        )
    return FixedEffects(tuple(factors), record.df, record.within_norm, record.singleton_count, record.has_converged)


def _decode_solution(record: schema.ModelRecord) -> Solution:
    basis = None
    if record.basis:
        axes = LinearMap(record.basis.axes.origin, record.basis.axes.components)
        if record.basis.border:
            axes = expand_axes(axes.origin, record.basis.border)
        aliases = LinearMap(record.basis.aliases.origin, record.basis.aliases.components)
        basis = Basis(axes, aliases, record.basis.alias_tolerance, record.basis.alias_effects)
    return Solution(
        linear_predictor=LinearMap(record.line.origin, record.line.weights[:, :, None]),
        target_offset=record.line.constant,
        coef=record.estimates,
        is_estimated=record.is_estimated,
        residual_norm=record.residual_norm,
        df_model=record.df_model,
        basis=basis,
    )


def _decode_sample(record: schema.SampleRecord, design: Design) -> TrainingSummary:
    saved_ranges = record.counts.ranges
    ranges = {name: saved_ranges[name] for name in design.numeric_inputs if name in saved_ranges} | saved_ranges
    counts = RowSummary(record.counts.dropped, record.counts.dropped_by, ranges)
    return TrainingSummary(
        record.row_count, record.total_weight, record.log_weight_sum, record.means, record.sds, counts
    )


def _decode_notes(records: Iterable[schema.NoteRecord]) -> tuple[Note, ...]:
    return tuple(Note(record.text, record.brief, record.is_warning) for record in records)


def _decode_covariance(record: schema.CovarianceRecord) -> Covariance | Unavailable:
    if record.reason is not None:
        return Unavailable(record.reason)
    bootstrap = record.bootstrap
    return Covariance(
        scale=record.scale,
        df=record.df,
        unscaled=record.unscaled,
        coefficient_df=CoefficientDf(*record.coefficient_df) if record.coefficient_df else None,
        unidentified_directions=record.unknown_directions,
        gradients=record.gradients,
        label=record.label,
        notes=_decode_notes(record.notes),
        bootstrap=BootstrapResult(bootstrap.p_values, bootstrap.half_widths, bootstrap.draw_count)
        if bootstrap
        else None,
    )


def _decode_error_quantiles(record: schema.ErrorQuantilesRecord | None) -> ErrorQuantiles | None:
    if record is None:
        return None
    return ErrorQuantiles(
        record.fitted, record.quantiles, record.fitted_range, record.floor, record.counts_leverage, record.max_widening
    )


def _decode_error_summary(record: schema.ErrorSummaryRecord | None) -> ErrorSummary | None:
    if record is None:
        return None
    return ErrorSummary(record.rmse, record.median, record.median_fraction, record.is_held_out, record.loss_r2)


def _decode_result(model: schema.ModelRecord, spec: ModelSpec) -> EstimatorResult:
    record = model.result
    encoding = _decode_encoding(model)
    estimator = create_spec_estimator(spec, encoding.design.formula)
    downweighting = record.downweighting
    instrumentation = record.instrumentation
    likelihood = None
    if saved := record.marginal_likelihood:
        row_count = model.sample.row_count
        likelihood = MarginalLikelihood(
            row_count, saved.parameter_count, saved.log_likelihood, saved.restricted, saved.sigma
        )
    return EstimatorResult(
        design_spec=encoding,
        marginal_likelihood=likelihood,
        ar_coefficients=record.ar_coefficients,
        solution=_decode_solution(model),
        training_summary=_decode_sample(model.sample, encoding.design),
        estimating_equations=EQUATIONS_DISCARDED,
        loss=estimator.create_loss(math.nan if record.robust_scale is None else record.robust_scale),
        convergence=None if record.converged is None else Convergence(record.converged),
        downweighting=Downweighting(downweighting.row_count, downweighting.worst_rows) if downweighting else None,
        regularization=_decode_regularization(record.regularization) if record.regularization else None,
        descent=_decode_descent(record.descent) if record.descent else None,
        instrumentation=Instrumentation(instrumentation.sargan, instrumentation.overidentification_df)
        if instrumentation
        else None,
        selection=_decode_selection(record.selection) if record.selection else None,
        update_state=UpdateState(_decode_statistics(record.sums)) if record.sums else None,
        active_bounds=record.active_bounds,
        held_out_sd=math.nan if record.held_out_sd is None else record.held_out_sd,
        correlation_factor=record.correlation_factor,
    )


def _decode_regularization(record: schema.RegularizationRecord) -> Regularization:
    path = record.path
    return Regularization(
        decode_options(record.penalty),
        PenaltyPath(path.strengths, path.errors, path.columns, path.slopes) if path else None,
    )


def _decode_descent(record: schema.DescentRecord) -> DescentRun:
    plan = DescentPlan(
        rate=record.rate,
        schedule=record.schedule,
        decay=record.decay,
        momentum=record.momentum,
        epochs=record.epochs,
        tolerance=record.tolerance,
        gap=record.optimality_gap,
        stable_rate=record.stable_rate,
    )
    return DescentRun(
        plan, record.coordinates, record.suboptimality, record.history, record.best_coef, record.best_cost
    )


def _decode_selection(record: schema.SelectionRecord) -> SearchRecord:
    return SearchRecord(
        method=record.method,
        criterion=record.criterion,
        folds=Folds(**record.folds),
        steps=tuple(SearchStep(step.change, step.terms, step.score, step.chosen) for step in record.steps),
        scores=_decode_scores(record.scores),
        fold_scores=tuple(map(_decode_scores, record.fold_scores)),
    )


def _decode_scores(record: schema.ScoresRecord) -> Scores:
    return Scores(
        record.n, record.cost, record.mse, record.rmse, record.mae, record.r2, quantile_loss=record.quantile_loss
    )


def _decode_statistics(record: schema.StatisticsRecord) -> LevelStatistics:
    statistics = SufficientStatistics(
        record.keys,
        record.origin,
        record.exponent,
        expand_gram(record.border)[None] if record.border else record.gram,
        record.rounded,
        record.row_count,
        record.log_weight_sum,
    )
    return LevelStatistics(statistics, record.level_counts)
