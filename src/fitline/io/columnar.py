"""Tables backed by Parquet and Arrow files, including temporary Arrow files that store the result of a query."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from typing import Any

import polars as pl

from fitline.data.categorical import normalize_text
from fitline.data.polars_workarounds import allow_unsupported_arrow_types
from fitline.data.schema import ColumnSchema, declare_null_tokens, get_schema_for_polars_dtype
from fitline.data.sentinels import replace_null_tokens
from fitline.data.threads import validate_polars_thread_pool
from fitline.errors import DataError
from fitline.io.streaming import FileChangeGuard, StreamedTable, make_read_error
from fitline.output import TempDirectory

_INDEX_COLUMN_PATTERN = re.compile(r"__index_level_\d+__|__null_dask_index__")
_MIN_CHUNK_ROWS = 4096
_ELEMENTS_PER_SLICE = 4_000_000  # each slice decodes the row groups at its ends again, so slices are long
_PANDAS_NAT_ORDINAL = -(2**63)


class ColumnarTable(StreamedTable):
    """A file that stores its column types. Unnamed pandas and Dask index columns are omitted.

    Args:
        path: The file, which is monitored for changes between passes.
        lazy_frame: A Polars scan of the file.
        temp_directory: The temporary directory that contains the file, if any. The table keeps it alive.
        null_tokens: User-specified values to read as missing.
        declared_levels: The ordered levels of each categorical column that declares them.
    """

    def __init__(
        self,
        path: Path,
        lazy_frame: pl.LazyFrame,
        temp_directory: TempDirectory | None = None,
        null_tokens: Sequence[str] | None = None,
        declared_levels: Mapping[str, tuple[str, ...]] | None = None,
    ) -> None:
        self._path = path
        self._lazy_frame = lazy_frame
        self._temp_directory = temp_directory
        self._change_guard = FileChangeGuard(path)
        with allow_unsupported_arrow_types():
            self._polars_schema = lazy_frame.collect_schema()
        self._null_tokens = null_tokens
        self._declared_levels = declared_levels or {}
        self.names = [name for name in self._polars_schema if not _INDEX_COLUMN_PATTERN.fullmatch(name)]

    def get_schema(self, name: str) -> ColumnSchema:
        name = self.resolve_column(name)
        polars_dtype = self._polars_schema[name]
        if _is_convertible_period(polars_dtype):
            return ColumnSchema("date")
        schema = get_schema_for_polars_dtype(polars_dtype)
        if name in self._declared_levels:
            schema = ColumnSchema("text", declared_levels=self._declared_levels[name])
        return declare_null_tokens(schema, self._null_tokens)

    def iter_frames(self, names: Sequence[str], text_columns: frozenset[str]) -> Iterator[pl.DataFrame]:
        column_indices = [self._polars_schema.names().index(name) for name in names]
        projection = self._lazy_frame.select(pl.nth(column_indices))
        chunk_row_count = max(_MIN_CHUNK_ROWS, _ELEMENTS_PER_SLICE // len(names))
        for start in count(step=chunk_row_count):
            chunk = self._read_slice(projection, start, chunk_row_count)
            if chunk.is_empty():
                return
            categorical_columns = [column.cast(pl.String) for column in chunk if column.name in self._declared_levels]
            chunk = _convert_period_columns(chunk.with_columns(categorical_columns))
            yield replace_null_tokens(chunk, self._null_tokens)
            if chunk.height < chunk_row_count:
                return

    def _read_slice(self, projection: pl.LazyFrame, start: int, row_count: int) -> pl.DataFrame:
        self._change_guard.validate_unchanged()  # Polars would read a modified file with stale metadata.
        try:
            with allow_unsupported_arrow_types():
                chunk = projection.slice(start, row_count).collect()
        except pl.exceptions.PolarsError as error:
            raise make_read_error(self._path, error) from error
        self._change_guard.validate_unchanged()
        return chunk


def _is_convertible_period(dtype: pl.DataType) -> bool:
    """Return whether `dtype` is the pandas period extension type and pandas is installed."""
    return isinstance(dtype, pl.Extension) and dtype.ext_name() == "pandas.period" and find_spec("pandas") is not None


def _convert_period_columns(frame: pl.DataFrame) -> pl.DataFrame:
    converted_columns = [_get_period_start_times(column) for column in frame if _is_convertible_period(column.dtype)]
    return frame.with_columns(converted_columns) if converted_columns else frame


def _get_period_start_times(periods: pl.Series) -> pl.Series:
    """Convert periods to their start timestamps. They are stored as ordinals, which only pandas can interpret."""
    import pandas as pd

    assert isinstance(periods.dtype, pl.Extension)
    ordinals = periods.ext.storage().fill_null(_PANDAS_NAT_ORDINAL)
    frequency = json.loads(periods.dtype.ext_metadata() or "")["freq"]
    period_index = pd.PeriodIndex.from_ordinals(ordinals.to_numpy(), freq=frequency)
    return pl.Series(periods.name, period_index.to_timestamp().to_numpy())


def open_parquet(
    path: Path, temp_directory: TempDirectory, null_tokens: Sequence[str] | None, partition_columns: pl.DataFrame | None
) -> ColumnarTable:
    """Open a Parquet file, with its declared levels and those of the one-row `partition_columns` that it lacks."""
    lazy_frame = pl.scan_parquet(path, glob=False, hive_partitioning=False)
    with allow_unsupported_arrow_types():
        file_schema = lazy_frame.collect_schema()
        pandas_metadata = json.loads(pl.read_parquet_metadata(path).get("pandas", "{}"))
    pandas_categoricals = [
        column["field_name"] for column in pandas_metadata.get("columns", ()) if column["pandas_type"] == "categorical"
    ]
    if partition_columns is not None:
        stored_names = {name.casefold() for name in file_schema}
        added_columns = [column for column in partition_columns if column.name.casefold() not in stored_names]
        for column in added_columns:
            lazy_frame = lazy_frame.with_columns(pl.lit(column.item(), column.dtype).alias(column.name))
    declared_levels = None
    if (pl.Categorical in file_schema.dtypes() or pandas_categoricals) and find_spec("pyarrow"):
        declared_levels = _read_declared_levels(path, pandas_categoricals)
    return ColumnarTable(path, lazy_frame, temp_directory, null_tokens, declared_levels)


def _read_declared_levels(path: Path, pandas_categoricals: list[str]) -> dict[str, tuple[str, ...]]:
    """Read the levels of pandas categoricals and ordered Arrow dictionaries, whose order Polars does not expose.

    Parquet keeps no dictionary for integer categories, so their levels are the sorted values.
    """
    from pyarrow import compute, parquet

    with parquet.ParquetFile(path) as file:
        fields = file.schema_arrow
        names = [
            field.name for field in fields if field.name in pandas_categoricals or getattr(field.type, "ordered", False)
        ]
        first_batch = next(file.iter_batches(1, columns=names), None)
        if first_batch is None:
            return {}
        declared_levels = {}
        for name in names:
            levels = getattr(first_batch[name], "dictionary", None)
            if levels is None:
                levels = compute.unique(file.read([name])[name]).drop_null().sort()
            declared_levels[name] = tuple(map(normalize_text, pl.Series(levels).cast(pl.String)))
    return declared_levels


def spool_to_disk(query: pl.LazyFrame) -> ColumnarTable:
    """Store the result of a single-use or unordered query in a temporary file, so that all passes are identical."""
    validate_polars_thread_pool()
    temp_directory = TempDirectory()
    with temp_directory.reserve_path() as path, allow_unsupported_arrow_types():
        try:
            query.sink_ipc(path)
        except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
            raise DataError(f"The query failed: {error}") from error
    return ColumnarTable(path, pl.scan_ipc(path, glob=False), temp_directory)


def spool_arrow_stream(stream: Any) -> ColumnarTable:
    """Store an Arrow stream in a temporary file, a batch at a time. Without pyarrow it passes through memory whole."""
    validate_polars_thread_pool()
    temp_directory = TempDirectory()
    with temp_directory.reserve_path() as path, allow_unsupported_arrow_types():
        if find_spec("pyarrow"):
            declared_levels = _write_arrow_stream(stream, path)
        else:
            declared_levels = {}
            pl.DataFrame(stream).write_ipc(path)
    return ColumnarTable(path, pl.scan_ipc(path, glob=False), temp_directory, declared_levels=declared_levels)


def _write_arrow_stream(stream: Any, path: Path) -> dict[str, tuple[str, ...]]:
    """Write a stream as an Arrow file, and return the levels of its ordered dictionaries.

    Dictionaries are decoded, because they may differ between batches. A union column, which Polars cannot import,
    becomes a struct without values, so that only a model that uses it fails.
    """
    import pyarrow as pa

    declared_levels: dict[str, tuple[str, ...]] = {}

    def convert_column(name: str, column: Any) -> Any:
        if pa.types.is_union(column.type):
            return pa.nulls(len(column), pa.struct([("union", pa.int8())]))
        if not pa.types.is_dictionary(column.type):
            return column
        if column.type.ordered:
            levels = (normalize_text(str(level)) for level in column.dictionary.to_pylist())
            declared_levels[name] = tuple(dict.fromkeys((*declared_levels.get(name, ()), *levels)))
        return column.dictionary_decode()

    def convert_batch(batch: Any) -> Any:
        return pa.record_batch(list(map(convert_column, batch.schema.names, batch.columns)), names=batch.schema.names)

    try:
        reader = pa.RecordBatchReader.from_stream(stream)
        empty_batch = pa.record_batch([pa.nulls(0, field.type) for field in reader.schema], schema=reader.schema)
        with pa.ipc.new_file(path, convert_batch(empty_batch).schema) as writer:
            for batch in reader:
                writer.write_batch(convert_batch(batch))
    except pa.ArrowException as error:
        raise DataError(f"The query failed: {error}") from error
    return declared_levels
