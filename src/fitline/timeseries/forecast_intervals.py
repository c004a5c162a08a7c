"""Prediction intervals of forecasts.

The variance is the sum of that of future innovations and that of the estimated coefficients, each propagated through
the lags. If the residuals are autocorrelated, the interval is also extended in the direction of their forecast.
"""

import math
from collections.abc import Callable

import numpy as np

from fitline.arrays import Floats, divide_or_nan
from fitline.data.batch import Batch
from fitline.design.fitted_rows import FittedRows
from fitline.distributions import compute_t_critical_value
from fitline.errors import warn
from fitline.formula.operations import evaluate_node
from fitline.linalg.ar_whitening import ArProcess
from fitline.linalg.autoregression import MIN_RESIDUAL_COUNT, Autoregression
from fitline.results.fitted_model import FittedModel
from fitline.timeseries.horizon import ForecastGrid
from fitline.timeseries.recursion import ForecastRecursion

_PathFunction = Callable[[Floats], Floats]

_FINITE_DIFFERENCE_STEP = 1e-3  # The fraction of each disturbance that is propagated through the lags.
_MAX_ERROR_COMPONENTS = 48
_MAX_RECENT_ROWS = 20_000
_PRIOR_ROW_COUNT = 2  # The row count at which an entity's own residual variance has a shrinkage weight of 1/2.
_MIN_STANDARD_DEVIATION = 1e-300


def compute_interval_offsets(
    recursion: ForecastRecursion, lagged_rows: Batch, forecasts: Floats, level: float, convert_paths: _PathFunction
) -> tuple[Floats, Floats]:
    """Compute the lower and upper limits minus the forecasts, shape (entity_count, horizon).

    They are on the scale to which `convert_paths` converts paths from the formula's scale.
    """
    if recursion.fit.result.ar_coefficients:
        half_widths = _compute_gls_half_widths(recursion, lagged_rows, level, convert_paths)
        return -half_widths, half_widths
    fit = recursion.fit
    grid = recursion.grid
    time_index = grid.time_index
    observed_rows = fit.evaluate_all_rows(grid.observed_rows)
    residuals = evaluate_node(fit.design.formula.target, grid.observed_rows) - observed_rows.fitted_values
    residuals[~np.isfinite(residuals)] = np.nan
    max_series_length = int(np.diff(time_index.entity_starts, append=len(time_index.period_numbers)).max())
    residual_scales = _estimate_residual_scales(fit, grid, residuals)
    recent_indices = time_index.sorted_row_indices[-_MAX_RECENT_ROWS:]
    autoregression = Autoregression.from_residuals(
        (residuals / residual_scales)[recent_indices],
        time_index.take_last(_MAX_RECENT_ROWS).find_lagged_rows,
        max_series_length,
    )
    if np.isfinite(residuals).sum() < min(2 * MIN_RESIDUAL_COUNT, fit.training_summary.row_count):
        warn("The history is too short to estimate residual autocorrelation, so the intervals may be too narrow.")

    origin_scales = residual_scales[grid.source_rows[:, grid.history_length - 1], None]
    innovation_scales = origin_scales * math.sqrt(autoregression.innovation_variance_ratio)
    # A source row of −1 selects the appended zero.
    latest_residuals = np.nan_to_num(np.append(residuals, 0.0)[grid.source_rows[:, : grid.history_length]])
    recent_rows = observed_rows.with_batch(observed_rows.batch.take_rows(recent_indices))
    disturbances = [
        autoregression.forecast_errors(latest_residuals, grid.horizon),
        innovation_scales * autoregression.compute_impulse_response(grid.horizon),
        *_compute_estimation_errors(fit, grid, lagged_rows, recent_rows, autoregression, max_series_length),
    ]
    perturbed_paths = recursion.simulate_paths(_FINITE_DIFFERENCE_STEP * np.array(disturbances))
    responses = (convert_paths(perturbed_paths) - convert_paths(forecasts)) / _FINITE_DIFFERENCE_STEP
    drift, impulse_response, *estimation_responses = responses
    variances = np.cumsum(impulse_response**2, axis=1) + np.square(estimation_responses).sum(axis=0)
    half_widths = compute_t_critical_value(level, fit.result.df_residual) * np.sqrt(variances)
    lower_offsets = np.minimum.accumulate(drift.clip(max=0) - half_widths, axis=1)
    upper_offsets = np.maximum.accumulate(drift.clip(0) + half_widths, axis=1)
    return lower_offsets, upper_offsets


