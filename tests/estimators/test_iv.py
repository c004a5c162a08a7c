"""Two-stage least squares against its closed form."""

import numpy as np
import pytest
from estimator_data import make_panel
from numpy.testing import assert_allclose
from oracles import get_estimates

import fitline as fl

pytestmark = pytest.mark.filterwarnings("ignore::fitline.FitlineWarning")


@pytest.fixture(scope="module")
def panel():
    return make_panel()


@pytest.fixture(scope="module")
def model(panel):
    return fl.fit(panel, "y ~ x | price ~ cost + tax", se="HC0")


def test_fit_matches_closed_form(panel, model):
    X = np.c_[np.ones(panel.height), panel.select("x", "price")]
    Z = np.c_[np.ones(panel.height), panel.select("x", "cost", "tax")]
    y = panel["y"].to_numpy()
    first_stage_coef = np.linalg.lstsq(Z, X)[0]
    pseudoinverse = np.linalg.pinv(Z @ first_stage_coef)
    expected_coef = pseudoinverse @ y
    residuals = y - X @ expected_coef
    assert_allclose(get_estimates(model), expected_coef)
    assert_allclose(model.coefficients()["std_error"], np.linalg.norm(pseudoinverse * residuals, axis=1))


def test_first_stage_f_matches_wald_test(panel, model):
    expected = fl.fit(panel, "price ~ x + cost + tax", se="HC0").wald_test("cost = 0", "tax = 0")
    assert_allclose(model.instruments["statistic"][0], expected.f)


def test_summary_header_reports_weak_instrument(panel):
    first_stage_f = fl.fit(panel, "price ~ x + tax").wald_test("tax = 0").f
    header = fl.fit(panel, "y ~ x | price ~ tax").summary().split("\n\n")[0]
    assert f"instruments for price are weak (first-stage F {first_stage_f:.2g}, below 10)" in " ".join(header.split())
