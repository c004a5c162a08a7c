"""Array type aliases and numerical helpers that all layers share."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.integer[Any]]
Mask = NDArray[np.bool_]

EPSILON = float(np.finfo(np.float64).eps)


def compute_norms(values: Floats, axis: int = -1) -> Floats:
    """Compute Euclidean norms along `axis`. Scaling by the largest magnitude prevents overflow and underflow."""
    max_magnitudes = np.abs(values).max(axis=axis, keepdims=True, initial=0.0)
    scales = np.where(max_magnitudes > 0, max_magnitudes, 1.0)
    norms: Floats = np.sqrt(np.square(values / scales).sum(axis=axis)) * scales.squeeze(axis)
    return norms


def divide_or_nan(numerator: Any, denominator: Any) -> Any:
    """Divide elementwise. The quotient is NaN, without a warning, where `denominator` is zero."""
    return np.divide(numerator, np.where(denominator == 0, np.nan, denominator))
