"""Packing, Gram kernels, splines and the feature matrix agree with their direct definitions."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from scipy.interpolate import CubicSpline

from fitline.linalg.cpu import describe_cpu
from fitline.linalg.feature_matrix import FeatureMatrix, compute_column_moments
from fitline.linalg.packing import ColumnPacker
from fitline.linalg.splines import evaluate_spline_basis


@pytest.mark.parametrize("use_jit", [False, True])
@pytest.mark.parametrize("column_count", [1, 2, 7, 31, 150])
def test_gram_matrix_matches_direct_product(rng, use_jit, column_count):
    values = rng.normal(5, 1, size=(1003, column_count))
    weights = rng.uniform(0.5, 2, 1003)
    shift = values.mean(axis=0)
    packer = ColumnPacker(list(values.T), 1003, shift, use_jit, weights)
    rows = np.column_stack([np.ones(1003), values - shift])
    assert_allclose(packer.compute_gram(), rows.T @ (rows * weights[:, None]), atol=1e-10)
    assert_array_equal(packer.column_ranges, [values.min(axis=0), values.max(axis=0)])


def test_compiled_packing_equals_numpy_bit_for_bit(rng, monkeypatch):
    """This is why the packing kernel may be used whenever it happens to be loaded."""
    monkeypatch.setattr("fitline.linalg.packing.is_jit_loaded", lambda: False)
    columns = list(rng.normal(size=(5000, 9)).T)
    shift = rng.normal(size=9)
    weights = rng.uniform(0.5, 2, 5000)
    expected = ColumnPacker(columns, 5000, shift, False, weights).packed_matrix
    assert_array_equal(ColumnPacker(columns, 5000, shift, True, weights).packed_matrix, expected)


@pytest.mark.parametrize("basis_index", range(4))
def test_spline_basis_matches_scipy_natural_spline(basis_index):
    knots = (0.0, 1.0, 2.5, 7.0)
    points = np.linspace(0, 7, 50)
    expected = CubicSpline(knots, np.eye(4)[basis_index], bc_type="natural")(points)
    assert_allclose(evaluate_spline_basis(points, knots, basis_index), expected, atol=1e-13)


@pytest.mark.parametrize("convert", [np.asfortranarray, scipy.sparse.csc_array])
@pytest.mark.parametrize("center", [False, True])
def test_feature_matrix_equals_explicit_standardized_matrix(rng, convert, center):
    values = rng.normal(size=(40, 6)) * (rng.random((40, 6)) < 0.4)
    weights = rng.dirichlet(np.ones(40))
    means = weights @ values
    expected = np.sqrt(weights)[:, None] * (values - means if center else values)
    expected /= np.sqrt(weights @ (values - means) ** 2)
    moments = compute_column_moments(convert(values), weights)
    matrix = FeatureMatrix.from_moments(
        convert(values), weights, moments, centers=None if center else np.zeros(values.shape[1]), standardize=True
    )
    assert_allclose(matrix.matvec(np.arange(6.0)), expected @ np.arange(6.0), atol=1e-12)
    assert_allclose(matrix.rmatvec(np.arange(40.0)), np.arange(40.0) @ expected, atol=1e-11)
    assert_allclose(matrix.compute_gram(), expected.T @ expected, atol=1e-13)
    assert_allclose(matrix.compute_dual_gram(), expected @ expected.T, atol=1e-13)
    assert_allclose(matrix.squared_norms, np.square(expected).sum(axis=0))


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("column_count", [11, 23, 24, 47, 48, 49, 75])
def test_panel_kernel_matches_direct_product_on_selected_rows(rng, order, column_count):
    values = np.asarray(rng.normal(size=(700, column_count)), order=order)
    row_indices = np.sort(rng.choice(700, 331, replace=False))
    weights = rng.uniform(0.5, 2, len(row_indices))
    packer = ColumnPacker(list(values.T), 700, values[0], True, weights, row_indices)
    shifted = np.c_[np.ones(len(row_indices)), values[row_indices] - values[0]]
    np.testing.assert_allclose(packer.compute_gram(), shifted.T * weights @ shifted, atol=1e-10)
    np.testing.assert_array_equal(packer.column_ranges, [values[row_indices].min(0), values[row_indices].max(0)])


@pytest.mark.parametrize(
    ("features", "machine", "expected_tile"),
    [("+avx2,+avx512f", "x86_64", (8, 24)), ("+avx2,-avx512f", "x86_64", (4, 12)), ("+neon", "aarch64", (6, 6))],
)
def test_tile_shape_follows_vector_registers(features, machine, expected_tile):
    cpu = describe_cpu(features, machine, 32 * 1024)
    assert (cpu.tile_height, cpu.panel_width) == expected_tile
