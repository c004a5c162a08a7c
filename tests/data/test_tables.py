"""In-memory tables, views, external sorting and the thread pool."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from oracles import assert_close, get_estimates

import fitline as fl
from fitline.data import ordering
from fitline.data.aggregation import ColumnRequest
from fitline.data.memory import MemoryTable
from fitline.data.threads import map_in_threads
from fitline.data.views import FilteredView, sample_rows

ROW_COUNT = 5000
INDEX_TABLE = MemoryTable({"x": np.arange(float(ROW_COUNT))})
BATCH_SIZES = [7, 1000, 10**6]
SAMPLE_SIZES = [30, 2500, 4999]


def test_external_sort_matches_stable_argsort(rng, monkeypatch):
    monkeypatch.setattr(ordering, "_MAX_BUFFERED_ELEMENTS", 3000)
    keys = rng.integers(0, 500, 20_000).astype(complex)
    keyed_indices = ordering.prepend_sort_keys(keys, [np.arange(len(keys))])
    sorted_chunks = list(ordering.sort_by_key(np.array_split(keyed_indices, 40, axis=1)))
    assert len(sorted_chunks) > 2
    assert_array_equal(np.hstack(sorted_chunks)[2], np.argsort(keys, kind="stable"))


def test_nulls_in_nullable_pandas_columns_are_missing(frame):
    feature_names = ["a", "rooms", "lift", "zone"]
    nullable_frame = frame.select(*feature_names, "y").to_pandas().convert_dtypes()
    for row_index, name in enumerate(feature_names):
        nullable_frame.loc[row_index, name] = pd.NA
    actual = fl.fit(nullable_frame, "y ~ .")
    expected = fl.fit(frame[4:], "y ~ a + rooms + lift + zone")
    assert_close(get_estimates(actual), get_estimates(expected))


def draw_sample(table, sample_size, **request_options):
    """Return the `x` values of a sample from `INDEX_TABLE` or a view of it."""
    request = ColumnRequest(("x",), **request_options)
    sample = sample_rows(table, ROW_COUNT, sample_size)
    return np.concatenate(list(sample.map_batches(request, lambda batch: batch.get_numbers("x"))))


@pytest.mark.parametrize("sample_size", SAMPLE_SIZES)
def test_sample_has_requested_number_of_distinct_rows(sample_size):
    sample = draw_sample(INDEX_TABLE, sample_size)
    assert len(sample) == sample_size
    assert len(np.unique(sample)) == sample_size


@pytest.mark.parametrize("batch_size", BATCH_SIZES)
@pytest.mark.parametrize("sample_size", SAMPLE_SIZES)
def test_sample_is_independent_of_batch_size(batch_size, sample_size):
    actual = draw_sample(INDEX_TABLE, sample_size, batch_size=batch_size)
    assert_array_equal(actual, draw_sample(INDEX_TABLE, sample_size))


@pytest.mark.parametrize("batch_size", BATCH_SIZES)
@pytest.mark.parametrize("sample_size", SAMPLE_SIZES)
def test_sampling_commutes_with_filtering(batch_size, sample_size):
    filtered_table = FilteredView(INDEX_TABLE, lambda batch: batch.row_indices % 3 > 0)
    actual = draw_sample(filtered_table, sample_size, batch_size=batch_size)
    unfiltered_sample = draw_sample(INDEX_TABLE, sample_size)
    assert_array_equal(actual, unfiltered_sample[unfiltered_sample % 3 > 0])


def test_nested_thread_map_does_not_deadlock():
    def sum_range(start):
        return sum(map_in_threads(abs, range(start, start + 5)))

    assert list(map_in_threads(sum_range, range(8))) == [5 * start + 10 for start in range(8)]


def test_thread_pool_is_usable_after_task_raises():
    with pytest.raises(ZeroDivisionError):
        list(map_in_threads(lambda divisor: 1 / divisor, range(9)))
    assert list(map_in_threads(abs, [-1, -2, -3])) == [1, 2, 3]
