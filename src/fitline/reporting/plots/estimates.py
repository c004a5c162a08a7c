"""Forest plots of estimates and their confidence intervals."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from fitline.arrays import Floats, divide_or_nan
from fitline.distributions import compute_normal_quantiles
from fitline.errors import FitlineError, validate_choice
from fitline.postestimation.event_study import compute_event_study, compute_pre_trend_test
from fitline.postestimation.random_effects import compute_conditional_modes
from fitline.postestimation.statistics import compute_coefficient_table
from fitline.reporting.plots.style import (
    BLUE,
    GRAY,
    LITERAL_TEXT,
    MAX_ITEM_LABEL_LENGTH,
    TEXT_COLOR,
    add_footnote,
    create_figure,
    format_label,
)
from fitline.reporting.report_data import ReportData
from fitline.reporting.sentences import format_target
from fitline.text.grid import add_direction_marks, truncate_uniquely
from fitline.text.numbers import format_p_value

_MAX_ESTIMATE_COUNT = 20
_MIN_NAMED_GROUP_SIZE = 5
_TICK_CHARACTER_COUNT = 60  # that fit along an axis
_MAX_TARGET_LABEL_LENGTH = 20
# Heights in inches.
_BASE_HEIGHT = 1.5
_ROW_HEIGHT = 0.26
# Widths as fractions of the figure width.
_LABEL_PADDING = 0.05
_CHARACTER_WIDTH = 0.0125


def plot_coefficients(report_data: ReportData) -> Figure:
    """Plot the standardized coefficients, which are comparable across columns with different units."""
    fit = report_data.fit
    standard_deviations = fit.get_training_summary_or_raise("standardized coefficients").standard_deviations
    slopes = compute_coefficient_table(fit, report_data.level)[1 - fit.design.formula.first_reported_index :]
    scale_factors = divide_or_nan(standard_deviations[:-1], standard_deviations[-1])
    values = slopes.select("estimate", "ci_low", "ci_high").to_numpy() * scale_factors[:, None]
    order = [index for index in np.argsort(-np.abs(values[:, 0])).tolist() if np.isfinite(values[index, 0])]
    x_label = f"SDs of {format_label(format_target(fit), _MAX_TARGET_LABEL_LENGTH)} per SD of the column"
    labels = [slopes["term"][index] for index in order]
    return draw_forest_plot(report_data, "Standardized coefficients", x_label, labels, values[order])


def plot_marginal_effects(report_data: ReportData) -> Figure:
    """Plot the average marginal effects in the target's units, for a typical change in each column."""
    effects = report_data.effect_sizes
    target = report_data.fit.design.formula.target_column
    values = np.array([[effect.effect, effect.ci_low, effect.ci_high] for effect in effects])
    labels = [f"{effect.column}: {effect.change_label}" for effect in effects]
    return draw_forest_plot(report_data, f"Marginal effects on {target}", f"Average change in {target}", labels, values)


def plot_importance(report_data: ReportData) -> Figure:
    """Plot the percentage of the target's variance that each input explains."""
    names, fractions = report_data.importance
    percentages = 100 * fractions.to_numpy()
    values = np.column_stack([percentages, np.full((len(names), 2), np.nan)])
    x_label = f"Percent of variance explained in {format_target(report_data.fit)}"
    figure = draw_forest_plot(report_data, "Feature importance", x_label, list(names), values)
    bar_lengths = percentages[:_MAX_ESTIMATE_COUNT]
    figure.axes[0].barh(range(len(bar_lengths)), bar_lengths, height=0.12, color=BLUE)
    return figure


