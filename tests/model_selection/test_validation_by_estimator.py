"""Grouped fits, model comparison and cross-validation with non-squared losses and unit-leverage rows."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from oracles import assert_close, get_estimates

import fitline as fl

ignore_fitline_warnings = pytest.mark.filterwarnings("ignore::fitline.FitlineWarning")


@ignore_fitline_warnings
def test_fit_by_uses_loss(frame):
    group_table = fl.fit_by(frame, "y ~ a", "zone", loss="absolute")
    for zone in ("east", "north", "west"):
        expected = fl.fit(frame.filter(zone=zone), "y ~ a", loss="absolute")
        assert_allclose(group_table.filter(zone=zone)["estimate"], get_estimates(expected))


@ignore_fitline_warnings
def test_compare_ranks_quantile_models_by_quantile_loss(frame):
    options = {"loss": fl.Quantile(0.9), "folds": 3}
    comparison = fl.compare(frame, ["y ~ 1", "y ~ a"], **options)
    expected = [fl.cross_validate(frame, formula, **options).quantile_loss for formula in comparison["formula"]]
    assert comparison["cv_quantile_loss"].is_sorted()
    assert_close(comparison["cv_quantile_loss"], expected)


@ignore_fitline_warnings
def test_three_row_huber_fit_is_cross_validated():
    data = {"x": [1, 2, 4], "y": [1, 3, 4]}
    scores = fl.fit(data, "y ~ x", loss="huber").expected_miss(data).scores
    assert scores.n == 3
    assert np.isfinite(scores.rmse)


def test_leave_one_out_with_unit_leverage_row_matches_refits(frame):
    data = frame.with_columns(is_first=pl.int_range(frame.height) == 0)
    actual = fl.cross_validate(data, "y ~ a + is_first", folds="loo")
    expected = fl.cross_validate(data, "y ~ a + is_first", folds=data.height)
    assert_close(actual.mse, expected.mse)
