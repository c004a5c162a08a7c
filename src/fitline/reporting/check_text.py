"""Conversion of a diagnostic `Finding` to a `Check`: its effect size, its consequences and its recommendations."""

import json
import math
import shlex
from dataclasses import dataclass, replace

from fitline.diagnostics.finding import Finding, Verdict
from fitline.diagnostics.formula_trials import FormulaRecommendation, compute_violation_score
from fitline.errors import format_phrase_list
from fitline.reporting.check_explanations import EXPLAINERS, Advice, AdviceContext
from fitline.reporting.recommendations import Cure, recommend_refit, recommend_search
from fitline.text.display import Displayable
from fitline.text.grid import wrapped
from fitline.text.numbers import format_approximate, format_number, format_p_value

_TEST_NAMES = {
    "linearity": "RESET",
    "constant_variance": "Breusch-Pagan",
    "independence": "Durbin-Watson",
    "normality": "Jarque-Bera",
    "collinearity": "largest VIF",
    "influence": "largest Cook's distance",
    "random_effects": "Jarque-Bera",
}
_DEFAULT_ADVICE = "Inspect this check's diagnostic plot for the cause."


@dataclass(frozen=True)
class Check(Displayable):
    """The result of testing one model assumption.

    Attributes:
        verdict: "ok", "warn", "fail" or "skipped".
        test: The name of the test statistic.
        statistic: The value of the test statistic.
        p_value: The p-value, or NaN if the statistic has none.
        effect: A description of the size of the violation.
        meaning: The consequences for this model. Empty unless `verdict` is "warn" or "fail".
        advice: The recommended action, if `verdict` is "warn" or "fail".
        formula: The formula that `advice` recommends, or "" if there is none.
        cures: One `Cure` for each call that `advice` recommends.

    Example:
        >>> fl.fit(houses, "price ~ area").check(houses)["normality"].test
        'Jarque-Bera'
    """

    verdict: Verdict
    test: str
    statistic: float
    p_value: float
    effect: str
    meaning: str = ""
    advice: str = ""
    formula: str = ""
    cures: tuple[Cure, ...] = ()

    def __str__(self) -> str:
        test_text = "" if math.isnan(self.statistic) else f" ({self.test} {format_number(self.statistic, 3)})"
        sentences = dict.fromkeys(filter(None, [self.effect, self.meaning, *self.advice.splitlines()]))
        return "\n".join([f"{self.verdict.upper()}{test_text}", *map(wrapped, sentences)])

    @property
    def advice_without_formula(self) -> str:
        """`advice` without its final instruction to fit `formula`, for display beside the `cures`."""
        if not self.formula:
            return self.advice
        first_line = self.advice.partition("\n")[0]
        leading_sentences = first_line.rpartition(". ")[0]
        return f"{leading_sentences}."


def describe_finding(check_name: str, finding: Finding, context: AdviceContext) -> Check:
    """Convert a finding to a `Check`. A violation that the model already accounts for has the verdict "warn"."""
    test_name = finding.test_name or _TEST_NAMES[check_name]
    check = Check(finding.verdict, test_name, finding.statistic, finding.p_value, effect="")
    if finding.skip_reason:
        message = f"Not checked: {finding.skip_reason}."
        return replace(check, verdict="skipped", effect=message, advice=message)

    explanation = EXPLAINERS[check_name](finding, finding.details, context)
    if finding.secondary_test:
        secondary_name, p_value = finding.secondary_test
        evidence = f"{test_name} does not detect it, but a {secondary_name} test has p {format_p_value(p_value)}."
        explanation = replace(explanation, effect=f"{explanation.effect} {evidence}")
    if finding.verdict == "skipped":
        effect = f"Inconclusive: too few rows. {explanation.effect} This effect is large, but may be due to chance."
        return replace(check, effect=effect)
    if finding.verdict == "ok":
        return replace(check, effect=explanation.effect)

    advice_items = list(explanation.advice_items)
    if context.formula_trial:
        advice_items.append(_advise_formula_change(check_name, context.formula_trial, context))
    advice_text = " ".join(advice.text for advice in advice_items if advice.text)
    return replace(
        check,
        verdict="warn" if explanation.is_accounted_for else finding.verdict,
        effect=explanation.effect,
        meaning=explanation.meaning,
        advice=advice_text or _DEFAULT_ADVICE,
        formula=context.formula_trial.formula if context.formula_trial else "",
        cures=tuple(advice.recommendation for advice in advice_items if advice.recommendation),
    )


def _advise_formula_change(check_name: str, trial: FormulaRecommendation, context: AdviceContext) -> Advice:
    """Describe a formula trial, followed by the shell-quoted formula on a separate line."""
    trial_text = _describe_trial_outcome(check_name, trial)
    quoted_formula = shlex.quote(trial.formula)
    order_settings = {}
    if context.order and not context.fit.design.timeline.time_column:
        order_settings["order"] = context.order

    if trial.is_from_search:
        search = recommend_search(context.fit, **order_settings)
        return Advice(f"{trial_text} The selected formula is:\n{quoted_formula}", search)

    recommendation = recommend_refit(context.fit, trial.description, trial.formula, **order_settings)
    settings = recommendation.settings if recommendation else {}
    formatted_settings = [
        f"{name}={json.dumps(value, ensure_ascii=False)} (--{name} {shlex.quote(value)})"
        for name, value in settings.items()
        if isinstance(value, str)
    ]
    instruction = f"Fit with {format_phrase_list(formatted_settings)}" if formatted_settings else "Fit"
    return Advice(f"{trial_text} {instruction}:\n{quoted_formula}", recommendation)


def _describe_trial_outcome(check_name: str, trial: FormulaRecommendation) -> str:
    if not compute_violation_score(trial.findings):
        outcome = "has no warnings or failures"
    elif trial.findings[check_name].verdict == "ok":
        outcome = "passes this check"
    else:
        outcome = "has a smaller violation"
    rmse_change = f"from {format_approximate(trial.rmse_before)} to {format_approximate(trial.rmse_after)}"
    return f"{trial.description}: the resulting model {outcome}, and the cross-validated RMSE changes {rmse_change}."
