"""Confidence intervals for the mean response, and prediction intervals for a new observation."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import numpy as np

from fitline.arrays import Floats, divide_or_nan
from fitline.data.batch import Batch
from fitline.design.fitted_rows import FittedRows
from fitline.design.missing_values import Imputation
from fitline.distributions import compute_normal_quantiles, compute_t_critical_value, compute_t_quantiles
from fitline.errors import DataError
from fitline.results.error_quantiles import ErrorQuantiles
from fitline.results.fitted_model import FittedModel


def compute_intervals(fit: FittedModel, rows: FittedRows, level: float, weight_column: str | None) -> dict[str, Floats]:
    """Compute the predictions with their confidence and prediction intervals, in the target's units.

    `weight_column` holds the precision weight of each new observation.

    Returns:
        The columns `prediction`, `ci_low`, `ci_high`, `pi_low` and `pi_high`, and `mean` for a transformed target.
    """
    precisions = _read_precisions(rows.batch, weight_column)
    if fit.covariance_estimator.has_sampling_weights:
        precisions = np.full(1, fit.training_summary.mean_weight)
    imputation_errors = _compute_imputation_errors(fit, rows)
    with np.errstate(invalid="ignore", over="ignore"):
        standard_errors = _compute_mean_standard_errors(fit, rows)
        df: Floats | float = fit.covariance.df if fit.covariance else np.nan
        if fit.design_spec.random_effects:
            standard_errors, df, upper = _compute_mixed_errors(fit, rows, level, precisions)
            lower = -upper
        elif fit.error_quantiles:
            lower, upper = _compute_quantile_margins(fit.error_quantiles, rows, level, precisions, imputation_errors)
        else:
            upper = _compute_classical_half_widths(fit, level, precisions, standard_errors, imputation_errors)
            lower = -upper
    if rows.alias_deviations.any():  # The mean response is non-estimable in these rows.
        standard_errors = np.where(rows.alias_deviations.any(axis=0) & fit.has_alias_effects, np.nan, standard_errors)
    if imputation_errors is not None:
        standard_errors = np.hypot(standard_errors, imputation_errors)
    half_widths = standard_errors * -compute_t_quantiles((1 - level) / 2, df)

    transform = fit.design.formula.transform
    columns = {
        "prediction": rows.predictions,
        "ci_low": transform.inverse(rows.fitted_values - half_widths),
        "ci_high": transform.inverse(rows.fitted_values + half_widths),
        "pi_low": transform.inverse(rows.fitted_values + lower),
        "pi_high": transform.inverse(rows.fitted_values + upper),
    }
    if fit.has_binary_target:
        columns["pi_low"] = columns["pi_low"].clip(0, 1)
        columns["pi_high"] = columns["pi_high"].clip(0, 1)
    if fit.design.formula.is_transformed:
        variances = _estimate_error_variance(fit) / precisions
        variances = variances + sum(random_rows.compute_variances() for random_rows in rows.random_rows)
        if imputation_errors is not None:
            variances = variances + imputation_errors**2
        columns["mean"] = transform.original_scale_mean(rows.fitted_values, variances)
    return columns


def compute_constant_half_width(fit: FittedModel, level: float) -> float:
    """Compute the half-width of the classical prediction interval, ignoring each row's standard error of the mean."""
    if fit.covariance:
        return fit.result.sigma * compute_t_critical_value(level, fit.result.df_residual)
    return _estimate_prediction_error_sd(fit) * compute_t_critical_value(level, fit.training_summary.row_count - 1)


def _compute_mixed_errors(
    fit: FittedModel, rows: FittedRows, level: float, precisions: Floats
) -> tuple[Floats, Floats, Floats]:
    """Return the standard error of a row's mean within its levels, its df, and the prediction interval's half-width.

    The variance adds the error of the coefficients, net of what the modes absorb, and each grouping's conditional
    variance, which is its whole variance for an unseen level. The df are Welch and Satterthwaite's for that sum.
    """
    covariance = fit.get_covariance_or_raise("intervals")
    directions = np.nan_to_num(
        rows.orthonormal_coordinates - sum(item.compute_sensitivities() for item in rows.random_rows)
    ).T
    components = [np.square(covariance.compute_standard_errors(directions))]
    component_df: list[Floats | float] = [covariance.compute_df(directions)]
    for random_rows in rows.random_rows:
        components.append(random_rows.compute_variances())
        component_df.append(np.where(random_rows.codes < 0, random_rows.factor.keys.height - 1.0, covariance.df))
    variances = np.sum(components, axis=0)
    uncertainties = np.sum(
        [np.square(values) / df for values, df in zip(components, component_df, strict=True)], axis=0
    )
    error_variances = fit.result.sigma**2 / precisions
    total_variances = variances + error_variances
    total_df = np.square(total_variances) / (uncertainties + np.square(error_variances) / covariance.df)
    half_widths = -compute_t_quantiles((1 - level) / 2, total_df) * np.sqrt(total_variances)
    return np.sqrt(variances), np.fmin(divide_or_nan(np.square(variances), uncertainties), covariance.df), half_widths


