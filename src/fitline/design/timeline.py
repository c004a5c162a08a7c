"""Time indexing: the order of rows within each entity, the time step, and the lookup of lagged rows."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fitline.arrays import Floats, Ints, Mask
from fitline.data.batch import Batch
from fitline.data.categorical import compact_codes
from fitline.data.groups import encode_groups
from fitline.data.text_parsing import SECONDS_PER_DAY
from fitline.data.threads import map_in_threads
from fitline.errors import DataError, FitlineError, RepeatedTimeError
from fitline.formula.parser import MAX_LAG
from fitline.options.rows import Order

ROW_STEP_USAGE = 'order=fl.Order(column, step="row") (--time-step row)'

_DAYS_PER_STEP = {
    "second": 1 / SECONDS_PER_DAY,
    "minute": 60 / SECONDS_PER_DAY,
    "hour": 1 / 24,
    "day": 1.0,
    "week": 7.0,
}
_MONTHS_PER_STEP = {"month": 1.0, "quarter": 3.0, "year": 12.0}
_NAMED_STEPS_BY_UNIT = {"day": _DAYS_PER_STEP, "month": _MONTHS_PER_STEP, "row": {"row": 1.0}, "number": {}}
_SECONDS_PER_TICK = {"ms": 1e-3, "us": 1e-6, "ns": 1e-9}
_MINUTES_PER_DAY = 1440

_STEP_RELATIVE_TOLERANCE = 1e-6
_MAX_NON_CALENDAR_DAYS = 24  # dates that are further apart may be spaced by calendar months
_MAX_STEP_COUNT = 2**40  # between consecutive rows, to prevent integer overflow
# Tolerances on an integer number of steps. Daylight saving time makes some days an hour shorter or longer.
_STEP_COUNT_ABSOLUTE_TOLERANCE = 0.1
_STEP_COUNT_RELATIVE_TOLERANCE = 0.005

_CHUNK_ROW_COUNT = 65_536  # the differences of one chunk fit in the CPU cache
_TASK_ROW_COUNT = 16 * _CHUNK_ROW_COUNT

_DELTA_SAMPLE_SIZE = 100_000
_SIMILAR_DELTA_TOLERANCE = 0.15
_DOMINANT_DELTA_FRACTION = 0.9

# Detection of YYYYQ, YYYYMM and YYYYMMDD numbers, which increase by more than the threshold at a boundary.
_COMPACT_DATE_JUMP_THRESHOLD = 6
_MIN_YEAR_BOUNDARY_JUMP = 60  # of YYYYMM, and at a month boundary of YYYYMMDD
_MIN_YYYYMMDD = 1e7
_MIN_YYYYMM = 180_000
_MAX_YYYYMM = 220_000


@dataclass(frozen=True)
class TimeStep:
    """The length of one period: `size` units of a numeric column, days, calendar months or rows."""

    size: float
    unit: Literal["number", "day", "month", "row"]

    @staticmethod
    def from_option(step: float | str) -> "TimeStep":
        """Convert the `step` of an `Order`."""
        if not isinstance(step, str):
            return TimeStep(float(step), "number")
        if step in _MONTHS_PER_STEP:
            return TimeStep(_MONTHS_PER_STEP[step], "month")
        if step in _DAYS_PER_STEP:
            return TimeStep(_DAYS_PER_STEP[step], "day")
        return TimeStep(1.0, "row")

    @property
    def option_value(self) -> float | str:
        """The equivalent `step` of an `Order`: a name such as "week" if one matches, and otherwise `size`."""
        for name, size in _NAMED_STEPS_BY_UNIT[self.unit].items():
            if abs(self.size / size - 1) < _STEP_RELATIVE_TOLERANCE:
                return name
        return self.size

    def __str__(self) -> str:
        if isinstance(self.option_value, str):
            return f"one {self.option_value}"
        if self.unit == "number":
            return f"{self.size:.6g}"
        if self.unit == "day" and self.size < 1:
            return f"{self.size * _MINUTES_PER_DAY:.6g} minutes"
        return f"{self.size:.6g} {self.unit}s"


@dataclass(frozen=True)
class Timeline:
    """The time column, the entity column of a panel, and the time step if it is specified or already inferred."""

    time_column: str | None = None
    entity_column: str | None = None
    step: TimeStep | None = None

    @staticmethod
    def from_options(order: str | Order | None, panel: str | None) -> "Timeline":
        """Convert the public `order=` and `panel=` arguments."""
        if not isinstance(panel, str | None):
            raise FitlineError(f"`panel` must be a single column name; got {type(panel).__name__}.")
        if order is None:
            return Timeline(None, panel)
        if not isinstance(order, Order):
            order = Order(order)
        step = None if order.step is None else TimeStep.from_option(order.step)
        return Timeline(order.column, panel, step)

    @property
    def column_names(self) -> tuple[str, ...]:
        """The names of the time and entity columns that are not None."""
        return tuple(name for name in (self.time_column, self.entity_column) if name is not None)


@dataclass(frozen=True)
class TimeIndex:
    """The rows of a batch sorted by entity and time.

    Attributes:
        row_order: Row indices in sorted order, excluding rows with a missing entity or time.
        row_count: The number of rows in the batch, including the excluded ones.
        entity_starts: The index in `row_order` of each entity's first row.
        periods: The period number of each sorted row. Entities are more than `MAX_LAG` periods apart, so that no lag
            crosses them. None if all consecutive rows are one step apart.
    """

    row_order: Ints | slice
    row_count: int
    entity_starts: Ints
    periods: Ints | None
    step: TimeStep

    @staticmethod
    def from_batch(batch: Batch, timeline: Timeline) -> "TimeIndex":
        """Sort the rows, and infer the step unless `timeline` has one.

        Raises:
            DataError: If an entity has duplicate times, or times that are not an integer number of steps apart.
        """
        time_column = timeline.time_column
        times, time_scale = _read_times(batch, time_column)
        is_date = time_column is not None and batch.schemas[time_column].dtype == "date"
        step = _resolve_step_unit(timeline, is_date)
        if timeline.entity_column is None:
            uniform_step = _find_uniform_step(times, time_scale, is_date, step)
            if uniform_step is not None:
                return TimeIndex(slice(None), batch.row_count, np.zeros(1, dtype=np.intp), None, uniform_step)
        row_order, is_entity_start = _sort_rows(batch, times, timeline.entity_column)
        successor_indices = np.flatnonzero(~is_entity_start)
        time_deltas = np.diff(times[row_order])[~is_entity_start[1:]] * time_scale
        step_counts = np.ones(len(time_deltas))
        is_row_step = step is not None and step.unit == "row"
        if time_column and not is_row_step and len(time_deltas) and time_deltas.min() > 0:
            step, step_counts = _count_steps(batch, time_column, row_order, successor_indices, time_deltas, step)
        step_counts = np.where(time_deltas > 0, step_counts, 0.0)
        _validate_step_counts(batch, timeline, row_order, successor_indices, step_counts, step)
        period_increments = np.full(len(is_entity_start), MAX_LAG + 1)
        period_increments[successor_indices] = np.rint(step_counts).clip(max=_MAX_STEP_COUNT)
        entity_starts = np.flatnonzero(is_entity_start)
        periods = period_increments.cumsum()
        return TimeIndex(row_order, batch.row_count, entity_starts, periods, step or TimeStep(1.0, "row"))

    @property
    def sorted_row_indices(self) -> Ints:
        """`row_order` as an array."""
        return np.arange(self.row_count)[self.row_order]

    @property
    def period_numbers(self) -> Ints:
        """`periods` as an array."""
        return np.arange(self.row_count) if self.periods is None else self.periods

    def take_last(self, row_count: int) -> "TimeIndex":
        """Return the index of the last `row_count` sorted rows, without entity starts, for lag lookups among them."""
        periods = self.period_numbers[-row_count:]
        return TimeIndex(slice(None), len(periods), self.entity_starts[:0], periods, self.step)

    def find_lagged_rows(self, lag: int) -> Ints:
        """Return, for each row of the batch, the index of the same entity's row `lag` periods earlier, or −1."""
        periods = self.period_numbers
        row_indices = self.sorted_row_indices
        # Assume that no period is missing, and use binary search only where that is wrong.
        candidates = (np.arange(len(periods)) - lag).clip(0, len(periods) - 1)
        mismatches = np.flatnonzero(periods[candidates] != periods - lag)
        candidates[mismatches] = np.searchsorted(periods, periods[mismatches] - lag).clip(max=len(periods) - 1)
        lagged_rows = np.full(self.row_count, -1)
        lagged_rows[row_indices] = np.where(periods[candidates] == periods - lag, row_indices[candidates], -1)
        return lagged_rows


