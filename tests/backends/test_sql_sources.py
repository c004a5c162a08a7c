"""Fits of queries equal fits of the same rows in memory. FITLINE_POSTGRES is a PostgreSQL connection string."""

import os
import sqlite3
from contextlib import closing, suppress

import adbc_driver_postgresql.dbapi
import duckdb
import numpy as np
import polars as pl
import psycopg
import pytest
from oracles import assert_close
from typer.testing import CliRunner

import fitline as fl
from fitline.cli.app import app
from fitline.formula.sql import quote_identifier, quote_string

pytestmark = pytest.mark.filterwarnings("ignore:Dropped:fitline.FitlineWarning")

ROW_COUNT = 1500
UNSAFE_NAME = 'x"; DROP TABLE data; -- %s ?'
QUERY = "SELECT * FROM data;"


def make_data():
    rng = np.random.default_rng(0)
    time = 1.7e9 + rng.integers(0, 64, ROW_COUNT) / 64  # SQLite parses these literals exactly
    columns = {
        UNSAFE_NAME: time,
        "b": np.where(rng.random(ROW_COUNT) < 0.05, np.nan, rng.uniform(1, 9, ROW_COUNT)),
        "w": rng.integers(0, 4, ROW_COUNT),
        "zone": rng.choice(["a'b", " north", "north", "%s", " "], ROW_COUNT),
        "y": 9 + 2 * (time - 1.7e9) + rng.standard_normal(ROW_COUNT),
    }
    return pl.DataFrame(columns).fill_nan(None)


def connect(driver):
    if driver == "sqlite":
        return sqlite3.connect(":memory:")
    if driver == "duckdb":
        return duckdb.connect()
    if "FITLINE_POSTGRES" not in os.environ:
        pytest.skip("FITLINE_POSTGRES is not set")
    module = adbc_driver_postgresql.dbapi if driver.startswith("adbc") else psycopg
    return module.connect(os.environ["FITLINE_POSTGRES"], autocommit=driver.endswith("autocommit"))


def execute(connection, statement):
    (connection if isinstance(connection, duckdb.DuckDBPyConnection) else connection.cursor()).execute(statement)


def format_literal(value):
    return "NULL" if value is None else quote_string(repr(value) if isinstance(value, float) else str(value))


def create_table(connection):
    columns = f"{quote_identifier(UNSAFE_NAME)} FLOAT8, b FLOAT8, w NUMERIC, zone TEXT, y FLOAT8"
    execute(connection, f"CREATE TEMPORARY TABLE data ({columns})")
    rows = (f"({', '.join(map(format_literal, row))})" for row in make_data().rows())
    execute(connection, f"INSERT INTO data VALUES {', '.join(rows)}")


@pytest.fixture(params=["sqlite", "duckdb", "psycopg", "psycopg_autocommit", "adbc", "adbc_autocommit"])
def connection(request):
    with closing(connect(request.param)) as connection:
        create_table(connection)
        yield connection


def assert_same_model(actual, expected):
    assert list(actual.coef) == list(expected.coef)
    assert (actual.stats.n, actual.stats.n_dropped) == (expected.stats.n, expected.stats.n_dropped)
    assert_close(actual.coefficients()["estimate", "std_error"], expected.coefficients()["estimate", "std_error"], 1e-8)
    assert_close(actual.stats.log_likelihood, expected.stats.log_likelihood)
    assert actual.summary(full=True) == expected.summary(full=True)


@pytest.mark.parametrize("formula", ["y ~ . - w", "y ~ log(b) + offset(b)", "y ~ 0 + zone:b"])
def test_least_squares_copies_no_rows(connection, formula):
    table = fl.scan_sql(connection, QUERY)
    assert_same_model(fl.fit(table, formula), fl.fit(make_data(), formula))
    assert table.known_row_count is None


@pytest.mark.parametrize("options", [{"weights": "w"}, {"penalty": fl.Ridge(0.1)}], ids=["weights", "ridge"])
def test_weights_and_penalties_are_aggregated(options):
    with duckdb.connect() as connection:
        create_table(connection)
        table = fl.scan_sql(connection, QUERY)
        assert_same_model(fl.fit(table, "y ~ b + zone", **options), fl.fit(make_data(), "y ~ b + zone", **options))
        assert table.known_row_count is None


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ b * zone + C(w)", {}),
        ("y ~ b + zone", {"weights": "w"}),
        ("y ~ b", {"se": "HC3"}),
        ("y ~ poly(b, 9)", {}),
        ("y", {}),
    ],
)
def test_other_fits_match_memory(connection, formula, options):
    assert_same_model(
        fl.fit(fl.scan_sql(connection, QUERY), formula, **options), fl.fit(make_data(), formula, **options)
    )


