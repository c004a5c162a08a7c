"""Lasso and elastic net estimators that tune their strength on scikit-learn's grid and splits."""

from numbers import Integral
from typing import Any, Self

import numpy as np
from sklearn.model_selection import check_cv

from fitline.arrays import Floats
from fitline.errors import FitlineError
from fitline.estimators.matrix_regression import MatrixObjective, MatrixRows, cross_validate_path
from fitline.sklearn.base import LinearRegressor, validate_supported, warn_not_converged
from fitline.sklearn.penalized import build_objective, validate_alphas
from fitline.validation import validate_integer, validate_number

_MIN_ALPHA = float(np.finfo(np.float64).resolution)


class ElasticNetCV(LinearRegressor):
    """`ElasticNet` with the `alpha`, and the `l1_ratio` of several, that has the least cross-validated error.

    `precompute`, `copy_X`, `verbose`, `n_jobs`, `random_state` and `selection` have no effect on the result.
    """

    _supports_multiple_targets = False

    def __init__(
        self,
        *,
        l1_ratio: Any = 0.5,
        eps: float = 1e-3,
        alphas: Any = 100,
        fit_intercept: bool = True,
        precompute: Any = "auto",
        max_iter: int = 1000,
        tol: float = 1e-4,
        cv: Any = None,
        copy_X: bool = True,
        verbose: int = 0,
        n_jobs: int | None = None,
        positive: bool = False,
        random_state: Any = None,
        selection: str = "cyclic",
    ) -> None:
        self.l1_ratio = l1_ratio
        self.eps = eps
        self.alphas = alphas
        self.fit_intercept = fit_intercept
        self.precompute = precompute
        self.max_iter = max_iter
        self.tol = tol
        self.cv = cv
        self.copy_X = copy_X
        self.verbose = verbose
        self.n_jobs = n_jobs
        self.positive = positive
        self.random_state = random_state
        self.selection = selection

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Tune and fit a dense or sparse `X` to `y` of shape (row_count,)."""
        validate_supported("selection", self.selection, ("cyclic", "random"))
        objectives = [build_objective(self, l1_ratio) for l1_ratio in np.atleast_1d(self.l1_ratio).tolist()]
        data = self._validate_training_data(X, y, sample_weight)
        rows = MatrixRows(data.features, data.targets[:, 0], data.weights)
        splits = list(check_cv(self.cv).split(rows.features, rows.target))
        grids = np.array([self._build_grid(rows, objective) for objective in objectives])
        results = [cross_validate_path(rows, *pair, splits) for pair in zip(objectives, grids, strict=True)]
        errors = np.array([result.mean_squared_errors for result in results])
        ratio_index, alpha_index = np.unravel_index(errors.mean(axis=2).argmin(), grids.shape)

        objective = objectives[ratio_index]
        solution = rows.build_problem(objective).solve(grids[ratio_index, [alpha_index]])
        if not (solution.has_converged and all(result.has_converged for result in results)):
            warn_not_converged()
        self._set_coefficients(solution.expand_slopes(self.n_features_in_), solution.intercepts, is_target_1d=True)
        self.alpha_ = float(grids[ratio_index, alpha_index])
        self.l1_ratio_ = objective.l1_ratio
        self.alphas_ = grids if len(grids) > 1 and isinstance(self.alphas, Integral) else grids[0]
        self.mse_path_ = np.squeeze(errors)
        self.n_iter_ = max(1, solution.iteration_count)
        self.dual_gap_ = solution.duality_gap
        return self

    def _build_grid(self, rows: MatrixRows, objective: MatrixObjective) -> Floats:
        """Return `alphas` in decreasing order, or that many from the one that zeroes every slope to `eps` of it."""
        if not isinstance(self.alphas, Integral):
            return np.sort(validate_alphas("alphas", self.alphas))[::-1]
        validate_integer("alphas", self.alphas, 1)
        validate_number("eps", self.eps, lambda ratio: ratio > 0, "positive")
        if not objective.l1_ratio:
            raise FitlineError("With l1_ratio=0 no strength zeroes the slopes. Pass `alphas` as a sequence.")
        correlations = rows.build_problem(objective).compute_correlations()
        max_alpha = float((correlations if self.positive else np.abs(correlations)).max()) / objective.l1_ratio
        if max_alpha <= _MIN_ALPHA:
            return np.full(int(self.alphas), _MIN_ALPHA)
        return np.geomspace(max_alpha, max_alpha * self.eps, int(self.alphas), dtype=np.float64)


class LassoCV(ElasticNetCV):
    """`Lasso` with the `alpha` that has the least cross-validated error."""

    def __init__(
        self,
        *,
        eps: float = 1e-3,
        alphas: Any = 100,
        fit_intercept: bool = True,
        precompute: Any = "auto",
        max_iter: int = 1000,
        tol: float = 1e-4,
        copy_X: bool = True,
        cv: Any = None,
        verbose: int = False,
        n_jobs: int | None = None,
        positive: bool = False,
        random_state: Any = None,
        selection: str = "cyclic",
    ) -> None:
        super().__init__(
            l1_ratio=1.0,
            eps=eps,
            alphas=alphas,
            fit_intercept=fit_intercept,
            precompute=precompute,
            max_iter=max_iter,
            tol=tol,
            cv=cv,
            copy_X=copy_X,
            verbose=verbose,
            n_jobs=n_jobs,
            positive=positive,
            random_state=random_state,
            selection=selection,
        )
