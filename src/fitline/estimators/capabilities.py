"""The optional parts of an `EstimatorResult`. Consumers test for these, and never for the estimator's type."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal

from fitline.arrays import Floats, Ints
from fitline.caching import cached_property
from fitline.design.accumulation import LevelStatistics
from fitline.design.design_spec import DesignSpec
from fitline.design.fitted_rows import FittedRows
from fitline.estimators.penalties import ElasticNet
from fitline.linalg.solution import Solution
from fitline.linalg.whitening import Whitening
from fitline.optimize.gradient_descent import DescentPlan
from fitline.options.rows import Folds
from fitline.scores import Scores


@dataclass(frozen=True)
class EstimatingEquations:
    """The equations Σ ψ·q = 0 that an estimate solves, in the model's orthonormal coordinates q.

    Every covariance matrix is computed from these, so each `se` works with each estimator (Zeileis, 2006).

    Attributes:
        scale: The residual scale, which is the unit of ψ.
        compute_psi: Computes ψ, shape (row_count,). The score of a row is ψ times its coordinates.
        bread: The inverse Jacobian of the summed scores, shape (rank, rank), or None for the identity.
        classical_covariance: The covariance matrix under a correctly specified model, divided by `scale`²,
            shape (rank, rank), or None for the identity.
    """

    design_spec: DesignSpec
    solution: Solution
    scale: float
    compute_psi: Callable[[FittedRows], Floats]
    bread: Floats | None = None
    classical_covariance: Floats | None = None
    covariance_gradients: Floats | None = field(default=None, kw_only=True)  # as in `Covariance`
    unidentified_directions: Floats | None = None  # the null space of the Hessian, one unit vector in each column


@dataclass(frozen=True)
class AuxiliaryTest:
    """An auxiliary regression whose last coefficients are to be tested against zero with the fit's `se`.

    Attributes:
        column_name: The endogenous column that the test concerns, or an empty string for all of them.
        tested_coef: The coefficients of the last orthonormal coordinates, shape (tested_count,).
        coefficient_loadings: For each instrument column, the combination of `tested_coef` that is its coefficient.
    """

    test_name: str
    column_name: str
    equations: EstimatingEquations
    tested_coef: Floats
    coefficient_loadings: dict[str, Floats] = field(default_factory=dict)


@dataclass(frozen=True)
class InstrumentTest:
    """The result of a test of the instruments. `column` is empty if it concerns all endogenous columns.

    A first-stage coefficient has the name of its `instrument`, and its estimate as the `statistic`.
    """

    test: str
    column: str
    statistic: float
    p_value: float
    instrument: str = ""
    std_error: float = math.nan


MIN_FIRST_STAGE_F = 10  # below which instruments are weak (Staiger and Stock, 1997)


@dataclass(frozen=True)
class PenaltyPath:
    """The regularization path.

    Attributes:
        strengths: Shape (strength_count,).
        mean_squared_errors: The cross-validated error at each strength, shape (strength_count,).
        column_indices: The design matrix columns with the largest standardized slopes, shape (path_column_count,).
        slopes: The slopes of those columns, shape (path_column_count, strength_count).
    """

    strengths: Floats
    mean_squared_errors: Floats
    column_indices: Ints
    slopes: Floats


@dataclass(frozen=True)
class SearchStep:
    """One candidate model of a term search. The field names are the source of public column names.

    Attributes:
        change: The terms that were added or removed relative to the previous step.
        terms: The right-hand side of the candidate's formula.
        score: The value of the selection criterion.
        chosen: Whether the search selected this candidate.
    """

    change: str
    terms: str
    score: float
    chosen: bool = False


@dataclass(frozen=True)
class SearchRecord:
    """The steps of a term search, and its nested cross-validation scores, both pooled and per outer fold."""

    method: str
    criterion: str
    folds: Folds
    steps: tuple[SearchStep, ...]
    scores: Scores
    fold_scores: tuple[Scores, ...]


class Likelihood:
    """A maximized log-likelihood, with its information criteria."""

    row_count: float
    parameter_count: float

    if TYPE_CHECKING:

        @property
        def log_likelihood(self) -> float:
            """The maximum, which a subclass stores or computes."""

    @property
    def aic(self) -> float:
        """Akaike's information criterion."""
        return 2 * self.parameter_count - 2 * self.log_likelihood

    @property
    def bic(self) -> float:
        """The Bayesian information criterion."""
        return math.log(self.row_count) * self.parameter_count - 2 * self.log_likelihood


