"""The stages of a fit: build the design, estimate the coefficients, estimate their covariance, calibrate intervals."""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from fitline.covariance.matrix import Covariance
from fitline.covariance.registry import create_covariance_estimator
from fitline.data.level_normalization import has_variant_labels, has_variant_levels, normalize_label
from fitline.data.ordering import validate_order_column
from fitline.data.table import Table
from fitline.data.views import merge_variant_levels
from fitline.design.design import Weighting
from fitline.design.design_spec import DesignSpec
from fitline.design.timeline import Timeline
from fitline.errors import FitlineError, Note, Unavailable
from fitline.estimators.base import Estimator, EstimatorResult, RegressionProblem
from fitline.estimators.penalties import Ridge
from fitline.fitting.instrument_tests import iter_instrument_tests
from fitline.formula.operations import is_categorical
from fitline.options.rows import Folds
from fitline.preprocessing.knots import learn_knots
from fitline.preprocessing.pipeline import DesignRequest, PreparedDesign, attach_formula_lags, prepare_design
from fitline.preprocessing.pooling import FINE_POOLING
from fitline.results.error_quantiles import estimate_error_quantiles, sample_errors, summarize_errors
from fitline.results.fitted_model import EQUATIONS_DISCARDED, FittedModel
from fitline.specification.model_spec import (
    ModelSpec,
    apply_time_order,
    create_spec_estimator,
    get_tuning_folds,
    has_default_estimator,
)

_MAX_STORED_LABEL_COUNT = 1000  # of a fixed effect whose canonical labels are stored in the design


@dataclass(frozen=True)
class FitPlan:
    """A regression problem and the spec to fit it by, with the request and the preprocessing that gave its design."""

    problem: RegressionProblem
    spec: ModelSpec
    request: DesignRequest
    prepared: PreparedDesign

    @property
    def estimator(self) -> Estimator:
        """The estimator that the spec selects."""
        return create_spec_estimator(self.spec, self.problem.design.formula)

    def replan_for_table(self, table: Table) -> "FitPlan":
        """Return the plan with its design relearned from the rows of `table`."""
        return plan_fit_from_request(table, self.spec, self.request)

    def with_formula(self, formula: str) -> "FitPlan":
        """Return the plan for another formula on the same rows."""
        return plan_fit_from_request(
            self.problem.table, replace(self.spec, formula=formula), replace(self.request, formula_text=formula)
        )

    def merge_case_variants(self) -> "FitPlan":
        """Return the plan for the table with one canonical label per level. This takes a pass over its text."""
        table = merge_variant_levels(
            self.problem.table, (*self.problem.design.feature_columns, *self.request.excluded_columns)
        )
        return self if table is self.problem.table else self.replan_for_table(table)

    def with_note(self, note: Note) -> "FitPlan":
        """Return the plan with one more note."""
        return replace(self, prepared=replace(self.prepared, notes=(*self.prepared.notes, note)))

    def with_required_columns(self, columns: tuple[str, ...]) -> "FitPlan":
        """Return the plan for only those rows that have these columns too."""
        required = (*self.request.required_columns, *columns)
        design = self.problem.design
        problem = replace(self.problem, design=replace(design, auxiliary_columns=(*design.auxiliary_columns, *columns)))
        return replace(self, problem=problem, request=replace(self.request, required_columns=required))


def create_design_request(spec: ModelSpec, excluded: tuple[str, ...] = ()) -> DesignRequest:
    """Create the request for a spec's design. The formula's `.` omits the `excluded` columns."""
    weighting = Weighting(spec.weights, spec.counts)
    timeline = Timeline.from_options(spec.order, spec.panel)
    request = DesignRequest(spec.formula, weighting, spec.missing, excluded_columns=excluded, timeline=timeline)
    return adapt_request_to_automatic_search(request) if spec.search and spec.search.method == "auto" else request


