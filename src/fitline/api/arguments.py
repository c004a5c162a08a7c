"""Convert the arguments that the public functions share into a `Table` and a `ModelSpec`."""

from contextlib import suppress
from dataclasses import replace
from typing import TypeAlias, TypedDict, Unpack

from numpy.typing import ArrayLike

from fitline.backends.registry import Data, join_target, open_table
from fitline.covariance.registry import StandardErrors
from fitline.data.aggregation import ColumnRequest
from fitline.data.memory import validate_index_alignment
from fitline.data.sparse import SparseTable
from fitline.data.table import Table
from fitline.data.views import ArrayColumnsView, ComputedColumnsView
from fitline.design.design import Weighting
from fitline.design.lags import attach_lags, get_source_columns
from fitline.design.training_schemas import validate_percent_scales
from fitline.errors import DataError, FitlineError, FormulaError, warn
from fitline.estimators.autoregressive import AR
from fitline.estimators.bounded import Bounds
from fitline.estimators.gradient_descent import GradientDescent
from fitline.estimators.penalties import ElasticNet
from fitline.estimators.registry import LossChoice
from fitline.fitting.wide import WideData
from fitline.formula.expression import get_input_columns, quote_column_name
from fitline.formula.operations import evaluate_node
from fitline.formula.parser import is_computed_column, parse_equation
from fitline.linalg.feature_matrix import Matrix
from fitline.options.choices import LikelihoodChoice, MissingRule, SpreadRule
from fitline.options.rows import Order
from fitline.results.fitted_model import FittedModel
from fitline.specification.model_spec import ARRAY_COUNTS_COLUMN, ARRAY_WEIGHTS_COLUMN, ModelSpec, SearchSpec

# A column name, an expression in columns (for `weights` only), or an array of shape (row_count,).
WeightsArgument: TypeAlias = str | ArrayLike | None


class SpecOptions(TypedDict, total=False):
    """The fields of `ModelSpec` that the public functions pass on unchanged."""

    missing: MissingRule | None
    se: StandardErrors
    penalty: ElasticNet | None
    solver: GradientDescent | None
    spread: SpreadRule | None
    loss: LossChoice
    bounds: Bounds | None
    order: str | Order | None
    panel: str | None
    correlation: AR | None
    likelihood: LikelihoodChoice
    search: SearchSpec | None


def resolve_arguments(
    data: Data,
    formula: str | ModelSpec | ArrayLike | None,
    y: ArrayLike | None = None,
    weights: WeightsArgument = None,
    counts: WeightsArgument = None,
    **options: Unpack[SpecOptions],
) -> tuple[Table, ModelSpec]:
    """Open the data and create the spec, for each call signature: (data, formula), (X, y) or (data, spec)."""
    validate_weight_alignment(data, weights, counts)
    if (formula is None) == (y is None):
        raise FormulaError(
            "Pass exactly one of `formula` and `y`: a formula such as 'price ~ area', the name of the target column, "
            "or the target's values."
        )
    if isinstance(formula, ModelSpec):
        if ModelSpec(formula.formula, **options) != ModelSpec(formula.formula):
            raise FitlineError(
                "A ModelSpec cannot be combined with keyword arguments for its fields. "
                "Change it with dataclasses.replace."
            )
        return _resolve_spec_weights(open_table(data), formula, weights, counts)

    if isinstance(formula, str):
        table = open_table(data)
        formula_text = formula
    else:
        target_values = formula if y is None else y
        table, target_name = join_target(data, target_values)
        formula_text = f"{quote_column_name(target_name)} ~ ."
    table, weighting = attach_weights(table, weights, counts)
    return table, ModelSpec(formula_text, weights=weighting.weight_column, counts=weighting.count_column, **options)


def resolve_wide_arguments(
    features: Matrix,
    formula: str | ModelSpec | ArrayLike | None,
    y: ArrayLike | None,
    weights: WeightsArgument,
    counts: WeightsArgument,
    **options: Unpack[SpecOptions],
) -> WideData:
    """Resolve the arguments of a fit whose matrix has too many columns to be opened as a table."""
    if isinstance(formula, str | ModelSpec) or (formula is None and y is None):
        raise FormulaError(f"A matrix of {features.shape[1]:,} columns takes no formula. Pass the target's values, y.")
    table, spec = resolve_arguments({}, formula, y, weights, counts, **options)
    return WideData(features, table, spec)


def _resolve_spec_weights(
    table: Table, spec: ModelSpec, weights: WeightsArgument, counts: WeightsArgument
) -> tuple[Table, ModelSpec]:
    """Attach the weights of `spec` to `table`. `weights` and `counts` override the spec's unless they are None."""
    if weights is None:
        weights = spec.weights
    if counts is None:
        counts = spec.counts
    table, weighting = attach_weights(table, weights, counts)
    return table, replace(spec, weights=weighting.weight_column, counts=weighting.count_column)


def validate_weight_alignment(data: Data, weights: WeightsArgument, counts: WeightsArgument) -> None:
    """Raise an error if `weights` or `counts` has an index that differs from that of `data`."""
    validate_index_alignment(data, weights, "`weights`")
    validate_index_alignment(data, counts, "`counts`")


