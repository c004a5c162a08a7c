"""Evaluate candidate formulas for a violated assumption.

A formula is recommended only if it reduces that violation, does not increase the violation score of all checks, and
predicts no worse than the original model.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice

from fitline.caching import cached_property
from fitline.data.collect import load_into_memory
from fitline.data.table import Table
from fitline.data.views import sample_rows
from fitline.design.complete_cases import get_value_columns
from fitline.design.timeline import Timeline
from fitline.diagnostics.candidate_formulas import (
    FUNCTIONAL_FORM_CHECKS,
    CandidateFormula,
    iter_candidate_formulas,
    iter_time_series_formulas,
)
from fitline.diagnostics.checks import run_checks
from fitline.diagnostics.finding import Finding
from fitline.diagnostics.residual_pass import ResidualSums, compute_residual_sums
from fitline.errors import FitlineError
from fitline.estimators.penalties import Ridge
from fitline.fitting.pipeline import FitPlan, fit_problem, plan_refit
from fitline.formula.operations import format_node
from fitline.model_selection.cross_validation import compute_held_out_errors
from fitline.model_selection.search import select_terms_automatically
from fitline.options.rows import Folds
from fitline.results.fitted_model import FittedModel
from fitline.specification.model_spec import has_default_estimator

_MAX_TRIAL_ROWS = 20_000
_MAX_RMSE_RATIO = 1.01  # A held-out RMSE within this ratio counts as equally good.
_MAX_EFFECT_SIZE_RATIO = 0.7  # A violation counts as reduced below this ratio.
_WIDE_MODEL_COLUMNS = 100  # A wider model gets fewer folds and candidates.
_MAX_WIDE_MODEL_CANDIDATES = 2
_MAX_SEARCH_COLUMNS = 30
_NEGLIGIBLE_RIDGE_STRENGTH = 1e-9
_VERDICT_WEIGHTS = {"warn": 1, "fail": 3}


@dataclass(frozen=True)
class FormulaRecommendation:
    """A changed formula, the findings of its checks, and the held-out RMSE before and after the change.

    `is_from_search` is True if the formula is the one that `select` chooses.
    """

    description: str
    formula: str
    findings: Mapping[str, Finding]
    rmse_before: float
    rmse_after: float
    is_from_search: bool = False


def compute_violation_score(findings: Mapping[str, Finding]) -> int:
    """Sum 1 for each warning and 3 for each failure."""
    return sum(_VERDICT_WEIGHTS.get(finding.verdict, 0) for finding in findings.values())


class FormulaRecommender:
    """Fits and cross-validates candidate formulas, on a sample if the table is large.

    `sums` and `findings` are those of the original model `fit`.
    """

    def __init__(
        self, fit: FittedModel, table: Table, timeline: Timeline, sums: ResidualSums, findings: Mapping[str, Finding]
    ) -> None:
        self._fit = fit
        self._table = table
        self._timeline = timeline
        self._sums = sums
        self._findings = findings
        self._is_wide = len(fit.design_spec.column_keys) > _WIDE_MODEL_COLUMNS
        self._folds = self._choose_folds()
        self._evaluation_cache: dict[CandidateFormula, FormulaRecommendation | None] = {}

    def find_recommendation(self, check_name: str) -> FormulaRecommendation | None:
        """Return the best candidate, or the automatic search's formula if its violation score is clearly lower."""
        best = self._find_best_candidate(check_name)
        score_limit = compute_violation_score(best.findings) - 1 if best else compute_violation_score(self._findings)
        if score_limit <= 0 or check_name not in FUNCTIONAL_FORM_CHECKS:
            return best
        searched = self._search_recommendation
        if searched is None or not self._is_improvement(searched, check_name):
            return best
        return searched if compute_violation_score(searched.findings) < score_limit else best

    def _choose_folds(self) -> Folds:
        if self._is_wide:
            fold_count = 3
        elif self._timeline.time_column:
            fold_count = 5
        else:
            fold_count = 10
        fold_count = min(fold_count, int(self._fit.training_summary.row_count))
        return Folds(max(2, fold_count), order=self._timeline.time_column)

    def _find_best_candidate(self, check_name: str) -> FormulaRecommendation | None:
        """Among the improvements that predict best, return the simplest, preferring one that passes the check."""
        max_candidates = _MAX_WIDE_MODEL_CANDIDATES if self._is_wide else None
        improvements = []
        for candidate in islice(self._iter_candidates(check_name), max_candidates):
            if candidate not in self._evaluation_cache:
                self._evaluation_cache[candidate] = self._evaluate_candidate(candidate)
            trial = self._evaluation_cache[candidate]
            if trial and self._is_improvement(trial, check_name):
                improvements.append(trial)
        min_rmse = min((trial.rmse_after for trial in improvements), default=0.0)
        most_accurate = (trial for trial in improvements if trial.rmse_after <= _MAX_RMSE_RATIO * min_rmse)
        return min(most_accurate, key=lambda trial: trial.findings[check_name].verdict != "ok", default=None)

    def _is_improvement(self, trial: FormulaRecommendation, check_name: str) -> bool:
        finding = trial.findings[check_name]
        max_effect_size = _MAX_EFFECT_SIZE_RATIO * self._findings[check_name].effect_size
        is_reduced = finding.verdict == "ok" or finding.effect_size < max_effect_size
        is_no_worse = compute_violation_score(trial.findings) <= compute_violation_score(self._findings)
        return is_reduced and is_no_worse and trial.rmse_after <= _MAX_RMSE_RATIO * trial.rmse_before

    def _iter_candidates(self, check_name: str) -> Iterator[CandidateFormula]:
        yield from iter_candidate_formulas(check_name, self._findings[check_name], self._fit, self._sums)
        if check_name not in ("linearity", "independence"):
            return
        time_column = self._timeline.time_column
        sample = self._sums.sample_diagnostics
        column_samples = dict(zip(self._sums.input_columns, sample.input_values, strict=True))
        if time_column:
            column_samples[time_column] = sample.time
        date_samples = {
            name: values for name, values in column_samples.items() if self._table.get_schema(name).dtype == "date"
        }
        # Lags are undefined on a random sample, whose rows are not consecutive.
        allow_lag = time_column is not None and self._fit.training_summary.row_count <= _MAX_TRIAL_ROWS
        yield from iter_time_series_formulas(self._fit.design.formula, date_samples, allow_lag=allow_lag)

    @cached_property
    def _baseline_plan(self) -> FitPlan:
        table = self._table
        if self._fit.training_summary.row_count > _MAX_TRIAL_ROWS:
            request = self._fit.design.build_column_request().with_columns(*self._timeline.column_names)
            table = load_into_memory(sample_rows(table, table.count(), _MAX_TRIAL_ROWS), request)
        plan = plan_refit(self._fit, table)
        return replace(plan, request=replace(plan.request, timeline=self._timeline))

    @cached_property
    def _baseline_rmse(self) -> float:
        try:
            return self._compute_held_out_rmse(self._baseline_plan)
        except FitlineError:
            return math.nan

    def _compute_held_out_rmse(self, plan: FitPlan) -> float:
        if self._is_wide and plan.estimator.has_hat_matrix:
            # A negligible ridge penalty avoids the exact detection of aliased columns in every fold.
            plan = replace(plan, spec=replace(plan.spec, penalty=Ridge(_NEGLIGIBLE_RIDGE_STRENGTH)))
        return compute_held_out_errors(plan, self._folds).compute_scores().rmse

    def _create_trial_plan(self, formula_text: str) -> FitPlan:
        """Plan a fit of `formula_text` that drops the rows that the original model drops."""
        plan = self._baseline_plan.with_formula(formula_text)
        return plan if self._fit.design.imputation else plan.with_required_columns(get_value_columns(self._fit.design))

    def _format_candidate(self, candidate: CandidateFormula) -> str:
        """Format the formula, with the user's own right-hand side if only the target changes."""
        formula_text = str(candidate.formula)
        original = self._fit.design.formula
        if candidate.formula.terms != original.terms or self._fit.result.selection:
            return formula_text
        if "~" in original.target_column:
            right_side = formula_text.rpartition("~")[2]
        else:
            right_side = self._fit.spec.formula.partition("~")[2]
        return f"{format_node(candidate.formula.target, as_source=True)} ~{right_side}".removesuffix(" ~")

    def _evaluate_candidate(self, candidate: CandidateFormula) -> FormulaRecommendation | None:
        """Fit, check and cross-validate `candidate`. Return None if that fails, as for the log of a negative number."""
        formula_text = self._format_candidate(candidate)
        try:
            needs_explicit_terms = "~" not in formula_text and self._baseline_plan.problem.table is not self._table
            plan = self._create_trial_plan(str(candidate.formula) if needs_explicit_terms else formula_text)
            findings = self._run_trial_checks(fit_problem(plan.spec, plan.problem), plan)
            rmse_before = self._baseline_rmse
            rmse_after = self._compute_held_out_rmse(plan)
        except FitlineError:
            return None
        return FormulaRecommendation(candidate.description, formula_text, findings, rmse_before, rmse_after)

    @property
    def _is_searchable(self) -> bool:
        fit = self._fit
        formula = fit.design.formula
        return (
            has_default_estimator(fit.refit_spec)
            and formula.has_only_ordinary_terms
            and not fit.result.selection
            and fit.spec.se == "classical"
            and len(fit.design_spec.column_keys) <= _MAX_SEARCH_COLUMNS
        )

    @cached_property
    def _search_recommendation(self) -> FormulaRecommendation | None:
        if not self._is_searchable:
            return None
        try:
            plan = self._create_trial_plan(self._baseline_plan.request.formula_text)
            selected_fit = select_terms_automatically(plan, Folds(order=self._timeline.time_column))
            if selected_fit.design.formula.terms == self._fit.design.formula.terms:
                return None
            rmse_after = self._compute_held_out_rmse(plan_refit(selected_fit, plan.problem.table))
            findings = self._run_trial_checks(selected_fit, plan)
        except FitlineError:
            return None
        return FormulaRecommendation(
            description="Let `select` search for curves and interactions",
            formula=str(selected_fit.design.formula),
            findings=findings,
            rmse_before=self._baseline_rmse,
            rmse_after=rmse_after,
            is_from_search=True,
        )

    def _run_trial_checks(self, fit: FittedModel, plan: FitPlan) -> dict[str, Finding]:
        """Run the checks without the robust refit, so masked outliers count only against the original model."""
        sums = compute_residual_sums(fit, plan.problem.table, self._timeline.time_column, self._timeline.entity_column)
        return run_checks(fit, replace(sums, robust_fit_sample=None), self._timeline.time_column)
