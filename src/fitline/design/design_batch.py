"""Numeric encoding of a batch.

Categorical columns remain integer codes with keys that contain their labels, so batches need no shared level list.
The first axis of a numeric column indexes its extended-precision components: there is one, unless it is encoded with
`exact=True`.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import reduce

import numpy as np

from fitline.arrays import Floats, Ints, Mask
from fitline.data.batch import Batch
from fitline.data.categorical import Categorical, compact_codes
from fitline.design.complete_cases import get_weights_and_counts, select_complete_cases, validate_finite_values
from fitline.design.design import Design, TermComponent
from fitline.errors import DataError
from fitline.formula.operations import evaluate_categorical, evaluate_extended_precision, evaluate_node, is_categorical
from fitline.linalg import extended
from fitline.linalg.sufficient_statistics import ColumnKey

CONSTANT_KEY: ColumnKey = (-1, ())
TARGET_KEY: ColumnKey = (-2, ())


@dataclass(frozen=True)
class DummyColumns:
    """The dummy columns of one term component, stored sparsely: each row has an entry in one column.

    Attributes:
        codes: Each row's index into `keys`, or −1 for a missing value, shape (row_count,).
        values: Each row's entry, shape (component_count, row_count). None means that all entries are 1.
    """

    keys: tuple[ColumnKey, ...]
    codes: Ints
    values: Floats | None = None

    def to_dense(self) -> Floats:
        """Return the columns as an array of shape (component_count, column_count, row_count)."""
        indicators: Mask = self.codes == np.arange(len(self.keys))[:, None]
        if self.values is None:
            return indicators[None].astype(np.float64)
        return indicators * self.values[:, None]

    def take(self, row_indices: Ints) -> "DummyColumns":
        """Return the selected rows."""
        values = None if self.values is None else self.values.take(row_indices, axis=1)
        return DummyColumns(self.keys, self.codes[row_indices], values)


@dataclass(frozen=True)
class DesignBatch:
    """The encoded rows of a batch.

    Attributes:
        dense_columns: One array of shape (component_count, row_count) for each of `dense_keys`.
        dummy_groups: The columns of each term component that has a categorical factor.
        weights: Precision weights, or None if all are 1.
        counts: Frequency counts, or None if all are 1.
        offset: The sum of the formula's offsets, which enters the linear predictor with a coefficient of 1.
    """

    batch: Batch
    dense_keys: tuple[ColumnKey, ...]
    dense_columns: tuple[Floats, ...]
    dummy_groups: tuple[DummyColumns, ...]
    target: Floats | None = None
    weights: Floats | None = None
    counts: Floats | None = None
    dropped_by_reason: Counter[str] = field(default_factory=Counter)
    offset: Floats | None = None

    @property
    def row_count(self) -> int:
        """The number of rows."""
        return self.batch.row_count

    @property
    def total_weights(self) -> Floats | None:
        """Each row's precision weight times its frequency count, or None if the batch has neither."""
        if self.weights is None:
            return self.counts
        if self.counts is None:
            return self.weights
        return self.weights * self.counts

    @property
    def observed_target(self) -> Floats:
        """The target. The batch must have been encoded with one."""
        assert self.target is not None
        return self.target

    @property
    def adjusted_target(self) -> Floats:
        """The target minus the offset."""
        return self.observed_target if self.offset is None else self.observed_target - self.offset

    @property
    def exact_adjusted_target(self) -> Floats:
        """The target minus the offset without rounding, shape (component_count, row_count)."""
        if self.offset is None:
            return self.observed_target[None]
        return np.array(extended.two_sum(self.observed_target, -self.offset))

    def take(self, row_indices: Ints) -> "DesignBatch":
        """Return the selected rows, without the raw input columns and the dropped row counts."""
        return DesignBatch(
            batch=replace(self.batch, columns={}).take_rows(row_indices),
            dense_keys=self.dense_keys,
            dense_columns=tuple(column.take(row_indices, axis=1) for column in self.dense_columns),
            dummy_groups=tuple(dummies.take(row_indices) for dummies in self.dummy_groups),
            target=None if self.target is None else self.target[row_indices],
            weights=None if self.weights is None else self.weights[row_indices],
            counts=None if self.counts is None else self.counts[row_indices],
            offset=None if self.offset is None else self.offset[row_indices],
        )


