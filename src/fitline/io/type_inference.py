"""Inference of a column's type and text format from a sample of its values."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import polars as pl

from fitline.data.schema import MAGNITUDE_SUFFIX, ColumnSchema
from fitline.data.text_parsing import (
    are_units,
    extract_currencies,
    extract_suffixes,
    is_null_token,
    is_unit,
    parse_with_decimal_separator,
    remove_unit_suffix,
    strip_number_affixes,
)
from fitline.data.tokens import (
    CURRENCY_PATTERN,
    DATE_REWRITE_RULES,
    DAYLIGHT_SAVING_ZONES,
    MAGNITUDE_EXPONENTS,
    NULL_TOKENS,
    STATUS_FLAG_PATTERN,
)
from fitline.io.date_inference import infer_compact_date_schema, infer_date_schema
from fitline.io.parse_tolerance import MAX_DISCRETE_VALUES as MAX_DISCRETE_VALUES
from fitline.io.parse_tolerance import are_data_entry_errors

_SMALL_VALUE_LIMIT = 100  # If all other magnitudes are below this, a value such as "7,250" is unlikely to be 7250.
_EXACT_INTEGER_LIMIT = 2**53  # Float64 represents every integer below this exactly.

_POWER_OF_TEN_PATTERN = re.compile(r"(^|[x×·*]\s*)10[⁻⁰¹²³⁴⁵⁶⁷⁸⁹]+$")
_INFINITY_PATTERN = r"(?i)^\s*[-+]?inf(inity)?\s*$"
# A comma or a point in a position where it cannot be a thousands separator.
_DECIMAL_COMMA_PATTERN = r"^[-+]?(?:0|\d{4,}),|,(?:\d\d?|\d{4,})$"
_DECIMAL_POINT_PATTERN = re.compile(r"^[-+]?(?:0?|\d{4,})\.|\.(?:\d{0,2}|\d{4,})(?:\D|$)")


def infer_column_schema(text: pl.Series, dayfirst: bool | None = None) -> ColumnSchema:
    """Infer a column's schema from its own values. If `dayfirst` is None, the order of day and month is inferred."""
    if text.null_count() == len(text):
        return ColumnSchema("empty")
    numbers = text.cast(pl.Float64, strict=False)
    if numbers.null_count() == text.null_count():
        return _infer_plain_numeric_schema(text, numbers)
    if text.str.contains(r"^[-+]?\d+(?:,\d+)?$").all() and text.str.contains(_DECIMAL_COMMA_PATTERN).any():
        return ColumnSchema("number", decimal_separator=",", is_plain_numeric=True)
    return _infer_formatted_schema(text, dayfirst)


def _infer_plain_numeric_schema(text: pl.Series, numbers: pl.Series) -> ColumnSchema:
    """Infer the schema of a column in which every non-null value casts to a float. `numbers` is that cast."""
    date_schema = infer_compact_date_schema(text, numbers)
    if date_schema is not None:
        return date_schema
    if _has_significant_leading_zeros(text, numbers):
        return ColumnSchema("text")
    max_magnitude = np.fmax.reduce(np.abs(numbers.to_numpy()))
    has_long_integers = bool(max_magnitude >= _EXACT_INTEGER_LIMIT) and text.str.contains(r"^[-+]?\d+$").all()
    return ColumnSchema(
        "number",
        decimal_separator=_infer_plain_decimal_separator(text),
        is_plain_numeric=not has_long_integers,
        has_ambiguous_grouping=bool(max_magnitude < _SMALL_VALUE_LIMIT),
    )


def _has_significant_leading_zeros(text: pl.Series, numbers: pl.Series) -> bool:
    """Return whether values differ only in zero padding, as 01 and 001 do. Such values are distinct identifiers."""
    if str(text.min()) > "01" or not text.str.starts_with("00").any():
        return False
    is_padded = text.str.contains(r"^0\d+$").fill_null(False)
    return text.filter(is_padded).n_unique() > numbers.filter(is_padded).n_unique()


def _infer_plain_decimal_separator(text: pl.Series) -> str:
    """Return "." if a point must be decimal, "?" if every point may separate thousands, and "" if none occurs."""
    first_value = text[0] or ""  # Usually conclusive, which avoids a scan of the column.
    if _DECIMAL_POINT_PATTERN.search(first_value) or text.str.contains(_DECIMAL_POINT_PATTERN.pattern).any():
        return "."
    return "?" if text.str.contains(".", literal=True).any() else ""


