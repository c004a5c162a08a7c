"""The result of a generalized least-squares fit that was solved in the coordinates of the ordinary fit."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fitline.arrays import Floats
from fitline.errors import DataError
from fitline.estimators.base import EstimatorResult
from fitline.estimators.capabilities import Convergence, MarginalLikelihood
from fitline.estimators.least_squares import build_normal_equations


class GlsSolution(NamedTuple):
    """A solution for the orthonormal coordinates Q and the unit-norm least-squares residuals, with Var(y) = σ²·V.

    Attributes:
        log_determinant: log|V|, plus log|QᵀV⁻¹Q| under REML.
        parameter_count: Of V.
    """

    coef: Floats
    unscaled_covariance: Floats
    error_variance: float
    log_determinant: float
    parameter_count: int
    has_converged: bool


def validate_residual_variance(base_result: EstimatorResult) -> None:
    """Raise an error if the least-squares fit leaves no residuals to model."""
    summary = base_result.training_summary
    if not base_result.sigma > 1e-13 * summary.standard_deviations[-1] * math.sqrt(summary.mean_weight) > 0:
        raise DataError(
            "The fixed terms fit the target exactly, so there is no error variance to model. Use fewer terms."
        )


def build_gls_result(base_result: EstimatorResult, gls: GlsSolution, *, is_restricted: bool) -> EstimatorResult:
    """Convert a solution to the data's units."""
    base_solution = base_result.solution
    summary = base_result.training_summary
    assert base_solution.basis is not None
    solution = base_solution.apply_step(gls.coef * base_solution.residual_norm)
    sigma = base_solution.residual_norm * math.sqrt(gls.error_variance)
    log_determinant = gls.log_determinant - summary.log_weight_sum
    variance_df = summary.row_count
    if is_restricted:
        axes = base_solution.basis.orthonormal_map.components[0][base_solution.is_estimated]
        log_determinant -= 2 * float(np.linalg.slogdet(axes).logabsdet)  # adds log|XᵀWX|
        variance_df -= solution.df_model
    likelihood = MarginalLikelihood(
        row_count=summary.row_count,
        parameter_count=solution.df_model + gls.parameter_count + 1,
        log_likelihood=-(log_determinant + variance_df * (math.log(2 * math.pi) + 1 + 2 * math.log(sigma))) / 2,
        is_restricted=is_restricted,
        sigma=sigma,
    )
    equations = build_normal_equations(base_result.design_spec, solution, summary.row_count)
    return replace(
        base_result,
        solution=solution,
        estimating_equations=replace(equations, scale=sigma, classical_covariance=gls.unscaled_covariance),
        marginal_likelihood=likelihood,
        convergence=Convergence(gls.has_converged),
        update_state=None,
    )
