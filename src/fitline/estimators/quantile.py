"""Quantile regression (Koenker and Bassett, 1978), which models a conditional quantile of the target.

The conditional density of each row is estimated from fits at two neighboring quantiles (Hendricks and Koenker, 1992),
as in quantreg's `se="nid"`. A weight multiplies its row's loss.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from fitline.arrays import Floats
from fitline.design.fitted_rows import FittedRows
from fitline.distributions import compute_normal_quantiles
from fitline.errors import Unavailable
from fitline.estimators.base import Estimator, EstimatorResult, RegressionProblem
from fitline.estimators.capabilities import Convergence, EstimatingEquations
from fitline.estimators.losses import ZERO_RESIDUAL_MULTIPLIER, PinballLoss, ResidualLoss
from fitline.estimators.preconditioning import PreconditionedRows, PreconditionedSolution, add_elementwise
from fitline.estimators.robust import NOT_CONVERGED
from fitline.optimize.quantile_preprocessing import fit_quantiles
from fitline.optimize.whitened_rows import TINY, WhitenedRows
from fitline.validation import validate_fraction

_NO_DENSITY = Unavailable("the fits at neighboring quantiles coincide, as with few rows or many ties")
_MIN_TAIL_ROW_COUNT = 5  # expected beyond the quantile; with fewer, the normal approximation undercovers
_TOO_FEW_TAIL_ROWS = Unavailable(f"fewer than {_MIN_TAIL_ROW_COUNT} rows are expected beyond this quantile")
_MIN_SAMPLE_SIZE = 20_000
_SCALE_SAMPLE_SIZE = 5000
_MIN_RELATIVE_SPARSITY = 1e-7  # a row at or below it, as where the quantile fits cross, gets zero density
_MIN_EIGENVALUE_RATIO = 1e-12
_ZERO_RESIDUAL_TOLERANCE = 1e-9  # relative to the scale


@dataclass(frozen=True)
class Quantile:
    """The loss of quantile regression: a fraction `q` of the rows lies below the fit. Pass it as `loss=`.

    Args:
        q: The quantile, strictly between 0 and 1.

    Raises:
        FitlineError: `q` is not strictly between 0 and 1.

    Example:
        >>> fl.fit(houses, "price ~ area", loss=fl.Quantile(0.9)).coef["area"] > model.coef["area"]
        True
    """

    q: float = 0.5

    def __post_init__(self) -> None:
        validate_fraction("q", self.q)


@dataclass(frozen=True)
class QuantileRegression(Estimator):
    """Minimizes the pinball loss Σ w·(q·max(e, 0) + (1 − q)·max(−e, 0)) of the residuals e."""

    options: Quantile

    @property
    def label(self) -> str:
        return f"quantile {self.options.q:g}"

    def create_loss(self, scale: float) -> ResidualLoss:
        return PinballLoss(q=self.options.q)

    def describe_result(self, result: EstimatorResult) -> Iterator[str]:
        percent = f"{100 * self.options.q:g}%"
        yield f"Quantile regression: {percent} of rows should fall below the line, so it does not predict their mean."

    def fit(self, problem: RegressionProblem) -> EstimatorResult:
        quantile = self.options.q
        rows = PreconditionedRows.from_problem(problem, weight_exponent=1.0)
        bandwidth = _compute_bandwidth(quantile, rows.observation_count)
        quantiles = np.array([quantile, quantile - bandwidth, quantile + bandwidth])
        rows, solution = rows.solve_with_refinement(partial(_solve_quantiles, quantiles))
        lower_coef, upper_coef = solution.details
        has_converged = bool(np.isfinite([solution.coef, lower_coef, upper_coef]).all())
        result = replace(
            rows.build_result(np.nan_to_num(solution.coef)),
            loss=self.create_loss(math.nan),
            convergence=Convergence(has_converged),
            update_state=None,
        )
        if not has_converged:
            return replace(result, estimating_equations=NOT_CONVERGED)
        equations = _build_equations(rows, result, quantile, bandwidth, np.nan_to_num(upper_coef - lower_coef))
        return replace(result, estimating_equations=equations)


def _build_equations(
    rows: PreconditionedRows, result: EstimatorResult, quantile: float, bandwidth: float, coef_difference: Floats
) -> EstimatingEquations | Unavailable:
    """Build the estimating equations from a difference quotient of each row's sparsity (reciprocal density).

    `coef_difference`, shape (parameter_count,), is the whitened coefficients at `quantile + bandwidth` minus those at
    `quantile − bandwidth`.
    """
    if rows.observation_count * min(quantile, 1 - quantile) < _MIN_TAIL_ROW_COUNT - 1e-9:
        return _TOO_FEW_TAIL_ROWS
    scale = max(float(np.linalg.norm(coef_difference)) / (2 * bandwidth), rows.rounding_error, TINY)

    def compute_grams(chunk: WhitenedRows) -> list[Floats]:
        sparsities = coef_difference @ chunk.coordinates / (2 * bandwidth * scale)
        densities = 1 / np.where(sparsities > _MIN_RELATIVE_SPARSITY, sparsities, np.inf)
        return [chunk.compute_gram(densities), chunk.compute_gram(np.ones(1))]

    hessian_sum, gram = rows.map_reduce(compute_grams, add_elementwise)
    hessian = hessian_sum / rows.observation_count
    eigenvalues, eigenvectors = np.linalg.eigh(hessian)
    is_null = ~(eigenvalues > _MIN_EIGENVALUE_RATIO * eigenvalues.max(initial=0.0))
    if is_null.all() or scale <= ZERO_RESIDUAL_MULTIPLIER * rows.rounding_error:
        return _NO_DENSITY
    bread = (eigenvectors / np.where(is_null, np.inf, eigenvalues)) @ eigenvectors.T
    null_directions = eigenvectors[:, is_null] if is_null.any() else None
    classical_covariance = quantile * (1 - quantile) * bread @ (gram / rows.observation_count) @ bread
    compute_psi = partial(_compute_psi, quantile, _ZERO_RESIDUAL_TOLERANCE * scale)
    return EstimatingEquations(
        result.design_spec, result.solution, scale, compute_psi, bread, classical_covariance, null_directions
    )


def _compute_bandwidth(quantile: float, observation_count: float) -> float:
    """Compute Hall and Sheather's (1988) bandwidth at the 95% level, halved until quantile ± bandwidth is in (0, 1)."""
    z_score = compute_normal_quantiles(quantile)
    density = math.exp(-(z_score**2) / 2) / math.sqrt(2 * math.pi)
    critical_value = compute_normal_quantiles(0.975)
    cubed_bandwidth = critical_value**2 * 1.5 * density**2 / (2 * z_score**2 + 1) / observation_count
    bandwidth = float(cubed_bandwidth ** (1 / 3))
    while bandwidth >= min(quantile, 1 - quantile):
        bandwidth /= 2
    return bandwidth


