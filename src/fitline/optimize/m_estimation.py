"""M-estimation by damped Newton steps, with one pass over the rows for each step.

Objective: minimize Σ frequency·ρ(u) over the coefficients, where u = residual / scale is the standardized residual
and ρ is a robust loss with derivative ψ (Huber, 1964). A `ScaleEstimator` updates the scale in the same passes.

Each iteration:

1. Accumulates Σ ψ(u)·z and a Hessian whose row weights interpolate between ψ′(u) and ψ(u) / u.
2. Solves for the step in the coefficients, and computes a multiplicative update of the scale.
3. Rejects the step and increases the damping if the gradient norm grew or the step has negative curvature.

Far from the optimum the damping is 1, which gives iteratively reweighted least squares (IRLS); that cannot overshoot.
Near the optimum the damping goes to 0, which gives Newton's method and quadratic convergence.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from fitline.arrays import Floats
from fitline.optimize.whitened_rows import WhitenedRows, WhitenedRowSource, compute_weighted_quantile, solve_regularized

NORMAL_MAD = 0.6745  # median absolute deviation of the standard normal distribution, rounded as in MASS

_MAX_ITERATIONS = 1000
_TOLERANCE = 1e-9
_ROUNDING_TOLERANCE_DIVISOR = 100
_MIN_REMAINING_FRACTION = 0.05
_CONVERGENCE_RATE_MARGIN = 10

_MIN_DAMPING = 1e-6
_INITIAL_DAMPING_MULTIPLIER = 3.0
_DAMPING_INCREASE = 10
_MAX_STEP_FOR_SCALE_CORRECTION = 0.1

_MIN_ROWS_FOR_MEDIAN_WINDOW = 5000
_MAX_WINDOW_HALF_WIDTH = 0.5
_WINDOW_STEP_MULTIPLIER = 5
_WINDOW_ROW_MARGIN = 500
_MIN_SCALE_FACTOR = 1e-3

_MAX_LOG_SCALE_STEP = 0.7  # approximately log(2)
_MIN_LOG_DERIVATIVE = 1e-100


class RobustLoss(Protocol):
    """A loss function ρ of the standardized residual u, with derivative ψ."""

    def compute_weight_and_curvature(self, standardized_residuals: Floats) -> tuple[Floats, Floats]:
        """Compute the IRLS weight ψ(u) / u and the curvature ψ′(u), elementwise."""

    def compute_rho(self, standardized_residuals: Floats) -> Floats:
        """Compute ρ(u), elementwise."""


@dataclass(frozen=True)
class HuberLoss:
    """Huber's (1964) loss: quadratic for |u| ≤ `threshold`, and linear otherwise."""

    threshold: float

    def compute_weight_and_curvature(self, standardized_residuals: Floats) -> tuple[Floats, Floats]:
        """Compute the IRLS weight ψ(u) / u and the curvature ψ′(u), elementwise."""
        weight = self.threshold / np.maximum(np.abs(standardized_residuals), self.threshold)
        curvature = np.floor(weight)  # 1 in the quadratic region, and 0 in the linear region
        return weight, curvature

    def compute_rho(self, standardized_residuals: Floats) -> Floats:
        """Compute ρ(u), elementwise."""
        magnitudes = np.abs(standardized_residuals)
        clipped = magnitudes.clip(max=self.threshold)
        rho: Floats = clipped * (magnitudes - clipped / 2)
        return rho


@dataclass(frozen=True)
class BisquareLoss:
    """Tukey's bisquare loss ρ(u) = 1 − (1 − (u / `threshold`)²)³.

    It is constant for |u| > `threshold`, so those rows have zero weight.
    """

    threshold: float

    def _compute_sqrt_weight(self, standardized_residuals: Floats) -> Floats:
        """Compute max(0, 1 − (u / `threshold`)²), the square root of the IRLS weight."""
        sqrt_weight: Floats = 1 - np.square(np.minimum(np.abs(standardized_residuals) / self.threshold, 1.0))
        return sqrt_weight

    def compute_weight_and_curvature(self, standardized_residuals: Floats) -> tuple[Floats, Floats]:
        """Compute the IRLS weight ψ(u) / u and the curvature ψ′(u), both normalized to 1 at u = 0."""
        sqrt_weight = self._compute_sqrt_weight(standardized_residuals)
        weight = sqrt_weight * sqrt_weight
        curvature = sqrt_weight * (5 * sqrt_weight - 4)
        return weight, curvature

    def compute_rho(self, standardized_residuals: Floats) -> Floats:
        """Compute ρ(u), elementwise."""
        return self.compute_rho_and_log_derivative(standardized_residuals)[0]

    def compute_rho_and_log_derivative(self, standardized_residuals: Floats) -> tuple[Floats, Floats]:
        """Compute ρ(u), which lies in [0, 1], and u·ρ′(u), its derivative with respect to log |u|."""
        sqrt_weight = self._compute_sqrt_weight(standardized_residuals)
        rho = 1 - sqrt_weight * sqrt_weight * sqrt_weight
        log_derivative = 6 * sqrt_weight * sqrt_weight * (1 - sqrt_weight)
        return rho, log_derivative


