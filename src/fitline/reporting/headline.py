"""The overview at the top of the report: the most important features, and the model's problems by severity."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from fitline.diagnostics.finding import Verdict
from fitline.errors import FitlineError, format_count, format_phrase_list
from fitline.estimators.losses import SquaredLoss
from fitline.formula.expression import get_input_columns
from fitline.postestimation.marginal_effects import list_effect_inputs
from fitline.prediction.metrics import ErrorSums
from fitline.reporting.effect_sizes import EffectSize
from fitline.reporting.interpretation import describe_season
from fitline.reporting.notes import collect_notes
from fitline.reporting.prediction_error import Miss
from fitline.reporting.report_data import ReportData
from fitline.reporting.results import Checks
from fitline.reporting.sentences import describe_generalization, describe_weak_instruments, has_comparable_test_error
from fitline.results.fitted_model import FittedModel
from fitline.text.numbers import format_r2

_VERDICTS_BY_SEVERITY: tuple[Verdict, ...] = ("fail", "warn", "skipped")
_VERDICT_HEADINGS = {"fail": "Failed {noun}", "warn": "{noun} with a warning", "skipped": "Skipped {noun}"}
_RESIDUAL_DF_TO_WARN = 10
_RESIDUAL_DF_TO_FAIL = 3
_MIN_ROWS_PER_COEFFICIENT = 3
_MAX_WARNING_NOTES = 5


@dataclass(frozen=True)
class RankedFeature:
    """An input column, with all of its terms and levels combined.

    Attributes:
        name: The column name.
        variance_fraction: The fraction of the target's variance that it explains, or NaN if that is undefined.
        main_effect: Its most important effect, or None if every confidence interval includes zero.
        season_text: The description of its seasonal terms, if it has any, which replaces that effect.
    """

    name: str
    variance_fraction: float
    main_effect: EffectSize | None
    season_text: str

    @property
    def has_variance_fraction(self) -> bool:
        """Whether `variance_fraction` is defined."""
        return not math.isnan(self.variance_fraction)


class Issue(NamedTuple):
    """A statement about the model's reliability, and its severity."""

    verdict: Verdict
    text: str


def rank_features(report_data: ReportData) -> list[RankedFeature]:
    """Rank the input columns by explained variance or, if that is undefined for the model, by effect size."""
    columns_by_input = {
        model_input.name: get_input_columns(model_input.node) for model_input in list_effect_inputs(report_data.fit)
    }
    main_effects: dict[str, EffectSize] = {}
    for effect_size in report_data.effect_sizes:
        if effect_size.importance > 0:
            for column_name in columns_by_input[effect_size.column]:
                main_effects.setdefault(column_name, effect_size)
    try:
        fractions = report_data.importance.rows()
    except FitlineError:
        fractions = [(name, math.nan) for name in main_effects]
    return [
        RankedFeature(name, fraction, main_effects.get(name), describe_season(report_data.fit, name))
        for name, fraction in fractions
        if fraction != 0
    ]


def collect_issues(report_data: ReportData, prediction_error: Miss, test_errors: ErrorSums | None) -> list[Issue]:
    """List the model's problems, the most severe first. If there are none, return one "ok" entry."""
    fit = report_data.fit
    training_errors = report_data.residual_statistics.training_errors
    issues = []
    if test_errors and not has_comparable_test_error(training_errors, test_errors):
        issues.append(Issue("warn", describe_generalization(fit, training_errors, test_errors)))
    issues.extend(_find_fit_issues(fit, prediction_error))
    issues.extend(_find_check_issues(report_data.checks))
    if not issues:
        return [Issue("ok", "All assumption checks pass, and the model predicts held-out rows.")]
    return sorted(issues, key=lambda issue: _VERDICTS_BY_SEVERITY.index(issue.verdict))


def has_predictive_power(fit: FittedModel, prediction_error: Miss) -> bool:
    """Return False if the held-out R² is not positive. R² does not apply to quantiles other than the median."""
    if fit.error_summary and not math.isnan(fit.error_summary.loss_r2):
        # Each coefficient removes about 1 / n of the training loss by chance.
        return fit.error_summary.loss_r2 > fit.solution.df_model / fit.training_summary.row_count
    if not prediction_error.scores or fit.result.loss.quantile not in (None, 0.5):
        return True
    return prediction_error.scores.r2 > 0


def _find_fit_issues(fit: FittedModel, prediction_error: Miss) -> Iterator[Issue]:
    estimator_notes = list(fit.estimator.get_notes(fit.result))
    for note in estimator_notes:
        if note.is_warning:
            yield Issue("fail", note.text)

    if prediction_error.scores and not has_predictive_power(fit, prediction_error):
        r2 = format_r2(prediction_error.scores.r2)
        text = f"The model predicts new rows no better than their mean (held-out R² {r2})."
        if not isinstance(fit.result.loss, SquaredLoss):
            text = "By its own loss, the model predicts no better than a constant."
        yield Issue("fail", text)

    sample_size_issue = _find_sample_size_issue(fit, prediction_error)
    if sample_size_issue:
        yield sample_size_issue

    for text in describe_weak_instruments(fit):
        yield Issue("fail", text)

    warning_notes = [note for note in collect_notes(fit) if note.is_warning and note not in estimator_notes]
    for note in warning_notes[:_MAX_WARNING_NOTES]:
        text = note.summary_text or note.text
        yield Issue("warn", text.replace("`", ""))


def _find_sample_size_issue(fit: FittedModel, prediction_error: Miss) -> Issue | None:
    row_count = fit.training_summary.row_count
    model_df = fit.solution.df_model
    residual_df = row_count - model_df
    is_ratio_exempt = bool(fit.result.penalty or fit.design_spec.fixed_effects)
    has_low_row_ratio = row_count < _MIN_ROWS_PER_COEFFICIENT * model_df and not is_ratio_exempt

    sizes = f"{format_count(row_count, 'row')} for {format_count(math.ceil(model_df), 'coefficient')}"
    text = f"With {sizes}, the sample is too small to validate the model."
    if prediction_error.scores is None or residual_df < _RESIDUAL_DF_TO_FAIL:
        return Issue("fail", text)
    if residual_df < _RESIDUAL_DF_TO_WARN or has_low_row_ratio:
        return Issue("warn", text)
    return None


def _find_check_issues(checks: Checks) -> Iterator[Issue]:
    labeled_checks = checks.get_labeled_checks()
    for verdict in _VERDICTS_BY_SEVERITY:
        titles = [labeled.title.lower() for labeled in labeled_checks if labeled.check.verdict == verdict]
        if titles:
            noun = "checks" if len(titles) > 1 else "check"
            heading = _VERDICT_HEADINGS[verdict].format(noun=noun).capitalize()
            yield Issue(verdict, f"{heading}: {format_phrase_list(titles)}.")
