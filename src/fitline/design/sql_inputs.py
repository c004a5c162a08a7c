"""SQL expressions for input columns, with the training preprocessing: trimming, level pooling and imputation."""

import math
from dataclasses import dataclass

import numpy as np
import polars as pl

from fitline.data.level_normalization import normalize_label
from fitline.data.sentinels import parse_numeric_tokens
from fitline.data.text_parsing import BOOLEAN_TOKENS, SECONDS_PER_DAY
from fitline.data.time_zones import is_utc_offset, parse_utc_offset
from fitline.data.tokens import COMPACT_DATE_FORMATS
from fitline.design.design import Design
from fitline.design.missing_values import MISSING_LEVEL, Imputation
from fitline.errors import FitlineError
from fitline.formula.expression import Node
from fitline.formula.operations import get_operation
from fitline.formula.sql import (
    MAX_FACTOR,
    Dialect,
    build_case,
    build_sum,
    format_float_literal,
    list_lowercase_variants,
    quote_identifier,
    quote_string,
)
from fitline.io.layout import is_number_or_date

_MAX_TERM_LENGTH = 2_000_000  # in characters; each overflow guard repeats its argument
_MAX_EXACT_INTEGER = 2**53
_MAX_EXACT_DIGIT_COUNT = 15
# A database column may be single precision, so a fractional level is matched by a relative interval.
_LEVEL_MATCH_TOLERANCE = 2e-7
_MIN_LEVEL_SEPARATION = 1e-6
_BOOLEAN_LEVEL_VARIANTS = {"True": ["true", "1"], "False": ["false", "0"]}


