"""Huber's M-estimator, for heavy tails and outliers in the target. Unlike MM, it is not robust to high-leverage rows.

The scale is based on the median absolute residual. Classical standard errors use Huber's (1981) small-sample
correction, as in MASS::rlm.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from fitline.arrays import Floats
from fitline.estimators.base import Estimator, EstimatorResult, RegressionProblem
from fitline.estimators.losses import ResidualLoss, ScaledRobustLoss
from fitline.estimators.preconditioning import PreconditionedRows, PreconditionedSolution, add_elementwise
from fitline.estimators.robust import build_robust_result, describe_downweighting
from fitline.optimize.m_estimation import HuberLoss, MedianScale, RobustSolution, fit_huber, solve_m_estimate
from fitline.optimize.whitened_rows import WhitenedRows
from fitline.text.numbers import format_number
from fitline.validation import validate_number

_MIN_SAMPLE_SIZE = 20_000
_SAMPLE_ROWS_PER_PARAMETER = 50
_INITIAL_STEP_SIZE = 0.005  # the expected distance from the sample's solution to the optimum, relative to the scale


@dataclass(frozen=True)
class Huber:
    """A loss that is robust to heavy tails and outliers in the target. Pass it as `loss=`.

    Args:
        threshold: The residual, in robust standard deviations, beyond which a row is downweighted. The default has
            95% efficiency under normal errors.

    Raises:
        FitlineError: `threshold` is not positive.

    Example:
        >>> round(fl.fit([1, 2, 3, 4, 5, 6], [2, 4, 6, 80, 10, 12], loss=fl.Huber()).coef["x1"], 3)
        2.0
    """

    threshold: float = 1.345

    def __post_init__(self) -> None:
        validate_number("threshold", self.threshold, lambda threshold: threshold > 0, "positive")


@dataclass(frozen=True)
class HuberRegression(Estimator):
    """Minimizes Σ ρ(e / scale), where ρ is quadratic up to the threshold and linear beyond it (Huber, 1964)."""

    options: Huber

    @property
    def label(self) -> str:
        return "Huber"

    def create_loss(self, scale: float) -> ResidualLoss:
        return ScaledRobustLoss(scale, function=HuberLoss(self.options.threshold))

    def describe_result(self, result: EstimatorResult) -> Iterator[str]:
        yield (
            f"Huber's loss: a residual beyond {self.options.threshold:g} times the robust SD, "
            f"{format_number(result.loss.scale)}, is downweighted."
        )
        yield describe_downweighting(result.downweighting)

    def fit(self, problem: RegressionProblem) -> EstimatorResult:
        rows = PreconditionedRows.from_problem(problem, weight_exponent=0.5)
        rows, preconditioned_solution = rows.solve_with_refinement(self._solve)
        solution = preconditioned_solution.details
        loss = HuberLoss(self.options.threshold)

        def sum_chunk(chunk: WhitenedRows) -> list[Floats]:
            scaled_residuals = chunk.compute_residuals(solution.coef) / (solution.scale or 1.0)
            weights, curvatures = loss.compute_weight_and_curvature(scaled_residuals)
            squared_psi = np.square(weights * scaled_residuals)
            return [chunk.compute_gram(curvatures), np.array([squared_psi, curvatures]) @ chunk.frequencies]

        # The curvature ψ′ is 1 within the threshold and 0 beyond it, so its sum counts the inliers.
        hessian_sum, (squared_psi_sum, inlier_count) = rows.map_reduce(sum_chunk, add_elementwise)
        observation_count = rows.observation_count
        parameter_count = rows.parameter_count
        with np.errstate(all="ignore"):
            outlier_count = observation_count - inlier_count
            correction = 1 + parameter_count / np.float64(observation_count - 1) * outlier_count / inlier_count
            psi_variance = squared_psi_sum / np.float64(observation_count - parameter_count)
            variance = psi_variance * (correction * observation_count / inlier_count) ** 2
        classical_covariance = np.diag(np.full(parameter_count, variance))
        return build_robust_result(rows, solution, loss, hessian_sum / observation_count, classical_covariance)

    def _solve(self, rows: PreconditionedRows) -> PreconditionedSolution[RobustSolution]:
        """Fit a sample, and then iterate over all rows from that solution."""
        threshold = self.options.threshold
        sample = rows.draw_sample(max(_MIN_SAMPLE_SIZE, _SAMPLE_ROWS_PER_PARAMETER * rows.parameter_count))
        solution = fit_huber(sample, threshold, rows.rounding_error)
        if len(sample.target) < rows.row_count:
            start = replace(solution, scale=max(solution.scale, rows.min_initial_scale))
            solution = solve_m_estimate(
                rows, HuberLoss(threshold), MedianScale(rows.row_count), start, rows.rounding_error, _INITIAL_STEP_SIZE
            )
        return PreconditionedSolution(solution.coef, solution.scale or rows.negligible_scale, solution)
