"""Estimated marginal means (Searle, Speed and Milliken, 1980), and contrasts between them.

A marginal mean is the prediction with some inputs set, the other numeric inputs at their means, and the levels of the
other factors weighted equally.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, get_args

import numpy as np
import polars as pl

from fitline.arrays import Floats, Ints
from fitline.covariance.contrast import Contrast, warn_non_estimable
from fitline.data.aggregation import Aggregation, ColumnRequest
from fitline.data.batch import Batch, ColumnValues
from fitline.data.categorical import Categorical
from fitline.data.collect import TopRows
from fitline.data.schema import FLOAT64_SCHEMA
from fitline.data.table import Table
from fitline.design.complete_cases import get_weights_and_counts, select_complete_cases
from fitline.design.design_batch import encode_features
from fitline.design.design_matrix import build_dense_matrix
from fitline.errors import DataError, FitlineError, validate_choice
from fitline.formula.expression import Node, get_input_columns, make_column_node
from fitline.formula.operations import evaluate_node, get_override_column, is_categorical, is_condition
from fitline.options.choices import Adjustment, Comparison
from fitline.postestimation.marginal_effects import (
    EffectInput,
    Settings,
    find_effect_input,
    list_effect_inputs,
    make_unique_column_name,
    resolve_settings,
)
from fitline.postestimation.multiplicity import adjust_by_dunnett, adjust_tests
from fitline.results.fitted_model import FittedModel
from fitline.text.numbers import format_days

_SAMPLE_SIZE = 20_000
_MAX_DISTINCT_SETTINGS = 6  # A numeric input with more distinct values is set to its quartiles.
_MAX_PAIR_COUNT = 20_000
_RESULT_COLUMNS = ("contrast", "mean", "estimate", "std_error", "p_value", "ci_low", "ci_high")
_PLACEHOLDER_LEVEL = "\0"  # Matches no level of the data.


class _InputSummary(NamedTuple):
    """The row count followed by each input's sum, shape (1 + input_count,), and a random sample of the rows."""

    sums: Floats
    sampled_rows: TopRows


@dataclass(frozen=True)
class _InputAggregation(Aggregation[_InputSummary]):
    """Sums and samples numeric inputs over the rows in which all are finite.

    If the table has the target, only complete cases count, with their frequency weights.
    """

    fit: FittedModel
    nodes: tuple[Node, ...]
    has_target: bool

    @property
    def required_columns(self) -> ColumnRequest:
        return self.fit.design.build_column_request(include_target=self.has_target)

    def compute_batch(self, batch: Batch) -> _InputSummary:
        design = self.fit.design
        batch = design.prepare_batch(batch)
        counts = None
        if self.has_target:
            batch = select_complete_cases(design, batch)[0]
            counts = get_weights_and_counts(design.weighting, batch)[1]
        ones = np.ones(batch.row_count)
        values = np.array([ones, *(evaluate_node(node, batch) for node in self.nodes)])
        is_finite = np.isfinite(values).all(axis=0)
        sums = np.where(is_finite, values, 0.0) @ (ones if counts is None else counts)
        return _InputSummary(
            sums, TopRows.from_random_sample(_SAMPLE_SIZE, batch.row_indices[is_finite], values[1:, is_finite])
        )

    def merge(self, earlier: _InputSummary, later: _InputSummary) -> _InputSummary:
        return _InputSummary(earlier.sums + later.sums, earlier.sampled_rows.merge(later.sampled_rows))


class _GridCells(NamedTuple):
    """Combinations of settings, with their averaged design rows, shape (cell_count, column_count), and offsets."""

    labels: pl.DataFrame
    matrix: Floats
    offsets: Floats


