"""Average marginal effects: the mean change in the prediction, in the target's units, when one input changes."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import product
from typing import Any

import numpy as np
import polars as pl

from fitline.arrays import Floats, Ints, divide_or_nan
from fitline.covariance.contrast import Contrast
from fitline.data.aggregation import Aggregation, ColumnRequest
from fitline.data.batch import Batch, ColumnValues
from fitline.data.categorical import Categorical
from fitline.data.table import Table
from fitline.data.text_parsing import SECONDS_PER_DAY
from fitline.data.views import merge_variant_levels
from fitline.design.complete_cases import get_weights_and_counts
from fitline.design.design_matrix import requires_extended_precision
from fitline.design.missing_values import MISSING_LEVEL
from fitline.errors import FitlineError, Unavailable, suggest_name, validate_choice, validate_column_name
from fitline.formula.expression import Node, get_input_columns, make_column_node
from fitline.formula.operations import (
    evaluate_node,
    format_node,
    get_operation,
    get_override_column,
    is_categorical,
    is_condition,
)
from fitline.postestimation.counterfactual import Counterfactual, EffectSums
from fitline.results.fitted_model import FittedModel

Settings = Mapping[str, Any]  # the `at` argument: a value, or a sequence of values, for each input

LEVEL_CHANGE_SEPARATOR = " → "
_PER_UNIT_LABEL = "+1"
_RESULT_COLUMNS = ("column", "change", "effect", "ci_low", "ci_high", "percent")
_NUMERIC_LEVEL_PATTERN = r"-?\d{1,15}(\.\d+)?(e-\d+)?"


@dataclass(frozen=True)
class EffectInput:
    """A column or an expression whose values can be overridden.

    Attributes:
        node: The column or expression.
        component_indices: The term components that depend on it.
        levels: Its levels, with the reference level first. Empty if it is numeric.
    """

    node: Node
    component_indices: tuple[int, ...]
    levels: tuple[str, ...]

    @property
    def name(self) -> str:
        """The name that results show."""
        return format_node(self.node)

    def decode_levels(self, fit: FittedModel, codes: Ints) -> ColumnValues:
        """Convert indices into `levels` to column values of the input's type."""
        dtype = fit.design.schemas[self.node.name].dtype if self.node.is_column else "number"
        if dtype == "boolean" and MISSING_LEVEL not in self.levels:
            return np.array([float(level == "True") for level in self.levels])[codes]
        is_numeric = dtype == "number" and all(re.fullmatch(_NUMERIC_LEVEL_PATTERN, level) for level in self.levels)
        if is_numeric or not self.node.is_column:
            return np.array(self.levels, dtype=np.float64)[codes]
        return Categorical(codes, self.levels)


def list_effect_inputs(fit: FittedModel) -> list[EffectInput]:
    """List the inputs that have a marginal effect, in formula order. A factor with one level has none."""
    components_by_node: dict[Node, set[int]] = {}
    levels_by_node: dict[Node, tuple[str, ...]] = {}
    for index, component in enumerate(fit.design.components):
        for factor in component.factors:
            if is_categorical(factor):
                components_by_node.setdefault(factor.args[0], set()).add(index)
                levels_by_node[factor.args[0]] = tuple(fit.design_spec.get_level_counts(factor))
                continue
            for node in _iterate_overridable_nodes(factor):
                components_by_node.setdefault(node, set()).add(index)
                if is_condition(node):
                    levels_by_node[node] = ("0", "1")
                elif node.is_column and fit.design.schemas[node.name].dtype == "boolean":
                    levels_by_node.setdefault(node, ("False", "True"))
    for offset in fit.design.formula.offsets:
        for node in _iterate_overridable_nodes(offset):
            components_by_node.setdefault(node, set())
    _link_conditions_to_columns(components_by_node)
    for condition in filter(is_condition, list(components_by_node)):
        components = [fit.design.components[index] for index in components_by_node[condition]]
        if components and all(_is_hinge(component.factors, condition) for component in components):
            del components_by_node[condition]
    inputs = [
        EffectInput(node, tuple(sorted(indices)), levels_by_node.get(node, ()))
        for node, indices in components_by_node.items()
    ]
    return [effect_input for effect_input in inputs if len(effect_input.levels) != 1]


