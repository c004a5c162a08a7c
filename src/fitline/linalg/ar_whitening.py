"""Exact whitening of a stationary autoregressive series that may have missing periods.

A row that follows `order` consecutive rows is whitened by the AR filter. Any other row, at the start of a series or
after a gap, is predicted by the Kalman filter (Jones, 1980). The process has a marginal variance of 1.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from fitline.arrays import Floats, Ints, Mask
from fitline.caching import cached_property

NEW_SERIES_GAP = 100_001  # At a gap of this many periods or more, a row is independent of the earlier rows.
_MIN_COMPILED_ROW_COUNT = 300


@dataclass(frozen=True)
class ArProcess:
    """The coefficients φ₁ … φₚ, the autocorrelations at lags 0 to p − 1, and the variance of the innovations."""

    coefficients: Floats
    autocorrelations: Floats
    innovation_variance: float

    @staticmethod
    def from_partial_autocorrelations(values: Floats) -> "ArProcess":
        """Run the Levinson-Durbin recursion. Any values between −1 and 1 give a stationary process."""
        coefficients: list[float] = []
        autocorrelations = [1.0]
        variance = 1.0
        for value in values.tolist():
            predicted = sum(map(float.__mul__, coefficients, reversed(autocorrelations)))
            autocorrelations.append(predicted + value * variance)
            pairs = zip(coefficients, reversed(coefficients), strict=True)
            coefficients = [*(forward - value * backward for forward, backward in pairs), value]
            variance *= (1 - value) * (1 + value)
        return ArProcess(np.array(coefficients), np.array(autocorrelations[:-1]), variance)

    @staticmethod
    def from_coefficients(coefficients: Floats) -> "ArProcess":
        """Run the recursion backward."""
        values = []
        while len(coefficients):
            values.append(coefficients[-1])
            coefficients = (coefficients[:-1] + values[-1] * coefficients[-2::-1]) / (1 - values[-1] ** 2)
        return ArProcess.from_partial_autocorrelations(np.array(values[::-1]))

    def impute_missing(self, series: Floats) -> Floats:
        """Replace each value that is not finite by its expectation given its series, a row of `series`."""
        order = len(self.coefficients)
        autocorrelations = self.autocorrelations.tolist()
        while len(autocorrelations) < series.shape[1]:
            autocorrelations.append(float(self.coefficients @ autocorrelations[: -order - 1 : -1]))
        lags = np.arange(series.shape[1])
        correlations = np.array(autocorrelations)[np.abs(lags - lags[:, None])]
        imputed = np.nan_to_num(series, posinf=0.0, neginf=0.0)
        for index in np.flatnonzero(~np.isfinite(series[:, -order:]).all(axis=1)):
            is_known = np.isfinite(series[index])
            weights = np.linalg.solve(correlations[np.ix_(is_known, is_known)], series[index, is_known])
            imputed[index] = correlations[:, is_known] @ weights
        return imputed


def _run_kalman_filter(
    values: Floats, gap_codes: Ints, transitions: Floats, stationary: Floats, errors: Floats, variances: Floats
) -> None:
    """Write each row's one-step prediction errors and their variance. Row t advances by `transitions[gap_codes[t]]`."""
    states = np.zeros((len(stationary), values.shape[1]))
    covariance = stationary.copy()
    for row in range(len(values)):
        transition = transitions[gap_codes[row]]
        states = transition @ states
        covariance = transition @ (covariance - stationary) @ transition.T + stationary
        variances[row] = covariance[0, 0]
        errors[row] = values[row] - states[0]
        gain = covariance[0] / covariance[0, 0]
        states += np.outer(gain, errors[row])
        covariance = covariance - np.outer(gain, covariance[0])


@cache
def _compile_kalman_filter() -> Any:
    from fitline.linalg.jit import jit_compile

    return jit_compile()(_run_kalman_filter)


class Innovations(NamedTuple):
    """One-step prediction errors, shape (column_count, row_count), and each row's variance."""

    errors: Floats
    variances: Floats


