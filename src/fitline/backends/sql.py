"""A SQL query as a table. The database aggregates where it can; otherwise the rows are copied once, to disk."""

import logging
import re
from collections.abc import Callable, Iterator

from fitline.backends.database import Database
from fitline.backends.spooled import spool_tables
from fitline.data.aggregation import ColumnRequest, Value
from fitline.data.batch import Batch
from fitline.data.schema import ColumnSchema
from fitline.data.table import Table
from fitline.errors import DataError

_FINAL_SEMICOLON = re.compile(r";\s*(--[^\n'\"]*)?\s*\Z")
_PREVIEW_ROW_COUNT = 500
_HASH_MODULUS = 2**31
_HASH_MULTIPLIER = 1_327_217_885  # the modulus divided by the golden ratio

_logger = logging.getLogger("fitline")


class RowsRequiredError(Exception):
    """Interrupts `SqlTable.run_in_source`, which then copies the rows and starts again. The argument is the reason."""


class SqlTable(Table):
    """The result of a query.

    Attributes:
        source_sql: The query as a subquery with the alias `t`.
        preview: The first rows. They determine the column types until the rows are copied.
        is_aggregating: Whether `run_in_source` is running an operation on the database's aggregates.
    """

    def __init__(self, database: Database, query: str) -> None:
        self._database = database
        self.dialect_name = database.dialect_name
        self.source_sql = f"(\n{_FINAL_SEMICOLON.sub('', query)}\n) AS t"
        self.is_aggregating = False
        self._local_copy: Table | None = None
        self._is_repeatable = False
        self._results: dict[str, Table] = {}
        with database.open_snapshot():
            self.preview = self._fetch(f"SELECT * FROM {self.source_sql}\nLIMIT {_PREVIEW_ROW_COUNT}")
        self.names = self.preview.names

    def get_schema(self, name: str) -> ColumnSchema:
        if self.is_aggregating and self.preview.get_schema(name).dtype != "empty":
            return self.preview.get_schema(name)
        return self._copy_rows().get_schema(name)

    def iter_batches(self, request: ColumnRequest) -> Iterator[Batch]:
        return self._copy_rows().iter_batches(request)

    def run_in_source(self, operation: Callable[[], Value]) -> Value:
        if self._local_copy is None and self.preview.count() == _PREVIEW_ROW_COUNT:
            self.is_aggregating = True
            try:
                with self._database.open_snapshot() as self._is_repeatable:
                    return operation()
            except RowsRequiredError as reason:
                _logger.debug("Copying the query's rows, because %s", reason)
            finally:
                self.is_aggregating = False
                self._results.clear()
        return operation()

    def fetch_in_snapshot(self, statement: str) -> Table:
        """Run a statement during `run_in_source`, or raise `RowsRequiredError`."""
        if statement not in self._results:
            if self._results and not self._is_repeatable:
                raise RowsRequiredError("each statement of the caller's transaction has its own snapshot")
            try:
                self._results[statement] = self._fetch(statement)
            except DataError as error:  # such as an overflow, or a function that the database lacks
                raise RowsRequiredError(str(error)) from error
        return self._results[statement]

    def try_sample_in_source(self, fraction: float) -> Table | None:
        if not self.is_aggregating:
            return None
        numbered_rows = f"SELECT *, ROW_NUMBER() OVER () AS fitline_row FROM {self.source_sql}"
        row_hash = f"fitline_row % {_HASH_MODULUS} * {_HASH_MULTIPLIER} % {_HASH_MODULUS}"
        threshold = round(min(1.0, fraction) * _HASH_MODULUS)
        return self.fetch_in_snapshot(f"SELECT * FROM ({numbered_rows}) AS n WHERE {row_hash} < {threshold}")

    def _copy_rows(self) -> Table:
        if self.is_aggregating:
            raise RowsRequiredError("the fit needs a pass that has no SQL form")
        if self._local_copy is None:
            with self._database.open_snapshot():
                self._local_copy = self._fetch(f"SELECT * FROM {self.source_sql}")
            self.known_row_count = self._local_copy.count()
        return self._local_copy

    def _fetch(self, statement: str) -> Table:
        return spool_tables(self._database.iter_tables(statement))
