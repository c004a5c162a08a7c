"""A batch of rows whose columns can be read as numbers or as categories."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fitline.arrays import Floats, Ints, Mask
from fitline.data import text_parsing
from fitline.data.categorical import (
    MAX_PYTHON_ROW_COUNT,
    Categorical,
    categorize_numbers,
    categorize_numeric_text,
    categorize_text,
)
from fitline.data.schema import ColumnSchema
from fitline.data.threads import validate_polars_thread_pool
from fitline.data.time_zones import convert_time_zone, convert_to_local_days, is_utc_offset, parse_utc_offsets
from fitline.errors import DataError

SortKeys = NDArray[np.complex128]
ColumnValues = Floats | pl.Series | Categorical
# The key is (column name, whether the conversion is to categories, the schema used to parse the column).
ConversionCache = dict[tuple[str, bool, ColumnSchema | None], Floats | Categorical]

_EXACT_INTEGER_LIMIT = 2**53  # float64 represents every integer below this magnitude
_SLICE_ROW_THRESHOLD = 10_000  # a selection of more rows is tested for contiguity, to avoid a copy
_TEXT_DTYPES = (pl.String, pl.Categorical, pl.Enum)
_TICKS_PER_SECOND = {"ms": 10**3, "us": 10**6, "ns": 10**9}


class SourceFile(NamedTuple):
    """One file of a multi-file table, with the table index of its first row."""

    name: str
    row_offset: int


@dataclass(frozen=True)
class Batch:
    """Consecutive or selected rows of a table.

    Attributes:
        start: The table index of the first row, before any selection.
        columns: The values as the source provided them, each of shape (row_count,).
        use_jit: Whether the source is large enough to justify compiled kernels.
        selected_indices: The table index of each row, or None if the rows are consecutive from `start`.
        source_file: The file that contains the rows, if the table has several.
        conversion_cache: Columns that have already been converted to numbers or categories.
    """

    start: int
    row_count: int
    columns: Mapping[str, ColumnValues]
    schemas: Mapping[str, ColumnSchema]
    use_jit: bool = False
    selected_indices: Ints | None = None
    source_file: SourceFile | None = None
    conversion_cache: ConversionCache = dataclasses.field(default_factory=dict)

    @property
    def row_indices(self) -> Ints:
        """The table index of each row, shape (row_count,)."""
        if self.selected_indices is None:
            return np.arange(self.start, self.start + self.row_count)
        return self.selected_indices

    def get_numbers(self, name: str) -> Floats:
        """Return a column as float64, with NaN for missing values. It may be the user's array: never modify it."""
        values = self.columns[name]
        if isinstance(values, np.ndarray):
            return values if values.dtype == np.float64 else values.astype(np.float64)
        cache_key = (name, False, self.schemas.get(name))
        numbers = self.conversion_cache.get(cache_key)
        if not isinstance(numbers, np.ndarray):
            numbers = self._convert_to_numbers(name, self.get_series(name))
            self.conversion_cache[cache_key] = numbers
        return numbers

    def get_local_days(self, name: str) -> Floats:
        """Return a date column as days in local time: that of its time zone, or of each row's UTC offset."""
        schema = self.schemas[name]
        is_date_text = _is_string_series(self.columns[name]) and bool(schema.date_formats)
        has_named_zone = bool(schema.time_zone) and not is_utc_offset(schema.time_zone)
        if is_date_text and not has_named_zone:
            # The schema has the offset of the first rows. Later rows may have a different one.
            offsets = text_parsing.extract_utc_offsets(self.get_series(name))
            offsets = offsets.replace("UTC", schema.time_zone or "UTC")
            return convert_to_local_days(self.get_numbers(name) + parse_utc_offsets(offsets), "+00:00")
        days = self.get_numbers(name)
        return convert_to_local_days(days, schema.time_zone) if schema.time_zone else days

    def get_sort_keys(self, name: str) -> SortKeys:
        """Return keys that sort like the column, even for integers that float64 cannot distinguish.

        The real part is the nearest float64, or NaN. The imaginary part is the rounding error.
        """
        keys = self.get_numbers(name).astype(np.complex128)
        integers = self.get_integers(name)
        if integers is not None:
            exact = integers.cast(pl.Int128)
            rounded = exact.cast(pl.Float64)
            keys.real = rounded.to_numpy()
            keys.imag = (exact - rounded.cast(pl.Int128)).fill_null(0).cast(pl.Float64).to_numpy()
        return keys

    def get_integers(self, name: str) -> pl.Series | None:
        """Return a column that has an integer dtype, or is text of integers too large for float64. Otherwise None."""
        values = self.get_series(name)
        if values.dtype != pl.String or self.schemas[name].dtype != "number":
            return values if values.dtype.is_integer() else None
        integers = values.str.strip_chars().cast(pl.Int128, strict=False)
        numbers = self.get_numbers(name)
        exceeds_float_precision = np.fmax.reduce(np.abs(numbers), initial=0.0) >= _EXACT_INTEGER_LIMIT
        if exceeds_float_precision and integers.null_count() == np.isnan(numbers).sum():
            return integers
        return None

    def get_categorical(self, name: str) -> Categorical:
        """Return a column as categories."""
        cache_key = (name, True, self.schemas.get(name))
        values = self.conversion_cache.get(cache_key, self.columns[name])
        if not isinstance(values, Categorical):
            values = self._convert_to_categorical(name)
            self.conversion_cache[cache_key] = values
        return values

    def get_series(self, name: str) -> pl.Series:
        """Return a column as the source provided it, without parsing text."""
        values = self.columns[name]
        validate_polars_thread_pool()
        series = values.to_series() if isinstance(values, Categorical) else pl.Series(values)
        if isinstance(series.dtype, pl.Datetime) and is_utc_offset(series.dtype.time_zone):
            series = convert_time_zone(series, str(series.dtype.time_zone))
        return series.alias(name)

    def find_missing(self, name: str, *, numeric: bool = False) -> Mask:
        """Return the mask of missing values. Unless `numeric` is set, the column may contain non-numeric tokens."""
        values = self.columns[name]
        if isinstance(values, np.ndarray):
            return np.isnan(self.get_numbers(name))
        if isinstance(values, pl.Series):
            if values.dtype.is_integer() or values.dtype.is_temporal():
                return values.is_null().to_numpy() if values.has_nulls() else np.zeros(self.row_count, dtype=bool)
            if values.dtype == pl.String and self.schemas[name].dtype == "text" and not numeric:
                is_small = self.row_count <= MAX_PYTHON_ROW_COUNT
                return self.get_categorical(name).codes < 0 if is_small else _find_blank_text(values)
            if values.dtype.is_numeric():
                return np.isnan(self.get_numbers(name))
        return np.isnan(self.get_numbers(name)) if numeric else self.get_categorical(name).codes < 0

    def take_rows(self, selection: Mask | Ints) -> "Batch":
        """Select rows by a mask or by batch indices. A mask of one long contiguous range is applied without a copy."""
        is_mask = selection.dtype == np.bool_
        if is_mask and self.selected_indices is None:
            row_count = int(np.count_nonzero(selection))
            if row_count > _SLICE_ROW_THRESHOLD:
                first_index = int(selection.argmax())
                row_range = slice(first_index, first_index + row_count)
                if selection[row_range].all():
                    return self._index_columns(row_range, start=self.start + first_index, row_count=row_count)
        indices = np.flatnonzero(selection) if is_mask else selection.astype(np.intp, copy=False)
        table_indices = indices + self.start if self.selected_indices is None else self.selected_indices[indices]
        return self._index_columns(indices, row_count=len(indices), selected_indices=table_indices)

    def with_columns(self, columns: Mapping[str, ColumnValues]) -> "Batch":
        """Return a copy with `columns` replaced or added."""
        cache = {key: values for key, values in list(self.conversion_cache.items()) if key[0] not in columns}
        return replace(self, columns={**self.columns, **columns}, conversion_cache=cache)

    def describe_row(self, index: int) -> str:
        """Format the location of the batch's row `index` for a message. The first row below the header is row 1."""
        row_number = int(self.row_indices[index]) + 1
        if self.source_file is None:
            return f"row {row_number:,}"
        return f"row {row_number - self.source_file.row_offset:,} of {self.source_file.name}"

    def _index_columns(self, indices: slice | Ints, **changes: Any) -> "Batch":
        """Apply `indices` to every column and cached conversion, and replace the fields in `changes`."""
        cache = {key: values[indices] for key, values in list(self.conversion_cache.items()) if key[0] in self.columns}
        columns = {name: values[indices] for name, values in self.columns.items()}
        return replace(self, columns=columns, conversion_cache=cache, **changes)

    def _convert_to_numbers(self, name: str, values: pl.Series) -> Floats:
        if values.dtype in _TEXT_DTYPES:
            values = self._parse_text(name, values.cast(pl.String))
        elif values.dtype.is_temporal() and values.dtype != pl.Date:
            return _convert_to_days(values)
        elif values.dtype.is_nested() or values.dtype in (pl.Object, pl.Binary, pl.Extension):
            raise DataError(
                f"Column `{name}` has the unsupported type {values.dtype}; expected numbers, dates or text. "
                "Omit the column."
            )
        if values.dtype != pl.Float64:
            values = values.cast(pl.Float64)
        return values.to_numpy()

    def _parse_text(self, name: str, text: pl.Series) -> pl.Series:
        """Parse `text` by the column's schema. Raise `DataError` for the first token that is invalid and not null."""
        schema = self.schemas[name]
        if len(schema.date_formats) > 1:
            raise DataError(
                f"The dates in column `{name}` are ambiguous: they can be parsed day first or month first. "
                "Pass dayfirst=True or dayfirst=False to fl.read (--dayfirst or --monthfirst on the command line)."
            )
        numbers = text_parsing.parse_column(text, schema)
        if numbers.null_count() > text.null_count():
            null_indices = numbers.is_null().arg_true()
            invalid_indices = null_indices.filter(~text_parsing.is_null_token(text[null_indices]))
            if len(invalid_indices):
                index = invalid_indices[0]
                reason = text_parsing.explain_parse_failure(text[index], schema)
                raise DataError(f"Column `{name}`, {self.describe_row(index)}: {reason}")
        return numbers

    def _convert_to_categorical(self, name: str) -> Categorical:
        values = self.columns[name]
        schema = self.schemas[name]
        if isinstance(values, pl.Series):
            if values.dtype in _TEXT_DTYPES and schema.dtype not in ("boolean", "date"):
                return categorize_numeric_text(values, schema) if schema.dtype == "number" else categorize_text(values)
            if values.dtype.is_integer():  # long identifiers would collide as floats
                return categorize_text(values) if values.has_nulls() else categorize_numbers(values.to_numpy(), schema)
        if isinstance(values, np.ndarray) and values.dtype.kind in "iu":
            return categorize_numbers(np.asarray(values), schema)
        return categorize_numbers(self.get_numbers(name), schema)


