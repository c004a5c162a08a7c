"""Empirical quantiles of the prediction error, estimated without assuming normality or constant variance.

Held-out errors are binned by fitted value. The location, scale and distribution of each bin are shrunk toward those of
all bins, the more so the fewer rows the bin has. Where rows are few, the pooled distribution is in turn shrunk toward
Student's t.
"""

import math
from dataclasses import dataclass

import numpy as np

from fitline.arrays import Floats, Ints, compute_norms, divide_or_nan
from fitline.data.aggregation import Aggregation, ColumnRequest
from fitline.data.batch import Batch
from fitline.data.table import Table
from fitline.data.views import sample_rows
from fitline.design.design_batch import DesignBatch
from fitline.design.design_spec import DesignSpec
from fitline.design.fitted_rows import UNIT_LEVERAGE_THRESHOLD, FittedRows, build_fitted_rows_request
from fitline.design.folds import FoldModels
from fitline.distributions import compute_normal_cdf, compute_t_quantiles
from fitline.estimators.base import EstimatorResult
from fitline.estimators.losses import ResidualLoss, SquaredLoss
from fitline.formula.terms import Formula
from fitline.linalg.solution import Solution

_NORMAL_SCORES = np.linspace(-3.5, 3.5, 29)  # quantiles are stored at the normal probabilities of these scores
_CENTRAL_SCORE_INDICES = slice(6, -6)  # the scores from −2 to 2

_SAMPLE_ROW_COUNT = 20_000
_MAX_REPEATED_ROW_COUNT = 5 * _SAMPLE_ROW_COUNT  # after the rows are repeated by their frequency weights
_ERROR_FIELD_COUNT = 5  # the rows of an array from `_stack_errors`
_MIN_ERROR_COUNT = 4
_MIN_LOWER_BOUND_ROW_COUNT = 100  # from which a nonnegative sample implies a nonnegative target
_MAX_BIN_COUNT = 16
_MIN_ROWS_PER_BIN = 25
_BIN_COUNT_DIVISOR = 5  # of the square root of the row count
_TIE_TOLERANCE = 1e-12  # relative to the largest target
_WIDENING_Z_SCORE = 1.5
_WIDENING_EXPONENT = 2
_MIN_RELATIVE_SCALE = 1e-3  # of a bin, relative to the largest
_MIN_SCALE = 1e-300

# The row counts at which an empirical statistic and its shrinkage target have equal weights.
_SCALE_PRIOR_ROW_COUNT = 8
_LOCATION_PRIOR_ROW_COUNT = 40
_SHAPE_PRIOR_ROW_COUNT = 100
_TAIL_PRIOR_ROW_COUNT = 3

# The weight of a bin's statistic against the interpolation of its neighbors rises from this minimum to 1.
_MIN_LOCAL_WEIGHT = 0.4
_LOCAL_PRIOR_MULTIPLIER = 50


