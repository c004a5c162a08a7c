"""The solvers for penalized least squares satisfy the optimality conditions of their objective."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

from fitline.linalg.feature_matrix import FeatureMatrix, compute_column_moments
from fitline.optimize.coordinate_descent import BoundedProblem
from fitline.optimize.matrix_solvers import iterate_path


def create_problem(rng, shape, is_sparse, lower=-np.inf, upper=np.inf, **options):
    values = rng.normal(size=shape) * (rng.random(shape) < 0.2)
    target = values[:, :5] @ [3, -2, 1, 1, -1] + rng.normal(size=shape[0])
    weights = rng.dirichlet(np.full(shape[0], 5))
    values = scipy.sparse.csc_array(values) if is_sparse else np.asfortranarray(values)
    moments = compute_column_moments(values, weights)
    matrix = FeatureMatrix.from_moments(values, weights, moments, standardize=True)
    limits = np.tile([[lower], [upper]], shape[1])
    return BoundedProblem(matrix, (target - weights @ target) * matrix.sqrt_weights, limits, **options)


def solve_path(problem, strengths, l1_ratio):
    for block in iterate_path(problem, np.array(strengths), l1_ratio):
        assert block.has_converged
        for values in block.coefs:
            coef = np.zeros(problem.matrix.column_count)
            coef[block.column_indices] = values
            yield coef


@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize("shape", [(200, 30), (60, 400), (600, 700)])
@pytest.mark.parametrize("l1_ratio", [0.0, 0.5, 1.0])
@pytest.mark.parametrize("limits", [(-np.inf, np.inf), (0.0, np.inf), (-0.2, 0.3), (0.01, 0.5)])
def test_solution_is_fixed_point_of_proximal_gradient_step(rng, is_sparse, shape, l1_ratio, limits):
    problem = create_problem(rng, shape, is_sparse, *limits)
    strengths = np.geomspace(1, 0.03, 7)
    for strength, coef in zip(strengths, solve_path(problem, strengths, l1_ratio), strict=True):
        residuals = problem.target - problem.matrix.matvec(coef)
        gradient_update = coef + problem.matrix.rmatvec(residuals) - strength * (1 - l1_ratio) * coef
        soft_thresholded = np.sign(gradient_update) * (np.abs(gradient_update) - strength * l1_ratio).clip(0)
        assert_allclose(soft_thresholded.clip(*limits), coef, atol=1e-5)


@pytest.mark.parametrize("shape", [(60, 400), (600, 900)])
def test_zero_strength_gives_minimum_norm_solution(rng, shape):
    problem = create_problem(rng, shape, is_sparse=True)
    dense_matrix = np.column_stack([problem.matrix.matvec(unit) for unit in np.eye(shape[1])])
    [actual] = solve_path(problem, [0.0], 0.0)
    assert_allclose(actual, np.linalg.lstsq(dense_matrix, problem.target, rcond=1e-10)[0], atol=1e-7)


def test_epoch_limit_is_reported(rng):
    problem = create_problem(rng, (60, 400), is_sparse=False, max_epoch_count=1)
    [block] = iterate_path(problem, np.array([1e-3]), 1.0)
    assert not block.has_converged