@dataclass(frozen=True)
class SqlWriter:
    """Renders the inputs of a design as SQL.

    The input table has the alias `t`. The imputed columns are `f.x0`, `f.x1` and so on, in the order of
    `Imputation.column_names`.
    """

    design: Design
    dialect: Dialect

    def _render_raw_column(self, name: str) -> str:
        """Render a column as a float, before imputation."""
        column = f"t.{quote_identifier(name)}"
        schema = self.design.schemas[name]
        if schema.dtype == "boolean":
            branches = {quote_string(token): format_float_literal(value) for token, value in BOOLEAN_TOKENS.items()}
            return build_case(f"LOWER({self.dialect.trimmed_text.format(column)})", branches)
        if schema.date_formats and schema.date_formats[0] in COMPACT_DATE_FORMATS:
            column = self._render_compact_date(column)
        if schema.dtype == "date":
            template = self.dialect.epoch_days
        else:
            template = getattr(self.dialect, schema.temporal_unit or "number")
        if not template:
            raise FitlineError(
                f"`{name}` is a duration, and this SQL dialect has no duration type. Convert it to a number and refit."
            )
        value: str = template.format(column)
        if schema.dtype != "number" or schema.temporal_unit:
            return value
        if schema.decimal_separator == ",":
            value = self._render_decimal_comma(column, value)
        for null_value in parse_numeric_tokens(schema.null_tokens):
            if math.isfinite(null_value):
                value = f"NULLIF({value}, {format_float_literal(null_value)})"
        return value

    def _render_decimal_comma(self, column: str, numeric_value: str) -> str:
        """Parse text with a decimal comma. Text with a point, which may separate thousands, gives NULL."""
        text = self.dialect.trimmed_text.format(column)
        parsed_text = self.dialect.number.format(f"REPLACE({text}, ',', '.')")
        branches = {
            f"NOT ({self.dialect.is_text.format(column)})": numeric_value,
            f"{text} NOT LIKE '%.%'": parsed_text,
        }
        return build_case("", branches)

    def _render_compact_date(self, column: str) -> str:
        """Render as a date a column that holds numbers such as 20240131 or 202401, or was already converted."""
        text = self.dialect.trimmed_text.format(column)
        year_and_month = f"SUBSTR({text}, 1, 4) || '-' || SUBSTR({text}, 5, 2)"
        iso_date_by_length = {
            "8": f"{year_and_month} || '-' || SUBSTR({text}, 7, 2)",
            "6": f"{year_and_month} || '-01'",
        }
        return self.dialect.parsed_date.format(build_case(f"LENGTH({text})", iso_date_by_length, text))

    def render_operand(self, node: Node, limit: float) -> str:
        """Render a numeric node with an overflow guard, for an operation that is safe up to magnitude `limit`."""
        expression = self.render_number(node)
        return expression if node.is_constant else self.dialect.build_overflow_guard(expression, limit)

    def render_local_days(self, node: Node) -> str:
        """Render a date as days since the epoch in its training time zone."""
        utc_days = self.render_number(node)
        if not node.is_column:
            return utc_days
        schema = self.design.schemas[node.name]
        time_zone = schema.time_zone
        uses_stored_offsets = schema.date_formats and "{zone}" not in self.dialect.local_days
        if is_utc_offset(time_zone) and not uses_stored_offsets:
            return f"({utc_days} + {format_float_literal(parse_utc_offset(time_zone))})"
        if time_zone in ("", "UTC"):
            return utc_days
        local_days = self.dialect.local_days.format(f"t.{quote_identifier(node.name)}", zone=quote_string(time_zone))
        return f"COALESCE({local_days}, {utc_days})"

    def render_level(self, name: str) -> str:
        """Render a column as its canonical level label, with rare levels pooled."""
        level = self._render_canonical_label(name)
        pool = self.design.level_pools.get(name)
        if pool is None:
            return level
        branches = {}
        for labels, replacement in ((pool.null_tokens, pool.missing_level), (pool.rare_levels, pool.pooled_level)):
            if labels:
                branches[f"{level} IN ({', '.join(map(quote_string, labels))})"] = quote_string(replacement)
        if pool.singleton_digests and self.dialect.has_md5:
            digests = ", ".join(map(quote_string, pool.singleton_digests))
            branches[f"MD5({level}) IN ({digests})"] = quote_string(pool.pooled_level)
        default = f"COALESCE({level}, {quote_string(pool.missing_level)})" if pool.has_missing_level else level
        return build_case("", branches, default)

    def _render_canonical_label(self, name: str) -> str:
        """Render a column as trimmed text, with format and case variants mapped to their training labels."""
        text = self.dialect.trimmed_text.format(f"t.{quote_identifier(name)}")
        for token in self.design.schemas[name].null_tokens:
            text = f"NULLIF({text}, {quote_string(token)})"
        text = build_case(text, _build_variant_branches(self.design.schemas[name].declared_levels), text)
        labels_by_key = {
            key: label
            for key, label in self.design.canonical_labels.get(name, {}).items()
            if normalize_label(key.upper()) == key
        }
        if not labels_by_key:
            return text
        branches = {
            quote_string(variant): quote_string(label)
            for key, label in labels_by_key.items()
            for variant in list_lowercase_variants(key)
        }
        return build_case(f"LOWER(RTRIM({text}, '.'))", branches, text)

    def render_number(self, node: Node) -> str:
        """Render a numeric node."""
        expression = get_operation(node).to_sql(node, self)
        if len(expression) > _MAX_TERM_LENGTH:
            raise FitlineError(
                f"The SQL for a term exceeds {_MAX_TERM_LENGTH:,} characters because it nests too many functions. "
                "Precompute the term as a column and refit."
            )
        return expression

    def render_level_matches(self, node: Node, levels: list[str]) -> tuple[str, list[str]]:
        """Render the CASE operand of a categorical node, and the WHEN expression that matches each of `levels`.

        If the operand is empty, the WHEN expressions are conditions instead of literals.
        """
        argument = node.args[0]
        if argument.is_column:
            dtype = self.design.schemas[argument.name].dtype
            if dtype != "text" and MISSING_LEVEL in levels:
                return "", self._render_conditions_with_missing_level(node, levels)
            if dtype == "boolean":
                return self.render_number(argument), [format_float_literal(level == "True") for level in levels]
            if dtype == "date":
                seconds = [format_float_literal(np.datetime64(level, "s").astype(int)) for level in levels]
                return f"ROUND({self.render_number(argument)} * {SECONDS_PER_DAY})", seconds
            if dtype == "text" or not all(map(_is_representable_as_float, levels)):
                return self.render_level(argument.name), list(map(quote_string, levels))
        return _render_numeric_matches(self.render_number(argument), levels)

    def _render_conditions_with_missing_level(self, node: Node, levels: list[str]) -> list[str]:
        """Render one condition per level of a non-text column whose levels include `MISSING_LEVEL`."""
        observed_levels = [level for level in levels if level != MISSING_LEVEL]
        operand, matches = self.render_level_matches(node, observed_levels)
        if operand:
            matches = [f"{operand} = {literal}" for literal in matches]
        conditions = dict(zip(observed_levels, matches, strict=True))
        conditions[MISSING_LEVEL] = self.render_missing_condition(node.args[0].name)
        return [conditions[level] for level in levels]

    def render_join_keys(self, keys: pl.Series) -> tuple[str, list[str]]:
        """Render the join expression of column `keys.name`, and the literal that matches each of `keys`."""
        if keys.dtype == pl.String:
            return self.render_level(keys.name), list(map(quote_string, keys))
        if self.design.schemas[keys.name].dtype == "date":
            seconds = [format_float_literal(round(days * SECONDS_PER_DAY)) for days in keys]
            return f"ROUND({self._render_raw_column(keys.name)} * {SECONDS_PER_DAY})", seconds
        if (keys.cast(pl.Float64).abs() >= _MAX_EXACT_INTEGER).any():
            return self.render_level(keys.name), [quote_string(str(key)) for key in keys]
        return self._render_raw_column(keys.name), list(map(format_float_literal, keys))

    def render_imputed_column(self, imputation: Imputation, column_index: int) -> str:
        """Render a column of `imputation`: its value if present, and otherwise its clipped regression estimate."""
        terms = [format_float_literal(imputation.intercepts[column_index])]
        slopes = imputation.slopes[column_index]
        indicator_slopes = imputation.indicator_slopes[column_index]
        predictors = zip(imputation.column_names, imputation.means, slopes, indicator_slopes, strict=True)
        for name, mean, slope, indicator_slope in predictors:
            if slope or indicator_slope:
                value = self.dialect.build_overflow_guard(self._render_raw_column(name), MAX_FACTOR)
                contribution = f"{format_float_literal(slope)} * ({value} - {format_float_literal(mean)})"
                terms.append(f"COALESCE({contribution}, {format_float_literal(indicator_slope)})")
        for name, levels in imputation.levels.items():
            level_effects = zip(levels, imputation.level_effects[name][column_index], strict=True)
            branches = {quote_string(level): format_float_literal(effect) for level, effect in level_effects}
            terms.append(build_case(self.render_level(name), branches, "0e0"))
        min_function, max_function = self.dialect.min_max_functions
        minimum = format_float_literal(imputation.minimums[column_index])
        maximum = format_float_literal(imputation.maximums[column_index])
        estimate = f"{min_function}({max_function}({build_sum(terms)}, {minimum}), {maximum})"
        return f"COALESCE({self._render_raw_column(imputation.column_names[column_index])}, {estimate})"

    def render_column(self, name: str) -> str:
        """Render a column as a float, imputed if the model imputes it."""
        imputation = self.design.imputation
        if imputation and name in imputation.column_names:
            return f"f.x{imputation.column_names.index(name)}"
        return self._render_raw_column(name)

    def render_missing_condition(self, name: str) -> str:
        """Render the condition that a column's value is missing."""
        is_text = self.design.schemas[name].dtype == "text"
        value = self.render_level(name) if is_text else self._render_raw_column(name)
        return f"{value} IS NULL"


