"""Likelihood-ratio tests between nested models with random effects or autoregressive errors."""

import math
from collections.abc import Sequence

import polars as pl

from fitline.distributions import compute_chi2_p_value
from fitline.errors import FitlineError
from fitline.results.fitted_model import FittedModel

_COLUMNS = ("formula", "parameters", "log_likelihood", "aic", "bic", "df", "chi2", "p_value")


def _is_restricted(fit: FittedModel) -> bool:
    return bool(fit.result.marginal_likelihood and fit.result.marginal_likelihood.is_restricted)


def validate_comparable_likelihoods(smaller: FittedModel, larger: FittedModel) -> None:
    """Raise an error unless the likelihoods are of the same kind, and the smaller error model nests in the larger."""
    if _is_restricted(smaller) != _is_restricted(larger):
        raise FitlineError('A REML likelihood is comparable only with another. Fit every model with likelihood="ml".')
    if _is_restricted(larger) and _get_fixed_columns(smaller) != _get_fixed_columns(larger):
        raise FitlineError(
            'REML likelihoods are not comparable between different fixed terms. Fit the models with likelihood="ml" '
            "(--likelihood ml)."
        )
    are_terms_nested = all(
        any(term.is_nested_in(other) for other in larger.design.formula.random_terms)
        for term in smaller.design.formula.random_terms
    )
    if not are_terms_nested or len(smaller.result.ar_coefficients) > len(larger.result.ar_coefficients):
        raise FitlineError(
            f"The error model of `{smaller.design.formula}` is not nested in that of `{larger.design.formula}`. "
            "Pass nested models, the smallest first."
        )


def _get_fixed_columns(fit: FittedModel) -> set[tuple[frozenset[object], frozenset[str]]]:
    components = fit.design.components
    return {(frozenset(components[index].factors), frozenset(cell)) for index, cell in fit.design_spec.column_keys[1:]}


def build_likelihood_ratio_table(fits: Sequence[FittedModel]) -> pl.DataFrame:
    """Test each model against the previous one. A test of a variance of zero is conservative."""
    rows = []
    previous = None
    for fit in fits:
        likelihood = fit.result.likelihood
        if likelihood is None:
            raise FitlineError(f"`{fit.design.formula}` has no Gaussian likelihood. Fit it with the default loss.")
        df = round(likelihood.parameter_count - previous.parameter_count) if previous else 0
        chi2 = max(0.0, 2 * (likelihood.log_likelihood - previous.log_likelihood)) if previous else math.nan
        p_value = compute_chi2_p_value(chi2, df)
        criteria = (likelihood.log_likelihood, likelihood.aic, likelihood.bic)
        rows.append((str(fit.design.formula), round(likelihood.parameter_count), *criteria, df, chi2, p_value))
        previous = likelihood
    return pl.DataFrame(rows, _COLUMNS, orient="row")