def _compute_mean_standard_errors(fit: FittedModel, rows: FittedRows) -> Floats:
    """Compute the standard error of each row's linear predictor, which is NaN without a covariance."""
    if not fit.covariance:
        return np.full(rows.batch.row_count, np.nan)
    standard_errors = fit.covariance.compute_fitted_standard_errors(rows.orthonormal_coordinates)
    if fit.design_spec.fixed_effects:
        standard_errors = np.hypot(standard_errors, fit.result.sigma * np.sqrt(rows.fixed_effect_leverage))
    return standard_errors


def _compute_classical_half_widths(
    fit: FittedModel, level: float, precisions: Floats, standard_errors: Floats, imputation_errors: Floats | None
) -> Floats:
    """Compute the t critical value times the standard deviation of each row's prediction error."""
    if fit.covariance:
        sigma = fit.result.sigma
        scale = sigma or 1.0  # Scaling keeps the squares from overflowing.
        deviations = scale * np.sqrt(np.square(standard_errors / scale) + (sigma / scale) ** 2 / precisions)
        df = fit.result.df_residual
    else:
        deviations = np.broadcast_to(_estimate_prediction_error_sd(fit) / np.sqrt(precisions), len(standard_errors))
        df = fit.training_summary.row_count - 1
    if imputation_errors is not None:
        deviations = np.hypot(deviations, imputation_errors)
    half_widths: Floats = deviations * compute_t_critical_value(level, df)
    return half_widths


def _compute_quantile_margins(
    quantiles: ErrorQuantiles, rows: FittedRows, level: float, precisions: Floats, imputation_errors: Floats | None
) -> tuple[Floats, Floats]:
    """Compute the signed distances from the fitted values to the lower and upper prediction limits.

    They are the learned error quantiles, widened for leverage and for imputed values.
    """
    z_score = float(compute_normal_quantiles((1 + level) / 2))
    fitted = rows.fitted_values
    leverage: Floats | float = 0.0
    if quantiles.needs_leverage_adjustment:
        leverage = rows.fixed_effect_leverage
        if rows.solution.basis:
            leverage = leverage + np.einsum("ij,ij->j", rows.orthonormal_coordinates, rows.orthonormal_coordinates)
    inflation = np.sqrt(1 / precisions + leverage)
    lower = quantiles.interpolate_quantile(fitted, -z_score) * inflation
    upper = quantiles.interpolate_quantile(fitted, z_score) * inflation
    if imputation_errors is not None:
        midpoints = (upper + lower) / 2
        half_widths = np.hypot((upper - lower) / 2, z_score * imputation_errors)
        lower = midpoints - half_widths
        upper = midpoints + half_widths
    # The target's floor limits the interval only within the training range of the fitted values.
    min_fitted, max_fitted = quantiles.fitted_range
    is_in_range = (fitted >= max(min_fitted, quantiles.target_lower_bound)) & (fitted <= max_fitted)
    return np.where(is_in_range, np.maximum(lower, quantiles.target_lower_bound - fitted), lower), upper


def _estimate_error_variance(fit: FittedModel) -> float:
    """Estimate the error variance of a row of weight 1, for the mean of a back-transformed target."""
    if fit.result.marginal_likelihood:
        return fit.result.sigma**2
    if fit.covariance:
        return float(np.square(fit.solution.residual_norm) / fit.training_summary.row_count)
    return float(np.square(_estimate_prediction_error_sd(fit)))


