"""Average marginal effects for steps of about one standard deviation, which are comparable across units."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fitline.data.schema import FLOAT64_SCHEMA
from fitline.data.table import Table
from fitline.data.text_parsing import SECONDS_PER_DAY
from fitline.data.views import sample_rows
from fitline.diagnostics.residual_pass import ResidualSums
from fitline.errors import format_count
from fitline.formula.operations import format_node, is_categorical
from fitline.postestimation.marginal_effects import LEVEL_CHANGE_SEPARATOR, compute_average_effects, list_effect_inputs
from fitline.results.fitted_model import FittedModel
from fitline.text.numbers import format_approximate, format_number

_MAX_SAMPLE_SIZE = 200_000  # Effects are averaged over this many rows, which suffices for three digits.

_DEFAULT_LEVEL_FRACTION = 0.5  # For a level without a row count, such as either value of a Boolean.
_MIN_TIME_UNIT_FRACTION = 0.7  # A duration is expressed in the largest unit of which it is at least this fraction.
_DAYS_PER_TIME_UNIT = {
    "year": 365.2425,
    "month": 365.2425 / 12,
    "day": 1.0,
    "hour": 1 / 24,
    "minute": 1 / 1440,
    "second": 1 / SECONDS_PER_DAY,
}


@dataclass(frozen=True)
class EffectSize:
    """The average change in the prediction for a step in a numeric input, or for a change of level.

    Attributes:
        column: The name of the input.
        step: The increase in a numeric input, or 1 for a categorical input.
        levels: The reference level and the compared level. Empty for a numeric input.
        effect: The average marginal effect, in the target's units.
        ci_low: The lower limit of the confidence interval, or NaN if there is none.
        ci_high: The upper limit.
        importance: A lower confidence bound on the standard deviation that the input contributes to the target.
        duration_label: The step of a date input, such as "5 years".
    """

    column: str
    step: float
    levels: tuple[str, ...]
    effect: float
    ci_low: float
    ci_high: float
    importance: float
    duration_label: str = ""

    @property
    def change_label(self) -> str:
        """The step or the change of level, formatted for a table or an axis."""
        if self.levels:
            return LEVEL_CHANGE_SEPARATOR.join(self.levels)
        return f"+{self.duration_label or format_number(self.step)}"

    def describe(self, subject: str, level_text: str) -> str:
        """Describe the effect in one sentence. `subject` is a phrase such as "price is on average"."""
        if self.levels:
            change = f"{self.levels[-1]} rather than {self.levels[0]}"
        elif self.duration_label:
            change = f"{self.duration_label} later"
        else:
            change = f"{format_number(self.step)} higher"

        magnitude = format_approximate(abs(self.effect))
        direction = "higher" if self.effect > 0 else "lower"
        sentence = f"Where {self.column} is {change}, {subject} {magnitude} {direction}"
        if math.isnan(self.ci_low):
            return f"{sentence}."
        lower, upper = sorted([abs(self.ci_low), abs(self.ci_high)])
        interval = f"{format_approximate(lower)} to {format_approximate(upper)}"
        return f"{sentence} ({level_text} confidence interval: {interval})."


class _Duration(NamedTuple):
    days: float
    label: str


def compute_effect_sizes(
    fit: FittedModel, table: Table, residual_statistics: ResidualSums, level: float
) -> list[EffectSize]:
    """Compute each input's finite-difference effect for a round step, in descending order of importance."""
    row_count = table.count() if fit.design.weighting.count_column else residual_statistics.row_count
    standard_deviations = _get_input_standard_deviations(fit, residual_statistics)
    level_fractions = _compute_level_fractions(fit)
    steps = _choose_steps(fit, residual_statistics, standard_deviations)
    durations = {
        name: _round_duration(standard_deviations.get(name, 1.0))
        for name in steps
        if fit.design.schemas.get(name, FLOAT64_SCHEMA).dtype == "date"
    }
    steps |= {name: duration.days for name, duration in durations.items()}

    sampled_table = sample_rows(table, row_count, _MAX_SAMPLE_SIZE)
    effects_frame = compute_average_effects(fit, sampled_table, level, steps)
    effect_sizes = []
    for name, change, effect, ci_low, ci_high, *_ in effects_frame.rows():
        if LEVEL_CHANGE_SEPARATOR in change:
            levels = tuple(change.split(LEVEL_CHANGE_SEPARATOR, 1))
            step = 1.0
            inverse_fractions = [1 / level_fractions.get((name, label), _DEFAULT_LEVEL_FRACTION) for label in levels]
            scale = sum(inverse_fractions) ** -0.5
        else:
            levels = ()
            step = steps[name]
            scale = standard_deviations.get(name, 1.0) / step
        min_magnitude = abs(effect) if math.isnan(ci_low) else max(ci_low, -ci_high, 0.0)
        importance = min_magnitude * scale
        duration_label = durations[name].label if name in durations else ""
        if math.isfinite(effect):
            effect_sizes.append(EffectSize(name, step, levels, effect, ci_low, ci_high, importance, duration_label))
    return sorted(effect_sizes, key=lambda effect_size: -effect_size.importance)


