"""The fitting pass: reduce each batch to sufficient statistics, merge them, and select the design matrix columns."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

import numpy as np

from fitline.arrays import EPSILON, Floats, Ints
from fitline.backends.sql import SqlTable
from fitline.data.aggregation import NO_COLUMNS, Aggregation, ColumnRequest
from fitline.data.batch import Batch
from fitline.data.sentinels import check_sentinel_values
from fitline.data.sparse import SparseTable
from fitline.data.table import Table, merge_all
from fitline.design.batch_statistics import compute_exact_statistics, try_compute_float64_statistics
from fitline.design.complete_cases import ZERO_WEIGHT_REASON
from fitline.design.design import Design, TermComponent
from fitline.design.design_batch import TARGET_KEY, DesignBatch, encode_complete_cases, try_encode_unchecked
from fitline.design.design_spec import DesignSpec, build_design_spec, get_factor_id, validate_reference_levels
from fitline.design.sparse_statistics import try_compute_sparse_statistics, try_encode_target
from fitline.design.sql_statistics import compute_sql_statistics
from fitline.errors import DataError, format_phrase_list
from fitline.formula.expression import Node, get_input_columns, split_integer_power
from fitline.formula.operations import evaluate_categorical, is_categorical
from fitline.formula.terms import format_term, validate_column_count
from fitline.linalg.covariance_factor import compute_standard_deviations
from fitline.linalg.solution import ColumnRounding
from fitline.linalg.sufficient_statistics import SufficientStatistics

# Batch size limits. In a zero-copy batch, the kernel reads the caller's memory directly.
_MAX_ZERO_COPY_ELEMENT_COUNT = 12_000_000
_MAX_ZERO_COPY_ROW_COUNT = 2_000_000
_MAX_COPIED_ELEMENT_COUNT = 1_500_000
_MAX_COPIED_ROW_COUNT = 262_144
_MIN_EXACT_ROW_COUNT = 4096
_MAX_EXACT_ROW_COUNT = 32_768
_MIN_ROWS_PER_COLUMN = 8
_PARTITIONED_BATCH_MULTIPLIER = 3
_MAX_PARTITIONED_ROW_COUNT = 32_768

# The squared errors of a target outside this range can underflow or overflow float64.
_MIN_TARGET_MAGNITUDE = 1e-150
_MAX_TARGET_MAGNITUDE = 1e150

_ALL_LEVELS_DESCRIPTION = "The levels of the text columns"


@dataclass(frozen=True)
class RowSummary:
    """Dropped row counts and input ranges of a set of rows.

    Attributes:
        dropped_by_reason: Rows dropped for each column name or `ZERO_WEIGHT_REASON`. A row can have several reasons.
        ranges: Minimum and maximum of each numeric input. During the pass it also includes the target.
    """

    dropped_count: int = 0
    dropped_by_reason: dict[str, int] = field(default_factory=dict)
    ranges: dict[str, tuple[float, float]] = field(default_factory=dict)

    def merge(self, other: "RowSummary") -> "RowSummary":
        """Return the summary of the union of two disjoint sets of rows."""
        ranges = other.ranges | self.ranges
        for name, (other_minimum, other_maximum) in other.ranges.items():
            minimum, maximum = ranges[name]
            ranges[name] = (min(minimum, other_minimum), max(maximum, other_maximum))
        dropped_by_reason = _add_counts(self.dropped_by_reason, other.dropped_by_reason)
        return RowSummary(self.dropped_count + other.dropped_count, dropped_by_reason, ranges)


def _add_counts(left: dict[str, int], right: dict[str, int]) -> dict[str, int]:
    return dict(Counter(left) + Counter(right))


@dataclass(frozen=True)
class LevelStatistics:
    """Sufficient statistics with a column for every level, including the reference level.

    Attributes:
        level_counts: Row count by factor ID and level.
    """

    statistics: SufficientStatistics
    level_counts: dict[str, dict[str, int]]

    def merge(self, other: "LevelStatistics") -> "LevelStatistics":
        """Return the statistics of the union of two disjoint sets of rows."""
        level_counts = {
            name: _add_counts(counts, other.level_counts[name]) for name, counts in self.level_counts.items()
        }
        merged_keys = {*self.statistics.keys, *other.statistics.keys}
        validate_column_count(len(merged_keys) // 2, _ALL_LEVELS_DESCRIPTION)
        return LevelStatistics(self.statistics.merge(other.statistics), level_counts)


@dataclass(frozen=True)
class PartitionedStatistics:
    """The statistics of each non-empty partition, by partition index, and the summary of all rows."""

    partitions: dict[int, LevelStatistics]
    row_summary: RowSummary

    def merge(self, other: "PartitionedStatistics") -> "PartitionedStatistics":
        """Return the result for the union of two disjoint sets of rows."""
        partitions = dict(self.partitions)
        for index, statistics in other.partitions.items():
            partitions[index] = partitions[index].merge(statistics) if index in partitions else statistics
        return PartitionedStatistics(partitions, self.row_summary.merge(other.row_summary))

    def merge_partitions(self) -> LevelStatistics:
        """Merge the statistics of all partitions in index order."""
        return reduce(LevelStatistics.merge, (self.partitions[index] for index in sorted(self.partitions)))


@dataclass(frozen=True)
class RowPartition:
    """An assignment of rows to numbered partitions.

    Attributes:
        split_rows: Maps a batch to pairs of a partition index and its row indices in the batch (None for all rows).
        required_columns: The columns that `split_rows` reads.
    """

    split_rows: Callable[[Batch], Iterable[tuple[int, Ints | None]]]
    required_columns: ColumnRequest = NO_COLUMNS


ALL_ROWS = RowPartition(lambda _: [(0, None)])


@dataclass(frozen=True)
class _StatisticsAggregation(Aggregation[PartitionedStatistics]):
    """Computes the sufficient statistics of each partition, in extended precision if `exact` is set."""

    design: Design
    partition: RowPartition
    exact: bool
    batch_size: int

    @property
    def required_columns(self) -> ColumnRequest:
        request = self.design.build_column_request().union(self.partition.required_columns)
        return replace(request, batch_size=self.batch_size)

    def compute_batch(self, batch: Batch) -> PartitionedStatistics:
        design_batch = None if self.exact else try_encode_unchecked(self.design, batch)
        if design_batch is not None:
            result = self._try_reduce(design_batch, batch.row_count, exact=False)
            if result is not None:
                return result
        return self._reduce_complete_cases(batch, self.exact)

    def merge(self, earlier: PartitionedStatistics, later: PartitionedStatistics) -> PartitionedStatistics:
        return earlier.merge(later)

    def _reduce_complete_cases(self, batch: Batch, exact: bool) -> PartitionedStatistics:
        """Drop incomplete rows, validate the remaining rows, and reduce them."""
        design_batch = encode_complete_cases(self.design, batch, exact=exact)
        if design_batch.row_count:
            for dummies in design_batch.dummy_groups:
                component_index, _ = dummies.keys[0]
                term = format_term(self.design.components[component_index].factors)
                validate_column_count(len(dummies.keys) - 1, f"The levels of `{term}`")
        dummy_count = sum(len(dummies.keys) for dummies in design_batch.dummy_groups)
        validate_column_count(dummy_count // 2, _ALL_LEVELS_DESCRIPTION)
        result = self._try_reduce(design_batch, batch.row_count, exact)
        if result is None:
            # Float64 sums overflow or underflow at extreme scales. Exact sums are rescaled, so they cannot.
            return self._reduce_complete_cases(batch, exact=True)
        return result

    def _try_reduce(self, design_batch: DesignBatch, input_row_count: int, exact: bool) -> PartitionedStatistics | None:
        """Reduce encoded rows, or return None if a float64 sum is out of range or not finite.

        `input_row_count` is the size of the batch before any rows were dropped.
        """
        row_count = design_batch.row_count
        dropped_by_reason = dict(design_batch.dropped_by_reason)
        if not row_count:
            return PartitionedStatistics({}, RowSummary(input_row_count, dropped_by_reason))
        partitions = {}
        partition_ranges = []
        for index, row_indices in self.partition.split_rows(design_batch.batch):
            if exact:
                rows = design_batch if row_indices is None else design_batch.take(row_indices)
                statistics = compute_exact_statistics(rows)
            else:
                reduction = try_compute_float64_statistics(design_batch, row_indices)
                if reduction is None:
                    return None
                statistics, column_ranges = reduction
                partition_ranges.append(column_ranges)
            level_counts = _count_levels(self.design, design_batch.batch, row_indices)
            partitions[index] = LevelStatistics(statistics, level_counts)
        ranges = _compute_input_ranges(self.design, design_batch, partition_ranges)
        return PartitionedStatistics(partitions, RowSummary(input_row_count - row_count, dropped_by_reason, ranges))


def accumulate_statistics(
    table: Table, design: Design, partition: RowPartition = ALL_ROWS, *, exact: bool = False
) -> PartitionedStatistics:
    """Compute the sufficient statistics of each partition in one pass, in extended precision if `exact` is set."""
    batch_size = _choose_batch_size(design, exact, table.known_row_count)
    if partition is not ALL_ROWS and not design.has_only_raw_columns:
        # Each batch has a fixed merge cost per partition, which larger batches amortize.
        enlarged_size = min(_PARTITIONED_BATCH_MULTIPLIER * batch_size, _MAX_PARTITIONED_ROW_COUNT)
        batch_size = max(batch_size, enlarged_size)
    result = None if exact else _try_reduce_in_source(table, design, partition)
    result = result or table.try_aggregate(_StatisticsAggregation(design, partition, exact, batch_size))
    if result is None:
        result = PartitionedStatistics({}, RowSummary())
    check_sentinel_values(table, result.row_summary.ranges)
    result.row_summary.ranges.pop(design.formula.target_column, None)
    return result


def _try_reduce_in_source(table: Table, design: Design, partition: RowPartition) -> PartitionedStatistics | None:
    """Compute float64 statistics without dense batches, if the type of table has a way to."""
    if isinstance(table, SparseTable):
        return _try_reduce_sparse_table(table, design, partition)
    if not (isinstance(table, SqlTable) and table.is_aggregating and partition is ALL_ROWS):
        return None
    result = compute_sql_statistics(table, design)
    row_summary = RowSummary(result.dropped_count, result.dropped_by_reason, result.ranges)
    return PartitionedStatistics({0: LevelStatistics(result.statistics, result.level_counts)}, row_summary)


def _try_reduce_sparse_table(
    table: SparseTable, design: Design, partition: RowPartition
) -> PartitionedStatistics | None:
    """Sum the stored values of a sparse table, or return None if it needs dense batches."""
    target_batch = None if partition.required_columns.names else try_encode_target(table, design)
    if target_batch is None:
        return None
    partitions = {}
    for index, row_indices in partition.split_rows(target_batch.batch):
        statistics = try_compute_sparse_statistics(table.matrix, target_batch, row_indices)
        if statistics is None:
            return None
        partitions[index] = LevelStatistics(statistics, {})
    columns = table.matrix.tocsc()
    minima = columns.min(axis=0).toarray().ravel().astype(np.float64).tolist()
    maxima = columns.max(axis=0).toarray().ravel().astype(np.float64).tolist()
    ranges = dict(zip(table.feature_names, zip(minima, maxima, strict=True), strict=True))
    target = target_batch.observed_target
    ranges[design.formula.target_column] = (float(target.min()), float(target.max()))
    return PartitionedStatistics(partitions, RowSummary(ranges=ranges))


def _choose_batch_size(design: Design, exact: bool, table_row_count: int | None) -> int:
    """Choose the number of rows per batch. `table_row_count` is None if it is unknown."""
    column_count = len(design.components) + 2  # with the constant and the target
    copied_row_count = _MAX_COPIED_ELEMENT_COUNT // column_count
    if exact:
        return max(_MIN_EXACT_ROW_COUNT, min(_MAX_EXACT_ROW_COUNT, copied_row_count))
    if design.has_only_raw_columns:
        batch_size = min(_MAX_ZERO_COPY_ROW_COUNT, _MAX_ZERO_COPY_ELEMENT_COUNT // column_count)
        if table_row_count and table_row_count * column_count > _MAX_COPIED_ELEMENT_COUNT:
            # Split a large table into at least two batches, so that a second core is used.
            batch_size = min(batch_size, table_row_count // 2 + 1)
    else:
        batch_size = min(_MAX_COPIED_ROW_COUNT, copied_row_count)
    return max(_MIN_ROWS_PER_COLUMN * column_count, batch_size)


def _count_levels(design: Design, batch: Batch, row_indices: Ints | None) -> dict[str, dict[str, int]]:
    """Count the selected rows (all if `row_indices` is None) by factor ID and level."""
    level_counts = {}
    for node in filter(is_categorical, design.variables):
        factor = evaluate_categorical(node, batch)
        if row_indices is not None:
            factor = factor[row_indices]
        level_counts[get_factor_id(node)] = factor.count_levels()
    return level_counts


def _compute_input_ranges(
    design: Design, design_batch: DesignBatch, partition_ranges: list[Floats]
) -> dict[str, tuple[float, float]]:
    """Compute the range of each numeric input and of the target.

    The kernel has already computed the ranges of untransformed columns, so only the other columns are scanned.

    Args:
        partition_ranges: Ranges of the dense columns and the adjusted target in each partition, each of shape
            (2, dense_column_count + 1). Empty in an exact pass.
    """
    target_column = design.formula.target_column
    ranges = {}
    if partition_ranges:
        column_ranges = reduce(merge_ranges, partition_ranges)
        ranges = get_untransformed_ranges(design, design_batch, column_ranges)
        if not design.formula.is_transformed and design_batch.offset is None:
            ranges[target_column] = tuple(column_ranges[:, -1].tolist())
    for name in (*design.numeric_inputs, target_column):
        if name not in ranges:
            values = design_batch.batch.get_numbers(name)
            ranges[name] = (float(values.min()), float(values.max()))
    return ranges


def merge_ranges(left: Floats, right: Floats) -> Floats:
    """Merge two arrays of minimums and maximums, each of shape (2, column_count)."""
    return np.array([np.minimum(left[0], right[0]), np.maximum(left[1], right[1])])


def get_untransformed_ranges(
    design: Design, design_batch: DesignBatch, column_ranges: Floats
) -> dict[str, tuple[float, float]]:
    """Return the ranges of the input columns that appear untransformed in the design matrix.

    Args:
        column_ranges: Minimums and maximums, shape (2, column_count). The dense columns must come first.
    """
    minimums, maximums = column_ranges.tolist()
    ranges = {}
    for (component_index, _), minimum, maximum in zip(design_batch.dense_keys, minimums, maximums, strict=False):
        factors = design.components[component_index].factors
        if len(factors) == 1 and not factors[0].args:
            ranges[factors[0].name] = (minimum, maximum)
    return ranges


def iter_leave_one_out_statistics(partitions: Sequence[LevelStatistics]) -> Iterable[LevelStatistics]:
    """Yield, for each partition, the merged statistics of all other partitions. A single partition yields nothing.

    Prefixes and suffixes are merged because subtracting a partition from the total causes catastrophic cancellation
    if that partition contains an outlier.
    """
    suffixes: list[LevelStatistics | None] = [None]
    for partition in reversed(partitions[1:]):
        suffixes.append(merge_all([partition, suffixes[-1]], LevelStatistics.merge))
    prefix = None
    for partition in partitions:
        complement = merge_all([prefix, suffixes.pop()], LevelStatistics.merge)
        if complement is not None:
            yield complement
        prefix = merge_all([prefix, partition], LevelStatistics.merge)


@dataclass(frozen=True)
class DesignStatistics:
    """Level statistics, the design spec for their levels, and the statistics of its columns with the target last."""

    level_statistics: LevelStatistics
    design_spec: DesignSpec
    statistics: SufficientStatistics

    @staticmethod
    def from_level_statistics(design: Design, level_statistics: LevelStatistics) -> "DesignStatistics":
        """Build the design spec for the levels in `level_statistics` and select its columns."""
        design_spec = build_design_spec(design, level_statistics.level_counts)
        return DesignStatistics(level_statistics, design_spec, select_design_columns(level_statistics, design_spec))


def select_design_columns(level_statistics: LevelStatistics, design_spec: DesignSpec) -> SufficientStatistics:
    """Return the statistics of the columns of `design_spec`, followed by the target."""
    return level_statistics.statistics.select_columns((*design_spec.column_keys, TARGET_KEY))


def compute_column_rounding(design_spec: DesignSpec) -> ColumnRounding:
    """Compute each column's relative rounding error, and group the columns that are powers of the same bases."""
    design = design_spec.design
    component_roundings = [_compute_component_rounding(design, component) for component in design.components]
    # The constant column is exact and is the only member of group 0.
    epsilons = [0.0]
    power_groups = [0]
    power_group_ids: dict[object, int] = {}
    for component_index, labels in design_spec.column_keys[1:]:
        epsilon, bases = component_roundings[component_index]
        epsilons.append(epsilon)
        power_groups.append(power_group_ids.setdefault((bases, labels), len(power_group_ids) + 1))
    return ColumnRounding(np.array(epsilons), np.array(power_groups))