def _iterate_overridable_nodes(node: Node) -> Iterator[Node]:
    """Yield the outermost columns, conditions and date functions of an expression."""
    if node.is_column or is_condition(node) or get_operation(node).argument_type == "dates":
        yield node
    elif not get_operation(node).is_indicator:
        for argument in node.args:
            yield from _iterate_overridable_nodes(argument)


def _is_hinge(factors: tuple[Node, ...], condition: Node) -> bool:
    """Return whether a term uses a condition together with the condition's own column, as in (x - 2) * (x > 2)."""
    nodes = (node for factor in factors for node in _iterate_overridable_nodes(factor))
    return any(node.is_column and node.name in get_input_columns(condition) for node in nodes)


def _link_conditions_to_columns(components_by_node: dict[Node, set[int]]) -> None:
    """Add each condition's components to those of its columns that are inputs too, in place.

    A level test on such a column is removed, because the column's own effects cover it.
    """
    for condition in filter(is_condition, list(components_by_node)):
        for name in get_input_columns(condition):
            column = make_column_node(name)
            if column in components_by_node:
                components_by_node[column] |= components_by_node[condition]
        if condition.op == "is" and condition.args[0] in components_by_node:
            del components_by_node[condition]


def find_effect_input(fit: FittedModel, name: str) -> EffectInput:
    """Return the input called `name`, preferring an exact match to a case-insensitive one."""
    validate_column_name(name)
    inputs_by_name = {effect_input.name: effect_input for effect_input in list_effect_inputs(fit)}
    if name in inputs_by_name:
        return inputs_by_name[name]
    for input_name, effect_input in inputs_by_name.items():
        if input_name.casefold() == name.casefold():
            return effect_input
    raise FitlineError(f"The model has no input `{name}`. {suggest_name(name, inputs_by_name)}")


def make_unique_column_name(name: str, reserved_names: Collection[str]) -> str:
    """Name a result column after a column of the data, with the suffix `_level` if the result already uses `name`."""
    return f"{name}_level" if name in reserved_names else name


class _BinaryCheck(Enum):
    """Auxiliary sums for a numeric input with training range [0, 1], which may turn out to be binary."""

    ZERO_TO_ONE = auto()  # The effect to report if the input is binary.
    NOT_BINARY = auto()  # Present if some row has a value other than 0 and 1.


@dataclass(frozen=True)  # Dask would convert a NamedTuple key to a plain tuple.
class _EffectKey:
    """Identifies a change of an input in a group. A string `change` is the label in the result."""

    input_name: str
    change: str | _BinaryCheck
    group: str


_SumsByEffect = dict[_EffectKey, EffectSums]


