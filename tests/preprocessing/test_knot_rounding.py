"""A spline knot that coincides with a data value has no rounding error."""

import numpy as np
import pytest
from oracles import get_estimates

import fitline as fl


@pytest.fixture
def spline_model(rng):
    """A spline whose third knot is the data value 3."""
    x = np.r_[np.zeros(20), np.repeat([2, 2.5, 3, 4, 5], 2)]
    return fl.fit({"x": x, "y": rng.standard_normal(len(x))}, "y ~ spline(x, 5)")


def test_prediction_at_knot_is_exact(spline_model):
    estimates = get_estimates(spline_model)
    assert spline_model.predict({"x": [3.0]})[0] == estimates[0] + estimates[3]


def test_sql_knot_has_no_rounding_error(spline_model):
    assert "3.0000000000000004" not in spline_model.to_sql("rows")
