"""Minimize a mixed model's deviance by Newton's method, and differentiate its covariance for Satterthwaite's df.

The sign of a column of Λ does not matter, so θ is unconstrained, and a variance of zero is an ordinary minimum.
"""

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from fitline.arrays import Floats
from fitline.optimize.mixed_likelihood import MixedDeviance, MixedProblem

_MAX_ITERATIONS = 300
_MAX_HALVINGS = 30
_MAX_RESTARTS = 5
_APPROXIMATE_ITERATIONS = 12  # after which slow progress is met with exact Hessians
# Tolerances on the decrease of the deviance that a Newton step predicts.
_HESSIAN_TOLERANCE = 1e-5
_FINAL_TOLERANCE = 1e-11
_MAX_CONVERGED_DECREASE = 1e-5
_RELATIVE_ROUNDING = 1e-14  # of the deviance
_DIFFERENCE_STEP = 1e-5
_MIN_EIGENVALUE_RATIO = 1e-10
_MAX_RELATIVE_STEP = 2.0
_ZERO_TOLERANCE = 1e-5  # of an entry of Λ, whose unit is about σ
_RESTART_VARIANCES = (1.0, 0.1, 1e-2, 1e-3, 1e-4)


class MixedOptimum(NamedTuple):
    """The model at the optimum.

    Attributes:
        covariance_gradients: Matrices Jⱼ, such that the estimated variance of lᵀβ̂ has the sampling variance
            σ⁴·Σ (lᵀJⱼl)². Shape (parameter_count + 1, p, p).
    """

    model: MixedDeviance
    covariance_gradients: Floats
    has_converged: bool


class _Curvature(NamedTuple):
    """The deviance's Hessian, and the derivatives of the coefficients' covariance divided by σ²."""

    hessian: Floats
    covariance_derivatives: Floats


def _differentiate(model: MixedDeviance) -> _Curvature:
    """Take forward differences of the analytic gradient and of the covariance."""
    gradients = []
    derivatives = []
    steps = _DIFFERENCE_STEP * _get_parameter_scales(model)
    for step, offset in zip(steps, np.diag(steps), strict=True):
        moved = MixedDeviance(model.problem, model.parameters + offset)
        gradients.append((moved.gradient - model.gradient) / step)
        variance_ratio = moved.error_variance / model.error_variance
        derivatives.append((moved.unscaled_covariance * variance_ratio - model.unscaled_covariance) / step)
    hessian = np.array(gradients)
    return _Curvature((hessian + hessian.T) / 2, np.array(derivatives))


def _get_parameter_scales(model: MixedDeviance) -> Floats:
    """Return the standard deviation of each parameter's random column, or a small value at zero."""
    norms = [np.broadcast_to(np.linalg.norm(factor, axis=1, keepdims=True), factor.shape) for factor in model.factors]
    return model.problem.pack_entries(norms) + 0.02


def _factor_inverse(hessian: Floats, scales: Floats) -> Floats:
    """Return A with A·Aᵀ = the inverse of the matrix that has the absolute eigenvalues of the scaled `hessian`."""
    eigenvalues, eigenvectors = np.linalg.eigh(hessian * scales * scales[:, None])
    magnitudes = np.abs(eigenvalues)
    factor: Floats = (
        scales[:, None] * eigenvectors / np.sqrt(magnitudes + _MIN_EIGENVALUE_RATIO * (1 + magnitudes.max()))
    )
    return factor


def _search_line(model: MixedDeviance, step: Floats) -> MixedDeviance | None:
    """Halve `step` until the deviance does not rise."""
    step = step / max(1.0, float(np.abs(step / _get_parameter_scales(model)).max()) / _MAX_RELATIVE_STEP)
    max_deviance = model.deviance + _RELATIVE_ROUNDING * (abs(model.deviance) + model.problem.row_count)
    for _ in range(_MAX_HALVINGS):
        with suppress(np.linalg.LinAlgError):
            candidate = MixedDeviance(model.problem, model.parameters + step)
            if candidate.deviance <= max_deviance:
                return candidate
        step = step / 2
    return None


