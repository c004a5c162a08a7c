"""Lazy views that filter a table's rows or add columns. They run wherever the base table processes its batches."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from fitline.arrays import Floats, Mask
from fitline.data.aggregation import NO_COLUMNS, Aggregation, ColumnRequest, Value
from fitline.data.batch import Batch, ColumnValues
from fitline.data.groups import factorize_keys, get_key_column
from fitline.data.level_normalization import (
    apply_preferred_labels,
    choose_preferred_labels,
    has_variant_labels,
    normalize_label,
    normalize_labels,
)
from fitline.data.memory import MemoryTable, is_from_library
from fitline.data.schema import FLOAT64_SCHEMA, ColumnSchema
from fitline.data.table import GROUP_BATCH_SIZE, BatchFunction, MergeFunction, Table
from fitline.errors import DataError, format_count, format_phrase_list

_INVERSE_GOLDEN_RATIO = (5**0.5 - 1) / 2
_MAX_SAMPLING_BATCH_SIZE = 250_000
_MAX_LISTED_VARIANTS = 4
# Partial label counts are summed once they exceed this multiple of the first frame's rows, plus the allowance.
_COMPACTION_FACTOR = 4
_COMPACTION_ROW_ALLOWANCE = 100_000

_PartialCounts = dict[str, list[pl.DataFrame]]


class _View(Table):
    """A table that transforms each batch of a base table, and skips the batches that become empty."""

    def __init__(self, base_table: Table) -> None:
        self.names = base_table.names
        self.paths = base_table.paths
        self.is_typed_from_text = base_table.is_typed_from_text
        self.sentinel_policy = base_table.sentinel_policy
        self._base_table = base_table

    @abstractmethod
    def _translate_request(self, request: ColumnRequest) -> tuple[ColumnRequest, BatchFunction[Batch]]:
        """Return the request for the base table, and the transform to apply to each of its batches.

        The transform is pickled for Dask workers, so it must not reference the view.
        """

    def get_schema(self, name: str) -> ColumnSchema:
        return self._base_table.get_schema(name)

    def match_column(self, name: str) -> str | None:
        return self._base_table.match_column(name)

    def has_numeric_codes(self, name: str) -> bool:
        return self._base_table.has_numeric_codes(name)

    def freeze_row_order(self) -> None:
        self._base_table.freeze_row_order()

    def enable_parse_cache(self) -> None:
        self._base_table.enable_parse_cache()

    def get_notes(self) -> list[str]:
        return self._base_table.get_notes()

    def iter_batches(self, request: ColumnRequest) -> Iterator[Batch]:
        base_request, transform = self._translate_request(request)
        batches = map(transform, self._base_table.iter_batches(base_request))
        return (batch for batch in batches if batch.row_count)

    def map_batches(self, request: ColumnRequest, function: BatchFunction[Value]) -> Iterator[Value]:
        base_request, transform = self._translate_request(request)
        results = self._base_table.map_batches(base_request, partial(_transform_and_apply, transform, function))
        return (result for result in results if result is not None)

    def map_reduce(
        self, request: ColumnRequest, function: BatchFunction[Value | None], merge: MergeFunction[Value]
    ) -> Value | None:
        base_request, transform = self._translate_request(request)
        return self._base_table.map_reduce(base_request, partial(_transform_and_apply, transform, function), merge)


def _transform_and_apply(transform: BatchFunction[Batch], function: BatchFunction[Value], batch: Batch) -> Value | None:
    transformed_batch = transform(batch)
    return function(transformed_batch) if transformed_batch.row_count else None


class FilteredView(_View):
    """The rows that satisfy `predicate`, with their original row indices. The predicate reads `required_columns`."""

    def __init__(
        self, base_table: Table, predicate: Callable[[Batch], Mask], required_columns: ColumnRequest = NO_COLUMNS
    ) -> None:
        super().__init__(base_table)
        self._predicate = predicate
        self._required_columns = required_columns

    def _translate_request(self, request: ColumnRequest) -> tuple[ColumnRequest, BatchFunction[Batch]]:
        predicate = self._predicate
        return request.union(self._required_columns), lambda batch: batch.take_rows(predicate(batch))


class ArrayColumnsView(_View):
    """Adds in-memory arrays of shape (row_count,) as columns. They can be requested, but a formula's `.` omits them."""

    def __init__(self, base_table: Table, arrays: Mapping[str, Any]) -> None:
        super().__init__(base_table)
        base_table.freeze_row_order()
        self.known_row_count = base_table.count()
        self._arrays = {name: _convert_array(name, values, self.known_row_count) for name, values in arrays.items()}

    def match_column(self, name: str) -> str | None:
        return name if name in self._arrays else self._base_table.match_column(name)

    def get_schema(self, name: str) -> ColumnSchema:
        return FLOAT64_SCHEMA if name in self._arrays else self._base_table.get_schema(name)

    def _translate_request(self, request: ColumnRequest) -> tuple[ColumnRequest, BatchFunction[Batch]]:
        arrays = {name: values for name, values in self._arrays.items() if name in request.names}
        base_names = tuple(name for name in request.names if name not in arrays)
        return replace(request, names=base_names), partial(_attach_arrays, arrays)


