"""Read-only access to a caller's SQLite, DuckDB or PostgreSQL connection, through DB-API or ADBC."""

import uuid
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from typing import Any

import numpy as np

from fitline.data.memory import MemoryTable, is_from_library
from fitline.errors import DataError, FitlineError

_ELEMENTS_PER_FETCH = 500_000
_POSTGRES_FLOAT4_OID = 700
_NO_ACTIVE_TRANSACTION_SQLSTATE = "25P01"
_ADBC_STATUS_OPTION = "adbc.postgresql.transaction_status"


class Database(ABC):
    """A connection that fitline only reads from.

    Attributes:
        dialect_name: The name of its SQL dialect.
    """

    dialect_name: str

    def __init__(self, connection: Any) -> None:
        self._connection = connection

    @abstractmethod
    def _begin_snapshot(self) -> AbstractContextManager[bool]:
        """Implement `open_snapshot`."""

    @contextmanager
    def open_snapshot(self) -> Iterator[bool]:
        """Enter a transaction, and afterward restore the caller's. Yield whether all statements see the same rows."""
        with _translate_driver_errors(), self._begin_snapshot() as is_repeatable:
            yield is_repeatable

    def iter_tables(self, statement: str) -> Iterator[MemoryTable]:
        """Yield the result in batches, the last of which may be empty. Call this inside `open_snapshot`."""
        with _translate_driver_errors():
            for names, columns in self._iter_columns(statement):
                name, count = Counter(names).most_common(1)[0]
                if count > 1:
                    raise DataError(f"The query has {count} columns named `{name}`. Rename them with AS.")
                yield MemoryTable(dict(zip(names, columns, strict=True)))

    def _iter_columns(self, statement: str) -> Iterator[tuple[Sequence[str], Sequence[Any]]]:
        with closing(self._connection.cursor()) as cursor:
            cursor.execute(statement)
            if hasattr(cursor, "fetch_record_batch"):
                yield from _iter_arrow_columns(cursor.fetch_record_batch())
                return
            while rows := cursor.fetchmany(_ELEMENTS_PER_FETCH // len(cursor.description)):
                yield _transpose_rows(cursor, rows)
            yield _transpose_rows(cursor, [])

    def _execute(self, *statements: str) -> None:
        with closing(self._connection.cursor()) as cursor:
            for statement in statements:
                cursor.execute(statement)

    @contextmanager
    def _run_with_cleanup(self, *cleanup_statements: str) -> Iterator[None]:
        """Execute statements after the block. If the block fails, so may they, and its error takes precedence."""
        try:
            yield
        except BaseException:
            with suppress(Exception):
                self._execute(*cleanup_statements)
            raise
        self._execute(*cleanup_statements)


class _Sqlite(Database):
    dialect_name = "sqlite"

    @contextmanager
    def _begin_snapshot(self) -> Iterator[bool]:
        self._execute("SAVEPOINT fitline")  # It starts a transaction if there is none.
        with self._run_with_cleanup("RELEASE fitline"):
            yield True


class _DuckDb(Database):
    """A DuckDB cursor is a separate connection, without the caller's registered frames, so none is created."""

    dialect_name = "duckdb"

    def _execute(self, *statements: str) -> None:
        for statement in statements:
            self._connection.execute(statement)

    def _iter_columns(self, statement: str) -> Iterator[tuple[Sequence[str], Sequence[Any]]]:
        return _iter_arrow_columns(self._connection.sql(statement).to_arrow_reader(_ELEMENTS_PER_FETCH // 4))

    @contextmanager
    def _begin_snapshot(self) -> Iterator[bool]:
        transaction_ids = {self._connection.execute("SELECT txid_current()").fetchall()[0] for _ in range(2)}
        if len(transaction_ids) == 1:  # The caller has a transaction.
            yield True
            return
        self._execute("BEGIN TRANSACTION READ ONLY")
        with self._run_with_cleanup("ROLLBACK"):
            yield True


class _Postgres(Database):
    dialect_name = "postgres"

    def _iter_columns(self, statement: str) -> Iterator[tuple[Sequence[str], Sequence[Any]]]:
        """Fetch through a server-side cursor, since a DB-API driver would load the whole result."""
        is_limited = statement.rpartition("\n")[2].startswith("LIMIT")  # A cursor would disable parallel aggregation.
        if is_limited or is_from_library(self._connection, "adbc_driver_manager"):
            yield from super()._iter_columns(statement)
            return
        cursor_name = f"fitline_{uuid.uuid4().hex}"
        with closing(self._connection.cursor()) as cursor:
            cursor.execute(f"DECLARE {cursor_name} NO SCROLL CURSOR FOR {statement}")
            cursor.execute(f"FETCH 0 FROM {cursor_name}")
            batch_size = _ELEMENTS_PER_FETCH // len(cursor.description)
            rows = [None]
            while rows:
                cursor.execute(f"FETCH {batch_size} FROM {cursor_name}")
                rows = cursor.fetchall()
                yield _transpose_rows(cursor, rows)

    @contextmanager
    def _begin_snapshot(self) -> Iterator[bool]:
        if self._has_transaction():
            self._execute("SAVEPOINT fitline")
            with self._run_with_cleanup("ROLLBACK TO SAVEPOINT fitline", "RELEASE SAVEPOINT fitline"):
                self._execute("SET TRANSACTION READ ONLY")
                isolation, *_ = self.iter_tables("SELECT current_setting('transaction_isolation') AS level\nLIMIT 1")
                yield not isolation.to_batch().get_series("level")[0].startswith("read")
            return
        try:
            self._execute("BEGIN", "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")
            with self._run_with_cleanup("ROLLBACK"):
                yield True
        finally:
            with suppress(Exception):
                self._connection.rollback()  # A driver may track the transaction itself.

    def _has_transaction(self) -> bool:
        if not is_from_library(self._connection, "adbc_driver_manager"):
            return bool(self._connection.info.transaction_status)
        status = self._connection.adbc_connection.get_option(_ADBC_STATUS_OPTION)
        if status != "active":
            return bool(status != "idle")
        # An unread result hides the status. Outside a transaction, a savepoint fails without any effect.
        try:
            self._execute("SAVEPOINT fitline", "RELEASE SAVEPOINT fitline")
        except self._connection.Error as error:
            if error.sqlstate != _NO_ACTIVE_TRANSACTION_SQLSTATE:
                raise
            return False
        return True


def _transpose_rows(cursor: Any, rows: Sequence[Any]) -> tuple[list[str], list[Any]]:
    """Return the names and columns of DB-API rows, which may be tuples or mappings."""
    names = [column[0] for column in cursor.description]
    if rows and isinstance(rows[0], Mapping):
        rows = [tuple(row.values()) for row in rows]
    columns: list[Any] = list(zip(*rows, strict=True)) or [()] * len(names)
    for index, column in enumerate(cursor.description):
        if column[1] == _POSTGRES_FLOAT4_OID:
            columns[index] = np.array(columns[index], dtype=np.float32)
    return names, columns


def _iter_arrow_columns(reader: Any) -> Iterator[tuple[Sequence[str], Sequence[Any]]]:
    for batch in reader:
        yield batch.schema.names, list(map(_convert_arrow_column, batch.schema, batch.columns))
    yield reader.schema.names, list(map(_convert_arrow_column, reader.schema, reader.schema.empty_table().columns))


def _convert_arrow_column(field: Any, column: Any) -> Any:
    """Convert PostgreSQL's NUMERIC, which ADBC returns as text, to floats."""
    is_numeric_text = (field.metadata or {}).get(b"ADBC:postgresql:typname") == b"numeric"
    if is_numeric_text or getattr(field.type, "type_name", "") == "numeric":
        return column.cast("string").cast("float64")
    return column


@contextmanager
def _translate_driver_errors() -> Iterator[None]:
    """Convert a driver's exception to `DataError`. DB-API requires that their base class be named Error."""
    try:
        yield
    except Exception as error:
        base_names = {base.__name__ for base in type(error).__mro__}
        if base_names.isdisjoint({"Error", "ArrowException", "OSError"}):
            raise
        cause = str(error).partition("\n")[0].rstrip(".")
        raise DataError(
            f"The database query failed: {cause}. Check the query, and that the connection is open."
        ) from None


def wrap_connection(connection: Any) -> Database:
    """Return the `Database` for a driver's connection."""
    vendor_name = ""
    if is_from_library(connection, "adbc_driver_manager"):
        with suppress(connection.Error):  # For PostgreSQL, adbc_get_info would start a transaction.
            connection.adbc_connection.get_option(_ADBC_STATUS_OPTION)
            return _Postgres(connection)
        with _translate_driver_errors():
            vendor_name = connection.adbc_get_info()["vendor_name"]
    if vendor_name == "SQLite" or is_from_library(connection, "sqlite3"):
        return _Sqlite(connection)
    if any(is_from_library(connection, name) for name in ("psycopg", "psycopg2")):
        return _Postgres(connection)
    if any(is_from_library(connection, name) for name in ("duckdb", "_duckdb")):
        return _DuckDb(connection)
    raise FitlineError(
        f"`connection` must be a sqlite3, DuckDB, psycopg or ADBC (SQLite or PostgreSQL) connection, or a URL; got "
        f"{type(connection).__name__}. For SQLAlchemy, pass engine.raw_connection().driver_connection."
    )