def _run_newton(model: MixedDeviance) -> tuple[MixedDeviance, _Curvature, float]:
    """Return the local optimum, the curvature near it, and the decrease that a further step predicts."""
    curvature = None
    is_curvature_final = False
    previous_decrease = np.inf
    for iteration in range(_MAX_ITERATIONS):
        if iteration >= _APPROXIMATE_ITERATIONS and not is_curvature_final:
            curvature = _differentiate(model)
        factor = _factor_inverse(
            curvature.hessian if curvature else model.approximate_hessian(), _get_parameter_scales(model)
        )
        decrease = float(np.square(model.gradient @ factor).sum()) / 2
        if decrease < _HESSIAN_TOLERANCE and not is_curvature_final:
            curvature = curvature or _differentiate(model)
            is_curvature_final = True
            continue
        has_stalled = is_curvature_final and decrease < _HESSIAN_TOLERANCE and decrease >= previous_decrease
        if decrease < _FINAL_TOLERANCE or has_stalled:
            break
        is_curvature_final = is_curvature_final and decrease < 10 * _HESSIAN_TOLERANCE
        previous_decrease = decrease if is_curvature_final else np.inf
        candidate = _search_line(model, -factor @ (model.gradient @ factor))
        if candidate is None:
            break
        model = candidate
    return model, curvature or _differentiate(model), decrease


def _escape_boundary(model: MixedDeviance) -> MixedDeviance | None:
    """Add variance along a direction in which a singular G is not optimal, although θ is stationary."""
    problem = model.problem
    for index, (factor, pattern) in enumerate(zip(model.factors, problem.patterns, strict=True)):
        if np.abs(factor.diagonal()).min() > 1e3 * _ZERO_TOLERANCE:
            continue
        for first in np.unique(pattern.argmax(axis=1)):  # the first column of each independent block
            block = pattern[:, first]
            eigenvalues, eigenvectors = np.linalg.eigh(model.covariance_gradients[index][np.ix_(block, block)])
            direction = np.zeros(len(factor))
            direction[block] = eigenvectors[:, 0]
            for variance in _RESTART_VARIANCES if eigenvalues[0] < -1e-3 else ():
                covariance = factor @ factor.T + variance * (
                    np.outer(direction, direction) + 1e-6 * np.eye(len(factor))
                )
                factors = [
                    *model.factors[:index],
                    np.linalg.cholesky(covariance).astype(np.float64),
                    *model.factors[index + 1 :],
                ]
                candidate = MixedDeviance(problem, problem.pack_entries(factors))
                if candidate.deviance < model.deviance - _HESSIAN_TOLERANCE:
                    return candidate
    return None


def _choose_start(problem: MixedProblem) -> MixedDeviance:
    """Start from Λ = I, after one fixed-point step that matches each variance to its levels' scores."""
    model = MixedDeviance(problem, problem.pack_entries([np.eye(len(pattern)) for pattern in problem.patterns]))
    pairs = zip(model.information_blocks, model.covariance_gradients, strict=True)
    ratios = [1 - gradient.diagonal() / block.diagonal().clip(1e-12) for block, gradient in pairs]
    candidate = MixedDeviance(
        problem, problem.pack_entries([np.diag(np.sqrt(ratio.clip(1e-3, 1e4))) for ratio in ratios])
    )
    return candidate if candidate.deviance < model.deviance else model


def minimize_deviance(problem: MixedProblem) -> MixedOptimum:
    """Find the variance parameters."""
    model, curvature, decrease = _run_newton(_choose_start(problem))
    for _ in range(_MAX_RESTARTS):
        restart = _escape_boundary(model)
        if restart is None:
            break
        model, curvature, decrease = _run_newton(restart)
    is_zero = np.abs(model.parameters) < _ZERO_TOLERANCE
    if is_zero.any():
        model = MixedDeviance(problem, np.where(is_zero, 0.0, model.parameters))
    # θ has the covariance 2·H⁻¹, and log σ² given θ has the variance 2 / df (Kuznetsova and others, 2017).
    factor = _factor_inverse(curvature.hessian / 2, _get_parameter_scales(model))
    scale_gradient = model.unscaled_covariance * np.sqrt(2 / problem.variance_df)
    gradients = np.concatenate([np.tensordot(factor.T, curvature.covariance_derivatives, 1), scale_gradient[None]])
    return MixedOptimum(model, gradients, decrease < _MAX_CONVERGED_DECREASE)
