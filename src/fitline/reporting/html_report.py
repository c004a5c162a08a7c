"""The self-contained HTML report, written for readers without statistical training."""

import base64
import math
import warnings
from dataclasses import replace
from functools import partial

import polars as pl

from fitline.diagnostics.residual_pass import RowDiagnostics
from fitline.errors import FitlineWarning, format_count
from fitline.postestimation.anova import compute_anova_table
from fitline.postestimation.statistics import compute_coefficient_table
from fitline.prediction.metrics import ErrorSums
from fitline.reporting import plots
from fitline.reporting.effect_sizes import EffectSize
from fitline.reporting.headline import collect_issues, has_predictive_power, rank_features
from fitline.reporting.interpretation import format_prose, interpret_model
from fitline.reporting.mixed_text import build_variance_grid
from fitline.reporting.notes import collect_notes
from fitline.reporting.prediction_error import Miss, estimate_prediction_error
from fitline.reporting.recommendations import CommandFormatter, format_python_command
from fitline.reporting.report_data import ReportData
from fitline.reporting.sentences import describe_estimation
from fitline.reporting.summary import Summary, build_coefficient_grid, build_selection_grid
from fitline.reporting.what_if import encode_what_if_model
from fitline.results.fitted_model import FittedModel
from fitline.scores import Validation, build_scores_grid
from fitline.text.grid import Grid
from fitline.text.numbers import format_approximate, format_number, format_p_value
from fitline.text.pages import render_template

# These limits bound the file size.
_MAX_TABLE_ROWS = 400
_MAX_NOTE_COUNT = 50
_MAX_NOTE_LENGTH = 3000

_MAX_DISPLAYED_FEATURES = 12
_MAX_INFLUENTIAL_ROWS = 5
_SCIENTIFIC_NOTATION_THRESHOLD = 1e7


def render_report(
    report_data: ReportData,
    test_errors: ErrorSums | None,
    validation: Validation | None,
    command: str | CommandFormatter | None,
) -> str:
    """Render the report to an HTML string.

    Args:
        report_data: The model and its training data.
        test_errors: The prediction errors on a test set, if there is one.
        validation: Cross-validation results, if there are any.
        command: The command that reproduces the model, or a function that formats it and each recommendation.
            The default is the Python call.
    """
    fit = report_data.fit
    fit.get_training_summary_or_raise("report")
    prediction_error = estimate_prediction_error(report_data, test_errors, validation)
    features = rank_features(report_data)
    format_command: CommandFormatter = command if callable(command) else partial(format_python_command, fit)
    search = fit.result.selection
    return render_template(
        "report.html",
        target=fit.design.formula.target_column,
        summary=Summary.from_fit(fit),
        interpretation=interpret_model(report_data),
        level_text=report_data.level_text,
        prose=partial(format_prose, uses_flags=command is not None),
        is_quantile=bool(fit.result.loss.quantile),
        prediction_error=prediction_error,
        has_predictive_power=has_predictive_power(fit, prediction_error),
        features=features[:_MAX_DISPLAYED_FEATURES],
        feature_count=len(features),
        issues=collect_issues(report_data, prediction_error, test_errors),
        training_details=_describe_training(fit, test_errors),
        scores_grid=_build_accuracy_grid(report_data, prediction_error),
        what_if=encode_what_if_model(report_data, [feature.name for feature in features]),
        checks=report_data.checks,
        plot_kind_by_check=_get_plot_kind_by_check(report_data),
        images={kind: _render_plot_uri(report_data, kind) for kind in _select_plot_kinds(report_data)},
        influence_grid=_build_influence_grid(report_data),
        notes=_get_note_texts(fit),
        result_grids=_build_result_grids(report_data),
        selection_grid=build_selection_grid(search).head(_MAX_TABLE_ROWS) if search else None,
        format_command=format_command,
        command=command if isinstance(command, str) else format_command(None),
    )


def _describe_training(fit: FittedModel, test_errors: ErrorSums | None) -> list[str]:
    sentences = list(describe_estimation(fit))
    if test_errors:
        training_size = format_count(fit.training_summary.row_count, "row")
        test_size = format_count(test_errors.row_count, "held-out row")
        sentences.append(f"The model was fitted to {training_size} and tested on {test_size}.")
    return sentences


def _get_note_texts(fit: FittedModel) -> list[str]:
    notes = collect_notes(fit)[:_MAX_NOTE_COUNT]
    return [note.text if len(note.text) < _MAX_NOTE_LENGTH else note.summary_text for note in notes]


def _get_plot_kind_by_check(report_data: ReportData) -> dict[str, str]:
    """Map the title of each check that has a diagnostic plot to the kind of that plot."""
    return {
        "Linearity": "residuals",
        "Constant variance": "scale",
        "Independence": "autocorrelation" if report_data.order else "order",
        "Normality": "qq",
    }


