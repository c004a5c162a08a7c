"""ANOVA of a design in which one factor is nested in another."""

import numpy as np
import pytest

import fitline as fl


@pytest.mark.filterwarnings("ignore::fitline.FitlineWarning")
def test_outer_factor_has_zero_degrees_of_freedom():
    rng = np.random.default_rng(5)
    towns = np.repeat(np.arange(6), 8)
    data = {"state": (towns // 3).astype(str), "town": towns.astype(str), "y": rng.normal(size=48)}
    assert fl.fit(data, "y ~ state + town").anova()["df"].to_list() == [0, 4]