@dataclass(frozen=True)
class _EffectAggregation(Aggregation[_SumsByEffect]):
    """Sums the effect of each change of each input, within each level of the column `by` if there is one."""

    fit: FittedModel
    steps: Mapping[str, float]
    by: str | None
    column_request: ColumnRequest
    settings: Mapping[str, ColumnValues]  # one value for each input column that is set

    @property
    def required_columns(self) -> ColumnRequest:
        return self.column_request

    def compute_batch(self, batch: Batch) -> _SumsByEffect:
        inputs = [effect_input for effect_input in list_effect_inputs(self.fit) if effect_input.name != self.by]
        first_row = np.zeros(batch.row_count, dtype=np.intp)
        batch = batch.with_columns({name: values[first_row] for name, values in self.settings.items()})
        if self.by is None:
            return self._sum_group(inputs, batch, "")
        labels = batch.get_categorical(self.by)
        sums: _SumsByEffect = {}
        for group in labels.count_levels():
            sums |= self._sum_group(inputs, batch.take_rows(labels.codes == labels.levels.index(group)), group)
        return sums

    def merge(self, earlier: _SumsByEffect, later: _SumsByEffect) -> _SumsByEffect:
        merged = dict(later)
        for key, sums in earlier.items():
            merged[key] = sums.merge(later[key]) if key in later else sums
        return merged

    def _sum_group(self, inputs: list[EffectInput], batch: Batch, group: str) -> _SumsByEffect:
        """Sum the effects over the rows of one group that have a prediction."""
        observed = self.fit.evaluate_all_rows(batch)
        is_undefined = np.isnan(observed.fitted_values)
        if is_undefined.any():
            observed = observed.with_batch(observed.batch.take_rows(~is_undefined))
        counts = _compute_row_counts(self.fit, observed.batch)

        # A categorical expression is held fixed while a column inside it changes. So is a condition, for a slope.
        fixed_categories: dict[str, ColumnValues] = {}
        fixed_conditions: dict[str, ColumnValues] = {}
        for effect_input in inputs:
            node = effect_input.node
            if effect_input.levels and not node.is_column:
                fixed_columns = fixed_conditions if is_condition(node) else fixed_categories
                fixed_columns[get_override_column(node)] = evaluate_node(node, observed.batch)

        sums_by_effect: _SumsByEffect = {}
        for effect_input in inputs:
            node = effect_input.node
            name = effect_input.name
            indices = effect_input.component_indices
            counterfactual = Counterfactual(self.fit, observed, node, indices, fixed_categories)
            if effect_input.levels:
                changes = self._sum_level_changes(counterfactual, effect_input, counts)
            else:
                if fixed_conditions and name not in self.steps:
                    all_fixed = fixed_categories | fixed_conditions
                    slope_counterfactual = Counterfactual(self.fit, observed, node, indices, all_fixed)
                else:
                    slope_counterfactual = counterfactual
                values = evaluate_node(node, observed.batch)
                changes = self._sum_numeric_changes(counterfactual, slope_counterfactual, effect_input, values, counts)
            for change, sums in changes:
                sums_by_effect[_EffectKey(name, change, group)] = sums
        return sums_by_effect

    def _sum_level_changes(
        self, counterfactual: Counterfactual, effect_input: EffectInput, counts: Floats
    ) -> Iterator[tuple[str | _BinaryCheck, EffectSums]]:
        """Yield the change from the reference level to each other level."""
        reference_level, *other_levels = effect_input.levels
        reference = counterfactual.predict_at(effect_input.decode_levels(self.fit, np.full(len(counts), 0)))
        labels = [reference_level + LEVEL_CHANGE_SEPARATOR + level for level in other_levels]
        if counterfactual.is_additive_factor:
            level_count = len(effect_input.levels)
            levels = effect_input.decode_levels(self.fit, np.arange(level_count))
            all_sums = counterfactual.sum_level_differences(reference, levels, level_count, counts)
            yield from zip(labels, all_sums, strict=True)
            return
        for code, label in enumerate(labels, start=1):
            scenario = counterfactual.predict_at(effect_input.decode_levels(self.fit, np.full(len(counts), code)))
            yield label, counterfactual.sum_differences(reference, scenario, counts, counts)

    def _sum_numeric_changes(
        self,
        counterfactual: Counterfactual,
        slope_counterfactual: Counterfactual,
        effect_input: EffectInput,
        values: Floats,
        counts: Floats,
    ) -> Iterator[tuple[str | _BinaryCheck, EffectSums]]:
        """Yield the change over the input's step, or else its slope, and the checks for a binary input."""
        training_range = self.fit.training_summary.row_summary.ranges.get(effect_input.node.name)
        step = self.steps.get(effect_input.name)
        if step is None:
            yield _PER_UNIT_LABEL, slope_counterfactual.sum_slopes(values, training_range or (0.0, 1.0), counts)
        else:
            before = counterfactual.predict_at(values)
            after = counterfactual.predict_at(values + step)
            defined_counts = np.where(np.isfinite(after.linear_predictor), counts, 0.0)
            yield f"{step:+g}", counterfactual.sum_differences(before, after, defined_counts, defined_counts)
        if training_range == (0, 1) and step in (None, 1):
            at_zero = counterfactual.predict_at(np.zeros(len(values)))
            at_one = counterfactual.predict_at(np.ones(len(values)))
            sums = counterfactual.sum_differences(at_zero, at_one, counts, counts)
            yield _BinaryCheck.ZERO_TO_ONE, sums
            if ((values != 0) & (values != 1)).any():
                yield _BinaryCheck.NOT_BINARY, sums


