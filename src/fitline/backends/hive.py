"""Hive partitioning: the columns that are stored in directory names, as in data/year=2024/part.parquet."""

from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote

import polars as pl

_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def read_partition_columns(file_names: Sequence[str], text_columns: Sequence[str]) -> list[pl.DataFrame]:
    """Return each file's partition values as a frame of one row. A column has one type over all the files."""
    values_by_file = [_parse_directories(Path(name)) for name in file_names]
    keys = dict.fromkeys(key for values in values_by_file for key in values)
    text_keys = {name.casefold() for name in text_columns}
    columns = []
    for key in keys:
        text = pl.Series(key, [values.get(key) for values in values_by_file], dtype=pl.String)
        columns.append(text if key.casefold() in text_keys else _convert_text(text))
    frame = pl.DataFrame(columns)
    return [frame.slice(index, 1) for index in range(len(file_names))]


def _parse_directories(path: Path) -> dict[str, str | None]:
    values: dict[str, str | None] = {}
    for directory_name in path.parent.parts:
        key, separator, value = directory_name.partition("=")
        if key and separator:
            values[unquote(key)] = None if value in ("", _NULL_PARTITION) else unquote(value)
    return values


def _convert_text(text: pl.Series) -> pl.Series:
    """Convert to the first type that represents every value and keeps distinct values, such as 01 and 1, distinct."""
    candidates = (
        text.cast(pl.Int64, strict=False),
        text.cast(pl.Float64, strict=False),
        text.str.to_date("%Y-%m-%d", strict=False),
        text.str.to_datetime("%Y-%m-%d %H:%M:%S%.f", strict=False),
        text.str.to_lowercase().replace_strict({"true": True, "false": False}, default=None),
    )
    for candidate in candidates:
        if candidate.null_count() == text.null_count() and candidate.n_unique() == text.n_unique():
            return candidate
    return text
