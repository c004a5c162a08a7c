"""Prediction error metrics, in the target's units."""

import math
from dataclasses import dataclass, replace

import numpy as np

from fitline.arrays import Floats, Ints, divide_or_nan
from fitline.data.aggregation import Aggregation, ColumnRequest
from fitline.data.batch import Batch
from fitline.data.table import Table, merge_all
from fitline.design.complete_cases import ZERO_WEIGHT_REASON
from fitline.design.design_batch import DesignBatch
from fitline.design.design_spec import DesignSpec
from fitline.design.fitted_rows import FittedRows, select_predictable_rows
from fitline.errors import DataError, format_count, warn
from fitline.formula.expression import make_column_node
from fitline.formula.terms import Formula
from fitline.results.fitted_model import FittedModel
from fitline.scores import Scores

UNIT_LEVERAGE_THRESHOLD = 1 - 1e-6  # Above this, residual / (1 - leverage) loses its precision.
_MISSING_FRACTION_WARNING_THRESHOLD = 0.1


@dataclass(frozen=True)
class ErrorSums:
    """Weighted sums of prediction errors (actual minus predicted, in the target's units) over a set of rows.

    Attributes:
        row_count: The number of rows, including frequency weights.
        total_weight: Σ w, where w is a row's weight.
        squared_error_sum: Σ w·error².
        absolute_error_sum: Σ w·|error|.
        target_mean: The weighted mean of the target.
        total_sum_of_squares: Σ w·(target - target_mean)².
        residual_sum_of_squares: Σ w·residual², on the scale of the formula's left side.
        signed_error_sum: Σ w·error.
    """

    row_count: float
    total_weight: float
    squared_error_sum: float
    absolute_error_sum: float
    target_mean: float
    total_sum_of_squares: float
    residual_sum_of_squares: float
    signed_error_sum: float

    @property
    def bias(self) -> float:
        """The mean error."""
        return self.signed_error_sum / self.total_weight

    @staticmethod
    def from_residuals(
        design_batch: DesignBatch, formula: Formula, residuals: Floats, row_indices: Ints | slice = slice(None)
    ) -> "ErrorSums":
        """Sum the errors of the rows `row_indices`, given their residuals on the scale of the formula's left side."""
        observed = design_batch.batch.get_numbers(formula.target_column)[row_indices]
        errors = residuals
        if formula.is_transformed:
            errors = observed - formula.transform.inverse(design_batch.observed_target[row_indices] - residuals)
        return ErrorSums.from_errors(design_batch, observed, errors, residuals, row_indices)

    @staticmethod
    def from_errors(
        design_batch: DesignBatch, observed: Floats, errors: Floats, residuals: Floats, row_indices: Ints | slice
    ) -> "ErrorSums":
        """Sum errors that are already in the target's units. The arrays have one entry for each of `row_indices`."""
        total_weights = design_batch.total_weights
        weights = np.ones(len(errors)) if total_weights is None else total_weights[row_indices]
        row_count = len(errors) if design_batch.counts is None else design_batch.counts[row_indices].sum()
        return ErrorSums.from_arrays(observed, errors, residuals, weights, row_count)

    @staticmethod
    def from_arrays(
        observed: Floats, errors: Floats, residuals: Floats, weights: Floats, row_count: float
    ) -> "ErrorSums":
        """Sum arrays of shape (row_count,). `errors` is in the units of `observed`, and `residuals` in the model's."""
        total_weight = float(weights.sum())
        target_mean = float(observed[0] + weights @ (observed - observed[0]) / total_weight)
        with np.errstate(over="ignore"):
            squared_error_sum = float(weights @ errors**2)
            total_sum_of_squares = float(weights @ (observed - target_mean) ** 2)
            residual_sum_of_squares = float(weights @ residuals**2)
        return ErrorSums(
            row_count=float(row_count),
            total_weight=total_weight,
            squared_error_sum=squared_error_sum,
            absolute_error_sum=float(weights @ np.abs(errors)),
            target_mean=target_mean,
            total_sum_of_squares=total_sum_of_squares,
            residual_sum_of_squares=residual_sum_of_squares,
            signed_error_sum=float(weights @ errors),
        )

    def merge(self, other: "ErrorSums") -> "ErrorSums":
        """Return the sums over both sets of rows (Chan, Golub and LeVeque, 1979)."""
        total_weight = self.total_weight + other.total_weight
        mean_shift = other.target_mean - self.target_mean
        between_sum_of_squares = mean_shift * mean_shift * self.total_weight * other.total_weight / total_weight
        return ErrorSums(
            row_count=self.row_count + other.row_count,
            total_weight=total_weight,
            squared_error_sum=self.squared_error_sum + other.squared_error_sum,
            absolute_error_sum=self.absolute_error_sum + other.absolute_error_sum,
            target_mean=self.target_mean + mean_shift * other.total_weight / total_weight,
            total_sum_of_squares=self.total_sum_of_squares + other.total_sum_of_squares + between_sum_of_squares,
            residual_sum_of_squares=self.residual_sum_of_squares + other.residual_sum_of_squares,
            signed_error_sum=self.signed_error_sum + other.signed_error_sum,
        )

    def compute_scores(self, quantile: float | None = None) -> Scores:
        """Compute the public metrics, including the pinball loss if `quantile` is given."""
        mse = self.squared_error_sum / self.total_weight
        mae = self.absolute_error_sum / self.total_weight
        r2 = 1 - float(divide_or_nan(self.squared_error_sum, self.total_sum_of_squares))
        quantile_loss = None
        if quantile is not None:
            asymmetry = (2 * quantile - 1) * self.signed_error_sum
            quantile_loss = (self.absolute_error_sum + asymmetry) / (2 * self.total_weight)
        return Scores(int(self.row_count), mse / 2, mse, math.sqrt(mse), mae, r2, quantile_loss=quantile_loss)


