"""Sums for each combination of the values of some columns, which merge across batches in memory linear in the keys."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from fitline.arrays import Floats, Ints
from fitline.data.aggregation import compact_parts
from fitline.data.categorical import factorize
from fitline.data.groups import Groups, factorize_keys

_MAX_UNMERGED_KEY_RATIO = 3  # of the keys of all parts to those of the first
_MIN_MERGED_KEY_COUNT = 500_000


@dataclass(frozen=True)
class KeyedSums:
    """`sums` has shape (value_count, key_count), and `keys` a row for each key."""

    keys: pl.DataFrame
    sums: Floats

    @staticmethod
    def from_rows(groups: Mapping[str, Groups], values: Iterable[Floats]) -> "KeyedSums":
        """Sum each of `values` by the combination of `groups`, which have no missing value."""
        codes, keys = combine_groups(groups)
        return KeyedSums(keys, np.array([np.bincount(codes, row, keys.height) for row in values]))

    @staticmethod
    def from_parts(parts: Sequence["KeyedSums"]) -> "KeyedSums":
        """Add the sums of equal keys."""
        if len(parts) == 1:
            return parts[0]
        keys = pl.concat([part.keys for part in parts], how="vertical_relaxed")
        groups = {column.name: factorize_keys(column) for column in keys}
        return KeyedSums.from_rows(groups, np.hstack([part.sums for part in parts]))


def combine_groups(groups: Mapping[str, Groups]) -> tuple[Ints, pl.DataFrame]:
    """Return each row's index among the combinations that occur, and a row of keys for each combination."""
    first, *others = groups.values()
    codes = first.codes
    key_indices: list[Ints] = [np.arange(len(first.keys))]
    for other in others:
        codes, cells = factorize(codes.astype(np.int64) * len(other.keys) + other.codes)
        earlier_indices, other_indices = np.divmod(cells, len(other.keys))
        key_indices = [*(indices[earlier_indices] for indices in key_indices), other_indices]
    if not others:
        return codes, first.keys.to_frame(next(iter(groups)))
    columns = {name: group.keys[indices] for (name, group), indices in zip(groups.items(), key_indices, strict=True)}
    return codes, pl.DataFrame(columns)


def append_parts(earlier: list[KeyedSums], later: list[KeyedSums]) -> list[KeyedSums]:
    """Concatenate two lists of partial sums, and add them up once they have grown several times over."""
    return compact_parts(
        earlier + later,
        lambda part: part.keys.height,
        KeyedSums.from_parts,
        _MAX_UNMERGED_KEY_RATIO,
        _MIN_MERGED_KEY_COUNT,
    )
