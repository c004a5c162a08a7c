"""The cluster jackknife (CV3): the covariance of the leave-one-cluster-out estimates."""

import numpy as np

from fitline import progress
from fitline.arrays import Floats
from fitline.covariance.cluster_meat import set_classical_intercept_variance
from fitline.covariance.cluster_scores import ClusterStatistics, compute_cluster_statistics, validate_cluster_count
from fitline.covariance.cluster_structure import ZERO_EIGENVALUE_TOLERANCE, find_nested_fixed_effects
from fitline.covariance.contrast import get_coefficient_directions
from fitline.covariance.matrix import Covariance
from fitline.data.table import Table
from fitline.design.folds import FoldAssignment, count_group_rows, make_group_lookup
from fitline.errors import DataError, FitlineError
from fitline.estimators.base import Estimator, EstimatorResult, RegressionProblem
from fitline.estimators.capabilities import EstimatingEquations

_MAX_REFIT_COUNT = 1000


def compute_jackknife_covariance(
    problem: RegressionProblem,
    result: EstimatorResult,
    equations: EstimatingEquations,
    column: str,
    estimator: Estimator,
) -> tuple[Covariance, int]:
    """Compute the jackknife covariance, centered on the full-sample estimate, and the number of clusters.

    Least squares has a closed form if all fixed effects are nested in the clusters. Other models are refitted.
    """
    table = problem.table
    fixed_effects = equations.design_spec.fixed_effects
    nested_count = len(find_nested_fixed_effects(table, equations, [column]))
    is_nested = fixed_effects is None or nested_count == len(fixed_effects.factors)
    if result.likelihood and equations.bread is None and is_nested:
        statistics = compute_cluster_statistics(table, equations, column, result.training_summary.row_count)
        changes, unidentified_directions = _compute_changes_in_closed_form(statistics)
    else:
        changes = _compute_changes_by_refitting(table, result, column, estimator) / equations.scale
        unidentified_directions = None

    cluster_count = len(changes)
    unscaled = changes.T @ changes * (cluster_count - 1) / cluster_count
    if fixed_effects:
        set_classical_intercept_variance(unscaled)
    return Covariance(equations.scale, cluster_count - 1.0, unscaled, unidentified_directions), cluster_count


def _compute_changes_in_closed_form(statistics: ClusterStatistics) -> tuple[Floats, Floats | None]:
    """Solve (I − Gram matrix) · change = score for each cluster, by the pseudoinverse.

    Returns:
        The changes of the coordinates, up to sign and in units of the residual scale, shape (cluster_count,
        coordinate_count); and, as columns, any directions that are non-estimable without one of the clusters.
    """
    scores, grams = statistics
    eigenvalues, eigenvectors = np.linalg.eigh(np.eye(scores.shape[1]) - grams)
    is_null = eigenvalues < ZERO_EIGENVALUE_TOLERANCE
    changes = np.matvec(eigenvectors, np.vecmat(scores, eigenvectors) / np.where(is_null, np.inf, eigenvalues))
    unidentified_directions = eigenvectors.swapaxes(1, 2)[is_null].T if is_null.any() else None
    return changes, unidentified_directions


def _compute_changes_by_refitting(table: Table, result: EstimatorResult, column: str, estimator: Estimator) -> Floats:
    """Refit without each cluster, and return the coordinates' changes, shape (cluster_count, coordinate_count)."""
    design = result.design_spec.design
    solution = result.solution
    labels = sorted(count_group_rows(table, design, column))
    cluster_count = len(labels)
    validate_cluster_count(column, cluster_count)
    if cluster_count > _MAX_REFIT_COUNT:
        raise FitlineError(
            f"The jackknife over `{column}` would need {cluster_count:,} refits (the limit is {_MAX_REFIT_COUNT:,}). "
            "With this many clusters, use the sandwich estimator: se=fl.Cluster(column)."
        )
    index_by_label = {label: index for index, label in enumerate(labels)}
    assignment = FoldAssignment(
        cluster_count, make_group_lookup(column, index_by_label), table.create_group_request(column)
    )

    coefficient_changes = []
    for index, label in enumerate(labels):
        progress.report_progress(f"Fitting without cluster {index + 1} of {cluster_count}")
        refit = estimator.fit(RegressionProblem(assignment.select_training_rows(table, index), design))
        has_same_columns = refit.design_spec.column_keys == result.design_spec.column_keys
        if not has_same_columns or (refit.solution.is_estimated != solution.is_estimated).any():
            raise DataError(
                f"The jackknife is undefined, because a coefficient is non-estimable without the cluster `{column}` = "
                f"{label}. Use the sandwich estimator: se=fl.Cluster(column)."
            )
        coefficient_changes.append((refit.solution.coef - solution.coef)[solution.is_estimated])
    directions = get_coefficient_directions(solution)[solution.is_estimated]
    return np.linalg.solve(directions, np.transpose(coefficient_changes)).T.astype(np.float64)
