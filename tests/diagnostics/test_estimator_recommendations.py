"""Diagnostics that recommend the MM-estimator, clustered standard errors or fixed effects."""

import polars as pl
import pytest
import statsmodels.api as sm
from estimator_data import make_panel

import fitline as fl

pytestmark = pytest.mark.filterwarnings("ignore::fitline.FitlineWarning")


def check_panel_independence(formula):
    panel = make_panel()
    return fl.fit(panel, formula).check(panel, panel="firm")["independence"]


def test_masked_outliers_recommend_mm_loss():
    data = pl.from_pandas(sm.datasets.stackloss.load_pandas().data)
    diagnostic = fl.fit(data, "STACKLOSS ~ .").check(data)["influence"]
    assert diagnostic.verdict == "warn"
    assert "--loss mm" in diagnostic.advice
    assert {"loss": "mm"} in [recommendation.settings for recommendation in diagnostic.cures]


def test_within_entity_correlation_recommends_clustering_and_fixed_effects():
    diagnostic = check_panel_independence("y ~ x + price")
    assert "--cluster firm" in diagnostic.advice
    assert [(recommendation.formula, recommendation.settings) for recommendation in diagnostic.cures] == [
        ("y ~ x + price", {"se": fl.Cluster("firm")}),
        ("y ~ x + price | firm", {}),
        ("y ~ x + price + (1 | firm)", {}),
    ]


def test_fixed_effects_remove_within_entity_correlation():
    assert check_panel_independence("y ~ x + price | firm").verdict == "ok"
