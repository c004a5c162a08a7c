"""Expansion of a parsed formula into a target and terms, validated against a table's columns."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from fitline.caching import cached_property
from fitline.data.table import Table
from fitline.errors import DataError, FormulaError, UnknownColumnError
from fitline.formula.expression import (
    Node,
    get_input_columns,
    make_column_node,
    make_constant_node,
    quote_column_name,
    walk_postorder,
)
from fitline.formula.operations import format_node, get_operation
from fitline.formula.parser import is_computed_column, parse_formula
from fitline.formula.tokenizer import format_error_at_token, tokenize
from fitline.formula.transforms import TargetTransform, create_target_transform

MAX_COLUMNS = 10_000

Term = tuple[Node, ...]  # The factors of a product. The empty tuple is the intercept.
_TermSet = dict[frozenset[Node], Term]  # Ordered, and keyed by the set of factors so that a:b equals b:a.
_INTERCEPT_KEY: frozenset[Node] = frozenset()


_RANDOM_OPS = ("correlated", "independent")


@dataclass(frozen=True)
class RandomTerm:
    """Correlated random effects of an intercept and `terms`, for each combination of the `group` columns."""

    group: tuple[str, ...]
    terms: tuple[Term, ...]
    has_intercept: bool

    def __str__(self) -> str:
        summands = [format_term(term, as_source=True) for term in self.terms]
        if not (self.has_intercept and summands):
            summands.insert(0, "1" if self.has_intercept else "0")
        return f"({' + '.join(summands)} | {':'.join(map(quote_column_name, self.group))})"

    def is_nested_in(self, other: "RandomTerm") -> bool:
        """Return whether `other` has the same grouping and every column of this term."""
        has_columns = set(self.terms) <= set(other.terms) and self.has_intercept <= other.has_intercept
        return has_columns and set(self.group) == set(other.group)


@dataclass(frozen=True)
class Formula:
    """A model formula with its terms expanded.

    Attributes:
        target: A column, or an invertible function of one. Any other expression is a column named by its text.
        terms: Main effects in source order, followed by interactions. Includes the endogenous terms.
        offsets: Expressions whose coefficient is fixed at 1.
        fixed_effects: The column names of each fixed effect. Its levels are absorbed and have no listed coefficients.
        endogenous: The subset of `terms` that is instrumented.
        instruments: The excluded instruments.
        random_terms: The random effects of a mixed model.
    """

    target: Node
    terms: tuple[Term, ...]
    has_intercept: bool = True
    offsets: tuple[Node, ...] = ()
    fixed_effects: tuple[tuple[str, ...], ...] = ()
    endogenous: tuple[Term, ...] = ()
    instruments: tuple[Term, ...] = ()
    random_terms: tuple[RandomTerm, ...] = ()

    def __str__(self) -> str:
        offset_terms = [(offset,) for offset in self.offsets]
        exogenous_terms = [term for term in (*self.terms, *offset_terms) if term not in self.endogenous]
        exogenous_text = _format_term_sum(exogenous_terms) or "1"
        if not self.has_intercept:
            exogenous_text += " - 1"
        sections = [" + ".join([exogenous_text, *map(str, self.random_terms)])]
        if self.fixed_effects:
            fixed_effect_terms = [tuple(map(make_column_node, names)) for names in self.fixed_effects]
            sections.append(_format_term_sum(fixed_effect_terms))
        if self.endogenous:
            sections.append(f"{_format_term_sum(self.endogenous)} ~ {_format_term_sum(self.instruments)}")
        target_text = format_node(self.target, as_source=True)
        if is_computed_column(self.target_column):
            target_text = target_text.replace(quote_column_name(self.target_column), self.target_column)
        return f"{target_text} ~ {' | '.join(sections)}"

    @property
    def first_reported_index(self) -> int:
        """The index of the first reported coefficient: 1 if the intercept, at index 0, is absent or absorbed."""
        return 0 if self.has_intercept and not self.fixed_effects else 1

    @property
    def has_only_ordinary_terms(self) -> bool:
        """Whether there are no absorbed fixed effects, instruments or random effects."""
        return not (self.fixed_effects or self.endogenous or self.random_terms)

    @property
    def random_group_columns(self) -> tuple[str, ...]:
        """The names of the columns that group the random effects."""
        return tuple(dict.fromkeys(name for term in self.random_terms for name in term.group))

    @property
    def random_columns(self) -> tuple[str, ...]:
        """The names of all columns in the random terms."""
        factors = (factor for random_term in self.random_terms for term in random_term.terms for factor in term)
        return (
            tuple(dict.fromkeys((*self.random_group_columns, *get_input_columns(*factors))))
            if self.random_terms
            else ()
        )

    @property
    def fixed_effect_columns(self) -> tuple[str, ...]:
        """The distinct column names in `fixed_effects`."""
        return tuple(dict.fromkeys(name for names in self.fixed_effects for name in names))

    @cached_property
    def feature_columns(self) -> tuple[str, ...]:
        """The distinct column names in `terms` and `offsets`."""
        factors = (factor for term in self.terms for factor in term)
        return get_input_columns(*factors, *self.offsets)

    @property
    def target_column(self) -> str:
        """The name of the column in `target`."""
        return self.target.name if self.target.is_column else get_input_columns(self.target)[0]

    @property
    def transform(self) -> TargetTransform:
        """The target's transformation, which is the identity for an untransformed target."""
        return create_target_transform(self.target)

    @property
    def is_transformed(self) -> bool:
        """Whether the target is wrapped in a transformation."""
        return not self.target.is_column


