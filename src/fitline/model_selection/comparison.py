"""Compare models on their common rows and the same folds, in the units of the untransformed target."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
import polars as pl

from fitline.data.aggregation import Aggregation, ColumnRequest
from fitline.data.batch import Batch
from fitline.data.table import Table
from fitline.design.complete_cases import get_value_columns
from fitline.design.design import Design
from fitline.design.design_batch import encode_complete_cases
from fitline.errors import FormulaError, format_count, format_name_list, warn
from fitline.fitting.pipeline import FitPlan, fit_problem
from fitline.model_selection.cross_validation import cross_validate_plan
from fitline.options.rows import Folds
from fitline.postestimation.statistics import compute_stats
from fitline.prediction.metrics import ErrorSums

_DROPPED_FRACTION_WARNING_THRESHOLD = 0.1


def compare_models(plans: Sequence[FitPlan], folds: Folds | None) -> pl.DataFrame:
    """Tabulate the fit statistics of each plan, in order of increasing cross-validated error."""
    table = plans[0].problem.table
    designs = [plan.problem.design for plan in plans]
    targets = dict.fromkeys(table.resolve_column(design.formula.target_column) for design in designs)
    if len(targets) > 1:
        raise FormulaError(
            f"The formulas have different target columns: {format_name_list(targets)}. Compare models of one target."
        )
    common_columns = dict.fromkeys(
        name for design in designs if not design.imputation for name in get_value_columns(design)
    )
    quantile = plans[0].estimator.create_loss(math.nan).quantile
    metrics = ["rmse"]
    if plans[0].spec.loss != "squared":
        # Outliers would dominate a ranking by squared error.
        metrics.append("quantile_loss" if quantile else "mae")
    records = []
    for original_plan in plans:
        plan = original_plan.with_required_columns(tuple(common_columns))
        stats = compute_stats(fit_problem(plan.spec, plan.problem))
        log_jacobian = _compute_log_jacobian(table, plan.problem.design)
        scores = reduce(ErrorSums.merge, cross_validate_plan(plan, folds)).compute_scores(quantile)
        aic = stats.aic - 2 * log_jacobian
        bic = stats.bic - 2 * log_jacobian
        metric_values = [getattr(scores, metric) for metric in metrics]
        records.append((plan.request.formula_text, stats.n, stats.r2, stats.adj_r2, aic, bic, *metric_values))
    if stats.n_dropped > _DROPPED_FRACTION_WARNING_THRESHOLD * (stats.n + stats.n_dropped):
        warn(
            f"The comparison drops {format_count(stats.n_dropped, 'row')} with a missing value "
            "in a column that at least one formula requires."
        )
    column_names = ["formula", "n", "r2", "adj_r2", "aic", "bic", *(f"cv_{metric}" for metric in metrics)]
    comparison = pl.DataFrame(records, schema=column_names, orient="row")
    return comparison.sort(column_names[-1], maintain_order=True)


@dataclass(frozen=True)
class _LogJacobianAggregation(Aggregation[float]):
    """Sums log |d(transformed target) / d(target)| over the complete rows."""

    design: Design

    @property
    def required_columns(self) -> ColumnRequest:
        return self.design.build_column_request()

    def compute_batch(self, batch: Batch) -> float:
        design_batch = encode_complete_cases(self.design, batch)
        with np.errstate(divide="ignore"):
            log_derivatives = -np.log(self.design.formula.transform.inverse_derivative(design_batch.observed_target))
        if design_batch.counts is None:
            return float(log_derivatives.sum())
        return float(log_derivatives @ design_batch.counts)

    def merge(self, earlier: float, later: float) -> float:
        return earlier + later


def _compute_log_jacobian(table: Table, design: Design) -> float:
    """Compute the term that converts a log-likelihood to that of the untransformed target. NaN if it is infinite."""
    if not design.formula.is_transformed:
        return 0.0
    log_jacobian = table.aggregate(_LogJacobianAggregation(design))
    return log_jacobian if math.isfinite(log_jacobian) else math.nan
