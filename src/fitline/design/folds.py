"""Assignment of rows to cross-validation folds. It depends on row indices and values, never on batch boundaries."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from fitline.arrays import Floats, Ints, Mask
from fitline.data.aggregation import NO_COLUMNS, Aggregation, ColumnRequest
from fitline.data.batch import Batch
from fitline.data.collect import TopRows, hash_rows
from fitline.data.groups import encode_groups
from fitline.data.ordering import extract_sort_keys, prepend_sort_keys, validate_order_column
from fitline.data.table import Table, merge_all
from fitline.data.views import FilteredView
from fitline.design.accumulation import LevelStatistics, RowPartition, iter_leave_one_out_statistics
from fitline.design.complete_cases import get_weights_and_counts, select_complete_cases
from fitline.design.design import Design
from fitline.design.design_batch import DesignBatch, try_encode_unchecked
from fitline.design.design_matrix import build_complete_case_matrix
from fitline.design.design_spec import DesignSpec
from fitline.design.fitted_rows import FittedRows
from fitline.errors import DataError, format_count
from fitline.linalg.packing import ColumnPacker
from fitline.linalg.solution import Solution
from fitline.options.rows import Folds

_TIME_SAMPLE_SIZE = 200_000
_PERMUTATION_TABLE_ELEMENT_COUNT = 20_000
_MAX_UNCHECKED_FOLD_COUNT = 1000  # above this, the fold count is validated before anything is allocated for it


@dataclass(frozen=True)
class FoldAssignment:
    """An assignment of rows to numbered partitions, each of which is the test set of one fold.

    Attributes:
        assign_partitions: Maps a batch to the partition index of each row.
        required_columns: The columns that `assign_partitions` reads.
        is_forward_chaining: Whether a fold trains only on earlier partitions instead of on all others. The first
            partition is then never tested.
    """

    partition_count: int
    assign_partitions: Callable[[Batch], Ints]
    required_columns: ColumnRequest
    is_forward_chaining: bool = False

    @property
    def row_partition(self) -> RowPartition:
        """The partition for a pass that accumulates separate statistics for each fold."""
        return RowPartition(self.split_rows, self.required_columns)

    def split_rows(self, batch: Batch) -> Iterator[tuple[int, Ints]]:
        """Return the index and the row indices within `batch` of each non-empty partition."""
        partitions = self.assign_partitions(batch)
        row_order = np.argsort(partitions.astype(np.min_scalar_type(self.partition_count)), kind="stable")
        boundaries = np.cumsum(np.bincount(partitions))[:-1]
        return ((index, rows) for index, rows in enumerate(np.split(row_order, boundaries)) if len(rows))

    def iter_training_statistics(
        self, partitions: Mapping[int, LevelStatistics]
    ) -> Iterator[tuple[int, LevelStatistics]]:
        """Yield the index of each test partition and the statistics of its training rows."""
        indices = sorted(partitions)
        if not self.is_forward_chaining:
            training_statistics = iter_leave_one_out_statistics([partitions[index] for index in indices])
            yield from zip(indices, training_statistics, strict=False)
            return
        earlier_statistics = None
        for index in indices:
            if earlier_statistics is not None:
                yield index, earlier_statistics
            earlier_statistics = merge_all([earlier_statistics, partitions[index]], LevelStatistics.merge)

    def select_training_rows(self, table: Table, test_partition: int) -> Table:
        """Return the training rows of the fold that is tested on `test_partition`."""

        def is_training_row(batch: Batch) -> Mask:
            partitions = self.assign_partitions(batch)
            return partitions < test_partition if self.is_forward_chaining else partitions != test_partition

        return FilteredView(table, is_training_row, self.required_columns)


def assign_folds(table: Table, design: Design, folds: Folds) -> FoldAssignment:
    """Assign the complete cases of `design` to folds: by group, by time or at random, as `folds` specifies."""
    if folds.groups is not None:
        return _assign_by_group(table, design, folds, folds.groups)
    if folds.order is not None:
        return _assign_by_time(table, design, folds.k, folds.order)
    if folds.k > _MAX_UNCHECKED_FOLD_COUNT:
        validate_fold_count(folds.k, table.count(), "row")
    table.freeze_row_order()
    return _assign_randomly(folds.k, folds.seed, _find_complete_runs(table, design))


def validate_fold_count(fold_count: int, available_count: float, noun: str) -> None:
    """Raise `DataError` if `fold_count` exceeds the number of rows or groups. `noun` is their singular name."""
    if fold_count > available_count:
        raise DataError(
            f"`folds` is {fold_count:,}, but the data has only {format_count(available_count, noun)} to assign to "
            "them. Use fewer folds."
        )


@dataclass(frozen=True)
class _CompleteRunAggregation(Aggregation[list[Ints]]):
    """Finds the start index and length of each run of complete cases in each batch, shape (2, run_count)."""

    design: Design

    @property
    def required_columns(self) -> ColumnRequest:
        return self.design.build_column_request()

    def compute_batch(self, batch: Batch) -> list[Ints]:
        if not _is_known_complete(self.design, batch):
            batch, _ = select_complete_cases(self.design, self.design.prepare_batch(batch))
        if batch.selected_indices is None:
            return [np.array([[batch.start], [batch.row_count]])]
        run_starts = np.flatnonzero(np.diff(batch.selected_indices, prepend=-2) > 1)
        return [np.array([batch.selected_indices[run_starts], np.diff(run_starts, append=batch.row_count)])]

    def merge(self, earlier: list[Ints], later: list[Ints]) -> list[Ints]:
        earlier.extend(later)
        return earlier


def _find_complete_runs(table: Table, design: Design) -> Ints:
    """Return the start index and length of each maximal run of complete cases, shape (2, run_count).

    The first run always starts at row 0, and may be empty.
    """
    batch_runs = table.try_aggregate(_CompleteRunAggregation(design)) or []
    starts, lengths = np.hstack([np.zeros((2, 1), dtype=np.intp), *batch_runs])
    # Join the runs that continue across a batch boundary.
    is_separate = np.r_[True, starts[1:] > starts[:-1] + lengths[:-1]]
    first_runs = np.flatnonzero(is_separate)
    return np.array([starts[first_runs], np.add.reduceat(lengths, first_runs)])


def _is_known_complete(design: Design, batch: Batch) -> bool:
    """Check a large batch of raw numeric columns for missing values by summing it. False is inconclusive."""
    design_batch = try_encode_unchecked(design, batch) if batch.use_jit else None
    if design_batch is None:
        return False
    columns = [column[0] for column in design_batch.dense_columns]
    columns.append(design_batch.observed_target)
    with np.errstate(all="ignore"):
        packer = ColumnPacker(columns, design_batch.row_count, np.zeros(len(columns)), use_jit=True)
        row_sums = packer.apply_matrix(np.ones((len(columns) + 1, 1)))
        return bool(np.isfinite(row_sums.sum()))


def _assign_randomly(fold_count: int, seed: int, complete_runs: Ints) -> FoldAssignment:
    """Assign each block of `fold_count` consecutive complete cases to the folds by a random permutation.

    The fold sizes therefore differ by at most one row.

    Args:
        complete_runs: The result of `_find_complete_runs`.
    """
    permutation_count = max(1, _PERMUTATION_TABLE_ELEMENT_COUNT // fold_count)
    identities = np.tile(np.arange(fold_count), (permutation_count, 1))
    permutations = np.random.default_rng(seed).permuted(identities, axis=1)
    run_starts, run_lengths = complete_runs
    run_start_ranks = np.cumsum(run_lengths) - run_lengths

    def assign_partitions(batch: Batch) -> Ints:
        # A row's rank is the number of complete cases before it.
        ranks = batch.row_indices
        if not len(ranks):
            return ranks
        if len(run_starts) > 1:
            runs = np.searchsorted(run_starts, ranks, side="right") - 1
            ranks = run_start_ranks[runs] + np.minimum(ranks - run_starts[runs], run_lengths[runs])
        first_block = int(ranks[0]) // fold_count
        blocks = np.arange(first_block, int(ranks[-1]) // fold_count + 1)
        block_permutations = permutations.take(hash_rows(blocks, seed) % permutation_count, axis=0)
        return block_permutations.ravel().take(ranks - first_block * fold_count)

    return FoldAssignment(fold_count, assign_partitions, NO_COLUMNS)


@dataclass(frozen=True)
class _GroupCountAggregation(Aggregation[Counter[str]]):
    """Counts rows by group label. `group_request` is the table's request for `group_column`."""

    design: Design | None
    group_column: str
    group_request: ColumnRequest

    @property
    def required_columns(self) -> ColumnRequest:
        if self.design is None:
            return self.group_request
        return self.design.build_column_request().union(self.group_request)

    def compute_batch(self, batch: Batch) -> Counter[str]:
        frequency_counts = None
        if self.design is not None:
            batch, _ = select_complete_cases(self.design, self.design.prepare_batch(batch))
            _, frequency_counts = get_weights_and_counts(self.design.weighting, batch)
        return Counter(encode_groups(batch, self.group_column).to_categorical().count_levels(frequency_counts))

    def merge(self, earlier: Counter[str], later: Counter[str]) -> Counter[str]:
        earlier += later
        return earlier


