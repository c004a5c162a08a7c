"""In-memory tables. Their batches are views of the caller's columns."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from datetime import date, datetime, time
from decimal import Decimal
from fractions import Fraction
from functools import cache
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from fitline.data.aggregation import ColumnRequest
from fitline.data.batch import Batch, ColumnValues, ConversionCache, to_column_values
from fitline.data.categorical import MAX_PYTHON_ROW_COUNT, Categorical, normalize_text
from fitline.data.polars_workarounds import allow_unsupported_arrow_types, validate_column_names
from fitline.data.schema import ColumnSchema, get_schema_for_numpy_dtype, get_schema_for_polars_dtype
from fitline.data.table import Table
from fitline.data.threads import is_forked_process, validate_polars_thread_pool
from fitline.data.time_zones import get_time_zone_name
from fitline.errors import DataError, format_count
from fitline.linalg.engine import should_use_jit

_MAX_DENSE_ELEMENT_COUNT = 4_000_000  # per batch of a sparse matrix
_MAX_LISTED_NAMES = 12


class _Column(NamedTuple):
    values: ColumnValues
    schema: ColumnSchema


class MemoryTable(Table):
    """Named columns of equal length: lists, NumPy arrays, or Polars, pandas or Arrow series.

    Each column is converted on first use. An entry in `schemas` overrides the inferred schema.
    """

    known_row_count: int

    def __init__(
        self, columns: Mapping[str, Any], schemas: Mapping[str, ColumnSchema] | None = None, notes: Sequence[str] = ()
    ) -> None:
        self.names = list(columns)
        self.known_row_count = _get_common_length(columns)
        self._raw_columns = columns
        self._notes = notes
        self._schema_overrides = dict(schemas or {})
        self._converted_columns: dict[str, _Column] = {}
        self._conversion_cache: ConversionCache = {}  # shared by the passes over a small table

    def get_schema(self, name: str) -> ColumnSchema:
        return self._get_column(name).schema

    def get_notes(self) -> list[str]:
        return list(self._notes)

    def iter_batches(self, request: ColumnRequest) -> Iterator[Batch]:
        columns = {name: self._get_column(name) for name in request.names}
        schemas = {name: column.schema for name, column in columns.items()}
        use_jit = should_use_jit(self.known_row_count * len(columns))
        for row_range in split_row_range(self.known_row_count, request.batch_size):
            batch_columns = {name: column.values[row_range] for name, column in columns.items()}
            row_count = row_range.stop - row_range.start
            is_small_table = row_count == self.known_row_count <= MAX_PYTHON_ROW_COUNT
            cache = self._conversion_cache if is_small_table else {}
            yield Batch(row_range.start, row_count, batch_columns, schemas, use_jit, conversion_cache=cache)

    def to_batch(self) -> Batch:
        """Return all rows and columns as one batch."""
        request = ColumnRequest(tuple(self.names), batch_size=max(1, self.known_row_count))
        return next(self.iter_batches(request))

    def _get_column(self, name: str) -> _Column:
        if name not in self._converted_columns:
            exact_name = name if name in self._raw_columns else self.resolve_column(name)
            values, schema = _convert_column(exact_name, self._raw_columns[exact_name])
            self._converted_columns[name] = _Column(values, self._schema_overrides.get(exact_name, schema))
        return self._converted_columns[name]


def split_row_range(row_count: int, max_size: int) -> list[slice]:
    """Split the rows into equal ranges of at most `max_size` rows: one, or an even number to balance the threads."""
    if not row_count:
        return []
    if row_count <= max_size:
        return [slice(0, row_count)]
    pair_count = -(-row_count // (2 * max_size))  # ceiling division
    range_count = 2 * pair_count
    return [
        slice(row_count * index // range_count, row_count * (index + 1) // range_count) for index in range(range_count)
    ]


def _get_common_length(columns: Mapping[str, Any]) -> int:
    """Return the length of the columns. Raise `DataError` unless all are one-dimensional and equally long."""
    for name, values in columns.items():
        if isinstance(values, str) or not hasattr(values, "__len__") or getattr(values, "ndim", 1) != 1:
            raise DataError(f"Column `{name}` is not a sequence of scalars. Pass a list or a 1-D array.")
    name_by_length = {len(values): name for name, values in columns.items()}
    if len(name_by_length) > 1:
        first_length, second_length, *_ = name_by_length
        raise DataError(
            f"`{name_by_length[first_length]}` has {format_count(first_length, 'row')} and "
            f"`{name_by_length[second_length]}` has {second_length:,}. Pass columns of equal length."
        )
    return next(iter(name_by_length), 0)


def _convert_column(name: str, values: Any) -> _Column:
    """Convert a user's column to a type that batches support, and infer its schema."""
    if type(values) is np.ndarray and values.dtype.kind in "fiub":
        return _Column(values, get_schema_for_numpy_dtype(values.dtype))
    if isinstance(values, np.ma.MaskedArray):
        return _convert_column(name, values.tolist())
    if is_from_library(values, "pandas"):
        return _convert_pandas_column(name, values)
    if getattr(getattr(values, "dtype", None), "kind", "") == "c":
        raise DataError(f"Column `{name}` contains complex numbers. Pass its real and imaginary parts as two columns.")
    if is_from_library(values, "pyarrow") and getattr(values.type, "ordered", False):
        return _convert_ordered_dictionary(values)
    if is_forked_process() and (column := _convert_without_polars(values)):
        return column
    validate_polars_thread_pool()
    series = _convert_to_series(values)
    if not series.dtype.is_numeric():
        validate_column_names([name])
    if series.dtype == pl.Datetime and isinstance(values, list | tuple | np.ndarray):
        # Polars converts a UTC offset to UTC, so the time zone is read from the original values.
        time_zone = next((item.tzinfo for item in values if getattr(item, "tzinfo", None)), None)
        return _Column(series, ColumnSchema("date", time_zone=get_time_zone_name(time_zone) if time_zone else ""))
    return _Column(to_column_values(series), get_schema_for_polars_dtype(series.dtype))


