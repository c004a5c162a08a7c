"""`DesignMatrix` operations equal the same operations on an explicit model matrix."""

from dataclasses import replace

import numpy as np
import pytest
from oracles import assert_close

from fitline.design.accumulation import accumulate_statistics
from fitline.design.design_matrix import build_complete_case_matrix, build_dense_matrix
from fitline.design.design_spec import build_design_spec
from fitline.linalg.solution import LinearMap

COLUMN_NAMES = ("Intercept", "a", "log(b)", "zone[north]", "zone[west]", "a:zone[north]", "a:zone[west]")
PACKING_ORIGIN = np.array([0, 5, 4, 0, 0, 0, 0.0])
MAP_ORIGIN = np.array([0, 4.5, 3.9, 0.3, 0.4, 1.5, 1.7])  # differs from `PACKING_ORIGIN` in every feature


@pytest.fixture
def design_spec(table, design):
    level_statistics = accumulate_statistics(table, design).merge_partitions()
    return build_design_spec(design, level_statistics.level_counts)


@pytest.fixture
def design_matrix(table, design, design_spec):
    (batch,) = table.iter_batches(design.build_column_request())
    return build_complete_case_matrix(batch, design_spec, PACKING_ORIGIN)


@pytest.fixture(params=["float64", "extended"])
def linear_map(request, rng):
    """A map with two outputs."""
    coefficients = rng.standard_normal((1, len(COLUMN_NAMES), 2))
    linear_map = LinearMap(MAP_ORIGIN, coefficients)
    if request.param == "extended":
        return replace(linear_map, components=np.vstack([coefficients, coefficients * 2**-60]))
    return linear_map


def test_column_names_follow_treatment_coding(design_spec):
    assert design_spec.column_names == COLUMN_NAMES


def test_dense_matrix_equals_model_matrix(design_matrix, design_spec, model_matrix):
    components = build_dense_matrix(design_matrix.design_batch, design_spec)
    assert_close(components.sum(axis=0).T, model_matrix, rtol=1e-14)


def test_sparse_matrix_equals_shifted_model_matrix(design_matrix, model_matrix):
    assert_close(design_matrix.to_sparse_matrix().toarray(), model_matrix - PACKING_ORIGIN, atol=1e-14)


@pytest.mark.usefixtures("each_engine")
def test_applied_map_equals_matrix_product(design_matrix, linear_map, model_matrix):
    expected = (model_matrix - MAP_ORIGIN) @ linear_map.components[0]
    assert_close(design_matrix.apply_map(linear_map).T, expected, atol=1e-12)


def test_weighted_sum_equals_matrix_product(design_matrix, linear_map, model_matrix, frame):
    weights = frame["w"].to_numpy()
    expected = weights @ (model_matrix - MAP_ORIGIN) @ linear_map.components[0]
    assert_close(design_matrix.compute_weighted_sum(linear_map, weights), expected)