def plot_random_effects(report_data: ReportData) -> Figure:
    """Plot one random column's conditional modes in order, with intervals. `by` and `column` choose it."""
    modes = compute_conditional_modes(report_data.fit)
    if modes is None:
        raise FitlineError("The model has no random effects. Add a term such as (1 | group).")
    for name, parameter_name, value in (("group", "by", report_data.by), ("term", "column", report_data.column)):
        choices = modes[name].unique(maintain_order=True).to_list()
        validate_choice(parameter_name, value or choices[0], choices)
        modes = modes.filter(modes[name] == (value or choices[0]))
    level_count = modes.height
    shown_ranks = np.unique(np.linspace(0, level_count - 1, _MAX_ESTIMATE_COUNT).round().astype(np.intp))
    shown = modes.sort("estimate", descending=True)[shown_ranks]
    half_widths = compute_normal_quantiles((1 + report_data.level) / 2) * shown["std_error"].to_numpy()
    values = shown["estimate"].to_numpy()[:, None] + np.outer(half_widths, [0, -1, 1])
    title = f"Random effects by {modes['group'][0]}"
    if level_count > len(shown_ranks):
        title += f", {len(shown_ranks)} evenly ranked of {level_count:,}"
    # A report is shared, so a small group's identifier is replaced by its rank.
    factor = next(factor for factor in report_data.fit.design_spec.random_effects if factor.name == modes["group"][0])
    is_named = factor.row_counts.min() >= _MIN_NAMED_GROUP_SIZE
    labels = shown["level"].to_list() if is_named else [f"rank {rank + 1:,}" for rank in shown_ranks]
    return draw_forest_plot(report_data, title, f"Deviation of {modes['term'][0]} from the population", labels, values)


def plot_event_study(report_data: ReportData) -> Figure:
    """Plot each period's effect in time order, with the joint test of the periods before the treatment."""
    fit = report_data.fit
    study = compute_event_study(fit, report_data.column)
    inference = study.effects.compute_inference_columns(fit.covariance, report_data.level)
    y_label = f"Effect on {format_label(format_target(fit), _MAX_TARGET_LABEL_LENGTH)}"
    figure, axes = create_figure("Event study", study.column_name, y_label)
    x = np.arange(len(study.periods))
    axes.axhline(0, color=GRAY, linewidth=1)
    axes.axvline(study.reference_index, color=GRAY, linewidth=1, linestyle=":")
    axes.vlines(x, inference["ci_low"], inference["ci_high"], color=BLUE, linewidth=2)
    axes.plot(x, inference["estimate"], "o", color=BLUE)
    ticks = slice(None, None, -(-sum(len(period) + 2 for period in study.periods) // _TICK_CHARACTER_COUNT))
    axes.set_xticks(x[ticks], study.periods[ticks], **LITERAL_TEXT)
    footnote = "The dotted line is the reference period."
    if fit.covariance:
        footnote += f" {report_data.level_text} intervals."
        if study.find_pre_periods().any():
            footnote += f" Pre-periods jointly: p {format_p_value(compute_pre_trend_test(fit, study).p_value)}."
    add_footnote(figure, footnote)
    return figure


def draw_forest_plot(
    report_data: ReportData,
    title: str,
    x_label: str,
    labels: Sequence[str],
    values: Floats,
    *,
    show_zero_line: bool = True,
) -> Figure:
    """Draw one row per label. `values` has the estimate and its lower and upper limits, shape (label_count, 3)."""
    if not labels:
        raise FitlineError("The model has no features, so there is nothing to plot. Add a term.")
    truncated_labels = truncate_uniquely(labels[:_MAX_ESTIMATE_COUNT], MAX_ITEM_LABEL_LENGTH)
    tick_labels = [add_direction_marks(label) for label in truncated_labels]
    estimates, lower, upper = values[:_MAX_ESTIMATE_COUNT].T
    row_count = len(tick_labels)
    height = _BASE_HEIGHT + _ROW_HEIGHT * row_count
    left_margin = _LABEL_PADDING + _CHARACTER_WIDTH * max(map(len, tick_labels))
    figure, axes = create_figure(title, x_label, "", height=height, left_margin=left_margin)
    if show_zero_line:
        axes.axvline(0, color=GRAY, linewidth=1)
    y = np.arange(row_count)
    axes.hlines(y, lower, upper, color=BLUE, linewidth=2)
    axes.plot(estimates, y, "o", color=BLUE)
    axes.set_yticks(y, tick_labels, color=TEXT_COLOR, fontsize=9, **LITERAL_TEXT)
    axes.set_ylim(row_count - 0.4, -0.6)
    notes = []
    if len(labels) > _MAX_ESTIMATE_COUNT:
        notes.append(f"Showing the first {_MAX_ESTIMATE_COUNT} of {len(labels):,}.")
    if np.isfinite(lower).any():
        notes.append(f"Lines are {report_data.level_text} confidence intervals.")
    add_footnote(figure, " ".join(notes))
    return figure
