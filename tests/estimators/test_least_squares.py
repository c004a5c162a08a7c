"""Least squares: numerical accuracy, and the invariants of each standard error type."""

from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from itertools import pairwise

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracles import assert_close, get_estimates, solve_exact_least_squares

import fitline as fl
from fitline.backends.concatenated import ConcatenatedTable
from fitline.data.memory import MemoryTable, get_frame_columns
from fitline.linalg import extended

seeds = st.integers(0, 10_000)


def make_regression_data(seed, row_count=40, feature_count=3):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((row_count, feature_count)) + rng.standard_normal((row_count, 1))
    y = 5 + X @ rng.uniform(1, 2, feature_count) + rng.standard_normal(row_count)
    return X, y


def get_estimates_and_standard_errors(model):
    return model.coefficients().select("estimate", "std_error")


def compute_diagnostic_statistics(model, data):
    return [diagnostic.statistic for diagnostic in model.check(data).values()]


def compute_hc0_standard_errors(design_matrix, residuals):
    return np.linalg.norm(np.linalg.pinv(design_matrix) * residuals, axis=1)


def copy_with_negative_stride(X):
    return X[::-1].copy()[::-1]


@given(seeds, st.lists(st.integers(-100, 100), min_size=3, max_size=3), st.integers(0, 11), st.integers(0, 9))
def test_ill_conditioned_coefficients_have_twelve_digits(seed, scale_exponents, offset_exponent, shared_digits):
    X, y = make_regression_data(seed)
    X[:, 1] = X[:, 0] + 10.0**-shared_digits * X[:, 1]
    X[:, 2] += 10.0**offset_exponent
    X *= 10.0 ** np.array(scale_exponents)
    assert_close(get_estimates(fl.fit(X, y)), solve_exact_least_squares(X, y), 1e-12)


def test_degree_ten_polynomial_matches_rational_solution(rng):
    x = rng.uniform(-9, -3, 80)
    y = rng.standard_normal(80)
    exact_powers = [[Fraction(value) ** degree for degree in range(1, 11)] for value in x]
    assert_close(
        get_estimates(fl.fit({"x": x, "y": y}, "y ~ poly(x, 10)")), solve_exact_least_squares(exact_powers, y), 1e-13
    )


@given(seeds)
def test_extended_product_matches_rational_product(seed):
    a, b = np.random.default_rng(seed).standard_normal((2, 1, 1, 50))
    expected = sum(Fraction(x) * Fraction(y) for x, y in zip(a.ravel(), b.ravel(), strict=True))
    actual = sum(map(Fraction, extended.multiply_transposed(a, b).ravel()))
    assert abs(actual - expected) < 1e-40


@given(
    seeds,
    st.lists(st.integers(0, 60), max_size=4),
    st.sampled_from(["classical", "HC3", fl.Cluster("g"), fl.NeweyWest(3)]),
)
@pytest.mark.filterwarnings("ignore:With only")
def test_partitioned_table_matches_single_table(seed, split_indices, se):
    X, y = make_regression_data(seed, 60)
    data = pl.DataFrame({"a": X[:, 0], "b": X[:, 1], "g": [f"g{i // 12}" for i in range(60)], "y": y})
    boundaries = [0, *sorted(split_indices), 60]
    partitions = [MemoryTable(get_frame_columns(data[start:stop])) for start, stop in pairwise(boundaries)]
    partitioned_table = ConcatenatedTable([(str(index), partition) for index, partition in enumerate(partitions)])
    formula = "y ~ a + spline(b, 2) + g"
    expected = fl.fit(data, formula, se=se)
    actual = fl.fit(partitioned_table, formula, se=se)
    assert_close(get_estimates_and_standard_errors(actual), get_estimates_and_standard_errors(expected), 1e-7)
    assert_close(
        compute_diagnostic_statistics(actual, partitioned_table), compute_diagnostic_statistics(expected, data), 1e-6
    )
    assert_close(fl.cross_validate(partitioned_table, "y ~ a + g").rmse, fl.cross_validate(data, "y ~ a + g").rmse)


