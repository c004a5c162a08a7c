"""The state that is fixed before the fitting pass: the formula, its term components, and the preprocessing."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import product
from math import prod
from typing import NamedTuple

from fitline.caching import cached_property
from fitline.data.aggregation import ColumnRequest
from fitline.data.batch import Batch
from fitline.data.level_normalization import apply_preferred_labels
from fitline.data.schema import FLOAT64_SCHEMA, ColumnSchema
from fitline.data.table import Table
from fitline.design.missing_values import Imputation, LevelPool, pool_levels
from fitline.design.timeline import Timeline
from fitline.design.training_schemas import apply_training_null_tokens, convert_column_values, reconcile_schema
from fitline.errors import DataError
from fitline.formula.expression import Node, get_input_columns, make_text_levels_node, walk_postorder
from fitline.formula.operations import format_node, get_operation, is_categorical, iter_numeric_columns
from fitline.formula.seasons import UNSPECIFIED_PERIOD
from fitline.formula.terms import Formula, Term, validate_column_count

_BATCH_ELEMENT_COUNT = 1_500_000  # with smaller batches, contention for the GIL dominates
_MIN_BATCH_ROW_COUNT = 256
_MIN_ELEMENTS_PER_ROW = 8


class TermComponent(NamedTuple):
    """A product of factors within a term: one column, or one column per combination of categorical levels.

    `factors` are in formula order. `numeric_factors` and `categorical_factors` partition them.
    """

    term_index: int
    factors: tuple[Node, ...]
    numeric_factors: tuple[Node, ...]
    categorical_factors: tuple[Node, ...]

    @staticmethod
    def from_factors(term_index: int, factors: tuple[Node, ...]) -> "TermComponent":
        """Create a component, classifying its factors as numeric or categorical."""
        categorical_factors = tuple(filter(is_categorical, factors))
        numeric_factors = factors
        if categorical_factors:
            numeric_factors = tuple(factor for factor in factors if factor not in categorical_factors)
        return TermComponent(term_index, factors, numeric_factors, categorical_factors)


@dataclass(frozen=True)
class Weighting:
    """The names of the columns that hold precision weights and frequency counts."""

    weight_column: str | None = None
    count_column: str | None = None

    @property
    def column_names(self) -> tuple[str, ...]:
        """The names that are not None."""
        return tuple(name for name in (self.weight_column, self.count_column) if name is not None)


@dataclass(frozen=True)
class Design:
    """The mapping from input rows to design matrix columns, except for the categorical levels.

    Attributes:
        schemas: The schema of each input column in the training data.
        auxiliary_columns: Further columns that must not be missing in a fitted row, such as instruments.
        is_automatic: Whether the terms were chosen automatically instead of by a user's formula.
        canonical_labels: For each text column, the label of each level by its normalized key.
    """

    formula: Formula
    schemas: dict[str, ColumnSchema]
    components: tuple[TermComponent, ...]
    weighting: Weighting = Weighting()
    auxiliary_columns: tuple[str, ...] = ()
    level_pools: dict[str, LevelPool] = field(default_factory=dict)
    imputation: Imputation | None = None
    is_automatic: bool = False
    canonical_labels: dict[str, dict[str, str]] = field(default_factory=dict)
    timeline: Timeline = field(default_factory=Timeline)

    @cached_property
    def feature_columns(self) -> tuple[str, ...]:
        """The input columns that prediction reads."""
        imputation_columns = (*self.imputation.column_names, *self.imputation.levels) if self.imputation else ()
        names = (
            *self.formula.feature_columns,
            *imputation_columns,
            *self.formula.fixed_effect_columns,
            *self.formula.random_columns,
        )
        return tuple(dict.fromkeys(names))

    @cached_property
    def variables(self) -> tuple[Node, ...]:
        """The distinct factors of the term components."""
        return tuple({factor: None for component in self.components for factor in component.factors})

    @property
    def expressions(self) -> tuple[Node, ...]:
        """The expressions that prediction evaluates: the variables and the offsets."""
        return self.variables + self.formula.offsets

    @cached_property
    def numeric_inputs(self) -> tuple[str, ...]:
        """The input columns whose values are used as numbers."""
        return tuple({name: None for node in self.expressions for name in iter_numeric_columns(node)})

    @cached_property
    def has_only_raw_columns(self) -> bool:
        """Whether every expression is an untransformed numeric column, with no frequency counts and no imputation."""
        if self.weighting.count_column or self.imputation:
            return False
        return all(node.is_column for node in self.expressions)

    def build_column_request(self, *, include_target: bool = True, elements_per_row: int = 0) -> ColumnRequest:
        """Return the columns and the batch size for a pass over the table.

        Args:
            include_target: Whether to request the target, weighting and auxiliary columns too.
            elements_per_row: The number of values that the pass holds in memory for each row.
        """
        names = self.feature_columns
        if include_target:
            training_columns = (self.formula.target_column, *self.weighting.column_names, *self.auxiliary_columns)
            names = tuple(dict.fromkeys((*names, *training_columns)))
        text_names = frozenset(name for name in names if name in self.schemas and self.schemas[name].dtype == "text")
        batch_size = _BATCH_ELEMENT_COUNT // max(elements_per_row, len(names), _MIN_ELEMENTS_PER_ROW)
        return ColumnRequest(names, text_names, max(_MIN_BATCH_ROW_COUNT, batch_size))

    def prepare_batch(self, batch: Batch) -> Batch:
        """Apply the training schemas, pool rare levels, and impute missing values."""
        batch = pool_levels(self.apply_training_schemas(batch), self.level_pools)
        return self.imputation.apply(batch) if self.imputation else batch

    def apply_training_schemas(self, batch: Batch) -> Batch:
        """Convert a batch's columns to the types and level labels of the training data."""
        changed = {
            name: schema for name, schema in self.schemas.items() if batch.schemas.get(name, schema) is not schema
        }
        if changed:
            batch = apply_training_null_tokens(batch, changed)
            schemas = {name: reconcile_schema(name, schema, batch) for name, schema in changed.items()}
            columns = {name: convert_column_values(name, schema, batch) for name, schema in changed.items()}
            converted_columns = {name: column for name, column in columns.items() if column is not None}
            batch = replace(batch.with_columns(converted_columns), schemas={**batch.schemas, **schemas})
        if self.canonical_labels:
            relabeled_columns = {
                name: apply_preferred_labels(batch.get_categorical(name), labels_by_key)
                for name, labels_by_key in self.canonical_labels.items()
                if name in batch.columns
            }
            batch = batch.with_columns(relabeled_columns)
        return batch

    def select_terms(self, term_indices: Iterable[int]) -> "Design":
        """Return the design of a subset of the terms, keeping their learned state."""
        new_indices = {old_index: new_index for new_index, old_index in enumerate(sorted(term_indices))}
        formula = replace(self.formula, terms=tuple(self.formula.terms[old_index] for old_index in new_indices))
        components = tuple(
            component._replace(term_index=new_indices[component.term_index])
            for component in self.components
            if component.term_index in new_indices
        )
        subset = replace(self, formula=formula, components=components)
        level_pools = {name: pool for name, pool in self.level_pools.items() if name in subset.feature_columns}
        return replace(subset, level_pools=level_pools)

    @property
    def has_learned_state(self) -> bool:
        """Whether knots, ranges, level pools or an imputation were learned from the training rows."""
        return bool(self.is_automatic or self.imputation or get_stateful_nodes(self))


