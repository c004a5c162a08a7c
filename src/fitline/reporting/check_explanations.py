"""The text of each diagnostic check: the size of the violation, its consequences, and the recommended actions."""

import json
import math
import shlex
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from fitline.covariance.cluster import Cluster
from fitline.covariance.hac import NeweyWest
from fitline.diagnostics.collinearity import CollinearityDetails
from fitline.diagnostics.constant_variance import VarianceDetails
from fitline.diagnostics.dependent_errors import RandomEffectDetails
from fitline.diagnostics.finding import Finding
from fitline.diagnostics.formula_trials import FormulaRecommendation
from fitline.diagnostics.independence import IndependenceDetails
from fitline.diagnostics.influence import InfluenceDetails
from fitline.diagnostics.linearity import LinearityDetails
from fitline.diagnostics.normality import NormalityDetails
from fitline.diagnostics.robust_comparison import RobustComparison
from fitline.errors import FitlineError, format_phrase_list
from fitline.estimators.autoregressive import AR
from fitline.estimators.penalties import Ridge
from fitline.formula.expression import quote_column_name
from fitline.formula.operations import format_node
from fitline.formula.terms import RandomTerm
from fitline.linalg.autoregression import MAX_AR_ORDER
from fitline.reporting.recommendations import Cure, recommend_refit, recommend_search
from fitline.results.fitted_model import FittedModel
from fitline.specification.model_spec import create_spec_estimator, has_default_estimator
from fitline.text.numbers import format_number, format_p_value, format_percentage

_MIN_REPORTED_SD_RATIO = 1.2
_MAX_NEGLIGIBLE_VIF = 1.1
_MIN_EXPLAINED_VIF = 2
_MAX_AUTOCORRELATION = 0.99  # Keeps the standard error inflation factor finite.
_SMALL_SAMPLE_DF = 50  # With fewer residual degrees of freedom, p-values depend on normal errors.
_MAX_LISTED_ITEMS = 5
_MAX_ROWS_TO_INSPECT = 8
_MIN_REPORTED_DESIGN_EFFECT = 1.2
_LAGGED_TARGET_BIAS_TEXT = (
    "With a lagged target, correlated errors make the estimates biased, and robust standard errors do not correct that."
)
_ROBUST_STANDARD_ERRORS_TEXT = "The standard errors account for this."


@dataclass(frozen=True)
class AdviceContext:
    """The inputs to a check's text other than its finding.

    Attributes:
        fit: The model that was checked.
        order: The name of the time column, if any.
        formula_trial: The best alternative formula for this check, if one improved on the model.
        has_regular_periods: Whether the time column is known to suit autoregressive errors.
    """

    fit: FittedModel
    order: str | None
    formula_trial: FormulaRecommendation | None
    has_regular_periods: bool = False


class Advice(NamedTuple):
    """A recommended action, and the call that performs it, if any. Empty `text` means that it does not apply."""

    text: str
    recommendation: Cure | None = None


_NO_ADVICE = Advice("")


@dataclass(frozen=True)
class Explanation:
    """The text for one finding.

    Attributes:
        effect: The size of the violation.
        meaning: Its consequences for the model.
        advice_items: The actions that apply whether or not a formula trial succeeded.
        is_accounted_for: Whether the model already accounts for the violation, as with robust standard errors.
    """

    effect: str
    meaning: str
    advice_items: list[Advice]
    is_accounted_for: bool = False


def _advise_refit(fit: FittedModel, text: str, label: str, formula: str = "", **settings: object) -> Advice:
    """Advise a refit with `formula` or `settings`. The advice is empty if they are invalid for this model."""
    recommendation = recommend_refit(fit, label, formula, **settings)
    return Advice(text, recommendation) if recommendation else _NO_ADVICE


def _advise_empirical_intervals(fit: FittedModel) -> Advice:
    text = 'To base prediction intervals on the observed errors, refit with spread="varying" (--spread varying).'
    return _advise_refit(fit, text, "Empirical prediction intervals", spread="varying")


def _advise_robust_loss(fit: FittedModel, loss: str, comparison: RobustComparison | None) -> Advice:
    if fit.has_binary_target:
        return _NO_ADVICE
    text = f'To downweight outliers, refit with loss="{loss}" (--loss {loss})'
    if comparison is not None:
        qualifier = "in a sample of the rows, " if comparison.is_sampled else ""
        change = (
            f"from {format_number(comparison.original_estimate, 3)} to {format_number(comparison.robust_estimate, 3)}"
        )
        text += f": {qualifier}the coefficient of {comparison.term} would change most, {change}"
    return _advise_refit(fit, f"{text}.", "Robust regression", loss=loss)


