"""Classify the rows within a table as data, blank rows, comments, headings, repeated headers or subtotals.

The readers of text files and workbooks share this module. It operates on one chunk of string cells at a time.
"""

import operator
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
import polars as pl

from fitline.arrays import Floats, Ints, Mask
from fitline.data.text_parsing import is_null_token, parse_with_decimal_separator, strip_number_affixes
from fitline.errors import format_count, format_phrase_list
from fitline.io.layout import COMMENT_PREFIXES, Layout, Row, count_nonblank_cells, is_text_cell, select_cells

TOTAL_LABEL_SUBSTRINGS = (b"otal", b"OTAL", b"umme", b"esamt")  # a chunk with none of these has no labeled subtotal
LOOKAHEAD_ROW_COUNT = 6  # a second table's header must be within this many rows after a blank row
NEXT_TABLE_KEY = "next table"  # present in the skipped-row counts if another table follows the first

_SUBTOTAL_PATTERN = r"(?i)^\s*(sub[- ]?total|zwischensumme)\b|\bsub[- ]?total\s*:?\s*$"
_TOTAL_PATTERN = r"(?i)\b(totals?|summe|gesamt|insgesamt)\b"
_ANY_TOTAL_PATTERN = f"{_SUBTOTAL_PATTERN}|{_TOTAL_PATTERN}"
_COMMENT_PATTERN = r"^[#%](\s|$|[A-Za-z]{2,}\b[^/])"
_PAGE_MARKER_REGEX = re.compile(r"(?i)\b(page|seite|continued|cont|p\.? ?\d+)\b")

_MAX_LABEL_COLUMN_COUNT = 3
_MAX_TESTED_CANDIDATE_COUNT = 200
_MAX_TESTED_COLUMN_COUNT = 12
_TRAILING_ROW_COUNT = 2000  # rows included from the last tested candidate on, which may be the sum of the rows below it
_MIN_LABELED_EVIDENCE = 1
_MIN_UNLABELED_EVIDENCE = 2
_SUM_RELATIVE_TOLERANCE = 2e-3  # allows for the rounding in published tables


