"""Locate the data rows of a delimited text file, and read them in chunks that end on row boundaries."""

import codecs
import csv
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import BinaryIO

import numpy as np

from fitline.io.decoding import BUFFER_BYTES
from fitline.io.layout import COMMENT_PREFIXES, Layout, find_footer, infer_layout
from fitline.io.options import ReadOptions
from fitline.io.row_classification import LOOKAHEAD_ROW_COUNT
from fitline.io.splitting import (
    WHITESPACE_SEPARATOR,
    allow_long_cells,
    decode_lines,
    detect_separator,
    split_line,
    split_lines,
)
from fitline.output import TempDirectory

_HEAD_BYTES = BUFFER_BYTES // 4
_TAIL_BYTES = BUFFER_BYTES // 16
_LAYOUT_ROW_COUNT = 300  # rows used to infer the layout, excluding comments
_BOUNDARY_SEARCH_LINE_COUNT = 4 * LOOKAHEAD_ROW_COUNT
_MAX_QUOTED_CELL_LINE_COUNT = 10_000


@dataclass(frozen=True)
class DelimitedBody:
    """The byte range [start_offset, end_offset) of a file that lies between the table's header and its footer."""

    path: Path
    separator: str
    layout: Layout
    start_offset: int
    end_offset: int
    notes: tuple[str, ...]


@allow_long_cells()
def locate_body(path: Path, options: ReadOptions, temp_directory: TempDirectory) -> DelimitedBody:
    """Infer the separator, header and footer of a UTF-8 file. Whitespace-separated text is first converted to CSV."""
    with path.open("rb") as file:
        has_bom = file.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8
    start_offset = len(codecs.BOM_UTF8) if has_bom else 0
    lines = _read_head_lines(path, start_offset)
    separator = options.separator or detect_separator(lines)
    if separator == WHITESPACE_SEPARATOR:
        path = _convert_whitespace_to_csv(path, temp_directory)
        separator = ","
        start_offset = 0
        lines = _read_head_lines(path, start_offset)

    comment_count = sum(line.startswith(COMMENT_PREFIXES) for line in lines)
    numbered_rows = list(islice(split_lines(lines, separator), _LAYOUT_ROW_COUNT + comment_count))
    layout = infer_layout([row for row, _ in numbered_rows], options.header)
    if layout.first_data_row_index > 0:
        _, skipped_line_count = numbered_rows[layout.first_data_row_index - 1]
        start_offset += _count_utf8_bytes(lines[:skipped_line_count])
    end_offset, footer_notes = _locate_footer(path, start_offset, separator, layout)
    return DelimitedBody(path, separator, layout, start_offset, end_offset, (*layout.notes, *footer_notes))


def _read_head_lines(path: Path, start_offset: int) -> list[str]:
    with path.open("rb") as file:
        file.seek(start_offset)
        return decode_lines(file.read(_HEAD_BYTES) + file.readline())


def _locate_footer(path: Path, start_offset: int, separator: str, layout: Layout) -> tuple[int, tuple[str, ...]]:
    """Return the byte offset of the footer (the file size if there is none), and notes about it."""
    file_size = path.stat().st_size
    with path.open("rb") as file:
        file.seek(max(start_offset, file_size - _TAIL_BYTES))
        is_whole_table = file.tell() == start_offset
        if not is_whole_table:
            file.readline()  # discard a partial line
        lines = decode_lines(file.read())
    rows = [split_line(line, separator) for line in lines]
    footer_line_count, notes = find_footer(rows, layout, is_whole_table=is_whole_table)
    footer_lines = lines[len(lines) - footer_line_count :]
    if any(line.count('"') % 2 == 1 for line in footer_lines):  # the end of a multiline quoted cell, not a footer
        return file_size, ()
    return file_size - _count_utf8_bytes(footer_lines), notes


def _count_utf8_bytes(lines: Sequence[str]) -> int:
    return sum(len(line.encode()) for line in lines)


def _convert_whitespace_to_csv(path: Path, temp_directory: TempDirectory) -> Path:
    """Write a comma-separated copy of whitespace-separated text, and return its path."""
    with (
        temp_directory.reserve_path() as copy_path,
        path.open(encoding="utf-8-sig") as source,
        copy_path.open("w", encoding="utf-8", newline="") as target,
    ):
        rows = (row for row, _ in split_lines(source, WHITESPACE_SEPARATOR))
        csv.writer(target, lineterminator="\n").writerows(rows)
    return copy_path


def count_character(chunk: bytes, character: str) -> int:
    """Count the occurrences of an ASCII character."""
    return int(np.count_nonzero(np.frombuffer(chunk, np.uint8) == ord(character)))


def read_complete_rows(file: BinaryIO, min_byte_count: int) -> bytes:
    """Read `min_byte_count` bytes and continue to a row boundary, even if a quoted cell spans several lines."""
    start_offset = file.tell()
    file.seek(start_offset + min_byte_count)
    byte_count = min_byte_count + _measure_distance_to_boundary(file)
    # Read the chunk in one call, because concatenating two reads would copy both.
    file.seek(start_offset)
    chunk = file.read(byte_count)

    is_inside_quotes = b'"' in chunk and count_character(chunk, '"') % 2 == 1
    extra_lines: list[bytes] = []
    while is_inside_quotes and len(extra_lines) < _MAX_QUOTED_CELL_LINE_COUNT:
        line = file.readline()
        if not line:
            break
        extra_lines.append(line)
        is_inside_quotes = line.count(b'"') % 2 == 0
    return b"".join([chunk, *extra_lines]) if extra_lines else chunk


def _measure_distance_to_boundary(file: BinaryIO) -> int:
    """Return the number of bytes from the file position to a line end that is not near a blank line.

    A blank line may start another table, which can be detected only if the lines after it are in the same chunk.
    """
    lines = [file.readline() for _ in range(_BOUNDARY_SEARCH_LINE_COUNT)]
    is_blank = [bool(line) and not line.strip(b",;|\t \r\n") for line in lines]
    for line_count in range(LOOKAHEAD_ROW_COUNT + 1, len(lines)):
        if not any(is_blank[line_count - LOOKAHEAD_ROW_COUNT : line_count + 1]):
            return sum(map(len, lines[:line_count]))
    return sum(map(len, lines))
