"""`fit_by` against a separate fit of each group."""

import numpy as np
import polars as pl
import pytest
from oracles import assert_close, get_estimates
from synthetic_datasets import generate_shop_panel

import fitline as fl

INFERENCE_COLUMNS = ["estimate", "std_error", "p_value"]
FORMULAS = ["y ~ a + b", "y ~ poly(b, 4)", "y ~ a - 1"]


@pytest.fixture
def data_with_singleton(frame):
    """`frame`, plus a zone whose only row has a missing value in `a`."""
    singleton = frame.head(1).with_columns(zone=pl.lit("singleton"), a=None)
    return pl.concat([frame, singleton])


@pytest.mark.parametrize("formula", FORMULAS)
def test_group_estimates_match_separate_fit(frame, data_with_singleton, formula):
    table = fl.fit_by(data_with_singleton, formula, "zone", weights="w")
    expected = fl.fit(frame.filter(zone="west"), formula, weights="w").coefficients()
    assert_close(table.filter(zone="west")[:, 2:5], expected.select(INFERENCE_COLUMNS), rtol=1e-7)


@pytest.mark.parametrize("formula", FORMULAS)
def test_group_with_too_few_rows_has_note(data_with_singleton, formula):
    table = fl.fit_by(data_with_singleton, formula, "zone", weights="w")
    notes = table.filter(zone="singleton")["note"].to_list()
    assert len(notes) == table.filter(zone="west").height
    assert all("too few" in note for note in notes)


def test_group_without_reference_level_has_notes(frame):
    data = frame.filter(~(pl.col("lift") & (pl.col("zone") == "east")))
    table = fl.fit_by(data, "y ~ zone", "lift")
    assert table["note"].to_list() == [
        None,
        None,
        None,
        "this group has a different reference level",
        "this group has a different reference level",
        "absent, constant or aliased (collinear) in this group",
    ]


def test_many_interleaved_weighted_groups_match_separate_fits(rng, each_engine):
    row_count = 300_000
    empty_group = 5
    a, b, noise = rng.standard_normal((3, row_count))
    groups = rng.integers(0, 900, row_count)
    groups[:1000] = 0
    a[groups == empty_group] = np.nan
    weights = rng.uniform(1, 3, row_count)
    data = pl.DataFrame({"a": a + 1000, "b": b, "w": weights, "g": groups, "y": a * groups + noise})
    table = fl.fit_by(data, "y ~ a + b", "g", weights="w")
    assert table.filter(g=empty_group)["estimate"].is_nan().to_list() == [True] * 3
    for group in (0, 6, 899):
        expected = fl.fit(data.filter(g=group), "y ~ a + b", weights="w").coefficients()
        actual = table.filter(g=group)
        assert_close(actual.select(INFERENCE_COLUMNS), expected.select(INFERENCE_COLUMNS), rtol=1e-8)


def test_underdetermined_groups_do_not_affect_other_groups():
    rng = np.random.default_rng(4)
    columns = {name: rng.normal(size=6000) for name in "abcy"}
    data = pl.DataFrame(columns | {"g": rng.integers(0, 2000, 6000)})
    table = fl.fit_by(data, "y ~ a + b + c", "g")
    assert (table["estimate"].is_nan() == (table["n"] < 4)).all()
    largest_group = table.sort("n")["g"][-1]
    expected = get_estimates(fl.fit(data.filter(g=largest_group), "y ~ a + b + c"))
    assert_close(table.filter(g=largest_group)["estimate"], expected)


@pytest.mark.filterwarnings("ignore::fitline.FitlineWarning")
def test_lags_stay_within_groups_that_share_periods(rng):
    data = generate_shop_panel(rng)
    table = fl.fit_by(data, "y ~ lag(y)", "shop", order="month")
    assert table["n"].unique().item() == 95
    y = data.filter(shop="b")["y"].to_numpy()
    assert_close(table.filter(shop="b")["estimate"], np.polyfit(y[:-1], y[1:], 1)[::-1])


@pytest.mark.filterwarnings("ignore::fitline.FitlineWarning")
def test_lags_cross_groups_of_single_series(rng):
    y = rng.standard_normal(60)
    data = {"t": np.arange(60), "y": y, "parity": np.arange(60) % 2}
    table = fl.fit_by(data, "y ~ lag(y)", "parity", order="t")
    expected = np.polyfit(y[::2], y[1::2], 1)[0]
    assert_close(table.filter(term="lag(y)", parity=1)["estimate"], [expected])
