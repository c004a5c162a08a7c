"""The loss that an estimator minimizes, as a function of one residual."""

import math
from dataclasses import dataclass

import numpy as np

from fitline.arrays import Floats
from fitline.optimize.m_estimation import RobustLoss

ZERO_RESIDUAL_MULTIPLIER = 100  # a residual within this multiple of its rounding error counts as zero


@dataclass(frozen=True)
class ResidualLoss:
    """Base class of the losses.

    Attributes:
        scale: The robust residual scale that the loss depends on, or NaN if it has none.
    """

    scale: float = math.nan

    @property
    def quantile(self) -> float | None:
        """The conditional quantile that minimizes the loss, or None if that is a mean."""
        return None

    def compute_weights(self, residuals: Floats, rounding_error: float) -> Floats:
        """Compute the robustness weight, from 0 to 1, of each Pearson residual, shape (row_count,)."""
        return np.ones(len(residuals))

    def compute_losses(self, residuals: Floats, weights: Floats) -> Floats:
        """Compute the loss of each residual, given its precision weight, up to a constant factor."""
        return weights * np.square(residuals)

    def compute_scores(self, residuals: Floats, rounding_error: float) -> Floats:
        """Compute the derivative of the loss, up to a constant factor. Its mean is zero under a correct model."""
        return residuals * self.compute_weights(residuals, rounding_error)


@dataclass(frozen=True)
class SquaredLoss(ResidualLoss):
    """The squared residual."""


@dataclass(frozen=True, kw_only=True)
class PinballLoss(ResidualLoss):
    """The loss of quantile regression: q·e for a positive residual e, and (q − 1)·e for a negative one."""

    q: float

    @property
    def quantile(self) -> float:
        return self.q

    def compute_losses(self, residuals: Floats, weights: Floats) -> Floats:
        losses: Floats = weights * residuals * (self.q - (residuals < 0))
        return losses

    def compute_scores(self, residuals: Floats, rounding_error: float) -> Floats:
        is_zero = np.abs(residuals) <= ZERO_RESIDUAL_MULTIPLIER * rounding_error
        return np.where(is_zero, 0.0, self.q - (residuals < 0))


@dataclass(frozen=True, kw_only=True)
class ScaledRobustLoss(ResidualLoss):
    """An M-estimator's loss ρ(e / scale)."""

    function: RobustLoss

    def compute_losses(self, residuals: Floats, weights: Floats) -> Floats:
        if not self.scale:
            return np.where(residuals == 0, 0.0, 1.0)
        return self.function.compute_rho(residuals * np.sqrt(weights) / self.scale)

    def compute_weights(self, residuals: Floats, rounding_error: float) -> Floats:
        if not self.scale:
            return np.where(np.abs(residuals) <= ZERO_RESIDUAL_MULTIPLIER * rounding_error, 1.0, 0.0)
        return self.function.compute_weight_and_curvature(residuals / self.scale)[0]


SQUARED_LOSS = SquaredLoss()
