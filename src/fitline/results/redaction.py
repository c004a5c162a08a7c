"""Removal of what would let a reader of a model file or report reconstruct a training row.

The Gram matrix G = XᵀWX can be recovered from the covariance. If the design isolates row x, so that X·c is its
indicator, then G·c is proportional to x. Such a row is fitted exactly whatever its other features are, so replacing
those by the other rows' means changes no other estimate, standard error or interval.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fitline.arrays import Floats, Mask, compute_norms
from fitline.covariance.matrix import CoefficientDf, Covariance
from fitline.data.level_normalization import normalize_label
from fitline.design.random_effects import RandomFactor
from fitline.estimators.base import EstimatorResult, TrainingSummary
from fitline.linalg import extended
from fitline.linalg.solution import LinearMap, Solution
from fitline.results.fitted_model import FittedModel

_SUPPORT_TOLERANCE = 1e-7  # of a column's contribution to an indicator, relative to the largest
_DUPLICATE_COSINE = 1 - 1e-6
_MAX_SINGLETON_COUNT = 1.5  # for counts that are reconstructed from floating-point moments


def redact_model(fit: FittedModel) -> FittedModel:
    """Return the model without the labels of pooled one-row levels, and without the features of isolated rows."""
    fit = _redact_singleton_groups(_redact_pooled_labels(fit))
    indicators = list(_iter_singleton_indicators(fit))
    if not indicators:
        return fit
    if fit.solution.basis is not None:
        return _redact_basis(fit, np.column_stack(indicators))
    if fit.result.correlation_factor is not None:
        return replace(fit, result=_redact_correlations(fit.result, np.column_stack(indicators)))
    return fit


def _redact_singleton_groups(fit: FittedModel) -> FittedModel:
    """Give a random effect's level with one row the uncertainty of an unseen level, since its own shows the row."""
    factors = []
    for factor in fit.design_spec.random_effects:
        is_singleton = factor.row_counts < _MAX_SINGLETON_COUNT
        mode_covariances = np.where(is_singleton, factor.covariance[:, :, None], factor.mode_covariances)

        sensitivities = np.where(is_singleton, 0.0, factor.sensitivities)
        factors.append(replace(factor, mode_covariances=mode_covariances, sensitivities=sensitivities))
    return _replace_random_effects(fit, factors)


def _replace_random_effects(fit: FittedModel, factors: list[RandomFactor]) -> FittedModel:
    if not factors:
        return fit
    return replace(fit, result=replace(fit.result, design_spec=replace(fit.design_spec, random_effects=tuple(factors))))


def _redact_pooled_labels(fit: FittedModel) -> FittedModel:
    design = fit.design
    pools = dict(design.level_pools)
    canonical_labels = dict(design.canonical_labels)
    for name, pool in design.level_pools.items():
        pools[name] = pool.hash_singleton_levels()
        if name in canonical_labels:
            hidden_keys = set(map(normalize_label, pool.singleton_levels))
            labels = canonical_labels[name].items()
            canonical_labels[name] = {key: label for key, label in labels if key not in hidden_keys}
    return fit.with_design(level_pools=pools, canonical_labels=canonical_labels)


def _iter_singleton_indicators(fit: FittedModel) -> Iterator[Floats]:
    """Yield each c, shape (column_count,), for which X·c is 1 in one training row and 0 in the others."""
    design_spec = fit.design_spec
    summary = fit.training_summary
    if not summary.row_count:
        return
    column_count = len(design_spec.column_keys)
    for component_index, component in enumerate(fit.design.components):
        columns = {
            key[1]: index for index, key in enumerate(design_spec.column_keys) if index and key[0] == component_index
        }
        if len(component.factors) == 1 and component.categorical_factors:
            for level, row_count in design_spec.get_level_counts(component.factors[0]).items():
                if row_count == 1 and (level,) in columns:
                    yield np.eye(1, column_count, columns[(level,)])[0]
                elif row_count == 1:  # the reference level
                    yield np.eye(1, column_count)[0] - np.isin(np.arange(column_count), list(columns.values()))
            continue
        name = component.factors[0].name if len(component.factors) == 1 else ""
        minimum, maximum = summary.row_summary.ranges.get(name, (0.0, 1.0))
        for index in columns.values():
            isolated_value = _find_isolated_value(summary, index - 1, minimum, maximum)
            if isolated_value is not None:
                common_value = minimum + maximum - isolated_value
                indicator = np.eye(1, column_count, index)[0] - common_value * np.eye(1, column_count)[0]
                yield indicator / (isolated_value - common_value)


