"""A default model file has no statistic of a row that is alone in its level."""

import json

import numpy as np
import pytest

import fitline as fl

pytestmark = pytest.mark.filterwarnings("ignore::fitline.FitlineWarning")


def generate_staff(owner_label, owner_age):
    rng = np.random.default_rng(0)
    age = np.r_[rng.uniform(20, 60, 59), owner_age]
    role = ["clerk"] * 30 + ["driver"] * 29 + [owner_label]
    return {"role": role, "age": age, "salary": np.r_[age[:59] + rng.normal(size=59), 90.0]}


def save_and_load(model, path, **options):
    model.save(path, **options)
    return fl.load(path)


@pytest.mark.parametrize("owner_label", ["boss", "owner"])  # the reference level, and another
@pytest.mark.parametrize("formula", ["salary ~ age + role", "salary ~ age + role - 1"])
@pytest.mark.parametrize("se", ["classical", "HC1"])
def test_stored_moments_do_not_depend_on_isolated_row(tmp_path, owner_label, formula, se):
    stored_moments = []
    for owner_age in (31.0, 47.0):
        data = generate_staff(owner_label, owner_age)
        model = fl.fit(data, formula, se=se, spread="constant")
        loaded = save_and_load(model, tmp_path / "model.json")
        np.testing.assert_allclose(loaded.predict(data), model.predict(data))
        np.testing.assert_allclose(loaded.intervals(data)["ci_high"][:59], model.intervals(data)["ci_high"][:59])
        assert np.isnan(loaded.intervals(data)["ci_high"][59])
        summary = loaded._fit.training_summary
        gram_factor = loaded._fit.solution.compute_gram_factor(center=False)
        stored_moments.append(np.r_[summary.means, summary.standard_deviations, (gram_factor.T @ gram_factor).ravel()])
    np.testing.assert_allclose(*stored_moments, atol=1e-7)


def test_penalized_model_omits_isolated_row(tmp_path):
    means = []
    for owner_age in (31.0, 47.0):
        data = generate_staff("owner", owner_age)
        model = fl.fit(data, "salary ~ age + role", penalty=fl.Ridge(0.1))
        loaded = save_and_load(model, tmp_path / "model.json")
        np.testing.assert_allclose(loaded.predict(data), model.predict(data))
        means.append(loaded._fit.training_summary.means)
    np.testing.assert_allclose(*means)


def test_sums_keep_every_standard_error(tmp_path):
    model = fl.fit(generate_staff("owner", 47.0), "salary ~ age + role")
    assert save_and_load(model, tmp_path / "model.json", sums=True).covariance().equals(model.covariance())


def test_pooled_singleton_labels_are_hashed(tmp_path):
    rng = np.random.default_rng(0)
    city = ["north", "south"] * 146 + [f"secret{index}" for index in range(8)]
    data = {"city": city, "x": rng.normal(size=300), "y": rng.normal(size=300)}
    model = fl.fit(data, "y")
    loaded = save_and_load(model, tmp_path / "model.json")
    assert "secret" not in (tmp_path / "model.json").read_text()
    np.testing.assert_allclose(loaded.predict(data), model.predict(data))


def test_model_file_survives_sorted_keys(tmp_path):
    data = {"month": np.arange(120) % 12, "y": np.sin(np.arange(120))}
    model = fl.fit(data, "y ~ C(month)")
    path = tmp_path / "model.json"
    model.save(path)
    path.write_text(json.dumps(json.loads(path.read_text()), sort_keys=True))
    np.testing.assert_array_equal(fl.load(path).predict(data), model.predict(data))