def to_column_values(column: pl.Series) -> ColumnValues:
    """Convert a float64 column to NumPy if that needs no copy, because NumPy is faster to slice and index."""
    if column.dtype == pl.Float64 and column.n_chunks() == 1 and not column.has_nulls():
        return column.to_numpy()
    return column


def _is_string_series(values: ColumnValues) -> bool:
    return isinstance(values, pl.Series) and values.dtype == pl.String


def _find_blank_text(text: pl.Series) -> Mask:
    """Return the mask of strings that are null, empty or all whitespace."""
    # Every whitespace character is outside the range from "!" to "\x7f".
    may_have_blanks = (text < "!").any() or (text >= "\x80").any()
    if may_have_blanks:
        return (text.str.strip_chars() == "").fill_null(True).to_numpy()
    return text.is_null().to_numpy()


def _convert_to_days(times: pl.Series) -> Floats:
    """Convert datetimes, durations or times of day to fractional days."""
    ticks_per_second = _TICKS_PER_SECOND[getattr(times.dtype, "time_unit", "ns")]
    ticks = times.to_physical()
    integer_seconds = (ticks // ticks_per_second).cast(pl.Float64).to_numpy()
    seconds = integer_seconds + (ticks % ticks_per_second).to_numpy() / ticks_per_second
    days: Floats = seconds / text_parsing.SECONDS_PER_DAY
    return days
