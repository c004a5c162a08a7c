"""Predictions appended to the caller's own type of frame."""

from typing import Any

import polars as pl

from fitline.data.memory import is_from_library
from fitline.errors import DataError


def append_columns(data: Any, columns: Any) -> Any:
    """Return a copy of `data` with `columns`, which is a Polars frame or, for Dask data, a Dask frame."""
    if isinstance(data, pl.DataFrame):
        return data.hstack(columns)
    if is_from_library(data, "dask"):
        return data.assign(**{name: columns[name] for name in columns.columns})
    if is_from_library(data, "pandas"):
        return data.assign(**{column.name: column.to_numpy() for column in columns})
    for column in columns:
        data = data.append_column(column.name, column.to_arrow())
    return data


def validate_frame(data: Any, added_names: list[str]) -> None:
    """Raise `DataError` unless `data` is a frame that `append_columns` accepts, without any of `added_names`."""
    is_arrow = is_from_library(data, "pyarrow") and hasattr(data, "append_column")
    is_indexed = (is_from_library(data, "pandas") or is_from_library(data, "dask")) and hasattr(data, "assign")
    if not (is_arrow or is_indexed or isinstance(data, pl.DataFrame) or is_from_library(data, "pyspark")):
        raise DataError(
            f"`data` must be a pandas, Polars, Arrow, Dask or Spark frame; got {type(data).__name__}. "
            "Use predict or intervals for other data, and write_predictions for files."
        )
    existing_names = set(data.column_names if is_arrow else data.columns)
    for name in added_names:
        if name in existing_names:
            raise DataError(f"`data` already has a column `{name}`. Rename or drop it first.")
