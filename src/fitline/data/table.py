"""The `Table` interface. Every pass over the rows maps each batch to a partial result and merges the results."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from types import MappingProxyType
from typing import Literal

from fitline import progress
from fitline.caching import cached_property
from fitline.data.aggregation import Aggregation, ColumnRequest, Value
from fitline.data.batch import Batch
from fitline.data.categorical import normalize_text
from fitline.data.schema import ColumnSchema
from fitline.data.threads import map_in_threads
from fitline.errors import DataError, format_name_list, suggest_name

BatchFunction = Callable[[Batch], Value]
MergeFunction = Callable[[Value, Value], Value]

GROUP_BATCH_SIZE = 262_144  # rows per batch, for passes that read only group columns


class Table(ABC):
    """Rows that can be read repeatedly, in batches. `fl.scan` returns a table, and every `data` parameter accepts one.

    Attributes:
        names: The column names.
        paths: The source files, if any.
        variable_labels: The description of each column for which the source has one.

    Example:
        >>> table = fl.scan(fl.example("snowfall"))
        >>> table.names, table.count()
        (['degrees', 'snowfall'], 24)
    """

    names: Sequence[str]
    paths: tuple[Path, ...] = ()
    variable_labels: Mapping[str, str] = MappingProxyType({})
    known_row_count: int | None = None  # None unless the row count is available without a pass
    is_typed_from_text = False  # whether numeric and date types have already been inferred for text columns
    sentinel_policy: Literal["refuse", "warn", "keep"] = "warn"  # how a fit handles a sentinel value such as −999

    @abstractmethod
    def get_schema(self, name: str) -> ColumnSchema:
        """Return the schema of the column `name`."""

    @abstractmethod
    def iter_batches(self, request: ColumnRequest) -> Iterator[Batch]:
        """Iterate over the batches in row order. Their columns have the names that `request` uses."""

    def get_notes(self) -> list[str]:
        """Return the notes on decisions that were made in parsing the source."""
        return []

    def has_numeric_codes(self, name: str) -> bool:
        """Return whether a numeric column has tokens, such as 1.1 and 1.10, that are distinct as levels."""
        return False

    def map_batches(self, request: ColumnRequest, function: BatchFunction[Value]) -> Iterator[Value]:
        """Apply `function` to each batch, and yield the results in row order."""
        return map_in_threads(function, _iter_with_progress(self.iter_batches(request)))

    def map_first_batch(self, request: ColumnRequest, function: BatchFunction[Value]) -> Value | None:
        """Apply `function` to the first batch. Return None if there are no batches."""
        return next(map(function, self.iter_batches(request)), None)

    def map_reduce(
        self, request: ColumnRequest, function: BatchFunction[Value | None], merge: MergeFunction[Value]
    ) -> Value | None:
        """Apply `function` to each batch, and merge the results in row order. Return None if all results are None.

        `merge` must be associative. Backends and views override this method. Other code calls `aggregate` or
        `try_aggregate`.
        """
        batches = _iter_with_progress(self.iter_batches(request))
        # If `merge` raises, closing the generator restores the BLAS thread count immediately.
        with closing(map_in_threads(function, batches)) as results:
            return merge_all(results, merge)

    def try_aggregate(self, aggregation: Aggregation[Value]) -> Value | None:
        """Run an aggregation over all rows. Return None if no batch contributes a result."""
        return self.map_reduce(aggregation.required_columns, aggregation.compute_batch, aggregation.merge)

    def aggregate(self, aggregation: Aggregation[Value]) -> Value:
        """Run an aggregation over all rows. Raise `DataError` if no batch contributes a result."""
        result = self.try_aggregate(aggregation)
        if result is None:
            raise DataError("The data has no rows that can be used. Check that it is not empty or all missing values.")
        return result

    def create_group_request(self, name: str | None) -> ColumnRequest:
        """Create a request for the group column `name`, or for no columns if `name` is None."""
        if name is None:
            return ColumnRequest((), batch_size=GROUP_BATCH_SIZE)
        is_text = self.get_schema(name).dtype == "text" or self.has_numeric_codes(name)
        text_columns = frozenset([name]) if is_text else frozenset()
        return ColumnRequest((name,), text_columns, GROUP_BATCH_SIZE)

    def count(self) -> int:
        """Return the number of rows."""
        if self.known_row_count is not None:
            return self.known_row_count
        return self.try_aggregate(_RowCount(tuple(self.names[:1]))) or 0

    @cached_property
    def _names_by_normalized_name(self) -> dict[str, list[str]]:
        grouped_names: dict[str, list[str]] = {}
        for name in self.names:
            grouped_names.setdefault(_normalize_column_name(name), []).append(name)
        return grouped_names

    def match_column(self, name: str) -> str | None:
        """Return the column named exactly `name`, else the only match ignoring case and outer whitespace, else None."""
        candidates = self._names_by_normalized_name.get(_normalize_column_name(name), [])
        if name in candidates:
            return name
        return candidates[0] if len(candidates) == 1 else None

    def resolve_column(self, name: str) -> str:
        """Return the result of `match_column`. If there is no match, raise `DataError` with a suggestion."""
        matched_name = self.match_column(name)
        if matched_name is not None:
            return matched_name
        candidates = self._names_by_normalized_name.get(_normalize_column_name(name))
        if candidates:
            raise DataError(
                f"Column name `{name}` is ambiguous: it matches {format_name_list(candidates)}. Use the exact name."
            )
        raise DataError(" ".join([f"No column `{name}`.", suggest_name(name, self.names), *self.get_notes()]))

    def run_in_source(self, operation: Callable[[], Value]) -> Value:
        """Run an operation for which the source may compute aggregates. If it needs rows after all, it runs twice."""
        return operation()

    def try_sample_in_source(self, fraction: float) -> "Table | None":
        """During `run_in_source`, return about `fraction` of the rows without a pass over the others, if possible."""
        return None

    def enable_parse_cache(self) -> None:  # noqa: B027
        """Prepare for several passes: a text file then caches its parsed columns in a temporary directory."""

    def freeze_row_order(self) -> None:  # noqa: B027
        """Guarantee that all later passes read the rows in the same order, for operations that use row indices."""


@dataclass(frozen=True)
class _RowCount(Aggregation[int]):
    """Counts the rows by reading the columns `names`."""

    names: tuple[str, ...]

    @property
    def required_columns(self) -> ColumnRequest:
        return ColumnRequest(self.names)

    def compute_batch(self, batch: Batch) -> int:
        return batch.row_count

    def merge(self, earlier: int, later: int) -> int:
        return earlier + later


def _normalize_column_name(name: str) -> str:
    return normalize_text(name).casefold()


def _iter_with_progress(batches: Iterable[Batch]) -> Iterator[Batch]:
    for batch in batches:
        if batch.start:
            progress.report_progress(f"Reading row {batch.start:,}")
        yield batch


def merge_all(values: Iterable[Value | None], merge: MergeFunction[Value]) -> Value | None:
    """Merge the values that are not None, from left to right. Return None if there are no such values."""
    present_values = (value for value in values if value is not None)
    first_value = next(present_values, None)
    return None if first_value is None else reduce(merge, present_values, first_value)
