"""Vectorized parsing of formatted numbers, Booleans and dates to floats. Dates become days since 1970-01-01."""

import re

import polars as pl

from fitline.data.schema import MAGNITUDE_SUFFIX, ColumnSchema
from fitline.data.tokens import (
    CURRENCY_ALIASES,
    CURRENCY_PATTERN,
    DATE_REWRITE_RULES,
    FULL_WIDTH_TO_ASCII,
    MAGNITUDE_EXPONENTS,
    NULL_TOKENS,
    STATUS_FLAG_PATTERN,
    UNIT_PATTERN,
)
from fitline.errors import DataError

BOOLEAN_TOKENS = {"true": 1.0, "false": 0.0, "1": 1.0, "0": 0.0, "1.0": 1.0, "0.0": 0.0}
SECONDS_PER_DAY = 86_400
ISO_DATE_FORMAT = "%Y-%m-%d"

_FIRST_AMBIGUOUS_CENTURY_DAY = 25_567  # 2040-01-01
_MIN_FOUR_DIGIT_YEAR = 1000
_NEUTRAL_GROUP_SEPARATORS = (" ", "\xa0", "\u202f", "\u2009", "'", "’")  # These are never decimal separators.

# Groups: sign or opening parenthesis, number, closing parenthesis. Currency and percent signs are not captured.
_AFFIXED_NUMBER_PATTERN = (
    rf"^([-+(]?)\s*(?:{CURRENCY_PATTERN}\s*)?([-+(]?[\d.,].*?)\s*(?:{CURRENCY_PATTERN}|%)?\s*(\)?)$"
)
# Groups: number, suffix.
_SUFFIXED_NUMBER_PATTERN = rf"^([-+−(]?\s*{CURRENCY_PATTERN}?\s*[-+]?[\d.,]*\d)\s*([^\d\s.,%)\p{{Sc}}].*?)\s*$"
# Groups: hour, minute, second, AM or PM, and the sign, hours and minutes of the UTC offset.
_TIME_PATTERN = r"[T ]\s*(\d{1,2}):(\d\d)(?::(\d\d(?:\.\d+)?))?\s*([AaPp][Mm])?\s*(?:Z|UTC|([-+])(\d\d):?(\d\d)?)?$"
_UTC_OFFSET_PATTERN = r"\d:\d\d(?::[\d.]+)?\s*(?:[AaPp][Mm])?\s*(Z|UTC|[-+]\d\d:?(?:\d\d)?)\s*$"


def is_null_token(text: pl.Series) -> pl.Series:
    """Return a mask of the values that are null or in `NULL_TOKENS`, ignoring case and surrounding whitespace."""
    return text.str.strip_chars().str.to_lowercase().is_in(list(NULL_TOKENS)).fill_null(True)


def strip_number_affixes(text: pl.Series) -> pl.Series:
    """Remove currency symbols, percent signs and status flags. Rewrite accounting negatives, (12) and 12-, as -12."""
    text = text.str.strip_chars().str.replace_many(FULL_WIDTH_TO_ASCII)
    text = text.str.replace(rf"([\d%]){STATUS_FLAG_PATTERN}$", "${1}")
    text = text.str.replace("[−–]", "-")
    text = text.str.replace(_AFFIXED_NUMBER_PATTERN, "${1}${2}${3}")
    return text.str.replace(r"^\((.*)\)$|^([\d.,]+)-$", "-${1}${2}")


def parse_with_decimal_separator(text: pl.Series, decimal_separator: str) -> pl.Series:
    """Parse numbers without affixes. Invalid values become null.

    `decimal_separator` is "." or ",". The other character is valid only as a digit group separator, in Western
    (1,234,567) or Indian (12,34,567) grouping.
    """
    thousands_separator = "," if decimal_separator == "." else "."
    separator_pattern = rf"[{thousands_separator}\s'’]"
    western_pattern = rf"[1-9]\d{{0,2}}(?:{separator_pattern}\d{{3}})+"
    indian_pattern = rf"[1-9]\d?(?:{separator_pattern}\d\d)+{separator_pattern}\d{{3}}"
    is_valid = text.str.contains(
        rf"^[-+]?(?:\d*|{western_pattern}|{indian_pattern})(?:[{decimal_separator}]\d*)?(?:[eE][-+]?\d+)?$"
    )
    replacements = dict.fromkeys((thousands_separator, *_NEUTRAL_GROUP_SEPARATORS), "")
    replacements[decimal_separator] = "."
    numbers = text.str.replace_many(list(replacements), list(replacements.values())).cast(pl.Float64, strict=False)
    return numbers.set(~is_valid.fill_null(False), None)


