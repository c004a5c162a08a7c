"""Tables partitioned across Dask workers. Batch functions run on the workers, followed by a tree reduction."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from fitline import progress
from fitline.backends.concatenated import ConcatenatedTable, PartitionMetadata, TablePartition
from fitline.backends.source_paths import find_dask_sources
from fitline.data.aggregation import ColumnRequest, Value
from fitline.data.batch import Batch
from fitline.data.memory import MemoryTable, get_frame_columns
from fitline.data.table import BatchFunction, MergeFunction, Table, merge_all
from fitline.errors import DataError, format_count

Delayed = Any  # dask.delayed.Delayed; Dask is an optional dependency

_PARTITION_CHANGED_MESSAGE = "A partition changed between two passes. Persist the frame, or write it to files first."
_MERGE_FAN_IN = 8
_PARTITIONS_PER_FETCH = 4
_ORDER_CHECK_ROW_COUNT = 500


class _PartitionContext(NamedTuple):
    """What a worker needs to open one partition as a `TablePartition`."""

    open_source: Callable[[Any], Table]
    row_offset: int
    label: str
    text_columns: frozenset[str]
    expected_row_count: int


class DaskTable(ConcatenatedTable):
    """A table with one partition per source. The constructor makes a pass to read the row counts and schemas.

    Args:
        sources: File names or delayed frames.
        open_source: Opens a source as a table, on a worker.
        labels: The name of each source in error messages.
        client: The distributed client, or None for Dask's current scheduler.
    """

    known_row_count: int

    def __init__(
        self, sources: Sequence[Any], open_source: Callable[[Any], Table], labels: Sequence[str], client: Any = None
    ) -> None:
        self._client = client
        self._open_source = open_source
        metadata = self.compute_tasks(
            [_create_task(partial(_read_metadata, open_source), source) for source in sources]
        )
        super().__init__(list(zip(labels, metadata, strict=True)))
        self._sources = [source for source, partition in zip(sources, metadata, strict=True) if partition.names]
        self.partition_row_counts = [partition.known_row_count for partition in metadata if partition.names]
        self.known_row_count = sum(self.partition_row_counts)

    def compute_tasks(self, tasks: Sequence[Delayed]) -> Sequence[Any]:
        """Compute tasks with the table's client, or else with Dask's current scheduler."""
        import dask

        results: Sequence[Any] = dask.compute(*tasks, scheduler=self._client)
        return results

    def create_tasks(self, function: Callable[[Table], Any]) -> list[Delayed]:
        """Create a delayed `function(partition)` for each partition."""
        return self.create_indexed_tasks(lambda _, partition: function(partition))

    def create_indexed_tasks(self, function: Callable[[int, Table], Any]) -> list[Delayed]:
        """Create a delayed `function(index, partition)` for each partition."""
        text_columns = self._get_text_columns()
        tasks = []
        row_offset = 0
        for index, source in enumerate(self._sources):
            row_count = self.partition_row_counts[index]
            context = _PartitionContext(self._open_source, row_offset, self._labels[index], text_columns, row_count)
            tasks.append(_create_task(partial(_apply_to_partition, partial(function, index), context), source))
            row_offset += row_count
        return tasks

    def map_partitions(self, function: Callable[[Table], pl.DataFrame], template: pl.DataFrame) -> Any:
        """Return the frames of `function` as a lazy Dask frame. `template` is an empty frame with their columns."""
        import dask.dataframe

        tasks = self.create_tasks(lambda partition: function(partition).to_pandas())
        return dask.dataframe.from_delayed(tasks, meta=template.to_pandas())

    def map_to_array(self, function: Callable[[Table], Any]) -> Any:
        """Return the vectors of `function`, which have one float for each row, as a lazy Dask array."""
        import dask.array

        tasks = zip(self.create_tasks(function), self.partition_row_counts, strict=True)
        return dask.array.concatenate([dask.array.from_delayed(task, (size,), np.float64) for task, size in tasks])

    def map_reduce(
        self, request: ColumnRequest, function: BatchFunction[Value | None], merge: MergeFunction[Value]
    ) -> Value | None:
        progress.report_progress(f"Processing {format_count(len(self._sources), 'partition')}")
        tasks = self.create_tasks(lambda partition: partition.map_reduce(request, function, merge))
        while len(tasks) > 1:
            task_groups = (tasks[start : start + _MERGE_FAN_IN] for start in range(0, len(tasks), _MERGE_FAN_IN))
            tasks = [_create_task(lambda *results: merge_all(results, merge), *group) for group in task_groups]
        return merge_all(self.compute_tasks(tasks), merge)

    def map_first_batch(self, request: ColumnRequest, function: BatchFunction[Value]) -> Value | None:
        for task in self.create_tasks(lambda partition: partition.map_first_batch(request, function)):
            result: Value | None = self.compute_tasks([task])[0]
            if result is not None:
                return result
        return None

    def map_batches(self, request: ColumnRequest, function: BatchFunction[Value]) -> Iterator[Value]:
        """Fetch the first partition's results, then a few partitions' at a time, to bound the client's memory."""
        tasks = self.create_tasks(lambda partition: list(partition.map_batches(request, function)))
        boundaries = [0, *range(1, len(tasks) + _PARTITIONS_PER_FETCH, _PARTITIONS_PER_FETCH)]
        for start, stop in pairwise(boundaries):
            for results in self.compute_tasks(tasks[start:stop]):
                yield from results

    def iter_batches(self, request: ColumnRequest) -> Iterator[Batch]:
        return self.map_batches(request, lambda batch: batch)

    def _get_text_columns(self) -> frozenset[str]:
        """Return the text columns that every partition has."""
        common_names = (
            name for name in self.names if all(partition.match_column(name) for partition in self._partitions)
        )
        return frozenset(name for name in common_names if self.get_schema(name).dtype == "text")


