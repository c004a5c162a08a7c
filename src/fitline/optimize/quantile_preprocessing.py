"""Exact quantile regression of many rows by the preprocessing method of Portnoy and Koenker (1997).

Objective, for a quantile τ: minimize the check loss Σ frequency·r·(τ − 1[r < 0]) over the coefficients, where r is
the residual. A row with a large residual affects the solution only through the sign of that residual, so only the rows
with small residuals have to be in memory.

1. Compute a preliminary estimate from a sample.
2. In one pass, keep the band of rows whose residuals can change sign within a radius of that estimate. Aggregate the
   other rows into two pseudo-observations, one for each sign.
3. Solve the reduced problem by the interior-point method.
4. If its solution is within the radius, no aggregated residual has changed sign, so the solution is exact for all the
   rows. Otherwise recenter or widen the band, and repeat from step 2.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from fitline.arrays import Floats
from fitline.optimize.interior_point import solve_quantiles
from fitline.optimize.whitened_rows import TINY, WhitenedRows, WhitenedRowSource, solve_regularized

# Maps the rows of a reduced problem and the quantiles to coefficients of shape (quantile_count, parameter_count).
_ReducedSolver = Callable[[WhitenedRows, Floats], Floats]

_DIRECT_BASE_ROWS = 1500
_DIRECT_ROWS_PER_PARAMETER = 20

_MAX_NEWTON_ITERATIONS = 30
_HESSIAN_ROW_DIVISOR = 10
_HESSIAN_ROWS_PER_PARAMETER = 30
_HESSIAN_RIDGE = 1e-3  # relative to the mean of the diagonal
_STEP_LENGTHS = (1, 0.3, 0.1, 0.01)
_MIN_STEP_LENGTH_TO_CONTINUE = 0.3
_NEWTON_TOLERANCE = 0.01  # relative to the bandwidth

_MAX_BAND_ITERATIONS = 40
_BAND_BASE_ROWS = 300
_BAND_ROWS_PER_PARAMETER = 30
_SAMPLING_ERROR_MARGIN = 1.5
_BAND_GROWTH_AFTER_STEP = 1.5
_BAND_GROWTH_AFTER_REJECTION = 3
_MIN_RELATIVE_RADIUS = 1e-9


def fit_quantiles(source: WhitenedRowSource, sample: WhitenedRows, quantiles: Floats, row_count: int) -> Floats:
    """Compute coefficients of shape (quantile_count, parameter_count), with NaN where the solver does not converge.

    Args:
        source: All the rows.
        sample: A random sample of `source`, which may contain every row.
        quantiles: Quantiles that are close enough to share one band, which is centered on the fit of the first.
        row_count: The number of rows in `source`.
    """
    parameter_count, sample_size = sample.coordinates.shape
    is_complete_sample = sample_size == row_count
    if is_complete_sample and _is_directly_solvable(sample):
        return solve_quantiles(sample, quantiles)
    start = _compute_preliminary_estimate(sample, float(quantiles[0]), np.zeros(parameter_count))
    if is_complete_sample:
        return _solve_in_memory(sample, quantiles, start)

    # The band must cover both the sampling error of `start` and the range of the quantiles.
    dimension_factor = min(parameter_count, 4 * math.sqrt(parameter_count))
    sampling_fraction = _SAMPLING_ERROR_MARGIN * dimension_factor / math.sqrt(sample_size)
    band_fraction = sampling_fraction + 2 * float(np.ptp(quantiles))
    solve_reduced = partial(_solve_in_memory, start=np.zeros(parameter_count))
    return _solve_with_band(source, sample, quantiles, start, band_fraction, solve_reduced)


def _is_directly_solvable(rows: WhitenedRows) -> bool:
    """Return whether there are few enough rows to run the interior-point method without preprocessing."""
    parameter_count, row_count = rows.coordinates.shape
    return bool(row_count <= _DIRECT_BASE_ROWS + _DIRECT_ROWS_PER_PARAMETER * parameter_count)


def _compute_check_derivative(residuals: Floats, quantile: float) -> Floats:
    """Compute τ − 1[r < 0], the derivative of the check loss with respect to each residual."""
    derivative: Floats = np.subtract(quantile, residuals < 0)
    return derivative


def _compute_check_loss(residuals: Floats, frequencies: Floats, quantile: float) -> float:
    """Sum the absolute residuals, weighted by τ where they are positive and by 1 − τ where they are negative."""
    return float(frequencies @ (residuals * _compute_check_derivative(residuals, quantile)))


def _compute_preliminary_estimate(rows: WhitenedRows, quantile: float, start: Floats) -> Floats:
    """Approximate the optimum by Newton steps from `start`, shape (parameter_count,), with a backtracking line search.

    The check loss has no curvature, so the Hessian is a uniform-kernel estimate from the smallest absolute residuals.
    """
    parameter_count, row_count = rows.coordinates.shape
    bandwidth_rank = max(row_count // _HESSIAN_ROW_DIVISOR, _HESSIAN_ROWS_PER_PARAMETER * parameter_count)
    bandwidth_rank = min(row_count - 1, bandwidth_rank)
    coef = start
    residuals = rows.compute_residuals(coef)
    loss = _compute_check_loss(residuals, rows.frequencies, quantile)
    for _ in range(_MAX_NEWTON_ITERATIONS):
        magnitudes = np.abs(residuals)
        bandwidth = np.partition(magnitudes, bandwidth_rank)[bandwidth_rank] + TINY
        kernel_rows = rows.take_rows(np.flatnonzero(magnitudes <= bandwidth))
        gram = kernel_rows.compute_gram(np.ones(1))
        ridge = np.eye(parameter_count) * gram.trace() * _HESSIAN_RIDGE / parameter_count
        score = rows.coordinates @ (rows.frequencies * _compute_check_derivative(residuals, quantile))
        step = 2 * bandwidth * solve_regularized(gram + ridge, score)

        fitted_change = step @ rows.coordinates
        step_length, loss = _search_step_length(residuals, fitted_change, rows.frequencies, quantile, loss)
        coef = coef + step_length * step
        residuals = residuals - step_length * fitted_change
        if step_length < _MIN_STEP_LENGTH_TO_CONTINUE:
            break
        if np.linalg.norm(step) * np.median(kernel_rows.row_norms) < _NEWTON_TOLERANCE * bandwidth:
            break
    return coef


def _search_step_length(
    residuals: Floats, fitted_change: Floats, frequencies: Floats, quantile: float, current_loss: float
) -> tuple[float, float]:
    """Return the first of `_STEP_LENGTHS` that reduces the check loss, or 0 if none does, and the resulting loss."""
    for step_length in _STEP_LENGTHS:
        loss = _compute_check_loss(residuals - step_length * fitted_change, frequencies, quantile)
        if loss < current_loss:
            return step_length, loss
    return 0.0, current_loss


def _solve_in_memory(rows: WhitenedRows, quantiles: Floats, start: Floats) -> Floats:
    """Solve each quantile with its own narrow band. The result has shape (quantile_count, parameter_count)."""
    if _is_directly_solvable(rows):
        return solve_quantiles(rows, quantiles)

    band_fraction = (_BAND_BASE_ROWS + _BAND_ROWS_PER_PARAMETER * len(start)) / len(rows.target)
    coefs = []
    for quantile in quantiles:
        estimate = _compute_preliminary_estimate(rows, quantile, start)
        coefs.append(_solve_with_band(rows, rows, np.array([quantile]), estimate, band_fraction, solve_quantiles))
    return np.vstack(coefs)


def _solve_with_band(
    source: WhitenedRowSource,
    sample: WhitenedRows,
    quantiles: Floats,
    start: Floats,
    band_fraction: float,
    solve_reduced: _ReducedSolver,
) -> Floats:
    """Solve reduced problems, with a band that is initially centered on `start`, until a solution is within the radius.

    A solution outside the radius becomes the next center. If that increases the loss, the previous center is restored
    with a wider band. `band_fraction` is the initial fraction of `sample` in the band.

    Returns:
        Coefficients of shape (quantile_count, parameter_count), or NaN if the iteration limit is reached.
    """
    center = start
    previous_center = start
    previous_loss = math.inf
    for _ in range(_MAX_BAND_ITERATIONS):
        radius = _compute_band_radius(sample, center, band_fraction)
        band = source.map_reduce(partial(_extract_band, center, radius), _Band.merge)
        reduced_rows = band.build_reduced_rows()
        loss = _compute_check_loss(reduced_rows.target, reduced_rows.frequencies, quantiles[0])
        if loss > previous_loss:
            center = previous_center
            previous_loss = math.inf
            band_fraction *= _BAND_GROWTH_AFTER_REJECTION
            continue

        steps = solve_reduced(reduced_rows, quantiles)
        exceeds_radius = np.linalg.norm(steps, axis=1).max() > radius  # False for NaN, which is passed to the caller
        if not exceeds_radius:
            coefs: Floats = center + steps
            return coefs
        previous_center = center
        previous_loss = loss
        center = center + steps[0]
        band_fraction *= _BAND_GROWTH_AFTER_STEP
    return np.full((len(quantiles), len(start)), np.nan)


def _compute_band_radius(sample: WhitenedRows, center: Floats, band_fraction: float) -> float:
    """Compute the distance from `center` within which `band_fraction` of the residuals of `sample` can change sign."""
    if band_fraction >= 1:
        return math.inf
    distances = np.abs(sample.compute_residuals(center)) / (sample.row_norms + TINY)
    return float(max(np.quantile(distances, band_fraction), _MIN_RELATIVE_RADIUS * distances.mean()))


class _Band(NamedTuple):
    """The rows inside a band, and frequency-weighted sums over the rows above it and below it.

    Attributes:
        chunks: The rows inside the band, with their residuals at its center as the target.
        coordinate_sums: Shape (parameter_count, 2).
        residual_sums: Shape (2,).
        frequency_sums: Shape (2,).
    """

    chunks: list[WhitenedRows]
    coordinate_sums: Floats
    residual_sums: Floats
    frequency_sums: Floats

    def merge(self, other: "_Band") -> "_Band":
        return _Band(
            chunks=self.chunks + other.chunks,
            coordinate_sums=self.coordinate_sums + other.coordinate_sums,
            residual_sums=self.residual_sums + other.residual_sums,
            frequency_sums=self.frequency_sums + other.frequency_sums,
        )

    def build_reduced_rows(self) -> WhitenedRows:
        """Concatenate the rows inside the band and one pseudo-observation at the mean of each nonempty side."""
        divisors = np.maximum(self.frequency_sums, TINY)
        pseudo_observations = WhitenedRows(
            coordinates=self.coordinate_sums / divisors,
            target=self.residual_sums / divisors,
            frequencies=self.frequency_sums,
            row_indices=np.zeros(2, dtype=np.intp),
        )
        nonempty_sides = np.flatnonzero(self.frequency_sums)
        return WhitenedRows.concatenate([*self.chunks, pseudo_observations.take_rows(nonempty_sides)])


def _extract_band(center: Floats, radius: float, rows: WhitenedRows) -> _Band:
    """Keep the rows whose residuals can change sign within `radius` of `center`, and sum the others by sign."""
    residuals = rows.compute_residuals(center)
    half_widths = radius * (rows.row_norms + TINY)
    side_indicators = np.array([residuals > half_widths, residuals < -half_widths])
    side_frequencies = side_indicators * rows.frequencies
    band_indices = np.flatnonzero(np.abs(residuals) <= half_widths)
    return _Band(
        chunks=[replace(rows, target=residuals).take_rows(band_indices)],
        coordinate_sums=rows.coordinates @ side_frequencies.T,
        residual_sums=side_frequencies @ residuals,
        frequency_sums=side_frequencies.sum(axis=1),
    )
