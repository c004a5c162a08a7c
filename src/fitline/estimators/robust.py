"""Shared parts of the Huber and MM estimators: the estimating equations and the record of downweighted rows."""

from dataclasses import replace
from functools import partial

import numpy as np

from fitline.arrays import Floats
from fitline.data.collect import TopRows
from fitline.design.fitted_rows import FittedRows
from fitline.errors import NO_ITEM_LIMIT, Unavailable, format_phrase_list
from fitline.estimators.base import EstimatorResult
from fitline.estimators.capabilities import Convergence, Downweighting, EstimatingEquations
from fitline.estimators.losses import ZERO_RESIDUAL_MULTIPLIER, ScaledRobustLoss
from fitline.estimators.preconditioning import PreconditionedRows
from fitline.optimize.m_estimation import RobustLoss, RobustSolution
from fitline.optimize.whitened_rows import WhitenedRows

NOT_CONVERGED = Unavailable("the fit did not converge")
_ZERO_SCALE = Unavailable("at least half of the residuals are exactly zero, so the robust residual scale is zero")
_DOWNWEIGHTING_THRESHOLD = 0.5
_MAX_LISTED_ROWS = 10
_PSEUDOINVERSE_TOLERANCE = 1e-10


def describe_downweighting(downweighting: Downweighting | None) -> str:
    """Write the summary's sentence about the rows whose robustness weight is below one half."""
    if downweighting is None or not downweighting.worst_row_numbers:
        return "No row was downweighted below one half."
    row_labels = [f"{row_number:,}" for row_number in downweighting.worst_row_numbers]
    if downweighting.row_count > _MAX_LISTED_ROWS:
        row_labels.append(f"{downweighting.row_count - _MAX_LISTED_ROWS:,} more")
    noun = "rows" if len(row_labels) > 1 else "row"
    row_list = format_phrase_list(row_labels, NO_ITEM_LIMIT)
    return f"Downweighted below one half, largest residual first: {noun} {row_list}."


def _find_downweighted_rows(rows: PreconditionedRows, loss: RobustLoss, solution: RobustSolution) -> Downweighting:
    """Count the rows whose robustness weight is below one half, and list those with the largest residuals."""
    scale = solution.scale or ZERO_RESIDUAL_MULTIPLIER * rows.rounding_error or 1.0

    def search_chunk(chunk: WhitenedRows) -> tuple[float, TopRows]:
        scaled_residuals = chunk.compute_residuals(solution.coef) / scale
        weights, _ = loss.compute_weight_and_curvature(scaled_residuals)
        indices = np.flatnonzero(weights < _DOWNWEIGHTING_THRESHOLD)
        sort_keys = -np.abs(scaled_residuals[indices])
        top_rows = TopRows.from_keys(_MAX_LISTED_ROWS, sort_keys, chunk.row_indices[indices], [])
        return chunk.frequencies[indices].sum(), top_rows

    def merge(earlier: tuple[float, TopRows], later: tuple[float, TopRows]) -> tuple[float, TopRows]:
        return earlier[0] + later[0], earlier[1].merge(later[1])

    row_count, worst_rows = rows.map_reduce(search_chunk, merge)
    row_numbers = worst_rows.row_indices[np.argsort(worst_rows.keys, kind="stable")] + 1
    return Downweighting(int(row_count), tuple(row_numbers.tolist()))


def compute_bread(hessian: Floats) -> Floats:
    """Compute the pseudoinverse of the mean Hessian of the loss, shape (parameter_count, parameter_count)."""
    return np.linalg.pinv(hessian, _PSEUDOINVERSE_TOLERANCE, hermitian=True).astype(np.float64, copy=False)


def build_robust_result(
    rows: PreconditionedRows, solution: RobustSolution, loss: RobustLoss, hessian: Floats, classical_covariance: Floats
) -> EstimatorResult:
    """Build the result of an M-estimator from its solution in whitened coordinates z.

    Args:
        hessian: The mean of ψ′·z·zᵀ, shape (parameter_count, parameter_count).
        classical_covariance: The covariance matrix divided by the squared scale, with the same shape.
    """
    result = rows.build_result(solution.coef)
    equations: EstimatingEquations | Unavailable
    if not solution.has_converged:
        equations = NOT_CONVERGED
    elif not solution.scale:
        equations = _ZERO_SCALE
    else:
        compute_psi = partial(_compute_psi, loss, solution.scale)
        bread = compute_bread(hessian)
        equations = EstimatingEquations(
            result.design_spec, result.solution, solution.scale, compute_psi, bread, classical_covariance
        )
    return replace(
        result,
        estimating_equations=equations,
        loss=ScaledRobustLoss(solution.scale, function=loss),
        convergence=Convergence(solution.has_converged),
        downweighting=_find_downweighted_rows(rows, loss, solution),
        update_state=None,
    )


def _compute_psi(loss: RobustLoss, scale: float, fitted_rows: FittedRows) -> Floats:
    """Compute √w·ρ′(√w·e / `scale`), shape (row_count,)."""
    scaled_residuals = fitted_rows.pearson_residuals / scale
    robustness_weights, _ = loss.compute_weight_and_curvature(scaled_residuals)
    psi = scaled_residuals * robustness_weights
    weights = fitted_rows.design_batch.weights
    return psi if weights is None else psi * np.sqrt(weights)
