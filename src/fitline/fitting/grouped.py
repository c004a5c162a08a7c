"""Least squares for each group of rows.

A model with few columns is accumulated in one pass and solved for all groups at once. Other models, and groups whose
solution is inaccurate, are solved one group at a time.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl

from fitline.arrays import Floats, Ints, Mask, compute_norms
from fitline.covariance.contrast import build_reported_contrast
from fitline.data.aggregation import Aggregation, ColumnRequest
from fitline.data.batch import Batch
from fitline.data.collect import get_typed_column
from fitline.data.groups import encode_groups
from fitline.data.memory import split_row_range
from fitline.data.sentinels import check_sentinel_values
from fitline.data.table import Table
from fitline.data.threads import map_in_threads
from fitline.data.views import FilteredView
from fitline.design.accumulation import (
    DesignStatistics,
    RowSummary,
    accumulate_statistics,
    compute_column_rounding,
    compute_design_statistics,
)
from fitline.design.design import Design
from fitline.design.design_batch import encode_complete_cases
from fitline.design.design_matrix import build_dense_matrix
from fitline.design.design_spec import DesignSpec
from fitline.design.folds import FoldAssignment
from fitline.design.shifted_powers import build_raw_power_transform
from fitline.distributions import compute_t_p_value
from fitline.errors import format_count, warn
from fitline.estimators.least_squares import LeastSquares, build_least_squares_result, solve_by_cholesky
from fitline.formula.operations import is_categorical
from fitline.linalg import cholesky
from fitline.linalg.grouped_statistics import GroupedStatistics
from fitline.linalg.sweep import Sweep

_MAX_VECTORIZED_COLUMN_COUNT = 24  # up to which the Gram matrices of all groups are in memory at once
_MAX_PASS_ELEMENT_COUNT = 20_000_000  # of the sufficient statistics of the groups that share a pass
_MAX_UNMERGED_ELEMENT_COUNT = 5_000_000  # beyond twice the size of the first partial result
_BATCH_SIZE_MULTIPLIER = 4  # most groups recur in every batch, so larger batches leave less to merge
_P_VALUE_CHUNK_SIZE = 20_000
_MIN_ACCURATE_FRACTION = 0.99  # of the groups, above which no search for aliased columns is needed
_SINGULARITY_TOLERANCE = 1e-12  # of the eigenvalues of a Gram matrix with a unit diagonal


@dataclass(frozen=True)
class _GroupEstimates:
    """The results of all groups. The arrays are filled in as the groups are solved.

    Attributes:
        row_counts: Shape (group_count,).
        coefficients, standard_errors: Shape (group_count, column_count).
        is_absent: True for the indicator columns of levels that a group lacks, shape (group_count, column_count).
    """

    keys: pl.Series
    row_counts: Floats
    coefficients: Floats
    standard_errors: Floats
    is_absent: Mask

    @staticmethod
    def create_unsolved(keys: pl.Series, row_counts: Floats, column_count: int) -> "_GroupEstimates":
        shape = (len(keys), column_count)
        return _GroupEstimates(keys, row_counts, np.full(shape, np.nan), np.full(shape, np.nan), np.zeros(shape, bool))

    def clear_groups(self, selection: Mask | int) -> None:
        """Set the coefficients and standard errors of some groups to NaN."""
        self.coefficients[selection] = np.nan
        self.standard_errors[selection] = np.nan


class _PartialGroupStatistics(NamedTuple):
    """The statistics of disjoint ranges of rows, and the number of rows whose group key is missing."""

    partitions: list[GroupedStatistics]
    missing_key_count: int


@dataclass(frozen=True)
class _GroupStatisticsAggregation(Aggregation[_PartialGroupStatistics]):
    """Accumulate the statistics of each group of column `by`. Unless `is_vectorized`, only the row counts are used."""

    column_request: ColumnRequest
    design_spec: DesignSpec
    by: str
    is_vectorized: bool

    @property
    def required_columns(self) -> ColumnRequest:
        return self.column_request

    def compute_batch(self, batch: Batch) -> _PartialGroupStatistics:
        has_missing_key = batch.find_missing(self.by)
        missing_key_count = int(np.count_nonzero(has_missing_key))
        if missing_key_count:
            batch = batch.take_rows(~has_missing_key)
        codes, distinct_values = encode_groups(batch, self.by)
        representative_indices = np.zeros(len(distinct_values), dtype=np.intp)
        representative_indices[codes] = np.arange(batch.row_count)
        keys = get_group_keys(batch.take_rows(representative_indices), self.by)

        design_batch = encode_complete_cases(self.design_spec.design, batch)
        if design_batch.row_count != batch.row_count:
            codes = codes[np.searchsorted(batch.row_indices, design_batch.batch.row_indices)]
        if not self.is_vectorized:
            features = []
        elif design_batch.dummy_groups:
            features = list(build_dense_matrix(design_batch, self.design_spec)[0, 1:])
        else:
            features = [components[0] for components in design_batch.dense_columns]
        columns = [*features, design_batch.adjusted_target]
        with np.errstate(all="ignore"):
            statistics = GroupedStatistics.from_rows(
                keys, codes, columns, design_batch.total_weights, design_batch.counts, batch.use_jit
            )
        return _PartialGroupStatistics([statistics], missing_key_count)

    def merge(self, earlier: _PartialGroupStatistics, later: _PartialGroupStatistics) -> _PartialGroupStatistics:
        partitions = earlier.partitions + later.partitions
        # Adding up the partitions at every merge would take quadratic time.
        element_count = sum(partition.gram.size for partition in partitions)
        if element_count > 2 * partitions[0].gram.size + _MAX_UNMERGED_ELEMENT_COUNT:
            partitions = [GroupedStatistics.merge_partitions(partitions)]
        return _PartialGroupStatistics(partitions, earlier.missing_key_count + later.missing_key_count)


def fit_groups(table: Table, design: Design, by: str) -> pl.DataFrame:
    """Fit `design` to each group of column `by`, and return a table with one row per group and coefficient."""
    has_factors = any(map(is_categorical, design.variables))
    design_spec = compute_design_statistics(table, design)[1].design_spec if has_factors else DesignSpec(design, {})
    check_sentinel_values(
        table, table.map_first_batch(design.build_column_request(), partial(_compute_value_ranges, design)) or {}
    )
    column_count = len(design_spec.column_keys)
    is_vectorized = column_count <= _MAX_VECTORIZED_COLUMN_COUNT and build_raw_power_transform(design_spec) is None

    request = design.build_column_request(elements_per_row=column_count if is_vectorized else 0).union(
        table.create_group_request(by)
    )
    if is_vectorized:
        request = replace(request, batch_size=_BATCH_SIZE_MULTIPLIER * request.batch_size)
    partial_statistics = table.aggregate(_GroupStatisticsAggregation(request, design_spec, by, is_vectorized))
    warn_missing_group_keys(partial_statistics.missing_key_count, by)
    statistics = GroupedStatistics.merge_partitions(partial_statistics.partitions)

    estimates = _GroupEstimates.create_unsolved(statistics.keys, statistics.row_counts, column_count)
    if is_vectorized:
        with np.errstate(all="ignore"):
            needs_exact_fit = _solve_all_groups(statistics, design_spec, estimates)
        needs_exact_fit &= ~_has_too_few_rows(design_spec, estimates)
    else:
        has_rows = statistics.row_counts > 0
        needs_exact_fit = _solve_in_passes(table, design_spec, by, has_rows, estimates, is_exact=False)
    _solve_in_passes(table, design_spec, by, needs_exact_fit, estimates, is_exact=True)
    return _build_result_table(design_spec, by, estimates)


def get_group_keys(batch: Batch, by: str) -> pl.Series:
    """Return each row's group key as the result shows it, from a table whose case variants are merged.

    Categorical values become text, since partitions may declare different categories.
    """
    return batch.get_categorical(by).to_series() if batch.schemas[by].dtype == "text" else get_typed_column(batch, by)


def warn_missing_group_keys(row_count: int, by: str) -> None:
    """Warn about the rows that belong to no group, if there are any."""
    if row_count:
        warn(f"Dropped {format_count(row_count, 'row')} with a missing value in `{by}`.")


def insert_group_column(frame: pl.DataFrame, keys: pl.Series, by: str) -> pl.DataFrame:
    """Insert `keys` as the first column. Its name is `by`, with the suffix "_group" if that name is taken."""
    name = f"{by}_group" if by in frame.columns else by
    return frame.insert_column(0, keys.alias(name))


def _get_indicator_mask(design_spec: DesignSpec) -> Mask:
    """Return which design matrix columns belong to a level of a factor."""
    return np.array([bool(levels) for _, levels in design_spec.column_keys])


def _get_first_column_index(design_spec: DesignSpec) -> int:
    """Return the index of the first column with a coefficient. Column 0 is the constant, even without an intercept."""
    return 0 if design_spec.design.formula.has_intercept else 1


def _has_too_few_rows(design_spec: DesignSpec, estimates: _GroupEstimates) -> Mask:
    """Return which groups have fewer rows than coefficients."""
    coefficient_count = len(design_spec.column_keys) - _get_first_column_index(design_spec)
    is_underdetermined: Mask = estimates.row_counts < coefficient_count - estimates.is_absent.sum(axis=1)
    return is_underdetermined


class _NormalEquations(NamedTuple):
    """The systems of all groups. The columns are the constant, the features and the target.

    Attributes:
        gram: Shape (group_count, size, size).
        origin: The value that was subtracted from each column, shape (group_count, size).
        squares: A copy of the diagonal of `gram`, shape (group_count, size).
        epsilon: The relative rounding error of each input column except the target, shape (size − 1,).
    """

    gram: Floats
    origin: Floats
    squares: Floats
    epsilon: Floats

    def solve(self, is_active: Mask) -> cholesky.CholeskyResult:
        """Solve each system in its active columns. Raise `LinAlgError` if any is singular."""
        return cholesky.solve_normal_equations(self.gram, self.origin, is_active, self.squares, self.epsilon)


class _GroupSolutions(NamedTuple):
    """The solutions of all groups, the columns that each uses, and which groups have no residual."""

    result: cholesky.CholeskyResult
    is_active: Mask
    is_perfect_fit: Mask


def _solve_all_groups(statistics: GroupedStatistics, design_spec: DesignSpec, estimates: _GroupEstimates) -> Mask:
    """Solve all groups by one batched Cholesky factorization, each without the columns that it lacks.

    Returns:
        Which groups need the exact solver, because their solution may be inaccurate.
    """
    has_intercept = design_spec.design.formula.has_intercept
    epsilon = compute_column_rounding(design_spec).epsilon
    row_counts = statistics.row_counts
    if not has_intercept:
        statistics = statistics.shift_origin(np.zeros_like(statistics.origin))
    is_finite = np.isfinite(statistics.gram).all(axis=(0, 1))
    gram = statistics.gram if is_finite.all() else np.where(is_finite, statistics.gram, 0.0)
    gram = np.moveaxis(gram, -1, 0).copy()
    systems = _NormalEquations(gram, statistics.origin.T, gram.diagonal(axis1=1, axis2=2).copy(), epsilon)

    is_varying = systems.squares > 0
    estimates.is_absent[:] = (systems.origin[:, :-1] == 0) & ~is_varying[:, :-1] & _get_indicator_mask(design_spec)
    is_varying[:, 0] &= has_intercept
    solutions = _try_solve_full_rank(systems, is_varying, row_counts)
    if solutions is None:
        solutions = _solve_rank_deficient(systems, is_varying, row_counts)
    result = solutions.result

    is_estimated = solutions.is_active[:, :-1]
    residual_df = row_counts - is_estimated.sum(axis=1)
    residual_norms = np.where(solutions.is_perfect_fit, 0.0, result.residual_norm)
    sigma = residual_norms / np.sqrt(np.where(residual_df > 0, residual_df, np.nan))
    estimates.coefficients[:] = np.where(is_estimated, result.coef, np.nan)
    estimates.standard_errors[:] = np.where(is_estimated, np.sqrt(result.variances) * sigma[:, None], np.nan)

    has_uncertain_rank = (is_varying[:, :-1] & ~is_estimated & (epsilon > 0)).any(axis=1)
    has_uncertain_residual = solutions.is_perfect_fit & (residual_df > 0) & is_varying[:, -1]
    needs_exact_fit: Mask = ~result.is_accurate | has_uncertain_rank | ~is_finite | has_uncertain_residual
    return needs_exact_fit


def _try_solve_full_rank(systems: _NormalEquations, is_varying: Mask, row_counts: Floats) -> _GroupSolutions | None:
    """Solve in all the varying columns. Return None if some groups may have aliased columns or a perfect fit."""
    if not is_varying[:, -1].all():
        return None
    with suppress(np.linalg.LinAlgError):
        result = systems.solve(is_varying)
        if result.is_accurate.mean() > _MIN_ACCURATE_FRACTION and (row_counts >= is_varying.sum(axis=1)).all():
            return _GroupSolutions(result, is_varying, np.zeros(len(row_counts), dtype=bool))
    return None


def _solve_rank_deficient(systems: _NormalEquations, is_varying: Mask, row_counts: Floats) -> _GroupSolutions:
    """Select each group's independent columns by the sweep operator, and solve in those. Modifies `systems.gram`."""
    gram = systems.gram
    norms = np.where(is_varying, np.sqrt(systems.squares), np.inf)
    is_active = (
        Sweep.from_gram(gram / norms[:, :, None] / norms[:, None, :])
        .sweep_columns(np.arange(gram.shape[1]), enter=True)
        .is_swept
    )
    is_perfect_fit = ~is_active[:, -1] | (row_counts <= is_active[:, :-1].sum(axis=1))
    is_active[:, -1] = True
    # A larger sum of squares of the target makes the system nonsingular, and does not change the coefficients.
    target_squares = systems.squares[is_perfect_fit, -1]
    gram[is_perfect_fit, -1, -1] = np.where(is_varying[is_perfect_fit, -1], 2 * target_squares, 1.0)
    try:
        result = systems.solve(is_active)
    except np.linalg.LinAlgError:  # rounding error hid an aliased column, so those groups need the exact solver
        is_singular = _is_singular(gram, is_active)
        is_active[is_singular, :-1] = False
        result = systems.solve(is_active)
        result.is_accurate[is_singular] = False
    return _GroupSolutions(result, is_active, is_perfect_fit)


