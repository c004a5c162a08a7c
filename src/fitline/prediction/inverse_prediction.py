"""Inverse prediction (calibration): the input values that are consistent with an observed target (Fieller, 1954)."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import ArrayLike

from fitline.arrays import Floats, Ints, Mask
from fitline.data.batch import Batch
from fitline.distributions import find_boundary
from fitline.errors import DataError, FitlineError, FormulaError, format_count, format_name_list, warn
from fitline.formula.expression import Node, get_input_columns
from fitline.formula.operations import evaluate_node
from fitline.formula.parser import parse_equation
from fitline.optimize.whitened_rows import TINY
from fitline.prediction.intervals import compute_intervals
from fitline.results.fitted_model import FittedModel

# Distances of the outer grid points from the ends of the training range, in multiples of its width.
_EXTRAPOLATION_DISTANCES = np.geomspace(1e-3, 1e12, 150)
# Fractions of a positive minimum. They resolve the edge of a logarithm's domain.
_NEAR_ZERO_FRACTIONS = np.geomspace(1e-12, 1, 50)[:-1]
_INTERIOR_POINT_COUNT = 300
_MAX_CURVE_CHANGE = 1e300  # keeps their sum finite
_CHUNK_SIZE = 5000  # observed values
_WEIGHT_COLUMN = "\0weight"  # Cannot collide with a column of the data.


class _PredictionBand(NamedTuple):
    """The predictions and the limits of their prediction intervals, each of shape (point_count,)."""

    predictions: Floats
    lower: Floats
    upper: Floats


_BandFunction = Callable[[Floats], _PredictionBand]


def compute_inverse_predictions(
    fit: FittedModel, values: ArrayLike, level: float, weights: ArrayLike | None
) -> pl.DataFrame:
    """Tabulate the input that predicts each observed value, and the inputs whose prediction intervals cover it."""
    names = (*fit.design.formula.feature_columns, *fit.design.formula.fixed_effect_columns)
    if len(names) != 1 or names != fit.design.numeric_inputs:
        raise FitlineError(
            f"Only a model of one numeric input can be inverted; this model has {format_name_list(names) or 'none'}."
        )
    try:
        observed = np.asarray(values, dtype=np.float64).ravel()
        precisions = np.broadcast_to(np.asarray(np.nan if weights is None else weights, np.float64), observed.shape)
    except ValueError as error:
        raise DataError("`values` must be numeric, and `weights` must be one number or one for each value.") from error
    input_name = names[0]
    minimum, maximum = fit.training_summary.row_summary.ranges.get(input_name, (-1.0, 1.0))
    if minimum == maximum:
        raise FitlineError(f"`{input_name}` is constant in the training data, so the model cannot be inverted.")

    grid = _build_search_grid(minimum, maximum)
    is_finite = np.isfinite(observed)
    result = np.full((3, len(observed)), np.nan)
    distinct_weights = [None] if weights is None else np.unique(precisions)
    for weight in distinct_weights:
        compute_band = partial(_compute_band, fit, level, _get_training_weight(fit) if weight is None else weight)
        indices = np.flatnonzero(is_finite if weight is None else is_finite & (precisions == weight))
        for chunk in np.array_split(indices, 1 + len(indices) // _CHUNK_SIZE):
            result[:, chunk] = _invert_band(compute_band, grid, (minimum, maximum), observed[chunk])

    estimates, lower, upper = result
    unsolved_count = int((np.isnan(estimates) & is_finite).sum())
    if unsolved_count:
        warn(
            f"The estimate is NaN for {format_count(unsolved_count, 'value')} that the fitted curve reaches never, "
            "or more than once in the training range."
        )
    outside_count = int(((estimates < minimum) | (estimates > maximum)).sum())
    if outside_count:
        warn(
            f"{format_count(outside_count, 'estimate')} fell outside the training range of `{input_name}` "
            f"({minimum:g} to {maximum:g})."
        )
    return pl.DataFrame({"estimate": estimates, "ci_low": lower, "ci_high": upper})


def _build_search_grid(minimum: float, maximum: float) -> Floats:
    """Build sorted input values that are evenly spaced in the training range and geometrically spaced outside it."""
    distances = (maximum - minimum) * _EXTRAPOLATION_DISTANCES
    near_zero = minimum * _NEAR_ZERO_FRACTIONS if minimum > 0 else np.zeros(1)
    interior = np.linspace(minimum, maximum, _INTERIOR_POINT_COUNT)
    return np.unique(np.concatenate([minimum - distances, near_zero, interior, maximum + distances]))


def _get_training_weight(fit: FittedModel) -> Node | float:
    """Return 1 for an unweighted model, or its weights if they are an expression of the input, such as 1 / dose^2."""
    if fit.design.weighting.weight_column is None:
        return 1.0
    with suppress(FormulaError):
        node = parse_equation(fit.design.weighting.weight_column)[0]
        if get_input_columns(node) == fit.design.formula.feature_columns:
            return node
    raise FitlineError("The model was fitted with weights, so each observed value needs a weight. Pass `weights`.")


def _compute_band(fit: FittedModel, level: float, weight: Node | float, inputs: Floats) -> _PredictionBand:
    batch = Batch(0, len(inputs), {fit.design.formula.feature_columns[0]: inputs}, fit.design.schemas)
    precisions = evaluate_node(weight, batch).clip(0) if isinstance(weight, Node) else np.full(len(inputs), weight)
    rows = fit.evaluate_all_rows(batch.with_columns({_WEIGHT_COLUMN: precisions}))
    columns = compute_intervals(fit, rows, level, _WEIGHT_COLUMN)
    return _PredictionBand(columns["prediction"], columns["pi_low"], columns["pi_high"])


def _invert_band(
    compute_band: _BandFunction, grid: Floats, training_range: tuple[float, float], observed: Floats
) -> Floats:
    """Bracket each observed value on `grid`, nearest to the training range, and refine by bisection.

    Returns:
        The estimates, lower limits and upper limits, shape (3, len(observed)). They are NaN for a value that the curve
        never reaches, or reaches more than once in the training range.
    """
    band = compute_band(grid)
    is_defined = np.isfinite(band.predictions)
    grid = grid[is_defined]
    band = _PredictionBand(*(values[is_defined] for values in band))

    # Segment i lies between grid points i and i + 1.
    has_crossing = np.diff(band.predictions > observed[:, None], axis=1)
    distances = _measure_extrapolation(grid, band.predictions, training_range, observed)
    segments = np.where(has_crossing, distances, np.inf).argmin(axis=1)
    estimates = find_boundary(lambda x: compute_band(x).predictions > observed, grid[segments], grid[segments + 1])
    lower, upper = _find_interval_limits(compute_band, grid, band, observed, estimates, segments)

    interior_crossing_counts = (has_crossing & (distances == 0)).sum(axis=1)
    is_unique = has_crossing.any(axis=1) & (interior_crossing_counts < 2)
    has_interval = is_unique & np.isfinite(band.lower).any()
    return np.where([is_unique, has_interval, has_interval], [estimates, lower, upper], np.nan)


def _measure_extrapolation(
    grid: Floats, predictions: Floats, training_range: tuple[float, float], observed: Floats
) -> Floats:
    """Measure how far the curve rises and falls from the training range to a root in each segment; 0 within the range.

    Unlike a distance in the input, this is the same on any scale of the input, such as its logarithm.

    Returns:
        Shape (observed_count, segment_count).
    """
    is_left = grid[:-1] < training_range[0]
    is_right = grid[1:] > training_range[1]
    changes = np.abs(np.diff(predictions)).clip(max=_MAX_CURVE_CHANGE)
    left_changes = np.cumsum((changes * is_left)[::-1])[::-1]
    right_changes = np.cumsum(changes * is_right)
    outer_changes = np.where(is_left, left_changes, right_changes)
    outer_predictions = np.where(is_left, predictions[:-1], predictions[1:])
    distances = (outer_changes - np.abs(outer_predictions - observed[:, None])).clip(TINY)
    return np.where(is_left | is_right, distances, 0.0)


def _find_interval_limits(
    compute_band: _BandFunction,
    grid: Floats,
    grid_band: _PredictionBand,
    observed: Floats,
    estimates: Floats,
    segments: Ints,
) -> tuple[Floats, Floats]:
    """Find the nearest inputs on each side of `estimates` where the prediction interval stops covering `observed`.

    `segments` are the grid segments that contain the estimates. A limit is infinite if there is no such input.
    """

    def is_covered_at(inputs: Floats) -> Mask:
        band = compute_band(inputs)
        return (band.lower <= observed) & (observed <= band.upper)

    is_covered = (grid_band.lower <= observed[:, None]) & (observed[:, None] <= grid_band.upper)
    indices = np.arange(len(grid))
    left_indices = np.where(~is_covered & (indices <= segments[:, None]), indices, -1).max(axis=1)
    right_indices = np.where(~is_covered & (indices > segments[:, None]), indices, len(grid)).min(axis=1)
    is_left_unbounded = left_indices < 0
    is_right_unbounded = right_indices == len(grid)
    # If the slope may be zero, the confidence set consists of two rays. It is reported as the whole real line.
    is_real_line = is_covered[:, 0] & is_covered[:, -1] & (is_left_unbounded | is_right_unbounded)

    lower = find_boundary(is_covered_at, estimates, grid[left_indices.clip(0, len(grid) - 1)])
    upper = find_boundary(is_covered_at, estimates, grid[right_indices.clip(0, len(grid) - 1)])
    lower = np.where(is_real_line | is_left_unbounded, -np.inf, lower)
    upper = np.where(is_real_line | is_right_unbounded, np.inf, upper)
    return lower, upper
