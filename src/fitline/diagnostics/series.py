"""The target and its fitted values, sorted by entity and time, for time-series plots."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from fitline.arrays import Floats, Ints
from fitline.data.batch import Batch
from fitline.data.table import Table
from fitline.data.views import merge_variant_levels
from fitline.formula.operations import evaluate_node
from fitline.results.fitted_model import FittedModel


@dataclass(frozen=True)
class FittedSeries:
    """Values on the formula's scale, averaged within each entity and period.

    `entity_starts` has the first index of each of `entities` in `times`, `observed` and `fitted`.
    """

    entities: pl.Series
    entity_starts: Ints
    times: Floats
    observed: Floats
    fitted: Floats

    @staticmethod
    def from_table(fit: FittedModel, table: Table, order: str | None, panel: str | None) -> "FittedSeries":
        """Collect the rows that have a time and a target. If `order` is None, the time is the row number."""
        table = merge_variant_levels(table, [panel] if panel else [])

        def evaluate_batch(batch: Batch) -> pl.DataFrame:
            rows = fit.evaluate_all_rows(batch)
            columns = {
                "entity": batch.get_categorical(panel).to_series()
                if panel
                else np.zeros(batch.row_count, dtype=np.int8),
                "time": batch.get_numbers(order) if order else batch.row_indices + 1.0,
                "observed": evaluate_node(fit.design.formula.target, rows.batch),
                "fitted": rows.fitted_values,
            }
            return pl.DataFrame(columns, nan_to_null=True)

        request = fit.design.build_column_request().with_columns(order).union(table.create_group_request(panel))
        frame = pl.concat(table.map_batches(request, evaluate_batch)).drop_nulls(["entity", "time", "observed"])
        frame = frame.group_by("entity", "time").mean().sort("entity", "time")
        entity_starts = frame["entity"].is_first_distinct().arg_true()
        return FittedSeries(
            entities=frame["entity"][entity_starts],
            entity_starts=entity_starts.to_numpy().astype(np.intp),
            times=frame["time"].to_numpy(),
            observed=frame["observed"].to_numpy(),
            fitted=frame["fitted"].to_numpy(),
        )