def _attach_arrays(arrays: Mapping[str, Floats], batch: Batch) -> Batch:
    row_range = slice(batch.start, batch.start + batch.row_count)
    indices = row_range if batch.selected_indices is None else batch.selected_indices
    return batch.with_columns({name: values[indices] for name, values in arrays.items()})


def _convert_array(name: str, values: Any, row_count: int) -> Floats:
    """Convert `values` to float64. Raise `DataError` unless their length is `row_count`."""
    if is_from_library(values, "dask"):
        values = values.compute()
    table = MemoryTable({name: values})
    if table.known_row_count != row_count:
        raise DataError(
            f"{name} has {format_count(table.known_row_count, 'value')} for {format_count(row_count, 'row')}. "
            "Pass one value per row."
        )
    return table.to_batch().get_numbers(name) if row_count else np.empty(0)


def sample_rows(table: Table, row_count: float, sample_size: int) -> Table:
    """Sample about `sample_size` of the table's `row_count` rows by index. A smaller table is returned unchanged."""
    return table if row_count <= sample_size else _SampledView(table, row_count / sample_size)


class _SampledView(_View):
    """One row from each stratum of `stride` consecutive rows.

    The offsets within the strata follow the golden ratio sequence, which is aperiodic and so avoids aliasing.
    """

    def __init__(self, base_table: Table, stride: float) -> None:
        super().__init__(base_table)
        self._stride = stride

    def _translate_request(self, request: ColumnRequest) -> tuple[ColumnRequest, BatchFunction[Batch]]:
        max_batch_size = max(request.batch_size, _MAX_SAMPLING_BATCH_SIZE)
        batch_size = min(int(request.batch_size * self._stride), max_batch_size)
        return replace(request, batch_size=batch_size), partial(_sample_batch, self._stride)


def _sample_batch(stride: float, batch: Batch) -> Batch:
    if batch.selected_indices is None:
        first_index = batch.start
        last_index = batch.start + batch.row_count - 1
    else:
        first_index, last_index = batch.selected_indices[[0, -1]]
    strata = np.arange(int(first_index / stride) - 1, int(last_index / stride) + 3)
    boundaries = np.ceil(strata * stride)
    offsets = np.floor(strata[:-1] * _INVERSE_GOLDEN_RATIO % 1 * np.diff(boundaries))
    sampled_indices = (boundaries[:-1] + offsets).astype(np.intp)
    if batch.selected_indices is None:
        is_in_batch = (first_index <= sampled_indices) & (sampled_indices <= last_index)
        return batch.take_rows(sampled_indices[is_in_batch] - first_index)
    return batch.take_rows(np.isin(batch.selected_indices, sampled_indices))


class _MergedLevelsView(_View):
    """Replaces the variants of a level by the preferred label. `variant_counts` has their row counts, by column."""

    def __init__(self, base_table: Table, variant_counts: Mapping[str, Counter[str]]) -> None:
        super().__init__(base_table)
        self.known_row_count = base_table.known_row_count
        self._variant_counts = variant_counts
        self._preferred_labels = {name: choose_preferred_labels(counts) for name, counts in variant_counts.items()}

    def get_notes(self) -> list[str]:
        return [*super().get_notes(), *map(self._describe_merges, self._variant_counts)]

    def _describe_merges(self, name: str) -> str:
        merges = []
        for label in self._variant_counts[name]:
            preferred_label = self._preferred_labels[name][normalize_label(label)]
            if preferred_label != label:
                merges.append(f"`{label}` as `{preferred_label}`")
        return f"In `{name}`, counted {format_phrase_list(merges, _MAX_LISTED_VARIANTS)}."

    def _translate_request(self, request: ColumnRequest) -> tuple[ColumnRequest, BatchFunction[Batch]]:
        labels_by_column = {name: labels for name, labels in self._preferred_labels.items() if name in request.names}
        return request, partial(_relabel_batch, labels_by_column)


