"""Sufficient statistics of least squares: the weighted Gram matrix of the constant, the features and the target."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fitline.arrays import Floats, Ints
from fitline.caching import cached_property
from fitline.linalg import extended

# Identifies a design matrix column by the index of its term component and its categorical levels.
ColumnKey = tuple[int, tuple[str, ...]]

_ZERO_COLUMN_EXPONENT = -5000  # Less than the binary exponent of every float64.


@dataclass(frozen=True)
class SufficientStatistics:
    """The Gram matrix Σ w·z·zᵀ of the rows z = (columns − `origin`) / 2^`exponent`, with row weights w.

    The float64 form has one component, zero exponents and an origin near the column means. The extended-precision
    form has three components (see `extended`) and a zero origin.

    Attributes:
        keys: One key for each column. `keys[0]` is the constant.
        origin: Value subtracted from each column, shape (column_count,).
        exponent: Binary scale exponent of each column, shape (column_count,).
        gram: Shape (component_count, column_count, column_count).
        float64_squares: The part of each sum of squares accumulated in float64, shape (column_count,).
            It bounds the rounding error of `gram`.
        row_count: Number of observations, including frequency weights.
        log_weight_sum: Sum of the logarithms of the precision weights, a term of the log-likelihood.
    """

    keys: tuple[ColumnKey, ...]
    origin: Floats
    exponent: Ints
    gram: Floats
    float64_squares: Floats
    row_count: float
    log_weight_sum: float

    @property
    def is_extended(self) -> bool:
        """Whether `gram` is in extended precision."""
        return len(self.gram) > 1

    @property
    def total_weight(self) -> float:
        """The sum of the row weights."""
        return float(np.ldexp(self.gram[0, 0, 0], 2 * self.exponent[0]))

    @property
    def means(self) -> Floats:
        """The weighted mean of each column, shape (column_count,)."""
        scaled_means = self.gram[0, 0] / self.gram[0, 0, 0]
        means: Floats = self.origin + np.ldexp(scaled_means, self.exponent - self.exponent[0])
        return means

    def select_columns(self, keys: Sequence[ColumnKey]) -> "SufficientStatistics":
        """Return the statistics of the columns `keys`, in that order. An absent key gives a column of zeros."""
        if tuple(keys) == self.keys:
            return self
        index_by_key = {key: index for index, key in enumerate(self.keys)}
        indices = np.array([index_by_key.get(key, -1) for key in keys])
        is_absent = indices < 0

        origin = self.origin[indices]
        origin[is_absent] = 0.0
        exponent = self.exponent[indices]
        exponent[is_absent] = _ZERO_COLUMN_EXPONENT if self.is_extended else 0
        gram = self.gram.take(indices, axis=1).take(indices, axis=2)
        gram[:, is_absent] = 0.0
        gram[:, :, is_absent] = 0.0
        float64_squares = self.float64_squares[indices]
        float64_squares[is_absent] = 0.0
        return SufficientStatistics(
            tuple(keys), origin, exponent, gram, float64_squares, self.row_count, self.log_weight_sum
        )

    def shift_origin(self, origin: Floats) -> "SufficientStatistics":
        """Return the statistics relative to `origin`. Only valid for the float64 form."""
        gram = shift_gram(self.gram[0], self.origin - origin)
        float64_squares = np.maximum(self.float64_squares, gram.diagonal())
        return SufficientStatistics(
            self.keys, origin, self.exponent, gram[None], float64_squares, self.row_count, self.log_weight_sum
        )

    def compute_centered_gram(self) -> tuple[Floats, Floats]:
        """Compute the Gram matrix of the mean-centered columns, each divided by a scale.

        Returns:
            The matrix, shape (column_count, column_count), and the scales, shape (column_count,).
        """
        if self.is_extended:
            return self._extended_centered_gram
        column_sums = self.gram[0, 0]
        centered_gram = self.gram[0] - np.outer(column_sums, column_sums / column_sums[0])
        return centered_gram, np.ones(len(column_sums))

    def compute_centered_squares(self) -> tuple[Floats, Floats]:
        """Compute only the diagonal of `compute_centered_gram`, and the scales. Both have shape (column_count,)."""
        if self.is_extended:
            centered_gram, scales = self._extended_centered_gram
            return centered_gram.diagonal(), scales
        column_sums = self.gram[0, 0]
        centered_squares = self.gram[0].diagonal() - column_sums * (column_sums / column_sums[0])
        return centered_squares, np.ones(len(column_sums))

    @cached_property
    def _extended_centered_gram(self) -> tuple[Floats, Floats]:
        """Center on the float64 means in extended precision, then correct for the rounding of those means."""
        column_sums = self.gram[:, 0]
        total_weight = self.gram[:, :1, :1]
        means = (column_sums[0] / total_weight[0, 0])[None, :, None]
        weight_times_means = extended.multiply_transposed(total_weight, means)[:, 0]
        centered_sums = extended.sum_terms([*column_sums, *-weight_times_means])

        sums_times_means = extended.multiply_transposed(column_sums[:, :, None], means)
        means_times_centered_sums = extended.multiply_transposed(means, centered_sums[:, :, None])
        centered_gram = extended.sum_terms([*self.gram, *-sums_times_means, *-means_times_centered_sums])
        correction = np.outer(centered_sums[0], centered_sums[0] / total_weight[0, 0])
        return centered_gram[0] - correction, np.ldexp(1.0, self.exponent)

    def to_extended(self) -> "SufficientStatistics":
        """Convert to the extended-precision form without further rounding."""
        if self.is_extended:
            return self
        norm_bounds = np.sqrt(self.gram[0].diagonal().clip(0)) + np.sqrt(self.total_weight) * np.abs(self.origin)
        exponent = compute_scale_exponents(norm_bounds)
        scaled_gram = _scale_gram(self.gram, -exponent)

        # The formula of `shift_gram`, in extended precision.
        shift = np.ldexp(self.origin, exponent[0] - exponent)[None, :, None]
        linear_term = extended.multiply_transposed(scaled_gram[:, 0, :, None], shift)
        weighted_shift = extended.multiply_transposed(shift, scaled_gram[:, :1, :1])
        quadratic_term = extended.multiply_transposed(weighted_shift, shift)
        gram = extended.sum_terms([*scaled_gram, *linear_term, *linear_term.swapaxes(1, 2), *quadratic_term])
        return replace(
            self,
            origin=np.zeros(len(exponent)),
            exponent=exponent,
            gram=gram,
            float64_squares=np.ldexp(self.float64_squares, -2 * exponent),
        )

    def merge(self, other: "SufficientStatistics") -> "SufficientStatistics":
        """Return the statistics of both sets of rows.

        Columns are matched by key, so the two sets may contain different categorical levels.
        """
        keys = self.keys if self.keys == other.keys else tuple(dict.fromkeys(self.keys + other.keys))
        left = self.select_columns(keys)
        right = other.select_columns(keys)
        if left.is_extended or right.is_extended:
            left, right = _align_exponents(left.to_extended(), right.to_extended())
            gram = extended.sum_terms([*left.gram, *right.gram])
        else:
            left, right = _align_origins(left, right)
            gram = left.gram + right.gram
        return SufficientStatistics(
            keys=keys,
            origin=left.origin,
            exponent=left.exponent,
            gram=gram,
            float64_squares=left.float64_squares + right.float64_squares,
            row_count=left.row_count + right.row_count,
            log_weight_sum=left.log_weight_sum + right.log_weight_sum,
        )


@dataclass(frozen=True)
class TargetStatistics:
    """The target axis of the sufficient statistics: Xᵀy and yᵀy of several targets, about their own origins.

    Attributes:
        origins: The value subtracted from each target, shape (target_count,).
        cross_products: Σ w·y·z for the shifted targets y and shifted features z, shape (target_count, size).
        squares: Σ w·y², shape (target_count,).
    """

    origins: Floats
    cross_products: Floats
    squares: Floats

    @staticmethod
    def from_rows(features: Floats, targets: Floats, origins: Floats, weights: Floats | None) -> "TargetStatistics":
        """Sum shifted `features`, shape (size, row_count), with raw `targets`, shape (row_count, target_count)."""
        shifted_targets = targets - origins
        weighted_targets = shifted_targets if weights is None else shifted_targets * weights[:, None]
        squares = np.einsum("ij,ij->j", weighted_targets, shifted_targets)
        return TargetStatistics(origins, (features @ weighted_targets).T, squares)

    def merge(self, other: "TargetStatistics") -> "TargetStatistics":
        """Return the statistics of both sets of rows, which must have the same origins."""
        return TargetStatistics(self.origins, self.cross_products + other.cross_products, self.squares + other.squares)

    def append_target(self, features: SufficientStatistics, target_index: int, key: ColumnKey) -> SufficientStatistics:
        """Return the float64 statistics of `features` with one target as their last column."""
        size = len(features.keys)
        gram = np.empty((1, size + 1, size + 1))
        gram[0, :-1, :-1] = features.gram[0]
        gram[0, -1, :-1] = gram[0, :-1, -1] = self.cross_products[target_index]
        gram[0, -1, -1] = self.squares[target_index]
        return replace(
            features,
            keys=(*features.keys, key),
            origin=np.r_[features.origin, self.origins[target_index]],
            exponent=np.zeros(size + 1, dtype=int),
            gram=gram,
            float64_squares=np.r_[features.float64_squares, self.squares[target_index]],
        )


def shift_gram(gram: Floats, shift: Floats) -> Floats:
    """Compute the Gram matrix of the rows z + d from the Gram matrix G of the rows z.

    The result is G + s·dᵀ + d·sᵀ + w·d·dᵀ, where s = G[0] is the column sums and w = G[0, 0] is the total weight.

    Args:
        gram: G, shape (column_count, column_count, ...). Trailing axes are batch axes.
        shift: d, shape (column_count, ...).
    """
    midpoint_sums = gram[0] + gram[0, 0] / 2 * shift
    shifted_gram: Floats = midpoint_sums[:, None] * shift
    shifted_gram += shift[:, None] * midpoint_sums
    shifted_gram += gram
    return shifted_gram


def compute_scale_exponents(max_abs_values: Floats) -> Ints:
    """Compute each column's binary scale exponent from its maximum absolute value, shape (column_count,)."""
    return np.where(max_abs_values > 0, np.frexp(max_abs_values)[1], _ZERO_COLUMN_EXPONENT)


