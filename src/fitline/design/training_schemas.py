"""Reconciliation of the column schemas of new data with the schemas of the training data."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import polars as pl

from fitline.data.aggregation import ColumnRequest
from fitline.data.batch import Batch, ColumnValues
from fitline.data.schema import MAGNITUDE_SUFFIX, ColumnSchema
from fitline.data.sentinels import replace_null_tokens
from fitline.data.table import Table
from fitline.data.text_parsing import ISO_DATE_FORMAT, extract_utc_offsets
from fitline.data.time_zones import is_utc_offset
from fitline.data.tokens import COMPACT_DATE_FORMATS
from fitline.errors import DataError

_BOOLEAN_AND_NUMBER = {"boolean", "number"}  # interchangeable, since True equals 1
_DATE_AND_NUMBER = {"date", "number"}


def reconcile_schema(name: str, training_schema: ColumnSchema, batch: Batch) -> ColumnSchema:
    """Return the schema with which to read column `name` of a new batch.

    The batch's own text format takes precedence. The training schema resolves whatever the batch leaves ambiguous.

    Raises:
        DataError: If the unit, the currency or the type is incompatible with the training data.
    """
    schema = batch.schemas[name]
    if _is_compact_date_mismatch(training_schema, schema):
        return training_schema
    schema = _reconcile_unit(name, training_schema, schema)
    dtypes = {training_schema.dtype, schema.dtype}
    if dtypes == _DATE_AND_NUMBER and not np.isnan(batch.get_numbers(name)).all():
        raise DataError(
            f"`{name}` was a {training_schema.dtype} in training, but is a {schema.dtype} in {batch.describe_row(0)}. "
            f"Convert it to a {training_schema.dtype}."
        )
    if dtypes == _BOOLEAN_AND_NUMBER:
        return training_schema
    if training_schema.currency and schema.currency not in ("", training_schema.currency):
        raise DataError(_describe_unit_mismatch(name, training_schema.currency, schema.currency))
    schema = _reconcile_time_zone(training_schema, schema)
    is_unparsed_date = schema.dtype == "text" and training_schema.dtype == "date"
    if is_unparsed_date and training_schema.time_zone and not _has_utc_offsets(batch.get_series(name)):
        training_schema = replace(training_schema, time_zone="")  # a time without an offset is a local time
    return _reconcile_text_format(training_schema, schema)


def _has_utc_offsets(text: pl.Series) -> bool:
    return bool(extract_utc_offsets(text.cast(pl.String)).count())


def _reconcile_unit(name: str, training_schema: ColumnSchema, schema: ColumnSchema) -> ColumnSchema:
    training_unit = training_schema.unit_suffix
    if not training_unit:
        return schema
    if training_unit != MAGNITUDE_SUFFIX and schema.unit_suffix not in ("", training_unit):
        raise DataError(_describe_unit_mismatch(name, training_unit, schema.unit_suffix))
    return replace(schema, unit_suffix=training_unit)


def _describe_unit_mismatch(name: str, training_unit: str, unit: str) -> str:
    return (
        f"`{name}` was in {training_unit} in training, but is in {unit} in the new data. Convert it to {training_unit}."
    )


def _reconcile_time_zone(training_schema: ColumnSchema, schema: ColumnSchema) -> ColumnSchema:
    # A UTC offset parsed from training text may be valid for only part of the year, because of daylight saving time.
    has_parsed_offset = training_schema.date_formats and is_utc_offset(training_schema.time_zone)
    if has_parsed_offset and schema.time_zone != "UTC":
        return schema
    if training_schema.time_zone and schema.time_zone:
        return replace(schema, time_zone=training_schema.time_zone)
    return schema


def _reconcile_text_format(training_schema: ColumnSchema, schema: ColumnSchema) -> ColumnSchema:
    training_formats = training_schema.date_formats
    if schema.dtype == "text" and training_schema.dtype != "text":
        if training_schema.dtype == "date":
            return replace(training_schema, date_formats=training_formats or (ISO_DATE_FORMAT,))
        return training_schema
    if len(training_formats) == 1 and training_formats[0] in schema.date_formats:
        return replace(schema, date_formats=training_formats)
    if schema.decimal_separator == "?" and training_schema.decimal_separator in (".", ","):
        return replace(schema, decimal_separator=training_schema.decimal_separator)
    return schema


def _is_compact_date_mismatch(training_schema: ColumnSchema, schema: ColumnSchema) -> bool:
    """Return whether one schema reads digits such as 20240131 as a date and the other as a number."""
    if {training_schema.dtype, schema.dtype} != _DATE_AND_NUMBER:
        return False
    date_formats = training_schema.date_formats + schema.date_formats
    return any(date_format in COMPACT_DATE_FORMATS for date_format in date_formats)


def convert_column_values(name: str, training_schema: ColumnSchema, batch: Batch) -> ColumnValues | None:
    """Convert a column to its training representation, or return None if replacing its schema is sufficient."""
    schema = batch.schemas[name]
    if {training_schema.dtype, schema.dtype} == _BOOLEAN_AND_NUMBER:
        return batch.get_numbers(name)
    if _is_compact_date_mismatch(training_schema, schema):
        return batch.get_series(name).cast(pl.String)
    if training_schema.percent_scale == "stored" and schema.percent_scale == "shown":
        return batch.get_numbers(name) / 100
    return None


def apply_training_null_tokens(batch: Batch, training_schemas: Mapping[str, ColumnSchema]) -> Batch:
    """Read the values that were declared missing in training as missing in a new batch too."""
    for name, training_schema in training_schemas.items():
        if training_schema.null_tokens and training_schema.null_tokens != batch.schemas[name].null_tokens:
            frame = replace_null_tokens(batch.get_series(name).to_frame(), training_schema.null_tokens)
            batch = batch.with_columns({name: frame.to_series()})
    return batch


def validate_percent_scales(
    table: Table, training_schemas: Mapping[str, ColumnSchema], training_ranges: Mapping[str, tuple[float, float]]
) -> None:
    """Raise `DataError` if new data has percentages where training had fractions, or the reverse."""
    for name, (minimum, maximum) in training_ranges.items():
        training_schema = training_schemas.get(name)
        if training_schema is None or training_schema.percent_scale == "stored":
            continue
        was_fraction = not training_schema.percent_scale and max(-minimum, maximum) <= 1
        was_percent = bool(training_schema.percent_scale) and minimum > 1
        if not (was_fraction or was_percent) or table.match_column(name) is None:
            continue
        if was_fraction and _has_percent_signs(table, name):
            raise DataError(
                f"`{name}` was between {minimum:g} and {maximum:g} in training, but has percent signs in the new data. "
                "Write it as in training, such as 0.2 for 20%."
            )
        if was_percent and not _has_percent_signs(table, name) and _has_only_fractions(table, name):
            raise DataError(
                f"`{name}` was a percentage in training, but its new values are below 1 and may be fractions. "
                "Write them with percent signs, such as 20%."
            )


def _has_percent_signs(table: Table, name: str) -> bool:
    schema = table.get_schema(name)
    if schema.dtype != "text":
        return schema.percent_scale in ("text", "shown")
    request = table.create_group_request(name)
    return bool(table.map_first_batch(request, lambda batch: "%" in "".join(batch.get_categorical(name).levels)))


def _has_only_fractions(table: Table, name: str) -> bool:
    if table.get_schema(name).dtype != "number":
        return False
    request = ColumnRequest((name,))
    largest = table.map_first_batch(request, lambda batch: np.fmax.reduce(np.abs(batch.get_numbers(name))))
    return largest is not None and bool(0 < largest < 1)
