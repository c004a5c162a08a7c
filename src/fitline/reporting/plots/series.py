"""Time series plots: the fit and forecast, the residual autocorrelation, and rolling-window coefficients."""

import warnings
from typing import Any

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from fitline.arrays import divide_or_nan
from fitline.errors import DataError, FitlineError, FitlineWarning, format_phrase_list
from fitline.reporting.plots.style import (
    BLUE,
    GRAY,
    ORANGE,
    PALETTE,
    RED,
    TEXT_COLOR,
    add_footnote,
    add_legend,
    create_figure,
    create_panel_figure,
    restore_dates,
    set_date_ticks,
)
from fitline.reporting.report_data import ReportData
from fitline.timeseries.forecast import compute_forecast

_MAX_ENTITY_COUNT = 4
_MAX_POINT_COUNT = 2000
_MAX_TERM_COUNT = 8
_MAX_LAG = 36
_MIN_ROWS_PER_LAG = 3
_MIN_HORIZON = 3
_HISTORY_TO_HORIZON_RATIO = 7
_NORMAL_CRITICAL_VALUE = 1.96  # two-sided, at the 5% level
_MAX_STANDARD_ERROR_RATIO = 10


def plot_series(report_data: ReportData) -> Figure:
    """Plot the target and the fitted values over time, with a forecast if it needs no future inputs."""
    series = report_data.series
    formula = report_data.fit.design.formula
    target = formula.target_column
    stops = np.r_[series.entity_starts[1:], len(series.times)]
    lengths = stops - series.entity_starts
    max_length = int(lengths.max())
    entity_indices = np.sort(np.argsort(-lengths, kind="stable")[:_MAX_ENTITY_COUNT])
    labels = [str(series.entities[int(entity)]) if report_data.panel else target for entity in entity_indices]
    figure, panels = create_panel_figure(f"{target} over time", report_data.order or "Row", labels)
    forecasts = _try_forecast(report_data, max_length)
    artists: dict[str, Any] = {}
    for axes, entity, label in zip(panels, entity_indices, labels, strict=True):
        row_range = slice(max(series.entity_starts[entity], stops[entity] - _MAX_POINT_COUNT), stops[entity])
        times = restore_dates(report_data, report_data.order, series.times[row_range])
        observed = formula.transform.inverse(series.observed[row_range])
        fitted = formula.transform.inverse(series.fitted[row_range])
        artists["Actual"] = axes.plot(times, observed, color=BLUE, linewidth=1.2)[0]
        artists["Fitted"] = axes.plot(times, fitted, color=RED, linewidth=1.2, alpha=0.9)[0]
        if forecasts is not None:
            # The columns are the time, the entity of a panel, and finally the prediction and its limits.
            rows = forecasts.filter(forecasts[:, 1].cast(pl.String) == label) if report_data.panel else forecasts
            times = rows[:, 0].to_numpy()
            predictions, lower, upper = rows[:, -3:].to_numpy().T
            artists["Forecast"] = axes.plot(times, predictions, color=TEXT_COLOR, linewidth=1.4)[0]
            band = axes.fill_between(times, lower, upper, color=ORANGE, alpha=0.3, linewidth=0)
            artists[f"{report_data.level_text} prediction interval"] = band
        set_date_ticks(axes, times)
    add_legend(panels[0], list(artists), list(artists.values()), "best")
    add_footnote(figure, _describe_truncation(max_length, len(lengths)))
    return figure


def _describe_truncation(max_length: int, entity_count: int) -> str:
    limits = []
    if max_length > _MAX_POINT_COUNT:
        limits.append(f"the latest {_MAX_POINT_COUNT:,} rows")
    if entity_count > _MAX_ENTITY_COUNT:
        limits.append(f"{_MAX_ENTITY_COUNT} of {entity_count:,} entities")
    return f"Showing {format_phrase_list(limits)}." if limits else ""


