"""JSON encoding of a model for the report's "what if" panel, which evaluates `intervals` for one row in the browser.

`templates/what_if.js` reads the result and documents its structure.
"""

import base64
import math
from collections.abc import Sequence
from contextlib import suppress
from itertools import compress
from typing import Any

import numpy as np
import polars as pl

from fitline.arrays import EPSILON, Floats
from fitline.data.level_normalization import normalize_label
from fitline.data.schema import FLOAT64_SCHEMA, ColumnSchema
from fitline.data.table import Table
from fitline.data.text_parsing import SECONDS_PER_DAY
from fitline.design.fixed_effects import FixedEffect
from fitline.design.missing_values import MISSING_LEVEL
from fitline.distributions import compute_normal_quantiles
from fitline.errors import Unavailable
from fitline.formula.expression import Node, get_input_columns, make_column_node, walk_postorder
from fitline.formula.operations import is_categorical
from fitline.formula.seasons import get_fourier_term
from fitline.formula.transforms import find_target_inverse
from fitline.linalg.solution import LinearMap
from fitline.linalg.splines import compute_spline_segments
from fitline.linalg.sufficient_statistics import ColumnKey
from fitline.prediction.intervals import compute_constant_half_width
from fitline.reporting.interpretation import find_dropped_columns
from fitline.reporting.report_data import ReportData
from fitline.results.error_quantiles import ErrorQuantiles
from fitline.results.fitted_model import FittedModel
from fitline.results.predictor import Predictor
from fitline.results.redaction import redact_model

# These limits bound the page size.
_MAX_DESIGN_COLUMNS = 330
_MAX_FIXED_EFFECT_VALUES = 20_000

_MAX_RELATIVE_ROUNDING_ERROR = 1e-7  # Of a float64 prediction, relative to the target's standard deviation.
_MAX_NUMERIC_LEVEL_LENGTH = 15  # A longer level may have more digits than float64 represents.
_COORDINATE_DECIMALS = 9
_MIN_LISTED_GROUP_SIZE = 5  # The identifier and effect of a smaller fixed-effect group describe individual rows.
_OTHER_LEVEL_LABEL = "(any other)"

JsonObject = dict[str, Any]


def encode_what_if_model(report_data: ReportData, ranked_columns: Sequence[str]) -> JsonObject | Unavailable:
    """Encode the input controls, with `ranked_columns` first, and the parameters of the prediction and its interval."""
    fit = redact_model(report_data.fit)

    unsupported_reason = _get_unsupported_reason(fit)
    if unsupported_reason:
        return Unavailable(unsupported_reason)
    fixed_effects = fit.design_spec.fixed_effects
    level_leverages = fixed_effects.list_level_leverages() if fixed_effects else []
    feature_columns = fit.design.formula.feature_columns
    column_names = dict.fromkeys([*ranked_columns, *feature_columns])
    return {
        "inputs": [_encode_input(fit, report_data, name) for name in column_names if name in feature_columns],
        "fixedEffects": list(map(_encode_fixed_effect, _get_fixed_effect_factors(fit), level_leverages)),
        **_encode_predictor(fit.predictor),
        "interval": _encode_prediction_interval(fit, report_data.level),
        "levelText": report_data.level_text,
        "droppedInputs": find_dropped_columns(fit),
        "meanWeight": fit.training_summary.mean_weight,
        "asksForWeight": bool(fit.design.weighting.weight_column) and not fit.covariance_estimator.has_sampling_weights,
        "hasBinaryTarget": fit.has_binary_target,
    }


def _get_fixed_effect_factors(fit: FittedModel) -> Sequence[FixedEffect]:
    fixed_effects = fit.design_spec.fixed_effects
    return fixed_effects.factors if fixed_effects else ()


