"""Exported queries match `Model.predict` on real databases. FITLINE_POSTGRES is a PostgreSQL connection string."""

import os
import sqlite3
from contextlib import closing
from itertools import combinations, islice

import duckdb
import polars as pl
import psycopg
import pytest
from oracles import assert_close

import fitline as fl

pytestmark = pytest.mark.filterwarnings("ignore::fitline.FitlineWarning")

SQL_TYPES = {pl.Float64: "FLOAT8", pl.Int64: "BIGINT", pl.String: "TEXT", pl.Boolean: "BOOLEAN", pl.Date: "DATE"}
TABLE_NAME = 'my "rows'  # requires quoting and escaping


def connect_to_database(dialect):
    if dialect == "sqlite":
        return sqlite3.connect(":memory:")
    if dialect == "duckdb":
        return duckdb.connect(":memory:")
    if "FITLINE_POSTGRES" not in os.environ:
        pytest.skip("FITLINE_POSTGRES is not set")
    return psycopg.connect(os.environ["FITLINE_POSTGRES"])


def quote_identifier(name):
    escaped_name = name.replace('"', '""')
    return f'"{escaped_name}"'


def predict_in_database(dialect, model, data):
    """Insert `data` into a temporary table, and return the predictions of the model's query."""
    table = quote_identifier(TABLE_NAME)
    column_definitions = ", ".join(
        f"{quote_identifier(name)} {SQL_TYPES[dtype]}" for name, dtype in data.schema.items()
    )
    placeholder = "%s" if dialect == "postgres" else "?"
    placeholders = ", ".join([placeholder] * data.width)
    if dialect == "sqlite":
        data = data.cast({pl.Date: pl.String})
    with closing(connect_to_database(dialect)) as connection:
        connection.execute(f"CREATE TEMPORARY TABLE {table} ({column_definitions})")
        for row in data.rows():
            connection.execute(f"INSERT INTO {table} VALUES ({placeholders})", row)
        result_rows = connection.execute(model.to_sql(TABLE_NAME, dialect=dialect)).fetchall()
    return [row[-1] for row in result_rows]


@pytest.fixture(params=["sqlite", "duckdb", "postgres"])
def dialect(request):
    return request.param


@pytest.fixture
def edge_case_rows(frame):
    """Rows with missing values, an unseen level, padded labels, and values outside the training range and domain."""
    return frame.head(12).with_columns(
        a=pl.Series([None, -3.0, 0.0, 30.0, *frame["a"][4:12]]),
        zone=pl.Series([*frame["zone"][:4], None, "moon", " west ", "", *frame["zone"][8:12]]),
        rooms=pl.Series([*frame["rooms"][:8], None, 0, *frame["rooms"][10:12]]),
    )


@pytest.mark.parametrize("missing", ["drop", "fill"])
@pytest.mark.parametrize(
    "formula",
    [
        "y ~ a * zone + lift + I(firm / rooms) + C(rooms)",
        "log(y) ~ log(a) + sqrt(b) + exp(w) + abs(a - 5) + I(-b^0.5) + log1p(rooms)",
        "sqrt(y) ~ spline(a, 4) + curve(b, 3) + centered(a):held(w) + zone:C(lift)",
        "log1p(y) ~ sold + year(sold) + C(month(sold)) + C(weekday(sold)) - 1",
        "y ~ poly(I(b + 2000), 5)",
        "y",
    ],
)
def test_query_matches_predict_on_edge_cases(frame, edge_case_rows, dialect, formula, missing):
    incomplete_frame = frame.with_columns(a=pl.when(pl.col("firm") > 2).then("a"))
    model = fl.fit(incomplete_frame, formula, missing=missing)
    assert_close(predict_in_database(dialect, model, edge_case_rows), model.predict(edge_case_rows), rtol=1e-8)


def test_identifiers_and_labels_are_escaped(frame, dialect):
    labels = pl.col("zone").replace({"east": "'); DROP TABLE t; --", "west": "\\{0}"})
    data = frame.select("y", labels.alias('a "b" {}'))
    model = fl.fit(data, "y")
    assert_close(predict_in_database(dialect, model, data.head(9)), model.predict(data.head(9)))


