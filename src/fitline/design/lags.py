"""Compute lag() and diff() as columns of a table. The time columns and the lagged columns are loaded into memory.

A lag column is named by its expression, such as "lag(y, 2)".
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial, reduce
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fitline.arrays import Floats, Ints
from fitline.data.aggregation import ColumnRequest
from fitline.data.batch import Batch, ColumnValues
from fitline.data.categorical import Categorical
from fitline.data.collect import collect_batch
from fitline.data.ordering import validate_order_column
from fitline.data.schema import ColumnSchema
from fitline.data.table import BatchFunction, Table
from fitline.data.views import ComputedColumnsView
from fitline.design.timeline import TimeIndex, Timeline
from fitline.errors import DataError, FitlineError
from fitline.formula.expression import Node, get_input_columns, quote_column_name
from fitline.formula.operations import evaluate_node, explain_non_finite_value, iter_numeric_columns
from fitline.formula.parser import Lag, parse_lag

# The first batch has missing lags and so takes the slower path through a fit. This limits its size.
_BATCH_SIZE = 400_000

# Maps a lag order to the index of the row that many periods before each row, or -1 where there is none.
LagIndexLookup = Callable[[int], Ints]


class _LagArgument(NamedTuple):
    """The unlagged values of a lag's argument, shape (row_count,), and the schema of the lag column."""

    values: Floats | Categorical
    schema: ColumnSchema


class _LagColumn(NamedTuple):
    """One lag column. `lagged_indices` is None if consecutive rows are consecutive periods."""

    lag: Lag
    argument: _LagArgument
    lagged_indices: Ints | None


@dataclass(frozen=True, eq=False)
class _LagColumnSource:
    """Computes the lag columns of any batch of a table from the table's rows in memory.

    Attributes:
        first_row_number: The table row number of the first loaded row.
        row_numbers: The ascending table row numbers of the loaded rows, or None if they are consecutive.
    """

    lag_columns: tuple[_LagColumn, ...]
    first_row_number: int
    row_numbers: Ints | None

    def compute_columns(self, batch: Batch) -> Iterator[ColumnValues]:
        """Yield the values of each lag column for the rows of `batch`."""
        current_rows = self._locate_rows(batch)
        for lag, argument, lagged_indices in self.lag_columns:
            if lagged_indices is None:
                lagged_rows = _shift_indices(current_rows, lag.period_count)
            else:
                lagged_rows = lagged_indices[current_rows]
            yield _compute_lag(lag, argument.values, current_rows, lagged_rows)

    def _locate_rows(self, batch: Batch) -> Ints | slice:
        """Return the indices of the batch's rows among the loaded rows."""
        if self.row_numbers is not None:
            return np.searchsorted(self.row_numbers, batch.row_indices)
        if batch.selected_indices is not None:
            return batch.row_indices - self.first_row_number
        start = batch.start - self.first_row_number
        return slice(start, start + batch.row_count)


def get_source_columns(names: Iterable[str], is_stored_column: Callable[[str], object]) -> tuple[str, ...]:
    """Resolve lag expressions in `names` recursively to the distinct columns that they read.

    A name for which `is_stored_column` is truthy is kept, even if it looks like a lag expression.
    """
    source_columns: list[str] = []
    for name in names:
        lag = None if is_stored_column(name) else parse_lag(name)
        if lag:
            source_columns += get_source_columns(get_input_columns(lag.argument), is_stored_column)
        else:
            source_columns.append(name)
    return tuple(dict.fromkeys(source_columns))


def get_max_lag(names: Iterable[str]) -> int:
    """Return the largest lag order among `names`, or 0 if there is no lag. The orders of nested lags add up."""
    lags = filter(None, map(parse_lag, names))
    return max((abs(lag.period_count) + get_max_lag(get_input_columns(lag.argument)) for lag in lags), default=0)


def iter_contemporaneous_inputs(name: str) -> Iterator[str]:
    """Yield `name` and the columns that it reads in the same period: diff(x) reads x, and lag(x) does not."""
    yield name
    lag = parse_lag(name)
    if lag and lag.is_difference:
        for input_name in get_input_columns(lag.argument):
            yield from iter_contemporaneous_inputs(input_name)