@dataclass(frozen=True)
class ReferenceGrid:
    """The mean of each numeric input of a model over some rows, and a random sample of its values."""

    fit: FittedModel
    means: dict[Node, float]
    sampled_values: dict[Node, Floats]

    @staticmethod
    def from_table(fit: FittedModel, table: Table) -> "ReferenceGrid":
        """Summarize the numeric inputs in one pass over the rows that the model can use."""
        nodes = [make_column_node(name) for name in fit.design.numeric_inputs]
        nodes += [effect_input.node for effect_input in list_effect_inputs(fit) if not effect_input.levels]
        has_target = all(map(table.match_column, fit.design.build_column_request().names))
        sums, sampled_rows = table.aggregate(_InputAggregation(fit, tuple(nodes), has_target))
        row_count = sums[0]
        if not row_count:
            raise DataError("No row has values for all of the model's inputs, so their means are undefined.")
        means = dict(zip(nodes, sums[1:] / row_count, strict=True))
        return ReferenceGrid(fit, means, dict(zip(nodes, sampled_rows.values, strict=True)))

    def choose_settings(self, effect_input: EffectInput) -> tuple[pl.Series, ColumnValues]:
        """Return the labels and values at which to set an input: its levels, its distinct values or its quartiles."""
        if effect_input.levels:
            codes = np.arange(len(effect_input.levels))
            return pl.Series(effect_input.levels), effect_input.decode_levels(self.fit, codes)
        sample = self.sampled_values[effect_input.node]
        values = np.unique(sample)
        if len(values) > _MAX_DISTINCT_SETTINGS:
            values = np.unique(np.quantile(sample, [0.25, 0.5, 0.75]))
        if self.fit.design.schemas.get(effect_input.name, FLOAT64_SCHEMA).dtype != "date":
            return pl.Series(values), values
        if (sample == sample.round()).all():  # The dates have no time of day.
            values = values.round()
        return pl.Series(list(map(format_days, values))), values

    def build_design_rows(self, settings: Mapping[Node, ColumnValues], row_count: int) -> tuple[Floats, Floats]:
        """Build design matrix rows that are averaged over the levels of the factors that are not in `settings`.

        Args:
            settings: The values of the inputs that are set, each of length `row_count`.
            row_count: The number of rows to build.

        Returns:
            The rows, shape (row_count, column_count), and their offsets, shape (row_count,).
        """
        fit = self.fit
        matrix = np.zeros((row_count, len(fit.design_spec.column_keys)))
        offsets = np.zeros(row_count)
        reference_row = self._build_reference_row()
        for factors, component_indices in self._group_components_by_averaged_factors(settings).items():
            # Cross each setting with every combination of the factors' levels.
            grid_shape = [row_count, *(len(factor.levels) for factor in factors)]
            setting_indices, *level_codes = np.indices(grid_shape).reshape(len(grid_shape), -1)
            overrides = {get_override_column(node): values[setting_indices] for node, values in settings.items()}
            for factor, codes in zip(factors, level_codes, strict=True):
                overrides[get_override_column(factor.node)] = factor.decode_levels(fit, codes)
            batch = reference_row.take_rows(np.zeros_like(setting_indices)).with_columns(overrides)

            design_batch = encode_features(fit.design, batch, component_indices=component_indices)
            columns = build_dense_matrix(design_batch, fit.design_spec)[0]
            combination_count = len(setting_indices) // row_count
            matrix += columns.reshape(-1, row_count, combination_count).mean(axis=2).T
            if not factors and design_batch.offset is not None:
                offsets = design_batch.offset
        matrix[:, 0] = 1.0
        return matrix, offsets

    def _group_components_by_averaged_factors(
        self, settings: Mapping[Node, ColumnValues]
    ) -> dict[tuple[EffectInput, ...], list[int]]:
        """Group the component indices by the factors over which they must be averaged."""
        averaged_factors = [
            factor
            for factor in list_effect_inputs(self.fit)
            if factor.levels and factor.node not in settings and not self._is_derived_condition(factor.node)
        ]
        groups: dict[tuple[EffectInput, ...], list[int]] = defaultdict(list)
        for index in range(len(self.fit.design.components)):
            factors = tuple(factor for factor in averaged_factors if index in factor.component_indices)
            groups[factors].append(index)
        groups.setdefault((), [])  # The group without factors supplies the offsets.
        return groups

    def _is_derived_condition(self, node: Node) -> bool:
        """Return whether `node` is a condition that is evaluated from its columns instead of being set as a factor."""
        if not is_condition(node):
            return False
        if not any(is_categorical(variable) and variable.args[0] == node for variable in self.fit.design.variables):
            return True
        column_names = get_input_columns(node)
        return any(other.node.is_column and other.name in column_names for other in list_effect_inputs(self.fit))

    def _build_reference_row(self) -> Batch:
        """Build one row with each numeric input at its mean and each factor at its first level."""
        design = self.fit.design
        first_code = np.zeros(1, dtype=np.intp)
        columns: dict[str, ColumnValues] = {}
        for name in design.formula.feature_columns:
            is_text = design.schemas[name].dtype == "text"
            columns[name] = Categorical(first_code, (_PLACEHOLDER_LEVEL,)) if is_text else np.zeros(1)
        # This includes factors with one level, which are not effect inputs but are needed for encoding.
        for node in filter(is_categorical, design.variables):
            if not self._is_derived_condition(node.args[0]):
                factor = EffectInput(node.args[0], (), tuple(self.fit.design_spec.get_level_counts(node)))
                columns[get_override_column(factor.node)] = factor.decode_levels(self.fit, first_code)
        for node, mean in self.means.items():
            columns[get_override_column(node)] = np.array([mean])
        return Batch(0, 1, columns, design.schemas)

    def estimate_means(self, matrix: Floats, offsets: Floats, level: float) -> dict[str, Floats]:
        """Compute the columns `mean`, `std_error`, `ci_low` and `ci_high` for design rows, in the target's units."""
        inference = Contrast.from_matrix(self.fit.result, matrix, offsets).compute_inference_columns(
            self.fit.covariance, level
        )
        transform = self.fit.design.formula.transform
        return {
            "mean": transform.inverse(inference["estimate"]),
            "std_error": inference["std_error"] * transform.inverse_derivative(inference["estimate"]),
            "ci_low": transform.inverse(inference["ci_low"]),
            "ci_high": transform.inverse(inference["ci_high"]),
        }


