"""Scatter plots of the fit, and residual diagnostic plots."""

from typing import Any

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fitline.arrays import Floats, compute_norms
from fitline.covariance.contrast import get_coefficient_directions
from fitline.data.batch import Batch
from fitline.data.memory import MemoryTable
from fitline.data.views import sample_rows
from fitline.design.fitted_rows import FittedRows, build_fitted_rows_request
from fitline.diagnostics.residual_pass import RowDiagnostics
from fitline.distributions import compute_normal_quantiles
from fitline.errors import FitlineError, validate_choice
from fitline.prediction.tables import IntervalRequest
from fitline.reporting.plots.style import (
    GRAY,
    ORANGE,
    RED,
    TEXT_COLOR,
    add_footnote,
    add_legend,
    create_figure,
    draw_scatter,
    format_label,
    restore_dates,
    set_date_ticks,
)
from fitline.reporting.report_data import ReportData
from fitline.reporting.sentences import format_target
from fitline.text.numbers import format_number

_ADDED_VARIABLE_ROW_COUNT = 5000
_RESIDUAL_LABEL = "Standardized residual"
_LINE_POINT_COUNT = 200
_MIN_BIN_COUNT = 3
_MAX_BIN_COUNT = 12
_MIN_ROWS_PER_BIN = 8
_INFLUENCE_LABEL_OFFSETS = ((0, 7), (0, -14), (-28, -3))  # in points; they differ so that labels do not overlap


def plot_fit(report_data: ReportData) -> Figure:
    """Plot the regression line and its intervals for one numeric feature, or else actual against predicted values."""
    design = report_data.fit.design
    points = report_data.plotted_rows
    inverse_transform = design.formula.transform.inverse
    target = design.formula.target_column
    has_one_feature = (
        len(design.feature_columns) == 1 and design.feature_columns == report_data.residual_statistics.input_columns
    )
    if has_one_feature and not report_data.fit.design_spec.level_counts:
        return _plot_regression_line(report_data, design.feature_columns[0], inverse_transform(points.observed))
    figure, axes = create_figure(f"Actual vs. predicted {target}", f"Predicted {target}", f"Actual {target}")
    _draw_rows(figure, report_data, inverse_transform(points.fitted), inverse_transform(points.observed))
    endpoints = inverse_transform(np.array([points.fitted.min(), points.fitted.max()]))
    add_legend(axes, ["Actual = predicted"], axes.plot(endpoints, endpoints, color=RED), "upper left")
    return figure


def _plot_regression_line(report_data: ReportData, feature: str, observed: Floats) -> Figure:
    fit = report_data.fit
    x = report_data.plotted_rows.input_values[0]
    target = fit.design.formula.target_column
    figure, axes = create_figure(f"{target} vs. {feature}", feature, target)
    _draw_rows(figure, report_data, restore_dates(report_data, feature, x), observed)
    grid = np.linspace(x.min(), x.max(), _LINE_POINT_COUNT)
    grid_table = MemoryTable({feature: grid}, fit.design.schemas)
    intervals = pl.concat(IntervalRequest(fit, report_data.level).iterate_frames(grid_table))
    axis_values = restore_dates(report_data, feature, grid)
    predictions = intervals["prediction"]
    artists: dict[str, Any] = {"Fitted line": axes.plot(axis_values, predictions, color=RED, linewidth=2)[0]}
    prediction_label = f"{report_data.level_text} prediction interval"
    if fit.design.weighting.weight_column:
        prediction_label += " (weight 1)"
    for label, prefix, alpha in (
        (f"{report_data.level_text} confidence interval", "ci", 0.45),
        (prediction_label, "pi", 0.15),
    ):
        lower = intervals[f"{prefix}_low"].to_numpy()
        upper = intervals[f"{prefix}_high"]
        if np.isfinite(lower).any():
            artists[label] = axes.fill_between(axis_values, lower, upper, color=ORANGE, alpha=alpha, linewidth=0)
    is_increasing = predictions[-1] > predictions[0]
    add_legend(axes, list(artists), list(artists.values()), "upper left" if is_increasing else "upper right")
    set_date_ticks(axes, axis_values)
    return figure