def build_initial_design(
    formula: Formula, table: Table, weighting: Weighting, schema_overrides: Mapping[str, ColumnSchema] | None = None
) -> Design:
    """Type-check a formula against a table and return its design, with no learned state.

    Args:
        schema_overrides: Column schemas that take precedence over those of the table.
    """
    instrument_columns = get_input_columns(*(factor for term in formula.instruments for factor in term))
    auxiliary_columns = (*formula.fixed_effect_columns, *instrument_columns, *formula.random_columns)
    schema_overrides = schema_overrides or {}
    schemas = {
        name: schema_overrides.get(name) or table.get_schema(name)
        for name in (formula.target_column, *formula.feature_columns, *auxiliary_columns)
    }
    for name in (*formula.fixed_effect_columns, *formula.random_group_columns):
        if name not in formula.feature_columns and table.has_numeric_codes(name):
            schemas[name] = ColumnSchema("text")
    for name in (formula.target_column, *weighting.column_names):
        schema = schemas.get(name) or table.get_schema(name)
        if schema.dtype == "text":
            role = "The target" if name == formula.target_column else "The weighting column"
            raise DataError(f"{role} `{name}` contains text, but must be numeric. Choose a numeric column.")
    for name in _find_categorical_only_columns(formula):
        if table.has_numeric_codes(name):
            schemas[name] = ColumnSchema("text")
    formula = replace(
        formula,
        terms=_resolve_term_types(formula.terms, schemas),
        endogenous=_resolve_term_types(formula.endogenous, schemas),
        instruments=_resolve_term_types(formula.instruments, schemas),
        random_terms=tuple(
            replace(term, terms=_resolve_term_types(term.terms, schemas)) for term in formula.random_terms
        ),
    )
    for offset in formula.offsets:
        _resolve_factor_type(offset, schemas)
    return Design(formula, schemas, expand_terms(formula.terms), weighting, auxiliary_columns)


