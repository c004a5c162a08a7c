"""Per-row notes that explain why a prediction is missing or less reliable, and warnings that count those rows."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

import numpy as np
import polars as pl

from fitline.arrays import Mask
from fitline.covariance.contrast import ESTIMABILITY_TOLERANCE, compute_standardized_aliases
from fitline.design.accumulation import get_untransformed_ranges
from fitline.design.complete_cases import iter_missing_masks, iter_non_finite_masks
from fitline.design.fitted_rows import FittedRows
from fitline.design.missing_values import MISSING_LEVEL
from fitline.errors import format_count, warn
from fitline.formula.expression import Node, get_input_columns
from fitline.formula.operations import evaluate_categorical, format_node
from fitline.results.fitted_model import FittedModel


class _RowWarning(NamedTuple):
    """The rows that a warning applies to, and one message for all of them or one for each row of the batch."""

    mask: Mask
    message: str | pl.Series


def build_row_notes(fit: FittedModel, rows: FittedRows) -> pl.Series:
    """Return each row's warnings joined by semicolons, or null for a row without any."""
    row_warnings = [
        *_find_undefined_inputs(fit, rows),
        *_find_unseen_levels(fit, rows),
        *_find_unknown_fixed_effects(fit, rows),
        *_find_unseen_groups(rows),
        *_find_imputed_values(fit, rows),
        *_find_extrapolations(fit, rows),
        *_find_non_estimable_rows(fit, rows),
    ]
    notes = pl.Series("note", dtype=pl.String).clear(rows.batch.row_count)
    if not row_warnings:
        return notes
    indices = np.flatnonzero(np.any([warning.mask for warning in row_warnings], axis=0))
    expressions = []
    for mask, message in row_warnings:
        selected_message = message if isinstance(message, str) else message[indices]
        expressions.append(pl.when(pl.Series(mask[indices])).then(pl.lit(selected_message)))
    joined_messages = pl.select(pl.concat_str(expressions, separator="; ", ignore_nulls=True)).to_series()
    return notes.scatter(indices, joined_messages)


def _find_undefined_inputs(fit: FittedModel, rows: FittedRows) -> Iterator[_RowWarning]:
    """Find missing values, and expressions that are not finite although none of their inputs is missing."""
    if not np.isnan(rows.fitted_values).any():
        return
    missing_masks = dict(iter_missing_masks(fit.design, rows.batch, include_target=False))
    for name, is_missing in missing_masks.items():
        yield _RowWarning(is_missing, f"{name} is missing")
    for node, is_undefined in iter_non_finite_masks(fit.design, rows.batch, include_target=False):
        input_masks = [missing_masks[name] for name in get_input_columns(node) if name in missing_masks]
        is_domain_error = is_undefined & ~np.any(input_masks, axis=0)
        if is_domain_error.any():
            yield _RowWarning(is_domain_error, f"{format_node(node)} is not a finite number")


def _find_unseen_levels(fit: FittedModel, rows: FittedRows) -> Iterator[_RowWarning]:
    consequence = ", so its average effect is used" if fit.design.imputation else ""
    for node, is_unseen in rows.unseen_level_masks.items():
        categorical = evaluate_categorical(node, rows.batch)
        name = format_node(node.args[0])
        messages = []
        for level in categorical.levels:
            cause = "is missing" if level == MISSING_LEVEL else f"has the unseen level '{level}'"
            messages.append(f"{name} {cause}{consequence}")
        yield _RowWarning(is_unseen, categorical.rename_levels(messages).to_series())


def _find_unknown_fixed_effects(fit: FittedModel, rows: FittedRows) -> Iterator[_RowWarning]:
    fixed_effects = fit.design_spec.fixed_effects
    if not fixed_effects or rows.has_estimable_effects.all():
        return
    for factor, codes in zip(fixed_effects.factors, rows.fixed_effect_codes, strict=True):
        yield _RowWarning(codes < 0, f"{factor.name} is missing, or has a level with no estimated fixed effect")
    is_disconnected = ~rows.has_estimable_effects & (np.minimum.reduce(rows.fixed_effect_codes) >= 0)
    yield _RowWarning(is_disconnected, "these fixed-effect levels are not connected in the training data")


def _find_unseen_groups(rows: FittedRows) -> Iterator[_RowWarning]:
    for random_rows in rows.random_rows:
        if (random_rows.codes < 0).any():
            message = f"{random_rows.factor.name} is missing or unseen, so the population mean is used"
            yield _RowWarning(random_rows.codes < 0, message)


def _find_imputed_values(fit: FittedModel, rows: FittedRows) -> Iterator[_RowWarning]:
    imputation = fit.design.imputation
    if imputation:
        for column_index, is_imputed in rows.imputed_masks.items():
            yield _RowWarning(is_imputed, f"{imputation.column_names[column_index]} is missing and was imputed")


def _find_extrapolations(fit: FittedModel, rows: FittedRows) -> Iterator[_RowWarning]:
    # The design matrix's column extremes, where they are valid, save a scan of each column that is in range.
    has_extremes = not (np.isnan(rows.fitted_values).any() or fit.solution.linear_predictor.is_extended)
    batch_ranges = {}
    if has_extremes:
        batch_ranges = get_untransformed_ranges(
            fit.design, rows.design_matrix.design_batch, rows.design_matrix.column_ranges
        )
    for name, (minimum, maximum) in fit.training_summary.row_summary.ranges.items():
        if name in batch_ranges and minimum <= batch_ranges[name][0] and batch_ranges[name][1] <= maximum:
            continue
        values = rows.batch.get_numbers(name)
        is_outside = (values < minimum) | (values > maximum)
        if is_outside.any():
            message = f"{name} is outside the training range"
            if fit.design.schemas[name].dtype != "date":
                message += f" ({minimum:g} to {maximum:g})"
            yield _RowWarning(is_outside, message)


