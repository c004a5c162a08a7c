"""The estimator interface: an `Estimator` maps a `RegressionProblem` to an `EstimatorResult`.

Code outside this package queries the capabilities of a result, and never the type of the estimator that produced it.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar

from fitline.arrays import Floats
from fitline.data.table import Table
from fitline.design.accumulation import (
    DesignStatistics,
    PartitionedStatistics,
    RowPartition,
    RowSummary,
    compute_design_statistics,
)
from fitline.design.design import Design
from fitline.design.design_spec import DesignSpec
from fitline.design.folds import FoldModels
from fitline.errors import Note, Unavailable
from fitline.estimators.capabilities import (
    AuxiliaryTest,
    Convergence,
    DescentRun,
    Downweighting,
    EstimatingEquations,
    GaussianLikelihood,
    Instrumentation,
    Likelihood,
    MarginalLikelihood,
    Regularization,
    SearchRecord,
    UpdateState,
)
from fitline.estimators.losses import SQUARED_LOSS, ResidualLoss, SquaredLoss
from fitline.estimators.penalties import ElasticNet
from fitline.linalg.covariance_factor import compute_standard_deviations
from fitline.linalg.solution import Basis, Solution
from fitline.linalg.sufficient_statistics import SufficientStatistics


@dataclass(frozen=True)
class RegressionProblem:
    """A table, and the design that maps its rows to a design matrix, a target and weights."""

    table: Table
    design: Design
    relearn_design: Callable[[Design, Table], Design] | None = None  # learns the knots again from a subset of the rows


@dataclass(frozen=True)
class TrainingSummary:
    """Descriptive statistics of the training data.

    Attributes:
        row_count: The number of observations, with frequency weights. It is 0 for user-specified coefficients.
        total_weight: The sum of the products of the frequency weights and the precision weights.
        log_weight_sum: The sum of the logarithms of the precision weights, which the likelihood needs.
        means: The weighted means of the features and then the target, shape (feature_count + 1,).
        standard_deviations: The population standard deviations, in the same order.
        row_summary: The counts of dropped rows and the ranges of the inputs.
    """

    row_count: float
    total_weight: float
    log_weight_sum: float
    means: Floats
    standard_deviations: Floats
    row_summary: RowSummary

    @property
    def mean_weight(self) -> float:
        """The mean precision weight."""
        return self.total_weight / self.row_count

    @staticmethod
    def from_statistics(statistics: SufficientStatistics, row_summary: RowSummary) -> "TrainingSummary":
        """Summarize the sufficient statistics of the design matrix and the target."""
        return TrainingSummary(
            statistics.row_count,
            statistics.total_weight,
            statistics.log_weight_sum,
            statistics.means[1:],
            compute_standard_deviations(statistics),
            row_summary,
        )


@dataclass(frozen=True)
class EstimatorResult:
    """The coefficients that an estimator found, and the capabilities that its method provides.

    A capability is None where the method lacks it. `estimating_equations`, `fold_models` and `auxiliary_tests` refer
    to the training rows, and are discarded when the fit is finished.

    Attributes:
        estimating_equations: The input of every covariance type, or the reason that there are none.
        loss: The loss that was minimized.
        active_bounds: The names of the coefficients that are fixed at a bound, which have no tests.
        held_out_sd: The cross-validated error standard deviation on the formula's scale, or NaN.
        correlation_factor: R such that RᵀR is the features' correlation matrix, where the solution has no basis.
        fold_models: The models of the folds that the fit used to measure its error.
        auxiliary_tests: Auxiliary regressions to test with the fit's covariance type.
    """

    design_spec: DesignSpec
    solution: Solution
    training_summary: TrainingSummary
    estimating_equations: EstimatingEquations | Unavailable
    loss: ResidualLoss = SQUARED_LOSS
    convergence: Convergence | None = None
    downweighting: Downweighting | None = None
    regularization: Regularization | None = None
    descent: DescentRun | None = None
    instrumentation: Instrumentation | None = None
    selection: SearchRecord | None = None
    update_state: UpdateState | None = None
    active_bounds: tuple[str, ...] = ()
    held_out_sd: float = math.nan
    correlation_factor: Floats | None = None
    fold_models: FoldModels | None = None
    auxiliary_tests: tuple[AuxiliaryTest, ...] = ()
    marginal_likelihood: MarginalLikelihood | None = None
    ar_coefficients: tuple[float, ...] = ()

    @property
    def likelihood(self) -> Likelihood | None:
        """The normal likelihood, which also justifies sums of squares, adjusted R² and the classical F test."""
        if self.marginal_likelihood:
            return self.marginal_likelihood
        if not isinstance(self.loss, SquaredLoss) or self.instrumentation:
            return None
        return GaussianLikelihood(
            row_count=self.training_summary.row_count,
            log_weight_sum=self.training_summary.log_weight_sum,
            residual_norm=self.solution.residual_norm,
            parameter_count=self.solution.df_model + 1,
        )

    @property
    def factorization(self) -> Basis | None:
        """The orthonormal basis of the design's own columns, which defines leverage."""
        return None if self.instrumentation or self.marginal_likelihood else self.solution.basis

    @property
    def penalty(self) -> ElasticNet | None:
        """The penalty that was applied, with its strength set."""
        return self.regularization.penalty if self.regularization else None

    @property
    def df_residual(self) -> float:
        """The residual degrees of freedom, or NaN if there is no training data."""
        row_count = self.training_summary.row_count
        return max(0.0, row_count - self.solution.df_model) if row_count else math.nan

    @property
    def sigma(self) -> float:
        """The residual standard error, for a row of weight 1."""
        if self.marginal_likelihood:
            return self.marginal_likelihood.sigma
        if not math.isnan(self.loss.scale):
            return self.loss.scale
        return self.solution.residual_norm / math.sqrt(self.df_residual) if self.df_residual > 0 else math.nan


