"""The default cluster covariance: the sandwich where it is valid, and its bias-reduced form otherwise."""

from dataclasses import replace

import numpy as np

from fitline.arrays import Floats, compute_norms, divide_or_nan
from fitline.covariance.bias_reduction import BiasReduction, reduce_bias
from fitline.covariance.cluster_meat import ClusterMeat, set_classical_intercept_variance
from fitline.covariance.cluster_scores import compute_cluster_statistics
from fitline.covariance.contrast import get_coefficient_directions
from fitline.covariance.matrix import CoefficientDf, Covariance
from fitline.data.table import Table
from fitline.estimators.capabilities import EstimatingEquations

# The sandwich is kept if there are this many clusters and every coefficient has this many degrees of freedom.
_MIN_SANDWICH_CLUSTER_COUNT = 40
_MIN_SANDWICH_DF = 14

# With this many clusters, a pass is saved if no coefficient's variance comes from few clusters or is too small.
_MIN_SCREENED_CLUSTER_COUNT = 500
_MIN_EFFECTIVE_CLUSTER_COUNT = 40
_MIN_VARIANCE_RATIO = 0.3  # to the variance under independent errors

_MAX_GRAM_ELEMENT_COUNT = 30_000_000
_MAX_OPERATION_COUNT = 2e10


def correct_small_sample_bias(
    table: Table, equations: EstimatingEquations, sandwich: ClusterMeat, columns: tuple[str, ...], row_count: float
) -> Covariance | None:
    """Return the bias-reduced meat, or None if every clustering is large and balanced enough for the sandwich."""
    directions = _get_unit_directions(equations)
    is_identified = np.isfinite(sandwich.covariance.compute_standard_errors(directions))
    if equations.design_spec.fixed_effects:
        is_identified[0] = False  # the absorbed intercept
    reductions = {}
    for index, column in enumerate(columns):
        cluster_count = sandwich.cluster_counts[index]
        coordinate_count = len(directions)
        is_affordable = (
            cluster_count * coordinate_count**2 <= _MAX_GRAM_ELEMENT_COUNT
            and cluster_count * coordinate_count**3 <= _MAX_OPERATION_COUNT
        )
        if not is_affordable or _has_diffuse_scores(sandwich.score_sums[index], directions[is_identified], equations):
            continue
        statistics = compute_cluster_statistics(table, replace(equations, bread=None), column, row_count)
        reduction = reduce_bias(statistics, directions, has_crossed_effects=sandwich.crossed_df > 0)
        min_df = reduction.coefficient_df[is_identified].min(initial=np.inf)
        has_new_null = (compute_norms(directions[is_identified] @ reduction.unidentified_directions) > 0.5).any()
        if cluster_count < _MIN_SANDWICH_CLUSTER_COUNT or min_df < _MIN_SANDWICH_DF or has_new_null:
            reductions[index] = reduction
    if not reductions or not is_identified.any():
        return None
    covariance = _combine_reductions(sandwich, reductions, row_count)
    if equations.design_spec.fixed_effects and covariance.unscaled is not None:
        set_classical_intercept_variance(covariance.unscaled)
    coefficient_df = np.min([reduction.coefficient_df for reduction in reductions.values()], axis=0)
    coefficient_df = coefficient_df.clip(max=sandwich.covariance.df)
    is_identified &= np.isfinite(covariance.compute_standard_errors(directions))
    min_df = float(coefficient_df[is_identified].min(initial=sandwich.covariance.df))
    return replace(covariance, df=min_df, coefficient_df=CoefficientDf.from_directions(directions, coefficient_df))


def _get_unit_directions(equations: EstimatingEquations) -> Floats:
    """Return a direction for each estimated coefficient. An auxiliary regression has only its own coordinates."""
    directions = get_coefficient_directions(equations.solution)[equations.solution.is_estimated]
    if len(directions) != directions.shape[1]:
        return np.eye(directions.shape[1])
    unit_directions: Floats = directions / compute_norms(directions)[:, None]
    return unit_directions


def _has_diffuse_scores(score_sums: object, directions: Floats, equations: EstimatingEquations) -> bool:
    """Return whether many clusters contribute to the variance of every coefficient."""
    if not isinstance(score_sums, np.ndarray) or len(score_sums) < _MIN_SCREENED_CLUSTER_COUNT:
        return False
    squares = np.square(score_sums @ directions.T)
    variances = squares.sum(axis=0)
    effective_counts = divide_or_nan(variances**2, np.einsum("ij,ij->j", squares, squares))
    reference_variance = 1.0 if equations.bread is None else np.median(variances)
    is_diffuse = (effective_counts >= _MIN_EFFECTIVE_CLUSTER_COUNT) & (
        variances >= _MIN_VARIANCE_RATIO * reference_variance
    )
    return bool(is_diffuse.all())


def _combine_reductions(sandwich: ClusterMeat, reductions: dict[int, BiasReduction], row_count: float) -> Covariance:
    """Replace a one-way meat by its CR2 form, or add to a multiway meat the increase from CR2 in each dimension."""
    covariance = sandwich.covariance
    assert covariance.unscaled is not None
    # The leverages omit the fixed effects that cross the clusters, so those count as degrees of freedom.
    crossed_factor = row_count / (row_count - sandwich.crossed_df)
    if len(sandwich.cluster_counts) == 1:
        meat = reductions[0].meat * crossed_factor
    else:
        meat = covariance.unscaled.copy()
        for index, reduction in reductions.items():
            eigenvalues, eigenvectors = np.linalg.eigh(reduction.meat - sandwich.one_way_meats[index])
            meat += (eigenvectors * eigenvalues.clip(0)) @ eigenvectors.T
    direction_blocks = [reduction.unidentified_directions for reduction in reductions.values()]
    if covariance.unidentified_directions is not None:
        direction_blocks.append(covariance.unidentified_directions)
    directions = np.hstack(direction_blocks)
    return replace(covariance, unscaled=meat, unidentified_directions=directions if directions.size else None)