def _get_unsupported_reason(fit: FittedModel) -> str | None:
    """Return the reason why the panel cannot evaluate the model, or None if it can."""
    design = fit.design
    column_count = len(fit.design_spec.column_keys)
    level_count = sum(len(factor.row_counts) for factor in _get_fixed_effect_factors(fit))
    if fit.design_spec.random_effects:
        return "a mixed model's prediction depends on each group's random effects"
    if column_count > _MAX_DESIGN_COLUMNS or level_count * column_count > _MAX_FIXED_EFFECT_VALUES:
        return "the model has too many columns or levels to embed in the page"
    if any(factor.row_counts.max() < _MIN_LISTED_GROUP_SIZE for factor in _get_fixed_effect_factors(fit)):
        return f"it would list the identifiers of groups with fewer than {_MIN_LISTED_GROUP_SIZE} rows"
    if set(design.formula.fixed_effect_columns) & set(design.formula.feature_columns):
        return "a column is used both as a fixed effect and in a term"
    local_time_columns = {name for name, schema in design.schemas.items() if schema.time_zone not in ("", "UTC")}
    if any(node.args and local_time_columns & set(get_input_columns(node)) for node in design.expressions):
        return "the model has calendar terms in a time zone other than UTC"

    training_summary = fit.training_summary
    slope_magnitudes = np.abs(fit.solution.linear_predictor.components[0, 1:, 0])
    column_rms = np.hypot(training_summary.means, training_summary.standard_deviations)[:-1]
    rounding_error = EPSILON * (slope_magnitudes @ column_rms)
    if rounding_error <= _MAX_RELATIVE_ROUNDING_ERROR * training_summary.standard_deviations[-1]:
        return None
    return "cancellation between the model's terms requires more precision than the browser's float64 arithmetic"


def _encode_input(fit: FittedModel, report_data: ReportData, column_name: str) -> JsonObject:
    """Encode the control for one input: a list of choices, or a numeric range."""
    schema = fit.design.schemas[column_name]
    column_node = make_column_node(column_name)
    for node in fit.design.variables:
        if is_categorical(node) and node.args[0] == column_node:
            level_counts = fit.design_spec.get_level_counts(node)
            most_frequent_index = int(np.argmax(list(level_counts.values())))
            return _encode_choice_input(column_name, schema, list(level_counts), most_frequent_index)

    if schema.dtype == "boolean":
        return _encode_choice_input(column_name, schema, ["False", "True"])
    if schema.dtype == "text":
        compared_levels = dict.fromkeys(
            node.name
            for expression in fit.design.expressions
            for node in walk_postorder(expression)
            if node.op == "is" and node.args[0].name == column_name
        )
        return _encode_choice_input(column_name, schema, [*compared_levels, _OTHER_LEVEL_LABEL])
    return _encode_numeric_input(fit, report_data, column_name, schema)


def _encode_choice_input(
    column_name: str, schema: ColumnSchema, levels: Sequence[str], initial_index: int = 0
) -> JsonObject:
    choices = [[level, _encode_level(schema, level)] for level in levels]
    return {"name": column_name, "choices": choices, "initialIndex": initial_index}


def _encode_numeric_input(
    fit: FittedModel, report_data: ReportData, column_name: str, schema: ColumnSchema
) -> JsonObject:
    """Encode the training range and an initial value: the sample median, or else the mean, or else the minimum."""
    statistics = report_data.residual_statistics
    samples_by_column = dict(zip(statistics.input_columns, statistics.sample_diagnostics.input_values, strict=True))
    training_range = fit.training_summary.row_summary.ranges.get(column_name)
    minimum, maximum = training_range or _estimate_range(report_data.required_table, column_name)

    if column_name in samples_by_column:
        initial_value = float(np.quantile(samples_by_column[column_name], 0.5, method="nearest"))
    else:
        means_by_column = dict(zip(fit.design_spec.column_names[1:], fit.training_summary.means.tolist(), strict=False))
        initial_value = means_by_column.get(column_name, minimum)
        if minimum.is_integer() and maximum.is_integer() and maximum - minimum > 1:
            initial_value = round(initial_value)
    return {
        "name": column_name,
        "min": minimum,
        "max": maximum,
        "initialValue": initial_value,
        "isDate": schema.dtype == "date",
    }