def test_query_supports_1200_terms(rng, dialect):
    data = pl.DataFrame(rng.standard_normal((20, 35)))
    interactions = islice(combinations(data.columns, 3), 1200)
    model = fl.line({":".join(names): 1.5 for names in interactions})
    assert_close(predict_in_database(dialect, model, data.head(2)), model.predict(data.head(2)))


def test_pandas_categories_match_numeric_and_boolean_columns(frame, dialect):
    data = frame.select("lift", "y", half=pl.col("rooms") / 2)
    categorical_data = data.to_pandas().astype({"lift": "category", "half": "category"})
    model = fl.fit(categorical_data, "y ~ .")
    assert_close(predict_in_database(dialect, model, data.head(20)), model.predict(categorical_data.head(20)))


@pytest.mark.parametrize("codes", [[False, True], [1, 2], [0.5, 2.5]])
class TestMissingCategoryCode:
    """With missing="fill", a missing value in a column of category codes is a separate level and is not imputed."""

    @pytest.fixture
    def data(self, codes, rng):
        return pl.DataFrame({"k": [*codes, None] * 8, "x": [None, *rng.standard_normal(23)], "y": [1.0, 2, 9] * 8})

    @pytest.fixture
    def model(self, data, tmp_path):
        path = tmp_path / "rows.csv"
        data.write_csv(path)
        return fl.fit(path, "y ~ C(k) + x", missing="fill")

    def test_missing_level_has_own_effect(self, model, data):
        assert list(model.coef)[2:] == ["C(k)[(missing)]", "x"]
        assert_close(model.effects(data)["effect"][:2], [1, 8])

    def test_predict_uses_missing_level(self, model, data):
        assert_close(model.predict(data), data["y"])

    def test_query_uses_missing_level(self, model, data, dialect):
        assert_close(predict_in_database(dialect, model, data), data["y"])

    def test_categorical_and_numeric_use_is_rejected(self, data):
        with pytest.raises(fl.DataError, match="both as categorical and as numeric"):
            fl.fit(data, "y ~ C(k) + k:x", missing="fill")


def test_accented_labels_match_case_insensitively(dialect):
    data = pl.DataFrame({"city": ["München", "MÜNCHEN", "münchen", "Évry", "ÉVRY", "Évry"], "y": [1.0] * 3 + [5.0] * 3})
    model = fl.fit(data, "y ~ city")
    assert_close(predict_in_database(dialect, model, data), data["y"])


@pytest.mark.parametrize("column_type", ["integer", "date"])
def test_compact_date_feature_accepts_integer_or_date_column(dialect, column_type, tmp_path):
    path = tmp_path / "days.csv"
    integer_data = pl.DataFrame({"day": [20231230, 20231231, 20240101, 20240102], "y": [0.0, 2, 4, 6]})
    integer_data.write_csv(path)
    model = fl.fit(path, "y ~ day")
    data = fl.read(path) if column_type == "date" else integer_data
    assert_close(predict_in_database(dialect, model, data), data["y"], rtol=0, atol=1e-9)


@pytest.fixture
def float_level_model():
    return fl.fit({"x": [1.0, 2, 3, 4], "k": [1.0, 2.5, 1, 2.5], "y": [1, 4, 3, 7]}, "y ~ x + C(k)")


def test_sqlite_query_returns_null_for_non_numeric_text(float_level_model):
    data = pl.DataFrame({"x": ["NA"], "k": [1.0]})
    assert predict_in_database("sqlite", float_level_model, data) == [None]


def test_sqlite_query_accepts_numeric_text_and_float_levels(float_level_model):
    data = pl.DataFrame({"x": ["2", "2"], "k": [1.0, 2.5]})
    expected = float_level_model.predict({"x": [2, 2], "k": [1.0, 2.5]})
    assert_close(predict_in_database("sqlite", float_level_model, data), expected)