@dataclass(frozen=True)
class RowClassifier:
    """Identifies the rows of a table that are not data.

    Attributes:
        layout: The table's inferred layout.
        are_labeled_totals_sums: Whether rows labeled as totals are sums of other rows. None if undetermined.
        are_unlabeled_rows_sums: Whether rows without a label are sums of other rows. None if undetermined.
    """

    layout: Layout
    are_labeled_totals_sums: bool | None = None
    are_unlabeled_rows_sums: bool | None = None

    def fit_to_sample(self, sample: pl.DataFrame) -> "RowClassifier":
        """Determine from the first rows which totals are sums, so that all chunks are classified consistently."""
        if sample.width < 2:
            return self
        rows = sample.filter(~_find_blank_rows(sample))
        is_labeled, is_unlabeled = self._find_total_candidates(rows)
        return replace(
            self,
            are_labeled_totals_sums=self._are_candidates_sums(rows, is_labeled, _MIN_LABELED_EVIDENCE),
            are_unlabeled_rows_sums=bool(self._are_candidates_sums(rows, is_unlabeled, _MIN_UNLABELED_EVIDENCE)),
        )

    def filter_data_rows(self, frame: pl.DataFrame) -> tuple[pl.DataFrame, Counter[str]]:
        """Return the data rows, and the number of nonblank rows skipped in each category."""
        if frame.width < 2 or frame.is_empty():
            return frame, Counter()
        is_blank = _find_blank_rows(frame)
        if is_blank.any():
            frame = frame.filter(~is_blank)
        masks = self.classify_non_data_rows(frame)
        skipped_counts = Counter({category: int(mask.sum()) for category, mask in masks.items() if mask.any()})
        if skipped_counts:
            frame = frame.filter(~reduce(operator.or_, masks.values()))
        return frame, skipped_counts

    def classify_non_data_rows(self, frame: pl.DataFrame) -> dict[str, pl.Series]:
        """Return a Boolean row mask for each category of row that is neither data nor blank."""
        first_column = frame.to_series(0).fill_null("").str.strip_chars()
        last_column = frame.to_series(-1)
        is_comment = first_column.str.contains(_COMMENT_PATTERN) & last_column.is_null()
        masks = {
            "comment line": is_comment,
            "repeated header": self._find_repeated_headers(frame),
            "subtotal": self._find_subtotals(frame),
        }
        if last_column.has_nulls():
            masks["heading"] = self._find_headings(frame, first_column) & ~is_comment
        return masks

    def _find_headings(self, frame: pl.DataFrame, first_column: pl.Series) -> pl.Series:
        """Return a mask of the rows that contain only a title. `first_column` is stripped and has no nulls."""
        is_remainder_null = frame.select(pl.all_horizontal(pl.nth(range(1, frame.width)).is_null())).to_series()
        has_letters = first_column.str.contains(r"\p{L}{3}")
        starts_with_number = first_column.str.contains(r"^\W?\d")
        is_title = has_letters & ~starts_with_number & ~is_null_token(first_column)
        if 0 not in self.layout.value_column_indices:
            # In a text column, a label alone may be a data row with missing values, unless it is a page title.
            is_title &= first_column.is_in(list(self.layout.titles)) | first_column.str.contains(r"(?i)^page \d")
        return is_remainder_null & is_title

    def _find_repeated_headers(self, frame: pl.DataFrame) -> pl.Series:
        """Return a mask of the rows that equal the row of names or a row of units."""
        is_header = pl.repeat(False, frame.height, eager=True)
        for header_row in (*self.layout.header_rows, *self.layout.upper_header_rows):
            pairs = [(column, cell.strip()) for column, cell in zip(frame, header_row, strict=False) if cell.strip()]
            if not pairs:
                continue
            # Test one column first, because most chunks have no match.
            last_column, last_cell = pairs[-1]
            if (last_column.str.strip_chars() == last_cell).any() and any(map(is_text_cell, header_row)):
                matches = ((column.str.strip_chars() == cell).fill_null(False) for column, cell in pairs)
                is_header |= reduce(operator.and_, matches)
        return is_header

    def _find_total_candidates(
        self, frame: pl.DataFrame, label_pattern: str = _ANY_TOTAL_PATTERN
    ) -> tuple[pl.Series, pl.Series]:
        """Return two masks: rows whose label matches `label_pattern`, and unlabeled rows if most rows have a label."""
        label_columns = [
            frame.to_series(index)
            for index in range(min(_MAX_LABEL_COLUMN_COUNT, frame.width))
            if index == 0 or index not in self.layout.value_column_indices
        ]
        matches = (column.str.contains(label_pattern).fill_null(False) for column in label_columns)
        is_labeled = reduce(operator.or_, matches)
        are_most_rows_labeled = 2 * label_columns[0].null_count() < frame.height
        is_unlabeled = label_columns[0].is_null() & are_most_rows_labeled
        return is_labeled, is_unlabeled & ~is_labeled

    def find_first_labeled_total(self, frame: pl.DataFrame) -> int | None:
        """Return the index of the first row that is labeled as a total, if there is one."""
        if frame.width < 2:
            return None
        is_labeled, _ = self._find_total_candidates(frame)
        return next(iter(is_labeled.arg_true()), None)

    def _find_subtotals(self, frame: pl.DataFrame) -> pl.Series:
        """Return a mask of the totals that are sums of other rows, and of all rows labeled "subtotal"."""
        is_labeled, is_unlabeled = self._find_total_candidates(frame)
        are_sums = self.are_labeled_totals_sums
        if are_sums is None:
            are_sums = self._are_candidates_sums(frame, is_labeled, _MIN_LABELED_EVIDENCE)
        if not are_sums and is_labeled.any():
            is_labeled, _ = self._find_total_candidates(frame, _SUBTOTAL_PATTERN)
        if self.are_unlabeled_rows_sums:
            return is_labeled | is_unlabeled
        return is_labeled

    def _are_candidates_sums(self, frame: pl.DataFrame, is_candidate: pl.Series, min_evidence: int) -> bool | None:
        """Return whether most candidate rows are sums of other rows, or None if there are no candidates.

        `min_evidence` is both the minimum number of rows in a sum and the minimum number of columns that must match
        (if the table has that many). At least a third of the tested columns must match.
        """
        candidate_indices = is_candidate.arg_true().to_numpy().astype(np.intp)[:_MAX_TESTED_CANDIDATE_COUNT]
        if len(candidate_indices) == 0:
            return None
        rows = frame.head(candidate_indices[-1] + _TRAILING_ROW_COUNT)
        column_indices = [index for index in sorted(self.layout.value_column_indices) if index < rows.width]
        column_indices = column_indices[:_MAX_TESTED_COLUMN_COUNT]
        match_counts = np.zeros(len(candidate_indices))
        for column_index in column_indices:
            numeric_text = strip_number_affixes(rows.to_series(column_index))
            is_match = np.zeros(len(candidate_indices), dtype=bool)
            for separator in ".,":
                values = parse_with_decimal_separator(numeric_text, separator).fill_null(0).to_numpy()
                is_match |= _match_segment_sums(values, candidate_indices, min_evidence)
            match_counts += is_match
        column_count = len(column_indices)
        min_match_count = max(min(min_evidence, column_count), column_count / 3, 1)
        return bool(np.mean(match_counts >= min_match_count) > 0.5)

    def starts_new_table(self, rows: Sequence[Row]) -> bool:
        """Return whether the rows after a blank row start with a different header, or a new title and a header."""
        has_new_title = False
        upper_header_rows = [_strip_blank_cells(row) for row in self.layout.upper_header_rows]
        for row in filter(count_nonblank_cells, rows):
            if _strip_blank_cells(row) in upper_header_rows:
                continue
            if count_nonblank_cells(row) == 1 and any(map(is_text_cell, row)):
                has_new_title |= self._is_new_title("".join(row).strip())
            elif any(_strip_blank_cells(row) == _strip_blank_cells(header) for header in self.layout.header_rows):
                return has_new_title
            else:
                cells = select_cells(row, self.layout.value_column_indices)
                has_text_in_value_columns = 2 * sum(map(is_text_cell, cells)) > len(cells)
                return has_text_in_value_columns and sum(map(is_text_cell, row)) > 1
        return False

    def _is_new_title(self, title: str) -> bool:
        """Return whether a line is not a title of this table, a page marker or a comment."""
        return (
            title not in self.layout.titles
            and not _PAGE_MARKER_REGEX.search(title)
            and not title.startswith(COMMENT_PREFIXES)
        )

    def format_notes(self, skipped_counts: Mapping[str, int]) -> list[str]:
        """Describe the rows that were skipped, and the rows labeled as totals that were kept."""
        phrases = [
            format_count(count, category) for category, count in skipped_counts.items() if category != NEXT_TABLE_KEY
        ]
        notes = []
        if phrases:
            notes.append(f"Skipped {format_phrase_list(phrases)} within the table.")
        if NEXT_TABLE_KEY in skipped_counts:
            notes.append("Another table follows the first. Only the first was read.")
        if self.are_labeled_totals_sums is False:
            notes.append("Rows labeled as totals do not equal the sums of other rows, so they are kept as data.")
        return notes