def _find_focal_inputs(fit: FittedModel, name: str) -> list[EffectInput]:
    """Return the input `name`, or the inputs of an interaction such as "a:b"."""
    is_interaction = isinstance(name, str) and all(other.name != name for other in list_effect_inputs(fit))
    return [find_effect_input(fit, part) for part in (name.split(":") if is_interaction else [name])]


def _build_cells(grid: ReferenceGrid, name: str, by: str | None, at: Settings | None) -> _GridCells:
    """Cross the settings of the inputs `name`, which vary fastest, with those of `by` and `at`."""
    inputs = _find_focal_inputs(grid.fit, name) + ([] if by is None else [find_effect_input(grid.fit, by)])
    if len(set(inputs)) < len(inputs):
        raise FitlineError(f"`by` must differ from `column`; both are `{name}`. Pass another input, or omit `by`.")
    given_choices = resolve_settings(grid.fit, at)
    inputs = list(dict.fromkeys([*inputs, *given_choices]))
    choices = [given_choices.get(effect_input) or grid.choose_settings(effect_input) for effect_input in inputs]
    grid_shape = [len(labels) for labels, _ in reversed(choices)]
    indices_by_input = np.indices(grid_shape).reshape(len(inputs), -1)[::-1]
    label_columns = {}
    settings = {}
    for effect_input, (labels, values), indices in zip(inputs, choices, indices_by_input, strict=True):
        label_columns[make_unique_column_name(effect_input.name, _RESULT_COLUMNS)] = labels[indices]
        settings[effect_input.node] = values[indices]
    matrix, offsets = grid.build_design_rows(settings, indices_by_input.shape[1])
    return _GridCells(pl.DataFrame(label_columns), matrix, offsets)


def compute_marginal_means(
    grid: ReferenceGrid, name: str, by: str | None, level: float, at: Settings | None = None
) -> pl.DataFrame:
    """Tabulate the marginal mean at each setting of the input `name`, for each setting of `by`."""
    cells = _build_cells(grid, name, by, at)
    means = cells.labels.with_columns(**grid.estimate_means(cells.matrix, cells.offsets, level))
    non_estimable_labels = cells.labels.filter(means["mean"].is_nan())
    warn_non_estimable([" and ".join(map(str, row)) for row in non_estimable_labels.rows()])
    return means


