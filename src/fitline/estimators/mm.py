"""Yohai's (1987) MM-estimator, which has a breakdown point of 50% for outliers in the target or the features.

An S-estimate provides the starting coefficients and the scale, and a bisquare M-estimate from there restores
efficiency. Classical standard errors follow Croux, Dhaene and Hoorelbeke (2003), as in robustbase::lmrob.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from fitline.arrays import Floats
from fitline.errors import DataError
from fitline.estimators.base import Estimator, EstimatorResult, RegressionProblem
from fitline.estimators.losses import ResidualLoss, ScaledRobustLoss
from fitline.estimators.preconditioning import PreconditionedRows, PreconditionedSolution
from fitline.estimators.robust import build_robust_result, compute_bread, describe_downweighting
from fitline.optimize.m_estimation import FixedScale, MScale, RobustSolution, solve_m_estimate
from fitline.optimize.s_estimation import MM_LOSS, S_LOSS, search_s_estimate
from fitline.optimize.whitened_rows import WhitenedRows
from fitline.text.numbers import format_number
from fitline.validation import validate_integer

_MIN_SAMPLE_SIZE = 2000
_SAMPLE_ROWS_PER_PARAMETER = 30
_INITIAL_STEP_SIZE = 0.01  # the expected distance from the sample's S-estimate to the optimum, relative to the scale
_BREAKDOWN_POINT = 0.5  # also the mean of ρ that defines the S-estimate's scale


@dataclass(frozen=True)
class MM:
    """A loss that tolerates up to 50% outliers, in the target or the features. Pass it as `loss=`.

    Args:
        seed: The random seed of the search for the initial S-estimate.

    Example:
        >>> round(fl.fit([1, 2, 3, 4, 5, 60], [2, 4, 6, 8, 10, 0], loss=fl.MM()).coef["x1"], 3)
        2.0
    """

    seed: int = 0

    def __post_init__(self) -> None:
        validate_integer("seed", self.seed, 0)


class _Stages(NamedTuple):
    s_estimate: RobustSolution
    mm_estimate: RobustSolution


class _CovarianceTerms(NamedTuple):
    """Sums or means over the rows that the classical covariance needs.

    z is a row's whitened coordinates, u its scaled MM residual, and v its scaled S residual. ψ is the derivative of the
    MM loss at u, and ρ is the S loss at v.
    """

    hessian: Floats  # ψ′·z·zᵀ, shape (parameter_count, parameter_count)
    meat: Floats  # ψ²·z·zᵀ, shape (parameter_count, parameter_count)
    score_scale_derivative: Floats  # ψ′·u·z, shape (parameter_count,)
    score_rho_product: Floats  # ψ·ρ·z, shape (parameter_count,)
    rho_scale_derivative: Floats  # ρ′·v, a scalar
    squared_rho: Floats  # ρ², a scalar

    def merge(self, other: "_CovarianceTerms") -> "_CovarianceTerms":
        return _CovarianceTerms(*(first + second for first, second in zip(self, other, strict=True)))


@dataclass(frozen=True)
class MMRegression(Estimator):
    """Minimizes Σ ρ(e / scale) for the bisquare ρ, with the scale and the starting point of an S-estimate."""

    options: MM

    @property
    def label(self) -> str:
        return "MM"

    def create_loss(self, scale: float) -> ResidualLoss:
        return ScaledRobustLoss(scale, function=MM_LOSS)

    def describe_result(self, result: EstimatorResult) -> Iterator[str]:
        scale = format_number(result.loss.scale)
        yield f"MM-estimate, which fits the majority of the rows and ignores outliers. Robust residual SD: {scale}."
        yield describe_downweighting(result.downweighting)

    def fit(self, problem: RegressionProblem) -> EstimatorResult:
        rows = PreconditionedRows.from_problem(problem, weight_exponent=0.5)
        rows, solution = rows.solve_with_refinement(self._solve)
        stages = solution.details
        sums = rows.map_reduce(partial(_sum_covariance_terms, stages), _CovarianceTerms.merge)
        means = _CovarianceTerms(*(term_sum / rows.observation_count for term_sum in sums))
        covariance = _compute_classical_covariance(means)
        return build_robust_result(rows, stages.mm_estimate, MM_LOSS, means.hessian, covariance)

    def _solve(self, rows: PreconditionedRows) -> PreconditionedSolution[_Stages]:
        """Search a sample for the S-estimate, refine it on all rows, and then compute the M-estimate."""
        seed = self.options.seed
        if rows.observation_count < 2 * rows.parameter_count:
            raise DataError(
                f"The MM-estimator needs at least two rows per coefficient; got {rows.observation_count:,.0f} rows "
                f"for {rows.parameter_count:,} coefficients. Use fewer terms, or loss='huber'."
            )
        sample = rows.draw_sample(max(_MIN_SAMPLE_SIZE, _SAMPLE_ROWS_PER_PARAMETER * rows.parameter_count), seed)
        s_estimate = search_s_estimate(sample, rows.rounding_error, seed)
        if len(sample.target) < rows.row_count:
            start = replace(s_estimate, scale=max(s_estimate.scale, rows.min_initial_scale))
            scale_estimator = MScale(S_LOSS, rows.observation_count - rows.parameter_count)
            s_estimate = solve_m_estimate(rows, S_LOSS, scale_estimator, start, rows.rounding_error, _INITIAL_STEP_SIZE)
        mm_estimate = solve_m_estimate(rows, MM_LOSS, FixedScale(), s_estimate, rows.rounding_error)
        mm_estimate = replace(mm_estimate, has_converged=mm_estimate.has_converged and s_estimate.has_converged)
        scale = mm_estimate.scale or rows.negligible_scale
        return PreconditionedSolution(mm_estimate.coef, scale, _Stages(s_estimate, mm_estimate))


def _sum_covariance_terms(stages: _Stages, chunk: WhitenedRows) -> _CovarianceTerms:
    scale = stages.mm_estimate.scale or 1.0
    mm_residuals = chunk.compute_residuals(stages.mm_estimate.coef) / scale
    s_residuals = chunk.compute_residuals(stages.s_estimate.coef) / scale
    weights, curvatures = MM_LOSS.compute_weight_and_curvature(mm_residuals)
    rho, rho_log_derivatives = S_LOSS.compute_rho_and_log_derivative(s_residuals)
    psi = weights * mm_residuals
    row_multipliers = np.array([curvatures * mm_residuals, psi * rho]) * chunk.frequencies
    score_scale_derivative, score_rho_product = row_multipliers @ chunk.coordinates.T
    return _CovarianceTerms(
        hessian=chunk.compute_gram(curvatures),
        meat=chunk.compute_gram(np.square(psi)),
        score_scale_derivative=score_scale_derivative,
        score_rho_product=score_rho_product,
        rho_scale_derivative=rho_log_derivatives @ chunk.frequencies,
        squared_rho=rho**2 @ chunk.frequencies,
    )


def _compute_classical_covariance(means: _CovarianceTerms) -> Floats:
    """Compute the sandwich covariance over the squared scale, including the sampling error of the S-estimate's scale.

    Returns:
        Shape (parameter_count, parameter_count). Negative eigenvalues are replaced by their absolute values.
    """
    bread = compute_bread(means.hessian)
    scale_sensitivity = means.score_scale_derivative / (means.rho_scale_derivative or 1.0)
    cross_term = np.outer(scale_sensitivity, means.score_rho_product)
    rho_variance = means.squared_rho - _BREAKDOWN_POINT**2
    meat = means.meat - cross_term - cross_term.T + rho_variance * np.outer(scale_sensitivity, scale_sensitivity)
    eigenvalues, eigenvectors = np.linalg.eigh(bread @ meat @ bread)
    covariance: Floats = (eigenvectors * np.abs(eigenvalues)) @ eigenvectors.T
    return covariance