def plot_residuals(report_data: ReportData) -> Figure:
    """Plot residuals against fitted values. Curvature in the binned means indicates nonlinearity."""
    points = report_data.plotted_rows
    sample = report_data.residual_statistics.sample_diagnostics
    x_label = f"Fitted {format_target(report_data.fit)}"
    figure, axes = create_figure("Residuals vs. fitted values", x_label, "Residual (actual − fitted)")
    _draw_rows(figure, report_data, points.fitted, points.observed - points.fitted)
    axes.axhline(0, color=GRAY, linewidth=1)
    _draw_binned_means(axes, sample.fitted, sample.observed - sample.fitted)
    return figure


def plot_scale_location(report_data: ReportData) -> Figure:
    """Plot residual magnitudes against fitted values. A trend in the binned means indicates heteroscedasticity."""
    points = report_data.plotted_rows
    sample = report_data.residual_statistics.sample_diagnostics
    x_label = f"Fitted {format_target(report_data.fit)}"
    figure, axes = create_figure("Scale-location plot", x_label, "√|standardized residual|")
    _draw_rows(figure, report_data, points.fitted, np.sqrt(np.abs(points.scaled_residuals)))
    _draw_binned_means(axes, sample.fitted, np.sqrt(np.abs(sample.scaled_residuals)))
    return figure


def plot_residuals_in_order(report_data: ReportData) -> Figure:
    """Plot residuals in time or row order. Cycles or runs indicate autocorrelation."""
    times = restore_dates(report_data, report_data.order, report_data.plotted_rows.time)
    figure, axes = create_figure("Residuals vs. order", report_data.order or "Row", _RESIDUAL_LABEL)
    _draw_rows(figure, report_data, times, report_data.plotted_rows.scaled_residuals)
    axes.axhline(0, color=GRAY, linewidth=1)
    set_date_ticks(axes, times)
    return figure


def plot_normal_qq(report_data: ReportData) -> Figure:
    """Draw a quantile-quantile plot, in which normally distributed residuals follow the identity line."""
    probabilities, residuals = _compute_empirical_quantiles(report_data)
    normal_quantiles = compute_normal_quantiles(probabilities)
    figure, axes = create_figure("Normal Q-Q plot of the residuals", "Theoretical normal quantile", _RESIDUAL_LABEL)
    _draw_rows(figure, report_data, normal_quantiles, residuals)
    endpoints = [normal_quantiles.min(), normal_quantiles.max()]
    axes.plot(endpoints, endpoints, color=RED)
    return figure


def _compute_empirical_quantiles(report_data: ReportData) -> tuple[Floats, Floats]:
    """Return the cumulative probabilities and the standardized residuals of the points in a Q-Q plot.

    The random sample provides the center. All of the most extreme residuals are stored, so they have exact ranks.
    """
    statistics = report_data.residual_statistics
    residuals = np.sort(statistics.sample_diagnostics.scaled_residuals)
    probabilities = (np.arange(len(residuals)) + 0.5) / len(residuals)
    if not report_data.is_sampled:
        return probabilities, residuals
    tail_residuals = np.sort(RowDiagnostics.from_row_sets(statistics.outlier_rows).scaled_residuals)
    tail_ranks = np.arange(len(tail_residuals)) + 0.5
    tail_ranks[tail_residuals > 0] += statistics.row_count - len(tail_residuals)
    is_central = np.abs(residuals) < np.abs(tail_residuals).min()
    return np.r_[probabilities[is_central], tail_ranks / statistics.row_count], np.r_[
        residuals[is_central], tail_residuals
    ]


