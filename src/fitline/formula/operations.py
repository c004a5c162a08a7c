"""The registry of formula operations, and the evaluation and formatting of expression trees.

Each entry of `OPERATIONS` defines a NumPy implementation, a SQL implementation, and the parameters learned from the
training data. Where NumPy gives NaN or infinity, for a missing value or a domain error, SQL gives NULL.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, Literal

import numpy as np
import polars as pl

from fitline.arrays import Floats
from fitline.data.batch import Batch
from fitline.data.categorical import Categorical, categorize_numbers
from fitline.data.level_normalization import normalize_label
from fitline.data.schema import FLOAT64_SCHEMA
from fitline.errors import format_name_list
from fitline.formula import curves, operation_sql, seasons
from fitline.formula.curves import EmpiricalDistribution
from fitline.formula.expression import (
    Node,
    get_input_columns,
    make_power_node,
    quote_column_name,
    split_integer_power,
    walk_postorder,
)
from fitline.formula.operation_sql import MAX_EXP_ARGUMENT, MIN_EXP_ARGUMENT
from fitline.formula.sql import MAX_FACTOR, MAX_SUMMAND, SqlSource, format_float_literal
from fitline.linalg import extended

COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
    "==": np.equal,
    "!=": np.not_equal,
}

_COMPARISON_PRECEDENCE = 1
_SUM_PRECEDENCE = 2
_PRODUCT_PRECEDENCE = 3
_NEGATION_PRECEDENCE = 4
_POWER_PRECEDENCE = 5

_MAX_POLYNOMIAL_DEGREE = 20
_MAX_SPLINE_SIZE = 100
_MAX_FOURIER_PAIRS = 100


@dataclass(frozen=True)
class Operation:
    """The implementation and properties of one node type.

    Attributes:
        evaluate: Returns an array of shape (row_count,), or a scalar for a constant expression.
        to_sql: Renders the node as a SQL expression.
        format_call: Formats the node from its first argument's text. None selects the default, `op(argument)`.
        precedence: Operator precedence; higher binds tighter. Zero for functions and leaves.
        is_formula_function: Whether a formula can call the operation by name.
        argument_type: The column types that the operation accepts.
        is_categorical: Whether the result is categorical.
        is_indicator: Whether the operation tests a column without using its numeric value.
        valid_sizes: Valid values of the size argument of a multi-column operation. Empty for other operations.
        expand_columns: Expands a multi-column node into one node per column.
        learn_values: Computes the node's `values` from the training distribution of its argument.
    """

    evaluate: Callable[[Node, Batch], Any]
    to_sql: Callable[[Node, SqlSource], str]
    format_call: Callable[[Node, str], str] | None = None
    precedence: int = 0
    is_formula_function: bool = True
    argument_type: Literal["numbers", "dates", "anything"] = "numbers"
    is_categorical: bool = False
    is_indicator: bool = False
    valid_sizes: range = range(0)
    expand_columns: Callable[[Node], list[Node]] = lambda node: [node]
    learn_values: Callable[[Node, EmpiricalDistribution], tuple[float, ...]] | None = None


def get_operation(node: Node) -> Operation:
    """Return the registry entry for `node.op`."""
    return OPERATIONS[node.op]


def is_categorical(node: Node) -> bool:
    """Return whether `node` evaluates to categorical levels."""
    return OPERATIONS[node.op].is_categorical


def is_condition(node: Node) -> bool:
    """Return whether `node` is a comparison with a number, date or level, which evaluates to 1 or 0."""
    return node.op in COMPARISONS or node.op == "is"


def is_missing_indicator(node: Node) -> bool:
    """Return whether `node` is a missing() call."""
    return node.op == "missing"


def iter_numeric_columns(node: Node) -> Iterator[str]:
    """Yield the names of the columns whose numeric values `node` uses."""
    if node.is_column:
        yield node.name
    elif not (is_categorical(node) or get_operation(node).is_indicator):
        for argument in node.args:
            yield from iter_numeric_columns(argument)


def get_missing_flag_column(name: str) -> str:
    """Return the name of the internal column that flags the imputed rows of the column `name`."""
    return f"{name}\0missing"


def get_override_column(node: Node) -> str:
    """Return the name of the batch column that, if present, overrides the value of `node`.

    Input columns, date parts and conditions can be overridden.
    """
    return node.name if node.is_column else f"\0{format_node(node)}"


def evaluate_node(node: Node, batch: Batch) -> Floats:
    """Evaluate a numeric node, giving shape (row_count,)."""
    if node.is_column:
        return batch.get_numbers(node.name)
    with np.errstate(all="ignore"):
        values: Floats = _evaluate_without_broadcast(node, batch)
    return values if np.ndim(values) else np.full(batch.row_count, values)


def _evaluate_without_broadcast(node: Node, batch: Batch) -> Any:
    """Evaluate a numeric node, giving shape (row_count,), or a scalar for a constant expression."""
    return OPERATIONS[node.op].evaluate(node, batch)


def evaluate_extended_precision(node: Node, batch: Batch) -> Floats:
    """Evaluate a numeric node without rounding integer powers and products to float64.

    Returns:
        Extended-precision components whose sum is the value, shape (component_count, row_count).
    """
    base, exponent = split_integer_power(node)
    if exponent > 1:
        return reduce(extended.multiply_elementwise, [evaluate_extended_precision(base, batch)] * exponent)
    if base.op == "*":
        return extended.multiply_elementwise(*(evaluate_extended_precision(argument, batch) for argument in base.args))
    return evaluate_node(base, batch)[None]


def evaluate_categorical(node: Node, batch: Batch) -> Categorical:
    """Return the level of each row for a categorical node."""
    argument = node.args[0]
    if argument.is_column:
        return batch.get_categorical(argument.name)
    override_column = get_override_column(argument)
    if override_column in batch.columns:
        return categorize_numbers(batch.get_numbers(override_column), FLOAT64_SCHEMA)
    return categorize_numbers(evaluate_node(argument, batch), FLOAT64_SCHEMA)


def explain_non_finite_value(node: Node, row: Batch) -> str:
    """Describe the innermost non-finite subexpression of `node` in `row`, a one-row batch without missing values."""
    non_finite_node = next(
        descendant for descendant in walk_postorder(node) if not np.isfinite(evaluate_node(descendant, row)[0])
    )
    if non_finite_node.is_column:
        return f"`{non_finite_node.name}` is infinite"
    explanation = f"{format_node(non_finite_node)} has no finite value"
    column_names = get_input_columns(non_finite_node)
    if not column_names:
        return explanation
    column_values = ", ".join(f"{row.get_numbers(name)[0]:g}" for name in column_names)
    return f"{explanation} where {format_name_list(column_names)} is {column_values}"


def format_node(node: Node, *, as_source: bool = False) -> str:
    """Format `node` as a display label or, if `as_source` is true, as parseable formula text."""
    if node.is_column:
        return quote_column_name(node.name) if as_source else node.name
    if node.is_constant:
        return repr(node.values[0]).removesuffix(".0")
    if not node.args:
        return _format_string_literal(node.name)
    operation = get_operation(node)
    if operation.precedence:
        return _format_operator(node, as_source)
    argument_text = format_node(node.args[0], as_source=as_source)
    if as_source:
        if operation.is_categorical and node.name:
            return f"C({argument_text}, ref={_format_string_literal(node.name)})"
        if operation.is_categorical and len(node.args) > 1:
            levels_text = ", ".join(map(format_node, node.args[1:]))
            return f"C({argument_text}, levels=[{levels_text}])"
        if node.op == "is":
            return f"I({argument_text} == {_format_string_literal(node.name)})"
    if operation.format_call:
        return operation.format_call(node, argument_text)
    return f"{node.op}({argument_text})"


def _format_string_literal(text: str) -> str:
    return '"' + text.replace('"', '""') + '"'


def _format_operator(node: Node, as_source: bool) -> str:
    """Format a unary or binary operator. `^` is right-associative; the other binary operators are left-associative."""
    precedence = get_operation(node).precedence
    if node.op == "negative":
        return "-" + _format_operand(node.args[0], precedence + 1, as_source)
    if node.op == "^":
        base_text = _format_operand(node.args[0], precedence + 1, as_source)
        exponent_text = _format_operand(node.args[1], precedence, as_source)
        return f"{base_text}^{exponent_text}"
    left_text = _format_operand(node.args[0], precedence, as_source)
    right_text = _format_operand(node.args[1], precedence + 1, as_source)
    return f"{left_text} {node.op} {right_text}"


def _format_operand(operand: Node, min_precedence: int, as_source: bool) -> str:
    """Format `operand`, in parentheses if it is an operator with a precedence below `min_precedence`."""
    text = format_node(operand, as_source=as_source)
    needs_parentheses = 0 < get_operation(operand).precedence < min_precedence
    return f"({text})" if needs_parentheses else text


def _format_sized_call(node: Node, argument_text: str) -> str:
    """Format a call with a size argument, followed by `node.values[1]`, the basis index, if it is present."""
    call_text = f"{node.op}({argument_text}, {node.values[0]:.0f})"
    if len(node.values) > 1:
        return f"{call_text}[{node.values[1]:.0f}]"
    return call_text


def _evaluate_date_part(node: Node, batch: Batch) -> Floats:
    """Evaluate year(), month() or weekday() with the Polars date method of the same name."""
    override_column = get_override_column(node)
    if override_column in batch.columns:
        return batch.get_numbers(override_column)
    argument = node.args[0]
    epoch_days = batch.get_local_days(argument.name) if argument.is_column else evaluate_node(argument, batch)
    dates = pl.Series(np.floor(epoch_days), nan_to_null=True).cast(pl.Int32, strict=False).cast(pl.Date)
    date_parts: Floats = getattr(dates.dt, node.op)().cast(pl.Float64).to_numpy()
    return date_parts


def _evaluate_local_time(node: Node, batch: Batch) -> Floats:
    """Evaluate `node`, converting a date column that has a time zone to local time."""
    if node.is_column and node.name in batch.schemas and batch.schemas[node.name].time_zone:
        return batch.get_local_days(node.name)
    return evaluate_node(node, batch)


def _evaluate_missing_indicator(node: Node, batch: Batch) -> Floats:
    column_name = node.args[0].name
    flag_column = get_missing_flag_column(column_name)
    if flag_column in batch.columns:
        return batch.get_numbers(flag_column)
    if batch.schemas[column_name].dtype == "text":
        is_missing = batch.get_categorical(column_name).codes < 0
    else:
        is_missing = np.isnan(batch.get_numbers(column_name))
    return is_missing.astype(np.float64)


def _evaluate_level_indicator(node: Node, batch: Batch) -> Floats:
    """Evaluate the dummy variable for the level `node.name`, giving NaN for missing values."""
    override_column = get_override_column(node)
    if override_column in batch.columns:
        return batch.get_numbers(override_column)
    categorical = evaluate_categorical(node, batch)
    normalized_level = normalize_label(node.name)
    level_matches = [normalize_label(level) == normalized_level for level in categorical.levels]
    value_by_code = np.array([*level_matches, np.nan])  # The missing-value code, -1, selects the last element.
    return value_by_code[categorical.codes]


def _evaluate_comparison(node: Node, batch: Batch) -> Any:
    """Evaluate a comparison to 1 or 0, or to NaN where either operand is missing."""
    override_column = get_override_column(node)
    if override_column in batch.columns:
        return batch.get_numbers(override_column)
    left, right = (_evaluate_without_broadcast(argument, batch) for argument in node.args)
    return np.where(np.isnan(left) | np.isnan(right), np.nan, COMPARISONS[node.op](left, right))


def _evaluate_clip_and_center(node: Node, batch: Batch) -> Floats:
    """Evaluate held() or centered().

    `node.values` are (lower_bound, upper_bound, center). Before they are learned, the operation is the identity.
    """
    lower_bound, upper_bound, center = node.values or (-np.inf, np.inf, 0.0)
    values: Floats = evaluate_node(node.args[0], batch).clip(lower_bound, upper_bound) - center
    return values


def _expand_polynomial(node: Node) -> list[Node]:
    base = node.args[0]
    degree = int(node.values[0])
    return [base, *(make_power_node(base, exponent) for exponent in range(2, degree + 1))]


def _learn_spline_values(node: Node, distribution: EmpiricalDistribution) -> tuple[float, ...]:
    """Return (size, *knots)."""
    size = int(node.values[0])
    return float(size), *curves.compute_knots(size, distribution, format_node(node))


def _define_elementwise(
    function: Callable[..., Any], sql_template: str, precedence: int = 0, operand_limit: float = math.inf
) -> Operation:
    """Define an elementwise operation that cannot overflow for operand magnitudes up to `operand_limit`."""

    def evaluate(node: Node, batch: Batch) -> Any:
        return function(*(_evaluate_without_broadcast(argument, batch) for argument in node.args))

    def to_sql(node: Node, source: SqlSource) -> str:
        return sql_template.format(*(source.render_operand(argument, operand_limit) for argument in node.args))

    return Operation(evaluate, to_sql, precedence=precedence, is_formula_function=precedence == 0)


def _define_spline(*, is_zero_outside: bool) -> Operation:
    """Define spline() or, if `is_zero_outside` is true, curve(). The `curves` module describes both."""

    def evaluate(node: Node, batch: Batch) -> Floats:
        return curves.evaluate_basis_function(node, evaluate_node(node.args[0], batch), is_zero_outside)

    def to_sql(node: Node, source: SqlSource) -> str:
        return curves.render_basis_function(node, source.render_operand(node.args[0], MAX_FACTOR), is_zero_outside)

    min_size = 2 if is_zero_outside else 1
    return Operation(
        evaluate,
        to_sql,
        format_call=_format_sized_call,
        valid_sizes=range(min_size, _MAX_SPLINE_SIZE + 1),
        expand_columns=lambda node: curves.expand_spline_basis(node, is_zero_outside),
        learn_values=_learn_spline_values,
    )


_IDENTITY = _define_elementwise(np.asarray, "{0}")
_CONSTANT = Operation(
    evaluate=lambda node, _: node.values[0],
    to_sql=lambda node, _: format_float_literal(node.values[0]),
    is_formula_function=False,
)
_COMPARISON = Operation(
    _evaluate_comparison, operation_sql.render_comparison, precedence=_COMPARISON_PRECEDENCE, is_formula_function=False
)
_DATE_PART = Operation(_evaluate_date_part, operation_sql.render_date_part, argument_type="dates")
_CLIP_AND_CENTER = Operation(_evaluate_clip_and_center, operation_sql.render_clip_and_center)

OPERATIONS: dict[str, Operation] = {
    "column": Operation(
        evaluate=lambda node, batch: batch.get_numbers(node.name),
        to_sql=lambda node, source: source.render_column(node.name),
        is_formula_function=False,
    ),
    "number": _CONSTANT,
    "date": _CONSTANT,  # A date literal. `name` is its text, and `values[0]` is days since 1970-01-01.
    **dict.fromkeys(COMPARISONS, _COMPARISON),
    "+": _define_elementwise(np.add, "({0} + {1})", _SUM_PRECEDENCE, MAX_SUMMAND),
    "-": _define_elementwise(np.subtract, "({0} - {1})", _SUM_PRECEDENCE, MAX_SUMMAND),
    "*": _define_elementwise(np.multiply, "({0} * {1})", _PRODUCT_PRECEDENCE, MAX_FACTOR),
    "/": _define_elementwise(np.divide, "({0} / NULLIF({1}, 0))", _PRODUCT_PRECEDENCE, MAX_FACTOR),
    "negative": _define_elementwise(np.negative, "(-{0})", _NEGATION_PRECEDENCE),
    "^": replace(_define_elementwise(np.power, "", _POWER_PRECEDENCE), to_sql=operation_sql.render_power),
    "log10": _define_elementwise(
        np.log10, f"CASE WHEN {{0}} > 0 THEN LN({{0}}) / {format_float_literal(math.log(10))} END"
    ),
    "log2": _define_elementwise(
        np.log2, f"CASE WHEN {{0}} > 0 THEN LN({{0}}) / {format_float_literal(math.log(2))} END"
    ),
    "log": _define_elementwise(np.log, "CASE WHEN {0} > 0 THEN LN({0}) END"),
    "log1p": _define_elementwise(
        np.log1p, "CASE WHEN ABS({0}) < 1e-5 THEN {0} * (1 - {0} / 2) WHEN {0} > -1 THEN LN(1 + {0}) END"
    ),
    "sqrt": _define_elementwise(np.sqrt, "CASE WHEN {0} >= 0 THEN SQRT({0}) END"),
    "exp": _define_elementwise(
        np.exp, f"CASE WHEN {{0}} < {MIN_EXP_ARGUMENT} THEN 0e0 WHEN {{0}} < {MAX_EXP_ARGUMENT} THEN EXP({{0}}) END"
    ),
    "abs": _define_elementwise(np.abs, "ABS({0})"),
    "year": _DATE_PART,
    "month": _DATE_PART,
    "weekday": _DATE_PART,
    "spline": _define_spline(is_zero_outside=False),
    "curve": _define_spline(is_zero_outside=True),
    "season": Operation(
        evaluate=lambda node, batch: seasons.evaluate_fourier_term(node, _evaluate_local_time(node.args[0], batch)),
        to_sql=lambda node, source: seasons.render_fourier_term(node, source.render_local_days(node.args[0])),
        format_call=seasons.format_season_call,
        valid_sizes=range(1, _MAX_FOURIER_PAIRS + 1),
        expand_columns=seasons.expand_fourier_terms,
    ),
    # Clips its argument to the training range.
    "held": replace(
        _CLIP_AND_CENTER, learn_values=lambda _, distribution: (distribution.minimum, distribution.maximum, 0.0)
    ),
    "centered": replace(_CLIP_AND_CENTER, learn_values=lambda _, distribution: (-np.inf, np.inf, distribution.mean)),
    # The base of a power minus the constant `values[0]`, which labels omit.
    "shifted": Operation(
        evaluate=lambda node, batch: _evaluate_without_broadcast(node.args[0], batch) - node.values[0],
        to_sql=operation_sql.render_shifted,
        format_call=lambda node, text: f"({text})" if get_operation(node.args[0]).precedence else text,
        is_formula_function=False,
    ),
    "poly": replace(
        _IDENTITY,
        format_call=_format_sized_call,
        valid_sizes=range(1, _MAX_POLYNOMIAL_DEGREE + 1),
        expand_columns=_expand_polynomial,
    ),
    "missing": Operation(
        _evaluate_missing_indicator, operation_sql.render_missing_indicator, argument_type="anything", is_indicator=True
    ),
    "I": _IDENTITY,
    "offset": _IDENTITY,  # A term whose coefficient is fixed at 1.
    # One element of C(x, levels=[...]). These nodes follow x in the `args` of the C() node.
    "level": replace(_IDENTITY, is_formula_function=False),
    # `name` is the reference level, if one was specified.
    "C": replace(_IDENTITY, argument_type="anything", is_categorical=True),
    # A text column, which is categorical without C().
    "levels": replace(
        _IDENTITY,
        format_call=lambda _, argument_text: argument_text,
        is_formula_function=False,
        argument_type="anything",
        is_categorical=True,
    ),
    # The dummy variable for one level, from I(zone == "north") or from a user-specified model.
    "is": Operation(
        evaluate=_evaluate_level_indicator,
        to_sql=operation_sql.render_level_indicator,
        format_call=lambda node, argument_text: f"{argument_text}[{node.name}]",
        is_formula_function=False,
        argument_type="anything",
        is_indicator=True,
    ),
}