def add_lag_columns(batch: Batch, names: Iterable[str], get_lagged_indices: LagIndexLookup) -> Batch:
    """Add to `batch` each lag column in `names` that it does not have, with any nested lags."""
    for name in names:
        lag = None if name in batch.columns else parse_lag(name)
        if not lag:
            continue
        batch = add_lag_columns(batch, get_input_columns(lag.argument), get_lagged_indices)
        argument = _evaluate_lag_argument(lag, batch)
        lagged_values = _compute_lag(lag, argument.values, slice(None), get_lagged_indices(lag.period_count))
        batch = replace(batch.with_columns({name: lagged_values}), schemas={**batch.schemas, name: argument.schema})
    return batch


def attach_lags(
    table: Table,
    names: Iterable[str],
    timeline: Timeline,
    transform_batch: BatchFunction[Batch] = lambda batch: batch,
    history: Table | None = None,
) -> tuple[Table, Timeline]:
    """Add to `table` each lag column in `names` that it does not have.

    Args:
        transform_batch: Applied to each batch of the source columns before lags are computed.
        history: Earlier rows, which lags may also refer to.

    Returns:
        A view of the table with the lag columns, and `timeline` with its inferred time step.
    """
    lags = {name: lag for name in names if (lag := parse_lag(name)) and table.match_column(name) is None}
    for name, lag in lags.items():
        if not lag.period_count:
            other_names = (*(lags.keys() - {name}), *get_input_columns(lag.argument))
            table, timeline = attach_lags(table, sorted(other_names), timeline, transform_batch, history)
            return _attach_computed_column(table, name, lag, transform_batch), timeline
    if not lags:
        return table, timeline
    if timeline.time_column is None:
        raise FitlineError(f"{next(iter(lags))} requires a time column. Name it with order= (--order).")

    table.freeze_row_order()
    table_rows = load_columns(
        table, (*timeline.column_names, *get_source_columns(lags, table.match_column)), transform_batch
    )
    all_rows = table_rows
    if history is not None:
        history_rows = load_columns(history, tuple(table_rows.columns), transform_batch)
        all_rows = _append_history(table_rows, history_rows, timeline.time_column)
    if all_rows.schemas[timeline.time_column].dtype == "text":
        validate_order_column(table, timeline.time_column)

    time_index = TimeIndex.from_batch(all_rows, timeline)
    get_lagged_indices = cache(time_index.find_lagged_rows)
    argument_inputs = (name for lag in lags.values() for name in get_input_columns(lag.argument))
    all_rows = add_lag_columns(all_rows, argument_inputs, get_lagged_indices)
    lag_columns = {}
    for name, lag in lags.items():
        argument = _evaluate_lag_argument(lag, all_rows)
        lagged_indices = (
            None if time_index.periods is None and lag.period_count > 0 else get_lagged_indices(lag.period_count)
        )
        lag_columns[name] = _LagColumn(lag, argument, lagged_indices)

    source = _LagColumnSource(tuple(lag_columns.values()), table_rows.start, table_rows.selected_indices)
    schemas = {name: lag_column.argument.schema for name, lag_column in lag_columns.items()}
    lagged_table = ComputedColumnsView(
        table, schemas, source.compute_columns, ColumnRequest((), batch_size=_BATCH_SIZE)
    )
    return lagged_table, replace(timeline, step=time_index.step)


def _attach_computed_column(table: Table, name: str, lag: Lag, transform_batch: BatchFunction[Batch]) -> Table:
    """Add a column that depends only on its own row, and so needs no rows in memory."""
    request = reduce(ColumnRequest.union, map(table.create_group_request, get_input_columns(lag.argument)))
    schema = ColumnSchema("number", max(table.get_schema(source).machine_epsilon for source in request.names))
    return ComputedColumnsView(table, {name: schema}, partial(_compute_row_expression, lag, transform_batch), request)


def _compute_row_expression(lag: Lag, transform_batch: BatchFunction[Batch], batch: Batch) -> list[ColumnValues]:
    return [_evaluate_lag_argument(lag, transform_batch(batch)).values]


