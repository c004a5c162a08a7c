"""Per-row results of a fitted linear predictor for one batch: fitted values, residuals and leverage."""

from dataclasses import dataclass

import numpy as np

from fitline.arrays import Floats, Ints, Mask, divide_or_nan
from fitline.caching import cached_property
from fitline.data.aggregation import ColumnRequest
from fitline.data.batch import Batch
from fitline.design.accumulation import compute_column_rounding
from fitline.design.design_batch import DesignBatch, encode_features
from fitline.design.design_matrix import DesignMatrix, build_complete_case_matrix, requires_extended_precision
from fitline.design.design_spec import DesignSpec
from fitline.design.fixed_effects import sum_level_values
from fitline.design.random_rows import RandomRows
from fitline.formula.expression import Node
from fitline.formula.operations import evaluate_categorical, get_missing_flag_column, is_categorical
from fitline.linalg.solution import LinearMap, Solution

# A leverage above this is treated as 1: the fit interpolates the row regardless of its target.
UNIT_LEVERAGE_THRESHOLD = 1 - 1e-9
# With several large fixed effects the leverage is an approximation, which must not reach 1.
_MAX_APPROXIMATE_LEVERAGE = 0.95
_ROUNDING_SAFETY_FACTOR = 4


@dataclass(frozen=True)
class FittedRows:
    """A design matrix evaluated at a solution. With frequency counts, each value refers to one copy of the row."""

    design_matrix: DesignMatrix
    solution: Solution

    @staticmethod
    def from_complete_cases(batch: Batch, design_spec: DesignSpec, solution: Solution) -> "FittedRows":
        """Encode, with the target, the rows of a raw batch that are usable for fitting."""
        origin = solution.linear_predictor.origin
        exact = requires_extended_precision(solution)
        rows = FittedRows(build_complete_case_matrix(batch, design_spec, origin, exact), solution)
        fixed_effects = design_spec.fixed_effects
        if fixed_effects is None or fixed_effects.allows_unseen_levels or rows.has_estimable_effects.all():
            return rows
        # Drop the rows with non-estimable fixed effects, such as singleton groups.
        estimable_row_indices = rows.batch.row_indices[rows.has_estimable_effects]
        estimable_batch = batch.take_rows(np.searchsorted(batch.row_indices, estimable_row_indices))
        return FittedRows(build_complete_case_matrix(estimable_batch, design_spec, origin, exact), solution)

    @staticmethod
    def from_prepared_batch(prepared_batch: Batch, design_spec: DesignSpec, solution: Solution) -> "FittedRows":
        """Encode every row of a prepared batch, including rows with missing values, without the target."""
        design_batch = encode_features(design_spec.design, prepared_batch, exact=requires_extended_precision(solution))
        return FittedRows(DesignMatrix(design_batch, design_spec, solution.linear_predictor.origin), solution)

    def with_batch(self, prepared_batch: Batch) -> "FittedRows":
        """Evaluate another prepared batch at the same solution."""
        return FittedRows.from_prepared_batch(prepared_batch, self.design_spec, self.solution)

    @property
    def design_spec(self) -> DesignSpec:
        """The columns of the design matrix."""
        return self.design_matrix.design_spec

    @property
    def design_batch(self) -> DesignBatch:
        """The encoded rows."""
        return self.design_matrix.design_batch

    @property
    def batch(self) -> Batch:
        """The prepared input rows."""
        return self.design_matrix.design_batch.batch

    @cached_property
    def fixed_effect_codes(self) -> list[Ints]:
        """For each fixed effect, each row's level code, or −1 for a level not seen in training."""
        fixed_effects = self.design_spec.fixed_effects
        if fixed_effects is None:
            return []
        return fixed_effects.get_level_codes(self.batch, self.design_spec.design.schemas)

    @cached_property
    def has_estimable_effects(self) -> Mask:
        """Whether the sum of each row's fixed effects is estimable from the training data."""
        fixed_effects = self.design_spec.fixed_effects
        if fixed_effects is None:
            return np.ones(self.design_batch.row_count, dtype=bool)
        return fixed_effects.is_estimable(self.fixed_effect_codes)

    @cached_property
    def _level_effect_sums(self) -> Floats | None:
        """The fixed-effect part of each feature and of the target (last), shape (feature_count + 1, row_count)."""
        fixed_effects = self.design_spec.fixed_effects
        if fixed_effects is None:
            return None
        return sum_level_values([factor.level_effects for factor in fixed_effects.factors], self.fixed_effect_codes).T

    @cached_property
    def fixed_effect_leverage(self) -> Floats | float:
        """The fixed effects' contribution to the unweighted leverage. Exact for one factor and for balanced factors."""
        fixed_effects = self.design_spec.fixed_effects
        if fixed_effects is None:
            return 0.0
        return fixed_effects.compute_leverage(self.fixed_effect_codes)

    @cached_property
    def random_rows(self) -> list[RandomRows]:
        """The levels and random columns of the rows, for each grouping of a mixed model."""
        design = self.design_spec.design
        return [RandomRows.from_batch(design, factor, self.batch) for factor in self.design_spec.random_effects]

    def apply_map(self, linear_map: LinearMap) -> Floats:
        """Apply a linear map to the rows after removing their fixed effects. Shape (output_count, row_count)."""
        outputs = self.design_matrix.apply_map(linear_map)
        if self._level_effect_sums is not None:
            outputs -= linear_map.components[0, 1:].T @ self._level_effect_sums[:-1]
        return outputs

    @cached_property
    def unseen_level_masks(self) -> dict[Node, Mask]:
        """For each factor that has levels not seen in training, the mask of the affected rows."""
        return _find_unseen_levels(self.design_spec, self.batch)

    @cached_property
    def imputed_masks(self) -> dict[int, Mask]:
        """The mask of imputed rows, by the column's index in `Imputation.column_names`."""
        imputation = self.design_spec.design.imputation
        if imputation is None:
            return {}
        flag_columns = map(get_missing_flag_column, imputation.column_names)
        return {
            index: self.batch.get_numbers(name) > 0
            for index, name in enumerate(flag_columns)
            if name in self.batch.columns
        }

    @cached_property
    def alias_deviations(self) -> Floats:
        """Each row's deviation from the linear dependency of each aliased column, shape (alias_count, row_count).

        Deviations within the rounding error are set to zero.
        """
        basis = self.solution.basis
        design_batch = self.design_batch
        if basis is None or not self.solution.has_aliases:
            return np.empty((0, design_batch.row_count))
        deviations = self.apply_map(basis.alias_map)
        exceeds_rounding = np.abs(deviations) > basis.alias_tolerance[:, None]
        if exceeds_rounding.any() and design_batch.dense_keys:
            # A row with large values has a larger rounding error than the training rows had.
            column_indices = [self.design_spec.index_by_key[key] for key in design_batch.dense_keys]
            epsilons = compute_column_rounding(self.design_spec).epsilon[column_indices]
            unit_errors = np.abs(basis.alias_map.uncentered_matrix[column_indices]).T * epsilons
            magnitudes = np.abs(np.nan_to_num([column[0] for column in design_batch.dense_columns]))
            exceeds_rounding &= np.abs(deviations) > (_ROUNDING_SAFETY_FACTOR * unit_errors) @ magnitudes
        return np.where(exceeds_rounding, deviations, 0.0)

    @cached_property
    def centered_fitted_values(self) -> Floats:
        """The fitted values minus `solution.target_offset`. Residuals are computed from these to avoid cancellation."""
        values: Floats = self.apply_map(self.solution.linear_predictor)[0]
        if self._level_effect_sums is not None:
            values += self._level_effect_sums[-1]
        for random_rows in self.random_rows:
            values += random_rows.compute_effects()
        basis = self.solution.basis
        if basis is not None:
            deviating_rows = np.flatnonzero(self.alias_deviations.any(axis=0))
            if len(deviating_rows):
                with np.errstate(invalid="ignore"):  # an input may be infinite
                    values[deviating_rows] += basis.alias_effects @ self.alias_deviations[:, deviating_rows]
        return values if self.design_batch.offset is None else values + self.design_batch.offset

    @cached_property
    def fitted_values(self) -> Floats:
        """The fitted values on the scale of the transformed target. NaN for rows that cannot be predicted."""
        values = self.centered_fitted_values + self.solution.target_offset
        if self.design_spec.design.imputation is None:
            for is_unseen in self.unseen_level_masks.values():
                values[is_unseen] = np.nan
        if self.design_spec.fixed_effects:
            values[~self.has_estimable_effects] = np.nan
        is_finite = np.isfinite(values)
        return values if is_finite.all() else np.where(is_finite, values, np.nan)

    @property
    def predictions(self) -> Floats:
        """The fitted values on the original scale of the target. NaN where the inverse transform overflows."""
        formula = self.design_spec.design.formula
        values = formula.transform.inverse(self.fitted_values)
        return np.where(np.isinf(values), np.nan, values) if formula.is_transformed else values

    @cached_property
    def residuals(self) -> Floats:
        """The unweighted residuals: the target minus the fitted values."""
        target = self.design_batch.observed_target
        residuals: Floats = (target - self.solution.target_offset) - self.centered_fitted_values
        return residuals

    @cached_property
    def pearson_residuals(self) -> Floats:
        """The residuals times the square root of the precision weights, which have equal variance under the model."""
        weights = self.design_batch.weights
        return self.residuals if weights is None else self.residuals * np.sqrt(weights)

    @cached_property
    def orthonormal_coordinates(self) -> Floats:
        """The rows in the orthonormal basis of the solution, shape (rank, row_count)."""
        assert self.solution.basis is not None
        return self.apply_map(self.solution.basis.orthonormal_map)

    def sum_coordinates(self, weights: Floats) -> Floats:
        """Compute `orthonormal_coordinates`·`weights`, shape (rank,), without the coordinates of each row."""
        assert self.solution.basis is not None
        if self.design_spec.fixed_effects:
            return self.orthonormal_coordinates @ weights
        return self.design_matrix.compute_weighted_sum(self.solution.basis.orthonormal_map, weights)

    @cached_property
    def leverage(self) -> Floats:
        """The diagonal of the hat matrix, w·‖q‖² for weight w and orthonormal coordinates q. NaN without a basis."""
        if self.solution.basis is None:
            return np.full(self.design_batch.row_count, np.nan)
        squared_norms: Floats = np.einsum("ij,ij->j", self.orthonormal_coordinates, self.orthonormal_coordinates)
        squared_norms += self.fixed_effect_leverage
        weights = self.design_batch.weights
        leverage = squared_norms if weights is None else squared_norms * weights
        fixed_effects = self.design_spec.fixed_effects
        is_approximate = fixed_effects is not None and not fixed_effects.has_exact_leverage
        return leverage.clip(max=_MAX_APPROXIMATE_LEVERAGE) if is_approximate else leverage

    def compute_standardized_residuals(self, sigma: float) -> Floats:
        """Divide each residual by its standard error, given the residual standard deviation `sigma`.

        The result is NaN where the leverage is 1 or `sigma` is 0.
        """
        variance_ratios = np.where(self.leverage < UNIT_LEVERAGE_THRESHOLD, 1 - self.leverage, np.nan)
        standardized_residuals: Floats = self.pearson_residuals / ((sigma or np.nan) * np.sqrt(variance_ratios))
        return standardized_residuals

    def compute_cooks_distance(self, sigma: float) -> Floats:
        """Compute Cook's distance of each row, given the residual standard deviation `sigma`."""
        leverage_ratios = divide_or_nan(self.leverage, (1 - self.leverage) * self.solution.df_model)
        distances: Floats = self.compute_standardized_residuals(sigma) ** 2 * leverage_ratios
        return distances

    @property
    def total_leverage(self) -> Floats:
        """The leverage times the frequency count of each row."""
        return self.leverage if self.design_batch.counts is None else self.leverage * self.design_batch.counts


