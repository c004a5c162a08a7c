"""Tail probabilities and quantiles. SciPy is imported on first use, because the import takes longer than most fits."""

from collections.abc import Callable
from typing import Any

import numpy as np

# Quadrature grids of the studentized range, in standard normal units.
_SCALE_GRID_LIMIT = 8
_SCALE_NODE_COUNT = 65
_LOW_DF_SCALE_NODE_COUNT = 161
_LOW_DF_THRESHOLD = 10
_MAXIMUM_GRID_LIMITS = (-8, 14)
_MAXIMUM_NODE_COUNT = 133


def _import_scipy_special() -> Any:
    import scipy.special

    return scipy.special


def compute_t_p_value(statistic: Any, df: Any) -> Any:
    """Compute the two-sided p-value of Student's t distribution, elementwise."""
    return 2 * _import_scipy_special().stdtr(df, -np.abs(statistic))


def compute_t_critical_value(level: float, df: float) -> float:
    """Compute the half-width, in standard errors, of a two-sided interval at confidence `level`; NaN unless df > 0."""
    if not df > 0:
        return np.nan
    return float(-_import_scipy_special().stdtrit(df, (1 - level) / 2))


def compute_f_p_value(statistic: float, df: float, df_residual: float) -> float:
    """Compute the upper tail probability of the F distribution."""
    return float(_import_scipy_special().fdtrc(df, df_residual, statistic))


def compute_chi2_p_value(statistic: float, df: float) -> float:
    """Compute the upper tail probability of the χ² distribution."""
    return float(_import_scipy_special().chdtrc(df, statistic))


def compute_normal_p_value(statistic: float) -> float:
    """Compute the two-sided p-value of the standard normal distribution."""
    return float(2 * _import_scipy_special().ndtr(-abs(statistic)))


def compute_normal_quantiles(probabilities: Any) -> Any:
    """Compute quantiles of the standard normal distribution."""
    return _import_scipy_special().ndtri(probabilities)


def compute_normal_cdf(values: Any) -> Any:
    """Compute the cumulative distribution function of the standard normal distribution."""
    return _import_scipy_special().ndtr(values)


def compute_t_quantiles(probabilities: Any, df: Any) -> Any:
    """Compute quantiles of Student's t distribution."""
    return _import_scipy_special().stdtrit(df, probabilities)


def compute_studentized_range_p_values(statistics: Any, mean_count: int, df: float) -> Any:
    """Compute the upper tail probability of Tukey's studentized range of `mean_count` means, for many statistics.

    The probability is a double integral over the estimated standard deviation (the scale) and the largest mean. SciPy
    integrates one statistic at a time, in about 20 ms each. Here both integrals use the trapezoidal rule over normal
    scores, which converges geometrically.
    """
    special = _import_scipy_special()
    scale_node_count = _LOW_DF_SCALE_NODE_COUNT if df < _LOW_DF_THRESHOLD else _SCALE_NODE_COUNT
    scale_nodes = np.linspace(-_SCALE_GRID_LIMIT, _SCALE_GRID_LIMIT, scale_node_count)
    scale_weights = np.exp(-(scale_nodes**2) / 2)
    scales = np.sqrt(special.chdtri(df, special.ndtr(scale_nodes)) / df)

    maximum_nodes = np.linspace(*_MAXIMUM_GRID_LIMITS, _MAXIMUM_NODE_COUNT)
    node_spacing = maximum_nodes[1] - maximum_nodes[0]
    maximum_weights = mean_count * np.exp(-(maximum_nodes**2) / 2) * node_spacing / np.sqrt(2 * np.pi)
    probability_below = special.ndtr(maximum_nodes)

    def compute_tail_probability(statistic: float) -> float:
        probability_in_range = probability_below - special.ndtr(maximum_nodes - statistic * scales[:, None])
        integrand = probability_below ** (mean_count - 1) - probability_in_range ** (mean_count - 1)
        return float(scale_weights @ integrand @ maximum_weights / scale_weights.sum())

    return np.array([min(compute_tail_probability(statistic), 1.0) for statistic in statistics])


def find_boundary(predicate: Callable[[Any], Any], low: Any, high: Any, iteration_count: int = 60) -> Any:
    """Find by bisection, elementwise between `low` and `high`, where `predicate` changes from its value at `low`."""
    value_at_low = predicate(low)
    for _ in range(iteration_count):
        midpoint = low / 2 + high / 2
        is_unchanged = predicate(midpoint) == value_at_low
        low = np.where(is_unchanged, midpoint, low)
        high = np.where(is_unchanged, high, midpoint)
    return low / 2 + high / 2