def _compute_row_counts(fit: FittedModel, batch: Batch) -> Floats:
    """Return each row's frequency weight, or 0 where its precision weight is 0. In a survey, its sampling weight."""
    weights, frequencies = get_weights_and_counts(fit.design.weighting, batch)
    if weights is not None and fit.covariance_estimator.has_sampling_weights:
        return np.nan_to_num(weights)
    counts = np.ones(batch.row_count) if frequencies is None else np.nan_to_num(frequencies)
    return counts if weights is None else np.where(weights != 0, counts, 0.0)


def resolve_settings(fit: FittedModel, at: Settings | None) -> dict[EffectInput, tuple[pl.Series, ColumnValues]]:
    """Convert the `at` argument to each input's labels and values."""
    if not isinstance(at, Mapping | None):
        raise FitlineError(f"`at` must map features to values, as in at={{'x': [2, 4]}}; got {at!r}.")
    settings: dict[EffectInput, tuple[pl.Series, ColumnValues]] = {}
    for name, given_values in (at or {}).items():
        effect_input = find_effect_input(fit, name)
        labels = [str(value) for value in np.atleast_1d(np.asarray(given_values, dtype=object))]
        if not labels:
            raise FitlineError(f"`at` has no values for `{name}`. Pass at least one.")
        if effect_input.levels:
            labels = [label if label in effect_input.levels else label.removesuffix(".0") for label in labels]
            for label in labels:
                validate_choice(f"at[{name!r}]", label, effect_input.levels)
            codes = np.array(list(map(effect_input.levels.index, labels)))
            settings[effect_input] = pl.Series(labels), effect_input.decode_levels(fit, codes)
            continue
        is_date = effect_input.node.is_column and fit.design.schemas[effect_input.name].dtype == "date"
        try:
            values = (
                np.array(labels, "datetime64[s]").astype(np.float64) / SECONDS_PER_DAY
                if is_date
                else np.array(labels, np.float64)
            )
        except ValueError:
            values = np.array([np.nan])
        if not np.isfinite(values).all():
            raise FitlineError(f"`at` must have {'ISO dates' if is_date else 'numbers'} for `{name}`; got {labels}.")
        settings[effect_input] = pl.Series(labels if is_date else values), values
    return settings


def compute_effects_at(
    fit: FittedModel, table: Table, level: float, steps: Mapping[str, float], by: str | None, at: Settings | None
) -> pl.DataFrame:
    """Tabulate the average effects for each combination of the values in `at`, to which every row is set."""
    choices = resolve_settings(fit, at)
    if any(effect_input.name == by or not effect_input.node.is_column for effect_input in choices):
        raise FitlineError("In effects, each key of `at` must be a column other than `by`.")
    frames = []
    for indices in product(*(range(len(labels)) for labels, _ in choices.values())):
        settings = {}
        label_columns = []
        for (effect_input, (labels, values)), index in zip(choices.items(), indices, strict=True):
            settings[effect_input.name] = values[index : index + 1]
            label_columns.append(
                pl.lit(labels[index]).alias(make_unique_column_name(effect_input.name, _RESULT_COLUMNS))
            )
        effects = compute_average_effects(fit, table, level, steps, by, settings)
        frames.append(effects.select("column", "change", *label_columns, pl.exclude("column", "change")))
    return pl.concat(frames)


