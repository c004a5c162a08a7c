"""Rolling and expanding windows against a separate fit of each window."""

import numpy as np
import polars as pl
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from oracles import assert_close
from synthetic_datasets import generate_shop_panel

import fitline as fl

pytestmark = pytest.mark.filterwarnings("ignore::fitline.FitlineWarning")


@pytest.fixture
def shop_panel(rng):
    return generate_shop_panel(rng)


def generate_ill_conditioned_series(seed, row_count):
    """Generate missing values and a large mean in `x`, a sparse indicator `z`, and an outlier of 1e14 in `y`."""
    rng = np.random.default_rng(seed)
    is_missing = rng.random(row_count) < 0.1
    x = rng.standard_normal(row_count) + 10.0 ** rng.integers(0, 7)
    x[is_missing] = np.nan
    z = (rng.random(row_count) < 0.15).astype(float)
    g = rng.choice(list("abc"), row_count)
    y = rng.uniform(1, 9, row_count)
    y[5] *= 1e14
    weights = rng.uniform(1, 2, row_count)
    return pl.DataFrame({"t": np.arange(row_count) + 1990, "x": x, "z": z, "g": g, "y": y, "w": weights})


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    seed=st.integers(0, 1000),
    window_size=st.sampled_from([None, 3, 7, 16]),
    formula=st.sampled_from(
        ["y ~ x + z", "y ~ x + g", "y ~ x + z - 1", "log(y) ~ x + I(2 * x) + offset(z)", "y ~ t + t^2"]
    ),
)
# Windows with no residual df. The outlier in `y` is the last complete row before the window (seed 7), or is inside
# the window and is fitted by the indicator `z` (seed 363).
@example(seed=7, window_size=3, formula="y ~ x + z")
@example(seed=363, window_size=3, formula="y ~ x + z")
def test_each_window_matches_separate_fit(seed, window_size, formula):
    data = generate_ill_conditioned_series(seed, 40)
    table = fl.rolling(data.reverse(), formula, window_size, order="t", weights="w").reverse()
    for stop in range(window_size or 8, data.height, 3):
        actual = table.row(stop - 1, named=True)
        if not actual["n"]:
            continue
        start = 0 if window_size is None else stop - window_size
        model = fl.fit(data[start:stop], formula, weights="w")
        for term, estimate, standard_error in model.coefficients().select("term", "estimate", "std_error").rows():
            assert_close(actual[f"coef[{term}]"], estimate, rtol=2e-9)
            assert_close(actual[f"se[{term}]"], standard_error, rtol=2e-9)
        assert actual["n"] == model.stats.n
        assert_close(table["forecast"][stop], model.predict(data[stop])[0], rtol=1e-7)
        assert_close(actual["r2"], model.stats.r2, atol=1e-9)


def test_incomplete_windows_of_each_entity_are_nan(shop_panel):
    table = fl.rolling(shop_panel, "y ~ x", 10, order="month", panel="shop", keys=True)
    period_indices = np.tile(np.arange(96), 3)
    np.testing.assert_array_equal(table["coef[x]"].is_nan(), period_indices < 9)
    np.testing.assert_array_equal(table["forecast"].is_nan(), period_indices < 10)


def test_min_rows_enables_incomplete_windows(shop_panel):
    table = fl.rolling(shop_panel, "y ~ x", 10, panel="shop", min_rows=4)
    period_indices = np.tile(np.arange(96), 3)
    np.testing.assert_array_equal(table["coef[x]"].is_nan(), period_indices < 3)


def test_rolling_rejects_terms_learned_from_future_rows(shop_panel):
    with pytest.raises(fl.FitlineError, match="future"):
        fl.rolling(shop_panel, "y ~ spline(x, 3)", 20)


def test_rolling_rejects_duplicate_times_without_panel(shop_panel):
    with pytest.raises(fl.FitlineError, match="panel="):
        fl.rolling(shop_panel, "y ~ x", 20, order="month")
