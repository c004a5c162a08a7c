"""The default cluster covariance against the definitions of CR2 and of the Bell-McCaffrey degrees of freedom."""

import numpy as np
import pytest
from scipy import stats

import fitline as fl

pytestmark = pytest.mark.filterwarnings("ignore::fitline.FitlineWarning")


def generate_clusters(sizes):
    rng = np.random.default_rng(0)
    cluster = np.repeat(np.arange(len(sizes)), sizes)
    x, y = rng.normal(size=(2, len(sizes)))[:, cluster] + rng.normal(size=(2, len(cluster)))
    return {"g": cluster, "x": x, "y": y}


def compute_slope_test_by_definition(data):
    """Return the slope's standard error and p-value, from the n × n residual projection."""
    X = np.c_[np.ones(len(data["x"])), data["x"]]
    slope_weights = np.linalg.pinv(X)[1]
    annihilator = np.eye(len(X)) - X @ np.linalg.pinv(X)
    loadings = []
    for label in np.unique(data["g"]):
        rows = data["g"] == label
        eigenvalues, eigenvectors = np.linalg.eigh(annihilator[np.ix_(rows, rows)])
        adjustment = eigenvectors / np.sqrt(eigenvalues) @ eigenvectors.T
        loadings.append(slope_weights[rows] @ adjustment @ annihilator[rows])
    loadings = np.array(loadings)
    standard_error = np.linalg.norm(loadings @ data["y"])
    gram = loadings @ loadings.T
    df = np.trace(gram) ** 2 / np.square(gram).sum()
    return standard_error, 2 * stats.t.sf(abs(slope_weights @ data["y"]) / standard_error, df)


def test_few_clusters_match_definition(tmp_path):
    data = generate_clusters([5, 9, 14, 30, 60, 8])
    expected = compute_slope_test_by_definition(data)
    fl.fit(data, "y ~ x", se=fl.Cluster("g")).save(tmp_path / "model.json")
    model = fl.load(tmp_path / "model.json")
    assert model.coefficients().select("std_error", "p_value").row(1) == pytest.approx(expected)
    assert model.wald_test("x = 0").p_value == pytest.approx(expected[1])
    assert "CR2" in model.summary()


@pytest.mark.parametrize("cluster_count", [100, 1000])
def test_many_balanced_clusters_keep_sandwich(cluster_count):
    data = generate_clusters([5] * cluster_count)
    default, sandwich = (fl.fit(data, "y ~ x", se=fl.Cluster("g", kind)) for kind in ("auto", "sandwich"))
    assert default.coefficients().equals(sandwich.coefficients())


@pytest.mark.parametrize("state_count", [6, 50, 600])
def test_single_treated_cluster_has_no_standard_error(state_count):
    state, year = np.divmod(np.arange(10 * state_count), 10)
    data = {"state": state, "year": year, "treated": 1.0 * ((state == 0) & (year >= 5))}
    data["y"] = np.random.default_rng(0).normal(size=len(state))
    model = fl.fit(data, "y ~ treated | state + year", se=fl.Cluster("state"))
    assert np.isnan(model.coefficients()["std_error"].item())
