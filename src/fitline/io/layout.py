"""Infer the layout of a table in a text file or worksheet: its preamble, header, first data row and footer.

A "value" in this module is a cell that looks like a number or a date. A "text" cell is neither a value nor missing.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, takewhile
from statistics import median_low
from typing import Literal

import polars as pl

from fitline.data.polars_workarounds import validate_column_names
from fitline.data.text_parsing import parse_with_decimal_separator, strip_number_affixes
from fitline.data.tokens import NULL_TOKENS, STATUS_FLAG_PATTERN, UNIT_PATTERN
from fitline.errors import format_count

Row = Sequence[str]

COMMENT_PREFIXES = ("#", "%")

_NUMBER_PATTERN = r"[-+−－(]?\s*(?:[A-Z]{0,2}[$€£¥₹])?\s*[-+]?[.,]?\d[-+\d.,．，'’:/\seETZ]*[%€$£]?\)?"
_VALUE_REGEX = re.compile(rf"{_NUMBER_PATTERN}{STATUS_FLAG_PATTERN}?|(?i:[-+]?inf)")
_UNITS_CELL_REGEX = re.compile(
    rf"{UNIT_PATTERN}|[(\[].*[)\]]|[%$€£#]|[A-Z]{{3}}|\d+[sdn]|(?i:units?|percent|count|text|[ymdhs]{{2,4}}\W.*)"
)
_YEAR_REGEX = re.compile(r"(18|19|20)\d\d")
_FOOTNOTE_REGEX = re.compile(
    r"(?i)#(?!n/?a\b)|%|[*©†]+\s*\w|(data )?(sources?|notes?)\b|\(?\d+ (rows?|records?)\b|\x1a"
)
_SUMMARY_LABEL_REGEX = re.compile(r"(?i)((grand |sub)?totals?|sum|summe|gesamt|average|mean)\s*:?")
_POSSIBLE_TOTAL_LABEL_REGEX = re.compile(r"(?i)^$|\b(totals?|sum|all|overall|summe|gesamt)\b")

_BODY_SAMPLE_ROW_COUNT = 60  # rows used to decide which columns hold values
_MIN_TABLE_ROW_COUNT = 3  # consecutive data rows required before a blank row can end a table
_MAX_NUMERIC_NAME_LENGTH = 4
_MIN_HEADER_YEAR = 1800
_MAX_HEADER_YEAR = 2100

_LABEL_LOOKBACK_ROW_COUNT = 60  # a summary label that recurs within this many preceding rows is data
_BLANK_LOOKBACK_ROW_COUNT = 5  # a blank row within this many preceding rows separates a row from the table
_MIN_SUM_COLUMN_LENGTH = 5
_SUM_RELATIVE_TOLERANCE = 1e-3
_MIN_PARTIAL_SUM_LENGTH = 60
_MIN_PARTIAL_SUM_TO_MAX_RATIO = 10


@dataclass(frozen=True)
class Layout:
    """The position and columns of a table.

    Attributes:
        column_names: Unique, nonempty column names.
        first_data_row_index: Index of the first row below the preamble and the header.
        value_column_indices: Indices of the columns that hold numbers or dates.
        notes: Messages that describe what was skipped or assumed.
        header_rows: The raw header: the row of names, followed by any rows of units.
        titles: The nonblank lines above the header, each with its cells concatenated.
        upper_header_rows: The rows of several cells directly above the names, which may be repeated with them.
    """

    column_names: tuple[str, ...]
    first_data_row_index: int
    value_column_indices: frozenset[int]
    notes: tuple[str, ...]
    header_rows: tuple[Row, ...] = ()
    titles: frozenset[str] = frozenset()
    upper_header_rows: tuple[Row, ...] = ()


@dataclass(frozen=True)
class _BodySample:
    """Rows that are presumed to be data. Each has `column_count` cells."""

    rows: Sequence[Row]
    column_count: int
    value_column_indices: frozenset[int]

    def compute_median_nonblank_count(self) -> int:
        """Compute the median number of nonblank cells in a row."""
        return median_low(map(count_nonblank_cells, self.rows))


def is_number_or_date(cell: str) -> bool:
    """Return whether a cell looks like a number or a date."""
    return bool(_VALUE_REGEX.fullmatch(cell.strip()))


def is_text_cell(cell: str) -> bool:
    """Return whether a cell is not a number, a date or a null token."""
    return cell.strip().lower() not in NULL_TOKENS and not is_number_or_date(cell)


def count_nonblank_cells(row: Row) -> int:
    """Count the cells that contain a character other than whitespace."""
    return sum(map(bool, map(str.strip, row)))


def select_cells(row: Row, column_indices: frozenset[int]) -> list[str]:
    """Return the cells at `column_indices`, in no specified order. Indices beyond the end of the row are ignored."""
    return [row[index] for index in column_indices if index < len(row)]


def _is_comment(row: Row) -> bool:
    return bool(row) and row[0].lstrip().startswith(COMMENT_PREFIXES) and is_text_cell(row[0])


def _has_values(row: Row) -> bool:
    return any(map(is_number_or_date, row))


def infer_layout(rows: Sequence[Row], header: bool | None) -> Layout:
    """Infer a table's layout from the first rows of its file. If `header` is None, its presence is inferred too."""
    body = _sample_body(rows)
    data_index = _find_first_data_row(rows, body)
    header_index = None if header is False else _find_header_row(rows, data_index, body)
    if header_index is None and header:
        header_index = data_index
    if header_index is not None:
        return _build_layout_with_header(rows, header_index, data_index, body)

    notes = _format_skipped_rows(rows[:data_index], "above")
    if header is None:
        notes += ("The file has no header row, so its columns are named x1, x2, ….",)
    column_names = _make_names_unique([""] * body.column_count, default_prefix="x")
    return Layout(column_names, data_index, body.value_column_indices, notes)


