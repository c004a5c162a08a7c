"""Imputation of missing feature values."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

import fitline as fl


@pytest.fixture
def incomplete_frame(rng):
    """6,000 rows in which `y` depends only on `a`, 30% of `a` is missing, and `proxy` is `a` plus noise."""
    feature, target_noise, proxy_noise = rng.standard_normal((3, 6000))
    is_missing = rng.random(6000) < 0.3
    return pl.DataFrame(
        {"a": np.where(is_missing, np.nan, feature), "proxy": feature + proxy_noise, "y": 3 * feature + target_noise}
    )


def test_imputation_creates_no_spurious_effect(incomplete_frame):
    model = fl.fit(incomplete_frame[:3000], "y")
    t_statistic = model.coefficients().filter(term="proxy")["statistic"].item()
    assert abs(t_statistic) < 3


def test_prediction_intervals_for_imputed_rows_have_nominal_coverage(incomplete_frame):
    model = fl.fit(incomplete_frame[:3000], "y")
    test_rows = incomplete_frame[3000:].filter(pl.col("a").is_nan())
    intervals = model.intervals(test_rows)
    coverage = test_rows["y"].is_between(intervals["pi_low"], intervals["pi_high"]).mean()
    assert 0.92 < coverage < 0.995


@pytest.mark.filterwarnings("ignore::fitline.FitlineWarning")
def test_na_label_and_null_have_equal_predictions():
    rng = np.random.default_rng(5)
    alley = rng.choice(["NA", "paved", "gravel"], 300)
    target = np.where(alley == "NA", 3, 0) + rng.normal(size=300)
    model = fl.fit({"alley": alley, "y": target}, "y")
    assert_allclose(model.predict({"alley": ["NA", None]}), target[alley == "NA"].mean())


@pytest.mark.filterwarnings("ignore::fitline.FitlineWarning")
def test_imputation_with_frequency_counts_matches_repeated_rows():
    data = pl.DataFrame(
        {"x": [None, None, 1, 2, 3, 4, 5, 6], "y": [9, 10, 1, 2.2, 2.9, 4.1, 5, 6], "n": [3, 3, 2, 1, 1, 1, 1, 1]},
        strict=False,
    )
    repeated_data = data[np.repeat(np.arange(8), data["n"])]
    actual = fl.fit(data, "y ~ x", missing="fill", counts="n")
    expected = fl.fit(repeated_data, "y ~ x", missing="fill")
    assert actual.coef == pytest.approx(expected.coef)