def parse_column(text: pl.Series, schema: ColumnSchema) -> pl.Series:
    """Parse a date, Boolean or numeric column to floats. Missing and unparseable values become null."""
    if schema.dtype == "date":
        days = parse_dates(text, schema.date_formats[0])
        if "%y" in schema.date_formats[0]:
            _validate_century(text, days)
        if days.null_count() > text.null_count():
            return days.fill_null(parse_dates(text, ISO_DATE_FORMAT))
        return days
    if schema.dtype == "boolean":
        tokens = text.str.strip_chars().str.to_lowercase()
        return tokens.replace_strict(BOOLEAN_TOKENS, default=None, return_dtype=pl.Float64)
    return _parse_numbers(text, schema)


def _validate_century(text: pl.Series, days: pl.Series) -> None:
    """Raise `DataError` for a two-digit year from 40 to 69, which may be in either century."""
    is_ambiguous = (days >= _FIRST_AMBIGUOUS_CENTURY_DAY).fill_null(False)
    if is_ambiguous.any():
        raise DataError(
            f"Column `{text.name}`: the two-digit year in '{text.filter(is_ambiguous)[0]}' may be in the 1900s or the "
            "2000s. Write the years with four digits, or list the column in text= (--text)."
        )


def _validate_common_scale(text: pl.Series, plain_numbers: pl.Series, schema: ColumnSchema) -> None:
    """Raise `DataError` where numbers without a suffix may be on another scale than those with one.

    Examples are 900 beside 1.2K, and 0.3 beside 45%. `plain_numbers` is null wherever `text` has a suffix.
    """
    magnitudes = plain_numbers.abs()
    if schema.unit_suffix in MAGNITUDE_EXPONENTS and schema.unit_suffix != "m":
        suffix = schema.unit_suffix
        is_ambiguous = magnitudes > 0
    elif schema.percent_scale == "text":
        suffix = "%"
        is_ambiguous = (magnitudes > 0) & (magnitudes < 1)
    else:
        return
    if is_ambiguous.any() and text.str.contains(suffix, literal=True).any():
        raise DataError(
            f"Column `{text.name}` has '{text.filter(is_ambiguous)[0]}' beside values with the suffix {suffix}, so "
            "their scales may differ. Write every value in one way, or list the column in text= (--text)."
        )


def is_unit(suffix: str) -> bool:
    """Return whether text that follows a number is a unit of measurement or an order of magnitude."""
    return suffix in MAGNITUDE_EXPONENTS or bool(re.fullmatch(UNIT_PATTERN, suffix))


def are_units(suffixes: pl.Series) -> pl.Series:
    """Apply `is_unit` to each suffix. A null stays null."""
    return suffixes.is_in(list(MAGNITUDE_EXPONENTS)) | suffixes.str.contains(f"^{UNIT_PATTERN}$")


def _parse_numbers(text: pl.Series, schema: ColumnSchema) -> pl.Series:
    """Parse with a fast cast, and apply the slower regular expressions only to the values that it rejects."""
    numbers = _parse_plain_numbers(text, schema.decimal_separator)
    if numbers.null_count() <= text.null_count():
        return numbers
    _validate_common_scale(text, numbers, schema)
    unparsed_indices = (numbers.is_null() & text.is_not_null()).arg_true()
    unparsed_text = text[unparsed_indices]
    reparsed_numbers = _parse_formatted_numbers(remove_unit_suffix(unparsed_text, schema.unit_suffix), schema)
    if schema.unit_suffix not in ("", MAGNITUDE_SUFFIX):  # Some units, such as s and d, are also status flags.
        suffixes = extract_suffixes(unparsed_text)
        has_other_unit = (are_units(suffixes) & (suffixes != schema.unit_suffix)).fill_null(False)
        reparsed_numbers = reparsed_numbers.set(has_other_unit, None)
    if schema.currency:
        has_other_currency = (extract_currencies(unparsed_text) != schema.currency).fill_null(False)
        reparsed_numbers = reparsed_numbers.set(has_other_currency, None)
    return numbers.scatter(unparsed_indices, reparsed_numbers)


