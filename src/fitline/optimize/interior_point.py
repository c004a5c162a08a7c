"""Quantile regression of rows in memory by Mehrotra's (1992) predictor-corrector interior-point method.

Objective, for a quantile τ: the linear program

    minimize Σ frequency·(τ·r⁺ + (1 − τ)·r⁻)  subject to  y − zᵀ·coef = r⁺ − r⁻,  r⁺ ≥ 0,  r⁻ ≥ 0.

Each row has a dual variable a in [0, 1], which converges to 1 if its residual is positive and to 0 if it is negative.

Each iteration:

1. Stops if the duality gap, the mean of a·r⁻ + (1 − a)·r⁺, is below the tolerance.
2. Computes the affine-scaling (predictor) direction, and chooses the barrier parameter from the gap it would leave.
3. Computes the corrector direction, and takes the longest step that keeps all the variables positive.

The solution is then moved to the nearest vertex. All quantiles are solved together: `state` holds a, 1 − a, r⁻ and r⁺,
in that order, with shape (4, quantile_count, row_count).
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fitline.arrays import Floats
from fitline.optimize.whitened_rows import TINY, WhitenedRows, solve_regularized

_MAX_ITERATIONS = 200
_GAP_TOLERANCE = 1e-12
_MAX_ACCEPTED_GAP = 1e4 * _GAP_TOLERANCE
_INITIAL_SLACK = 0.5
_BOUNDARY_FRACTION = 0.9999  # of the longest feasible step
_CLIP_MULTIPLIER = 1e3  # times the 90th percentile of |y|

_ZERO_RESIDUAL_TOLERANCE = 1e-7  # relative to the mean of |y|
_VERTEX_TOLERANCE = 1e-6  # relative to the tolerance for a zero residual
_VERTEX_RCOND = 1e-10

# Indices into the first axis of `state`.
_DUALS = slice(0, 2)
_SLACKS = slice(2, 4)
_FIRST_SLACK = 2


def solve_quantiles(rows: WhitenedRows, quantiles: Floats) -> Floats:
    """Compute coefficients of shape (quantile_count, parameter_count), with NaN for a quantile that does not converge.

    If the optimum is not unique, the result is an interior point of the optimal set.
    """
    magnitudes = np.abs(rows.target)
    percentile_index = 9 * len(magnitudes) // 10
    clip_limit = _CLIP_MULTIPLIER * np.partition(magnitudes, percentile_index)[percentile_index]
    if 0 < clip_limit < magnitudes.max():
        # An extreme target affects the solution only through the sign of its residual, but would dominate the scale
        # of the tolerance. Clipping is exact if it changes no sign.
        clipped_rows = replace(rows, target=rows.target.clip(-clip_limit, clip_limit))
        coefs = _solve_linear_programs(clipped_rows, quantiles)
        clipped_fitted_values = coefs @ rows.coordinates[:, magnitudes > clip_limit]
        if (np.abs(clipped_fitted_values) < clip_limit / 2).all():
            return coefs
    return _solve_linear_programs(rows, quantiles)


def _solve_linear_programs(rows: WhitenedRows, quantiles: Floats) -> Floats:
    """Run the interior-point iterations. The result is as for `solve_quantiles`."""
    frequencies = rows.frequencies
    target_scale = frequencies @ np.abs(rows.target) / frequencies.sum() + TINY
    state = _build_initial_state(rows.target / target_scale, quantiles)
    coefs = np.zeros((len(quantiles), len(rows.coordinates)))
    for _ in range(_MAX_ITERATIONS):
        complementarity = state[_DUALS] * state[_SLACKS]
        duality_gaps = _compute_duality_gaps(complementarity, frequencies)
        is_unconverged = duality_gaps > _GAP_TOLERANCE
        if not is_unconverged.any():
            break
        system = _NewtonSystem.from_state(rows, state)

        _, state_direction = system.solve_direction(-state[_SLACKS])
        predicted_state = state + _compute_step_lengths(state, state_direction) * state_direction
        predicted_gaps = _compute_duality_gaps(predicted_state[_DUALS] * predicted_state[_SLACKS], frequencies)
        barrier_parameters = predicted_gaps**3 / duality_gaps**2 / 2

        second_order_term = state_direction[_DUALS] * state_direction[_SLACKS]
        right_hand_side = (barrier_parameters[:, None] - complementarity - second_order_term) / state[_DUALS]
        coef_direction, state_direction = system.solve_direction(right_hand_side)
        step_lengths = _BOUNDARY_FRACTION * _compute_step_lengths(state, state_direction)
        step_lengths = np.where(is_unconverged[:, None], step_lengths, 0.0)
        state = state + step_lengths * state_direction
        coefs = coefs + step_lengths[_FIRST_SLACK] * coef_direction

    tolerance = _ZERO_RESIDUAL_TOLERANCE * target_scale
    vertices = np.array([_move_to_nearest_vertex(rows, coef * target_scale, tolerance) for coef in coefs])
    has_converged = duality_gaps < _MAX_ACCEPTED_GAP
    return np.where(has_converged[:, None], vertices, np.nan)


def _build_initial_state(target: Floats, quantiles: Floats) -> Floats:
    """Build a strictly feasible `state` for zero coefficients."""
    state = np.empty((4, len(quantiles), len(target)))
    state[0] = 1 - quantiles[:, None]
    state[1] = quantiles[:, None]
    state[2] = _INITIAL_SLACK - target.clip(max=0)
    state[3] = _INITIAL_SLACK + target.clip(min=0)
    return state


def _compute_duality_gaps(complementarity: Floats, frequencies: Floats) -> Floats:
    """Compute each quantile's mean gap from the products a·r⁻ and (1 − a)·r⁺, shape (2, quantile_count, row_count)."""
    duality_gaps: Floats = complementarity.sum(axis=0) @ frequencies / frequencies.sum()
    return duality_gaps


