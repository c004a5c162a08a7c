"""Several targets that share one factorization of the features."""

import numpy as np
import pytest

import fitline as fl
from fitline.arrays import EPSILON
from fitline.linalg.cholesky import solve_multiple_targets
from fitline.linalg.solution import ColumnRounding
from fitline.linalg.sufficient_statistics import TargetStatistics


def test_merged_targets_match_separate_fits():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 3))
    Y = X @ rng.normal(size=(3, 4)) + rng.normal(size=(200, 4)) + 5
    statistics = fl.fit(X, Y[:, 0])._fit.result.update_state.first_pass_statistics.statistics
    features = statistics.select_columns(list(statistics.keys[:-1]))
    shifted_features = (np.c_[np.ones(200), X] - features.origin).T
    first_half, second_half = (
        TargetStatistics.from_rows(shifted_features[:, rows], Y[rows], Y.mean(axis=0), None)
        for rows in (slice(100), slice(100, None))
    )
    rounding = ColumnRounding(np.full(4, EPSILON), np.arange(4))
    solutions = solve_multiple_targets(features, first_half.merge(second_half), True, rounding)
    for index, target in enumerate(Y.T):
        assert solutions.select_target(index).coef == pytest.approx(list(fl.fit(X, target).coef.values()))