def format_term(term: Term, *, as_source: bool = False) -> str:
    """Format `term` as a display label or, if `as_source` is true, as parseable formula text."""
    return ":".join(format_node(factor, as_source=as_source) for factor in term)


def _format_term_sum(terms: Iterable[Term]) -> str:
    return " + ".join(format_term(term, as_source=True) for term in terms)


def validate_column_count(column_count: int, source_description: str) -> None:
    """Raise `FormulaError` if `column_count` exceeds `MAX_COLUMNS`. Call this before allocating the columns.

    `source_description` names what produces the columns, and starts the error message.
    """
    if column_count > MAX_COLUMNS:
        raise FormulaError(
            f"{source_description} would produce at least {column_count:,} design matrix columns; the limit is "
            f"{MAX_COLUMNS:,}. Use fewer terms, omit identifier columns, or absorb a categorical column as a fixed "
            "effect by writing `| column` after the terms."
        )


def resolve_formula(text: str, table: Table, reserved_columns: Iterable[str | None] = ()) -> tuple[Formula, bool]:
    """Parse `text`, validate its column names against `table`, and expand its terms.

    `.` expands to all columns except the target, `reserved_columns` and the columns named after a `|`.

    Returns:
        The formula, and whether `text` contains only a target, which is expanded like `target ~ .`.
    """
    target, right_side = _parse_and_validate_columns(text, table)
    target_names = get_input_columns(target)
    right_side_names = () if right_side is None else get_input_columns(right_side)
    # Column lookup is case-insensitive. Each column keeps the case variant that appears first in the formula.
    canonical_names: dict[str, str] = {}
    for name in (*target_names, *right_side_names):
        canonical_names.setdefault(table.resolve_column(name), name)
    excluded_columns = {table.resolve_column(name) for name in (*target_names, *reserved_columns) if name is not None}
    excluded_columns.update(name for name in table.names if _is_blank_unnamed_column(table, name))
    wildcard_columns = [canonical_names.get(name, name) for name in table.names if name not in excluded_columns]
    if right_side is None:
        return _build_formula(target, Node("others"), wildcard_columns, table), True
    right_side = _rename_columns(
        right_side, {name: canonical_names[table.resolve_column(name)] for name in right_side_names}
    )
    random_nodes = [node for node in walk_postorder(right_side) if node.op in _RANDOM_OPS]
    if random_nodes:
        return _build_mixed_formula(target, right_side, random_nodes, wildcard_columns, table), False
    if right_side.op == "parts":
        return _build_multi_section_formula(target, right_side, wildcard_columns, table), False
    return _build_formula(target, right_side, wildcard_columns, table), False


def _parse_and_validate_columns(text: str, table: Table) -> tuple[Node, Node | None]:
    """Return the target and the optional right-hand side. Text that matches a column name is not parsed."""
    if not isinstance(text, str):
        raise FormulaError(f"The formula must be a string, such as 'price ~ area'; got {type(text).__name__}.")
    try:
        if table.match_column(text) is None:
            target, right_side = parse_formula(text)
        else:
            target = make_column_node(text)
            right_side = None
        column_names = get_input_columns(target) if right_side is None else get_input_columns(target, right_side)
        _validate_columns_exist(text, table, column_names)
    except FormulaError as error:
        raise type(error)(str(error) + _format_backtick_hint(text, table)) from None
    return target, right_side


def _validate_columns_exist(text: str, table: Table, column_names: Sequence[str]) -> None:
    for name in column_names:
        try:
            table.resolve_column(name)
        except DataError as error:
            token = next(token for token in tokenize(text) if token.text == name)
            raise UnknownColumnError(format_error_at_token(str(error), text, token)) from None


