"""`fitline.sklearn.LinearRegression` against scikit-learn's estimator and API checks."""

import numpy as np
import pytest
from estimator_data import make_heavy_tailed_data
from oracles import assert_close
from scipy import sparse
from sklearn import linear_model
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import fitline as fl
from fitline.sklearn import LinearRegression


def fit_in_two_batches(X, y):
    """Fit one weighted row, and then add the remaining rows without weights."""
    estimator = LinearRegression()
    estimator.partial_fit(X[:1], y[:1], [1.0])
    return estimator.partial_fit(X[1:], y[1:])


@parametrize_with_checks([LinearRegression()])
@pytest.mark.filterwarnings("ignore")
def test_estimator_passes_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("convert_matrix", [np.asarray, sparse.csc_array])
def test_fit_with_collinear_columns_matches_scikit_learn(rng, fit_intercept, convert_matrix):
    numeric_columns = rng.standard_normal((50, 2))
    indicator_columns = np.eye(3)[rng.integers(0, 3, 50)]
    X = np.c_[numeric_columns, indicator_columns]
    y = rng.standard_normal((50, 2))
    weights = rng.random(50)
    actual = LinearRegression(fit_intercept=fit_intercept).fit(convert_matrix(X), y, weights)
    expected = linear_model.LinearRegression(fit_intercept=fit_intercept).fit(X, y, weights)
    assert_close(actual.coef_, expected.coef_)
    assert_close(actual.predict(convert_matrix(X)), expected.predict(X))


def test_positive_coefficients_match_scikit_learn():
    X, y = make_heavy_tailed_data(80)
    actual = LinearRegression(positive=True).fit(X, y)
    expected = linear_model.LinearRegression(positive=True).fit(X, y)
    assert_close(actual.coef_, expected.coef_, 1e-7, atol=1e-10)


def test_singular_values_match_scikit_learn():
    X, y = make_heavy_tailed_data(80)
    actual = LinearRegression().fit(X, y)
    expected = linear_model.LinearRegression().fit(X, y)
    assert_close(actual.singular_, expected.singular_, 1e-7)


def test_partial_fits_match_single_fit(frame):
    X = frame.select("a", y="b").to_pandas()
    y = frame["y"].to_numpy()
    assert_close(fit_in_two_batches(X, y).coef_, linear_model.LinearRegression().fit(X, y).coef_)


def test_partial_fit_preserves_feature_named_y(frame):
    X = frame.select("a", y="b").to_pandas()
    estimator = fit_in_two_batches(X, frame["y"].to_numpy())
    assert list(estimator.model_.coef) == ["Intercept", "a", "y"]


def test_grid_search_tunes_penalty(frame):
    pipeline = make_pipeline(StandardScaler(), LinearRegression())
    search = GridSearchCV(pipeline, {"linearregression__penalty": [fl.Ridge(100.0), None]})
    search.fit(frame["a", "b"], frame["y"])
    assert search.best_params_ == {"linearregression__penalty": None}
