"""A complete fit: the estimator's result, its covariance, and the decisions of preprocessing. A `Model` wraps one."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fitline.arrays import EPSILON, Floats, divide_or_nan
from fitline.caching import cached_property
from fitline.covariance.base import CovarianceEstimator
from fitline.covariance.matrix import Covariance
from fitline.covariance.registry import create_covariance_estimator
from fitline.data.batch import Batch
from fitline.design.design import Design
from fitline.design.design_spec import DesignSpec
from fitline.design.fitted_rows import FittedRows, select_predictable_rows
from fitline.design.lags import get_source_columns
from fitline.errors import FitlineError, Note, Unavailable
from fitline.estimators.base import Estimator, EstimatorResult, TrainingSummary
from fitline.estimators.capabilities import InstrumentTest
from fitline.formula.expression import get_input_columns
from fitline.formula.parser import parse_lag
from fitline.linalg.solution import Solution
from fitline.results.error_quantiles import ErrorQuantiles, ErrorSummary
from fitline.results.predictor import Predictor
from fitline.results.row_predictor import RowPredictor
from fitline.specification.model_spec import ModelSpec, create_spec_estimator

EQUATIONS_DISCARDED = Unavailable("the estimating equations need the training rows")

# The rounding error of the target is machine epsilon times this many standard deviations plus half the absolute mean.
_ROUNDING_STANDARD_DEVIATIONS = 50
_MAX_NEGLIGIBLE_EFFECT = 100  # in rounding errors of the target


@dataclass(frozen=True)
class FittedModel:
    """The state that prediction, post-estimation and reporting read.

    Attributes:
        notes: The notes from reading and preprocessing the rows.
        error_quantiles: The quantiles of the prediction error, or None if it is taken as normal and homoscedastic.
        error_summary: The error statistics, if they cannot be computed from the sufficient statistics.
    """

    spec: ModelSpec
    result: EstimatorResult
    covariance: Covariance | Unavailable
    notes: tuple[Note, ...] = ()
    error_quantiles: ErrorQuantiles | None = None
    error_summary: ErrorSummary | None = None
    instrument_tests: tuple[InstrumentTest, ...] = ()

    @property
    def design_spec(self) -> DesignSpec:
        """The columns of the design matrix."""
        return self.result.design_spec

    @property
    def design(self) -> Design:
        """The terms and the preprocessing of the input columns."""
        return self.result.design_spec.design

    @property
    def solution(self) -> Solution:
        """The coefficients."""
        return self.result.solution

    @property
    def training_summary(self) -> TrainingSummary:
        """The row count, means and standard deviations of the training data."""
        return self.result.training_summary

    @property
    def estimator(self) -> Estimator:
        """The estimator that the spec selects."""
        return create_spec_estimator(self.spec, self.design.formula)

    @property
    def covariance_estimator(self) -> CovarianceEstimator:
        """The covariance type that the spec selects."""
        return create_covariance_estimator(self.spec.se)

    @cached_property
    def predictor(self) -> Predictor:
        """The part of the model that point prediction needs."""
        return Predictor(self.design_spec, self.solution, self.training_summary)

    @cached_property
    def row_predictor(self) -> RowPredictor | None:
        """The predictor for single records and small arrays, if the model has one."""
        return RowPredictor.from_predictor(self.predictor)

    @property
    def refit_spec(self) -> ModelSpec:
        """The spec that fits the same terms to other rows, with the decisions of a search or of tuning fixed.

        It uses the exact solver and classical standard errors, because refits are scored by their predictions.
        """
        keeps_formula = self.design.is_automatic and not self.result.selection
        return replace(
            self.spec,
            formula=self.spec.formula if keeps_formula else str(self.design.formula),
            missing="fill" if self.design.imputation else "drop",
            penalty=self.result.penalty,
            se="classical",
            solver=None,
            spread=None,
            search=None,
        )

    @property
    def rounding_error(self) -> float:
        """The size of the rounding error in a value of the target."""
        standard_deviation = self.training_summary.standard_deviations[-1]
        mean = self.training_summary.means[-1]
        return EPSILON * float(_ROUNDING_STANDARD_DEVIATIONS * standard_deviation + abs(mean) / 2)

    @property
    def is_perfect_fit(self) -> bool:
        """Whether the residuals do not exceed rounding error. It is true if the residual scale is NaN."""
        inverse_mean_weight = divide_or_nan(self.training_summary.row_count, self.training_summary.total_weight)
        residual_scale = self.result.sigma * inverse_mean_weight**0.5
        return not residual_scale > self.rounding_error

    def is_rounding_error(self, effects: Any) -> Any:
        """Return which effects of a perfect fit are rounding error, and so not significant at any standard error."""
        return self.is_perfect_fit & (np.abs(effects) <= _MAX_NEGLIGIBLE_EFFECT * self.rounding_error)

    @property
    def order_column(self) -> str | None:
        """The time column, if the fit was given one."""
        return self.design.timeline.time_column or self.covariance_estimator.order_column

    @property
    def residual_scale(self) -> float:
        """The residual standard deviation, or 1 if that is zero or undefined."""
        return self.result.sigma if self.result.sigma > 0 else 1.0

    def compute_scores(self, pearson_residuals: Floats) -> Floats:
        """Compute the derivative of the fit's loss at each residual, on a scale of order 1. Its expectation is zero."""
        scores = self.result.loss.compute_scores(pearson_residuals, self.rounding_error)
        return scores if self.result.loss.quantile else scores / self.residual_scale

    @property
    def has_binary_target(self) -> bool:
        """Whether the training target has the mean and standard deviation that only values of 0 and 1 give."""
        mean = float(self.training_summary.means[-1])
        variance = float(self.training_summary.standard_deviations[-1]) ** 2 if 0 < mean < 1 else math.nan
        is_plain = not (self.design.formula.is_transformed or self.design.formula.offsets)
        return is_plain and math.isclose(variance, mean * (1 - mean), rel_tol=1e-9)

    @property
    def has_lagged_target(self) -> bool:
        """Whether an exogenous term depends on an earlier value of the target."""
        formula = self.design.formula
        exogenous_factors = (factor for term in formula.terms if term not in formula.endogenous for factor in term)
        lag_columns = list(filter(parse_lag, get_input_columns(*exogenous_factors)))
        if not lag_columns or self.design.timeline.time_column is None:
            return False
        target_sources = get_source_columns([formula.target_column], lambda _: False)
        return not set(target_sources).isdisjoint(get_source_columns(lag_columns, lambda _: False))

    def with_design(self, **changes: Any) -> "FittedModel":
        """Return a copy with these design fields replaced."""
        design_spec = replace(self.design_spec, design=replace(self.design, **changes))
        return replace(self, result=replace(self.result, design_spec=design_spec))

    def get_training_summary_or_raise(self, purpose: str) -> TrainingSummary:
        """Return the training summary, or raise an error that names `purpose` if the model was not fitted to data."""
        if not self.training_summary.row_count:
            raise FitlineError(
                f"A model with user-specified coefficients has no {purpose}. Fit it to data with fl.fit."
            )
        return self.training_summary

    def get_covariance_or_raise(self, purpose: str) -> Covariance:
        """Return the covariance, or raise an error that names `purpose` if the model has none."""
        if isinstance(self.covariance, Unavailable):
            raise FitlineError(
                f"This model has no {purpose}: {self.covariance.reason}. "
                "To test its terms, fit them by ordinary least squares on new data."
            )
        return self.covariance

    def evaluate_all_rows(self, batch: Batch) -> FittedRows:
        """Evaluate the model on every row of a batch."""
        return self.predictor.evaluate(batch)

    def evaluate_rows_with_target(self, batch: Batch) -> FittedRows:
        """Evaluate the model on the rows of a batch that have a target and can be predicted."""
        return FittedRows.from_complete_cases(
            select_predictable_rows(batch, self.design_spec, self.solution), self.design_spec, self.solution
        )

    @property
    def has_alias_effects(self) -> bool:
        """Whether the prediction of a non-estimable row differs from that with zero for the aliased coefficients."""
        return self.solution.basis is not None and bool(self.solution.basis.alias_effects.any())
