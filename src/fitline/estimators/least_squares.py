"""Ordinary and weighted least squares: the default, and the best choice while the classical assumptions hold.

Three solvers are tried in order:

1. Cholesky factorization of a float64 Gram matrix, if that gives ten significant digits.
2. A second pass that computes the Gram matrix of the rows whitened by that factor.
3. A pass that accumulates without rounding, then Gram-Schmidt in extended precision, which finds aliased columns.
"""

import logging
import math
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from fitline.arrays import Floats
from fitline.data.aggregation import Aggregation, ColumnRequest
from fitline.data.batch import Batch
from fitline.design.accumulation import (
    ALL_ROWS,
    DesignStatistics,
    PartitionedStatistics,
    RowPartition,
    RowSummary,
    compute_column_rounding,
    compute_design_statistics,
)
from fitline.design.aliasing import resolve_alias_effects
from fitline.design.design_batch import encode_complete_cases, try_encode_unchecked
from fitline.design.design_matrix import build_dense_matrix
from fitline.design.design_spec import DesignSpec
from fitline.design.fitted_rows import FittedRows
from fitline.errors import DataError, Unavailable, format_count
from fitline.estimators.base import EstimatorResult, MomentEstimator, RegressionProblem, TrainingSummary
from fitline.estimators.capabilities import EstimatingEquations, UpdateState
from fitline.linalg import cholesky, gram_schmidt
from fitline.linalg.covariance_factor import compute_standard_deviations
from fitline.linalg.solution import Solution
from fitline.linalg.whitening import Whitening

_logger = logging.getLogger("fitline")

_MAX_CATEGORICAL_ERROR_GROWTH = 100  # Its square times the Gram matrix's rounding error leaves 11 digits.
_MAX_UNDERDETERMINED_COLUMNS = 1000


class LeastSquaresFit(NamedTuple):
    """A least-squares solution, with the statistics of each partition and of all rows at the precision it needed."""

    pass_result: PartitionedStatistics
    design_statistics: DesignStatistics
    solution: Solution


class LeastSquares(MomentEstimator):
    """Minimizes Σ w·(y − xᵀβ)² by solving the normal equations (Björck, 1996)."""

    has_hat_matrix = True

    @property
    def label(self) -> str:
        return ""

    def get_update_obstacle(self) -> Unavailable | None:
        return None

    def needs_extended_precision(self, design_statistics: DesignStatistics) -> bool:
        return solve_by_cholesky(design_statistics) is None

    def build_result(self, design_statistics: DesignStatistics, row_summary: RowSummary) -> EstimatorResult:
        return build_least_squares_result(design_statistics, self.solve_from_statistics(design_statistics), row_summary)

    def fit(self, problem: RegressionProblem) -> EstimatorResult:
        pass_result, design_statistics = compute_design_statistics(problem.table, problem.design)
        column_count = len(design_statistics.design_spec.column_keys)
        if solution := solve_by_cholesky(design_statistics):
            _logger.debug("Solved %d columns by the Cholesky factor of the Gram matrix", column_count)
            return build_least_squares_result(design_statistics, solution, pass_result.row_summary)
        if whitened_result := _fit_whitened(problem, design_statistics, pass_result.row_summary):
            _logger.debug("Solved %d columns with a second pass over the whitened rows", column_count)
            return whitened_result
        fit = _solve_in_extended_precision(problem, ALL_ROWS, pass_result, design_statistics)
        return build_least_squares_result(fit.design_statistics, fit.solution, fit.pass_result.row_summary)

    def accumulate_statistics(
        self, problem: RegressionProblem, partition: RowPartition
    ) -> tuple[PartitionedStatistics, DesignStatistics]:
        fit = solve_least_squares(problem, partition)
        return fit.pass_result, fit.design_statistics

    def solve_from_statistics(self, design_statistics: DesignStatistics) -> Solution:
        return solve_by_cholesky(design_statistics) or _solve_by_gram_schmidt(design_statistics)


def solve_least_squares(problem: RegressionProblem, partition: RowPartition = ALL_ROWS) -> LeastSquaresFit:
    """Fit all rows by Cholesky or Gram-Schmidt, and keep the sufficient statistics of each partition."""
    pass_result, design_statistics = compute_design_statistics(problem.table, problem.design, partition)
    if solution := solve_by_cholesky(design_statistics):
        return LeastSquaresFit(pass_result, design_statistics, solution)
    return _solve_in_extended_precision(problem, partition, pass_result, design_statistics)


@dataclass(frozen=True)
class _WhitenedGramAggregation(Aggregation[Floats]):
    """Compute the Gram matrix of the whitened columns and target. `has_dropped_rows` comes from the first pass."""

    design_spec: DesignSpec
    whitening: Whitening
    has_dropped_rows: bool

    @property
    def required_columns(self) -> ColumnRequest:
        return self.design_spec.design.build_column_request(elements_per_row=len(self.design_spec.column_keys))

    def compute_batch(self, batch: Batch) -> Floats | None:
        design = self.design_spec.design
        design_batch = None
        if not self.has_dropped_rows and all(len(component.factors) == 1 for component in design.components):
            design_batch = try_encode_unchecked(design, batch)
        if design_batch is None:
            design_batch = encode_complete_cases(design, batch, exact=True)
        if not design_batch.row_count:
            return None
        columns = list(design_batch.dense_columns)
        if design_batch.dummy_groups:
            columns = list(build_dense_matrix(design_batch, self.design_spec).swapaxes(0, 1)[1:])
        columns.append(design_batch.exact_adjusted_target)
        return self.whitening.compute_whitened_gram(columns, design_batch.total_weights)

    def merge(self, earlier: Floats, later: Floats) -> Floats:
        return earlier + later


