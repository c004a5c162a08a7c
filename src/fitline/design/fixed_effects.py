"""Absorbed fixed effects: the effect of each level on each design matrix column and on the target.

Subtracting these effects from a row is the within transformation. By the Frisch-Waugh theorem, a regression on the
transformed rows gives the same coefficients as a regression with a dummy column for every level.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from fitline.arrays import Floats, Ints, Mask
from fitline.data.batch import Batch
from fitline.data.groups import find_key_indices
from fitline.data.schema import ColumnSchema

CONNECTIVITY_TOLERANCE = 1e-7  # on the absolute sum of a row's `component_codes`


@dataclass(frozen=True)
class FixedEffect:
    """One absorbed factor. Every attribute has one entry per level along its first axis.

    Attributes:
        keys: The values of the factor's columns that identify each level.
        level_weights: The total weight of each level's training rows.
        level_effects: The effect on each feature and on the target (last), shape (level_count, feature_count + 1).
        component_codes: Numbers whose sum over a row's levels is zero if those levels are in one connected component
            of the training data.
        leverage_coordinates: With several factors, vectors whose sum over a row's levels has the squared norm that the
            other factors add to the leverage of the largest one. None if there are too many levels.
    """

    keys: pl.DataFrame
    row_counts: Floats
    level_weights: Floats
    level_effects: Floats
    component_codes: Floats
    leverage_coordinates: Floats | None = None

    @property
    def name(self) -> str:
        """The factor's name in formula syntax."""
        return ":".join(self.keys.columns)

    def compute_effects(self, coefficients: Floats) -> Floats:
        """Compute each level's contribution to the fitted value. `coefficients` starts with the intercept."""
        effects: Floats = self.level_effects[:, -1] - self.level_effects[:, :-1] @ coefficients[1:]
        return effects


@dataclass(frozen=True)
class FixedEffects:
    """The absorbed factors of a model.

    Attributes:
        df: The degrees of freedom that the factors use, excluding the intercept.
        within_norm: The norm of the target after the within transformation.
        allows_unseen_levels: Whether a level not seen in training has an effect of zero.
        training_codes: For each factor, the level code of every row of the training table. Set only during fitting.
    """

    factors: tuple[FixedEffect, ...]
    df: int
    within_norm: float
    singleton_count: int
    has_converged: bool
    allows_unseen_levels: bool = False
    training_codes: tuple[Ints, ...] | None = None

    def get_level_codes(self, batch: Batch, schemas: Mapping[str, ColumnSchema]) -> list[Ints]:
        """Return, for each factor, the level code of each row of a prepared batch, or −1 for an unseen level."""
        if self.training_codes is not None:
            return [take_batch_rows(codes, batch) for codes in self.training_codes]
        return [find_key_indices(factor.keys, batch, schemas) for factor in self.factors]

    @property
    def has_exact_leverage(self) -> bool:
        """Whether `compute_leverage` is exact. Otherwise it treats the factors as orthogonal."""
        return len(self.factors) == 1 or self.factors[0].leverage_coordinates is not None

    def list_level_leverages(self) -> list[Floats]:
        """List, for each factor, the part of the leverage that depends on its level alone, per unit weight."""
        leverages = [1 / factor.level_weights - 1 / factor.level_weights.sum() for factor in self.factors]
        if not self.has_exact_leverage:
            return leverages
        largest_index = int(np.argmax([len(values) for values in leverages]))
        return [values * (index == largest_index) for index, values in enumerate(leverages)]

    def compute_leverage(self, level_codes: Sequence[Ints]) -> Floats:
        """Compute the leverage, per unit weight, that the fixed effects add to that of the intercept."""
        leverage = sum_level_values(self.list_level_leverages(), level_codes)
        tables = [factor.leverage_coordinates for factor in self.factors if factor.leverage_coordinates is not None]
        if tables:
            coordinates = sum_level_values(tables, level_codes)
            leverage += np.einsum("ij,ij->i", coordinates, coordinates)
        return leverage

    def is_estimable(self, level_codes: Sequence[Ints]) -> Mask:
        """Return whether each row's levels were all seen in training and are in one connected component."""
        is_estimable: Mask = np.minimum.reduce(level_codes) >= 0
        if self.training_codes is None and len(level_codes) > 1:
            code_sums = sum_level_values([factor.component_codes for factor in self.factors], level_codes)
            is_estimable &= np.abs(code_sums) < CONNECTIVITY_TOLERANCE
        return is_estimable


def take_batch_rows(values: Any, batch: Batch) -> Any:
    """Select a batch's rows from an array that has one entry for each row of the table."""
    if batch.selected_indices is None:
        return values[batch.start : batch.start + batch.row_count]
    return values[batch.selected_indices]


def sum_level_values(level_values: Sequence[Floats], level_codes: Sequence[Ints]) -> Floats:
    """Sum, over the factors, the value of each row's level. A code of −1 contributes zero.

    Args:
        level_values: For each factor, an array of shape (level_count, ...).
        level_codes: For each factor, an array of shape (row_count,).

    Returns:
        Shape (row_count, ...).
    """
    total = None
    for values, codes in zip(level_values, level_codes, strict=True):
        row_values = values.take(codes, axis=0)
        if codes.min(initial=0) < 0:
            row_values[codes < 0] = 0.0
        total = row_values if total is None else np.add(total, row_values, out=total)
    assert total is not None
    return total
