"""Run all checks. A check that cannot run is skipped without affecting the others."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np

from fitline.diagnostics.collinearity import check_collinearity
from fitline.diagnostics.constant_variance import check_constant_variance
from fitline.diagnostics.dependent_errors import check_random_effects
from fitline.diagnostics.finding import Finding, create_skipped_finding
from fitline.diagnostics.independence import check_independence
from fitline.diagnostics.influence import check_influence
from fitline.diagnostics.linearity import check_linearity
from fitline.diagnostics.normality import NormalityDetails, run_jarque_bera_test
from fitline.diagnostics.residual_pass import ResidualSums
from fitline.diagnostics.robust_comparison import compare_with_robust_fit
from fitline.results.fitted_model import FittedModel

_HEAVY_TAIL_KURTOSIS = 1


def run_checks(fit: FittedModel, sums: ResidualSums, order: str | None) -> dict[str, Finding]:
    """Return the finding of each check by name. `order` is the time column, if any."""
    get_linearity = cache(lambda: check_linearity(fit, sums))
    checks: dict[str, Callable[[], Finding]] = {
        "linearity": get_linearity,
        "constant_variance": lambda: check_constant_variance(sums, is_mean_wrong=get_linearity().verdict == "fail"),
        "independence": lambda: check_independence(fit, sums, has_time_column=order is not None),
        "normality": lambda: _add_huber_comparison(run_jarque_bera_test(sums.power_sums), fit, sums),
        "collinearity": lambda: check_collinearity(fit),
        "influence": lambda: check_influence(fit, sums),
    }
    if fit.design_spec.random_effects:
        checks["random_effects"] = lambda: check_random_effects(fit)
    skip_reasons = {}
    if fit.design.weighting.count_column:
        skip_reasons["independence"] = "rows that are repeated by counts have no order"
    if fit.is_perfect_fit:
        residual_checks = checks.keys() - {"collinearity"}
        skip_reasons = dict.fromkeys(residual_checks, "the fit is exact, so there are no residuals to examine")
    return {
        name: create_skipped_finding(skip_reasons[name]) if name in skip_reasons else _run_check(check)
        for name, check in checks.items()
    }


def _run_check(check: Callable[[], Finding]) -> Finding:
    try:
        with np.errstate(all="ignore"):
            return check()
    except np.linalg.LinAlgError:
        return create_skipped_finding("the sums in its test statistic overflow on these rows")


def _add_huber_comparison(finding: Finding, fit: FittedModel, sums: ResidualSums) -> Finding:
    """If the residuals are heavy-tailed, add how much the Huber loss would change the estimates."""
    details = finding.details
    if finding.verdict not in ("warn", "fail") or not isinstance(details, NormalityDetails):
        return finding
    if details.excess_kurtosis < _HEAVY_TAIL_KURTOSIS or fit.has_binary_target:
        return finding
    comparison = compare_with_robust_fit(fit, sums.robust_fit_sample, "huber")
    return replace(finding, details=replace(details, has_heavy_tails=True, robust_comparison=comparison))