class _NewtonSystem(NamedTuple):
    """The Newton equations of one iteration, reduced to weighted normal equations in the coefficients.

    Attributes:
        coordinates: Shape (parameter_count, row_count).
        slack_ratios: r⁻ / a and r⁺ / (1 − a), shape (2, quantile_count, row_count).
        row_weights: The reciprocal of the sum of the two ratios, shape (quantile_count, row_count).
        weighted_coordinates: frequency·row_weight·z, shape (quantile_count, parameter_count, row_count).
        grams: Σ frequency·row_weight·z·zᵀ, shape (quantile_count, parameter_count, parameter_count).
    """

    coordinates: Floats
    slack_ratios: Floats
    row_weights: Floats
    weighted_coordinates: Floats
    grams: Floats

    @staticmethod
    def from_state(rows: WhitenedRows, state: Floats) -> "_NewtonSystem":
        slack_ratios = state[_SLACKS] / state[_DUALS]
        row_weights = 1 / (slack_ratios[0] + slack_ratios[1])
        weighted_coordinates = rows.coordinates * (row_weights * rows.frequencies)[:, None]
        grams = weighted_coordinates @ rows.coordinates.T
        return _NewtonSystem(rows.coordinates, slack_ratios, row_weights, weighted_coordinates, grams)

    def solve_direction(self, right_hand_side: Floats) -> tuple[Floats, Floats]:
        """Compute the search directions of the coefficients and of `state`, each with the shape of its variable.

        `right_hand_side` is the requested change in each complementarity product, divided by its dual variable, with
        shape (2, quantile_count, row_count).
        """
        working_response = right_hand_side[0] - right_hand_side[1]
        coef_direction = solve_regularized(self.grams, np.matvec(self.weighted_coordinates, working_response))
        dual_direction = self.row_weights * (working_response - coef_direction @ self.coordinates)
        negative_part_direction = right_hand_side[0] - self.slack_ratios[0] * dual_direction
        positive_part_direction = right_hand_side[1] + self.slack_ratios[1] * dual_direction
        state_direction = np.array([dual_direction, -dual_direction, negative_part_direction, positive_part_direction])
        return coef_direction, state_direction


def _compute_step_lengths(state: Floats, state_direction: Floats) -> Floats:
    """Compute the longest steps, at most 1, that keep `state` nonnegative, shape (4, quantile_count, 1).

    For each quantile, the two dual variables share one step length and the two slack variables share another.
    """
    relative_changes = (state_direction / state).reshape(2, 2, *state.shape[1:])
    min_relative_changes = relative_changes.min(axis=(1, 3))
    step_lengths = -1 / np.minimum(min_relative_changes, -1.0)
    return np.repeat(step_lengths, 2, axis=0)[:, :, None]


def _move_to_nearest_vertex(rows: WhitenedRows, coef: Floats, tolerance: float) -> Floats:
    """Adjust `coef` to make the residuals below `tolerance` zero, or return it unchanged if that is infeasible."""
    residuals = rows.compute_residuals(coef)
    basic_indices = np.flatnonzero(np.abs(residuals) < tolerance)
    if not len(basic_indices):
        return coef
    basic_design = rows.coordinates[:, basic_indices].T
    basic_residuals = residuals[basic_indices]
    correction = np.linalg.lstsq(basic_design, basic_residuals, rcond=_VERTEX_RCOND)[0]
    max_error = np.abs(basic_residuals - basic_design @ correction).max()
    return coef + correction if max_error < _VERTEX_TOLERANCE * tolerance else coef
