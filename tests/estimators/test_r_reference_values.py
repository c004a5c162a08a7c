"""Huber, MM and quantile fits against values from R 4.5.3 with MASS 7.3-66, robustbase 0.99-7 and quantreg 6.1.

The values are `coef(fit)`, `summary(fit)$coefficients[, 2]` (with `se = "nid"` for rq), and `fit$s` for rlm or
`fit$scale` for lmrob, to 12 significant digits. The comment on each case gives its call, which follows this setup:

    library(MASS); library(robustbase); library(quantreg)
    i <- 1:80
    d <- data.frame(a = 2 * sin(i) + 8 * (i %% 40 == 0), b = cos(i^2), w = 1 + i %% 4 / 2)
    d$y <- 1 + 2 * d$a - 3 * d$b + tan(1.3 * sin(i^3)) - 25 * (i %% 10 == 0)
    control <- lmrob.control(refine.tol = 1e-13, rel.tol = 1e-13, scale.tol = 1e-14, k.max = 5000, max.it = 5000)
    set.seed(0)  # before each call of lmrob
"""

from typing import NamedTuple

import numpy as np
import pytest
from oracles import assert_close, get_estimates

import fitline as fl

RELATIVE_TOLERANCE = 1e-6


class ReferenceFit(NamedTuple):
    options: dict
    estimates: list
    standard_errors: list
    scale: float | None = None


REFERENCE_FITS = {
    # rlm(y ~ a + b, d, acc = 1e-14, maxit = 1000)
    "huber": ReferenceFit(
        options={"loss": "huber"},
        estimates=[1.09111155538, 1.74094243597, -3.50803331591],
        standard_errors=[0.283997794167, 0.149530596646, 0.407374444301],
        scale=1.99518331851,
    ),
    # rlm(y ~ a + b, d, k = 2, acc = 1e-14, maxit = 1000)
    "huber_threshold_2": ReferenceFit(
        options={"loss": fl.Huber(2.0)},
        estimates=[0.9399511118, 1.60715225248, -3.49068731913],
        standard_errors=[0.293143099036, 0.154345785079, 0.420492727489],
        scale=2.15505154795,
    ),
    # rlm(y ~ a + b, d, weights = w, acc = 1e-14, maxit = 1000)
    "weighted_huber": ReferenceFit(
        options={"loss": "huber", "weights": "w"},
        estimates=[1.0693376725, 1.88449832982, -3.58016475087],
        standard_errors=[0.273049608242, 0.159610097943, 0.389792520695],
        scale=2.78366767593,
    ),
    # lmrob(y ~ a + b, d, control = control)
    "mm": ReferenceFit(
        options={"loss": "mm"},
        estimates=[1.4259645366, 2.03544253287, -3.47661551815],
        standard_errors=[0.216701376176, 0.124731708455, 0.31590403485],
        scale=2.13092490962,
    ),
    # lmrob(y ~ a + b, d, weights = w, control = control)
    "weighted_mm": ReferenceFit(
        options={"loss": "mm", "weights": "w"},
        estimates=[1.37710387656, 2.0949196639, -3.54042652672],
        standard_errors=[0.225134137676, 0.137661955112, 0.341548404871],
        scale=2.76932279723,
    ),
    # rq(y ~ a + b, 0.25, d)
    "quantile_0.25": ReferenceFit(
        options={"loss": fl.Quantile(0.25)},
        estimates=[-0.719093921065, 1.30239332574, -3.6559773666],
        standard_errors=[2.20363106502, 1.27204257652, 2.5355183405],
    ),
    # rq(y ~ a + b, 0.5, d)
    "median": ReferenceFit(
        options={"loss": "absolute"},
        estimates=[1.30535510536, 1.82090707145, -3.27239831832],
        standard_errors=[0.38817083463, 0.258759039541, 0.511655625742],
    ),
    # rq(y ~ a + b, 0.9, d)
    "quantile_0.9": ReferenceFit(
        options={"loss": fl.Quantile(0.9)},
        estimates=[3.51748673473, 2.23471878617, -3.56198863943],
        standard_errors=[0.31926168401, 0.244330196679, 0.426386029273],
    ),
    # rq(y ~ a + b, 0.5, d, weights = w)
    "weighted_median": ReferenceFit(
        options={"loss": "absolute", "weights": "w"},
        estimates=[1.24984734192, 1.86863788555, -3.425116654],
        standard_errors=[0.363495307523, 0.209148449822, 0.515060804617],
    ),
}


def make_data():
    """Return 80 rows with 8 outliers in `y`, 2 of which have high leverage."""
    i = np.arange(1, 81)
    a = 2 * np.sin(i) + np.where(i % 40 == 0, 8, 0)
    b = np.cos(i**2)
    y = 1 + 2 * a - 3 * b + np.tan(1.3 * np.sin(i**3)) - np.where(i % 10 == 0, 25, 0)
    return {"a": a, "b": b, "w": 1 + i % 4 / 2, "y": y}


@pytest.fixture(scope="module")
def models():
    return {name: fl.fit(make_data(), "y ~ a + b", **fit.options) for name, fit in REFERENCE_FITS.items()}


@pytest.mark.parametrize("name", REFERENCE_FITS)
def test_estimates_match_r(models, name):
    assert_close(get_estimates(models[name]), REFERENCE_FITS[name].estimates, RELATIVE_TOLERANCE)


@pytest.mark.parametrize("name", REFERENCE_FITS)
def test_standard_errors_match_r(models, name):
    assert_close(models[name].coefficients()["std_error"], REFERENCE_FITS[name].standard_errors, RELATIVE_TOLERANCE)


@pytest.mark.parametrize("name", [name for name, fit in REFERENCE_FITS.items() if fit.scale is not None])
def test_robust_scale_matches_r(models, name):
    assert_close(models[name].stats.sigma, REFERENCE_FITS[name].scale, RELATIVE_TOLERANCE)