def _scale_gram(gram: Floats, exponent: Ints) -> Floats:
    """Compute the Gram matrix after column j is multiplied by 2^`exponent[j]`."""
    scaled_gram: Floats = np.ldexp(gram, exponent[:, None] + exponent)
    return scaled_gram


def _align_origins(
    left: SufficientStatistics, right: SufficientStatistics
) -> tuple[SufficientStatistics, SufficientStatistics]:
    """Shift two sets of float64 statistics to their pooled means."""
    left_means = left.means
    right_fraction = right.total_weight / (left.total_weight + right.total_weight)
    origin = left_means + (right.means - left_means) * right_fraction
    origin[0] = 0.0
    return left.shift_origin(origin), right.shift_origin(origin)


def _align_exponents(
    left: SufficientStatistics, right: SufficientStatistics
) -> tuple[SufficientStatistics, SufficientStatistics]:
    """Rescale two sets of extended-precision statistics to the larger exponent of each column."""
    exponent = np.maximum(left.exponent, right.exponent)
    return _rescale_statistics(left, exponent), _rescale_statistics(right, exponent)


def _rescale_statistics(statistics: SufficientStatistics, exponent: Ints) -> SufficientStatistics:
    exponent_change = statistics.exponent - exponent
    return replace(
        statistics,
        exponent=exponent,
        gram=_scale_gram(statistics.gram, exponent_change),
        float64_squares=np.ldexp(statistics.float64_squares, 2 * exponent_change),
    )