def _render_numeric_matches(expression: str, levels: list[str]) -> tuple[str, list[str]]:
    """Implement `render_level_matches` for a numeric SQL expression. Well-separated fractional levels use intervals."""
    values = np.array(levels, dtype=np.float64)
    sorted_values = np.sort(values)
    are_separated = (np.diff(sorted_values) > _MIN_LEVEL_SEPARATION * np.abs(sorted_values)[1:]).all()
    are_integers = (values == values.round()).all()
    if are_integers or not are_separated:
        return expression, list(map(format_float_literal, values))
    bounds = np.sort([values * (1 - _LEVEL_MATCH_TOLERANCE), values * (1 + _LEVEL_MATCH_TOLERANCE)], axis=0)
    conditions = [
        f"{expression} BETWEEN {format_float_literal(lower)} AND {format_float_literal(upper)}"
        for lower, upper in bounds.T
    ]
    return "", conditions


def _is_representable_as_float(level: str) -> bool:
    """Return whether a level is a number, excluding long integer identifiers that float64 cannot distinguish."""
    is_long_integer = level.lstrip("-").isdecimal() and len(level) > _MAX_EXACT_DIGIT_COUNT
    return is_number_or_date(level) and not is_long_integer


def _build_variant_branches(declared_levels: tuple[str, ...]) -> dict[str, str]:
    """Return CASE branches that map database text formats of integers and Booleans to the declared levels."""
    branches = {}
    for level in declared_levels:
        is_integer = level.lstrip("-").isdecimal()
        variants = [f"{level}.0"] if is_integer else _BOOLEAN_LEVEL_VARIANTS.get(level, [])
        for variant in variants:
            if variant not in declared_levels:
                branches[quote_string(variant)] = quote_string(level)
    return branches
