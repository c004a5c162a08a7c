"""Reader for Excel and OpenDocument workbooks: selects a sheet, locates its table and reads the displayed values."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile

import fastexcel
import numpy as np
import polars as pl
from xlrd import XLRDError
from xlrd.compdoc import CompDocError

from fitline.caching import cached_property
from fitline.data.schema import ColumnSchema
from fitline.errors import DataError, format_name_list, suggest_name
from fitline.io.date_inference import are_compact_dates
from fitline.io.layout import count_nonblank_cells, find_footer, infer_layout, is_number_or_date
from fitline.io.options import ReadOptions
from fitline.io.row_classification import LOOKAHEAD_ROW_COUNT, NEXT_TABLE_KEY, RowClassifier
from fitline.io.streaming import make_read_error
from fitline.io.text_table import TextTable
from fitline.io.type_inference import infer_column_schema
from fitline.io.unsupported_formats import create_format_error
from fitline.io.workbook_styles import (
    CellPosition,
    SheetFormatting,
    is_workbook,
    list_worksheets,
    normalize_error_cells,
    read_sheet_formatting,
)

_LAYOUT_SAMPLE_ROWS = 300  # Rows inspected at each end of a sheet to find the header and the footer.
_SPREADSHEET_SIGNIFICANT_DIGITS = 15


class WorksheetTable(TextTable):
    """The table in a worksheet. The values in `percent_columns` are scaled as displayed: 45% is 45."""

    def __init__(
        self, frame: pl.DataFrame, options: ReadOptions, notes: list[str], percent_columns: Sequence[str]
    ) -> None:
        super().__init__(frame, options, notes)
        self._percent_columns = percent_columns

    def get_schema(self, name: str) -> ColumnSchema:
        schema = super().get_schema(name)
        if self.resolve_column(name) in self._percent_columns:
            return replace(schema, percent_scale="shown")
        return schema


class _LoadedSheet(NamedTuple):
    """A sheet and all of its cells as text."""

    sheet: fastexcel.ExcelSheet
    text_grid: pl.DataFrame


def open_workbook(path: Path, label: str, options: ReadOptions) -> TextTable:
    """Read the sheet in `options.sheet`, or else the first visible sheet with a table. `label` is used in errors."""
    try:
        content = normalize_error_cells(path.read_bytes())
        if not is_workbook(content):
            raise create_format_error(label, "a ZIP archive that is not a workbook")
        workbook = fastexcel.read_excel(content)
        loaded_sheet = _select_sheet(workbook, list_worksheets(content, workbook.sheet_names), options.sheet)
        if loaded_sheet is None:
            raise DataError(f"The sheet in {label} has no cells. Select another with sheet= in fl.read (--sheet).")
        formatting = read_sheet_formatting(content, loaded_sheet.sheet.name)
        return _read_table(workbook, loaded_sheet, formatting, options)
    except (fastexcel.FastExcelError, BadZipFile, ParseError, KeyError, XLRDError, CompDocError) as error:
        raise make_read_error(label, error) from error


def _select_sheet(
    workbook: fastexcel.ExcelReader, sheet_names: list[str], requested_sheet: str | int | None
) -> _LoadedSheet | None:
    """Return the first nonempty candidate with the highest priority: visible first, then containing a table."""
    best_sheet = None
    best_priority = (False, False)
    for sheet_name in _list_candidate_sheets(workbook.sheet_names if requested_sheet else sheet_names, requested_sheet):
        sheet = workbook.load_sheet(sheet_name, header_row=None, skip_rows=0, dtypes="string")
        text_grid = sheet.to_polars()
        priority = (sheet.visible == "visible", _contains_table(text_grid))
        if not text_grid.is_empty() and (best_sheet is None or priority > best_priority):
            best_sheet = _LoadedSheet(sheet, text_grid)
            best_priority = priority
        if all(priority):
            break
    return best_sheet


def _list_candidate_sheets(sheet_names: list[str], requested_sheet: str | int | None) -> list[str]:
    """Return the sheet with the requested name or one-based index, or all sheets if none is requested."""
    if requested_sheet is None:
        return sheet_names
    if requested_sheet in sheet_names:
        return [str(requested_sheet)]
    if str(requested_sheet).isdecimal() and 1 <= int(requested_sheet) <= len(sheet_names):
        return [sheet_names[int(requested_sheet) - 1]]
    raise DataError(f"No sheet `{requested_sheet}`. {suggest_name(str(requested_sheet), sheet_names)}")


def _contains_table(text_grid: pl.DataFrame) -> bool:
    """Return whether some column is mostly numbers or dates. A cover sheet has at most a date or a version number."""
    rows = [row for row in text_grid.head(_LAYOUT_SAMPLE_ROWS).fill_null("").rows() if count_nonblank_cells(row)]
    min_value_count = max(2, len(rows) / 2)
    return any(sum(map(is_number_or_date, column)) >= min_value_count for column in zip(*rows, strict=True))


def _read_table(
    workbook: fastexcel.ExcelReader, loaded_sheet: _LoadedSheet, formatting: SheetFormatting, options: ReadOptions
) -> TextTable:
    """Read the first table of a sheet, without its title, footer, blank rows and other non-data rows."""
    sheet, text_grid = loaded_sheet
    layout = infer_layout(text_grid.head(_LAYOUT_SAMPLE_ROWS).fill_null("").rows(), options.header)
    body = text_grid[layout.first_data_row_index :]

    skipped_row_counts: Counter[str] = Counter()
    table_end = _find_table_end(body, RowClassifier(layout))
    if table_end is not None:
        body = body.head(table_end)
        skipped_row_counts[NEXT_TABLE_KEY] = 1
    footer_row_count, footer_notes = find_footer(
        body.tail(_LAYOUT_SAMPLE_ROWS).fill_null("").rows(), layout, is_whole_table=body.height <= _LAYOUT_SAMPLE_ROWS
    )
    body = body.head(body.height - footer_row_count)

    classifier = RowClassifier(layout).fit_to_sample(body)
    masks_by_row_type = classifier.classify_non_data_rows(body) if body.width > 1 else {}
    skipped_row_counts += Counter({row_type: int(mask.sum()) for row_type, mask in masks_by_row_type.items()})
    is_skipped = _get_blank_row_mask(body)
    for mask in masks_by_row_type.values():
        is_skipped = is_skipped | mask

    reader = _ColumnReader(workbook, sheet, formatting, layout.first_data_row_index, body, is_data_row=~is_skipped)
    frame = pl.DataFrame([reader.read_column(index).alias(name) for index, name in enumerate(layout.column_names)])
    percent_columns = [name for index, name in enumerate(layout.column_names) if reader.get_percent_mask(index).any()]

    notes = []
    other_sheet_names = [name for name in workbook.sheet_names if name != sheet.name]
    if other_sheet_names and options.sheet is None:
        notes.append(f"Read the sheet `{sheet.name}`; the workbook also has {format_name_list(other_sheet_names)}.")
    if percent_columns:
        notes.append(f"Percentages in {format_name_list(percent_columns)} are read as displayed: 45% is 45.")
    if any(reader.get_merged_row_ranges(index) for index in range(frame.width)):
        notes.append("The value of a merged cell is repeated in each of its rows.")
    notes += [*layout.notes, *classifier.format_notes(skipped_row_counts), *footer_notes]
    return WorksheetTable(frame, options, notes, percent_columns)


def _get_blank_row_mask(rows: pl.DataFrame) -> pl.Series:
    return rows.select(pl.all_horizontal(pl.all().is_null())).to_series()


def _find_table_end(rows: pl.DataFrame, classifier: RowClassifier) -> int | None:
    """Return the index of the blank row that precedes a second table, or None if there is only one table."""
    for blank_index in _get_blank_row_mask(rows).arg_true():
        if blank_index == 0:
            continue
        following_rows = rows[blank_index + 1 : blank_index + 1 + LOOKAHEAD_ROW_COUNT]
        if classifier.starts_new_table(following_rows.fill_null("").rows()):
            return int(blank_index)
    return None


@dataclass(frozen=True)
class _ColumnReader:
    """Reads the columns of a table body in their stored types. Each `column_index` refers to a column of `body_text`.

    Attributes:
        first_row_index: The zero-based sheet row at which the body starts.
        body_text: The cells of the body as text.
        is_data_row: A mask of the rows of `body_text` to return.
    """

    workbook: fastexcel.ExcelReader
    sheet: fastexcel.ExcelSheet
    formatting: SheetFormatting
    first_row_index: int
    body_text: pl.DataFrame
    is_data_row: pl.Series

    def read_column(self, column_index: int) -> pl.Series:
        """Return the data rows of a column, with percentages scaled and merged cells repeated."""
        values = self._typed_body.to_series(column_index)
        is_percent = self.get_percent_mask(column_index)
        if values.dtype == pl.String and values.cast(pl.Float64, strict=False).count():
            values = self._restore_stored_numbers(column_index, values, is_percent)
        elif values.dtype.is_numeric() and is_percent.any():
            values = _scale_percentages(values.cast(pl.Float64), is_percent)
        elif values.dtype.is_numeric() and are_compact_dates(values.filter(self.is_data_row)):
            values = values.cast(pl.Int64).cast(pl.String)

        source_indices = np.arange(len(values))
        for row_range in self.get_merged_row_ranges(column_index):
            source_indices[row_range.start : row_range.stop] = row_range.start
        return values.gather(source_indices).filter(self.is_data_row)

    def get_percent_mask(self, column_index: int) -> pl.Series:
        """Return a mask of the data rows in which the column has a number formatted as a percentage."""
        is_number = self.body_text.to_series(column_index).cast(pl.Float64, strict=False).is_not_null()
        return self._get_row_mask(self.formatting.percent_cells, column_index) & is_number & self.is_data_row

    def get_merged_row_ranges(self, column_index: int) -> list[range]:
        """Return the ranges of body rows that share one cell of the column."""
        row_ranges = []
        for merged_range in self.formatting.merged_ranges:
            if merged_range.column_index != self._sheet_column_indices[column_index]:
                continue
            start = merged_range.first_row_index - self.first_row_index
            stop = merged_range.last_row_index - self.first_row_index + 1
            if start >= 0 and stop - start > 1:
                row_ranges.append(range(start, stop))
        return row_ranges

    def _get_row_mask(self, cells: Iterable[CellPosition], column_index: int) -> pl.Series:
        """Return a mask of the body rows whose cell in the column is one of `cells`."""
        sheet_column_index = self._sheet_column_indices[column_index]
        matching_rows = [row for row, column in cells if column == sheet_column_index]
        sheet_row_indices = np.arange(self.body_text.height) + self.first_row_index
        return pl.Series(np.isin(sheet_row_indices, matching_rows))

    def _restore_stored_numbers(self, column_index: int, text: pl.Series, is_percent: pl.Series) -> pl.Series:
        """Restore the full precision of the numbers in a mixed column, which fastexcel converts to rounded text.

        If the body contains commas between digits, numeric cells are also rewritten without a decimal point (1.125 as
        1125e-3), so that they parse to the same value with either decimal separator.
        """
        numbers = _scale_percentages(self._numeric_body.to_series(column_index), is_percent)
        differs_from_text = (text.cast(pl.Float64, strict=False) != numbers).fill_null(False)
        text = numbers.cast(pl.String).zip_with(differs_from_text, text)
        if infer_column_schema(text.filter(self.is_data_row)).dtype != "number" or not self._has_comma_between_digits:
            return text

        is_numeric_cell = numbers.is_not_null() & ~self._get_row_mask(self._text_cells, column_index)
        decimal_indices = (is_numeric_cell & text.str.contains(r"^-?\d+\.\d+$")).arg_true()
        decimal_text = text[decimal_indices]
        significands = decimal_text.str.replace(".", "", literal=True)
        fraction_lengths = decimal_text.str.split(".").list.last().str.len_chars().cast(pl.String)
        return text.scatter(decimal_indices, significands + "e-" + fraction_lengths)

    def _load_body(self, dtypes: Literal["float"] | None) -> pl.DataFrame:
        if self.body_text.is_empty():
            return self.body_text
        sheet = self.workbook.load_sheet(
            self.sheet.name,
            header_row=None,
            dtypes=dtypes,
            skip_rows=self.first_row_index,
            n_rows=self.body_text.height,
            schema_sample_rows=None,
        )
        return pl.DataFrame(sheet.to_polars())

    @cached_property
    def _typed_body(self) -> pl.DataFrame:
        return self._load_body(None)

    @cached_property
    def _numeric_body(self) -> pl.DataFrame:
        return self._load_body("float")

    @cached_property
    def _sheet_column_indices(self) -> list[int]:
        return [column.absolute_index for column in self.sheet.available_columns()]

    @cached_property
    def _has_comma_between_digits(self) -> bool:
        return any(column.str.contains(r"\d,\d").any() for column in self.body_text)

    @cached_property
    def _text_cells(self) -> list[CellPosition]:
        return self.formatting.find_text_cells()


def _scale_percentages(numbers: pl.Series, is_percent: pl.Series) -> pl.Series:
    """Convert the masked values from stored fractions (0.45) to displayed percentages (45)."""
    if not is_percent.any():
        return numbers
    percentages = (numbers * 100).round_sig_figs(_SPREADSHEET_SIGNIFICANT_DIGITS)
    return percentages.zip_with(is_percent, numbers)