def _estimate_prediction_error_sd(fit: FittedModel) -> float:
    """Estimate the standard deviation of a new row's prediction error, for a model without a covariance.

    It is the held-out value if the fit measured one, and otherwise sigma inflated by the mean leverage.
    """
    if not math.isnan(fit.result.held_out_sd):
        return fit.result.held_out_sd
    mean_leverage = divide_or_nan(fit.solution.df_model, fit.training_summary.row_count)
    return fit.result.sigma * math.sqrt(1 + mean_leverage)


def _read_precisions(batch: Batch, weight_column: str | None) -> Floats:
    """Return the precision weights with NaN for zero, shape (row_count,), or a single 1 without `weight_column`."""
    weights = np.ones(1) if weight_column is None else batch.get_numbers(weight_column)
    is_negative = weights < 0
    if is_negative.any():
        location = batch.describe_row(int(is_negative.argmax()))
        raise DataError(f"`{weight_column}` is negative in {location}. Weights must not be negative.")
    return np.where(weights > 0, weights, np.nan)


def _compute_imputation_errors(fit: FittedModel, rows: FittedRows) -> Floats | None:
    """Compute each row's standard error due to imputed values and unseen levels, or None if there are none."""
    imputation = fit.design.imputation
    if imputation is None or not (rows.imputed_masks or rows.unseen_level_masks):
        return None
    variances = sum(_iterate_unseen_level_variances(fit, rows), np.zeros(rows.batch.row_count))
    if rows.imputed_masks:
        variances = variances + _compute_imputed_value_variances(rows, imputation)
    standard_errors: Floats = np.sqrt(variances)
    return standard_errors


def _iterate_unseen_level_variances(fit: FittedModel, rows: FittedRows) -> Iterator[Floats]:
    """Yield the variance that each categorical component adds to each row, shape (row_count,).

    The effect of an unseen level is treated as one more draw from the distribution of the known levels' effects.
    """
    for dummies in rows.design_batch.dummy_groups:
        component_index = dummies.keys[0][0] if dummies.keys else 0
        factors = fit.design.components[component_index].categorical_factors
        unseen_masks = [rows.unseen_level_masks[node] for node in factors if node in rows.unseen_level_masks]
        if not unseen_masks:
            continue
        cells = tuple((component_index, cell) for cell in product(*map(fit.design_spec.get_level_counts, factors)))
        coefficients = fit.solution.linear_predictor.components[0]
        effects = fit.design_spec.build_lookup_table(replace(dummies, keys=cells), coefficients)[:-1]
        effect_variance = effects.var() * (len(cells) + 1) / max(1, len(cells) - 1)
        variances = np.where(np.any(unseen_masks, axis=0), effect_variance, 0.0)
        yield variances if dummies.values is None else variances * dummies.values[0] ** 2


def _compute_imputed_value_variances(rows: FittedRows, imputation: Imputation) -> Floats:
    """Compute the variance that imputed values add to each row's prediction, shape (row_count,).

    With one missing value in a row it follows from that value's imputation error. With several, each is imputed
    without the others, so the columns' full covariance applies if it gives more.
    """
    slopes = np.zeros((len(rows.imputed_masks), rows.batch.row_count))  # per standard deviation of the column
    for column_slopes, (column_index, is_imputed) in zip(slopes, rows.imputed_masks.items(), strict=True):
        batch = rows.batch.take_rows(is_imputed)
        name = imputation.column_names[column_index]
        deviation = imputation.standard_deviations[column_index]
        minimum = imputation.minimums[column_index]
        maximum = imputation.maximums[column_index]
        low = (batch.get_numbers(name) - deviation).clip(minimum, maximum)
        high = (batch.get_numbers(name) + deviation).clip(minimum, maximum)
        fitted_low = rows.with_batch(batch.with_columns({name: low})).fitted_values
        fitted_high = rows.with_batch(batch.with_columns({name: high})).fitted_values
        distances = np.where(high > low, high - low, np.inf)
        column_slopes[is_imputed] = np.nan_to_num((fitted_high - fitted_low) / distances) * deviation

    indices = list(rows.imputed_masks)
    conditional_variances = np.square(slopes * imputation.relative_errors[indices, None]).sum(axis=0)
    marginal_variances = np.einsum("ij,ij->j", imputation.correlations[np.ix_(indices, indices)] @ slopes, slopes)
    has_several_imputed = sum(rows.imputed_masks.values()) > 1
    larger_variances = np.maximum(conditional_variances, marginal_variances)
    variances: Floats = np.where(has_several_imputed, larger_variances, conditional_variances)
    return variances
