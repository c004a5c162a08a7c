"""Cell formatting that is read from a workbook's XML: percentage formats, merged ranges and text cells."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from io import BytesIO, StringIO
from itertools import product
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element, fromstring
from zipfile import ZipFile

import xlrd

_ZIP_SIGNATURE = b"PK"
_BUILT_IN_PERCENT_FORMAT_IDS = ("9", "10")
_FORMAT_LITERAL_PATTERN = r'".*?"|[\\_*].'  # Quoted, escaped and padding characters in an Excel number format.
_ERROR_CELL_PATTERN = re.compile(rb'(<(?:\w+:)?c\b[^>]*\bt="e"[^>]*(?<!/)>.*?<(?:\w+:)?v>)[^<]*', re.DOTALL)
_MERGED_RANGE_PATTERN = rb'mergeCell ref="([A-Z]+)(\d+):([A-Z]+)(\d+)"'
_TABLE_NAMESPACE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_OFFICE_NAMESPACE = "{urn:oasis:names:tc:opendocument:xmlns:office:1.0}"
_ALPHABET_SIZE = 26

CellPosition = tuple[int, int]  # Zero-based row index and column index.


class MergedRange(NamedTuple):
    """The zero-based leftmost column and the inclusive row bounds of a range of merged cells."""

    column_index: int
    first_row_index: int
    last_row_index: int


@dataclass(frozen=True)
class SheetFormatting:
    """The percentage cells and merged ranges of a sheet. `sheet_xml` is empty unless the format is xlsx."""

    percent_cells: Sequence[CellPosition] = ()
    merged_ranges: Sequence[MergedRange] = ()
    sheet_xml: bytes = b""

    def find_text_cells(self) -> list[CellPosition]:
        """Return the cells that are stored as text, including text that looks like a number."""
        return _find_cells_with_attribute(self.sheet_xml, rb't="(?:s|str|inlineStr)"')


def normalize_error_cells(content: bytes) -> bytes:
    """Rewrite every error cell of a workbook as #N/A, because fastexcel rejects sheets with newer error values."""
    if not content.startswith(_ZIP_SIGNATURE):
        return content
    output = BytesIO()
    with ZipFile(BytesIO(content)) as source_archive, ZipFile(output, "w") as output_archive:
        for member_name in source_archive.namelist():
            member_content = source_archive.read(member_name)
            if b't="e"' in member_content:
                member_content = _ERROR_CELL_PATTERN.sub(rb"\1#N/A", member_content)
            output_archive.writestr(member_name, member_content)
    return output.getvalue()


def read_sheet_formatting(content: bytes, sheet_name: str) -> SheetFormatting:
    """Read the formatting of an xlsx, xls or OpenDocument sheet. The result is empty for xlsb."""
    if not content.startswith(_ZIP_SIGNATURE):
        return _read_xls_formatting(content, sheet_name)
    with ZipFile(BytesIO(content)) as archive:
        if "content.xml" in archive.namelist():
            return _read_open_document_formatting(archive.read("content.xml"), sheet_name)
        if "xl/workbook.xml" in archive.namelist():
            return _read_xlsx_formatting(archive, sheet_name)
        return SheetFormatting()


def is_workbook(content: bytes) -> bool:
    """Return whether a file with a workbook's signature is one, and not another kind of ZIP archive."""
    if not content.startswith(_ZIP_SIGNATURE):
        return True
    with ZipFile(BytesIO(content)) as archive:
        return any(name == "content.xml" or name.startswith("xl/workbook.") for name in archive.namelist())


def list_worksheets(content: bytes, sheet_names: list[str]) -> list[str]:
    """Return the sheets without the chart sheets of an xls file, whose cached values fastexcel reads as cells."""
    if content.startswith(_ZIP_SIGNATURE):
        return sheet_names
    worksheet_names = _open_xls(content).sheet_names()
    return [name for name in sheet_names if name in worksheet_names]


def _open_xls(content: bytes) -> Any:
    return xlrd.open_workbook(file_contents=content, formatting_info=True, on_demand=True, logfile=StringIO())


def _read_xls_formatting(content: bytes, sheet_name: str) -> SheetFormatting:
    workbook = _open_xls(content)
    sheet = workbook.sheet_by_name(sheet_name)
    format_codes = [workbook.format_map[style.format_key].format_str or "" for style in workbook.xf_list]
    percent_styles = {index for index, code in enumerate(format_codes) if _is_percent_format(code)}
    percent_cells = []
    if percent_styles:
        cells = product(range(sheet.nrows), range(sheet.ncols))
        percent_cells = [cell for cell in cells if sheet.cell_xf_index(*cell) in percent_styles]
    merged_ranges = [
        MergedRange(column, first_row, row_stop - 1) for first_row, row_stop, column, _ in sheet.merged_cells
    ]
    return SheetFormatting(percent_cells, merged_ranges)


