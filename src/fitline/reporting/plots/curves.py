"""Prediction curves and estimated marginal means for one input, optionally grouped by a second input."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fitline.arrays import Floats
from fitline.covariance.contrast import is_estimable
from fitline.data.batch import ColumnValues
from fitline.errors import FitlineError, format_name_list
from fitline.formula.expression import Node
from fitline.postestimation.marginal_effects import EffectInput, find_effect_input, list_effect_inputs
from fitline.postestimation.marginal_means import ReferenceGrid
from fitline.reporting.plots.estimates import draw_forest_plot
from fitline.reporting.plots.style import (
    LITERAL_TEXT,
    PALETTE,
    add_footnote,
    add_legend,
    create_figure,
    draw_scatter,
    format_label,
    restore_dates,
    set_date_ticks,
)
from fitline.reporting.report_data import ReportData
from fitline.results.fitted_model import FittedModel
from fitline.text.numbers import format_number

_CURVE_POINT_COUNT = 100
_GROUP_SPACING = 0.06  # the horizontal offset between groups, as a fraction of the distance between levels
_TOTAL_TICK_LABEL_LENGTH = 60
_MIN_TICK_LABEL_LENGTH = 4


def plot_prediction_curve(report_data: ReportData) -> Figure:
    """Plot the prediction and its confidence band along a numeric input: with partial residuals, or by group."""
    fit = report_data.fit
    grid = ReferenceGrid.from_table(fit, report_data.required_table)
    focal_input = _select_focal_input(report_data, is_numeric=True)
    groups = _get_group_values(report_data, grid)
    target = fit.design.formula.target_column
    sampled_values = grid.sampled_values[focal_input.node]
    x = np.linspace(sampled_values.min(), sampled_values.max(), _CURVE_POINT_COUNT)
    figure, axes = create_figure(f"Predicted {target} vs. {focal_input.name}", focal_input.name, target)
    design_shift = _compute_design_shift(fit, grid)
    axis_values = restore_dates(report_data, focal_input.node.name, x)
    colors = PALETTE[1:] if len(groups) == 1 else PALETTE  # the first color is that of the partial residuals
    lines = []
    for group_values, color in zip(groups.values(), colors, strict=False):
        input_values = {focal_input.node: x} | _repeat_values(group_values, _CURVE_POINT_COUNT)
        design_matrix, offset = grid.build_design_rows(input_values, _CURVE_POINT_COUNT)
        predictions = grid.estimate_means(design_matrix + design_shift, offset, report_data.level)
        axes.fill_between(
            axis_values, predictions["ci_low"], predictions["ci_high"], color=color, alpha=0.2, linewidth=0
        )
        lines += axes.plot(axis_values, predictions["mean"], color=color, linewidth=2, zorder=3)
    footnote = f"Other inputs are at their means. Band: {report_data.level_text} confidence interval."
    if report_data.by:
        add_legend(axes, list(groups), lines, "best")
    elif focal_input.name in report_data.residual_statistics.input_columns:
        _draw_partial_residuals(axes, report_data, grid, focal_input, design_shift)
        footnote += " Points: partial residuals."
    set_date_ticks(axes, axis_values)
    add_footnote(figure, footnote)
    return figure


def _compute_design_shift(fit: FittedModel, grid: ReferenceGrid) -> Floats | float:
    """Compute the shift of the design rows that makes the reference point estimable, shape (parameter_count,), or 0.

    Nested factors cannot be balanced, so their levels are weighted by their observed frequencies.
    """
    reference_row: Floats = grid.build_design_rows({}, 1)[0]
    if is_estimable(fit.result, reference_row)[0]:
        return 0.0
    shift: Floats = np.r_[1.0, fit.training_summary.means[:-1]] - reference_row
    return shift


def _draw_partial_residuals(
    axes: Axes, report_data: ReportData, grid: ReferenceGrid, focal_input: EffectInput, design_shift: Floats | float
) -> None:
    """Draw each row's residual plus the curve's value at that row's input."""
    fit = report_data.fit
    points = report_data.plotted_rows
    x = points.input_values[report_data.residual_statistics.input_columns.index(focal_input.name)]
    design_matrix, offset = grid.build_design_rows({focal_input.node: x}, len(x))
    partial_residuals = (design_matrix + design_shift) @ fit.solution.coef + offset + points.observed - points.fitted
    y = fit.design.formula.transform.inverse(partial_residuals)
    draw_scatter(axes, restore_dates(report_data, focal_input.name, x), y)


