"""Gradient descent against a reference implementation and the exact least-squares fit."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracles import assert_close, get_estimates

import fitline as fl
from fitline.estimators import descent_coordinates


def build_design_matrix(frame):
    return np.c_[np.ones(frame.height), frame["a"]]


def compute_reference_history(X, y, learning_rates, momentum):
    """Return the cost and the coefficients before each heavy-ball step, shape (step_count, 1 + parameter_count)."""
    coef = np.zeros(X.shape[1])
    velocity = np.zeros(X.shape[1])
    history = []
    for learning_rate in learning_rates:
        errors = X @ coef - y
        history.append([np.mean(errors**2) / 2, *coef])
        velocity = momentum * velocity + X.T @ errors / len(y)
        coef = coef - learning_rate * velocity
    return history


def fit_stochastic_descent(data):
    return fl.fit(data, "y ~ a + zone", weights="w", solver=fl.GradientDescent(batch_size=1))


@pytest.fixture
def shards_on_disk(monkeypatch):
    monkeypatch.setattr(descent_coordinates, "_MAX_IN_MEMORY_ELEMENTS", 0)
    monkeypatch.setattr(descent_coordinates, "_SHARD_ELEMENTS", 200)


@pytest.mark.parametrize(
    ("schedule", "decay", "momentum"), [("constant", 0.0, 0), ("inverse", 0.1, 0), ("exponential", 0.1, 0.5)]
)
def test_history_matches_reference_implementation(frame, schedule, decay, momentum):
    epochs = np.arange(21)
    decay_factors = 1 / (1 + decay * epochs) if schedule == "inverse" else np.exp(-decay * epochs)
    X = build_design_matrix(frame)
    expected = compute_reference_history(X, frame["y"].to_numpy(), 0.01 * decay_factors, momentum)
    solver = fl.GradientDescent(0.01, schedule, decay, momentum=momentum, epochs=20, tolerance=0, standardize=False)
    history = fl.fit(frame, "y ~ a", solver=solver).history
    assert_close(history.select("cost", "coef[Intercept]", "coef[a]"), expected, atol=1e-12)


@given(st.integers(-8, 8), st.integers(-8, 8), st.sampled_from([None, 1, 16]))
def test_default_options_converge_at_any_scale(feature_exponent, target_exponent, batch_size):
    x, z, noise = np.random.default_rng(0).standard_normal((3, 200))
    X = np.c_[(x + 30) * 10.0**feature_exponent, x + 0.1 * z]
    y = (x + noise) * 10.0**target_exponent
    actual = fl.fit(X, y, solver=fl.GradientDescent(batch_size=batch_size)).evaluate(X, y).cost
    expected = fl.fit(X, y).evaluate(X, y).cost
    assert_close(actual, expected, 1e-4 if batch_size else 1e-10)


@pytest.mark.usefixtures("shards_on_disk")
def test_out_of_core_descent_converges_on_rows_sorted_by_target(frame):
    actual = fit_stochastic_descent(frame.sort("y"))
    expected = fl.fit(frame, "y ~ a + zone", weights="w")
    assert_close(actual.stats.rmse, expected.stats.rmse, 1e-4)


@pytest.mark.usefixtures("shards_on_disk")
def test_out_of_core_descent_is_deterministic(frame):
    first_model = fit_stochastic_descent(frame.sort("y"))
    second_model = fit_stochastic_descent(frame.sort("y"))
    assert_close(get_estimates(first_model), get_estimates(second_model), 0)


def test_divergence_error_reports_largest_stable_learning_rate(frame):
    X = build_design_matrix(frame)
    max_eigenvalue = np.linalg.eigvalsh(X.T @ X / frame.height)[-1]
    with pytest.raises(fl.DivergenceError) as exception_info:
        fl.fit(frame, "y ~ a", solver=fl.GradientDescent(1.0, standardize=False))
    assert_close(exception_info.value.stable_rate, 2 / max_eigenvalue)


def test_unconverged_fit_has_nan_p_values(frame):
    with pytest.warns(fl.FitlineWarning, match="did not converge"):
        model = fl.fit(frame, "y ~ a", solver=fl.GradientDescent(0.001, epochs=3))
    assert_close(model.coefficients()["p_value"], [np.nan, np.nan])


def test_long_history_is_subsampled_at_constant_stride(frame):
    history = fl.fit(frame, "y ~ a", solver=fl.GradientDescent(1e-5, epochs=30_000, tolerance=0)).history
    stride = history["epoch"][1]
    assert history.height <= 10_002
    assert history["epoch"][-1] == 30_000
    assert history["epoch"].to_list() == list(range(0, 30_001, stride))


@pytest.mark.parametrize(
    ("option_name", "value"), [("learning_rate", -1), ("batch_size", 0), ("momentum", 1), ("start", "ones")]
)
def test_invalid_option_error_names_option_and_value(option_name, value):
    with pytest.raises(fl.FitlineError, match=rf"`{option_name}` .* {value!r}\."):
        fl.GradientDescent(**{option_name: value})
