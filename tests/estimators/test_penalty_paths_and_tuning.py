"""Penalized estimates against scikit-learn, and the robustness of the tuned penalty strength."""

import numpy as np
import polars as pl
import pytest
from oracles import assert_close, get_estimates
from sklearn import linear_model

import fitline as fl


@pytest.fixture(params=[(200, 6), (40, 150)], ids=["tall", "wide"])
def unscaled_data(request, rng):
    row_count, column_count = request.param
    X = rng.standard_normal((row_count, column_count)) * rng.uniform(1, 100, column_count)
    y = X[:, 0] / 50 + rng.standard_normal(row_count)
    return X, y


@pytest.mark.parametrize("l1_ratio", [0.0, 0.5, 1.0])
def test_elastic_net_matches_scikit_learn(unscaled_data, l1_ratio):
    X, y = unscaled_data
    standard_deviations = X.std(axis=0)
    if l1_ratio == 0:
        reference = linear_model.Ridge(0.1 * len(X))
    else:
        reference = linear_model.ElasticNet(0.1, l1_ratio=l1_ratio, tol=1e-13, max_iter=10**6)
    expected = reference.fit(X / standard_deviations, y).coef_
    model = fl.fit(X, y, penalty=fl.ElasticNet(0.1, l1_ratio))
    assert_close(get_estimates(model)[1:] * standard_deviations, expected, atol=1e-7)


@pytest.mark.parametrize("l1_ratio", [0.0, 0.5, 1.0])
def test_penalty_sets_p_values_to_nan(unscaled_data, l1_ratio):
    X, y = unscaled_data
    model = fl.fit(X, y, penalty=fl.ElasticNet(0.1, l1_ratio))
    assert model.coefficients()["p_value"].is_nan().all()


@pytest.mark.parametrize("scale", [1e-6, 1e6])
@pytest.mark.parametrize("penalty", [fl.Ridge(), fl.ElasticNet(), fl.Lasso()])
def test_tuned_penalty_fits_at_any_target_scale(frame, penalty, scale):
    scaled_data = frame.with_columns(pl.col("y") * scale)
    actual = fl.fit(scaled_data, "y ~ a + b", penalty=penalty).stats.r2
    expected = fl.fit(frame, "y ~ a + b").stats.r2
    assert_close(actual, expected, rtol=1e-3)


@pytest.mark.parametrize("penalty", [fl.Ridge(), fl.Lasso()])
@pytest.mark.parametrize("inlier_scale", [1e-17, 1e-6, 1e-3])
def test_tuned_penalty_is_robust_to_feature_outlier(rng, penalty, inlier_scale):
    x = rng.standard_normal(180)
    contaminated = np.r_[1.0, inlier_scale * rng.standard_normal(179)]
    data = pl.DataFrame({"x": x, "contaminated": contaminated, "y": 3 * x + rng.standard_normal(180)})
    expected = fl.fit(data, "y ~ x").coef["x"]
    actual = fl.fit(data, "y ~ x + contaminated", penalty=penalty).coef["x"]
    assert actual == pytest.approx(expected, rel=0.05)
