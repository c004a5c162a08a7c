"""The check for influential rows, by Cook's (1977) distance."""

import math
from dataclasses import dataclass

import numpy as np

from fitline.design.fitted_rows import UNIT_LEVERAGE_THRESHOLD, studentize_residuals
from fitline.diagnostics.finding import Finding, Verdict, create_skipped_finding
from fitline.diagnostics.residual_pass import ResidualSums, RowDiagnostics
from fitline.diagnostics.robust_comparison import RobustComparison, compare_with_robust_fit
from fitline.distributions import compute_t_p_value
from fitline.results.fitted_model import FittedModel

_OUTLIER_SIGNIFICANCE_LEVEL = 0.01  # After Bonferroni correction for the row count.
_SEVERE_SIGNIFICANCE_LEVEL = 0.002
_LARGE_DISTANCE = 1
_EXTREME_DISTANCE = 20


@dataclass(frozen=True)
class InfluenceDetails:
    """The rows that the fit depends on, numbered from 1. `masked_rows` are influential only together."""

    worst_row: int
    influential_rows: list[int]
    unit_leverage_rows: list[int]
    masked_rows: list[int]
    robust_comparison: RobustComparison | None


def check_influence(fit: FittedModel, sums: ResidualSums) -> Finding:
    """Find outliers that shift the estimates by at least one standard error, and rows with leverage 1."""
    if fit.solution.basis is None or not fit.result.factorization:
        return create_skipped_finding(
            "leverage is defined only for a fit without a penalty, instruments or dependent errors"
        )
    rows = RowDiagnostics.from_row_sets(sums.influential_rows)
    high_leverage = RowDiagnostics.from_row_sets(sums.high_leverage_rows)
    unit_leverage_rows = (
        high_leverage.row_numbers[high_leverage.leverage > UNIT_LEVERAGE_THRESHOLD].astype(int).tolist()
    )
    distances = np.nan_to_num(rows.cooks_distance)
    df_residual = fit.result.df_residual
    p_values = compute_t_p_value(studentize_residuals(rows.standardized_residuals, df_residual), df_residual - 1)
    # The largest shift of any linear combination of the estimates, in standard errors.
    shifts = np.sqrt(distances * fit.solution.df_model)
    is_outlier = (p_values * sums.row_count < _OUTLIER_SIGNIFICANCE_LEVEL) & (shifts >= 1)
    is_severe = (distances >= _LARGE_DISTANCE) & (
        (p_values < _SEVERE_SIGNIFICANCE_LEVEL) | (distances >= _EXTREME_DISTANCE)
    )
    is_flagged = is_outlier | is_severe
    flagged_rows = [int(rows.row_numbers[index]) for index in np.argsort(-distances) if is_flagged[index]]
    eligible_distances = np.where(is_flagged, distances, 0.0) if flagged_rows else distances
    worst_index = int(eligible_distances.argmax())
    comparison = None if fit.has_binary_target else compare_with_robust_fit(fit, sums.robust_fit_sample, "mm")
    masked_rows = comparison.outlier_row_numbers if comparison and comparison.has_influential_outliers else []
    verdict: Verdict = "ok"
    if is_severe.any():
        verdict = "fail"
    elif flagged_rows or unit_leverage_rows or masked_rows:
        verdict = "warn"
    worst_row = int(rows.row_numbers[worst_index])
    details = InfluenceDetails(worst_row, flagged_rows, unit_leverage_rows, masked_rows, comparison)
    return Finding(verdict, float(distances.max()), math.nan, float(shifts[worst_index]), details)