def count_group_rows(table: Table, design: Design | None, group_column: str) -> Counter[str]:
    """Count the rows of each group. With a `design`, count only its complete cases, weighted by frequency counts."""
    aggregation = _GroupCountAggregation(design, group_column, table.create_group_request(group_column))
    return table.try_aggregate(aggregation) or Counter()


def make_group_lookup(
    group_column: str, value_by_label: Mapping[str, int], default: int = 0
) -> Callable[[Batch], Ints]:
    """Return a function that maps each row to the value of its group, or `default` for an unknown or missing label."""
    return partial(_look_up_groups, group_column, value_by_label, default)


def _look_up_groups(group_column: str, value_by_label: Mapping[str, int], default: int, batch: Batch) -> Ints:
    labels = encode_groups(batch, group_column).to_categorical()
    value_by_code = np.array([*(value_by_label.get(level, default) for level in labels.levels), default])
    return value_by_code[labels.codes]


def shuffle_labels(labels: Mapping[str, int], seed: int) -> list[str]:
    """Return the keys of `labels` in a random order that is independent of their insertion order."""
    sorted_labels = sorted(labels)
    return [sorted_labels[index] for index in np.random.default_rng(seed).permutation(len(sorted_labels))]


def _assign_by_group(table: Table, design: Design, folds: Folds, group_column: str) -> FoldAssignment:
    """Assign each group, in decreasing order of size, to the fold that has the fewest rows so far."""
    group_sizes = count_group_rows(table, design, group_column)
    validate_fold_count(folds.k, len(group_sizes), "group")
    fold_size_heap = [(0, fold) for fold in range(folds.k)]
    fold_by_label = {}
    for label in sorted(shuffle_labels(group_sizes, folds.seed), key=lambda label: -group_sizes[label]):
        fold_size, fold = fold_size_heap[0]
        fold_by_label[label] = fold
        heapq.heapreplace(fold_size_heap, (fold_size + group_sizes[label], fold))
    return FoldAssignment(
        folds.k, make_group_lookup(group_column, fold_by_label), table.create_group_request(group_column)
    )


