"""A compact factor of the data's covariance matrix, which replaces the rows in penalized fits and gradient descent.

In array shapes, `column_count` counts the features and the target (last), and excludes the constant.
"""

from dataclasses import dataclass

import numpy as np

from fitline.arrays import EPSILON, Floats, compute_norms
from fitline.linalg.sufficient_statistics import SufficientStatistics

# The diagonal jitter that lets Cholesky factor a singular correlation matrix grows with its number of elements.
_MIN_JITTER = 1e-14
_JITTER_PER_ELEMENT = 1e-17
_FLOAT64_SQUARES_ERROR = 1e-14  # Relative error of a sum of squares that was accumulated in float64.


@dataclass(frozen=True)
class CovarianceFactor:
    """The weighted means and the factored covariance matrix of the features and the target.

    Attributes:
        means: Shape (column_count,).
        standard_deviations: Population standard deviations, shape (column_count,).
        correlation_factor: R such that RᵀR is the correlation matrix, shape (factor_row_count, column_count).
            The column of R for a constant data column is zero.
    """

    means: Floats
    standard_deviations: Floats
    correlation_factor: Floats
    total_weight: float

    @staticmethod
    def from_statistics(statistics: SufficientStatistics) -> "CovarianceFactor":
        """Factor the correlation matrix. Use this for data with more rows than columns."""
        correlations, standard_deviations = compute_correlations(statistics)
        column_count = len(correlations)
        jitter = max(_MIN_JITTER, _JITTER_PER_ELEMENT * column_count**2)
        try:
            factor = np.linalg.cholesky(correlations + jitter * np.eye(column_count)).astype(np.float64, copy=False).T
        except np.linalg.LinAlgError:
            eigenvalues, eigenvectors = np.linalg.eigh(correlations)
            factor = (eigenvectors * np.sqrt(eigenvalues.clip(0))).T
        factor[:, standard_deviations == 0] = 0.0
        return CovarianceFactor(statistics.means[1:], standard_deviations, factor, statistics.total_weight)

    @staticmethod
    def from_rows(rows: Floats, weights: Floats) -> "CovarianceFactor":
        """Use the standardized `rows`, shape (row_count, column_count), as the factor.

        This is the smaller factor for data with more columns than rows.
        """
        total_weight = weights.sum()
        weight_fractions = weights / total_weight
        shifted_rows = rows - rows[0]
        shifted_means = weight_fractions @ shifted_rows
        centered_rows = (shifted_rows - shifted_means) * np.sqrt(weight_fractions)[:, None]
        means = rows[0] + shifted_means
        standard_deviations = _zero_negligible_deviations(compute_norms(centered_rows, axis=0), means)
        factor = centered_rows / np.where(standard_deviations > 0, standard_deviations, np.inf)
        return CovarianceFactor(means, standard_deviations, factor, float(total_weight))

    def compute_second_moment_factor(self, center: Floats) -> Floats:
        """Compute R such that RᵀR is the weighted mean of (z − `center`)·(z − `center`)ᵀ over the rows z.

        Returns:
            Shape (factor_row_count + 1, column_count).
        """
        return np.vstack([self.correlation_factor * self.standard_deviations, self.means - center])

    def compute_mean_squared_errors(self, slopes: Floats, center: Floats) -> Floats:
        """Compute the mean squared residual, shape (model_count,), of linear models that pass through `center`.

        Args:
            slopes: One column for each model, shape (column_count − 1, model_count).
            center: Feature values and target value, shape (column_count,).
        """
        factor = self.compute_second_moment_factor(center)
        residuals = factor[:, -1:] - factor[:, :-1] @ slopes
        mean_squared_errors: Floats = np.square(residuals).sum(axis=0)
        return mean_squared_errors


def compute_standard_deviations(statistics: SufficientStatistics) -> Floats:
    """Compute the population standard deviations of the features and the target, shape (column_count,)."""
    centered_squares, scales = statistics.compute_centered_squares()
    return _convert_squares_to_deviations(statistics, centered_squares, scales)[1:]


def compute_correlations(statistics: SufficientStatistics) -> tuple[Floats, Floats]:
    """Compute the correlations of the features and the target. All correlations of a constant column are zero.

    Returns:
        The matrix, shape (column_count, column_count), and the population standard deviations, shape (column_count,).
    """
    centered_gram, scales = statistics.compute_centered_gram()
    centered_squares = centered_gram.diagonal()
    standard_deviations = _convert_squares_to_deviations(statistics, centered_squares, scales)
    inverse_norms = np.where(standard_deviations > 0, centered_squares, np.inf) ** -0.5
    correlations = centered_gram * inverse_norms * inverse_norms[:, None]
    return correlations[1:, 1:], standard_deviations[1:]


def _convert_squares_to_deviations(
    statistics: SufficientStatistics, centered_squares: Floats, scales: Floats
) -> Floats:
    """Convert the result of `compute_centered_squares` to standard deviations, shape (column_count + 1,)."""
    exceeds_rounding_error = centered_squares > _FLOAT64_SQUARES_ERROR * statistics.float64_squares
    scaled_variances = np.where(exceeds_rounding_error, centered_squares, 0.0) / statistics.total_weight
    return _zero_negligible_deviations(np.sqrt(scaled_variances) * scales, statistics.means)


def _zero_negligible_deviations(standard_deviations: Floats, means: Floats) -> Floats:
    """Replace by zero each standard deviation that is within the float64 rounding error of the column's mean."""
    return np.where(standard_deviations > EPSILON / 2 * np.abs(means), standard_deviations, 0.0)
