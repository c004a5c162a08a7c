"""Rolling-window and expanding-window least squares. The model's columns are loaded into memory."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import reduce
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from fitline import progress
from fitline.arrays import Floats, Ints, Mask
from fitline.caching import cached_property
from fitline.covariance.contrast import build_reported_contrast
from fitline.data.aggregation import ColumnRequest
from fitline.data.batch import Batch
from fitline.data.collect import collect_batch, collect_frame
from fitline.data.memory import MemoryTable
from fitline.data.threads import map_in_threads
from fitline.design.accumulation import compute_column_rounding, compute_design_statistics
from fitline.design.complete_cases import get_weights_and_counts, select_complete_cases
from fitline.design.design import Design
from fitline.design.design_batch import encode_features
from fitline.design.design_matrix import build_dense_matrix
from fitline.design.design_spec import DesignSpec
from fitline.design.shifted_powers import build_raw_power_transform
from fitline.design.timeline import TimeIndex, TimeStep
from fitline.errors import FitlineError, FormulaError, warn
from fitline.estimators.base import RegressionProblem
from fitline.fitting.pipeline import fit_problem
from fitline.formula.operations import evaluate_node
from fitline.postestimation.marginal_effects import make_unique_column_name
from fitline.postestimation.statistics import compute_explained_fraction
from fitline.specification.model_spec import ModelSpec

if TYPE_CHECKING:
    from fitline.linalg.rolling_givens import WindowInputs, WindowResults

_MAX_COLUMNS = 100  # The cost of a window is cubic in the column count.
_KERNEL_CALLS_PER_TASK = 8


def fit_rolling_windows(
    problem: RegressionProblem, window: int | None, min_rows: int | None, *, with_keys: bool
) -> pl.DataFrame:
    """Tabulate, for each row, the fit of the window that ends there and the forecast from the previous window.

    Args:
        problem: The table and the design.
        window: The rows per window, or None for an expanding window.
        min_rows: The minimum observation count of a fitted window. By default, a rolling window must be full.
        with_keys: Whether to prepend the entity and time columns.
    """
    design = problem.design
    timeline = design.timeline
    _validate_design(design)
    request = reduce(
        ColumnRequest.union,
        map(problem.table.create_group_request, timeline.column_names),
        design.build_column_request(),
    )
    batch = collect_batch(problem.table, request)
    time_index = TimeIndex.from_batch(batch, replace(timeline, step=TimeStep(1.0, "row")))
    design_spec = compute_design_statistics(problem.table, design)[1].design_spec
    if len(design_spec.column_keys) > _MAX_COLUMNS:
        raise FitlineError(
            f"Rolling windows support at most {_MAX_COLUMNS} columns; got {len(design_spec.column_keys):,}. "
            "Use fewer terms."
        )
    ordered_rows = design.prepare_batch(
        batch if time_index.periods is None else batch.take_rows(time_index.sorted_row_indices)
    )
    result = _fit_ordered_rows(design_spec, ordered_rows, time_index.entity_starts, window, min_rows)
    if time_index.periods is not None:
        result = _restore_row_order(result, time_index, batch.row_count)
    if not with_keys or not timeline.column_names:
        return result
    key_frame = collect_frame(problem.table, timeline.column_names)
    return key_frame.rename(lambda name: make_unique_column_name(name, result.columns)).hstack(result)


def _fit_ordered_rows(
    design_spec: DesignSpec, rows: Batch, entity_starts: Ints, window: int | None, min_rows: int | None
) -> pl.DataFrame:
    """Fit the windows of `rows`, which are sorted by entity and time."""
    formula = design_spec.design.formula
    first_index = formula.first_reported_index
    windows = _WindowLayout(entity_starts, rows.row_count, window)
    inputs, offset = _build_window_inputs(design_spec, rows)
    observation_counts = windows.sum_counts(inputs.counts)
    if window and not min_rows:
        has_enough_rows = windows.is_full
    else:
        has_enough_rows = observation_counts >= (min_rows or len(design_spec.column_keys) - first_index)
    if not has_enough_rows.any():
        warn(
            f"No window has enough rows to be fitted: the largest has {observation_counts.max(initial=0):,.0f}. "
            "Reduce `window` or `min_rows`."
        )
    results = _solve_windows(inputs._replace(counts=np.where(has_enough_rows, observation_counts, 0.0)), windows)
    _refit_inaccurate_windows(design_spec, rows, windows, results)

    names = [f"{statistic}[{name}]" for statistic in ("coef", "se") for name in design_spec.column_names[first_index:]]
    statistics = dict(zip([*names, "r2"], results.statistics[:-1], strict=True))
    forecasts = formula.transform.inverse(np.r_[np.nan, results.statistics[-1, :-1]] + offset)
    forecasts[entity_starts] = np.nan
    return pl.DataFrame({"n": observation_counts.astype(np.int64), **statistics}).with_columns(forecast=forecasts)


def _restore_row_order(result: pl.DataFrame, time_index: TimeIndex, row_count: int) -> pl.DataFrame:
    """Return `result` in the table's row order. A row with a missing time gets n = 0 and NaN statistics."""
    empty_row = pl.DataFrame(dict.fromkeys(result.columns, np.nan) | {"n": 0})
    result_indices = np.full(row_count, result.height)
    result_indices[time_index.row_order] = np.arange(result.height)
    return pl.concat([result, empty_row])[result_indices]