def _evaluate_lag_argument(lag: Lag, batch: Batch) -> _LagArgument:
    """Evaluate the argument of `lag` on `batch`. Only the plain lag of a column may be text."""
    expression = lag.argument
    if expression.is_column and not lag.is_difference:
        schema = batch.schemas[expression.name]
        values = (
            batch.get_categorical(expression.name) if schema.dtype == "text" else batch.get_numbers(expression.name)
        )
        return _LagArgument(
            values,
            ColumnSchema(schema.dtype, schema.machine_epsilon, schema.declared_levels, time_zone=schema.time_zone),
        )

    for name in iter_numeric_columns(expression):
        if batch.schemas[name].dtype == "text":
            raise DataError(
                f"Column `{name}` is text, so diff() and arithmetic do not apply to it. "
                f"Use lag({quote_column_name(name)})."
            )
    numeric_values = evaluate_node(expression, batch)
    if not expression.is_column:
        _validate_finite_values(expression, numeric_values, batch)
    epsilon = max(batch.schemas[name].machine_epsilon for name in get_input_columns(expression))
    return _LagArgument(numeric_values, ColumnSchema("number", epsilon))


def _validate_finite_values(expression: Node, values: Floats, batch: Batch) -> None:
    """Raise `DataError` for the first row in which `expression` is not finite although no input is missing."""
    if np.isfinite(values).all():
        return
    has_missing_input = np.any([batch.find_missing(name) for name in get_input_columns(expression)], axis=0)
    invalid_rows = np.flatnonzero(~np.isfinite(values) & ~has_missing_input)
    if len(invalid_rows):
        row_index = invalid_rows[0]
        cause = explain_non_finite_value(expression, batch.take_rows(np.array([row_index])))
        raise DataError(
            f"In {batch.describe_row(row_index)}, {cause}. Correct or clear that value, or change the term."
        )


def _compute_lag(
    lag: Lag, values: Floats | Categorical, current_rows: Ints | slice, lagged_rows: Ints | slice
) -> Floats | Categorical:
    """Return values[lagged_rows] for a lag, or values[current_rows] - values[lagged_rows] for a difference."""
    if isinstance(values, Categorical):
        lagged_codes = _take_with_fill(values.codes, lagged_rows, fill_value=-1)
        return Categorical(lagged_codes.astype(np.intp), values.levels)
    lagged_values = _take_with_fill(values, lagged_rows, fill_value=np.nan)
    return np.asarray(values[current_rows] - lagged_values if lag.is_difference else lagged_values, dtype=np.float64)


def _take_with_fill(values: NDArray[Any], indices: Ints | slice, fill_value: float) -> NDArray[Any]:
    """Return values[indices], with `fill_value` at each negative index, including those that a slice spans."""
    if not isinstance(indices, slice):
        return np.where(indices < 0, fill_value, values[indices])
    available_values = values[max(indices.start, 0) : max(indices.stop, 0)]
    fill_count = min(indices.stop, 0) - indices.start
    if fill_count <= 0:
        return available_values
    return np.concatenate([np.full(fill_count, fill_value), available_values])


def _shift_indices(indices: Ints | slice, lag_order: int) -> Ints | slice:
    """Subtract `lag_order` from `indices`. A negative result means that there is no such row."""
    if isinstance(indices, slice):
        return slice(indices.start - lag_order, indices.stop - lag_order)
    return (indices - lag_order).clip(-1)


def load_columns(table: Table, names: tuple[str, ...], transform_batch: BatchFunction[Batch]) -> Batch:
    """Load all rows of the columns `names` into one batch."""
    request = reduce(ColumnRequest.union, map(table.create_group_request, names))
    return collect_batch(table, request, transform_batch)


def _append_history(table_rows: Batch, history_rows: Batch, time_column: str) -> Batch:
    """Append to `table_rows` those `history_rows` that precede all of them in time."""
    first_time = np.fmin.reduce(table_rows.get_numbers(time_column))
    earlier_rows = history_rows.take_rows(history_rows.get_numbers(time_column) < first_time)
    columns: dict[str, ColumnValues] = {}
    for name in table_rows.columns:
        if table_rows.schemas[name].dtype == "text":
            columns[name] = pl.concat(
                [table_rows.get_categorical(name).to_series(), earlier_rows.get_categorical(name).to_series()]
            )
        else:
            columns[name] = np.concatenate([table_rows.get_numbers(name), earlier_rows.get_numbers(name)])
    return Batch(0, table_rows.row_count + earlier_rows.row_count, columns, table_rows.schemas)
