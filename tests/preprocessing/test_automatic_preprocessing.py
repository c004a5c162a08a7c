"""Preprocessing when the formula is only a target."""

import polars as pl
import pytest
from oracles import assert_close, get_estimates

import fitline as fl


@pytest.fixture
def preprocessed_model(frame):
    """An automatic fit to data with identifier columns, a constant column, missing values and rare levels."""
    raw_frame = frame.with_row_index("id").with_columns(
        name=pl.format("person {}", "id"),
        country=pl.lit("NO"),
        a=pl.when(pl.col("id") % 10 > 0).then("a"),
        zone=pl.when(pl.col("id") < 6).then(pl.format("rare{}", "id")).otherwise("zone"),
    )
    return fl.fit(raw_frame, "y")


def test_preprocessing_keeps_all_rows(preprocessed_model):
    assert preprocessed_model.stats.n == 300


def test_preprocessing_adds_missing_indicator(preprocessed_model):
    assert "missing(a)" in preprocessed_model.coef


def test_preprocessing_pools_rare_levels(preprocessed_model):
    assert "zone[(other)]" in preprocessed_model.coef


def test_preprocessing_drops_uninformative_columns(preprocessed_model):
    assert {"id", "name", "country"}.isdisjoint(preprocessed_model.formula.split())


@pytest.mark.parametrize(
    "expected_note",
    [
        "Excluded as identifiers or row numbers: `id`.",
        "Excluded as names or free text: `name`.",
        "Excluded as constant: `country`.",
        "`a` (30 rows)",
        "pooled as (other) in `zone`",
        "days since 1970-01-01: `sold`",
    ],
)
def test_preprocessing_note_gives_action_for_column(preprocessed_model, expected_note):
    assert expected_note in " ".join(preprocessed_model.notes)


def test_unseen_level_predicts_target_mean(frame):
    model = fl.fit(frame.select("zone", "y"), "y")
    assert_close(model.predict({"zone": ["unseen"]}), [frame["y"].mean()])


@pytest.fixture
def high_dimensional_frame(rng):
    return pl.DataFrame(rng.standard_normal((20, 16))).rename({"column_0": "y"})


def test_high_dimensional_fit_notes_ridge_penalty(high_dimensional_frame):
    model = fl.fit(high_dimensional_frame, "y")
    assert "ridge penalty was added" in " ".join(model.notes)


def test_high_dimensional_fit_matches_tuned_ridge(high_dimensional_frame):
    automatic_model = fl.fit(high_dimensional_frame, "y")
    ridge_model = fl.fit(high_dimensional_frame, "y ~ .", penalty=fl.Ridge())
    assert_close(get_estimates(automatic_model), get_estimates(ridge_model))