def _relabel_batch(labels_by_column: Mapping[str, Mapping[str, str]], batch: Batch) -> Batch:
    return batch.with_columns(
        {name: apply_preferred_labels(batch.get_categorical(name), labels) for name, labels in labels_by_column.items()}
    )


@dataclass(frozen=True)
class LabelCounts(Aggregation[_PartialCounts]):
    """Counts the rows of each label of some text columns, as partial frames with the columns `label` and `count`."""

    names: tuple[str, ...]

    @property
    def required_columns(self) -> ColumnRequest:
        return ColumnRequest(self.names, frozenset(self.names), GROUP_BATCH_SIZE)

    def compute_batch(self, batch: Batch) -> _PartialCounts:
        partial_counts = {}
        for name in self.names:
            codes, labels = factorize_keys(get_key_column(batch, name, is_text=True))
            counts = np.bincount(codes + 1, minlength=len(labels) + 1)[1:]
            partial_counts[name] = [pl.DataFrame({"label": labels, "count": counts})]
        return partial_counts

    def merge(self, earlier: _PartialCounts, later: _PartialCounts) -> _PartialCounts:
        merged = {}
        for name in self.names:
            frames = earlier[name] + later[name]
            # Summing at every merge would take quadratic time.
            max_row_count = _COMPACTION_FACTOR * frames[0].height + _COMPACTION_ROW_ALLOWANCE
            row_count = sum(frame.height for frame in frames)
            merged[name] = [_sum_counts(frames)] if row_count > max_row_count else frames
        return merged


def _sum_counts(frames: list[pl.DataFrame]) -> pl.DataFrame:
    return frames[0] if len(frames) == 1 else pl.concat(frames).group_by("label", maintain_order=True).sum()


def merge_variant_levels(table: Table, names: Iterable[str]) -> Table:
    """Return a view with one label per canonical form in the text columns among `names`. This takes one pass."""
    text_names = tuple(name for name in dict.fromkeys(names) if table.get_schema(name).is_free_text)
    if not text_names:
        return table
    partial_counts = table.try_aggregate(LabelCounts(text_names)) or {}
    variant_counts = {}
    for name, frames in partial_counts.items():
        counts = _sum_counts(frames)
        if has_variant_labels(counts["label"]):
            is_variant = normalize_labels(counts["label"]).is_duplicated()
            variant_counts[name] = Counter(dict(counts.filter(is_variant).rows()))
    return _MergedLevelsView(table, variant_counts) if variant_counts else table


class ComputedColumnsView(_View):
    """Adds columns that are computed per batch. They can be requested, but a formula's `.` omits them.

    Args:
        base_table: The table that provides `required_columns`.
        added_columns: The names of new float64 columns, or a mapping from the new names to their schemas.
        compute_columns: Returns the new columns of a batch, in the order of `added_columns`.
        required_columns: The columns that `compute_columns` reads.
    """

    def __init__(
        self,
        base_table: Table,
        added_columns: Sequence[str] | Mapping[str, ColumnSchema],
        compute_columns: Callable[[Batch], Iterable[ColumnValues]],
        required_columns: ColumnRequest,
    ) -> None:
        super().__init__(base_table)
        self.known_row_count = base_table.known_row_count
        self._compute_columns = compute_columns
        self._required_columns = required_columns
        if isinstance(added_columns, Mapping):
            self._added_schemas = dict(added_columns)
        else:
            self._added_schemas = dict.fromkeys(added_columns, FLOAT64_SCHEMA)

    def match_column(self, name: str) -> str | None:
        return name if name in self._added_schemas else self._base_table.match_column(name)

    def get_schema(self, name: str) -> ColumnSchema:
        return self._added_schemas.get(name) or self._base_table.get_schema(name)

    def has_numeric_codes(self, name: str) -> bool:
        return name not in self._added_schemas and self._base_table.has_numeric_codes(name)

    def _translate_request(self, request: ColumnRequest) -> tuple[ColumnRequest, BatchFunction[Batch]]:
        added_schemas = self._added_schemas
        compute_columns = self._compute_columns
        if added_schemas.keys().isdisjoint(request.names):
            return request, lambda batch: batch
        base_request = ColumnRequest(
            names=tuple(name for name in request.names if name not in added_schemas),
            text_columns=request.text_columns.difference(added_schemas),
            batch_size=min(request.batch_size, self._required_columns.batch_size),
            raw_text_columns=request.raw_text_columns.difference(added_schemas),
        )

        def attach_columns(batch: Batch) -> Batch:
            columns = dict(zip(added_schemas, compute_columns(batch), strict=True))
            return replace(batch.with_columns(columns), schemas={**batch.schemas, **added_schemas})

        return base_request.union(self._required_columns), attach_columns
