"""Regression tables that compare several models, one model per column."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from fitline.errors import FitlineError, suggest_name, validate_choice
from fitline.output import PathLike, write_atomically, write_text
from fitline.postestimation.random_effects import compute_variance_fractions
from fitline.postestimation.statistics import compute_coefficient_table, compute_stats
from fitline.reporting.mixed_text import build_variance_grid
from fitline.reporting.sentences import format_target
from fitline.results.fitted_model import FittedModel
from fitline.text.grid import Grid, escape_line, wrapped
from fitline.text.latex import LATEX_MATH_COMMANDS
from fitline.text.numbers import format_number, format_r2
from fitline.text.pages import render_template

DEFAULT_STAR_THRESHOLDS = (0.05, 0.01, 0.001)
_LATEX_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "²": r"\textsuperscript{2}",
    "–": "--",
    **{character: rf"\ensuremath{{{command}}}" for character, command in LATEX_MATH_COMMANDS.items()},
}
_MARKDOWN_SPECIAL_CHARACTER = re.compile(r"[\\`*_\[\]<>|&$~#!]")
_MINUS_SIGN = re.compile(r"(?<![\w-])-(?=\d)")
_INTERACTION_SEPARATOR = re.compile(r":(?![^\[]*\])")  # A colon outside the brackets of a level name.


@dataclass(frozen=True, repr=False)
class ModelTable:
    """A regression table. It prints as text and displays as HTML in a notebook. Names are escaped in every format.

    Attributes:
        header: An empty cell, followed by the name of each model.
        body: Two rows for each coefficient: the estimates, then their standard errors or confidence intervals.
        foot: One row for each model-level statistic.
        note: The legend for the brackets and significance stars.

    Example:
        >>> fl.table([model]).foot[1]
        ['n', '400']
    """

    header: list[str]
    body: list[list[str]]
    foot: list[list[str]]
    note: str

    def __repr__(self) -> str:
        grid = Grid(self.header, [*self.body, *self.foot])
        header_line, rule, *row_lines = str(grid).split("\n")
        row_lines.insert(len(self.body), rule)
        return "\n".join([header_line, rule, *row_lines, wrapped(self.note)])

    def to_markdown(self) -> str:
        """Return a Markdown pipe table."""
        rows = [self.header, *self.body, *self.foot]
        lines = ["| " + " | ".join(map(_escape_markdown, row)) + " |" for row in rows]
        model_count = len(self.header) - 1
        lines.insert(1, "|:--" + "|:-:" * model_count + "|")
        return "\n".join([*lines, "", _escape_markdown(self.note), ""])

    def to_latex(self) -> str:
        """Return a LaTeX `tabular` environment that requires no packages."""
        column_count = len(self.header)
        alignments = "l" + "c" * (column_count - 1)
        lines = [rf"\begin{{tabular}}{{{alignments}}}"]
        for section in ([self.header], self.body, self.foot):
            lines.append(r"\hline")
            lines.extend(" & ".join(map(_escape_latex, row)) + r" \\" for row in section)
        note_line = rf"\multicolumn{{{column_count}}}{{l}}{{\footnotesize {_escape_latex(self.note)}}}"
        return "\n".join([*lines, r"\hline", note_line, r"\end{tabular}", ""])

    def to_html(self) -> str:
        """Return an HTML table. Its styles are inline, so they are preserved when pasted into a word processor."""
        return render_template("model_table.html", table=self)

    def write(self, path: PathLike) -> None:
        """Write the table in the format given by the extension of `path`: .txt, .md, .tex, .html or .xlsx."""
        formatters = {".txt": self.__repr__, ".md": self.to_markdown, ".tex": self.to_latex, ".html": self.to_html}
        extension = Path(path).suffix.lower()
        validate_choice("The file extension", extension, [*formatters, ".xlsx"])
        if extension == ".xlsx":
            self._write_workbook(Path(path))
            return
        text = formatters[extension]()
        if extension == ".html":
            text = '<meta charset="utf-8">\n' + text
        write_text(path, text)

    def _write_workbook(self, path: Path) -> None:
        """Write every cell as text, so that a spreadsheet neither evaluates a name nor reads (0.5) as negative."""
        from xlsxwriter import Workbook

        with write_atomically(path) as temporary_path, temporary_path.open("wb") as file, Workbook(file) as workbook:
            sheet = workbook.add_worksheet()
            rows = [self.header, *self.body, *self.foot]
            for row_index, row in enumerate(rows):
                for column_index, cell in enumerate(row):
                    sheet.write_string(row_index, column_index, cell)
            sheet.autofit()
            sheet.write_string(len(rows), 0, self.note)

    def _repr_html_(self) -> str:
        return self.to_html()


def _escape_markdown(text: str) -> str:
    return _MARKDOWN_SPECIAL_CHARACTER.sub(r"\\\g<0>", escape_line(text))


def _escape_latex(text: str) -> str:
    escaped_text = escape_line(text).translate(str.maketrans(_LATEX_ESCAPES))
    return _MINUS_SIGN.sub("$-$", escaped_text)


def tabulate_models(
    fits: Sequence[FittedModel],
    names: Sequence[str],
    labels: Mapping[str, str],
    level: float | None,
    star_thresholds: Sequence[float],
    digits: int,
    keep: Sequence[str] | None,
    drop: Sequence[str],
) -> ModelTable:
    """Build a regression table.

    Args:
        fits: The models, in column order.
        names: The column heading of each model.
        labels: Display names, by term name.
        level: The level of the confidence intervals to show, or None to show standard errors.
        star_thresholds: In descending order. An estimate gets a star for each that its p-value is below.
        digits: The number of significant digits.
        keep, drop: The coefficients or terms to show, in order (all if None), and those to omit.
    """
    row_pairs: dict[frozenset[str], tuple[list[str], list[str]]] = {}
    empty_cells = [""] * len(fits)
    for column_index, fit in enumerate(fits, 1):
        for coefficient in compute_coefficient_table(fit, level or 0.95).iter_rows(named=True):
            term = coefficient["term"]
            key = frozenset(_INTERACTION_SEPARATOR.split(term))  # `a:b` and `b:a` are the same term.
            if key not in row_pairs:
                row_pairs[key] = ([labels.get(term, term), *empty_cells], ["", *empty_cells])
            estimate_row, uncertainty_row = row_pairs[key]
            estimate_row[column_index] = _format_estimate(coefficient, star_thresholds, digits)
            uncertainty_row[column_index] = _format_uncertainty(coefficient, level, digits)
    dropped_keys = _match_coefficients(row_pairs, drop)
    kept_keys = row_pairs if keep is None else _match_coefficients(row_pairs, keep)
    body = [row for key in kept_keys if key not in dropped_keys for row in row_pairs[key]]

    footers = [_build_footer(fit) for fit in fits]
    titles = dict.fromkeys(title for footer in footers for title in footer)
    footer_rows = [[title, *(footer.get(title, "") for footer in footers)] for title in titles]

    note = f"{100 * level:g}% confidence intervals in brackets." if level else "Standard errors in parentheses."
    if star_thresholds:
        legends = (f"{'*' * count} p < {threshold:g}" for count, threshold in enumerate(star_thresholds, 1))
        note += f" {', '.join(legends)}."
    return ModelTable(["", *names], body, footer_rows, note)


def _match_coefficients(keys: Collection[frozenset[str]], names: Sequence[str]) -> list[frozenset[str]]:
    """Return the coefficients that `names` identify, by their own name or by their term's, with or without C()."""
    matches = []
    for name in names:
        factors = frozenset(_INTERACTION_SEPARATOR.split(name))
        name_matches = [
            key
            for key in keys
            if key == factors or _remove_levels(key) == factors or _remove_levels(key, unwrap=True) == factors
        ]
        if not name_matches:
            raise FitlineError(f"No model has the term `{name}`. {suggest_name(name, [':'.join(key) for key in keys])}")
        matches += name_matches
    return list(dict.fromkeys(matches))