def _parse_plain_numbers(text: pl.Series, decimal_separator: str) -> pl.Series:
    """Parse the values that have no affixes and no digit grouping. The others become null."""
    if decimal_separator in ("", "."):
        return text.cast(pl.Float64, strict=False)
    normalized_text = text.str.replace(",", ".", literal=True) if decimal_separator == "," else text
    has_point = text.str.contains(".", literal=True).fill_null(False)
    return normalized_text.cast(pl.Float64, strict=False).set(has_point, None)


def _parse_formatted_numbers(text: pl.Series, schema: ColumnSchema) -> pl.Series:
    """Parse values with affixes or digit grouping. A value whose separator is ambiguous becomes null."""
    digits = strip_number_affixes(text)
    decimal_separator = schema.decimal_separator
    is_separator_known = decimal_separator in (".", ",")
    if is_separator_known and not schema.has_ambiguous_grouping:
        return parse_with_decimal_separator(digits, decimal_separator)

    point_values = parse_with_decimal_separator(digits, ".")
    comma_values = parse_with_decimal_separator(digits, ",")
    is_ambiguous = point_values != comma_values
    if is_separator_known:
        numbers = point_values if decimal_separator == "." else comma_values
        thousands_separator = "," if decimal_separator == "." else "."
        is_ambiguous &= digits.str.contains(thousands_separator, literal=True)
    else:
        numbers = point_values.fill_null(comma_values)
        if decimal_separator != "?":
            is_ambiguous &= digits.str.contains(",", literal=True)
    return numbers.set(is_ambiguous.fill_null(False), None)


def parse_dates(text: pl.Series, date_format: str) -> pl.Series:
    """Parse dates in `date_format`, each with an optional time of day, to days since 1970-01-01 UTC."""
    text = text.str.strip_chars()
    if date_format in DATE_REWRITE_RULES:
        for pattern, replacement in DATE_REWRITE_RULES[date_format].items():
            text = text.str.replace(pattern, replacement)
        date_format = ISO_DATE_FORMAT

    has_times = text.str.contains(":", literal=True).any()
    date_text = text.str.replace(_TIME_PATTERN, "") if has_times else text
    dates = date_text.str.to_date(date_format, strict=False)
    has_short_year = (dates.dt.year() < _MIN_FOUR_DIGIT_YEAR).fill_null(False)  # %Y also accepts "18".
    days = dates.cast(pl.Float64).set(has_short_year, None)
    if not has_times:
        return days

    # Divide in NumPy, as for typed timestamps. Polars multiplies by the reciprocal, which rounds differently, so the
    # same timestamp would have two values.
    seconds = days * SECONDS_PER_DAY + _parse_time_of_day(text)
    return pl.Series(text.name, seconds.to_numpy() / SECONDS_PER_DAY, nan_to_null=True)


def _parse_time_of_day(text: pl.Series) -> pl.Series:
    """Return the seconds since UTC midnight of each value's date, or 0 for a value without a time."""
    groups = text.str.extract_groups(_TIME_PATTERN).struct.unnest()
    hour_text, minute_text, second_text, meridiem, offset_sign, offset_hour_text, offset_minute_text = groups

    hours = _parse_time_component(hour_text)
    is_pm = (meridiem.str.to_lowercase() == "pm").fill_null(False)
    am_hours = hours % 12
    meridiem_hours = (am_hours + 12).zip_with(is_pm, am_hours)
    hours = hours.zip_with(meridiem.is_null(), meridiem_hours)

    offset_minutes = 60 * _parse_time_component(offset_hour_text) + _parse_time_component(offset_minute_text)
    is_negative_offset = (offset_sign == "-").fill_null(False)
    offset_minutes = (-offset_minutes).zip_with(is_negative_offset, offset_minutes)

    minutes = _parse_time_component(minute_text) - offset_minutes
    return 3600 * hours + 60 * minutes + _parse_time_component(second_text)


