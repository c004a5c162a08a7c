"""The public functions that read and write files."""

from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, Literal

import polars as pl
from numpy.typing import ArrayLike

from fitline.api.arguments import resolve_arguments
from fitline.backends.database import wrap_connection
from fitline.backends.database_urls import connect_to_url
from fitline.backends.registry import Data, Paths, open_files, open_table
from fitline.backends.sql import SqlTable
from fitline.data.aggregation import ColumnRequest
from fitline.data.collect import collect_frame, find_losslessly_typed_columns, get_output_columns
from fitline.data.table import Table
from fitline.errors import FitlineError
from fitline.examples import EXAMPLE_FORMULAS, example
from fitline.fitting.pipeline import create_design_request
from fitline.habits import explain_foreign_keywords
from fitline.io.options import ReadOptions
from fitline.io.writing import get_output_extension, write_frames
from fitline.output import PathLike, validate_output_path, write_text
from fitline.preprocessing.pipeline import prepare_design
from fitline.reporting.description import Description, describe_table
from fitline.reporting.playground import render_playground

_IMAGE_EXTENSIONS = (".png", ".svg")


@explain_foreign_keywords
def read(
    path: Paths,
    *,
    separator: str | None = None,
    decimal: Literal[".", ","] | None = None,
    header: bool | None = None,
    sheet: str | int | None = None,
    encoding: str | None = None,
    dayfirst: bool | None = None,
    gaps: Sequence[str] | None = None,
    text: Sequence[str] = (),
) -> pl.DataFrame:
    """Read files into memory, parsed as in every other function. An option that is None is inferred from the file.

    Args:
        path: A file, a glob or a list of them: delimited text, JSON, Excel, OpenDocument, Parquet, Arrow, Stata,
            SPSS or SAS. Or a directory of Parquet files.
        separator: The field delimiter. " " matches any run of spaces and tabs.
        decimal: The decimal separator.
        header: Whether the file has a header row.
        sheet: The worksheet's name or 1-based index.
        encoding: The text encoding, such as "cp1250".
        dayfirst: Whether 01/02/2021 is the first of February.
        gaps: Additional tokens for a missing value, such as "-999". An empty list keeps numbers that look like
            sentinel values.
        text: Columns to keep as raw text.

    Returns:
        A Polars data frame, with numbers, dates and Booleans parsed to their dtypes.

    Raises:
        DataError: The file cannot be read, or a value is ambiguous. The message names the option that resolves it.

    Example:
        >>> fl.read(fl.example("snowfall")).shape
        (24, 2)
    """
    options = ReadOptions(separator, decimal, header, sheet, encoding, dayfirst, gaps, text)
    return collect_frame(open_files(path, options))


@explain_foreign_keywords
def scan(
    path: Paths,
    *,
    separator: str | None = None,
    decimal: Literal[".", ","] | None = None,
    header: bool | None = None,
    sheet: str | int | None = None,
    encoding: str | None = None,
    dayfirst: bool | None = None,
    gaps: Sequence[str] | None = None,
    text: Sequence[str] = (),
    scheduler: str | None = None,
) -> Table:
    """Open files without loading them, for data that is larger than memory.

    Args:
        path, separator, decimal, header, sheet, encoding, dayfirst, gaps, text: As in `read`.
        scheduler: The address of a Dask scheduler, whose workers then read the files under the same paths.

    Returns:
        A `Table`, which every function accepts as `data` and reads in batches.

    Raises:
        FitlineError: As in `read`; or the scheduler cannot be reached.

    Example:
        >>> fl.fit(fl.scan(fl.example("houses"), text=["rooms"]), "price ~ rooms").stats.n
        400
    """
    options = ReadOptions(separator, decimal, header, sheet, encoding, dayfirst, gaps, text)
    return open_files(path, options, scheduler)


def scan_sql(connection: Any, query: str) -> Table:
    """Open the result of a query. For least squares, the database computes the sums and no rows are transferred.

    Any other work copies the rows to a temporary file, which the table then keeps using. fitline only reads, and
    leaves the connection's transaction as it was.

    Args:
        connection: A sqlite3, DuckDB, psycopg or ADBC connection, or a URL: postgresql://user@host/name,
            sqlite:///file or duckdb:///file.
        query: A SELECT statement.

    Returns:
        A `Table`, which every function accepts as `data`.

    Raises:
        DataError: The connection or the query failed.

    Example:
        >>> import sqlite3
        >>> fl.scan_sql(sqlite3.connect(":memory:"), "SELECT 1 AS x, 2 AS y").names
        ['x', 'y']
    """
    paths: tuple[Path, ...] = ()
    if isinstance(connection, str):
        connection, paths = connect_to_url(connection)
    table = SqlTable(wrap_connection(connection), query)
    table.paths = paths
    return table