def _is_singular(gram: Floats, is_active: Mask) -> Mask:
    """Return which matrices of `gram`, shape (group_count, size, size), are singular in their active columns."""
    scales = np.where(is_active, gram.diagonal(axis1=1, axis2=2) ** -0.5, 0.0)
    inactive_identity = np.where(is_active[:, None], 0.0, np.eye(gram.shape[1]))
    normalized_gram = gram * scales[:, None] * scales[:, :, None] + inactive_identity
    is_singular: Mask = np.linalg.eigvalsh(normalized_gram)[:, 0] < _SINGULARITY_TOLERANCE
    return is_singular


def _solve_in_passes(
    table: Table, design_spec: DesignSpec, by: str, is_selected: Mask, estimates: _GroupEstimates, *, is_exact: bool
) -> Mask:
    """Solve the selected groups, with as many in each pass as memory allows. Return which need the exact solver."""
    needs_exact_fit = np.zeros(len(is_selected), dtype=bool)
    group_indices = np.flatnonzero(is_selected)
    if not len(group_indices):
        return needs_exact_fit
    # A row adds at most one column per term component. An exact Gram matrix has three float64 components.
    max_column_counts = estimates.row_counts[group_indices] * len(design_spec.design.components) + 2
    element_counts = 3 * np.minimum(len(design_spec.column_keys), max_column_counts) ** 2
    pass_indices = np.cumsum(element_counts) // _MAX_PASS_ELEMENT_COUNT
    for chunk in np.split(group_indices, np.flatnonzero(np.diff(pass_indices)) + 1):
        needs_exact_fit[chunk] = _solve_each_group(table, design_spec, by, chunk, estimates, is_exact)
    return needs_exact_fit


