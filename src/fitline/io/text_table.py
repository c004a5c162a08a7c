"""A table whose columns are stored as text and whose column schemas are inferred from a sample."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import polars as pl

from fitline.caching import cached_property
from fitline.data.batch import ConversionCache
from fitline.data.schema import ColumnSchema, declare_null_tokens, get_schema_for_polars_dtype
from fitline.data.sentinels import replace_null_tokens
from fitline.data.text_parsing import is_null_token
from fitline.errors import format_name_list
from fitline.io import date_inference, type_inference
from fitline.io.options import ReadOptions
from fitline.io.streaming import StreamedTable

# Limits for scanning a column beyond the sample. The scan carries at most the maximum number of distinct values from
# one chunk to the next, and may stop early once it has more than the minimum.
_MAX_RETAINED_DISTINCT_VALUES = 5000
_MIN_CONCLUSIVE_DISTINCT_VALUES = 30


class TextTable(StreamedTable):
    """A table backed by an in-memory sample of rows, such as a worksheet or a JSON document.

    A subclass for larger files sets `_is_fully_sampled` to False and overrides `frames` to stream all rows.

    Attributes:
        sibling_tables: All files of a multi-file table, including this one. They resolve formats that are ambiguous
            in this file. Empty for a single file.
    """

    is_typed_from_text = True
    sibling_tables: Iterable["TextTable"] = ()

    def __init__(self, sample: pl.DataFrame, options: ReadOptions, notes: Sequence[str] = ()) -> None:
        self.names = sample.columns
        self._options = options
        self._notes = list(notes)
        self._sample = replace_null_tokens(sample, options.gaps)
        self._is_fully_sampled = True
        self._is_point_ambiguous = False  # Whether the file format suggests that "." may separate thousands.
        self._conversion_cache: ConversionCache = {}
        self._sample_schemas: dict[str, ColumnSchema] = {}  # Inferred from each column's own sampled values.
        self._resolved_schemas: dict[str, ColumnSchema] = {}
        self._forced_text_columns = frozenset(map(self.resolve_column, options.text))

    def iter_frames(self, names: Sequence[str], text_columns: frozenset[str]) -> Iterator[pl.DataFrame]:
        yield self._sample

    def get_conversion_cache(self, row_count: int) -> ConversionCache:
        """Share one conversion cache between passes if the entire table is a single batch."""
        is_single_batch = self._is_fully_sampled and row_count == self._sample.height
        return self._conversion_cache if is_single_batch else {}

    def is_stored_as_text(self, name: str) -> bool:
        return self._sample.get_column(name).dtype == pl.String

    def get_notes(self) -> list[str]:
        messages = list(self._notes)
        ambiguous_columns = {
            name
            for name, schema in self._sample_schemas.items()
            if schema.decimal_separator == "?" and schema.is_plain_numeric
        }
        point_grouped_columns = [
            name
            for name, schema in self._resolved_schemas.items()
            if name in ambiguous_columns and schema.decimal_separator == ","
        ]
        if point_grouped_columns:
            messages.append(
                f"Points in {format_name_list(point_grouped_columns)} are read as thousands separators, because the "
                "file uses decimal commas."
            )
        for name, schema in self._resolved_schemas.items():
            messages.extend(type_inference.describe_conversions(name, schema, self._sample.get_column(name)))
        return messages

    def has_numeric_codes(self, name: str) -> bool:
        name = self.resolve_column(name)
        if not self.is_stored_as_text(name) or self.get_schema(name).dtype != "number":
            return False
        # The first file of a multi-file table checks the samples of all files together.
        is_first_sibling = self is next(iter(self.sibling_tables), None)
        tables = self.sibling_tables if is_first_sibling else [self]
        text = pl.concat(
            table._sample[exact_name].alias(name) for table, exact_name in _find_text_columns(tables, name)
        )
        if type_inference.has_numerically_equal_labels(text):
            return True
        return not self._is_fully_sampled and text.str.contains(r"^0\d").any()

    def get_schema(self, name: str) -> ColumnSchema:
        exact_name = self.resolve_column(name)
        if exact_name not in self._resolved_schemas:
            schema = self._infer_schema(exact_name)
            self._resolved_schemas[exact_name] = declare_null_tokens(schema, self._options.gaps)
        return self._resolved_schemas[exact_name]

    def _infer_schema(self, name: str) -> ColumnSchema:
        """Infer a column's schema from the sample, and scan further rows if the sample is inconclusive."""
        text = self._sample.get_column(name)
        if text.dtype != pl.String or name in self._forced_text_columns:
            return get_schema_for_polars_dtype(text.dtype)

        schema = self._resolve_format(self._infer_sample_schema(name), text)
        if self._is_fully_sampled:
            return schema
        may_be_fiscal_year = schema.dtype == "date" and all(
            map(date_inference.is_fiscal_year, text.drop_nulls().unique())
        )
        if not (type_inference.is_inconclusive(schema) or may_be_fiscal_year):
            return schema

        distinct_values = self._scan_distinct_values(name)
        schema = type_inference.infer_column_schema(distinct_values, self._options.dayfirst)
        return self._resolve_format(schema, distinct_values)

    def _infer_sample_schema(self, name: str) -> ColumnSchema:
        """Infer a column's schema from its own sampled values only. The result is cached."""
        if name not in self._sample_schemas:
            text = self._sample.get_column(name)
            self._sample_schemas[name] = type_inference.infer_column_schema(text, self._options.dayfirst)
        return self._sample_schemas[name]

    def _resolve_format(self, schema: ColumnSchema, text: pl.Series) -> ColumnSchema:
        """Resolve an ambiguous date format or decimal separator using information from outside the column."""
        if len(schema.date_formats) > 1:
            return self._resolve_date_format(schema, text.name)
        if schema.dtype == "number":
            return self._resolve_number_format(schema, text)
        return schema

    def _resolve_date_format(self, schema: ColumnSchema, name: str) -> ColumnSchema:
        """Select one of the candidate date formats if the unambiguous sibling files all use it."""
        sibling_formats = set()
        for table, exact_name in _find_text_columns(self.sibling_tables, name):
            date_formats = table._infer_sample_schema(exact_name).date_formats
            if len(date_formats) == 1:
                sibling_formats.add(date_formats[0])
        if sibling_formats and sibling_formats < set(schema.date_formats):
            return replace(schema, date_formats=(sibling_formats.pop(),))
        return schema

    def _resolve_number_format(self, schema: ColumnSchema, text: pl.Series) -> ColumnSchema:
        """Take the decimal separator from the first of: the options, the column, the file and the sibling files."""
        requested_separator = self._options.decimal
        if requested_separator:
            return replace(
                schema,
                decimal_separator=requested_separator,
                is_plain_numeric=schema.is_plain_numeric and schema.decimal_separator in ("", requested_separator),
                has_ambiguous_grouping=False,
            )
        if schema.decimal_separator in (".", ","):
            return schema

        file_separator = self._file_decimal_separator
        if schema.decimal_separator == "?" and not file_separator:
            file_separator = type_inference.find_common_decimal_separator(
                table._file_decimal_separator for table in self.sibling_tables
            )
        has_ambiguous_grouping = (
            schema.has_ambiguous_grouping and not schema.decimal_separator and file_separator == "."
        )
        schema = replace(schema, has_ambiguous_grouping=has_ambiguous_grouping)
        return type_inference.resolve_decimal_separator(schema, text, file_separator, self._is_point_ambiguous)

    @cached_property
    def _file_decimal_separator(self) -> str:
        return type_inference.find_common_decimal_separator(
            self._infer_sample_schema(name).decimal_separator for name in self.names if self.is_stored_as_text(name)
        )

    def _scan_distinct_values(self, name: str) -> pl.Series:
        """Collect distinct non-missing values of a column until they determine its schema or the rows end."""
        distinct_values = pl.Series(dtype=pl.String)
        for frame in self.iter_frames([name], frozenset([name])):
            chunk_values = frame.get_column(name).unique(maintain_order=True)
            chunk_values = chunk_values.filter(~is_null_token(chunk_values)).alias("")
            retained_values = distinct_values.tail(_MAX_RETAINED_DISTINCT_VALUES)
            distinct_values = pl.concat([retained_values, chunk_values]).unique(maintain_order=True)
            if len(distinct_values) > _MIN_CONCLUSIVE_DISTINCT_VALUES:
                schema = type_inference.infer_column_schema(distinct_values, self._options.dayfirst)
                if not type_inference.is_inconclusive(schema):
                    break
        return distinct_values


def _find_text_columns(tables: Iterable[TextTable], name: str) -> Iterator[tuple[TextTable, str]]:
    """Yield each table that stores a column matching `name` as text, with the column's exact name in that table."""
    for table in tables:
        exact_name = table.match_column(name)
        if exact_name and table.is_stored_as_text(exact_name):
            yield table, exact_name