def _estimate_range(table: Table, column_name: str) -> tuple[float, float]:
    """Estimate a range from the first batch, for a column that is used only via levels or a missing indicator."""
    values = table.map_first_batch(
        table.create_group_request(column_name), lambda batch: batch.get_numbers(column_name)
    )
    if values is None or np.isnan(values).all():
        return 0.0, 1.0
    return float(np.nanmin(values)), float(np.nanmax(values))


def _encode_level(schema: ColumnSchema, level: str) -> float | str:
    """Convert a level to the value that the panel's expressions use: a number if possible, or a normalized label."""
    if level == MISSING_LEVEL:
        return level
    if schema.dtype == "date":
        return float(np.datetime64(level, "s").astype(int)) / SECONDS_PER_DAY
    if schema.dtype == "boolean":
        return float(level == "True")
    if schema.dtype == "number" and len(level) <= _MAX_NUMERIC_LEVEL_LENGTH:
        with suppress(ValueError):
            value = float(level)
            if math.isfinite(value):
                return value
    return normalize_label(level)


def _encode_predictor(predictor: Predictor) -> JsonObject:
    """Encode the parameters of the point prediction."""
    design = predictor.design
    alias_rules = [
        {
            **_encode_linear_map(rule.dependency),
            "tolerance": rule.tolerance,
            "effect": None if np.isnan(rule.effect) else rule.effect,
        }
        for rule in predictor.alias_rules
    ]
    return {
        "variables": [_encode_node(node.args[0] if is_categorical(node) else node) for node in design.variables],
        "levels": [_encode_training_levels(predictor, node) for node in design.variables],
        "columns": [_encode_design_column(predictor, key) for key in predictor.design_spec.column_keys[1:]],
        "offsets": [_encode_node(offset) for offset in design.formula.offsets],
        "constant": predictor.constant,
        "linearPredictor": _encode_linear_map(predictor.linear_predictor),
        "aliasRules": alias_rules,
        "transform": find_target_inverse(design.formula.target),
    }


def _encode_training_levels(predictor: Predictor, node: Node) -> list[float | str] | None:
    """Encode the levels of a categorical variable. Return None for a numeric variable."""
    if not is_categorical(node):
        return None
    argument = node.args[0]
    schema = predictor.design.schemas[argument.name] if argument.is_column else FLOAT64_SCHEMA
    return [_encode_level(schema, level) for level in predictor.design_spec.get_level_counts(node)]


def _encode_design_column(predictor: Predictor, key: ColumnKey) -> list[list[int]]:
    """Encode a column as a product of factors: [variable index], or [variable index, level index] if categorical."""
    component_index, levels = key
    component = predictor.design.components[component_index]
    variables = predictor.design.variables
    factors = [[variables.index(node)] for node in component.numeric_factors]
    for node, level in zip(component.categorical_factors, levels, strict=True):
        level_index = list(predictor.design_spec.get_level_counts(node)).index(level)
        factors.append([variables.index(node), level_index])
    return factors


def _encode_node(node: Node) -> JsonObject:
    values: list[Any]
    if node.op in ("spline", "curve"):
        knots = node.values[2:]
        origins, cubics = compute_spline_segments(knots, int(node.values[1]))
        values = [knots, origins.tolist(), cubics.tolist()]
    elif node.op == "season":
        values = list(get_fourier_term(node))
    else:
        values = [value if math.isfinite(value) else None for value in node.values]
    name = normalize_label(node.name) if node.op == "is" else node.name
    return {"op": node.op, "args": [_encode_node(argument) for argument in node.args], "name": name, "values": values}


def _encode_linear_map(linear_map: LinearMap) -> JsonObject:
    return {"origin": linear_map.origin.tolist(), "weights": linear_map.components[0].T.tolist()}


