"""Heteroscedasticity-consistent covariances HC0 to HC3, as R's sandwich package defines them."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from fitline.arrays import Floats
from fitline.covariance.base import CovarianceEstimator
from fitline.covariance.matrix import Covariance
from fitline.data.aggregation import Aggregation, ColumnRequest
from fitline.data.batch import Batch
from fitline.data.table import Table
from fitline.design.fitted_rows import UNIT_LEVERAGE_THRESHOLD, FittedRows, build_fitted_rows_request
from fitline.errors import Note, format_count
from fitline.estimators.capabilities import EstimatingEquations
from fitline.linalg.packing import compute_weighted_gram

HeteroscedasticKind = Literal["HC0", "HC1", "HC2", "HC3"]

_ZERO_RESIDUAL_TOLERANCE = 1e-8  # relative to the residual scale


@dataclass(frozen=True)
class HeteroscedasticCovariance(CovarianceEstimator):
    """The sandwich estimator for independent errors with unequal variances (White, 1980).

    HC1 corrects for the degrees of freedom. HC2 divides each squared residual by 1 − leverage, and HC3 by the square
    of that (MacKinnon and White, 1985).
    """

    kind: HeteroscedasticKind

    @property
    def short_label(self) -> str:
        return self.kind

    def compute_meat(
        self, table: Table, equations: EstimatingEquations, classical: Covariance, row_count: float
    ) -> Covariance:
        meat, unit_leverage_directions = table.aggregate(_HeteroscedasticMeatAggregation(equations, self.kind))
        if self.kind == "HC1":
            meat *= row_count / classical.df
        covariance = replace(classical, unscaled=meat, label=f"heteroscedasticity-robust ({self.kind})")
        if not unit_leverage_directions.size:
            return covariance
        row_count_text = format_count(unit_leverage_directions.shape[1], "row")
        note = Note(
            f"The model fits {row_count_text} with leverage 1 exactly, so the robust standard errors that depend on "
            "such a row are undefined."
        )
        return replace(covariance, unidentified_directions=unit_leverage_directions, notes=(note,))


class _HeteroscedasticSums(NamedTuple):
    """The result of `_HeteroscedasticMeatAggregation`.

    Attributes:
        meat: Shape (coordinate_count, coordinate_count).
        unit_leverage_directions: The normalized coordinates of each row with leverage 1, one row per column.
    """

    meat: Floats
    unit_leverage_directions: Floats


@dataclass(frozen=True)
class _HeteroscedasticMeatAggregation(Aggregation[_HeteroscedasticSums]):
    """Sum the outer products of the rows' scores, with the leverage adjustment of `kind`."""

    equations: EstimatingEquations
    kind: HeteroscedasticKind

    @property
    def required_columns(self) -> ColumnRequest:
        return build_fitted_rows_request(self.equations.design_spec)

    def compute_batch(self, batch: Batch) -> _HeteroscedasticSums:
        rows = FittedRows.from_complete_cases(batch, self.equations.design_spec, self.equations.solution)
        psi = self.equations.compute_psi(rows)
        has_unit_leverage = rows.leverage > UNIT_LEVERAGE_THRESHOLD
        if self.kind in ("HC2", "HC3"):
            leverage_complement = np.where(has_unit_leverage, np.inf, 1 - rows.leverage)
            divisor = leverage_complement if self.kind == "HC3" else np.sqrt(leverage_complement)
            psi = psi / divisor
        else:
            # HC0 and HC1 do not divide by 1 − leverage, so only a row whose residual is also zero is affected.
            has_unit_leverage &= np.abs(rows.pearson_residuals) < _ZERO_RESIDUAL_TOLERANCE * self.equations.scale

        weights = psi * psi
        if rows.design_batch.counts is not None:
            weights = weights * rows.design_batch.counts
        meat = compute_weighted_gram(rows.orthonormal_coordinates, weights, batch.use_jit)
        directions = rows.orthonormal_coordinates[:, np.flatnonzero(has_unit_leverage)]
        return _HeteroscedasticSums(meat, directions / np.linalg.norm(directions, axis=0))

    def merge(self, earlier: _HeteroscedasticSums, later: _HeteroscedasticSums) -> _HeteroscedasticSums:
        directions = np.hstack([earlier.unit_leverage_directions, later.unit_leverage_directions])
        return _HeteroscedasticSums(earlier.meat + later.meat, directions)
