"""The layout of a forecast: the recent history and the future periods of each entity, on a regular grid."""

from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import NamedTuple

import numpy as np
import polars as pl

from fitline.arrays import Ints, Mask
from fitline.data.batch import Batch
from fitline.data.collect import collect_frame, concatenate_frames
from fitline.data.memory import MemoryTable, get_frame_columns
from fitline.data.table import Table
from fitline.data.text_parsing import SECONDS_PER_DAY
from fitline.data.time_zones import is_utc_offset, parse_utc_offset
from fitline.design.design import Design
from fitline.design.lags import add_lag_columns, get_source_columns
from fitline.design.timeline import TimeIndex, Timeline, TimeStep
from fitline.errors import DataError, FitlineError

_MAX_STEPS = 100_000
_MAX_GRID_SIZE = 10_000_000
_SATURDAY = 6
_SHORTEST_MONTH_DAYS = 28
_LONGEST_MONTH_DAYS = 31


@dataclass(frozen=True)
class ForecastGrid:
    """For each entity, `history_length` periods up to its forecast origin, followed by `horizon` future periods.

    An entity's origin is its last period with a known target.

    Attributes:
        observed_rows: The supplied rows with their lag columns.
        time_index: The time index of `observed_rows`, which omits rows with a missing time.
        frame: One row for each grid position, by entity and then by period.
        requested_indices: The requested forecasts, as flat indices into an array of shape (entity_count, horizon).
        source_rows: The index into `observed_rows`, or −1, shape (entity_count, history_length + horizon).
    """

    observed_rows: Batch
    time_index: TimeIndex
    frame: pl.DataFrame
    history_length: int
    horizon: int
    requested_indices: Ints
    source_rows: Ints

    @staticmethod
    def from_history(design: Design, history: Table, future: int | Table, history_length: int) -> "ForecastGrid":
        """Extend each entity's history by `future` periods or, if `future` is a table, up to its rows."""
        timeline = design.timeline
        target_column = design.formula.target_column
        frame, future_row_count = _read_rows(design, history, future)
        rows = convert_to_batch(design, frame)
        time_index = TimeIndex.from_batch(rows, timeline)
        rows = add_lag_columns(rows, (target_column, *design.feature_columns), cache(time_index.find_lagged_rows))
        frame = frame.with_columns(pl.Series(target_column, rows.get_numbers(target_column)))
        row_indices = time_index.sorted_row_indices
        entity_count, entities, steps = _locate_origins(
            time_index, ~np.isnan(rows.get_numbers(target_column)[row_indices])
        )

        is_future_row = row_indices >= frame.height - future_row_count
        if np.count_nonzero(is_future_row & (entities >= 0) & (steps > 0)) < future_row_count:
            raise _create_not_future_error(design)
        horizon = future if isinstance(future, int) else int(steps[is_future_row].max())
        _validate_grid_size(design, entity_count, history_length, horizon)

        source_rows = np.full((entity_count, history_length + horizon), -1)
        is_on_grid = (entities >= 0) & (-history_length < steps) & (steps <= horizon)
        source_rows[entities[is_on_grid], steps[is_on_grid] + history_length - 1] = row_indices[is_on_grid]
        if future_row_count:
            flat_indices = (entities * horizon + steps - 1)[is_future_row]
            requested_indices = flat_indices[np.argsort(row_indices[is_future_row])]
        else:
            requested_indices = np.arange(entity_count * horizon)
        time_zone = rows.schemas[str(timeline.time_column)].time_zone
        grid_frame = _build_grid_frame(frame, source_rows, history_length, timeline, time_index.step, time_zone)
        return ForecastGrid(rows, time_index, grid_frame, history_length, horizon, requested_indices, source_rows)

    @property
    def entity_count(self) -> int:
        """The number of entities that have a forecast origin."""
        return len(self.source_rows)

    @property
    def future_indices(self) -> Ints:
        """The indices of the future rows of `frame`, shape (entity_count, horizon)."""
        return np.arange(self.source_rows.size).reshape(self.source_rows.shape)[:, self.history_length :]


def convert_to_batch(design: Design, frame: pl.DataFrame) -> Batch:
    """Convert `frame` to a batch, with the column schemas and time zones of the training data."""
    utc_columns = [name for name, dtype in frame.schema.items() if getattr(dtype, "time_zone", None) in (None, "UTC")]
    zoned_schemas = {
        name: schema for name, schema in design.schemas.items() if schema.time_zone and name in utc_columns
    }
    return design.apply_training_schemas(MemoryTable(get_frame_columns(frame), zoned_schemas).to_batch())