def _sample_body(rows: Sequence[Row]) -> _BodySample:
    """Select the last rows of the first table that have the most frequent cell count."""
    first_table = rows if all(map(any, rows)) else _truncate_after_first_table(rows)
    # A block of rows without a header is a preamble rather than the table.
    has_header = any(count_nonblank_cells(row) > 1 and not _has_values(row) for row in first_table)
    nonblank_rows = list(filter(count_nonblank_cells, first_table if has_header else rows))
    candidates = [row for row in nonblank_rows if not _is_comment(row)] or nonblank_rows
    candidates = candidates[-_BODY_SAMPLE_ROW_COUNT:]
    column_count = Counter(map(len, reversed(candidates))).most_common(1)[0][0]
    body_rows = [row for row in candidates if len(row) == column_count]
    if len(body_rows) > 1:
        body_rows = body_rows[1:]  # the first row may be the header
    value_column_indices = frozenset(
        index for index in range(column_count) if _is_value_column([row[index] for row in body_rows])
    )
    return _BodySample(body_rows, column_count, value_column_indices)


def _build_layout_with_header(rows: Sequence[Row], header_index: int, data_index: int, body: _BodySample) -> Layout:
    """Extend the header at `header_index` up to the row of names and down through any rows of units."""
    names_index = header_index
    while names_index > 0 and _is_units_row(rows[names_index], rows[names_index - 1]):
        names_index -= 1
    header_stop = header_index + 1
    while header_stop < min(len(rows), data_index) and _is_units_row(rows[header_stop], rows[names_index]):
        header_stop += 1

    preamble = rows[:names_index]
    notes = _format_skipped_rows(preamble, "above")
    if header_stop - names_index > 1:
        notes += (f"Skipped the row of units below the header (line {header_stop}).",)
    return Layout(
        column_names=_parse_column_names(rows[names_index], body),
        first_data_row_index=header_stop,
        value_column_indices=body.value_column_indices,
        notes=notes,
        header_rows=tuple(rows[names_index:header_stop]),
        titles=frozenset("".join(row).strip() for row in preamble if count_nonblank_cells(row)),
        upper_header_rows=tuple(takewhile(lambda row: count_nonblank_cells(row) > 1, reversed(preamble))),
    )


