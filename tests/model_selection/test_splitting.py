"""Train/test splits."""

import polars as pl

import fitline as fl


def test_random_split_partitions_rows(frame):
    train, test = fl.split(frame, 0.25)
    assert test.height == 75
    assert pl.concat([train, test]).sort("a").equals(frame.sort("a"))


def test_ordered_split_holds_out_latest_rows(frame):
    train, test = fl.split(frame, order="sold")
    assert test.height == 60
    assert train["sold"].max() < test["sold"].min()


def test_grouped_split_has_disjoint_groups(frame):
    train, test = fl.split(frame, groups="firm")
    assert abs(test.height - 60) < 5
    assert set(train["firm"]).isdisjoint(test["firm"])