def _solve_quantiles(quantiles: Floats, rows: PreconditionedRows) -> PreconditionedSolution[Floats]:
    """Fit `quantiles[0]`. The details are the other coefficients, shape (quantile_count − 1, parameter_count)."""
    sample = rows.draw_sample(max(_MIN_SAMPLE_SIZE, (rows.row_count * rows.parameter_count) ** (2 / 3)))
    coef_by_quantile = fit_quantiles(rows, sample, quantiles, rows.row_count)
    coef = coef_by_quantile[0]
    absolute_residuals = np.abs(sample.compute_residuals(coef))[:_SCALE_SAMPLE_SIZE]
    scale = float(np.median(absolute_residuals)) + rows.negligible_scale
    return PreconditionedSolution(coef, scale, coef_by_quantile[1:])


def _compute_psi(quantile: float, tolerance: float, fitted_rows: FittedRows) -> Floats:
    """Compute the weighted subgradient of the loss, shape (row_count,). It is 0 where |w·e| ≤ `tolerance`."""
    weights = fitted_rows.design_batch.weights
    weighted_residuals = fitted_rows.residuals if weights is None else fitted_rows.residuals * weights
    subgradients = np.where(weighted_residuals < 0, quantile - 1, quantile)
    psi: Floats = np.where(np.abs(weighted_residuals) > tolerance, subgradients, 0.0)
    return psi if weights is None else psi * weights
