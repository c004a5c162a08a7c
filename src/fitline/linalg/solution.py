"""Result types of the solvers. X is the design matrix, and W is the diagonal matrix of the row weights w."""

from dataclasses import dataclass, replace

import numpy as np

from fitline.arrays import Floats, Ints, Mask, compute_norms
from fitline.caching import cached_property
from fitline.linalg import extended

# A `LinearMap` needs extended precision if the norm of a term exceeds the norm of its output by more than this factor.
MAX_FLOAT64_CANCELLATION = 1e3


@dataclass(frozen=True)
class LinearMap:
    """The map from a design matrix row z, whose first entry is 1, to (z − `origin`)·M.

    Attributes:
        origin: Shape (column_count,).
        components: The float64 components whose exact sum is M, shape (component_count, column_count, output_count).
            There is one component unless the outputs are subject to catastrophic cancellation.
    """

    origin: Floats
    components: Floats

    @property
    def is_extended(self) -> bool:
        """Whether the map must be applied in extended precision."""
        return len(self.components) > 1

    @cached_property
    def uncentered_matrix(self) -> Floats:
        """The float64 matrix of the same map with a zero origin, shape (column_count, output_count)."""
        matrix: Floats = self.components[0].copy()
        matrix[0] -= self.origin @ self.components[0]
        return matrix

    def add_matrix(self, increment: Floats) -> "LinearMap":
        """Return the map with matrix M + `increment`, where `increment` has shape (column_count, output_count)."""
        if self.is_extended:
            return replace(self, components=extended.sum_terms([*self.components, increment]))
        return replace(self, components=self.components + increment)


@dataclass(frozen=True)
class Basis:
    """An orthonormal basis of the column space of X, and the linear dependencies among the columns of X.

    Attributes:
        orthonormal_map: Gives coordinates q with Σ w·q·qᵀ = I. With its matrix A, (XᵀWX)⁻¹ = A·Aᵀ.
        alias_map: Has one output for each aliased (collinear) column.
        alias_tolerance: Bound on each absolute output of `alias_map` on the training rows, shape (alias_count,).
            The prediction for a row that exceeds a bound is non-estimable.
        alias_effects: Change in such a prediction per unit of that output, shape (alias_count,). It is NaN unless the
            model defines a value for non-estimable predictions.
    """

    orthonormal_map: LinearMap
    alias_map: LinearMap
    alias_tolerance: Floats
    alias_effects: Floats


@dataclass(frozen=True)
class Solution:
    """A fitted linear function. The fitted value of a row is `target_offset` plus the output of `linear_predictor`.

    Attributes:
        coef: Coefficients of the same function for the uncentered columns, shape (column_count,).
        is_estimated: False for an aliased column or an excluded intercept, whose `coef` is zero.
        residual_norm: √(Σ w·e²) for the residuals e.
        df_model: Degrees of freedom used by the fit.
    """

    linear_predictor: LinearMap
    target_offset: float
    coef: Floats
    is_estimated: Mask
    residual_norm: float
    df_model: float
    basis: Basis | None = None

    @property
    def has_aliases(self) -> bool:
        """Whether aliased columns make some linear functions of the coefficients non-estimable."""
        return self.basis is not None and len(self.basis.alias_tolerance) > 0

    def compute_gram_factor(self, *, center: bool) -> Floats:
        """Compute R with RᵀR = XᵀWX, shape (rank, column_count). Column j is column j of X in `basis` coordinates.

        Args:
            center: Whether to subtract the mean from every column except the constant.
        """
        assert self.basis is not None
        axes = self.basis.orthonormal_map.components[0] if center else self.basis.orthonormal_map.uncentered_matrix
        aliases = self.basis.alias_map.uncentered_matrix
        aliased_indices = np.flatnonzero(~self.is_estimated[1:]) + 1
        alias_pivots = aliases[aliased_indices, np.arange(len(aliased_indices))]

        factor = np.zeros((axes.shape[1], len(self.is_estimated)))
        factor[:, self.is_estimated] = np.linalg.inv(axes[self.is_estimated])
        factor[:, aliased_indices] = -factor @ aliases / alias_pivots
        if center:
            constant = factor[:, 0].copy()
            means = constant @ factor[:, 1:] / (constant @ constant)
            factor[:, 1:] -= np.outer(constant, means)
        return factor

    def apply_step(self, step: Floats) -> "Solution":
        """Return the solution after adding `step`, shape (rank,), to the coefficients in `basis` coordinates.

        The new `residual_norm` is correct only if this solution is the least-squares solution.
        """
        assert self.basis is not None
        axes = self.basis.orthonormal_map
        predictor = self.linear_predictor
        residual_norm = float(compute_norms(np.r_[self.residual_norm, step]))
        origin_difference = predictor.origin - axes.origin

        if axes.is_extended or predictor.is_extended:
            increment = extended.multiply_transposed(axes.components, step[None, None, :])
            constant_change = extended.multiply_transposed(increment.swapaxes(1, 2), origin_difference[None, None, :])
            constant_increment = np.pad(constant_change, ((0, 0), (0, len(self.coef) - 1), (0, 0)))
            components = extended.sum_terms([*predictor.components, *increment, *constant_increment])
            return replace(
                self,
                linear_predictor=LinearMap(predictor.origin, components),
                coef=self.coef + axes.uncentered_matrix @ step,
                residual_norm=residual_norm,
            )

        increment = axes.components[0] @ step
        centered_coef = predictor.components[0, :, 0] + increment
        target_offset = self.target_offset + (centered_coef[0] + origin_difference @ increment)
        centered_coef[0] = 0.0
        intercept = target_offset - predictor.origin @ centered_coef if self.is_estimated[0] else 0.0
        return replace(
            self,
            linear_predictor=LinearMap(predictor.origin, centered_coef[None, :, None]),
            target_offset=float(target_offset),
            coef=np.r_[intercept, centered_coef[1:]],
            residual_norm=residual_norm,
        )


@dataclass(frozen=True)
class ColumnRounding:
    """The rounding errors that the design matrix columns inherit from the input data.

    Attributes:
        epsilon: Relative rounding error of each column, shape (column_count,).
        error_groups: Group index of each column, shape (column_count,). The columns of a group are powers of one
            input, so their errors are correlated.
    """

    epsilon: Floats
    error_groups: Ints
