"""The registry of supported input types, and the functions that open them as a `Table`."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
import polars as pl
from numpy.typing import ArrayLike

from fitline.backends.concatenated import ConcatenatedTable
from fitline.backends.dask import DaskFrame, DaskTable
from fitline.backends.hive import read_partition_columns
from fitline.backends.source_paths import find_polars_sources
from fitline.backends.spark import SparkTable
from fitline.backends.spooled import spool_tables
from fitline.data.memory import (
    MemoryTable,
    get_array_columns,
    get_frame_columns,
    is_from_library,
    validate_common_index,
    validate_index_alignment,
)
from fitline.data.sparse import SparseTable
from fitline.data.table import Table
from fitline.data.threads import validate_polars_thread_pool
from fitline.errors import DataError, FitlineError, import_extra
from fitline.io.columnar import spool_arrow_stream, spool_to_disk
from fitline.io.opening import STANDARD_INPUT, expand_path_pattern, open_file
from fitline.io.options import ReadOptions
from fitline.io.streaming import FileChangeGuard, FileFingerprint, get_file_fingerprint
from fitline.io.text_table import TextTable
from fitline.linalg.feature_matrix import is_sparse
from fitline.output import PathLike, expand_home_directory

_CONNECT_TIMEOUT_SECONDS = 10


class FrameLike(Protocol):
    """A pandas or Dask frame, or an Arrow table. These libraries are optional."""

    @property
    def columns(self) -> Any:
        """The columns or their names."""


class ArrowStream(Protocol):
    """An object that exports a stream of Arrow record batches, such as a DuckDB result."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


Paths: TypeAlias = PathLike | Sequence[PathLike]
Data: TypeAlias = (
    Paths
    | Table
    | pl.DataFrame
    | pl.LazyFrame
    | FrameLike
    | ArrowStream
    | Iterator[Any]
    | Mapping[str, Any]
    | Sequence[Mapping[str, Any]]
    | ArrayLike
)


class Backend(NamedTuple):
    """A type of data source: the predicate that recognizes its inputs, and the function that opens them."""

    accepts_input: Callable[[Any], bool]
    open_input: Callable[[Any], Table]


def open_table(data: Any, array_names: Sequence[str] | None = None) -> Table:
    """Open `data` as a table. The columns of an unnamed array are named `array_names`, in order."""
    if isinstance(data, Table):
        return data
    if is_sparse(data):
        return SparseTable(data, array_names, {})
    for backend in _BACKENDS:
        if backend.accepts_input(data):
            return backend.open_input(data)
    return MemoryTable(_extract_columns(data, array_names))


def _is_path_input(data: Any) -> bool:
    """Return whether `data` is a path, a glob pattern or a nonempty list of them."""
    paths = data if isinstance(data, list | tuple) and data else [data]
    return all(isinstance(path, str | os.PathLike) for path in paths)


def _is_frame(data: Any) -> bool:
    return isinstance(data, pl.DataFrame | Mapping) or (
        is_from_library(data, "pandas") and getattr(data, "ndim", None) == 2
    )


def _is_series(data: Any) -> bool:
    return isinstance(data, pl.Series) or (is_from_library(data, "pandas") and getattr(data, "ndim", None) == 1)


def _is_arrow_table(data: Any) -> bool:
    return is_from_library(data, "pyarrow") and hasattr(data, "column_names")


def _open_arrow_table(data: Any) -> MemoryTable:
    return MemoryTable({name: data.column(name) for name in data.column_names})


def _open_lazy_frame(query: pl.LazyFrame) -> Table:
    table = spool_to_disk(query)
    table.paths = find_polars_sources(query)
    return table


def _is_arrow_stream(data: Any) -> bool:
    return not _is_frame(data) and not _is_series(data) and hasattr(data, "__arrow_c_stream__")


def _is_arrow_dataset(data: Any) -> bool:
    return is_from_library(data, "pyarrow") and hasattr(data, "scanner")


def _open_arrow_dataset(dataset: Any) -> Table:
    table = spool_arrow_stream(dataset.scanner().to_reader())
    table.paths = tuple(map(Path, getattr(dataset, "files", ())))
    return table


def _open_batch(data: Any) -> MemoryTable:
    if _is_arrow_table(data):
        return _open_arrow_table(data)
    if not _is_frame(data):
        raise DataError(f"An iterator must yield data frames; got {type(data).__name__}. For rows, pass a list.")
    return MemoryTable(_extract_columns(data, None))


