"""Multi-step forecasts with prediction intervals."""

from collections.abc import Callable

import numpy as np
import polars as pl

from fitline.arrays import Floats
from fitline.data.batch import Batch
from fitline.data.table import Table
from fitline.design.lags import get_max_lag, get_source_columns
from fitline.errors import DataError, FitlineError, format_count, warn
from fitline.formula.operations import evaluate_node
from fitline.formula.parser import is_computed_column, parse_lag
from fitline.formula.transforms import TargetTransform, create_target_transform
from fitline.linalg.ar_whitening import ArProcess
from fitline.linalg.autoregression import MAX_AR_ORDER, Autoregression
from fitline.postestimation.marginal_effects import make_unique_column_name
from fitline.prediction.row_warnings import build_row_notes
from fitline.results.fitted_model import FittedModel
from fitline.timeseries.forecast_intervals import compute_interval_offsets
from fitline.timeseries.horizon import ForecastGrid, convert_to_batch
from fitline.timeseries.recursion import ForecastRecursion


def compute_forecast(fit: FittedModel, history: Table, future: int | Table, level: float) -> pl.DataFrame:
    """Forecast `future` steps, or the rows of the table `future`, with prediction intervals of coverage `level`."""
    design = fit.design
    timeline = design.timeline
    if timeline.time_column is None:
        raise FitlineError("A forecast requires a model with a time column. Fit it with order= (--order).")
    if any("lead(" in name and parse_lag(name) for name in design.schemas):
        raise DataError("A model with lead() needs later periods, so it cannot forecast. Use predict.")
    grid = ForecastGrid.from_history(design, history, future, get_max_lag(design.schemas) + MAX_AR_ORDER)
    key_frame = grid.frame[grid.future_indices.ravel()[grid.requested_indices]].select(timeline.column_names)
    if key_frame[timeline.time_column].has_nulls():
        raise DataError(
            f"Each row counts as one period, so the next values of `{timeline.time_column}` are unknown. "
            "Pass the future rows."
        )
    recursion = ForecastRecursion(fit, grid, convert_to_batch(design, grid.frame))
    target_column = design.formula.target_column
    target_sources, feature_sources = (
        set(get_source_columns(names, lambda _: False))
        for names in ([target_column], filter(parse_lag, design.feature_columns))
    )
    if (
        is_computed_column(target_column)
        and target_sources & feature_sources
        and grid.horizon > 1
        and isinstance(future, int)
    ):
        raise DataError(
            f"A forecast of {target_column} does not determine the columns in it, whose lags are features. "
            "Forecast one step, or store the target as a column and refit."
        )
    if recursion.is_recursive and grid.horizon > 1 and fit.result.loss.quantile not in (None, 0.5):
        raise DataError(
            f"A recursive forecast of quantile {fit.result.loss.quantile} does not estimate that quantile beyond "
            "the first step. Forecast one step, or the median."
        )
    forecasts = recursion.simulate_paths(_forecast_errors(fit, grid)[None])[0]
    lagged_rows = recursion.build_lagged_rows(forecasts)
    _validate_forecasts(fit, grid, lagged_rows, forecasts)
    scales: list[tuple[tuple[str, ...], Callable[[Floats], Floats], TargetTransform]]
    scales = [(("prediction", "pi_low", "pi_high"), np.asarray, design.formula.transform)]
    if recursion.differences:
        level_transform = create_target_transform(recursion.differences[-1].argument)
        scales.append((("level", "level_low", "level_high"), recursion.integrate_paths, level_transform))
    columns = {}
    for names, convert_paths, transform in scales:
        offsets = compute_interval_offsets(recursion, lagged_rows, forecasts, level, convert_paths)
        for name, offset in zip(names, (np.zeros_like(forecasts), *offsets), strict=True):
            columns[name] = transform.inverse((convert_paths(forecasts) + offset).ravel()[grid.requested_indices])
    return key_frame.rename(lambda name: make_unique_column_name(name, columns)).with_columns(**columns)


def _forecast_errors(fit: FittedModel, grid: ForecastGrid) -> Floats:
    """Propagate the last residuals of a model with autoregressive errors, shape (entity_count, horizon)."""
    if not fit.result.ar_coefficients:
        return np.zeros((grid.entity_count, grid.horizon))
    process = ArProcess.from_coefficients(np.array(fit.result.ar_coefficients))
    fitted_values = fit.evaluate_all_rows(grid.observed_rows).fitted_values
    residuals = np.append(evaluate_node(fit.design.formula.target, grid.observed_rows) - fitted_values, np.nan)
    history = residuals[grid.source_rows[:, : grid.history_length]]  # A source row of −1 selects the NaN.
    return Autoregression(process.coefficients).forecast_errors(process.impute_missing(history), grid.horizon)


def _validate_forecasts(fit: FittedModel, grid: ForecastGrid, lagged_rows: Batch, forecasts: Floats) -> None:
    """Raise `DataError` if every requested forecast is NaN, and warn if some are."""
    is_nan = np.isnan(forecasts.ravel()[grid.requested_indices])
    if not is_nan.any():
        return
    entity = grid.requested_indices[is_nan.argmax()] // grid.horizon
    step = int(np.isnan(forecasts[entity]).argmax())
    first_failed_row = lagged_rows.take_rows(grid.future_indices[entity, step : step + 1])
    note = build_row_notes(fit, fit.evaluate_all_rows(first_failed_row))[0]
    cause = (note or "a value is too large").partition(";")[0]
    if "level" in cause:
        recommendation = "Period effects cannot be extrapolated to a new period: use a trend or season() instead."
    else:
        recommendation = (
            "A forecast needs each feature's future values, passed as rows instead of a number of steps, "
            "and a history that contains every lagged period."
        )
    message = f"At step {step + 1}, {cause}. {recommendation}"
    if is_nan.all():
        raise DataError(message)
    warn(f"The forecast is NaN for {format_count(int(is_nan.sum()), 'row')}. {message}")
