"""The decomposition of R² by input."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from synthetic_datasets import generate_factorial_data

import fitline as fl

pytestmark = pytest.mark.filterwarnings("ignore::fitline.FitlineWarning")


@pytest.mark.parametrize("penalty", [None, fl.Ridge(0.1)])
def test_importance_of_loaded_model_sums_to_r2(tmp_path, penalty):
    data = generate_factorial_data()
    data["x_copy"] = data["x"]
    model = fl.fit(data, "y ~ x * b + x_copy + z + a", penalty=penalty)
    model.save(tmp_path / "model.json", sums=False)
    importance = fl.load(tmp_path / "model.json").importance()
    assert sorted(importance["column"]) == ["a", "b", "x", "x_copy", "z"]
    assert_allclose(importance["r2"].sum(), model.stats.r2)


def test_sampled_importance_is_exact_for_orthogonal_columns(rng):
    orthonormal_basis, _ = np.linalg.qr(np.c_[np.ones(200), rng.normal(size=(200, 20))])
    X = orthonormal_basis[:, 1:]
    y = X @ np.arange(20.0, 0, -1) + rng.normal(size=200)
    explained_fractions = (X.T @ y) ** 2 / (200 * y.var())
    expected = np.sort(explained_fractions)[::-1]
    assert_allclose(fl.fit(X, y).importance()["r2"], expected, rtol=1e-6)
