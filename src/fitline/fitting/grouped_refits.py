"""A model for each group, for fits that need more than sufficient statistics. All rows are loaded into memory."""

import math

import numpy as np
import polars as pl

from fitline.data.collect import load_into_memory
from fitline.data.groups import encode_groups
from fitline.data.memory import MemoryTable
from fitline.errors import DataError, Unavailable
from fitline.estimators.base import RegressionProblem
from fitline.fitting.grouped import get_group_keys, insert_group_column, warn_missing_group_keys
from fitline.fitting.pipeline import FitPlan, fit_problem
from fitline.postestimation.statistics import compute_coefficient_table

_STATISTIC_COLUMNS = ("estimate", "std_error", "p_value")


def refit_groups(plan: FitPlan, by: str) -> pl.DataFrame:
    """Fit the plan to each group of column `by`, and return a table with the columns of `grouped.fit_groups`."""
    design = plan.problem.design
    table = plan.problem.table
    batch = load_into_memory(table, design.build_column_request().union(table.create_group_request(by))).to_batch()
    group_codes = encode_groups(batch, by).codes
    row_order = np.argsort(group_codes, kind="stable")
    group_row_counts = np.bincount(group_codes + 1)  # the code of a missing key is −1
    missing_key_indices, *indices_by_group = np.split(row_order, np.cumsum(group_row_counts)[:-1])
    warn_missing_group_keys(len(missing_key_indices), by)

    frames = []
    for row_indices in filter(len, indices_by_group):
        group_batch = batch.take_rows(row_indices)
        group_table = MemoryTable(
            {name: group_batch.get_series(name) for name in group_batch.columns}, group_batch.schemas
        )
        frame = _fit_group(plan, RegressionProblem(group_table, design))
        keys = get_group_keys(group_batch.take_rows(np.zeros(frame.height, dtype=np.intp)), by)
        frames.append(insert_group_column(frame, keys, by))
    return pl.concat(frames, how="vertical_relaxed").sort(pl.first(), maintain_order=True)


def _fit_group(plan: FitPlan, problem: RegressionProblem) -> pl.DataFrame:
    """Return one group's coefficients, or a single row with the error message if its data cannot be fitted."""
    try:
        fit = fit_problem(plan.spec, problem)
    except DataError as error:
        missing_statistics = dict.fromkeys(_STATISTIC_COLUMNS, math.nan)
        return pl.DataFrame({"term": None, **missing_statistics, "n": problem.table.count(), "note": str(error)})
    note = f"no standard errors: {fit.covariance.reason}" if isinstance(fit.covariance, Unavailable) else None
    frame = compute_coefficient_table(fit, 0.95).select("term", *_STATISTIC_COLUMNS)
    return frame.with_columns(n=pl.lit(int(fit.training_summary.row_count), pl.Int64), note=pl.lit(note, pl.String))
