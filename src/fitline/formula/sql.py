"""SQL expression builders, and the syntax differences between SQLite, DuckDB, PostgreSQL and Spark."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

from fitline.errors import FitlineError, validate_choice
from fitline.formula.expression import Node

MAX_SUMMAND = 1e300  # Operand magnitude up to which sums stay within the float64 range.
MAX_FACTOR = 1e145  # Operand magnitude up to which products and quotients stay within the float64 range.
_MAX_TERMS_PER_SUM = 50  # Database engines limit expression depth.
# The underflow guard's offset is _FLUSH_OFFSET_SCALE / max(limit, _MIN_FLUSH_LIMIT).
_FLUSH_OFFSET_SCALE = 1e15
_MIN_FLUSH_LIMIT = 1e45


@dataclass(frozen=True)
class Dialect:
    """The `str.format` templates of one database engine. Each takes one SQL expression.

    `year`, `month` and `weekday` take days since 1970-01-01. The other templates take a column.

    Attributes:
        number: Casts to float, giving NULL for NaN and for non-numeric text.
        epoch_days: Converts a date or timestamp to days since 1970-01-01.
        time_of_day: Converts a time to a fraction of a day.
        duration: Converts a duration to days. Empty if the database has no duration type.
        local_days: Like `epoch_days`, in the local time of the time zone {zone}.
        trimmed_text: Casts to text and strips whitespace, giving NULL for an empty string.
        is_text: Whether a column has a text type.
        parsed_date: Parses ISO 8601 text.
        typed_number: Casts a column of a numeric type to float.
        binary_text: Makes a text column compare by its bytes, whatever its collation.
        convert_syntax: Converts a statement's standard quoting to the engine's.
        has_md5: Whether the database has an MD5 function.
        min_max_functions: Names of the scalar minimum and maximum functions.
        aborts_on_overflow: Whether overflow and underflow abort the query instead of giving infinity and zero.
    """

    number: str
    epoch_days: str
    time_of_day: str
    duration: str
    local_days: str
    year: str
    month: str
    weekday: str
    trimmed_text: str
    is_text: str
    parsed_date: str = "CAST({} AS TIMESTAMP)"
    typed_number: str = "CAST({} AS FLOAT8)"
    binary_text: str = 'CAST({} AS TEXT) COLLATE "C"'
    convert_syntax: Callable[[str], str] = str
    has_md5: bool = True
    min_max_functions: tuple[str, str] = ("LEAST", "GREATEST")
    aborts_on_overflow: bool = False

    def build_range_guard(self, expression: str, limit: float) -> str:
        """Return SQL that is NULL where abs(expression) >= limit. It contains `expression` only once."""
        min_function, max_function = self.min_max_functions
        upper_bound = format_float_literal(limit)
        lower_bound = format_float_literal(-limit)
        clipped = f"{min_function}({max_function}({expression}, {lower_bound}), {upper_bound})"
        return f"NULLIF(NULLIF({clipped}, {upper_bound}), {lower_bound})"

    def build_overflow_guard(self, expression: str, limit: float) -> str:
        """Guard an operand against overflow and underflow, if they abort the query in this dialect.

        Magnitudes of at least `limit` become NULL. If `limit` is below `MAX_SUMMAND`, magnitudes that could underflow
        are also flushed to zero.
        """
        if not self.aborts_on_overflow or math.isinf(limit):
            return expression
        bounded = self.build_range_guard(expression, limit)
        if limit >= MAX_SUMMAND:
            return bounded
        # Adding and then subtracting the offset rounds much smaller values to zero.
        flush_offset = format_float_literal(_FLUSH_OFFSET_SCALE / max(limit, _MIN_FLUSH_LIMIT))
        return f"(({bounded} + {flush_offset}) - {flush_offset})"


class SqlSource(Protocol):
    """The interface through which an operation renders its arguments and input columns as SQL."""

    @property
    def dialect(self) -> Dialect:
        """The target database's dialect."""

    def render_number(self, node: Node) -> str:
        """Render a numeric node."""

    def render_operand(self, node: Node, limit: float) -> str:
        """Render a numeric node with an overflow guard, for an operation that is safe up to the magnitude `limit`."""

    def render_local_days(self, node: Node) -> str:
        """Render a date as days since 1970-01-01 in its own time zone."""

    def render_column(self, name: str) -> str:
        """Render a column as a float, with imputation if the model imputes it."""

    def render_level(self, name: str) -> str:
        """Render a column's categorical level."""

    def render_missing_condition(self, name: str) -> str:
        """Render the condition that a column's value is missing."""


