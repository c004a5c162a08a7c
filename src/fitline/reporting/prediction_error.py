"""Estimation of a model's out-of-sample prediction error."""

from contextlib import suppress
from dataclasses import dataclass

from fitline.errors import DataError, format_count
from fitline.fitting.pipeline import plan_refit
from fitline.model_selection.cross_validation import compute_held_out_errors
from fitline.options.rows import Folds
from fitline.prediction.metrics import ErrorSums
from fitline.reporting.report_data import ReportData
from fitline.scores import Scores, Validation
from fitline.text.display import Displayable
from fitline.text.numbers import format_approximate

_MIN_FOLD_COUNT = 2
_MAX_RANDOM_FOLD_COUNT = 5
_TIME_SERIES_FOLD_COUNTS = (10, 5, 3, 2)  # Tried in order, since the data may have few periods.


@dataclass(frozen=True)
class Miss(Displayable):
    """The expected prediction error on new rows. It prints as a sentence.

    Attributes:
        target: The name of the target column.
        scores: The held-out scores, in the target's original units. None if there are too few rows to hold any out.
        method: A description of how the rows were held out.

    Example:
        >>> model.expected_miss(houses).method
        'leave-one-out cross-validation on 400 rows'
    """

    target: str
    scores: Scores | None
    method: str

    def __str__(self) -> str:
        if self.scores is None:
            return "There are too few rows to estimate the prediction error on new rows."
        mae = format_approximate(self.scores.mae)
        return f"On new rows, the expected mean absolute error of {self.target} is {mae}, estimated from {self.method}."


def estimate_prediction_error(
    report_data: ReportData, test_errors: ErrorSums | None, validation: Validation | None
) -> Miss:
    """Estimate the prediction error from the first available source.

    The sources are `test_errors`, `validation`, the outer folds of a model search, closed-form leave-one-out
    residuals, and a new k-fold cross-validation.
    """
    fit = report_data.fit
    target_name = fit.design.formula.target_column
    fit.get_training_summary_or_raise("expected prediction error")
    if test_errors:
        return Miss(
            target_name,
            test_errors.compute_scores(fit.result.loss.quantile),
            format_count(test_errors.row_count, "held-out row"),
        )
    if validation and validation.folds.height > 1:
        return Miss(target_name, validation, f"{validation.folds.height}-fold cross-validation")
    search = fit.result.selection
    if search:
        return Miss(target_name, search.scores, f"{len(search.fold_scores)}-fold nested cross-validation")

    has_closed_form = fit.solution.basis and fit.result.likelihood and fit.result.factorization
    if validation or (has_closed_form and not report_data.order):
        return _get_leave_one_out_error(report_data, validation)
    return _estimate_k_fold_error(report_data)


def _get_leave_one_out_error(report_data: ReportData, validation: Validation | None) -> Miss:
    """Use `validation`, which is a leave-one-out result, or else the closed-form leave-one-out residuals."""
    scores: Scores | None = validation
    if not validation:
        leave_one_out_errors = report_data.residual_statistics.leave_one_out_errors
        scores = leave_one_out_errors.compute_scores() if leave_one_out_errors else None

    design = report_data.fit.design
    if design.weighting.count_column:
        method = "leave-one-out cross-validation, holding out each row with its repetitions"
    else:
        row_count = scores.n if scores else 0
        method = f"leave-one-out cross-validation on {format_count(row_count, 'row')}"
    return Miss(design.formula.target_column, scores, method)


def _estimate_k_fold_error(report_data: ReportData) -> Miss:
    fit = report_data.fit
    target_name = fit.design.formula.target_column
    fold_counts: tuple[int, ...]
    if report_data.order:
        fold_counts = _TIME_SERIES_FOLD_COUNTS
    else:
        max_fold_count = min(_MAX_RANDOM_FOLD_COUNT, int(fit.training_summary.row_count) - 1)
        fold_counts = (max(_MIN_FOLD_COUNT, max_fold_count),)

    for fold_count in fold_counts:
        if report_data.order:
            method = "time-series cross-validation (predicting later rows from earlier ones)"
        else:
            method = f"{fold_count}-fold cross-validation"
        with suppress(DataError):
            refit_plan = plan_refit(fit, report_data.required_table)
            errors = compute_held_out_errors(refit_plan, Folds(fold_count, order=report_data.order))
            return Miss(target_name, errors.compute_scores(fit.result.loss.quantile), method)
    return Miss(target_name, None, "")
