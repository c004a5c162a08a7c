"""The cluster jackknife and the wild cluster bootstrap against brute force, and multiway clustering."""

import itertools

import numpy as np
import polars as pl
import pytest
from estimator_data import make_panel
from numpy.testing import assert_allclose

import fitline as fl

pytestmark = pytest.mark.filterwarnings("ignore::fitline.FitlineWarning")
BOOTSTRAP_CLUSTER_COUNT = 8


def get_coefficient_row(model, term):
    return model.coefficients().row(by_predicate=pl.col("term") == term, named=True)


def compute_exhaustive_bootstrap_p_value(data, null_slope):
    """Compute the restricted wild cluster bootstrap p-value of `y ~ x` over all vectors of Rademacher weights."""
    x = data["x"].to_numpy()
    X = np.c_[np.ones(data.height), x]
    pseudoinverse = np.linalg.pinv(X)
    cluster_indicators = np.eye(BOOTSTRAP_CLUSTER_COUNT)[data["cluster"]]

    def compute_absolute_t(target):
        residuals = target - X @ pseudoinverse @ target
        cluster_scores = (pseudoinverse[1] * residuals) @ cluster_indicators
        return abs(pseudoinverse[1] @ target) / np.linalg.norm(cluster_scores)

    restricted_target = data["y"].to_numpy() - null_slope * x
    restricted_residuals = restricted_target - restricted_target.mean()
    bootstrap_statistics = [
        compute_absolute_t(restricted_residuals * (cluster_indicators @ signs))
        for signs in itertools.product([-1, 1], repeat=BOOTSTRAP_CLUSTER_COUNT)
    ]
    return np.mean(np.array(bootstrap_statistics) >= compute_absolute_t(restricted_residuals) * (1 - 1e-9))


@pytest.fixture(scope="module")
def panel():
    return make_panel().with_columns(cluster=pl.int_range(pl.len()) % BOOTSTRAP_CLUSTER_COUNT)


@pytest.fixture(scope="module")
def bootstrap_slope(panel):
    return get_coefficient_row(fl.fit(panel, "y ~ x", se=fl.WildBootstrap("cluster")), "x")


@pytest.fixture(scope="module")
def three_way_clustered_models(panel):
    se = fl.Cluster(["kind", "w", "sector"])
    return [fl.fit(panel.with_columns(pl.col("y").shuffle(seed)), "y ~ x + price", se=se) for seed in range(8)]


@pytest.mark.parametrize("formula", ["y ~ x", "y ~ x | firm", "y ~ x | price ~ cost"])
def test_jackknife_matches_leave_one_cluster_out_refits(panel, formula):
    model = fl.fit(panel, formula, se=fl.Cluster("firm", kind="jackknife"))
    firms = panel["firm"].unique().sort()
    slopes = np.array([fl.fit(panel.filter(pl.col("firm") != firm), formula).coef["x"] for firm in firms])
    expected = np.linalg.norm(slopes - model.coef["x"]) * np.sqrt((len(firms) - 1) / len(firms))
    assert_allclose(get_coefficient_row(model, "x")["std_error"], expected)


def test_bootstrap_p_value_matches_exhaustive_enumeration(panel, bootstrap_slope):
    assert bootstrap_slope["p_value"] == compute_exhaustive_bootstrap_p_value(panel, 0)


@pytest.mark.parametrize(("endpoint_name", "outward_step"), [("ci_low", -1e-3), ("ci_high", 1e-3)])
def test_bootstrap_interval_ends_at_rejection_boundary(panel, bootstrap_slope, endpoint_name, outward_step):
    endpoint = bootstrap_slope[endpoint_name]
    assert compute_exhaustive_bootstrap_p_value(panel, endpoint + outward_step) < 0.05
    assert compute_exhaustive_bootstrap_p_value(panel, endpoint - outward_step) >= 0.05


def test_multiway_standard_errors_are_positive(three_way_clustered_models):
    standard_errors = [model.coefficients()["std_error"] for model in three_way_clustered_models]
    assert np.min(standard_errors) > 1e-3


def test_indefinite_multiway_covariance_adds_note(three_way_clustered_models):
    assert any("not positive" in " ".join(model.notes) for model in three_way_clustered_models)
