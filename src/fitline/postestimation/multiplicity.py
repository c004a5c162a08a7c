"""Multiple comparison adjustments that control the family-wise error rate of t tests and their intervals."""

import math
from typing import NamedTuple

import numpy as np

from fitline.arrays import Floats, compute_norms
from fitline.covariance.matrix import Covariance
from fitline.distributions import (
    compute_studentized_range_p_values,
    compute_t_critical_value,
    compute_t_p_value,
    compute_t_quantiles,
    find_boundary,
)
from fitline.options.choices import Adjustment

_DF_DECIMALS = 2  # Tests whose degrees of freedom agree to this many decimals share one quadrature.
_BISECTION_STEPS = 36
_DIRECTION_COUNT = 2**14
_NODE_COUNT = 128
_MAX_P_VALUE = 1 - 1e-16  # Keeps log1p(-p) finite.


class AdjustedTests(NamedTuple):
    """Adjusted p-values, and the half-width of the simultaneous intervals in standard errors."""

    p_values: Floats
    critical_values: Floats


def adjust_tests(
    t_statistics: Floats, df: Floats, level: float, method: Adjustment, mean_count: int | None
) -> AdjustedTests:
    """Adjust a family of t tests. Holm's method uses Bonferroni's intervals.

    Args:
        t_statistics: Shape (test_count,). Entries that are not finite do not count toward the family's size.
        df: Degrees of freedom of the t distribution.
        level: Simultaneous confidence level.
        method: "none", "tukey", "holm" or "bonferroni".
        mean_count: The number of means if the family is all their pairs. Otherwise None, and Šidák's method replaces
            Tukey's.
    """
    p_values = compute_t_p_value(t_statistics, df)
    test_count = max(1, int(np.isfinite(t_statistics).sum()))
    if method == "none" or test_count == 1 or not (df > 0).any():
        return AdjustedTests(p_values, _compute_critical_values(level, df))
    if method == "tukey" and mean_count is not None:
        critical_values = np.empty(len(df))
        rounded_df = df.round(_DF_DECIMALS)
        for value in np.unique(rounded_df).tolist():
            is_equal = rounded_df == value
            p_values[is_equal], critical_values[is_equal] = _adjust_by_tukey(
                t_statistics[is_equal], value, level, mean_count
            )
        return AdjustedTests(p_values, critical_values)
    if method == "tukey":
        sidak_p_values = -np.expm1(test_count * np.log1p(-p_values.clip(max=_MAX_P_VALUE)))
        return AdjustedTests(sidak_p_values, _compute_critical_values(level ** (1 / test_count), df))
    adjusted = p_values * test_count
    if method == "holm":
        order = np.argsort(p_values)[:test_count]
        adjusted[order] = np.maximum.accumulate(p_values[order] * np.arange(test_count, 0, -1))
    return AdjustedTests(adjusted.clip(max=1), _compute_critical_values(1 - (1 - level) / test_count, df))


def adjust_by_dunnett(
    t_statistics: Floats, df: Floats, level: float, directions: Floats, covariance: Covariance
) -> AdjustedTests:
    """Use the distribution of the largest |t|, given the correlations of the contrasts with these `directions`.

    A t vector is a radius, whose square is proportional to an F variable, times a direction. The radius is integrated
    exactly, and the direction over a fixed quasi-random sample.
    """
    from scipy import special
    from scipy.stats import qmc

    is_finite = np.isfinite(t_statistics)
    rank = int(is_finite.sum())
    if rank < 2:
        return adjust_tests(t_statistics, df, level, "none", None)
    directions = directions[is_finite] / compute_norms(directions[is_finite])[:, None]
    matrix = (directions if covariance.unscaled is None else directions @ covariance.unscaled) @ directions.T
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    factor = eigenvectors * np.sqrt(eigenvalues.clip(0)) / np.sqrt(matrix.diagonal())[:, None]
    draws = qmc.MultivariateNormalQMC(np.zeros(rank), rng=0).random(_DIRECTION_COUNT)
    maxima = np.abs(draws @ factor.T).max(axis=1) / compute_norms(draws)
    nodes = np.sort(maxima).reshape(_NODE_COUNT, -1).mean(axis=1)

    def compute_p_values(statistics: Floats) -> Floats:
        return np.asarray(special.fdtrc(rank, df[:, None], (statistics[:, None] / nodes) ** 2 / rank).mean(axis=1))

    lower_bounds = _compute_critical_values(level, df)
    upper_bounds = _compute_critical_values(1 - (1 - level) / rank, df)
    boundary = find_boundary(lambda t: compute_p_values(t) > 1 - level, lower_bounds, upper_bounds, _BISECTION_STEPS)
    raw_p_values = compute_t_p_value(t_statistics, df)
    return AdjustedTests(compute_p_values(t_statistics).clip(raw_p_values, rank * raw_p_values), boundary)


def _compute_critical_values(level: float, df: Floats) -> Floats:
    return np.asarray(-compute_t_quantiles((1 - level) / 2, df))


def _adjust_by_tukey(t_statistics: Floats, df: float, level: float, mean_count: int) -> AdjustedTests:
    """Use the studentized range. Its critical value lies between the unadjusted one and a Bonferroni bound."""

    def compute_p_values(statistics: Floats) -> Floats:
        p_values: Floats = compute_studentized_range_p_values(math.sqrt(2) * np.abs(statistics), mean_count, df)
        return p_values

    lower_bound = np.array([_compute_bonferroni_critical_value(level, df, 1)])
    upper_bound = np.array([_compute_bonferroni_critical_value(level, df, mean_count**2)])
    boundary = find_boundary(lambda t: compute_p_values(t) > 1 - level, lower_bound, upper_bound, _BISECTION_STEPS)
    return AdjustedTests(compute_p_values(t_statistics), boundary)


def _compute_bonferroni_critical_value(level: float, df: float, test_count: int) -> float:
    return compute_t_critical_value(1 - (1 - level) / test_count, df)
