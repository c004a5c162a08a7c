"""Read-only connections from database URLs. No message repeats a URL, which may contain a password."""

import re
import sqlite3
from pathlib import Path
from typing import Any

from fitline.errors import DataError, FitlineError, import_extra
from fitline.output import expand_home_directory

_FILE_URL = re.compile(r"(sqlite|duckdb):///(.+)")
# With an unescaped @ or / in the password, libpq would report a part of it as the host or the port.
_POSTGRES_URL = re.compile(r"postgres(ql)?://([^@/]*@)?[^@]*")
_URL_FORMAT_MESSAGE = (
    "The database URL must be postgresql://user@host/name, sqlite:///file or duckdb:///file, with any special "
    "character in the user or password percent-encoded."
)


def connect_to_url(url: str) -> tuple[Any, tuple[Path, ...]]:
    """Return a connection, and the database's file if it has one."""
    if _POSTGRES_URL.fullmatch(url):
        return _connect_to_postgres(url), ()
    match = _FILE_URL.fullmatch(url)
    if match is None:
        raise FitlineError(_URL_FORMAT_MESSAGE)
    path = expand_home_directory(match[2]).absolute()
    if not path.is_file():
        raise DataError(f"No database file {path}. An absolute path has four slashes, as in {match[1]}:////data/a.db.")
    if match[1] == "sqlite":
        return sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True), (path,)
    duckdb = import_extra("duckdb", "sql", "A DuckDB database")
    try:
        return duckdb.connect(path, read_only=True), (path,)
    except duckdb.Error as error:
        raise DataError(f"Cannot open {path}: {error}") from error


def _connect_to_postgres(url: str) -> Any:
    psycopg = import_extra("psycopg", "sql", "A PostgreSQL database")
    try:
        return psycopg.connect(url, autocommit=True)
    except psycopg.ProgrammingError:
        raise FitlineError(_URL_FORMAT_MESSAGE) from None
    except psycopg.Error as error:
        cause = str(error).partition("\n")[0]
        raise DataError(f"Cannot connect to PostgreSQL: {cause}. Check the URL and the server.") from None
