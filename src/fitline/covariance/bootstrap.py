"""The wild cluster bootstrap, for few clusters, computed from each cluster's sums.

The bootstrap imposes the null hypothesis, multiplies each cluster's residuals by a random sign, and recomputes the t
statistic (Cameron, Gelbach and Miller, 2008). A draw takes a few products of the sums (Roodman and others, 2019), so
its cost does not depend on the number of rows.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from fitline.arrays import Floats, Mask, compute_norms
from fitline.caching import cached_property
from fitline.covariance.base import CovarianceEstimator
from fitline.covariance.cluster import ClusterSandwich
from fitline.covariance.cluster_scores import compute_cluster_statistics
from fitline.covariance.contrast import build_reported_contrast
from fitline.covariance.heteroscedastic import HeteroscedasticCovariance
from fitline.covariance.matrix import BOOTSTRAP_LEVELS, BootstrapResult, Covariance
from fitline.data.table import Table
from fitline.distributions import find_boundary
from fitline.errors import FitlineError, Unavailable, format_count
from fitline.estimators.base import Estimator, EstimatorResult, RegressionProblem
from fitline.estimators.capabilities import EstimatingEquations
from fitline.validation import validate_integer

_MIN_DRAW_COUNT = 19
_MAX_OPERATION_COUNT = 2e12
_MAX_INT64_EXPONENT = 62  # of a power of two that fits in an int64
_COEFFICIENT_CHUNK_ELEMENT_COUNT = 5_000_000
_SIGN_CHUNK_ELEMENT_COUNT = 2_000_000
_MIN_NORMALIZED_STANDARD_ERROR = 1e-8  # below which a coefficient is not tested
_TIE_TOLERANCE = 1e-8  # relative, between squared t statistics
_P_VALUE_TOLERANCE = 1e-12
_MIN_CRITICAL_VALUE = 0.05
_MAX_CRITICAL_VALUE = 300  # an interval is unbounded if the test does not reject at this t statistic
_BISECTION_ITERATION_COUNT = 16


@dataclass(frozen=True)
class WildBootstrap:
    """P-values and confidence intervals that are valid with few clusters. Pass it as `se=`.

    The wild bootstrap resamples by randomly flipping the sign of each cluster's residuals.

    Args:
        cluster: The column whose values are the clusters. None makes each row a cluster.
        draws: The number of sign patterns to draw. If there are at most that many patterns, all are enumerated.
        seed: The random seed, which makes the draws reproducible.

    Example:
        >>> fl.fit(houses, "price ~ area", se=fl.WildBootstrap("zone")).coefficients()["p_value"][1]
        0.125
    """

    cluster: str | None = None
    draws: int = 9999
    seed: int = 0

    def __post_init__(self) -> None:
        validate_integer("draws", self.draws, _MIN_DRAW_COUNT)
        validate_integer("seed", self.seed, 0)
        if not isinstance(self.cluster, str | None):
            raise FitlineError(f"`cluster` must be a single column name; got {self.cluster!r}.")

    @property
    def columns(self) -> tuple[str, ...]:
        """The cluster column, or an empty tuple if each row is a cluster."""
        return () if self.cluster is None else (self.cluster,)


@dataclass(frozen=True)
class WildBootstrapCovariance(CovarianceEstimator):
    """The sandwich estimator, with the coefficients' tests and intervals from the wild bootstrap."""

    options: WildBootstrap

    @property
    def cluster_columns(self) -> tuple[str, ...]:
        return self.options.columns

    def compute_meat(
        self, table: Table, equations: EstimatingEquations, classical: Covariance, row_count: float
    ) -> Covariance:
        sandwich: HeteroscedasticCovariance | ClusterSandwich = HeteroscedasticCovariance("HC1")
        if self.options.columns:
            sandwich = ClusterSandwich(self.options.columns, should_warn_of_few_clusters=False)
        return sandwich.compute_meat(table, equations, classical, row_count)

    def estimate(
        self, problem: RegressionProblem, result: EstimatorResult, estimator: Estimator
    ) -> Covariance | Unavailable:
        covariance = super().estimate(problem, result, estimator)
        equations = result.estimating_equations
        if not covariance or not equations or not equations.scale > 0:
            return covariance
        bootstrap = _run_wild_bootstrap(problem.table, result, equations, self.options)
        draw_count_text = format_count(bootstrap.draw_count, "draw")
        label = f"{covariance.label}, with the coefficients' tests by wild bootstrap ({draw_count_text})"
        return replace(covariance, bootstrap=bootstrap, label=label)


