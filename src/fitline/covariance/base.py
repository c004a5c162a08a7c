"""The interface of a covariance type, and the classical covariance."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fitline.covariance.matrix import Covariance
from fitline.data.table import Table
from fitline.design.design import Weighting
from fitline.errors import Note, Unavailable
from fitline.estimators.base import Estimator, EstimatorResult, RegressionProblem
from fitline.estimators.capabilities import EstimatingEquations


class CovarianceEstimator(ABC):
    """A method of estimating the coefficients' covariance from an estimate's estimating equations.

    A subclass supplies the meat of the sandwich, bread · meat · breadᵀ, so that it serves every estimator.
    """

    @property
    def cluster_columns(self) -> tuple[str, ...]:
        """The columns whose groups may have correlated errors."""
        return ()

    @property
    def order_column(self) -> str | None:
        """The time column along which errors may be autocorrelated."""
        return None

    @property
    def required_columns(self) -> tuple[str, ...]:
        """The columns that a row must have to be fitted."""
        if self.order_column is None:
            return self.cluster_columns
        return (self.order_column, *self.cluster_columns)

    @property
    def allows_for_dependence(self) -> bool:
        """Whether the covariance is valid for some kind of correlation between rows."""
        return bool(self.cluster_columns)

    @property
    def has_sampling_weights(self) -> bool:
        """Whether the weights are inverse probabilities of selection, and so say nothing about a row's variance."""
        return False

    @property
    def short_label(self) -> str:
        """An abbreviation for a regression table, or an empty string to use the covariance's own label."""
        return ""

    def get_options_for_order(self, order: str) -> Any:
        """Return the `se=` value that follows the model's time column, or None if the type does not use time."""
        return None

    def validate_weighting(self, weighting: Weighting) -> None:  # noqa: B027
        """Raise an error if the type is undefined with these weights."""

    def estimate(
        self, problem: RegressionProblem, result: EstimatorResult, estimator: Estimator
    ) -> Covariance | Unavailable:
        """Estimate the covariance of `result`. A resampling type may refit subsets with `estimator`."""
        if isinstance(result.estimating_equations, Unavailable):
            return result.estimating_equations
        return self.compute_sandwich(problem.table, result.estimating_equations, result.training_summary.row_count)

    def compute_sandwich(self, table: Table, equations: EstimatingEquations, row_count: float) -> Covariance:
        """Compute the covariance of the solution of `equations` without resampling."""
        covariance = self._compute_identified_sandwich(table, equations, row_count)
        directions = equations.unidentified_directions
        if directions is None:
            return covariance
        if covariance.unidentified_directions is not None:
            directions = np.hstack([directions, covariance.unidentified_directions])
        note = Note("Some terms are estimated from too few rows, so their standard errors are undefined.")
        return replace(covariance, unidentified_directions=directions, notes=(*covariance.notes, note))

    def _compute_identified_sandwich(
        self, table: Table, equations: EstimatingEquations, row_count: float
    ) -> Covariance:
        classical = Covariance(
            equations.scale,
            row_count - equations.solution.df_model,
            equations.classical_covariance,
            gradients=equations.covariance_gradients,
        )
        if not equations.scale > 0:  # an exact fit, or one without residual degrees of freedom
            return classical
        meat = self.compute_meat(table, equations, classical, row_count)
        if meat is None:
            return classical
        if equations.bread is None or meat.unscaled is None:
            return meat
        return replace(meat, unscaled=equations.bread @ meat.unscaled @ equations.bread.T)

    @abstractmethod
    def compute_meat(
        self, table: Table, equations: EstimatingEquations, classical: Covariance, row_count: float
    ) -> Covariance | None:
        """Estimate the covariance of the summed scores, with its label and notes. None means the model-based one."""


class ClassicalCovariance(CovarianceEstimator):
    """The model-based covariance, for independent errors of equal variance. It needs no pass over the rows."""

    def compute_meat(
        self, table: Table, equations: EstimatingEquations, classical: Covariance, row_count: float
    ) -> None:
        return None


def explain_unidentified_variance(covariance: Covariance, columns: Sequence[str]) -> tuple[Note, ...]:
    """Return a note if some terms fit a single group of `columns`, which leaves their variance unidentified."""
    if covariance.unidentified_directions is None:
        return ()
    column_names = " or ".join(f"`{name}`" for name in columns)
    text = f"Some terms are estimated from a single value of {column_names}, so their standard errors are undefined."
    return (Note(text),)