def compute_average_effects(
    fit: FittedModel,
    table: Table,
    level: float,
    steps: Mapping[str, float] | None = None,
    by: str | None = None,
    settings: Mapping[str, ColumnValues] | None = None,
) -> pl.DataFrame:
    """Tabulate the average effect of each numeric input and each non-reference level, with delta-method intervals.

    The effect of a numeric input is its slope, or the discrete change over its entry in `steps`, or the change from 0
    to 1 if it has no other values. With `by`, the effects are averaged within each level of that column.
    """
    if by is not None:
        validate_column_name(by)
        table = merge_variant_levels(table, [by])
    needs_dense_rows = (
        fit.solution.has_aliases or fit.design_spec.fixed_effects or requires_extended_precision(fit.solution)
    )
    elements_per_row = len(fit.design_spec.column_keys if needs_dense_rows else fit.design.components)
    column_request = fit.design.build_column_request(include_target=False, elements_per_row=elements_per_row)
    column_request = column_request.with_columns(*fit.design.weighting.column_names).union(
        table.create_group_request(by)
    )
    all_sums = table.aggregate(_EffectAggregation(fit, steps or {}, by, column_request, settings or {}))
    reported_sums = _select_reported_effects(all_sums)

    group_column = make_unique_column_name(by or "group", _RESULT_COLUMNS)
    schema = dict.fromkeys(("column", "change", group_column), pl.String)
    result = pl.DataFrame(
        [(key.input_name, key.change, key.group) for key in reported_sums], schema=schema, orient="row"
    )
    result = result.with_columns(**_compute_effect_columns(fit, list(reported_sums.values()), level))
    if not by:
        return result.drop(group_column)
    first_row_of_input = pl.int_range(pl.len()).min().over("column")
    return result.sort(first_row_of_input, group_column, maintain_order=True)


def _select_reported_effects(all_sums: _SumsByEffect) -> _SumsByEffect:
    """Remove the auxiliary sums, and replace the slope of each binary input by its change from 0 to 1."""
    candidates = {key.input_name for key in all_sums if key.change is _BinaryCheck.ZERO_TO_ONE}
    binary_inputs = candidates - {key.input_name for key in all_sums if key.change is _BinaryCheck.NOT_BINARY}
    reported_sums = {}
    for key in all_sums:
        if isinstance(key.change, _BinaryCheck):
            continue
        source_key = replace(key, change=_BinaryCheck.ZERO_TO_ONE) if key.input_name in binary_inputs else key
        reported_sums[key] = all_sums[source_key]
    return reported_sums


def _compute_effect_columns(fit: FittedModel, effect_sums: list[EffectSums], level: float) -> dict[str, Floats]:
    """Compute the result columns `effect`, `ci_low` and `ci_high`, and `percent` for a log target."""
    row_counts = np.array([sums.row_count for sums in effect_sums])
    totals = np.array([sums.effect if sums.is_estimable else np.nan for sums in effect_sums])
    effects = divide_or_nan(totals, row_counts)
    gradients = np.array([sums.gradient for sums in effect_sums]) if effect_sums else np.empty((0, 0))
    contrast = Contrast(effects, divide_or_nan(gradients, row_counts[:, None]))
    inference = contrast.compute_inference_columns(fit.covariance if effect_sums else Unavailable(""), level)
    columns = {"effect": effects, "ci_low": inference["ci_low"], "ci_high": inference["ci_high"]}
    if fit.design.formula.transform.is_log:
        log_effects = divide_or_nan(np.array([sums.linear_effect for sums in effect_sums]), row_counts)
        columns["percent"] = 100 * np.expm1(np.where(np.isfinite(effects), log_effects, np.nan))
    return columns
