"""Export of a fitted model as one SELECT statement that appends a prediction column to a table."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from math import comb
from typing import NamedTuple

import numpy as np
import polars as pl

from fitline.arrays import Floats
from fitline.design.design import Design
from fitline.design.design_batch import DummyColumns
from fitline.design.fixed_effects import CONNECTIVITY_TOLERANCE
from fitline.design.random_rows import build_term_spec
from fitline.design.sql_inputs import SqlWriter
from fitline.errors import FitlineError, format_name_list
from fitline.formula.expression import Node, split_integer_power
from fitline.formula.operations import is_categorical
from fitline.formula.parser import parse_lag
from fitline.formula.sql import (
    MAX_SUMMAND,
    build_case,
    build_polynomial,
    build_sum,
    format_float_literal,
    get_dialect,
    quote_identifier,
    quote_string,
)
from fitline.linalg.solution import LinearMap
from fitline.results.predictor import Predictor

_UNSEEN_LEVEL = "\0unseen"  # a label that matches no training level
_MAX_FITTED_MAGNITUDE = 1e308


class _FixedEffectLookup(NamedTuple):
    """The common table expression that lists the levels of one fixed effect, and the clause that joins it."""

    table_expression: str
    join_clause: str


def build_prediction_query(predictor: Predictor, dialect: str, table: Sequence[str], column_name: str) -> str:
    """Build the scoring query. The prediction is NULL for a row that cannot be predicted.

    Args:
        table: The parts of the qualified table name, such as ("schema", "table").
        column_name: The name of the prediction column. A suffix is appended if a model column has that name.
    """
    validate_no_lags(predictor.design, "A SQL query")
    writer = SqlWriter(predictor.design, get_dialect(dialect))
    prediction = _render_prediction(predictor, writer)
    lookups = [_render_fixed_effect_lookup(predictor, writer, index) for index in range(len(predictor.fixed_effects))]
    for index, factor in enumerate(predictor.design_spec.random_effects):
        modes = {f"mode{column_index}": values for column_index, values in enumerate(factor.modes)}
        lookups.append(_render_lookup(writer, f"fitline_random{index}", factor.keys, modes))
    while column_name.casefold() in map(str.casefold, predictor.design.schemas):
        column_name += "_fitline"
    table_name = ".".join(map(quote_identifier, table))
    clauses = []
    if lookups:
        clauses.append("WITH " + ",\n".join(lookup.table_expression for lookup in lookups))
    clauses.append(f"SELECT t.*,\n  {prediction} AS {quote_identifier(column_name)}\nFROM {table_name} AS t")
    clauses.extend(lookup.join_clause for lookup in lookups)
    return writer.dialect.convert_syntax("\n".join(clauses))


def validate_no_lags(design: Design, subject: str) -> None:
    """Raise `FitlineError` if the design has lags, which `subject` cannot compute."""
    if not design.timeline.time_column:
        return
    lag_columns = list(filter(parse_lag, design.feature_columns))
    if lag_columns:
        raise FitlineError(
            f"{subject} scores each row independently, so it cannot compute {format_name_list(lag_columns)}. "
            "Store each lag as a column and refit on those columns, or use predict or forecast."
        )


def _render_prediction(predictor: Predictor, writer: SqlWriter) -> str:
    """Render the prediction on the original scale of the target."""
    formula = predictor.design.formula
    terms = _LinearMapRenderer(predictor, writer, predictor.linear_predictor).render_terms(predictor.constant)
    terms.extend(_iter_alias_terms(predictor, writer))
    terms.extend(_iter_hashed_level_guards(predictor, writer))
    terms.extend(_iter_fixed_effect_terms(len(predictor.fixed_effects)))
    terms.extend(_iter_random_effect_terms(predictor, writer))
    terms.extend(writer.render_operand(offset, MAX_SUMMAND) for offset in formula.offsets)
    fitted_value = writer.dialect.build_range_guard(build_sum(terms, "\n    + "), _MAX_FITTED_MAGNITUDE)
    min_function, max_function = writer.dialect.min_max_functions
    prediction = formula.transform.inverse_sql.format(fitted_value, least=min_function, greatest=max_function)
    imputation = predictor.design.imputation
    if not imputation or not imputation.column_names:
        return prediction
    imputed_columns = ",\n    ".join(
        f"{writer.render_imputed_column(imputation, index)} AS x{index}"
        for index in range(len(imputation.column_names))
    )
    return f"(SELECT {prediction}\n  FROM (SELECT\n    {imputed_columns}) AS f)"


def _render_fixed_effect_lookup(predictor: Predictor, writer: SqlWriter, factor_index: int) -> _FixedEffectLookup:
    factor = predictor.fixed_effects[factor_index]
    columns = {"effect": factor.effects, "link": factor.component_codes}
    columns |= {f"alias{index}": rule.level_offsets[factor_index] for index, rule in enumerate(predictor.alias_rules)}
    return _render_lookup(writer, f"fitline_{factor_index}", factor.keys, columns)


def _iter_random_effect_terms(predictor: Predictor, writer: SqlWriter) -> Iterator[str]:
    """Yield each standardized random column times its level's mode, which is zero for an unseen level."""
    for factor_index, factor in enumerate(predictor.design_spec.random_effects):
        expressions = []
        for columns in factor.terms:
            origin, components = columns.standardizing_map.origin, columns.standardizing_map.components
            term_predictor = replace(
                predictor,
                design_spec=build_term_spec(predictor.design, columns),
                training_summary=replace(predictor.training_summary, means=origin[1:]),
            )
            for index in range(columns.width):
                renderer = _LinearMapRenderer(
                    term_predictor, writer, LinearMap(origin, components[:, :, index : index + 1])
                )
                expressions.append(build_sum(renderer.render_terms(0.0)))
        for index, expression in enumerate(expressions):
            yield f"COALESCE(fitline_random{factor_index}.mode{index}, 0e0) * ({expression})"


