"""Model files and SQL for models with fixed effects."""

import sqlite3
from contextlib import closing

import numpy as np
import polars as pl
import pytest
from estimator_data import make_panel
from numpy.testing import assert_allclose

import fitline as fl

pytestmark = pytest.mark.filterwarnings("ignore::fitline.FitlineWarning")

# Training on these rows gives two connected components: sector 0 before year 3, and the other sectors from year 3.
IS_CONNECTED = (pl.col("sector") == 0) == (pl.col("year") < 3)


@pytest.fixture(scope="module")
def panel():
    return make_panel()


@pytest.fixture(scope="module")
def loaded_model(panel, tmp_path_factory):
    path = tmp_path_factory.mktemp("disconnected") / "model.json"
    fl.fit(panel.filter(IS_CONNECTED), "y ~ x | firm + year + kind").save(path)
    return fl.load(path)


@pytest.fixture(scope="module")
def new_data(panel):
    return panel.with_columns(kind=pl.col("kind").replace("c", "new"))


def test_disconnected_and_unseen_levels_predict_nan(loaded_model, new_data):
    is_non_estimable = new_data.select(~IS_CONNECTED | (pl.col("kind") == "new")).to_series()
    assert np.isnan(loaded_model.predict(new_data)).tolist() == is_non_estimable.to_list()


def test_sql_matches_predict_for_disconnected_and_unseen_levels(loaded_model, new_data):
    with closing(sqlite3.connect(":memory:")) as connection:
        new_data.to_pandas().to_sql("panel", connection)
        rows = sorted(connection.execute(loaded_model.to_sql("panel", dialect="sqlite")))
    actual = np.array([row[-1] for row in rows], dtype=float)
    assert_allclose(actual, loaded_model.predict(new_data))


@pytest.mark.parametrize(
    "formula", ["log(w) ~ x + kind | firm + year", "y ~ 1 | firm", "y ~ x | year | price ~ cost + tax"]
)
@pytest.mark.parametrize("se", [fl.Cluster(["firm", "year"]), fl.WildBootstrap("firm", 99), fl.NeweyWest(1, "year")])
def test_save_and_load_preserve_summary(panel, tmp_path, formula, se):
    model = fl.fit(panel, formula, se=se)
    model.save(tmp_path / "model.json")
    assert fl.load(tmp_path / "model.json").summary() == model.summary()
