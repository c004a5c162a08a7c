"""The meat matrix of the cluster-robust sandwich estimator (Liang and Zeger, 1986)."""

from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from fitline.arrays import Floats
from fitline.covariance.cluster_scores import (
    CHUNK_ELEMENT_COUNT,
    ClusterScoreAggregation,
    ClusterSums,
    build_cluster_request,
    build_sparse_transform,
    should_use_sparse_columns,
    validate_cluster_count,
)
from fitline.covariance.cluster_structure import (
    ZERO_EIGENVALUE_TOLERANCE,
    find_nested_fixed_effects,
    find_unidentified_directions,
)
from fitline.covariance.contrast import get_coefficient_directions
from fitline.covariance.matrix import Covariance
from fitline.data.table import Table
from fitline.errors import Note
from fitline.estimators.capabilities import EstimatingEquations

_MIN_MULTIWAY_VARIANCE_RATIO = 1e-9  # to the largest one-way variance; a smaller variance counts as not positive


class ClusterMeat(NamedTuple):
    """The sandwich's meat, and what a small-sample correction needs. Each list has an entry for each cluster column.

    Attributes:
        score_sums: Shape (cluster_count, coordinate_count), or a sparse matrix in the design matrix columns.
        crossed_df: The degrees of freedom of the fixed effects that are not nested in the clusters.
    """

    covariance: Covariance
    cluster_counts: list[int]
    one_way_meats: list[Floats]
    score_sums: list[Any]
    crossed_df: float


def compute_cluster_meat(
    table: Table, equations: EstimatingEquations, classical: Covariance, row_count: float, columns: tuple[str, ...]
) -> ClusterMeat:
    """Compute the meat matrix, and the number of clusters in each of `columns`.

    The smallest cluster count G sets the small-sample correction and the G − 1 degrees of freedom. Several columns are
    combined by inclusion and exclusion (Cameron, Gelbach and Miller, 2011).
    """
    # The one-way clusterings come first, in the order of `columns`.
    clusterings = [subset for size in range(1, len(columns) + 1) for subset in combinations(columns, size)]
    is_sparse = should_use_sparse_columns(equations)
    request = build_cluster_request(table, equations, columns, is_sparse=is_sparse)
    partial_sums = table.aggregate(ClusterScoreAggregation(request, equations, clusterings, is_sparse))
    score_sums = [ClusterSums.from_partial_sums(partials).sums for partials in partial_sums]
    meats = [_compute_score_gram(equations, sums, is_sparse) for sums in score_sums]

    cluster_counts = [sums.shape[0] for sums in score_sums[: len(columns)]]
    min_cluster_count = min(cluster_counts)
    validate_cluster_count(columns[cluster_counts.index(min_cluster_count)], min_cluster_count)

    direction_blocks = []
    for column, one_way_meat in zip(columns, meats, strict=False):
        directions = find_unidentified_directions(table, equations, column, one_way_meat)
        if directions is not None:
            direction_blocks.append(directions)
    unidentified_directions = np.hstack(direction_blocks) if direction_blocks else None

    meat = meats[0]
    notes: tuple[Note, ...] = ()
    if len(columns) > 1:
        meat, notes = _combine_multiway_meats(meats, clusterings)

    nested_factors = find_nested_fixed_effects(table, equations, columns)
    residual_df = classical.df + sum(len(factor.row_counts) - 1 for factor in nested_factors)
    residual_df = min(residual_df, row_count - len(meat))
    meat = meat * (min_cluster_count / (min_cluster_count - 1) * (row_count - 1) / residual_df)
    covariance = Covariance(equations.scale, min_cluster_count - 1.0, meat, unidentified_directions, notes=notes)
    crossed_df = row_count - len(meat) - residual_df
    return ClusterMeat(covariance, cluster_counts, meats[: len(columns)], score_sums[: len(columns)], crossed_df)


def _compute_score_gram(equations: EstimatingEquations, score_sums: Any, is_sparse: bool) -> Floats:
    """Sum the outer products of the clusters' scores, shape (coordinate_count, coordinate_count).

    Args:
        score_sums: One row per cluster, in the sparse design matrix columns if `is_sparse`, or else in the coordinates.
    """
    coordinate_count = get_coefficient_directions(equations.solution).shape[1]
    chunk_size = max(1, CHUNK_ELEMENT_COUNT // score_sums.shape[1])
    meat = np.zeros((coordinate_count, coordinate_count))
    for start in range(0, score_sums.shape[0], chunk_size):
        scores = score_sums[start : start + chunk_size]
        if is_sparse:
            scores = scores @ build_sparse_transform(equations)
        meat += scores.T @ scores
    if equations.design_spec.fixed_effects:
        set_classical_intercept_variance(meat)
    return meat


def set_classical_intercept_variance(meat: Floats) -> None:
    """Give the intercept its classical variance, in place. With fixed effects, its robust one cannot be estimated."""
    meat[0] = 0.0
    meat[:, 0] = 0.0
    meat[0, 0] = 1.0


def _combine_multiway_meats(meats: list[Floats], clusterings: list[tuple[str, ...]]) -> tuple[Floats, tuple[Note, ...]]:
    """Compute the inclusion-exclusion sum of the meat matrices, with a warning if it is not positive definite.

    An eigenvalue that is not positive is replaced by the largest one-way variance along its eigenvector.
    """
    meats_by_clustering = list(zip(clusterings, meats, strict=True))
    signed_meats = [(-1) ** (len(columns) + 1) * meat for columns, meat in meats_by_clustering]
    multiway_meat = np.sum(signed_meats, axis=0)
    eigenvalues, eigenvectors = np.linalg.eigh(multiway_meat)

    one_way_meats = [meat for columns, meat in meats_by_clustering if len(columns) == 1]
    one_way_variances = [np.einsum("ij,ij->j", eigenvectors, meat @ eigenvectors) for meat in one_way_meats]
    max_variances = np.max(one_way_variances, axis=0)
    is_nonpositive = eigenvalues < _MIN_MULTIWAY_VARIANCE_RATIO * max_variances
    is_replaced = is_nonpositive & (max_variances > ZERO_EIGENVALUE_TOLERANCE)
    if not is_replaced.any():
        return multiway_meat, ()
    note = Note(
        "Multiway clustering gave a variance that is not positive. It was replaced by the largest one-way variance.",
        is_warning=True,
    )
    corrected_eigenvalues = np.where(is_replaced, max_variances, eigenvalues)
    return (eigenvectors * corrected_eigenvalues) @ eigenvectors.T, (note,)
