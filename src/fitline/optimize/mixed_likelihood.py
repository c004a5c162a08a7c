"""The profiled deviance of a linear mixed model, and its derivatives, from cross-products by level.

The model is y = Xβ + Zb + e with Var(e) = σ²·I and, for each level of factor f, Var(b) = σ²·G_f = σ²·Λ_f·Λ_fᵀ (Bates,
Mächler, Bolker and Walker, 2015). The parameters θ are the free entries of the lower triangular Λ_f. The first factor,
which has the most levels, is eliminated level by level. That leaves a dense Schur complement of the other columns R:
the other factors' random columns, then X, then y. With V = I + ZGZᵀ, P is the matrix for which Py = V⁻¹(y − Xβ̂).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fitline.arrays import Floats, Mask
from fitline.caching import cached_property
from fitline.linalg.cholesky import invert_upper_triangular
from fitline.linalg.level_blocks import LevelBlocks, invert_blocks, multiply_blocks, transform_blocks


@dataclass(frozen=True)
class MixedProblem:
    """The cross-products of a mixed model.

    Attributes:
        patterns: For each factor, which entries of its Λ are parameters, shape (k, k).
        level_counts: Of each factor.
        primary_grams: ZᵢᵀZᵢ for each level of the first factor, shape (k, k, level_count).
        primary_products: ZᵢᵀR for each of its levels.
        other_gram: RᵀR. A factor's columns are ordered by level, and then by random column.
        is_restricted: Whether the likelihood is that of REML.
    """

    patterns: Sequence[Mask]
    level_counts: Sequence[int]
    primary_grams: Floats
    primary_products: LevelBlocks
    other_gram: Floats
    row_count: float
    is_restricted: bool

    @cached_property
    def other_slices(self) -> list[slice]:
        """The columns in R of each factor but the first."""
        widths = [len(pattern) * count for pattern, count in zip(self.patterns[1:], self.level_counts[1:], strict=True)]
        stops = np.cumsum(widths, dtype=int).tolist()
        return [slice(stop - width, stop) for stop, width in zip(stops, widths, strict=True)]

    @property
    def fixed_slice(self) -> slice:
        """The columns of X in R."""
        return slice(self.other_slices[-1].stop if self.other_slices else 0, len(self.other_gram) - 1)

    @property
    def variance_df(self) -> float:
        """The divisor of the residual sum of squares in the estimate of σ²."""
        fixed_count = self.fixed_slice.stop - self.fixed_slice.start
        return self.row_count - fixed_count if self.is_restricted else self.row_count

    def unpack_factors(self, parameters: Floats) -> list[Floats]:
        """Return each factor's Λ."""
        factors = []
        start = 0
        for pattern in self.patterns:
            stop = start + int(pattern.sum())
            factors.append(np.zeros(pattern.shape))
            factors[-1][pattern] = parameters[start:stop]
            start = stop
        return factors

    def pack_entries(self, matrices: Sequence[Floats]) -> Floats:
        """Return the entries of one matrix for each factor, in the order of the parameters."""
        return np.concatenate([matrix[pattern] for matrix, pattern in zip(matrices, self.patterns, strict=True)])


class ConditionalModes(NamedTuple):
    """One factor's random effects given the data, with the level axis last.

    Attributes:
        modes: Shape (k, level_count).
        covariances: Given β, and divided by σ². Shape (k, k, level_count).
        sensitivities: The decrease of the modes per unit of each fixed coefficient, shape (k, p, level_count).
    """

    modes: Floats
    covariances: Floats
    sensitivities: Floats


def _to_level_blocks(values: Floats, size: int) -> Floats:
    """Reshape rows ordered by level and random column, shape (level_count·size, m), to (size, m, level_count)."""
    return values.reshape(-1, size, values.shape[1]).transpose(1, 2, 0)


