"""A table whose features are a SciPy sparse matrix."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from fitline.data.aggregation import ColumnRequest
from fitline.data.batch import Batch
from fitline.data.memory import MemoryTable, name_array_columns, split_row_range
from fitline.data.schema import ColumnSchema, get_schema_for_numpy_dtype
from fitline.data.table import Table
from fitline.errors import DataError, format_count

_MAX_DENSE_ELEMENT_COUNT = 2_000_000  # per batch


class SparseTable(Table):
    """The columns of a sparse matrix, followed by dense columns such as the target.

    The Gram matrix is computed from the stored values. A pass that needs rows gets them in dense batches of 16 MB.

    Attributes:
        matrix: The features in canonical CSR layout.
        feature_names: The names of its columns.
        dense_table: The other columns.
    """

    known_row_count: int

    def __init__(self, matrix: Any, names: Sequence[str] | None, dense_columns: Mapping[str, Any]) -> None:
        from scipy import sparse

        if matrix.dtype.kind not in "fiub":
            raise DataError(f"X has the unsupported type {matrix.dtype}; expected real numbers.")
        self.matrix = sparse.csr_array(matrix.reshape(1, -1) if matrix.ndim == 1 else matrix)
        if not self.matrix.has_canonical_format:
            self.matrix = self.matrix.copy()
            self.matrix.sum_duplicates()
        self.known_row_count = self.matrix.shape[0]
        self.feature_names = tuple(name_array_columns(self.matrix.shape[1], names))
        self.dense_table = MemoryTable(dense_columns)
        self.names = [*self.feature_names, *dense_columns]
        self._dense_columns = dense_columns
        if dense_columns and self.dense_table.known_row_count != self.known_row_count:
            raise DataError(
                f"X has {format_count(self.known_row_count, 'row')} and `{self.names[-1]}` has "
                f"{self.dense_table.known_row_count:,}. Pass columns of equal length."
            )

    def with_columns(self, columns: Mapping[str, Any]) -> "SparseTable":
        """Return the table with more dense columns."""
        return SparseTable(self.matrix, self.feature_names, {**self._dense_columns, **columns})

    def get_schema(self, name: str) -> ColumnSchema:
        if name in self._dense_columns:
            return self.dense_table.get_schema(name)
        self.resolve_column(name)
        return get_schema_for_numpy_dtype(self.matrix.dtype)

    def iter_batches(self, request: ColumnRequest) -> Iterator[Batch]:
        batch_size = max(1, min(request.batch_size, _MAX_DENSE_ELEMENT_COUNT // len(self.names)))
        dense_columns = self.dense_table.to_batch().columns if self._dense_columns and self.known_row_count else {}
        for row_range in split_row_range(self.known_row_count, batch_size):
            columns = dict(zip(self.feature_names, self.matrix[row_range].toarray(order="F").T, strict=True))
            columns |= {name: values[row_range] for name, values in dense_columns.items()}
            for batch in MemoryTable(columns).iter_batches(request):
                yield replace(batch, start=row_range.start + batch.start)