def adapt_request_to_automatic_search(request: DesignRequest) -> DesignRequest:
    """Disable log terms and pool fewer levels, since the search adds nonlinear terms and shrinks level effects."""
    return replace(request, pooling_policy=FINE_POOLING, should_add_log_terms=False)


def plan_fit(table: Table, spec: ModelSpec, folds: Folds | None = None, excluded: tuple[str, ...] = ()) -> FitPlan:
    """Learn a spec's design from the rows that have every column which the spec and `folds` name."""
    return plan_fit_from_request(table, spec, create_design_request(spec, excluded), folds)


def plan_fit_from_request(table: Table, spec: ModelSpec, request: DesignRequest, folds: Folds | None = None) -> FitPlan:
    """Learn the design of a request that was derived from `spec` and then modified. See `plan_fit`."""
    is_default = has_default_estimator(spec) and spec.se == "classical"
    is_explicit_design = request.missing_rule != "fill" and "~" in request.formula_text
    is_single_pass = is_default and is_explicit_design and not folds and not spec.spread
    if not is_single_pass:
        table.enable_parse_cache()
    order = request.timeline.time_column
    if order:
        validate_order_column(table, order)
        spec = apply_time_order(spec, order)
    table, request = attach_formula_lags(table, request)
    request = _add_required_columns(table, request, spec, folds)
    prepared = prepare_design(table, request)
    plan = FitPlan(RegressionProblem(table, prepared.design, learn_knots), spec, request, prepared)
    if not (prepared.is_high_dimensional and is_default):
        return plan
    spec = replace(spec, penalty=Ridge())
    if order:
        spec = apply_time_order(spec, order)
    note = Note("A ridge penalty was added, because there are too few rows for the number of columns.")
    return replace(plan, spec=spec).with_note(note)


def plan_refit(fit: FittedModel, table: Table) -> FitPlan:
    """Return the plan that fits a model's design to `table`, by `FittedModel.refit_spec`."""
    design = fit.design
    spec = fit.refit_spec
    request = DesignRequest(
        spec.formula, design.weighting, spec.missing, design.auxiliary_columns, timeline=design.timeline
    )
    return FitPlan(RegressionProblem(table, design, learn_knots), spec, request, PreparedDesign(design))


def fit_problem(spec: ModelSpec, problem: RegressionProblem) -> FittedModel:
    """Estimate the coefficients and their covariance for a design that is already learned.

    Cross-validation, grouped fits, rolling windows, model comparison and diagnostics all refit through this function.
    """
    result = create_spec_estimator(spec, problem.design.formula).fit(problem)
    return FittedModel(spec, result, _estimate_covariance(spec, problem, result))


def run_fit(plan: FitPlan) -> FittedModel:
    """Run every stage of a fit that follows the design."""
    result = plan.estimator.fit(plan.problem)
    if _has_case_variants(result.design_spec):  # rare, so not worth a pass beforehand
        plan = plan.merge_case_variants()
        result = plan.estimator.fit(plan.problem)
    return finish_fit(plan, result)