def _is_units_row(row: Row, names_row: Row) -> bool:
    """Return whether `row` gives the units of the columns that `names_row` names.

    `names_row` must be all text and about as full as `row`. Then `row` qualifies if at least half of its text cells
    are units, or if it has duplicates and `names_row` has none.
    """
    cells = [cell.strip() for cell in row if is_text_cell(cell)]
    names = [cell.strip() for cell in names_row if is_text_cell(cell)]
    min_name_count = max(2, count_nonblank_cells(row) - 1, count_nonblank_cells(names_row))
    if not cells or len(names) < min_name_count or _is_comment(names_row) or _has_values(row):
        return False
    unit_count = sum(bool(_UNITS_CELL_REGEX.fullmatch(cell)) for cell in cells)
    if 2 * unit_count >= len(cells):
        return True
    return len(set(cells)) < len(cells) and len(set(names)) == len(names)


def _truncate_after_first_table(rows: Sequence[Row]) -> Sequence[Row]:
    """Return the rows before the first blank row that follows data rows and precedes a row without values."""
    consecutive_data_rows = 0
    for index, (row, next_row) in enumerate(pairwise(rows)):
        nonblank_count = count_nonblank_cells(row)
        ends_data = nonblank_count == 0 and consecutive_data_rows >= _MIN_TABLE_ROW_COUNT
        if ends_data and count_nonblank_cells(next_row) and not _has_values(next_row):
            return rows[:index]
        if nonblank_count > 1 and 2 * sum(map(is_number_or_date, row)) >= nonblank_count and not _is_comment(row):
            consecutive_data_rows += 1
        else:
            consecutive_data_rows = 0
    return rows


