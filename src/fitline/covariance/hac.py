"""Heteroscedasticity- and autocorrelation-consistent (HAC) covariance, by the Newey-West estimator."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from fitline.arrays import Floats
from fitline.covariance.base import CovarianceEstimator, explain_unidentified_variance
from fitline.covariance.cluster_structure import find_unidentified_directions
from fitline.covariance.matrix import Covariance
from fitline.data.aggregation import Aggregation, ColumnRequest
from fitline.data.batch import Batch
from fitline.data.ordering import prepend_sort_keys, sort_by_key, sum_ties
from fitline.data.table import Table, merge_all
from fitline.design.complete_cases import select_complete_cases
from fitline.design.design import Design, Weighting
from fitline.design.fitted_rows import FittedRows, build_fitted_rows_request
from fitline.errors import DataError, FitlineError, Note, format_count
from fitline.estimators.capabilities import EstimatingEquations
from fitline.validation import validate_integer


@dataclass(frozen=True)
class NeweyWest:
    """Standard errors for autocorrelated errors (those of nearby periods are correlated). Pass it as `se=`.

    Args:
        lags: The largest lag at which errors may be correlated. None means ⌊4(n/100)^(2/9)⌋ for n periods.
        order: The time column. None means the row order.

    Raises:
        FitlineError: `lags` is not a nonnegative integer.

    Example:
        >>> "with 2 lags" in fl.fit(houses, "price ~ area", se=fl.NeweyWest(2, order="id")).summary()
        True
    """

    lags: int | None = None
    order: str | None = None

    def __post_init__(self) -> None:
        if self.lags is not None:
            validate_integer("lags", self.lags, 0)


@dataclass(frozen=True)
class HacCovariance(CovarianceEstimator):
    """The sandwich estimator with Bartlett weights on the autocovariances of the scores (Newey and West, 1987).

    The scores of rows in the same period are summed first (Driscoll and Kraay, 1998).
    """

    options: NeweyWest

    @property
    def order_column(self) -> str | None:
        return self.options.order

    @property
    def allows_for_dependence(self) -> bool:
        return True

    def get_options_for_order(self, order: str) -> NeweyWest:
        return replace(self.options, order=self.options.order or order)

    def validate_weighting(self, weighting: Weighting) -> None:
        if weighting.count_column:
            raise FitlineError(
                "Newey-West standard errors need the time of each observation, so they cannot be used with `counts`. "
                "Repeat the rows instead."
            )

    def compute_meat(
        self, table: Table, equations: EstimatingEquations, classical: Covariance, row_count: float
    ) -> Covariance:
        order = self.options.order
        period_count = row_count if order is None else _count_periods(table, equations.design_spec.design, order)
        max_lag = self._resolve_max_lag(period_count)
        meat = _accumulate_hac_meat(table, equations, order, max_lag)
        covariance = replace(classical, unscaled=meat, label=f"Newey-West, with {format_count(max_lag, 'lag')}")
        if order is None or period_count == row_count:
            return covariance

        directions = find_unidentified_directions(table, equations, order, meat)
        covariance = replace(covariance, df=period_count - 1.0, unidentified_directions=directions)
        note = Note(
            f"Rows with the same value of `{order}` form one period ({period_count:,} periods in total), "
            "as in Driscoll-Kraay standard errors."
        )
        return replace(covariance, notes=(note, *explain_unidentified_variance(covariance, [order])))

    def _resolve_max_lag(self, period_count: float) -> int:
        """Return the validated `lags`, which defaults to the rule of Newey and West (1994)."""
        lags = self.options.lags
        max_lag = int(4 * (period_count / 100) ** (2 / 9)) if lags is None else int(lags)
        if max_lag >= period_count:
            order = self.options.order
            counted = "rows" if order is None else f"distinct values in time column `{order}`"
            raise DataError(
                f"`lags` must be less than the number of {counted} ({period_count:,.0f}); got lags={max_lag}."
            )
        return max_lag


@dataclass(frozen=True)
class _HacChunk:
    """The meat matrix of a range of consecutive periods, with the scores that are needed to merge it with another.

    Attributes:
        meat: Shape (coordinate_count, coordinate_count).
        first_scores, last_scores: The scores of up to `max_lag` periods at each end, one period per column.
    """

    max_lag: int
    meat: Floats
    first_scores: Floats
    last_scores: Floats

    @staticmethod
    def from_scores(scores: Floats, max_lag: int) -> "_HacChunk":
        """Create the chunk of scores in time order, shape (coordinate_count, period_count)."""
        meat = _compute_hac_meat(scores, max_lag)
        return _HacChunk(max_lag, meat, scores[:, :max_lag].copy(), _copy_last_periods(scores, max_lag))

    def merge(self, later: "_HacChunk") -> "_HacChunk":
        """Append the next chunk, adding the products of the pairs of periods that span the boundary."""
        max_lag = self.max_lag
        boundary_meat = _compute_hac_meat(np.hstack([self.last_scores, later.first_scores]), max_lag)
        earlier_side_meat = _compute_hac_meat(self.last_scores, max_lag)
        later_side_meat = _compute_hac_meat(later.first_scores, max_lag)
        cross_products = boundary_meat - earlier_side_meat - later_side_meat
        first_scores = np.hstack([self.first_scores, later.first_scores])[:, :max_lag]
        last_scores = _copy_last_periods(np.hstack([self.last_scores, later.last_scores]), max_lag)
        return _HacChunk(max_lag, self.meat + later.meat + cross_products, first_scores, last_scores)


def _copy_last_periods(scores: Floats, period_count: int) -> Floats:
    return scores[:, max(0, scores.shape[1] - period_count) :].copy()


def _compute_hac_meat(scores: Floats, max_lag: int) -> Floats:
    """Compute the Newey-West meat matrix with Bartlett weights 1 − lag / (max_lag + 1).

    Args:
        scores: Score vectors in time order, shape (coordinate_count, period_count).
    """
    # Two periods that are `lag` apart occur together in `window_size - lag` windows.
    window_size = max_lag + 1
    cumulative_scores = np.cumsum(np.pad(scores, ((0, 0), (window_size, max_lag))), axis=1)
    window_sums = cumulative_scores[:, window_size:] - cumulative_scores[:, :-window_size]
    meat: Floats = window_sums @ window_sums.T / window_size
    return meat


def _compute_scores(equations: EstimatingEquations, order: str | None, batch: Batch) -> Floats:
    """Compute the scores, shape (coordinate_count, row_count), below the sort keys of `order` if it is given."""
    rows = FittedRows.from_complete_cases(batch, equations.design_spec, equations.solution)
    scores = rows.orthonormal_coordinates * equations.compute_psi(rows)
    return scores if order is None else prepend_sort_keys(rows.batch.get_sort_keys(order), scores)


@dataclass(frozen=True)
class _RowOrderHacAggregation(Aggregation[_HacChunk]):
    """Compute the Newey-West meat matrix with the row order as the time order."""

    equations: EstimatingEquations
    max_lag: int

    @property
    def required_columns(self) -> ColumnRequest:
        return build_fitted_rows_request(self.equations.design_spec)

    def compute_batch(self, batch: Batch) -> _HacChunk:
        return _HacChunk.from_scores(_compute_scores(self.equations, None, batch), self.max_lag)

    def merge(self, earlier: _HacChunk, later: _HacChunk) -> _HacChunk:
        return earlier.merge(later)


def _accumulate_hac_meat(table: Table, equations: EstimatingEquations, order: str | None, max_lag: int) -> Floats:
    """Compute the meat matrix of all rows, sorted by the time column `order` if it is given."""
    if order is None:
        merged_chunk = table.try_aggregate(_RowOrderHacAggregation(equations, max_lag))
    else:
        keyed_scores = table.map_batches(
            build_fitted_rows_request(equations.design_spec), partial(_compute_scores, equations, order)
        )
        period_scores = (sum_ties(sorted_run)[0] for sorted_run in sort_by_key(keyed_scores))
        merged_chunk = merge_all((_HacChunk.from_scores(scores, max_lag) for scores in period_scores), _HacChunk.merge)
    assert merged_chunk is not None
    return merged_chunk.meat


def _count_periods(table: Table, design: Design, order: str) -> int:
    """Count the distinct values of the time column `order` in the complete rows."""

    def get_time_keys(batch: Batch) -> Floats:
        complete_batch = select_complete_cases(design, design.prepare_batch(batch))[0]
        return prepend_sort_keys(complete_batch.get_sort_keys(order), [])

    sorted_runs = sort_by_key(table.map_batches(design.build_column_request(), get_time_keys))
    return sum(len(sum_ties(sorted_run)[1]) for sorted_run in sorted_runs)