def _solve_each_group(
    table: Table, design_spec: DesignSpec, by: str, group_indices: Ints, estimates: _GroupEstimates, is_exact: bool
) -> Mask:
    """Accumulate some groups in one pass, and solve each in the columns of its own levels.

    Returns:
        Which of `group_indices` need the exact solver.
    """
    keys = estimates.keys[group_indices]
    group_count = len(keys)

    def get_key_indices(batch: Batch) -> Ints:
        """Return each row's index in `keys`, or `group_count` if it belongs to another group."""
        row_keys = get_group_keys(batch, by).cast(keys.dtype, strict=False)
        indices = row_keys.replace_strict(keys, np.arange(group_count), default=group_count, return_dtype=pl.Int64)
        return indices.to_numpy()

    selected_rows = FilteredView(
        table, lambda batch: get_key_indices(batch) < group_count, table.create_group_request(by)
    )
    partition = FoldAssignment(group_count, get_key_indices, table.create_group_request(by)).row_partition
    pass_result = accumulate_statistics(selected_rows, design_spec.design, partition, exact=is_exact)

    needs_exact_fit = np.zeros(group_count, dtype=bool)
    for key_index, sums in pass_result.partitions.items():
        group_index = group_indices[key_index]
        statistics = DesignStatistics.from_level_statistics(design_spec.design, sums)
        present_keys = set(sums.statistics.keys)
        estimates.is_absent[group_index] = [key not in present_keys for key in design_spec.column_keys]
        if sums.statistics.row_count < sum(key in present_keys for key in statistics.design_spec.column_keys[1:]):
            continue
        solution = LeastSquares().solve_from_statistics(statistics) if is_exact else solve_by_cholesky(statistics)
        if solution is None:
            needs_exact_fit[key_index] = True
            continue
        contrast = build_reported_contrast(statistics.design_spec, solution)
        sigma = build_least_squares_result(statistics, solution, RowSummary()).sigma
        standard_errors = np.where(solution.is_estimated, sigma * compute_norms(contrast.directions), np.nan)
        column_indices = [design_spec.index_by_key[key] for key in statistics.design_spec.column_keys]
        estimates.clear_groups(group_index)
        estimates.coefficients[group_index, column_indices] = contrast.values
        estimates.standard_errors[group_index, column_indices] = standard_errors
    return needs_exact_fit