@dataclass(frozen=True)
class RobustSolution:
    """The result of a robust fit, or its starting point.

    Attributes:
        coef: Coefficients in whitened coordinates, shape (parameter_count,).
        scale: Robust scale of the residuals. It is 0 if most rows are fitted exactly.
        has_converged: False if the solver reached its iteration limit.
    """

    coef: Floats
    scale: float
    has_converged: bool = True


class ScaleEstimator(Protocol):
    """A rule that updates the residual scale after each pass."""

    def summarize_chunk(self, standardized_residuals: Floats, frequencies: Floats, step_size: float) -> list[Floats]:
        """Reduce one chunk to the summaries that `compute_scale_factor` needs.

        Both arrays have shape (row_count,). `step_size` is the size of the previous step, relative to the scale.
        """

    def compute_scale_factor(self, summaries: list[Floats]) -> float:
        """Compute the ratio of the new scale to the current scale from the summaries of all chunks."""


class FixedScale:
    """A scale estimator that keeps the initial scale."""

    def summarize_chunk(self, standardized_residuals: Floats, frequencies: Floats, step_size: float) -> list[Floats]:
        """Return no summaries."""
        return []

    def compute_scale_factor(self, summaries: list[Floats]) -> float:
        """Return 1, which leaves the scale unchanged."""
        return 1.0


@dataclass(frozen=True)
class MedianScale:
    """The median absolute residual, divided by `NORMAL_MAD`.

    If `row_count` is large, only the residuals in a window around the previous median are kept in memory.
    A `row_count` of 0 disables the window.
    """

    row_count: float

    def summarize_chunk(self, standardized_residuals: Floats, frequencies: Floats, step_size: float) -> list[Floats]:
        """Return magnitudes and their frequencies, as arrays of shape (2, value_count).

        The frequencies of the rows outside the window are accumulated at its bounds.
        """
        magnitudes = np.abs(standardized_residuals) / NORMAL_MAD
        if self.row_count < _MIN_ROWS_FOR_MEDIAN_WINDOW:
            return [np.array([magnitudes, frequencies])]

        half_width = _WINDOW_STEP_MULTIPLIER * step_size + _WINDOW_ROW_MARGIN / self.row_count
        half_width = min(_MAX_WINDOW_HALF_WIDTH, half_width)
        lower_bound = 1 - half_width
        upper_bound = 1 + half_width
        is_below = magnitudes < lower_bound
        is_above = magnitudes > upper_bound
        window_indices = np.flatnonzero(~(is_below | is_above))
        window_summary = np.array([magnitudes[window_indices], frequencies[window_indices]])
        tail_summary = np.array([[lower_bound, upper_bound], [frequencies @ is_below, frequencies @ is_above]])
        return [window_summary, tail_summary]

    def compute_scale_factor(self, summaries: list[Floats]) -> float:
        """Compute the weighted median magnitude, clipped to the window."""
        magnitudes, frequencies = np.hstack(summaries)
        median = compute_weighted_quantile(magnitudes, frequencies, frequencies.sum() / 2)
        return max(median, _MIN_SCALE_FACTOR)


@dataclass(frozen=True)
class MScale:
    """The M-estimate of scale that solves Σ ρ(u) = `df_residual` / 2, which has a breakdown point of 50%."""

    loss: BisquareLoss
    df_residual: float

    def summarize_chunk(self, standardized_residuals: Floats, frequencies: Floats, step_size: float) -> list[Floats]:
        """Return Σ ρ(u) and Σ u·ρ′(u), as one array of shape (2,)."""
        rho, log_derivative = self.loss.compute_rho_and_log_derivative(standardized_residuals)
        return [np.array([rho @ frequencies, log_derivative @ frequencies])]

    def compute_scale_factor(self, summaries: list[Floats]) -> float:
        """Compute the factor of one Newton step on the logarithm of the scale."""
        rho_sum, log_derivative_sum = np.sum(summaries, axis=0)
        return float(compute_newton_scale_factor(rho_sum - self.df_residual / 2, log_derivative_sum))


def compute_newton_scale_factor(equation_error: Floats, log_derivative_sum: Floats) -> Floats:
    """Compute the factor of one Newton step on log(scale), elementwise, limited to approximately [1/2, 2].

    Args:
        equation_error: Σ ρ(u) minus its target value.
        log_derivative_sum: Σ u·ρ′(u).
    """
    log_step = equation_error / (log_derivative_sum + _MIN_LOG_DERIVATIVE)
    scale_factor: Floats = np.exp(np.clip(log_step, -_MAX_LOG_SCALE_STEP, _MAX_LOG_SCALE_STEP))
    return scale_factor


