"""Inverse prediction: the input value at which a calibration curve predicts a given target value."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from synthetic_datasets import generate_factorial_data

import fitline as fl

pytestmark = pytest.mark.filterwarnings("ignore::fitline.FitlineWarning")


def test_inverse_prediction_inverts_weighted_nonlinear_intervals():
    data = generate_factorial_data()
    data["y"] = np.log(data["x"]) + data["z"] / 50
    model = fl.fit(data, "y ~ log(x)", weights="1 / x")
    estimate, lower_limit, upper_limit = model.invert([1.5]).row(0)
    intervals = model.intervals({"x": [estimate, lower_limit, upper_limit]})
    assert_allclose(intervals["prediction"][0], 1.5)
    assert_allclose(intervals["pi_high"][1], 1.5)
    assert_allclose(intervals["pi_low"][2], 1.5)


def test_inverse_prediction_rejects_fixed_effects(frame):
    model = fl.fit(frame, "y ~ a | zone")
    with pytest.raises(fl.FitlineError, match="one numeric input"):
        model.invert([30])