# The first backend that accepts an input opens it. Any other input is read as in-memory columns or an array.
_BACKENDS = (
    Backend(_is_path_input, lambda paths: open_files(paths, ReadOptions())),
    Backend(lambda data: is_from_library(data, "dask"), DaskFrame),
    Backend(lambda data: isinstance(data, pl.LazyFrame), _open_lazy_frame),
    Backend(lambda data: is_from_library(data, "pyspark"), SparkTable),
    Backend(_is_arrow_table, _open_arrow_table),
    Backend(_is_arrow_dataset, _open_arrow_dataset),
    Backend(_is_arrow_stream, spool_arrow_stream),
    Backend(lambda data: isinstance(data, Iterator), lambda frames: spool_tables(map(_open_batch, frames), "batch {}")),
)


def _extract_columns(data: Any, array_names: Sequence[str] | None) -> dict[str, Any]:
    """Return the columns of a mapping, frame, series, list of records or array, by name."""
    if isinstance(data, Mapping):
        has_only_scalars_and_lists = all(isinstance(value, list) or np.ndim(value) == 0 for value in data.values())
        if data and has_only_scalars_and_lists:
            return {str(name): _convert_to_list(value) for name, value in data.items()}
        validate_common_index(data)
    if _is_frame(data):
        return get_frame_columns(data)
    if _is_series(data):
        series_name = array_names[0] if array_names and len(array_names) == 1 else str(data.name or "x1")
        return {series_name: data}
    if isinstance(data, list) and data and isinstance(data[0], Mapping):
        names = dict.fromkeys(name for record in data for name in record)
        return {str(name): [record.get(name) for record in data] for name in names}
    return get_array_columns(data, array_names)


def _convert_to_list(value: Any) -> list[Any]:
    """Return a list unchanged, and a scalar or 0-d array as a list of one element."""
    if isinstance(value, list):
        return value
    return [value[()] if isinstance(value, np.ndarray) else value]


def join_target(X: Any, y: Any, inputs: Sequence[str] | None = None, name: str = "y") -> tuple[Table, str]:
    """Combine the features `X` and the target `y` in one table.

    Args:
        X: The features, in any in-memory format or as a Dask frame.
        y: One value per row of `X`.
        inputs: The column names of an unnamed `X`.
        name: The name of the target column. If `inputs` is None, underscores are appended until it is unique.

    Returns:
        The table, and the name of the target column.
    """
    if isinstance(X, str | os.PathLike):
        raise DataError("Pass the data first and then a formula, as in fl.fit(data, 'price ~ area').")
    validate_index_alignment(X, y, "y")
    if is_from_library(X, "dask") and hasattr(X, "columns"):
        while inputs is None and any(str(column).casefold() == name for column in X.columns):
            name += "_"
        if not is_from_library(y, "dask"):
            raise DataError("X is a Dask frame, but y is not a Dask collection. Pass both as Dask data.")
        return DaskFrame(X.assign(**{name: y})), name
    if _is_arrow_table(X):
        X = pl.DataFrame(X)
    elif isinstance(X, pl.LazyFrame):
        X = X.collect()
    feature_columns = {} if is_sparse(X) else _extract_columns(X, inputs)
    target_columns = _extract_columns(y, None)
    if len(target_columns) != 1:
        raise DataError(f"y has {len(target_columns)} columns; expected 1. For several, use fl.fit_targets.")
    (target_values,) = target_columns.values()
    while inputs is None and (name in feature_columns or name.upper() in feature_columns):
        name += "_"
    if is_sparse(X):
        return SparseTable(X, inputs, {name: target_values}), name
    return MemoryTable({**feature_columns, name: target_values}), name


def join_targets(X: Any, Y: Any) -> tuple[Table, list[str]]:
    """Open features and targets in memory as one table, and return it with the targets' names."""
    if _is_path_input(X) or is_from_library(X, "dask"):
        raise DataError("With files or Dask data, name the targets in a formula, as in 'a + b ~ x'.")
    validate_index_alignment(X, Y, "Y")
    target_columns = _extract_columns(Y, None)
    if not (_is_frame(Y) or _is_series(Y)):
        target_columns = {f"y{index + 1}": values for index, values in enumerate(target_columns.values())}
    if not target_columns:
        raise DataError("Y has no columns. Pass at least one target.")
    if is_sparse(X):
        return SparseTable(X, None, target_columns), list(target_columns)
    feature_columns = _extract_columns(X, None)
    if shared_names := feature_columns.keys() & target_columns.keys():
        raise DataError(f"X and Y both have a column `{min(shared_names)}`. Drop or rename one.")
    return MemoryTable(feature_columns | target_columns), list(target_columns)


