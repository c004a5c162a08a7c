"""The model summary: its sections as data, and their layout as text."""

import math
from dataclasses import dataclass

import numpy as np
import polars as pl

from fitline.estimators.capabilities import SearchRecord
from fitline.postestimation.statistics import compute_coefficient_table, compute_stats
from fitline.reporting import sentences
from fitline.reporting.mixed_text import build_variance_grid
from fitline.reporting.notes import collect_notes
from fitline.results.fitted_model import FittedModel
from fitline.text.grid import Grid, format_cost_curve, get_text_width, wrapped
from fitline.text.numbers import choose_significant_digits, format_number, format_p_value

_MAX_SEARCH_STEPS = 30
_MAX_UNTRUNCATED_COEFFICIENTS = 40
_TRUNCATED_COEFFICIENT_COUNT = 20
_MIN_EQUATION_TERMS = 2
_MAX_EQUATION_TERMS = 8
_EQUATION_INDENT = " " * 4
_CRITICAL_VALUE = 2  # Approximate, for a 95% confidence interval.
_MIN_RANKED_STATISTIC = 2.001  # Above `_CRITICAL_VALUE`, so that insignificant effects keep a small positive score.


@dataclass(frozen=True)
class Summary:
    """The sections of a model summary, shared by the terminal, the notebook display and the HTML report.

    Attributes:
        title: The type of model and its target.
        equation: The fitted equation, truncated if it has many terms.
        sample_text: The numbers of used and dropped rows.
        coefficient_grid: The coefficient table.
        truncation_notice: How to show all coefficients, or "" if the table is complete.
        goodness_of_fit: The explained variance and the typical error, in sentences.
        statistics_lines: R², the F test and the information criteria.
        methods: The differences from ordinary least squares.
        notes: The text of each note.
    """

    title: str
    equation: str
    sample_text: str
    coefficient_grid: Grid
    truncation_notice: str
    variance_grid: Grid | None
    goodness_of_fit: str
    statistics_lines: list[str]
    methods: list[str]
    notes: list[str]

    @staticmethod
    def from_fit(
        fit: FittedModel, *, full: bool = False, level: float = 0.95, prediction_error_text: str = ""
    ) -> "Summary":
        """Summarize a fitted model.

        Args:
            fit: The model to summarize.
            full: Whether to include every coefficient and the unabridged text of every note.
            level: The confidence level of the intervals.
            prediction_error_text: A sentence on the held-out error, which replaces the one on the training error.
        """
        coefficients = compute_coefficient_table(fit, level)
        stats = compute_stats(fit)
        coefficient_count = coefficients.height
        truncation_notice = ""
        if not full and coefficient_count > _MAX_UNTRUNCATED_COEFFICIENTS:
            coefficients = _select_top_coefficients(coefficients)
            truncation_notice = (
                f"Showing the {coefficients.height} most important of {coefficient_count:,} coefficients. "
                "To show all, use --all or model.summary(full=True)."
            )

        sample_text = ""
        goodness_of_fit = ""
        statistics_lines = []
        if fit.training_summary.row_count:
            sample_text = sentences.describe_sample(fit, stats)
            goodness_of_fit = sentences.describe_goodness_of_fit(fit, stats, prediction_error_text)
            statistics_lines = sentences.format_fit_statistics(fit, stats)

        if full:
            notes = [note.text for note in collect_notes(fit)]
        else:
            notes = [note.summary_text or note.text for note in collect_notes(fit)]

        has_standard_errors = bool(fit.covariance)
        return Summary(
            title=sentences.format_title(fit),
            equation=_format_short_equation(fit),
            sample_text=sample_text,
            coefficient_grid=build_coefficient_grid(coefficients, has_standard_errors=has_standard_errors, level=level),
            truncation_notice=truncation_notice,
            variance_grid=build_variance_grid(fit),
            goodness_of_fit=goodness_of_fit,
            statistics_lines=statistics_lines,
            methods=list(sentences.describe_methods(fit)),
            notes=notes,
        )

    def __str__(self) -> str:
        sections = [
            [wrapped(self.title), wrapped(self.sample_text)],
            [wrapped(self.equation, _EQUATION_INDENT)],
            [str(self.coefficient_grid), wrapped(self.truncation_notice)],
            [str(self.variance_grid or "")],
            [wrapped(line) for line in [self.goodness_of_fit, *self.statistics_lines]],
            [wrapped(method) for method in self.methods],
        ]
        if self.notes:
            sections.append(["Notes", *(wrapped(note, "- ") for note in self.notes)])
        section_texts = ["\n".join(filter(None, lines)) for lines in sections]
        return "\n\n".join(filter(None, section_texts))