def _format_backtick_hint(text: str, table: Table) -> str:
    """Return a hint if `text` contains an unquoted column name that requires backticks, and "" otherwise."""
    unquoted_text = re.sub(r"`[^`]*`", " ", text).lower()
    candidates = [
        name
        for name in table.names
        if quote_column_name(name) != name and name.strip() and name.lower() in unquoted_text
    ]
    if not candidates:
        return ""
    longest_name = max(candidates, key=len)
    return f"\nEnclose a column name that contains spaces or symbols in backticks: {quote_column_name(longest_name)}."


def _rename_columns(node: Node, new_names: dict[str, str]) -> Node:
    """Replace each column name in `node`. Unifying case variants this way makes `Area - area` cancel."""
    if node.is_column:
        return make_column_node(new_names[node.name])
    return node._replace(args=tuple(_rename_columns(argument, new_names) for argument in node.args))


def _build_formula(target: Node, terms_node: Node, wildcard_columns: Sequence[str], table: Table) -> Formula:
    """Build a formula without fixed effects or instruments. `.` expands to `wildcard_columns`."""
    terms = _expand_terms(terms_node, wildcard_columns, {_INTERCEPT_KEY: ()})
    has_intercept = terms.pop(_INTERCEPT_KEY, None) is not None
    offsets = []
    regressors = []
    for term in terms.values():
        if len(term) == 1 and term[0].op == "offset":
            offsets.append(term[0])
        else:
            regressors.append(term)
    formula = Formula(target, tuple(sorted(regressors, key=len)), has_intercept, tuple(offsets))
    _validate_offsets(formula)
    _validate_target_not_in(formula.feature_columns, formula.target_column, table)
    if not regressors and not has_intercept:
        raise FormulaError("The formula has no coefficients to estimate. Add a term, or keep the intercept.")
    return formula


def _validate_offsets(formula: Formula) -> None:
    compound_factors = (factor for term in formula.terms for factor in term if factor.args)
    has_nested_offset = any(node.op == "offset" for factor in compound_factors for node in walk_postorder(factor))
    offset_nodes = (node for offset in formula.offsets for node in walk_postorder(offset))
    if has_nested_offset or any(get_operation(node).learn_values for node in offset_nodes):
        raise FormulaError(
            "offset() must be a separate term that contains only arithmetic without learned parameters, "
            "as in y ~ x + offset(log(n))."
        )


def _validate_target_not_in(right_side_columns: Iterable[str], target_column: str, table: Table) -> None:
    if table.resolve_column(target_column) in map(table.resolve_column, right_side_columns):
        raise FormulaError(f"The target `{target_column}` is also on the right-hand side. Remove it from that side.")


def _build_multi_section_formula(
    target: Node, right_side: Node, wildcard_columns: Sequence[str], table: Table
) -> Formula:
    """Build a formula whose right-hand side has fixed effects or instruments after a `|`."""
    terms_node, *sections = right_side.args
    section_columns = get_input_columns(*sections)
    remaining_columns = [name for name in wildcard_columns if name not in section_columns]
    formula = _build_formula(target, terms_node, remaining_columns, table)
    _validate_target_not_in(get_input_columns(right_side), formula.target_column, table)
    for section in sections:
        if section.op == "absorbed":
            fixed_effects = tuple(dict.fromkeys(map(get_input_columns, section.args)))
            formula = replace(formula, has_intercept=True, fixed_effects=fixed_effects)
        else:
            formula = _add_instruments(formula, section)
    return formula


def _build_mixed_formula(
    target: Node, right_side: Node, random_nodes: Sequence[Node], wildcard_columns: Sequence[str], table: Table
) -> Formula:
    if right_side.op == "parts":
        raise FormulaError("Random effects cannot be combined with absorbed fixed effects or instruments.")
    fixed_nodes = tuple(node for node in right_side.args if node.op not in _RANDOM_OPS)
    if len(fixed_nodes) + len(random_nodes) != len(right_side.args):
        raise FormulaError("A random term must be added on its own, as in y ~ x + (x | group).")
    random_terms = tuple(dict.fromkeys(term for node in random_nodes for term in _expand_random_terms(node)))
    group_columns = {name for term in random_terms for name in term.group}
    remaining_columns = [name for name in wildcard_columns if name not in group_columns]
    formula = replace(
        _build_formula(target, Node("terms", fixed_nodes), remaining_columns, table), random_terms=random_terms
    )
    _validate_target_not_in(formula.random_columns, formula.target_column, table)
    return formula