def compare_means(
    grid: ReferenceGrid,
    name: str,
    by: str | None,
    against: Comparison,
    adjust: Adjustment,
    level: float,
    at: Settings | None,
) -> pl.DataFrame:
    """Tabulate differences of marginal means, or ratios for a log target. Each value of `by` is a family of tests."""
    validate_choice("against", against, get_args(Comparison))
    validate_choice("adjust", adjust, get_args(Adjustment))
    cells = _build_cells(grid, name, by, at)
    if adjust == "dunnett" and against != "reference":
        raise FitlineError("Dunnett's adjustment compares each level with a control. Add against='reference'.")
    focal_count = len(_find_focal_inputs(grid.fit, name))
    labels = [":".join(map(str, row)) for row in cells.labels[:, :focal_count].unique(maintain_order=True).rows()]
    setting_count = len(labels)
    earlier, later = np.triu_indices(setting_count, 1)
    if against == "reference":
        earlier = earlier[: setting_count - 1]
        later = later[: setting_count - 1]
    if not 0 < len(later) <= _MAX_PAIR_COUNT:
        raise FitlineError(
            f"`{name}` has {len(later):,} pairs of values; the limit is {_MAX_PAIR_COUNT:,}. Try against='reference'."
        )

    operator = "/" if grid.fit.design.formula.transform.is_log else "-"
    titles = [f"{labels[right]} {operator} {labels[left]}" for left, right in zip(earlier, later, strict=True)]
    mean_count = setting_count if against == "pairs" else None
    families = []
    for start in range(0, len(cells.matrix), setting_count):
        contrast = _build_difference_contrast(grid.fit, cells, start + earlier, start + later)
        statistics = _test_differences(grid.fit, contrast, adjust, level, mean_count)
        group_labels = {
            column.name: column[np.full(len(titles), start)] for column in cells.labels.get_columns()[focal_count:]
        }
        families.append(pl.DataFrame({"contrast": titles, **group_labels, **statistics}))
    result = pl.concat(families)
    warn_non_estimable(result.filter(pl.col("estimate").is_nan())["contrast"].to_list())
    return result


def _build_difference_contrast(fit: FittedModel, cells: _GridCells, earlier: Ints, later: Ints) -> Contrast:
    """Subtract the `earlier` cells' means from the `later` cells'.

    The differences are on the log scale for a log target, and otherwise in the target's units, by the delta method.
    """
    transform = fit.design.formula.transform
    if transform.is_log or not fit.design.formula.is_transformed:
        matrix = cells.matrix[later] - cells.matrix[earlier]
        return Contrast.from_matrix(fit.result, matrix, cells.offsets[later] - cells.offsets[earlier])
    means = Contrast.from_matrix(fit.result, cells.matrix, cells.offsets)
    values = transform.inverse(means.values)
    gradients = means.directions * transform.inverse_derivative(means.values)[:, None]
    return Contrast(values[later] - values[earlier], gradients[later] - gradients[earlier])


def _test_differences(
    fit: FittedModel, contrast: Contrast, adjust: Adjustment, level: float, mean_count: int | None
) -> dict[str, Floats]:
    """Compute the numeric result columns of one family of tests. Differences of logs become ratios."""
    inference = contrast.compute_inference_columns(fit.covariance, level)
    df = fit.covariance.compute_df(contrast.directions) if fit.covariance else np.full(len(contrast.values), np.nan)
    if adjust == "dunnett" and fit.covariance:
        p_values, critical_value = adjust_by_dunnett(
            inference["statistic"], df, level, contrast.directions, fit.covariance
        )
    else:
        p_values, critical_value = adjust_tests(inference["statistic"], df, level, adjust, mean_count)
    estimates = inference["estimate"]
    standard_errors = inference["std_error"]
    lower = estimates - critical_value * standard_errors
    upper = estimates + critical_value * standard_errors
    if fit.design.formula.transform.is_log:
        estimates = np.exp(estimates)
        standard_errors = standard_errors * estimates
        lower = np.exp(lower)
        upper = np.exp(upper)
    return {"estimate": estimates, "std_error": standard_errors, "p_value": p_values, "ci_low": lower, "ci_high": upper}