def _find_non_estimable_rows(fit: FittedModel, rows: FittedRows) -> Iterator[_RowWarning]:
    """Find the rows that violate a linear dependency of the training data.

    The message names the combination of levels if the dependency involves only factors, and else the aliased column.
    """
    no_rows = np.zeros(rows.batch.row_count, dtype=bool)
    is_imputed = np.any([no_rows, *rows.imputed_masks.values(), *rows.unseen_level_masks.values()], axis=0)
    violations = (rows.alias_deviations != 0) & ~is_imputed  # shape (alias_count, row_count)
    if not violations.any():
        return
    is_in_alias = np.abs(compute_standardized_aliases(fit.training_summary, fit.solution)[1]) > ESTIMABILITY_TOLERANCE
    aliased_columns = np.flatnonzero(~fit.solution.is_estimated[1:]) + 1
    consequence = ", so its effect is imputed" if fit.design.imputation else ""
    masks_by_factors: dict[tuple[Node, ...], Mask] = {}
    for alias_index in np.flatnonzero(violations.any(axis=1)):
        columns = np.flatnonzero(is_in_alias[:, alias_index]) + 1
        components = [fit.design.components[fit.design_spec.column_keys[column][0]] for column in columns]
        if any(component.numeric_factors for component in components):
            name = fit.design_spec.column_names[aliased_columns[alias_index]]
            message = f"{name} was aliased (collinear) in the training data but is not in this row{consequence}"
            yield _RowWarning(violations[alias_index], message)
        else:
            factors = tuple(dict.fromkeys(node for component in components for node in component.categorical_factors))
            masks_by_factors[factors] = violations[alias_index] | masks_by_factors.get(factors, no_rows)
    for factors, mask in masks_by_factors.items():
        assignments = [
            f"{format_node(node.args[0])} = " + evaluate_categorical(node, rows.batch).to_series() for node in factors
        ]
        combinations = reduce(lambda left, right: left + " and " + right, assignments)
        yield _RowWarning(mask, "the training data has no row with " + combinations + consequence)


@dataclass(frozen=True)
class RowWarningCounts:
    """The numbers of rows whose predictions need a warning.

    Attributes:
        unpredicted_count: Rows whose prediction is NaN.
        first_unpredicted: The location of the first of those rows, and the cause.
        imputed_count: Predicted rows with an imputed value, an unseen level or a non-estimable effect.
        extrapolated_count: Predicted rows with an input outside the training range.
    """

    unpredicted_count: int = 0
    first_unpredicted: str = ""
    imputed_count: int = 0
    extrapolated_count: int = 0

    @staticmethod
    def from_rows(fit: FittedModel, rows: FittedRows, *, include_predicted: bool = False) -> "RowWarningCounts":
        """Count the unpredicted rows of a batch and, with `include_predicted`, the imputed and extrapolated rows."""
        is_unpredicted = np.isnan(rows.predictions)
        counts = RowWarningCounts()
        if is_unpredicted.any():
            first_index = int(is_unpredicted.argmax())
            first_row = rows.with_batch(rows.batch.take_rows(np.array([first_index])))
            cause = build_row_notes(fit, first_row)[0] or "a value is too large"
            counts = RowWarningCounts(int(is_unpredicted.sum()), f"{rows.batch.describe_row(first_index)}: {cause}")
        if not include_predicted:
            return counts
        is_imputed = np.any(
            [*rows.imputed_masks.values(), *rows.unseen_level_masks.values(), rows.alias_deviations.any(axis=0)], axis=0
        )
        is_extrapolated = np.any([warning.mask for warning in _find_extrapolations(fit, rows)], axis=0)
        return replace(
            counts,
            imputed_count=int(np.count_nonzero(is_imputed & ~is_unpredicted)),
            extrapolated_count=int(np.count_nonzero(is_extrapolated & ~is_unpredicted)),
        )

    def merge(self, other: "RowWarningCounts") -> "RowWarningCounts":
        """Add the counts of later rows."""
        return RowWarningCounts(
            self.unpredicted_count + other.unpredicted_count,
            self.first_unpredicted or other.first_unpredicted,
            self.imputed_count + other.imputed_count,
            self.extrapolated_count + other.extrapolated_count,
        )

    def emit_warnings(self) -> None:
        """Emit one warning for the unpredicted rows, and one for the imputed and extrapolated rows."""
        if self.unpredicted_count:
            warn(
                f"{format_count(self.unpredicted_count, 'row')} could not be predicted and got NaN. "
                f"The first is {self.first_unpredicted}."
            )
        counts = {
            "partly imputed, for a missing value or an unseen level": self.imputed_count,
            "outside the training range": self.extrapolated_count,
        }
        clauses = []
        for description, count in counts.items():
            if count:
                verb = "was" if count == 1 else "were"
                clauses.append(f"{format_count(count, 'row')} {verb} {description}")
        if clauses:
            warn(f"{'; '.join(clauses)}. The column `note` identifies them.")