@dataclass(frozen=True)
class ErrorQuantiles:
    """The quantiles of the prediction error as a function of the fitted value.

    Attributes:
        bin_centers: The mean fitted value of each bin, in increasing order, shape (bin_count,).
        quantiles: The error quantiles at `_NORMAL_SCORES` for a row of weight 1, shape (bin_count, score_count).
        fitted_range: The minimum and maximum fitted values.
        target_lower_bound: A value that no training target fell below, or −inf. It applies within `fitted_range`.
        needs_leverage_adjustment: Whether the errors were standardized to zero leverage, so that the variance due to a
            new row's leverage must be added.
        max_widening: The largest factors by which the quantiles are extrapolated below and above the outer bins.
    """

    bin_centers: Floats
    quantiles: Floats
    fitted_range: tuple[float, float]
    target_lower_bound: float
    needs_leverage_adjustment: bool
    max_widening: tuple[float, float]

    def list_breakpoints(self) -> Floats:
        """List fitted values between which, and beyond which, the quantiles are linear."""
        margin = float(np.ptp(self.bin_centers)) or 1.0
        distances = []
        for side in (0, -1):
            rate = self._compute_widening_rate(side)
            limit_distance = (self.max_widening[side] - 1) / rate if rate else 0.0
            distances.append(limit_distance if 0 < limit_distance < math.inf else margin)
        first = self.bin_centers[0] - distances[0]
        last = self.bin_centers[-1] + distances[-1]
        breakpoints: Floats = np.r_[first - margin, first, self.bin_centers, last, last + margin]
        return breakpoints

    def interpolate_quantile(self, fitted: Floats, normal_score: float) -> Floats:
        """Interpolate the error quantile at a normal score, for each of the `fitted` values.

        Beyond the outer bins, a trend that widens the distribution is extrapolated, and one that narrows it is not.
        """
        bin_quantiles = np.array([_extrapolate_linearly(normal_score, _NORMAL_SCORES, row) for row in self.quantiles])
        quantiles: Floats = np.interp(fitted, self.bin_centers, bin_quantiles)
        for side, distances in ((0, self.bin_centers[0] - fitted), (-1, fitted - self.bin_centers[-1])):
            factors = 1 + distances.clip(0) * self._compute_widening_rate(side)
            quantiles *= factors.clip(max=self.max_widening[side])
        return quantiles

    def _compute_widening_rate(self, outer_index: int) -> float:
        """Compute the relative growth in width, per unit of the fitted value, from a middle bin to bin 0 or −1."""
        middle_index = len(self.bin_centers) // 2 + outer_index
        widths = np.ptp(self.quantiles[:, _CENTRAL_SCORE_INDICES], axis=1)
        if not widths[outer_index] > widths[middle_index]:
            return 0.0
        center_distance = abs(self.bin_centers[outer_index] - self.bin_centers[middle_index])
        return float((1 - widths[middle_index] / widths[outer_index]) / center_distance)


@dataclass(frozen=True)
class ErrorSummary:
    """Unweighted statistics of the errors, in the units of the untransformed target.

    Attributes:
        median_relative_error: The median of |prediction − actual| / |actual|.
        is_held_out: Whether the errors are cross-validated instead of training residuals.
        loss_r2: The fraction of a constant's loss that the fit removes. It is NaN for the squared loss.
    """

    rmse: float
    median_absolute_error: float
    median_relative_error: float
    is_held_out: bool
    loss_r2: float = math.nan


@dataclass(frozen=True)
class ErrorSample:
    """The targets and errors of a sample of rows, on the scale of the transformed target. Each has shape (row_count,).

    Attributes:
        weights: The precision weights.
        standardized_errors: The cross-validated or leave-one-out errors, scaled to weight 1 and zero leverage. They are
            NaN for rows with leverage 1.
        is_held_out: Whether `residuals` are held-out errors too.
    """

    observed: Floats
    residuals: Floats
    weights: Floats
    standardized_errors: Floats
    is_held_out: bool


def _stack_errors(design_batch: DesignBatch, row_indices: Ints | slice, residuals: Floats, leverage: Floats) -> Floats:
    """Stack the four arrays of an `ErrorSample` and the frequency weights of some rows, shape (5, row_count)."""
    ones = np.ones(len(residuals))
    weights = ones if design_batch.weights is None else design_batch.weights[row_indices]
    frequency_weights = ones if design_batch.counts is None else design_batch.counts[row_indices]
    # For the residual e and the leverage h, the error e / (1 − h) has 1 + h / (1 − h) times the error variance.
    leverage_complement = np.where(leverage < UNIT_LEVERAGE_THRESHOLD, 1 - leverage, np.nan)
    standardized_errors = residuals * np.sqrt(weights / leverage_complement)
    observed = design_batch.observed_target[row_indices]
    return np.array([observed, residuals, weights, standardized_errors, frequency_weights])