@dataclass(frozen=True)
class _ScoredRows:
    """The error sums of the scored rows, and the counts of rows dropped for an unseen level or a missing value."""

    error_sums: ErrorSums | None
    unseen_count: int
    missing_count: int


@dataclass(frozen=True)
class _ScoringAggregation(Aggregation[_ScoredRows]):
    """Sums the prediction errors. `scoring_spec` is the model's design spec with an untransformed target."""

    fit: FittedModel
    scoring_spec: DesignSpec

    @property
    def required_columns(self) -> ColumnRequest:
        return self.scoring_spec.design.build_column_request()

    def compute_batch(self, batch: Batch) -> _ScoredRows:
        formula = self.fit.design.formula
        solution = self.fit.solution
        predictable_batch = select_predictable_rows(batch, self.fit.design_spec, solution)
        rows = FittedRows.from_complete_cases(predictable_batch, self.scoring_spec, solution)
        design_batch = rows.design_batch
        errors = rows.residuals
        if formula.is_transformed:
            errors = design_batch.observed_target - formula.transform.inverse(
                rows.centered_fitted_values + solution.target_offset
            )
        error_sums = None
        if design_batch.row_count:
            error_sums = ErrorSums.from_errors(design_batch, design_batch.observed_target, errors, errors, slice(None))
        unseen_count = batch.row_count - predictable_batch.row_count
        missing_count = (
            predictable_batch.row_count - design_batch.row_count - design_batch.dropped_by_reason[ZERO_WEIGHT_REASON]
        )
        return _ScoredRows(error_sums, unseen_count, missing_count)

    def merge(self, earlier: _ScoredRows, later: _ScoredRows) -> _ScoredRows:
        return _ScoredRows(
            merge_all([earlier.error_sums, later.error_sums], ErrorSums.merge),
            earlier.unseen_count + later.unseen_count,
            earlier.missing_count + later.missing_count,
        )


def sum_prediction_errors(fit: FittedModel, table: Table) -> ErrorSums:
    """Sum the errors over the rows that have a target and can be predicted."""
    formula = fit.design.formula
    # The target is read untransformed, so that a zero can be scored under a model of its logarithm.
    scoring_formula = replace(formula, target=make_column_node(formula.target_column))
    scoring_spec = fit.with_design(formula=scoring_formula, auxiliary_columns=()).design_spec
    scored = table.aggregate(_ScoringAggregation(fit, scoring_spec))
    if scored.error_sums is None:
        raise DataError(
            "No row can be scored: each has a missing value or an unseen level. Check the columns that the model uses."
        )
    missing_limit = _MISSING_FRACTION_WARNING_THRESHOLD * (scored.missing_count + scored.error_sums.row_count)
    if scored.unseen_count or scored.missing_count > missing_limit:
        counts = {"an unseen level or combination": scored.unseen_count, "missing values": scored.missing_count}
        reasons = [f"{format_count(count, 'row')} with {cause}" for cause, count in counts.items() if count]
        warn(f"The scores exclude {' and '.join(reasons)}.")
    return scored.error_sums


def sum_leave_one_out_errors(rows: FittedRows) -> ErrorSums | None:
    """Sum the errors of the leave-one-out residuals, residual / (1 - leverage), except in rows of unit leverage."""
    leverage = rows.total_leverage
    is_usable = leverage < UNIT_LEVERAGE_THRESHOLD
    row_indices = slice(None) if is_usable.all() else np.flatnonzero(is_usable)
    residuals = rows.residuals[row_indices] / (1 - leverage[row_indices])
    if not len(residuals):
        return None
    return ErrorSums.from_residuals(rows.design_batch, rows.design_spec.design.formula, residuals, row_indices)