def _find_isolated_value(summary: TrainingSummary, feature_index: int, minimum: float, maximum: float) -> float | None:
    """Return the value that a single row has, if a column has only the values `minimum` and `maximum`."""
    if not summary.standard_deviations[feature_index] > 0 or not maximum > minimum:
        return None
    fraction = compute_upper_fraction(
        summary.means[feature_index], summary.standard_deviations[feature_index], minimum, maximum
    )
    if summary.row_count * min(fraction, 1 - fraction) < _MAX_SINGLETON_COUNT:
        return maximum if fraction < 0.5 else minimum
    return None


def compute_upper_fraction(mean: float, standard_deviation: float, minimum: float, maximum: float) -> float:
    """Return the fraction of a two-valued column that equals `maximum`, or NaN if the column has other values."""
    value_range = maximum - minimum
    fraction = (mean - minimum) / value_range
    # For a given mean and range, only a two-valued column attains the Bernoulli standard deviation.
    bernoulli_deviation = math.sqrt(max(0.0, fraction * (1 - fraction)))
    has_two_values = math.isclose(standard_deviation / value_range, bernoulli_deviation, rel_tol=1e-6)
    return fraction if has_two_values else math.nan


def _compute_row_shifts(
    gram_factor: Floats, indicators: Floats, is_hidden: Mask, summary: TrainingSummary
) -> tuple[Floats, Floats, TrainingSummary]:
    """Move the isolated rows to the other rows' means in the columns `is_hidden`.

    Args:
        gram_factor: R with RᵀR = XᵀWX.

    Returns:
        The distinct indicators; each row minus its replacement, shape (indicator_count, column_count); and the
        training summary after the replacement.
    """
    directions = gram_factor @ indicators
    directions = directions / compute_norms(directions, axis=0)
    is_duplicate = np.triu(directions.T @ directions > _DUPLICATE_COSINE, 1).any(axis=0)
    indicators = indicators[:, ~is_duplicate]

    weighted_rows = (gram_factor @ indicators).T @ gram_factor
    weight_fractions = weighted_rows[:, 0] / summary.total_weight
    rows = weighted_rows / weighted_rows[:, :1]
    means = np.r_[1.0, summary.means[:-1]]
    other_fraction = 1 - weight_fractions.sum()
    other_means = (means - weight_fractions @ rows) / other_fraction if other_fraction > _SUPPORT_TOLERANCE else means
    shifts = (rows - other_means) * is_hidden

    mean_shift = weight_fractions @ shifts
    variance_change = weight_fractions @ ((rows - shifts - means) ** 2 - (rows - means) ** 2) - mean_shift**2
    variances = summary.standard_deviations**2 + np.r_[variance_change[1:], 0.0]
    new_means = summary.means - np.r_[mean_shift[1:], 0.0]
    return indicators, shifts, replace(summary, means=new_means, standard_deviations=np.sqrt(variances.clip(0)))


def _find_unused_columns(gram_factor: Floats, indicators: Floats) -> Mask:
    """Return which columns, other than the constant, contribute to no indicator."""
    contributions = np.abs(indicators) * compute_norms(gram_factor, axis=0)[:, None]
    is_unused: Mask = (contributions <= _SUPPORT_TOLERANCE * contributions.max(axis=0)).all(axis=1)
    is_unused[0] = False
    return is_unused


def _redact_basis(fit: FittedModel, indicators: Floats) -> FittedModel:
    solution = fit.solution
    basis = solution.basis
    assert basis is not None
    gram_factor = solution.compute_gram_factor(center=False)
    indicators = basis.orthonormal_map.uncentered_matrix @ (gram_factor @ indicators)  # in the estimated columns
    # A column in a linear dependency keeps its value, on which the estimability of predictions depends.
    is_hidden = _find_unused_columns(gram_factor, np.c_[indicators, basis.alias_map.uncentered_matrix])
    # Without an intercept or with absorbed effects, the constant is not a column of the factor.
    gram_factor[:, 0] += 0.0 if solution.is_estimated[0] else _sum_unit_directions(gram_factor, indicators)
    indicators, shifts, summary = _compute_row_shifts(gram_factor, indicators, is_hidden, fit.training_summary)
    if not solution.is_estimated[0]:
        indicators[0] = 0.0

    origin = np.where(is_hidden, np.r_[0.0, summary.means[:-1]], basis.orthonormal_map.origin)
    axes = _move_origin(basis.orthonormal_map, origin)
    centered_indicators = indicators.copy()
    centered_indicators[0] += origin @ indicators
    axes = axes.add_matrix(centered_indicators @ (shifts @ axes.components[0]))

    # The original triangular form would determine the shifts, so the coordinates are rotated to a new one.
    from scipy.linalg import rq

    _, rotation = rq(axes.components[0][solution.is_estimated])
    rotated_components = extended.multiply_transposed(axes.components, rotation[None])[: len(axes.components)]
    basis = replace(
        basis, orthonormal_map=LinearMap(origin, rotated_components), alias_map=_move_origin(basis.alias_map, origin)
    )
    solution = replace(_move_predictor_origin(solution, summary, is_hidden), basis=basis)
    rotated_factors = [
        replace(factor, sensitivities=rotation @ factor.sensitivities) for factor in fit.design_spec.random_effects
    ]
    fit = _replace_random_effects(fit, rotated_factors)
    covariance = fit.covariance
    if covariance:
        coefficient_directions = basis.orthonormal_map.uncentered_matrix[solution.is_estimated]
        covariance = _redact_covariance(covariance, gram_factor @ indicators, rotation, coefficient_directions)
    return replace(fit, result=replace(fit.result, solution=solution, training_summary=summary), covariance=covariance)


