"""Level pooling for text columns: merge rare levels, and merge null tokens with missing values."""

from collections import Counter
from dataclasses import dataclass

from fitline.design.missing_values import MISSING_LEVEL, OTHER_LEVEL, LevelPool

RARE_LEVEL_THRESHOLD = 10  # a level with fewer rows is a candidate for pooling
_MIN_ROWS_FOR_POOLING = 200
_MAX_UNPOOLED_LEVELS = 500
_MIN_POOLED_ROWS = 5  # rows that the level (other) needs to get its own coefficient
# Tokens that pandas reads as missing values by default.
_PANDAS_NULL_TOKENS = ("NA", "N/A", "n/a", "None", "NULL", "null", "NaN", "nan", "<NA>", "#N/A", "#NA")


@dataclass(frozen=True)
class PoolingPolicy:
    """A rule that pools the levels whose row count is below a threshold.

    The threshold is the first of `thresholds` that pools at most `max_pooled_fraction` of the rows, or else the last.
    """

    thresholds: tuple[int, ...]
    max_pooled_fraction: float

    def select_rare_levels(self, level_counts: Counter[str], row_count: int) -> tuple[str, ...]:
        """Return, sorted, the levels below the threshold and those after the `_MAX_UNPOOLED_LEVELS` most frequent."""
        threshold = self._choose_threshold(level_counts, row_count)
        rare_levels = (
            level
            for rank, level in enumerate(_sort_by_frequency(level_counts))
            if level_counts[level] < threshold or rank >= _MAX_UNPOOLED_LEVELS
        )
        return tuple(sorted(rare_levels))

    def _choose_threshold(self, level_counts: Counter[str], row_count: int) -> int:
        if row_count < _MIN_ROWS_FOR_POOLING:
            return 1
        for threshold in self.thresholds:
            pooled_row_count = sum(count for count in level_counts.values() if count < threshold)
            if pooled_row_count <= self.max_pooled_fraction * row_count:
                return threshold
        return self.thresholds[-1]


COARSE_POOLING = PoolingPolicy((RARE_LEVEL_THRESHOLD, 5), max_pooled_fraction=0.2)
# For a model search, which can shrink the coefficients of the levels that stay unpooled.
FINE_POOLING = PoolingPolicy((RARE_LEVEL_THRESHOLD, 5, 3, 1), max_pooled_fraction=0.02)


def build_level_pool(
    level_counts: Counter[str], row_count: int, policy: PoolingPolicy | None, *, has_missing_level: bool
) -> LevelPool:
    """Build the level mapping of one text column.

    With `has_missing_level`, the mapping is the same whether the loader read a token such as NA as a level or as a
    missing value.

    Args:
        level_counts: Row count of each level, without missing values.
        row_count: Row count of the table, with missing values.
        policy: The rule for rare levels, or None to pool none.
        has_missing_level: Whether missing values and null tokens become a level.
    """
    null_tokens = _PANDAS_NULL_TOKENS if has_missing_level else ()
    observed_tokens = [token for token in null_tokens if token in level_counts]
    missing_level = max(observed_tokens, key=level_counts.__getitem__, default=MISSING_LEVEL)
    merged_counts = Counter({level: count for level, count in level_counts.items() if level not in observed_tokens})
    missing_count = row_count - merged_counts.total()
    if has_missing_level and missing_count > 0:
        merged_counts[missing_level] = missing_count

    rare_levels = policy.select_rare_levels(merged_counts, row_count) if policy else ()
    pooled_level = _choose_pooled_level(merged_counts, rare_levels)
    if missing_level in rare_levels:
        missing_level = pooled_level
    singleton_levels = tuple(level for level in rare_levels if merged_counts[level] == 1)
    return LevelPool(rare_levels, has_missing_level, pooled_level, missing_level, null_tokens, singleton_levels)


def _choose_pooled_level(level_counts: Counter[str], rare_levels: tuple[str, ...]) -> str:
    """Return (other), or the most frequent level if `rare_levels` together have too few rows for a coefficient."""
    pooled_row_count = sum(level_counts[level] for level in rare_levels)
    if 0 < len(rare_levels) < len(level_counts) and pooled_row_count < _MIN_POOLED_ROWS:
        return _sort_by_frequency(level_counts)[0]
    return OTHER_LEVEL


def _sort_by_frequency(level_counts: Counter[str]) -> list[str]:
    """Sort the levels by descending row count, and break ties by name."""
    return sorted(level_counts, key=lambda level: (-level_counts[level], level))