def _validate_design(design: Design) -> None:
    if not design.formula.has_only_ordinary_terms:
        raise FitlineError(
            "Rolling windows do not support fixed effects, random effects or instruments. "
            "To fit each entity separately, pass panel=."
        )
    if design.has_learned_state:
        raise FitlineError(
            "Knots, ranges and automatic preprocessing are learned from all rows, which would leak future data into "
            "each window. Write a formula without learned terms, such as 'y ~ x + x^2'."
        )


@dataclass(frozen=True)
class _WindowLayout:
    """The windows of rows that are sorted by entity and time. `window_size` is None for expanding windows."""

    entity_starts: Ints
    row_count: int
    window_size: int | None

    @cached_property
    def window_starts(self) -> Ints:
        """The first row of the window that ends at each row."""
        entity_starts = np.repeat(self.entity_starts, np.diff(self.entity_starts, append=self.row_count))
        return np.maximum(entity_starts, self._compute_unclipped_starts()) if self.window_size else entity_starts

    @property
    def is_full(self) -> Mask:
        """Whether each rolling window has `window_size` rows."""
        return np.asarray(self.window_starts == self._compute_unclipped_starts())

    def _compute_unclipped_starts(self) -> Ints:
        first_start = 1 - (self.window_size or 0)
        return np.arange(first_start, first_start + self.row_count)

    def sum_counts(self, counts: Floats) -> Floats:
        """Sum `counts` over each window. Integer prefix sums have no cancellation error."""
        prefix_sums = np.r_[0, counts.astype(np.int64).cumsum()]
        return np.asarray((prefix_sums[1:] - prefix_sums[self.window_starts]).astype(np.float64))

    def split_into_blocks(self) -> Ints:
        """Split each entity into blocks of `window_size` rows.

        Returns:
            Each block's start, its entity's start, and its exclusive end, shape (3, block_count).
        """
        entity_ends = np.r_[self.entity_starts[1:], self.row_count]
        block_size = self.window_size or self.row_count
        block_counts = (entity_ends - self.entity_starts + block_size - 1) // block_size
        entities = np.repeat(np.arange(len(entity_ends)), block_counts)
        first_blocks = np.cumsum(block_counts) - block_counts
        index_within_entity = np.arange(len(entities)) - first_blocks[entities]
        block_starts = self.entity_starts[entities] + block_size * index_within_entity
        block_ends = np.minimum(block_starts + block_size, entity_ends[entities])
        return np.array([block_starts, self.entity_starts[entities], block_ends])


def _build_window_inputs(design_spec: DesignSpec, rows: Batch) -> tuple["WindowInputs", Floats | float]:
    """Return the kernel inputs, with `counts` per row rather than per window, and the formula's offset."""
    from fitline.linalg.rolling_givens import WindowInputs

    design = design_spec.design
    first_index = design.formula.first_reported_index
    design_batch = encode_features(design, rows)
    weights, counts = get_weights_and_counts(design.weighting, rows)
    offset = 0.0 if design_batch.offset is None else design_batch.offset
    if design_batch.dummy_groups:
        features = list(build_dense_matrix(design_batch, design_spec)[0, 1:])
    else:
        features = [components[0] for components in design_batch.dense_columns]
    target = evaluate_node(design.formula.target, rows) - offset
    values = np.array([np.ones(design_batch.row_count), *features, target][first_index:])

    complete_batch = select_complete_cases(design, rows)[0]
    if complete_batch is rows:
        row_counts = np.ones(design_batch.row_count)
    else:
        row_counts = np.isin(rows.row_indices, complete_batch.row_indices).astype(np.float64)
    if counts is not None:
        row_counts = np.nan_to_num(counts) * row_counts
    total_weights = row_counts if weights is None else np.nan_to_num(weights) * row_counts

    target_epsilon = design.schemas[design.formula.target_column].machine_epsilon
    epsilon = np.r_[compute_column_rounding(design_spec).epsilon[first_index:], target_epsilon]
    is_dummy = np.array([*(bool(levels) for _, levels in design_spec.column_keys[first_index:]), False])
    return WindowInputs(values, total_weights, row_counts, epsilon, is_dummy, has_constant=first_index == 0), offset