def _render_lookup(
    writer: SqlWriter, table_name: str, all_keys: pl.DataFrame, columns: dict[str, Floats]
) -> _FixedEffectLookup:
    """Render a table of numbers for each level, and its join."""
    literals_by_column = {}
    join_conditions = []
    for key_index, keys in enumerate(all_keys):
        expression, literals = writer.render_join_keys(keys)
        literals_by_column[f"key{key_index}"] = literals
        join_conditions.append(f"{table_name}.key{key_index} = {expression}")
    literals_by_column |= {name: list(map(format_float_literal, values)) for name, values in columns.items()}
    rows = ",\n  ".join(f"({', '.join(row)})" for row in zip(*literals_by_column.values(), strict=True))
    return _FixedEffectLookup(
        table_expression=f"{table_name}({', '.join(literals_by_column)}) AS (VALUES\n  {rows})",
        join_clause=f"LEFT JOIN {table_name} ON {' AND '.join(join_conditions)}",
    )


def _iter_fixed_effect_terms(factor_count: int) -> Iterator[str]:
    """Yield each factor's effect and, for several factors, a term that is NULL if the levels are not connected."""
    for index in range(factor_count):
        yield f"fitline_{index}.effect"
    if factor_count > 1:
        code_sum = " + ".join(f"fitline_{index}.link" for index in range(factor_count))
        yield build_case("", {f"ABS({code_sum}) < {format_float_literal(CONNECTIVITY_TOLERANCE)}": "0e0"})


def _iter_hashed_level_guards(predictor: Predictor, writer: SqlWriter) -> Iterator[str]:
    """Without MD5, a hashed level cannot be told from an unseen one. Yield terms that are NULL for both, else 0."""
    for node in filter(is_categorical, predictor.design.variables):
        pool = predictor.design.level_pools.get(node.args[0].name)
        if pool and pool.singleton_digests and not writer.dialect.has_md5:
            levels = ", ".join(map(quote_string, predictor.design_spec.get_level_counts(node)))
            yield build_case("", {f"{writer.render_level(node.args[0].name)} IN ({levels})": "0e0"})


def _iter_alias_terms(predictor: Predictor, writer: SqlWriter) -> Iterator[str]:
    """Yield a term for each aliased column, which is zero unless the row violates the column's linear dependency.

    For such a row the term is NULL, or the deviation times the rule's effect if the rule has one.
    """
    for alias_index, rule in enumerate(predictor.alias_rules):
        terms = _LinearMapRenderer(predictor, writer, rule.dependency, omits_zeros=True).render_terms(0.0)
        terms.extend(f"(-fitline_{index}.alias{alias_index})" for index in range(len(predictor.fixed_effects)))
        deviation = build_sum(terms)
        effect = "NULL" if np.isnan(rule.effect) else f"{format_float_literal(rule.effect)} * {deviation}"
        yield build_case("", {f"ABS({deviation}) > {format_float_literal(rule.tolerance)}": effect}, "0e0")


