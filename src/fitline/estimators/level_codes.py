"""Encode the levels of each fixed effect as integers, and drop singleton groups."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import polars as pl

from fitline.arrays import Floats, Ints
from fitline.caching import cached_property
from fitline.data.aggregation import Aggregation, ColumnRequest
from fitline.data.batch import Batch
from fitline.data.categorical import compact_codes, factorize
from fitline.data.groups import factorize_keys, get_key_column
from fitline.data.threads import map_in_threads
from fitline.design.accumulation import RowSummary
from fitline.design.complete_cases import get_weights_and_counts, select_complete_cases
from fitline.design.design import Design
from fitline.errors import DataError, format_name_list
from fitline.estimators.base import RegressionProblem

# The NUL prefix keeps the internal columns distinct from the user's.
_ROW_INDEX_COLUMN = "\0row"
_WEIGHT_COLUMN = "\0weights"
_FREQUENCY_COLUMN = "\0counts"
_BATCH_SIZE = 500_000


@dataclass(frozen=True)
class LevelCodes:
    """The levels of the fixed effects in the estimation sample.

    Attributes:
        keys: For each factor, a frame with the column values of each level.
        codes: For each factor, the level index of each row, shape (row_count,).
        row_indices: The index of each row in the table, shape (row_count,).
        total_weights: The precision weights times the frequency weights, or None if there are neither. Without
            precision weights it is the same object as `frequencies`.
        frequencies: The frequency weights, shape (row_count,), or None.
    """

    keys: list[pl.DataFrame]
    codes: list[Ints]
    row_indices: Ints
    total_weights: Floats | None
    frequencies: Floats | None

    @cached_property
    def level_row_counts(self) -> list[Floats]:
        """For each factor, the number of rows in each level with frequency weights, shape (level_count,)."""
        return list(map_in_threads(lambda codes: _sum_weights_by_level(codes, self.frequencies), self.codes))

    def compute_level_weights(self) -> list[Floats]:
        """Compute, for each factor, the total weight of each level, shape (level_count,)."""
        if self.total_weights is self.frequencies:
            return self.level_row_counts
        return [_sum_weights_by_level(codes, self.total_weights) for codes in self.codes]

    def expand_codes(self, table_row_count: int) -> tuple[Ints, ...]:
        """Return each factor's codes by table row, shape (table_row_count,), with −1 for dropped rows."""
        if len(self.row_indices) == table_row_count:
            return tuple(self.codes)
        expanded_codes = np.full((len(self.codes), table_row_count), -1, dtype=np.int32)
        expanded_codes[:, self.row_indices] = self.codes
        return tuple(expanded_codes)


class EncodedLevels(NamedTuple):
    """The result of `encode_levels`."""

    levels: LevelCodes
    row_summary: RowSummary  # counts the dropped rows, including singletons
    singleton_count: int
    table_row_count: int  # an exclusive upper bound of the row indices


class _KeyFrames(NamedTuple):
    frames: list[pl.DataFrame]
    row_summary: RowSummary
    end_row_index: int


@dataclass(frozen=True)
class _KeyAggregation(Aggregation[_KeyFrames]):
    """Collect the fixed-effect columns of the complete cases, followed by their row indices and weights."""

    design: Design

    @property
    def required_columns(self) -> ColumnRequest:
        return replace(self.design.build_column_request(), batch_size=_BATCH_SIZE)

    def compute_batch(self, batch: Batch) -> _KeyFrames:
        design = self.design
        complete_batch, dropped_by_column = select_complete_cases(design, design.prepare_batch(batch))
        weights, frequencies = get_weights_and_counts(design.weighting, complete_batch)
        columns = [
            get_key_column(complete_batch, name, design.schemas[name].dtype == "text")
            for name in design.formula.fixed_effect_columns
        ]
        columns.append(pl.Series(_ROW_INDEX_COLUMN, complete_batch.row_indices))
        if weights is not None:
            columns.append(pl.Series(_WEIGHT_COLUMN, weights))
        if frequencies is not None:
            columns.append(pl.Series(_FREQUENCY_COLUMN, frequencies))
        row_summary = RowSummary(batch.row_count - complete_batch.row_count, dict(dropped_by_column))
        return _KeyFrames([pl.DataFrame(columns)], row_summary, int(batch.row_indices[-1]) + 1)

    def merge(self, earlier: _KeyFrames, later: _KeyFrames) -> _KeyFrames:
        row_summary = earlier.row_summary.merge(later.row_summary)
        return _KeyFrames(earlier.frames + later.frames, row_summary, later.end_row_index)