def extract_microseconds(text: pl.Series) -> pl.Series:
    """Return the fractional second of each timestamp as a whole number of microseconds, or 0 if it has none."""
    digits = text.str.extract(r":\d\d\.(\d{1,6})").str.pad_end(6, "0")
    return digits.cast(pl.Int64).fill_null(0)


def _parse_time_component(text: pl.Series) -> pl.Series:
    return text.cast(pl.Float64).fill_null(0)


def extract_utc_offsets(text: pl.Series) -> pl.Series:
    """Return the UTC offset of each timestamp in the form "+05:30" or "UTC", or null if it has none."""
    offsets = text.str.extract(_UTC_OFFSET_PATTERN)
    offsets = offsets.str.replace(r"^([-+]\d\d):?$", "${1}00")
    offsets = offsets.str.replace(r"(\d\d):?(\d\d)", "${1}:${2}")
    return offsets.replace("Z", "UTC")


def extract_currencies(text: pl.Series) -> pl.Series:
    """Return the canonical currency symbol of each value, or null. A trailing code takes precedence, as in $5 CAD."""
    trailing_currencies = text.str.extract(rf"\d\s*({CURRENCY_PATTERN})")
    first_currencies = text.str.extract(f"({CURRENCY_PATTERN})")
    return trailing_currencies.fill_null(first_currencies).replace(CURRENCY_ALIASES)


def extract_suffixes(text: pl.Series) -> pl.Series:
    """Return the text that follows each number, with plurals converted to singular, or null."""
    suffixes = text.str.strip_chars().str.extract(_SUFFIXED_NUMBER_PATTERN, 2)
    return suffixes.str.replace(r"^([a-z]{2,})s$", "${1}")


def remove_unit_suffix(text: pl.Series, unit_suffix: str) -> pl.Series:
    """Remove `unit_suffix` from each value. For `MAGNITUDE_SUFFIX`, rewrite suffixes as exponents: 2K becomes 2e3."""
    if not unit_suffix:
        return text
    if unit_suffix == MAGNITUDE_SUFFIX:
        replacements = {suffix: f"e{exponent}" for suffix, exponent in MAGNITUDE_EXPONENTS.items()}
    else:
        replacements = {unit_suffix: ""}
    number_text = text.str.strip_chars().str.extract(_SUFFIXED_NUMBER_PATTERN, 1)
    exponent_text = extract_suffixes(text).replace_strict(replacements, default=None, return_dtype=pl.String)
    return (number_text + exponent_text).fill_null(text)


def explain_parse_failure(token: str, schema: ColumnSchema) -> str:
    """Return the cause and the corrective action for a value that `parse_column` could not parse."""
    text = pl.Series([token])
    if schema.currency:
        currency = extract_currencies(text).item()
        if currency not in (None, schema.currency):
            return (
                f"'{token}' is in {currency}, and others are in {schema.currency}. Convert the column to one currency."
            )

    digits = strip_number_affixes(text)
    point_value = parse_with_decimal_separator(digits, ".").item()
    comma_value = parse_with_decimal_separator(digits, ",").item()
    if schema.dtype == "number" and None not in (point_value, comma_value):
        return (
            f"'{token}' is ambiguous: it is {point_value:g} with a decimal point and {comma_value:g} with a decimal "
            "comma. Pass decimal='.' or decimal=',' to fl.read (--decimal on the command line)."
        )

    if schema.unit_suffix not in ("", MAGNITUDE_SUFFIX):
        unit = extract_suffixes(text).item() or ""
        if is_unit(unit):
            return (
                f"'{token}' is in {unit}, and others are in {schema.unit_suffix}. Convert the column to one unit, "
                "or if it is categorical, list it in text= (--text)."
            )

    return (
        f"'{token}' is not {_describe_expected_value(schema)}. Correct or clear that cell, or treat it as a missing "
        f"value with gaps=['{token}'] in fl.read (--gap). If the column is categorical, wrap it in C() or list it in "
        "text= (--text)."
    )


def _describe_expected_value(schema: ColumnSchema) -> str:
    if schema.dtype == "date":
        date_format = schema.date_formats[0] if schema.date_formats else ""
        return f"a date in the column's format ({date_format})"
    return "true or false" if schema.dtype == "boolean" else "a number"
