"""Column profiling: one pass that computes the summary statistics that automatic preprocessing needs."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from fitline.arrays import Floats
from fitline.data.aggregation import Aggregation, ColumnRequest
from fitline.data.batch import Batch
from fitline.data.collect import TopRows
from fitline.data.memory import MemoryTable
from fitline.data.schema import ColumnSchema
from fitline.data.table import Table
from fitline.design.complete_cases import get_weights_and_counts, select_complete_cases
from fitline.design.design import Design
from fitline.formula.operations import evaluate_node
from fitline.formula.terms import Formula

MAX_COUNTED_LEVELS = 20_000  # a column with more levels is treated as free text, and its levels are not counted
_SAMPLE_SIZE = 5_000
_BATCH_SIZE = 262_144
_INTEGER_PRECHECK_SIZE = 64  # testing a short prefix first rejects most non-integer columns without a full scan


@dataclass(frozen=True)
class NumericColumnProfile:
    """Summary statistics of the finite values of a numeric column."""

    value_count: int
    total: float
    minimum: float
    maximum: float
    is_integer: bool

    def merge(self, other: "NumericColumnProfile") -> "NumericColumnProfile":
        """Combine the statistics of two disjoint sets of rows."""
        return NumericColumnProfile(
            value_count=self.value_count + other.value_count,
            total=self.total + other.total,
            minimum=min(self.minimum, other.minimum),
            maximum=max(self.maximum, other.maximum),
            is_integer=self.is_integer and other.is_integer,
        )

    @property
    def mean(self) -> float:
        """The mean of the finite values, or 0 if there are none."""
        return self.total / self.value_count if self.value_count else 0.0


@dataclass(frozen=True)
class TableProfile:
    """Summary statistics of the rows that have a target value. All counts include frequency weights.

    Attributes:
        level_counts: The row count of each level of each text column, or None for a column with more than
            `MAX_COUNTED_LEVELS` levels.
        sample: A random sample of rows. `sample.values` has shape (len(numeric_columns) + 1, sample_size): the
            numeric columns in order, then the response column.
    """

    row_count: int
    numeric_columns: dict[str, NumericColumnProfile]
    level_counts: dict[str, Counter[str] | None]
    sample: TopRows

    def merge(self, other: "TableProfile") -> "TableProfile":
        """Combine the profiles of two adjacent row ranges."""
        return TableProfile(
            row_count=self.row_count + other.row_count,
            numeric_columns={
                name: column_profile.merge(other.numeric_columns[name])
                for name, column_profile in self.numeric_columns.items()
            },
            level_counts={
                name: _merge_level_counts(counts, other.level_counts[name])
                for name, counts in self.level_counts.items()
            },
            sample=self.sample.merge(other.sample),
        )

    def count_missing(self, name: str) -> int:
        """Count the rows in which the numeric column `name` has no finite value."""
        return self.row_count - self.numeric_columns[name].value_count

    def get_column_samples(self) -> dict[str, Floats]:
        """Return the sampled values of each numeric column, in table row order."""
        return dict(zip(self.numeric_columns, self.sample.values, strict=False))

    def evaluate_target_sample(self, formula: Formula) -> Floats:
        """Evaluate the left-hand side of `formula` on the sampled response values."""
        response_table = MemoryTable({formula.target_column: self.sample.values[-1]})
        return evaluate_node(formula.target, response_table.to_batch())


@dataclass(frozen=True)
class ProfileAggregation(Aggregation[TableProfile]):
    """Profile the columns `column_names` over the complete cases of `design`."""

    design: Design
    column_names: tuple[str, ...]
    text_columns: frozenset[str]

    @property
    def required_columns(self) -> ColumnRequest:
        """The design's columns and the profiled columns."""
        names = self.design.build_column_request().with_columns(*self.column_names).names
        return ColumnRequest(names, self.text_columns, _BATCH_SIZE)

    def compute_batch(self, batch: Batch) -> TableProfile | None:
        """Profile the complete cases of one batch."""
        complete_batch, _ = select_complete_cases(self.design, self.design.prepare_batch(batch))
        if not complete_batch.row_count:
            return None
        values_by_column = {
            name: complete_batch.get_numbers(name) for name in self.column_names if name not in self.text_columns
        }
        _, frequencies = get_weights_and_counts(self.design.weighting, complete_batch)
        level_counts = {
            name: _count_levels(complete_batch, name, frequencies)
            for name in self.column_names
            if name in self.text_columns
        }
        response = complete_batch.get_numbers(self.design.formula.target_column)
        sample = TopRows.from_random_sample(
            _SAMPLE_SIZE, complete_batch.row_indices, [*values_by_column.values(), response]
        )
        row_count = complete_batch.row_count if frequencies is None else int(frequencies.sum())
        column_profiles = {
            name: _profile_numeric_column(values, frequencies) for name, values in values_by_column.items()
        }
        return TableProfile(row_count, column_profiles, level_counts, sample)

    def merge(self, earlier: TableProfile, later: TableProfile) -> TableProfile:
        """Combine the profiles of two adjacent row ranges."""
        return earlier.merge(later)


def profile_columns(table: Table, base_design: Design, schemas: Mapping[str, ColumnSchema]) -> TableProfile:
    """Profile the columns in `schemas` over the complete cases of `base_design`, usually a design without terms."""
    design = replace(base_design, schemas={**base_design.schemas, **schemas})
    text_columns = frozenset(name for name, schema in schemas.items() if schema.dtype == "text")
    return table.aggregate(ProfileAggregation(design, tuple(schemas), text_columns))


def _count_levels(batch: Batch, name: str, frequencies: Floats | None) -> Counter[str] | None:
    level_counts = batch.get_categorical(name).count_levels(frequencies)
    return Counter(level_counts) if len(level_counts) <= MAX_COUNTED_LEVELS else None


def _merge_level_counts(earlier: Counter[str] | None, later: Counter[str] | None) -> Counter[str] | None:
    if earlier is None or later is None:
        return None
    merged_counts = earlier + later
    return merged_counts if len(merged_counts) <= MAX_COUNTED_LEVELS else None


def _profile_numeric_column(values: Floats, frequencies: Floats | None) -> NumericColumnProfile:
    """Summarize the finite `values`, weighted by `frequencies` if given. Both have shape (row_count,)."""
    is_finite = np.isfinite(values)
    finite_values = values if is_finite.all() else values[is_finite]
    if frequencies is None:
        value_count = len(finite_values)
        total = finite_values.sum()
    else:
        finite_frequencies = frequencies[is_finite]
        value_count = int(finite_frequencies.sum())
        total = finite_frequencies @ finite_values
    return NumericColumnProfile(
        value_count=value_count,
        total=float(total),
        minimum=float(finite_values.min(initial=np.inf)),
        maximum=float(finite_values.max(initial=-np.inf)),
        is_integer=_are_integers(finite_values[:_INTEGER_PRECHECK_SIZE]) and _are_integers(finite_values),
    )


def _are_integers(values: Floats) -> bool:
    return bool((values == np.rint(values)).all())
