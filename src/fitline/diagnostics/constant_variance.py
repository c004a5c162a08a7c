"""The check for heteroscedasticity."""

import math
from dataclasses import dataclass, replace

import numpy as np

from fitline.arrays import Floats
from fitline.diagnostics.finding import Finding, Thresholds, create_skipped_finding, partial_out
from fitline.diagnostics.residual_pass import ResidualSums
from fitline.distributions import compute_chi2_p_value, compute_normal_p_value

# The effect size is the coefficient of variation of the error variance.
_THRESHOLDS = Thresholds(significance_level=0.01, warn_effect_size=0.2, fail_effect_size=0.55)
_MIN_RESIDUAL_DF = 3
# A column is reported instead of the fitted values if its |log ratio| exceeds factor·theirs + margin.
_COLUMN_RATIO_FACTOR = 1.5
_COLUMN_RATIO_MARGIN = 0.2
_VARIANCE_FLOOR = 1e-12
_SYMMETRIC_THRESHOLDS = replace(_THRESHOLDS, significance_level=0.003)
_END_QUANTILES = (0.2, 0.8)
_MIN_GROUP_SIZE = 20
# So large a ratio is not "ok" in so few rows, where the test has little power.
_INCONCLUSIVE_SD_RATIO = 3.5
_MAX_INCONCLUSIVE_ROW_COUNT = 15


@dataclass(frozen=True)
class VarianceDetails:
    """How the residual standard deviation varies along `column`, or along the fitted values if that is None.

    Attributes:
        sd_ratio: The ratio of the top fifth to the bottom fifth or, if `is_symmetric`, of both to the middle.
    """

    column: str | None
    sd_ratio: float
    is_symmetric: bool = False


def check_constant_variance(sums: ResidualSums, *, is_mean_wrong: bool) -> Finding:
    """Run Koenker's (1981) studentized Breusch-Pagan test: n·R² of the squared residuals on the model's columns."""
    gram = sums.variance_gram
    row_count = sums.row_count
    centered_gram, _ = partial_out(gram, 1)
    is_varying = np.append(centered_gram.diagonal()[:-1] > 1e-10 * gram.diagonal()[1:-1], True)
    varying_gram = centered_gram[np.ix_(is_varying, is_varying)]
    residual_gram, df = partial_out(varying_gram, len(varying_gram) - 1, min_eigenvalue=1e-9)
    total_sum = centered_gram[-1, -1]
    if not df or row_count - df < _MIN_RESIDUAL_DF or not total_sum > _VARIANCE_FLOOR * gram[-1, -1]:
        return create_skipped_finding("there is no feature against which the residual variance can be tested")
    residual_sum = residual_gram[0, 0]
    explained_sum = max(0.0, total_sum - residual_sum)
    statistic = float(row_count * explained_sum / total_sum)
    debiased_sum = max(0.0, explained_sum - df * residual_sum / row_count)
    mean_squared_residual = gram[0, -1] / row_count
    effect_size = math.sqrt(debiased_sum / row_count) / mean_squared_residual
    p_value = compute_chi2_p_value(statistic, df)
    verdict = _THRESHOLDS.get_verdict(p_value, effect_size)
    column, ratio = _find_largest_scale_ratio(sums)
    if verdict == "ok" and max(ratio, 1 / ratio) >= _INCONCLUSIVE_SD_RATIO and row_count <= _MAX_INCONCLUSIVE_ROW_COUNT:
        verdict = "skipped"
    finding = Finding(verdict, statistic, p_value, effect_size, VarianceDetails(column, ratio))
    # A missed curve makes the residuals large at both ends too.
    return finding if is_mean_wrong or verdict in ("warn", "fail") else _test_symmetric_variance(sums, finding)


def _test_symmetric_variance(sums: ResidualSums, finding: Finding) -> Finding:
    """Compare the spread at both ends of each variable with that in its middle, and update `finding`."""
    sample = sums.sample_diagnostics
    deviations = np.abs(sample.scaled_residuals - np.median(sample.scaled_residuals))
    variables = [(None, sample.fitted), *zip(sums.input_columns, sample.input_values, strict=True)]
    tests = []
    for column, values in variables:
        lower_quantile, upper_quantile = np.quantile(values, _END_QUANTILES)
        is_outer = (values <= lower_quantile) | (values >= upper_quantile)
        outer = deviations[is_outer]
        inner = deviations[~is_outer]
        if min(len(outer), len(inner)) >= _MIN_GROUP_SIZE and min(outer.mean(), inner.mean()) > _VARIANCE_FLOOR:
            standard_error = math.sqrt(outer.var() / len(outer) + inner.var() / len(inner) + _VARIANCE_FLOOR)
            z_score = float(outer.mean() - inner.mean()) / standard_error
            tests.append((z_score, VarianceDetails(column, float(outer.mean() / inner.mean()), is_symmetric=True)))
    if not tests:
        return finding
    z_score, details = max(tests, key=lambda test: abs(test[0]))
    p_value = min(1.0, len(tests) * compute_normal_p_value(z_score))
    effect_size = abs(details.sd_ratio**2 - 1) / (details.sd_ratio**2 + 1)
    verdict = _SYMMETRIC_THRESHOLDS.get_verdict(p_value, effect_size)
    return finding.add_secondary_test("Brown-Forsythe", Finding(verdict, z_score**2, p_value, effect_size, details))


def _find_largest_scale_ratio(sums: ResidualSums) -> tuple[str | None, float]:
    """Return None and the scale ratio along the fitted values, or a column and its ratio if that is far larger."""
    sample = sums.sample_diagnostics
    ratios = {
        name: _compute_scale_ratio(values, sample.scaled_residuals)
        for name, values in zip(sums.input_columns, sample.input_values, strict=True)
    }
    fitted_ratio = _compute_scale_ratio(sample.fitted, sample.scaled_residuals)
    column = max(ratios, key=lambda name: abs(math.log(ratios[name])), default=None)
    if not column:
        return None, fitted_ratio
    min_log_ratio = _COLUMN_RATIO_FACTOR * abs(math.log(fitted_ratio)) + _COLUMN_RATIO_MARGIN
    return (column, ratios[column]) if abs(math.log(ratios[column])) > min_log_ratio else (None, fitted_ratio)


def _compute_scale_ratio(values: Floats, residuals: Floats) -> float:
    """Divide the root mean square of `residuals` in the top quintile of `values` by that in the bottom quintile."""
    lower_quantile, upper_quantile = np.quantile(values, _END_QUANTILES)
    top_variance = float(np.mean(residuals[values >= upper_quantile] ** 2)) + _VARIANCE_FLOOR
    bottom_variance = float(np.mean(residuals[values <= lower_quantile] ** 2)) + _VARIANCE_FLOOR
    return math.sqrt(top_variance / bottom_variance)