_DATE_TEMPLATE = "DATE '1970-01-01' + CAST(FLOOR({}) AS INTEGER)"
_EPOCH_DAYS_TEMPLATE = "(CAST(EXTRACT(EPOCH FROM {}) AS FLOAT8) / 86400)"
# A timestamp without a zone is already local. Casting it would apply the connection's time zone.
_LOCAL_DAYS_TEMPLATE = "CASE WHEN TYPE_NAME = 'timestamp with time zone' THEN {} END".format(
    _EPOCH_DAYS_TEMPLATE.format("CAST({0} AS TIMESTAMPTZ) AT TIME ZONE {zone}")
)
_DUCKDB = Dialect(
    number="NULLIF(TRY_CAST({} AS FLOAT8), 'NaN')",
    epoch_days=_EPOCH_DAYS_TEMPLATE,
    time_of_day=_EPOCH_DAYS_TEMPLATE,
    duration=_EPOCH_DAYS_TEMPLATE,
    local_days=_LOCAL_DAYS_TEMPLATE.replace("TYPE_NAME", "LOWER(TYPEOF({0}))"),
    is_text="TYPEOF({0}) = 'VARCHAR'",
    year=f"CAST(EXTRACT(YEAR FROM {_DATE_TEMPLATE}) AS FLOAT8)",
    month=f"CAST(EXTRACT(MONTH FROM {_DATE_TEMPLATE}) AS FLOAT8)",
    weekday=f"CAST(EXTRACT(ISODOW FROM {_DATE_TEMPLATE}) AS FLOAT8)",
    trimmed_text="NULLIF(TRIM(CAST({} AS TEXT), ' ' || CHR(9) || CHR(10) || CHR(13) || CHR(160)), '')",
)
_POSTGRES = replace(
    _DUCKDB,
    number="CASE WHEN CAST({0} AS TEXT) ~ '^ *[-+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([eE][-+]?[0-9]+)? *$' "
    "THEN CAST({0} AS FLOAT8) END",
    local_days=_LOCAL_DAYS_TEMPLATE.replace("TYPE_NAME", "CAST(PG_TYPEOF({0}) AS TEXT)"),
    is_text="CAST(PG_TYPEOF({0}) AS TEXT) IN ('text', 'character varying', 'character')",
    aborts_on_overflow=True,
)
# 2440587.5 and 2451544.5 are the Julian days of 1970-01-01 and 2000-01-01. A day has 86400000 milliseconds.
_SQLITE = Dialect(
    min_max_functions=("MIN", "MAX"),
    # The comparison converts text to a number if the text is numeric.
    number="CASE WHEN CAST({0} AS NUMERIC) = {0} THEN CAST({0} AS REAL) END",
    epoch_days="(CASE WHEN {0} LIKE '%-%' THEN ROUND((JULIANDAY({0}) - 2440587.5) * 86400000) / 86400000 END)",
    time_of_day="(ROUND((JULIANDAY({}) - 2451544.5) * 86400000) / 86400000)",
    duration="",
    parsed_date="({})",
    binary_text="{} COLLATE BINARY",
    typed_number="CASE WHEN TYPEOF({0}) IN ('integer', 'real') THEN CAST({0} AS REAL) END",
    is_text="TYPEOF({0}) = 'text'",
    has_md5=False,
    local_days="(JULIANDAY(SUBSTR({0}, 1, 19)) - 2440587.5)",  # SUBSTR removes the UTC offset from the text.
    year="CAST(STRFTIME('%Y', {} + 2440587.5) AS REAL)",
    month="CAST(STRFTIME('%m', {} + 2440587.5) AS REAL)",
    weekday="((STRFTIME('%w', {} + 2440587.5) + 6) % 7 + 1.0)",
    trimmed_text="NULLIF(TRIM(CAST({} AS TEXT), CHAR(32, 9, 10, 13, 160)), '')",
)


def _convert_quoted_text_to_spark(match: re.Match[str]) -> str:
    """Spark quotes names with backticks, escapes strings with backslashes, and substitutes ${…} in both."""
    quote_character = match[0][0]
    text = match[0][1:-1].replace(2 * quote_character, quote_character)
    if quote_character == "'":
        return "'" + re.sub(r"[\\'$]", lambda character: f"\\u{ord(character[0]):04x}", text) + "'"
    if "${" in text:
        raise FitlineError(f"Spark SQL would substitute a variable in the name {text!r}. Rename it.")
    return _quote_text(text, "`")