def _encode_fixed_effect(factor: FixedEffect, leverages: Floats) -> JsonObject:
    """Encode a fixed effect as a control. Each choice's value is a `FixedEffectLevel` (see what_if.js)."""
    labels = factor.keys.select(pl.concat_str(pl.all(), separator=":")).to_series()
    coordinates = factor.leverage_coordinates
    if coordinates is None:
        coordinates = np.empty((len(leverages), 0))
    columns = (factor.level_effects, leverages, factor.component_codes, coordinates.round(_COORDINATE_DECIMALS))
    level_values = zip(*(column.tolist() for column in columns), strict=True)
    is_listed = factor.row_counts >= _MIN_LISTED_GROUP_SIZE
    choices = sorted(compress(zip(labels, level_values, strict=True), is_listed), key=lambda choice: choice[0])
    return {"name": factor.name, "choices": choices, "initialIndex": 0}


def _encode_prediction_interval(fit: FittedModel, level: float) -> JsonObject:
    """Encode the prediction interval.

    Each limit is fitted + offset(fitted) * sqrt(1 / weight + ‖R (z - origin)‖² + the fixed-effect levels' leverage),
    where z is the design matrix row, R is the leverage factor, and the offsets are piecewise linear in the fitted
    value.
    """
    basis = fit.solution.basis
    error_quantiles = fit.error_quantiles
    includes_leverage = error_quantiles.needs_leverage_adjustment if error_quantiles else bool(fit.covariance)
    if error_quantiles:
        interval = _encode_empirical_offsets(error_quantiles, level)
        half_width = 0.0
    else:
        half_width = float(np.nan_to_num(compute_constant_half_width(fit, level)))
        interval = {"breakpoints": [0, 1], "lowerOffsets": [-half_width] * 2, "upperOffsets": [half_width] * 2}
    if not basis or not includes_leverage:
        return interval

    leverage_map = basis.orthonormal_map.components[0]
    if fit.covariance and half_width:
        # Multiply by a square root of the coefficient covariance, so that robust standard errors are included.
        unscaled_covariance = fit.covariance.unscaled
        if unscaled_covariance is None:
            unscaled_covariance = np.eye(leverage_map.shape[1])
        eigenvalues, eigenvectors = np.linalg.eigh(unscaled_covariance)
        leverage_map = leverage_map @ eigenvectors * np.sqrt(eigenvalues.clip(0))
        leverage_map = leverage_map * fit.covariance.scale / fit.result.sigma
    interval["origin"] = basis.orthonormal_map.origin.tolist()
    interval["leverageFactor"] = _encode_upper_triangle(np.linalg.qr(leverage_map.T).R)
    return interval


def _encode_empirical_offsets(error_quantiles: ErrorQuantiles, level: float) -> JsonObject:
    """Encode the lower and upper error quantiles as functions of the fitted value."""
    z_score = float(compute_normal_quantiles((1 + level) / 2))
    breakpoints = error_quantiles.list_breakpoints()
    interval: JsonObject = {
        "breakpoints": breakpoints.tolist(),
        "lowerOffsets": error_quantiles.interpolate_quantile(breakpoints, -z_score).tolist(),
        "upperOffsets": error_quantiles.interpolate_quantile(breakpoints, z_score).tolist(),
    }
    if math.isfinite(error_quantiles.target_lower_bound):
        min_fitted, max_fitted = error_quantiles.fitted_range
        interval["lowerBound"] = {
            "value": error_quantiles.target_lower_bound,
            "minFitted": min_fitted,
            "maxFitted": max_fitted,
        }
    return interval


def _encode_upper_triangle(matrix: Floats) -> str:
    """Encode the upper triangle of a possibly rectangular matrix, row by row, as base64 of little-endian float64."""
    row_count, column_count = matrix.shape
    values = matrix[np.triu_indices(row_count, m=column_count)]
    return base64.b64encode(values.astype("<f8").tobytes()).decode()
