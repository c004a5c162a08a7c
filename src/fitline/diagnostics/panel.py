"""The correlation of residuals within an entity, such as a person or a firm."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fitline.arrays import Floats, divide_or_nan
from fitline.data.batch import Batch
from fitline.data.groups import hash_groups
from fitline.data.ordering import prepend_sort_keys, sort_by_key
from fitline.data.table import Table
from fitline.design.fitted_rows import build_fitted_rows_request
from fitline.results.fitted_model import FittedModel

_DISCARDED_HASH_BITS = np.uint64(11)  # Leaves 53 bits, which a float64 represents exactly.
_DEMEANED_FRACTION = 0.9  # If each entity's residuals sum to zero, their pair products sum to −1 times their squares.


class PairCorrelation(NamedTuple):
    """The mean product of pairs of standardized residuals, in excess of its expectation under independence."""

    correlation: float
    pair_count: float

    @property
    def z_score(self) -> float:
        """The score statistic, which is approximately standard normal under independence."""
        return self.correlation * math.sqrt(self.pair_count)


@dataclass(frozen=True)
class PanelSums:
    """The residual correlation within an entity: of any two rows (`intraclass`) and of consecutive rows (`serial`)."""

    entity_column: str
    intraclass: PairCorrelation
    serial: PairCorrelation
    mean_entity_size: float  # over the rows, so that large entities count more


def compute_panel_sums(fit: FittedModel, table: Table, panel: str, order: str | None) -> PanelSums:
    """Sort the residuals by the `panel` and `order` columns, and sum their products within each entity."""
    request = build_fitted_rows_request(fit.design_spec).union(table.create_group_request(panel)).with_columns(order)

    def key_by_entity_and_time(batch: Batch) -> Floats:
        rows = fit.evaluate_rows_with_target(batch.take_rows(~batch.find_missing(panel)))
        entities = (hash_groups(rows.batch, [panel]) >> _DISCARDED_HASH_BITS).astype(np.float64)
        times = rows.batch.row_indices if order is None else np.nan_to_num(rows.batch.get_numbers(order))
        return prepend_sort_keys(entities + 1j * times, [fit.compute_scores(rows.pearson_residuals)])

    row_count = square_sum = pair_sum = ordered_pair_count = adjacent_sum = adjacent_count = 0.0
    for entities, _, residuals in sort_by_key(table.map_batches(request, key_by_entity_and_time)):
        is_same_entity = entities[1:] == entities[:-1]
        entity_starts = np.flatnonzero(np.r_[True, ~is_same_entity])
        entity_sizes = np.diff(entity_starts, append=len(residuals))
        entity_sums = np.add.reduceat(residuals, entity_starts)
        chunk_square_sum = residuals @ residuals
        row_count += len(residuals)
        square_sum += chunk_square_sum
        pair_sum += entity_sums @ entity_sums - chunk_square_sum
        ordered_pair_count += entity_sizes @ (entity_sizes - 1)
        adjacent_sum += (residuals[1:] * residuals[:-1]) @ is_same_entity
        adjacent_count += is_same_entity.sum()
    intraclass_correlation = float(divide_or_nan(pair_sum * row_count, ordered_pair_count * square_sum))
    serial_correlation = float(divide_or_nan(adjacent_sum * row_count, adjacent_count * square_sum))
    # A model that fits each entity's mean induces a negative correlation between that entity's residuals.
    if intraclass_correlation < 0:
        intraclass_correlation = 0.0
        if fit.design_spec.random_effects:  # which fit only a part of each mean
            serial_correlation -= pair_sum * row_count / (ordered_pair_count * square_sum)
        elif pair_sum < -_DEMEANED_FRACTION * square_sum:
            serial_correlation += (row_count - adjacent_count) / max(adjacent_count, 1)
    serial = PairCorrelation(serial_correlation, adjacent_count) if order else PairCorrelation(0.0, 0.0)
    return PanelSums(
        panel,
        PairCorrelation(intraclass_correlation, ordered_pair_count / 2),
        serial,
        1 + ordered_pair_count / max(row_count, 1),
    )
