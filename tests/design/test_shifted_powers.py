"""Powers of a column whose mean is large relative to its range."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import get_estimates

import fitline as fl


@pytest.mark.filterwarnings("ignore::fitline.FitlineWarning")
@pytest.mark.parametrize("formula", ["y ~ poly(t, 4)", "y ~ t + t^2 + t^3 + t^4", "y ~ g * poly(t, 4)"])
def test_timestamp_powers_are_not_aliased(formula):
    seconds = np.arange(60.0)
    data = {"t": 1.7e9 + seconds, "g": ["a", "b"] * 30, "y": (seconds - 20) ** 4 / 1000}
    model = fl.fit(data, formula)
    assert not np.isnan(get_estimates(model)).any()
    assert_allclose(model.predict(data), data["y"], atol=1e-6)