def _build_result_table(design_spec: DesignSpec, by: str, estimates: _GroupEstimates) -> pl.DataFrame:
    """Build the table with one row per group and coefficient."""
    is_underdetermined = _has_too_few_rows(design_spec, estimates)
    estimates.clear_groups(is_underdetermined)
    first_index = _get_first_column_index(design_spec)
    term_names = design_spec.column_names[first_index:]
    coefficients = estimates.coefficients[:, first_index:]
    standard_errors = estimates.standard_errors[:, first_index:]
    residual_df = estimates.row_counts - np.isfinite(coefficients).sum(axis=1)

    is_omitted_level = np.isnan(estimates.coefficients) & _get_indicator_mask(design_spec) & ~estimates.is_absent
    has_other_reference = np.reshape(is_omitted_level.any(axis=1), (-1, 1))
    conditions_by_note = {  # the first condition that holds selects the note
        "too few rows for the number of coefficients": is_underdetermined[:, None],
        "absent, constant or aliased (collinear) in this group": np.isnan(coefficients),
        "this group has a different reference level": has_other_reference,
        "no residual degrees of freedom for standard errors": residual_df[:, None] <= 0,
    }
    notes = pl.Series([None, *conditions_by_note])
    note_indices = np.select(list(conditions_by_note.values()), list(np.arange(1, len(notes))))

    group_count = len(coefficients)
    group_indices = np.repeat(np.arange(group_count), len(term_names))
    term_indices = np.tile(np.arange(len(term_names)), group_count)
    frame = pl.DataFrame(
        {
            "term": pl.Series(term_names)[term_indices],
            "estimate": coefficients.ravel(),
            "std_error": standard_errors.ravel(),
            "p_value": _compute_p_values(coefficients, standard_errors, residual_df).ravel(),
            "n": estimates.row_counts[group_indices].astype(np.int64),
            "note": notes[note_indices.ravel()],
        }
    )
    return insert_group_column(frame, estimates.keys[group_indices], by)


def _compute_p_values(coefficients: Floats, standard_errors: Floats, residual_df: Floats) -> Floats:
    """Compute the p-values of the t tests in threads, shape (group_count, term_count)."""
    group_count, term_count = coefficients.shape
    with np.errstate(all="ignore"):
        t_statistics = coefficients / standard_errors
    chunks = split_row_range(group_count, max(1, _P_VALUE_CHUNK_SIZE // term_count))
    p_values = map_in_threads(lambda chunk: compute_t_p_value(t_statistics[chunk], residual_df[chunk, None]), chunks)
    return np.vstack([np.empty((0, term_count)), *p_values])


def _compute_value_ranges(design: Design, batch: Batch) -> dict[str, tuple[float, float]]:
    """Compute the minimum and maximum of each numeric input and of the target, ignoring missing values."""
    columns = {name: batch.get_numbers(name) for name in (*design.numeric_inputs, design.formula.target_column)}
    return {name: (float(np.fmin.reduce(values)), float(np.fmax.reduce(values))) for name, values in columns.items()}
