"""Natural cubic splines in the cardinal basis: basis function i is 1 at knot i and 0 at the other knots.

Basis functions 1 and up span the same curves as R's `ns`. A coefficient is the value of the curve at its knot minus
the value at the first knot.
"""

from functools import lru_cache

import numpy as np

from fitline.arrays import Floats


@lru_cache(maxsize=4096)
def compute_spline_segments(knots: tuple[float, ...], basis_index: int) -> tuple[Floats, Floats]:
    """Express a basis function as one polynomial for the interval before each knot and one after the last knot.

    Returns:
        The origin of each polynomial, shape (knot_count + 1,), and its coefficients in powers of the distance from that
        origin, lowest degree first, shape (knot_count + 1, 4).
    """
    positions = np.array(knots)
    knot_values = np.eye(len(knots))[basis_index]
    widths = np.diff(positions)
    secant_slopes = np.diff(knot_values) / widths
    second_derivatives = _solve_second_derivatives(widths, secant_slopes)
    first_derivatives = secant_slopes - widths * (2 * second_derivatives[:-1] + second_derivatives[1:]) / 6
    cubic_coefficients = np.diff(second_derivatives) / (6 * widths)
    interior = np.column_stack([knot_values[:-1], first_derivatives, second_derivatives[:-1] / 2, cubic_coefficients])

    final_slope = secant_slopes[-1] + widths[-1] * second_derivatives[-2] / 6
    left_tail = [knot_values[0], first_derivatives[0], 0, 0]
    right_tail = [knot_values[-1], final_slope, 0, 0]
    return np.r_[positions[0], positions], np.vstack([left_tail, interior, right_tail])


def _solve_second_derivatives(widths: Floats, secant_slopes: Floats) -> Floats:
    """Solve the tridiagonal continuity equations for the second derivative at each knot, zero at the boundary knots.

    Both arguments have one entry per interval between knots, shape (knot_count - 1,).
    """
    interior_count = len(widths) - 1
    superdiagonal = np.diag(widths[1:-1], 1)[:interior_count, :interior_count]
    system = np.diag(2 * (widths[:-1] + widths[1:])) + superdiagonal + superdiagonal.T
    second_derivatives = np.zeros(len(widths) + 1)
    second_derivatives[1:-1] = np.linalg.solve(system, 6 * np.diff(secant_slopes))
    return second_derivatives


def evaluate_spline_basis(values: Floats, knots: tuple[float, ...], basis_index: int) -> Floats:
    """Evaluate one basis function at `values`, shape (row_count,). It is linear beyond the boundary knots."""
    origins, coefficients = compute_spline_segments(knots, basis_index)
    # Counting the knots at or below each value is branchless, and therefore faster than a binary search.
    knot_counts = np.zeros(len(values), dtype=np.uint8)
    for knot in knots:
        knot_counts += (values >= knot).view(np.uint8)
    segment_indices = knot_counts.astype(np.intp)
    offsets = values - origins.take(segment_indices, mode="clip")
    result = coefficients[:, 3].take(segment_indices, mode="clip")
    for degree in (2, 1, 0):
        result *= offsets
        result += coefficients[:, degree].take(segment_indices, mode="clip")
    return result
