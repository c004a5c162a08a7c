"""A named map-reduce pass over the rows of a table."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from fitline.data.batch import Batch

Value = TypeVar("Value")


@dataclass(frozen=True)
class ColumnRequest:
    """The columns that a pass reads, and its preferred batch size.

    Attributes:
        names: The columns to read.
        text_columns: The columns to read as text, regardless of their inferred type.
        batch_size: The preferred number of rows per batch.
        raw_text_columns: The columns that keep their inferred schema, but whose values stay unparsed text.
    """

    names: tuple[str, ...]
    text_columns: frozenset[str] = frozenset()
    batch_size: int = 65_536
    raw_text_columns: frozenset[str] = frozenset()

    def with_columns(self, *names: str | None) -> "ColumnRequest":
        """Return a request that also includes `names`. None entries are ignored."""
        added_names = [name for name in names if name is not None]
        return replace(self, names=tuple(dict.fromkeys([*self.names, *added_names])))

    def union(self, other: "ColumnRequest") -> "ColumnRequest":
        """Return a request that also includes the `names` and `text_columns` of `other`, but no other setting."""
        if not other.names:
            return self
        return replace(self.with_columns(*other.names), text_columns=self.text_columns | other.text_columns)


NO_COLUMNS = ColumnRequest(())


class Aggregation(ABC, Generic[Value]):
    """A pass that maps each batch to a partial result and merges the results in row order.

    `Table.aggregate` runs it in threads or on Dask workers. An aggregation is pickled for the workers, so it must not
    reference the table. A backend may recognize its class and compute the result without streaming batches.
    """

    @property
    @abstractmethod
    def required_columns(self) -> ColumnRequest:
        """The columns that `compute_batch` reads, and the preferred batch size."""

    @abstractmethod
    def compute_batch(self, batch: Batch) -> Value | None:
        """Compute the partial result of one batch, or None if the batch contributes nothing."""

    @abstractmethod
    def merge(self, earlier: Value, later: Value) -> Value:
        """Combine the results of two adjacent row ranges. The operation must be associative."""


def compact_parts(
    parts: list[Value],
    get_size: Callable[[Value], int],
    combine: Callable[[list[Value]], Value],
    ratio: int,
    slack: int,
) -> list[Value]:
    """Combine partial results once their size exceeds `ratio` times the first one's, plus `slack`.

    Combining them at every merge would take quadratic time.
    """
    is_large = sum(map(get_size, parts)) > ratio * get_size(parts[0]) + slack
    return [combine(parts)] if is_large else parts
