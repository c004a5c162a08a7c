"""Learned preprocessing that is applied to every batch: level pooling and the imputation of missing values."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from fitline.arrays import Floats, Ints
from fitline.data.batch import Batch, ColumnValues
from fitline.data.categorical import Categorical
from fitline.formula.operations import get_missing_flag_column

OTHER_LEVEL = "(other)"
MISSING_LEVEL = "(missing)"


@dataclass(frozen=True)
class LevelPool:
    """A mapping that merges levels of a categorical column.

    Attributes:
        rare_levels: The levels that are mapped to `pooled_level`.
        has_missing_level: Whether missing values are mapped to `missing_level`. Otherwise they stay missing.
        null_tokens: Levels such as NA, which some loaders keep as text and others read as missing values. They are
            mapped to `missing_level`.
        singleton_levels: The `rare_levels` that have one training row.
        singleton_digests: In a saved model, the results of `hash_label` that replace `singleton_levels`.
    """

    rare_levels: tuple[str, ...] = ()
    has_missing_level: bool = True
    pooled_level: str = OTHER_LEVEL
    missing_level: str = MISSING_LEVEL
    null_tokens: tuple[str, ...] = ()
    singleton_levels: tuple[str, ...] = ()
    singleton_digests: tuple[str, ...] = ()

    def hash_singleton_levels(self) -> "LevelPool":
        """Return an equivalent pool that does not contain the labels of the one-row levels."""
        singleton_levels = set(self.singleton_levels)
        return replace(
            self,
            rare_levels=tuple(level for level in self.rare_levels if level not in singleton_levels),
            singleton_levels=(),
            singleton_digests=tuple(sorted({*self.singleton_digests, *map(hash_label, singleton_levels)})),
        )

    def apply(self, categorical: Categorical) -> Categorical:
        """Return `categorical` with its levels merged."""
        replacements = dict.fromkeys(self.rare_levels, self.pooled_level)
        replacements |= dict.fromkeys(self.null_tokens, self.missing_level)
        if self.singleton_digests:
            digests = set(self.singleton_digests)
            replacements |= {level: self.pooled_level for level in categorical.levels if hash_label(level) in digests}
        new_levels = [replacements.get(level, level) for level in categorical.levels]
        return categorical.rename_levels(
            new_levels, missing_label=self.missing_level if self.has_missing_level else None
        )


@dataclass(frozen=True)
class Imputation:
    """Regression imputation: a linear model for each numeric column, with the other features as predictors.

    The imputed value of column j is

        intercepts[j] + slopes[j] @ (values - means) + indicator_slopes[j] @ is_missing + the row's level effects,

    clipped to [minimums[j], maximums[j]]. A predictor that is itself missing takes its mean. The standard error of
    the imputed value is relative_errors[j] * standard_deviations[j].

    Attributes:
        slopes: Shape (column_count, column_count), like `indicator_slopes` and `correlations`. The other arrays have
            shape (column_count,).
        levels: The training levels of each text predictor.
        level_effects: For each text predictor, shape (column_count, level_count). An unseen level has the effect 0.
    """

    column_names: tuple[str, ...]
    means: Floats
    minimums: Floats
    maximums: Floats
    intercepts: Floats
    slopes: Floats
    indicator_slopes: Floats
    levels: dict[str, tuple[str, ...]]
    level_effects: dict[str, Floats]
    relative_errors: Floats
    standard_deviations: Floats
    correlations: Floats

    @staticmethod
    def from_means(column_names: tuple[str, ...], means: Floats, minimums: Floats, maximums: Floats) -> "Imputation":
        """Build the imputation that replaces each missing value by its column's mean."""
        column_count = len(column_names)
        zeros = np.zeros((column_count, column_count))
        return Imputation(
            column_names=column_names,
            means=means,
            minimums=minimums,
            maximums=maximums,
            intercepts=means,
            slopes=zeros,
            indicator_slopes=zeros,
            levels={},
            level_effects={},
            relative_errors=np.ones(column_count),
            standard_deviations=maximums - minimums,
            correlations=zeros,
        )

    def apply(self, batch: Batch) -> Batch:
        """Impute the missing values in `batch`, and add an internal indicator column for each column that had any."""
        missing_masks = {}
        for column_index, name in enumerate(self.column_names):
            is_missing = np.isnan(batch.get_numbers(name))
            if is_missing.any():
                missing_masks[column_index] = is_missing
        if not missing_masks:
            return batch

        incomplete_rows = np.flatnonzero(np.any(list(missing_masks.values()), axis=0))
        predictions = self._predict_columns(batch, list(missing_masks), incomplete_rows)
        new_columns: dict[str, ColumnValues] = {}
        for (column_index, is_missing), column_predictions in zip(missing_masks.items(), predictions, strict=True):
            name = self.column_names[column_index]
            imputed_values = column_predictions[is_missing[incomplete_rows]]
            values = batch.get_numbers(name).copy()
            values[is_missing] = imputed_values.clip(self.minimums[column_index], self.maximums[column_index])
            new_columns[name] = values
            new_columns[get_missing_flag_column(name)] = is_missing.astype(np.float64)
        return batch.with_columns(new_columns)

    def _predict_columns(self, batch: Batch, column_indices: list[int], row_indices: Ints) -> Floats:
        """Compute the unclipped predictions, shape (len(column_indices), len(row_indices))."""
        centered = np.array([batch.get_numbers(name)[row_indices] for name in self.column_names]) - self.means[:, None]
        mean_imputed = np.where(np.isfinite(centered), centered, 0.0)
        predictions: Floats = (
            self.intercepts[column_indices, None]
            + self.slopes[column_indices] @ mean_imputed
            + self.indicator_slopes[column_indices] @ np.isnan(centered)
        )
        for name, training_levels in self.levels.items():
            categorical = batch.get_categorical(name)
            index_by_level = {level: index for index, level in enumerate(training_levels)}
            # Unseen levels and missing values (code -1) get the index -1, which selects an appended zero effect.
            index_by_code = np.array([*(index_by_level.get(level, -1) for level in categorical.levels), -1])
            padded_effects = np.column_stack([self.level_effects[name][column_indices], np.zeros(len(column_indices))])
            predictions += padded_effects[:, index_by_code[categorical.codes[row_indices]]]
        return predictions


def hash_label(label: str) -> str:
    """Return the MD5 digest of a label, which DuckDB and PostgreSQL can compute too."""
    return hashlib.md5(label.encode(), usedforsecurity=False).hexdigest()


def pool_levels(batch: Batch, pools: Mapping[str, LevelPool]) -> Batch:
    """Apply each of `pools` to the column of the same name."""
    if not pools:
        return batch
    return batch.with_columns({name: pool.apply(batch.get_categorical(name)) for name, pool in pools.items()})
