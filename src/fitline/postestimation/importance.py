"""Decomposition of R² by input: each input's increment, averaged over every order of adding the inputs.

These are Shapley values (Lindeman, Merenda and Gold, 1980). An interaction enters with the last of its inputs. The
computation uses only the correlation matrix of the columns, so its cost does not depend on the row count.
"""

import math

import numpy as np
import polars as pl

from fitline.arrays import Floats, Ints, Mask, compute_norms, divide_or_nan
from fitline.errors import FitlineError
from fitline.formula.expression import get_input_columns
from fitline.postestimation.statistics import compute_explained_fraction
from fitline.results.fitted_model import FittedModel

_MAX_EXACT_INPUT_COUNT = 15
_MULTIPLICATION_BUDGET = 4e9
_MAX_BATCH_ELEMENTS = 1_000_000  # in one stack of submatrices
_MIN_PERMUTATION_PAIRS = 10
_MAX_PERMUTATION_PAIRS = 1000
_RIDGE = 1e-11  # Keeps the Cholesky factorization from failing on aliased columns.


def compute_importance_table(fit: FittedModel, seed: int = 0) -> pl.DataFrame:
    """Tabulate each input's contribution to R², in descending order.

    `seed` determines the sampled permutations when enumerating all subsets of the inputs would cost too much.
    """
    fit.get_training_summary_or_raise("importance")
    if fit.result.instrumentation:
        raise FitlineError(
            "R² cannot be decomposed by input in a model with instruments. Use effects() to compare the inputs."
        )
    input_names = list(get_input_columns(*fit.design.variables))
    dependencies = _build_dependency_matrix(fit, input_names)
    contributions = _compute_contributions(fit, dependencies, seed)
    table = pl.DataFrame({"column": pl.Series(input_names, dtype=pl.String), "r2": contributions})
    return table.sort("r2", descending=True)


def _build_dependency_matrix(fit: FittedModel, input_names: list[str]) -> Mask:
    """Mark the inputs that each non-intercept design column depends on, shape (column_count, input_count)."""
    components = fit.design.components
    inputs_by_column = [get_input_columns(*components[index].factors) for index, _ in fit.design_spec.column_keys[1:]]
    dependencies = np.array([[name in inputs for name in input_names] for inputs in inputs_by_column], dtype=bool)
    return dependencies.reshape(len(inputs_by_column), len(input_names))


def _compute_contributions(fit: FittedModel, dependencies: Mask, seed: int) -> Floats:
    """Compute the Shapley values, scaled to sum to the model's R², shape (input_count,)."""
    is_used = fit.solution.coef[1:] != 0
    if not (fit.result.penalty or fit.result.active_bounds):
        is_used[:] = True  # An aliased column shares the credit of the columns that it duplicates.
    dependencies = dependencies[is_used]
    column_count, input_count = dependencies.shape
    if column_count == 0:
        return np.zeros(input_count)
    indices = np.r_[np.flatnonzero(is_used), -1]
    correlations = _compute_correlations(fit)[np.ix_(indices, indices)]
    do_fitted_values_vary = correlations[-1, -1] > 0
    if not do_fitted_values_vary:
        return np.zeros(input_count)

    # The last diagonal entry does not affect the result. Adding 1 to it only keeps the matrix positive definite.
    correlations += np.diag(np.r_[np.full(column_count, _RIDGE), 1.0])
    if _is_exact_method_affordable(input_count, len(correlations)):
        contributions = _compute_exact_shapley_values(correlations, dependencies)
    else:
        contributions = _sample_shapley_values(correlations, dependencies, seed)
    explained_fraction = compute_explained_fraction(fit)
    if fit.error_summary and not math.isnan(fit.error_summary.loss_r2):
        explained_fraction = fit.error_summary.loss_r2
    contributions *= max(explained_fraction, 0.0) / contributions.sum()
    return contributions


def _is_exact_method_affordable(input_count: int, matrix_size: int) -> bool:
    if input_count > _MAX_EXACT_INPUT_COUNT:
        return False
    # The Cholesky factorization of an average subset takes about matrix_size³ / 20 multiplications.
    multiplication_count: float = 2**input_count * matrix_size**3 / 20
    return multiplication_count < _MULTIPLICATION_BUDGET


