"""Detect relations among sampled numeric columns: exact sums, and effects that a logarithmic term fits better."""

from collections.abc import Sequence

import numpy as np

from fitline.arrays import Floats, compute_norms, divide_or_nan
from fitline.formula.terms import Formula
from fitline.linalg.sweep import Sweep
from fitline.preprocessing.profile import TableProfile

_MAX_COLUMNS = 200
_EXTRA_DEGREES_OF_FREEDOM = 5  # margin in the minimum sample sizes

_MIN_OBSERVED_FRACTION = 0.5
_MIN_COLUMNS_IN_SUM = 3  # a total and two components
_ZERO_SLOPE_TOLERANCE = 1e-7

_MIN_RANGE_RATIO = 3  # of maximum to minimum; over a narrower range, a logarithm is almost linear
_MAX_DISCRETE_VALUES = 7
_MIN_ROWS_PER_COLUMN = 5
_MIN_F_STATISTIC = 25.0
_MIN_RELATIVE_RSS_REDUCTION = 0.01
_PERFECT_FIT_RSS = 1e-10  # relative to the total sum of squares


def find_redundant_sum_components(profile: TableProfile, names: Sequence[str]) -> list[str]:
    """For each exact linear dependency among three or more of `names`, return the column with the least variance."""
    samples = profile.get_column_samples()
    candidates = [name for name in names if np.isfinite(samples[name]).mean() > _MIN_OBSERVED_FRACTION][:_MAX_COLUMNS]
    values = np.array([samples[name] for name in candidates]).reshape(len(candidates), len(profile.sample.row_indices))
    values = values[:, np.isfinite(values).all(axis=0)]
    if len(candidates) < _MIN_COLUMNS_IN_SUM or values.shape[1] < 2 * len(candidates) + _EXTRA_DEGREES_OF_FREEDOM:
        return []

    centered = values - values.mean(axis=1, keepdims=True)
    column_norms = compute_norms(centered)
    # A total has the largest variance, so it is swept first and is kept.
    sweep_order = [index for index in np.argsort(-column_norms, kind="stable").tolist() if column_norms[index] > 0]
    sweep = _sweep_leading_columns(centered[sweep_order] / column_norms[sweep_order, None], len(sweep_order))
    is_swept = sweep.is_swept[0]
    slopes = sweep.matrix[0]

    redundant_columns = []
    for position, index in enumerate(sweep_order):
        if is_swept[position]:
            continue
        nonzero_slope_count = np.count_nonzero(np.abs(slopes[is_swept, position]) > _ZERO_SLOPE_TOLERANCE)
        if nonzero_slope_count > 1:
            redundant_columns.append(candidates[index])
    return redundant_columns


def select_log_columns(profile: TableProfile, names: Sequence[str], formula: Formula) -> list[str]:
    """Select the positive columns whose logarithm clearly improves a linear fit of the target on `names`."""
    samples = profile.get_column_samples()
    target = profile.evaluate_target_sample(formula)
    column_profiles = {name: profile.numeric_columns[name] for name in names[:_MAX_COLUMNS]}
    candidates = [
        name
        for name, column_profile in column_profiles.items()
        if 0 < _MIN_RANGE_RATIO * column_profile.minimum < column_profile.maximum
        and len(np.unique(samples[name])) > _MAX_DISCRETE_VALUES
    ]
    sample_size = len(profile.sample.row_indices)
    min_sample_size = _MIN_ROWS_PER_COLUMN * (len(column_profiles) + _EXTRA_DEGREES_OF_FREEDOM)
    if not candidates or sample_size < min_sample_size or not np.isfinite(target).all():
        return []

    imputed_samples = {
        name: np.where(np.isfinite(samples[name]), samples[name], column_profile.mean)
        for name, column_profile in column_profiles.items()
    }
    centered = np.array([*imputed_samples.values(), *(np.log(imputed_samples[name]) for name in candidates), target])
    centered -= centered.mean(axis=1, keepdims=True)
    normalized = np.nan_to_num(divide_or_nan(centered, compute_norms(centered)[:, None]))
    selected_indices = _run_forward_selection(normalized, len(imputed_samples))
    return [name for index, name in enumerate(candidates) if index in selected_indices]


def _run_forward_selection(normalized: Floats, base_count: int) -> set[int]:
    """Add candidates greedily while each reduces the residual sum of squares (RSS) by a significant fraction.

    Args:
        normalized: Centered unit-norm columns, shape (base_count + candidate_count + 1, sample_size): the columns
            that are always in the model, the candidates, and the target.

    Returns:
        The indices of the selected candidates, counted from the first candidate.
    """
    column_count, sample_size = normalized.shape
    candidate_count = column_count - base_count - 1
    candidate_groups = base_count + np.arange(candidate_count)[:, None]
    min_relative_reduction = max(_MIN_RELATIVE_RSS_REDUCTION, _MIN_F_STATISTIC / (sample_size + _MIN_F_STATISTIC))
    sweep = _sweep_leading_columns(normalized, base_count)
    selected_indices = set()
    for _ in range(candidate_count):
        rss = sweep.matrix[0, -1, -1]
        target_columns, _is_swept = sweep.evaluate_candidates(candidate_groups, enter=True)
        rss_reductions = rss - target_columns[0, :, -1]
        best_index = int(rss_reductions.argmax())
        is_improvement = rss > _PERFECT_FIT_RSS and rss_reductions[best_index] > rss * min_relative_reduction
        if not is_improvement:
            break
        sweep = sweep.sweep_columns(np.array([base_count + best_index]), enter=True)
        selected_indices.add(best_index)
    return selected_indices


def _sweep_leading_columns(normalized: Floats, swept_count: int) -> Sweep:
    """Sweep the first `swept_count` pivots of the Gram matrix of `normalized`, shape (column_count, sample_size)."""
    gram = normalized @ normalized.T
    return Sweep.from_gram(gram[None]).sweep_columns(np.arange(swept_count), enter=True)