@dataclass(frozen=True)
class MarginalLikelihood(Likelihood):
    """The likelihood of a model with dependent errors, and its estimate of the residual standard deviation."""

    row_count: float
    parameter_count: float
    log_likelihood: float
    is_restricted: bool
    sigma: float


@dataclass(frozen=True)
class GaussianLikelihood(Likelihood):
    """The likelihood under independent normal errors, which exists where the fit minimizes the residual sum of squares.

    Attributes:
        row_count: The number of observations, with frequency weights.
        log_weight_sum: The sum of the logarithms of the precision weights.
        residual_norm: The square root of the weighted residual sum of squares.
        parameter_count: The model degrees of freedom, plus one for the variance.
    """

    row_count: float
    log_weight_sum: float
    residual_norm: float
    parameter_count: float

    @property
    def log_likelihood(self) -> float:
        """The log-likelihood at the maximum-likelihood variance."""
        if not self.residual_norm:
            return math.inf
        log_sigma = math.log(self.residual_norm / math.sqrt(self.row_count))
        return (self.log_weight_sum - self.row_count * (math.log(2 * math.pi) + 1 + 2 * log_sigma)) / 2


@dataclass(frozen=True)
class Convergence:
    """The outcome of an iterative solver."""

    has_converged: bool


@dataclass(frozen=True)
class Downweighting:
    """The rows whose robustness weight is below one half.

    Attributes:
        row_count: The number of such rows.
        worst_row_numbers: The 1-based numbers of those with the largest residuals, in descending order.
    """

    row_count: int
    worst_row_numbers: tuple[int, ...]


@dataclass(frozen=True)
class Regularization:
    """The penalty that was applied, with its strength set, and its path if the strength was tuned."""

    penalty: ElasticNet
    path: PenaltyPath | None = None


@dataclass(frozen=True)
class DescentRun:
    """The record of a run of gradient descent.

    Attributes:
        plan: The hyperparameters that were used.
        coordinates: The transformation of the columns that the descent ran on.
        suboptimality: The final cost minus the minimum cost.
        history: Epoch, cost, learning rate, gradient norm and coefficients, shape (epoch_count + 1, 4 + column_count).
        exact_coef: The exact least-squares coefficients, shape (column_count,).
        min_cost: The minimum cost.
    """

    plan: DescentPlan
    coordinates: Literal["raw", "standardized", "decorrelated"]
    suboptimality: float
    history: Floats
    exact_coef: Floats
    min_cost: float


@dataclass(frozen=True)
class Instrumentation:
    """The overidentification of an instrumental-variables fit. Sargan's statistic is NaN if there is none."""

    sargan_statistic: float
    overidentification_df: int
    cragg_donald_statistic: float = math.nan  # with several endogenous columns; kept among the instrument tests


@dataclass(frozen=True)
class UpdateState:
    """The sufficient statistics of the training rows, to which `update` adds those of new rows.

    Attributes:
        first_pass_statistics: The statistics of the fitting pass.
        whitening: The transformation of a second pass, if the design was ill-conditioned.
        whitened_gram: The Gram matrix of that pass.
    """

    first_pass_statistics: LevelStatistics
    whitening: Whitening | None = None
    whitened_gram: Floats | None = None

    @cached_property
    def level_statistics(self) -> LevelStatistics:
        """The statistics at the precision that the fit reached. Restoring them is deferred, because it is slow."""
        if self.whitening is None or self.whitened_gram is None:
            return self.first_pass_statistics
        restored = self.whitening.restore_statistics(self.whitened_gram, self.first_pass_statistics.statistics)
        return replace(self.first_pass_statistics, statistics=restored)
