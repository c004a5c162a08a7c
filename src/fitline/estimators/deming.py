"""Deming regression, for one feature that is measured with error, with jackknife standard errors (Linnet, 1990)."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fitline.arrays import Floats
from fitline.data.aggregation import Aggregation, ColumnRequest
from fitline.data.batch import Batch
from fitline.design.fitted_rows import FittedRows, build_fitted_rows_request
from fitline.errors import DataError, FitlineError
from fitline.estimators.base import Estimator, EstimatorResult, RegressionProblem
from fitline.estimators.least_squares import LeastSquares, build_normal_equations
from fitline.estimators.losses import ResidualLoss
from fitline.validation import validate_number

_MIN_ROW_COUNT = 4


@dataclass(frozen=True)
class Deming:
    """A loss for comparing two methods of measurement, both of which have error. Pass it as `loss=`.

    Args:
        variance_ratio: The error variance of the target divided by that of the feature.

    Raises:
        FitlineError: `variance_ratio` is not positive.

    Example:
        >>> round(fl.fit([1, 2, 3, 4, 5], [1, 3, 2, 5, 4], loss=fl.Deming()).coef["x1"], 3)
        1.0
    """

    variance_ratio: float = 1.0

    def __post_init__(self) -> None:
        validate_number("variance_ratio", self.variance_ratio, lambda ratio: 0 < ratio < math.inf, "positive")


def _compute_slope(xx: Any, xy: Any, yy: Any, variance_ratio: float) -> Any:
    """Solve for the slope from centered sums of products, by the form of the root that does not cancel."""
    difference = yy - variance_ratio * xx
    root = np.hypot(difference, 2 * math.sqrt(variance_ratio) * xy)
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(difference > 0, (difference + root) / (2 * xy), 2 * variance_ratio * xy / (root - difference))


@dataclass(frozen=True)
class _JackknifeAggregation(Aggregation[Floats]):
    """Sums d·dᵀ, where d is 1 followed by the change in the two coordinates' coefficients when a row is omitted.

    The feature's orthonormal coordinate is x, so Σx = 0 and Σx² = 1. The other attributes are in its units.
    """

    least_squares: EstimatorResult
    xy: float
    variance_ratio: float

    @property
    def required_columns(self) -> ColumnRequest:
        return build_fitted_rows_request(self.least_squares.design_spec)

    def compute_slope(self, x: Any = 0.0, y: Any = 0.0) -> Any:
        """Compute the slope without the row at the centered point (x, y)."""
        row_count = self.least_squares.training_summary.row_count
        factor = row_count / (row_count - 1)
        yy = self.xy**2 + self.least_squares.solution.residual_norm**2
        return _compute_slope(1 - factor * x * x, self.xy - factor * x * y, yy - factor * y * y, self.variance_ratio)

    def compute_batch(self, batch: Batch) -> Floats:
        rows = FittedRows.from_complete_cases(batch, self.least_squares.design_spec, self.least_squares.solution)
        constant, x = rows.orthonormal_coordinates
        y = self.xy * x + rows.residuals
        slopes = self.compute_slope(x, y)
        level_changes = (slopes * x - y) / (self.least_squares.training_summary.row_count - 1)
        changes = np.array([np.ones(len(x)), level_changes / constant, slopes - self.compute_slope()])
        counts = rows.design_batch.counts
        return np.asarray((changes if counts is None else changes * counts) @ changes.T)

    def merge(self, earlier: Floats, later: Floats) -> Floats:
        return earlier + later


@dataclass(frozen=True)
class DemingRegression(Estimator):
    """Minimizes Σ e² / (variance_ratio + slope²), the squared distance to the line in units of the two errors."""

    options: Deming

    @property
    def label(self) -> str:
        return "Deming"

    def create_loss(self, scale: float) -> ResidualLoss:
        return ResidualLoss()

    def describe_result(self, result: EstimatorResult) -> Iterator[str]:
        yield (
            f"Deming regression: the target's error variance is {self.options.variance_ratio:g} times the feature's. "
            "Standard errors are by the jackknife."
        )

    def fit(self, problem: RegressionProblem) -> EstimatorResult:
        base = LeastSquares().fit(problem)
        design = base.design_spec.design
        row_count = base.training_summary.row_count
        if len(base.solution.coef) != 2 or not design.formula.has_intercept or design.weighting.weight_column:
            raise FitlineError("Deming regression needs an intercept, exactly one feature column, and no `weights`.")
        if row_count < _MIN_ROW_COUNT or not (base.solution.is_estimated[1] and base.solution.coef[1]):
            raise DataError(
                f"Deming regression needs {_MIN_ROW_COUNT} rows, and a feature that covaries with the target."
            )
        assert base.solution.basis
        scale = float(base.solution.basis.orthonormal_map.uncentered_matrix[1, 1])  # of the coordinate, per unit
        xy = float(base.solution.coef[1]) / scale
        aggregation = _JackknifeAggregation(base, xy, self.options.variance_ratio / scale**2)
        solution = base.solution.apply_step(np.array([0.0, aggregation.compute_slope() - xy]))
        sums = problem.table.aggregate(aggregation)
        covariance = (sums[1:, 1:] - np.outer(sums[0, 1:], sums[0, 1:]) / row_count) * (row_count - 1) / row_count
        equations = build_normal_equations(base.design_spec, solution, row_count)
        equations = replace(equations, classical_covariance=covariance / (equations.scale**2 or 1.0))
        return EstimatorResult(base.design_spec, solution, base.training_summary, equations, ResidualLoss())
