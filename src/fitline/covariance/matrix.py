"""The covariance of the estimates, stored in the model's orthonormal coordinates to avoid loss of precision."""

import math
from dataclasses import dataclass, field

import numpy as np

from fitline.arrays import Floats, Mask, compute_norms, divide_or_nan
from fitline.distributions import compute_f_p_value, compute_t_critical_value
from fitline.errors import Note
from fitline.text.display import Displayable
from fitline.text.numbers import format_number, format_p_value

BOOTSTRAP_LEVELS = (0.8, 0.9, 0.95, 0.99)  # the confidence levels at which bootstrap intervals are stored

_ORTHOGONALITY_TOLERANCE = 1e-6  # of the cosine between a direction and the unidentified directions
_MIN_RELATIVE_EIGENVALUE = 1e-12  # below which the covariance of the tested functions is singular
_REFERENCE_VARIANCE_DIVISOR = 100  # the reference for that ratio is at least the largest variance divided by this


@dataclass(frozen=True)
class WaldTest(Displayable):
    """An F test that some linear combinations of the coefficients are zero.

    Attributes:
        f: The F statistic.
        df: The number of restrictions that were tested (the numerator degrees of freedom).
        p_value: The probability of a statistic at least this large if all the restrictions hold.
        df_residual: The denominator degrees of freedom, which are Satterthwaite's for a mixed model.

    Example:
        >>> fl.fit(houses, "price ~ area + age").wald_test("area = 0", "age = 0").df
        2
    """

    f: float
    df: int
    p_value: float
    df_residual: float = field(default=math.nan, repr=False, compare=False)

    def __str__(self) -> str:
        return f"F {format_number(self.f)} on {self.df} df, p {format_p_value(self.p_value)}"


@dataclass(frozen=True)
class BootstrapResult:
    """The bootstrap p-values and confidence intervals of the coefficients.

    Attributes:
        p_values: Shape (coefficient_count,).
        half_widths: The distances from each estimate to its lower and upper confidence limits at each of
            `BOOTSTRAP_LEVELS`, shape (coefficient_count, 2, level_count).
        draw_count: The number of bootstrap samples.
    """

    p_values: Floats
    half_widths: Floats
    draw_count: int

    def interpolate_half_widths(self, level: float, df: float) -> Floats:
        """Compute the lower and upper half-widths at a confidence level, shape (coefficient_count, 2).

        The interpolated quantity is the ratio of the half-width to the t critical value with `df` degrees of freedom.
        """
        critical_values = [compute_t_critical_value(stored_level, df) for stored_level in BOOTSTRAP_LEVELS]
        ratios = self.half_widths / critical_values
        weights = np.array([np.interp(level, BOOTSTRAP_LEVELS, row) for row in np.eye(len(BOOTSTRAP_LEVELS))])
        is_used = weights > 0  # an infinite half-width with a zero weight would give NaN
        half_widths: Floats = ratios[..., is_used] @ weights[is_used] * compute_t_critical_value(level, df)
        return half_widths


@dataclass(frozen=True)
class CoefficientDf:
    """Degrees of freedom that differ between the coefficients.

    Attributes:
        loadings: Expresses a direction in the coefficients' unit directions, shape (coordinate_count, count).
        values: The degrees of freedom of each coefficient, shape (count,).
    """

    loadings: Floats
    values: Floats

    @staticmethod
    def from_directions(directions: Floats, values: Floats) -> "CoefficientDf":
        """Create it from the coefficients' directions, shape (count, coordinate_count)."""
        unit_directions = directions / compute_norms(directions)[:, None]
        return CoefficientDf(np.linalg.pinv(unit_directions).astype(np.float64), values)


