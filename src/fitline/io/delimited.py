"""A chunked reader for delimited text files.

Each chunk is parsed by the fastest method that applies, so that only irregular chunks are slow:

1. A regular chunk is parsed by Polars with explicit dtypes.
2. A chunk with blank lines, short lines, comments or null tokens is parsed by Polars as strings.
3. A chunk that Polars rejects is parsed by the csv module.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from fitline.caching import cached_property
from fitline.data.sentinels import replace_null_tokens
from fitline.data.text_parsing import parse_column
from fitline.data.threads import map_in_threads
from fitline.errors import DataError
from fitline.io.decoding import BUFFER_BYTES, make_encoding_error
from fitline.io.delimited_body import count_character, locate_body, read_complete_rows
from fitline.io.formula_escaping import unescape_formulas
from fitline.io.options import ReadOptions
from fitline.io.parse_cache import CachedChunk, ColumnFormats, ParseCache
from fitline.io.row_classification import (
    LOOKAHEAD_ROW_COUNT,
    NEXT_TABLE_KEY,
    TOTAL_LABEL_SUBSTRINGS,
    RowClassifier,
    is_close_to_sum,
)
from fitline.io.splitting import allow_long_cells, decode_lines, split_line, split_lines
from fitline.io.streaming import FileChangeGuard
from fitline.io.text_table import TextTable
from fitline.output import TempDirectory

_SAMPLE_BYTES = BUFFER_BYTES
_CHUNK_BYTES = 4 * BUFFER_BYTES
_LOOKAHEAD_BYTES = 4096  # bytes after a blank line that are searched for the header of another table
_MAX_SUMMED_COLUMN_COUNT = 20


class DelimitedTable(TextTable):
    """A UTF-8 file of comma-, tab-, whitespace- or otherwise separated values."""

    def __init__(self, path: Path, source_name: str, options: ReadOptions, temp_directory: TempDirectory) -> None:
        body = locate_body(path, options, temp_directory)
        self._body = body
        self._source_name = source_name
        self._temp_directory = temp_directory  # `body.path` may be a copy that is deleted with this directory
        self._change_guard = FileChangeGuard(body.path)
        self._parse_cache = ParseCache(temp_directory)
        self._completed_pass_count = 0
        # Keyed by chunk offset, so that repeated passes do not count a row twice.
        self._skipped_counts_by_offset: dict[int, Counter[str]] = {}
        self._classifier = RowClassifier(body.layout)
        self.names = unescape_formulas(pl.Series(body.layout.column_names, dtype=pl.String)).to_list()
        if len(set(self.names)) < len(self.names):
            self.names = list(body.layout.column_names)

        start_offset, sample_chunk = next(self._iter_chunks(_SAMPLE_BYTES), (0, b""))
        assert isinstance(sample_chunk, bytes)
        cells, is_last = self._parse_as_strings(start_offset, sample_chunk)
        self._classifier = self._classifier.fit_to_sample(cells)
        super().__init__(self._filter_data_rows(start_offset, cells, is_last), options, body.notes)
        self._is_fully_sampled = is_last or len(sample_chunk) == body.end_offset - body.start_offset
        self._is_point_ambiguous = body.separator == ";"

    def get_notes(self) -> list[str]:
        skipped_counts = sum(self._skipped_counts_by_offset.values(), Counter[str]())
        return super().get_notes() + self._classifier.format_notes(skipped_counts)

    def iter_frames(self, names: Sequence[str], text_columns: frozenset[str]) -> Iterator[pl.DataFrame]:
        if self._is_fully_sampled:
            yield self._sample
            return
        decimal_separators = {
            name: self.get_schema(name).decimal_separator
            for name in names
            if name not in text_columns and self.get_schema(name).is_plain_numeric
        }
        column_formats = frozenset((name, decimal_separators.get(name)) for name in names)
        self._change_guard.validate_unchanged()
        if self._completed_pass_count > 0:
            self.enable_parse_cache()

        def load_chunk(offset_and_chunk: tuple[int, bytes | CachedChunk]) -> tuple[pl.DataFrame, bool]:
            start_offset, chunk = offset_and_chunk
            if isinstance(chunk, CachedChunk):
                return chunk.load_columns(names), chunk.is_last
            frame, is_last = self._parse_chunk(start_offset, chunk, names, decimal_separators)
            frame = replace_null_tokens(frame, self._options.gaps)
            end_offset = start_offset + len(chunk)
            self._parse_cache.store_chunk(start_offset, end_offset, column_formats, frame, is_last=is_last)
            return frame, is_last

        for frame, is_last in map_in_threads(load_chunk, self._iter_chunks(_CHUNK_BYTES, column_formats)):
            self._change_guard.validate_unchanged()
            yield frame
            if is_last:
                break
        self._completed_pass_count += 1

    def enable_parse_cache(self) -> None:
        if not self._is_fully_sampled:
            self._parse_cache.enable_if_space_permits(self._body.end_offset)

    def _iter_chunks(
        self, min_byte_count: int, column_formats: ColumnFormats | None = None
    ) -> Iterator[tuple[int, bytes | CachedChunk]]:
        """Yield each chunk's start offset with its bytes, or with a cache entry that contains `column_formats`.

        The cache is not used if `column_formats` is None.
        """
        with self._body.path.open("rb") as file:
            file.seek(self._body.start_offset)
            while file.tell() < self._body.end_offset:
                start_offset = file.tell()
                if column_formats is not None:
                    cached_chunk = self._parse_cache.find_chunk(start_offset, column_formats)
                    if cached_chunk is not None:
                        file.seek(cached_chunk.end_offset)
                        yield start_offset, cached_chunk
                        continue
                chunk = read_complete_rows(file, min_byte_count)
                if not chunk:
                    return
                yield start_offset, chunk[: self._body.end_offset - start_offset]

    def _parse_chunk(
        self, start_offset: int, chunk: bytes, names: Sequence[str], decimal_separators: dict[str, str]
    ) -> tuple[pl.DataFrame, bool]:
        """Return a chunk's data rows, and whether another table starts in it.

        `decimal_separators` has an entry for each column that may be parsed directly as Float64.
        """
        if not self._may_contain_subtotals(chunk):
            with suppress(pl.exceptions.PolarsError):
                frame = self._parse_regular_chunk(chunk, names, decimal_separators)
                if frame is not None:
                    return frame, False
        cells, is_last = self._parse_as_strings(start_offset, chunk)
        is_undetermined = self._classifier.are_labeled_totals_sums is None
        if is_undetermined and self._classifier.find_first_labeled_total(cells) is not None:
            self._classifier = replace(self._classifier, are_labeled_totals_sums=self._is_first_total_a_sum)
        return self._filter_data_rows(start_offset, cells, is_last), is_last

    @cached_property
    def _is_first_total_a_sum(self) -> bool:
        """Whether the first row labeled as a total is the sum of all rows above it in a third of the numeric columns.

        This requires a separate scan, and is used only if that row is beyond the sample.
        """
        schemas = {name: self._infer_sample_schema(name) for name in self.names[:_MAX_SUMMED_COLUMN_COUNT]}
        numeric_schemas = {name: schema for name, schema in schemas.items() if schema.dtype == "number"}
        if not numeric_schemas:
            return False
        column_sums = np.zeros(len(numeric_schemas))
        for start_offset, chunk in self._iter_chunks(_CHUNK_BYTES):
            assert isinstance(chunk, bytes)
            cells, _ = self._parse_as_strings(start_offset, chunk)
            values = np.array(  # shape (column_count, row_count)
                [parse_column(cells[name], schema).fill_null(0).to_numpy() for name, schema in numeric_schemas.items()]
            )
            total_index = self._classifier.find_first_labeled_total(cells)
            column_sums += values[:, :total_index].sum(axis=1)
            if total_index is not None:
                match_count = np.count_nonzero(is_close_to_sum(values[:, total_index], column_sums))
                return bool(3 * match_count >= len(numeric_schemas))
        return False

    def _may_contain_subtotals(self, chunk: bytes) -> bool:
        if self._classifier.are_unlabeled_rows_sums:
            return True
        if self._classifier.are_labeled_totals_sums is False:
            return False
        # The search for a single byte is much faster, and usually rules out the substring.
        return any(substring[1:2] in chunk and substring in chunk for substring in TOTAL_LABEL_SUBSTRINGS)

    def _filter_data_rows(self, start_offset: int, cells: pl.DataFrame, is_last: bool) -> pl.DataFrame:
        """Return a chunk's data rows, and record the counts of its skipped rows."""
        frame, skipped_counts = self._classifier.filter_data_rows(cells)
        if is_last:
            skipped_counts[NEXT_TABLE_KEY] = 1
        self._skipped_counts_by_offset[start_offset] = skipped_counts
        return frame

    @cached_property
    def _last_header_cell(self) -> str:
        """The raw name of the last column, or a placeholder line break if there is no header."""
        header_rows = self._body.layout.header_rows
        return header_rows[0][-1] if header_rows else "\n"

    def _find_table_end(self, chunk: bytes) -> int | None:
        """Return the offset in `chunk` of a blank line that separates this table from another, if there is one."""
        separator = self._body.separator
        blank_line_pattern = rb"\n[%b \r]*\n(?![\r\n])" % re.escape(separator).encode()
        for blank_line in re.finditer(blank_line_pattern, chunk):
            following_text = chunk[blank_line.end() : blank_line.end() + _LOOKAHEAD_BYTES].decode(errors="replace")
            rows = [split_line(line, separator) for line in following_text.split("\n")[:LOOKAHEAD_ROW_COUNT]]
            if self._classifier.starts_new_table(rows):
                is_inside_quotes = chunk.count(b'"', 0, blank_line.start()) % 2 == 1
                if not is_inside_quotes:
                    return blank_line.start() + 1
        return None

    def _parse_regular_chunk(
        self, chunk: bytes, names: Sequence[str], decimal_separators: dict[str, str]
    ) -> pl.DataFrame | None:
        """Parse a chunk with explicit dtypes.

        Return None if a line has the wrong number of cells, is blank, or may be a comment or a repeated header.
        """
        separator = self._body.separator
        use_decimal_comma = "," in decimal_separators.values() and separator != "," and b"." not in chunk
        float_columns = {name for name, decimal in decimal_separators.items() if (decimal == ",") == use_decimal_comma}
        last_column_index = len(self.names) - 1
        frame = pl.read_csv(
            chunk,
            has_header=False,
            separator=separator,
            schema={name: pl.Float64 if name in float_columns else pl.String for name in self.names},
            columns=sorted({last_column_index, *map(self.names.index, names)}),
            decimal_comma=use_decimal_comma,
        )
        expected_separator_count = frame.height * (len(self.names) - 1)
        if count_character(chunk, separator) != expected_separator_count:
            return None
        last_column = frame.to_series(-1)
        if last_column.has_nulls() and _has_all_null_row(frame.drop(self.names[0], strict=False)):
            return None
        if last_column.dtype == pl.String and (last_column == self._last_header_cell).any():
            return None
        return _unescape_cells(frame, chunk)

    def _parse_as_strings(self, start_offset: int, chunk: bytes) -> tuple[pl.DataFrame, bool]:
        """Return a chunk's cells as strings, up to the end of the table, and whether another table starts in it."""
        separator = self._body.separator
        table_end = self._find_table_end(chunk)
        chunk = chunk[:table_end]
        placeholder_header = separator.join(f"c{index}" for index in range(len(self.names))).encode() + b"\n"
        try:
            frame = pl.read_csv(placeholder_header + chunk, separator=separator, infer_schema=False)
            frame.columns = self.names
        except pl.exceptions.PolarsError:
            frame = self._parse_with_csv_module(start_offset, chunk)
        if f'{separator} "'.encode() in chunk:  # Polars treats a quote after a space as literal text
            frame = self._parse_with_csv_module(start_offset, chunk)
        return _unescape_cells(frame, chunk), table_end is not None

    @allow_long_cells()
    def _parse_with_csv_module(self, start_offset: int, chunk: bytes) -> pl.DataFrame:
        """Parse a chunk as strings. Short rows are padded with nulls; long rows and unclosed quotes are errors."""
        try:
            lines = decode_lines(chunk)
        except UnicodeError as error:
            raise make_encoding_error(self._source_name) from error
        column_count = len(self.names)
        rows = []
        previous_line_number = 0
        # The appended empty line yields an empty last row, unless an unclosed quote consumes it.
        for row, line_number in split_lines([*lines, ""], self._body.separator):
            if line_number > len(lines) and row:
                problem = "has an unclosed quote. Close or remove it"
                raise self._make_line_error(start_offset, previous_line_number + 1, problem)
            if row and row[0].startswith(("# ", "% ")):
                row = row[:1]
            if any(cell.strip() for cell in row[column_count:]):
                problem = (
                    f"has {len(row)} cells, but the header has {column_count}. Quote any text that contains the "
                    "separator, or specify the separator with separator= in fl.read (--separator)"
                )
                raise self._make_line_error(start_offset, line_number, problem)
            padding = [None] * (column_count - len(row))
            rows.append([cell or None for cell in row[:column_count]] + padding)
            previous_line_number = line_number
        return pl.DataFrame(rows[:-1], schema=dict.fromkeys(self.names, pl.String), orient="row")

    def _make_line_error(self, start_offset: int, line_number: int, problem: str) -> DataError:
        """Create the error for a malformed line. `line_number` is 1-based within the chunk at `start_offset`."""
        preceding_line_count = 0
        with self._body.path.open("rb") as file:
            for offset in range(0, start_offset, BUFFER_BYTES):
                block = file.read(min(BUFFER_BYTES, start_offset - offset))
                preceding_line_count += block.count(b"\n")
        return DataError(f"Line {preceding_line_count + line_number:,} of {self._source_name} {problem}.")


def _unescape_cells(frame: pl.DataFrame, chunk: bytes) -> pl.DataFrame:
    return pl.DataFrame([unescape_formulas(column) for column in frame]) if b"'" in chunk else frame


def _has_all_null_row(frame: pl.DataFrame) -> bool:
    if frame.width == 0 or not all(column.has_nulls() for column in frame):
        return False
    return frame.select(pl.all_horizontal(pl.all().is_null())).to_series().any()