def _run_wild_bootstrap(
    table: Table, result: EstimatorResult, equations: EstimatingEquations, options: WildBootstrap
) -> BootstrapResult:
    """Test each coefficient, and compute its confidence intervals by inverting that test."""
    if options.cluster is None and equations.design_spec.design.weighting.count_column:
        raise FitlineError(
            "The wild bootstrap without `cluster` resamples individual observations, so it cannot be used with "
            "`counts`. Repeat the rows instead, or specify `cluster`."
        )
    scores, grams = compute_cluster_statistics(table, equations, options.cluster, result.training_summary.row_count)
    cluster_count, coordinate_count = scores.shape
    if cluster_count * coordinate_count**2 * options.draws > _MAX_OPERATION_COUNT:
        raise FitlineError(
            f"{cluster_count:,} clusters are too many to bootstrap with draws={options.draws}, and enough for sandwich "
            "standard errors. Use se=fl.Cluster(column) or se='HC3'."
        )

    contrast = build_reported_contrast(result.design_spec, result.solution)
    norms = compute_norms(contrast.directions)
    tested_indices = np.flatnonzero(np.isfinite(contrast.values) & (norms > 0))
    unit_directions = contrast.directions[tested_indices] / norms[tested_indices, None]
    projected_scores = scores @ unit_directions.T
    projected_grams = np.einsum("gij,cj->gci", grams, unit_directions)
    leverages = np.einsum("gci,ci->gc", projected_grams, unit_directions)

    p_values = np.full(len(norms), np.nan)
    half_widths = np.full((len(norms), 2, len(BOOTSTRAP_LEVELS)), np.nan)
    chunk_count = 1 + len(tested_indices) * coordinate_count * options.draws // _COEFFICIENT_CHUNK_ELEMENT_COUNT
    for chunk in np.array_split(np.arange(len(tested_indices)), chunk_count):
        distributions = _compute_distributions(
            options, scores, projected_scores[:, chunk], leverages[:, chunk], projected_grams[:, chunk]
        )
        normalized_errors = compute_norms(projected_scores[:, chunk], axis=0)
        for index, distribution, normalized_error in zip(
            tested_indices[chunk], distributions, normalized_errors, strict=True
        ):
            if normalized_error > _MIN_NORMALIZED_STANDARD_ERROR:
                t_statistic = contrast.values[index] / (equations.scale * norms[index] * normalized_error)
                p_values[index] = distribution.compute_p_values(np.array([t_statistic]), normalized_error)[0]
                critical_values = distribution.find_critical_values(normalized_error)
                half_widths[index] = critical_values * normalized_error * equations.scale * norms[index]
    draw_count = min(options.draws, 2 ** min(cluster_count, _MAX_INT64_EXPONENT))
    return BootstrapResult(p_values, half_widths, draw_count)


