"""Merged batch statistics equal the statistics of all rows."""

import numpy as np
import pytest
from oracles import assert_close

from fitline.design import accumulation
from fitline.design.accumulation import (
    DesignStatistics,
    RowPartition,
    accumulate_statistics,
    iter_leave_one_out_statistics,
)


@pytest.fixture
def frame(frame):
    """The rows sorted by `zone`, so that batches contain different levels."""
    return frame.sort("zone", descending=True, maintain_order=True)


@pytest.fixture(params=[7, 128, 300])
def each_batch_size(request, monkeypatch):
    monkeypatch.setattr(accumulation, "_choose_batch_size", lambda *_: request.param)


def assert_statistics_match_rows(design, level_statistics, model_matrix, frame):
    """Compare the statistics with the weighted moments of the columns of `model_matrix` and the target."""
    statistics = DesignStatistics.from_level_statistics(design, level_statistics).statistics
    columns = np.column_stack([model_matrix, frame["y"]])
    weights = frame["w"].to_numpy()
    expected_means = np.average(columns, axis=0, weights=weights)
    centered_columns = columns - expected_means
    expected_gram = (centered_columns.T * weights) @ centered_columns
    scaled_gram, scales = statistics.compute_centered_gram()
    assert statistics.row_count == len(frame)
    assert_close(statistics.total_weight, weights.sum())
    assert_close(statistics.log_weight_sum, np.log(weights).sum())
    assert_close(statistics.means, expected_means)
    assert_close(scaled_gram * np.outer(scales, scales), expected_gram, atol=1e-9)


@pytest.mark.usefixtures("each_batch_size")
@pytest.mark.parametrize("exact", [False, True])
def test_merged_batch_statistics_match_all_rows(table, design, model_matrix, frame, exact):
    level_statistics = accumulate_statistics(table, design, exact=exact).merge_partitions()
    assert_statistics_match_rows(design, level_statistics, model_matrix, frame)


@pytest.mark.usefixtures("each_batch_size")
def test_merged_level_counts_match_all_rows(table, design, frame):
    level_statistics = accumulate_statistics(table, design).merge_partitions()
    (actual,) = level_statistics.level_counts.values()
    assert actual == dict(frame["zone"].value_counts().rows())


@pytest.mark.usefixtures("each_batch_size")
def test_merged_input_ranges_match_all_rows(table, design, frame):
    expected = {name: (frame[name].min(), frame[name].max()) for name in ("a", "b")}
    assert accumulate_statistics(table, design).row_summary.ranges == expected


def test_leave_one_out_statistics_match_remaining_rows(table, design, model_matrix, frame):
    def split_rows(batch):
        return [(index, np.flatnonzero(batch.row_indices % 3 == index)) for index in range(3)]

    result = accumulate_statistics(table, design, RowPartition(split_rows))
    complements = iter_leave_one_out_statistics([result.partitions[index] for index in range(3)])
    for index, level_statistics in zip(range(3), complements, strict=True):
        is_remaining = np.arange(len(frame)) % 3 != index
        assert_statistics_match_rows(design, level_statistics, model_matrix[is_remaining], frame.filter(is_remaining))
