"""Cross-validation against explicit refits, and the assignment of rows to folds."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from oracles import assert_close
from synthetic_datasets import generate_factorial_data

import fitline as fl


@pytest.mark.parametrize("folds", ["loo", 40])
def test_leave_one_out_matches_refitting(frame, folds):
    data = frame.head(40)
    formula = "log(y) ~ a + zone"
    prediction_errors = []
    for index in range(data.height):
        training_data = pl.concat([data[:index], data[index + 1 :]])
        prediction = fl.fit(training_data, formula).predict(data[index])[0]
        prediction_errors.append(data["y"][index] - prediction)
    expected = np.mean(np.square(prediction_errors))
    assert_close(fl.cross_validate(data, formula, folds=folds).mse, expected)


def test_ordered_folds_train_on_earlier_rows(frame):
    sorted_data = frame.sort("sold")
    expected = []
    for training_size in (100, 200):
        model = fl.fit(sorted_data.head(training_size), "y ~ a")
        expected.append(model.evaluate(sorted_data.slice(training_size, 100)).mse)
    scores = fl.cross_validate(frame, "y ~ a", folds=fl.Folds(2, order="sold"))
    assert_close(scores.folds["mse"], expected)


def test_grouped_folds_hold_out_entire_groups(frame):
    expected = []
    for zone in ("east", "north", "west"):
        model = fl.fit(frame.filter(pl.col("zone") != zone), "y ~ a")
        expected.append(model.evaluate(frame.filter(zone=zone)).mse)
    scores = fl.cross_validate(frame, "y ~ a", folds=fl.Folds(3, groups="zone"))
    assert_close(sorted(scores.folds["mse"]), sorted(expected))


def test_folds_are_balanced_over_complete_rows(frame):
    is_observed = pl.int_range(300) % 10 == 3
    data = frame.with_columns(pl.when(is_observed).then("a"))
    assert fl.cross_validate(data, "y ~ a").folds["n"].to_list() == [3] * 10


def test_compare_ranks_best_formula_first(frame):
    table = fl.compare(frame, ["y ~ a", "log(y) ~ a", "y ~ a + b"])
    assert table["formula"][0] == "y ~ a + b"


def test_compare_adds_log_jacobian_to_aic(frame):
    table = fl.compare(frame, ["y ~ a", "log(y) ~ a", "y ~ a + b"])
    expected = fl.fit(frame, "log(y) ~ a").stats.aic + 2 * frame["y"].log().sum()
    assert_close(table.filter(formula="log(y) ~ a")["aic"], [expected])


@pytest.mark.filterwarnings("ignore::fitline.FitlineWarning")
def test_cross_validation_with_offset_matches_shifted_target():
    data = generate_factorial_data()
    shifted_data = data.assign(y=data["y"] - data["z"])
    expected = fl.cross_validate(shifted_data, "y ~ x").rmse
    assert_allclose(fl.cross_validate(data, "y ~ x + offset(z)").rmse, expected)
