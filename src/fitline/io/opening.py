"""Resolve paths, detect a file's format from its first bytes, and open it as a table."""

import csv
import glob
import os
import re
import shutil
import sys
import zlib
from pathlib import Path

import polars as pl

from fitline.data.memory import MemoryTable
from fitline.data.polars_workarounds import allow_unsupported_arrow_types
from fitline.data.table import Table
from fitline.errors import DataError, suggest_name
from fitline.io.columnar import ColumnarTable, open_parquet
from fitline.io.decoding import BUFFER_BYTES, convert_to_utf8, decompress_if_gzipped, has_signature, make_encoding_error
from fitline.io.delimited import DelimitedTable
from fitline.io.json_lines import JsonLinesTable, convert_json_array
from fitline.io.options import ReadOptions
from fitline.io.statistical_formats import try_open_statistical_file
from fitline.io.streaming import make_read_error
from fitline.io.unsupported_formats import validate_supported_format
from fitline.output import PathLike, TempDirectory, expand_home_directory

STANDARD_INPUT = "-"

_PARQUET_SIGNATURE = b"PAR1\x15"
_ARROW_FILE_SIGNATURE = b"ARROW1"
_ARROW_STREAM_SIGNATURE = b"\xff\xff\xff\xff"
_ZIP_SIGNATURE = b"PK\x03\x04"  # .xlsx and .ods
_OLE_SIGNATURE = b"\xd0\xcf\x11\xe0"  # .xls
_TEXT_PREFIX_LENGTH = BUFFER_BYTES // 4
_METADATA_NAME = re.compile(r"\..*|_[^=]*")
_TABLE_LOG_NAMES = ("_delta_log", ".hoodie")
_MODEL_MARKER = '"fitline model"'
_MODEL_MARKER_SEARCH_LENGTH = 40


def expand_path_pattern(pattern: PathLike) -> list[str]:
    """Return the sorted paths of the files that match a path or a glob pattern."""
    pattern_text = os.fspath(pattern)
    path = expand_home_directory(pattern_text)
    if path.is_dir():
        return _list_parquet_directory(path)
    if pattern_text == STANDARD_INPUT:
        return [STANDARD_INPUT]
    if path.exists():
        return [str(path)]
    matches = sorted(glob.glob(str(path), recursive=True))  # noqa: PTH207  (Path.glob rejects absolute patterns)
    if matches:
        return [match for match in matches if not Path(match).is_dir()]
    suggestion = suggest_name(path.name, [sibling.name for sibling in path.parent.glob("*")])
    if not suggestion.startswith("Did"):
        suggestion = "Check the path."
    raise DataError(f"No file {pattern_text}. {suggestion}")


def _list_parquet_directory(directory: Path) -> list[str]:
    """List the files of a Parquet dataset. As in Spark and Arrow, names that start with `_` or `.` are metadata."""
    paths = [
        path
        for path in sorted(directory.rglob("*"))
        if path.is_file() and not any(map(_METADATA_NAME.fullmatch, path.relative_to(directory).parts))
    ]
    if not paths or not all(has_signature(path, b"PAR1") for path in paths):
        raise DataError(
            f"{directory} is a directory, but not one of only Parquet files. Specify a file in it, or a glob pattern "
            f"such as '{directory / '*.csv'}'."
        )
    for log_name in _TABLE_LOG_NAMES:
        if (directory / log_name).exists():
            raise DataError(
                f"{directory} has a transaction log, {log_name}, so its files may include deleted rows. Open it with "
                "the library of its table format, and pass the data frame."
            )
    return list(map(str, paths))


def open_file(name: str, options: ReadOptions, partition_columns: pl.DataFrame | None = None) -> Table:
    """Open one file, or standard input if `name` is "-". A Parquet file gets the one-row `partition_columns` too."""
    source_name = "standard input" if name == STANDARD_INPUT else name
    temp_directory = TempDirectory()
    try:
        path = _ensure_seekable(name, temp_directory)
        path = decompress_if_gzipped(path, temp_directory)
        if has_signature(path, _PARQUET_SIGNATURE):
            return open_parquet(path.absolute(), temp_directory, options.gaps, partition_columns)
        return _open_by_signature(path, source_name, options, temp_directory)
    except UnicodeError as error:
        raise make_encoding_error(source_name) from error
    except (OSError, EOFError, zlib.error, csv.Error, pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        raise make_read_error(source_name, error) from error


def _ensure_seekable(name: str, temp_directory: TempDirectory) -> Path:
    """Return the path of a regular file. Standard input or a pipe is first copied to a temporary file."""
    if name != STANDARD_INPUT and Path(name).is_file():
        return Path(name)
    with (
        sys.stdin.buffer if name == STANDARD_INPUT else Path(name).open("rb") as pipe,
        temp_directory.reserve_path() as copy_path,
        copy_path.open("wb") as target,
    ):
        shutil.copyfileobj(pipe, target, BUFFER_BYTES)
    return copy_path


def _open_by_signature(path: Path, source_name: str, options: ReadOptions, temp_directory: TempDirectory) -> Table:
    path = path.absolute()  # Polars would expand a leading ~
    if has_signature(path, _ARROW_FILE_SIGNATURE):
        return ColumnarTable(path, pl.scan_ipc(path, glob=False), temp_directory, options.gaps)
    if has_signature(path, _ARROW_STREAM_SIGNATURE):
        with allow_unsupported_arrow_types():
            return ColumnarTable(path, pl.read_ipc_stream(path).lazy(), temp_directory, options.gaps)
    if table := try_open_statistical_file(path, source_name, options):
        return table
    validate_supported_format(path, source_name)
    if has_signature(path, _ZIP_SIGNATURE, _OLE_SIGNATURE):
        from fitline.io.workbook import open_workbook

        return open_workbook(path, source_name, options)
    return _open_text_file(path, source_name, options, temp_directory)


def _open_text_file(path: Path, source_name: str, options: ReadOptions, temp_directory: TempDirectory) -> Table:
    utf8_path = convert_to_utf8(path, options.encoding, temp_directory, source_name)
    with utf8_path.open(encoding="utf-8-sig") as file:
        prefix = file.read(_TEXT_PREFIX_LENGTH).lstrip(' \t\n,;|"')
    if _MODEL_MARKER in prefix[:_MODEL_MARKER_SEARCH_LENGTH]:
        raise DataError(f"{source_name} is a saved model, not a data file. Open it with `fitline show` or fl.load.")
    if not prefix:
        return MemoryTable({})
    if re.match(r'\[\s*\{\s*"', prefix):
        lines_path = convert_json_array(utf8_path, source_name, temp_directory)
        return JsonLinesTable(lines_path, source_name, options, temp_directory)
    if prefix.replace(" ", "").startswith('{"'):
        return JsonLinesTable(utf8_path, source_name, options, temp_directory)
    return DelimitedTable(utf8_path, source_name, options, temp_directory)