@dataclass(frozen=True)
class Covariance:
    """The covariance matrix of the orthonormal coordinates, `scale`² · `unscaled`.

    Attributes:
        scale: The residual scale.
        df: The degrees of freedom of t tests, and the denominator degrees of freedom of F tests.
        unscaled: Shape (coordinate_count, coordinate_count), or None for the identity.
        unidentified_directions: Unit vectors along which the variance cannot be estimated, shape
            (coordinate_count, direction_count), or None if there are none.
        label: The text that completes "Standard errors are …". It is empty for classical standard errors.
        notes: Notes and warnings about the standard errors.
        coefficient_df: If present, it replaces `df`, which is then its minimum.
        bootstrap: If present, it replaces the t tests and confidence intervals of the individual coefficients.
    """

    scale: float
    df: float
    unscaled: Floats | None = None
    unidentified_directions: Floats | None = None
    label: str = ""
    notes: tuple[Note, ...] = ()
    bootstrap: BootstrapResult | None = None
    coefficient_df: CoefficientDf | None = None
    # For Satterthwaite's df: the unscaled variance of direction l has the sampling variance Σ (lᵀ·gradients[j]·l)².
    gradients: Floats | None = None

    def compute_df(self, directions: Floats) -> Floats:
        """Compute each function's degrees of freedom: a weighted harmonic mean over the coefficients that it uses."""
        if self.gradients is not None and self.unscaled is not None:
            units = divide_or_nan(directions, compute_norms(directions)[:, None])
            derivatives = np.einsum("jnp,np->jn", units @ self.gradients, units)
            variances = np.vecdot(units @ self.unscaled, units)
            return np.asarray(
                np.fmin(divide_or_nan(2 * np.square(variances), np.square(derivatives).sum(axis=0)), self.df)
            )
        if self.coefficient_df is None:
            return np.full(len(directions), self.df)
        weights = np.square(
            divide_or_nan(directions, compute_norms(directions)[:, None]) @ self.coefficient_df.loadings
        )
        df = divide_or_nan(weights.sum(axis=1), weights @ (1 / self.coefficient_df.values))
        return np.where(np.isnan(df), self.df, df)

    def compute_standard_errors(self, directions: Floats) -> Floats:
        """Compute the standard errors of linear functions of the coordinates. They are NaN where unidentified.

        Args:
            directions: One function per row, shape (function_count, coordinate_count).
        """
        norms = compute_norms(directions)
        unit_directions = directions / np.where(norms > 0, norms, 1.0)[:, None]
        variances = np.ones(len(norms))
        if self.unscaled is not None:
            variances = np.einsum("ij,ij->i", unit_directions @ self.unscaled, unit_directions).clip(0)
        standard_errors = self.scale * norms * np.sqrt(variances)
        return np.where(self._is_unidentified(unit_directions), np.nan, standard_errors)

    def compute_fitted_standard_errors(self, coordinates: Floats) -> Floats:
        """Compute the standard errors of fitted values.

        Args:
            coordinates: Shape (coordinate_count, row_count). Unlike arbitrary directions, they need no rescaling.
        """
        if self.unscaled is not None or self.unidentified_directions is not None:
            return self.compute_standard_errors(coordinates.T)
        standard_errors: Floats = self.scale * np.sqrt(np.einsum("ij,ij->j", coordinates, coordinates))
        return standard_errors

    def compute_wald_test(self, directions: Floats, values: Floats) -> WaldTest:
        """Test that linearly independent functions of the coordinates are all zero.

        Args:
            directions: One function per row, shape (function_count, coordinate_count).
            values: The estimates of the functions, shape (function_count,).
        """
        norms = compute_norms(directions)
        basis, triangular_factor = np.linalg.qr((directions / norms[:, None]).T)
        whitened_values = np.linalg.solve(triangular_factor.T, values / norms)
        if self.unscaled is not None:
            variances, eigenvectors = np.linalg.eigh(basis.T @ self.unscaled @ basis)
            reference_variance = max(variances[-1], self.unscaled.diagonal().max() / _REFERENCE_VARIANCE_DIVISOR)
            is_nonsingular = variances[0] > _MIN_RELATIVE_EIGENVALUE * reference_variance
            if is_nonsingular:
                whitened_values = eigenvectors.T @ whitened_values / np.sqrt(variances)
            else:
                whitened_values = np.full_like(whitened_values, np.nan)
        if self._is_unidentified(basis.T).any():
            whitened_values = np.full_like(whitened_values, np.nan)

        restriction_count = len(values)
        distance = float(compute_norms(whitened_values))
        if self.scale == 0 and distance > 0:
            f_statistic = np.inf
        else:
            f_statistic = float(divide_or_nan(distance, self.scale)) ** 2 / restriction_count
        df = self.df
        if self.coefficient_df is not None:
            # Hotelling's T² approximation (Pustejovsky and Tipton, 2018), which is the t test for one restriction.
            hotelling_df = max(float(self.compute_df(directions).mean()), restriction_count)
            df = hotelling_df - restriction_count + 1
            f_statistic *= df / hotelling_df
        if self.gradients is not None:
            df = self._compute_joint_df(basis.T)
        return WaldTest(f_statistic, restriction_count, compute_f_p_value(f_statistic, restriction_count, df), df)

    def _compute_joint_df(self, directions: Floats) -> float:
        """Match the mean of the F statistic to that of its uncorrelated t statistics (Fai and Cornelius, 1996)."""
        assert self.unscaled is not None
        _, eigenvectors = np.linalg.eigh(directions @ self.unscaled @ directions.T)
        df = self.compute_df(eigenvectors.T @ directions)
        if df.min() <= 2:
            return float(df.min())
        expectation = float((df / (df - 2)).sum())
        return 2 * expectation / (expectation - len(df))

    def _is_unidentified(self, unit_directions: Floats) -> Mask:
        """Return which rows of `unit_directions` have a component along `unidentified_directions`."""
        if self.unidentified_directions is None:
            return np.zeros(len(unit_directions), dtype=bool)
        cosines = compute_norms(unit_directions @ self.unidentified_directions)
        is_unidentified: Mask = cosines > _ORTHOGONALITY_TOLERANCE
        return is_unidentified
