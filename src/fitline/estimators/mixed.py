"""Linear mixed models by REML or ML, in two passes: a least-squares fit, and its cross-products by level."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from fitline.arrays import Floats
from fitline.design.accumulation import compute_design_statistics
from fitline.design.design import Design, get_stateful_nodes
from fitline.design.design_batch import CONSTANT_KEY
from fitline.design.design_spec import DesignSpec
from fitline.design.random_effects import RandomColumns, RandomFactor, build_term_design, list_term_slices
from fitline.errors import DataError, FormulaError, Note
from fitline.estimators.base import Estimator, EstimatorResult, RegressionProblem
from fitline.estimators.gls_result import GlsSolution, build_gls_result, validate_residual_variance
from fitline.estimators.least_squares import LeastSquares
from fitline.estimators.mixed_identifiability import validate_identifiability
from fitline.estimators.mixed_sums import MixedSums, accumulate_mixed_sums, build_mixed_problem
from fitline.formula.terms import RandomTerm
from fitline.linalg.covariance_factor import compute_correlations
from fitline.linalg.solution import LinearMap
from fitline.linalg.sufficient_statistics import SufficientStatistics
from fitline.optimize.mixed_optimizer import MixedOptimum, minimize_deviance

_logger = logging.getLogger("fitline")

_MAX_TERM_WIDTH = 20
_MIN_CORRELATION_EIGENVALUE = 1e-12
_SINGULAR_VARIANCE_RATIO = 1e-8  # of a standardized column's variance to the residual variance
_MIN_RESIDUAL_FRACTION = 1e-13  # of the least-squares residuals' sum of squares


@dataclass(frozen=True)
class MixedModel(Estimator):
    """Maximizes the likelihood of y = Xβ + Zb + e, or with `is_restricted` that of the residual contrasts (REML)."""

    is_restricted: bool

    @property
    def label(self) -> str:
        return f"mixed model ({'REML' if self.is_restricted else 'ML'})"

    def get_notes(self, result: EstimatorResult) -> Iterator[Note]:
        yield from super().get_notes(result)
        for factor in result.design_spec.random_effects:
            for columns, block in zip(factor.terms, list_term_slices(factor.terms), strict=True):
                eigenvalues = np.linalg.eigvalsh(factor.covariance[block, block] / result.sigma**2)
                if eigenvalues[0] < _SINGULAR_VARIANCE_RATIO:
                    boundary = "its variance is 0" if columns.width == 1 else "a variance is 0 or a correlation is ±1"
                    yield Note(
                        f"{columns.term} is estimated on the boundary (a singular fit): {boundary}. The estimates are "
                        "valid, and a simpler random term would fit as well."
                    )

    def fit(self, problem: RegressionProblem) -> EstimatorResult:
        base_result = LeastSquares().fit(problem)
        validate_residual_variance(base_result)
        terms_by_group = defaultdict(list)
        for term in problem.design.formula.random_terms:
            terms_by_group[frozenset(term.group)].append(_standardize_term(problem, base_result, term))
        sums = accumulate_mixed_sums(problem.table, base_result, list(map(tuple, terms_by_group.values())))
        row_count = base_result.training_summary.row_count
        mixed_problem = build_mixed_problem(sums, row_count, is_restricted=self.is_restricted)
        validate_identifiability(sums, row_count)
        _logger.debug(
            "Solving a mixed model by eliminating %d levels, with a Schur complement of %d columns",
            mixed_problem.level_counts[0],
            len(mixed_problem.other_gram),
        )
        try:
            optimum = minimize_deviance(mixed_problem)
        except np.linalg.LinAlgError:
            optimum = None
        if optimum is None or optimum.model.conditional_squares < _MIN_RESIDUAL_FRACTION:
            raise DataError(
                "The random effects fit the target exactly, so there is no residual variance. Check that the target "
                "varies within the groups."
            )
        return self._build_result(base_result, sums, optimum)

    def _build_result(self, base_result: EstimatorResult, sums: MixedSums, optimum: MixedOptimum) -> EstimatorResult:
        model = optimum.model
        gls = GlsSolution(
            model.fixed_coefficients,
            model.unscaled_covariance,
            model.error_variance,
            model.log_determinant,
            len(model.parameters),
            optimum.has_converged,
        )
        result = build_gls_result(base_result, gls, is_restricted=self.is_restricted)
        residual_norm = base_result.solution.residual_norm
        variance = result.sigma**2
        factors = []
        for factor_sums, cholesky, modes in zip(
            sums.factors, model.factors, model.compute_conditional_modes(), strict=True
        ):
            covariance = variance * cholesky @ cholesky.T
            mean_variance = np.vdot(covariance, factor_sums.grams.sum(axis=2)) / result.training_summary.total_weight
            factors.append(
                RandomFactor(
                    terms=factor_sums.terms,
                    keys=factor_sums.keys,
                    row_counts=factor_sums.row_counts,
                    covariance=covariance,
                    mean_variance=float(mean_variance),
                    modes=modes.modes * residual_norm,
                    mode_covariances=modes.covariances * variance,
                    sensitivities=modes.sensitivities,
                )
            )
        factors.sort(key=lambda factor: result.design_spec.design.formula.random_terms.index(factor.terms[0].term))
        assert result.estimating_equations
        return replace(
            result,
            design_spec=replace(result.design_spec, random_effects=tuple(factors)),
            solution=replace(result.solution, residual_norm=residual_norm * math.sqrt(model.conditional_squares)),
            estimating_equations=replace(
                result.estimating_equations, covariance_gradients=optimum.covariance_gradients
            ),
        )


def _get_term_statistics(
    problem: RegressionProblem, base_result: EstimatorResult, design: Design
) -> tuple[DesignSpec, SufficientStatistics]:
    """Return a random term's encoding and statistics. They need a pass unless its columns are fixed terms too."""
    if not any(component.categorical_factors for component in design.components) and base_result.update_state:
        fixed_keys = {component.factors: (index, ()) for index, component in enumerate(problem.design.components)}
        keys = [fixed_keys[component.factors] for component in design.components if component.factors in fixed_keys]
        if len(keys) == len(design.components):
            statistics = base_result.update_state.first_pass_statistics.statistics
            return DesignSpec(design, {}), statistics.select_columns([CONSTANT_KEY, *keys])
    _, design_statistics = compute_design_statistics(problem.table, design)
    return design_statistics.design_spec, design_statistics.statistics.select_columns(
        design_statistics.design_spec.column_keys
    )


