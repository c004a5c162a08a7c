"""Single-use sequences of frames, copied to temporary files so that they can be read repeatedly."""

from collections.abc import Iterable, Iterator

import polars as pl

from fitline.backends.concatenated import ConcatenatedTable, PartitionMetadata
from fitline.data.aggregation import ColumnRequest
from fitline.data.batch import Batch
from fitline.data.memory import MemoryTable
from fitline.data.table import Table
from fitline.errors import DataError
from fitline.output import TempDirectory


class _SpooledPartition(PartitionMetadata):
    """One frame, stored as an Arrow file whose columns are named by their indices."""

    def __init__(self, table: MemoryTable, temp_directory: TempDirectory) -> None:
        super().__init__(table)
        self._temp_directory = temp_directory
        batch = table.to_batch()
        columns = {str(index): _convert_objects(batch.get_series(name)) for index, name in enumerate(self.names)}
        with temp_directory.reserve_path() as self._path:
            pl.DataFrame(columns).write_ipc(self._path)

    def iter_batches(self, request: ColumnRequest) -> Iterator[Batch]:
        names = list(dict.fromkeys(map(self.resolve_column, request.names))) or self.names[:1]
        stored_names = [str(self.names.index(name)) for name in names]
        frame = pl.scan_ipc(self._path, glob=False).select(stored_names).collect()
        return MemoryTable(dict(zip(names, frame, strict=True)), self._schemas).iter_batches(request)


def _convert_objects(column: pl.Series) -> pl.Series:
    """Convert Python objects, which Arrow cannot store, to text."""
    if column.dtype != pl.Object:
        return column
    return pl.Series([None if value is None else str(value) for value in column], dtype=pl.String)


def spool_tables(tables: Iterable[MemoryTable], label_template: str = "") -> Table:
    """Store tables one at a time, and return their concatenation. Messages name each by the template and its number."""
    temp_directory = TempDirectory()
    partitions: list[tuple[str, Table]] = []
    empty_table = None
    for number, table in enumerate(tables, 1):
        if table.known_row_count:
            partitions.append((label_template.format(number), _SpooledPartition(table, temp_directory)))
        else:
            empty_table = table
    if partitions:
        return ConcatenatedTable(partitions)
    if empty_table is None:
        raise DataError("The iterator has no frames. It can be consumed only once, so create it again for each call.")
    return empty_table
