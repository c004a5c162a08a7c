"""Mergeable sums over consecutive residuals, for the tests of autocorrelation."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fitline.arrays import Floats

# Common periods: of quarters, weekdays, months, hours, half hours, weeks, hours of the week, and days.
SEASONAL_LAGS = (2, 3, 4, 5, 6, 7, 12, 24, 48, 52, 168, 365)


class SerialRows(NamedTuple):
    """Consecutive rows or periods, along the last axis of every array.

    Attributes:
        scores: The residuals, or for a robust or quantile fit the derivative of its loss.
        coordinates: The weighted orthonormal coordinates, shape (coordinate_count, row_count). They may be omitted.
        level_codes: The level of each fixed effect, shape (factor_count, row_count). They may be omitted.
        level_loadings: The square root of each row's share of its level's weight, of the same shape.
    """

    scores: Floats
    target: Floats
    coordinates: Floats
    level_codes: Floats
    level_loadings: Floats

    def take(self, rows: slice) -> "SerialRows":
        """Copy a range of the rows."""
        return SerialRows(*(values[..., rows].copy() for values in self))

    def append(self, later: "SerialRows") -> "SerialRows":
        """Concatenate with the rows that follow."""
        return SerialRows(*(np.concatenate(pair, axis=-1) for pair in zip(self, later, strict=True)))


class PairSums(NamedTuple):
    """Sums over pairs of adjacent rows.

    Attributes:
        hat_sum: Of the hat matrix entries. Fitting lowers the expected `product_sum` by this many error variances.
        lagged_projection: Of each row's coordinates times the previous score, shape (coordinate_count,).
    """

    squared_difference_sum: float
    product_sum: float
    target_increase_count: int
    target_decrease_count: int
    hat_sum: float
    lagged_projection: Floats

    @staticmethod
    def from_rows(rows: SerialRows) -> "PairSums":
        """Sum over the adjacent pairs of `rows`."""
        score_differences = np.diff(rows.scores)
        target_differences = np.diff(rows.target)
        is_same_level = np.diff(rows.level_codes) == 0
        level_products = rows.level_loadings[:, 1:] * rows.level_loadings[:, :-1]
        coordinate_product_sum = np.einsum("ij,ij->", rows.coordinates[:, 1:], rows.coordinates[:, :-1])
        return PairSums(
            squared_difference_sum=float(score_differences @ score_differences),
            product_sum=float(rows.scores[1:] @ rows.scores[:-1]),
            target_increase_count=int((target_differences > 0).sum()),
            target_decrease_count=int((target_differences < 0).sum()),
            hat_sum=float(coordinate_product_sum + level_products[is_same_level].sum()),
            lagged_projection=rows.coordinates[:, 1:] @ rows.scores[:-1],
        )

    def add(self, *others: "PairSums") -> "PairSums":
        """Add the sums of other pairs."""
        return PairSums._make(sum(values) for values in zip(self, *others, strict=True))


@dataclass(frozen=True)
class SerialSums:
    """The sums over a range of consecutive rows or periods, and the rows at its ends, which a merge needs.

    Attributes:
        seasonal_sums: The sum of the products of scores that are each of `SEASONAL_LAGS` apart.
    """

    period_count: int
    square_sum: float
    pairs: PairSums
    seasonal_sums: Floats
    head: SerialRows
    tail: SerialRows

    @staticmethod
    def from_rows(rows: SerialRows) -> "SerialSums | None":
        """Compute the sums. Return None if there are no rows."""
        if not len(rows.scores):
            return None
        return SerialSums(
            period_count=len(rows.scores),
            square_sum=float(rows.scores @ rows.scores),
            pairs=PairSums.from_rows(rows),
            seasonal_sums=_sum_seasonal_products(rows.scores),
            head=rows.take(slice(SEASONAL_LAGS[-1])),
            tail=rows.take(slice(-SEASONAL_LAGS[-1], None)),
        )

    def merge(self, later: "SerialSums") -> "SerialSums":
        """Merge with the sums of the rows that follow."""
        boundary_pair = self.tail.take(slice(-1, None)).append(later.head.take(slice(1)))
        boundary_sums = _sum_seasonal_products(np.r_[self.tail.scores, later.head.scores])
        boundary_sums -= _sum_seasonal_products(self.tail.scores) + _sum_seasonal_products(later.head.scores)
        return SerialSums(
            period_count=self.period_count + later.period_count,
            square_sum=self.square_sum + later.square_sum,
            pairs=self.pairs.add(later.pairs, PairSums.from_rows(boundary_pair)),
            seasonal_sums=self.seasonal_sums + later.seasonal_sums + boundary_sums,
            head=self.head.append(later.head).take(slice(SEASONAL_LAGS[-1])),
            tail=self.tail.append(later.tail).take(slice(-SEASONAL_LAGS[-1], None)),
        )


def _sum_seasonal_products(scores: Floats) -> Floats:
    return np.array([scores[lag:] @ scores[:-lag] for lag in SEASONAL_LAGS])
