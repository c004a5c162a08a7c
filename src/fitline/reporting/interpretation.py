"""What a model's numbers mean, in the words of the report. Each statement follows from a capability of the fit."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from fitline.errors import format_count, format_phrase_list
from fitline.formula.expression import get_input_columns
from fitline.formula.seasons import NAMED_PERIOD_DAYS, get_fourier_term
from fitline.formula.terms import format_term
from fitline.reporting.report_data import ReportData
from fitline.results.fitted_model import FittedModel
from fitline.text.numbers import format_number, format_percentage

_MAX_LISTED_COLUMNS = 20
# Python syntax that is followed by its command-line form, as in se='HC3' (--se HC3).
_PYTHON_AND_FLAG = re.compile(
    r"""(?:\w+=)?(?:fl\.\w+(?:\([^()]*\))?|'[^']*'|"[^"]*"|(?<==)\w*) \(((?:--|fitline )[^()]*)\)"""
)


@dataclass(frozen=True)
class Interpretation:
    """The phrases that depend on the kind of model.

    Attributes:
        statements: The kind of model, and its assumptions.
        subject_template: Names what an effect changes, given the target's name.
        share_basis: What a feature's importance is a fraction of.
        causal_caveat: Whether the effects may be read as causal.
        residual_pattern: What the residual plot shows if the model is correct.
    """

    statements: list[str]
    subject_template: str
    share_basis: str
    causal_caveat: str
    residual_pattern: str


def interpret_model(report_data: ReportData) -> Interpretation:
    """Describe the fit of `report_data`."""
    fit = report_data.fit
    target = fit.design.formula.target_column
    quantile = fit.result.loss.quantile
    subject_template = "{} is on average"
    residual_pattern = "random scatter with a mean of zero everywhere."
    if quantile:
        subject_template = f"the {quantile:g} quantile of {{}} is"
        residual_pattern = f"{100 * quantile:g}% of the points below zero everywhere."
    elif fit.result.downweighting:
        subject_template = "{} is typically"
    share_basis = "the variance"
    if quantile or fit.result.downweighting:
        share_basis = "the quantile loss" if quantile else "the robust loss"
    elif fit.design_spec.fixed_effects:
        share_basis = "the variance within groups"
    causal_caveat = (
        "These are marginal effects: associations with the other features held constant. They do not show that "
        f"changing a feature would cause a change in {target}."
    )
    if fit.result.instrumentation:
        causal_caveat = (
            "The instrumented effects are causal only if that assumption holds. The others are associations."
        )
    statements = list(_iter_statements(report_data)) or [f"A least-squares model of the average {target}."]
    return Interpretation(statements, subject_template, share_basis, causal_caveat, residual_pattern)


def _iter_statements(report_data: ReportData) -> Iterator[str]:
    fit = report_data.fit
    result = fit.result
    formula = fit.design.formula
    target = formula.target_column
    if quantile := result.loss.quantile:
        rows = report_data.residual_statistics.sample_diagnostics
        fraction = format_percentage(float((rows.observed < rows.fitted).mean()))
        yield (
            f"A quantile regression: it predicts the value that {100 * quantile:g}% of the {target} values fall below, "
            f"not their average. {fraction} of the plotted training rows are below the line."
        )
    elif result.downweighting:
        yield f"A robust regression: it gives unusual rows less weight, so it describes the typical {target}."
    elif not (result.likelihood or result.instrumentation):
        yield from fit.estimator.describe_result(result)
    if result.penalty:
        yield "A penalized regression: the effects are shrunk toward zero to predict better, and have no intervals."
        yield from _describe_dropped_columns(fit)
    if fixed_effects := fit.design_spec.fixed_effects:
        names = format_phrase_list([factor.name for factor in fixed_effects.factors])
        yield f"A fixed-effects model: each effect compares rows within the same {names}."
    if result.instrumentation:
        endogenous, instruments = (
            format_phrase_list(list(map(format_term, terms))) for terms in (formula.endogenous, formula.instruments)
        )
        yield (
            f"An instrumental-variables model. It assumes that the only path from {instruments} to {target} is through "
            f"{endogenous}. The data cannot confirm that."
        )
    if factors := fit.design_spec.random_effects:
        yield (
            f"A mixed model: each {format_phrase_list([factor.name for factor in factors])} has its own random "
            "deviation, and the effects are those of the population."
        )
    if result.ar_coefficients:
        yield "A regression with autoregressive errors: its intervals allow for the correlation of nearby periods."
    if fit.covariance_estimator.has_sampling_weights:
        yield "A survey regression: the effects describe the sampled population, and their intervals follow the design."


def find_dropped_columns(fit: FittedModel) -> list[str]:
    """Return the input columns whose coefficients a penalty has all set to zero."""
    if not (fit.result.penalty and fit.result.penalty.l1_ratio):
        return []
    formula = fit.design.formula
    terms = zip(formula.terms, fit.design_spec.term_column_indices, strict=True)
    kept_factors = (factor for term, indices in terms if fit.solution.coef[indices].any() for factor in term)
    kept_names = get_input_columns(*kept_factors, *formula.offsets)
    return [name for name in formula.feature_columns if name not in kept_names]


def _describe_dropped_columns(fit: FittedModel) -> Iterator[str]:
    if not (fit.result.penalty and fit.result.penalty.l1_ratio):
        return
    dropped_names = find_dropped_columns(fit)
    kept_names = [name for name in fit.design.formula.feature_columns if name not in dropped_names]
    for label, names in (("Kept", kept_names), ("Dropped", dropped_names)):
        omitted_count = len(names) - _MAX_LISTED_COLUMNS
        listed_names = (
            names if omitted_count <= 0 else [*names[:_MAX_LISTED_COLUMNS], format_count(omitted_count, "other")]
        )
        yield f"{label}: {format_phrase_list(listed_names) if names else 'none'}."


def describe_season(fit: FittedModel, column_name: str) -> str:
    """Describe the seasonal terms of a column, or return "" if it has none."""
    nodes = [node for node in fit.design.variables if node.op == "season" and column_name in get_input_columns(node)]
    if not nodes:
        return ""
    period_names = {days: f"one {name}" for name, days in NAMED_PERIOD_DAYS.items()}
    is_date = fit.design.schemas[column_name].dtype == "date"
    periods = dict.fromkeys(get_fourier_term(node).period for node in nodes)
    lengths = [
        period_names.get(period, f"{format_number(period)} days") if is_date else format_number(period)
        for period in periods
    ]
    has_trend = any(node.op != "season" and column_name in get_input_columns(node) for node in fit.design.variables)
    return (
        f"{fit.design.formula.target_column} follows a season in {column_name}, with a cycle of "
        f"{format_phrase_list(lengths)}{', as well as a trend' if has_trend else ''}."
    )


def format_prose(text: str, *, uses_flags: bool) -> str:
    """Remove a message's backticks and, with `uses_flags`, the Python syntax that a flag follows."""
    text = text.replace("`", "")
    return _PYTHON_AND_FLAG.sub(r"\1", text) if uses_flags else text