def _standardize_term(problem: RegressionProblem, base_result: EstimatorResult, term: RandomTerm) -> RandomColumns:
    """Find the map to columns that are uncorrelated, and whose weighted squares average 1."""
    summary = base_result.training_summary
    scale = math.sqrt(summary.row_count / summary.total_weight)
    if not term.terms:
        return RandomColumns(term, {}, LinearMap(np.zeros(1), np.full((1, 1, 1), scale)))
    design = build_term_design(problem.design, term)
    if get_stateful_nodes(design):
        raise FormulaError(f"{term} has a function with learned knots or ranges. Use plain columns or powers in it.")
    design_spec, statistics = _get_term_statistics(problem, base_result, design)
    slope_count = len(design_spec.column_keys) - 1
    if slope_count > _MAX_TERM_WIDTH:
        raise FormulaError(
            f"{term} has {slope_count:,} slopes for each level; the limit is {_MAX_TERM_WIDTH}. "
            "For the levels of a factor f within g, write (1 | g/f)."
        )
    correlations, deviations = compute_correlations(statistics)
    means = statistics.means[1:]
    moments = correlations * np.outer(deviations, deviations)
    if not term.has_intercept:
        moments += np.outer(means, means)
    inverse_factor = _invert_moment_factor(term, moments)
    matrix = np.eye(slope_count + 1)
    matrix[1:, 1:] = inverse_factor
    if term.has_intercept:
        return RandomColumns(term, design_spec.level_counts, LinearMap(np.r_[0.0, means], matrix[None] * scale))
    return RandomColumns(
        term, design_spec.level_counts, LinearMap(np.zeros(slope_count + 1), matrix[None, :, 1:] * scale)
    )


def _invert_moment_factor(term: RandomTerm, moments: Floats) -> Floats:
    norms = np.sqrt(moments.diagonal())
    correlations = moments / np.outer(norms, norms).clip(np.finfo(np.float64).tiny)
    if not len(norms) or np.linalg.eigvalsh(correlations)[0] < _MIN_CORRELATION_EIGENVALUE:
        raise DataError(f"{term} is not identifiable: a column in it is constant or collinear. Remove that column.")
    inverse_factor: Floats = np.linalg.inv(np.linalg.cholesky(correlations, upper=True)) / norms[:, None]
    return inverse_factor
