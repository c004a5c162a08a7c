"""Predictions for a whole table. On a Dask cluster the results stay on the workers until they are computed."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import cast

import numpy as np
import polars as pl

from fitline.arrays import Floats
from fitline.backends.dask import DaskTable
from fitline.data.aggregation import ColumnRequest, Value
from fitline.data.batch import Batch
from fitline.data.collect import find_losslessly_typed_columns, get_output_columns
from fitline.data.memory import MemoryTable
from fitline.data.table import Table
from fitline.io.writing import write_frames
from fitline.output import validate_output_path
from fitline.prediction.intervals import compute_intervals
from fitline.prediction.partition_manifest import find_stale_partitions, write_manifest
from fitline.prediction.row_warnings import RowWarningCounts, build_row_notes
from fitline.results.fitted_model import FittedModel

_RESULT_COLUMNS = ("prediction", "ci_low", "ci_high", "pi_low", "pi_high", "note")
_NOTE_INDEX = _RESULT_COLUMNS.index("note")

_WarningReporter = Callable[[RowWarningCounts], None]


def predict_table(fit: FittedModel, table: Table) -> Floats:
    """Predict one value for each row, in row order."""
    # For a table in memory, each thread writes directly into the output, which saves a concatenation.
    output = np.empty(table.known_row_count) if isinstance(table, MemoryTable) else None

    def predict_batch(batch: Batch) -> tuple[Floats, RowWarningCounts]:
        rows = fit.evaluate_all_rows(batch)
        if output is None:
            return rows.predictions, RowWarningCounts.from_rows(fit, rows)
        output[batch.start : batch.start + batch.row_count] = rows.predictions
        return np.empty(0), RowWarningCounts.from_rows(fit, rows)

    chunks = list(
        _iterate_and_report_warnings(
            table.map_batches(fit.design.build_column_request(include_target=False), predict_batch)
        )
    )
    return np.concatenate([np.empty(0), *chunks]) if output is None else output


def _iterate_and_report_warnings(
    batch_results: Iterable[tuple[Value, RowWarningCounts]],
    report_warnings: _WarningReporter = RowWarningCounts.emit_warnings,
) -> Iterator[Value]:
    """Yield each batch's value, then call `report_warnings` once with the total counts."""
    total_counts = RowWarningCounts()
    for value, batch_counts in batch_results:
        total_counts = total_counts.merge(batch_counts)
        yield value
    report_warnings(total_counts)


