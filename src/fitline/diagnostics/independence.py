"""The check for correlated errors: between consecutive rows, at seasonal lags, or within the entities of a panel."""

import math
from dataclasses import dataclass, replace

import numpy as np

from fitline.diagnostics.finding import MIN_ROW_COUNT, Finding, Thresholds, create_skipped_finding, select_worst
from fitline.diagnostics.panel import PanelSums
from fitline.diagnostics.residual_pass import ResidualSums
from fitline.diagnostics.serial import SEASONAL_LAGS, SerialSums
from fitline.distributions import compute_normal_p_value
from fitline.results.fitted_model import FittedModel

# The effect size is the absolute residual correlation.
_THRESHOLDS = Thresholds(significance_level=0.01, warn_effect_size=0.1, fail_effect_size=0.3)
_SEASONAL_THRESHOLDS = replace(_THRESHOLDS, significance_level=0.005)
_BIAS_THRESHOLDS = replace(_THRESHOLDS, fail_effect_size=_THRESHOLDS.warn_effect_size)
_MIN_SEASON_COUNT = 4
# Above n·(1 − ρ) of about this size, a residual-based test (Phillips and Ouliaris, 1990) rejects a unit root at 1%.
_UNIT_ROOT_STATISTIC = 28
_MIN_UNIT_ROOT_CORRELATION = 0.6


@dataclass(frozen=True)
class IndependenceDetails:
    """The strongest correlation that the check found.

    Attributes:
        lag: The distance in periods between the correlated residuals.
        entity_column: The panel column, if the correlation is within its entities.
        design_effect: The factor by which a correlation within entities multiplies an entity-level variance.
        is_biasing: Whether the model has a lagged target, so that autocorrelation biases its estimates.
        may_be_spurious: Whether the residuals cannot be told from a random walk.
    """

    correlation: float
    lag: int = 1
    entity_column: str | None = None
    design_effect: float = 1.0
    is_biasing: bool = False
    may_be_spurious: bool = False


def check_independence(fit: FittedModel, sums: ResidualSums, *, has_time_column: bool) -> Finding:
    """Test for autocorrelation, in time order if there is a time column and otherwise in row order."""
    if sums.panel_sums:
        return _check_panel_independence(sums.panel_sums, is_biasing=fit.has_lagged_target)
    serial = sums.serial_sums
    if serial is None or serial.period_count < MIN_ROW_COUNT or not serial.square_sum > 1e-12 * sums.power_sums[2]:
        return create_skipped_finding("there are too few rows or periods, or the model fits each period's mean")
    if not has_time_column and not (serial.pairs.target_increase_count and serial.pairs.target_decrease_count):
        return create_skipped_finding(
            "the rows are sorted by the target, which by itself correlates adjacent residuals; "
            "name the time column with order= (--order)"
        )
    if not has_time_column:
        finding = _test_adjacent_rows(fit, serial, has_time_column=False)
        return replace(finding, verdict="warn") if finding.verdict == "fail" else finding
    if fit.has_lagged_target and len(serial.pairs.lagged_projection):
        finding = _run_breusch_godfrey_test(serial)
    else:
        finding = _test_adjacent_rows(fit, serial, has_time_column=True)
    return finding.add_secondary_test("seasonal autocorrelation", _test_seasonal_lags(serial))


def _test_adjacent_rows(fit: FittedModel, serial: SerialSums, *, has_time_column: bool) -> Finding:
    """Run the Durbin-Watson test, allowing for the correlation that fitting induces, as with fixed effects."""
    statistic = serial.pairs.squared_difference_sum / serial.square_sum
    correlation = 1 - statistic / 2
    # The intercept's own share, about 1, cancels the two end terms that the statistic omits.
    induced_sum = max(0.0, serial.pairs.hat_sum - 1)
    if induced_sum and correlation < 0:
        correlation = min(0.0, correlation + induced_sum / max(fit.result.df_residual, 1))
    p_value = compute_normal_p_value(correlation * math.sqrt(serial.period_count))
    may_be_spurious = (
        has_time_column
        and correlation > _MIN_UNIT_ROOT_CORRELATION
        and serial.period_count * (1 - correlation) < _UNIT_ROOT_STATISTIC
    )
    details = IndependenceDetails(correlation, may_be_spurious=may_be_spurious)
    return Finding(_THRESHOLDS.get_verdict(p_value, abs(correlation)), statistic, p_value, abs(correlation), details)


def _run_breusch_godfrey_test(serial: SerialSums) -> Finding:
    """Regress the residual on its predecessor and the model's columns, which is valid with a lagged target."""
    projection = serial.pairs.lagged_projection
    lagged_square_sum = serial.square_sum - serial.tail.scores[-1] ** 2 - projection @ projection
    lagged_square_sum = max(float(lagged_square_sum), 1e-12 * serial.square_sum)
    coefficient = serial.pairs.product_sum / lagged_square_sum
    statistic = serial.period_count * coefficient * serial.pairs.product_sum / serial.square_sum
    p_value = compute_normal_p_value(math.sqrt(statistic))
    correlation = float(np.clip(coefficient, -1, 1))
    verdict = _BIAS_THRESHOLDS.get_verdict(p_value, abs(correlation))
    details = IndependenceDetails(correlation, is_biasing=True)
    verdict = "ok" if verdict == "skipped" else verdict  # a weak lag coefficient leaves this estimate imprecise
    return Finding(verdict, statistic, p_value, abs(correlation), details, test_name="Breusch-Godfrey")


def _test_seasonal_lags(serial: SerialSums) -> Finding:
    """Test the seasonal lag with the largest positive autocorrelation."""
    lag_count = sum(lag * _MIN_SEASON_COUNT <= serial.period_count for lag in SEASONAL_LAGS)
    correlations = serial.seasonal_sums[:lag_count] / serial.square_sum
    index = int(correlations.argmax())
    correlation = float(correlations[index])
    p_value = min(1.0, lag_count * compute_normal_p_value(correlation * math.sqrt(serial.period_count)))
    verdict = _SEASONAL_THRESHOLDS.get_verdict(p_value, correlation)
    details = IndependenceDetails(correlation, lag=SEASONAL_LAGS[index])
    return Finding(verdict, correlation, p_value, correlation, details)


def _check_panel_independence(panel: PanelSums, *, is_biasing: bool) -> Finding:
    if not panel.intraclass.pair_count >= MIN_ROW_COUNT:
        return create_skipped_finding(f"too few rows share a value of {panel.entity_column}")
    design_effect = 1 + (panel.mean_entity_size - 1) * panel.intraclass.correlation
    # The autocorrelation that would inflate a variance as much.
    equivalent_correlation = (design_effect - 1) / (design_effect + 1)
    candidates = [
        (panel.intraclass, max(panel.intraclass.correlation, equivalent_correlation)),
        (panel.serial, abs(panel.serial.correlation)),
    ]
    findings = []
    for estimate, effect_size in sorted(candidates, key=lambda candidate: -abs(candidate[0].z_score)):
        p_value = compute_normal_p_value(estimate.z_score)
        details = IndependenceDetails(estimate.correlation, 1, panel.entity_column, design_effect, is_biasing)
        verdict = _THRESHOLDS.get_verdict(p_value, effect_size)
        findings.append(
            Finding(verdict, estimate.correlation, p_value, effect_size, details, test_name="within-entity correlation")
        )
    return select_worst(*findings)
