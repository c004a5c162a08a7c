"""A chunked reader for JSON Lines files, which hold one JSON object per line."""

import codecs
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import polars as pl

from fitline.data.sentinels import replace_null_tokens
from fitline.io.decoding import BUFFER_BYTES
from fitline.io.options import ReadOptions
from fitline.io.streaming import FileChangeGuard, make_read_error
from fitline.io.text_table import TextTable
from fitline.output import TempDirectory

_CHUNK_BYTES = 4 * BUFFER_BYTES


def convert_json_array(path: Path, source_name: str, temp_directory: TempDirectory) -> Path:
    """Write an array of records, which is loaded into memory, as a temporary JSON Lines file."""
    try:
        records = msgspec.json.decode(path.read_text("utf-8-sig"), type=list[dict[str, Any]])
    except msgspec.DecodeError as error:
        raise make_read_error(source_name, error) from error
    with temp_directory.reserve_path() as lines_path:
        lines_path.write_bytes(msgspec.json.Encoder().encode_lines(records))
    return lines_path


class JsonLinesTable(TextTable):
    """A JSON Lines file. The columns are the keys of all rows. Dtypes are inferred from all rows of a chunk."""

    def __init__(self, path: Path, source_name: str, options: ReadOptions, temp_directory: TempDirectory) -> None:
        self._path = path
        self._source_name = source_name
        self._temp_directory = temp_directory  # `path` may be a copy that is deleted with this directory
        self._change_guard = FileChangeGuard(path)
        chunks = self._iter_parsed_chunks()
        sample = next(chunks)
        later_keys = {key: None for chunk in chunks for key in chunk.columns if key not in sample}
        sample = sample.with_columns(pl.lit(None).alias(key) for key in later_keys)
        super().__init__(sample.with_columns(pl.col(pl.Null).cast(pl.String)), options)
        self._is_fully_sampled = path.stat().st_size <= _CHUNK_BYTES

    def iter_frames(self, names: Sequence[str], text_columns: frozenset[str]) -> Iterator[pl.DataFrame]:
        frames: Iterable[pl.DataFrame]
        if self._is_fully_sampled:
            frames = [self._sample]
        else:
            frames = self._change_guard.iter_checked_frames(self._iter_parsed_chunks())
        for frame in frames:
            columns = [self._extract_column(frame, name) for name in names]
            yield replace_null_tokens(pl.DataFrame(columns), self._options.gaps)

    def _extract_column(self, frame: pl.DataFrame, name: str) -> pl.Series:
        """Return a chunk's column: all null if the key is absent, and as text if it is text in the sample."""
        column = frame.get_column(name, default=pl.Series(name, [None] * frame.height))
        return column.cast(pl.String) if self.is_stored_as_text(name) else column

    def _iter_parsed_chunks(self) -> Iterator[pl.DataFrame]:
        with self._path.open("rb") as file:
            while True:
                chunk = file.read(_CHUNK_BYTES) + file.readline()
                chunk = chunk.removeprefix(codecs.BOM_UTF8).strip()
                if not chunk:
                    return
                try:
                    yield pl.read_ndjson(chunk, infer_schema_length=None)
                except pl.exceptions.PolarsError as error:
                    raise make_read_error(self._source_name, error) from error