def plot_marginal_means(report_data: ReportData) -> Figure:
    """Plot the estimated marginal mean and confidence interval of each level, with one line per group of `by`."""
    grid = ReferenceGrid.from_table(report_data.fit, report_data.required_table)
    focal_input = _select_focal_input(report_data, is_numeric=False)
    labels, level_values = grid.choose_settings(focal_input)
    groups = _get_group_values(report_data, grid)
    target = report_data.fit.design.formula.target_column
    level_names = [str(label) for label in labels]
    level_count = len(level_names)
    group_estimates = []
    for group_values in groups.values():
        input_values = {focal_input.node: level_values} | _repeat_values(group_values, level_count)
        design_matrix, offset = grid.build_design_rows(input_values, level_count)
        means = grid.estimate_means(design_matrix, offset, report_data.level)
        group_estimates.append(np.array([means["mean"], means["ci_low"], means["ci_high"]]))
    title = f"Mean {target} by {focal_input.name}"
    if not report_data.by:
        return draw_forest_plot(report_data, title, target, level_names, group_estimates[0].T, show_zero_line=False)
    figure, axes = create_figure(f"{title} and {report_data.by}", focal_input.name, target)
    lines = []
    for index, (mean, lower, upper) in enumerate(group_estimates):
        x = np.arange(level_count) + _GROUP_SPACING * (index - (len(groups) - 1) / 2)
        axes.vlines(x, lower, upper, color=PALETTE[index])
        lines += axes.plot(x, mean, "o-", color=PALETTE[index])
    max_label_length = max(_MIN_TICK_LABEL_LENGTH, _TOTAL_TICK_LABEL_LENGTH // level_count)
    axes.set_xticks(range(level_count), [format_label(name, max_label_length) for name in level_names], **LITERAL_TEXT)
    add_legend(axes, list(groups), lines, "best")
    add_footnote(figure, f"Vertical lines are {report_data.level_text} confidence intervals.")
    return figure


def _select_focal_input(report_data: ReportData, *, is_numeric: bool) -> EffectInput:
    """Return the input that `column` names, or else the only candidate. Inputs of the requested type are preferred."""
    if report_data.column is not None:
        focal_input = find_effect_input(report_data.fit, report_data.column)
    else:
        inputs = [
            model_input for model_input in list_effect_inputs(report_data.fit) if model_input.name != report_data.by
        ]
        candidates = [model_input for model_input in inputs if bool(model_input.levels) != is_numeric] or inputs
        if len(candidates) != 1:
            names = format_name_list(candidate.name for candidate in candidates)
            raise FitlineError(f"Specify the input to plot with column= (--column): {names}.")
        focal_input = candidates[0]
    if is_numeric and focal_input.levels:
        raise FitlineError(
            f"`{focal_input.name}` is categorical, and kind='curve' needs a numeric input. Use kind='means'."
        )
    return focal_input


def _get_group_values(report_data: ReportData, grid: ReferenceGrid) -> dict[str, dict[Node, ColumnValues]]:
    """Map each group's legend label to its value of the input `by`, shape (1,). Without `by`, there is one group."""
    if report_data.by is None:
        return {"": {}}
    group_input = find_effect_input(report_data.fit, report_data.by)
    labels, values = grid.choose_settings(group_input)
    if len(labels) > len(PALETTE):
        raise FitlineError(f"`{group_input.name}` has {len(labels)} levels, but `by` supports at most {len(PALETTE)}.")
    groups: dict[str, dict[Node, ColumnValues]] = {}
    for index, label in enumerate(labels):
        name = label if isinstance(label, str) else f"{group_input.name} {format_number(label, 3)}"
        groups[name] = {group_input.node: values[index : index + 1]}
    return groups


def _repeat_values(input_values: dict[Node, ColumnValues], row_count: int) -> dict[Node, ColumnValues]:
    """Repeat the single value of each input `row_count` times."""
    return {node: values[np.zeros(row_count, dtype=np.intp)] for node, values in input_values.items()}
