"""Predictions for rows in which one input is overridden, and sums of the changes in those predictions."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fitline.arrays import Floats
from fitline.data.batch import Batch, ColumnValues
from fitline.design.design_batch import encode_features
from fitline.design.design_matrix import DesignMatrix, build_dense_matrix, requires_extended_precision
from fitline.design.fitted_rows import FittedRows
from fitline.formula.expression import Node
from fitline.formula.operations import evaluate_node, get_override_column
from fitline.linalg.solution import LinearMap
from fitline.results.fitted_model import FittedModel

_RELATIVE_STEP = 1e-4  # of the finite differences


@dataclass(frozen=True)
class EffectSums:
    """Sums over the rows for one change of one input.

    Attributes:
        row_count: The number of rows, including frequency weights.
        effect: The change in the prediction, in the target's units.
        linear_effect: The change in the linear predictor, which is on the scale of the formula's left side.
        gradient: The gradient of `effect` in the model's orthonormal coordinates. Empty without a covariance.
        alias_changes: The change along each alias, shape (alias_count,).
        alias_tolerances: The largest `alias_changes` that count as zero, shape (alias_count,).
    """

    row_count: float
    effect: float
    linear_effect: float
    gradient: Floats
    alias_changes: Floats
    alias_tolerances: Floats

    def merge(self, other: "EffectSums") -> "EffectSums":
        """Return the sums over both sets of rows."""
        return EffectSums(
            self.row_count + other.row_count,
            self.effect + other.effect,
            self.linear_effect + other.linear_effect,
            self.gradient + other.gradient,
            self.alias_changes + other.alias_changes,
            self.alias_tolerances + other.alias_tolerances,
        )

    @property
    def is_estimable(self) -> bool:
        """Whether the effect is independent of the arbitrary coefficients of aliased columns."""
        return bool((np.abs(self.alias_changes) <= self.alias_tolerances).all())


class Scenario(NamedTuple):
    """The design matrix of the components that depend on the overridden input, and the linear predictor.

    If the target is not transformed, `linear_predictor` omits the other components, so only its differences are
    meaningful.
    """

    matrix: DesignMatrix
    linear_predictor: Floats


class Counterfactual:
    """A batch in which one input can be overridden. Only the components that depend on it are encoded again."""

    def __init__(
        self,
        fit: FittedModel,
        observed: FittedRows,
        node: Node,
        component_indices: tuple[int, ...],
        fixed_columns: Mapping[str, ColumnValues],
    ) -> None:
        """Prepare to override `node`. `fixed_columns` override the expressions that must not change with it."""
        self._fit = fit
        self._observed = observed
        self._node = node
        self._component_indices = component_indices
        self._batch = observed.batch.with_columns(fixed_columns)
        self._baseline_matrix = self._encode_components(self._batch)
        self._predictor_map = self._recenter_map(fit.solution.linear_predictor)
        basis = fit.solution.basis
        self._orthonormal_map = self._recenter_map(basis.orthonormal_map) if basis and fit.covariance else None
        self._alias_map = self._recenter_map(basis.alias_map) if basis and fit.solution.has_aliases else None
        # Without a target transform the other components cancel in a difference and would only add rounding error.
        self._other_contribution: Floats | float = 0.0
        if fit.design.formula.is_transformed:
            self._other_contribution = observed.fitted_values - self._compute_contribution(self._baseline_matrix)

    def _compute_contribution(self, matrix: DesignMatrix) -> Floats:
        """Compute the encoded components' part of the linear predictor, including the offset."""
        values: Floats = matrix.apply_map(self._predictor_map)[0]
        offset = matrix.design_batch.offset
        return values if offset is None else values + offset

    def _encode_components(self, batch: Batch) -> DesignMatrix:
        solution = self._fit.solution
        design_batch = encode_features(
            self._fit.design,
            batch,
            exact=requires_extended_precision(solution),
            component_indices=self._component_indices,
        )
        return DesignMatrix(design_batch, self._fit.design_spec, solution.linear_predictor.origin)

    def _recenter_map(self, linear_map: LinearMap) -> LinearMap:
        """Return an extended-precision map up to a constant. Any other map is returned unchanged.

        Its own constant is huge, and only the components that are not encoded would cancel it.
        """
        design_batch = self._baseline_matrix.design_batch
        if not linear_map.is_extended or not design_batch.row_count:
            return linear_map
        components = linear_map.components.copy()
        components[:, 0] = 0.0
        if len(self._component_indices) == 1:  # A single term component has no cancellation.
            return LinearMap(linear_map.origin, components[:1])
        first_row = build_dense_matrix(design_batch.take(np.zeros(1, dtype=np.intp)), self._fit.design_spec)
        return LinearMap(first_row[0, :, 0], components)

    def predict_at(self, values: ColumnValues) -> Scenario:
        """Evaluate the model with the input set to `values`, one for each row."""
        matrix = self._encode_components(self._batch.with_columns({get_override_column(self._node): values}))
        return Scenario(matrix, self._other_contribution + self._compute_contribution(matrix))

    def sum_slopes(self, values: Floats, training_range: tuple[float, float], counts: Floats) -> EffectSums:
        """Sum the derivatives at `values` by central differences, or one-sided ones at the edge of a domain."""
        minimum, maximum = training_range
        range_width = (maximum - minimum) or 1.0
        scale = np.where((values > 0) & (minimum > 0), np.minimum(range_width, values), range_width)
        step = np.maximum(_RELATIVE_STEP * scale, np.spacing(np.abs(values)))
        low = values - step
        high = values + step
        below = self.predict_at(low)
        above = self.predict_at(high)
        if not np.isfinite(below.linear_predictor + above.linear_predictor).all():
            low = np.where(np.isfinite(below.linear_predictor), low, values)
            high = np.where(np.isfinite(above.linear_predictor), high, values)
            below = self.predict_at(low)
            above = self.predict_at(high)
        return self.sum_differences(below, above, counts, counts / np.where(high > low, high - low, np.inf))

    def sum_differences(self, before: Scenario, after: Scenario, counts: Floats, weights: Floats) -> EffectSums:
        """Sum the weighted changes in the prediction.

        Args:
            before: The scenario that is subtracted.
            after: The other scenario. It may be undefined in rows of zero weight.
            counts: Each row's contribution to the denominator of the average, shape (row_count,).
            weights: The multiplier of each row's change, shape (row_count,).
        """
        if not np.isfinite(after.linear_predictor).all():
            overridden_values = after.matrix.design_batch.batch.get_numbers(get_override_column(self._node))
            after = self.predict_at(np.where(weights > 0, overridden_values, evaluate_node(self._node, self._batch)))
        transform = self._fit.design.formula.transform
        effect = weights @ (transform.inverse(after.linear_predictor) - transform.inverse(before.linear_predictor))
        linear_effect = weights @ (after.linear_predictor - before.linear_predictor)
        after_weights = weights * transform.inverse_derivative(after.linear_predictor)
        before_weights = weights * transform.inverse_derivative(before.linear_predictor)
        gradient = self._sum_gradients(before, after, before_weights, after_weights)

        alias_changes = np.empty(0)
        alias_tolerances = np.empty(0)
        basis = self._fit.solution.basis
        if self._alias_map is not None and basis:
            after_sum = after.matrix.compute_weighted_sum(self._alias_map, after_weights)
            before_sum = before.matrix.compute_weighted_sum(self._alias_map, after_weights)
            alias_changes = after_sum - before_sum
            alias_tolerances = basis.alias_tolerance * np.abs(after_weights).sum()
        return EffectSums(
            float(counts.sum()), float(effect), float(linear_effect), gradient, alias_changes, alias_tolerances
        )

    def _sum_gradients(
        self, before: Scenario, after: Scenario, before_weights: Floats, after_weights: Floats
    ) -> Floats:
        """Compute the effect's gradient. The weights include the derivative of the inverse target transform."""
        linear_map = self._orthonormal_map
        if linear_map is None:
            return np.empty(0)
        after_sum = after.matrix.compute_weighted_sum(linear_map, after_weights)
        before_sum = before.matrix.compute_weighted_sum(linear_map, before_weights)
        gradient: Floats = after_sum - before_sum
        if (after_weights != before_weights).any():
            # The components that do not depend on the input cancel only if the weights are equal.
            weight_changes = after_weights - before_weights
            gradient += self._sum_other_components(linear_map, weight_changes)
        return gradient

    def _sum_other_components(self, linear_map: LinearMap, weights: Floats) -> Floats:
        """Sum the orthonormal coordinates of the components that do not depend on the input."""
        return self._observed.sum_coordinates(weights) - self._baseline_matrix.compute_weighted_sum(linear_map, weights)

    @property
    def is_additive_factor(self) -> bool:
        """Whether a change of level adds the same amount to every row, or multiplies every row by the same amount."""
        design = self._fit.design
        components = [design.components[index] for index in self._component_indices]
        if len(components) != 1 or len(components[0].factors) != 1 or not components[0].categorical_factors:
            return False
        is_scale_free = not design.formula.is_transformed or design.formula.transform.is_log
        return is_scale_free and self._alias_map is None and not design.formula.offsets and self._batch.row_count > 0

    def sum_level_differences(
        self, reference: Scenario, levels: ColumnValues, level_count: int, counts: Floats
    ) -> Iterator[EffectSums]:
        """For an additive factor, yield `sum_differences` from the first of `levels` to each other one.

        Each level is evaluated in one row, so the time is linear in the rows plus the levels.
        """
        rows = self._batch.take_rows(np.zeros(level_count, dtype=np.intp))
        matrix = self._encode_components(rows.with_columns({get_override_column(self._node): levels}))
        contributions = self._compute_contribution(matrix)
        differences = contributions[1:] - contributions[0]
        transform = self._fit.design.formula.transform
        weights = counts * transform.inverse_derivative(reference.linear_predictor)
        total_weight = weights.sum()
        ratios = transform.inverse_derivative(differences)
        effects = total_weight * (np.expm1(differences) if transform.is_log else differences)
        gradients = np.empty((len(differences), 0))
        linear_map = self._orthonormal_map
        if linear_map is not None:
            coordinates = matrix.apply_map(linear_map).T
            gradients = (coordinates[1:] - coordinates[0]) * (total_weight * ratios)[:, None]
            if transform.is_log:
                reference_sum = reference.matrix.compute_weighted_sum(linear_map, weights)
                gradients += np.outer(ratios - 1, reference_sum + self._sum_other_components(linear_map, weights))
        row_count = float(counts.sum())
        no_aliases = np.empty(0)
        for effect, difference, gradient in zip(effects.tolist(), differences.tolist(), gradients, strict=True):
            yield EffectSums(row_count, effect, row_count * difference, gradient, no_aliases, no_aliases)
