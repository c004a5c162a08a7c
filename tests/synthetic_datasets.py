"""Synthetic datasets that the tests of several packages share."""

from datetime import date

import numpy as np
import pandas as pd
import polars as pl

BURN_IN_LENGTH = 50


def generate_factorial_data():
    """Generate 120 rows with unbalanced factors `a` and `b`, correlated covariates `x` and `z`, and a positive `y`."""
    rng = np.random.default_rng(3)
    a = rng.choice([*"pqrs"], 120)
    b = rng.choice(["u", "v"], 120)
    x = rng.uniform(1, 9, 120)
    y = np.exp(0.2 * (a == "q") + 0.1 * x * (b == "v") + rng.normal(size=120) / 4)
    z = x + rng.normal(size=120)
    return pd.DataFrame({"a": a, "b": b, "x": x, "z": z, "y": y})


def simulate_ar1(rng, period_count, coefficient, entity_count=1):
    """Simulate one AR(1) series per entity and concatenate them, shape (entity_count * period_count,)."""
    values = rng.standard_normal((period_count + BURN_IN_LENGTH, entity_count))
    for index in range(1, len(values)):
        values[index] += coefficient * values[index - 1]
    return values[BURN_IN_LENGTH:].T.ravel()


def generate_shop_panel(rng):
    """Generate a balanced panel of 3 shops and 96 month ends, with AR(1) errors in `y`."""
    months = pl.date_range(date(2015, 1, 1), date(2022, 12, 1), "1mo", eager=True).dt.month_end()
    keys = pl.DataFrame({"shop": ["a", "b", "c"]}).join(pl.DataFrame({"month": months}), how="cross")
    x = rng.standard_normal(keys.height)
    y = 20 + x + simulate_ar1(rng, 96, 0.6, entity_count=3)
    return keys.with_columns(x=x, y=y, kind=rng.choice(["p", "q"], keys.height))
