"""Generalized least squares with stationary autoregressive errors, by REML or ML."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from fitline.arrays import Floats, Ints
from fitline.data.batch import Batch
from fitline.data.table import Table
from fitline.design.design_spec import DesignSpec
from fitline.design.fitted_rows import FittedRows, build_fitted_rows_request
from fitline.design.lags import load_columns
from fitline.design.timeline import TimeIndex, TimeStep
from fitline.errors import DataError, FitlineError, Note
from fitline.estimators.base import Estimator, EstimatorResult, RegressionProblem
from fitline.estimators.gls_result import GlsSolution, build_gls_result, validate_residual_variance
from fitline.estimators.least_squares import LeastSquares
from fitline.linalg.ar_whitening import NEW_SERIES_GAP, ArProcess, ArSeries
from fitline.linalg.autoregression import MAX_AR_ORDER
from fitline.linalg.solution import Solution
from fitline.text.numbers import format_number
from fitline.validation import validate_integer

_MAX_TRANSFORMED_CORRELATION = 7.0  # the inverse hyperbolic tangent of 0.999998
_UNIT_ROOT_SUM = 0.999


@dataclass(frozen=True)
class AR:
    """Autoregressive errors, for `correlation=`. The periods come from `order=`, within each entity of `panel=`.

    Args:
        p: The number of lags, from 1 to 14.

    Example:
        >>> series = {"t": range(8), "y": [1.0, 2.2, 3.5, 4.4, 4.9, 5.6, 6.9, 8.3]}
        >>> len(fl.fit(series, "y ~ t", order="t", correlation=fl.AR(1)).ar_coefficients)
        1
    """

    p: int = 1

    def __post_init__(self) -> None:
        validate_integer("p", self.p, 1)
        if self.p > MAX_AR_ORDER:
            raise FitlineError(f"`p` must be at most {MAX_AR_ORDER}; got {self.p}. Model a season with season().")


class OrderedRows(NamedTuple):
    """The complete rows in time order.

    Attributes:
        values: The orthonormal coordinates and, last, the residuals, each times √weight. Shape (p + 1, row_count).
        row_indices: Each row's index in the table.
    """

    values: Floats
    sqrt_weights: Floats
    periods: Ints
    row_indices: Ints
    step: TimeStep


def _read_batch(design_spec: DesignSpec, solution: Solution, batch: Batch) -> tuple[Ints, Floats]:
    rows = FittedRows.from_complete_cases(batch, design_spec, solution)
    values = np.vstack([rows.orthonormal_coordinates, rows.residuals, np.ones(len(rows.residuals))])
    weights = rows.design_batch.weights
    return rows.batch.row_indices, values if weights is None else values * np.sqrt(weights)


def collect_ordered_rows(table: Table, design_spec: DesignSpec, solution: Solution) -> OrderedRows:
    """Read the rows into memory. A row that is dropped leaves a missing period."""
    design = design_spec.design
    table.freeze_row_order()
    time_rows = load_columns(table, design.timeline.column_names, design.apply_training_schemas)
    time_index = TimeIndex.from_batch(time_rows, design.timeline)
    chunks = list(
        table.map_batches(build_fitted_rows_request(design_spec), partial(_read_batch, design_spec, solution))
    )
    row_indices = np.concatenate([indices for indices, _ in chunks])
    values = np.hstack([chunk for _, chunk in chunks]) if len(chunks) > 1 else chunks[0][1]
    periods = time_index.period_numbers
    if time_index.periods is not None or len(row_indices) < len(periods):
        ordered_indices = time_rows.row_indices[time_index.row_order]
        positions = np.searchsorted(row_indices, ordered_indices).clip(max=len(row_indices) - 1)
        is_complete = row_indices[positions] == ordered_indices
        row_indices = ordered_indices[is_complete]
        values = values[:, positions[is_complete]]
        periods = periods[is_complete]
    return OrderedRows(values[:-1], values[-1], periods, row_indices, time_index.step)


@dataclass(frozen=True)
class AutoregressiveGls(Estimator):
    """Maximizes the exact likelihood over the partial autocorrelations, with β and σ² profiled out, as nlme::gls."""

    options: AR
    is_restricted: bool

    @property
    def label(self) -> str:
        return f"AR({self.options.p}) errors ({'REML' if self.is_restricted else 'ML'})"

    def describe_result(self, result: EstimatorResult) -> Iterator[str]:
        coefficients = ", ".join(format_number(value, 3) for value in result.ar_coefficients)
        yield f"Generalized least squares with {self.label}. Autoregressive coefficients: {coefficients}."

    def get_notes(self, result: EstimatorResult) -> Iterator[Note]:
        yield from super().get_notes(result)
        if sum(result.ar_coefficients) > _UNIT_ROOT_SUM:
            text = "The errors are close to a random walk, so the intercept is barely determined. Consider diff()."
            yield Note(text, is_warning=True)

    def fit(self, problem: RegressionProblem) -> EstimatorResult:
        base_result = LeastSquares().fit(problem)
        validate_residual_variance(base_result)
        rows = collect_ordered_rows(problem.table, base_result.design_spec, base_result.solution)
        rows.values[-1] /= base_result.solution.residual_norm
        self._validate_rows(rows, base_result.df_residual)
        series = ArSeries(rows.values, rows.periods, self.options.p)
        process, has_converged = self._maximize_likelihood(series)
        gls = self._solve(series, process)._replace(has_converged=has_converged)
        result = build_gls_result(base_result, gls, is_restricted=self.is_restricted)
        design = replace(problem.design, timeline=replace(problem.design.timeline, step=rows.step))
        design_spec = replace(result.design_spec, design=design)
        return replace(result, design_spec=design_spec, ar_coefficients=tuple(process.coefficients.tolist()))

    def _validate_rows(self, rows: OrderedRows, df_residual: float) -> None:
        order = self.options.p
        spans = rows.periods[order:] - rows.periods[:-order]
        if df_residual <= order + 1 or not (spans < NEW_SERIES_GAP).any():
            raise DataError(
                f"AR({order}) errors need a series of more than {order} rows, and more than {order + 1} residual "
                "degrees of freedom. Use a smaller `p`, or fewer terms."
            )

    def _solve(self, series: ArSeries, process: ArProcess) -> GlsSolution:
        gram, log_determinant = series.compute_whitened_gram(process)
        cholesky = np.linalg.cholesky(gram, upper=True)
        axes = np.linalg.inv(cholesky[:-1, :-1])
        variance_df = len(series.periods)
        if self.is_restricted:
            log_determinant += 2 * float(np.log(cholesky.diagonal()[:-1]).sum())
            variance_df -= len(axes)
        error_variance = float(cholesky[-1, -1]) ** 2 / variance_df
        return GlsSolution(axes @ cholesky[:-1, -1], axes @ axes.T, error_variance, log_determinant, series.order, True)

    def _maximize_likelihood(self, series: ArSeries) -> tuple[ArProcess, bool]:
        from scipy.optimize import minimize

        row_count = len(series.periods)
        variance_df = row_count - (len(series.values) - 1 if self.is_restricted else 0)

        def compute_mean_deviance(parameters: Floats) -> float:
            try:
                solution = self._solve(series, ArProcess.from_partial_autocorrelations(np.tanh(parameters)))
            except np.linalg.LinAlgError:
                return 1e10
            return (solution.log_determinant + variance_df * math.log(solution.error_variance * row_count)) / row_count

        residuals = series.values[-1]
        start = np.zeros(series.order)
        start[0] = np.arctanh(np.clip(residuals[1:] @ residuals[:-1], -0.99, 0.99))
        bounds = [(-_MAX_TRANSFORMED_CORRELATION, _MAX_TRANSFORMED_CORRELATION)] * series.order
        options = {"ftol": 1e-14, "gtol": 1e-8}
        optimum = minimize(
            compute_mean_deviance, start, method="L-BFGS-B", jac="3-point", bounds=bounds, options=options
        )
        is_interior = np.abs(optimum.x) < _MAX_TRANSFORMED_CORRELATION
        has_converged = bool(optimum.success or np.abs(optimum.jac[is_interior]).max(initial=0.0) < 1e-4)
        return ArProcess.from_partial_autocorrelations(np.tanh(optimum.x)), has_converged
