"""Predictions for a combination of levels that has no training rows."""

import sqlite3
from contextlib import closing

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import fitline as fl

pytestmark = pytest.mark.filterwarnings("ignore::fitline.FitlineWarning")

# The first row is in an observed cell, and the second is in the empty cell.
NEW_ROWS = {"a": ["c", "c"], "b": ["p", "q"]}


def build_frame_with_empty_cell(seed, a_labels="abc"):
    """Build a 3 × 2 layout that has no rows with the last label of `a` and level "q" of `b`."""
    a_codes = np.repeat([0, 0, 1, 1, 2], 12)
    b_labels = np.repeat(["p", "q", "p", "q", "p"], 12)
    b_effects = np.where(b_labels == "q", 1 + a_codes, 0)
    noise = np.random.default_rng(seed).normal(size=60)
    return pl.DataFrame({"a": np.array(list(a_labels))[a_codes], "b": b_labels, "y": a_codes + b_effects + noise})


def test_empty_cell_prediction_is_nan():
    data = build_frame_with_empty_cell(seed=5)
    observed_cell_mean = data.filter(a="c")["y"].mean()
    assert_allclose(fl.fit(data, "y ~ a * b").predict(NEW_ROWS), [observed_cell_mean, np.nan])


def test_empty_cell_prediction_is_null_in_sql():
    model = fl.fit(build_frame_with_empty_cell(seed=5), "y ~ a * b")
    with closing(sqlite3.connect(":memory:")) as connection:
        pd.DataFrame(NEW_ROWS).to_sql("t", connection, index=False)
        observed_row, empty_row = connection.execute(model.to_sql("t", dialect="sqlite")).fetchall()
    assert_allclose(observed_row[-1], model.predict(NEW_ROWS)[0])
    assert empty_row[-1] is None


@pytest.mark.parametrize("a_labels", ["cba", "bca"])
def test_imputed_empty_cell_prediction_is_independent_of_label_order(a_labels):
    def predict_empty_cell(labels):
        model = fl.fit(build_frame_with_empty_cell(seed=1, a_labels=labels), "y ~ a * b", missing="fill")
        return model.predict({"a": [labels[2]], "b": ["q"]})

    assert_allclose(predict_empty_cell(a_labels), predict_empty_cell("abc"), equal_nan=False)