def _compute_gls_half_widths(
    recursion: ForecastRecursion, lagged_rows: Batch, level: float, convert_paths: _PathFunction
) -> Floats:
    """Add the variances of the future innovations, and of the estimated coefficients."""
    fit = recursion.fit
    grid = recursion.grid
    summary = fit.training_summary
    process = ArProcess.from_coefficients(np.array(fit.result.ar_coefficients))
    autoregression = Autoregression(process.coefficients)
    covariance = fit.get_covariance_or_raise("intervals")
    assert covariance.unscaled is not None
    coordinates = np.nan_to_num(fit.evaluate_all_rows(lagged_rows).orthonormal_coordinates)
    errors = (covariance.scale * np.linalg.cholesky(covariance.unscaled).T @ coordinates).reshape(
        -1, *grid.source_rows.shape
    )
    errors = errors[..., grid.history_length :] - autoregression.forecast_errors(
        errors[..., : grid.history_length], grid.horizon
    )
    innovation_scale = fit.result.sigma * math.sqrt(
        process.innovation_variance * summary.row_count / summary.total_weight
    )
    impulse = np.tile(
        innovation_scale * autoregression.compute_impulse_response(grid.horizon), (1, grid.entity_count, 1)
    )
    paths = recursion.simulate_paths(
        _FINITE_DIFFERENCE_STEP * np.concatenate([np.zeros_like(impulse), impulse, errors])
    )
    paths = convert_paths(paths)
    impulse_response, *estimation_responses = (paths[1:] - paths[0]) / _FINITE_DIFFERENCE_STEP
    # Estimating p coefficients adds about p / n of the innovations' variance (Yamamoto, 1976).
    inflation = 1 + len(process.coefficients) / summary.row_count
    variances = inflation * np.cumsum(impulse_response**2, axis=1) + np.square(estimation_responses).sum(axis=0)
    half_widths: Floats = compute_t_critical_value(level, fit.result.df_residual) * np.sqrt(variances)
    return half_widths


def _estimate_pooled_scale(fit: FittedModel) -> float:
    """Estimate the residual standard deviation of a row with the mean weight."""
    summary = fit.training_summary
    variance_factor = divide_or_nan(summary.row_count, summary.total_weight * fit.result.df_residual)
    return fit.solution.residual_norm * math.sqrt(variance_factor) or _MIN_STANDARD_DEVIATION


def _estimate_residual_scales(fit: FittedModel, grid: ForecastGrid, residuals: Floats) -> Floats:
    """Estimate each row's residual standard deviation. In a panel, each entity's is shrunk toward the pooled one."""
    time_index = grid.time_index
    scales = np.full(len(residuals), max(_estimate_pooled_scale(fit), fit.rounding_error))
    if len(time_index.entity_starts) > 1:
        scaled_residuals = residuals[time_index.row_order] / scales[0]
        square_sums = np.add.reduceat(np.nan_to_num(scaled_residuals) ** 2, time_index.entity_starts)
        residual_counts = np.add.reduceat(np.isfinite(scaled_residuals).astype(np.float64), time_index.entity_starts)
        df_correction = divide_or_nan(fit.training_summary.row_count, fit.result.df_residual)
        variance_ratios = (square_sums * df_correction + _PRIOR_ROW_COUNT) / (residual_counts + _PRIOR_ROW_COUNT)
        entity_sizes = np.diff(time_index.entity_starts, append=len(scaled_residuals))
        scales[time_index.row_order] *= np.repeat(np.sqrt(variance_ratios), entity_sizes)
    return scales


def _compute_estimation_errors(
    fit: FittedModel,
    grid: ForecastGrid,
    lagged_rows: Batch,
    recent_rows: FittedRows,
    autoregression: Autoregression,
    max_series_length: int,
) -> Floats:
    """Decompose the estimation error of the linear predictor into independent components.

    The part that the autoregression already predicts from the latest residuals is subtracted.

    Returns:
        Shape (component_count, entity_count, horizon).
    """
    summary = fit.training_summary
    innovation_scale = _estimate_pooled_scale(fit) * math.sqrt(autoregression.innovation_variance_ratio)
    if fit.solution.basis is None or not fit.result.factorization:
        mean_leverage = divide_or_nan(fit.solution.df_model, summary.row_count)
        return np.full((1, grid.entity_count, grid.horizon), innovation_scale * math.sqrt(mean_leverage))
    rows = fit.evaluate_all_rows(lagged_rows)
    coordinates = np.nan_to_num(rows.orthonormal_coordinates)
    if len(autoregression.coefficients):
        recent_coordinates = recent_rows.orthonormal_coordinates[:, np.isfinite(recent_rows.fitted_values)]
        recent_count = recent_coordinates.shape[1]
        factor = autoregression.compute_covariance_factor(recent_coordinates, min(max_series_length, recent_count))
        coordinates = factor.T @ coordinates * math.sqrt(summary.total_weight / recent_count)
    if len(coordinates) > _MAX_ERROR_COMPONENTS:
        # A random projection preserves the variance in expectation.
        projection = np.random.default_rng(0).choice([-1.0, 1.0], (_MAX_ERROR_COMPONENTS, len(coordinates)))
        coordinates = projection @ coordinates / math.sqrt(_MAX_ERROR_COMPONENTS)
    fixed_effect_component = np.broadcast_to(
        np.sqrt(np.clip(rows.fixed_effect_leverage, 0, None)), lagged_rows.row_count
    )
    mean_weight = summary.mean_weight
    components = np.vstack([coordinates, fixed_effect_component]).reshape(-1, *grid.source_rows.shape)
    components = components * innovation_scale * math.sqrt(mean_weight)
    predicted_part = autoregression.forecast_errors(components[..., : grid.history_length], grid.horizon)
    return np.asarray(components[..., grid.history_length :] - predicted_part)
