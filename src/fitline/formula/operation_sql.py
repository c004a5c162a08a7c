"""SQL renderers for the entries of `operations.OPERATIONS` that need more than a format template."""

import math

from fitline.data.level_normalization import normalize_label
from fitline.formula.expression import Node, split_integer_power
from fitline.formula.sql import (
    MAX_SUMMAND,
    SqlSource,
    build_case,
    build_clip,
    build_indicator,
    format_float_literal,
    list_lowercase_variants,
    quote_string,
)

# Range of exponents for which EXP neither underflows nor overflows in float64.
MIN_EXP_ARGUMENT = -700
MAX_EXP_ARGUMENT = 709


def render_comparison(node: Node, source: SqlSource) -> str:
    """Render a comparison as 1, 0 or NULL."""
    sql_operator = "=" if node.op == "==" else node.op
    condition = f" {sql_operator} ".join(map(source.render_number, node.args))
    return build_indicator(condition)


def render_power(node: Node, source: SqlSource) -> str:
    """Render base^exponent with guards against domain errors, overflow and underflow."""
    base, exponent = map(source.render_number, node.args)
    _, degree = split_integer_power(node)
    if degree > 1:
        guarded_base = source.render_operand(node.args[0], MAX_SUMMAND ** (1 / degree))
        return f"POWER({guarded_base}, {exponent})"
    log_magnitude = f"{exponent} * LN(ABS({base}))"
    branches = {
        f"{base} = 0": f"CASE WHEN {exponent} >= 0 THEN POWER({base}, {exponent}) END",
        f"{base} < 0 AND {exponent} <> FLOOR({exponent})": "NULL",
        f"{log_magnitude} < {MIN_EXP_ARGUMENT}": "0e0",
        f"{log_magnitude} < {MAX_EXP_ARGUMENT}": f"POWER({base}, {exponent})",
    }
    return build_case("", branches)


def render_date_part(node: Node, source: SqlSource) -> str:
    """Render year(), month() or weekday() with the dialect's template of the same name."""
    template: str = getattr(source.dialect, node.op)
    return template.format(source.render_local_days(node.args[0]))


def render_missing_indicator(node: Node, source: SqlSource) -> str:
    """Render missing() as 1 or 0."""
    condition = source.render_missing_condition(node.args[0].name)
    return build_case("", {condition: "1e0"}, "0e0")


def render_level_indicator(node: Node, source: SqlSource) -> str:
    """Render the dummy variable for the level `node.name`, matching its case variants where `normalize_label` does."""
    level_sql = source.render_level(node.args[0].name)
    normalized_level = normalize_label(node.name)
    condition = f"{level_sql} = {quote_string(node.name)}"
    is_case_insensitive = normalize_label(normalized_level.upper()) == normalized_level
    if is_case_insensitive:
        variants = ", ".join(map(quote_string, list_lowercase_variants(normalized_level)))
        condition += f" OR LOWER(RTRIM({level_sql}, '.')) IN ({variants})"
    return build_indicator(condition)


def render_clip_and_center(node: Node, source: SqlSource) -> str:
    """Render held() or centered(). `node.values` are (lower_bound, upper_bound, center)."""
    lower_bound, upper_bound, center = node.values
    operand = source.render_operand(node.args[0], MAX_SUMMAND)
    if math.isfinite(lower_bound):
        operand = build_clip(operand, lower_bound, upper_bound)
    return f"({operand} - {format_float_literal(center)})"


def render_shifted(node: Node, source: SqlSource) -> str:
    """Render the argument minus the constant `node.values[0]`."""
    return f"({source.render_number(node.args[0])} - {format_float_literal(node.values[0])})"