def _resolve_step_unit(timeline: Timeline, is_date: bool) -> TimeStep | None:
    """Validate the step's unit against the time column. A numeric step on a date column is in days."""
    step = timeline.step
    if step is None:
        return None
    if step.unit in ("day", "month") and not is_date:
        raise DataError(
            f"A time step of {step} requires dates, but `{timeline.time_column}` is not a date column. "
            "Specify `step` as a number."
        )
    return TimeStep(step.size, "day") if step.unit == "number" and is_date else step


def _read_times(batch: Batch, time_column: str | None) -> tuple[NDArray[Any], float]:
    """Return the times, and the factor that converts them to the column's numeric unit (days for dates).

    Times that are stored as integers remain integers, to avoid rounding.
    """
    if time_column is None:
        return np.arange(batch.row_count), 1.0
    values = batch.columns[time_column]
    if isinstance(values, np.ndarray) and values.dtype.kind == "i":
        return values, 1.0
    if isinstance(values, pl.Series) and not values.has_nulls():
        if values.dtype in (pl.Int32, pl.Int64, pl.Date):
            return values.to_physical().to_numpy(), 1.0
        if isinstance(values.dtype, pl.Datetime):
            days_per_tick = _SECONDS_PER_TICK[values.dtype.time_unit] / SECONDS_PER_DAY
            return values.to_physical().to_numpy(), days_per_tick
    return batch.get_numbers(time_column), 1.0


