"""Spark DataFrames. Batch functions run on the executors over Arrow batches, followed by a tree reduction."""

import os
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any

from fitline.backends.concatenated import TablePartition
from fitline.data.aggregation import ColumnRequest, Value
from fitline.data.batch import Batch
from fitline.data.memory import MemoryTable
from fitline.data.schema import ColumnSchema
from fitline.data.table import BatchFunction, MergeFunction, Table, merge_all
from fitline.errors import DataError, FitlineError

_MERGE_FAN_IN = 64
_RESULT_SCHEMA = "partition long, payload binary"  # The payload is a pickled result or `FitlineError`.


class _PartitionsChangedError(DataError):
    """Spark split the rows differently than when they were counted."""


@dataclass(frozen=True)
class _PartitionReader:
    """Applies a batch function on an executor. `row_offsets` has each partition's first row index, and the total."""

    request: ColumnRequest
    schemas: dict[str, ColumnSchema]
    row_offsets: list[int]
    function: BatchFunction[Any]

    def iter_results(self, partition_index: int, record_batches: Iterable[Any]) -> Iterator[Any]:
        row_offset, *next_offsets = self.row_offsets[partition_index:] or self.row_offsets[-1:]
        expected_end = next_offsets[0] if next_offsets else row_offset
        for arrow_table in _iter_arrow_tables(record_batches, self.request.batch_size):
            table = MemoryTable(dict(zip(self.schemas, arrow_table.columns, strict=True)), self.schemas)
            yield from map(self.function, TablePartition(table, row_offset, "", frozenset()).iter_batches(self.request))
            row_offset += arrow_table.num_rows
        if row_offset != expected_end:
            raise _PartitionsChangedError("A Spark partition changed between two passes. Checkpoint the frame first.")


def _iter_arrow_tables(record_batches: Iterable[Any], min_row_count: int) -> Iterator[Any]:
    """Concatenate Spark's small record batches."""
    import pyarrow as pa

    pending = []
    row_count = 0
    for record_batch in record_batches:
        pending.append(record_batch)
        row_count += record_batch.num_rows
        if row_count >= min_row_count:
            yield pa.Table.from_batches(pending)
            pending = []
            row_count = 0
    if pending:
        yield pa.Table.from_batches(pending)


def _pack_result(partition_index: int, compute_result: Callable[[], Any]) -> Any:
    import pyarrow as pa
    from pyspark import cloudpickle

    try:
        result = compute_result()
    except FitlineError as error:
        result = error
    return pa.table({"partition": [partition_index], "payload": [cloudpickle.dumps(result)]})


def _unpack_result(payload: bytes) -> Any:
    result = pickle.loads(payload)
    if isinstance(result, FitlineError):
        raise result
    return result


def _merge_packed_results(merge: MergeFunction[Any], results: Any) -> Any:
    payloads = results.sort_by("partition")["payload"].to_pylist()
    merged_index = results["partition"][0].as_py() // _MERGE_FAN_IN
    return _pack_result(merged_index, lambda: merge_all(map(_unpack_result, payloads), merge))


@contextmanager
def use_driver_interpreter(frame: Any) -> Iterator[None]:
    """In local mode, run the functions defined in the block with this interpreter, not the first one on the PATH."""
    context = getattr(frame, "_sc", None) if type(frame).__module__.startswith("pyspark.sql.classic") else None
    if context is None or not context.master.startswith("local") or "PYSPARK_PYTHON" in os.environ:
        yield
        return
    previous_interpreter = context.pythonExec
    context.pythonExec = sys.executable
    try:
        yield
    finally:
        context.pythonExec = previous_interpreter


