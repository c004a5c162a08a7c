"""The base class of tables that are read as a sequence of Polars frames: files and data spooled to disk."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import polars as pl

from fitline.data.aggregation import ColumnRequest
from fitline.data.batch import Batch, ConversionCache, to_column_values
from fitline.data.memory import split_row_range
from fitline.data.schema import ColumnSchema
from fitline.data.table import Table
from fitline.errors import DataError

ELEMENTS_PER_READ = 1_000_000
FileFingerprint = tuple[int, int] | None  # size in bytes and modification time in nanoseconds


class StreamedTable(Table):
    """A table that is read from its source on every pass."""

    @abstractmethod
    def iter_frames(self, names: Sequence[str], text_columns: frozenset[str]) -> Iterator[pl.DataFrame]:
        """Yield the rows of the named columns in order. The columns in `text_columns` retain their raw text."""

    def iter_batches(self, request: ColumnRequest) -> Iterator[Batch]:
        exact_names = {name: self.resolve_column(name) for name in request.names}
        schemas = {name: self.get_schema(name) for name in request.names}
        schemas |= {
            name: ColumnSchema("text") for name in request.text_columns if self.is_stored_as_text(exact_names[name])
        }
        # One column is read even if none is requested, to obtain the row counts.
        names_to_read = list(dict.fromkeys(exact_names.values())) or self.names[:1]
        text_columns = frozenset(exact_names[name] for name in request.text_columns | request.raw_text_columns)
        frame_start = 0
        for frame in self.iter_frames(names_to_read, text_columns):
            for row_slice in split_row_range(frame.height, request.batch_size):
                row_count = row_slice.stop - row_slice.start
                columns = {
                    name: to_column_values(frame.get_column(exact_name).slice(row_slice.start, row_count))
                    for name, exact_name in exact_names.items()
                }
                cache = self.get_conversion_cache(row_count)
                yield Batch(frame_start + row_slice.start, row_count, columns, schemas, conversion_cache=cache)
            frame_start += frame.height

    def get_conversion_cache(self, row_count: int) -> ConversionCache:
        """Return the cache in which a batch of `row_count` rows stores its converted columns."""
        return {}

    def is_stored_as_text(self, name: str) -> bool:
        """Return whether the source stores the column as text, regardless of its inferred type."""
        return False


def get_file_fingerprint(path: Path) -> FileFingerprint:
    """Return the file's size and modification time, or None if it does not exist."""
    if not path.exists():
        return None
    status = path.stat()
    return status.st_size, status.st_mtime_ns


class FileChangeGuard:
    """Detects the modification of a file that several passes read.

    `expected_fingerprint` defaults to the fingerprint of the file at construction.
    """

    def __init__(self, path: Path, expected_fingerprint: FileFingerprint = None) -> None:
        self._path = path
        self._expected_fingerprint = expected_fingerprint or get_file_fingerprint(path)

    def iter_checked_frames(self, frames: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
        """Yield `frames`, and raise `DataError` if the file is modified before or while they are read."""
        self.validate_unchanged()
        for frame in frames:
            self.validate_unchanged()
            yield frame

    def validate_unchanged(self) -> None:
        """Raise `DataError` if the file has been modified."""
        if get_file_fingerprint(self._path) != self._expected_fingerprint:
            raise DataError(
                f"{self._path} changed while it was being read. Wait until it is completely written, or read a copy."
            )


def make_read_error(source: object, error: BaseException) -> DataError:
    """Create the user-facing error for an exception that a file reader raised."""
    cause = getattr(error, "strerror", None) or str(error).partition("\n")[0]
    return DataError(
        f"Cannot read {source}: {cause}. Check the path, and that the file is complete and its format matches its "
        "extension."
    )
