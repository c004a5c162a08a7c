"""An on-disk cache of the parsed chunks of a text file, in Arrow IPC format, for reuse by later passes."""

import shutil
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import polars as pl

from fitline.errors import FitlineError
from fitline.output import TempDirectory

# Pairs of a column name and its decimal separator, which is None unless the column is parsed directly as Float64.
ColumnFormats = frozenset[tuple[str, str | None]]

_MIN_FREE_SPACE_RATIO = 4  # free disk space relative to the size of the text
_MAX_ENTRIES_PER_CHUNK = 3


class CachedChunk(NamedTuple):
    """A cache entry.

    Attributes:
        end_offset: Byte offset of the end of the chunk in the text file.
        is_last: Whether the table ends in this chunk because another table follows.
        column_formats: The columns that the entry contains.
        path: The Arrow IPC file.
    """

    end_offset: int
    is_last: bool
    column_formats: ColumnFormats
    path: Path

    def load_columns(self, names: Sequence[str]) -> pl.DataFrame:
        """Read the named columns from the Arrow IPC file."""
        with self.path.open("rb") as file:
            return pl.read_ipc(file, columns=list(names))


class ParseCache:
    """Parsed chunks keyed by their start offset in the text file. Nothing is stored until the cache is enabled."""

    def __init__(self, temp_directory: TempDirectory) -> None:
        self._temp_directory = temp_directory
        self._is_enabled = False
        self._entries_by_offset: dict[int, list[CachedChunk]] = {}

    def enable_if_space_permits(self, text_byte_count: int) -> None:
        """Enable the cache if the temporary directory has enough free space for a text of this size."""
        if not self._is_enabled:
            free_byte_count = shutil.disk_usage(tempfile.gettempdir()).free
            self._is_enabled = free_byte_count > _MIN_FREE_SPACE_RATIO * text_byte_count

    def find_chunk(self, start_offset: int, column_formats: ColumnFormats) -> CachedChunk | None:
        """Return an entry that starts at `start_offset` and contains all of `column_formats`, if there is one."""
        for entry in self._entries_by_offset.get(start_offset, ()):
            if column_formats <= entry.column_formats:
                return entry
        return None

    def store_chunk(
        self, start_offset: int, end_offset: int, column_formats: ColumnFormats, frame: pl.DataFrame, *, is_last: bool
    ) -> None:
        """Store a parsed chunk. A failed write is ignored, because the text can be parsed again."""
        if not self._is_enabled or len(self._entries_by_offset.get(start_offset, ())) >= _MAX_ENTRIES_PER_CHUNK:
            return
        with suppress(FitlineError), self._temp_directory.reserve_path() as path, path.open("wb") as file:
            frame[[name for name, _ in column_formats]].write_ipc(file)
            file.flush()
            entry = CachedChunk(end_offset, is_last, column_formats, path)
            self._entries_by_offset.setdefault(start_offset, []).append(entry)