class _NewtonSums(NamedTuple):
    """The frequency-weighted sums of one pass.

    Attributes:
        hessian: Σ (damped curvature)·z·zᵀ, shape (parameter_count, parameter_count).
        score: Σ ψ(u)·z, the negative gradient, shape (parameter_count,).
        score_scale_derivative: The derivative of scale·`score` with respect to the scale, with the damped curvature
            in place of ψ′, shape (parameter_count,).
        total_frequency: The number of observations.
        scale_summaries: The results of `ScaleEstimator.summarize_chunk`.
    """

    hessian: Floats
    score: Floats
    score_scale_derivative: Floats
    total_frequency: float
    scale_summaries: list[Floats]

    def merge(self, other: "_NewtonSums") -> "_NewtonSums":
        return _NewtonSums(
            hessian=self.hessian + other.hessian,
            score=self.score + other.score,
            score_scale_derivative=self.score_scale_derivative + other.score_scale_derivative,
            total_frequency=self.total_frequency + other.total_frequency,
            scale_summaries=self.scale_summaries + other.scale_summaries,
        )


def solve_m_estimate(
    source: WhitenedRowSource,
    loss: RobustLoss,
    scale_estimator: ScaleEstimator,
    start: RobustSolution,
    rounding_error: float,
    initial_step_size: float = 1.0,
) -> RobustSolution:
    """Iterate from `start` until both the coefficients and the scale converge.

    `rounding_error` is the floating-point error of a residual; a scale at or below it is reported as 0.
    `initial_step_size` is the expected distance from `start` to the optimum, relative to the scale. It sets the
    initial damping.
    """
    coef = start.coef
    scale = start.scale
    step_size = initial_step_size
    damping_multiplier = _INITIAL_DAMPING_MULTIPLIER
    previous_gradient_norm = math.inf
    for _ in range(_MAX_ITERATIONS):
        if scale <= rounding_error:
            return RobustSolution(coef, 0.0)

        damping = min(1.0, max(damping_multiplier * step_size, _MIN_DAMPING))
        current = RobustSolution(coef, scale)
        compute_sums = partial(_compute_newton_sums, loss, scale_estimator, current, damping, step_size)
        sums = source.map_reduce(compute_sums, _NewtonSums.merge)
        scale_factor = scale_estimator.compute_scale_factor(sums.scale_summaries)
        scale_change = scale_factor - 1

        score = sums.score
        if step_size < _MAX_STEP_FOR_SCALE_CORRECTION:
            score = score + sums.score_scale_derivative * scale_change
        step = solve_regularized(sums.hessian, score)
        step_curvature = step @ sums.hessian @ step
        score_norm = float(np.linalg.norm(sums.score)) / math.sqrt(sums.total_frequency)
        gradient_norm = math.hypot(score_norm, scale_change)

        has_overshot = gradient_norm > previous_gradient_norm or step_curvature < 0
        if damping < 1 and has_overshot:
            damping_multiplier *= _DAMPING_INCREASE
            previous_gradient_norm = math.inf
            continue

        coef = coef + scale * step
        previous_gradient_norm = gradient_norm
        previous_step_size = step_size
        step_size = max(math.sqrt(abs(step_curvature) / sums.total_frequency), abs(scale_change))
        tolerance = _TOLERANCE + rounding_error / scale / _ROUNDING_TOLERANCE_DIVISOR
        if _estimate_remaining_error(step_size, previous_step_size) < tolerance:
            return RobustSolution(coef, float(scale * scale_factor))
        scale *= scale_factor
    return RobustSolution(coef, scale, has_converged=False)


def _estimate_remaining_error(step_size: float, previous_step_size: float) -> float:
    """Estimate the distance to the optimum from the convergence rate of the last two steps."""
    remaining_fraction = max(_CONVERGENCE_RATE_MARGIN * step_size / previous_step_size, _MIN_REMAINING_FRACTION)
    return step_size * min(1.0, remaining_fraction)


def _compute_newton_sums(
    loss: RobustLoss,
    scale_estimator: ScaleEstimator,
    current: RobustSolution,
    damping: float,
    step_size: float,
    rows: WhitenedRows,
) -> _NewtonSums:
    """Compute the sums of one chunk at `current`. A `damping` of 0 gives a Newton step, and 1 an IRLS step."""
    standardized_residuals = rows.compute_residuals(current.coef) / current.scale
    weight, curvature = loss.compute_weight_and_curvature(standardized_residuals)
    curvature += damping * (weight - curvature)
    # Stacking lets one matrix product compute both vectors.
    row_factors = np.array([weight, weight - curvature]) * (standardized_residuals * rows.frequencies)
    score, score_scale_derivative = row_factors @ rows.coordinates.T
    return _NewtonSums(
        hessian=rows.compute_gram(curvature),
        score=score,
        score_scale_derivative=score_scale_derivative,
        total_frequency=rows.frequencies.sum(),
        scale_summaries=scale_estimator.summarize_chunk(standardized_residuals, rows.frequencies, step_size),
    )


def fit_huber(rows: WhitenedRows, threshold: float, rounding_error: float) -> RobustSolution:
    """Compute the Huber M-estimate of rows in memory, starting from zero coefficients."""
    median_magnitude = compute_weighted_quantile(np.abs(rows.target), rows.frequencies, rows.frequencies.sum() / 2)
    start = RobustSolution(np.zeros(len(rows.coordinates)), median_magnitude / NORMAL_MAD)
    return solve_m_estimate(rows, HuberLoss(threshold), MedianScale(row_count=0), start, rounding_error)