def _infer_formatted_schema(text: pl.Series, dayfirst: bool | None) -> ColumnSchema:
    """Infer the schema of a column in which some values do not cast to floats."""
    stripped_tokens = map(str.strip, text.drop_nulls().unique())
    distinct_tokens = {token for token in stripped_tokens if token.lower() not in NULL_TOKENS}
    if not distinct_tokens:
        return ColumnSchema("empty")
    if all(token.lower() in ("true", "false") for token in distinct_tokens):
        return ColumnSchema("boolean")
    if _is_mostly_non_numeric(distinct_tokens):
        return ColumnSchema("text")

    values = text.filter(~is_null_token(text))
    numbers = values.cast(pl.Float64, strict=False)
    if numbers.count() == len(values):
        schema = infer_compact_date_schema(values, numbers) or _infer_number_schema(values, unit_suffix="")
    else:
        schema = infer_date_schema(values, distinct_tokens, dayfirst)
        if schema is None:
            schema = _infer_number_schema(values, _infer_unit_suffix(values))
    return schema or ColumnSchema("text")


def _is_mostly_non_numeric(distinct_tokens: set[str]) -> bool:
    """Return whether fewer than a third of the tokens contain a digit, or more than half end in a power of ten.

    The superscript in a power of ten, such as 10⁵, would otherwise be removed as a footnote marker.
    """
    token_count = len(distinct_tokens)
    digit_token_count = sum(any(map(str.isdigit, token)) for token in distinct_tokens)
    if token_count > 2 and 3 * digit_token_count < token_count:
        return True
    power_of_ten_count = sum(bool(_POWER_OF_TEN_PATTERN.search(token)) for token in distinct_tokens)
    return 2 * power_of_ten_count > token_count


def _infer_number_schema(text: pl.Series, unit_suffix: str) -> ColumnSchema | None:
    """Infer the number format of non-missing values, or return None if too many of them are unparseable."""
    if unit_suffix not in ("", MAGNITUDE_SUFFIX):
        # A number in another unit is not evidence of a text column. It raises an error when the column is parsed.
        suffixes = extract_suffixes(text)
        has_other_unit = are_units(suffixes) & (suffixes != unit_suffix)
        text = text.filter(~has_other_unit.fill_null(False))

    digits = strip_number_affixes(remove_unit_suffix(text, unit_suffix))
    point_values = parse_with_decimal_separator(digits, ".")
    comma_values = parse_with_decimal_separator(digits, ",")
    is_unparseable = point_values.is_null() & comma_values.is_null() & ~text.str.contains(_INFINITY_PATTERN)
    parseable_text = text.filter(~is_unparseable)
    if not are_data_entry_errors(text.filter(is_unparseable), parseable_text):
        return None

    decimal_separator = _select_decimal_separator(text, point_values, comma_values)
    currency_counts = Counter(extract_currencies(parseable_text).drop_nulls())
    currency = max(currency_counts, key=currency_counts.__getitem__, default="")
    has_ambiguous_grouping = not (unit_suffix or currency) and _has_ambiguous_grouping(
        digits, point_values, comma_values, decimal_separator
    )
    return ColumnSchema(
        "number",
        decimal_separator=decimal_separator,
        is_plain_numeric=decimal_separator == "," and text.str.contains(r"^[-+]?[\d,]+$").all(),
        unit_suffix=unit_suffix,
        currency=currency,
        percent_scale="text" if parseable_text.str.contains("[%％]").any() else "",
        has_ambiguous_grouping=has_ambiguous_grouping,
    )


def _select_decimal_separator(text: pl.Series, point_values: pl.Series, comma_values: pl.Series) -> str:
    """Return the separator that parses more values. In a tie, return "" if the results are equal and "?" otherwise.

    `point_values` and `comma_values` are `text` parsed with a decimal point and with a decimal comma. Dollar and pound
    amounts break a tie in favor of the point.
    """
    if point_values.null_count() != comma_values.null_count():
        return "." if point_values.null_count() < comma_values.null_count() else ","
    if not (point_values != comma_values).any():
        return ""
    return "." if text.str.contains(r"^\W?[$£]").any() else "?"


def _has_ambiguous_grouping(
    digits: pl.Series, point_values: pl.Series, comma_values: pl.Series, decimal_separator: str
) -> bool:
    """Return whether at most a third of the values have an ambiguous thousands separator and all others are small.

    `point_values` and `comma_values` are `digits` parsed with a decimal point and with a decimal comma.
    """
    values = comma_values if decimal_separator == "," else point_values
    thousands_separator = "." if decimal_separator == "," else ","
    depends_on_separator = (point_values != comma_values).fill_null(False)
    is_ambiguous = depends_on_separator & digits.str.contains(thousands_separator, literal=True)
    other_magnitudes = values.filter(~is_ambiguous).abs()
    return bool(3 * is_ambiguous.sum() <= len(digits) and (other_magnitudes < _SMALL_VALUE_LIMIT).all())


