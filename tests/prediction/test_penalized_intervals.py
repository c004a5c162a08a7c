"""Prediction intervals of penalized models."""

import pytest

import fitline as fl


@pytest.mark.parametrize(("row_count", "column_count"), [(200, 6), (40, 150)])
@pytest.mark.parametrize("l1_ratio", [0.0, 0.5, 1.0])
def test_penalized_prediction_intervals_are_finite_and_contain_prediction(rng, row_count, column_count, l1_ratio):
    X = rng.standard_normal((row_count, column_count)) * rng.uniform(1, 100, column_count)
    y = X[:, 0] / 50 + rng.standard_normal(row_count)
    intervals = fl.fit(X, y, penalty=fl.ElasticNet(0.1, l1_ratio)).intervals(X)
    assert intervals["pi_low"].is_finite().all()
    assert intervals["pi_high"].is_finite().all()
    assert intervals["prediction"].is_between(intervals["pi_low"], intervals["pi_high"], closed="none").all()