def _read_metadata(open_source: Callable[[Any], Table], source: Any) -> PartitionMetadata:
    return PartitionMetadata(open_source(source))


def _apply_to_partition(function: Callable[[Table], Value], context: _PartitionContext, source: Any) -> Value:
    table = context.open_source(source)
    if table.known_row_count not in (None, context.expected_row_count):
        raise DataError(_PARTITION_CHANGED_MESSAGE)
    return function(TablePartition(table, context.row_offset, context.label, context.text_columns))


def _create_task(function: Callable[..., Any], *arguments: Any) -> Delayed:
    import dask

    return dask.delayed(function, name="fitline", pure=False)(*arguments)


class DaskFrame(DaskTable):
    """A Dask DataFrame as a table with the same partitions."""

    def __init__(self, frame: Any) -> None:
        if not hasattr(frame, "columns"):
            raise DataError("Pass Dask data as one frame that contains the features and the target, with a formula.")
        self.paths = find_dask_sources(frame)
        self._frame = frame
        self._is_order_frozen = False
        partitions = frame.to_delayed()
        super().__init__(partitions, _open_partition, [""] * len(partitions))

    def freeze_row_order(self) -> None:
        """Persist row hashes to restore the order, because a lazy partition may shuffle its rows when recomputed."""
        import dask

        if self._is_order_frozen:
            return
        hashes = dask.persist(*(_create_task(_hash_partition_rows, source) for source in self._sources))
        self._sources = [
            _create_task(_restore_row_order, source, row_hashes)
            for source, row_hashes in zip(self._sources, hashes, strict=True)
        ]
        self._is_order_frozen = True

    def map_partitions(self, function: Callable[[Table], pl.DataFrame], template: pl.DataFrame) -> Any:
        """Return the frames of `function` as a lazy Dask frame with the index and partitions of the source frame."""
        row_offsets = [0, *accumulate(self.partition_row_counts)]
        text_columns = self._get_text_columns()

        def process_partition(partition: Any, partition_info: Any = None) -> Any:
            row_offset = row_offsets[partition_info["number"]]
            table = TablePartition(_open_partition(partition), row_offset, "", text_columns)
            return function(table).to_pandas().set_axis(partition.index)

        meta = template.to_pandas().set_axis(self._frame._meta.index)
        result = self._frame.map_partitions(process_partition, meta=meta)
        if result.optimize().npartitions == len(self._sources):
            return result
        # Dask's optimizer would merge the partitions of a projected scan, which invalidates the row offsets.
        import dask.dataframe

        tasks = [
            _create_task(process_partition, source, {"number": index}) for index, source in enumerate(self._sources)
        ]
        return dask.dataframe.from_delayed(tasks, meta=meta)


def _open_partition(partition: Any) -> Table:
    return MemoryTable(get_frame_columns(partition))


def _hash_partition_rows(partition: Any) -> Any:
    from pandas.util import hash_pandas_object

    return hash_pandas_object(partition, index=False, categorize=False).to_numpy()


def _restore_row_order(partition: Any, original_hashes: Any) -> Any:
    """Reorder a pandas frame to match `original_hashes`. If a sample of rows already matches, return it unchanged."""
    sample = slice(None, None, max(1, len(original_hashes) // _ORDER_CHECK_ROW_COUNT))
    has_same_length = len(partition) == len(original_hashes)
    if has_same_length and (_hash_partition_rows(partition.iloc[sample]) == original_hashes[sample]).all():
        return partition
    current_hashes = _hash_partition_rows(partition)
    if not np.array_equal(np.sort(current_hashes), np.sort(original_hashes)):
        raise DataError(_PARTITION_CHANGED_MESSAGE)
    original_ranks = np.argsort(np.argsort(original_hashes))
    return partition.iloc[np.argsort(current_hashes)[original_ranks]]
