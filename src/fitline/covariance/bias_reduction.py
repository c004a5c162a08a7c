"""The bias-reduced cluster covariance (CR2) and its degrees of freedom, after Bell and McCaffrey (2002).

H is a cluster's Gram matrix in the orthonormal coordinates, so its eigenvalues are the cluster's leverages.
"""

from dataclasses import dataclass

import numpy as np

from fitline.arrays import Floats, Mask, divide_or_nan
from fitline.covariance.cluster_scores import ClusterStatistics
from fitline.covariance.cluster_structure import ZERO_EIGENVALUE_TOLERANCE

# With fixed effects that cross the clusters, a direction that only one cluster identifies has a leverage of about
# 1 minus that cluster's share of the rows.
_CROSSED_SHARE_FACTOR = 1.5
_MIN_CROSSED_LEVERAGE = 0.75
_MIN_ZERO_SCORE_LEVERAGE = 0.3
_ZERO_SCORE_TOLERANCE = 1e-8


@dataclass(frozen=True)
class BiasReduction:
    """The CR2 estimate for one clustering.

    Attributes:
        meat: The sum of the outer products of the scores (I − H)^(−1/2)·s.
        coefficient_df: The Satterthwaite degrees of freedom of each coefficient, shape (coefficient_count,).
        unidentified_directions: Unit vectors that a single cluster determines, shape (coordinate_count, count).
    """

    meat: Floats
    coefficient_df: Floats
    unidentified_directions: Floats


def reduce_bias(statistics: ClusterStatistics, directions: Floats, *, has_crossed_effects: bool) -> BiasReduction:
    """Compute CR2 from each cluster's score and Gram matrix. `directions` has one row for each coefficient."""
    leverages, eigenvectors = np.linalg.eigh(statistics.grams)
    score_components = np.vecmat(statistics.scores, eigenvectors)
    is_null = leverages > 1 - ZERO_EIGENVALUE_TOLERANCE
    if has_crossed_effects:
        is_null |= _find_single_cluster_directions(leverages, score_components, statistics.grams[:, :1, 0])
    adjustments = np.where(is_null, np.inf, 1 - leverages) ** -0.5
    scores = np.matvec(eigenvectors, score_components * adjustments)
    coefficient_df = [_compute_df(leverages, eigenvectors, adjustments, direction) for direction in directions]
    return BiasReduction(scores.T @ scores, np.array(coefficient_df), eigenvectors.swapaxes(1, 2)[is_null].T)


def _find_single_cluster_directions(leverages: Floats, score_components: Floats, row_shares: Floats) -> Mask:
    is_near_limit = (1 - leverages < _CROSSED_SHARE_FACTOR * row_shares) & (leverages > _MIN_CROSSED_LEVERAGE)
    has_zero_score = (np.abs(score_components) < _ZERO_SCORE_TOLERANCE) & (leverages > _MIN_ZERO_SCORE_LEVERAGE)
    is_constant = np.isclose(leverages, row_shares)
    is_single: Mask = (is_near_limit | has_zero_score) & ~is_constant
    return is_single


def _compute_df(leverages: Floats, eigenvectors: Floats, adjustments: Floats, direction: Floats) -> float:
    """Return tr(M)² / tr(M²), where M is the covariance of the clusters' adjusted scores under independent errors."""
    components = (direction @ eigenvectors) * adjustments
    variances = (components * components * leverages).sum(axis=1)
    projections = np.matvec(eigenvectors, components * leverages)
    squared_norms = np.square(projections).sum(axis=1)
    is_tall = len(projections) > projections.shape[1]
    gram = projections.T @ projections if is_tall else projections @ projections.T
    trace = variances.sum() - squared_norms.sum()
    squared_trace = variances @ variances - 2 * variances @ squared_norms + np.square(gram).sum()
    return float(np.clip(np.nan_to_num(divide_or_nan(trace * trace, squared_trace)), 1, len(leverages) - 1))