def _sum_unit_directions(gram_factor: Floats, indicators: Floats) -> Floats:
    """Return coordinates whose product with each isolated row's is that row's weight, as for the constant column."""
    directions = gram_factor @ indicators
    coordinates: Floats = np.linalg.lstsq(directions.T, np.square(directions).sum(axis=0), rcond=None)[0]
    return coordinates


def _redact_covariance(
    covariance: Covariance, isolated_directions: Floats, rotation: Floats, coefficient_directions: Floats
) -> Covariance:
    directions = isolated_directions / compute_norms(isolated_directions, axis=0)
    if covariance.unidentified_directions is not None:
        directions = np.c_[directions, covariance.unidentified_directions]
    unscaled = None if covariance.unscaled is None else rotation @ covariance.unscaled @ rotation.T
    if covariance.gradients is not None:
        covariance = replace(covariance, gradients=rotation @ covariance.gradients @ rotation.T)
    coefficient_df = covariance.coefficient_df
    if coefficient_df:
        coefficient_df = CoefficientDf.from_directions(coefficient_directions, coefficient_df.values)
    return replace(
        covariance, unscaled=unscaled, unidentified_directions=rotation @ directions, coefficient_df=coefficient_df
    )


def _redact_correlations(result: EstimatorResult, indicators: Floats) -> EstimatorResult:
    """Redact a penalized fit, which stores the factor of a correlation matrix in place of a basis."""
    assert result.correlation_factor is not None
    summary = result.training_summary
    centered_factor = result.correlation_factor * summary.standard_deviations[:-1]
    factor = np.vstack([np.r_[1.0, summary.means[:-1]], np.pad(centered_factor, ((0, 0), (1, 0)))])
    gram_factor = factor * math.sqrt(summary.total_weight)
    is_hidden = _find_unused_columns(gram_factor, indicators)
    indicators, shifts, summary = _compute_row_shifts(gram_factor, indicators, is_hidden, summary)
    factor -= factor @ indicators @ shifts
    centered_factor = np.linalg.qr(factor[1:, 1:]).R
    deviations = summary.standard_deviations[:-1]
    return replace(
        result,
        solution=_move_predictor_origin(result.solution, summary, is_hidden),
        training_summary=summary,
        correlation_factor=centered_factor / np.where(deviations > 0, deviations, np.inf),
    )


def _move_predictor_origin(solution: Solution, summary: TrainingSummary, is_hidden: Mask) -> Solution:
    origin = np.where(is_hidden, np.r_[0.0, summary.means[:-1]], solution.linear_predictor.origin)
    predictor = _move_origin(solution.linear_predictor, origin)
    if predictor.is_extended:
        return replace(solution, linear_predictor=predictor)
    target_offset = solution.target_offset + float(predictor.components[0, 0, 0])
    predictor.components[0, 0, 0] = 0.0
    return replace(solution, linear_predictor=predictor, target_offset=target_offset)


def _move_origin(linear_map: LinearMap, origin: Floats) -> LinearMap:
    """Return the same map with another origin, because an origin at the means would reveal the replaced rows."""
    if not linear_map.components.size:
        return LinearMap(origin, linear_map.components)
    difference = extended.sum_terms([origin[None], -linear_map.origin[None]])
    constant_change = extended.multiply_transposed(difference, linear_map.components.swapaxes(1, 2))
    increments = np.pad(constant_change, ((0, 0), (0, len(origin) - 1), (0, 0)))
    components = extended.sum_terms([*linear_map.components, *increments])
    return LinearMap(origin, components if linear_map.is_extended else components[:1])