def _compute_correlations(fit: FittedModel) -> Floats:
    """Compute the correlation matrix of the non-intercept columns and, last, the fitted values.

    Without an intercept the correlations are uncentered.
    """
    has_intercept = fit.design.formula.has_intercept
    standard_deviations = fit.training_summary.standard_deviations[:-1]
    if fit.solution.basis is not None:
        gram_factor = fit.solution.compute_gram_factor(center=has_intercept)[:, 1:]
        if has_intercept:
            gram_factor = np.where(standard_deviations > 0, gram_factor, 0.0)
    elif fit.result.correlation_factor is not None:
        gram_factor = fit.result.correlation_factor * standard_deviations
        if not has_intercept:
            gram_factor = np.vstack([gram_factor, fit.training_summary.means[:-1]])
    else:
        raise FitlineError(
            "This model does not store the correlation matrix of its columns: "
            "it has over 1,000 columns, or was saved by fitline 0.1."
        )
    columns = np.column_stack([gram_factor, gram_factor @ fit.solution.coef[1:]])
    unit_columns = np.nan_to_num(divide_or_nan(columns, compute_norms(columns, axis=0)))
    correlations: Floats = unit_columns.T @ unit_columns
    return correlations


def _compute_r2_increments(correlations: Floats, column_orders: Ints) -> Floats:
    """Compute the fraction of the fitted values' variance that each column explains after the preceding columns.

    Args:
        correlations: Correlation matrix with the fitted values last.
        column_orders: A sequence of column indices in each row, shape (order_count, subset_size).

    Returns:
        The increments, with the shape of `column_orders`.
    """
    indices = np.column_stack([column_orders, np.full(len(column_orders), -1)])
    submatrices = correlations[indices[:, :, None], indices[:, None, :]]
    increments: Floats = np.linalg.cholesky(submatrices)[:, -1, :-1] ** 2
    return increments


def _compute_exact_shapley_values(correlations: Floats, dependencies: Mask) -> Floats:
    """Compute the Shapley values from the R² of every subset of the inputs. A subset is a bit mask."""
    input_count = dependencies.shape[1]
    subsets = np.arange(2**input_count)
    required_inputs = dependencies @ (1 << np.arange(input_count))
    has_column = (subsets[:, None] & required_inputs) == required_inputs
    column_counts = has_column.sum(axis=1)

    subset_r2 = np.zeros(len(subsets))
    for column_count in np.unique(column_counts):
        same_size_subsets = np.flatnonzero(column_counts == column_count)
        chunk_count = 1 + len(same_size_subsets) * column_count**2 // _MAX_BATCH_ELEMENTS
        for chunk in np.array_split(same_size_subsets, chunk_count):
            columns = np.nonzero(has_column[chunk])[1].reshape(len(chunk), column_count)
            subset_r2[chunk] = _compute_r2_increments(correlations, columns).sum(axis=1)

    weight_by_size = np.array([1 / (input_count * math.comb(input_count - 1, size)) for size in range(input_count)])
    shapley_values = np.empty(input_count)
    for index in range(input_count):
        input_bit = 1 << index
        without_input = subsets[(subsets & input_bit) == 0]
        increments = subset_r2[without_input | input_bit] - subset_r2[without_input]
        shapley_values[index] = weight_by_size[np.bitwise_count(without_input)] @ increments
    return shapley_values


def _sample_shapley_values(correlations: Floats, dependencies: Mask, seed: int) -> Floats:
    """Estimate the Shapley values, up to a common factor, from random permutations of the inputs.

    Each permutation is also rotated, so that every input comes first equally often, and each rotation is paired with
    its reverse.
    """
    rng = np.random.default_rng(seed)
    input_count = dependencies.shape[1]
    affordable_pair_count = 1.5 * _MULTIPLICATION_BUDGET / len(correlations) ** 3
    pair_count = int(np.clip(affordable_pair_count, _MIN_PERMUTATION_PAIRS, _MAX_PERMUTATION_PAIRS))
    shifts = np.unique(np.linspace(0, input_count - 1, min(input_count, pair_count), dtype=int))
    totals = np.zeros(input_count)
    for _ in range(max(1, pair_count // input_count)):
        rotations = (rng.permutation(input_count) + shifts[:, None]) % input_count
        reversed_rotations = input_count - 1 - rotations
        for ranks in (*rotations, *reversed_rotations):
            last_input_by_column = (dependencies * (ranks + 1)).argmax(axis=1)
            column_order = np.argsort(ranks[last_input_by_column], kind="stable")
            increments = _compute_r2_increments(correlations, column_order[None])[0]
            totals += np.bincount(last_input_by_column[column_order], increments, input_count)
    return totals
