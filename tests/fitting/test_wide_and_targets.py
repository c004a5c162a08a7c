"""Wide matrices, several targets, merged models and appended predictions."""

import dask.dataframe as dd
import numpy as np
import polars as pl
import pytest
import scipy.sparse
from oracles import assert_close, get_estimates
from sklearn import linear_model

import fitline as fl


@pytest.fixture(scope="module")
def houses():
    return fl.read(fl.example("houses"))


@pytest.mark.parametrize("row_count", [200, 3000])
@pytest.mark.parametrize("l1_ratio", [0.0, 0.5, 1.0])
def test_sparse_fit_matches_scikit_learn_and_survives_saving(row_count, l1_ratio, tmp_path):
    X = scipy.sparse.random_array((row_count, 1200), density=0.02, rng=0)
    y = X @ np.r_[5, -5, 3, np.zeros(1197)] + np.random.default_rng(0).normal(size=row_count)
    model = fl.fit(X, y, penalty=fl.ElasticNet(0.01, l1_ratio, standardize=False))
    peer = (
        linear_model.ElasticNet(0.01, l1_ratio=l1_ratio, tol=1e-12)
        if l1_ratio
        else linear_model.Ridge(0.01 * row_count)
    )
    assert_close(model.predict(X), peer.fit(X.toarray(), y).predict(X), atol=1e-3)
    model.save(tmp_path / "model.json")
    assert fl.load(tmp_path / "model.json").coef == model.coef
    with pytest.raises(fl.FitlineError, match="pair of columns"):
        model.anova()


@pytest.mark.parametrize("options", [{}, {"se": "HC3"}, {"weights": "area"}, {"loss": "huber"}], ids=str)
def test_each_target_equals_its_own_fit(houses, options):
    models = fl.fit_targets(houses, "log(price) + rooms + garden ~ age + zone", **options)
    for target, model in models.items():
        assert model.summary() == fl.fit(houses, f"{target} ~ age + zone", **options).summary()


def test_merged_models_with_different_levels_equal_one_fit(houses):
    ordered = houses.sort("zone")
    parts = [fl.fit(rows, "price ~ area + zone") for rows in (ordered[200:], ordered[:200])]
    assert_close(get_estimates(fl.merge_models(parts)), get_estimates(fl.fit(houses, "price ~ area + zone")))


def test_added_predictions_stay_aligned(houses):
    model = fl.fit(houses, "price ~ area + zone")
    shuffled = houses.to_pandas().sample(frac=1, random_state=0)
    expected = model.predict(houses)
    assert_close(model.add_predictions(shuffled).sort_index()["prediction"], expected)
    assert_close(model.add_predictions(dd.from_pandas(shuffled, 3)).compute().sort_index()["prediction"], expected)
    assert_close(pl.DataFrame(model.add_predictions(houses.to_arrow()))["prediction"], expected)
    assert "prediction" not in shuffled
