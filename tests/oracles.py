"""Expected values that are computed without fitline, and assertions on them."""

from fractions import Fraction

import numpy as np


def get_estimates(model):
    return np.array(list(model.coef.values()))


def assert_close(actual, expected, rtol=1e-9, atol=0.0):
    np.testing.assert_allclose(np.asarray(actual, dtype=float), np.asarray(expected, dtype=float), rtol=rtol, atol=atol)


def solve_exact_least_squares(X, y):
    """Return the intercept and slopes without rounding, by Gauss-Jordan elimination on the normal equations."""
    rows = np.array([[Fraction(1), *map(Fraction, x), Fraction(target)] for x, target in zip(X, y, strict=True)])
    system = rows[:, :-1].T @ rows
    for index in range(len(system)):
        pivot_row = system[index] / system[index, index]
        system -= np.outer(system[:, index], pivot_row)
        system[index] = pivot_row
    return system[:, -1].astype(float)
