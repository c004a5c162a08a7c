"""Models with a factor of many levels: file size, round trip and effects."""

import numpy as np
import polars as pl
import pytest
from oracles import assert_close

import fitline as fl


def generate_stores(level_count):
    rng = np.random.default_rng(level_count)
    codes = np.arange(20 * level_count) % level_count
    x = rng.normal(50, 3, len(codes))
    y = np.exp(0.02 * x + rng.normal(0, 0.3, level_count)[codes] + rng.normal(0, 0.1, len(codes)))
    return pl.DataFrame({"x": x, "store": [f"store {code}" for code in codes], "y": y, "w": rng.uniform(1, 2, len(x))})


def test_file_size_is_linear_in_levels(tmp_path):
    sizes = []
    for level_count in (120, 480):
        fl.fit(generate_stores(level_count), "y ~ x + store").save(tmp_path / "model.json")
        sizes.append((tmp_path / "model.json").stat().st_size)
    assert sizes[1] < 4.5 * sizes[0]


@pytest.mark.parametrize("formula", ["y ~ x + store", "y ~ store + x - 1", "y ~ store * x"])
def test_loaded_model_has_same_inference_and_updates(tmp_path, formula):
    frame = generate_stores(120)
    model = fl.fit(frame, formula, weights="w")
    model.save(tmp_path / "model.json")
    loaded = fl.load(tmp_path / "model.json")
    assert_close(loaded.coefficients()["std_error"], model.coefficients()["std_error"])
    assert_close(loaded.intervals(frame)["ci_high"], model.intervals(frame)["ci_high"])
    assert_close(loaded.update(frame[:500]).predict(frame), model.update(frame[:500]).predict(frame))


@pytest.mark.parametrize("target", ["y", "log(y)"])
def test_additive_factor_effects_equal_those_of_each_scenario(target):
    frame = generate_stores(12).with_columns(zero=0.0)
    expected = fl.fit(frame, f"{target} ~ x + store + offset(zero)").effects(frame).filter(column="store")
    actual = fl.fit(frame, f"{target} ~ x + store").effects(frame).filter(column="store")
    for name in ("effect", "ci_low", "ci_high"):
        assert_close(actual[name], expected[name])