def _find_uniform_step(times: NDArray[Any], time_scale: float, is_date: bool, step: TimeStep | None) -> TimeStep | None:
    """Return the step if all consecutive rows are exactly one step apart, and otherwise None.

    `step` is the specified step, or None to infer it.
    """
    time_delta = _find_constant_delta(times) * time_scale
    if not time_delta or (is_date and time_delta > _MAX_NON_CALENDAR_DAYS):
        return None
    inferred_step = TimeStep(time_delta, "day" if is_date else "number")
    if step is None:
        return inferred_step
    is_equal = step.unit == inferred_step.unit and abs(step.size / time_delta - 1) < _STEP_RELATIVE_TOLERANCE
    return step if step.unit == "row" or is_equal else None


def _find_constant_delta(times: NDArray[Any]) -> float:
    """Return the difference between consecutive times if it is constant and positive, and otherwise 0."""
    if len(times) < 2:
        return 0.0
    time_delta = times[1] - times[0]
    if not time_delta > 0:
        return 0.0

    def has_constant_delta(task_start: int) -> bool:
        task_stop = min(task_start + _TASK_ROW_COUNT, len(times) - 1)
        chunk_starts = range(task_start, task_stop, _CHUNK_ROW_COUNT)
        chunks = (times[start : start + _CHUNK_ROW_COUNT + 1] for start in chunk_starts)
        if time_delta == 1 and times.dtype.kind == "i":
            # Strictly increasing integers are consecutive if their range equals their count minus 1.
            return all((chunk[1:] > chunk[:-1]).all() and chunk[-1] - chunk[0] == len(chunk) - 1 for chunk in chunks)
        return all((chunk[1:] - chunk[:-1] == time_delta).all() for chunk in chunks)

    is_constant = all(map_in_threads(has_constant_delta, range(0, len(times), _TASK_ROW_COUNT)))
    return float(time_delta) if is_constant else 0.0


def _sort_rows(batch: Batch, times: NDArray[Any], entity_column: str | None) -> tuple[Ints, Mask]:
    """Sort the rows that have a time and an entity. Return their indices and the mask of each entity's first row."""
    is_usable = np.isfinite(times)
    if entity_column is not None:
        is_usable &= ~batch.find_missing(entity_column)
    row_order = np.flatnonzero(is_usable)
    if entity_column is None or not len(row_order):
        entity_codes: Ints = np.zeros(len(row_order), dtype=np.intp)
    else:
        entities = encode_groups(batch, entity_column)
        entity_codes, _ = compact_codes(entities.codes[row_order], len(entities.keys))
    usable_times = times[row_order]
    is_entity_change = entity_codes[1:] != entity_codes[:-1]
    is_grouped = np.count_nonzero(is_entity_change) == entity_codes.max(initial=0)
    is_sorted = is_grouped and (is_entity_change | (usable_times[1:] >= usable_times[:-1])).all()
    if not is_sorted:
        sort_keys = pl.DataFrame({"entity": entity_codes, "time": usable_times})
        permutation = sort_keys.select(pl.arg_sort_by("entity", "time", maintain_order=True)).to_series().to_numpy()
        row_order = row_order[permutation]
        entity_codes = entity_codes[permutation]
    return row_order, np.diff(entity_codes.astype(np.intp), prepend=-1) != 0