_SPARK_DATE_TEMPLATE = "DATE_FROM_UNIX_DATE(CAST(FLOOR({}) AS INT))"
_SPARK_DAYS_TEMPLATE = "(CAST(TIMESTAMPDIFF(MICROSECOND, TIMESTAMP_NTZ '1970-01-01', {}) AS DOUBLE) / 86400e6)"
_SPARK = Dialect(
    number="NULLIF(TRY_CAST({} AS DOUBLE), DOUBLE('NaN'))",
    epoch_days=_SPARK_DAYS_TEMPLATE.format(
        "CONVERT_TIMEZONE(IF(TYPEOF({0}) = 'timestamp', CURRENT_TIMEZONE(), 'UTC'), 'UTC', CAST({0} AS TIMESTAMP_NTZ))"
    ),
    time_of_day=_SPARK_DAYS_TEMPLATE.format("CAST('1970-01-01 ' || CAST({} AS STRING) AS TIMESTAMP_NTZ)"),
    duration="(CAST(CAST({} AS DECIMAL(28, 6)) AS DOUBLE) / 86400)",
    local_days="CASE WHEN TYPEOF({0}) = 'timestamp' THEN "
    + _SPARK_DAYS_TEMPLATE.format("CONVERT_TIMEZONE({zone}, CAST({0} AS TIMESTAMP_NTZ))")
    + " END",
    is_text="TYPEOF({0}) = 'string'",
    year=f"DOUBLE(YEAR({_SPARK_DATE_TEMPLATE}))",
    month=f"DOUBLE(MONTH({_SPARK_DATE_TEMPLATE}))",
    weekday=f"DOUBLE(WEEKDAY({_SPARK_DATE_TEMPLATE}) + 1)",
    trimmed_text="NULLIF(BTRIM(CAST({} AS STRING), ' ' || CHR(9) || CHR(10) || CHR(13) || CHR(160)), '')",
    parsed_date="CAST({} AS TIMESTAMP_NTZ)",
    convert_syntax=partial(re.compile(r"(?:'[^']*')+|(?:\"[^\"]*\")+").sub, _convert_quoted_text_to_spark),
)
_DIALECTS = {"sqlite": _SQLITE, "duckdb": _DUCKDB, "postgres": _POSTGRES, "postgresql": _POSTGRES, "spark": _SPARK}


def get_dialect(name: str) -> Dialect:
    """Return the dialect `name`, or raise an error that lists the supported dialects."""
    validate_choice("dialect", name, list(_DIALECTS))
    return _DIALECTS[name]


def quote_identifier(name: str) -> str:
    """Return a table or column name as a quoted SQL identifier."""
    return _quote_text(name, '"')


def quote_string(text: str) -> str:
    """Return `text` as a SQL string literal."""
    return _quote_text(text, "'")


def _quote_text(text: str, quote_character: str) -> str:
    if "\0" in text:
        raise FitlineError(f"SQL cannot represent the NUL character in {text!r}. Rename it and refit the model.")
    escaped_text = text.replace(quote_character, 2 * quote_character)
    return quote_character + escaped_text + quote_character


def format_float_literal(value: float) -> str:
    """Format `value` with an exponent, so that every engine parses it as a float and not as an integer."""
    text = repr(float(value))
    if "e" not in text:
        text += "e0"
    return f"({text})" if text.startswith("-") else text


def build_sum(terms: Sequence[str], separator: str = " + ") -> str:
    """Return the parenthesized sum of `terms`, nested in groups of at most `_MAX_TERMS_PER_SUM`."""
    if len(terms) <= _MAX_TERMS_PER_SUM:
        return f"({separator.join(terms)})"
    partial_sums = [
        build_sum(terms[start : start + _MAX_TERMS_PER_SUM], separator)
        for start in range(0, len(terms), _MAX_TERMS_PER_SUM)
    ]
    return build_sum(partial_sums, separator)


def build_case(operand: str, branches: dict[str, str], default: str = "NULL") -> str:
    """Return a CASE expression, or `default` if `branches` is empty.

    Args:
        operand: The expression to compare with each key of `branches`. If empty, the keys are Boolean conditions.
        branches: Maps each WHEN expression to its THEN expression, in evaluation order.
        default: The ELSE expression.
    """
    if not branches:
        return default
    prefix = f"CASE {operand}".rstrip()
    when_clauses = "".join(f" WHEN {condition} THEN {result}" for condition, result in branches.items())
    return f"{prefix}{when_clauses} ELSE {default} END"


def build_clip(expression: str, lower_bound: float, upper_bound: float) -> str:
    """Clip `expression` to the bounds with CASE, because LEAST and GREATEST would replace NULL with a bound."""
    lower_sql = format_float_literal(lower_bound)
    upper_sql = format_float_literal(upper_bound)
    branches = {f"{expression} < {lower_sql}": lower_sql, f"{expression} > {upper_sql}": upper_sql}
    return build_case("", branches, expression)


def build_indicator(condition: str) -> str:
    """Return SQL that is 1 where `condition` is true, 0 where it is false, and NULL where it is NULL."""
    return build_case(f"({condition})", {"TRUE": "1e0", "FALSE": "0e0"})


def build_polynomial(variable: str, coefficients: Sequence[float]) -> str:
    """Return a polynomial in Horner form. `coefficients` are in order of increasing degree."""
    expression = format_float_literal(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        expression = f"{variable} * {expression}"
        if coefficient:
            expression = f"({format_float_literal(coefficient)} + {expression})"
    return expression


def list_lowercase_variants(lowercase_text: str) -> list[str]:
    """List the distinct results of SQL LOWER for the lowercase, uppercase and title-case forms of a string.

    They can differ because SQLite's LOWER converts only ASCII letters.
    """
    case_variants = (lowercase_text.upper(), lowercase_text.title())
    ascii_lowercased = [variant.encode().lower().decode() for variant in case_variants]
    return list(dict.fromkeys([lowercase_text, *ascii_lowercased]))