class MixedDeviance:
    """The model at one value of θ, with β and σ² at their optimum. Raises `LinAlgError` if y is fitted exactly."""

    def __init__(self, problem: MixedProblem, parameters: Floats) -> None:
        self.problem = problem
        self.parameters = parameters
        self.factors = problem.unpack_factors(parameters)
        primary = self.factors[0]
        identity = np.eye(len(primary))[:, :, None]
        inverse, log_determinant = invert_blocks(transform_blocks(primary.T, problem.primary_grams) + identity)
        self._shrinkages = transform_blocks(primary, inverse)  # Hᵢ, with V₁⁻¹ = I − ZᵢHᵢZᵢᵀ in level i
        self._complements = identity - multiply_blocks(problem.primary_grams, self._shrinkages)
        self._schur = problem.other_gram - problem.primary_products.sum_weighted_grams(self._shrinkages)

        system = self._scale_rows(self._scale_rows(self._schur, transpose=True).T, transpose=True)
        random_indices = np.arange(problem.fixed_slice.start)
        system[random_indices, random_indices] += 1.0
        self._cholesky = np.linalg.cholesky(system, upper=True)
        diagonal = self._cholesky.diagonal()
        self._marginalized_count = problem.fixed_slice.stop if problem.is_restricted else problem.fixed_slice.start
        self.penalized_squares = float(diagonal[-1]) ** 2
        self.log_determinant = log_determinant + 2 * float(np.log(diagonal[: self._marginalized_count]).sum())
        self.deviance = self.log_determinant + problem.variance_df * float(np.log(self.penalized_squares))

    def _scale_rows(self, matrix: Floats, *, transpose: bool = False) -> Floats:
        """Multiply the rows of the other factors' columns by Λ or Λᵀ, level by level."""
        scaled = np.array(matrix, order="C")
        for factor, rows in zip(self.factors[1:], self.problem.other_slices, strict=True):
            if len(factor) == 1:
                scaled[rows] *= factor[0, 0]
            else:
                blocks = scaled[rows].reshape(-1, len(factor), scaled.shape[1])
                scaled[rows] = ((factor.T if transpose else factor) @ blocks).reshape(-1, scaled.shape[1])
        return scaled

    @cached_property
    def _axes(self) -> Floats:
        """F, whose first j columns give the projection V₁⁻¹R·F·Fᵀ·RᵀV₁⁻¹ on the first j columns of R."""
        return self._scale_rows(invert_upper_triangular(self._cholesky))

    @cached_property
    def _residual_combination(self) -> Floats:
        """The vector c with Py = V₁⁻¹R·c, shape (size, 1)."""
        combination: Floats = self._axes[:, -1:] * self._cholesky[-1, -1]
        return combination

    @cached_property
    def _level_scores(self) -> list[Floats]:
        """ZᵢᵀPy for each factor, shape (k, level_count)."""
        products = self.problem.primary_products.multiply(self._residual_combination)
        other_scores = self._schur @ self._residual_combination
        scores = [multiply_blocks(self._complements, products)]
        scores += [
            _to_level_blocks(other_scores[rows], len(factor))
            for factor, rows in zip(self.factors[1:], self.problem.other_slices, strict=True)
        ]
        return [values[:, 0] for values in scores]

    @property
    def error_variance(self) -> float:
        """The estimate of σ²."""
        return self.penalized_squares / self.problem.variance_df

    @property
    def fixed_coefficients(self) -> Floats:
        """The estimate of β."""
        return -self._residual_combination[self.problem.fixed_slice, 0]

    @property
    def unscaled_covariance(self) -> Floats:
        """(XᵀV⁻¹X)⁻¹."""
        axes = self._axes[self.problem.fixed_slice, self.problem.fixed_slice]
        return axes @ axes.T

    @property
    def conditional_squares(self) -> float:
        """The sum of squares of y − Xβ̂ − Zb̂."""
        penalties = (
            np.square(factor.T @ scores).sum() for factor, scores in zip(self.factors, self._level_scores, strict=True)
        )
        return max(0.0, self.penalized_squares - float(sum(penalties)))

    @cached_property
    def _projected_grams(self) -> Floats:
        """ZᵢᵀV₁⁻¹Zᵢ for the first factor."""
        return multiply_blocks(self._complements, self.problem.primary_grams)

    @cached_property
    def information_blocks(self) -> list[Floats]:
        """Σ ZᵢᵀPZᵢ over each factor's levels, with V⁻¹ for P under ML. It is the gradient of the log determinant."""
        axes = self._axes[:, : self._marginalized_count]
        blocks = [self._projected_grams.sum(axis=2)]
        if axes.size:
            forms = self.problem.primary_products.compute_quadratic_forms(axes @ axes.T)
            blocks[0] -= np.einsum("acl,bcl->ab", multiply_blocks(self._complements, forms), self._complements)
        for factor, rows in zip(self.factors[1:], self.problem.other_slices, strict=True):
            size = len(factor)
            projections = (self._schur[rows] @ axes).reshape(-1, size, axes.shape[1])
            gram = self._schur[rows, rows].reshape(len(projections), size, len(projections), size)
            blocks.append(np.einsum("lalb->ab", gram) - np.einsum("lam,lbm->ab", projections, projections))
        return blocks

    @cached_property
    def covariance_gradients(self) -> list[Floats]:
        """The gradient of the deviance with respect to each G."""
        pairs = zip(self.information_blocks, self._level_scores, strict=True)
        return [block - scores @ scores.T / self.error_variance for block, scores in pairs]

    @cached_property
    def gradient(self) -> Floats:
        """The gradient of the deviance with respect to θ."""
        pairs = zip(self.covariance_gradients, self.factors, strict=True)
        return self.problem.pack_entries([2 * gradient @ factor for gradient, factor in pairs])

    def approximate_hessian(self) -> Floats:
        """Compute the average information matrix (Gilmour, Thompson and Cullis, 1995), plus the curvature of ΛΛᵀ."""
        problem = self.problem
        count = len(self.parameters)
        # Column j holds the random effects whose Z-image is (∂V/∂θⱼ)·Py.
        primary = np.zeros((len(self.factors[0]), count, problem.level_counts[0]))
        others = np.zeros((len(self._schur), count))
        slopes = np.empty(count)
        curvature = np.zeros((count, count))
        start = 0
        for factor_index, (factor, scores) in enumerate(zip(self.factors, self._level_scores, strict=True)):
            rows, columns = np.nonzero(problem.patterns[factor_index])
            for index, (row, column) in enumerate(zip(rows, columns, strict=True), start):
                derivative = np.zeros(factor.shape)
                derivative[row] = factor[:, column]
                effects = (derivative + derivative.T) @ scores
                slopes[index] = np.vdot(effects, scores)
                if factor_index:
                    others[problem.other_slices[factor_index - 1], index] = effects.T.ravel()
                else:
                    primary[:, index] = effects
            block = slice(start, start + len(rows))
            gradient = self.covariance_gradients[factor_index]
            curvature[block, block] = 2 * gradient[np.ix_(rows, rows)] * np.equal.outer(columns, columns)
            start = block.stop
        cross = problem.primary_products.multiply_transposed(multiply_blocks(self._complements.swapaxes(0, 1), primary))
        totals = cross + self._schur @ others
        projections = self._axes[:, :-1].T @ totals
        forms = (primary @ multiply_blocks(self._projected_grams, primary).swapaxes(1, 2)).sum(axis=0)
        forms += others.T @ totals + cross.T @ others - projections.T @ projections
        hessian: Floats = (forms - np.outer(slopes, slopes) / self.penalized_squares) / self.error_variance + curvature
        return hessian

    def compute_conditional_modes(self) -> list[ConditionalModes]:
        """Compute each factor's conditional modes and their uncertainty."""
        problem = self.problem
        axes = self._axes[:, : problem.fixed_slice.start]
        projection = axes @ axes.T
        fixed_combinations = -projection @ self._schur[:, problem.fixed_slice]
        fixed_combinations[problem.fixed_slice] += np.eye(fixed_combinations.shape[1])
        covariances = [self._shrinkages]
        if axes.size:
            forms = problem.primary_products.compute_quadratic_forms(projection)
            covariances[0] = covariances[0] + multiply_blocks(
                multiply_blocks(self._shrinkages, forms), self._shrinkages
            )
        sensitivities = [multiply_blocks(self._shrinkages, problem.primary_products.multiply(fixed_combinations))]
        for factor, rows in zip(self.factors[1:], problem.other_slices, strict=True):
            size = len(factor)
            level_count = (rows.stop - rows.start) // size
            covariances.append(
                np.einsum("lalb->abl", projection[rows, rows].reshape(level_count, size, level_count, size))
            )
            sensitivities.append(-_to_level_blocks(fixed_combinations[rows], size))
        modes = [factor @ factor.T @ scores for factor, scores in zip(self.factors, self._level_scores, strict=True)]
        return list(map(ConditionalModes, modes, covariances, sensitivities))
