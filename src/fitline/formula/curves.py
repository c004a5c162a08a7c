"""Natural cubic spline terms: knot placement, and evaluation of basis functions in NumPy and SQL.

A spline node's `values` are (size,) after parsing, (size, *knots) after knot placement, and
(size, basis_index, *knots) for one design matrix column. `basis_index` starts at 1.

`is_zero_outside` selects curve() instead of spline(). curve() omits the last basis function, so it is zero at and
beyond both boundary knots.
"""

from dataclasses import dataclass, replace

import numpy as np

from fitline.arrays import Floats
from fitline.errors import DataError
from fitline.formula.expression import Node
from fitline.formula.sql import build_case, build_polynomial, format_float_literal
from fitline.linalg.splines import compute_spline_segments, evaluate_spline_basis


@dataclass(frozen=True)
class EmpiricalDistribution:
    """The distribution of an expression over the training rows.

    Attributes:
        minimum: Exact minimum over all rows, including rows outside the sample.
        maximum: Exact maximum over all rows.
        values: Sampled values, shape (sample_size,).
        counts: Frequency weight of each sampled value, shape (sample_size,).
    """

    minimum: float
    maximum: float
    values: Floats
    counts: Floats

    @property
    def mean(self) -> float:
        """The frequency-weighted sample mean."""
        return float(np.average(self.values, weights=self.counts))

    def compute_quantiles(self, interval_count: int) -> Floats:
        """Compute the frequency-weighted quantiles at probabilities k / interval_count, by R's default method.

        Returns:
            The quantiles for k = 1, ..., interval_count - 1, shape (interval_count - 1,).
        """
        sort_order = np.argsort(self.values)
        sorted_values = self.values[sort_order]
        cumulative_counts = np.cumsum(self.counts[sort_order])
        # Dividing last keeps integer ranks exact.
        ranks = np.arange(1, interval_count) * (cumulative_counts[-1] - 1) / interval_count
        lower_values = sorted_values[np.searchsorted(cumulative_counts, np.floor(ranks), side="right")]
        upper_values = sorted_values[np.searchsorted(cumulative_counts, np.ceil(ranks), side="right")]
        quantiles: Floats = lower_values + (ranks % 1) * (upper_values - lower_values)
        return quantiles


def compute_knots(size: int, distribution: EmpiricalDistribution, term_label: str) -> tuple[float, ...]:
    """Return size + 1 knots: the minimum, equally spaced quantiles and the maximum, as R's `ns` does.

    If ties produce duplicate knots, the quantiles of the distinct values are used instead.
    """
    knots = [distribution.minimum, *distribution.compute_quantiles(size), distribution.maximum]
    if len(set(knots)) < len(knots):
        distinct_values = np.unique(np.r_[distribution.minimum, distribution.values, distribution.maximum])
        if len(distinct_values) < len(knots):
            raise DataError(
                f"{term_label} requires at least {len(knots)} distinct values; got {len(distinct_values)}. "
                "Use a smaller size, or make the column categorical with C()."
            )
        deduplicated = replace(distribution, values=distinct_values, counts=np.ones(len(distinct_values)))
        knots[1:-1] = deduplicated.compute_quantiles(size)
    return tuple(map(float, knots))


def expand_spline_basis(node: Node, is_zero_outside: bool) -> list[Node]:
    """Return one node for each basis function of a spline node."""
    size, *knots = node.values
    basis_count = int(size) - 1 if is_zero_outside else int(size)
    return [node._replace(values=(size, basis_index, *knots)) for basis_index in range(1, basis_count + 1)]


def evaluate_basis_function(node: Node, argument_values: Floats, is_zero_outside: bool) -> Floats:
    """Evaluate one spline basis function. `argument_values` and the result have shape (row_count,)."""
    _, basis_index, *knots = node.values
    if is_zero_outside:
        argument_values = argument_values.clip(knots[0], knots[-1])
    return evaluate_spline_basis(argument_values, tuple(knots), int(basis_index))


def render_basis_function(node: Node, argument_sql: str, is_zero_outside: bool) -> str:
    """Render one spline basis function as a SQL CASE expression with one cubic polynomial per knot interval."""
    _, basis_index, *knots = node.values
    origins, coefficient_rows = compute_spline_segments(tuple(knots), int(basis_index))
    polynomials = [
        build_polynomial(f"({argument_sql} - {format_float_literal(origin)})", coefficients)
        for origin, coefficients in zip(origins, coefficient_rows, strict=True)
    ]
    if is_zero_outside:
        zero_unless_null = f"0e0 * {argument_sql}"
        polynomials[0] = zero_unless_null
        polynomials[-1] = zero_unless_null
    branches = {
        f"{argument_sql} < {format_float_literal(knot)}": polynomial
        for knot, polynomial in zip(knots, polynomials, strict=False)
    }
    return build_case("", branches, polynomials[-1])