def open_files(paths: Paths, options: ReadOptions, scheduler: str | None = None) -> Table:
    """Open one or more files as a table, locally or on the workers of the Dask scheduler at address `scheduler`."""
    validate_polars_thread_pool()
    file_names = _expand_paths(paths)
    is_single_path = isinstance(paths, str | os.PathLike) and file_names == [str(expand_home_directory(paths))]
    partition_columns = [pl.DataFrame()] if is_single_path else read_partition_columns(file_names, options.text)
    if scheduler is None:
        table = _open_local_files(paths, file_names, partition_columns, options)
    else:
        table = _open_distributed_files(scheduler, file_names, partition_columns, options)
    has_empty_sentinel_list = options.gaps is not None and len(options.gaps) == 0
    table.sentinel_policy = "keep" if has_empty_sentinel_list else "refuse"
    table.paths = tuple(Path(name) for name in file_names if name != STANDARD_INPUT)
    return table


def _expand_paths(paths: Any) -> list[str]:
    """Return the file names that match a path, a glob pattern or a list of them."""
    patterns = paths if isinstance(paths, list | tuple) else [paths]
    return [name for pattern in patterns for name in expand_path_pattern(pattern)]


def _open_local_files(
    paths: Paths, file_names: Sequence[str], partition_columns: Sequence[pl.DataFrame], options: ReadOptions
) -> Table:
    """Open `file_names`, the expansion of `paths`, in this process."""
    tables = [open_file(name, options, columns) for name, columns in zip(file_names, partition_columns, strict=True)]
    text_tables = [table for table in tables if isinstance(table, TextTable)]
    if len(text_tables) > 1:
        for text_table in text_tables:
            text_table.sibling_tables = text_tables
    if not any(table.names for table in tables):
        source_name = file_names[0] if file_names else paths
        raise DataError(f"{source_name} is empty: it has no rows and no header. Check the file.")
    return tables[0] if len(tables) == 1 else ConcatenatedTable(list(zip(file_names, tables, strict=True)))


def _open_distributed_files(
    address: str, file_names: Sequence[str], partition_columns: Sequence[pl.DataFrame], options: ReadOptions
) -> DaskTable:
    """Open each file as a partition. The workers must be able to read the files at the same absolute paths."""
    if STANDARD_INPUT in file_names:
        raise DataError("Dask workers cannot read standard input. Pass files, or omit --scheduler.")
    client = _connect_to_scheduler(address)
    absolute_paths = [str(Path(name).resolve()) for name in file_names]
    fingerprints = {path: get_file_fingerprint(Path(path)) for path in absolute_paths}
    dataset = _FileDataset(options, fingerprints, dict(zip(absolute_paths, partition_columns, strict=True)))
    return DaskTable(absolute_paths, dataset.open_partition, file_names, client)


@dataclass(frozen=True)
class _FileDataset:
    """What a worker needs to open any of the files as the client would. The keys are absolute paths."""

    options: ReadOptions
    fingerprints: dict[str, FileFingerprint]
    partition_columns: dict[str, pl.DataFrame]

    def open_partition(self, path: str) -> Table:
        """Open one file, which must not have changed since the client listed it."""
        FileChangeGuard(Path(path), self.fingerprints[path]).validate_unchanged()
        table = open_file(path, self.options, self.partition_columns[path])
        if isinstance(table, TextTable) and len(self.fingerprints) > 1:
            table.sibling_tables = _LazySiblings(self, {path: table})
        return table


@dataclass(frozen=True)
class _LazySiblings:
    """The text files of a dataset, each opened only when another file's format is ambiguous."""

    dataset: _FileDataset
    tables_by_path: dict[str, Table]

    def __iter__(self) -> Iterator[TextTable]:
        for path in self.dataset.fingerprints:
            if path not in self.tables_by_path:
                self.tables_by_path[path] = open_file(path, self.dataset.options)
            table = self.tables_by_path[path]
            if isinstance(table, TextTable):
                yield table


@cache
def _connect_to_scheduler(address: str) -> Any:
    """Return a client that stays open until the process exits. It does not become Dask's default client."""
    distributed = import_extra("distributed", "dask", "A Dask scheduler")
    try:
        return distributed.Client(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise FitlineError(f"Cannot reach a Dask scheduler at {address}: {error}. Check the address.") from error
