"""Diagnostics of models with random effects or autoregressive errors."""

from dataclasses import dataclass, replace

import numpy as np

from fitline.data.schema import FLOAT64_SCHEMA
from fitline.data.table import Table
from fitline.data.views import ArrayColumnsView
from fitline.design.design import Weighting
from fitline.design.random_rows import list_column_names
from fitline.diagnostics.finding import MIN_ROW_COUNT, Finding, create_skipped_finding, select_worst
from fitline.diagnostics.normality import NormalityDetails, compute_power_sums, run_jarque_bera_test
from fitline.estimators.autoregressive import collect_ordered_rows
from fitline.formula.expression import Node, make_column_node
from fitline.linalg.ar_whitening import ArProcess, ArSeries
from fitline.results.fitted_model import FittedModel

# The NUL prefix prevents a collision with a user's column.
_PREDICTED_ERROR_COLUMN = "\0predicted error"
_PRECISION_COLUMN = "\0precision"


def condition_on_earlier_errors(fit: FittedModel, table: Table) -> tuple[FittedModel, Table]:
    """Return the equivalent model whose residuals are the whitened ones.

    Its offset is each error's prediction from the earlier errors, and its weight the inverse of the remaining variance.
    """
    rows = collect_ordered_rows(table, fit.design_spec, fit.solution)
    process = ArProcess.from_coefficients(np.array(fit.result.ar_coefficients))
    errors, variances = ArSeries(rows.values[-1:], rows.periods, len(process.coefficients)).compute_innovations(process)
    predicted_errors = np.zeros(table.count())
    predicted_errors[rows.row_indices] = (rows.values[-1] - errors[0]) / rows.sqrt_weights
    precisions = np.zeros(table.count())
    precisions[rows.row_indices] = np.square(rows.sqrt_weights) / variances
    offsets = (*fit.design.formula.offsets, Node("offset", (make_column_node(_PREDICTED_ERROR_COLUMN),)))
    conditional_fit = fit.with_design(
        formula=replace(fit.design.formula, offsets=offsets),
        schemas=fit.design.schemas | {_PREDICTED_ERROR_COLUMN: FLOAT64_SCHEMA},
        weighting=Weighting(_PRECISION_COLUMN),
    )
    columns = {_PREDICTED_ERROR_COLUMN: predicted_errors, _PRECISION_COLUMN: precisions}
    return conditional_fit, ArrayColumnsView(table, columns)


@dataclass(frozen=True)
class RandomEffectDetails:
    """The random column whose conditional modes are the least normal."""

    group: str
    term: str
    normality: NormalityDetails


def check_random_effects(fit: FittedModel) -> Finding:
    """Test the normality of each random column's conditional modes, each divided by its own standard deviation."""
    findings = []
    for factor in fit.design_spec.random_effects:
        mode_variances = factor.covariance.diagonal() - np.einsum("aal->la", factor.mode_covariances)
        names = list_column_names(fit.design, factor.terms)
        for name, modes, variances in zip(names, factor.modes, mode_variances.T, strict=True):
            is_informative = variances > 1e-8 * fit.result.sigma**2
            if is_informative.sum() >= MIN_ROW_COUNT:
                finding = run_jarque_bera_test(
                    compute_power_sums(modes[is_informative] / np.sqrt(variances[is_informative]), None)
                )
                if isinstance(finding.details, NormalityDetails):
                    findings.append(replace(finding, details=RandomEffectDetails(factor.name, name, finding.details)))
    if not findings:
        return create_skipped_finding(f"no random effect with a variance above zero has {MIN_ROW_COUNT} or more levels")
    return select_worst(*sorted(findings, key=lambda finding: finding.p_value))
