"""Streaming output of data frames to a file whose format is selected by its extension."""

import gzip
import math
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, time, timedelta
from decimal import Decimal
from functools import partial
from io import BufferedIOBase
from pathlib import Path
from typing import Any, BinaryIO

import polars as pl

from fitline.data.polars_workarounds import validate_column_names
from fitline.data.text_parsing import SECONDS_PER_DAY
from fitline.errors import FitlineError, format_name_list
from fitline.io.formula_escaping import escape_formulas
from fitline.output import TempDirectory, write_atomically

DELIMITED_EXTENSIONS = (".csv", ".tsv", ".txt", "")
TYPED_EXTENSIONS = (".parquet", ".arrow", ".feather", ".jsonl", ".xlsx")

_GZIP_COMPRESSION_LEVEL = 6
_MAX_SHEET_DATA_ROWS = 1_048_575  # Excel's row limit, minus the header row.
_MAX_SHEET_DIGITS = 15
_SHEET_NUMBER_FORMATS = {datetime: "yyyy-mm-dd hh:mm:ss", timedelta: "[h]:mm:ss", time: "[h]:mm:ss"}


def get_output_extension(path: Path) -> str:
    """Return the lowercase extension that selects the output format, without ".gz". Raise if it is unsupported."""
    extension = Path(path.name.lower().removesuffix(".gz")).suffix
    if extension in DELIMITED_EXTENSIONS or (extension in TYPED_EXTENSIONS and not _has_gzip_extension(path)):
        return extension
    supported_extensions = format_name_list([".csv", ".tsv", ".csv.gz", *TYPED_EXTENSIONS])
    raise FitlineError(f"Cannot infer the output format of {path}. Use one of the extensions {supported_extensions}.")


