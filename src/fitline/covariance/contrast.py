"""Linear functions of the coefficients. Coefficient tables, Wald tests, ANOVA and effects are all contrasts.

A function is estimable if it has the same value for all coefficient vectors that fit the training rows equally well.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fitline.arrays import Floats, Ints, Mask, compute_norms
from fitline.covariance.matrix import Covariance, WaldTest
from fitline.design.design_spec import DesignSpec
from fitline.design.shifted_powers import build_raw_power_transform
from fitline.distributions import compute_t_p_value, compute_t_quantiles
from fitline.errors import Unavailable, format_name_list, warn
from fitline.estimators.base import EstimatorResult, TrainingSummary
from fitline.linalg.solution import Solution

ESTIMABILITY_TOLERANCE = 1e-6  # the largest cosine at which a function and an alias vector count as orthogonal


@dataclass(frozen=True)
class Contrast:
    """The estimates of some linear functions of the coefficients.

    Attributes:
        values: The estimates, NaN for a non-estimable function, shape (function_count,).
        directions: The functions in the orthonormal coordinates, shape (function_count, coordinate_count).
    """

    values: Floats
    directions: Floats

    @staticmethod
    def from_coefficients(solution: Solution, column_indices: Ints | slice = slice(None)) -> "Contrast":
        """Create the contrast of individual coefficients, in the model without its aliased columns."""
        return Contrast(solution.coef[column_indices], get_coefficient_directions(solution)[column_indices])

    @staticmethod
    def from_matrix(result: EstimatorResult, matrix: Floats, constants: Floats | float = 0.0) -> "Contrast":
        """Create the contrast `matrix` · coefficients + `constants`, with one function per row of `matrix`."""
        values = np.where(is_estimable(result, matrix), matrix @ result.solution.coef + constants, np.nan)
        return Contrast(values, matrix @ get_coefficient_directions(result.solution))

    def compute_inference_columns(self, covariance: Covariance | Unavailable, level: float) -> dict[str, Floats]:
        """Compute the result columns of the estimates, standard errors, t tests and confidence intervals.

        Without a covariance, every column except "estimate" is NaN.
        """
        if isinstance(covariance, Covariance):
            standard_errors = covariance.compute_standard_errors(self.directions)
            standard_errors = np.where(np.isnan(self.values), np.nan, standard_errors)
            df = covariance.compute_df(self.directions)
        else:
            standard_errors = np.full(len(self.values), np.nan)
            df = np.full(len(self.values), np.nan)
        with np.errstate(divide="ignore", invalid="ignore"):
            t_statistics = self.values / standard_errors
            half_widths = -compute_t_quantiles((1 - level) / 2, df) * standard_errors
        return {
            "estimate": self.values,
            "std_error": standard_errors,
            "statistic": t_statistics,
            "p_value": compute_t_p_value(t_statistics, df),
            "ci_low": self.values - half_widths,
            "ci_high": self.values + half_widths,
        }

    def orthonormalize(self) -> "Contrast":
        """Orthonormalize the functions in order, which makes them uncorrelated under the classical covariance."""
        norms = compute_norms(self.directions)
        basis, triangular_factor = np.linalg.qr((self.directions / norms[:, None]).T)
        values = np.linalg.solve(triangular_factor.T, self.values / norms)
        return Contrast(values.astype(np.float64), basis.T)

    def compute_wald_test(self, covariance: Covariance) -> WaldTest:
        """Test that all the functions are zero. They must be linearly independent."""
        if np.isnan(self.values).any() or not len(self.values):
            return WaldTest(math.nan, len(self.values), math.nan)
        return covariance.compute_wald_test(self.directions, self.values)


class StandardizedAliases(NamedTuple):
    """The linear dependencies among the feature columns, after each column is divided by its scale.

    Attributes:
        column_scales: The standard deviation, or for a constant column its magnitude (1 if it is zero), shape
            (feature_count,).
        alias_vectors: Unit null vectors of the centered and scaled columns, shape (feature_count, alias_count).
    """

    column_scales: Floats
    alias_vectors: Floats


def get_coefficient_directions(solution: Solution) -> Floats:
    """Return each coefficient as a linear function of the coordinates, shape (coefficient_count, coordinate_count).

    A solution without a basis has no coordinates.
    """
    if solution.basis:
        return solution.basis.orthonormal_map.uncentered_matrix
    return np.empty((len(solution.coef), 0))


def compute_standardized_aliases(training_summary: TrainingSummary, solution: Solution) -> StandardizedAliases:
    """Compute the scale of each feature column, and the alias vectors of the scaled columns."""
    means = training_summary.means[:-1]
    standard_deviations = training_summary.standard_deviations[:-1]
    magnitudes = np.where(means == 0, 1.0, np.abs(means))
    column_scales = np.where(standard_deviations > 0, standard_deviations, magnitudes)
    if solution.basis:
        alias_vectors = solution.basis.alias_map.uncentered_matrix[1:] * column_scales[:, None]
    else:
        alias_vectors = np.empty((len(column_scales), 0))
    return StandardizedAliases(column_scales, alias_vectors / compute_norms(alias_vectors, axis=0))


def is_estimable(result: EstimatorResult, matrix: Floats) -> Mask:
    """Return which rows of `matrix`, shape (function_count, coefficient_count), are orthogonal to every alias."""
    if not result.solution.has_aliases:
        return np.ones(len(matrix), dtype=bool)
    column_scales, alias_vectors = compute_standardized_aliases(result.training_summary, result.solution)
    standardized = (matrix[:, 1:] - matrix[:, :1] * result.training_summary.means[:-1]) / column_scales
    norms = np.hypot(compute_norms(standardized), matrix[:, 0])
    is_orthogonal: Mask = np.abs(standardized @ alias_vectors).max(axis=1) <= ESTIMABILITY_TOLERANCE * norms
    return is_orthogonal


def warn_non_estimable(names: Sequence[str]) -> None:
    """Issue one warning that lists the non-estimable quantities, if there are any."""
    if names:
        warn(
            f"The results for {format_name_list(dict.fromkeys(names))} are non-estimable (the training rows do not "
            "determine them) and were set to NaN. The cause is a combination of levels without rows, a factor nested "
            "in another, or an aliased (collinear) column."
        )


def compute_reported_estimates(design_spec: DesignSpec, solution: Solution) -> Floats:
    """Compute the values of `build_reported_contrast` alone."""
    raw_power_transform = build_raw_power_transform(design_spec)
    estimates = solution.coef if raw_power_transform is None else raw_power_transform @ solution.coef
    return np.where(solution.is_estimated, estimates, np.nan)


def build_reported_contrast(design_spec: DesignSpec, solution: Solution) -> Contrast:
    """Build the contrast of the reported coefficients: those of uncentered powers, and NaN for an aliased column."""
    directions = get_coefficient_directions(solution)
    raw_power_transform = build_raw_power_transform(design_spec)
    if raw_power_transform is not None:
        directions = raw_power_transform @ directions
    return Contrast(compute_reported_estimates(design_spec, solution), directions)
