"""S-estimation by a randomized search based on the Fast-S algorithm (Salibián-Barrera and Yohai, 2006).

Objective: minimize the M-estimate of scale of the residuals (`MScale`) over the coefficients. It is not convex, so the
search uses many starting points:

1. Subsample the rows if there are many.
2. Generate candidates: exact fits to elemental subsets (one random row for each parameter), and least-squares fits to
   halves of the rows.
3. In each of three rounds, improve every candidate by one step of iteratively reweighted least squares (IRLS), and
   keep those with the smallest scales.
4. Iterate the remaining candidates to convergence on all the rows, and return the one with the smallest scale.
"""

from dataclasses import replace

import numpy as np

from fitline.arrays import Floats, Ints
from fitline.optimize.m_estimation import (
    NORMAL_MAD,
    BisquareLoss,
    MScale,
    RobustSolution,
    compute_newton_scale_factor,
    fit_huber,
    solve_m_estimate,
)
from fitline.optimize.whitened_rows import TINY, WhitenedRows, solve_regularized

S_LOSS = BisquareLoss(1.54764)  # 50% breakdown point
MM_LOSS = BisquareLoss(4.685061)  # 95% efficiency under normal errors

_SUBSAMPLE_BASE_ROWS = 500
_SUBSAMPLE_ROWS_PER_PARAMETER = 20
_HIGH_LEVERAGE_RATIO = 3  # rows above this multiple of the mean leverage are oversampled

_MIN_SUBSETS = 20
_MAX_SUBSETS = 500
_OPERATION_BUDGET = 3e9  # for subset_count · parameter_count² · row_count
_SUBSETS_PER_MEDIAN_SPLIT = 8
_HUBER_START_THRESHOLD = 1.0

_FINALIST_COUNT = 3
_FIRST_ROUND_REDUCTION = 10
_SECOND_ROUND_REDUCTION = 40
_SCALE_ITERATIONS = 3
_MAX_OUTER_PRODUCT_ELEMENTS = 4e6

_SINGULAR_LOG_DETERMINANT = -12  # the threshold decreases by 1 for each parameter
_MAX_SINGULAR_FRACTION = 0.5
_MIN_SQUARED_DISTANCE = 1e-9  # of a linearly independent row from the span of the selected rows
_MIN_BASIS_NORM = 1e-5


def search_s_estimate(rows: WhitenedRows, rounding_error: float, seed: int) -> RobustSolution:
    """Search for the S-estimate of rows in memory. `rounding_error` is the floating-point error of a residual."""
    rng = np.random.default_rng(seed)
    parameter_count, row_count = rows.coordinates.shape
    subsample_size = _SUBSAMPLE_BASE_ROWS + _SUBSAMPLE_ROWS_PER_PARAMETER * parameter_count
    subsample = rows if row_count <= subsample_size else _sample_by_leverage(rows, subsample_size, rng)
    operations_per_subset = parameter_count**2 * len(subsample.target)
    subset_count = int(np.clip(_OPERATION_BUDGET / operations_per_subset, _MIN_SUBSETS, _MAX_SUBSETS))

    candidates = _generate_candidates(rows, subsample, subset_count, rounding_error, rng)
    retained_counts = (
        subset_count // _FIRST_ROUND_REDUCTION + _FINALIST_COUNT,
        subset_count // _SECOND_ROUND_REDUCTION + _FINALIST_COUNT,
        _FINALIST_COUNT,
    )
    for retained_count in retained_counts:
        candidates = _apply_irls_step(subsample, candidates, rounding_error)
        scales = _estimate_scales(subsample, np.abs(subsample.compute_residuals(candidates)), rounding_error)
        best_indices = np.argsort(scales, kind="stable")[:retained_count]
        candidates = candidates[best_indices]
        scales = scales[best_indices]

    scale_estimator = MScale(S_LOSS, rows.frequencies.sum() - parameter_count)
    solutions = (
        solve_m_estimate(rows, S_LOSS, scale_estimator, RobustSolution(coef, scale), rounding_error)
        for coef, scale in zip(candidates, scales, strict=True)
    )
    return min(solutions, key=lambda solution: solution.scale)


