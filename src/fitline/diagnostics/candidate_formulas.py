"""Candidate formulas that may correct a violated assumption."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from fitline.arrays import Floats
from fitline.diagnostics.collinearity import CollinearityDetails
from fitline.diagnostics.finding import Finding
from fitline.diagnostics.linearity import LinearityDetails
from fitline.diagnostics.residual_pass import ResidualSums
from fitline.errors import format_phrase_list
from fitline.formula.expression import Node, make_column_node, make_power_node, quote_column_name, split_integer_power
from fitline.formula.operations import format_node
from fitline.formula.seasons import make_season_node
from fitline.formula.terms import Formula, Term, format_term
from fitline.preprocessing.seasonality import iter_candidate_seasonal_terms
from fitline.results.fitted_model import FittedModel

FUNCTIONAL_FORM_CHECKS = ("linearity", "constant_variance", "normality")  # One new formula often corrects all three.
_MAX_LOGGED_FEATURES = 5
_FOURIER_PAIR_COUNTS = (2, 5)
_SPLINE_DEGREES_OF_FREEDOM = (3.0, 5.0)


@dataclass(frozen=True)
class CandidateFormula:
    """A formula, with the change that produces it described as an instruction."""

    formula: Formula
    description: str


def iter_candidate_formulas(
    check_name: str, finding: Finding, fit: FittedModel, sums: ResidualSums
) -> Iterator[CandidateFormula]:
    """Yield formulas with a curve, an interaction, logarithms or fewer terms, the simplest first."""
    formula = fit.design.formula
    details = finding.details
    if isinstance(details, LinearityDetails) and details.column:
        column = details.column
        yield from _iter_curve_formulas(formula, column, details.is_quadratic, _is_positive_column(fit, column))
    if isinstance(details, LinearityDetails) and details.interaction:
        interaction = tuple(map(make_column_node, details.interaction))
        description = f"Add the interaction {format_term(interaction, as_source=True)}"
        yield CandidateFormula(replace(formula, terms=(*formula.terms, interaction)), description)
    if isinstance(details, CollinearityDetails):
        terms = tuple(term for index, term in enumerate(formula.terms) if index not in details.worst_term_indices)
        yield CandidateFormula(replace(formula, terms=terms), f"Drop {details.term_names[0]}")
    if check_name in FUNCTIONAL_FORM_CHECKS and sums.min_target > 0 and not formula.is_transformed:
        yield from _iter_log_formulas(fit)


def iter_time_series_formulas(
    formula: Formula, date_samples: Mapping[str, Floats], *, allow_lag: bool
) -> Iterator[CandidateFormula]:
    """Yield formulas that add a seasonal term, the lagged target, or both.

    `date_samples` has a sample of each date column in days, which determines the feasible seasonal periods.
    """
    existing_seasons = {(node.args, node.values[1]) for term in formula.terms for node in term if node.op == "season"}
    additions: list[tuple[Node, ...]] = []
    for name, days in date_samples.items():
        for season in iter_candidate_seasonal_terms(name, days):
            max_pair_count = int(season.values[0])
            period = season.values[1]
            if (season.args, period) not in existing_seasons:
                pair_counts = sorted({min(count, max_pair_count) for count in _FOURIER_PAIR_COUNTS})
                additions += [(make_season_node(season.args[0], count, period),) for count in pair_counts]
    lagged_target = make_column_node(f"lag({format_node(formula.target, as_source=True)})")
    if allow_lag and lagged_target.name not in formula.feature_columns:
        additions += [(lagged_target,), *((*nodes, lagged_target) for nodes in additions)]
    for nodes in additions:
        terms = tuple(sorted((*formula.terms, *((node,) for node in nodes)), key=len))
        names = [format_node(node, as_source=True) for node in nodes]
        yield CandidateFormula(replace(formula, terms=terms), f"Add {format_phrase_list(names)}")


def _is_positive_column(fit: FittedModel, name: str) -> bool:
    minimum = fit.training_summary.row_summary.ranges.get(name, (0, 0))[0]
    return fit.design.schemas[name].dtype == "number" and minimum > 0


def _make_log_node(node: Node) -> Node:
    return Node("log", (node,))


def _iter_log_formulas(fit: FittedModel) -> Iterator[CandidateFormula]:
    formula = fit.design.formula
    log_formula = replace(formula, target=_make_log_node(formula.target))
    yield CandidateFormula(log_formula, "Model the log of the target")
    positive_terms = [
        term
        for term in formula.terms
        if len(term) == 1 and term[0].is_column and _is_positive_column(fit, term[0].name)
    ]
    if 0 < len(positive_terms) <= _MAX_LOGGED_FEATURES:
        terms = tuple((_make_log_node(term[0]),) if term in positive_terms else term for term in formula.terms)
        description = "Take logs of the target and of the positive features"
        yield CandidateFormula(replace(log_formula, terms=terms), description)


def _iter_curve_formulas(
    formula: Formula, column: str, is_quadratic: bool, is_positive: bool
) -> Iterator[CandidateFormula]:
    """Yield formulas that are nonlinear in `column`. Only its powers and splines are replaced, not its other terms."""
    column_node = make_column_node(column)

    def create_candidate(removed_terms: Sequence[Term], added_node: Node, instruction: str) -> CandidateFormula:
        retained_terms = [term for term in formula.terms if term not in removed_terms]
        terms = tuple(sorted([*retained_terms, (added_node,)], key=len))
        return CandidateFormula(replace(formula, terms=terms), f"The effect of {column} is nonlinear: {instruction}")

    main_effects = [term for term in formula.terms if len(term) == 1]
    spline_terms = [term for term in main_effects if term[0].op == "spline" and term[0].args == (column_node,)]
    power_terms = [term for term in main_effects if split_integer_power(term[0])[0] == column_node]
    is_only_linear = power_terms == [(column_node,)]
    if is_only_linear and is_quadratic:
        yield create_candidate([], make_power_node(column_node, 2), f"add {quote_column_name(column)}^2")
    if is_only_linear and is_positive:
        yield create_candidate(power_terms, _make_log_node(column_node), "use its log")
    spline_sizes = (2 * spline_terms[0][0].values[0],) if spline_terms else _SPLINE_DEGREES_OF_FREEDOM
    for size in spline_sizes:
        spline = Node("spline", (column_node,), values=(size,))
        yield create_candidate(power_terms + spline_terms, spline, f"use {format_node(spline, as_source=True)}")