def _choose_steps(
    fit: FittedModel, residual_statistics: ResidualSums, standard_deviations: Mapping[str, float]
) -> dict[str, float]:
    """Choose a round step for each numeric input: at least 1 for an integer input, and 1 for an indicator."""
    sampled_columns = zip(
        residual_statistics.input_columns, residual_statistics.sample_diagnostics.input_values, strict=True
    )
    integer_columns = {name for name, values in sampled_columns if (values == values.round()).all()}

    steps = {}
    for model_input in list_effect_inputs(fit):
        if model_input.levels:
            continue
        name = model_input.name
        min_step = 1.0 if name in integer_columns else 0.0
        steps[name] = max(_round_step(standard_deviations.get(name, 1.0)), min_step)
    for name, value_range in fit.training_summary.row_summary.ranges.items():
        if value_range == (0, 1) and name not in residual_statistics.input_columns:
            steps[name] = 1.0
    return steps


def _get_input_standard_deviations(fit: FittedModel, residual_statistics: ResidualSums) -> dict[str, float]:
    """Return each numeric input's standard deviation: exact for a design matrix column, otherwise from the sample."""
    sample_values = np.std(residual_statistics.sample_diagnostics.input_values, axis=1).tolist()
    standard_deviations = dict(zip(residual_statistics.input_columns, sample_values, strict=True))
    if fit.training_summary.row_count:
        exact_values = fit.training_summary.standard_deviations.tolist()
        standard_deviations.update(zip(fit.design_spec.column_names[1:], exact_values, strict=False))
    return standard_deviations


def _compute_level_fractions(fit: FittedModel) -> dict[tuple[str, str], float]:
    """Return the fraction of training rows for each (input name, level) of the categorical inputs."""
    fractions = {}
    for node in filter(is_categorical, fit.design.variables):
        input_name = format_node(node.args[0])
        level_counts = fit.design_spec.get_level_counts(node)
        total_count = sum(level_counts.values())
        for level, row_count in level_counts.items():
            fractions[input_name, level] = row_count / total_count
    return fractions


def _round_duration(days: float) -> _Duration:
    """Round a duration to a round, whole number of one time unit."""
    candidate_units = (unit for unit, length in _DAYS_PER_TIME_UNIT.items() if days >= _MIN_TIME_UNIT_FRACTION * length)
    unit = next(candidate_units, "second")
    unit_days = _DAYS_PER_TIME_UNIT[unit]
    unit_count = max(1.0, _round_step(days / unit_days))
    return _Duration(unit_count * unit_days, format_count(unit_count, unit))


def _round_step(value: float) -> float:
    """Return the nearest number, on a log scale, that is 1, 2 or 5 times a power of ten."""
    if not 0 < value < math.inf:
        return 1.0
    power_of_ten = 10.0 ** math.floor(math.log10(value))
    candidates = [power_of_ten * multiplier for multiplier in (1, 2, 5, 10)]
    return min(candidates, key=lambda step: abs(math.log(step / value)))