def test_invalid_value_is_located(connection):
    with pytest.raises(fl.DataError, match=r"In row \d+, log\(w\) has no finite value"):
        fl.fit(fl.scan_sql(connection, QUERY), "y ~ log(w)")


def test_callers_transaction_stays_open_and_writable(connection):
    if isinstance(connection, duckdb.DuckDBPyConnection) or getattr(connection, "autocommit", None) is True:
        execute(connection, "BEGIN")
    execute(connection, "DELETE FROM data WHERE w = 0")
    if isinstance(connection, psycopg.Connection | sqlite3.Connection):  # The others cannot recover from an error.
        with pytest.raises(fl.DataError, match="query failed"):
            fl.scan_sql(connection, "SELECT absent FROM data")
    assert fl.fit(fl.scan_sql(connection, QUERY), "y ~ w").stats.n == (make_data()["w"] > 0).sum()
    execute(connection, "CREATE TEMPORARY TABLE later (x INTEGER)")


def test_idle_connection_stays_idle():
    with closing(connect("psycopg")) as connection:
        create_table(connection)
        connection.commit()
        fl.fit(fl.scan_sql(connection, QUERY), "y ~ b").check(fl.scan_sql(connection, QUERY))
        assert connection.info.transaction_status == psycopg.pq.TransactionStatus.IDLE


def test_statement_that_writes_is_rejected(connection):
    with suppress(adbc_driver_postgresql.dbapi.ProgrammingError):  # in autocommit mode
        connection.commit()
    with pytest.raises(fl.DataError):
        fl.scan_sql(connection, "DELETE FROM data RETURNING *")
    assert fl.scan_sql(connection, QUERY).count() == ROW_COUNT


@pytest.mark.parametrize("driver", ["sqlite", "duckdb", "psycopg"])
def test_closed_connection_is_a_data_error(driver):
    connection = connect(driver)
    create_table(connection)
    table = fl.scan_sql(connection, QUERY)
    connection.close()
    with pytest.raises(fl.DataError, match="connection"):
        fl.fit(table, "y ~ b")


@pytest.mark.parametrize("driver", ["sqlite", "duckdb"])
def test_collation_does_not_merge_levels(driver):
    with closing(connect(driver)) as connection:
        connection.execute("CREATE TABLE data (y FLOAT8, code TEXT COLLATE NOCASE)")
        rows = [(index % 4 + index % 7 / 7, "abAB"[index % 4]) for index in range(600)]
        connection.executemany("INSERT INTO data VALUES (?, ?)", rows)
        table = fl.scan_sql(connection, "SELECT * FROM data; -- all rows")
        assert_same_model(
            fl.fit(table, "y ~ code"), fl.fit(pl.DataFrame(rows, ["y", "code"], orient="row"), "y ~ code")
        )
        assert table.known_row_count is None


def test_text_late_in_a_numeric_sqlite_column_is_not_read_as_zero():
    with closing(connect("sqlite")) as connection:
        create_table(connection)
        connection.execute("UPDATE data SET y = 'unknown' WHERE rowid = 1400")
        with pytest.raises(fl.DataError, match="`y`"):
            fl.fit(fl.scan_sql(connection, QUERY), "y ~ b")


@pytest.mark.parametrize(
    "url", ["postgresql://user:se@cret@/name", "postgresql://user:cret%@/name", "mysql://u:cret@/x"]
)
def test_url_error_omits_password(url):
    with pytest.raises(fl.FitlineError) as error:
        fl.scan_sql(url, QUERY)
    assert "cret" not in str(error.value)


def test_command_line_report_omits_password(tmp_path):
    with closing(connect("psycopg")) as connection:
        info = connection.info
        url = f"postgresql://{info.user}:secret@/{info.dbname}?host={info.host}&port={info.port}"
    query = "SELECT x, exp(x / 20.0) + sin(x) AS y FROM generate_series(1, 90) AS x"
    arguments = ["check", "--database", url, "--query", query, "y ~ x", "--report", str(tmp_path / "report.html")]
    result = CliRunner().invoke(app, arguments)
    assert result.exit_code == 0
    assert "--database postgresql://" in result.output
    assert "secret" not in result.output + (tmp_path / "report.html").read_text()