@dataclass(frozen=True)
class _ErrorAggregation(Aggregation[list[Floats]]):
    """Collect the arrays of `_stack_errors`, from `fold_models` if there are any, or else from `solution`.

    Attributes:
        has_leverage: Whether the estimator defines leverage. Otherwise it is taken as zero.
    """

    design_spec: DesignSpec
    solution: Solution
    fold_models: FoldModels | None
    has_leverage: bool

    @property
    def required_columns(self) -> ColumnRequest:
        return (
            self.fold_models.build_column_request() if self.fold_models else build_fitted_rows_request(self.design_spec)
        )

    def compute_batch(self, batch: Batch) -> list[Floats]:
        if self.fold_models:
            return [
                _stack_errors(design_batch, row_indices, errors, np.zeros(len(errors)))
                for _, design_batch, row_indices, errors in self.fold_models.iter_held_out_residuals(batch)
            ]
        rows = FittedRows.from_complete_cases(batch, self.design_spec, self.solution)
        if self.has_leverage:
            leverage = np.nan_to_num(rows.leverage)
        else:
            weights = rows.design_batch.weights
            leverage = rows.fixed_effect_leverage * (
                np.ones(rows.design_batch.row_count) if weights is None else weights
            )
        return [_stack_errors(rows.design_batch, slice(None), rows.residuals, leverage)]

    def merge(self, earlier: list[Floats], later: list[Floats]) -> list[Floats]:
        earlier.extend(later)
        return earlier


def sample_errors(table: Table, result: EstimatorResult) -> ErrorSample:
    """Sample the errors of up to 20,000 rows: from the result's fold models if it has any, or else by leave-one-out."""
    design_spec = result.design_spec
    if design_spec.fixed_effects and result.estimating_equations and result.factorization:
        design_spec = result.estimating_equations.design_spec  # it has each row's levels, which saves the lookup
    has_frequency_weights = bool(design_spec.design.weighting.count_column)
    row_count = table.count() if has_frequency_weights else result.training_summary.row_count

    aggregation = _ErrorAggregation(design_spec, result.solution, result.fold_models, bool(result.factorization))
    sample = table.try_sample_in_source(_SAMPLE_ROW_COUNT / row_count) or sample_rows(
        table, row_count, _SAMPLE_ROW_COUNT
    )
    chunks = sample.try_aggregate(aggregation) or []
    stacked = np.hstack([np.empty((_ERROR_FIELD_COUNT, 0)), *chunks])
    if has_frequency_weights:
        frequency_weights = stacked[-1]
        sampling_fraction = min(1.0, _MAX_REPEATED_ROW_COUNT / frequency_weights.sum())
        cumulative_counts = np.rint(np.cumsum(frequency_weights) * sampling_fraction)
        stacked = np.repeat(stacked, np.diff(cumulative_counts, prepend=0).astype(np.intp), axis=1)
    observed, residuals, weights, standardized_errors, _ = stacked
    return ErrorSample(observed, residuals, weights, standardized_errors, result.fold_models is not None)


def _compute_loss_r2(sample: ErrorSample, loss: ResidualLoss) -> float:
    if isinstance(loss, SquaredLoss):
        return math.nan
    constant = np.quantile(sample.observed, loss.quantile or 0.5, method="inverted_cdf", weights=sample.weights)
    null_loss = loss.compute_losses(sample.observed - constant, sample.weights).sum()
    return 1 - float(divide_or_nan(loss.compute_losses(sample.residuals, sample.weights).sum(), null_loss))


def summarize_errors(sample: ErrorSample, formula: Formula, loss: ResidualLoss) -> ErrorSummary | None:
    """Summarize the errors in the units of the untransformed target. Return None for an empty sample."""
    if not len(sample.observed):
        return None
    actual = formula.transform.inverse(sample.observed)
    if formula.is_transformed:
        absolute_errors = np.abs(actual - formula.transform.inverse(sample.observed - sample.residuals))
    else:
        absolute_errors = np.abs(sample.residuals)
    rmse = math.inf
    if np.isfinite(absolute_errors).all():
        rmse = float(compute_norms(absolute_errors)) / math.sqrt(len(absolute_errors))
    relative_errors = divide_or_nan(absolute_errors, np.abs(actual))
    return ErrorSummary(
        rmse,
        float(np.median(absolute_errors)),
        float(np.median(relative_errors)),
        sample.is_held_out,
        _compute_loss_r2(sample, loss),
    )


