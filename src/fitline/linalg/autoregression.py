"""An autoregressive (AR) model of autocorrelated errors, with its order selected by the consistent AIC."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fitline.arrays import Floats, Ints

MAX_AR_ORDER = 14
MIN_RESIDUAL_COUNT = 12
_MIN_PERIODS_PER_LAG = 5
_MIN_VARIANCE_RATIO = 1e-12


@dataclass(frozen=True)
class Autoregression:
    """Each error is a linear combination of the preceding errors plus an innovation.

    Attributes:
        coefficients: Shape (order,), starting with lag 1. Empty for uncorrelated errors.
        innovation_variance_ratio: The variance of the innovations divided by the variance of the errors.
    """

    coefficients: Floats
    innovation_variance_ratio: float = 1.0

    @staticmethod
    def from_residuals(
        residuals: Floats, get_lag_indices: Callable[[int], Ints], series_length: int
    ) -> "Autoregression":
        """Fit each order by conditional least squares, and select the order with the lowest information criterion.

        Residuals about a fitted trend underestimate the lag-1 coefficient by about (2 + 4·ρ) / n, for persistence ρ and
        n periods (Shaman and Stine, 1988). The result is corrected for this bias.

        Args:
            residuals: Shape (row_count,), with NaN for missing values.
            get_lag_indices: Maps a lag to the index of each row's residual that many periods earlier, or −1 if none.
            series_length: The number of periods of the longest series.
        """
        max_order = min(MAX_AR_ORDER, series_length // _MIN_PERIODS_PER_LAG)
        lag_matrix = _build_lag_matrix(residuals, get_lag_indices, max_order)
        row_count = lag_matrix.shape[1]
        gram = lag_matrix @ lag_matrix.T
        total_sum_of_squares = gram[-1, -1]
        if row_count < MIN_RESIDUAL_COUNT or not total_sum_of_squares > 0:
            return Autoregression(np.empty(0))

        fits = [np.linalg.lstsq(gram[:order, :order], gram[:order, -1])[0] for order in range(len(gram))]
        variance_ratios = [
            max(1 - fit @ gram[: len(fit), -1] / total_sum_of_squares, _MIN_VARIANCE_RATIO) for fit in fits
        ]
        penalties = (math.log(row_count) + 1) * np.arange(len(fits))
        order = int(np.argmin(row_count * np.log(variance_ratios) + penalties))
        if order == 0:
            return Autoregression(np.empty(0))

        coefficients = fits[order].astype(np.float64)
        coefficients[0] += (2 + 4 * coefficients.sum()) / series_length
        variance_ratio = variance_ratios[order] * row_count / (row_count - order)
        return Autoregression(_limit_to_unit_root(coefficients), variance_ratio)

    def forecast_errors(self, history: Floats, horizon: int) -> Floats:
        """Continue `history`, shape (..., at least order), with zero innovations. Returns shape (..., horizon)."""
        order = len(self.coefficients)
        initial_errors = history[..., history.shape[-1] - order :]
        errors = np.concatenate([initial_errors, np.zeros((*history.shape[:-1], horizon))], axis=-1)
        if order > 0:
            for step in range(horizon):
                errors[..., step + order] = errors[..., step : step + order] @ self.coefficients[::-1]
        return errors[..., order:]

    def compute_impulse_response(self, length: int) -> Floats:
        """Compute the errors that result from one unit innovation, shape (length,), starting with that innovation."""
        history = np.zeros(len(self.coefficients) + 1)
        history[-1] = 1.0
        return np.asarray(np.r_[1.0, self.forecast_errors(history, length - 1)])

    def compute_covariance_factor(self, weights: Floats, response_length: int) -> Floats:
        """Compute L such that L·Lᵀ is the covariance of `weights @ errors`, for innovations of unit variance.

        Args:
            weights: One row per weighted sum of the errors, shape (sum_count, period_count).
            response_length: The number of periods after which the impulse response is truncated.
        """
        reversed_response = self.compute_impulse_response(response_length)[::-1]
        convolution_length = weights.shape[1] + response_length - 1
        spectrum = np.fft.rfft(weights, convolution_length) * np.fft.rfft(reversed_response, convolution_length)
        innovation_weights = np.fft.irfft(spectrum, convolution_length)
        return np.linalg.qr(innovation_weights.T).R.T.astype(np.float64)


def _build_lag_matrix(residuals: Floats, get_lag_indices: Callable[[int], Ints], max_order: int) -> Floats:
    """Stack the lags, from 1 up, and then the residuals, shape (lag_count + 1, complete_case_count).

    The highest lags, except lag 1, are dropped until at least half of the observed residuals are complete cases.
    """
    padded_residuals = np.append(residuals, np.nan)  # index −1 selects the NaN
    lags = (padded_residuals[get_lag_indices(lag)] for lag in range(1, max_order + 1))
    lag_matrix = np.array([*lags, residuals])
    min_complete_count = np.isfinite(residuals).sum() / 2
    is_complete = np.isfinite(lag_matrix).all(axis=0)
    while len(lag_matrix) > 2 and is_complete.sum() < min_complete_count:
        lag_matrix = np.delete(lag_matrix, -2, axis=0)
        is_complete = np.isfinite(lag_matrix).all(axis=0)
    return lag_matrix[:, is_complete]


def _limit_to_unit_root(coefficients: Floats) -> Floats:
    """Scale the characteristic roots of an explosive model so that the largest has modulus 1, as in a random walk."""
    roots = np.roots(np.r_[1.0, -coefficients])
    root_scale = max(1.0, np.abs(roots).max())
    return np.asarray(coefficients / root_scale ** np.arange(1, len(coefficients) + 1))
