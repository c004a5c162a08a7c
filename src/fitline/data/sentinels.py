"""Detection of sentinel values (numbers such as -999 that encode a missing value) and replacement of null tokens."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import polars as pl

from fitline.data.aggregation import Aggregation, ColumnRequest
from fitline.data.batch import Batch
from fitline.data.table import Table
from fitline.errors import DataError, format_count, warn

_SENTINEL_PATTERN = re.compile(r"-?(9+(\.9+)?|9+[5-8]|9+0+\.?9*|9+\.9*[5-8]|8{3,}|7{3,}|6{3,})|-200|-32768|-32767")
_MAX_NEGATIVE_SENTINEL = -9
_MAX_NEGATIVE_FRACTIONAL_SENTINEL = -0.98
_MIN_POSITIVE_SENTINEL = 99

# Only this many of the smallest and largest distinct values of a batch are candidates. NaN sorts last.
_SMALLEST_VALUE_COUNT = 4
_LARGEST_VALUE_COUNT = 5


def _format_number(value: float) -> str:
    """Format an integer with 15 significant digits, and a fraction with 7 to hide single-precision rounding error."""
    return f"{value:.15g}" if value % 1 == 0 else f"{value:.7g}"


@lru_cache(maxsize=4096)
def is_sentinel_candidate(value: float) -> bool:
    """Return whether `value` has the digits of a conventional sentinel, such as -999, 9998, 888 or -200."""
    if _MAX_NEGATIVE_FRACTIONAL_SENTINEL < value < _MIN_POSITIVE_SENTINEL:
        return False
    text = _format_number(value)
    if _MAX_NEGATIVE_SENTINEL < value < 0:
        return bool(re.fullmatch(r"-0\.99+", text))
    if not _SENTINEL_PATTERN.fullmatch(text):
        return False
    has_repeated_nines = "99" in text.replace(".", "")
    return has_repeated_nines or value == _MAX_NEGATIVE_SENTINEL or "9" not in text


@dataclass(frozen=True)
class _SentinelStatistics:
    """The row count of each candidate sentinel in a column, and the range of the other values."""

    candidate_counts: Counter[float]
    other_min: float
    other_max: float

    def is_outlier(self, candidate: float) -> bool:
        """Return whether `candidate` is far from the other values, or negative while all of them are nonnegative.

        Far means that its distance to their range exceeds both the width of that range and a quarter of its magnitude.
        """
        if self.other_min >= self.other_max:
            return False
        distance = max(self.other_min - candidate, candidate - self.other_max)
        distance_threshold = max(self.other_max - self.other_min, abs(candidate) / 4)
        return distance > distance_threshold or candidate < 0 <= self.other_min


@dataclass(frozen=True)
class _SentinelAggregation(Aggregation[_SentinelStatistics]):
    """Count the candidate sentinels in a column and compute the range of its other values."""

    column_name: str

    @property
    def required_columns(self) -> ColumnRequest:
        return ColumnRequest((self.column_name,))

    def compute_batch(self, batch: Batch) -> _SentinelStatistics:
        values, counts = np.unique(batch.get_numbers(self.column_name), return_counts=True)
        smallest_indices = range(min(_SMALLEST_VALUE_COUNT, len(values)))
        largest_indices = range(max(0, len(values) - _LARGEST_VALUE_COUNT), len(values))
        extreme_indices = {*smallest_indices, *largest_indices}
        candidate_indices = [index for index in extreme_indices if is_sentinel_candidate(float(values[index]))]
        other_values = np.delete(values, candidate_indices)
        return _SentinelStatistics(
            candidate_counts=Counter({float(values[index]): int(counts[index]) for index in candidate_indices}),
            other_min=np.fmin.reduce(other_values, initial=np.inf),
            other_max=np.fmax.reduce(other_values, initial=-np.inf),
        )

    def merge(self, earlier: _SentinelStatistics, later: _SentinelStatistics) -> _SentinelStatistics:
        return _SentinelStatistics(
            candidate_counts=earlier.candidate_counts + later.candidate_counts,
            other_min=min(earlier.other_min, later.other_min),
            other_max=max(earlier.other_max, later.other_max),
        )


@dataclass(frozen=True)
class _RangeAggregation(Aggregation[tuple[float, float]]):
    """Compute the minimum and maximum of a column, ignoring NaN."""

    column_name: str
    column_request: ColumnRequest

    @property
    def required_columns(self) -> ColumnRequest:
        return self.column_request

    def compute_batch(self, batch: Batch) -> tuple[float, float]:
        values = batch.get_numbers(self.column_name)
        return float(np.fmin.reduce(values)), float(np.fmax.reduce(values))

    def merge(self, earlier: tuple[float, float], later: tuple[float, float]) -> tuple[float, float]:
        return float(np.fmin(earlier[0], later[0])), float(np.fmax(earlier[1], later[1]))


def describe_sentinel_value(table: Table, column_name: str, value_range: tuple[float, float]) -> str:
    """Return a message about a probable sentinel value in a column, or "" if it has none.

    The table is read only if an endpoint of `value_range`, the column's minimum and maximum, is a candidate.
    """
    if not any(map(is_sentinel_candidate, value_range)) or table.get_schema(column_name).dtype != "number":
        return ""
    statistics = table.aggregate(_SentinelAggregation(column_name))
    for candidate, row_count in statistics.candidate_counts.most_common():
        if row_count > 1 and statistics.is_outlier(candidate):
            sentinel = _format_number(candidate)
            finding = (
                f"`{column_name}` is {sentinel} in {format_count(row_count, 'row')}, and its other values range from "
                f"{statistics.other_min:.7g} to {statistics.other_max:.7g}. "
                f"{sentinel} looks like a sentinel (a code for a missing value)."
            )
            if table.sentinel_policy == "warn":
                return f"{finding} If so, replace it with a missing value."
            return (
                f"{finding} To treat it as missing, pass gaps=['{sentinel}'] to fl.scan (--gap={sentinel}); "
                "to keep it, pass gaps=[] (--keep-codes)."
            )
    return ""


def check_sentinel_values(table: Table, value_ranges: Mapping[str, tuple[float, float]]) -> None:
    """Apply the table's sentinel policy to each column: raise `DataError` for a file, and warn for a data frame.

    `value_ranges` maps each column name to its minimum and maximum.
    """
    if table.sentinel_policy == "keep":
        return
    for column_name, value_range in value_ranges.items():
        message = describe_sentinel_value(table, column_name, value_range)
        if not message:
            continue
        if table.sentinel_policy == "refuse":
            raise DataError(message)
        warn(message)


def check_column_for_sentinels(table: Table, column_name: str) -> None:
    """Compute the range of a numeric column and apply `check_sentinel_values` to it."""
    if table.get_schema(column_name).dtype != "number":
        return
    column_request = table.create_group_request(None).with_columns(column_name)
    value_range = table.try_aggregate(_RangeAggregation(column_name, column_request))
    if value_range is not None:
        check_sentinel_values(table, {column_name: value_range})


def replace_null_tokens(frame: pl.DataFrame, null_tokens: Sequence[str] | None) -> pl.DataFrame:
    """Set cells that match a user-specified token to null. Numeric tokens match by value, in any dtype or format."""
    if not null_tokens:
        return frame
    text_tokens = [str(token) for token in null_tokens]
    numeric_tokens = parse_numeric_tokens(text_tokens)
    return frame.with_columns(_replace_tokens_in_column(column, text_tokens, numeric_tokens) for column in frame)


def parse_numeric_tokens(null_tokens: Sequence[str]) -> pl.Series:
    """Return the values of the null tokens that are numbers."""
    return _parse_numbers_leniently(pl.Series(null_tokens, dtype=pl.String)).drop_nulls()


def _replace_tokens_in_column(column: pl.Series, text_tokens: list[str], numeric_tokens: pl.Series) -> pl.Series:
    if column.dtype == pl.String:
        matches_text = column.str.strip_chars().is_in(text_tokens)
        matches_number = _parse_numbers_leniently(column).is_in(numeric_tokens.implode())
        is_token = matches_text | matches_number
    elif column.dtype.is_numeric():
        comparison_dtype = column.dtype if column.dtype.is_float() else pl.Float64
        is_token = column.cast(comparison_dtype).is_in(numeric_tokens.cast(comparison_dtype).implode())
    else:
        return column
    return column.set(is_token.fill_null(False), None)


def _parse_numbers_leniently(text: pl.Series) -> pl.Series:
    """Parse numbers with either decimal separator and either minus sign. Other values become null."""
    return text.str.strip_chars().str.replace_many({",": ".", "−": "-"}).cast(pl.Float64, strict=False)
