"""The paths for small arrays and single records give the results of the general pipeline."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import assert_close

import fitline as fl


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.integers(1, 6), st.sampled_from([0.0, 1e3, 1e9]))
def test_small_array_fit_equals_frame_fit(seed, feature_count, offset):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(40, feature_count)) + offset
    y = X @ rng.normal(size=feature_count) + rng.normal(size=40)
    frame = pl.DataFrame({f"x{index + 1}": column for index, column in enumerate(X.T)} | {"y": y})
    actual = fl.fit(X, y)
    expected = fl.fit(frame, "y ~ .")
    assert_close(actual.coefficients()["estimate"], expected.coefficients()["estimate"])
    assert_close(actual.intervals(X)["pi_high"], expected.intervals(frame)["pi_high"])
    assert_close(actual.predict(X), expected.predict(frame))
    assert actual.spec == expected.spec
    assert actual.notes == expected.notes


def test_small_array_fit_warns_of_sentinel():
    X = np.r_[np.arange(20.0), -999, -999][:, None]
    with pytest.warns(fl.FitlineWarning, match="sentinel"):
        fl.fit(X, np.sin(np.arange(22.0)))


@pytest.mark.parametrize("formula", ["price ~ area * zone + age", "log(price) ~ area:age + zone", "price ~ zone - 1"])
def test_record_prediction_equals_frame_prediction(formula):
    houses = fl.read(fl.example("houses")).drop_nulls()
    model = fl.fit(houses, formula)
    records = houses.select("area", "age", "zone").head(20).to_dicts()
    assert_close([model.predict(record)[0] for record in records], model.predict(houses.head(20)))


@pytest.mark.parametrize("record", [{"area": 90.0, "zone": "moon"}, {"area": float("nan"), "zone": "rural"}])
def test_unpredictable_record_warns(record):
    model = fl.fit(fl.example("houses"), "price ~ area + zone")
    with pytest.warns(fl.FitlineWarning, match="could not be predicted"):
        assert np.isnan(model.predict(record)).all()