def _select_plot_kinds(report_data: ReportData) -> list[str]:
    fit = report_data.fit
    kinds = ["fit", "residuals", "scale", "qq"]
    if report_data.order:
        kinds += ["autocorrelation", "series"]
    else:
        kinds.append("order")
    if fit.result.factorization:
        kinds.append("influence")
    if fit.design_spec.random_effects:
        kinds.append("random_effects")
    if fit.result.descent:
        kinds.append("cost")
        if fit.solution.is_estimated.sum() > 1:
            kinds.append("contour")
    if fit.result.regularization and fit.result.regularization.path:
        kinds.append("path")
    if fit.result.loss.quantile:
        kinds.append("quantiles")
    return kinds


def _render_plot_uri(report_data: ReportData, kind: str) -> str:
    """Render a plot as a data URI. In an `img` element, SVG content cannot run scripts or affect the page."""
    svg = plots.render_themed_svg(plots.draw_plot(report_data, kind))
    return "data:image/svg+xml;base64," + base64.b64encode(svg.encode()).decode()


def _build_accuracy_grid(report_data: ReportData, prediction_error: Miss) -> Grid:
    quantile = report_data.fit.result.loss.quantile
    scores_by_label = {"training": report_data.residual_statistics.training_errors.compute_scores(quantile)}
    if prediction_error.scores:
        scores_by_label["held out"] = prediction_error.scores
    if any(scores.quantile_loss is None for scores in scores_by_label.values()):
        scores_by_label = {label: replace(scores, quantile_loss=None) for label, scores in scores_by_label.items()}

    return build_scores_grid(scores_by_label, include_cost=False)


def _build_influence_grid(report_data: ReportData) -> Grid:
    """Tabulate the rows with the largest Cook's distance, in the target's original units."""
    diagnostics = RowDiagnostics.from_row_sets(report_data.residual_statistics.influential_rows)
    inverse_transform = report_data.fit.design.formula.transform.inverse
    frame = pl.DataFrame(
        {
            "Row": diagnostics.row_numbers.astype(int),
            "Actual": inverse_transform(diagnostics.observed),
            "Predicted": inverse_transform(diagnostics.fitted),
            "Leverage": diagnostics.leverage,
            "Cook's distance": diagnostics.cooks_distance,
        }
    )
    sorted_frame = frame.drop_nans().sort("Cook's distance", descending=True)
    return Grid.from_frame(sorted_frame.head(_MAX_INFLUENTIAL_ROWS), 3)


def _build_result_grids(report_data: ReportData) -> dict[str, Grid]:
    """Return the tables for the end of the report, by title."""
    fit = report_data.fit
    coefficients = compute_coefficient_table(fit, report_data.level)
    grids = {
        "Coefficients": build_coefficient_grid(
            coefficients, has_standard_errors=bool(fit.covariance), level=report_data.level
        )
    }
    if variance_grid := build_variance_grid(fit):
        grids["Variance components"] = variance_grid
    if report_data.effect_sizes:
        grids["Average marginal effects"] = _build_effects_grid(report_data.effect_sizes, report_data.level_text)
    if fit.covariance and 1 < len(fit.design.formula.terms) <= _MAX_TABLE_ROWS:
        grids["Analysis of variance (type II)"] = _build_anova_grid(fit)
    return {title: grid.head(_MAX_TABLE_ROWS) for title, grid in grids.items()}


def _build_effects_grid(effect_sizes: list[EffectSize], level_text: str) -> Grid:
    rows = []
    for effect_size in effect_sizes:
        values = (effect_size.effect, effect_size.ci_low, effect_size.ci_high)
        rows.append([effect_size.column, effect_size.change_label, *map(format_approximate, values)])
    return Grid(["Column", "Change", "Effect", f"{level_text} low", f"{level_text} high"], rows)


def _build_anova_grid(fit: FittedModel) -> Grid:
    # The table itself shows which terms are untestable, so the warning would be redundant.
    with warnings.catch_warnings(action="ignore", category=FitlineWarning):
        anova_rows = compute_anova_table(fit, residual=True).select("term", "df", "sum_sq", "f", "p_value").rows()
    rows = [
        [term, str(df), _format_sum_of_squares(sum_of_squares), format_number(f_statistic), format_p_value(p_value)]
        for term, df, sum_of_squares, f_statistic, p_value in anova_rows
    ]
    return Grid(["Term", "df", "Sum of squares", "F", "p-value"], rows)


def _format_sum_of_squares(value: float) -> str:
    if value < _SCIENTIFIC_NOTATION_THRESHOLD or math.isnan(value):
        return format_number(value)
    return f"{value:.3e}"
