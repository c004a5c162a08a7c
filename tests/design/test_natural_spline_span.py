"""The column space of `spline` against Patsy's natural cubic regression splines."""

import numpy as np
import statsmodels.formula.api as smf
from oracles import assert_close

import fitline as fl


def test_spline_spans_natural_cubic_splines_with_quantile_knots(frame):
    knots = np.quantile(frame["a"], [0.25, 0.5, 0.75]).tolist()
    expected = smf.ols(f"y ~ cr(a, knots={knots}) - 1", frame.to_pandas()).fit().fittedvalues
    assert_close(fl.fit(frame, "y ~ spline(a, 4)").predict(frame), expected)