@given(seeds, st.sampled_from(["classical", "HC0", "HC1", "HC2", "HC3"]))
def test_frequency_weights_match_repeated_rows(seed, se):
    X, y = make_regression_data(seed)
    counts = np.random.default_rng(seed).integers(0, 4, len(y))
    actual = fl.fit(X, y, counts=counts, se=se)
    expected = fl.fit(X.repeat(counts, axis=0), y.repeat(counts), se=se)
    assert_close(actual.coefficients()[:, 1:], expected.coefficients()[:, 1:], 1e-7)
    assert_close(actual.stats.aic, expected.stats.aic)


@given(seeds, st.integers(6, 39))
def test_update_matches_refit(seed, split_index):
    X, y = make_regression_data(seed)
    initial_model = fl.fit(X[:split_index], y[:split_index])
    updated_model = initial_model.update(X[split_index:], y[split_index:])
    assert_close(get_estimates(updated_model), solve_exact_least_squares(X, y), 1e-10)


@pytest.mark.parametrize("feature_count", [1, 7, 140])
@pytest.mark.parametrize("convert_layout", [np.ascontiguousarray, np.asfortranarray, copy_with_negative_stride])
def test_large_weighted_fit_matches_lapack_without_modifying_input(feature_count, convert_layout):
    X, y = make_regression_data(feature_count, 1_100_003 // feature_count, feature_count)
    weights = np.random.default_rng(1).uniform(0.5, 2, len(y))
    input_matrix = convert_layout(X.copy())
    model = fl.fit(input_matrix, y, weights=weights)
    design_matrix = np.c_[np.ones(len(y)), X]
    expected_coef = np.linalg.lstsq(design_matrix * weights[:, None] ** 0.5, y * weights**0.5)[0]
    assert_close(get_estimates(model), expected_coef, 1e-9)
    assert_close(model.predict(input_matrix), design_matrix @ get_estimates(model), atol=1e-9)
    assert model._fit.training_summary.row_summary.ranges["x1"] == (X[:, 0].min(), X[:, 0].max())
    assert (input_matrix == X).all()


def test_large_data_drops_missing_value_and_flags_extrapolation():
    X, y = make_regression_data(0, 400_000)
    row_index = 123_456
    X[row_index, 1] = np.nan
    model = fl.fit(X, y, se="HC1")
    expected = fl.fit(np.delete(X, row_index, 0), np.delete(y, row_index), se="HC1")
    assert_close(get_estimates_and_standard_errors(model), get_estimates_and_standard_errors(expected))
    X[row_index, 1] = 99
    assert model.intervals(X)["note"].is_not_null().arg_true().to_list() == [row_index]


def test_concurrent_fits_are_identical():
    X, y = make_regression_data(0, 400_000)
    with ThreadPoolExecutor(4) as pool:
        first_coef, *other_coefs = pool.map(lambda _: fl.fit(X, y).coef, range(8))
    assert other_coefs == [first_coef] * 7


def test_aliased_column_is_reported_and_non_estimable(frame):
    data = frame.with_columns(total=pl.col("a") + pl.col("b"))
    with pytest.warns(fl.FitlineWarning, match="aliased.*`total`"):
        model = fl.fit(data, "y ~ a + b + total")
    assert_close(get_estimates(model), [*get_estimates(fl.fit(frame, "y ~ a + b")), np.nan])
    # None of the three columns can change while the other two are fixed.
    with pytest.warns(fl.FitlineWarning, match="do not determine"):
        assert model.effects(data)["effect"].is_nan().all()


@pytest.mark.filterwarnings("ignore:Dropped as aliased")
def test_update_with_float32_rows_detects_aliasing(frame):
    data = frame.select("a", "b", "y", total=pl.col("a") + pl.col("b"))
    model = fl.fit(data[:150], "y ~ .").update(data[150:].cast(pl.Float32))
    assert np.isnan(model.coef["total"])


def test_ill_conditioned_categorical_fit_matches_rational_solution(rng):
    a, perturbation, noise = rng.standard_normal((3, 90))
    b = a + 1e-9 * perturbation
    level_codes = np.arange(90) % 30
    data = {"a": a, "b": b, "g": [f"g{code:02}" for code in level_codes], "y": a + level_codes + noise}
    indicators = np.eye(30)[level_codes, 1:]
    assert_close(
        get_estimates(fl.fit(data, "y ~ a + b + g")),
        solve_exact_least_squares(np.c_[a, b, indicators], data["y"]),
        1e-11,
    )


@pytest.mark.parametrize("has_intercept", [True, False])
@pytest.mark.parametrize("seed", range(6))
def test_nearly_collinear_fit_is_accurate_after_save_and_update(seed, has_intercept, tmp_path, monkeypatch):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((80, 3)) * [1, 1, 1e3] + [10**seed, 0, 0]
    X[:, 1] = 3 * X[:, 0] + 1e-4 * X[:, 1]
    data = {"a": X[:, 0], "b": X[:, 1], "c": X[:, 2], "y": X.sum(axis=1) + rng.standard_normal(80)}
    formula = "y ~ ." if has_intercept else "y ~ . - 1"
    model = fl.fit(data, formula)
    if has_intercept:
        assert_close(get_estimates(model), solve_exact_least_squares(X, data["y"]), 1e-12)

    first_half, second_half = pl.DataFrame(data).iter_slices(40)
    fl.fit(first_half, formula).save(tmp_path / "model.json")
    updated_model = fl.load(tmp_path / "model.json").update(second_half)
    assert_close(get_estimates(updated_model), get_estimates(model), 1e-11)

    # Disabling CholeskyQR2 selects the extended-precision Gram-Schmidt solver.
    monkeypatch.setattr("fitline.linalg.whitening.Whitening.from_statistics", lambda *_: None)
    reference_model = fl.fit(data, formula)
    assert_close(get_estimates_and_standard_errors(model), get_estimates_and_standard_errors(reference_model), 1e-12)
    assert_close(model.intervals(data)[:, :5], reference_model.intervals(data)[:, :5], 1e-12, 1e-12)


def test_large_fit_is_correct_with_and_without_jit(rng, each_engine):
    row_count = 600_000
    X = rng.standard_normal((row_count, 2)) + 5
    firm = rng.integers(0, 900, row_count)
    y = X @ [1.0, 2.0] + rng.standard_normal(row_count)
    model = fl.fit(X, y, se="HC0")
    design_matrix = np.c_[np.ones(row_count), X]
    expected_coef = np.linalg.lstsq(design_matrix, y)[0]
    expected_predictions = design_matrix @ expected_coef
    assert_close(get_estimates(model), expected_coef, 1e-8, 1e-11)
    assert_close(model.predict(X), expected_predictions)
    assert_close(
        model.coefficients()["std_error"], compute_hc0_standard_errors(design_matrix, y - expected_predictions)
    )

    person = np.arange(row_count) // 6
    day = np.arange(row_count) % 5
    noiseless_y = X @ [1.0, 2.0] + np.sin(firm) + np.cos(person) + day
    data = {"a": X[:, 0], "b": X[:, 1], "y": noiseless_y, "firm": firm, "person": person, "day": day}
    assert_close(get_estimates(fl.fit(data, "y ~ a + b | person + firm + day")), [1, 2], 1e-10)


def test_offset_is_subtracted_without_rounding(rng):
    a, perturbation, offset, noise = rng.standard_normal((4, 50))
    X = np.c_[a, a + 1e-5 * perturbation]
    y = 1e6 + a + 1e-3 * noise + offset
    model = fl.fit({"a": a, "b": X[:, 1], "o": offset, "y": y}, "y ~ a + b + offset(o)")
    exact_target = [Fraction(value) - Fraction(row_offset) for value, row_offset in zip(y, offset, strict=True)]
    assert_close(get_estimates(model), solve_exact_least_squares(X, exact_target), 1e-11)


def test_hc0_standard_errors_are_correct_near_unit_leverage(rng):
    x = np.r_[10 + rng.standard_normal(99) / 10, 1000]
    data = {"x": x, "y": rng.standard_normal(100)}
    model = fl.fit(data, "y ~ x + x^2", se="HC0")
    residuals = model.residuals(data)["residual"].to_numpy()
    expected = compute_hc0_standard_errors(np.vander(x, 3, increasing=True), residuals)
    assert_close(model.coefficients()["std_error"], expected, 1e-5)
