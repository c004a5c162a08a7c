"""Variance inflation factors (VIF), generalized to terms with several columns (Fox and Monette, 1992)."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl

from fitline.arrays import Floats, Ints, compute_norms
from fitline.covariance.contrast import get_coefficient_directions
from fitline.diagnostics.finding import Finding, Thresholds, create_skipped_finding
from fitline.errors import FitlineError
from fitline.formula.expression import get_input_columns
from fitline.formula.terms import format_term
from fitline.results.fitted_model import FittedModel

# The effect size is the generalized VIF per column: its k-th root, for k columns.
_THRESHOLDS = Thresholds(significance_level=1.0, warn_effect_size=10.0, fail_effect_size=100.0)
_MAX_EXPONENT = 700.0  # Prevents overflow in math.exp.

_TermGroup = tuple[int, ...]


@dataclass(frozen=True)
class CollinearityDetails:
    """The collinear terms, the worst first, and the indices of the terms that share the worst one's inputs."""

    term_names: list[str]
    worst_term_indices: _TermGroup


class _Inflation(NamedTuple):
    log_vif: float
    column_count: int


def check_collinearity(fit: FittedModel) -> Finding:
    """Find the largest VIF of any term.

    The verdict treats terms that share an input, such as x, x^2 and x:z, as one group, since they are collinear by
    construction.
    """
    if reason := _explain_undefined_vif(fit):
        return create_skipped_finding(reason)
    terms = fit.design.formula.terms
    groups = _group_terms_by_input(fit)
    single_terms = [(index,) for index in range(len(terms))]
    inflations = _compute_inflations(fit, {*groups, *single_terms})
    vif_per_column = {
        group: math.exp(min(_MAX_EXPONENT, inflations[group].log_vif / inflations[group].column_count))
        for group in groups
        if inflations[group].column_count
    }
    worst_group, *other_groups = sorted(vif_per_column, key=lambda group: -vif_per_column[group])
    flagged_groups = [group for group in other_groups if vif_per_column[group] >= _THRESHOLDS.warn_effect_size]
    term_names = [format_term(terms[group[0]]) for group in (worst_group, *flagged_groups)]
    max_vif = math.exp(min(_MAX_EXPONENT, max(inflations[group].log_vif for group in single_terms)))
    effect_size = vif_per_column[worst_group]
    verdict = _THRESHOLDS.get_verdict(0.0, effect_size)
    return Finding(verdict, max_vif, math.nan, effect_size, CollinearityDetails(term_names, worst_group))


def _explain_undefined_vif(fit: FittedModel) -> str:
    if fit.solution.basis is None or not fit.design.formula.has_intercept:
        return "variance inflation is defined only for a fit with an intercept and no penalty"
    if fit.result.instrumentation:
        return "with instruments, the first-stage tests measure the loss of precision"
    return "" if fit.solution.is_estimated[1:].any() else "the model has no features"


def compute_vif_table(fit: FittedModel) -> pl.DataFrame:
    """Tabulate each term's generalized VIF over its estimated columns. It is infinite for an aliased term."""
    if reason := _explain_undefined_vif(fit):
        raise FitlineError(f"There are no variance inflation factors, because {reason}.")
    terms = fit.design.formula.terms
    inflations = _compute_inflations(fit, {(index,) for index in range(len(terms))})
    records = []
    for index, term in enumerate(terms):
        log_vif, column_count = inflations[index,]
        records.append(
            (format_term(term), math.exp(min(_MAX_EXPONENT, log_vif)) if column_count else math.inf, column_count)
        )
    return pl.DataFrame(records, ["term", "vif", "df"], orient="row")


def _compute_inflations(fit: FittedModel, groups: set[_TermGroup]) -> dict[_TermGroup, _Inflation]:
    """Compute each group's log generalized VIF over its estimated columns."""
    slope_indices = np.flatnonzero(fit.solution.is_estimated[1:]) + 1
    # The row products of `estimate_factor` are the correlations of the estimates.
    estimate_factor = get_coefficient_directions(fit.solution)[slope_indices, 1:]
    estimate_factor = estimate_factor / compute_norms(estimate_factor)[:, None]
    # Those of its inverse transpose are the cross-products of the scaled columns.
    column_factor = np.linalg.inv(estimate_factor).astype(np.float64).T
    inflations = {}
    for group in groups:
        columns = np.concatenate([fit.design_spec.term_column_indices[term] for term in group])
        indices = np.flatnonzero(np.isin(slope_indices, columns))
        log_vif = _compute_log_determinant(estimate_factor, indices) + _compute_log_determinant(column_factor, indices)
        inflations[group] = _Inflation(log_vif, len(indices))
    return inflations


def _compute_log_determinant(factor: Floats, row_indices: Ints) -> float:
    """Compute the log determinant of the Gram matrix of the selected rows of `factor`."""
    if not len(row_indices):
        return 0.0
    diagonal = np.linalg.qr(factor[row_indices].T).R.diagonal()
    return float(2 * np.log(np.abs(diagonal)).sum())


def _group_terms_by_input(fit: FittedModel) -> list[_TermGroup]:
    """Find the connected components of the graph in which terms that share an input column are adjacent."""
    group_by_column: dict[str, list[int]] = {}
    terms = fit.design.formula.terms
    for index, term in enumerate(terms):
        connected_terms = {member for name in get_input_columns(*term) for member in group_by_column.get(name, ())}
        group = sorted({index, *connected_terms})
        group_by_column |= {name: group for member in group for name in get_input_columns(*terms[member])}
    return list(dict.fromkeys(map(tuple, group_by_column.values())))
