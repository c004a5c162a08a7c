"""Least squares by CholeskyQR2 (Fukaya and others, 2014).

Minimizes Σ w·(y − x·β)². The inverse of a first Cholesky factor whitens the rows, and a second pass computes the Gram
matrix of the whitened rows, which is factored again. This is the solver for data in which one factorization is too
inaccurate and no column is aliased. The whitening matrix is rounded to so few bits that its product with the leading
bits of a row is exact. Cancellation in that product then loses no digits, and the second factor is well-conditioned.

In array shapes, `size` is the number of columns, including the constant (first) and the target (last).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fitline.arrays import Floats
from fitline.linalg import extended
from fitline.linalg.cholesky import get_error_tolerance
from fitline.linalg.solution import MAX_FLOAT64_CANCELLATION, Basis, ColumnRounding, LinearMap, Solution
from fitline.linalg.sufficient_statistics import SufficientStatistics, shift_gram

# Significant bits kept. A product of a row and the matrix leaves 9 bits of a float64 for summation and for outliers.
_ROW_BITS = 18
_MATRIX_BITS = 26
_ORIGIN_BITS = 26
_FLOAT64_BITS = 53

_MAX_COLUMNS = 256
_CACHE_ELEMENT_COUNT = 30_000  # A chunk of this size stays in the cache.
_MIN_CHUNK_ROWS = 256

_MAX_FIRST_ERROR_GROWTH = 1e6  # Error amplification by the first factor.
_MAX_SECOND_CONDITION = 30.0  # Error amplification by the second factor.
_MAX_WHITENED_NOISE = 1e-3  # Norm of the input rounding error in a whitened column, whose own norm is 1.
_MAX_ORIGIN_RATIO = 1e8  # Magnitude of a column's origin, in root-mean-square deviations from the origin.
_WHITENED_GRAM_ERROR = 2e-16
_NEWTON_ITERATIONS = 3


@dataclass(frozen=True)
class Whitening:
    """The map from a row z to the approximately whitened row (z − `origin`)·`matrix`.

    Attributes:
        origin: A multiple of `grid_spacing`, shape (size,).
        grid_spacing: A power of two for each column. A value's leading bits are its nearest multiple of this.
        matrix: The rounded inverse of the first Cholesky factor; upper triangular, shape (size, size).
        column_norms: Weighted norm of each column after subtracting the origin, shape (size,).
    """

    origin: Floats
    grid_spacing: Floats
    matrix: Floats
    column_norms: Floats
    has_intercept: bool

    @staticmethod
    def from_statistics(
        statistics: SufficientStatistics, has_intercept: bool, rounding: ColumnRounding
    ) -> "Whitening | None":
        """Compute the whitening map from float64 statistics.

        Returns:
            None if `statistics` is in extended precision or has more than `_MAX_COLUMNS` columns, or if a column may
            be aliased or has a mean that is too large relative to its standard deviation.
        """
        size = len(statistics.keys)
        if statistics.is_extended or size > _MAX_COLUMNS:
            return None
        if has_intercept:
            origin_spacing = np.ldexp(1.0, np.frexp(statistics.origin)[1] - _ORIGIN_BITS)
            origin = _round_to_multiple(statistics.origin, origin_spacing)
        else:
            origin = np.zeros(size)
        gram = shift_gram(statistics.gram[0], statistics.origin - origin)
        column_norms = np.sqrt(gram.diagonal())

        active = slice(0 if has_intercept else 1, None)
        try:
            with np.errstate(all="ignore"):
                scaled_gram = gram / column_norms / column_norms[:, None]
                factor = np.linalg.cholesky(scaled_gram[active, active], upper=True)
        except np.linalg.LinAlgError:
            return None
        matrix = np.eye(size)
        matrix[active, active] = np.linalg.inv(factor) / column_norms[active, None]
        if not _is_whitening_stable(matrix, origin, column_norms, rounding):
            return None

        # Each scale is a power of two, 4 to 8 times the column's root-mean-square deviation from the origin.
        scales = np.ldexp(1.0, np.frexp(column_norms / column_norms[0])[1] + 2)
        scaled_matrix = matrix * scales[:, None]
        matrix_spacing = np.ldexp(1.0, np.frexp(np.abs(scaled_matrix).max(axis=0))[1] - _MATRIX_BITS)
        grid_spacing = np.ldexp(scales, -_ROW_BITS)
        return Whitening(
            origin=_round_to_multiple(origin, grid_spacing),
            grid_spacing=grid_spacing,
            matrix=_round_to_multiple(scaled_matrix, matrix_spacing) / scales[:, None],
            column_norms=column_norms,
            has_intercept=has_intercept,
        )

    @property
    def error_growth(self) -> float:
        """The factor by which whitening amplifies a relative error of a column."""
        return float((np.abs(self.matrix) * self.column_norms[:, None]).max())

    def compute_whitened_gram(self, columns: Sequence[Floats], weights: Floats | None) -> Floats:
        """Compute the weighted Gram matrix of the whitened rows, shape (size, size).

        Args:
            columns: Every column except the constant, each with one or two components: shape (1 or 2, row_count).

        Returns:
            The Gram matrix, or all NaN if an outlier is too far from the origin for an exact product.
        """
        size = len(self.grid_spacing)
        row_count = columns[0].shape[1]
        chunk_rows = max(_MIN_CHUNK_ROWS, _CACHE_ELEMENT_COUNT // size)
        gram = np.zeros((size, size))
        buffer = np.ones((size, min(chunk_rows, row_count)))
        # Adding and then subtracting this constant rounds a value to a multiple of `grid_spacing`.
        rounding_constant = self.grid_spacing[:, None] * 1.5 * 2.0 ** (_FLOAT64_BITS - 1)
        for start in range(0, row_count, chunk_rows):
            row_range = slice(start, start + chunk_rows)
            values = buffer[:, : min(chunk_rows, row_count - start)]
            for destination, components in zip(values[1:], columns, strict=True):
                destination[:] = components[0, row_range]
            leading_bits = values + rounding_constant
            leading_bits -= rounding_constant
            trailing_bits = values - leading_bits
            for destination, components in zip(trailing_bits[1:], columns, strict=True):
                if len(components) > 1:
                    destination += components[1, row_range]
            leading_bits -= self.origin[:, None]

            max_multiples = np.maximum(leading_bits.max(axis=1), -leading_bits.min(axis=1)) / self.grid_spacing
            is_product_exact = max_multiples.sum() < 2.0 ** (_FLOAT64_BITS - _MATRIX_BITS)
            if not is_product_exact:
                return np.full(gram.shape, np.nan)
            whitened = self.matrix.T @ leading_bits
            whitened += self.matrix.T @ trailing_bits
            weighted = whitened if weights is None else whitened * weights[row_range]
            gram += weighted @ whitened.T
        return gram

    def solve_least_squares(self, whitened_gram: Floats, row_count: float) -> Solution | None:
        """Solve from the result of `compute_whitened_gram`. Return None if the error may exceed the tolerance."""
        size = len(whitened_gram)
        first_column = 0 if self.has_intercept else 1
        active = slice(first_column, None)
        second_inverse = np.eye(size)
        try:
            second_factor = np.linalg.cholesky(whitened_gram[active, active], upper=True)
            second_inverse[active, active] = np.linalg.inv(second_factor)
        except np.linalg.LinAlgError:
            return None
        diagonal = second_inverse.diagonal()
        unit_triangular = second_inverse / diagonal
        is_well_conditioned = (
            np.abs(unit_triangular).max() * diagonal.max() < _MAX_SECOND_CONDITION * diagonal[active].min()
        )
        if not is_well_conditioned:
            return None

        # `combined` is `matrix`·`unit_triangular` in two components. The correction is small, so its own rounding
        # error is negligible.
        correction = self.matrix @ (unit_triangular - np.eye(size))
        combined = np.array(extended.two_sum(self.matrix, correction))
        target_scale = self.matrix[-1, -1]
        constant_terms = [
            self.matrix[0, -1],
            correction[0, -1],
            *(-self.origin * self.matrix[:, -1]),
            -self.origin @ correction[:, -1],
        ]
        coef = np.append(math.fsum(constant_terms), combined[0, 1:-1, -1]) / -target_scale
        residual_norm = 1 / (diagonal[-1] * target_scale)

        origin = self.origin[:-1]
        unscaled_axes = combined[:, :-1, first_column:-1]
        axis_scales = diagonal[first_column:-1]
        uncentered_axes = unscaled_axes[0].copy()
        uncentered_axes[0] -= origin @ unscaled_axes[0]
        coef_errors = _WHITENED_GRAM_ERROR * residual_norm * np.linalg.norm(uncentered_axes * axis_scales, axis=1)
        is_accurate = coef_errors <= get_error_tolerance(row_count, size) * np.abs(coef)
        if not is_accurate[active].all():
            return None

        relative_norms = self.column_norms[:-1] / self.column_norms[-1]
        linear_predictor = _build_scaled_map(origin, combined[:, :-1, -1:], -1 / self.matrix[-1:, -1], relative_norms)
        axes = _build_scaled_map(origin, unscaled_axes, axis_scales, self.column_norms[:-1])
        no_aliases = LinearMap(origin, np.empty((1, len(coef), 0)))
        return Solution(
            linear_predictor=linear_predictor,
            target_offset=float(self.origin[-1]),
            coef=coef + 0.0,  # Converts -0.0 to 0.0.
            is_estimated=np.arange(len(coef)) >= first_column,
            residual_norm=float(residual_norm),
            df_model=float(len(coef) - first_column),
            basis=Basis(axes, no_aliases, np.empty(0), np.empty(0)),
        )

    def restore_statistics(self, whitened_gram: Floats, statistics: SufficientStatistics) -> SufficientStatistics:
        """Return the extended-precision form of `statistics`, computed by inverting the whitening of `whitened_gram`.

        The result can be merged with the statistics of more rows.
        """
        size = len(whitened_gram)
        uncentered_norms = np.hypot(self.column_norms, self.column_norms[0] * self.origin)
        exponent = np.frexp(uncentered_norms)[1]
        inverse = _invert_extended(np.ldexp(self.matrix, exponent[:, None]))
        origin_shift = np.eye(size)
        origin_shift[0, 1:] = np.ldexp(self.origin, exponent[0] - exponent)[1:]
        # Maps a whitened row to the scaled, uncentered row.
        unwhitening = extended.multiply_transposed(origin_shift.T[None], inverse)
        left_product = extended.multiply_transposed(unwhitening, whitened_gram[None])
        gram = extended.multiply_transposed(left_product, unwhitening)
        return replace(statistics, origin=np.zeros(size), exponent=exponent, gram=gram, float64_squares=np.zeros(size))


def _is_whitening_stable(matrix: Floats, origin: Floats, column_norms: Floats, rounding: ColumnRounding) -> bool:
    """Return whether error growth, amplified input rounding and the origin are all within their limits."""
    uncentered_norms = np.hypot(column_norms, column_norms[0] * origin)
    whitened_noise = (rounding.epsilon * uncentered_norms[:-1]) @ np.abs(matrix[:-1, :-1])
    error_growth = np.abs(matrix) * column_norms[:, None]
    return bool(
        error_growth.max() < _MAX_FIRST_ERROR_GROWTH
        and whitened_noise.max() < _MAX_WHITENED_NOISE
        and (np.abs(origin) * column_norms[0] < _MAX_ORIGIN_RATIO * column_norms).all()
    )


def _invert_extended(matrix: Floats) -> Floats:
    """Invert a float64 matrix in extended precision by Newton iteration. The result has shape (3, size, size)."""
    identity = np.eye(len(matrix))
    inverse = np.linalg.inv(matrix).astype(np.float64)[None]
    for _ in range(_NEWTON_ITERATIONS):
        product = extended.multiply_transposed(matrix[None], inverse.swapaxes(1, 2))
        residual = extended.sum_terms([identity, *-product])[0]
        inverse = extended.sum_terms([*inverse, inverse[0] @ residual])
    return inverse


def _round_to_multiple(values: Floats, spacing: Floats) -> Floats:
    return np.rint(values / spacing) * spacing


def _build_scaled_map(origin: Floats, matrix: Floats, output_scales: Floats, column_norms: Floats) -> LinearMap:
    """Build the map `matrix`·diag(`output_scales`), in float64 unless its terms would cancel.

    Args:
        matrix: Shape (2, column_count, output_count).
        column_norms: Norm of each column relative to the norm of a scaled output, shape (column_count,).
    """
    float64_matrix = matrix[0] * output_scales
    if np.abs(float64_matrix * column_norms[:, None]).max() <= MAX_FLOAT64_CANCELLATION:
        return LinearMap(origin, float64_matrix[None])
    scales = np.broadcast_to(output_scales, float64_matrix.shape)
    return LinearMap(origin, extended.multiply_elementwise(matrix, scales[None]))
