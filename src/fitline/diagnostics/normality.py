"""The check for normally distributed errors."""

from dataclasses import dataclass

import numpy as np

from fitline.arrays import Floats
from fitline.diagnostics.finding import MIN_ROW_COUNT, Finding, Thresholds, create_skipped_finding
from fitline.diagnostics.robust_comparison import RobustComparison
from fitline.distributions import compute_chi2_p_value

_TAIL_QUANTILE = 1.959964  # The 97.5% quantile of the standard normal distribution.
# The effect size is the larger of 2·|skewness| and |excess kurtosis|.
_THRESHOLDS = Thresholds(significance_level=0.002, warn_effect_size=1.0, fail_effect_size=4.0)


@dataclass(frozen=True)
class NormalityDetails:
    """The shape of the residuals. The tail fractions count the rows outside a normal 95% interval."""

    skewness: float
    excess_kurtosis: float
    lower_tail_fraction: float
    upper_tail_fraction: float
    has_heavy_tails: bool = False
    robust_comparison: RobustComparison | None = None


def compute_power_sums(residuals: Floats, counts: Floats | None) -> Floats:
    """Compute Σ eᵏ for k = 0 to 4, followed by the counts in the lower and upper 2.5% normal tails."""
    squares = residuals * residuals
    powers = [np.ones(len(residuals)), residuals, squares, squares * residuals, squares * squares]
    summands = np.array([*powers, residuals < -_TAIL_QUANTILE, residuals > _TAIL_QUANTILE])
    sums: Floats = summands.sum(axis=1) if counts is None else summands @ counts
    return sums


def run_jarque_bera_test(power_sums: Floats) -> Finding:
    """Run the Jarque-Bera test of skewness and excess kurtosis.

    Its p-value is too small in small samples, so the significance level is strict.
    """
    row_count = float(power_sums[0])
    mean, moment_2, moment_3, moment_4, lower_tail, upper_tail = (power_sums[1:] / row_count).tolist()
    variance = moment_2 - mean**2
    if row_count < MIN_ROW_COUNT or not variance > 1e-12 * moment_2:
        return create_skipped_finding("there are too few rows, or the residuals do not vary")
    skewness = (moment_3 - 3 * mean * moment_2 + 2 * mean**3) / variance**1.5
    kurtosis = (moment_4 - 4 * mean * moment_3 + 6 * mean**2 * moment_2 - 3 * mean**4) / variance**2 - 3
    statistic = row_count * (skewness**2 / 6 + kurtosis**2 / 24)
    effect_size = max(2 * abs(skewness), abs(kurtosis))
    p_value = compute_chi2_p_value(statistic, 2)
    details = NormalityDetails(skewness, kurtosis, lower_tail, upper_tail)
    return Finding(_THRESHOLDS.get_verdict(p_value, effect_size), statistic, p_value, effect_size, details)