def _infer_unit_suffix(text: pl.Series) -> str:
    """Return `MAGNITUDE_SUFFIX` for currency amounts such as $1.5K, the most common unit, or else "".

    Without a currency, K and M may be kelvins and moles, so they are units like any other and never multiply.
    """
    suffix_counts = Counter(extract_suffixes(text).drop_nulls())
    are_all_magnitudes = bool(suffix_counts) and suffix_counts.keys() <= MAGNITUDE_EXPONENTS.keys()
    if are_all_magnitudes and text.str.contains(CURRENCY_PATTERN).any():
        return MAGNITUDE_SUFFIX
    unit_counts = Counter({suffix: count for suffix, count in suffix_counts.items() if is_unit(suffix)})
    are_identifiers = not are_all_magnitudes and text.str.contains(r"^\d+[A-Z]$").all()  # such as the seats 1A and 2B
    if are_identifiers or 2 * unit_counts.total() <= len(text):
        return ""
    most_common_unit, _ = unit_counts.most_common(1)[0]
    return str(most_common_unit)


def find_common_decimal_separator(decimal_separators: Iterable[str]) -> str:
    """Return the separator on which all determined entries agree, "" if there are none, and "?" if they conflict."""
    determined_separators = set(decimal_separators) & {".", ","}
    if len(determined_separators) > 1:
        return "?"
    return determined_separators.pop() if determined_separators else ""


def resolve_decimal_separator(
    schema: ColumnSchema, text: pl.Series, file_separator: str, is_point_ambiguous: bool
) -> ColumnSchema:
    """Apply the file's decimal separator to a numeric column whose own values do not determine one.

    Args:
        schema: The schema inferred from `text` alone.
        text: Sampled values of the column.
        file_separator: The result of `find_common_decimal_separator` for the columns of the file.
        is_point_ambiguous: Whether the file format suggests that a point may separate thousands.
    """
    if schema.dtype != "number" or schema.decimal_separator in (".", ","):
        return schema
    is_ambiguous = schema.decimal_separator == "?"
    if file_separator in (".", ","):
        has_point_grouping = is_ambiguous and file_separator == ","
        is_plain_numeric = schema.is_plain_numeric and not has_point_grouping
        return replace(schema, decimal_separator=file_separator, is_plain_numeric=is_plain_numeric)
    if is_ambiguous and (is_point_ambiguous or file_separator == "?" or text.str.contains(",", literal=True).any()):
        return replace(schema, is_plain_numeric=False)
    return replace(schema, decimal_separator="")


def is_inconclusive(schema: ColumnSchema) -> bool:
    """Return whether the type, decimal separator or date format is undetermined, so that more rows may resolve it."""
    return schema.dtype == "empty" or schema.decimal_separator == "?" or len(schema.date_formats) > 1


def has_numerically_equal_labels(text: pl.Series) -> bool:
    """Return whether distinct labels parse to the same number, as 1.1 and 1.10 do. A trailing ".0" is ignored."""
    labels = text.str.strip_chars().str.replace(r"\.0+$", "").unique()
    numbers = labels.cast(pl.Float64, strict=False).drop_nulls()
    return numbers.n_unique() < len(numbers)


def describe_conversions(column_name: str, schema: ColumnSchema, text: pl.Series) -> Iterator[str]:
    """Yield a note for each non-obvious conversion that parsing applies to a column."""
    if schema.unit_suffix == MAGNITUDE_SUFFIX:
        yield f"In `{column_name}`, suffixes such as K and M are read as multipliers (thousands, millions)."
    elif schema.unit_suffix:
        yield f"`{column_name}` is read as numbers, in {schema.unit_suffix}."
    if schema.date_formats and schema.date_formats[0] in DATE_REWRITE_RULES:
        yield f"`{column_name}` is read as dates: a month or a quarter becomes the first day of its period."
    if text.dtype != pl.String:
        return
    if schema.time_zone in DAYLIGHT_SAVING_ZONES:
        yield f"The UTC offsets in `{column_name}` match {schema.time_zone}, which is used as its time zone."
    if schema.dtype == "number" and not (schema.is_plain_numeric or schema.unit_suffix):
        has_flags = text.str.contains(rf"[\d%]{STATUS_FLAG_PATTERN}\s*$").any()
        if has_flags:
            yield f"In `{column_name}`, status flags and footnote markers are ignored, as in '12 p' and '12*'."