def _sample_by_leverage(rows: WhitenedRows, sample_size: int, rng: np.random.Generator) -> WhitenedRows:
    """Sample approximately `sample_size` rows, and weight each by its inverse inclusion probability.

    High-leverage rows, such as those of a rare level, are oversampled.
    """
    squared_norms = rows.row_norms**2
    oversampling = np.maximum(1, squared_norms / np.mean(squared_norms) / _HIGH_LEVERAGE_RATIO)
    probabilities = np.minimum(1, sample_size / len(rows.target) * oversampling)
    indices = np.flatnonzero(rng.random(len(probabilities)) < probabilities)
    sample = rows.take_rows(indices)
    return replace(sample, frequencies=sample.frequencies / probabilities[indices])


def _generate_candidates(
    rows: WhitenedRows, subsample: WhitenedRows, subset_count: int, rounding_error: float, rng: np.random.Generator
) -> Floats:
    """Generate starting coefficients, shape (candidate_count, parameter_count).

    The last candidate is a Huber fit to all `rows` if the operation budget limited `subset_count`, and zero otherwise.
    """
    elemental_fits = _fit_elemental_subsets(subsample, subset_count, rng)
    split_weights = _build_median_split_weights(subsample, subset_count // _SUBSETS_PER_MEDIAN_SPLIT)
    split_fits = _fit_weighted_least_squares(subsample, split_weights, subsample.target)
    if subset_count < _MAX_SUBSETS:
        deterministic_start = fit_huber(rows, _HUBER_START_THRESHOLD, rounding_error).coef
    else:
        deterministic_start = np.zeros(len(rows.coordinates))
    return np.vstack([elemental_fits, split_fits, deterministic_start])


def _apply_irls_step(rows: WhitenedRows, candidates: Floats, rounding_error: float) -> Floats:
    """Return `candidates`, shape (candidate_count, parameter_count), after one IRLS step under `S_LOSS`."""
    residuals = rows.compute_residuals(candidates)
    magnitudes = np.abs(residuals)
    magnitudes /= _estimate_scales(rows, magnitudes, rounding_error)[:, None]
    weights = S_LOSS.compute_weight_and_curvature(magnitudes)[0]
    return candidates + _fit_weighted_least_squares(rows, weights, residuals)


def _estimate_scales(rows: WhitenedRows, magnitudes: Floats, rounding_error: float) -> Floats:
    """Approximate the M-estimate of scale of each candidate by a few Newton steps from the median absolute residual.

    `magnitudes` holds the absolute residuals, shape (candidate_count, row_count). The result has shape
    (candidate_count,).
    """
    candidate_count, row_count = magnitudes.shape
    parameter_count = len(rows.coordinates)
    target_rho_sum = (rows.frequencies.sum() - parameter_count) / 2
    median_index = min((row_count + parameter_count) // 2, row_count - 1)
    scales: Floats = np.partition(magnitudes, median_index, axis=1)[:, median_index] / NORMAL_MAD
    scales = scales + rounding_error / 2 + TINY
    min_scale = rounding_error / 2 + TINY
    iteration_count = 1 if candidate_count > _MAX_SUBSETS // 2 else _SCALE_ITERATIONS
    for _ in range(iteration_count):
        rho_sums, log_derivative_sums = (
            values @ rows.frequencies for values in S_LOSS.compute_rho_and_log_derivative(magnitudes / scales[:, None])
        )
        scale_factors = compute_newton_scale_factor(rho_sums - target_rho_sum, log_derivative_sums)
        scales = np.maximum(scales * scale_factors, min_scale)
    return scales


def _fit_weighted_least_squares(rows: WhitenedRows, weights: Floats, targets: Floats) -> Floats:
    """Solve one weighted least-squares problem for each row of `weights`.

    `weights` has shape (fit_count, row_count), and `targets` must broadcast to that shape. The result has shape
    (fit_count, parameter_count).
    """
    coordinates = rows.coordinates
    parameter_count, row_count = coordinates.shape
    total_weights = weights * rows.frequencies
    if parameter_count * parameter_count * row_count < _MAX_OUTER_PRODUCT_ELEMENTS:
        outer_products = (coordinates[:, None] * coordinates).reshape(-1, row_count)
        grams = (total_weights @ outer_products.T).reshape(-1, parameter_count, parameter_count)
        del outer_products  # reduces peak memory during the solve
    else:
        grams = np.array([(coordinates * fit_weights) @ coordinates.T for fit_weights in total_weights])
    return solve_regularized(grams, (total_weights * targets) @ coordinates.T)


def _build_median_split_weights(rows: WhitenedRows, max_splits: int) -> Floats:
    """Build 0/1 weights that select the rows on each side of the median of the target, and of each coordinate.

    A cluster of outliers is absent from some of these halves. The result has shape (2 · split_count, row_count).
    """
    split_variables = np.vstack([rows.target, rows.coordinates])[:max_splits]
    is_lower_half = split_variables <= np.median(split_variables, axis=1, keepdims=True)
    return np.vstack([is_lower_half, ~is_lower_half]).astype(np.float64)


def _fit_elemental_subsets(rows: WhitenedRows, subset_count: int, rng: np.random.Generator) -> Floats:
    """Fit random subsets of parameter_count rows exactly. The result has shape (subset_count, parameter_count)."""
    parameter_count, row_count = rows.coordinates.shape
    random_ranks = rng.random((subset_count, parameter_count)) * rows.frequencies.sum()
    subset_indices = np.searchsorted(np.cumsum(rows.frequencies), random_ranks).clip(max=row_count - 1)

    unit_vectors = rows.coordinates / np.where(rows.row_norms > 0, rows.row_norms, 1.0)
    log_determinants = np.linalg.slogdet(unit_vectors.T[subset_indices]).logabsdet
    is_singular = log_determinants < _SINGULAR_LOG_DETERMINANT - parameter_count
    if is_singular.mean() > _MAX_SINGULAR_FRACTION:
        subset_indices = _sample_nonsingular_subsets(unit_vectors, rows.frequencies, subset_count, rng)

    design_matrices = rows.coordinates.T[subset_indices]
    grams = design_matrices.swapaxes(1, 2) @ design_matrices
    return solve_regularized(grams, np.vecmat(rows.target[subset_indices], design_matrices))


def _sample_nonsingular_subsets(
    unit_vectors: Floats, frequencies: Floats, subset_count: int, rng: np.random.Generator
) -> Ints:
    """Sample subsets of linearly independent rows (nonsingular subsampling, by Koller and Stahel).

    Each row is drawn from those outside the span of the rows already selected, so a subset contains every level.

    Args:
        unit_vectors: Coordinates normalized to unit norm for each row, shape (parameter_count, row_count).
        frequencies: Sampling weights, shape (row_count,).
        subset_count: Number of subsets to draw.
        rng: Source of the random row priorities.

    Returns:
        Row indices, shape (subset_count, parameter_count).
    """
    parameter_count, row_count = unit_vectors.shape
    priorities = frequencies / rng.exponential(size=(subset_count, row_count))
    # The squared distance of each row from the span of each subset's selected rows.
    squared_distances = np.tile(np.square(unit_vectors).sum(axis=0), (subset_count, 1))
    basis = np.zeros((subset_count, parameter_count, parameter_count))
    subset_indices = np.zeros((subset_count, parameter_count), dtype=np.intp)
    for rank in range(parameter_count):
        subset_indices[:, rank] = np.where(squared_distances > _MIN_SQUARED_DISTANCE, priorities, 0.0).argmax(axis=1)
        # Extend each orthonormal basis by one Gram-Schmidt step.
        selected_vectors = unit_vectors.T[subset_indices[:, rank]]
        projections = np.vecmat(np.matvec(basis[:, :rank], selected_vectors), basis[:, :rank])
        orthogonal_vectors = selected_vectors - projections
        orthogonal_norms = np.linalg.norm(orthogonal_vectors, axis=1, keepdims=True)
        basis[:, rank] = orthogonal_vectors / np.maximum(orthogonal_norms, _MIN_BASIS_NORM)
        squared_distances -= np.square(basis[:, rank] @ unit_vectors)
    return subset_indices