def _format_short_equation(fit: FittedModel) -> str:
    """Format the whole equation if it has few terms, and otherwise as many terms as fit on one line."""
    if len(fit.design_spec.column_keys) <= _MAX_EQUATION_TERMS:
        return sentences.format_equation(fit)
    max_length = get_text_width() - len(_EQUATION_INDENT)
    for term_count in range(_MAX_EQUATION_TERMS, _MIN_EQUATION_TERMS, -1):
        equation = sentences.format_equation(fit, term_count)
        if len(equation) <= max_length:
            return equation
    return sentences.format_equation(fit, _MIN_EQUATION_TERMS)


def _select_top_coefficients(coefficients: pl.DataFrame) -> pl.DataFrame:
    """Select the intercept and the largest standardized coefficients, ranked by lower confidence limit if defined."""
    magnitudes = np.abs(coefficients["standardized"].to_numpy())
    t_statistics = np.abs(coefficients["statistic"].to_numpy())
    lower_limit_fractions = 1 - _CRITICAL_VALUE / t_statistics.clip(_MIN_RANKED_STATISTIC)
    scores = np.nan_to_num(magnitudes * np.where(np.isnan(t_statistics), 1.0, lower_limit_fractions))
    scores[coefficients["term"].to_numpy() == "Intercept"] = math.inf
    top_indices = np.argsort(-scores, kind="stable")[:_TRUNCATED_COEFFICIENT_COUNT]
    if scores[1:].any():
        top_indices = top_indices[scores[top_indices] > 0]
    return coefficients[top_indices]


def build_coefficient_grid(coefficients: pl.DataFrame, *, has_standard_errors: bool, level: float = 0.95) -> Grid:
    """Format a coefficient table, with as many significant digits as each standard error justifies."""
    if not has_standard_errors:
        rows = [
            [row["term"], format_number(row["estimate"], 5), format_number(row["standardized"], 2)]
            for row in coefficients.iter_rows(named=True)
        ]
        return Grid(["Term", "Estimate", "Standardized"], rows)

    rows = []
    for row in coefficients.iter_rows(named=True):
        digits = choose_significant_digits(row["estimate"], row["std_error"])
        digits_by_column = {"estimate": digits, "std_error": 3, "ci_low": digits - 1, "ci_high": digits - 1}
        cells = [format_number(row[name], count, keep_trailing_zeros=True) for name, count in digits_by_column.items()]
        rows.append([row["term"], *cells, format_p_value(row["p_value"])])
        if "df" in row:
            rows[-1].insert(-1, format_number(row["df"], 3))
    percentage = f"{100 * level:g}%"
    test_headings = ["df", "p-value"] if "df" in coefficients.columns else ["p-value"]
    return Grid(["Term", "Estimate", "Std. error", f"{percentage} low", f"{percentage} high", *test_headings], rows)


def summarize_training(fit: FittedModel, *, full: bool) -> str:
    """Format the steps of a model search or the cost curve of gradient descent. Return "" for other fits."""
    search = fit.result.selection
    if search:
        if not full and len(search.steps) > _MAX_SEARCH_STEPS:
            return f"To show the {len(search.steps)} steps of the search, use --all."
        return str(build_selection_grid(search))
    descent = fit.result.descent
    if descent:
        epochs, costs = descent.history[:, :2].T
        return format_cost_curve(epochs, costs)
    return ""


def build_selection_grid(search: SearchRecord) -> Grid:
    """Tabulate a search: the change at each step or, for best-subset search, the terms of each candidate."""
    is_best_subset = search.method == "best"
    rows = []
    for step in search.steps:
        default_label = step.terms if is_best_subset else "start"
        marker = "selected" if step.chosen else ""
        rows.append([step.change or default_label, format_number(step.score, 6), marker])
    step_heading = "Terms" if is_best_subset else "Step"
    score_heading = "CV RMSE" if search.criterion == "cv" else search.criterion.upper()
    return Grid([step_heading, score_heading, ""], rows)
