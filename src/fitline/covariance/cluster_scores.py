"""Sums of the scores within clusters, from which the cluster-robust covariances are computed.

The score of a row is ψ·q, where q is its vector of orthonormal coordinates. Its total weight is w.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from fitline.arrays import Floats, Ints
from fitline.covariance.contrast import get_coefficient_directions
from fitline.data.aggregation import Aggregation, ColumnRequest, compact_parts
from fitline.data.batch import Batch
from fitline.data.groups import Groups, encode_groups, hash_groups
from fitline.data.table import Table
from fitline.design.batch_statistics import compute_group_sums
from fitline.design.design_matrix import requires_extended_precision
from fitline.design.fitted_rows import FittedRows, build_fitted_rows_request
from fitline.errors import DataError, FitlineError
from fitline.estimators.capabilities import EstimatingEquations
from fitline.linalg.solution import LinearMap

CHUNK_ELEMENT_COUNT = 2_000_000  # of the cluster sums that are made dense at a time

_MAX_DENSE_COLUMN_COUNT = 64  # above which a model with factors is summed in its sparse design matrix columns
_MAX_GRAM_ELEMENT_COUNT = 50_000_000  # of the Gram matrices of all clusters together
_MIN_PRODUCT_OPERATION_COUNT = 3000  # per cluster, from which a matrix product for each cluster is faster
_MAX_UNMERGED_SIZE_RATIO = 4  # of all partial sums to the first one


@dataclass(frozen=True)
class ClusterSums:
    """Sums over the rows of each cluster.

    Attributes:
        keys: The key of each cluster.
        sums: A NumPy array or a SciPy sparse array with one row for each key.
    """

    keys: pl.Series
    sums: Any

    @staticmethod
    def from_partial_sums(partial_sums: Sequence["ClusterSums"]) -> "ClusterSums":
        """Add the rows of `partial_sums` that have the same key."""
        if len(partial_sums) == 1:
            return partial_sums[0]
        from scipy import sparse

        key_frames = [partial.keys.to_frame("key") for partial in partial_sums]
        keys = pl.concat(key_frames, how="vertical_relaxed").to_series()
        codes = keys.rank("dense").to_numpy().astype(np.intp) - 1
        stack_rows = sparse.vstack if sparse.issparse(partial_sums[0].sums) else np.vstack
        indicator_matrix = sparse.csr_array((np.ones(len(codes)), (codes, np.arange(len(codes)))))
        sums = indicator_matrix @ stack_rows([partial.sums for partial in partial_sums])
        return ClusterSums(keys.unique().sort(), sums)


def _merge_partial_sums(earlier: list[ClusterSums], later: list[ClusterSums]) -> list[ClusterSums]:
    """Concatenate two lists of sums. Only a large list is added up."""
    return compact_parts(
        earlier + later,
        lambda part: part.sums.size,
        ClusterSums.from_partial_sums,
        _MAX_UNMERGED_SIZE_RATIO,
        CHUNK_ELEMENT_COUNT,
    )


def validate_cluster_count(column: str, cluster_count: int) -> None:
    """Raise `DataError` if there are fewer than two clusters."""
    if cluster_count < 2:
        raise DataError(
            f"Cluster column `{column}` has only one distinct value, and clustered standard errors need at least two "
            "clusters. Use another column."
        )


def should_use_sparse_columns(equations: EstimatingEquations) -> bool:
    """Return whether to accumulate sums in the sparse design matrix columns instead of the dense coordinates."""
    design_spec = equations.design_spec
    if len(design_spec.column_keys) <= max(_MAX_DENSE_COLUMN_COUNT, 2 * len(design_spec.design.components)):
        return False
    return not (requires_extended_precision(equations.solution) or design_spec.fixed_effects)


def build_cluster_request(
    table: Table, equations: EstimatingEquations, columns: Sequence[str], *, is_sparse: bool
) -> ColumnRequest:
    """Build the request for the model's columns and the cluster `columns`."""
    design = equations.design_spec.design
    request = (
        design.build_column_request(elements_per_row=4 * len(design.components))
        if is_sparse
        else build_fitted_rows_request(equations.design_spec)
    )
    for column in columns:
        request = request.union(table.create_group_request(column))
    return request


def build_sparse_transform(equations: EstimatingEquations) -> Floats:
    """Build the map from the sparse design matrix to the coordinates, shape (column_count, coordinate_count)."""
    assert equations.solution.basis is not None
    orthonormal_map = equations.solution.basis.orthonormal_map
    # The dense columns of the sparse design matrix are already centered on the linear predictor's origin.
    is_dense = np.array([not levels for _, levels in equations.design_spec.column_keys])
    applied_shift = np.where(is_dense, equations.solution.linear_predictor.origin, 0.0)
    return LinearMap(orthonormal_map.origin - applied_shift, orthonormal_map.components).uncentered_matrix


def _compute_weighted_psi(equations: EstimatingEquations, rows: FittedRows) -> Floats:
    """Compute ψ times the frequency weight of each row, shape (row_count,)."""
    psi = equations.compute_psi(rows)
    return psi if rows.design_batch.counts is None else psi * rows.design_batch.counts


def _encode_clusters(batch: Batch, columns: tuple[str, ...]) -> Groups:
    """Encode the distinct combinations of values in `columns`. The key of a combination is its hash."""
    if len(columns) == 1:
        return encode_groups(batch, columns[0])
    hashes, codes = np.unique(hash_groups(batch, columns), return_inverse=True)
    return Groups(codes, pl.Series(hashes))


