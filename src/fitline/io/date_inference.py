"""Inference of a column's date format and time zone from a sample of its text."""

import re

import polars as pl

from fitline.data.schema import ColumnSchema
from fitline.data.text_parsing import extract_utc_offsets, parse_dates
from fitline.data.time_zones import infer_time_zone
from fitline.io.parse_tolerance import are_data_entry_errors

_DATE_LIKE_PATTERN = re.compile(r"\d[-/.]\d+[-/.]\d|^\d{4}-\d\d$|[A-Za-z]{3}.*\d\d|^\d{4}\W?[QqM]\d|^[Qq]\d\W?\d{4}")
_DAY_FIRST_FORMATS = [f"%d{separator}%m{separator}{year}" for year in ("%Y", "%y") for separator in "/-."]
_MONTH_FIRST_FORMATS = [f"%m{separator}%d{separator}{year}" for year in ("%Y", "%y") for separator in "/-"]
_YEAR_FIRST_FORMATS = ["%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%Y-%m", "%YM%m", "quarter"]
_MONTH_NAME_FORMATS = [
    "%d %B %Y",
    "%d-%B-%Y",
    "%d-%B-%y",
    "%d%B%Y",
    "%B %d, %Y",
    "%B %d %Y",
    "%A, %B %d, %Y",
    "%B %Y",
    "%d %B %y",
]
_SCREENING_SAMPLE_SIZE = 100  # A format is tried on all values only if it parses one of at most this many.

# Compact dates such as 20240131 must lie between 1800-01-01 and 2100-01-01.
_MIN_COMPACT_YEAR = 1800
_MAX_COMPACT_YEAR = 2100
_MIN_COMPACT_EPOCH_DAY = -62_091
_MAX_COMPACT_EPOCH_DAY = 47_482
_MONTHS_PER_YEAR = 12


def infer_date_schema(text: pl.Series, distinct_tokens: set[str], dayfirst: bool | None) -> ColumnSchema | None:
    """Infer a date schema, or return None if the values are not dates.

    Args:
        text: The non-missing values of the column.
        distinct_tokens: The distinct values of `text`, without surrounding whitespace.
        dayfirst: Whether the day precedes the month, or None to infer the order.
    """
    if len(distinct_tokens) > 1 and all(map(is_fiscal_year, distinct_tokens)):
        return None
    date_like_count = sum(bool(_DATE_LIKE_PATTERN.search(token)) for token in distinct_tokens)
    if 2 * date_like_count <= len(distinct_tokens):
        return None

    screening_sample = text.gather_every(len(text) // _SCREENING_SAMPLE_SIZE + 1)
    days_by_format = {
        date_format: parse_dates(text, date_format)
        for date_format in _list_candidate_formats(dayfirst)
        if parse_dates(screening_sample, date_format).count()
    }
    if not days_by_format:
        return None
    fails_all_formats = pl.DataFrame(days_by_format).select(pl.all_horizontal(pl.all().is_null())).to_series()
    if not are_data_entry_errors(text.filter(fails_all_formats), text.filter(~fails_all_formats)):
        return None

    date_formats = _select_best_formats(days_by_format)
    time_zone = infer_time_zone(days_by_format[date_formats[0]], extract_utc_offsets(text))
    return ColumnSchema("date", date_formats=date_formats, time_zone=time_zone)


def _list_candidate_formats(dayfirst: bool | None) -> list[str]:
    """List the date formats in order of preference."""
    if dayfirst is None:
        day_month_formats = _DAY_FIRST_FORMATS + _MONTH_FIRST_FORMATS
    elif dayfirst:
        day_month_formats = _DAY_FIRST_FORMATS
    else:
        day_month_formats = [*_MONTH_FIRST_FORMATS, "%m.%d.%Y"]
    return [*_YEAR_FIRST_FORMATS, *day_month_formats, *_MONTH_NAME_FORMATS]


def _select_best_formats(days_by_format: dict[str, pl.Series]) -> tuple[str, ...]:
    """Return the format that parses the most values, plus the one with day and month swapped if that is ambiguous."""
    best_format = max(days_by_format, key=lambda date_format: days_by_format[date_format].count())
    best_days = days_by_format[best_format]
    swapped_format = best_format.replace("%d", "%_").replace("%m", "%d").replace("%_", "%m")
    swapped_days = days_by_format.get(swapped_format)
    if swapped_days is not None and swapped_days.count() == best_days.count() and not swapped_days.equals(best_days):
        return best_format, swapped_format
    return (best_format,)


def is_fiscal_year(token: str) -> bool:
    """Return whether `token` may denote two consecutive years, as 2011-12 does.

    A column of several such tokens is categorical, and not a column of months.
    """
    if not re.fullmatch(r"(19|20)\d\d[-/]\d\d", token):
        return False
    first_year = int(token[:4])
    return (first_year + 1) % 100 == int(token[5:])


def infer_compact_date_schema(text: pl.Series, numbers: pl.Series) -> ColumnSchema | None:
    """Return a date schema if every value is a valid YYYYMMDD or YYYYMM date, and otherwise None.

    YYYYMM also requires more than 12 distinct values, to exclude chance matches. `numbers` is `text` cast to floats.
    """
    first_value = numbers.drop_nulls()[0] if numbers.has_nulls() else numbers[0]
    if _MIN_COMPACT_YEAR * 10_000 <= first_value < _MAX_COMPACT_YEAR * 10_000:
        date_format = "%Y%m%d"
    elif _MIN_COMPACT_YEAR * 100 <= first_value < _MAX_COMPACT_YEAR * 100 and text.n_unique() > _MONTHS_PER_YEAR:
        date_format = "%Y%m"
    else:
        return None
    is_in_range = parse_dates(text, date_format).is_between(_MIN_COMPACT_EPOCH_DAY, _MAX_COMPACT_EPOCH_DAY)
    if is_in_range.sum() != text.count():
        return None
    return ColumnSchema("date", date_formats=(date_format,))


def are_compact_dates(numbers: pl.Series) -> bool:
    """Return whether a worksheet's numbers, such as 20240131, would be inferred to be dates in its CSV export."""
    numbers = numbers.drop_nulls()
    return len(numbers) > 0 and infer_compact_date_schema(numbers.cast(pl.String), numbers) is not None