class Estimator(ABC):
    """A method of estimating coefficients. `registry.create_estimator` creates one from the user's options."""

    has_hat_matrix: ClassVar[bool] = False  # whether a row's leave-one-out residual is e / (1 − leverage)

    @property
    @abstractmethod
    def label(self) -> str:
        """The method's name in a regression table, or an empty string for least squares."""

    @abstractmethod
    def fit(self, problem: RegressionProblem) -> EstimatorResult:
        """Estimate the coefficients, in as many passes over the rows as that takes."""

    def create_loss(self, scale: float) -> ResidualLoss:
        """Create the loss that the method minimizes, given the robust residual scale if it uses one."""
        return SQUARED_LOSS

    def describe_result(self, result: EstimatorResult) -> Iterator[str]:
        """Yield the summary's sentences about the method."""
        yield from ()

    def get_notes(self, result: EstimatorResult) -> Iterator[Note]:
        """Yield the notes and warnings about a result of this method."""
        if result.convergence and not result.convergence.has_converged:
            yield Note("The fit did not converge, so its estimates are inaccurate. Try fewer terms.", is_warning=True)

    def get_update_obstacle(self) -> Unavailable | None:
        """Return why rows cannot be added from sufficient statistics, or None for a `MomentEstimator` that can."""
        return Unavailable(f"a {self.label} fit needs the original training data")


class MomentEstimator(Estimator):
    """An estimator that needs only sufficient statistics, so that a single pass serves all folds or groups."""

    def accumulate_statistics(
        self, problem: RegressionProblem, partition: RowPartition
    ) -> tuple[PartitionedStatistics, DesignStatistics]:
        """Compute the statistics of each partition and of all rows, at the precision that the solver needs."""
        return compute_design_statistics(problem.table, problem.design, partition)

    def needs_extended_precision(self, design_statistics: DesignStatistics) -> bool:
        """Return whether these float64 statistics are too inaccurate for the solver."""
        return False

    def build_result(self, design_statistics: DesignStatistics, row_summary: RowSummary) -> EstimatorResult:
        """Build a whole result without reading any rows. Only an estimator that can be updated implements it."""
        raise NotImplementedError

    @abstractmethod
    def solve_from_statistics(self, design_statistics: DesignStatistics) -> Solution:
        """Estimate the coefficients without reading any rows."""
