"""Labels that differ only in case, character width or punctuation are one level."""

import sqlite3
from contextlib import closing

import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracles import get_estimates

import fitline as fl

pytestmark = pytest.mark.filterwarnings("ignore::fitline.FitlineWarning")

DATA = {"g": ["North", "north", "North", "South", "SOUTH.", "Ｓouth"] * 3, "y": [1, 2, 3, 5, 6, 7] * 3}


@pytest.fixture
def loaded_model(tmp_path):
    path = tmp_path / "model.json"
    fl.fit(DATA, "y ~ g").save(path)
    return fl.load(path)


def test_label_variants_share_one_coefficient(loaded_model):
    assert_allclose(get_estimates(loaded_model), [2, 4])


def test_prediction_normalizes_unseen_variant(loaded_model):
    assert_allclose(loaded_model.predict({"g": ["NORTH"]}), 2)


def test_sql_query_normalizes_unseen_variants(loaded_model):
    with closing(sqlite3.connect(":memory:")) as connection:
        pd.DataFrame({"g": ["NORTH", "south."]}).to_sql("t", connection)
        rows = connection.execute(loaded_model.to_sql("t", dialect="sqlite")).fetchall()
    assert_allclose([row[-1] for row in rows], [2, 6])


def test_label_variants_form_one_group():
    assert_allclose(fl.fit_by(DATA, "y ~ 1", "g")["estimate"], [2, 6])
