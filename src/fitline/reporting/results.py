"""The `Checks` and `Holdout` result types, and their text and HTML representations."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from fitline.data.table import Table
from fitline.design.lags import load_columns
from fitline.design.timeline import TimeIndex, Timeline
from fitline.diagnostics.checks import run_checks
from fitline.diagnostics.formula_trials import FormulaRecommender
from fitline.diagnostics.residual_pass import ResidualSums
from fitline.errors import DataError
from fitline.reporting.check_explanations import AdviceContext
from fitline.reporting.check_text import Check, describe_finding
from fitline.reporting.recommendations import Cure
from fitline.reporting.sentences import explain_formula_functions
from fitline.results.fitted_model import FittedModel
from fitline.scores import Scores, build_scores_grid
from fitline.text.display import Displayable
from fitline.text.grid import escape_line, get_text_width, wrapped
from fitline.text.numbers import format_number, format_p_value
from fitline.text.pages import render_template

_VERDICT_WIDTH = 8
_TITLE_WIDTH = 20
_INDENT = " " * _VERDICT_WIDTH
_ADVICE_PREFIX = "→ ".rjust(_VERDICT_WIDTH)


class LabeledCheck(NamedTuple):
    """A check with its display title, and its formatted test statistic and p-value."""

    title: str
    test_text: str
    check: Check


@dataclass(frozen=True, repr=False)
class Checks(Mapping[str, Check]):
    """A mapping from each assumption's name to its `Check`. It prints every verdict with its advice.

    The names are "linearity", "constant_variance", "independence", "normality", "collinearity" and "influence".

    Example:
        >>> fl.fit(houses, "price ~ area").check(houses)["collinearity"].verdict
        'ok'
    """

    _checks: dict[str, Check]

    def __getitem__(self, name: str) -> Check:
        return self._checks[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._checks)

    def __len__(self) -> int:
        return len(self._checks)

    def get_labeled_checks(self) -> list[LabeledCheck]:
        """Return each check with its display title and its formatted test result."""
        return [
            LabeledCheck(name.replace("_", " ").capitalize(), _format_test_result(check), check)
            for name, check in self.items()
        ]

    def line(self) -> str:
        """Return a one-line summary of the verdicts."""
        verdicts = [f"{name.replace('_', ' ')} {check.verdict}" for name, check in self.items()]
        return f"Checks: {', '.join(verdicts)}."

    def format_text(self, format_command: Callable[[Cure], str] | None = None) -> str:
        """Format every verdict with its advice. If `format_command` is given, add a command for each `Cure`."""
        return "\n\n".join(_format_check(labeled, format_command) for labeled in self.get_labeled_checks())

    def __repr__(self) -> str:
        return self.format_text()

    def _repr_html_(self) -> str:
        return render_template("notebook.html", checks=self)


def diagnose_model(
    fit: FittedModel, residual_statistics: ResidualSums, timeline: Timeline, trial_table: Table | None
) -> Checks:
    """Run and describe the checks. If `trial_table` is given, fit alternative formulas to it for each violation."""
    findings = run_checks(fit, residual_statistics, timeline.time_column)
    trial_runner = None
    if trial_table is not None:
        trial_runner = FormulaRecommender(fit, trial_table, timeline, residual_statistics, findings)

    is_dependent = findings["independence"].verdict in ("warn", "fail")
    has_regular_periods = is_dependent and trial_table is not None and _has_regular_periods(fit, trial_table, timeline)
    checks = {}
    for name, finding in findings.items():
        is_violated = finding.verdict in ("warn", "fail")
        best_trial = trial_runner.find_recommendation(name) if trial_runner and is_violated else None
        checks[name] = describe_finding(
            name, finding, AdviceContext(fit, timeline.time_column, best_trial, has_regular_periods)
        )
    return Checks(checks)


def _has_regular_periods(fit: FittedModel, table: Table, timeline: Timeline) -> bool:
    if timeline.time_column is None:
        return False
    try:
        TimeIndex.from_batch(load_columns(table, timeline.column_names, fit.design.apply_training_schemas), timeline)
    except DataError:
        return False
    return True


def _format_check(labeled: LabeledCheck, format_command: Callable[[Cure], str] | None) -> str:
    check = labeled.check
    label = check.verdict.upper().ljust(_VERDICT_WIDTH) + labeled.title.ljust(_TITLE_WIDTH)
    heading = (label + labeled.test_text).rstrip()
    lines = [heading]
    if len(heading) > get_text_width():
        lines = [label.rstrip(), wrapped(labeled.test_text, _INDENT)]
    lines.append(wrapped(f"{check.effect} {check.meaning}", _INDENT))
    if check.meaning:
        lines.extend(_format_advice_lines(check, format_command))
    return "\n".join(lines)


def _format_advice_lines(check: Check, format_command: Callable[[Cure], str] | None) -> Iterator[str]:
    """Yield the advice, followed by the recommended formula or commands, which are never wrapped."""
    advice = check.advice_without_formula if format_command else check.advice
    advice_text, _, formula = advice.partition("\n")
    yield wrapped(advice_text, _ADVICE_PREFIX)
    if formula:
        yield _INDENT + escape_line(formula)
    function_help = explain_formula_functions(formula)
    if function_help:
        yield wrapped(function_help, _INDENT)
    if format_command:
        for recommendation in check.cures:
            yield f"{_INDENT}$ {escape_line(format_command(recommendation))}"


def _format_test_result(check: Check) -> str:
    if math.isnan(check.statistic):
        return ""
    text = f"{check.test} {format_number(check.statistic, 3)}"
    if not math.isnan(check.p_value):
        text += f", p {format_p_value(check.p_value)}"
    return text


@dataclass(frozen=True)
class Holdout(Displayable):
    """A comparison of a model's training and held-out scores. It prints as a table and a sentence.

    Attributes:
        training: The scores on the training rows.
        held_out: The scores on the held-out (test) rows.
        verdict: A sentence that states whether the model is overfitted.

    Example:
        >>> train, test = fl.split(houses)
        >>> fl.fit(train, "price ~ area").holdout(train, test).held_out.n
        80
    """

    training: Scores
    held_out: Scores
    verdict: str

    def __str__(self) -> str:
        grid = build_scores_grid({"training": self.training, "held out": self.held_out})
        return f"{grid}\n{wrapped(self.verdict)}"