def plot_influence(report_data: ReportData) -> Figure:
    """Plot residuals against leverage, and label the three rows with the largest Cook's distance."""
    if report_data.fit.solution.basis is None:
        raise FitlineError("Leverage is defined only for a fitted model without a penalty. Use kind='residuals'.")
    points = report_data.plotted_rows
    residuals = np.nan_to_num(points.standardized_residuals)
    figure, axes = create_figure("Residuals vs. leverage", "Leverage (how unusual the features are)", _RESIDUAL_LABEL)
    _draw_rows(figure, report_data, points.leverage, residuals)
    axes.axhline(0, color=GRAY, linewidth=1)
    axes.margins(0.1)
    influence_order = np.argsort(-np.nan_to_num(points.cooks_distance))
    for index, offset in zip(influence_order, _INFLUENCE_LABEL_OFFSETS, strict=False):
        point = (points.leverage[index], residuals[index])
        axes.plot(*point, "D", color=RED, markersize=5)
        label = f"row {points.row_numbers[index]:.0f}"
        axes.annotate(label, point, offset, textcoords="offset points", ha="center", fontsize=8.5, color=TEXT_COLOR)
    return figure


def _draw_rows(figure: Figure, report_data: ReportData, x: Any, y: Floats) -> None:
    """Draw one point per row on the figure's axes, with a footnote if the rows are a sample."""
    draw_scatter(figure.axes[0], x, y)
    if report_data.is_sampled:
        add_footnote(
            figure,
            f"A sample of {len(y):,} of {report_data.residual_statistics.row_count:,.0f} rows, "
            "including the most extreme",
        )


def _draw_binned_means(axes: Axes, x: Floats, y: Floats) -> None:
    """Draw a line through the means of equal-frequency bins of `x`, if there are enough rows."""
    bin_count = min(_MAX_BIN_COUNT, len(x) // _MIN_ROWS_PER_BIN)
    if bin_count < _MIN_BIN_COUNT:
        return
    bins = np.array_split(np.argsort(x), bin_count)
    x_means = [x[indices].mean() for indices in bins]
    y_means = [y[indices].mean() for indices in bins]
    lines = axes.plot(x_means, y_means, color=RED, linewidth=2)
    add_legend(axes, ["Binned mean"], lines, "upper right")


def plot_added_variable(report_data: ReportData) -> Figure:
    """Plot the target against one column, each net of the other columns. The line's slope is that coefficient."""
    fit = report_data.fit
    if not fit.result.factorization:
        raise FitlineError("An added-variable plot is undefined with a penalty, instruments or dependent errors.")
    names = fit.design_spec.column_names
    choices = [
        name for name, is_estimated in zip(names[1:], fit.solution.is_estimated[1:], strict=True) if is_estimated
    ]
    name = report_data.column or next(iter(choices), "")
    validate_choice("column", name, choices)
    index = names.index(name)
    direction = get_coefficient_directions(fit.solution)[index]
    norm = compute_norms(direction)

    def residualize_batch(batch: Batch) -> Floats:
        rows = FittedRows.from_complete_cases(batch, fit.design_spec, fit.solution)
        return np.array([direction / norm @ rows.orthonormal_coordinates / norm, rows.residuals])

    table = report_data.required_table
    sample = sample_rows(table, table.count(), _ADDED_VARIABLE_ROW_COUNT)
    x, residuals = np.hstack(list(sample.map_batches(build_fitted_rows_request(fit.design_spec), residualize_batch)))
    slope = fit.solution.coef[index]
    labels = (f"{format_label(label, 30)}, net of the others" for label in (name, format_target(fit)))
    figure, axes = create_figure("Added-variable plot", *labels)
    draw_scatter(axes, x, slope * x + residuals)
    axes.axline((0, 0), slope=slope, color=TEXT_COLOR, linewidth=1.4)
    add_footnote(figure, f"The slope is the coefficient, {format_number(slope)}.")
    return figure