def write(table: pl.DataFrame | Table, path: PathLike) -> None:
    """Write a table atomically. Text that a spreadsheet would evaluate as a formula is escaped.

    Args:
        table: Any table that fitline returns. A `Table` from `scan` or a lazy `split` is written in batches.
        path: A file with the extension .csv, .tsv, .csv.gz, .parquet, .arrow, .jsonl or .xlsx.

    Raises:
        FitlineError: The extension is not supported, or the file cannot be written.

    Example:
        >>> fl.write(fl.fit(houses, "price ~ area").coefficients(), "estimates.csv")
    """
    if isinstance(table, pl.DataFrame):
        write_frames([table], Path(path))
        return
    source_table = open_table(table)
    validate_output_path(path, source_table.paths)
    typed_columns = find_losslessly_typed_columns(source_table)
    column_names = tuple(source_table.names)
    request = ColumnRequest(column_names, raw_text_columns=frozenset(column_names))
    frames = source_table.map_batches(
        request, lambda batch: pl.DataFrame(get_output_columns(batch, column_names, typed_columns))
    )
    first_frame = next(frames, pl.DataFrame(schema=column_names))  # an empty table still has a header
    write_frames(chain([first_frame], frames), Path(path))


def check_output(
    path: PathLike, inputs: Iterable[PathLike] = (), kind: Literal["any", "table", "plot"] = "any"
) -> None:
    """Validate an output path, so that an error is raised before a long computation and not after it.

    Args:
        path: The output file.
        inputs: Files that must not be overwritten, such as a `Table`'s `paths`.
        kind: The type of content, which determines the valid extensions.

    Raises:
        FitlineError: `path` is one of `inputs`, its directory does not exist, or its extension is invalid for `kind`.

    Example:
        >>> fl.check_output("priced.xlsx", [fl.example("houses")], "table")
    """
    validate_output_path(path, inputs)
    if kind == "table":
        get_output_extension(Path(path))
    elif kind == "plot" and Path(path).suffix.lower() not in _IMAGE_EXTENSIONS:
        raise FitlineError(f"Cannot infer the image format of {path}. Use the extension .png or .svg.")


def playground(
    data: Data | None = None, formula: str | ArrayLike | None = None, path: PathLike = "playground.html"
) -> Path:
    """Write an interactive HTML page for adjusting a line's coefficients and animating gradient descent.

    Args:
        data, formula: As in `fit`. Without them the page has synthetic examples, whose points can be dragged.
        path: The HTML file to write. It works offline.

    Returns:
        The file's path.

    Raises:
        FitlineError: As in `fit`; or every numeric feature is constant; or the file cannot be written.

    Example:
        >>> fl.playground(houses, "price ~ area", "play.html").name
        'play.html'
    """
    sources: dict[str, tuple[Data, str | ArrayLike | None]]
    if data is None:
        sources = {name: (example(name), example_formula) for name, example_formula in EXAMPLE_FORMULAS.items()}
    else:
        sources = {"": (data, formula)}

    datasets = {}
    for name, (source_data, source_formula) in sources.items():
        table, spec = resolve_arguments(source_data, source_formula)
        validate_output_path(path, table.paths)
        design = prepare_design(table, create_design_request(spec)).design
        datasets[name] = (table, design)
    write_text(path, render_playground(datasets, are_examples=data is None))
    return Path(path)


def describe(data: Data) -> Description:
    """Summarize each column, and list the parsing decisions that were inferred.

    Args:
        data: The data, in any form that `fit` accepts. To set parsing options, pass the result of `scan`.

    Returns:
        A `Description`. Print it for a summary.

    Raises:
        DataError: The file contains no table.

    Example:
        >>> fl.describe(fl.example("houses")).columns.filter(column="garden")["gaps"].item()
        21
    """
    return describe_table(open_table(data))