def _explain_linearity(finding: Finding, details: LinearityDetails, context: AdviceContext) -> Explanation:
    column_name = details.column
    location = f" in {column_name}" if column_name and finding.verdict != "ok" else ""
    effect = (
        f"A nonlinear term{location} would explain {format_percentage(finding.effect_size)} of the residual variance."
    )
    if details.column_p_value is not None:
        p_value = format_p_value(details.column_p_value)
        effect += f" RESET does not detect it, but the test of that column has p {p_value}."
    elif details.robust_p_value is not None:
        effect += f" Allowing for unequal variance, RESET has p {format_p_value(details.robust_p_value)}."
    meaning = "Estimates and predictions are biased: too high in some ranges and too low in others."
    advice_items = [] if context.formula_trial else [_advise_nonlinear_terms(context.fit)]
    return Explanation(effect, meaning, advice_items)


def _advise_nonlinear_terms(fit: FittedModel) -> Advice:
    prefix = "No simple change to the formula is known to help."
    formula = fit.design.formula
    if fit.result.selection or not formula.has_only_ordinary_terms:
        return Advice(f"{prefix} Look for an omitted variable, or try spline() or a log transform of the target.")
    return Advice(f"{prefix} Use `select` to search for nonlinear terms and interactions.", recommend_search(fit))


def _explain_constant_variance(finding: Finding, details: VarianceDetails, context: AdviceContext) -> Explanation:
    fit = context.fit
    effect = _describe_heteroscedasticity(finding, details)

    # The default standard errors of quantile regression already use each row's local density.
    if fit.covariance and fit.spec.se == "classical" and fit.result.loss.quantile is None:
        invalid_results = "classical standard errors"
        if not fit.error_quantiles:
            invalid_results += " and prediction intervals"
        meaning = (
            "Heteroscedasticity (unequal error variance) does not bias the estimates, "
            f"but {invalid_results} are invalid."
        )
        text = 'Refit with se="HC3" (--se HC3), which also adapts the prediction intervals to the variance.'
        return Explanation(effect, meaning, [_advise_refit(fit, text, "Robust standard errors", se="HC3")])

    meaning = "This is heteroscedasticity (unequal error variance)."
    if fit.covariance:
        meaning += f" {_ROBUST_STANDARD_ERRORS_TEXT}"
    if fit.error_quantiles:
        meaning += " Prediction intervals adapt to the variance only as far as it depends on the fitted value."
        advice = Advice("If each row's error variance is known, pass its inverse as weights=.")
        return Explanation(effect, meaning, [advice], is_accounted_for=True)
    meaning += " Prediction intervals are too wide for some rows and too narrow for others."
    return Explanation(effect, meaning, [_advise_empirical_intervals(fit)], is_accounted_for=bool(fit.covariance))


def _describe_heteroscedasticity(finding: Finding, details: VarianceDetails) -> str:
    sd_ratio = details.sd_ratio
    column_name = details.column
    factor = max(sd_ratio, 1 / sd_ratio)
    if factor < _MIN_REPORTED_SD_RATIO:
        if finding.verdict == "ok":
            return "The residual standard deviation is about the same at high and low fitted values."
        return "The residual standard deviation differs between groups of rows."

    ends = ("extreme", "central") if details.is_symmetric else ("high", "low")
    larger_end, smaller_end = ends if sd_ratio >= 1 else ends[::-1]
    qualifier = ", which is too little evidence of unequal variance" if finding.verdict == "ok" else ""
    variable = f"values of {column_name}" if column_name else "fitted values"
    return (
        f"The residual standard deviation is {format_number(factor, 2)} times larger "
        f"at {larger_end} {variable} than at {smaller_end} ones{qualifier}."
    )