def _try_forecast(report_data: ReportData, history_length: int) -> pl.DataFrame | None:
    """Forecast a horizon proportional to the plotted history. Return None if the model or the data do not allow it."""
    timeline_columns = tuple(name for name in (report_data.order, report_data.panel) if name)
    if report_data.fit.design.timeline.column_names != timeline_columns or not report_data.order:
        return None
    horizon = max(_MIN_HORIZON, min(history_length, _MAX_POINT_COUNT) // _HISTORY_TO_HORIZON_RATIO)
    try:
        with warnings.catch_warnings(action="ignore", category=FitlineWarning):
            return compute_forecast(report_data.fit, report_data.required_table, horizon, report_data.level)
    except DataError:
        return None


def plot_autocorrelation(report_data: ReportData) -> Figure:
    """Plot the autocorrelation function of the residuals, within entities, and its 95% band under white noise."""
    series = report_data.series
    lengths = np.diff(series.entity_starts, append=len(series.times))
    entity_codes = np.repeat(np.arange(len(lengths)), lengths)
    residuals = np.nan_to_num(series.observed - series.fitted)
    residuals = residuals / (np.abs(residuals).max() or 1.0)
    max_lag = max(1, min(_MAX_LAG, lengths.max() // _MIN_ROWS_PER_LAG))
    lags = np.arange(1, max_lag + 1)
    cross_products = np.empty(max_lag)
    for lag in lags:
        is_same_entity = entity_codes[lag:] == entity_codes[:-lag]
        cross_products[lag - 1] = (residuals[lag:] * residuals[:-lag]) @ is_same_entity
    figure, axes = create_figure("Autocorrelation of the residuals", "Lag", "Autocorrelation")
    half_width = _NORMAL_CRITICAL_VALUE / np.sqrt(np.count_nonzero(residuals) or 1)
    band = axes.axhspan(-half_width, half_width, color=ORANGE, alpha=0.25, linewidth=0)
    axes.bar(lags, divide_or_nan(cross_products, residuals @ residuals), width=0.5, color=BLUE)
    axes.axhline(0, color=GRAY, linewidth=1)
    axes.locator_params("x", integer=True)
    add_legend(axes, ["95% band under no autocorrelation"], [band], "best")
    return figure


def plot_rolling_coefficients(table: pl.DataFrame) -> Figure:
    """Plot the coefficients in a result of `fl.rolling`. The columns before `n` are the time and the entity."""
    terms = [name.removeprefix("coef[")[:-1] for name in table.columns if name.startswith("coef[")]
    if not terms or "n" not in table.columns:
        raise FitlineError("`table` has no `n` and `coef[...]` columns for rolling windows. Create it with fl.rolling.")
    key_columns = table.columns[: table.columns.index("n")]
    if not key_columns or (len(key_columns) == 1 and table[key_columns[0]].is_duplicated().any()):
        table = table.with_row_index("Row", 1)
        key_columns = ["Row", *key_columns]
    time_column = key_columns[0]
    entity_column = key_columns[1] if len(key_columns) > 1 else None
    table = table.sort(time_column)
    entity_frames = [table] if entity_column is None else table.partition_by(entity_column)
    plotted_frames = entity_frames[: len(PALETTE)]
    figure, panels = create_panel_figure("Rolling-window coefficients", time_column, terms[:_MAX_TERM_COUNT])
    for axes, term in zip(panels, terms, strict=False):
        lines = [
            _draw_coefficient_band(axes, frame, time_column, term, color)
            for frame, color in zip(plotted_frames, PALETTE, strict=False)
        ]
    if entity_column is not None:
        add_legend(panels[0], [str(frame[entity_column][0]) for frame in plotted_frames], lines, "best")
    footnote = "Bands: ±2 standard errors."
    if len(entity_frames) > len(plotted_frames):
        footnote += f" The first {len(plotted_frames)} of {len(entity_frames):,} entities."
    if len(terms) > _MAX_TERM_COUNT:
        footnote += f" The first {_MAX_TERM_COUNT} of {len(terms)} terms."
    add_footnote(figure, footnote)
    return figure


def _draw_coefficient_band(axes: Axes, frame: pl.DataFrame, time_column: str, term: str, color: str) -> Line2D:
    """Draw one entity's coefficient ±2 standard errors, and return the line.

    The first windows can have very large standard errors, so the band is omitted above 10 times their median.
    """
    rows = frame.gather_every(frame.height // _MAX_POINT_COUNT + 1)
    times = rows[time_column].to_numpy()
    estimates = rows[f"coef[{term}]"].to_numpy()
    standard_errors = rows[f"se[{term}]"].to_numpy()
    median_standard_error = np.nanmedian(standard_errors) if np.isfinite(standard_errors).any() else 0.0
    is_drawn = standard_errors <= _MAX_STANDARD_ERROR_RATIO * median_standard_error
    lower = estimates - 2 * standard_errors
    upper = estimates + 2 * standard_errors
    axes.fill_between(times, lower, upper, where=is_drawn, color=color, alpha=0.2, linewidth=0)
    set_date_ticks(axes, times)
    return axes.plot(times, estimates, color=color, linewidth=1.5)[0]