def _remove_levels(factors: frozenset[str], *, unwrap: bool = False) -> frozenset[str]:
    names = (factor.partition("[")[0] for factor in factors)
    return frozenset(re.sub(r"^C\((.*)\)$", r"\1", name) if unwrap else name for name in names)


def _format_estimate(coefficient: Mapping[str, float], star_thresholds: Sequence[float], digits: int) -> str:
    text = format_number(coefficient["estimate"], digits, keep_trailing_zeros=True)
    return text + "*" * sum(coefficient["p_value"] < threshold for threshold in star_thresholds)


def _format_uncertainty(coefficient: Mapping[str, float], level: float | None, digits: int) -> str:
    """Format the confidence interval if `level` is given, and otherwise the standard error."""
    if math.isnan(coefficient["std_error"]):
        return ""
    if level:
        ci_low = format_number(coefficient["ci_low"], digits, keep_trailing_zeros=True)
        ci_high = format_number(coefficient["ci_high"], digits, keep_trailing_zeros=True)
        return f"[{ci_low}, {ci_high}]"
    return f"({format_number(coefficient['std_error'], digits, keep_trailing_zeros=True)})"


def _build_footer(fit: FittedModel) -> dict[str, str]:
    """Return one model's footer cells, by row title."""
    stats = compute_stats(fit)
    footer = {
        "Target": format_target(fit),
        "n": f"{stats.n:,}",
        "R²": format_r2(stats.r2),
        "Std. errors": _get_standard_error_label(fit),
    }
    fixed_effects = fit.design_spec.fixed_effects
    if fixed_effects:
        footer["Fixed effects"] = ", ".join(factor.name for factor in fixed_effects.factors)
        footer["Within R²"] = format_r2(stats.within_r2)
    for factor in fit.design_spec.random_effects:
        footer[f"Levels of {factor.name}"] = f"{factor.keys.height:,}"
    if variance_grid := build_variance_grid(fit):
        footer |= {f"{group}: {parameter}": estimate for group, _, parameter, estimate in variance_grid.rows}
        del footer["R²"]
        fractions = compute_variance_fractions(fit)
        footer |= {
            "Marginal R²": format_r2(fractions.marginal_r2),
            "Conditional R²": format_r2(fractions.conditional_r2),
        }
    if fit.result.ar_coefficients:
        footer["AR coefficients"] = ", ".join(format_number(value, 3) for value in fit.result.ar_coefficients)
    method = "selected" if fit.result.selection else fit.estimator.label
    if method:
        footer["Method"] = method
    return footer


def _get_standard_error_label(fit: FittedModel) -> str:
    if not fit.covariance:
        return "none"
    label = fit.covariance.label or "classical"
    if fit.result.loss.quantile is not None and label == "classical":
        return "by local density"
    return fit.covariance_estimator.short_label or label