def _explain_independence(finding: Finding, details: IndependenceDetails, context: AdviceContext) -> Explanation:
    fit = context.fit
    correlation = details.correlation
    entity_column = details.entity_column
    if entity_column:
        return _explain_within_entity_correlation(entity_column, details, context)

    ordering = f"ordered by {context.order}" if context.order else "in row order, since no time column was given"
    effect = f"The autocorrelation (correlation of consecutive residuals, {ordering}) is {correlation:.2f}."
    if details.lag > 1:
        effect = f"The autocorrelation of residuals {details.lag} periods apart ({ordering}) is {correlation:.2f}."
    lag_advice = [] if context.formula_trial else [_advise_lagged_target(context)]
    if details.is_biasing:
        return Explanation(effect, _LAGGED_TARGET_BIAS_TEXT, lag_advice)
    if details.may_be_spurious:
        meaning = (
            "The residuals behave like a random walk, so this may be a spurious regression: unrelated series that "
            "wander appear related, and no standard error corrects that."
        )
        difference_advice = Advice("Fit the changes, with diff() on the target and on the features.")
        other_advice = [] if fit.covariance_estimator.allows_for_dependence else _advise_robust_errors(context)
        ar_advice = _advise_ar_errors(context, details)
        return Explanation(effect, meaning, [difference_advice, *other_advice, ar_advice, *lag_advice])
    if fit.covariance_estimator.allows_for_dependence:
        return Explanation(effect, _ROBUST_STANDARD_ERRORS_TEXT, lag_advice, is_accounted_for=True)
    if not fit.covariance:
        meaning = "Randomly held-out rows will underestimate the prediction error on new rows."
        return Explanation(effect, meaning, lag_advice)

    magnitude = min(abs(correlation), _MAX_AUTOCORRELATION)
    inflation_factor = math.sqrt((1 + magnitude) / (1 - magnitude))
    direction = "small" if correlation > 0 else "large"
    meaning = (
        "The estimates remain valid, but their standard errors may be up to "
        f"{format_number(inflation_factor, 2)} times too {direction}."
    )
    return Explanation(
        effect, meaning, [*_advise_robust_errors(context), _advise_ar_errors(context, details), *lag_advice]
    )


def _advise_ar_errors(context: AdviceContext, details: IndependenceDetails) -> Advice:
    fit = context.fit
    order = max(len(fit.result.ar_coefficients) + 1, details.lag)
    if not context.has_regular_periods or order > MAX_AR_ORDER or fit.result.selection:
        return _NO_ADVICE
    settings: dict[str, Any] = {"correlation": AR(order)}
    if not fit.design.timeline.time_column:
        settings["order"] = context.order
    if details.entity_column and not fit.design.timeline.entity_column:
        settings["panel"] = details.entity_column
    text = (
        f"To model the autocorrelation, which also improves forecasts, use correlation=fl.AR({order}) (--ar {order})."
    )
    return _advise_refit(fit, text, f"AR({order}) errors", "", **settings)


def _advise_random_intercepts(entity_column: str, fit: FittedModel) -> Advice:
    formula = fit.design.formula
    term = RandomTerm((entity_column,), (), has_intercept=True)
    has_entity_term = entity_column in (*formula.feature_columns, *formula.random_group_columns)
    if has_entity_term or formula.fixed_effects or formula.endogenous or fit.design.imputation:
        return _NO_ADVICE
    mixed_formula = replace(formula, random_terms=(*formula.random_terms, term))
    try:
        create_spec_estimator(fit.spec, mixed_formula)
    except FitlineError:
        return _NO_ADVICE
    text = f"For a mixed model, which estimates the variance between groups, add `+ {term}` to the formula."
    return _advise_refit(fit, text, f"Random intercepts for {entity_column}", str(mixed_formula))


def _explain_random_effects(finding: Finding, details: RandomEffectDetails, context: AdviceContext) -> Explanation:
    effect = (
        f"The random effects of {details.term} by {details.group} have a skewness of {details.normality.skewness:.2f} "
        f"and an excess kurtosis of {details.normality.excess_kurtosis:.2f}."
    )
    meaning = "They are not normal. The fixed estimates are robust to that, but intervals for unseen levels are not."
    advice = Advice("Look for outlying levels in model.random_effects (--random-effects), or transform the target.")
    return Explanation(effect, meaning, [advice])


def _advise_robust_errors(context: AdviceContext) -> list[Advice]:
    if context.order:
        python_argument = f"order={json.dumps(context.order, ensure_ascii=False)}"
        order_flag = f" --order {shlex.quote(context.order)}"
        cluster_advice = _NO_ADVICE
    else:
        python_argument = ""
        order_flag = ""
        cluster_advice = Advice("For grouped rows, pass the group column to se=fl.Cluster (--cluster).")
    text = f"For a time series, refit with se=fl.NeweyWest({python_argument}) (--se newey-west{order_flag})."
    hac_advice = _advise_refit(context.fit, text, "Newey-West standard errors", se=NeweyWest(None, context.order))
    return [hac_advice, cluster_advice]


