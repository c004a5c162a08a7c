"""Standard errors depend only on the grouping and order that the cluster and time columns define."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

import fitline as fl

pytestmark = pytest.mark.filterwarnings("ignore::fitline.FitlineWarning")


@pytest.fixture
def rng():
    return np.random.default_rng(5)


def compute_standard_errors(data, se):
    return fl.fit(data, "y ~ x", se=se).coefficients()["std_error"]


def test_newey_west_with_tied_times_is_independent_of_row_order(rng):
    data = pl.DataFrame({"t": np.repeat(np.arange(40), 3), "x": rng.normal(size=120), "y": rng.normal(size=120)})
    shuffled_data = data.sample(fraction=1, shuffle=True, seed=1)
    se = fl.NeweyWest(3, "t")
    assert_allclose(compute_standard_errors(shuffled_data, se), compute_standard_errors(data, se))


def test_cluster_ids_beyond_float64_precision_are_distinct(rng):
    cluster_ids = np.arange(80) % 8
    data = {"x": rng.normal(size=80), "y": rng.normal(size=80), "id": cluster_ids, "large_id": cluster_ids + 2**60}
    actual = compute_standard_errors(data, fl.Cluster("large_id"))
    assert_allclose(actual, compute_standard_errors(data, fl.Cluster("id")))
