"""Passes that collect rows in memory: all rows, or a sample that is independent of the batch boundaries."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl

from fitline.arrays import Floats, Ints
from fitline.data import text_parsing
from fitline.data.aggregation import Aggregation, ColumnRequest
from fitline.data.batch import Batch, ColumnValues
from fitline.data.memory import MemoryTable
from fitline.data.schema import ColumnSchema
from fitline.data.table import BatchFunction, Table
from fitline.data.time_zones import convert_time_zone, infer_time_zone, is_utc_offset
from fitline.errors import DataError

_MILLISECONDS_PER_DAY = text_parsing.SECONDS_PER_DAY * 1e3
_MICROSECONDS_PER_SECOND = 1_000_000
_UNLIMITED_BATCH_SIZE = 2**62
_LOSSY_NUMBER_PATTERN = r"^0\d|\d{19}$"  # a leading zero, or enough digits to overflow int64


def hash_rows(row_indices: Ints, seed: int = 0) -> Ints:
    """Hash each index to a pseudorandom integer below 2^63, with the mixing function of SplitMix64."""
    state = (row_indices.astype(np.uint64) + np.uint64((seed << 40) % 2**64 + 1)) * np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    hashes: Ints = ((state ^ (state >> np.uint64(31))) >> np.uint64(1)).astype(np.int64)
    return hashes


@dataclass(frozen=True)
class TopRows:
    """A mergeable top-k selection: at most `max_row_count` rows with the smallest keys, in table order.

    Attributes:
        keys: The ranking keys, shape (row_count,).
        row_indices: The table indices, shape (row_count,).
        values: The data stored with the rows, shape (value_count, row_count).
    """

    max_row_count: int
    keys: Floats
    row_indices: Ints
    values: Floats

    @staticmethod
    def from_keys(max_row_count: int, keys: Floats, row_indices: Ints, values: Sequence[Floats] | Floats) -> "TopRows":
        """Select the rows with the smallest `keys`."""
        if len(keys) > max_row_count:
            selection = np.sort(np.argpartition(keys, max_row_count)[:max_row_count])
        else:
            selection = np.arange(len(keys))
        selected_values = np.array([variable[selection] for variable in values]).reshape(len(values), len(selection))
        return TopRows(max_row_count, keys[selection], row_indices[selection], selected_values)

    @staticmethod
    def from_random_sample(max_row_count: int, row_indices: Ints, values: Sequence[Floats] | Floats) -> "TopRows":
        """Select a reproducible random sample, with the hashes of `row_indices` as keys."""
        return TopRows.from_keys(max_row_count, hash_rows(row_indices).astype(np.float64), row_indices, values)

    def merge(self, *others: "TopRows") -> "TopRows":
        """Select the rows with the smallest keys from this selection and `others`."""
        selections = (self, *others)
        keys = np.concatenate([selection.keys for selection in selections])
        row_indices = np.concatenate([selection.row_indices for selection in selections])
        values = np.concatenate([selection.values for selection in selections], axis=1)
        return TopRows.from_keys(self.max_row_count, keys, row_indices, values)


def get_typed_column(batch: Batch, name: str) -> pl.Series:
    """Return a column with the type in its schema: text is parsed as numbers, dates or Booleans."""
    schema = batch.schemas[name]
    raw_values = batch.get_series(name)
    if raw_values.dtype == pl.Datetime and schema.time_zone:  # pandas and Python datetimes arrive in UTC
        return convert_time_zone(raw_values, schema.time_zone)
    if raw_values.dtype != pl.String:
        return raw_values
    if schema.declared_levels:
        return raw_values.cast(pl.Enum(list(dict.fromkeys(schema.declared_levels))))
    if schema.dtype == "text":
        return batch.get_categorical(name).to_series().alias(name)
    numbers = pl.Series(name, batch.get_numbers(name), nan_to_null=True)
    if schema.dtype == "date":
        # A float64 number of days does not resolve microseconds, so they are read from the text.
        microseconds = text_parsing.extract_microseconds(raw_values)
        seconds = numbers * text_parsing.SECONDS_PER_DAY - microseconds / _MICROSECONDS_PER_SECOND
        ticks = seconds.round().cast(pl.Int64) * _MICROSECONDS_PER_SECOND + microseconds
        times = ticks.cast(pl.Datetime("us"))
        return times if schema.time_zone in ("", "UTC") else convert_time_zone(times, schema.time_zone)
    if schema.dtype == "boolean":
        return numbers.cast(pl.Boolean)
    integers = raw_values.str.strip_chars().cast(pl.Int64, strict=False)
    return integers if integers.null_count() == numbers.null_count() else numbers


class _TypedBatch(NamedTuple):
    """A batch as a frame, the names of the date columns parsed from text, and the UTC offsets in that text."""

    frame: pl.DataFrame
    date_columns: list[str]
    utc_offsets: dict[str, pl.Series]


def collect_frame(
    table: Table, names: Sequence[str] | None = None, transform: BatchFunction[Batch] = lambda batch: batch
) -> pl.DataFrame:
    """Load the columns `names` (default: all) into a frame, after applying `transform` to each batch.

    Integer types, dates without a time of day, and the time zone of UTC offsets are inferred from the entire column.
    """
    names = list(table.names if names is None else names)
    request = ColumnRequest(tuple(names), raw_text_columns=frozenset(names))
    typed_batches = list(table.map_batches(request, partial(_convert_batch, names, transform)))
    if not typed_batches:
        return pl.DataFrame(schema=names)
    frame = concatenate_frames([typed_batch.frame for typed_batch in typed_batches])
    frame = _restore_time_zones(frame, typed_batches)
    return _downcast_to_dates(frame, typed_batches[0].date_columns)


def _convert_batch(names: Sequence[str], transform: BatchFunction[Batch], batch: Batch) -> _TypedBatch:
    batch = transform(batch)
    date_columns = [
        name for name in names if batch.schemas[name].date_formats and batch.get_series(name).dtype == pl.String
    ]
    utc_offsets = {
        name: text_parsing.extract_utc_offsets(batch.get_series(name))
        for name in date_columns
        if is_utc_offset(batch.schemas[name].time_zone)
    }
    frame = pl.DataFrame([get_typed_column(batch, name) for name in names])
    return _TypedBatch(frame, date_columns, utc_offsets)


def _restore_time_zones(frame: pl.DataFrame, typed_batches: Sequence[_TypedBatch]) -> pl.DataFrame:
    """Convert each column that has UTC offsets in every batch to the time zone inferred from them, if any."""
    for name in typed_batches[0].utc_offsets:
        if not all(name in typed_batch.utc_offsets for typed_batch in typed_batches):
            continue
        days = frame[name].dt.epoch("ms") / _MILLISECONDS_PER_DAY
        offsets = pl.concat(typed_batch.utc_offsets[name] for typed_batch in typed_batches)
        if time_zone := infer_time_zone(days, offsets):
            frame = frame.with_columns(convert_time_zone(frame[name], time_zone))
    return frame


def _downcast_to_dates(frame: pl.DataFrame, names: Sequence[str]) -> pl.DataFrame:
    """Cast to `Date` those of the columns `names` that have no time zone and only midnight times."""
    naive_columns = (frame[name] for name in names if not getattr(frame.schema[name], "time_zone", None))
    date_columns = (column.cast(pl.Date) for column in naive_columns if (column.dt.truncate("1d") == column).all())
    return frame.with_columns(date_columns)


def concatenate_frames(frames: Sequence[pl.DataFrame]) -> pl.DataFrame:
    """Concatenate frames vertically.

    Datetimes are converted to one time zone, preferably a geographic one. Differing categorical types become text.
    """
    for name in frames[0].columns:
        dtypes = list(dict.fromkeys(frame.schema[name] for frame in frames if name in frame))
        if len(dtypes) == 1:
            continue
        time_zones = [dtype.time_zone for dtype in dtypes if isinstance(dtype, pl.Datetime) and dtype.time_zone]
        time_zone = min(time_zones, key=lambda zone: zone.startswith(("Etc/", "UTC")), default=None)
        if time_zone and all(dtype == pl.Datetime for dtype in dtypes):
            frames = [_convert_datetime_column(frame, name, time_zone) if name in frame else frame for frame in frames]
        elif any(dtype in (pl.Categorical, pl.Enum) for dtype in dtypes):
            frames = [frame.cast({name: pl.String}) if name in frame else frame for frame in frames]
    return pl.concat(frames, how="diagonal_relaxed", rechunk=True)


def _convert_datetime_column(frame: pl.DataFrame, name: str, time_zone: str) -> pl.DataFrame:
    return frame.with_columns(convert_time_zone(frame[name], time_zone).dt.cast_time_unit("us"))


def find_losslessly_typed_columns(table: Table) -> frozenset[str]:
    """Return the columns that can be parsed without losing a token, a digit or a leading zero in any row."""
    names = tuple(table.names)
    request = ColumnRequest(names, raw_text_columns=frozenset(names))

    def find_in_batch(batch: Batch) -> frozenset[str]:
        return frozenset(name for name in names if _is_lossless(batch, name))

    if table.is_typed_from_text:
        return table.map_reduce(request, find_in_batch, frozenset.intersection) or frozenset()
    return table.map_first_batch(request, find_in_batch) or frozenset()


def _is_lossless(batch: Batch, name: str) -> bool:
    if batch.schemas[name].dtype in ("text", "empty"):
        return False
    try:
        raw_values = batch.get_series(name)
        is_temporal = get_typed_column(batch, name).dtype.is_temporal()
    except DataError:
        return False
    return is_temporal or raw_values.dtype != pl.String or not raw_values.str.contains(_LOSSY_NUMBER_PATTERN).any()


def get_output_columns(batch: Batch, names: Sequence[str], typed_names: frozenset[str]) -> list[pl.Series]:
    """Return the columns `names`: parsed if they are in `typed_names`, and otherwise as the source provided them."""
    return [get_typed_column(batch, name) if name in typed_names else batch.get_series(name) for name in names]


@dataclass(frozen=True)
class _BatchCollection(Aggregation[list[Batch]]):
    """Collects the transformed batches, which are as large as the source allows."""

    request: ColumnRequest
    transform: BatchFunction[Batch]

    @property
    def required_columns(self) -> ColumnRequest:
        return replace(self.request, batch_size=_UNLIMITED_BATCH_SIZE)

    def compute_batch(self, batch: Batch) -> list[Batch]:
        return [self.transform(batch)]

    def merge(self, earlier: list[Batch], later: list[Batch]) -> list[Batch]:
        earlier.extend(later)
        return earlier


def collect_batch(table: Table, request: ColumnRequest, transform: BatchFunction[Batch] = lambda batch: batch) -> Batch:
    """Load the requested columns as one batch that keeps the row indices, after applying `transform` to each batch."""
    batches = table.aggregate(_BatchCollection(request, transform))
    if len(batches) == 1:
        return batches[0]
    columns = {name: _concatenate_column(batches, name, is_text=name in request.text_columns) for name in request.names}
    row_count = sum(batch.row_count for batch in batches)
    is_contiguous = batches[-1].row_indices[-1] == row_count - 1
    selected_indices = None if is_contiguous else np.concatenate([batch.row_indices for batch in batches])
    return Batch(0, row_count, columns, batches[0].schemas, selected_indices=selected_indices)


def _concatenate_column(batches: Sequence[Batch], name: str, *, is_text: bool) -> ColumnValues:
    """Concatenate one column. If its dtype or text format differs between batches, convert it to numbers first."""
    if is_text:
        return pl.concat(batch.get_categorical(name).to_series() for batch in batches)
    formats = {(getattr(batch.columns[name], "dtype", None), batch.schemas.get(name)) for batch in batches}
    if len(formats) == 1:
        return pl.concat((batch.get_series(name) for batch in batches), rechunk=True)
    return np.concatenate([batch.get_numbers(name) for batch in batches])


def load_into_memory(table: Table, request: ColumnRequest) -> MemoryTable:
    """Load the requested columns of a small table into memory, for repeated passes."""
    batch = collect_batch(table, request)
    columns = {}
    schemas = {}
    for name in request.names:
        schema = table.get_schema(name)
        if name in request.text_columns:
            columns[name] = batch.get_categorical(name).to_series()
            schemas[name] = ColumnSchema("text", declared_levels=schema.declared_levels)
        else:
            columns[name] = batch.get_series(name)
            schemas[name] = schema
    return MemoryTable(columns, schemas)
