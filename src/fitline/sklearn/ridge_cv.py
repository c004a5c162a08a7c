"""Ridge regression that tunes its strength."""

from typing import Any, Self

import numpy as np
from sklearn.metrics import check_scoring
from sklearn.model_selection import GridSearchCV

from fitline.arrays import Floats
from fitline.errors import FitlineError
from fitline.estimators.matrix_regression import MatrixObjective, MatrixRows
from fitline.estimators.ridge_loo import compute_leave_one_out_residuals
from fitline.sklearn.base import LinearRegressor, TrainingData, validate_supported
from fitline.sklearn.penalized import Ridge, solve_targets, validate_alphas


class _GivenPredictions(LinearRegressor):
    """Lets a scorer, which expects an estimator and features, score predictions that are passed as the features."""

    def predict(self, X: Any) -> Floats:
        return np.asarray(X)


class RidgeCV(LinearRegressor):
    """`Ridge` with the best of `alphas`, by exact leave-one-out errors unless `cv` is given.

    `gcv_mode` has no effect on the result.
    """

    def __init__(
        self,
        alphas: Any = (0.1, 1.0, 10.0),
        *,
        fit_intercept: bool = True,
        scoring: Any = None,
        cv: Any = None,
        gcv_mode: str | None = None,
        store_cv_results: bool = False,
        alpha_per_target: bool = False,
    ) -> None:
        self.alphas = alphas
        self.fit_intercept = fit_intercept
        self.scoring = scoring
        self.cv = cv
        self.gcv_mode = gcv_mode
        self.store_cv_results = store_cv_results
        self.alpha_per_target = alpha_per_target

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Tune and fit a dense or sparse `X` to `y` of shape (row_count,) or (row_count, target_count)."""
        validate_supported("gcv_mode", self.gcv_mode, (None, "auto", "svd", "eigen"))
        alphas = validate_alphas("alphas", self.alphas)
        data = self._validate_training_data(X, y, sample_weight)
        scores = self._score_leave_one_out(data, alphas) if self.cv is None else self._score_folds(data, alphas)
        best_alphas = alphas[scores.argmax(axis=1)]
        self.alpha_ = best_alphas if len(scores) > 1 else float(best_alphas[0])
        self.best_score_ = scores.max(axis=1) if len(scores) > 1 else float(scores.max())
        strengths = np.resize(best_alphas, data.targets.shape[1]) / data.total_weight
        solution = solve_targets(data, MatrixObjective(0.0, self.fit_intercept), strengths)
        self._set_coefficients(solution.slopes, solution.intercepts, data.is_target_1d)
        return self

    def _score_folds(self, data: TrainingData, alphas: Floats) -> Floats:
        """Return the mean score of each alpha, shape (1, alpha_count)."""
        if self.store_cv_results or self.alpha_per_target:
            raise FitlineError("`store_cv_results` and `alpha_per_target` require cv=None.")
        estimator = Ridge(fit_intercept=self.fit_intercept, tol=1e-10)
        search = GridSearchCV(estimator, {"alpha": alphas}, cv=self.cv, scoring=self.scoring, refit=False)
        weight_arguments = {} if data.weights is None else {"sample_weight": data.weights}
        search.fit(data.features, data.targets[:, 0] if data.is_target_1d else data.targets, **weight_arguments)
        return np.array([np.nan_to_num(search.cv_results_["mean_test_score"], nan=-np.inf)])

    def _score_leave_one_out(self, data: TrainingData, alphas: Floats) -> Floats:
        """Return the score of each alpha, with one row, or one for each target with `alpha_per_target`."""
        if not alphas.all():
            raise FitlineError("With cv=None, `alphas` must be positive.")
        all_rows = (MatrixRows(data.features, target, data.weights) for target in data.targets.T)
        strengths = alphas / data.total_weight
        residuals = np.stack(
            [compute_leave_one_out_residuals(rows, self.fit_intercept, strengths) for rows in all_rows], 1
        )
        if self.scoring is None:
            results = (
                np.square(residuals) if data.weights is None else np.square(residuals) * data.weights[:, None, None]
            )
            scores = -results.mean(axis=0)
            scores = scores if self.alpha_per_target else scores.mean(axis=0, keepdims=True)
        else:
            results = data.targets[:, :, None] - residuals
            scores = self._apply_scorer(data, results)
        if self.store_cv_results:
            self.cv_results_ = results[:, 0] if data.is_target_1d else results
        return np.asarray(scores)

    def _apply_scorer(self, data: TrainingData, predictions: Floats) -> Floats:
        scorer = check_scoring(self, self.scoring)
        weight_arguments = {} if data.weights is None else {"sample_weight": data.weights}
        is_separate = self.alpha_per_target or data.is_target_1d
        selections = range(data.targets.shape[1]) if is_separate else [slice(None)]
        return np.array(
            [
                [
                    scorer(_GivenPredictions(), values, data.targets[:, selection], **weight_arguments)
                    for values in np.moveaxis(predictions[:, selection], -1, 0)
                ]
                for selection in selections
            ]
        )
