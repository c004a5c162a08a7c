"""Select yearly, weekly and daily Fourier terms for date columns by blocked cross-validation.

A harmonic is one sine and cosine pair.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from fitline.arrays import Floats, Ints, compute_norms
from fitline.data.batch import Batch
from fitline.data.schema import ColumnSchema
from fitline.formula.expression import Node, make_column_node
from fitline.formula.operations import evaluate_node
from fitline.formula.seasons import NAMED_PERIOD_DAYS, UNSPECIFIED_PERIOD, expand_fourier_terms, make_season_node
from fitline.formula.terms import Formula
from fitline.preprocessing.profile import TableProfile

_FOLD_COUNT = 5
_MAX_HARMONICS = 6
_MAX_COLUMNS = 100
_MIN_OBSERVED_CYCLES = 1.8
_MIN_RELATIVE_IMPROVEMENT = 0.02  # reduction of the held-out squared error that a seasonal term must achieve
_MIN_IMPROVEMENT_IN_ROWS = 12  # in a small sample, the reduction must also exceed the mean error of this many rows
_PENALTY_PER_HARMONIC = 0.005  # relative to the held-out squared error
_PERFECT_FIT_MSE = 1e-12  # of the standardized target
_RIDGE_PENALTY = 1e-8  # keeps the training Gram matrices nonsingular


def iter_candidate_seasonal_terms(name: str, days: Floats) -> Iterator[Node]:
    """Yield a seasonal term for each cycle that the dates span about twice or more.

    Each term has as many harmonics as the distinct phases of the dates can identify, up to `_MAX_HARMONICS`.

    Args:
        name: The date column.
        days: Its values in days since 1970-01-01, shape (row_count,).
    """
    days = days[np.isfinite(days)]
    if not len(days):
        return
    dates = np.floor(days + 0.5).astype(np.int64).astype("M8[D]")
    months = dates.astype("M8[M]").astype(np.int64) % 12
    phases = {"year": months, "week": np.floor(days) % 7, "day": np.rint(days * 24) % 24}
    for cycle, period in NAMED_PERIOD_DAYS.items():
        phase_count = len(np.unique(phases[cycle]))
        if cycle == "year":
            harmonic_count = phase_count // 2
            has_sufficient_resolution = True
        else:
            harmonic_count = (phase_count - 1) // 2
            has_sufficient_resolution = np.diff(np.unique(days)).min(initial=np.inf) < period / 2
        if harmonic_count and has_sufficient_resolution and np.ptp(days) >= _MIN_OBSERVED_CYCLES * period:
            yield make_season_node(
                make_column_node(name),
                min(_MAX_HARMONICS, harmonic_count),
                UNSPECIFIED_PERIOD if cycle == "year" else period,
            )


def select_seasonal_terms(
    profile: TableProfile, names: Sequence[str], schemas: Mapping[str, ColumnSchema], formula: Formula
) -> list[Node]:
    """Select the seasonal terms that reduce the held-out error of a linear fit on the numeric columns `names`.

    The fit uses the profile's sample, and each fold is a contiguous time range.
    """
    date_columns = [name for name in names if schemas[name].dtype == "date"]
    if not date_columns:
        return []
    target = profile.evaluate_target_sample(formula)
    if not np.isfinite(target).all():
        return []

    sample_size = len(target)
    samples = profile.get_column_samples()
    imputed_samples = {
        name: np.where(np.isfinite(samples[name]), samples[name], profile.numeric_columns[name].mean) for name in names
    }
    batch = Batch(0, sample_size, imputed_samples, schemas)
    regressors = [np.ones(sample_size), *map(_standardize, list(imputed_samples.values())[:_MAX_COLUMNS])]

    selected_terms = []
    for name in date_columns:
        folds = np.array_split(np.argsort(imputed_samples[name], kind="stable"), _FOLD_COUNT)
        for candidate in iter_candidate_seasonal_terms(name, samples[name]):
            spare_column_count = max(sample_size // 2 - len(regressors), 0)
            max_harmonics = min(int(candidate.values[0]), spare_column_count // 2)
            fourier_columns = [
                evaluate_node(node, batch) for node in expand_fourier_terms(candidate)[: 2 * max_harmonics]
            ]
            variables = np.array([*regressors, *fourier_columns, _standardize(target)])
            fold_errors = _compute_fold_errors(variables, len(regressors), folds)
            harmonic_count = _choose_harmonic_count(fold_errors, sample_size)
            if harmonic_count:
                period = candidate.values[1]
                selected_terms.append(make_season_node(make_column_node(name), harmonic_count, period))
                regressors += fourier_columns[: 2 * harmonic_count]
    return selected_terms


def _standardize(values: Floats) -> Floats:
    """Center `values` and scale them to unit variance. A constant column becomes zeros."""
    centered = values - values.mean()
    scale = float(compute_norms(centered)) / math.sqrt(len(values))
    return np.asarray(centered / (scale or 1.0))


def _compute_fold_errors(variables: Floats, base_count: int, folds: Sequence[Ints]) -> Floats:
    """Compute each fold's held-out sum of squared errors for least squares fits with 0, 1, 2, ... harmonics.

    Args:
        variables: Shape (base_count + 2 * max_harmonics + 1, sample_size): the regressors that every fit has, the
            Fourier columns, and the target.
        folds: The row indices of each fold.

    Returns:
        Shape (max_harmonics + 1, fold_count).
    """
    fold_grams = np.array([variables[:, row_indices] @ variables[:, row_indices].T for row_indices in folds])
    training_grams = fold_grams.sum(axis=0) - fold_grams + _RIDGE_PENALTY * np.eye(len(variables))
    fold_errors = []
    for regressor_count in range(base_count, len(variables), 2):
        regressor_grams = training_grams[:, :regressor_count, :regressor_count]
        target_products = training_grams[:, :regressor_count, -1:]
        fold_coefficients = np.linalg.solve(regressor_grams, target_products)[..., 0]
        fold_residuals = (
            variables[-1, row_indices] - coefficients @ variables[:regressor_count, row_indices]
            for coefficients, row_indices in zip(fold_coefficients, folds, strict=True)
        )
        fold_errors.append([residuals @ residuals for residuals in fold_residuals])
    return np.array(fold_errors)


def _choose_harmonic_count(fold_errors: Floats, sample_size: int) -> int:
    """Choose the harmonic count with the lowest penalized error in `fold_errors`, shape (model_count, fold_count).

    Return 0 unless that model is clearly better than the one without harmonics, in total and in all folds but one.
    """
    total_errors = fold_errors.sum(axis=1)
    penalized_errors = total_errors * (1 + _PENALTY_PER_HARMONIC) ** np.arange(len(total_errors))
    harmonic_count = int(penalized_errors.argmin())
    baseline_error = total_errors[0]
    min_improvement = max(_MIN_RELATIVE_IMPROVEMENT, _MIN_IMPROVEMENT_IN_ROWS / sample_size)
    improved_fold_count = np.count_nonzero(fold_errors[harmonic_count] < fold_errors[0])
    is_improvement = (
        total_errors[harmonic_count] < baseline_error * (1 - min_improvement)
        and baseline_error > _PERFECT_FIT_MSE * sample_size
        and improved_fold_count >= _FOLD_COUNT - 1
    )
    return harmonic_count if is_improvement else 0