def estimate_error_quantiles(sample: ErrorSample, residual_df: float, is_transformed: bool) -> ErrorQuantiles | None:
    """Estimate the error quantiles along the fitted values. Return None if the errors are too few or all zero."""
    is_finite = np.isfinite(sample.standardized_errors)
    errors = sample.standardized_errors[is_finite]
    if len(errors) < _MIN_ERROR_COUNT or not errors.any():
        return None
    max_error = float(np.abs(errors).max())
    errors = errors / max_error

    # A leave-one-out fitted value would not do: where the features are weak, the row's own target determines its rank.
    fitted = (sample.observed - sample.residuals)[is_finite]
    bins = _create_bins(fitted, _TIE_TOLERANCE * np.abs(sample.observed).max())
    bin_centers = np.array([fitted[row_indices].mean() for row_indices in bins])
    bin_sizes = np.array([len(row_indices) for row_indices in bins])

    means = np.array([errors[row_indices].mean() if len(bins) > 2 else errors.mean() for row_indices in bins])
    locations = _smooth_bin_statistics(means, bin_centers, bin_sizes, _LOCATION_PRIOR_ROW_COUNT)
    deviations = errors - np.interp(fitted, bin_centers, locations)

    mean_deviations = np.array([np.abs(deviations[row_indices]).mean() for row_indices in bins])
    log_scales = np.log(mean_deviations.clip(_MIN_RELATIVE_SCALE * mean_deviations.max() + _MIN_SCALE))
    scales = np.exp(_smooth_bin_statistics(log_scales, bin_centers, bin_sizes, _SCALE_PRIOR_ROW_COUNT))
    standardized = deviations / np.interp(fitted, bin_centers, scales)

    pooled_quantiles = _compute_pooled_quantiles(standardized, max(1.0, min(residual_df, len(errors) / len(bins))))
    if len(bins) > 1:
        shapes = np.array([_compute_bin_quantiles(standardized[row_indices], pooled_quantiles) for row_indices in bins])
    else:
        shapes = np.array([pooled_quantiles])

    is_nonnegative = not is_transformed and len(errors) >= _MIN_LOWER_BOUND_ROW_COUNT and sample.observed.min() >= 0
    return ErrorQuantiles(
        bin_centers=bin_centers,
        quantiles=(locations[:, None] + scales[:, None] * shapes) * max_error,
        fitted_range=(float(fitted.min()), float(fitted.max())),
        target_lower_bound=0.0 if is_nonnegative else -math.inf,
        needs_leverage_adjustment=not sample.is_held_out,
        max_widening=(
            _limit_widening(scales, bin_sizes, 0, len(bins) // 2),
            _limit_widening(scales, bin_sizes, -1, len(bins) // 2 - 1),
        ),
    )


def _create_bins(fitted: Floats, tie_tolerance: float) -> list[Ints]:
    """Split the row indices into bins of similar size by `fitted`, keeping equal values in one bin."""
    row_count = len(fitted)
    target_count = min(row_count / _MIN_ROWS_PER_BIN, math.sqrt(row_count) / _BIN_COUNT_DIVISOR)
    bin_count = int(np.clip(target_count, 1, _MAX_BIN_COUNT))
    row_order = np.argsort(fitted, kind="stable")
    candidates = np.flatnonzero(np.diff(fitted[row_order]) > tie_tolerance) + 1
    boundaries = [0]
    for index in range(1, bin_count if len(candidates) else 0):
        boundary = int(candidates[np.abs(candidates - index * row_count / bin_count).argmin()])
        if min(boundary - boundaries[-1], row_count - boundary) >= _MIN_ROWS_PER_BIN / 2:
            boundaries.append(boundary)
    return np.split(row_order, boundaries[1:])


def _limit_widening(scales: Floats, bin_sizes: Ints, outer_index: int, middle_index: int) -> float:
    """Return the largest factor by which to extrapolate an outer bin's width: 1 unless it is significantly wider."""
    ratio = float(scales[outer_index] / scales[middle_index])
    standard_error = math.sqrt(1 / bin_sizes[outer_index] + 1 / bin_sizes[middle_index])  # of the log ratio, roughly
    return ratio**_WIDENING_EXPONENT if math.log(ratio) > _WIDENING_Z_SCORE * standard_error else 1.0


def _smooth_bin_statistics(values: Floats, bin_centers: Floats, bin_sizes: Ints, prior_row_count: float) -> Floats:
    """Shrink each bin's value toward the interpolation of its neighbors, and toward the mean of all bins.

    Args:
        prior_row_count: The bin size at which the mean of all bins has a weight of one half.
    """
    neighbor_distances = bin_centers[2:] - bin_centers[:-2]
    fractions = np.nan_to_num(divide_or_nan(np.diff(bin_centers)[:-1], neighbor_distances), nan=0.5)
    interpolated = values.copy()
    interpolated[1:-1] = values[:-2] + fractions * (values[2:] - values[:-2])

    size_fractions = bin_sizes / (bin_sizes + _LOCAL_PRIOR_MULTIPLIER * prior_row_count)
    local_weights = size_fractions * (1 - _MIN_LOCAL_WEIGHT) + _MIN_LOCAL_WEIGHT
    local_values = local_weights * values + (1 - local_weights) * interpolated

    bin_weights = bin_sizes / (bin_sizes + prior_row_count)
    smoothed: Floats = bin_weights * local_values + (1 - bin_weights) * np.average(values, weights=bin_sizes)
    return smoothed


def _compute_pooled_quantiles(errors: Floats, df: float) -> Floats:
    """Blend the empirical quantiles at `_NORMAL_SCORES` with Student's t, by the number of rows beyond each.

    The empirical ones use Weibull plotting positions: a new row falls below rank p·(n + 1) of n with probability p.
    """
    tail_probabilities = compute_normal_cdf(-np.abs(_NORMAL_SCORES))
    root_mean_square = math.sqrt(np.mean(errors**2))
    t_quantiles = -np.sign(_NORMAL_SCORES) * compute_t_quantiles(tail_probabilities, df) * root_mean_square
    empirical_quantiles = np.quantile(errors, compute_normal_cdf(_NORMAL_SCORES), method="weibull")
    tail_counts = tail_probabilities * len(errors)
    empirical_weights = np.where(tail_counts >= 1, 1 / (1 + (_TAIL_PRIOR_ROW_COUNT / tail_counts) ** 2), 0.0)
    blended = empirical_weights * empirical_quantiles + (1 - empirical_weights) * t_quantiles

    # Enforce monotonicity from the median outward, so that the tails can only widen.
    median_index = len(_NORMAL_SCORES) // 2
    lower_tail = np.minimum.accumulate(blended[median_index::-1])[:0:-1]
    upper_tail = np.maximum.accumulate(blended[median_index:])
    return np.concatenate([lower_tail, upper_tail])


def _compute_bin_quantiles(errors: Floats, pooled_quantiles: Floats) -> Floats:
    """Invert a mixture of the bin's empirical distribution and the pooled one, which bounds the error in coverage."""
    sorted_errors = np.sort(errors)
    grid = np.sort(np.r_[sorted_errors, pooled_quantiles])
    plotting_positions = np.arange(1, len(errors) + 1) / (len(errors) + 1)
    bin_cdf = np.interp(grid, np.r_[grid[0], sorted_errors, grid[-1]], np.r_[0.0, plotting_positions, 1.0])
    pooled_cdf = compute_normal_cdf(np.interp(grid, pooled_quantiles, _NORMAL_SCORES))
    bin_weight = len(errors) / (len(errors) + _SHAPE_PRIOR_ROW_COUNT)
    mixture_cdf = bin_weight * bin_cdf + (1 - bin_weight) * pooled_cdf
    quantiles: Floats = np.interp(compute_normal_cdf(_NORMAL_SCORES), mixture_cdf, grid)
    return quantiles


def _extrapolate_linearly(point: float, knots: Floats, values: Floats) -> float:
    """Evaluate the piecewise linear function through `knots` and `values`, extending its outer segments."""
    index = int(np.clip(np.searchsorted(knots, point) - 1, 0, len(knots) - 2))
    fraction = (point - knots[index]) / (knots[index + 1] - knots[index])
    return float(values[index] + fraction * (values[index + 1] - values[index]))
