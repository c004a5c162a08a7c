"""Learn regression imputation: predict each numeric column from the other features, never from the target.

The predictors of the imputation regressions are, in order: the numeric columns, the missing-value indicators of the
incomplete ones, and the level indicators of the text columns.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from fitline.arrays import Floats, Ints
from fitline.data.batch import Batch
from fitline.data.table import Table
from fitline.design.accumulation import RowPartition, accumulate_statistics
from fitline.design.complete_cases import get_value_columns
from fitline.design.design import Design, expand_terms
from fitline.design.design_batch import CONSTANT_KEY
from fitline.design.missing_values import Imputation
from fitline.errors import DataError
from fitline.formula.expression import make_column_node, make_missing_indicator_node, make_text_levels_node
from fitline.formula.operations import get_missing_flag_column
from fitline.linalg.covariance_factor import compute_correlations
from fitline.linalg.sufficient_statistics import SufficientStatistics
from fitline.preprocessing.profile import TableProfile

_ALL_ROWS_PARTITION = -1  # partition j >= 0 holds the rows in which numeric column j is missing
_MIN_RIDGE_PENALTY = 1e-6
_RIDGE_PENALTY_SCALE = 0.5


class _RidgeRegressions(NamedTuple):
    """Regressions of some standardized predictors, each on all the others.

    Attributes:
        slopes: Shape (response_count, predictor_count). A response's slope on itself is zero.
        prediction_errors: Estimated out-of-sample root mean squared errors, shape (response_count,).
    """

    slopes: Floats
    prediction_errors: Floats


def learn_imputation(table: Table, design: Design, profile: TableProfile) -> Imputation:
    """Fit a ridge regression of each numeric column on the other features, over the rows in which it is observed.

    All regressions are computed from the sufficient statistics of one pass.
    """
    column_names = tuple(name for name in get_value_columns(design) if name in profile.numeric_columns)
    mean_imputation = _build_mean_imputation(column_names, profile)
    if not column_names:
        return mean_imputation

    incomplete_indices = [index for index, name in enumerate(column_names) if profile.count_missing(name) > 0]
    predictor_design = _build_predictor_design(design, mean_imputation, incomplete_indices)
    row_partition = RowPartition(partial(_partition_by_missing_column, column_names, incomplete_indices))
    partitions = accumulate_statistics(table, predictor_design, row_partition).partitions

    statistics = partitions[_ALL_ROWS_PARTITION].statistics
    predictor_keys = sorted(key for key in statistics.keys if key[0] >= 0)  # the target has a negative index
    statistics = statistics.select_columns([CONSTANT_KEY, *predictor_keys])
    missing_row_statistics = {
        index: partitions[index].statistics.select_columns(statistics.keys)
        for index in incomplete_indices
        if index in partitions
    }
    imputation, slopes = _regress_numeric_columns(mean_imputation, statistics, missing_row_statistics)
    return _assign_slopes(imputation, statistics, slopes, incomplete_indices, list(predictor_design.level_pools))


def _build_mean_imputation(column_names: tuple[str, ...], profile: TableProfile) -> Imputation:
    for name in column_names:
        if not profile.numeric_columns[name].value_count:
            raise DataError(f"Column `{name}` has only missing values, so it cannot be imputed. Remove it.")
    column_profiles = [profile.numeric_columns[name] for name in column_names]
    means = np.array([column_profile.mean for column_profile in column_profiles])
    minimums = np.array([column_profile.minimum for column_profile in column_profiles])
    maximums = np.array([column_profile.maximum for column_profile in column_profiles])
    return Imputation.from_means(column_names, means, minimums, maximums)


def _build_predictor_design(design: Design, mean_imputation: Imputation, incomplete_indices: list[int]) -> Design:
    """Build the design whose columns are the predictors of the imputation regressions, with means imputed."""
    column_names = mean_imputation.column_names
    indicators = [make_missing_indicator_node(column_names[index]) for index in incomplete_indices]
    text_pools = {name: pool for name, pool in design.level_pools.items() if design.schemas[name].dtype == "text"}
    factors = [*map(make_column_node, column_names), *indicators, *map(make_text_levels_node, text_pools)]
    formula = replace(design.formula, terms=tuple((factor,) for factor in factors))
    components = expand_terms(formula.terms)
    return Design(
        formula, design.schemas, components, design.weighting, design.auxiliary_columns, text_pools, mean_imputation
    )


def _partition_by_missing_column(
    column_names: tuple[str, ...], incomplete_indices: list[int], batch: Batch
) -> Iterator[tuple[int, Ints | None]]:
    """Yield the index and the row indices of each nonempty partition of `batch`. None selects all rows."""
    yield _ALL_ROWS_PARTITION, None
    for column_index in incomplete_indices:
        indicator_name = get_missing_flag_column(column_names[column_index])
        if indicator_name not in batch.columns:
            continue
        row_indices = np.flatnonzero(batch.get_numbers(indicator_name))
        if len(row_indices):
            yield column_index, row_indices


def _regress_numeric_columns(
    mean_imputation: Imputation,
    statistics: SufficientStatistics,
    missing_row_statistics: dict[int, SufficientStatistics],
) -> tuple[Imputation, Floats]:
    """Regress each numeric column on the other predictors.

    Args:
        statistics: Sufficient statistics of the intercept and the predictors over all rows.
        missing_row_statistics: For the index of each incomplete column, the same over the rows where it is missing.

    Returns:
        The imputation with its error estimates, and with intercepts that are the predictions at the predictor means;
        and the slopes in the original units, shape (column_count, predictor_count).
    """
    column_count = len(mean_imputation.column_names)
    correlation_matrix, predictor_deviations = compute_correlations(statistics)
    scales = np.where(predictor_deviations > 0, predictor_deviations, 1.0)
    slopes, prediction_errors = _fit_ridge_regressions(
        correlation_matrix, statistics.row_count, np.arange(column_count)
    )

    offsets = np.zeros(column_count)
    observed_fractions = np.ones(column_count)
    for index, missing_statistics in missing_row_statistics.items():
        covariance, means = _downdate_covariance(correlation_matrix, statistics, missing_statistics, scales)
        regression = _fit_ridge_regressions(
            covariance, statistics.row_count - missing_statistics.row_count, np.array([index])
        )
        slopes[index] = regression.slopes[0]
        prediction_errors[index] = regression.prediction_errors[0]
        offsets[index] = means[index] - slopes[index] @ means
        observed_fractions[index] = 1 - missing_statistics.total_weight / statistics.total_weight

    # Mean imputation shrinks a column's standard deviation by this factor.
    shrinkage = np.sqrt(observed_fractions)
    column_scales = scales[:column_count]
    imputation = replace(
        mean_imputation,
        intercepts=statistics.means[1 : column_count + 1] + offsets * column_scales,
        relative_errors=prediction_errors * shrinkage,
        standard_deviations=column_scales / shrinkage,
        correlations=correlation_matrix[:column_count, :column_count],
    )
    return imputation, slopes * column_scales[:, None] / scales


def _downdate_covariance(
    correlation_matrix: Floats,
    statistics: SufficientStatistics,
    removed_statistics: SufficientStatistics,
    scales: Floats,
) -> tuple[Floats, Floats]:
    """Compute the covariance matrix and the means of the predictors after some rows are removed.

    The subtraction can lose precision, which is acceptable for imputed values.

    Args:
        correlation_matrix: Correlations over all rows, shape (predictor_count, predictor_count).
        scales: Standard deviations over all rows, shape (predictor_count,). The results are standardized by these
            and by the means over all rows.
    """
    removed_correlations, removed_deviations = compute_correlations(removed_statistics)
    removed_fraction = removed_statistics.total_weight / statistics.total_weight
    removed_means = (removed_statistics.means - statistics.means)[1:] / scales
    relative_deviations = removed_deviations / scales
    removed_covariance = removed_correlations * np.outer(relative_deviations, relative_deviations)
    removed_second_moments = removed_covariance + np.outer(removed_means, removed_means)

    means = -removed_fraction / (1 - removed_fraction) * removed_means
    second_moments = (correlation_matrix - removed_fraction * removed_second_moments) / (1 - removed_fraction)
    return second_moments - np.outer(means, means), means


def _fit_ridge_regressions(covariance: Floats, row_count: float, response_indices: Ints) -> _RidgeRegressions:
    """Regress each predictor in `response_indices` on all others, from the rows of the regularized precision matrix.

    Each regression minimizes the residual variance plus penalty * ||slopes||^2. The penalty is proportional to the
    ratio of predictors to rows. `covariance` has shape (predictor_count, predictor_count).
    """
    predictor_count = len(covariance)
    identity = np.eye(predictor_count)
    penalty = max(_MIN_RIDGE_PENALTY, _RIDGE_PENALTY_SCALE * (predictor_count - 1) / row_count)
    precision_rows = np.linalg.solve(covariance + penalty * identity, identity[:, response_indices]).T
    precision_diagonal = precision_rows[np.arange(len(response_indices)), response_indices]
    residual_weights = precision_rows / precision_diagonal[:, None]
    residual_variances = np.einsum("ij,ij->i", residual_weights @ covariance, residual_weights).clip(0)
    # The in-sample error underestimates the prediction error. The floor bounds the correction for few rows.
    residual_df = max(row_count - predictor_count, row_count / 4)
    optimism_correction = ((row_count + predictor_count) / residual_df) ** 0.5
    return _RidgeRegressions(
        slopes=identity[response_indices] - residual_weights,
        prediction_errors=np.sqrt(residual_variances) * optimism_correction,
    )


def _assign_slopes(
    imputation: Imputation,
    statistics: SufficientStatistics,
    slopes: Floats,
    incomplete_indices: list[int],
    text_columns: list[str],
) -> Imputation:
    """Split `slopes`, shape (column_count, predictor_count), by predictor type and adjust the intercepts to match."""
    column_count = len(imputation.column_names)
    first_text_index = column_count + len(incomplete_indices)
    predictor_keys = statistics.keys[1:]
    predictor_means = statistics.means[1:]

    indicator_slopes = np.zeros((column_count, column_count))
    indicator_slopes[:, incomplete_indices] = slopes[:, column_count:first_text_index]
    # `Imputation` centers the numeric columns and leaves the indicators uncentered.
    predictor_centers = np.r_[imputation.means, np.zeros(len(predictor_keys) - column_count)]
    intercepts = imputation.intercepts - slopes @ (predictor_means - predictor_centers)

    levels = {}
    level_effects = {}
    for text_index, name in enumerate(text_columns, first_text_index):
        level_by_position = {
            position: key_levels[0]
            for position, (component_index, key_levels) in enumerate(predictor_keys)
            if component_index == text_index
        }
        positions = list(level_by_position)
        # Moving the mean effect into the intercept makes it the effect of an unseen level.
        mean_effects = slopes[:, positions] @ predictor_means[positions]
        levels[name] = tuple(level_by_position.values())
        level_effects[name] = slopes[:, positions] - mean_effects[:, None]
        intercepts = intercepts + mean_effects
    return replace(
        imputation,
        intercepts=intercepts,
        slopes=slopes[:, :column_count],
        indicator_slopes=indicator_slopes,
        levels=levels,
        level_effects=level_effects,
    )