def _find_categorical_only_columns(formula: Formula) -> list[str]:
    """Return the columns that the terms use only as the direct argument of a categorical factor."""
    factors = [factor for term in formula.terms for factor in term]
    names = []
    for name in get_input_columns(*filter(is_categorical, factors)):
        dependent_factors = (factor for factor in factors if name in get_input_columns(factor))
        if all(is_categorical(factor) and factor.args[0].is_column for factor in dependent_factors):
            names.append(name)
    return names


def _resolve_term_types(terms: tuple[Term, ...], schemas: Mapping[str, ColumnSchema]) -> tuple[Term, ...]:
    return tuple([tuple([_resolve_factor_type(factor, schemas) for factor in term]) for term in terms])


def _resolve_factor_type(factor: Node, schemas: Mapping[str, ColumnSchema]) -> Node:
    """Convert a text column to a categorical factor, or validate the argument types of a function call."""
    if factor.is_column:
        return make_text_levels_node(factor.name) if schemas[factor.name].dtype == "text" else factor
    for node in walk_postorder(factor):
        lacks_period = node.op == "season" and node.values[1] == UNSPECIFIED_PERIOD
        if lacks_period and schemas.get(node.args[0].name, FLOAT64_SCHEMA).dtype != "date":
            raise DataError(
                f"{format_node(node)} requires a date column or an explicit `period`, as in season(t, 2, period=12)."
            )
        for name in (argument.name for argument in node.args if argument.is_column):
            dtype = schemas[name].dtype
            argument_type = get_operation(node).argument_type
            if dtype == "text" and argument_type != "anything":
                raise DataError(
                    f"{format_node(factor)} requires numbers, but `{name}` contains text. "
                    f"Use `{name}` untransformed, or convert it to numbers."
                )
            if argument_type == "dates" and dtype != "date":
                raise DataError(
                    f"{format_node(node)} requires a date, but `{name}` is not a date column. "
                    f"Use `{name}` untransformed, or convert it to dates."
                )
    return factor


def expand_terms(terms: tuple[Term, ...]) -> tuple[TermComponent, ...]:
    """Expand terms into components. A repeated component, like x in x + poly(x, 2), belongs to its first term."""
    components: dict[frozenset[Node], TermComponent] = {}
    for term_index, term in enumerate(terms):
        factor_columns = [get_operation(factor).expand_columns(factor) for factor in term]
        validate_column_count(len(components) + prod(map(len, factor_columns)), "The formula")
        for reversed_factors in product(*reversed(factor_columns)):  # as in R, the first factor varies fastest
            factors = reversed_factors[::-1]
            components.setdefault(frozenset(factors), TermComponent.from_factors(term_index, factors))
    return tuple(components.values())


def get_stateful_nodes(design: Design) -> list[Node]:
    """Return the distinct function calls whose parameters are learned from the training rows."""
    calls = (factor for term in design.formula.terms for factor in term if factor.args)
    return list({node: None for call in calls for node in walk_postorder(call) if get_operation(node).learn_values})