def _is_value_column(cells: Sequence[str]) -> bool:
    """Return whether a column has at least one value, and at least as many values as text cells."""
    if cells and all(map(is_number_or_date, cells[: len(cells) // 2 + 1])):
        return True  # fast path: a majority is already established
    return sum(map(is_number_or_date, cells)) >= max(1, sum(map(is_text_cell, cells)))


def _find_first_data_row(rows: Sequence[Row], body: _BodySample) -> int:
    """Return the index of the first row that resembles the body, or `len(rows)` if none does.

    If the table has no value columns, only the number of nonblank cells is compared.
    """
    has_value_columns = bool(body.value_column_indices)
    min_nonblank_count = body.compute_median_nonblank_count()
    if not has_value_columns and min_nonblank_count > 2:
        min_nonblank_count -= 1
    for index, row in enumerate(rows):
        if has_value_columns:
            cells = select_cells(row, body.value_column_indices)
            is_data = _has_values(cells) and not any(map(is_text_cell, cells))
        else:
            is_data = not _is_comment(row)
        if is_data and count_nonblank_cells(row) >= min_nonblank_count:
            return index
    return len(rows)


def _find_header_row(rows: Sequence[Row], data_index: int, body: _BodySample) -> int | None:
    """Return the index of the header, or None. `data_index` is the index of the first row that resembles the body."""
    if data_index < len(rows) and not body.value_column_indices:
        return data_index
    numeric_header_index = _find_numeric_header_row(rows, data_index, body)
    if numeric_header_index is not None:
        return numeric_header_index

    nonblank_indices = [index for index in range(data_index) if count_nonblank_cells(rows[index])]

    def is_candidate(index: int) -> bool:
        row = rows[index]
        # A comment can be the header only if it directly precedes the data and names every column.
        if _is_comment(row) and (index != nonblank_indices[-1] or len(row) != body.column_count):
            return False
        return _can_be_header(row, body) and not _is_preamble_line(row, rows[index + 1 : data_index])

    def compute_sort_key(index: int) -> tuple[int, ...]:
        row = rows[index]
        is_mostly_names = not _is_mostly_data(row, body.value_column_indices)
        named_column_count = min(count_nonblank_cells(row), body.column_count)
        has_matching_length = len(row) == body.column_count
        return is_mostly_names, named_column_count, has_matching_length, index

    return max(filter(is_candidate, nonblank_indices), key=compute_sort_key, default=None)


def _is_preamble_line(row: Row, rows_before_data: Sequence[Row]) -> bool:
    """Return whether `row` belongs to a paragraph of text that a blank line and more text separate from the data."""
    is_nonblank = [bool(count_nonblank_cells(other_row)) for other_row in rows_before_data]
    if all(is_nonblank):
        return False
    paragraph_rest = rows_before_data[: is_nonblank.index(False)]
    later_line_count = sum(is_nonblank[len(paragraph_rest) :])
    has_text_after = any(not _is_units_row(other_row, row) for other_row in paragraph_rest)
    return later_line_count > 0 and (has_text_after or later_line_count > 1 or _has_values(row))


def _find_numeric_header_row(rows: Sequence[Row], data_index: int, body: _BodySample) -> int | None:
    """Return `data_index` or the index before it, if that row names the columns with numbers."""
    candidate_indices = [data_index]
    if data_index > 0 and 1 < len(body.value_column_indices) <= count_nonblank_cells(rows[data_index - 1]):
        candidate_indices.append(data_index - 1)
    for index in candidate_indices:
        names_above = set(filter(is_text_cell, rows[index - 1])) if index > 0 else set()
        has_text_header_above = body.column_count > 1 and len(names_above) == body.column_count
        if index < len(rows) and not has_text_header_above and _is_numeric_header(rows[index], body):
            return index
    return None


def _can_be_header(row: Row, body: _BodySample) -> bool:
    """Return whether the row has text above a value column, and too many cells to be a title."""
    # The cells of a short row may not be aligned with the columns.
    cells = row if len(row) < body.column_count else select_cells(row, body.value_column_indices)
    if not any(map(is_text_cell, cells)):
        return False
    if 2 * count_nonblank_cells(row) > body.compute_median_nonblank_count():
        return True
    return len(row) == body.column_count and bool(row[-1].strip())


def _is_mostly_data(row: Row, value_column_indices: frozenset[int]) -> bool:
    """Return whether the row is data with some unparseable tokens. Two or more years count as column names."""
    cells = [cell.strip() for cell in select_cells(row, value_column_indices)]
    values = list(filter(is_number_or_date, cells))
    are_years = len(values) > 1 and all(map(_YEAR_REGEX.fullmatch, values))
    return len(values) >= max(1, sum(map(is_text_cell, cells))) and not are_years


def _is_numeric_header(row: Row, body: _BodySample) -> bool:
    """Return whether the row is a sequence of years above other values, or 0, 1, 2, ... above non-integers."""
    cells = [row[index].strip() for index in sorted(body.value_column_indices) if index < len(row)]
    cells = [cell for cell in cells if cell]
    if not cells or not all(cell.isdecimal() and len(cell) <= _MAX_NUMERIC_NAME_LENGTH for cell in cells):
        return False
    other_rows = [body_row for body_row in body.rows if body_row is not row]
    body_cells = [body_row[index].strip() for body_row in other_rows for index in body.value_column_indices]
    if _is_year_sequence(cells):
        year_count = sum(bool(_YEAR_REGEX.fullmatch(cell)) for cell in body_cells)
        return 2 * year_count < len(body_cells)
    is_index_sequence = len(cells) > 1 and cells == [str(index) for index in range(len(cells))]
    return is_index_sequence and 2 * sum(cell.isdecimal() for cell in body_cells) < len(body_cells)


def _is_year_sequence(cells: list[str]) -> bool:
    """Return whether digit strings form a monotonic sequence of years, possibly repeated under several headings."""
    if not all(_MIN_HEADER_YEAR <= int(cell) <= _MAX_HEADER_YEAR for cell in cells):
        return False
    years = list(dict.fromkeys(cells))
    if len(years) == 1:
        return len(cells) == 1
    is_monotonic = years in (sorted(years), sorted(years, reverse=True))
    return is_monotonic and cells == years * (len(cells) // len(years))


def _parse_column_names(header_row: Row, body: _BodySample) -> tuple[str, ...]:
    """Return unique names from the header, with names added for R's row names and for trailing blank columns."""
    names = [" ".join(name.strip().splitlines()) for name in header_row]
    if _is_comment(header_row) and names[0].startswith("#") and not re.match(r"#\s*$|# of ", names[0]):
        names[0] = names[0].lstrip("# ")
    if len(names) == body.column_count - 1 and _has_row_names(body):
        names.insert(0, "")
    while len(names) < body.column_count and not any(row[len(names)].strip() for row in body.rows):
        names.append("")
    return _make_names_unique(names, default_prefix="column_")


def _has_row_names(body: _BodySample) -> bool:
    """Return whether the first column holds row names or increasing row numbers, which R writes without a header."""
    if not any(row[-1].strip() for row in body.rows):
        return False
    first_cells = [row[0].strip() for row in body.rows]
    if all(cell.isdecimal() for cell in first_cells):
        return body.column_count > 2 and all(int(earlier) < int(later) for earlier, later in pairwise(first_cells))
    return len(set(first_cells)) == len(first_cells) and not _has_values(first_cells)


def _make_names_unique(names: Row, default_prefix: str) -> tuple[str, ...]:
    validate_column_names(name.strip() for name in names)
    """Name blank columns `default_prefix` plus their 1-based position, and suffix duplicates with _1, _2, ...

    The first duplicate is renamed too, so that a reference to the ambiguous name is an error.
    """
    total_counts = Counter(names)
    running_counts: Counter[str] = Counter()
    unique_names: dict[str, None] = {}  # an ordered set
    for position, name in enumerate(names, 1):
        running_counts[name] += 1
        if not name:
            candidate = f"{default_prefix}{position}"
        elif total_counts[name] > 1:
            candidate = f"{name}_{running_counts[name]}"
        else:
            candidate = name
        while candidate in unique_names or (candidate != name and candidate in total_counts):
            candidate += "_"
        unique_names[candidate] = None
    return tuple(unique_names)


def _format_skipped_rows(rows: Sequence[Row], position: Literal["above", "below"]) -> tuple[str, ...]:
    """Return one note about the nonblank rows above or below the table, or no note if there are none.

    The note gives line numbers and never the text, because notes are saved in model files and reports.
    """
    line_numbers = [number for number, row in enumerate(rows, 1) if count_nonblank_cells(row)]
    if not line_numbers:
        return ()
    first, last = line_numbers[0], line_numbers[-1]
    span = f"line {first}" if first == last else f"lines {first} to {last}"
    origin = "" if position == "above" else " after the last data row"
    return (f"Skipped {format_count(len(line_numbers), 'line')} {position} the table ({span}{origin}).",)


def find_footer(rows: Sequence[Row], layout: Layout, *, is_whole_table: bool) -> tuple[int, tuple[str, ...]]:
    """Return the number of trailing rows that are blank, footnotes or totals, and notes about the nonblank ones.

    `is_whole_table` is whether `rows` start at the first data row.
    """
    footer_start = len(rows)
    while footer_start > 0 and _is_footer_row(rows[footer_start - 1], rows[: footer_start - 1], layout, is_whole_table):
        footer_start -= 1
    return len(rows) - footer_start, _format_skipped_rows(rows[footer_start:], "below")


def _is_footer_row(row: Row, rows_above: Sequence[Row], layout: Layout, is_whole_table: bool) -> bool:
    if not count_nonblank_cells(row):
        return True
    label = next(cell.strip() for cell in row if cell.strip())
    if _SUMMARY_LABEL_REGEX.fullmatch(label):
        recent_rows = rows_above[-_LABEL_LOOKBACK_ROW_COUNT:]
        is_recurring = any(label in recent_row for recent_row in recent_rows if recent_row is not rows_above[-1])
        return not is_recurring and _is_summary_row(row, label, rows_above, layout, is_whole_table)
    follows_blank_row = not all(map(count_nonblank_cells, rows_above[-_BLANK_LOOKBACK_ROW_COUNT:]))
    if _is_footnote(row, label, follows_blank_row, layout):
        return True
    may_be_total = follows_blank_row or bool(_POSSIBLE_TOTAL_LABEL_REGEX.search(row[0].strip()))
    return may_be_total and _is_total_row(row, rows_above, layout)


def _is_summary_row(row: Row, label: str, rows_above: Sequence[Row], layout: Layout, is_whole_table: bool) -> bool:
    """Return whether a row with a label such as "Total" or "Mean" summarizes the table, and is not a row of data.

    A total that cannot be verified from the end of a long table is left to `RowClassifier`, which sums all rows.
    """
    value_cells = select_cells(row, layout.value_column_indices)
    if not _has_values(value_cells) or any(map(is_text_cell, value_cells)):
        return True
    data_rows = [other for other in rows_above if other and not _SUMMARY_LABEL_REGEX.search(other[0])]
    for columns in _parse_value_columns(row, data_rows, layout):
        if any(_ends_with_sum(values, min_length=2) or _ends_with_mean(values) for values in columns):
            return True
    return not is_whole_table and "total" not in label.lower()


def _is_footnote(row: Row, label: str, follows_blank_row: bool, layout: Layout) -> bool:
    """Return whether a trailing row is free text. `label` is its first nonblank cell."""
    has_values = _has_values(select_cells(row, layout.value_column_indices))
    is_short = len(row) < len(layout.column_names)
    if _FOOTNOTE_REGEX.match(label) and (is_short or not has_values):
        return True
    value_cells = select_cells(row, layout.value_column_indices)
    if (
        not has_values
        and count_nonblank_cells(row) > 1
        and any(" " in cell.strip() for cell in filter(is_text_cell, value_cells))
    ):
        return True  # a sentence that is spread over several columns
    if not is_text_cell(row[0]) or len(layout.column_names) == 1:
        return False
    if is_short and follows_blank_row:
        return True
    is_single_text_cell = not has_values and count_nonblank_cells(row) == 1
    return is_single_text_cell and (is_short or follows_blank_row or 0 in layout.value_column_indices)


def _is_total_row(row: Row, rows_above: Sequence[Row], layout: Layout) -> bool:
    """Return whether most of the row's values are the sums of their columns, under either decimal separator."""
    is_sum = [any(map(_ends_with_sum, columns)) for columns in _parse_value_columns(row, rows_above, layout)]
    return 2 * sum(is_sum) > len(is_sum)


def _parse_value_columns(row: Row, rows_above: Sequence[Row], layout: Layout) -> Iterator[list[pl.Series]]:
    """Yield each column in which `row` has a value, down to that value, parsed with each decimal separator."""
    for index in layout.value_column_indices:
        if index < len(row) and is_number_or_date(row[index]):
            cells = pl.Series([table_row[index] for table_row in (*rows_above, row) if index < len(table_row)])
            numeric_text = strip_number_affixes(cells)
            yield [parse_with_decimal_separator(numeric_text, separator).drop_nulls() for separator in ".,"]


def _ends_with_mean(values: pl.Series) -> bool:
    """Return whether the last value is the mean of the others, rounded to its own decimals but not to an integer."""
    if len(values) < 3:
        return False
    last_value = float(values[-1])
    decimal_count = max(1, len(repr(last_value).partition(".")[2]))
    tolerance = max(10.0**-decimal_count / 2, _SUM_RELATIVE_TOLERANCE * abs(last_value))
    return bool(abs(values[:-1].to_numpy().mean() - last_value) <= tolerance)


def _ends_with_sum(values: pl.Series, min_length: int = _MIN_SUM_COLUMN_LENGTH) -> bool:
    """Return whether the last value is the sum of its column.

    Only the end of a long column is available. There it suffices that the last value is at least the sum of the
    available values, provided that they are nonnegative and that no single one dominates their sum.
    """
    if len(values) < min_length or not values[-1]:
        return False
    last_value = float(values[-1])
    addends = values[:-1].to_numpy()
    total = addends.sum()
    if abs(last_value - total) <= _SUM_RELATIVE_TOLERANCE * abs(last_value):
        return True
    if len(addends) < _MIN_PARTIAL_SUM_LENGTH:
        return False
    return bool(last_value >= total > _MIN_PARTIAL_SUM_TO_MAX_RATIO * addends.max() and addends.min() >= 0)
