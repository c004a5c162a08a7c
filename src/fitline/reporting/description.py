"""A summary of each column of a table, as fitline parses it."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from fitline.data.aggregation import Aggregation, ColumnRequest
from fitline.data.batch import Batch
from fitline.data.schema import ColumnType
from fitline.data.sentinels import describe_sentinel_value
from fitline.data.table import Table
from fitline.data.views import merge_variant_levels
from fitline.errors import DataError, format_count
from fitline.text.grid import Grid, wrapped
from fitline.text.numbers import format_days, format_number

_DISPLAYED_LEVEL_COUNT = 3
_MAX_DISPLAYED_LEVEL_LENGTH = 20
_MAX_COUNTED_LEVELS = 20_000
_RESULT_SCHEMA = {"column": pl.String, "kind": pl.String, "gaps": pl.Int64, "levels": pl.Int64, "values": pl.String}


@dataclass(frozen=True, repr=False)
class Description:
    """A summary of a parsed table. It prints as one line per column, followed by the notes.

    Attributes:
        rows: The number of rows.
        columns: `column, kind, gaps, levels, values`, where `kind` is the data type, `gaps` is the number of missing
            values, and `values` is the range or the most frequent levels. A file with variable labels adds `label`.
        notes: One sentence for each parsing decision, and for each column that `fit` would reject.

    Example:
        >>> fl.describe(houses).columns.filter(column="zone")["levels"].item()
        4
    """

    rows: int
    columns: pl.DataFrame
    notes: list[str]

    def __repr__(self) -> str:
        heading = f"{format_count(self.rows, 'row')}, {format_count(self.columns.height, 'column')}"
        sections = [heading, str(Grid.from_frame(self.columns))]
        if self.notes:
            sections.append("\n".join(["Notes", *(wrapped(note, "- ") for note in self.notes)]))
        return "\n\n".join(filter(None, sections))


@dataclass(frozen=True)
class _ColumnSummary:
    """A column's missing value count, its range or level counts, and its first parse error."""

    missing_count: int = 0
    minimum: float = math.inf
    maximum: float = -math.inf
    level_counts: Counter[str] = field(default_factory=Counter)
    error_message: str = ""

    @staticmethod
    def from_batch(batch: Batch, column_name: str, dtype: ColumnType) -> "_ColumnSummary":
        try:
            if dtype in ("text", "boolean"):
                level_counts = Counter(batch.get_categorical(column_name).count_levels())
                return _ColumnSummary(batch.row_count - level_counts.total(), level_counts=level_counts)
            values = batch.get_numbers(column_name)
        except DataError as error:
            return _ColumnSummary(error_message=str(error))
        observed_values = values[~np.isnan(values)]
        return _ColumnSummary(
            missing_count=batch.row_count - len(observed_values),
            minimum=observed_values.min(initial=math.inf),
            maximum=observed_values.max(initial=-math.inf),
        )

    def merge(self, other: "_ColumnSummary") -> "_ColumnSummary":
        level_counts = self.level_counts
        if len(level_counts) <= _MAX_COUNTED_LEVELS:
            level_counts = level_counts + other.level_counts
        return _ColumnSummary(
            missing_count=self.missing_count + other.missing_count,
            minimum=min(self.minimum, other.minimum),
            maximum=max(self.maximum, other.maximum),
            level_counts=level_counts,
            error_message=self.error_message or other.error_message,
        )

    def format_values(self, dtype: ColumnType) -> str:
        """Format the most frequent levels or the range. The result is empty if every value is missing."""
        if self.error_message:
            return "see the notes"
        if self.level_counts:
            top_levels = self.level_counts.most_common(_DISPLAYED_LEVEL_COUNT)
            labels = [f"{level[:_MAX_DISPLAYED_LEVEL_LENGTH]} ({count:,})" for level, count in top_levels]
            if len(self.level_counts) > _DISPLAYED_LEVEL_COUNT:
                labels.append("…")
            return ", ".join(labels)
        if self.minimum > self.maximum:
            return ""
        if dtype == "date":
            return f"{format_days(self.minimum)} to {format_days(self.maximum)}"
        return f"{format_number(self.minimum, 6)} to {format_number(self.maximum, 6)}"


@dataclass(frozen=True)
class _TableSummary:
    row_count: int
    columns: dict[str, _ColumnSummary]


@dataclass(frozen=True)
class _TableSummaryAggregation(Aggregation[_TableSummary]):
    """Count the rows and summarize each column in `dtypes`."""

    dtypes: Mapping[str, ColumnType]

    @property
    def required_columns(self) -> ColumnRequest:
        return ColumnRequest(tuple(self.dtypes))

    def compute_batch(self, batch: Batch) -> _TableSummary:
        columns = {name: _ColumnSummary.from_batch(batch, name, dtype) for name, dtype in self.dtypes.items()}
        return _TableSummary(batch.row_count, columns)

    def merge(self, earlier: _TableSummary, later: _TableSummary) -> _TableSummary:
        columns = {name: earlier.columns[name].merge(later.columns[name]) for name in self.dtypes}
        return _TableSummary(earlier.row_count + later.row_count, columns)


def describe_table(table: Table) -> Description:
    """Summarize every column. A column that cannot be parsed produces a note instead of an exception."""
    dtypes = {name: table.get_schema(name).dtype for name in table.names}
    labels = [table.variable_labels.get(name) for name in table.names]
    table = merge_variant_levels(table, dtypes)
    summary = table.try_aggregate(_TableSummaryAggregation(dtypes))
    if summary is None:
        summary = _TableSummary(0, dict.fromkeys(dtypes, _ColumnSummary()))

    notes = list(table.get_notes())
    records = []
    for name, column in summary.columns.items():
        dtype = dtypes[name]
        level_count = len(column.level_counts) or None
        records.append((name, dtype, column.missing_count, level_count, column.format_values(dtype)))
        note = column.error_message or describe_sentinel_value(table, name, (column.minimum, column.maximum))
        if note:
            notes.append(note)
    columns = pl.DataFrame(records, _RESULT_SCHEMA, orient="row")
    if any(labels):
        columns = columns.with_columns(label=pl.Series(labels, dtype=pl.String))
    return Description(summary.row_count, columns, notes)
