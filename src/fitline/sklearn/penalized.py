"""Ridge, lasso and elastic net estimators. They never densify a sparse matrix, and never modify their input.

So `copy_X` has no effect. Nor have `solver`, `precompute`, `selection`, `random_state` and `warm_start`, which choose
among ways to the same optimum: fitline chooses its solver from the shape.
"""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from fitline.arrays import Floats
from fitline.errors import FitlineError
from fitline.estimators.matrix_regression import MatrixObjective, MatrixRows, SlopeBlock
from fitline.sklearn.base import LinearRegressor, TrainingData, validate_supported, warn_not_converged
from fitline.validation import validate_integer, validate_number

_RIDGE_SOLVERS = ("auto", "svd", "cholesky", "lsqr", "sparse_cg", "sag", "saga", "lbfgs")
_NONNEGATIVE_LIMITS = np.array([[0.0], [np.inf]])
_DEFAULT_MAX_EPOCH_COUNT = 100_000


def build_objective(estimator: Any, l1_ratio: float) -> MatrixObjective:
    """Validate the parameters `fit_intercept`, `positive`, `tol` and `max_iter`, and build their objective."""
    validate_number("l1_ratio", l1_ratio, lambda ratio: 0 <= ratio <= 1, "from 0 to 1")
    validate_number("tol", estimator.tol, lambda tolerance: tolerance >= 0, "nonnegative")
    max_epoch_count = _DEFAULT_MAX_EPOCH_COUNT if estimator.max_iter is None else estimator.max_iter
    validate_integer("max_iter", max_epoch_count, 1)
    for name in ("fit_intercept", "positive"):
        validate_supported(name, getattr(estimator, name), (True, False, np.True_, np.False_))
    limits = _NONNEGATIVE_LIMITS if estimator.positive else None
    return MatrixObjective(l1_ratio, estimator.fit_intercept, False, limits, estimator.tol, max_epoch_count)


def solve_targets(data: TrainingData, objective: MatrixObjective, strengths: Floats) -> SlopeBlock:
    """Solve each target at its own strength. The result has one row for each target, and every column."""
    column_count = data.features.shape[1]
    blocks = [
        MatrixRows(data.features, target, data.weights).build_problem(objective).solve(np.array([strength]))
        for target, strength in zip(data.targets.T, strengths, strict=True)
    ]
    if not all(block.has_converged for block in blocks):
        warn_not_converged()
    return SlopeBlock(
        column_indices=np.arange(column_count),
        slopes=np.concatenate([block.expand_slopes(column_count) for block in blocks]),
        intercepts=np.concatenate([block.intercepts for block in blocks]),
        has_converged=True,
        iteration_count=max(1, *(block.iteration_count for block in blocks)),
        duality_gap=max(block.duality_gap for block in blocks),
    )


def validate_alphas(parameter_name: str, alphas: ArrayLike) -> Floats:
    """Return a scalar or a sequence of penalty strengths as a nonempty array."""
    values = np.atleast_1d(alphas)
    if (
        values.dtype.kind not in "fiu"
        or values.ndim > 1
        or not len(values)
        or not ((values >= 0) & (values < np.inf)).all()
    ):
        raise FitlineError(f"`{parameter_name}` must be finite and nonnegative; got {alphas!r}.")
    return values.astype(np.float64)


class Ridge(LinearRegressor):
    """Minimizes ‖y − Xw‖² + `alpha`·‖w‖². `alpha` may have one value for each target."""

    def __init__(
        self,
        alpha: ArrayLike = 1.0,
        *,
        fit_intercept: bool = True,
        copy_X: bool = True,
        max_iter: int | None = None,
        tol: float = 1e-4,
        solver: str = "auto",
        positive: bool = False,
        random_state: Any = None,
    ) -> None:
        self.alpha = alpha
        self.fit_intercept = fit_intercept
        self.copy_X = copy_X
        self.max_iter = max_iter
        self.tol = tol
        self.solver = solver
        self.positive = positive
        self.random_state = random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit a dense or sparse `X` to `y` of shape (row_count,) or (row_count, target_count)."""
        validate_supported("solver", self.solver, _RIDGE_SOLVERS)
        alphas = validate_alphas("alpha", self.alpha)
        objective = build_objective(self, 0.0)
        data = self._validate_training_data(X, y, sample_weight)
        target_count = data.targets.shape[1]
        if len(alphas) not in (1, target_count):
            raise FitlineError(
                f"`alpha` has {len(alphas)} values for {target_count} targets. Pass one, or one for each."
            )
        solution = solve_targets(data, objective, np.resize(alphas, target_count) / data.total_weight)
        self._set_coefficients(solution.slopes, solution.intercepts, data.is_target_1d)
        self.n_iter_ = np.full(target_count, solution.iteration_count)
        return self


class ElasticNet(LinearRegressor):
    """Minimizes ‖y − Xw‖² / 2n + `alpha`·(`l1_ratio`·‖w‖₁ + (1 − `l1_ratio`)·‖w‖² / 2)."""

    def __init__(
        self,
        alpha: float = 1.0,
        *,
        l1_ratio: float = 0.5,
        fit_intercept: bool = True,
        precompute: Any = False,
        max_iter: int = 1000,
        copy_X: bool = True,
        tol: float = 1e-4,
        warm_start: bool = False,
        positive: bool = False,
        random_state: Any = None,
        selection: str = "cyclic",
    ) -> None:
        self.alpha = alpha
        self.l1_ratio = l1_ratio
        self.fit_intercept = fit_intercept
        self.precompute = precompute
        self.max_iter = max_iter
        self.copy_X = copy_X
        self.tol = tol
        self.warm_start = warm_start
        self.positive = positive
        self.random_state = random_state
        self.selection = selection

    def fit(self, X: Any, y: Any, sample_weight: Any = None, check_input: bool = True) -> Self:
        """Fit a dense or sparse `X` to `y` of shape (row_count,) or (row_count, target_count)."""
        validate_supported("selection", self.selection, ("cyclic", "random"))
        validate_number("alpha", self.alpha, lambda alpha: alpha >= 0, "nonnegative")
        objective = build_objective(self, self.l1_ratio)
        data = self._validate_training_data(X, y, sample_weight)
        solution = solve_targets(data, objective, np.full(data.targets.shape[1], float(self.alpha)))
        self._set_coefficients(solution.slopes, solution.intercepts, data.is_target_1d)
        self.n_iter_ = solution.iteration_count
        self.dual_gap_ = solution.duality_gap
        return self

    @property
    def sparse_coef_(self) -> Any:
        """`coef_` as a sparse matrix with one row for each target."""
        return sparse.csr_matrix(np.atleast_2d(self.coef_))


class Lasso(ElasticNet):
    """Minimizes ‖y − Xw‖² / 2n + `alpha`·‖w‖₁."""

    def __init__(
        self,
        alpha: float = 1.0,
        *,
        fit_intercept: bool = True,
        precompute: Any = False,
        copy_X: bool = True,
        max_iter: int = 1000,
        tol: float = 1e-4,
        warm_start: bool = False,
        positive: bool = False,
        random_state: Any = None,
        selection: str = "cyclic",
    ) -> None:
        super().__init__(
            alpha,
            l1_ratio=1.0,
            fit_intercept=fit_intercept,
            precompute=precompute,
            max_iter=max_iter,
            copy_X=copy_X,
            tol=tol,
            warm_start=warm_start,
            positive=positive,
            random_state=random_state,
            selection=selection,
        )
