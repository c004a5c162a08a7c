"""Detect the separator of delimited text, and split lines that the Polars CSV parser rejects."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from fitline.data.tokens import NULL_TOKENS, UNIT_PATTERN
from fitline.io.layout import COMMENT_PREFIXES, is_number_or_date, is_text_cell
from fitline.process_state import SharedOverride

WHITESPACE_SEPARATOR = " "  # any run of spaces and tabs
# The first candidate wins a tie. The comma is last because it is also a decimal and thousands separator.
_CANDIDATE_SEPARATORS = "\t;|,"
_SINGLE_COLUMN_SEPARATOR = "\x1f"  # the ASCII unit separator, which does not occur in ordinary text
_SAMPLE_LINE_COUNT = 200
_DELIMITER_CHECK_LINE_COUNT = 5
_MAX_CELL_LENGTH = 1 << 24

_OVERFLOW_MARKER_REGEX = re.compile(r"\*{4,}")  # what Fortran prints for a number that is wider than its field
# One value that contains a separator: a number with a decimal comma, a currency sign or a unit, or a date and time.
_SINGLE_VALUE_REGEX = re.compile(
    rf"[-+]?\d+(,\d+)?|[-+]?[$€£]?[\d.,]+ ?({UNIT_PATTERN}|[%€])|[$€£] ?[\d.,]+|\d+[-/.]\d+[-/.]\d+ \d+:[\d:.]+"
)


@contextmanager
def _raise_cell_length_limit() -> Iterator[None]:
    previous_limit = csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL_LENGTH))
    try:
        yield
    finally:
        csv.field_size_limit(previous_limit)


allow_long_cells = SharedOverride(_raise_cell_length_limit).apply  # the csv module's limit is process-wide


def decode_lines(data: bytes) -> list[str]:
    """Decode UTF-8 bytes into lines that retain their line endings."""
    return list(io.StringIO(data.decode(), newline="\n"))


def split_lines(lines: Iterable[str], separator: str) -> Iterator[tuple[list[str], int]]:
    """Yield each row's cells with the 1-based number of its last line. A quoted cell may span several lines."""
    if separator == WHITESPACE_SEPARATOR:
        lines = map(_normalize_whitespace, _separate_overflow_markers(lines))
    reader = csv.reader(map(_sanitize_line, lines), delimiter=separator, skipinitialspace=True)
    return ((row, reader.line_num) for row in reader)


def split_line(line: str, separator: str) -> list[str]:
    """Split one line into cells, independently of quotes on adjacent lines."""
    cells, _ = next(split_lines([line], separator))
    return cells


def _separate_overflow_markers(lines: Iterable[str]) -> Iterator[str]:
    """Insert spaces around the asterisks that fill a fixed-width field, at the field ends of the last regular line."""
    regular_line = ""
    for line in lines:
        if not _OVERFLOW_MARKER_REGEX.search(line) or not any(map(str.isdigit, line)):
            regular_line = line if line.strip() else regular_line
            yield line
            continue
        field_ends = [field.end() for field in re.finditer(r"\S+", regular_line)]
        for marker in reversed(list(_OVERFLOW_MARKER_REGEX.finditer(line))):
            field_count = max(1, sum(marker.start() < end <= marker.end() for end in field_ends))
            line = f"{line[: marker.start()]}{' ***' * field_count} {line[marker.end() :]}"
        yield line


def _normalize_whitespace(line: str) -> str:
    """Replace tabs with spaces, strip the line, and attach a comment's prefix to the first cell as "#"."""
    if line.startswith(COMMENT_PREFIXES):
        line = "#" + line[1:].lstrip()
    return line.replace("\t", " ").strip()


def _sanitize_line(line: str) -> str:
    """Remove a comment's unbalanced quotes, which would consume the next lines, and CRs, which would end the row."""
    if line.startswith(COMMENT_PREFIXES) and line.count('"') % 2 == 1:
        line = line.replace('"', "")
    return line.replace("\r", "")


def detect_separator(lines: Sequence[str]) -> str:
    """Return the separator that splits the most lines into the same number of cells."""
    content_lines = [line for line in lines if line.strip() and not line.startswith(COMMENT_PREFIXES)]
    sample = (content_lines or lines)[:_SAMPLE_LINE_COUNT]
    if _is_single_column(sample) and (not content_lines or lines[lines.index(sample[0]) + 1].strip()):
        return _SINGLE_COLUMN_SEPARATOR
    scores = {separator: _score_separator(sample, separator) for separator in _CANDIDATE_SEPARATORS}
    best_separator = max(scores, key=scores.__getitem__)
    if _score_separator(sample, WHITESPACE_SEPARATOR) > scores[best_separator]:
        last_rows = split_lines(sample[-_DELIMITER_CHECK_LINE_COUNT:], WHITESPACE_SEPARATOR)
        if not any(_contains_separator(cell) for row, _ in last_rows for cell in row):
            return WHITESPACE_SEPARATOR
    return best_separator if scores[best_separator] else _SINGLE_COLUMN_SEPARATOR


def _is_single_column(lines: Sequence[str]) -> bool:
    """Return whether the first line is one name and every other line is one value, such as 2.5 kg or 1,5."""
    cells = [line.strip() for line in lines]
    if (
        len(cells) < 2
        or not is_text_cell(cells[0])
        or any(separator in cells[0] for separator in _CANDIDATE_SEPARATORS)
    ):
        return False
    if len(cells[0].split()) == len(cells[1].split()) > 1:  # such as "value unit" above "2.5 kg"
        return False
    return all(_SINGLE_VALUE_REGEX.fullmatch(cell) or cell.lower() in NULL_TOKENS for cell in cells[1:])


def _score_separator(lines: Sequence[str], separator: str) -> int:
    """Count the rows that have the most frequent cell count.

    If that cell count is at most 1, the score is instead the excess of multi-cell rows over the other rows (0 for
    whitespace).
    """
    is_whitespace = separator == WHITESPACE_SEPARATOR
    if not any(separator in line or (is_whitespace and "\t" in line) for line in lines):
        return 0
    cell_counts = [len(row) for row, _ in split_lines(lines, separator)]
    modal_cell_count, frequency = Counter(reversed(cell_counts)).most_common(1)[0]
    if modal_cell_count > 1:
        return frequency
    if is_whitespace:
        return 0
    multi_cell_row_count = sum(cell_count > 1 for cell_count in cell_counts)
    return max(0, 2 * multi_cell_row_count - len(cell_counts))


def _contains_separator(cell: str) -> bool:
    """Return whether a whitespace-separated cell appears to contain another separator."""
    if cell.endswith(","):
        return True
    has_candidate = any(separator in cell for separator in ",;|")
    return has_candidate and not is_number_or_date(cell) and " " not in cell