def encode_levels(problem: RegressionProblem) -> EncodedLevels:
    """Encode the fixed effects of the complete cases in one pass, and drop singletons."""
    frames, row_summary, end_row_index = problem.table.aggregate(_KeyAggregation(problem.design))
    frame = pl.concat(frames, how="vertical_relaxed")
    if frame.is_empty():
        raise DataError(
            "No rows are left to fit: every row has a missing value in one of "
            f"{format_name_list(row_summary.dropped_by_reason)}. Remove those columns from the formula."
        )
    levels = _encode_frame(frame, problem.design)
    del frames, frame  # release the key columns before dropping singletons copies the codes
    complete_row_count = len(levels.row_indices)
    levels = _drop_singletons(levels)
    singleton_count = complete_row_count - len(levels.row_indices)
    row_summary = replace(row_summary, dropped_count=row_summary.dropped_count + singleton_count)
    table_row_count = max(end_row_index, problem.table.known_row_count or 0)
    return EncodedLevels(levels, row_summary, singleton_count, table_row_count)


def _encode_frame(frame: pl.DataFrame, design: Design) -> LevelCodes:
    """Factorize the key columns of a frame from `_KeyAggregation`."""
    names = design.formula.fixed_effect_columns
    key_columns = frame.select(pl.nth(range(len(names))))
    factorized = dict(zip(names, map_in_threads(factorize_keys, key_columns), strict=True))
    factors = [_cross_columns([factorized[name] for name in columns]) for columns in design.formula.fixed_effects]
    weights = frame[_WEIGHT_COLUMN].to_numpy() if _WEIGHT_COLUMN in frame else None
    frequencies = frame[_FREQUENCY_COLUMN].to_numpy() if _FREQUENCY_COLUMN in frame else None
    if weights is None:
        total_weights = frequencies
    elif frequencies is None:
        total_weights = weights
    else:
        total_weights = weights * frequencies
    return LevelCodes(
        keys=[keys for _, keys in factors],
        codes=[codes.astype(np.int32, copy=False) for codes, _ in factors],
        row_indices=frame[_ROW_INDEX_COLUMN].to_numpy(),
        total_weights=total_weights,
        frequencies=frequencies,
    )


def _cross_columns(columns: list[tuple[Ints, pl.Series]]) -> tuple[Ints, pl.DataFrame]:
    """Combine (codes, distinct values) pairs into the codes and keys of the combinations that occur."""
    codes, first_values = columns[0]
    keys = first_values.to_frame()
    for column_codes, values in columns[1:]:
        codes, combinations = factorize(codes.astype(np.int64) * len(values) + column_codes)
        keys = keys[combinations // len(values)].with_columns(values[combinations % len(values)])
    return codes, keys


def _sum_weights_by_level(codes: Ints, weights: Floats | None) -> Floats:
    return np.bincount(codes, weights).astype(np.float64)


def _drop_singletons(levels: LevelCodes) -> LevelCodes:
    """Drop rows that are the only observation of a level, repeating until there are none.

    A singleton has no information on the slopes, and makes clustered standard errors too small (Correia, 2015).
    """
    level_row_counts = levels.level_row_counts
    if not _has_singletons(level_row_counts):
        return levels
    factor_codes = levels.codes
    frequencies = levels.frequencies
    retained_indices = np.arange(len(levels.row_indices))
    while _has_singletons(level_row_counts):
        is_retained = np.all(
            [counts[codes] != 1 for counts, codes in zip(level_row_counts, factor_codes, strict=True)], axis=0
        )
        indices = np.flatnonzero(is_retained)
        if not len(indices):
            raise DataError(
                "No rows are left after dropping singletons (rows that are the only observation of a fixed-effect "
                "level). Absorb fewer fixed effects."
            )
        factor_codes = [codes[indices] for codes in factor_codes]
        frequencies = None if frequencies is None else frequencies[indices]
        retained_indices = retained_indices[indices]
        level_row_counts = [_sum_weights_by_level(codes, frequencies) for codes in factor_codes]

    compacted = [compact_codes(codes, keys.height) for codes, keys in zip(factor_codes, levels.keys, strict=True)]
    if levels.total_weights is None or levels.total_weights is levels.frequencies:
        total_weights = frequencies
    else:
        total_weights = levels.total_weights[retained_indices]
    return LevelCodes(
        keys=[keys[retained_levels] for keys, (_, retained_levels) in zip(levels.keys, compacted, strict=True)],
        codes=[codes.astype(np.int32) for codes, _ in compacted],
        row_indices=levels.row_indices[retained_indices],
        total_weights=total_weights,
        frequencies=frequencies,
    )


def _has_singletons(level_row_counts: list[Floats]) -> bool:
    return any((counts == 1).any() for counts in level_row_counts)