def _has_gzip_extension(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def write_frames(frames: Iterable[pl.DataFrame], path: Path) -> None:
    """Write the concatenated frames to `path` atomically."""
    extension = get_output_extension(path)
    with write_atomically(path) as temp_path:
        if extension in DELIMITED_EXTENSIONS:
            separator = "\t" if extension == ".tsv" else ","
            with _open_output_file(temp_path, use_gzip=_has_gzip_extension(path)) as file:
                write_delimited(frames, file, separator)
        elif extension == ".xlsx":
            _write_xlsx(frames, temp_path)
        else:
            _write_with_polars_sink(frames, temp_path, extension)


def _open_output_file(path: Path, *, use_gzip: bool) -> BufferedIOBase:
    return gzip.open(path, "wb", _GZIP_COMPRESSION_LEVEL) if use_gzip else path.open("wb")


def write_delimited(frames: Iterable[pl.DataFrame], file: BinaryIO | BufferedIOBase, separator: str = ",") -> None:
    """Write delimited text with spreadsheet formulas escaped. NaN is written as an empty cell."""
    for frame_index, frame in enumerate(frames):
        if frame_index == 0:
            header = escape_formulas(pl.Series(frame.columns, dtype=pl.String)).to_frame().transpose()
            file.write(header.write_csv(separator=separator, include_header=False).encode())
        validate_column_names(frame.columns)
        output_frame = pl.DataFrame([_prepare_delimited_column(column) for column in frame])
        file.write(output_frame.write_csv(separator=separator, include_header=False).encode())


def _prepare_delimited_column(column: pl.Series) -> pl.Series:
    """Replace NaN with null, convert types that CSV cannot represent to text, and escape formulas in text."""
    if column.dtype.is_float():
        return column.fill_nan(None)
    if column.dtype == pl.Duration:  # in days, the unit in which a model reads a duration
        return (column.dt.total_microseconds() / (SECONDS_PER_DAY * 1e6)).cast(pl.String) + " d"
    if column.dtype.is_nested() or column.dtype == pl.Binary:
        text_values = [None if value is None else str(value) for value in column.to_list()]
        column = pl.Series(column.name, text_values, dtype=pl.String)
    if column.dtype in (pl.String, pl.Categorical, pl.Enum):
        return escape_formulas(column.cast(pl.String))
    return column


def _write_xlsx(frames: Iterable[pl.DataFrame], path: Path) -> None:
    import xlsxwriter

    options = {
        "nan_inf_to_errors": True,
        "constant_memory": True,
        "default_date_format": "yyyy-mm-dd",
    }
    try:
        with xlsxwriter.Workbook(path, options) as workbook:
            sheet = workbook.add_worksheet()
            # By default, XlsxWriter converts some strings to formulas or hyperlinks.
            sheet.add_write_handler(str, lambda worksheet, *arguments: worksheet.write_string(*arguments))
            for value_type, number_format in _SHEET_NUMBER_FORMATS.items():
                cell_format = workbook.add_format({"num_format": number_format})
                sheet.add_write_handler(value_type, partial(_write_sheet_datetime, cell_format))
            for row_index, row in enumerate(_iterate_sheet_rows(frames)):
                error_code = sheet.write_row(row_index, 0, list(map(_convert_to_sheet_value, row)))
                if error_code:
                    raise FitlineError(
                        f"Row {row_index:,} exceeds the worksheet limits of 32,767 characters per cell and 16,384 "
                        "columns. Write .csv or .parquet instead."
                    )
    except xlsxwriter.exceptions.FileCreateError as error:
        raise OSError(str(error)) from error


def _write_sheet_datetime(cell_format: Any, sheet: Any, row_index: int, column_index: int, value: Any, *_: Any) -> Any:
    return sheet.write_datetime(row_index, column_index, value, cell_format)


def _convert_to_sheet_value(value: object) -> object:
    """Convert unsupported types to text, and also exact numbers with more digits than a spreadsheet preserves."""
    if isinstance(value, datetime) and (value.tzinfo or value.microsecond % 1000):
        return value.isoformat()  # A spreadsheet's times have no offset, and no unit below a millisecond.
    if isinstance(value, float) and math.isinf(value):
        return str(value)
    has_too_many_digits = isinstance(value, int | Decimal) and sum(map(str.isdigit, str(value))) > _MAX_SHEET_DIGITS
    if has_too_many_digits or isinstance(value, list | dict | bytes):
        return str(value)
    return value


def _iterate_sheet_rows(frames: Iterable[pl.DataFrame]) -> Iterator[Sequence[object]]:
    """Yield the header row and then the data rows, with None for NaN."""
    row_count = 0
    for frame_index, frame in enumerate(frames):
        row_count += frame.height
        if row_count > _MAX_SHEET_DATA_ROWS:
            raise FitlineError(
                f"The output exceeds the worksheet limit of {_MAX_SHEET_DATA_ROWS:,} data rows. "
                "Write .csv or .parquet instead."
            )
        if frame_index == 0:
            yield frame.columns
        yield from frame.fill_nan(None).iter_rows()


def _write_with_polars_sink(frames: Iterable[pl.DataFrame], path: Path, extension: str) -> None:
    """Write Parquet, JSON Lines or Arrow IPC.

    Each frame is first written to a temporary file, because the frames may have different dtypes and their common
    supertype is known only after the last one.
    """
    temp_directory = TempDirectory()
    chunk_scans = []
    for frame in frames:
        with temp_directory.reserve_path() as chunk_path:
            frame.write_ipc(chunk_path)
        chunk_scans.append(pl.scan_ipc(chunk_path, glob=False))
    concatenated = pl.concat(chunk_scans, how="vertical_relaxed")
    try:
        if extension == ".parquet":
            concatenated.sink_parquet(path)
        elif extension == ".jsonl":
            concatenated.sink_ndjson(path)
        else:
            concatenated.sink_ipc(path)
    except pl.exceptions.PolarsError as error:
        raise OSError(str(error).partition("\n")[0]) from error