def _fit_whitened(
    problem: RegressionProblem, design_statistics: DesignStatistics, row_summary: RowSummary
) -> EstimatorResult | None:
    """Fit with a second pass over the whitened rows, or return None if that is not applicable or not accurate.

    The per-level statistics that an update needs cannot be restored from this pass. So a design with categorical
    columns takes it only if it is conditioned well enough to be updated from the statistics of the first pass.
    """
    design = problem.design
    design_spec = design_statistics.design_spec
    statistics = design_statistics.statistics
    whitening = Whitening.from_statistics(
        statistics, design.formula.has_intercept, compute_column_rounding(design_spec)
    )
    if whitening is None or (design_spec.level_counts and whitening.error_growth > _MAX_CATEGORICAL_ERROR_GROWTH):
        return None
    gram = problem.table.aggregate(_WhitenedGramAggregation(design_spec, whitening, bool(row_summary.dropped_count)))
    solution = whitening.solve_least_squares(gram, statistics.row_count)
    if solution is None:
        return None
    result = build_least_squares_result(design_statistics, solution, row_summary)
    if design_spec.level_counts:
        return result
    return replace(result, update_state=UpdateState(design_statistics.level_statistics, whitening, gram))


def _solve_in_extended_precision(
    problem: RegressionProblem,
    partition: RowPartition,
    pass_result: PartitionedStatistics,
    design_statistics: DesignStatistics,
) -> LeastSquaresFit:
    """Solve by Gram-Schmidt, after repeating the pass exactly if `design_statistics` contains float64 sums."""
    _validate_row_count(design_statistics)
    _logger.debug("Solving in extended precision, because float64 would lose digits")
    if design_statistics.statistics.float64_squares.any():
        pass_result, design_statistics = compute_design_statistics(problem.table, problem.design, partition, exact=True)
    return LeastSquaresFit(pass_result, design_statistics, _solve_by_gram_schmidt(design_statistics))


def solve_by_cholesky(design_statistics: DesignStatistics) -> Solution | None:
    """Solve by Cholesky factorization, or return None if that would not give ten significant digits."""
    design_spec = design_statistics.design_spec
    has_intercept = design_spec.design.formula.has_intercept
    return cholesky.solve_least_squares(
        design_statistics.statistics, has_intercept, compute_column_rounding(design_spec)
    )


def _solve_by_gram_schmidt(design_statistics: DesignStatistics) -> Solution:
    """Solve in extended precision. A model that imputes missing values also defines non-estimable predictions."""
    _validate_row_count(design_statistics)
    design_spec = design_statistics.design_spec
    statistics = design_statistics.statistics
    has_intercept = design_spec.design.formula.has_intercept
    solution = gram_schmidt.solve_least_squares(statistics, has_intercept, compute_column_rounding(design_spec))
    if design_spec.design.imputation:
        return resolve_alias_effects(design_spec, solution, compute_standard_deviations(statistics))
    return solution


def _validate_row_count(design_statistics: DesignStatistics) -> None:
    column_count = len(design_statistics.design_spec.column_keys)
    row_count = design_statistics.statistics.row_count
    if column_count > max(row_count, _MAX_UNDERDETERMINED_COLUMNS):
        raise DataError(
            f"{format_count(row_count, 'row')} cannot determine {column_count:,} coefficients. "
            "Add penalty=fl.Lasso() (--penalty lasso), or use fewer terms."
        )


def build_least_squares_result(
    design_statistics: DesignStatistics, solution: Solution, row_summary: RowSummary
) -> EstimatorResult:
    """Combine a least-squares solution with its normal equations and the state that an update needs."""
    design_spec = design_statistics.design_spec
    statistics = design_statistics.statistics
    return EstimatorResult(
        design_spec,
        solution,
        TrainingSummary.from_statistics(statistics, row_summary),
        build_normal_equations(design_spec, solution, statistics.row_count),
        update_state=UpdateState(design_statistics.level_statistics),
    )


def build_normal_equations(design_spec: DesignSpec, solution: Solution, row_count: float) -> EstimatingEquations:
    """Build the equations Σ w·e·q = 0: the residuals e are orthogonal to the solution's coordinates q."""
    df_residual = row_count - solution.df_model
    sigma = solution.residual_norm / math.sqrt(df_residual) if df_residual > 0 else math.nan
    return EstimatingEquations(design_spec, solution, sigma, partial(_compute_psi, sigma))


def _compute_psi(sigma: float, fitted_rows: FittedRows) -> Floats:
    """Compute ψ = w·e / `sigma`, shape (row_count,)."""
    scaled_residuals = fitted_rows.residuals / sigma
    weights = fitted_rows.design_batch.weights
    return scaled_residuals if weights is None else scaled_residuals * weights