def open_model_table(fit: FittedModel, data: Data, y: ArrayLike | None = None, history: Data | None = None) -> Table:
    """Open `data` for a fitted model, and add the lag columns that the model uses.

    Args:
        data: The rows. The columns of an array without names are the model's features, in order.
        y: The target's values, if `data` has only the features.
        history: Earlier rows, which lags may also refer to.
    """
    design = fit.design
    target_name = design.formula.target_column
    if y is None:
        table = open_table(data, design.feature_columns)
    else:
        table, _ = join_target(data, y, design.feature_columns, target_name)
    validate_percent_scales(table, design.schemas, fit.training_summary.row_summary.ranges)
    if design.timeline.time_column is None and not is_computed_column(target_name):
        return table

    history_table = None if history is None else open_table(history)
    # Prediction does not need the target or the other training-only columns, so their sources may be absent.
    training_columns = [name for name in (target_name, *design.auxiliary_columns) if _has_source_columns(table, name)]
    column_names = (*design.feature_columns, *training_columns)
    lagged_table, _ = attach_lags(table, column_names, design.timeline, design.apply_training_schemas, history_table)
    return lagged_table


def _has_source_columns(table: Table, column_name: str) -> bool:
    """Return whether `table` has every column that `column_name`, which may be a lag, is computed from."""
    return all(table.match_column(source_name) for source_name in get_source_columns([column_name], table.match_column))


def attach_weights(table: Table, weights: WeightsArgument, counts: WeightsArgument) -> tuple[Table, Weighting]:
    """Add weights that are arrays or expressions to `table` as columns, and return the column names of both."""
    if isinstance(weights, str):
        table = _attach_expression(table, weights)

    arrays: dict[str, ArrayLike] = {}
    if weights is None or isinstance(weights, str):
        weights_column = weights
    else:
        weights_column = ARRAY_WEIGHTS_COLUMN
        arrays[ARRAY_WEIGHTS_COLUMN] = weights
    if counts is None or isinstance(counts, str):
        counts_column = counts
    else:
        counts_column = ARRAY_COUNTS_COLUMN
        arrays[ARRAY_COUNTS_COLUMN] = counts
    if arrays:
        table = table.with_columns(arrays) if isinstance(table, SparseTable) else ArrayColumnsView(table, arrays)
    return table, Weighting(weights_column, counts_column)


def _attach_expression(table: Table, text: str) -> Table:
    """Add a column named `text` if that is an expression in the table's columns, such as `1 / dose^2`.

    Otherwise return `table` unchanged. An unknown column name is reported later, when the column is read.
    """
    if table.match_column(text) is not None:
        return table
    with suppress(FormulaError):
        expression = parse_equation(text)[0]
        if expression.is_column:
            return table
        input_columns = get_input_columns(expression)
        if input_columns and all(table.match_column(name) for name in input_columns):
            request = ColumnRequest(input_columns)
            return ComputedColumnsView(table, [text], lambda batch: [evaluate_node(expression, batch)], request)
    return table


def open_weighted_table(
    fit: FittedModel,
    data: Data,
    y: ArrayLike | None = None,
    weights: WeightsArgument = None,
    counts: WeightsArgument = None,
    *,
    allow_missing_weights: bool = False,
) -> tuple[FittedModel, Table]:
    """Open `data` for a fitted model, with weights that default to the columns used in training.

    Args:
        allow_missing_weights: If `data` lacks a training weight column, warn and use weights of 1 instead of
            raising `DataError`.

    Returns:
        The model, with its weighting changed to the columns of the new table, and that table.
    """
    validate_weight_alignment(data, weights, counts)
    table, requested_weighting = attach_weights(open_model_table(fit, data, y), weights, counts)
    training_weighting = fit.design.weighting

    weights_column = requested_weighting.weight_column
    if weights_column is None and training_weighting.weight_column is not None:
        table = _attach_expression(table, training_weighting.weight_column)
        weights_column = _resolve_training_column(
            table, "weights", training_weighting.weight_column, allow_missing_weights
        )
    counts_column = requested_weighting.count_column
    if counts_column is None and training_weighting.count_column is not None:
        counts_column = _resolve_training_column(
            table, "counts", training_weighting.count_column, allow_missing_weights
        )

    weighting = Weighting(weights_column, counts_column)
    if weighting == training_weighting:
        return fit, table
    return fit.with_design(weighting=weighting), table


def _resolve_training_column(table: Table, parameter_name: str, column_name: str, allow_missing: bool) -> str | None:
    """Return `column_name`, a training weight column, if `table` has it. Otherwise raise, or warn and return None."""
    if table.match_column(column_name) is not None:
        return column_name
    if column_name in (ARRAY_WEIGHTS_COLUMN, ARRAY_COUNTS_COLUMN):
        message = f"The model was fitted with `{parameter_name}` from an array, and none was passed for this data."
    else:
        message = f"The model was fitted with `{parameter_name}` from `{column_name}`, which is not in this data."
    if not allow_missing:
        raise DataError(f"{message} Pass {parameter_name}=.")
    warn(f"{message} A value of 1 is used for every row. Pass {parameter_name}= to change that.")
    return None