@dataclass(frozen=True)
class _LinearMapRenderer:
    """Renders a single-output linear map of the design matrix as SQL summands.

    Attributes:
        omits_zeros: Whether to omit terms whose coefficients are all zero. Otherwise they are kept, so that a missing
            value or an unseen level makes the sum NULL.
    """

    predictor: Predictor
    writer: SqlWriter
    linear_map: LinearMap
    omits_zeros: bool = False

    def render_terms(self, offset: float) -> list[str]:
        """Render the summands. The first is the constant, including `offset`, computed in exact rational arithmetic."""
        coefficients = [
            sum(map(Fraction, components), Fraction()) for components in self.linear_map.components[:, :, 0].T.tolist()
        ]
        origin = map(Fraction, self.linear_map.origin.tolist())
        value_at_origin = sum(value * coefficient for value, coefficient in zip(origin, coefficients, strict=True))
        constant = Fraction(offset) + coefficients[0] - value_at_origin
        terms = []
        for base, column_by_degree in _group_polynomial_columns(self.predictor).items():
            center = 0.0
            if 1 in column_by_degree:
                center = float(self.predictor.training_summary.means[column_by_degree[1] - 1])
            coefficient_by_degree = {degree: coefficients[column] for degree, column in column_by_degree.items()}
            value_at_center, *exact_slopes = _shift_polynomial(coefficient_by_degree, Fraction(center))
            constant += value_at_center
            slopes = list(map(float, exact_slopes))
            if any(slopes) or not self.omits_zeros:
                terms.append(self._render_polynomial(base, center, slopes))
        terms.extend(self._iter_product_terms(coefficients))
        return [format_float_literal(float(constant)), *terms]

    def _render_polynomial(self, base: Node, center: float, slopes: list[float]) -> str:
        """Render a polynomial in `base` − `center`, with coefficients `slopes` from degree 1 upward."""
        limit = (MAX_SUMMAND / max(1.0, *map(abs, slopes))) ** (1 / len(slopes))
        variable = f"({self.writer.render_operand(base, limit)} - {format_float_literal(center)})"
        return build_polynomial(variable, [0.0, *slopes])

    def _iter_product_terms(self, coefficients: list[Fraction]) -> Iterator[str]:
        """Yield a summand for each term component that is categorical or an interaction."""
        columns = zip(self.predictor.design_spec.column_keys, coefficients, strict=True)
        nonzero_components = {index for (index, _), coefficient in columns if coefficient}
        max_coefficient = float(np.abs(self.linear_map.components[0, 1:]).max(initial=0.0))
        max_product = MAX_SUMMAND / max(1.0, max_coefficient)
        for index, component in enumerate(self.predictor.design.components):
            is_product = component.categorical_factors or len(component.factors) > 1
            if is_product and (index in nonzero_components or not self.omits_zeros):
                limit = max_product ** (1 / max(1, len(component.numeric_factors)))
                coefficient = self._render_coefficient(index, ())
                operands = [self.writer.render_operand(node, limit) for node in component.numeric_factors]
                yield " * ".join([coefficient, *operands])

    def _render_coefficient(self, component_index: int, cell: tuple[str, ...]) -> str:
        """Render a component's coefficient as nested CASE expressions, one for each categorical factor.

        Args:
            cell: The levels of the leading factors, which the enclosing CASE expressions have selected.
        """
        design_spec = self.predictor.design_spec
        factors = design_spec.design.components[component_index].categorical_factors
        if len(cell) == len(factors):
            dummies = DummyColumns(((component_index, cell),), np.zeros(0, int))
            return format_float_literal(design_spec.build_lookup_table(dummies, self.linear_map.components[0])[0, 0])
        factor = factors[len(cell)]
        levels = list(design_spec.get_level_counts(factor))
        operand, matches = self.writer.render_level_matches(factor, levels)
        effects = [self._render_coefficient(component_index, (*cell, level)) for level in levels]
        if design_spec.design.imputation:
            default = self._render_coefficient(component_index, (*cell, _UNSEEN_LEVEL))
        elif self.omits_zeros:
            default = format_float_literal(0)
        else:
            default = "NULL"
        branches = {match: effect for match, effect in zip(matches, effects, strict=True) if effect != default}
        return build_case(operand, branches, default)


def _group_polynomial_columns(predictor: Predictor) -> dict[Node, dict[int, int]]:
    """Return the column index of each numeric main effect, by base expression and integer exponent."""
    polynomials: dict[Node, dict[int, int]] = defaultdict(dict)
    for index, component in enumerate(predictor.design.components):
        if not component.categorical_factors and len(component.factors) == 1:
            factor = component.factors[0]
            base, degree = split_integer_power(factor)
            if degree in polynomials.get(base, ()):
                # The same power already has a column, so treat this factor as a separate linear term.
                base = factor
                degree = 1
            polynomials[base][degree] = predictor.design_spec.index_by_key[index, ()]
    return polynomials


def _shift_polynomial(coefficient_by_degree: dict[int, Fraction], center: Fraction) -> Iterator[Fraction]:
    """Yield the coefficients of the same polynomial in powers of x − `center`, from degree 0 upward.

    The shifted form avoids the cancellation between raw powers in float64.
    """
    for new_degree in range(max(coefficient_by_degree) + 1):
        contributions = (
            coefficient * comb(degree, new_degree) * center ** (degree - new_degree)
            for degree, coefficient in coefficient_by_degree.items()
            if degree >= new_degree
        )
        yield sum(contributions, Fraction())
