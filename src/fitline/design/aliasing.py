"""Predictions for non-estimable rows, such as an empty cell of a factorial design, that do not depend on level names.

With aliased columns, many coefficient vectors give the same fitted values. This module selects the one with the
smallest effects, and penalizes interactions most, so that an empty cell gets its additive prediction (Yates, 1933).
Effects are measured by their ANOVA decomposition, which is invariant to the choice of reference levels.
"""

from dataclasses import replace
from itertools import combinations, product

import numpy as np

from fitline.arrays import Floats, compute_norms
from fitline.design.design_spec import DesignSpec
from fitline.formula.expression import Node
from fitline.linalg.solution import Solution

_WEIGHT_PER_INTERACTION_ORDER = 300.0  # each additional factor in an effect multiplies its weight by this


def resolve_alias_effects(encoding: DesignSpec, solution: Solution, column_deviations: Floats) -> Solution:
    """Return `solution` with the alias effects that it uses to predict non-estimable rows.

    The effects z minimize ||A (b + N z)|| by least squares, where b holds the coefficients, the columns of N span
    the null space of the design matrix, and A maps coefficients to weighted ANOVA effects.

    Args:
        column_deviations: Standard deviations of the design matrix columns after the intercept.
    """
    if solution.basis is None or not solution.has_aliases:
        return solution
    coefficient_vectors = np.column_stack([solution.coef, solution.basis.alias_map.uncentered_matrix])
    anova_effects = _compute_weighted_anova_effects(encoding, coefficient_vectors, np.r_[0.0, column_deviations])
    fitted_effects = anova_effects[:, 0]
    null_space_effects = anova_effects[:, 1:]
    effect_norms = compute_norms(null_space_effects, axis=0)
    scales = np.where(effect_norms > 0, effect_norms, 1.0)
    alias_effects = np.linalg.lstsq(null_space_effects / scales, -fitted_effects)[0] / scales
    return replace(solution, basis=replace(solution.basis, alias_effects=alias_effects))


def _compute_weighted_anova_effects(
    encoding: DesignSpec, coefficient_vectors: Floats, column_deviations: Floats
) -> Floats:
    """Decompose each coefficient vector into weighted main effects and interactions.

    Args:
        coefficient_vectors: Shape (parameter_count, vector_count).
        column_deviations: Standard deviations of the design matrix columns, shape (parameter_count,).

    Returns:
        The stacked effects, shape (effect_count, vector_count).
    """
    # An effect is identified by its numeric factors and its categorical factors.
    effects: dict[tuple[frozenset[Node], tuple[Node, ...]], Floats] = {}
    numeric_scales: dict[frozenset[Node], float] = {}
    for component_index, component in enumerate(encoding.design.components):
        numeric_factors = frozenset(component.numeric_factors)
        categorical_factors = sorted(component.categorical_factors)
        if not categorical_factors:
            numeric_scales[numeric_factors] = float(column_deviations[encoding.index_by_key[component_index, ()]])
        cell_coefficients = _build_cell_coefficients(encoding, component_index, coefficient_vectors)
        source_axes = [component.categorical_factors.index(factor) for factor in categorical_factors]
        cell_coefficients = np.moveaxis(cell_coefficients, source_axes, range(len(categorical_factors)))
        min_subset_size = 0 if numeric_factors else 1  # the grand mean is not penalized
        for subset_size in range(min_subset_size, len(categorical_factors) + 1):
            for subset in combinations(categorical_factors, subset_size):
                effect = _compute_anova_effect(encoding, cell_coefficients, categorical_factors, subset)
                effects[numeric_factors, subset] = effects.get((numeric_factors, subset), 0.0) + effect

    vector_count = coefficient_vectors.shape[1]
    weighted_effects = [np.empty((0, vector_count))]
    for (numeric_factors, subset), effect in effects.items():
        scale = numeric_scales.get(numeric_factors) or 1.0
        weight = _WEIGHT_PER_INTERACTION_ORDER ** (len(numeric_factors) + len(subset))
        weighted_effects.append(effect.reshape(-1, vector_count) * scale * weight)
    return np.vstack(weighted_effects)


def _build_cell_coefficients(encoding: DesignSpec, component_index: int, coefficient_vectors: Floats) -> Floats:
    """Arrange one term component's coefficients by cell, with zero for a cell that has no design matrix column.

    Returns:
        Shape (*level_counts, vector_count), with one axis for each categorical factor of the component.
    """
    factor_levels = [
        encoding.get_level_counts(factor) for factor in encoding.design.components[component_index].categorical_factors
    ]
    column_indices = np.array(
        [encoding.index_by_key.get((component_index, cell), -1) for cell in product(*factor_levels)]
    )
    has_column = column_indices >= 0
    cell_coefficients: Floats = np.where(has_column[:, None], coefficient_vectors[column_indices], 0.0)
    return cell_coefficients.reshape(*map(len, factor_levels), -1)


def _compute_anova_effect(
    encoding: DesignSpec, cell_coefficients: Floats, factors: list[Node], subset: tuple[Node, ...]
) -> Floats:
    """Center `cell_coefficients` along the factors in `subset`, and average them over the other `factors`.

    Each level is weighted by its fraction of the rows. `cell_coefficients` has one axis for each of `factors`, and a
    last axis for the coefficient vectors. The averaged axes are removed.
    """
    effect = cell_coefficients
    for axis, factor in reversed(list(enumerate(factors))):
        level_row_counts = np.array(list(encoding.get_level_counts(factor).values()), dtype=np.float64)
        trailing_shape = (1,) * (effect.ndim - axis - 1)
        level_fractions = (level_row_counts / level_row_counts.sum()).reshape(-1, *trailing_shape)
        mean = (effect * level_fractions).sum(axis=axis, keepdims=True)
        effect = (effect - mean) * np.sqrt(level_fractions) if factor in subset else mean.squeeze(axis)
    return effect
