"""Predictions for rows with a missing value, an unseen level or a value outside the training range."""

import numpy as np
import pytest
from oracles import assert_close

import fitline as fl


@pytest.fixture
def model(frame):
    return fl.fit(frame, "y ~ a + zone")


@pytest.fixture
def intervals(model):
    with pytest.warns(fl.FitlineWarning, match="2 rows could not be predicted"):
        return model.intervals({"a": [2, None, 2, 50], "zone": ["east", "east", "moon", "west"]})


def test_invalid_rows_keep_their_index_with_nan_prediction(model, intervals):
    coef = model.coef
    east_prediction = coef["Intercept"] + 2 * coef["a"]
    west_prediction = coef["Intercept"] + 50 * coef["a"] + coef["zone[west]"]
    assert_close(intervals["prediction"], [east_prediction, np.nan, np.nan, west_prediction])


def test_notes_name_invalid_column_and_reason(frame, intervals):
    assert intervals["note"].to_list() == [
        None,
        "a is missing",
        "zone has the unseen level 'moon'",
        f"a is outside the training range ({frame['a'].min():.6g} to {frame['a'].max():.6g})",
    ]
