"""The columns of the design matrix: a design with its training levels, in treatment coding as in R."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise, product
from math import prod

import numpy as np

from fitline.arrays import Floats, Ints
from fitline.caching import cached_property
from fitline.design.design import Design, TermComponent
from fitline.design.design_batch import CONSTANT_KEY, DummyColumns
from fitline.design.fixed_effects import FixedEffects
from fitline.design.missing_values import MISSING_LEVEL, OTHER_LEVEL
from fitline.design.random_effects import RandomFactor
from fitline.errors import FormulaError, suggest_name
from fitline.formula.expression import Node
from fitline.formula.operations import format_node, is_categorical
from fitline.formula.terms import format_term, validate_column_count
from fitline.linalg.sufficient_statistics import ColumnKey

INTERCEPT_NAME = "Intercept"

# An automatically chosen reference level has this many rows, or the largest level's count divided by the ratio.
_SUFFICIENT_REFERENCE_ROW_COUNT = 10
_MAX_REFERENCE_COUNT_RATIO = 3


@dataclass(frozen=True)
class DesignSpec:
    """The columns of a design matrix.

    Attributes:
        level_counts: Training row count by factor ID and level. Each factor's reference level is first.
        orders_reference_last: Whether, in an interaction with a column for every level, that of a declared reference
            comes last, so that it is the aliased one if there is a column too many. A saved model fixes the order.
    """

    design: Design
    level_counts: dict[str, dict[str, int]]
    fixed_effects: FixedEffects | None = None
    random_effects: tuple[RandomFactor, ...] = ()
    orders_reference_last: bool = True

    @cached_property
    def column_keys(self) -> tuple[ColumnKey, ...]:
        """The column keys in order. The constant is always first, even if the model has no intercept."""
        keys = [CONSTANT_KEY]
        # For each set of numeric factors, the sets of categorical factors that earlier components multiply it by.
        spanned: dict[frozenset[Node], list[frozenset[Node]]] = {}
        if self.design.formula.has_intercept:
            spanned[frozenset()] = [frozenset()]
        for index, component in enumerate(self.design.components):
            earlier_factor_sets = spanned.setdefault(frozenset(component.numeric_factors), [])
            if component.categorical_factors:
                coded_levels = [
                    self._get_coded_levels(node, component, earlier_factor_sets)
                    for node in component.categorical_factors
                ]
                column_count = len(keys) - 1 + prod(map(len, coded_levels))
                validate_column_count(column_count, f"The term {format_term(component.factors)}")
                keys += [(index, cell[::-1]) for cell in product(*reversed(coded_levels))]
            else:
                keys.append((index, ()))
            earlier_factor_sets.append(frozenset(component.categorical_factors))
        return tuple(keys)

    def _get_coded_levels(
        self, node: Node, component: TermComponent, earlier_factor_sets: list[frozenset[Node]]
    ) -> list[str]:
        """Return the levels of `node` that have columns in `component`.

        The reference level is omitted if an earlier component spans `component` without `node`.
        """
        levels = list(self.get_level_counts(node))
        other_factors = frozenset(component.categorical_factors) - {node}
        is_spanned = any(other_factors <= factor_set for factor_set in earlier_factor_sets)
        if is_spanned:
            return levels[1:]
        is_reordered = self.orders_reference_last and node.name and len(component.factors) > 1
        return [*levels[1:], *levels[:1]] if is_reordered else levels

    def get_level_counts(self, node: Node) -> dict[str, int]:
        """Return the training row count of each level of a categorical factor."""
        return self.level_counts[get_factor_id(node)]

    @cached_property
    def index_by_key(self) -> dict[ColumnKey, int]:
        """The index of each key in `column_keys`."""
        return {key: index for index, key in enumerate(self.column_keys)}

    @cached_property
    def column_names(self) -> tuple[str, ...]:
        """The coefficient names. A duplicate is disambiguated with formula syntax, and then with backticks."""
        names = {INTERCEPT_NAME: None}
        for key in self.column_keys[1:]:
            name = self._format_column_name(key, as_source=False)
            if name in names:
                name = self._format_column_name(key, as_source=True)
            while name in names:
                name = f"`{name}`"
            names[name] = None
        return tuple(names)

    def _format_column_name(self, key: ColumnKey, as_source: bool) -> str:
        component_index, cell = key
        labels = iter(cell)
        factor_names = []
        for node in self.design.components[component_index].factors:
            factor_name = format_node(node, as_source=as_source)
            if is_categorical(node):
                factor_name += f"[{next(labels)}]"
            factor_names.append(factor_name)
        return ":".join(factor_names)

    @cached_property
    def term_column_indices(self) -> list[Ints]:
        """The column indices of each term."""
        term_indices = np.array([-1, *(self.design.components[index].term_index for index, _ in self.column_keys[1:])])
        boundaries = np.searchsorted(term_indices, np.arange(len(self.design.formula.terms) + 1))
        return [np.arange(start, stop) for start, stop in pairwise(boundaries)]

    def get_level_weights(self, node: Node, label: str) -> dict[str, float]:
        """Express a label as weights on training levels. An unseen label is their frequency-weighted average."""
        level_counts = self.get_level_counts(node)
        if label in level_counts:
            return {label: 1.0}
        total_count = sum(level_counts.values())
        return {level: row_count / total_count for level, row_count in level_counts.items()}

    def build_lookup_table(self, dummies: DummyColumns, matrix: Floats) -> Floats:
        """Map each code of `dummies` to its row of `matrix`, shape (column_count, output_count).

        Returns:
            Shape (code_count + 1, output_count). The last row is NaN, for the missing-value code −1.
        """
        lookup_table = np.zeros((len(dummies.keys) + 1, matrix.shape[1]))
        lookup_table[-1] = np.nan
        column_indices = np.array([self.index_by_key.get(key, -1) for key in dummies.keys], dtype=np.intp)
        has_column = column_indices >= 0
        lookup_table[:-1][has_column] = matrix[column_indices[has_column]]
        for row_index in np.flatnonzero(~has_column).tolist():
            for column_index, weight in self._get_column_weights(dummies.keys[row_index]):
                lookup_table[row_index] += weight * matrix[column_index]
        return lookup_table

    def _get_column_weights(self, key: ColumnKey) -> list[tuple[int, float]]:
        """Express a dummy column of a batch as pairs of a design matrix column index and its weight."""
        component_index, labels = key
        factors = self.design.components[component_index].categorical_factors
        level_weights = [
            self.get_level_weights(node, label).items() for node, label in zip(factors, labels, strict=True)
        ]
        column_weights = []
        for combination in product(*level_weights):
            cell = tuple(level for level, _ in combination)
            column_index = self.index_by_key.get((component_index, cell))
            if column_index is not None:
                column_weights.append((column_index, prod(weight for _, weight in combination)))
        return column_weights


def get_factor_id(node: Node) -> str:
    """Return the key of a categorical factor in `level_counts`."""
    return format_node(node, as_source=True)


def build_design_spec(design: Design, level_counts: Mapping[str, Mapping[str, int]]) -> DesignSpec:
    """Build the design spec for the given row counts by factor ID and level."""
    ordered_counts = {}
    for node in filter(is_categorical, design.variables):
        factor_id = get_factor_id(node)
        ordered_counts[factor_id] = _order_levels(design, node, level_counts[factor_id])
    return DesignSpec(design, ordered_counts)


def validate_reference_levels(design_spec: DesignSpec) -> None:
    """Raise `FormulaError` if `ref=` names no observed level, or if `levels=` appears to misspell one."""
    if not design_spec.level_counts:
        return
    for node in filter(is_categorical, design_spec.design.variables):
        level_counts = design_spec.get_level_counts(node)
        listed_levels = [level.name for level in node.args[1:]]
        expected_levels = [node.name]
        # An unobserved entry of `levels=` indicates a misspelling only if an observed level is also unlisted.
        if level_counts.keys() - set(listed_levels):
            expected_levels += listed_levels
        for level in expected_levels:
            if level and level not in level_counts:
                raise FormulaError(
                    f"{format_node(node)} has no level `{level}` in the rows used. {suggest_name(level, level_counts)}"
                )


def sort_levels(design: Design, node: Node, levels: Iterable[str]) -> list[str]:
    """Sort a factor's levels in their declared, numeric or alphabetical order, with any declared reference first."""
    argument = node.args[0]
    schema = design.schemas[argument.name] if argument.is_column else None
    declared_levels = tuple(level.name for level in node.args[1:])
    if not declared_levels and schema is not None:
        declared_levels = schema.declared_levels
    declared_indices = {level: index for index, level in enumerate(declared_levels)}
    is_numeric = schema is None or schema.dtype == "number"

    def get_sort_key(level: str) -> tuple[bool, bool, float, float, str]:
        is_reference = level == node.name
        is_placeholder = level in (OTHER_LEVEL, MISSING_LEVEL)
        numeric_value = float(level) if is_numeric and _is_number(level) else np.inf
        return not is_reference, is_placeholder, declared_indices.get(level, np.inf), numeric_value, level

    return sorted(levels, key=get_sort_key)


def _order_levels(design: Design, node: Node, level_counts: Mapping[str, int]) -> dict[str, int]:
    """Order a factor's levels. An automatic design avoids a rare reference, to which all effects are relative."""
    levels = sort_levels(design, node, level_counts)
    if design.is_automatic and levels:
        min_row_count = min(_SUFFICIENT_REFERENCE_ROW_COUNT, max(level_counts.values()) / _MAX_REFERENCE_COUNT_RATIO)
        reference_level = next(level for level in levels if level_counts[level] >= min_row_count)
        levels.remove(reference_level)
        levels.insert(0, reference_level)
    return {level: level_counts[level] for level in levels}


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True