def _convert_ordered_dictionary(values: Any) -> _Column:
    """Convert an Arrow dictionary array, whose order of levels Polars does not keep."""
    chunks = getattr(values, "chunks", [values])
    labels = (str(level) for chunk in chunks for level in chunk.dictionary.to_pylist())
    levels = tuple(dict.fromkeys(map(normalize_text, labels)))
    text = pl.Series(values.cast(values.type.value_type)).cast(pl.String)
    return _Column(text, ColumnSchema("text", declared_levels=levels))


def _convert_without_polars(values: Any) -> _Column | None:
    """Convert a list or array of strings or of numbers. Return None for any other column."""
    if not isinstance(values, list | tuple | np.ndarray):
        return None
    items = [_normalize_scalar(item) for item in values]
    item_types = set(map(type, items)) - {type(None)}
    if item_types == {str}:
        labels, codes = np.unique([item or " " for item in items], return_inverse=True)
        raw_categorical = Categorical(codes, tuple(labels.tolist()))
        categorical = raw_categorical.rename_levels(list(map(normalize_text, raw_categorical.levels)))
        return _Column(categorical, ColumnSchema("text"))
    if not item_types <= {int, float, bool}:
        return None
    array = np.array([np.nan if item is None else item for item in items])
    return _Column(array, get_schema_for_numpy_dtype(array.dtype)) if array.dtype.kind in "fiub" else None