def _match_segment_sums(values: Floats, candidate_indices: Ints, min_row_count: int) -> Mask:
    """Test whether each candidate is the sum of the segment above it, the segment below it, or all rows above it.

    The candidates divide the column into segments, and are excluded from every sum.

    Args:
        values: One column, shape (row_count,).
        candidate_indices: Increasing row indices, shape (candidate_count,).
        min_row_count: Sums over fewer rows never match.

    Returns:
        A mask of shape (candidate_count,).
    """
    addends = values.copy()
    addends[candidate_indices] = 0.0
    prefix_sums = np.r_[0.0, np.cumsum(addends)]
    boundaries = np.r_[-1, candidate_indices, len(values)]
    segment_sums = prefix_sums[boundaries[1:]] - prefix_sums[boundaries[:-1] + 1]
    segment_lengths = np.diff(boundaries) - 1
    segment_sums[segment_lengths < min_row_count] = np.nan
    running_totals = np.where(candidate_indices >= min_row_count, prefix_sums[candidate_indices], np.nan)
    sums = np.array([segment_sums[:-1], segment_sums[1:], running_totals])
    return np.asarray(is_close_to_sum(values[candidate_indices], sums).any(axis=0))


def is_close_to_sum(values: Floats, sums: Floats) -> Mask:
    """Test elementwise, with broadcasting, whether `values` are nonzero and equal `sums` up to rounding."""
    return np.asarray((np.abs(sums - values) <= _SUM_RELATIVE_TOLERANCE * np.abs(values)) & (values != 0))


def _strip_blank_cells(row: Row) -> list[str]:
    return [cell.strip() for cell in row if cell.strip()]


def _find_blank_rows(frame: pl.DataFrame) -> pl.Series:
    """Return a mask of the rows whose cells are all null or whitespace."""
    is_blank = frame.to_series(0).fill_null("").str.strip_chars() == ""
    candidate_indices = is_blank.arg_true()
    if len(candidate_indices) > 0:
        are_all_cells_blank = pl.all_horizontal(pl.all().fill_null("").str.strip_chars() == "")
        is_confirmed = frame[candidate_indices].select(are_all_cells_blank).to_series()
        is_blank = is_blank.scatter(candidate_indices, is_confirmed)
    return is_blank
