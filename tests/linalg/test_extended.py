"""Extended-precision arithmetic agrees with rational arithmetic."""

from fractions import Fraction

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fitline.linalg import extended

MODERATE_FLOATS = st.floats(-1e100, 1e100)


def sum_exactly(values):
    return sum(map(Fraction, np.ravel(values).tolist()))


@given(MODERATE_FLOATS, MODERATE_FLOATS)
def test_two_sum_is_exact(left, right):
    assert sum_exactly(extended.two_sum(np.array([left]), np.array([right]))) == Fraction(left) + Fraction(right)


def test_sum_terms_preserves_small_term_under_cancellation():
    terms = [np.array([1e20]), np.array([1e-10]), np.array([-1e20])]
    assert sum_exactly(extended.sum_terms(terms)) == Fraction(1e-10)


def test_matrix_product_has_thirty_digits(rng):
    left = rng.normal(size=(1, 3, 200))
    right = rng.normal(size=(1, 2, 200))
    actual = extended.multiply_transposed(left, right)
    for row, column in np.ndindex(3, 2):
        expected = sum(Fraction(a) * Fraction(b) for a, b in zip(left[0, row], right[0, column], strict=True))
        assert abs(sum_exactly(actual[:, row, column]) - expected) < 1e-30