def finish_fit(plan: FitPlan, result: EstimatorResult) -> FittedModel:
    """Add the covariance, the prediction error statistics, the instrument tests and the notes to a result."""
    table = plan.problem.table
    spec = plan.spec
    design = result.design_spec.design
    covariance = _estimate_covariance(spec, plan.problem, result)

    has_normal_intervals = spec.se == "classical" and bool(covariance and result.likelihood)
    has_normal_intervals &= not design.is_automatic or bool(result.marginal_likelihood)
    if spec.spread == "varying" and design.formula.random_terms:
        raise FitlineError("A mixed model's intervals come from its variance components. Leave out `spread`.")
    needs_quantiles = spec.spread == "varying" or (spec.spread is None and not has_normal_intervals)
    error_quantiles = None
    error_summary = None
    if needs_quantiles or design.formula.is_transformed or design.weighting.weight_column or not result.likelihood:
        error_sample = sample_errors(table, result)
        if create_covariance_estimator(spec.se).has_sampling_weights:  # Every row has the variance of the mean weight.
            scales = np.sqrt(result.training_summary.mean_weight / error_sample.weights)
            error_sample = replace(error_sample, standardized_errors=error_sample.standardized_errors * scales)
        if needs_quantiles:
            error_quantiles = estimate_error_quantiles(error_sample, result.df_residual, design.formula.is_transformed)
        error_summary = summarize_errors(error_sample, design.formula, result.loss)

    notes = (*map(Note, table.get_notes()), *plan.prepared.notes)
    instrument_tests = tuple(iter_instrument_tests(spec.se, table, result))
    stored_result = replace(result, estimating_equations=EQUATIONS_DISCARDED, fold_models=None, auxiliary_tests=())
    fit = FittedModel(spec, stored_result, covariance, notes, error_quantiles, error_summary, instrument_tests)
    labels_by_column = {
        name: {normalize_label(label): label for label in labels}
        for name, labels in _collect_text_levels(result.design_spec).items()
    }
    return fit.with_design(canonical_labels=labels_by_column) if labels_by_column else fit


def _estimate_covariance(
    spec: ModelSpec, problem: RegressionProblem, result: EstimatorResult
) -> Covariance | Unavailable:
    estimator = create_spec_estimator(spec, problem.design.formula)
    return create_covariance_estimator(spec.se).estimate(problem, result, estimator)


def _get_text_keys(design_spec: DesignSpec) -> list[pl.Series]:
    """Return the key columns of the fixed effects that are text without declared levels."""
    frames = [factor.keys for factor in (design_spec.fixed_effects.factors if design_spec.fixed_effects else ())]
    frames += [factor.keys for factor in design_spec.random_effects]
    return [keys for frame in frames for keys in frame if design_spec.design.schemas[keys.name].is_free_text]


def _has_case_variants(design_spec: DesignSpec) -> bool:
    """Return whether two levels of a factor or fixed effect have the same canonical key."""
    if any(map(has_variant_levels, _collect_text_levels(design_spec).values())):
        return True
    return any(map(has_variant_labels, _get_text_keys(design_spec)))


def _collect_text_levels(design_spec: DesignSpec) -> dict[str, set[str]]:
    """Collect the training levels, including pooled ones, of each text column that has no declared levels."""
    design = design_spec.design
    factor_nodes = filter(is_categorical, design.variables) if design_spec.level_counts else ()
    levels_by_column = {}
    for node in factor_nodes:
        argument = node.args[0]
        if argument.is_column and design.schemas[argument.name].is_free_text:
            pooled_levels = design.level_pools[argument.name].rare_levels if argument.name in design.level_pools else ()
            levels_by_column[argument.name] = {*design_spec.get_level_counts(node), *pooled_levels}
    for keys in _get_text_keys(design_spec):
        if len(keys) <= _MAX_STORED_LABEL_COUNT:
            levels_by_column[keys.name] = set(keys)
    return levels_by_column


def _add_required_columns(table: Table, request: DesignRequest, spec: ModelSpec, folds: Folds | None) -> DesignRequest:
    """Validate the time, group and cluster columns of the folds and the covariance type, and add them to `request`."""
    fold_schemes = list(filter(None, [folds, get_tuning_folds(spec)]))
    covariance_estimator = create_covariance_estimator(spec.se)
    order_columns = list(filter(None, [*(scheme.order for scheme in fold_schemes), covariance_estimator.order_column]))
    group_columns = [scheme.groups for scheme in fold_schemes if scheme.groups]
    for name in request.timeline.column_names:
        table.resolve_column(name)  # raises an error if the column does not exist
    for name in order_columns:
        validate_order_column(table, name)
    if spec.correlation:
        order_columns += request.timeline.column_names
    required = (*request.required_columns, *order_columns, *group_columns, *covariance_estimator.required_columns)
    excluded = (*request.excluded_columns, *group_columns)
    return replace(request, required_columns=tuple(dict.fromkeys(required)), excluded_columns=excluded)
