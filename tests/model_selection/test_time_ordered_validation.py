"""Operations that hold out rows use time-ordered folds when `order` is given."""

import numpy as np
import polars as pl
import pytest
from oracles import assert_close
from synthetic_datasets import generate_shop_panel

import fitline as fl

pytestmark = pytest.mark.filterwarnings("ignore::fitline.FitlineWarning")

PANEL_OPTIONS = {"order": "month", "panel": "shop"}
ORDERED_FOLDS = fl.Folds(10, order="month")
FORMULA = "y ~ x + lag(y)"


@pytest.fixture(scope="module")
def shop_panel():
    return generate_shop_panel(np.random.default_rng(0))


@pytest.fixture(scope="module")
def expected_scores(shop_panel):
    return fl.cross_validate(shop_panel, FORMULA, folds=ORDERED_FOLDS, **PANEL_OPTIONS)


def test_cross_validate_defaults_to_ordered_folds(shop_panel, expected_scores):
    scores = fl.cross_validate(shop_panel, FORMULA, **PANEL_OPTIONS)
    assert_close(scores.rmse, expected_scores.rmse)


def test_compare_defaults_to_ordered_folds(shop_panel, expected_scores):
    table = fl.compare(shop_panel, ["y ~ x", FORMULA], **PANEL_OPTIONS)
    assert_close(table["cv_rmse"][0], expected_scores.rmse)


def test_penalty_tuning_defaults_to_ordered_folds(shop_panel):
    model = fl.fit(shop_panel, FORMULA, penalty=fl.Ridge(), **PANEL_OPTIONS)
    assert model.penalty.folds == ORDERED_FOLDS


def test_select_defaults_to_ordered_folds(shop_panel, expected_scores):
    model = fl.select(shop_panel, FORMULA, method="forward", **PANEL_OPTIONS)
    assert model.validation.n == expected_scores.n


def test_holdout_takes_lagged_values_from_training_rows(shop_panel):
    train, test = fl.split(shop_panel, 0.25, order="month")
    model = fl.fit(train, "y ~ lag(y, 12)", **PANEL_OPTIONS)
    assert model.holdout(train, test).held_out.n == test.height


def test_leave_one_out_rejects_ordered_data(shop_panel):
    with pytest.raises(fl.FitlineError, match="future"):
        fl.cross_validate(shop_panel, "y ~ x", order="month", folds="loo")


def test_short_fixed_effects_panel_skips_fold_with_too_few_training_rows(shop_panel):
    data = shop_panel.filter(pl.col("month").dt.year() == 2015)
    scores = fl.cross_validate(data, "y ~ x | shop", **PANEL_OPTIONS)
    assert scores.folds.height == 9


def test_panel_with_few_periods_has_held_out_prediction_error(rng):
    entity, t = np.divmod(np.arange(1400), 7)
    x = rng.standard_normal(1400)
    data = {"entity": entity, "t": t, "x": x, "y": x + rng.standard_normal(1400)}
    model = fl.fit(data, "y ~ x", order="t", panel="entity")
    assert 0.7 < model.expected_miss(data).scores.mae < 0.9