def _choose_block_origins(inputs: "WindowInputs", blocks: Ints) -> Floats:
    """Choose a weighted row of each block's windows as its center, shape (column_count, block_count)."""
    origins = np.zeros((len(inputs.values), blocks.shape[1]))
    if not inputs.has_constant:
        return origins
    weighted_rows = np.flatnonzero(inputs.weights)
    if len(weighted_rows):
        block_starts, entity_starts, _ = blocks
        indices = np.searchsorted(weighted_rows, block_starts, side="right") - 1
        precedes_entity = (indices < 0) | (weighted_rows[indices] < entity_starts)
        indices[precedes_entity] += 1
        origins[1:] = inputs.values[1:, weighted_rows[indices.clip(max=len(weighted_rows) - 1)]]
    return origins


def _solve_windows(inputs: "WindowInputs", windows: _WindowLayout) -> "WindowResults":
    from fitline.linalg.rolling_givens import WindowResults, choose_lane_count, solve_blocks

    column_count = len(inputs.values)
    blocks = windows.split_into_blocks()
    block_count = blocks.shape[1]
    window_size = min(windows.window_size or 0, windows.row_count)
    statistics = np.full((2 * column_count, windows.row_count), np.nan)
    results = WindowResults(statistics, np.zeros(windows.row_count, dtype=bool))
    origins = _choose_block_origins(inputs, blocks)
    lane_count = choose_lane_count(column_count, window_size)
    blocks_per_task = _KERNEL_CALLS_PER_TASK * lane_count

    def solve_task(first_block: int) -> None:
        for start in range(first_block, min(first_block + blocks_per_task, block_count), lane_count):
            lanes = slice(start, start + lane_count)
            solve_blocks(inputs, blocks[:, lanes].copy(), origins[:, lanes].copy(), window_size, results)

    list(map_in_threads(solve_task, range(0, block_count, blocks_per_task)))
    return results


def _refit_inaccurate_windows(
    design_spec: DesignSpec, rows: Batch, windows: _WindowLayout, results: "WindowResults"
) -> None:
    """Refit, in place, the windows that would have fewer than nine correct digits or that lack the reference level."""
    needs_refit = results.needs_refit
    if build_raw_power_transform(design_spec) is not None:
        needs_refit = needs_refit | np.isfinite(results.statistics[0])
    last_rows = np.flatnonzero(needs_refit).tolist()
    for window_number, last_row in enumerate(last_rows, 1):
        progress.report_progress(f"Refitting window {window_number:,} of {len(last_rows):,} exactly")
        results.statistics[:, last_row] = np.nan
        with suppress(FormulaError):  # The formula names a reference level that the window lacks.
            _refit_window(design_spec, rows, windows.window_starts[last_row], last_row, results.statistics[:, last_row])


def _refit_window(design_spec: DesignSpec, rows: Batch, first_row: int, last_row: int, output: Floats) -> None:
    """Write one window's coefficients, standard errors, R² and next-row forecast into `output`."""
    design = design_spec.design
    first_index = design.formula.first_reported_index
    window_rows = rows.take_rows(np.arange(first_row, last_row + 1))
    table = MemoryTable({name: window_rows.get_series(name) for name in window_rows.columns}, window_rows.schemas)
    table.sentinel_policy = "keep"
    fit = fit_problem(ModelSpec(str(design.formula)), RegressionProblem(table, design))
    coefficients = build_reported_contrast(fit.design_spec, fit.solution).compute_inference_columns(
        fit.covariance, 0.95
    )
    indices = np.array(
        [design_spec.index_by_key[key] - first_index for key in fit.design_spec.column_keys[first_index:]]
    )
    coefficient_count = len(design_spec.column_keys) - first_index
    output[indices] = coefficients["estimate"][first_index:]
    output[indices + coefficient_count] = coefficients["std_error"][first_index:]
    next_row = fit.evaluate_all_rows(rows.take_rows(np.array([min(last_row + 1, rows.row_count - 1)])))
    offset = 0.0 if next_row.design_batch.offset is None else next_row.design_batch.offset[0]
    output[-2] = compute_explained_fraction(fit)
    output[-1] = next_row.fitted_values[0] - offset
