"""What point prediction needs. It is the single input of the NumPy, SQL and JavaScript implementations."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from fitline.arrays import Floats
from fitline.caching import cached_property
from fitline.covariance.contrast import compute_standardized_aliases
from fitline.data.batch import Batch
from fitline.design.design import Design
from fitline.design.design_spec import DesignSpec
from fitline.design.fitted_rows import FittedRows
from fitline.estimators.base import TrainingSummary
from fitline.linalg.solution import LinearMap, Solution

_MIN_ALIAS_LOADING = 1e-13


@dataclass(frozen=True)
class AliasRule:
    """How an aliased column affects a row that violates the linear dependency that held in training.

    Attributes:
        dependency: The map, with one output, that is within `tolerance` of zero on every training row.
        tolerance: The largest departure that is rounding error.
        effect: The change of the linear predictor per unit of departure. NaN makes such a row non-estimable.
        level_offsets: For each fixed effect, what each level subtracts from the departure, shape (level_count,).
    """

    dependency: LinearMap
    tolerance: float
    effect: float
    level_offsets: tuple[Floats, ...]


@dataclass(frozen=True)
class FixedEffectLookup:
    """The levels of one fixed effect.

    Attributes:
        keys: The values that identify each level, one row per level.
        effects: What each level adds to the linear predictor, shape (level_count,).
        component_codes: Numbers whose sum over a row's levels is zero if training connects those levels.
    """

    keys: pl.DataFrame
    effects: Floats
    component_codes: Floats


@dataclass(frozen=True)
class Predictor:
    """The parameters of point prediction.

    The prediction is the inverse target transformation of the sum of `constant`, `linear_predictor`, the offsets, the
    fixed effects and the alias effects.

    Attributes:
        design_spec: The transformations, levels and columns of the design matrix.
        solution: The coefficients.
        training_summary: The training means and standard deviations, which set the scale of each column.
    """

    design_spec: DesignSpec
    solution: Solution
    training_summary: TrainingSummary

    @property
    def design(self) -> Design:
        """The terms and the preprocessing of the input columns."""
        return self.design_spec.design

    @property
    def linear_predictor(self) -> LinearMap:
        """The map from a row of the design matrix to the linear predictor minus `constant`."""
        return self.solution.linear_predictor

    @property
    def constant(self) -> float:
        """The shift of the target."""
        return self.solution.target_offset

    @cached_property
    def fixed_effects(self) -> tuple[FixedEffectLookup, ...]:
        """The lookup table of each fixed effect."""
        factors = self.design_spec.fixed_effects.factors if self.design_spec.fixed_effects else ()
        return tuple(
            FixedEffectLookup(factor.keys, factor.compute_effects(self.solution.coef), factor.component_codes)
            for factor in factors
        )

    @cached_property
    def alias_rules(self) -> tuple[AliasRule, ...]:
        """The rule for each aliased column whose departures change the prediction."""
        basis = self.solution.basis
        if basis is None or not self.solution.has_aliases:
            return ()
        factors = self.design_spec.fixed_effects.factors if self.design_spec.fixed_effects else ()
        alias_vectors = compute_standardized_aliases(self.training_summary, self.solution).alias_vectors
        is_involved = np.abs(alias_vectors) > _MIN_ALIAS_LOADING
        rules = []
        for index in np.flatnonzero(basis.alias_effects):
            components = basis.alias_map.components[:, :, index : index + 1].copy()
            components[:, 1:][:, ~is_involved[:, index]] = 0.0
            rule = AliasRule(
                dependency=LinearMap(basis.alias_map.origin, components),
                tolerance=float(basis.alias_tolerance[index]),
                effect=float(basis.alias_effects[index]),
                level_offsets=tuple(factor.level_effects[:, :-1] @ components[0, 1:, 0] for factor in factors),
            )
            rules.append(rule)
        return tuple(rules)

    def evaluate(self, batch: Batch) -> FittedRows:
        """Evaluate every row of a batch with NumPy."""
        return FittedRows.from_prepared_batch(self.design.prepare_batch(batch), self.design_spec, self.solution)