@dataclass(frozen=True)
class IntervalRequest:
    """The specification of a table of predictions and intervals.

    Attributes:
        fit: The model that predicts.
        level: The confidence level of both intervals.
        weight_column: The column with the precision weight of each new observation.
        input_columns: The input columns that are copied in front of the result columns.
        typed_columns: The `input_columns` that are converted to numbers or dates.
    """

    fit: FittedModel
    level: float
    weight_column: str | None = None
    input_columns: tuple[str, ...] = ()
    typed_columns: frozenset[str] = frozenset()

    def with_input_columns(self, table: Table, *, as_written: bool) -> "IntervalRequest":
        """Return a request that also copies the table's columns.

        With `as_written` they keep their raw text. Otherwise they are converted where that is lossless.
        """
        typed_columns = frozenset[str]() if as_written else find_losslessly_typed_columns(table)
        return replace(self, input_columns=tuple(table.names), typed_columns=typed_columns)

    @property
    def result_column_names(self) -> list[str]:
        """The names of the added columns. A name that an input column already has gets a suffix."""
        base_names = list(_RESULT_COLUMNS)
        if self.fit.design.formula.is_transformed:
            base_names.append("mean")
        input_names = {name.casefold() for name in self.input_columns}
        names = []
        for name in base_names:
            while name in input_names:
                name += "_fitline"
            names.append(name)
        return names

    def build_column_request(self) -> ColumnRequest:
        """Build the request for the columns that `compute_batch` reads."""
        column_request = self.fit.design.build_column_request(
            include_target=False, elements_per_row=2 * len(self.fit.design_spec.column_keys)
        )
        column_request = column_request.with_columns(self.weight_column, *self.input_columns)
        return replace(column_request, raw_text_columns=frozenset(self.input_columns))

    def compute_batch(self, batch: Batch) -> tuple[pl.DataFrame, RowWarningCounts]:
        """Compute the result rows of one batch, and count those that need a warning."""
        rows = self.fit.evaluate_all_rows(batch)
        intervals = compute_intervals(self.fit, rows, self.level, self.weight_column)
        columns: list[Floats | pl.Series] = list(intervals.values())
        columns.insert(_NOTE_INDEX, build_row_notes(self.fit, rows))
        results = [pl.Series(name, values) for name, values in zip(self.result_column_names, columns, strict=True)]
        inputs = get_output_columns(batch, self.input_columns, self.typed_columns)
        counts = RowWarningCounts.from_rows(self.fit, rows, include_predicted=bool(self.input_columns))
        return pl.DataFrame([*inputs, *results]), counts

    def iterate_frames(
        self, table: Table, report_warnings: _WarningReporter = RowWarningCounts.emit_warnings
    ) -> Iterator[pl.DataFrame]:
        """Yield a frame for each batch, or one empty frame for a table without rows."""
        is_empty = True
        batch_results = table.map_batches(self.build_column_request(), self.compute_batch)
        for frame in _iterate_and_report_warnings(batch_results, report_warnings):
            is_empty = False
            yield frame
        if is_empty:
            yield self.make_empty_frame()

    def make_empty_frame(self) -> pl.DataFrame:
        """Return a frame with the result's columns and no rows."""
        result_schema = {
            name: pl.String if index == _NOTE_INDEX else pl.Float64
            for index, name in enumerate(self.result_column_names)
        }
        return pl.DataFrame(schema=dict.fromkeys(self.input_columns, pl.String) | result_schema)


def predict_lazily(fit: FittedModel, table: DaskTable) -> Floats:
    """Return a Dask array with one chunk for each partition. It is annotated as the NumPy array that it replaces."""
    _validate_feature_columns(fit, table)
    return cast(Floats, table.map_to_array(lambda partition: predict_table(fit, partition)))


def compute_intervals_lazily(request: IntervalRequest, table: DaskTable) -> pl.DataFrame:
    """Return a Dask frame with the table's partitions. It is annotated as the Polars frame that it replaces."""
    _validate_feature_columns(request.fit, table)
    frame = table.map_partitions(
        lambda partition: pl.concat(request.iterate_frames(partition)), request.make_empty_frame()
    )
    return cast(pl.DataFrame, frame)


def write_partitions(request: IntervalRequest, table: Table, pattern: Path) -> None:
    """Write a file for each partition, with its index in place of the `*` in `pattern`.

    The files that an earlier run wrote for more partitions are deleted.
    """
    partition_count = len(table.partition_row_counts) if isinstance(table, DaskTable) else 1
    paths = [pattern.with_name(pattern.name.replace("*", f"{index:05}")).resolve() for index in range(partition_count)]
    stale_paths = find_stale_partitions(pattern, paths)
    for path in (*paths, *stale_paths):
        validate_output_path(path, table.paths)

    def write_partition(index: int, partition: Table) -> RowWarningCounts:
        reported_counts: list[RowWarningCounts] = []
        write_frames(request.iterate_frames(partition, reported_counts.append), paths[index])
        return reported_counts[0]

    if isinstance(table, DaskTable):
        _validate_feature_columns(request.fit, table)
        counts = reduce(RowWarningCounts.merge, table.compute_tasks(table.create_indexed_tasks(write_partition)))
    else:
        counts = write_partition(0, table)
    for path in stale_paths:
        path.unlink()
    write_manifest(pattern, paths)
    counts.emit_warnings()


def _validate_feature_columns(fit: FittedModel, table: DaskTable) -> None:
    """Raise for a missing feature column now, instead of when the lazy result is first computed."""
    for name in fit.design.feature_columns:
        table.get_schema(name)