def _advise_lagged_target(context: AdviceContext) -> Advice:
    if not context.order:
        return Advice("If there is a time column, pass it as order= (--order) to test lags and seasonal terms.")
    design = context.fit.design
    lag_term = f"lag({format_node(design.formula.target, as_source=True)})"
    suggestion = "longer lags" if lag_term in design.feature_columns else lag_term
    return Advice(f"To reduce the prediction error, try {suggestion} or season().")


def _explain_within_entity_correlation(
    entity_column: str, details: IndependenceDetails, context: AdviceContext
) -> Explanation:
    fit = context.fit
    effect = f"Residuals within the same {entity_column} have a correlation of {details.correlation:.2f}."
    if details.design_effect >= _MIN_REPORTED_DESIGN_EFFECT:
        effect += f" The design effect (variance inflation) is up to {format_number(details.design_effect, 2)}."
    model_advice = _advise_panel_model(entity_column, fit)
    if details.is_biasing:
        return Explanation(effect, _LAGGED_TARGET_BIAS_TEXT, [Advice("Add longer lags, or instrument the lag.")])
    if entity_column in fit.covariance_estimator.cluster_columns:
        return Explanation(effect, _ROBUST_STANDARD_ERRORS_TEXT, [model_advice], is_accounted_for=True)

    python_argument = json.dumps(entity_column, ensure_ascii=False)
    text = f"Refit with se=fl.Cluster({python_argument}) (--cluster {shlex.quote(entity_column)})."
    cluster_advice = _advise_refit(fit, text, "Clustered standard errors", se=Cluster(entity_column))
    meaning = "The rows are not independent, so the precision of the estimates is overstated."
    dependence_advice = [_advise_random_intercepts(entity_column, fit), _advise_ar_errors(context, details)]
    return Explanation(effect, meaning, [cluster_advice, model_advice, *dependence_advice])


def _advise_panel_model(entity_column: str, fit: FittedModel) -> Advice:
    """Advise entity fixed effects if they can be added to the model, and otherwise a lagged target."""
    formula = fit.design.formula
    has_entity_term = (entity_column,) in formula.fixed_effects or entity_column in formula.feature_columns
    if has_entity_term or formula.random_terms or fit.design.imputation or not has_default_estimator(fit.refit_spec):
        return Advice("A lag of the target may reduce the prediction error.")

    new_formula = replace(formula, fixed_effects=(*formula.fixed_effects, (entity_column,)))
    text = (
        f"For fixed effects (a separate intercept for each {entity_column}), "
        f"add `| {quote_column_name(entity_column)}` to the formula."
    )
    return _advise_refit(fit, text, f"Fixed effects for {entity_column}", str(new_formula))


def _explain_normality(finding: Finding, details: NormalityDetails, context: AdviceContext) -> Explanation:
    fit = context.fit
    effect = (
        f"The residuals have skewness (asymmetry) {details.skewness:.2f} and excess kurtosis (tail weight) "
        f"{details.excess_kurtosis:.2f}: {format_percentage(details.lower_tail_fraction)} are below a normal 95% "
        "interval and "
        f"{format_percentage(details.upper_tail_fraction)} are above it (expected: 2.5% each)."
    )
    inspection_advice = Advice("Inspect the rows with the largest residuals.")
    if fit.has_binary_target:
        meaning = "This is a linear probability model, whose errors cannot be normal. Its estimates do not need that."
        advice = Advice("For probabilities near 0 or 1, use a logistic regression.")
        return Explanation(effect, meaning, [advice], is_accounted_for=True)
    if not fit.result.likelihood:
        meaning = "This estimator does not assume normal errors."
        return Explanation(effect, meaning, [inspection_advice], is_accounted_for=True)

    has_small_sample_inference = fit.result.df_residual < _SMALL_SAMPLE_DF and bool(fit.covariance)
    if has_small_sample_inference:
        inference_text = "At this small sample size, the p-values are inaccurate."
    elif fit.covariance:
        inference_text = "At this sample size, the estimates and their standard errors remain valid."
    else:
        inference_text = "At this sample size, the estimates remain valid."

    robust_advice = (
        _advise_robust_loss(fit, "huber", details.robust_comparison) if details.has_heavy_tails else _NO_ADVICE
    )
    if fit.error_quantiles:
        meaning = f"The prediction intervals account for this. {inference_text}"
        advice = robust_advice if robust_advice.recommendation else inspection_advice
        return Explanation(effect, meaning, [advice], is_accounted_for=not has_small_sample_inference)
    meaning = f"The prediction intervals are inaccurate. {inference_text}"
    return Explanation(effect, meaning, [_advise_empirical_intervals(fit), robust_advice])