@dataclass(frozen=True)
class ClusterScoreAggregation(Aggregation[list[list[ClusterSums]]]):
    """Sum the scores by cluster. The result has one list of partial sums for each clustering.

    Attributes:
        clusterings: For each clustering, the columns whose combinations of values are its clusters.
        is_sparse: Whether the sums are in the sparse design matrix columns instead of the coordinates.
    """

    column_request: ColumnRequest
    equations: EstimatingEquations
    clusterings: Sequence[tuple[str, ...]]
    is_sparse: bool

    @property
    def required_columns(self) -> ColumnRequest:
        return self.column_request

    def compute_batch(self, batch: Batch) -> list[list[ClusterSums]] | None:
        rows = FittedRows.from_complete_cases(batch, self.equations.design_spec, self.equations.solution)
        if not rows.design_batch.row_count:
            return None
        psi = _compute_weighted_psi(self.equations, rows)
        groupings = [_encode_clusters(rows.batch, columns) for columns in self.clusterings]
        if self.is_sparse:
            from scipy import sparse

            matrix = rows.design_matrix.to_sparse_matrix()
            row_indices = np.arange(len(psi))
            return [
                [ClusterSums(keys, sparse.csr_array((psi, (codes, row_indices))) @ matrix)] for codes, keys in groupings
            ]
        scores = np.multiply(rows.orthonormal_coordinates, psi, out=rows.orthonormal_coordinates)
        return [[ClusterSums(keys, compute_group_sums(codes, len(keys), scores).T)] for codes, keys in groupings]

    def merge(self, earlier: list[list[ClusterSums]], later: list[list[ClusterSums]]) -> list[list[ClusterSums]]:
        return list(map(_merge_partial_sums, earlier, later))


class ClusterStatistics(NamedTuple):
    """The sums that resampling needs, in the order of the cluster keys.

    Attributes:
        scores: The bread matrix times Σ ψ·q, shape (cluster_count, coordinate_count).
        grams: Σ w·q·qᵀ, shape (cluster_count, coordinate_count, coordinate_count).
    """

    scores: Floats
    grams: Floats


@dataclass(frozen=True)
class _ClusterStatisticsAggregation(Aggregation[list[ClusterSums]]):
    """Sum the scores and the Gram matrix by cluster. A row of the sums is the score, then the flattened Gram matrix.

    Attributes:
        column: The cluster column, or None to make each row a cluster.
    """

    column_request: ColumnRequest
    equations: EstimatingEquations
    column: str | None
    coordinate_count: int

    @property
    def required_columns(self) -> ColumnRequest:
        return self.column_request

    def compute_batch(self, batch: Batch) -> list[ClusterSums] | None:
        rows = FittedRows.from_complete_cases(batch, self.equations.design_spec, self.equations.solution)
        design_batch = rows.design_batch
        if not design_batch.row_count:
            return None
        if self.column:
            codes, keys = encode_groups(rows.batch, self.column)
        else:
            codes = np.arange(design_batch.row_count)
            keys = pl.Series(rows.batch.row_indices)
        _validate_gram_size(len(keys), self.coordinate_count)

        psi = _compute_weighted_psi(self.equations, rows)
        coordinates = rows.orthonormal_coordinates
        weights = design_batch.total_weights
        weighted_coordinates = coordinates if weights is None else coordinates * weights
        scores = compute_group_sums(codes, len(keys), coordinates * psi).T
        grams = _compute_cluster_grams(codes, len(keys), coordinates, weighted_coordinates)
        return [ClusterSums(keys, np.hstack([scores, grams]))]

    def merge(self, earlier: list[ClusterSums], later: list[ClusterSums]) -> list[ClusterSums]:
        return _merge_partial_sums(earlier, later)


def _compute_cluster_grams(codes: Ints, cluster_count: int, coordinates: Floats, weighted: Floats) -> Floats:
    """Compute each cluster's flattened Gram matrix, shape (cluster_count, coordinate_count²)."""
    if len(codes) * len(coordinates) ** 2 < _MIN_PRODUCT_OPERATION_COUNT * cluster_count:
        return np.vstack([compute_group_sums(codes, cluster_count, coordinates * row) for row in weighted]).T
    boundaries = np.bincount(codes, minlength=cluster_count).cumsum()[:-1]
    row_groups = np.split(np.argsort(codes, kind="stable"), boundaries)
    return np.array([(weighted[:, rows] @ coordinates[:, rows].T).ravel() for rows in row_groups])


def _validate_gram_size(cluster_count: float, coordinate_count: int) -> None:
    """Raise an error if the Gram matrices of all clusters would need too much memory."""
    if cluster_count * coordinate_count**2 > _MAX_GRAM_ELEMENT_COUNT:
        raise FitlineError(
            f"{cluster_count:,.0f} or more clusters are too many to resample with {coordinate_count:,} coefficients, "
            "and enough for sandwich standard errors. Use se=fl.Cluster(column) or se='HC3'."
        )


def compute_cluster_statistics(
    table: Table, equations: EstimatingEquations, column: str | None, row_count: float
) -> ClusterStatistics:
    """Compute the summed score and the Gram matrix of each cluster. If `column` is None, each row is a cluster."""
    coordinate_count = get_coefficient_directions(equations.solution).shape[1]
    if not column:
        _validate_gram_size(row_count, coordinate_count)
    request = build_fitted_rows_request(equations.design_spec).union(table.create_group_request(column))
    partial_sums = table.aggregate(_ClusterStatisticsAggregation(request, equations, column, coordinate_count))
    cluster_sums = ClusterSums.from_partial_sums(partial_sums)
    sums = cluster_sums.sums[cluster_sums.keys.arg_sort().to_numpy()]
    validate_cluster_count(column or "row", len(sums))

    scores = sums[:, :coordinate_count]
    if equations.bread is not None:
        scores = scores @ equations.bread.T
    grams = sums[:, coordinate_count:].reshape(-1, coordinate_count, coordinate_count)
    return ClusterStatistics(scores, grams)
