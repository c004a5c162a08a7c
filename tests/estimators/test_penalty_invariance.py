"""A penalized fit depends neither on the reference level nor, in a time-ordered fold, on later rows."""

import numpy as np
import pytest

import fitline as fl


@pytest.mark.parametrize("penalty", [fl.Ridge(0.3), fl.Lasso(0.05), fl.Ridge()])
@pytest.mark.parametrize("terms", ["{g} + x", "{g} * x", "{g} * h"])
def test_predictions_ignore_reference_level(penalty, terms):
    rng = np.random.default_rng(0)
    codes = rng.integers(0, 4, 200)
    data = {"g": np.array(list("abcd"))[codes], "h": rng.choice(["u", "v"], 200), "x": rng.normal(size=200)}
    data["y"] = codes * (1 + data["x"]) + rng.normal(size=200)
    formulas = ["y ~ " + terms.format(g=f'C(g, ref="{level}")') for level in "ad"]
    np.testing.assert_allclose(*(fl.fit(data, text, penalty=penalty).predict(data) for text in formulas), atol=1e-5)


def test_ordered_tuning_learns_knots_from_history(monkeypatch):
    from fitline.fitting import pipeline

    history_sizes = []
    learn_knots = pipeline.learn_knots

    def record_history(design, table):
        history_sizes.append(table.count())
        return learn_knots(design, table)

    monkeypatch.setattr(pipeline, "learn_knots", record_history)
    t = np.arange(120.0)
    fl.fit({"t": t, "y": np.sin(t / 20)}, "y ~ spline(t, 4)", penalty=fl.Ridge(folds=3), order="t")
    assert history_sizes == [30, 60, 90]