def _explain_collinearity(finding: Finding, details: CollinearityDetails, context: AdviceContext) -> Explanation:
    terms = details.term_names
    if finding.effect_size > _MAX_NEGLIGIBLE_VIF:
        inflation_factor = format_number(math.sqrt(finding.effect_size), 2)
        effect = (
            f"Multicollinearity (correlation among features) inflates the standard error of {terms[0]} "
            f"by a factor of {inflation_factor}."
        )
    else:
        effect = "Multicollinearity (correlation among different inputs) is negligible."
    if finding.statistic > _MAX_NEGLIGIBLE_VIF * max(finding.effect_size, _MIN_EXPLAINED_VIF):
        effect += " The largest VIF comes from the columns of one input, such as its powers or levels, and is harmless."
    term_list = format_phrase_list(terms, _MAX_LISTED_ITEMS)
    meaning = f"Predictions remain valid, but the separate effects of {term_list} are estimated imprecisely."

    text = "If those effects are of interest, use penalty=fl.Ridge() (--penalty ridge)."
    advice = _advise_refit(context.fit, text, "Ridge penalty", penalty=Ridge())
    if not advice.recommendation:
        advice = Advice("If those effects are of interest, drop or combine some of those features.")
    return Explanation(effect, meaning, [advice])


def _explain_influence(finding: Finding, details: InfluenceDetails, context: AdviceContext) -> Explanation:
    influential_rows = details.influential_rows
    unit_leverage_rows = details.unit_leverage_rows
    masked_rows = details.masked_rows  # Outliers that single-row deletion statistics can fail to detect.

    rows_to_inspect = list(dict.fromkeys(influential_rows + masked_rows + unit_leverage_rows))
    row_list = _format_row_numbers(rows_to_inspect, _MAX_ROWS_TO_INSPECT)
    inspection_advice = Advice(f"Inspect {row_list} (numbered from 1), and correct any data errors.")
    if influential_rows and not context.fit.result.likelihood:
        effect = f"Under least squares, {_format_row_numbers(influential_rows)} would be influential."
        meaning = "This loss limits the influence of outliers in the target; MM also limits that of high-leverage rows."
        return Explanation(effect, meaning, [inspection_advice], is_accounted_for=True)

    effects = []
    if masked_rows and masked_rows != influential_rows:
        effects.append(f"Together, {_format_row_numbers(masked_rows)} shift the fit away from the other rows.")
    if influential_rows or not (unit_leverage_rows or masked_rows):
        shift = format_number(finding.effect_size, 2)
        unit = "standard error" if shift == "1" else "standard errors"
        effects.append(f"Dropping row {details.worst_row} would change an estimate by up to {shift} {unit}.")
    if unit_leverage_rows:
        row_list = _format_row_numbers(unit_leverage_rows)
        effects.append(f"The model fits {row_list} exactly, for any target value (leverage 1).")

    advice_items = [inspection_advice]
    if influential_rows or masked_rows:
        advice_items.append(_advise_robust_loss(context.fit, "mm", details.robust_comparison))
    return Explanation(" ".join(effects), "Some estimates depend on very few rows.", advice_items)


def _format_row_numbers(row_numbers: list[int], max_count: int = _MAX_LISTED_ITEMS) -> str:
    noun = "rows" if len(row_numbers) > 1 else "row"
    return f"{noun} {format_phrase_list([str(number) for number in row_numbers], max_count)}"


EXPLAINERS: dict[str, Callable[[Finding, Any, AdviceContext], Explanation]] = {
    "linearity": _explain_linearity,
    "constant_variance": _explain_constant_variance,
    "independence": _explain_independence,
    "normality": _explain_normality,
    "collinearity": _explain_collinearity,
    "influence": _explain_influence,
    "random_effects": _explain_random_effects,
}