def _validate_grid_size(design: Design, entity_count: int, history_length: int, horizon: int) -> None:
    if not entity_count:
        raise DataError(
            f"The history has no row with both `{design.timeline.time_column}` and `{design.formula.target_column}`. "
            "Pass a history with at least one such row."
        )
    if horizon > _MAX_STEPS or entity_count * (history_length + horizon) > _MAX_GRID_SIZE:
        raise FitlineError(
            f"A forecast of {horizon:,} steps for {entity_count:,} series is too large: the limits are "
            f"{_MAX_STEPS:,} steps and {_MAX_GRID_SIZE:,} rows. Request fewer steps."
        )


def _read_rows(design: Design, history: Table, future: int | Table) -> tuple[pl.DataFrame, int]:
    """Return the history followed by any future rows, and the future row count. A future target is never read."""
    key_columns = design.timeline.column_names
    target_column = design.formula.target_column
    names = get_source_columns((*key_columns, target_column, *design.feature_columns), lambda _: False)
    history_frame = collect_frame(history, names, design.apply_training_schemas)
    if history_frame.is_empty():
        raise DataError("The history has no rows. Pass the rows up to the time at which the forecast starts.")
    if isinstance(future, int):
        return history_frame, 0

    target_sources = get_source_columns([target_column], lambda _: False)
    excluded_matches = {future.match_column(name) for name in target_sources} | {None}
    future_columns = [
        name for name in names if name in key_columns or future.match_column(name) not in excluded_matches
    ]
    future_frame = collect_frame(future, future_columns, design.apply_training_schemas)
    if future_frame.is_empty():
        raise DataError("There are no future rows. Pass at least one row, or a number of steps.")
    try:
        combined = concatenate_frames([history_frame, future_frame])
    except pl.exceptions.PolarsError as error:
        raise DataError(f"The column types of the future rows do not match those of the history: {error}") from error

    history_count = history_frame.height
    is_target_missing = combined[target_sources[0]].cast(pl.Float64, strict=False).fill_nan(None).is_null()
    is_superseded = is_target_missing & ~combined.select(pl.struct(key_columns).is_last_distinct()).to_series()
    rows_with_target = combined[:history_count].filter(~is_target_missing[:history_count])
    if not combined[history_count:].join(rows_with_target, key_columns, "semi").is_empty():
        raise _create_not_future_error(design)
    return combined.filter(~is_superseded | (pl.int_range(pl.len()) >= history_count)), future_frame.height


def _create_not_future_error(design: Design) -> DataError:
    message = (
        f"Each future row needs a `{design.timeline.time_column}` after the last known `{design.formula.target_column}`"
    )
    if design.timeline.entity_column:
        message += f" of its `{design.timeline.entity_column}`, which must be in the history"
    return DataError(f"{message}. For other rows, use predict or intervals.")


class _OriginOffsets(NamedTuple):
    """For each row in time order: its entity index (−1 if that has no origin), and its periods since the origin."""

    entity_count: int
    entities: Ints
    steps: Ints


def _locate_origins(time_index: TimeIndex, has_target: Mask) -> _OriginOffsets:
    row_count = len(has_target)
    if not row_count:
        return _OriginOffsets(0, np.empty(0, dtype=np.intp), np.empty(0, dtype=np.intp))
    origins = np.maximum.reduceat(np.where(has_target, np.arange(row_count), -1), time_index.entity_starts)
    has_origin = origins >= 0
    entity_sizes = np.diff(time_index.entity_starts, append=row_count)
    periods = time_index.period_numbers
    entities = np.repeat(np.where(has_origin, np.cumsum(has_origin) - 1, -1), entity_sizes)
    return _OriginOffsets(int(has_origin.sum()), entities, periods - np.repeat(periods[origins], entity_sizes))