@dataclass(frozen=True)
class ArSeries:
    """Columns in time order, shape (column_count, row_count), at increasing `periods`."""

    values: Floats
    periods: Ints
    order: int

    @cached_property
    def _is_regular(self) -> Mask:
        is_regular = np.zeros(len(self.periods), dtype=bool)
        is_regular[self.order :] = self.periods[self.order :] - self.periods[: -self.order] == self.order
        return is_regular

    @cached_property
    def _filtered_indices(self) -> Ints:
        """The irregular rows, with the `order` rows before each, which determine the filter's state."""
        irregular_indices = np.flatnonzero(~self._is_regular)
        return np.unique((irregular_indices[:, None] - np.arange(self.order + 1)).clip(0))

    @cached_property
    def _gaps(self) -> tuple[Ints, Ints]:
        periods = self.periods[self._filtered_indices]
        return np.unique(
            np.diff(periods, prepend=periods[0] - NEW_SERIES_GAP).clip(max=NEW_SERIES_GAP), return_inverse=True
        )

    @cached_property
    def _filtered_values(self) -> Floats:
        return self.values[:, self._filtered_indices].T.copy()

    @cached_property
    def _lagged_gram(self) -> Floats:
        """The products of the regular rows' values at lags 0 to p, shape (p + 1, column_count, p + 1, column_count)."""
        column_count, row_count = self.values.shape
        lagged = np.vstack([self.values[:, self.order - lag : row_count - lag] for lag in range(self.order + 1)])
        lagged[:, np.flatnonzero(~self._is_regular[self.order :])] = 0.0
        return (lagged @ lagged.T).reshape(self.order + 1, column_count, self.order + 1, column_count)

    @cached_property
    def _is_filtered_irregular(self) -> Mask:
        return ~self._is_regular[self._filtered_indices]

    def _filter_irregular_rows(self, process: ArProcess) -> Innovations:
        gaps, gap_codes = self._gaps
        companion = np.eye(self.order, k=-1)
        companion[0] = process.coefficients
        transitions = np.zeros((len(gaps), self.order, self.order))
        for index, gap in enumerate(gaps[gaps < NEW_SERIES_GAP].tolist()):
            transitions[index] = np.linalg.matrix_power(companion, gap)
        lags = np.arange(self.order)
        stationary = process.autocorrelations[np.abs(lags - lags[:, None])]
        errors = np.empty(self._filtered_values.shape)
        variances = np.empty(len(errors))
        run_filter = _compile_kalman_filter() if len(errors) >= _MIN_COMPILED_ROW_COUNT else _run_kalman_filter
        run_filter(self._filtered_values, gap_codes, transitions, stationary, errors, variances)
        return Innovations(errors[self._is_filtered_irregular].T, variances[self._is_filtered_irregular])

    def compute_whitened_gram(self, process: ArProcess) -> tuple[Floats, float]:
        """Return the Gram matrix of the whitened columns and log|V|. The time does not depend on the regular rows."""
        errors, variances = self._filter_irregular_rows(process)
        weights = np.r_[1.0, -process.coefficients]
        gram = np.einsum("i,iajb,j->ab", weights, self._lagged_gram, weights) / process.innovation_variance
        regular_count = len(self.periods) - len(variances)
        log_determinant = regular_count * np.log(process.innovation_variance) + np.log(variances).sum()
        return gram + (errors / variances) @ errors.T, float(log_determinant)

    def compute_innovations(self, process: ArProcess) -> Innovations:
        """Compute every row's one-step prediction errors."""
        errors = self.values.copy()
        for lag, coefficient in enumerate(process.coefficients, 1):
            errors[:, lag:] -= coefficient * self.values[:, :-lag]
        variances = np.full(len(self.periods), process.innovation_variance)
        errors[:, ~self._is_regular], variances[~self._is_regular] = self._filter_irregular_rows(process)
        return Innovations(errors, variances)