def _find_unseen_levels(design_spec: DesignSpec, prepared_batch: Batch) -> dict[Node, Mask]:
    masks = {}
    for node in filter(is_categorical, design_spec.design.variables):
        factor = evaluate_categorical(node, prepared_batch)
        training_levels = design_spec.get_level_counts(node)
        # The last entry is for the missing-value code −1.
        is_unseen_level = np.array([*(level not in training_levels for level in factor.levels), False])
        if is_unseen_level.any():
            is_unseen_row = is_unseen_level[factor.codes]
            if is_unseen_row.any():
                masks[node] = is_unseen_row
    return masks


def select_predictable_rows(batch: Batch, design_spec: DesignSpec, solution: Solution) -> Batch:
    """Drop the rows with an unseen level or a non-estimable prediction. A model with imputation keeps all rows."""
    design = design_spec.design
    fixed_effects = design_spec.fixed_effects
    if design.imputation or not (design_spec.level_counts or solution.has_aliases or fixed_effects):
        return batch
    prepared_batch = design.prepare_batch(batch)
    drop_masks = list(_find_unseen_levels(design_spec, prepared_batch).values())
    if fixed_effects:
        level_codes = fixed_effects.get_level_codes(prepared_batch, design.schemas)
        drop_masks.append(~fixed_effects.is_estimable(level_codes))
    if solution.basis and np.isnan(solution.basis.alias_effects).any():
        drop_masks.extend(FittedRows.from_prepared_batch(prepared_batch, design_spec, solution).alias_deviations != 0)
    return batch.take_rows(~np.any(drop_masks, axis=0)) if np.any(drop_masks) else batch


def studentize_residuals(standardized_residuals: Floats, df: float) -> Floats:
    """Convert standardized residuals to externally studentized residuals (R's `rstudent`).

    `df` is the residual degrees of freedom of the fit with all rows.
    """
    with np.errstate(all="ignore"):
        residuals: Floats = standardized_residuals * np.sqrt((df - 1) / (df - standardized_residuals**2).clip(0))
    return residuals


def build_fitted_rows_request(design_spec: DesignSpec) -> ColumnRequest:
    """Return the column request of a pass that holds the design matrix and its orthonormal coordinates."""
    return design_spec.design.build_column_request(elements_per_row=2 * len(design_spec.column_keys))
