"""Sufficient statistics of many groups of rows, vectorized over the groups."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from fitline.arrays import Floats, Ints
from fitline.linalg.packing import compute_segment_grams
from fitline.linalg.sufficient_statistics import shift_gram


@dataclass(frozen=True)
class GroupedStatistics:
    """For each group, the Gram matrix Σ w·z·zᵀ of its rows z = columns − `origin`. Column 0 is the constant.

    Attributes:
        keys: The key of each group.
        row_counts: Number of observations, including frequency weights, shape (group_count,).
        origin: Shape (column_count, group_count).
        gram: Shape (column_count, column_count, group_count).
    """

    keys: pl.Series
    row_counts: Floats
    origin: Floats
    gram: Floats

    @staticmethod
    def from_rows(
        keys: pl.Series,
        group_codes: Ints,
        columns: list[Floats],
        weights: Floats | None,
        frequency_weights: Floats | None,
        use_jit: bool = False,
    ) -> "GroupedStatistics":
        """Accumulate the statistics of each group, with the group's first row as its origin.

        Args:
            group_codes: Each row's index into `keys`.
            columns: The data columns, without the constant.
            weights: Each row's weight w in the Gram matrix, or None for unit weights.
            frequency_weights: Each row's contribution to `row_counts`, or None for 1.
        """
        group_count = len(keys)
        row_order = np.argsort(group_codes.astype(np.min_scalar_type(group_count)), kind="stable")
        group_sizes = np.bincount(group_codes, minlength=group_count)
        boundaries = np.r_[0, np.cumsum(group_sizes)]

        is_nonempty = group_sizes > 0
        first_row_indices = row_order[boundaries[:-1][is_nonempty]]
        origin = np.zeros((len(columns) + 1, group_count))
        origin[1:, is_nonempty] = [column[first_row_indices] for column in columns]

        sorted_weights = None if weights is None else weights[row_order]
        gram = compute_segment_grams(columns, row_order, boundaries, origin[1:], sorted_weights, use_jit)
        if frequency_weights is None:
            row_counts = group_sizes
        else:
            row_counts = np.bincount(group_codes, frequency_weights, group_count)
        return GroupedStatistics(keys, row_counts.astype(np.float64), origin, gram)

    def shift_origin(self, origin: Floats) -> "GroupedStatistics":
        """Return the statistics relative to `origin`, shape (column_count, group_count)."""
        return GroupedStatistics(self.keys, self.row_counts, origin, shift_gram(self.gram, self.origin - origin))

    @staticmethod
    def merge_partitions(partitions: list["GroupedStatistics"]) -> "GroupedStatistics":
        """Merge the statistics of disjoint sets of rows into one entry for each key, sorted by key."""
        key_frames = [partition.keys.to_frame("key") for partition in partitions]
        keys = pl.concat(key_frames, how="vertical_relaxed").to_series()
        row_counts = np.concatenate([partition.row_counts for partition in partitions])
        origin = np.concatenate([partition.origin for partition in partitions], axis=-1)
        gram = np.concatenate([partition.gram for partition in partitions], axis=-1)
        group_codes = keys.rank("dense").to_numpy().astype(np.intp) - 1
        group_count = int(group_codes.max(initial=-1)) + 1

        # Each group takes the origin of one of its entries. Nonempty entries are assigned last, so they take priority.
        assignment_order = np.argsort(row_counts > 0, kind="stable")
        reference_indices = np.zeros(group_count, dtype=np.intp)
        reference_indices[group_codes[assignment_order]] = assignment_order
        shifted_gram = shift_gram(gram, origin - origin.take(reference_indices[group_codes], axis=1))

        gram_elements = shifted_gram.reshape(-1, len(group_codes))
        element_sums = [np.bincount(group_codes, element, group_count) for element in gram_elements]
        return GroupedStatistics(
            keys=keys[reference_indices],
            row_counts=np.bincount(group_codes, row_counts, group_count).astype(np.float64),
            origin=origin[:, reference_indices],
            gram=np.array(element_sums, dtype=np.float64).reshape(len(gram), len(gram), -1),
        )