def _count_steps(
    batch: Batch, time_column: str, row_order: Ints, successor_indices: Ints, time_deltas: Floats, step: TimeStep | None
) -> tuple[TimeStep, Floats]:
    """Infer the step if it is None, and express each time delta in steps.

    Dates that are about a month or more apart are measured in calendar months.

    Args:
        successor_indices: The indices in `row_order` of the rows that are not the first of their entity.
        time_deltas: The time from the preceding row to each of those rows.
    """
    is_date = batch.schemas[time_column].dtype == "date"
    may_be_monthly = step.unit == "month" if step else time_deltas.min() > _MAX_NON_CALENDAR_DAYS
    if is_date and may_be_monthly:
        days = np.floor(batch.get_local_days(time_column)[row_order]).astype(np.int64).astype("M8[D]")
        months = days.astype("M8[M]")
        # The day of the month is counted from either the start or the end of the month.
        has_fixed_day = any(len(np.unique(days - boundary)) == 1 for boundary in (months, months + 1))
        is_business_month_end = (np.busday_offset((months + 1).astype("M8[D]") - 1, 0, "backward") == days).all()
        if step or has_fixed_day or is_business_month_end or (np.rint(time_deltas) % np.rint(time_deltas.min())).any():
            month_deltas = np.diff(months.astype(np.int64))[successor_indices - 1].astype(np.float64)
            step = step or TimeStep(max(1.0, _estimate_step_size(month_deltas)), "month")
            return step, np.where(month_deltas > 0, month_deltas / step.size, np.nan)
    if step is None:
        has_jumps = not is_date and time_deltas.max() > _COMPACT_DATE_JUMP_THRESHOLD
        if has_jumps and _are_compact_dates(batch.get_numbers(time_column)[row_order], time_deltas):
            raise DataError(
                f"Time column `{time_column}` contains numbers such as 20194, 202401 or 20240131, which are not evenly "
                "spaced. Convert them to dates."
            )
        step = TimeStep(_estimate_step_size(time_deltas), "day" if is_date else "number")
    return step, time_deltas / step.size


def _are_compact_dates(times: Floats, time_deltas: Floats) -> bool:
    """Return whether all times look like YYYYMM or YYYYMMDD numbers."""
    years, quarters = np.divmod(times, 10)
    if (np.isin(quarters, (1, 2, 3, 4)) & (years > _MIN_YYYYMM / 100) & (years < _MAX_YYYYMM / 100)).all():
        return bool(time_deltas.min() < _COMPACT_DATE_JUMP_THRESHOLD)
    if not time_deltas.max() > _MIN_YEAR_BOUNDARY_JUMP > time_deltas.min():
        return False
    year_months = times // 100 if times[0] > _MIN_YYYYMMDD else times
    months = year_months % 100
    is_valid = (year_months > _MIN_YYYYMM) & (year_months < _MAX_YYYYMM) & (months >= 1) & (months <= 12)
    return bool(is_valid.all())


def _estimate_step_size(time_deltas: Floats) -> float:
    """Return the smallest common time delta. For rounded times, such as 1949.083, it is a mean of similar deltas."""
    sample = np.sort(time_deltas[:: len(time_deltas) // _DELTA_SAMPLE_SIZE + 1])
    first_decile = sample[len(sample) // 10]
    similar_deltas = sample[np.abs(sample - first_decile) <= _SIMILAR_DELTA_TOLERANCE * first_decile]
    median = similar_deltas[len(similar_deltas) // 2]
    is_dominant = np.mean(similar_deltas == median) > _DOMINANT_DELTA_FRACTION
    return float(median if is_dominant else similar_deltas.mean())


def _validate_step_counts(
    batch: Batch,
    timeline: Timeline,
    row_order: Ints,
    successor_indices: Ints,
    step_counts: Floats,
    step: TimeStep | None,
) -> None:
    """Raise `DataError` unless every step count is approximately a positive integer.

    Args:
        successor_indices: The indices in `row_order` of the rows that are not the first of their entity.
        step_counts: The number of steps from the preceding row to each of those rows; 0 for a duplicate time.
    """
    tolerances = _STEP_COUNT_ABSOLUTE_TOLERANCE + _STEP_COUNT_RELATIVE_TOLERANCE * step_counts
    is_valid = (np.abs(step_counts - np.rint(step_counts)) <= tolerances) & (step_counts > 0.5)
    if is_valid.all():
        return
    is_duplicate = step_counts == 0
    has_duplicates = is_duplicate.any()
    index = successor_indices[is_duplicate.argmax() if has_duplicates else is_valid.argmin()]
    locations = f"{batch.describe_row(int(row_order[index - 1]))} and {batch.describe_row(int(row_order[index]))}"
    if not has_duplicates:
        raise DataError(
            f"Time column `{timeline.time_column}` has a step of {step}, but {locations} are not an integer number of "
            f"steps apart. To count each row as one step, use {ROW_STEP_USAGE}."
        )
    duplicate_description = f"Time column `{timeline.time_column}` has the same value in {locations}"
    if timeline.entity_column:
        raise DataError(
            f"{duplicate_description}, within one entity of the `panel` column `{timeline.entity_column}`. "
            "Remove or combine the duplicate rows."
        )
    raise RepeatedTimeError(
        f"{duplicate_description}. If the data is a panel of several entities, such as stores, specify the entity "
        "column with panel= (--panel); otherwise combine the duplicate rows."
    )
