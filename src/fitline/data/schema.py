"""The schema of a column: its logical type and, for columns parsed from text, its text format."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import polars as pl

from fitline.arrays import EPSILON

ColumnType = Literal["number", "boolean", "date", "text", "empty", "other"]


@dataclass(frozen=True)
class ColumnSchema:
    """The logical type of a column, and the format in which its values are parsed if they are stored as text.

    Attributes:
        dtype: The logical type. "empty" means that every value is missing.
        machine_epsilon: The relative precision of the stored numbers.
        declared_levels: The levels of a categorical column in their declared order, if the source declares one.
        decimal_separator: "." or ","; "" if no value determines it; "?" if the values parse differently with each.
        date_formats: The date format, or two candidates if the order of day and month is ambiguous.
        is_plain_numeric: Whether the Polars number parser can read the text without preprocessing.
        time_zone: The zone that determines calendar components: an IANA name such as "Europe/Berlin", or a UTC offset
            such as "+05:30".
        temporal_unit: The original type of a time or duration column, whose values are converted to days.
        unit_suffix: The unit that follows each number, such as "kg", or `MAGNITUDE_SUFFIX`.
        currency: The currency symbol of the amounts.
        has_ambiguous_grouping: Whether the numbers are so small that "7,250" may be a typo for 7.25.
        percent_scale: Whether a workbook cell displayed as 45% is read as 45 ("shown") or as 0.45 ("stored"), or "text"
            if the values are written with a percent sign.
        null_tokens: The values that the user declared to be missing, with `gaps=`.
    """

    dtype: ColumnType
    machine_epsilon: float = EPSILON
    declared_levels: tuple[str, ...] = ()
    decimal_separator: str = ""
    date_formats: tuple[str, ...] = ()
    is_plain_numeric: bool = False
    time_zone: str = ""
    temporal_unit: Literal["", "time_of_day", "duration"] = ""
    unit_suffix: str = ""
    currency: str = ""
    has_ambiguous_grouping: bool = False
    percent_scale: Literal["", "shown", "stored", "text"] = ""
    null_tokens: tuple[str, ...] = ()

    @property
    def is_free_text(self) -> bool:
        """Whether the column is text without declared levels."""
        return self.dtype == "text" and not self.declared_levels


MAGNITUDE_SUFFIX = "×"  # The `unit_suffix` of a column in which suffixes such as K and M are multipliers.
FLOAT64_SCHEMA = ColumnSchema("number")
FLOAT32_SCHEMA = ColumnSchema("number", machine_epsilon=float(np.finfo(np.float32).eps))
_FLOAT16_SCHEMA = ColumnSchema("number", machine_epsilon=float(np.finfo(np.float16).eps))

_COLUMN_TYPE_BY_POLARS_TYPE: dict[object, ColumnType] = {
    pl.Boolean: "boolean",
    pl.Date: "date",
    pl.String: "text",
    pl.Categorical: "text",
    pl.Null: "empty",
}


def declare_null_tokens(schema: ColumnSchema, null_tokens: Sequence[str] | None) -> ColumnSchema:
    """Record a user's null tokens in a schema, so that a model applies them to new rows too."""
    return replace(schema, null_tokens=tuple(map(str, null_tokens))) if null_tokens else schema


def get_schema_for_numpy_dtype(dtype: np.dtype[np.generic]) -> ColumnSchema:
    """Return the schema of a numeric or Boolean NumPy array."""
    if dtype == np.float64 or dtype.kind in "iu":
        return FLOAT64_SCHEMA
    if dtype.kind == "b":
        return ColumnSchema("boolean")
    return ColumnSchema("number", machine_epsilon=max(EPSILON, float(np.finfo(dtype.str).eps)))


def get_schema_for_polars_dtype(dtype: pl.DataType) -> ColumnSchema:
    """Return the schema of a Polars column."""
    if dtype.is_numeric():
        if dtype == pl.Float16:
            return _FLOAT16_SCHEMA
        return FLOAT32_SCHEMA if dtype == pl.Float32 else FLOAT64_SCHEMA
    if dtype == pl.Duration:
        return ColumnSchema("number", temporal_unit="duration")
    if dtype == pl.Time:
        return ColumnSchema("number", temporal_unit="time_of_day")
    if isinstance(dtype, pl.Datetime):
        return ColumnSchema("date", time_zone=dtype.time_zone or "")
    if isinstance(dtype, pl.Enum):
        return ColumnSchema("text", declared_levels=tuple(dtype.categories))
    return ColumnSchema(_COLUMN_TYPE_BY_POLARS_TYPE.get(dtype.base_type(), "other"))
