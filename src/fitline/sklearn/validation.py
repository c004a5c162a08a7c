"""Validation of the arguments that the estimators share."""

import math
from typing import Any

import numpy as np
from sklearn.utils.validation import check_array

from fitline.arrays import Floats
from fitline.errors import FitlineError


def replace_masked_with_nan(values: Any) -> Any:
    """Replace masked values with NaN, so that validation rejects them. scikit-learn would ignore the mask."""
    if not np.ma.isMaskedArray(values):
        return values
    return np.ma.filled(values.astype(np.float64), np.nan)


def is_clean_array(values: Any, dimension_counts: tuple[int, ...]) -> bool:
    """Return whether `values` is a nonempty, finite float64 array, which scikit-learn's validation would not change."""
    if type(values) is not np.ndarray or values.dtype != np.float64 or values.ndim not in dimension_counts:
        return False
    flat_values = values.ravel(order="K")
    with np.errstate(all="ignore"):
        return values.size > 0 and math.isfinite(flat_values @ flat_values)


def validate_sample_weight(sample_weight: Any, row_count: int) -> Floats:
    """Return `sample_weight` as an array of shape (row_count,). A scalar is broadcast."""
    if np.isscalar(sample_weight):
        sample_weight = np.full(row_count, sample_weight)
    weights: Floats = check_array(sample_weight, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
    if weights.shape != (row_count,):
        raise FitlineError(
            f"`sample_weight` must have shape ({row_count},), with one weight for each row; got shape {weights.shape}."
        )
    if (weights < 0).any() or not weights.any():
        raise FitlineError("`sample_weight` must be nonnegative, and at least one weight must be above zero.")
    return weights
