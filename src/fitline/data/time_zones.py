"""Time zone inference and conversion.

Dates are stored as days since 1970-01-01 UTC. Calendar components (year, month, weekday) use the column's time zone,
which is an IANA name or a fixed UTC offset such as "+05:30".
"""

import datetime

import numpy as np
import polars as pl

from fitline.arrays import Floats
from fitline.data.text_parsing import SECONDS_PER_DAY
from fitline.data.tokens import DAYLIGHT_SAVING_ZONES

_ZONE_BY_HALF_HOUR_OFFSET = {
    "+04:30": "Asia/Kabul",
    "+05:30": "Asia/Kolkata",
    "+06:30": "Asia/Yangon",
    "+09:30": "Australia/Darwin",
}
_MINUTES_PER_DAY = 1440
_MILLISECONDS_PER_SECOND = 1000
_ZONE_MATCH_TOLERANCE_DAYS = 1e-3
_ROUNDING_TOLERANCE_SECONDS = 1e-3  # Prevents rounding error from truncating a timestamp to the previous second.


def get_time_zone_name(time_zone: datetime.tzinfo) -> str:
    """Return the IANA name of a zoneinfo, pytz or dateutil time zone, or its UTC offset if it has no name."""
    name = (
        getattr(time_zone, "key", None)
        or getattr(time_zone, "zone", None)
        or getattr(time_zone, "_filename", "").partition("zoneinfo/")[2]
    )
    if name:
        return str(name)
    timestamp = datetime.datetime(2000, 1, 1, tzinfo=time_zone).isoformat()
    return timestamp.removeprefix("2000-01-01T00:00:00")


def is_utc_offset(time_zone: str | None) -> bool:
    """Return whether `time_zone` is a fixed UTC offset, such as "+05:30"."""
    return bool(time_zone and time_zone[0] in "+-")


def parse_utc_offset(offset: str) -> float:
    """Convert a UTC offset such as "+05:30" to days."""
    sign = -1 if offset[0] == "-" else 1
    minutes = 60 * int(offset[1:3]) + int(offset[4:6])
    return sign * minutes / _MINUTES_PER_DAY


def parse_utc_offsets(offsets: pl.Series) -> Floats:
    """Convert UTC offsets such as "+05:30" to days, shape (row_count,). Null and "UTC" become zero."""
    distinct_offsets = offsets.drop_nulls().unique()
    days_by_offset = {offset: parse_utc_offset(offset) for offset in distinct_offsets if is_utc_offset(offset)}
    return offsets.replace_strict(days_by_offset, default=0.0, return_dtype=pl.Float64).to_numpy()


def convert_time_zone(timestamps: pl.Series, time_zone: str) -> pl.Series:
    """Convert timestamps to `time_zone`.

    Polars does not support fractional-hour offsets. Such an offset is replaced by an equivalent named zone if one is
    known, and otherwise by UTC.
    """
    assert isinstance(timestamps.dtype, pl.Datetime)
    utc_timestamps = timestamps.to_physical().cast(pl.Datetime(timestamps.dtype.time_unit, "UTC"))
    time_zone = _ZONE_BY_HALF_HOUR_OFFSET.get(time_zone, time_zone)
    if is_utc_offset(time_zone) and not time_zone.endswith(":00"):
        return utc_timestamps
    return utc_timestamps.dt.convert_time_zone(time_zone)


def infer_time_zone(days: pl.Series, offsets: pl.Series) -> str:
    """Infer a time zone that reproduces the UTC offset of every timestamp.

    Args:
        days: Timestamps as days since 1970-01-01 UTC.
        offsets: The UTC offset in the raw text of each timestamp, or null.

    Returns:
        The offset if it is constant, otherwise the first matching daylight saving zone. "" if no zone matches or a
        timestamp has no offset.
    """
    offsets = offsets.filter(days.is_not_null())
    if offsets.has_nulls() or offsets.is_empty():
        return ""
    if offsets.n_unique() == 1:
        return str(offsets[0])
    utc_days = days.drop_nulls().to_numpy()
    expected_local_days = utc_days + parse_utc_offsets(offsets)
    for time_zone in DAYLIGHT_SAVING_ZONES:
        max_error = np.abs(convert_to_local_days(utc_days, time_zone) - expected_local_days).max()
        if max_error < _ZONE_MATCH_TOLERANCE_DAYS:
            return time_zone
    return ""


def convert_to_local_days(utc_days: Floats, time_zone: str) -> Floats:
    """Convert UTC days, shape (row_count,), to local wall-clock time in days, truncated to whole seconds."""
    utc_seconds: Floats = np.floor(utc_days * SECONDS_PER_DAY + _ROUNDING_TOLERANCE_SECONDS)
    if is_utc_offset(time_zone):
        offset_seconds = round(parse_utc_offset(time_zone) * SECONDS_PER_DAY)
        return (utc_seconds + offset_seconds) / SECONDS_PER_DAY
    timestamps = (
        pl.Series(utc_seconds * _MILLISECONDS_PER_SECOND, nan_to_null=True)
        .cast(pl.Int64, strict=False)
        .cast(pl.Datetime("ms", "UTC"))
    )
    local_timestamps = timestamps.dt.convert_time_zone(time_zone).dt.replace_time_zone(None)
    local_seconds = local_timestamps.to_physical().cast(pl.Float64) / _MILLISECONDS_PER_SECOND
    return local_seconds.to_numpy().astype(np.float64) / SECONDS_PER_DAY
