"""Statistics of a fitted model, its coefficients and its rows, as R's `lm` defines them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np
import polars as pl

from fitline.arrays import Floats, compute_norms, divide_or_nan
from fitline.covariance.contrast import Contrast, build_reported_contrast, compute_reported_estimates
from fitline.data.batch import Batch
from fitline.data.table import Table
from fitline.design.fitted_rows import FittedRows, build_fitted_rows_request, studentize_residuals
from fitline.distributions import compute_f_p_value
from fitline.errors import FitlineError
from fitline.postestimation.marginal_effects import make_unique_column_name
from fitline.postestimation.random_effects import compute_variance_fractions
from fitline.results.fitted_model import FittedModel
from fitline.text.display import Displayable
from fitline.text.grid import Grid
from fitline.text.numbers import format_number

_RESIDUAL_COLUMNS = ("fitted", "residual", "studentized", "leverage", "cooks_distance")


@dataclass(frozen=True)
class Stats(Displayable):
    """Goodness-of-fit statistics, on the scale of the formula's left side. An undefined statistic is NaN.

    Attributes:
        n: The number of fitted rows, including frequency weights.
        n_dropped: The number of dropped rows.
        df_residual: `n` minus the degrees of freedom of the model.
        r2: The fraction of the variance that is explained. Without an intercept it is uncentered.
        adj_r2: `r2` adjusted for the number of coefficients.
        sigma: The residual standard deviation, for a row of weight 1.
        rmse: The root mean squared residual.
        f: The F statistic of the test that all slopes are zero, with the covariance estimator chosen by `se`.
        f_p_value: The p-value of `f`.
        log_likelihood: The log-likelihood under normal errors.
        aic: The Akaike information criterion, which counts the variance as a parameter, as R does. Lower is better.
        bic: The Bayesian information criterion, with the same parameter count. Lower is better.
        within_r2: The fraction of the variance left by the fixed effects that the terms explain.

    Example:
        >>> round(fl.fit([1, 2, 3, 4, 5], [1, 3, 2, 5, 9]).stats.r2, 2)
        0.81
    """

    n: int = 0
    n_dropped: int = 0
    df_residual: float = math.nan
    r2: float = math.nan
    adj_r2: float = math.nan
    sigma: float = math.nan
    rmse: float = math.nan
    f: float = math.nan
    f_p_value: float = math.nan
    log_likelihood: float = math.nan
    aic: float = math.nan
    bic: float = math.nan
    within_r2: float = math.nan

    def __str__(self) -> str:
        values = {name: value for name, value in vars(self).items() if not math.isnan(value)}
        rows = [
            [name, f"{value:,}" if isinstance(value, int) else format_number(value, 5)]
            for name, value in values.items()
        ]
        return str(Grid(["Statistic", "Value"], rows))


def compute_stats(fit: FittedModel) -> Stats:
    """Compute the goodness-of-fit statistics."""
    summary = fit.training_summary
    if not summary.row_count:
        return Stats()
    df_residual = fit.result.df_residual
    df_total = summary.row_count - 1 if fit.design.formula.has_intercept else summary.row_count
    likelihood = fit.result.likelihood
    unexplained_fraction = _compute_unexplained_fraction(fit)
    adjusted_r2 = math.nan
    if likelihood and df_residual and not fit.result.marginal_likelihood:
        adjusted_r2 = 1 - unexplained_fraction * df_total / df_residual
    f_statistic, f_p_value = _test_all_slopes(fit, unexplained_fraction)
    return Stats(
        n=int(summary.row_count),
        n_dropped=summary.row_summary.dropped_count,
        df_residual=int(df_residual) if float(df_residual).is_integer() else df_residual,
        r2=1 - unexplained_fraction,
        adj_r2=adjusted_r2,
        sigma=fit.result.sigma,
        rmse=_compute_rmse(fit),
        f=f_statistic,
        f_p_value=f_p_value,
        log_likelihood=likelihood.log_likelihood if likelihood else math.nan,
        aic=likelihood.aic if likelihood else math.nan,
        bic=likelihood.bic if likelihood else math.nan,
        within_r2=compute_explained_fraction(fit) if fit.design_spec.fixed_effects else math.nan,
    )


def _compute_rmse(fit: FittedModel) -> float:
    return fit.solution.residual_norm / math.sqrt(fit.training_summary.total_weight)


def _compute_unexplained_fraction(fit: FittedModel) -> float:
    """Compute 1 - R², which is uncentered without an intercept."""
    summary = fit.training_summary
    uncentered_mean = 0.0 if fit.design.formula.has_intercept else summary.means[-1]
    target_rms = math.hypot(summary.standard_deviations[-1], uncentered_mean)
    return float(divide_or_nan(_compute_rmse(fit), target_rms)) ** 2


def compute_explained_fraction(fit: FittedModel) -> float:
    """Compute the within R² for a model with fixed effects, and otherwise R²."""
    if fit.design_spec.random_effects:
        return compute_variance_fractions(fit).marginal_r2
    if fit.design_spec.fixed_effects:
        return 1 - float(divide_or_nan(fit.solution.residual_norm, fit.design_spec.fixed_effects.within_norm)) ** 2
    return 1 - _compute_unexplained_fraction(fit)


def _test_all_slopes(fit: FittedModel, unexplained_fraction: float) -> tuple[float, float]:
    """Return the F statistic and the p-value of the test that all estimated slopes are zero."""
    slope_columns = np.flatnonzero(fit.solution.is_estimated[1:]) + 1
    slope_count = len(slope_columns)
    covariance = fit.covariance
    if not covariance or not slope_count or not covariance.df > 0 or math.isnan(unexplained_fraction):
        return math.nan, math.nan
    if covariance.unscaled is None and fit.result.likelihood and not fit.design_spec.fixed_effects:
        f_statistic = math.inf
        if unexplained_fraction:
            f_statistic = max(0.0, 1 - unexplained_fraction) / slope_count * covariance.df / unexplained_fraction
        return f_statistic, compute_f_p_value(f_statistic, slope_count, covariance.df)
    test = Contrast.from_coefficients(fit.solution, slope_columns).compute_wald_test(covariance)
    return test.f, test.p_value


def get_named_estimates(fit: FittedModel) -> dict[str, float]:
    """Return the coefficients by name, with NaN for an aliased column."""
    estimates = compute_reported_estimates(fit.design_spec, fit.solution).tolist()
    pairs = zip(fit.design_spec.column_names, estimates, strict=True)
    return dict(islice(pairs, fit.design.formula.first_reported_index, None))


def compute_coefficient_table(fit: FittedModel, level: float) -> pl.DataFrame:
    """Tabulate the estimates with their standard errors, t tests, confidence intervals and standardized values."""
    columns = build_reported_contrast(fit.design_spec, fit.solution).compute_inference_columns(fit.covariance, level)
    if fit.covariance and fit.covariance.bootstrap:
        bootstrap = fit.covariance.bootstrap
        lower_margins, upper_margins = bootstrap.interpolate_half_widths(level, fit.covariance.df).T
        columns["p_value"] = bootstrap.p_values
        columns["ci_low"] = columns["estimate"] - lower_margins
        columns["ci_high"] = columns["estimate"] + upper_margins

    column_deviations = fit.training_summary.standard_deviations[:-1]
    target_deviation = fit.training_summary.standard_deviations[-1]
    # The standard deviations describe the design columns, so they do not apply to a coefficient that is reported in
    # another parameterization.
    design_estimates = np.where(columns["estimate"] == fit.solution.coef, fit.solution.coef, np.nan)
    is_rounding_error = fit.is_rounding_error(design_estimates * np.r_[1.0, column_deviations])
    for name in ("statistic", "p_value"):
        columns[name] = np.where(is_rounding_error, np.nan, columns[name])
    if fit.result.active_bounds:
        is_at_bound = np.isin(fit.design_spec.column_names, fit.result.active_bounds)
        for name in columns.keys() - {"estimate"}:
            columns[name] = np.where(is_at_bound, np.nan, columns[name])
    columns["standardized"] = design_estimates * divide_or_nan(np.r_[np.nan, column_deviations], target_deviation)
    if fit.design_spec.random_effects and fit.covariance:
        df = fit.covariance.compute_df(build_reported_contrast(fit.design_spec, fit.solution).directions)
        columns["df"] = np.where(np.isnan(columns["estimate"]), np.nan, df)
    table = pl.DataFrame({"term": fit.design_spec.column_names, **columns})
    return table[fit.design.formula.first_reported_index :]


def iterate_residual_frames(fit: FittedModel, table: Table, *, dfbetas: bool = False) -> Iterator[pl.DataFrame]:
    """Yield an empty frame with the schema, then the residual statistics of each batch, with NaN in dropped rows."""
    if dfbetas and fit.solution.basis is None:
        raise FitlineError("DFBETAS require a model that was fitted without a penalty. Omit `dfbetas`.")
    names = list(_RESIDUAL_COLUMNS)
    if fit.result.downweighting:
        names.append("weight")
    if dfbetas:
        names.extend(f"dfbetas[{name}]" for name in get_named_estimates(fit))
    yield pl.DataFrame(schema=dict.fromkeys(names, pl.Float64))
    yield from table.map_batches(
        build_fitted_rows_request(fit.design_spec), partial(_compute_residual_frame, fit, tuple(names))
    )


def _compute_residual_frame(fit: FittedModel, names: tuple[str, ...], batch: Batch) -> pl.DataFrame:
    """Compute the result columns `names` for one batch. Any names after the residual statistics are DFBETAS."""
    rows = fit.evaluate_rows_with_target(batch)
    sigma = fit.result.sigma
    studentized_residuals = studentize_residuals(rows.compute_standardized_residuals(sigma), fit.result.df_residual)
    columns = [
        rows.design_batch.observed_target - rows.residuals,
        rows.residuals,
        studentized_residuals,
        rows.leverage,
        rows.compute_cooks_distance(sigma),
    ]
    if fit.result.downweighting:
        columns.append(fit.result.loss.compute_weights(rows.pearson_residuals, fit.rounding_error))
    if len(names) > len(columns):
        columns.extend(_compute_dfbetas(fit, rows, studentized_residuals))
    padded_columns = np.full((len(names), batch.row_count), np.nan)
    padded_columns[:, np.searchsorted(batch.row_indices, rows.batch.row_indices)] = columns
    return pl.DataFrame(dict(zip(names, padded_columns, strict=True)))


def _compute_dfbetas(fit: FittedModel, rows: FittedRows, studentized_residuals: Floats) -> Floats:
    """Compute each row's influence on each estimate, in leave-one-out standard errors (Belsley, Kuh and Welsch).

    Returns:
        Shape (coefficient_count, row_count).
    """
    first_index = fit.design.formula.first_reported_index
    directions = build_reported_contrast(fit.design_spec, fit.solution).directions[first_index:]
    unit_directions = divide_or_nan(directions, compute_norms(directions)[:, None])
    weights = 1.0 if rows.design_batch.weights is None else rows.design_batch.weights
    row_influence = studentized_residuals * np.sqrt(divide_or_nan(weights, (1 - rows.leverage).clip(0)))
    dfbetas: Floats = unit_directions @ rows.orthonormal_coordinates * row_influence
    return dfbetas


def compute_covariance_table(fit: FittedModel) -> pl.DataFrame:
    """Tabulate the covariance matrix of the estimates, with NaN where an estimate or standard error is undefined."""
    covariance = fit.get_covariance_or_raise("covariance")
    first_index = fit.design.formula.first_reported_index
    names = fit.design_spec.column_names[first_index:]
    contrast = build_reported_contrast(fit.design_spec, fit.solution)
    scaled = contrast.directions[first_index:] * covariance.scale
    matrix = scaled @ (scaled.T if covariance.unscaled is None else covariance.unscaled @ scaled.T)
    is_undefined = ~np.isfinite(contrast.values + covariance.compute_standard_errors(contrast.directions))[first_index:]
    matrix[is_undefined] = np.nan
    matrix[:, is_undefined] = np.nan
    columns = {make_unique_column_name(name, ["term"]): row for name, row in zip(names, matrix, strict=True)}
    return pl.DataFrame({"term": names, **columns})


def compute_fixed_effects_table(fit: FittedModel) -> pl.DataFrame | None:
    """Tabulate the fixed effect of each level, or return None if the model has no fixed effects.

    The first factor's effects include the intercept. Those of each other factor average zero.
    """
    if fit.design_spec.fixed_effects is None:
        return None
    coefficients = fit.solution.coef
    frames = []
    for index, factor in enumerate(fit.design_spec.fixed_effects.factors):
        intercept = coefficients[0] if index == 0 else 0.0
        frame = factor.keys.select(
            factor=pl.lit(factor.name),
            level=pl.concat_str(pl.all(), separator=":"),
            effect=factor.compute_effects(coefficients) + intercept,
            n=factor.row_counts.astype(np.int64),
        )
        frames.append(frame.sort(factor.keys.get_columns()))
    return pl.concat(frames)