@dataclass(frozen=True)
class _TimeSampleAggregation(Aggregation[TopRows]):
    """Samples the sort keys of `time_column` among the complete cases."""

    design: Design
    time_column: str

    @property
    def required_columns(self) -> ColumnRequest:
        return self.design.build_column_request().with_columns(self.time_column)

    def compute_batch(self, batch: Batch) -> TopRows:
        complete_cases, _ = select_complete_cases(self.design, self.design.prepare_batch(batch))
        times = prepend_sort_keys(complete_cases.get_sort_keys(self.time_column), [])
        return TopRows.from_random_sample(_TIME_SAMPLE_SIZE, complete_cases.row_indices, times)

    def merge(self, earlier: TopRows, later: TopRows) -> TopRows:
        return earlier.merge(later)


def _assign_by_time(table: Table, design: Design, fold_count: int, time_column: str) -> FoldAssignment:
    """Split time into `fold_count` + 1 intervals of similar row counts. Rows with equal times stay together."""
    validate_order_column(table, time_column)
    sample = table.aggregate(_TimeSampleAggregation(design, time_column))
    times = np.sort(extract_sort_keys(sample.values))
    distinct_times = np.unique(times)
    validate_fold_count(fold_count, len(distinct_times) - 1, f"later `{time_column}` value")
    partition_count = fold_count + 1
    boundary_numbers = np.arange(1, partition_count)
    boundaries = times[boundary_numbers * len(times) // partition_count]
    if len(np.unique(np.r_[times[0], boundaries])) < partition_count:
        # Ties would leave a partition empty, so use quantiles of the distinct times.
        boundaries = distinct_times[boundary_numbers * len(distinct_times) // partition_count]

    def assign_partitions(batch: Batch) -> Ints:
        return np.searchsorted(boundaries, batch.get_sort_keys(time_column), side="right")

    return FoldAssignment(partition_count, assign_partitions, ColumnRequest((time_column,)), is_forward_chaining=True)


class HeldOutResiduals(NamedTuple):
    """The out-of-fold residuals of one partition, whose rows are `row_indices` of `design_batch`."""

    partition_index: int
    design_batch: DesignBatch
    row_indices: Ints | slice
    residuals: Floats


@dataclass(frozen=True)
class FoldModels:
    """The design spec and solution of each fold, by the index of its test partition."""

    assignment: FoldAssignment
    models: Mapping[int, tuple[DesignSpec, Solution]]

    def build_column_request(self) -> ColumnRequest:
        """Return the column request of a pass over the held-out rows."""
        designs = (design_spec.design for design_spec, _ in self.models.values())
        requests = [
            design.build_column_request(elements_per_row=len(design.components) + len(self.models))
            for design in designs
        ]
        return reduce(ColumnRequest.union, [*requests, self.assignment.required_columns])

    def iter_held_out_residuals(self, batch: Batch) -> Iterator[HeldOutResiduals]:
        """Yield the residuals of each test partition in `batch` under the model that was not trained on it."""
        models = list(self.models.values())
        first_spec, first_solution = models[0]
        requires_separate_matrices = any(
            design_spec.design is not first_spec.design
            or design_spec.fixed_effects
            or design_spec.random_effects
            or solution.linear_predictor.is_extended
            or solution.has_aliases
            for design_spec, solution in models
        )
        if requires_separate_matrices:
            yield from self._iter_residuals_separately(batch)
            return
        # A single matrix product evaluates all the models.
        design_matrix = build_complete_case_matrix(batch, first_spec, first_solution.linear_predictor.origin)
        outputs = design_matrix.apply_maps([(spec, solution.linear_predictor) for spec, solution in models])
        centered_fitted_values = dict(zip(self.models, outputs, strict=True))
        design_batch = design_matrix.design_batch
        for index, row_indices in self.assignment.split_rows(design_batch.batch):
            if index in self.models:
                _, solution = self.models[index]
                residuals = design_batch.adjusted_target[row_indices] - solution.target_offset
                residuals -= centered_fitted_values[index][row_indices]
                yield HeldOutResiduals(index, design_batch, row_indices, residuals)

    def _iter_residuals_separately(self, batch: Batch) -> Iterator[HeldOutResiduals]:
        """Encode each test partition with the design spec of its own model."""
        for index, row_indices in self.assignment.split_rows(batch):
            if index in self.models:
                rows = FittedRows.from_complete_cases(batch.take_rows(row_indices), *self.models[index])
                if rows.design_batch.row_count:
                    yield HeldOutResiduals(index, rows.design_batch, slice(None), rows.residuals)
