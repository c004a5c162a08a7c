"""Seeded synthetic data for the tests of robust losses, fixed effects and instruments."""

import numpy as np
import polars as pl

HEAVY_TAILED_SLOPES = [1, -2, 0.5]


def make_heavy_tailed_data(row_count, seed=0):
    """Return three features, and a target with heteroscedastic Student's t errors with 2 degrees of freedom."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, 3))
    errors = rng.standard_t(2, row_count) * (1 + np.abs(X[:, 0]))
    return X, X @ HEAVY_TAILED_SLOPES + errors


def make_panel():
    """Return 240 rows of 12 firms, nested in 3 sectors, in 6 years.

    `price` is endogenous. `cost` is a strong instrument for it, and `tax` is an irrelevant one.
    """
    rng = np.random.default_rng(2)
    row_count = 240
    firm = rng.integers(0, 12, row_count)
    year = rng.integers(0, 6, row_count)
    cost = rng.normal(size=row_count)
    confounder = rng.normal(size=row_count)
    x = rng.normal(size=row_count) + firm / 5
    price = cost + confounder + year / 3
    return pl.DataFrame(
        {
            "firm": [f"firm {index}" for index in firm],
            "year": year,
            "sector": firm // 4,
            "kind": rng.choice(["a", "b", "c"], row_count),
            "x": x,
            "price": price,
            "cost": cost,
            "tax": rng.normal(size=row_count),
            "w": rng.integers(1, 4, row_count),
            "y": x - price + confounder + np.sin(firm) + rng.normal(size=row_count),
        }
    )