class SparkTable(Table):
    """A Spark DataFrame. The constructor counts the rows of each partition."""

    known_row_count: int

    def __init__(self, frame: Any) -> None:
        self.names = list(frame.columns)
        if len(set(self.names)) < len(self.names):
            raise DataError("The Spark frame has two columns with the same name. Rename or drop one.")
        # Spark would parse a dot or a backtick in a name.
        self._frame = frame.toDF(*(f"c{index}" for index in range(len(self.names))))
        self._template = MemoryTable(dict(zip(self.names, self._frame.limit(0).toArrow().columns, strict=True)))
        self._time_zone = frame.sparkSession.conf.get("spark.sql.session.timeZone")
        self._is_order_frozen = False
        self._count_partitions()

    def _count_partitions(self) -> None:
        from pyspark.sql.functions import spark_partition_id

        row_counts = dict(self._frame.groupBy(spark_partition_id()).count().collect())
        partition_indices = range(max(row_counts, default=-1) + 1)
        self._row_offsets = [0, *accumulate(row_counts.get(index, 0) for index in partition_indices)]
        self.known_row_count = self._row_offsets[-1]

    def get_schema(self, name: str) -> ColumnSchema:
        schema = self._template.get_schema(name)
        return replace(schema, time_zone=self._time_zone) if schema.time_zone else schema

    def freeze_row_order(self) -> None:
        if not self._is_order_frozen:
            self._frame = self._frame.localCheckpoint()
            self._is_order_frozen = True
            self._count_partitions()

    def map_reduce(
        self, request: ColumnRequest, function: BatchFunction[Value | None], merge: MergeFunction[Value]
    ) -> Value | None:
        results = self._map_partitions(request, function, partial(merge_all, merge=merge))
        result_count = len(self._row_offsets)
        while result_count > _MERGE_FAN_IN:
            groups = results.groupBy((results["partition"] / _MERGE_FAN_IN).cast("long").alias("merged_partition"))
            with use_driver_interpreter(results):
                results = groups.applyInArrow(lambda table: _merge_packed_results(merge, table), _RESULT_SCHEMA)
            result_count = -(-result_count // _MERGE_FAN_IN)
        try:
            return merge_all([_unpack_result(row.payload) for row in sorted(results.collect())], merge)
        except _PartitionsChangedError:  # Adaptive execution sizes the partitions by the columns that a pass reads.
            if self._is_order_frozen:
                raise
        self.freeze_row_order()
        return self.map_reduce(request, function, merge)

    def map_batches(self, request: ColumnRequest, function: BatchFunction[Value]) -> Iterator[Value]:
        """Fetch the results of one partition at a time."""
        self.freeze_row_order()
        for row in self._map_partitions(request, function, list).toLocalIterator():
            yield from _unpack_result(row.payload)

    def map_first_batch(self, request: ColumnRequest, function: BatchFunction[Value]) -> Value | None:
        rows = self._map_partitions(request, function, lambda results: next(results, None)).toLocalIterator()
        return next((result for row in rows if (result := _unpack_result(row.payload)) is not None), None)

    def iter_batches(self, request: ColumnRequest) -> Iterator[Batch]:
        return self.map_batches(request, lambda batch: batch)

    def _map_partitions(
        self, request: ColumnRequest, function: BatchFunction[Any], combine: Callable[[Iterator[Any]], Any]
    ) -> Any:
        """Return a lazy frame with one row for each partition, which has `combine` of its batches' results."""
        names = list(dict.fromkeys(map(self.resolve_column, request.names))) or self.names[:1]
        reader = _PartitionReader(request, {name: self.get_schema(name) for name in names}, self._row_offsets, function)

        def process_partition(record_batches: Iterable[Any]) -> Iterator[Any]:
            from pyspark import TaskContext

            index = TaskContext.get().partitionId()
            yield from _pack_result(index, lambda: combine(reader.iter_results(index, record_batches))).to_batches()

        projection = self._frame.select([f"c{self.names.index(name)}" for name in names])
        with use_driver_interpreter(projection):
            return projection.mapInArrow(process_partition, _RESULT_SCHEMA)


def append_spark_columns(frame: Any, append_columns: Callable[[Any], Any], names: list[str]) -> Any:
    """Lazily apply `append_columns`, which adds the columns `names` to an Arrow table. NaN becomes null."""
    from pyspark.sql.types import DoubleType, StringType, StructField, StructType

    input_names = list(frame.columns)
    frame = frame.toDF(*(f"c{index}" for index in range(len(input_names))))
    added_fields = [StructField(name, StringType() if name == "note" else DoubleType()) for name in names]

    def process_partition(record_batches: Iterable[Any]) -> Iterator[Any]:
        import pyarrow as pa

        for table in _iter_arrow_tables(record_batches, ColumnRequest.batch_size):
            result = append_columns(table.rename_columns(input_names))
            for name in names:
                column_type = pa.string() if name == "note" else pa.float64()
                table = table.append_column(name, pa.array(result[name].to_numpy(), column_type, from_pandas=True))
            yield from table.to_batches()

    with use_driver_interpreter(frame):
        result = frame.mapInArrow(process_partition, StructType([*frame.schema.fields, *added_fields]))
    return result.toDF(*input_names, *names)