def _normalize_scalar(item: Any) -> Any:
    """Convert a NumPy or pandas scalar to the standard Python type, and each kind of missing value to None."""
    if type(item) in (str, int):
        return item
    if isinstance(item, np.datetime64 | np.timedelta64):
        return item.astype(f"{item.dtype.kind}8[us]").item()
    if isinstance(item, np.generic):
        item = item.item()
    if isinstance(item, float | Decimal):
        return None if math.isnan(item) else item
    if type(item).__name__ in ("NAType", "NaTType"):
        return None
    if hasattr(item, "to_pydatetime"):
        return item.to_pydatetime(warn=False)
    return item.to_pytimedelta() if hasattr(item, "to_pytimedelta") else item


def _convert_to_series(values: Any) -> pl.Series:
    """Convert a sequence to Polars. Mixed numeric types become floats, and other mixed types become strings."""
    if isinstance(values, pl.Series):
        return values
    if isinstance(values, np.ndarray) and values.dtype.kind in "Mm":
        time_unit, _ = np.datetime_data(values.dtype)
        return pl.Series(values if time_unit == "ns" else values.astype(f"{values.dtype.kind}8[us]"))
    if hasattr(values, "__arrow_c_stream__") or hasattr(values, "__arrow_c_array__"):
        with allow_unsupported_arrow_types():
            return pl.Series(values)
    items = list(values)
    if not set(map(type, items)) <= {str, int, type(None)}:
        items = list(map(_normalize_scalar, items))
    item_types = set(map(type, items)) - {type(None)}
    if len(item_types) <= 1 and item_types != {Fraction}:
        return pl.Series(items, strict=False)
    if all(issubclass(item_type, Real | Decimal) for item_type in item_types):
        return pl.Series([None if item is None else float(item) for item in items])
    if item_types == {date, datetime}:
        return pl.Series([datetime.combine(item, time.min) if type(item) is date else item for item in items])
    return pl.Series([None if item is None else str(item) for item in items], strict=False)


def _convert_pandas_column(name: str, series: Any) -> _Column:
    dtype = series.dtype
    if dtype.name == "category":
        return _convert_pandas_categorical(series)
    if isinstance(dtype, np.dtype) and dtype.kind != "O":
        return _convert_column(name, series.to_numpy())
    if series.dtype.name.startswith("period"):
        return _convert_column(name, series.array.to_timestamp().to_numpy())
    if dtype.kind in "iu" and hasattr(dtype, "numpy_dtype"):  # long identifiers would collide as floats
        integers = pl.Series(series.to_numpy(dtype=dtype.numpy_dtype, na_value=0))
        return _convert_column(name, integers.scatter(np.flatnonzero(series.isna()), None))
    if getattr(dtype, "storage", "") == "pyarrow":
        validate_polars_thread_pool()
        return _convert_column(name, pl.Series(series.array.__arrow_array__()))
    if dtype.kind in "fiu":
        return _convert_column(name, series.to_numpy(dtype=np.result_type(dtype.type, np.float32), na_value=np.nan))
    if dtype.kind == "M":
        utc_column = _convert_column(name, series.array.tz_convert(None).to_numpy())
        return _Column(utc_column.values, ColumnSchema("date", time_zone=get_time_zone_name(dtype.tz)))
    return _convert_column(name, series.to_numpy(dtype=object, na_value=None))


def _convert_pandas_categorical(series: Any) -> _Column:
    """Convert a categorical series without Polars, which would lose the declared order of the levels."""
    levels = tuple(
        normalize_text(str(level)).removesuffix(".0" if isinstance(level, float) else "")
        for level in series.dtype.categories
    )
    categorical = Categorical(np.asarray(series.array.codes), levels)
    if len(set(levels)) < len(levels):
        categorical = categorical.rename_levels(list(levels))
    return _Column(categorical, ColumnSchema("text", declared_levels=levels))


def is_from_library(data: object, library: str) -> bool:
    """Return whether the class of `data`, or a base class, belongs to `library`, without importing the library."""
    data_type: Any = type(data)
    return library in _get_defining_libraries(data_type)


