"""Conditions, explicit levels and offsets are preserved in the model file, in SQL and in the formula string."""

import sqlite3
from contextlib import closing

import pytest
from numpy.testing import assert_allclose
from synthetic_datasets import generate_factorial_data

import fitline as fl

pytestmark = pytest.mark.filterwarnings("ignore::fitline.FitlineWarning")

FORMULA = 'y ~ I(x >= 5) + I(a == "q") + I(b != "u"):log2(x) + C(b, levels=["v", "u"]) + offset(log10(x))'


@pytest.fixture
def factorial_data():
    return generate_factorial_data()


@pytest.fixture
def loaded_model(factorial_data, tmp_path):
    fl.fit(factorial_data, FORMULA).save(tmp_path / "model.json")
    return fl.load(tmp_path / "model.json")


def test_sql_matches_predict(factorial_data, loaded_model):
    with closing(sqlite3.connect(":memory:")) as connection:
        factorial_data.to_sql("t", connection)
        rows = connection.execute(loaded_model.to_sql("t", dialect="sqlite")).fetchall()
    assert_allclose([row[-1] for row in rows], loaded_model.predict(factorial_data))


def test_explicit_reference_level_is_preserved(loaded_model):
    assert "C(b)[u]" in loaded_model.coef
    assert "C(b)[v]" not in loaded_model.coef


def test_formula_string_reproduces_coefficients(factorial_data, loaded_model):
    assert fl.fit(factorial_data, loaded_model.formula).coef == loaded_model.coef
