"""Selection of the rows of a batch that can be fitted, and validation of their values."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from fitline.arrays import Floats, Mask
from fitline.data.batch import Batch
from fitline.design.design import Design, Weighting
from fitline.errors import DataError
from fitline.formula.expression import Node, get_input_columns
from fitline.formula.operations import evaluate_node, explain_non_finite_value, is_categorical, is_missing_indicator

# Every other reason for dropping a row is a column name. The NUL prefix prevents a collision.
ZERO_WEIGHT_REASON = "\0zero weight"


def get_value_columns(design: Design) -> tuple[str, ...]:
    """Return the feature columns whose values are used, excluding those used only in missing-value indicators."""
    return get_input_columns(*(node for node in design.expressions if not is_missing_indicator(node)))


def iter_missing_masks(design: Design, batch: Batch, *, include_target: bool) -> Iterator[tuple[str, Mask]]:
    """Yield the name and missing-value mask of each required column that has missing values.

    With `include_target`, the target, weighting and auxiliary columns are required too.
    """
    names = get_value_columns(design)
    target_and_weights = (design.formula.target_column, *design.weighting.column_names)
    numeric_names = {*design.numeric_inputs, *target_and_weights}
    if include_target:
        names = (*names, *target_and_weights, *design.auxiliary_columns)
    for name in dict.fromkeys(names):
        is_missing = batch.find_missing(name, numeric=name in numeric_names)
        if is_missing.any():
            yield name, is_missing


def select_complete_cases(design: Design, batch: Batch) -> tuple[Batch, Counter[str]]:
    """Return the rows with no missing value and a nonzero weight, and the number of dropped rows by reason."""
    masks_by_reason = dict(iter_missing_masks(design, batch, include_target=True))
    for name in design.weighting.column_names:
        _validate_weights(design.weighting, name, batch)
        is_zero = batch.get_numbers(name) == 0
        if is_zero.any():
            masks_by_reason[ZERO_WEIGHT_REASON] = is_zero | masks_by_reason.get(ZERO_WEIGHT_REASON, False)
    if not masks_by_reason:
        return batch, Counter()
    dropped_by_reason = Counter({reason: int(np.count_nonzero(mask)) for reason, mask in masks_by_reason.items()})
    is_dropped = np.any(list(masks_by_reason.values()), axis=0)
    return batch.take_rows(~is_dropped), dropped_by_reason


def _validate_weights(weighting: Weighting, column_name: str, batch: Batch) -> None:
    values = batch.get_numbers(column_name)
    is_invalid = (values < 0) | np.isinf(values)
    requirement = "Weights must be finite and non-negative."
    if column_name == weighting.count_column:
        is_invalid |= values > np.floor(values)
        requirement = "Counts must be non-negative integers; for precision weights, use `weights`."
    if is_invalid.any():
        row_index = int(is_invalid.argmax())
        raise DataError(f"`{column_name}` is {values[row_index]:g} in {batch.describe_row(row_index)}. {requirement}")


def get_weights_and_counts(weighting: Weighting, batch: Batch) -> tuple[Floats | None, Floats | None]:
    """Return the precision weights and the frequency counts. None means that all values are 1."""
    weights = None if weighting.weight_column is None else batch.get_numbers(weighting.weight_column)
    counts = None if weighting.count_column is None else batch.get_numbers(weighting.count_column)
    return weights, counts


def iter_non_finite_masks(design: Design, batch: Batch, *, include_target: bool) -> Iterator[tuple[Node, Mask]]:
    """Yield each numeric expression that has non-finite values, with the mask of those rows."""
    nodes = [node.args[0] if is_categorical(node) else node for node in design.expressions]
    if include_target:
        nodes.append(design.formula.target)
    numeric_names = (*design.numeric_inputs, design.formula.target_column)
    for node in nodes:
        if not node.is_column or node.name in numeric_names:
            is_non_finite = ~np.isfinite(evaluate_node(node, batch))
            if is_non_finite.any():
                yield node, is_non_finite


def validate_finite_values(design: Design, batch: Batch) -> None:
    """Raise `DataError` if a batch of complete cases has an infinity or a value outside a function's domain."""
    violation = next(iter_non_finite_masks(design, batch, include_target=True), None)
    if violation is None:
        return
    node, is_non_finite = violation
    row_index = int(is_non_finite.argmax())
    is_log_of_zero = node.op == "log" and evaluate_node(node.args[0], batch)[row_index] == 0
    hint = "; log1p() accepts zero" if is_log_of_zero else ""
    cause = explain_non_finite_value(node, batch.take_rows(np.array([row_index])))
    raise DataError(
        f"In {batch.describe_row(row_index)}, {cause}. Correct or remove that row, or change the term{hint}."
    )
