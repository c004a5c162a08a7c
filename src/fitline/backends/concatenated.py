"""The row-wise concatenation of several tables."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from fitline.data.aggregation import ColumnRequest
from fitline.data.batch import Batch, SourceFile
from fitline.data.schema import MAGNITUDE_SUFFIX, ColumnSchema
from fitline.data.table import Table
from fitline.errors import DataError, format_phrase_list
from fitline.io.parse_tolerance import MAX_DISCRETE_VALUES


class ConcatenatedTable(Table):
    """(label, table) partitions whose columns are matched by name. Each is parsed with its own text formats."""

    def __init__(self, partitions: Sequence[tuple[str, Table]]) -> None:
        self._labels = [label for label, partition in partitions if partition.names]
        self._partitions = [partition for _, partition in partitions if partition.names]
        self._schemas: dict[str, ColumnSchema] = {}
        self.names = _collect_column_names(self._partitions)
        self.is_typed_from_text = all(partition.is_typed_from_text for partition in self._partitions)

    def get_schema(self, name: str) -> ColumnSchema:
        if name not in self._schemas:
            self._validate_column_exists(name)
            schemas = self._select_partition_schemas(name)
            _validate_common_unit(name, schemas)
            self._schemas[name] = _merge_schemas(schemas)
        return self._schemas[name]

    def enable_parse_cache(self) -> None:
        for partition in self._partitions:
            partition.enable_parse_cache()

    def has_numeric_codes(self, name: str) -> bool:
        return any(partition.has_numeric_codes(name) for partition in self._partitions)

    def get_notes(self) -> list[str]:
        return list(dict.fromkeys(note for partition in self._partitions for note in partition.get_notes()))

    def iter_batches(self, request: ColumnRequest) -> Iterator[Batch]:
        text_columns = frozenset(name for name in request.names if self.get_schema(name).dtype == "text")
        row_offset = 0
        for label, partition in zip(self._labels, self._partitions, strict=True):
            for batch in TablePartition(partition, row_offset, label, text_columns).iter_batches(request):
                yield batch
                row_offset += batch.row_count

    def _validate_column_exists(self, name: str) -> None:
        self.resolve_column(name)
        for label, partition in zip(self._labels, self._partitions, strict=True):
            if partition.match_column(name) is None:
                raise DataError(f"{label} has no column `{name}`. Add that column to every file or frame.")

    def _select_partition_schemas(self, name: str) -> list[ColumnSchema]:
        """Return the partitions' schemas that determine the column's schema.

        A mix of text and numbers is text, unless a numeric partition has too many distinct values to be codes.
        """
        schemas = [partition.get_schema(name) for partition in self._partitions]
        if not {"text", "number"} <= {schema.dtype for schema in schemas}:
            return schemas
        max_distinct_count = max(
            _count_distinct_in_first_batch(partition, name)
            for partition in self._partitions
            if partition.get_schema(name).dtype == "number"
        )
        dtype = "number" if max_distinct_count > MAX_DISCRETE_VALUES else "text"
        return [schema for schema in schemas if schema.dtype == dtype]


class PartitionMetadata(Table):
    """A copy of a partition's row count, schemas and notes. It has no rows."""

    known_row_count: int

    def __init__(self, partition: Table) -> None:
        self.names = list(partition.names)
        self.known_row_count = partition.count()
        self.is_typed_from_text = partition.is_typed_from_text
        self._schemas = {name: partition.get_schema(name) for name in partition.names}
        self._notes = partition.get_notes()
        self._numeric_code_columns = set(filter(partition.has_numeric_codes, partition.names))

    def has_numeric_codes(self, name: str) -> bool:
        return self.resolve_column(name) in self._numeric_code_columns

    def get_schema(self, name: str) -> ColumnSchema:
        return self._schemas[self.resolve_column(name)]

    def get_notes(self) -> list[str]:
        return self._notes

    def iter_batches(self, request: ColumnRequest) -> Iterator[Batch]:
        return iter(())


class TablePartition(Table):
    """One partition as it appears in a concatenated table.

    Args:
        table: The rows of the partition.
        row_offset: The index of its first row in the concatenated table.
        label: The file name for error messages, or "" if there is none.
        text_columns: The columns that the concatenated table reads as text.
    """

    def __init__(self, table: Table, row_offset: int, label: str, text_columns: frozenset[str]) -> None:
        self.names = table.names
        self._table = table
        self._row_offset = row_offset
        self._label = label
        self._text_columns = text_columns

    def get_schema(self, name: str) -> ColumnSchema:
        return self._table.get_schema(name)

    def iter_batches(self, request: ColumnRequest) -> Iterator[Batch]:
        text_names = {name for name in request.names if {name, self.resolve_column(name)} & self._text_columns}
        source_file = SourceFile(self._label, self._row_offset) if self._label else None
        for batch in self._table.iter_batches(replace(request, text_columns=request.text_columns | text_names)):
            yield replace(batch, start=self._row_offset + batch.start, source_file=source_file)


def _collect_column_names(partitions: Sequence[Table]) -> list[str]:
    """Return the first partition's column names, followed by those that only later partitions have."""
    names = list(partitions[0].names) if partitions else []
    for partition in partitions[1:]:
        matched_names = set(map(partition.match_column, names))
        names.extend(name for name in partition.names if name not in matched_names and name not in names)
    return names


def _count_distinct_in_first_batch(table: Table, name: str) -> int:
    request = table.create_group_request(name)
    return table.map_first_batch(request, lambda batch: batch.get_series(name).n_unique()) or 0


def _validate_common_unit(name: str, schemas: Sequence[ColumnSchema]) -> None:
    unit_suffixes = {schema.unit_suffix for schema in schemas} - {"", MAGNITUDE_SUFFIX}
    currencies = {schema.currency for schema in schemas} - {""}
    for units in (unit_suffixes, currencies):
        if len(units) > 1:
            raise DataError(
                f"`{name}` has the units {format_phrase_list(sorted(units))}, in different files. "
                "Convert it to one unit."
            )


def _merge_schemas(schemas: Sequence[ColumnSchema]) -> ColumnSchema:
    """Return the first nonempty schema, with the lowest precision of all. Declared levels are kept if all agree."""
    candidates = [schema for schema in schemas if schema.dtype != "empty"] or schemas
    first_schema = candidates[0]
    has_common_levels = all(schema.declared_levels == first_schema.declared_levels for schema in candidates)
    return replace(
        first_schema,
        machine_epsilon=max(schema.machine_epsilon for schema in candidates),
        declared_levels=first_schema.declared_levels if has_common_levels else (),
    )