def _read_xlsx_formatting(archive: ZipFile, sheet_name: str) -> SheetFormatting:
    sheet_xml = archive.read(_find_sheet_member(archive, sheet_name))

    percent_cells = []
    style_indices = _find_percent_style_indices(archive)
    if style_indices:
        style_pattern = "|".join(map(str, style_indices)).encode()
        percent_cells = _find_cells_with_attribute(sheet_xml, rb's="(?:%b)"' % style_pattern)

    merged_ranges = [
        MergedRange(_parse_column_letters(first_column), int(first_row) - 1, int(last_row) - 1)
        for first_column, first_row, _, last_row in re.findall(_MERGED_RANGE_PATTERN, sheet_xml)
    ]
    return SheetFormatting(percent_cells, merged_ranges, sheet_xml)


def _find_elements(archive: ZipFile, member_name: str, xpath: str) -> list[Element]:
    if member_name not in archive.namelist():
        return []
    return fromstring(archive.read(member_name)).findall(xpath)


def _find_sheet_member(archive: ZipFile, sheet_name: str) -> str:
    """Return the name of the xlsx archive member that contains the sheet."""
    sheets = _find_elements(archive, "xl/workbook.xml", ".//{*}sheet")
    sheet = next(element for element in sheets if element.get("name") == sheet_name)
    relationship_id = next(value for key, value in sheet.items() if key.endswith("}id"))
    relationships = _find_elements(archive, "xl/_rels/workbook.xml.rels", "*")
    target = next(element.attrib["Target"] for element in relationships if element.get("Id") == relationship_id)
    return target[1:] if target.startswith("/") else f"xl/{target}"


def _is_percent_format(format_code: str) -> bool:
    return "%" in re.sub(_FORMAT_LITERAL_PATTERN, "", format_code)


def _find_percent_style_indices(archive: ZipFile) -> list[int]:
    """Return the indices of the xlsx cell styles whose number format is a percentage."""
    format_codes = {
        element.get("numFmtId"): element.get("formatCode", "")
        for element in _find_elements(archive, "xl/styles.xml", "{*}numFmts/*")
    }
    custom_format_ids = [format_id for format_id, code in format_codes.items() if _is_percent_format(code)]
    percent_format_ids = {*_BUILT_IN_PERCENT_FORMAT_IDS, *custom_format_ids}
    styles = _find_elements(archive, "xl/styles.xml", "{*}cellXfs/*")
    return [index for index, style in enumerate(styles) if style.get("numFmtId") in percent_format_ids]


def _find_cells_with_attribute(sheet_xml: bytes, attribute_pattern: bytes) -> list[CellPosition]:
    cell_pattern = rb'<(?:\w+:)?c (?=[^>]*\b%b)[^>]*?r="([A-Z]+)(\d+)"' % attribute_pattern
    return [
        (int(row_number) - 1, _parse_column_letters(column_letters))
        for column_letters, row_number in re.findall(cell_pattern, sheet_xml)
    ]


def _parse_column_letters(letters: bytes) -> int:
    """Convert a column reference to a zero-based index: A is 0 and AA is 26."""
    column_number = 0
    for letter in letters:
        column_number = _ALPHABET_SIZE * column_number + letter - ord("A") + 1
    return column_number - 1


def _read_open_document_formatting(content_xml: bytes, sheet_name: str) -> SheetFormatting:
    if b'"percentage"' not in content_xml and b"-spanned" not in content_xml:
        return SheetFormatting()
    tables = fromstring(content_xml).iter(f"{_TABLE_NAMESPACE}table")
    table = next(element for element in tables if element.get(f"{_TABLE_NAMESPACE}name") == sheet_name)

    percent_cells: list[CellPosition] = []
    merged_ranges = []
    row_index = 0
    for row in table.iter(f"{_TABLE_NAMESPACE}table-row"):
        row_count = _get_count_attribute(row, "rows-repeated")
        column_index = 0
        for cell in row:
            column_count = _get_count_attribute(cell, "columns-repeated")
            if cell.get(f"{_OFFICE_NAMESPACE}value-type") == "percentage":
                row_indices = range(row_index, row_index + row_count)
                column_indices = range(column_index, column_index + column_count)
                percent_cells.extend(product(row_indices, column_indices))
            row_span = _get_count_attribute(cell, "rows-spanned")
            if row_span > 1:
                merged_ranges.append(MergedRange(column_index, row_index, row_index + row_span - 1))
            column_index += column_count
        row_index += row_count
    return SheetFormatting(percent_cells, merged_ranges)


def _get_count_attribute(element: Element, name: str) -> int:
    """Return the OpenDocument attribute `table:number-<name>`, which defaults to 1."""
    return int(element.get(f"{_TABLE_NAMESPACE}number-{name}", 1))