def encode_features(
    design: Design, batch: Batch, *, exact: bool = False, component_indices: Iterable[int] | None = None
) -> DesignBatch:
    """Encode the features of every row of a prepared batch, including rows with missing values.

    Args:
        exact: Whether to evaluate powers and products in extended precision.
        component_indices: The term components to encode, or None for all.
    """
    if component_indices is None:
        component_indices = range(len(design.components))
    dense_keys = []
    dense_columns = []
    dummy_groups = []
    for index in component_indices:
        component = design.components[index]
        values = _multiply_numeric_factors(component, batch, exact)
        if component.categorical_factors:
            factors = [evaluate_categorical(node, batch) for node in component.categorical_factors]
            dummy_groups.append(encode_dummies(index, factors, values))
        elif values is not None:
            dense_keys.append((index, ()))
            dense_columns.append(values)
    offsets = [evaluate_node(node, batch) for node in design.formula.offsets]
    offset = reduce(np.add, offsets) if offsets else None
    return DesignBatch(batch, tuple(dense_keys), tuple(dense_columns), tuple(dummy_groups), offset=offset)


def _encode_with_target(design: Design, batch: Batch, *, exact: bool = False) -> DesignBatch:
    features = encode_features(design, batch, exact=exact)
    target = evaluate_node(design.formula.target, batch)
    weights, counts = get_weights_and_counts(design.weighting, batch)
    return DesignBatch(
        batch,
        features.dense_keys,
        features.dense_columns,
        features.dummy_groups,
        target,
        weights,
        counts,
        offset=features.offset,
    )


def try_encode_unchecked(design: Design, batch: Batch) -> DesignBatch | None:
    """Encode every row without scanning the features and the target for missing values.

    The caller must check that its sums are finite. Returns None if that check could fail to detect an unusable row.
    """
    if not design.has_only_raw_columns or any(batch.find_missing(name).any() for name in design.auxiliary_columns):
        return None
    design_batch = _encode_with_target(design, design.prepare_batch(batch))
    weights = design_batch.weights
    if weights is None or 0 < weights.min() <= weights.max() < np.inf:
        return design_batch
    return None


def encode_complete_cases(design: Design, batch: Batch, *, exact: bool = False) -> DesignBatch:
    """Encode the features, target and weights of the complete cases. Raise `DataError` if a value is not finite."""
    complete_cases, dropped_by_reason = select_complete_cases(design, design.prepare_batch(batch))
    if exact or any(is_categorical(node) and not node.args[0].is_column for node in design.variables):
        validate_finite_values(design, complete_cases)
    with np.errstate(all="ignore"):
        design_batch = _encode_with_target(design, complete_cases, exact=exact)
        columns = [column[0] for column in design_batch.dense_columns]
        columns += [dummies.values[0] for dummies in design_batch.dummy_groups if dummies.values is not None]
        columns.append(design_batch.adjusted_target)
        for column in columns:
            is_finite = np.isfinite(column)
            if not is_finite.all():
                # This raises a more specific error if a single factor is the cause.
                validate_finite_values(design, complete_cases)
                location = complete_cases.describe_row(int(is_finite.argmin()))
                raise DataError(f"In {location}, a product of columns overflows float64. Rescale the columns.")
    return replace(design_batch, dropped_by_reason=dropped_by_reason)


def _multiply_numeric_factors(component: TermComponent, batch: Batch, exact: bool) -> Floats | None:
    """Return the product of the numeric factors, shape (component_count, row_count), or None if there are none."""
    factors = component.numeric_factors
    if not factors:
        return None
    if exact:
        return reduce(extended.multiply_elementwise, (evaluate_extended_precision(node, batch) for node in factors))
    if len(factors) == 1:
        return evaluate_node(factors[0], batch)[None]
    with np.errstate(all="ignore"):
        return reduce(np.multiply, (evaluate_node(node, batch) for node in factors))[None]


def encode_dummies(component_index: int, factors: list[Categorical], values: Floats | None) -> DummyColumns:
    """Create one dummy column for each combination of levels that occurs in the batch."""
    first_factor = factors[0]
    codes, used_codes = compact_codes(first_factor.codes, len(first_factor.levels))
    cells: list[tuple[str, ...]] = [(first_factor.levels[code],) for code in used_codes]
    for factor in factors[1:]:
        level_count = len(factor.levels)
        is_missing = (codes < 0) | (factor.codes < 0)
        pair_codes = np.where(is_missing, -1, codes * level_count + factor.codes)
        codes, used_codes = compact_codes(pair_codes, len(cells) * level_count)
        cells = [(*cells[code // level_count], factor.levels[code % level_count]) for code in used_codes]
    return DummyColumns(tuple((component_index, cell) for cell in cells), codes, values)
