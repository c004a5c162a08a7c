"""The penalized scikit-learn estimators against scikit-learn's own."""

import numpy as np
import pytest
from scipy import sparse
from sklearn import linear_model
from sklearn.utils.estimator_checks import check_estimator

import fitline.sklearn

NAMES = ["Ridge", "Lasso", "ElasticNet"]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_matrix])
@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("feature_count", [8, 150])
def test_coefficients_match_scikit_learn(name, convert, fit_intercept, feature_count):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100, feature_count)) * (rng.random((100, feature_count)) < 0.4)
    y = X[:, :2] @ rng.normal(size=(2, 3)) + rng.normal(size=(100, 3)) + 2
    weights = rng.uniform(0.5, 2, 100)
    parameters = {"alpha": 0.05, "fit_intercept": fit_intercept, "tol": 1e-13, "max_iter": 100_000}
    expected = getattr(linear_model, name)(**parameters).fit(X, y, weights)
    actual = getattr(fitline.sklearn, name)(**parameters).fit(convert(X), y, weights)
    np.testing.assert_allclose(actual.coef_, expected.coef_, atol=1e-5)
    np.testing.assert_allclose(actual.predict(convert(X)), expected.predict(X), atol=1e-5)


@pytest.mark.parametrize("name", ["RidgeCV", "LassoCV", "ElasticNetCV", "QuantileRegressor"])
def test_tuned_and_quantile_estimators_match_scikit_learn(name):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(121, 6))
    y = X[:, 0] - X[:, 1] + rng.normal(size=121)
    parameters = {"alpha": 0.02} if name == "QuantileRegressor" else {}
    expected = getattr(linear_model, name)(**parameters).fit(X, y)
    actual = getattr(fitline.sklearn, name)(**parameters).fit(X, y)
    np.testing.assert_allclose(actual.coef_, expected.coef_, atol=1e-3)
    np.testing.assert_allclose(getattr(actual, "alpha_", 0), getattr(expected, "alpha_", 0))


@pytest.mark.filterwarnings("ignore::fitline.FitlineWarning")
@pytest.mark.parametrize("name", [*NAMES, "RidgeCV", "LassoCV", "ElasticNetCV", "QuantileRegressor", "RobustRegressor"])
def test_estimator_checks_pass(name):
    results = check_estimator(getattr(fitline.sklearn, name)(), on_fail=None, on_skip=None)
    assert [result["check_name"] for result in results if result["status"] == "failed"] == []
