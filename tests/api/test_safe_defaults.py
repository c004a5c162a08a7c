"""Regression tests of default behavior that spans several packages."""

import tracemalloc

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

import fitline as fl

pytestmark = pytest.mark.filterwarnings("ignore::fitline.FitlineWarning")

FIT_FUNCTIONS = {
    "selection": lambda data: fl.select(data, "y ~ x + z"),
    "gradient descent": lambda data: fl.fit(data, "y ~ x", solver=fl.GradientDescent()),
}


@pytest.fixture
def rng():
    return np.random.default_rng(5)


@pytest.mark.parametrize("method", FIT_FUNCTIONS)
@pytest.mark.parametrize("scaled_column", ["x", "y"])
def test_extreme_scale_gives_finite_predictions_or_rescaling_error(rng, scaled_column, method):
    data = {"x": rng.normal(size=50), "z": rng.normal(size=50), "y": rng.normal(size=50)}
    data[scaled_column] *= 1e200
    try:
        predictions = FIT_FUNCTIONS[method](data).predict(data)
    except fl.DataError as error:
        assert "other units" in str(error)
    else:
        assert np.isfinite(predictions).all()


def test_clustered_and_grouped_fits_with_many_levels_use_bounded_memory(rng):
    row_count = 20_000
    data = {
        "f": rng.integers(0, 200, row_count).astype(str),
        "g": rng.integers(0, 50, row_count),
        "y": rng.normal(size=row_count),
    }
    tracemalloc.start()
    try:
        fl.fit(data, "y ~ f", se=fl.Cluster("g"))
        fl.fit_by(data, "y ~ f", "g")
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 250e6


def test_holdout_verdict_distinguishes_nonlinear_trend_from_overfitting(rng):
    periods = np.arange(150.0)
    target = np.exp(periods / 50) + rng.normal(size=150) / 5
    train, test = fl.split({"t": periods, "y": target}, order="t")
    model = fl.fit(train, "y ~ t")
    verdict = model.holdout(train, test).verdict
    rmse_ratio = model.evaluate(test).rmse / model.stats.rmse
    assert f"{rmse_ratio:.2g} times the training RMSE" in verdict
    assert "mostly too low" in verdict
    assert "not overfitting" in verdict


def test_report_does_not_overwrite_its_input(tmp_path):
    path = tmp_path / "table.csv"
    content = "x,y\n1,1\n2,3\n3,2\n4,5\n"
    path.write_text(content)
    model = fl.fit(path, "y ~ x")
    with pytest.raises(fl.FitlineError):
        model.report(path, path)
    assert path.read_text() == content


def test_intervals_have_nominal_coverage_per_quintile_with_skewed_heteroscedastic_errors(rng):
    x = rng.uniform(1, 10, 25_000)
    errors = x * (rng.exponential(size=len(x)) - 1)
    data = pl.DataFrame({"x": x, "y": 5 * x + errors})
    test_rows = data[5000:].sort("x")
    intervals = fl.fit(data[:5000], "y ~ x", se="HC3").intervals(test_rows)
    is_covered = test_rows["y"].is_between(intervals["pi_low"], intervals["pi_high"]).to_numpy()
    coverage_by_quintile = is_covered.reshape(5, -1).mean(axis=1)
    assert_allclose(coverage_by_quintile, 0.95, atol=0.02)
