"""Compare a fit with a robust refit, which detects outliers that mask one another in Cook's distance."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from fitline.arrays import compute_norms, divide_or_nan
from fitline.covariance.contrast import build_reported_contrast
from fitline.data.collect import TopRows
from fitline.estimators.huber import Huber
from fitline.optimize.m_estimation import FixedScale, fit_huber, solve_m_estimate
from fitline.optimize.s_estimation import MM_LOSS, search_s_estimate
from fitline.optimize.whitened_rows import WhitenedRows, solve_regularized
from fitline.results.fitted_model import FittedModel

MAX_ROBUST_COLUMNS = 30
ROBUST_SAMPLE_SIZE = 2000
_MIN_ROWS_PER_COLUMN = 4
_OUTLIER_THRESHOLD = 4.5  # In robust standard deviations.
_MIN_STANDARDIZED_CHANGE = 1.5
_MIN_FITTED_VALUE_SHIFT = 0.5
_TOLERANCE = 1e-12


@dataclass(frozen=True)
class RobustComparison:
    """The coefficient that a robust refit changes most, and the refit's outliers.

    Attributes:
        standardized_change: The absolute change of the coefficient of `term`, in standard errors.
        fitted_value_shift: The root-mean-square change of the fitted values, in robust standard deviations.
        outlier_row_numbers: One-based, in order of decreasing absolute residual.
        is_sampled: Whether the refit used only a sample of the rows.
    """

    term: str
    original_estimate: float
    robust_estimate: float
    standardized_change: float
    fitted_value_shift: float
    outlier_row_numbers: list[int]
    is_sampled: bool

    @property
    def has_influential_outliers(self) -> bool:
        """Whether the outliers jointly change the fit by an amount that is both significant and large."""
        return (
            bool(self.outlier_row_numbers)
            and self.standardized_change >= _MIN_STANDARDIZED_CHANGE
            and self.fitted_value_shift >= _MIN_FITTED_VALUE_SHIFT
        )


def compare_with_robust_fit(
    fit: FittedModel, sample: TopRows | None, loss: Literal["huber", "mm"]
) -> RobustComparison | None:
    """Refit `ResidualSums.robust_fit_sample` with `loss`. Return None if there is no sample, or it is too small."""
    sigma = fit.result.sigma
    if sample is None or len(sample.row_indices) < _MIN_ROWS_PER_COLUMN * len(sample.values[2:]) or not sigma > 0:
        return None
    row_count = fit.training_summary.row_count
    counts = sample.values[0]
    residuals = sample.values[1]
    features = sample.values[2:] * math.sqrt(row_count)
    least_squares = solve_regularized((features * counts) @ features.T, features @ (counts * residuals))
    rows = WhitenedRows(features, residuals - least_squares @ features, counts, sample.row_indices)
    if loss == "mm":
        robust_fit = solve_m_estimate(rows, MM_LOSS, FixedScale(), search_s_estimate(rows, _TOLERANCE, 0), _TOLERANCE)
    else:
        robust_fit = fit_huber(rows, Huber().threshold, _TOLERANCE)

    contrast = build_reported_contrast(fit.design_spec, fit.solution)
    changes = contrast.directions @ robust_fit.coef * sigma * math.sqrt(row_count)
    standard_errors = sigma * compute_norms(contrast.directions)
    sample_factor = math.sqrt(counts.sum() / row_count)
    standardized_changes = np.nan_to_num(divide_or_nan(np.abs(changes), standard_errors)) * sample_factor
    term_index = int(standardized_changes[1:].argmax()) + 1 if len(standardized_changes) > 1 else 0

    absolute_residuals = np.abs(rows.target - robust_fit.coef @ features)
    cutoff = _OUTLIER_THRESHOLD * robust_fit.scale
    outlier_indices = [index for index in np.argsort(-absolute_residuals) if absolute_residuals[index] > cutoff > 0]
    original_estimate = float(contrast.values[term_index])
    return RobustComparison(
        term=fit.design_spec.column_names[term_index],
        original_estimate=original_estimate,
        robust_estimate=original_estimate + changes[term_index],
        standardized_change=standardized_changes[term_index],
        fitted_value_shift=float(divide_or_nan(np.linalg.norm(robust_fit.coef), robust_fit.scale)),
        outlier_row_numbers=[int(sample.row_indices[index]) + 1 for index in outlier_indices],
        is_sampled=bool(counts.sum() < row_count),
    )