def _compute_component_rounding(design: Design, component: TermComponent) -> tuple[float, tuple[Node, ...]]:
    """Return a component's relative rounding error, and its factors without their integer exponents.

    Each factor contributes the machine epsilon of its least precise input, multiplied by its exponent.
    """
    epsilon = 0.0
    bases = []
    for base, power in map(split_integer_power, component.numeric_factors):
        input_epsilons = (design.schemas[name].machine_epsilon for name in get_input_columns(base))
        epsilon += power * max(input_epsilons, default=EPSILON)
        bases.append(base)
    return epsilon, (*bases, *component.categorical_factors)


def compute_design_statistics(
    table: Table, design: Design, partition: RowPartition = ALL_ROWS, *, exact: bool = False
) -> tuple[PartitionedStatistics, DesignStatistics]:
    """Run the fitting pass, and return its per-partition result and the design statistics of all rows.

    Raises:
        DataError: If no row is usable.
    """
    result = accumulate_statistics(table, design, partition, exact=exact)
    if not result.partitions:
        raise DataError(_describe_empty_data(result.row_summary))
    design_statistics = DesignStatistics.from_level_statistics(design, result.merge_partitions())
    validate_reference_levels(design_statistics.design_spec)
    return result, design_statistics


def _describe_empty_data(row_summary: RowSummary) -> str:
    if not row_summary.dropped_by_reason:
        return "The data has no rows. Check the input file or the filter that produced the data."
    causes = []
    for reason, row_count in row_summary.dropped_by_reason.items():
        cause = "a weight of zero" if reason == ZERO_WEIGHT_REASON else f"a missing value in `{reason}`"
        causes.append(f"{row_count:,} with {cause}")
    return (
        f"No rows are left to fit after dropping {row_summary.dropped_count:,}: {format_phrase_list(causes)}. "
        "Remove those columns from the model, or impute missing values with missing='fill'."
    )


def validate_target_magnitude(statistics: SufficientStatistics, method_name: str) -> None:
    """Raise `DataError` if the target's squared errors are outside the float64 range.

    Args:
        statistics: Sufficient statistics with the target last.
        method_name: The method that compares squared errors, as the subject of the error message.
    """
    magnitude = math.hypot(compute_standard_deviations(statistics)[-1], statistics.means[-1])
    if magnitude and not _MIN_TARGET_MAGNITUDE < magnitude < _MAX_TARGET_MAGNITUDE:
        raise DataError(
            f"{method_name} compares squared errors, which are outside the float64 range for a target of magnitude "
            f"{magnitude:.0e}. Rescale the target to other units."
        )
