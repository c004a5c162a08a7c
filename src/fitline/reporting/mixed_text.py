"""The variance components of a mixed model, as the summary and the report show them."""

import math

from fitline.postestimation.random_effects import compute_variance_components, compute_variance_fractions
from fitline.results.fitted_model import FittedModel
from fitline.text.grid import Grid
from fitline.text.numbers import format_number, format_percentage, format_r2


def build_variance_grid(fit: FittedModel) -> Grid | None:
    """Tabulate each standard deviation and correlation, or return None without random effects."""
    components = compute_variance_components(fit)
    if components is None:
        return None
    level_counts = {factor.name: f"{factor.keys.height:,}" for factor in fit.design_spec.random_effects}
    deviations: dict[tuple[str, str], float] = {}
    rows = []
    for group, term, other_term, covariance in components.rows()[:-1]:
        if other_term is None:
            deviations[group, term] = math.sqrt(max(covariance, 0.0))
            rows.append([group, level_counts[group], f"SD of {term}", format_number(deviations[group, term])])
        else:
            correlation = covariance / (deviations[group, term] * deviations[group, other_term] or math.nan)
            rows.append(
                [group, level_counts[group], f"Correlation of {term} and {other_term}", format_number(correlation, 2)]
            )
    rows.append(["Residual", "", "SD", format_number(fit.result.sigma)])
    return Grid(["Random effects", "Levels", "Parameter", "Estimate"], rows)


def describe_variance_fractions(fit: FittedModel) -> str:
    """Describe the marginal and conditional R² and the intraclass correlation."""
    fractions = compute_variance_fractions(fit)
    return (
        f"The fixed effects explain {format_percentage(fractions.marginal_r2)} of the variance (marginal R²), and with "
        f"the random effects {format_percentage(fractions.conditional_r2)} (conditional R²). The intraclass "
        f"correlation (the groups' share of the remaining variance) is {format_r2(fractions.intraclass_correlation)}."
    )
