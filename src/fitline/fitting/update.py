"""Add rows, or other fitted models, to a model from its sufficient statistics."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce

from fitline.covariance.matrix import Covariance
from fitline.data.schema import ColumnSchema
from fitline.data.table import Table
from fitline.design.accumulation import DesignStatistics, LevelStatistics, RowSummary, accumulate_statistics
from fitline.design.design import Design, get_stateful_nodes
from fitline.design.lags import get_max_lag
from fitline.errors import DataError, FitlineError, Note, Unavailable
from fitline.estimators.base import EstimatorResult, MomentEstimator
from fitline.results.fitted_model import EQUATIONS_DISCARDED, FittedModel
from fitline.specification.model_spec import ModelSpec

_UNIT_FIELDS = ("dtype", "unit_suffix", "currency", "time_zone")


def update_fit(fit: FittedModel, table: Table) -> FittedModel:
    """Return the fit of the original rows and `table` together, or raise an error if it would differ from a refit."""
    estimator, previous_statistics = _get_sums_or_raise(fit, "This model cannot be updated")
    new_schemas = {name: table.get_schema(name) for name in fit.design.schemas if table.match_column(name)}
    design = _merge_input_precision(fit.design, new_schemas)
    for is_exact in (True,) if previous_statistics.statistics.is_extended else (False, True):
        pass_result = accumulate_statistics(table, design, exact=is_exact)
        merged = (
            previous_statistics.merge(pass_result.merge_partitions()) if pass_result.partitions else previous_statistics
        )
        design_statistics = DesignStatistics.from_level_statistics(design, merged)
        if is_exact or not estimator.needs_extended_precision(design_statistics):
            break
    result = estimator.build_result(design_statistics, fit.training_summary.row_summary.merge(pass_result.row_summary))
    return _build_fit(fit.spec, result, [*fit.notes, *map(Note, table.get_notes())])


def merge_fits(fits: Sequence[FittedModel]) -> FittedModel:
    """Return the fit of all the rows of `fits`, or raise an error if it would differ from a refit."""
    first_fit = fits[0]
    design = first_fit.design
    all_statistics = []
    for number, fit in enumerate(fits, 1):
        estimator, statistics = _get_sums_or_raise(fit, f"Model {number} cannot be merged")
        if difference := _find_difference(first_fit, fit):
            raise FitlineError(f"Models 1 and {number} differ in {difference}. Fit them in the same way.")
        design = _merge_canonical_labels(_merge_input_precision(design, fit.design.schemas), fit.design)
        all_statistics.append(statistics)
    design_statistics = DesignStatistics.from_level_statistics(design, reduce(LevelStatistics.merge, all_statistics))
    row_summary = reduce(RowSummary.merge, (fit.training_summary.row_summary for fit in fits))
    result = estimator.build_result(design_statistics, row_summary)
    return _build_fit(first_fit.spec, result, [note for fit in fits for note in fit.notes])


def _find_difference(first: FittedModel, other: FittedModel) -> str:
    """Name what prevents adding the statistics of two models, if anything does."""
    if first.design.formula != other.design.formula:
        return f"their formulas or column types ({first.design.formula} and {other.design.formula})"
    if first.design.components != other.design.components:
        return "the centers of their powers; center that column on a fixed value"
    if (first.spec.penalty, first.design.weighting) != (other.spec.penalty, other.design.weighting):
        return "their penalties or weights"
    for name, schema in first.design.schemas.items():
        other_schema = other.design.schemas.get(name, schema)
        if any(getattr(schema, field) != getattr(other_schema, field) for field in _UNIT_FIELDS):
            return f"the type or unit of `{name}`"
    return ""


def _merge_canonical_labels(design: Design, other: Design) -> Design:
    canonical_labels = {name: dict(labels) for name, labels in design.canonical_labels.items()}
    for name, labels in other.canonical_labels.items():
        for key, label in labels.items():
            known_label = canonical_labels.setdefault(name, {}).setdefault(key, label)
            if known_label != label:
                raise DataError(
                    f"The models spell a level of `{name}` as `{known_label}` and `{label}`. Use one spelling."
                )
    return replace(design, canonical_labels=canonical_labels)


def _get_sums_or_raise(fit: FittedModel, failure_text: str) -> tuple[MomentEstimator, LevelStatistics]:
    estimator = fit.estimator
    obstacle = _get_unsupported_reason(fit)
    if obstacle is None:
        obstacle = estimator.get_update_obstacle()
    if obstacle is None and fit.result.update_state and isinstance(estimator, MomentEstimator):
        return estimator, fit.result.update_state.level_statistics
    reason = "it was saved or fitted without its sums (sufficient statistics)" if obstacle is None else obstacle.reason
    raise FitlineError(f"{failure_text}: {reason}. Refit it on all the rows.")


def _build_fit(spec: ModelSpec, result: EstimatorResult, notes: Sequence[Note]) -> FittedModel:
    equations = result.estimating_equations
    covariance = equations if isinstance(equations, Unavailable) else Covariance(equations.scale, result.df_residual)
    stored_result = replace(result, estimating_equations=EQUATIONS_DISCARDED)
    return FittedModel(spec, stored_result, covariance, tuple(dict.fromkeys(notes)))


def _merge_input_precision(design: Design, other_schemas: Mapping[str, ColumnSchema]) -> Design:
    """Return the design with each column's machine epsilon raised to that in `other_schemas`, where that is larger."""
    schemas = {
        name: replace(
            schema, machine_epsilon=max(schema.machine_epsilon, other_schemas.get(name, schema).machine_epsilon)
        )
        for name, schema in design.schemas.items()
    }
    return replace(design, schemas=schemas)


def _get_unsupported_reason(fit: FittedModel) -> Unavailable | None:
    """Return the reason that a part of the model other than its estimator needs the original rows."""
    if fit.design_spec.fixed_effects:
        return Unavailable("its absorbed fixed effects need the original rows")
    if fit.design.timeline.time_column and get_max_lag(fit.design.schemas):
        return Unavailable("its lags need the original rows")
    if fit.design.is_automatic or fit.design.imputation:
        return Unavailable("its preprocessing was learned from the original rows")
    if get_stateful_nodes(fit.design):
        return Unavailable("its knots or ranges were learned from the original rows")
    if fit.spec.se != "classical":
        return Unavailable("robust standard errors need the original rows")
    if fit.result.selection:
        return Unavailable("its terms were selected on the original rows")
    if fit.error_quantiles and fit.covariance:
        return Unavailable("its prediction error quantiles (spread='varying') were estimated from the original rows")
    return None
