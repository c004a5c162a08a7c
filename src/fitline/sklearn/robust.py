"""Quantile and robust regression."""

from typing import Any, Self

import numpy as np
from scipy import sparse

from fitline.api.arguments import attach_weights
from fitline.arrays import Floats
from fitline.backends.registry import join_target
from fitline.estimators.base import EstimatorResult
from fitline.estimators.huber import Huber
from fitline.estimators.mm import MM
from fitline.estimators.quantile import Quantile
from fitline.estimators.registry import LossChoice
from fitline.fitting.arrays import plan_array_fit
from fitline.sklearn.base import LinearRegressor, TrainingData, validate_supported, warn_not_converged
from fitline.specification.model_spec import ModelSpec
from fitline.validation import validate_number

_QUANTILE_SOLVERS = ("highs", "highs-ds", "highs-ipm", "interior-point", "revised simplex")
_ZERO_SLOPE_TOLERANCE = 1e-9  # of a slope's contribution, relative to the target's standard deviation


def _fit_loss(data: TrainingData, loss: LossChoice, has_intercept: bool) -> EstimatorResult:
    """Fit one target without standard errors or intervals."""
    table, _ = join_target(data.features, data.targets[:, 0])
    table, weighting = attach_weights(table, data.weights, None)
    table.sentinel_policy = "keep"
    spec = ModelSpec("y ~ .", weights=weighting.weight_column, loss=loss)
    plan = plan_array_fit(table, spec, "y", has_intercept=has_intercept)
    result = plan.estimator.fit(plan.problem)
    if result.convergence and not result.convergence.has_converged:
        warn_not_converged()
    return result


def _append_penalty_rows(data: TrainingData, alpha: float, has_intercept: bool) -> TrainingData:
    """Express the L1 penalty as rows, with an explicit constant column last.

    The pinball losses of the two residuals c·w and −c·w add up to c·|w| at any quantile.
    """
    row_count, column_count = data.features.shape
    penalty_rows = (
        alpha * data.total_weight * sparse.vstack([sparse.eye_array(column_count), -sparse.eye_array(column_count)])
    )
    constant = np.r_[np.ones(row_count), np.zeros(2 * column_count)][:, None]
    constants = [constant] if has_intercept else []
    if sparse.issparse(data.features):
        features = sparse.hstack([sparse.vstack([data.features, penalty_rows]), *map(sparse.csr_array, constants)])
    else:
        features = np.hstack([np.vstack([data.features, penalty_rows.toarray()]), *constants])
    weights = None if data.weights is None else np.r_[data.weights, np.ones(2 * column_count)]
    return TrainingData(features, np.pad(data.targets, ((0, 2 * column_count), (0, 0))), weights, True)


class QuantileRegressor(LinearRegressor):
    """Minimizes the mean pinball loss at `quantile`, plus `alpha`·‖w‖₁. `solver` has no effect on the optimum."""

    _supports_multiple_targets = False

    def __init__(
        self,
        *,
        quantile: float = 0.5,
        alpha: float = 1.0,
        fit_intercept: bool = True,
        solver: str = "highs",
        solver_options: None = None,
    ) -> None:
        self.quantile = quantile
        self.alpha = alpha
        self.fit_intercept = fit_intercept
        self.solver = solver
        self.solver_options = solver_options

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit a dense or sparse `X` to `y` of shape (row_count,)."""
        validate_supported("solver", self.solver, _QUANTILE_SOLVERS)
        validate_supported("solver_options", self.solver_options, (None,))
        validate_number("alpha", self.alpha, lambda alpha: alpha >= 0, "nonnegative")
        loss = Quantile(self.quantile)
        data = self._validate_training_data(X, y, sample_weight)
        if self.alpha:
            coef = self._fit_penalized(data, loss)
        else:
            coef = _fit_loss(data, loss, self.fit_intercept).solution.coef
        self._set_coefficients(coef[None, 1:], coef[:1], is_target_1d=True)
        self.n_iter_ = 1
        return self

    def _fit_penalized(self, data: TrainingData, loss: Quantile) -> Floats:
        """Return the intercept and the slopes, with exact zeros where the penalty is active."""
        result = _fit_loss(_append_penalty_rows(data, self.alpha, self.fit_intercept), loss, has_intercept=False)
        coef = result.solution.coef[1:]
        deviations = result.training_summary.standard_deviations
        coef = np.where(np.abs(coef) * deviations[:-1] > _ZERO_SLOPE_TOLERANCE * deviations[-1], coef, 0.0)
        return np.roll(coef, 1) if self.fit_intercept else np.r_[0.0, coef]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.regressor_tags.poor_score = True  # The default penalty is strong.
        return tags


class RobustRegressor(LinearRegressor):
    """Regression that downweights outliers: `loss` is "huber", "mm", `fl.Huber(…)` or `fl.MM(…)`.

    `sample_weight` holds precision weights, as in `fl.fit`. `scale_` is the robust residual standard deviation.
    """

    _supports_multiple_targets = False

    def __init__(self, loss: LossChoice = "huber", *, fit_intercept: bool = True) -> None:
        self.loss = loss
        self.fit_intercept = fit_intercept

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit a dense or sparse `X` to `y` of shape (row_count,)."""
        if not isinstance(self.loss, Huber | MM):
            validate_supported("loss", self.loss, ("huber", "mm"))
        result = _fit_loss(self._validate_training_data(X, y, sample_weight), self.loss, self.fit_intercept)
        self._set_coefficients(result.solution.coef[None, 1:], result.solution.coef[:1], is_target_1d=True)
        self.scale_ = result.sigma
        return self
