"""How the clusters relate to the model's terms: nested fixed effects, and directions with unidentified variance."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from fitline.arrays import Floats
from fitline.covariance.cluster_scores import build_cluster_request, build_sparse_transform, should_use_sparse_columns
from fitline.data.aggregation import Aggregation, ColumnRequest
from fitline.data.batch import Batch
from fitline.data.groups import hash_groups
from fitline.data.table import Table
from fitline.design.design import Design
from fitline.design.fitted_rows import FittedRows
from fitline.design.fixed_effects import FixedEffect, FixedEffects
from fitline.estimators.capabilities import EstimatingEquations
from fitline.linalg.packing import compute_weighted_gram

ZERO_EIGENVALUE_TOLERANCE = 1e-10  # in the orthonormal coordinates, where eigenvalues are of order 1

_NESTING_SAMPLE_ROW_COUNT = 20_000
_HASH_RANGE = 2.0**64


@dataclass(frozen=True)
class _LevelClusterPairAggregation(Aggregation[pl.DataFrame]):
    """Collect the distinct pairs of a fixed effect's level and a cluster, in the columns "level" and "cluster"."""

    column_request: ColumnRequest
    design: Design
    fixed_effects: FixedEffects
    factor_index: int
    cluster_column: str

    @property
    def required_columns(self) -> ColumnRequest:
        return self.column_request

    def compute_batch(self, batch: Batch) -> pl.DataFrame:
        level_codes = self.fixed_effects.get_level_codes(batch, self.design.schemas)[self.factor_index]
        has_level = level_codes >= 0
        cluster_hashes = hash_groups(batch.take_rows(has_level), [self.cluster_column])
        return pl.DataFrame({"level": level_codes[has_level], "cluster": cluster_hashes}).unique()

    def merge(self, earlier: pl.DataFrame, later: pl.DataFrame) -> pl.DataFrame:
        return pl.concat([earlier, later]).unique()


def find_nested_fixed_effects(
    table: Table, equations: EstimatingEquations, columns: Sequence[str]
) -> list[FixedEffect]:
    """Find the fixed effects that are nested in one of the cluster `columns`. They use no degrees of freedom."""
    fixed_effects = equations.design_spec.fixed_effects
    if fixed_effects is None:
        return []
    design = equations.design_spec.design
    return [
        factor
        for factor_index, factor in enumerate(fixed_effects.factors)
        if any(_is_nested(table, design, fixed_effects, factor_index, column) for column in columns)
    ]


def _is_nested(table: Table, design: Design, fixed_effects: FixedEffects, factor_index: int, column: str) -> bool:
    """Return whether each level of a fixed effect occurs in only one cluster of `column`."""
    if table.resolve_column(column) in map(table.resolve_column, fixed_effects.factors[factor_index].keys.columns):
        return True
    request = design.build_column_request().union(table.create_group_request(column))
    aggregation = _LevelClusterPairAggregation(request, design, fixed_effects, factor_index, column)
    # A counterexample in the first rows saves the full pass.
    sample_pairs = table.map_first_batch(
        replace(request, batch_size=_NESTING_SAMPLE_ROW_COUNT), aggregation.compute_batch
    )
    if sample_pairs is None or sample_pairs["level"].is_duplicated().any():
        return False
    return not table.aggregate(aggregation)["level"].is_duplicated().any()


@dataclass(frozen=True)
class _RandomlyWeightedGramAggregation(Aggregation[Floats]):
    """Compute the Gram matrices with weights w·r and w·r², shape (2, size, size).

    Here w is the row's weight, and r is a pseudorandom number between 1 and 2 that depends only on its cluster.
    """

    column_request: ColumnRequest
    equations: EstimatingEquations
    cluster_column: str
    is_sparse: bool

    @property
    def required_columns(self) -> ColumnRequest:
        return self.column_request

    def compute_batch(self, batch: Batch) -> Floats | None:
        rows = FittedRows.from_complete_cases(batch, self.equations.design_spec, self.equations.solution)
        if not rows.design_batch.row_count:
            return None
        multipliers = 1 + hash_groups(rows.batch, [self.cluster_column]) / _HASH_RANGE
        weight_vectors = [multipliers, multipliers**2]
        row_weights = rows.design_batch.total_weights
        if row_weights is not None:
            weight_vectors = [weights * row_weights for weights in weight_vectors]
        if self.is_sparse:
            matrix = rows.design_matrix.to_sparse_matrix()
            return np.array([(matrix.T @ (matrix * weights[:, None])).toarray() for weights in weight_vectors])
        return np.array(
            [compute_weighted_gram(rows.orthonormal_coordinates, weights, batch.use_jit) for weights in weight_vectors]
        )

    def merge(self, earlier: Floats, later: Floats) -> Floats:
        return earlier + later


def find_unidentified_directions(
    table: Table, equations: EstimatingEquations, column: str, meat: Floats
) -> Floats | None:
    """Find the directions in which the model fits one cluster separately, so that its residuals show no variance.

    Those are the functions that stay in the column space when each cluster's rows are multiplied by a random number r:
    the null space of Σ w·r²·q·qᵀ − (Σ w·r·q·qᵀ)², for the weights w and the coordinates q.

    Returns:
        Unit vectors of shape (coordinate_count, direction_count), or None if there are none.
    """
    if not _is_singular(meat):
        return None
    is_sparse = should_use_sparse_columns(equations)
    request = build_cluster_request(table, equations, [column], is_sparse=is_sparse)
    grams = table.aggregate(_RandomlyWeightedGramAggregation(request, equations, column, is_sparse))
    if is_sparse:
        transform = build_sparse_transform(equations)
        grams = transform.T @ grams @ transform
    first_moment, second_moment = grams
    eigenvalues, eigenvectors = np.linalg.eigh(second_moment - first_moment @ first_moment)
    is_null = eigenvalues < ZERO_EIGENVALUE_TOLERANCE
    return eigenvectors[:, is_null] if is_null.any() else None


def _is_singular(meat: Floats) -> bool:
    tolerance = ZERO_EIGENVALUE_TOLERANCE * max(1.0, meat.diagonal().max(initial=0.0))
    try:
        np.linalg.cholesky(meat - tolerance * np.eye(len(meat)))
    except np.linalg.LinAlgError:
        return True
    return False