def _expand_random_terms(node: Node) -> Iterator[RandomTerm]:
    """Expand a/b to the groupings a and a:b, and (x || g) to (1 | g) + (0 + x | g)."""
    columns_node, *groupings = node.args
    term_set = _expand_terms(columns_node, (), {_INTERCEPT_KEY: ()})
    has_intercept = term_set.pop(_INTERCEPT_KEY, None) is not None
    terms = tuple(sorted(term_set.values(), key=len))
    if not (terms or has_intercept) or any(item.op in ("offset", "others") for item in walk_postorder(columns_node)):
        raise FormulaError("A random term needs an intercept or named columns, as in (1 | group) or (x | group).")
    for depth in range(1, len(groupings) + 1):
        group = get_input_columns(*groupings[:depth])
        if node.op == "correlated":
            yield RandomTerm(group, terms, has_intercept)
            continue
        if has_intercept:
            yield RandomTerm(group, (), has_intercept=True)
        yield from (RandomTerm(group, (term,), has_intercept=False) for term in terms)


def _add_instruments(formula: Formula, section: Node) -> Formula:
    """Return `formula` with the terms of an `endogenous ~ instruments` section added."""
    endogenous_node, instruments_node = section.args
    endogenous = _expand_terms(endogenous_node, ())
    endogenous.pop(_INTERCEPT_KEY, None)
    instruments = _expand_terms(instruments_node, ())
    instruments.pop(_INTERCEPT_KEY, None)
    exogenous_keys = {*instruments, *map(frozenset, formula.terms)}
    if not endogenous or not exogenous_keys.isdisjoint(endogenous):
        raise FormulaError("List each endogenous term exactly once, after the last `|`, as in y ~ x | price ~ cost.")
    for endogenous_term in endogenous.values():
        for term in formula.terms:
            if set(get_input_columns(*endogenous_term)) <= set(get_input_columns(*term)):
                raise FormulaError(
                    f"`{format_term(term)}` depends on the endogenous `{format_term(endogenous_term)}`, so it is "
                    "endogenous too. Move it after the last `|`, and add an instrument for it."
                )
    terms = tuple(sorted((*formula.terms, *endogenous.values()), key=len))
    term_keys = set(map(frozenset, terms))
    excluded_instruments = tuple(term for key, term in instruments.items() if key not in term_keys)
    return replace(formula, terms=terms, endogenous=tuple(endogenous.values()), instruments=excluded_instruments)


def _expand_terms(node: Node, wildcard_columns: Sequence[str], initial_terms: _TermSet | None = None) -> _TermSet:
    """Expand the parser's structural nodes into a new set of terms.

    Args:
        node: A structural node or a single factor.
        wildcard_columns: The columns that `.` expands to.
        initial_terms: Terms that a top-level sum or `.` starts from, used for the implicit intercept.
    """
    if node.op == "terms":
        terms = dict(initial_terms or {})
        for summand in node.args:
            _apply_summand(terms, summand, wildcard_columns)
        return terms
    if node.op in ("cross", "by"):
        terms = _expand_terms(node.args[0], wildcard_columns)
        for operand in node.args[1:]:
            operand_terms = _expand_terms(operand, wildcard_columns)
            interactions = _build_interactions(terms, operand_terms)
            terms = (terms | operand_terms | interactions) if node.op == "cross" else interactions
        return terms
    if node.op == "others":
        main_effects: _TermSet = {frozenset([factor]): (factor,) for factor in map(make_column_node, wildcard_columns)}
        return (initial_terms or {}) | main_effects
    if node.is_constant:
        return {_INTERCEPT_KEY: ()}
    if not any(descendant.is_column for descendant in walk_postorder(node)):
        raise FormulaError(
            f"The term {format_node(node)} references no column. Remove it: the intercept is the constant term."
        )
    return {frozenset([node]): (node,)}


def _apply_summand(terms: _TermSet, summand: Node, wildcard_columns: Sequence[str]) -> None:
    """Add the terms of `summand` to `terms` in place, or remove them if it is subtracted."""
    is_removed = summand.op == "without"
    operand = summand.args[0] if is_removed else summand
    if operand == make_constant_node(0):  # `+ 0` removes the intercept, and `- 0` adds it.
        is_removed = not is_removed
    for key, term in _expand_terms(operand, wildcard_columns).items():
        if is_removed:
            terms.pop(key, None)
        else:
            terms.setdefault(key, term)
    validate_column_count(len(terms) - 1, "The formula")


def _build_interactions(left_terms: _TermSet, right_terms: _TermSet) -> _TermSet:
    """Return the product of each left term with each right term, with repeated factors removed."""
    validate_column_count(len(left_terms) * len(right_terms), "The formula's interactions")
    interactions: _TermSet = {}
    for left_term in left_terms.values():
        for right_term in right_terms.values():
            factors = left_term + right_term
            interactions.setdefault(frozenset(factors), tuple(dict.fromkeys(factors)))
    return interactions


def _is_blank_unnamed_column(table: Table, name: str) -> bool:
    """Return whether a column has neither a header nor values, as a separator at the end of every line creates."""
    has_default_name = name.startswith(("column_", "Unnamed: "))
    return has_default_name and table.get_schema(name).dtype == "empty"
