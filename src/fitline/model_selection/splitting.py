"""Train-test splits: at random, by group, or by time."""

from collections.abc import Callable
from functools import partial

import numpy as np

from fitline.arrays import Floats, Ints, Mask
from fitline.data.batch import Batch
from fitline.data.ordering import extract_sort_keys, prepend_sort_keys, sort_by_key, validate_order_column
from fitline.data.table import Table
from fitline.data.views import FilteredView
from fitline.design.folds import count_group_rows, make_group_lookup, shuffle_labels
from fitline.errors import DataError, FitlineError, format_count
from fitline.validation import validate_fraction, validate_integer

_CHUNK_SIZE = 65_536
_TestRowPredicate = Callable[[Batch], Mask]


def split_train_test(
    table: Table, test: float, groups: str | None, order: str | None, seed: int
) -> tuple[Table, Table]:
    """Return views of the training rows and the test rows. `test` is the fraction of rows to hold out."""
    validate_fraction("test", test)
    validate_integer("seed", seed, 0)
    if groups is not None and order is not None:
        raise FitlineError("Specify `groups` or `order`, not both.")
    table.freeze_row_order()
    row_count = table.count()
    test_row_count = round(test * row_count)
    if not 0 < test_row_count < row_count:
        raise DataError(
            f"`test` is {test:g}, which leaves the training set or the test set empty with "
            f"{format_count(row_count, 'row')}. Use another fraction, or more rows."
        )
    if groups:
        is_test_row = _select_random_groups(table, groups, test_row_count, seed)
    elif order:
        is_test_row = _select_latest_rows(table, order, test_row_count)
    else:
        is_test_row = partial(_is_sampled_row, row_count, test_row_count, seed)
    request = table.create_group_request(groups or order)
    return FilteredView(table, partial(_is_training_row, is_test_row), request), FilteredView(
        table, is_test_row, request
    )


def _is_training_row(is_test_row: _TestRowPredicate, batch: Batch) -> Mask:
    return ~is_test_row(batch)


def _is_sampled_row(row_count: int, test_row_count: int, seed: int, batch: Batch) -> Mask:
    """Sample each chunk's exact proportion of test rows, which avoids a permutation of all rows."""

    def sample_chunk(chunk_index: int) -> Mask:
        start = chunk_index * _CHUNK_SIZE
        stop = min(row_count, start + _CHUNK_SIZE)
        sample_size = test_row_count * stop // row_count - test_row_count * start // row_count
        return np.random.default_rng([seed, chunk_index]).permutation(stop - start) < sample_size

    first_chunk = int(batch.row_indices[0]) // _CHUNK_SIZE
    last_chunk = int(batch.row_indices[-1]) // _CHUNK_SIZE
    is_sampled = np.concatenate([sample_chunk(index) for index in range(first_chunk, last_chunk + 1)])
    return is_sampled[batch.row_indices - first_chunk * _CHUNK_SIZE]


def _select_random_groups(table: Table, group_column: str, test_row_count: int, seed: int) -> _TestRowPredicate:
    """Select groups in random order while each brings the total closer to `test_row_count`.

    Rows with a missing group are training rows.
    """
    size_by_label = count_group_rows(table, None, group_column)
    if len(size_by_label) < 2:
        raise DataError(
            f"`{group_column}` has {format_count(len(size_by_label), 'group')}, and a split needs at least 2. "
            "Set `groups` to another column."
        )
    labels = shuffle_labels(size_by_label, seed)
    selected_labels: set[str] = set()
    selected_row_count = 0
    for overshoot_fraction in (0.0, 0.5):
        for label in labels:
            is_available = label not in selected_labels and len(selected_labels) < len(labels) - 1
            if is_available and selected_row_count + size_by_label[label] * (1 - overshoot_fraction) <= test_row_count:
                selected_labels.add(label)
                selected_row_count += size_by_label[label]
    if not selected_labels:
        selected_labels.add(min(labels, key=size_by_label.__getitem__))
    lookup = make_group_lookup(group_column, {label: 1 for label in labels if label in selected_labels})
    return partial(_is_selected_group, lookup)


def _is_selected_group(lookup: Callable[[Batch], Ints], batch: Batch) -> Mask:
    return lookup(batch).astype(bool)


def _select_latest_rows(table: Table, time_column: str, test_row_count: int) -> _TestRowPredicate:
    """Select the latest periods, each whole. Rows with a missing time are training rows."""
    validate_order_column(table, time_column)

    def key_by_descending_time(batch: Batch) -> Floats:
        return prepend_sort_keys(-batch.get_sort_keys(time_column), [batch.row_indices.astype(np.float64)])

    # The boundary between two periods that is nearest to the requested size.
    cutoff_time = complex(np.inf)
    min_size_error = np.inf
    visited_count = 0
    for chunk in sort_by_key(table.map_batches(table.create_group_request(time_column), key_by_descending_time)):
        times = -extract_sort_keys(chunk)
        later_counts = visited_count + np.flatnonzero(np.r_[visited_count > 0, times[1:] != times[:-1]][: len(times)])
        size_errors = np.abs(later_counts - test_row_count)
        if len(size_errors) and size_errors.min() < min_size_error:
            min_size_error = size_errors.min()
            cutoff_time = times[later_counts[size_errors.argmin()] - visited_count]
        visited_count += len(times)
    if np.isinf(min_size_error):
        raise DataError(f"`{time_column}` has one period, and an ordered split needs at least 2. Omit `order`.")
    return partial(_is_later, time_column, cutoff_time)


def _is_later(time_column: str, cutoff_time: complex, batch: Batch) -> Mask:
    with np.errstate(invalid="ignore"):
        is_later: Mask = batch.get_sort_keys(time_column) > cutoff_time
    return is_later
