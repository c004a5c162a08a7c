"""Variance components, conditional modes and explained variance of a mixed model."""

from itertools import combinations
from typing import NamedTuple

import numpy as np
import polars as pl

from fitline.data.categorical import categorize_numbers
from fitline.data.schema import ColumnSchema
from fitline.design.random_effects import list_term_slices
from fitline.design.random_rows import list_column_names
from fitline.results.fitted_model import FittedModel


class VarianceFractions(NamedTuple):
    """The R² of the fixed and of all effects (Nakagawa and Schielzeth, 2013; Johnson, 2014), and the ICC."""

    marginal_r2: float
    conditional_r2: float
    intraclass_correlation: float


def compute_variance_fractions(fit: FittedModel) -> VarianceFractions:
    """Split the variance of an average training row."""
    summary = fit.training_summary
    centered_fitted = fit.solution.compute_gram_factor(center=True)[:, 1:] @ fit.solution.coef[1:]
    fixed_variance = (
        float(centered_fitted @ centered_fitted) / summary.total_weight * summary.row_count / (summary.row_count - 1)
    )
    random_variance = sum(factor.mean_variance for factor in fit.design_spec.random_effects)
    residual_variance = fit.result.sigma**2 * summary.row_count / summary.total_weight
    total = fixed_variance + random_variance + residual_variance
    return VarianceFractions(
        fixed_variance / total, 1 - residual_variance / total, random_variance / (random_variance + residual_variance)
    )


def compute_variance_components(fit: FittedModel) -> pl.DataFrame | None:
    """List each free variance and covariance, and the residual variance. `other_term` is null for a variance."""
    if not fit.design_spec.random_effects:
        return None
    rows: list[tuple[str, str | None, str | None, float]] = []
    for factor in fit.design_spec.random_effects:
        names = list_column_names(fit.design, factor.terms)
        covariance = factor.coefficient_matrix @ factor.covariance @ factor.coefficient_matrix.T
        for block in list_term_slices(factor.terms):
            indices = range(block.start, block.stop)
            rows += [(factor.name, names[index], None, covariance[index, index]) for index in indices]
            rows += [
                (factor.name, names[left], names[right], covariance[left, right])
                for left, right in combinations(indices, 2)
            ]
    rows.append(("Residual", None, None, fit.result.sigma**2))
    schema = {"group": pl.String, "term": pl.String, "other_term": pl.String, "covariance": pl.Float64}
    return pl.DataFrame(rows, schema=schema, orient="row")


def compute_conditional_modes(fit: FittedModel) -> pl.DataFrame | None:
    """List each level's effect for each random column, with its standard error given the fixed coefficients."""
    frames = []
    for factor in fit.design_spec.random_effects:
        names = list_column_names(fit.design, factor.terms)
        matrix = factor.coefficient_matrix
        variances = np.einsum("ia,abl,ib->li", matrix, factor.mode_covariances, matrix)
        labels = [format_key_labels(column, fit.design.schemas[column.name]) for column in factor.keys]
        levels = pl.DataFrame(labels).select(pl.concat_str(pl.all(), separator=":")).to_series()
        frame = pl.DataFrame(
            {
                "level": levels[np.repeat(np.arange(len(levels)), len(names))],
                "term": pl.Series(names)[np.tile(np.arange(len(names)), len(levels))],
                "estimate": (matrix @ factor.modes).T.ravel(),
                "std_error": np.sqrt(variances.clip(0)).ravel(),
            }
        )
        frames.append(frame.select(pl.lit(factor.name).alias("group"), pl.all()))
    return pl.concat(frames) if frames else None


def format_key_labels(keys: pl.Series, schema: ColumnSchema) -> pl.Series:
    """Format the keys of a grouping column as `C()` would label its levels."""
    if keys.dtype == pl.String or (schema.dtype == "number" and keys.dtype.is_integer()):
        return keys.cast(pl.String)
    return categorize_numbers(keys.to_numpy(), schema).to_series().alias(keys.name)