def _iter_sign_chunks(cluster_count: int, options: WildBootstrap) -> Iterator[Floats]:
    """Yield all sign patterns or random ones, shape (chunk_size, cluster_count). Every call yields the same ones."""
    if cluster_count < _MAX_INT64_EXPONENT and 2**cluster_count <= options.draws:
        # A pattern and its negation give the same |t|, so half of the patterns suffice.
        pattern_indices = np.arange(2 ** (cluster_count - 1))
        bits = (pattern_indices[:, None] >> np.arange(cluster_count)) & 1
        yield 1.0 - 2 * bits
        return
    generator = np.random.default_rng(options.seed)
    chunk_size = max(1, _SIGN_CHUNK_ELEMENT_COUNT // cluster_count)
    for start in range(0, options.draws, chunk_size):
        shape = (min(chunk_size, options.draws - start), cluster_count)
        yield np.where(generator.integers(0, 2, shape, dtype=bool), -1.0, 1.0)


@dataclass(frozen=True)
class _BootstrapDistribution:
    """The bootstrap distribution of one coefficient's t statistic, for every null hypothesis.

    If the null value is at a distance d from the estimate, a draw's t² is (a + b·d)² / (c + 2·e·d + f·d²). Distances
    and the `normalized_error`, the cluster-robust standard error, are in units of the residual scale times the
    norm of the coefficient's direction.

    Attributes:
        terms: The rows a, b, c, e and f, shape (5, draw_count).
    """

    terms: Floats

    @cached_property
    def _polynomial_terms(self) -> Floats:
        """The coefficients of 1, 2·d and d² in the numerator and then the denominator, shape (6, draw_count)."""
        a, b, c, e, f = self.terms
        return np.array([a * a, a * b, b * b, c, e, f])

    def compute_p_values(self, t_statistics: Floats, normalized_error: float) -> Floats:
        """Compute the fraction of draws whose |t| is at least each statistic's, under the null that gives it."""
        d = t_statistics[:, None] * normalized_error
        threshold = t_statistics[:, None] ** 2 * (1 - _TIE_TOLERANCE)
        # These multipliers give numerator − threshold · denominator.
        multipliers = np.hstack([np.ones_like(d), 2 * d, d * d, -threshold, -2 * threshold * d, -threshold * d * d])
        is_extreme = multipliers @ self._polynomial_terms >= 0
        extreme_counts = np.array([np.count_nonzero(row) for row in is_extreme], np.float64)
        draw_count: int = self.terms.shape[1]
        return extreme_counts / draw_count

    def find_critical_values(self, normalized_error: float) -> Floats:
        """Find the |t| at which the test first rejects below and above the estimate, shape (2, level_count)."""
        signs = np.repeat([1.0, -1.0], len(BOOTSTRAP_LEVELS))
        significance_levels = 1 - np.tile(BOOTSTRAP_LEVELS, 2)

        def is_rejected(log_statistics: Floats) -> Mask:
            p_values = self.compute_p_values(signs * np.exp(log_statistics), normalized_error)
            return np.asarray(p_values < significance_levels - _P_VALUE_TOLERANCE)

        lower_limits = np.full(len(signs), math.log(_MIN_CRITICAL_VALUE))
        upper_limits = np.full(len(signs), math.log(_MAX_CRITICAL_VALUE))
        critical_values = np.exp(find_boundary(is_rejected, lower_limits, upper_limits, _BISECTION_ITERATION_COUNT))
        return np.where(is_rejected(upper_limits), critical_values, np.inf).reshape(2, -1)


def _compute_distributions(
    options: WildBootstrap, scores: Floats, projected_scores: Floats, leverages: Floats, projected_grams: Floats
) -> list[_BootstrapDistribution]:
    """Compute the bootstrap distribution of each coefficient in a chunk, whose unit directions are u.

    In a draw, a cluster's projected score is its sign times (projected score + d · leverage), minus its projected Gram
    matrix times the change of the refitted coordinates. That change is `constant_change` + d · `linear_change`.

    Args:
        scores: Each cluster's score s, shape (cluster_count, coordinate_count).
        projected_scores: uᵀ·s, shape (cluster_count, coefficient_count).
        leverages: uᵀ·G·u for each cluster's Gram matrix G, shape (cluster_count, coefficient_count).
        projected_grams: G·u, shape (cluster_count, coefficient_count, coordinate_count).
    """
    stacked_grams = np.stack(
        [projected_grams, projected_grams * projected_scores[..., None], projected_grams * leverages[..., None]]
    ).transpose(0, 2, 1, 3)
    gram_products = np.einsum("gci,gcj->cij", projected_grams, projected_grams)
    score_squares = (projected_scores * projected_scores).sum(axis=0)[:, None]
    leverage_squares = (leverages * leverages).sum(axis=0)[:, None]
    cross_products = (projected_scores * leverages).sum(axis=0)[:, None]

    term_chunks = []
    for signs in _iter_sign_chunks(len(scores), options):
        constant_change = signs @ scores
        linear_change, score_weighted_grams, leverage_weighted_grams = signs @ stacked_grams
        constant_product = constant_change @ gram_products
        linear_product = linear_change @ gram_products
        a = (signs @ projected_scores).T
        b = (signs @ leverages).T
        c = score_squares + np.vecdot(constant_product - 2 * score_weighted_grams, constant_change)
        e = (
            cross_products
            + np.vecdot(constant_product - score_weighted_grams, linear_change)
            - np.vecdot(leverage_weighted_grams, constant_change)
        )
        f = leverage_squares + np.vecdot(linear_product - 2 * leverage_weighted_grams, linear_change)
        term_chunks.append(np.stack([a, b, c, e, f], axis=1))
    return [_BootstrapDistribution(terms) for terms in np.concatenate(term_chunks, axis=2)]