def _build_grid_frame(
    frame: pl.DataFrame, source_rows: Ints, history_length: int, timeline: Timeline, step: TimeStep, time_zone: str
) -> pl.DataFrame:
    """Gather the grid's rows. A position without a row gets its time and its entity's time-invariant columns."""
    time_column = str(timeline.time_column)
    entity_count, period_count = source_rows.shape
    grid_frame = frame.select(pl.all().gather(pl.Series(source_rows.ravel()).replace(-1, None)))
    origin_rows = frame[np.repeat(source_rows[:, history_length - 1], period_count)]
    invariant_columns = []
    if timeline.entity_column:
        is_invariant = frame.group_by(timeline.entity_column).agg(
            (pl.all().drop_nulls().n_unique() <= 1) & (pl.len() > 2)
        )
        invariant_columns = [
            column.name for column in is_invariant if column.name == timeline.entity_column or column.all()
        ]
    steps = pl.Series(np.tile(np.arange(period_count) - history_length + 1, entity_count))
    origin_times = origin_rows[time_column]
    observed_times = frame[time_column].drop_nulls()
    if is_utc_offset(time_zone) and isinstance(origin_times.dtype, pl.Datetime):
        # Polars' calendar arithmetic supports only named time zones.
        offset = timedelta(days=parse_utc_offset(time_zone))
        naive_dtype = pl.Datetime(origin_times.dtype.time_unit)
        local_origins = origin_times.to_physical().cast(naive_dtype) + offset
        local_observed = observed_times.to_physical().cast(naive_dtype) + offset
        local_times = _advance_times(local_origins, steps, step, local_observed)
        times = (local_times - offset).to_physical().cast(origin_times.dtype)
    else:
        times = _advance_times(origin_times, steps, step, observed_times)
    filled_columns = [grid_frame[name].fill_null(origin_rows[name]) for name in invariant_columns]
    return grid_frame.with_columns(*filled_columns, grid_frame[time_column].fill_null(times))


def _advance_times(times: pl.Series, steps: pl.Series, step: TimeStep, observed_times: pl.Series) -> pl.Series:
    """Add `steps` periods to `times` by calendar arithmetic.

    If each row is one period, weekday data advances by business days, and other future times are null.
    """
    if times.dtype in (pl.Duration, pl.Time) and step.unit != "row":
        elapsed = (steps * round(step.size * SECONDS_PER_DAY * 1e3)).cast(pl.Duration("ms"))
        return times + elapsed if times.dtype == pl.Duration else times.clear(len(times))
    if step.unit == "number":
        step_size = int(step.size) if times.dtype.is_integer() and step.size.is_integer() else step.size
        return times + steps * step_size
    if step.unit == "row":
        is_weekday_data = (
            times.dtype in (pl.Date, pl.Datetime)
            and (observed_times.dt.weekday() < _SATURDAY).all()
            and observed_times.dt.date().is_unique().any()
        )
        return times.dt.add_business_days(steps) if is_weekday_data else times.clear(len(times))
    if step.unit == "month":
        return _add_months(times, steps * round(step.size), observed_times)
    is_whole_days = step.size > 0.5 and abs(step.size - round(step.size)) < 1e-3
    if is_whole_days:
        return times.dt.offset_by((steps * round(step.size)).cast(pl.String) + "d")
    step_seconds = step.size * SECONDS_PER_DAY
    step_microseconds = round(step_seconds * 1e6, -3 if step_seconds >= 0.5 else 0)
    return times.dt.offset_by((steps * int(step_microseconds)).cast(pl.String) + "us")


def _get_business_month_end(times: pl.Series) -> pl.Series:
    return times.dt.month_end().dt.add_business_days(0, roll="backward")


def _add_months(times: pl.Series, month_counts: pl.Series, observed_times: pl.Series) -> pl.Series:
    """Add months, and restore the usual day of the month if a short month truncated it in `times`."""
    shifted = times.dt.offset_by(month_counts.cast(pl.String) + "mo")
    is_month_end = (observed_times.dt.month_end() == observed_times).all()
    if not is_month_end and (_get_business_month_end(observed_times) == observed_times).all():
        return _get_business_month_end(shifted)
    usual_day = _LONGEST_MONTH_DAYS if is_month_end else int(observed_times.dt.day().to_numpy().max())
    if usual_day <= _SHORTEST_MONTH_DAYS:
        return shifted
    if not (observed_times.dt.day() == observed_times.dt.days_in_month().clip(None, usual_day)).all():
        return shifted
    day_corrections = shifted.dt.days_in_month().clip(None, usual_day) - shifted.dt.day()
    return shifted.dt.offset_by(day_corrections.cast(pl.String) + "d")