@cache
def _get_defining_libraries(data_type: type) -> frozenset[str]:
    return frozenset(base.__module__.partition(".")[0] for base in data_type.__mro__)


def get_frame_columns(frame: Any) -> dict[str, Any]:
    """Return the columns of a Polars or pandas frame, or of a mapping, by name."""
    items = [(series.name, series) for series in frame] if isinstance(frame, pl.DataFrame) else list(frame.items())
    columns = {str(name): values for name, values in items}
    if len(columns) < len(items):
        duplicate_name, _ = Counter(str(name) for name, _ in items).most_common(1)[0]
        raise DataError(f"Two columns are named `{duplicate_name}`. Rename or drop one.")
    return columns


def get_array_columns(data: Any, names: Sequence[str] | None = None) -> dict[str, Any]:
    """Return the columns of a 1-D or 2-D array or list, named `names` or x1, x2, …

    A 1-D array is one row if it has one element per name, and otherwise one column.
    """
    try:
        array = data if isinstance(data, np.ma.MaskedArray) else np.asarray(data)
    except ValueError as error:
        raise DataError("The rows of X differ in length. Pass the same number of values in every row.") from error
    if array.dtype.kind in "US" and not isinstance(data, np.ndarray):
        array = np.asarray(data, dtype=object)
    if array.dtype.names:
        return {name: array[name] for name in array.dtype.names}
    if (array.ndim == 0 and array.dtype.kind == "O") or array.ndim > 2:
        raise DataError(
            f"Cannot read a table from this {type(data).__name__}. Pass a path, a frame, a dict or an array of rows."
        )
    if array.ndim < 2:
        array = array.reshape(1, -1) if names and len(names) == array.size else array.reshape(-1, 1)
    return dict(zip(name_array_columns(array.shape[1], names), array.T, strict=False))


def name_array_columns(column_count: int, names: Sequence[str] | None) -> Sequence[str]:
    """Return `names` if there is one for each column, or x1, x2, … if it is None."""
    if names is not None and len(names) != column_count:
        raise DataError(
            f"The array has {format_count(column_count, 'column')} and the model needs {len(names)}: "
            f"{', '.join(names[:_MAX_LISTED_NAMES])}."
        )
    return names or [f"x{index + 1}" for index in range(column_count)]


def validate_index_alignment(data: Any, values: Any, parameter_name: str) -> None:
    """Raise `DataError` if aligning `values` with `data` by pandas index would differ from aligning by position.

    A default index (0, 1, …) on either side is accepted, unless the other side is a permutation of it.
    """
    if isinstance(data, Mapping):
        data = next(filter(_has_pandas_index, data.values()), None)
    elif _has_pandas_index(values) and is_from_library(data, "dask") and hasattr(data, "index"):
        data = data.index.compute().to_series()
    if not (_has_pandas_index(data) and _has_pandas_index(values)):
        return
    if data.index.equals(values.index) or len(data) != len(values):
        return
    has_default_index = any(np.array_equal(operand.index, np.arange(len(operand))) for operand in (data, values))
    if not has_default_index or values.index.isin(data.index).all():
        raise DataError(
            f"{parameter_name} has a different index than the data, or the same index in a different order. "
            "Align it with .loc[data.index], or match rows by position with .to_numpy()."
        )


def validate_common_index(columns: Mapping[Any, Any]) -> None:
    """Raise `DataError` if the pandas Series in `columns` have different indexes: rows are matched by position."""
    indexes = [(name, values.index) for name, values in columns.items() if _has_pandas_index(values)]
    if not indexes:
        return
    first_name, first_index = indexes[0]
    for name, index in indexes[1:]:
        if not index.equals(first_index):
            raise DataError(
                f"`{first_name}` and `{name}` have different indexes. "
                "Align them with pd.DataFrame(data), or match rows by position with .to_numpy()."
            )


def _has_pandas_index(values: Any) -> bool:
    return is_from_library(values, "pandas") and hasattr(values, "index")
