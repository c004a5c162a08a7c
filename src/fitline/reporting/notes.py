"""The notes of a fitted model: those recorded during preprocessing, and those derived from its results."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping

import numpy as np

from fitline.design.complete_cases import ZERO_WEIGHT_REASON
from fitline.design.lags import get_max_lag
from fitline.design.timeline import ROW_STEP_USAGE
from fitline.errors import NO_ITEM_LIMIT, Note, format_count, format_name_list, format_phrase_list
from fitline.formula.operations import format_node
from fitline.formula.parser import parse_lag
from fitline.results.fitted_model import FittedModel

# A decimal number, or a number followed by a unit.
_QUANTITY_PATTERN = re.compile(r"\W?[\d,]*\.\d+\W?|\W?[\d.,]+ ?[a-zA-Z²³°/]{1,6}")
_MAX_UNCHECKED_LEVEL_COUNT = 20  # A factor with more levels is checked for quantities that were parsed as text.
_MAX_SUMMARY_ITEMS = 4
_MIN_DYNAMIC_PANEL_PERIODS = 30
_DROPPED_FRACTION_TO_WARN = 0.1

# Lags have no value in the first periods, so dropping up to this many rows is expected and is not a warning.
_EXPECTED_PANEL_DROPPED_FRACTION = 0.5
_EXPECTED_DROPPED_ROWS_PER_LAG = 1.5


def collect_notes(fit: FittedModel) -> tuple[Note, ...]:
    """Return all notes, in the order of the fitting stages."""
    if not fit.training_summary.row_count:
        return fit.notes
    return (
        *fit.notes,
        *_generate_row_notes(fit),
        *_generate_column_notes(fit),
        *_generate_level_notes(fit),
        *_generate_inference_notes(fit),
        *_generate_model_notes(fit),
        *fit.estimator.get_notes(fit.result),
    )


def _generate_row_notes(fit: FittedModel) -> Iterator[Note]:
    row_summary = fit.training_summary.row_summary
    counts_by_cause = dict(sorted(row_summary.dropped_by_reason.items(), key=lambda item: (-item[1], item[0])))
    zero_weight_count = counts_by_cause.pop(ZERO_WEIGHT_REASON, 0)
    fixed_effects = fit.design_spec.fixed_effects
    singleton_count = fixed_effects.singleton_count if fixed_effects else 0

    if singleton_count:
        yield Note(f"Dropped {format_count(singleton_count, 'singleton row')} (the only row of a fixed-effect level).")
    if fixed_effects and not fixed_effects.has_converged:
        text = "The fixed effects did not converge to ten digits, so the estimates may be less accurate than that."
        yield Note(text, is_warning=True)
    if counts_by_cause:
        incomplete_count = max(
            row_summary.dropped_count - zero_weight_count - singleton_count, *counts_by_cause.values()
        )
        yield _create_missing_value_note(fit, incomplete_count, counts_by_cause)
    if zero_weight_count:
        yield Note(f"Dropped {format_count(zero_weight_count, 'row')} with a weight or count of zero.")


def _create_missing_value_note(fit: FittedModel, dropped_count: float, counts_by_column: Mapping[str, float]) -> Note:
    """Describe the rows that were dropped for missing values. `counts_by_column` is in descending order."""
    formula = fit.design.formula
    timeline = fit.design.timeline
    dropped_fraction = dropped_count / (fit.training_summary.row_count + dropped_count)
    is_warning = dropped_fraction > _DROPPED_FRACTION_TO_WARN

    advice = ""
    if timeline.step and all(map(parse_lag, counts_by_column)):
        if is_warning and timeline.step.option_value == "day":
            advice = f" If some days never have a row, as with trading days, use {ROW_STEP_USAGE}."
        if timeline.entity_column:
            is_expected = dropped_fraction < _EXPECTED_PANEL_DROPPED_FRACTION
        else:
            is_expected = dropped_count <= _EXPECTED_DROPPED_ROWS_PER_LAG * get_max_lag(counts_by_column)
        is_warning = is_warning and not is_expected
    elif is_warning:
        can_impute = formula.has_only_ordinary_terms and not fit.design.imputation
        is_only_target_missing = list(counts_by_column) == [formula.target_column]
        if can_impute and not is_only_target_missing:
            advice = " To impute the values and keep the rows, use missing='fill' (--missing fill)."

    prefix = f"Dropped {format_count(dropped_count, 'row')} ({dropped_fraction:.1%}) with missing values in "
    columns = [f"`{name}` ({row_count:,})" for name, row_count in counts_by_column.items()]
    return Note(
        f"{prefix}{format_phrase_list(columns, NO_ITEM_LIMIT)}.{advice}",
        f"{prefix}{format_phrase_list(columns, _MAX_SUMMARY_ITEMS)}.{advice}",
        is_warning,
    )


def _generate_column_notes(fit: FittedModel) -> Iterator[Note]:
    is_estimated = fit.solution.is_estimated
    aliased_names = []
    for index in np.flatnonzero(~is_estimated[1:]) + 1:
        component_index, levels = fit.design_spec.column_keys[index]
        name = fit.design_spec.column_names[index]
        factors = fit.design.components[component_index].categorical_factors
        if any(node.name == level for node, level in zip(factors, levels, strict=True)):
            yield Note(f"Omitted as the declared reference: `{name}`.")
        else:
            aliased_names.append(name)
    if aliased_names:
        regressors = "earlier columns and fixed effects" if fit.design_spec.fixed_effects else "earlier columns"
        prefix = f"Dropped as aliased (constant, or collinear with {regressors}): "
        yield Note(
            f"{prefix}{format_name_list(aliased_names, NO_ITEM_LIMIT)}.",
            f"{prefix}{format_name_list(aliased_names, _MAX_SUMMARY_ITEMS)}.",
            is_warning=not fit.design.is_automatic,
        )
    for node in fit.design.variables:
        if node.op in ("month", "weekday"):
            categorical_term = f"C({format_node(node, as_source=True)})"
            yield Note(f"{format_node(node)} is numeric. For a separate effect per {node.op}, use {categorical_term}.")


def _generate_level_notes(fit: FittedModel) -> Iterator[Note]:
    for factor_name, levels in fit.design_spec.level_counts.items():
        quoted_name = factor_name if "`" in factor_name else f"`{factor_name}`"
        case_variants = _find_case_variants(levels)
        if case_variants:
            yield Note(
                f"Levels of {quoted_name} differ only in case and are treated as distinct: "
                f"{format_name_list(case_variants)}."
            )
        if len(levels) == 1:
            yield Note(
                f"{quoted_name} has one level, {format_name_list(levels)}, so its effect is not estimable.",
                is_warning=not fit.design.is_automatic,
            )
        if not factor_name.startswith("C(") and _are_mostly_quantities(levels):
            yield Note(
                f"{quoted_name} is text that looks numeric, and was encoded as {len(levels):,} categorical levels. "
                "Convert it to numbers if it is a quantity.",
                is_warning=True,
            )


def _find_case_variants(levels: Collection[str]) -> list[str]:
    casefolded_counts = Counter(map(str.casefold, levels))
    return sorted((level for level in levels if casefolded_counts[level.casefold()] > 1), key=str.casefold)


def _are_mostly_quantities(levels: Collection[str]) -> bool:
    if len(levels) <= _MAX_UNCHECKED_LEVEL_COUNT:
        return False
    quantity_count = sum(1 for level in levels if _QUANTITY_PATTERN.fullmatch(level))
    return 2 * quantity_count > len(levels)


def _generate_model_notes(fit: FittedModel) -> Iterator[Note]:
    if fit.has_binary_target:
        yield Note(
            "The target is 0 or 1, so this is a linear probability model: a prediction estimates the probability of 1, "
            "and can fall outside 0 to 1."
        )
    fixed_effects = fit.design_spec.fixed_effects
    for factor in fixed_effects.factors if fixed_effects and fit.has_lagged_target else ():
        period_count = float(factor.row_counts.mean())
        if factor.name == fit.design.timeline.entity_column and period_count < _MIN_DYNAMIC_PANEL_PERIODS:
            yield Note(
                f"With fixed effects and about {format_count(round(period_count), 'period')} for each `{factor.name}`, "
                f"the coefficient of the lagged target is biased downward, by roughly {1 / period_count:.2f} or more "
                "(Nickell bias), and its interval is invalid.",
                is_warning=True,
            )


def _generate_inference_notes(fit: FittedModel) -> Iterator[Note]:
    covariance = fit.covariance
    if not covariance:
        return
    if covariance.df <= 0:
        yield Note(
            "There are no more rows than coefficients, so the fit is exact and the standard errors are undefined.",
            is_warning=True,
        )
    yield from covariance.notes

    target_sd = fit.training_summary.standard_deviations[-1]
    if target_sd == 0 and fit.design.formula.has_intercept:
        yield Note("The target is constant, so R² is undefined.")
