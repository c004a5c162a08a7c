"""Assignment of complete cases to cross-validation folds."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_array_equal

import fitline as fl
from fitline.design.design import Design
from fitline.design.design_batch import encode_complete_cases
from fitline.design.folds import assign_folds

FOLD_OPTIONS = {"random": fl.Folds(4), "grouped": fl.Folds(4, groups="firm"), "ordered": fl.Folds(4, order="sold")}


@pytest.fixture
def frame(frame):
    """`a` is missing in 4 of every 11 rows, so that runs of complete cases cross batch boundaries."""
    return frame.with_columns(a=pl.when(pl.int_range(pl.len()) % 11 > 3).then("a"))


def assign_complete_cases(table, design, folds, batch_size=300):
    """Return the partition index of each complete case. Every pass reads `batch_size` rows at a time."""
    request = replace(design.build_column_request(), batch_size=batch_size)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(Design, "build_column_request", lambda _: request)
        assignment = assign_folds(table, design, folds)
    request = replace(request.union(assignment.required_columns), batch_size=batch_size)
    batches = [encode_complete_cases(design, batch).batch for batch in table.iter_batches(request)]
    return np.concatenate([assignment.assign_partitions(batch) for batch in batches])


@pytest.mark.parametrize("batch_size", [3, 7, 128])
@pytest.mark.parametrize("method", FOLD_OPTIONS)
def test_assignment_is_independent_of_batch_size(table, design, method, batch_size):
    actual = assign_complete_cases(table, design, FOLD_OPTIONS[method], batch_size)
    assert_array_equal(actual, assign_complete_cases(table, design, FOLD_OPTIONS[method]))


def test_random_fold_sizes_differ_by_at_most_one(table, design):
    partitions = assign_complete_cases(table, design, FOLD_OPTIONS["random"])
    assert sorted(np.bincount(partitions)) == [47, 47, 47, 48]


def test_each_group_is_in_one_fold(table, design, frame):
    partitions = assign_complete_cases(table, design, FOLD_OPTIONS["grouped"])
    firms = frame.drop_nulls("a")["firm"]
    assert set(partitions) == {0, 1, 2, 3}
    assert len(set(zip(firms, partitions, strict=True))) == firms.n_unique()


def test_ordered_partitions_increase_with_time(table, design, frame):
    partitions = assign_complete_cases(table, design, FOLD_OPTIONS["ordered"])
    time_order = frame.drop_nulls("a")["sold"].arg_sort()
    assert_array_equal(partitions[time_order], np.repeat(range(5), [37, 38, 38, 38, 38]))
