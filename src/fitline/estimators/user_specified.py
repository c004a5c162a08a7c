"""A model whose coefficients are specified by the user instead of estimated."""

import re
from collections.abc import Mapping

import numpy as np

from fitline.data.schema import FLOAT64_SCHEMA, ColumnSchema
from fitline.design.accumulation import RowSummary
from fitline.design.design import Design, expand_terms
from fitline.design.design_spec import INTERCEPT_NAME, DesignSpec
from fitline.errors import FitlineError, FormulaError, Unavailable
from fitline.estimators.base import Estimator, EstimatorResult, RegressionProblem, TrainingSummary
from fitline.formula.expression import Node, make_column_node, walk_postorder
from fitline.formula.operations import format_node, get_operation
from fitline.formula.parser import parse_equation, parse_formula
from fitline.formula.terms import Formula, Term
from fitline.linalg.solution import LinearMap, Solution
from fitline.validation import validate_number

NOT_FITTED = Unavailable("the coefficients are user-specified")

_INTERACTION_SEPARATOR = r"(?<=\S):(?=\S)(?![^\[]*\])"  # a colon without adjacent spaces, outside square brackets
_INDICATOR_PATTERN = r"(?:C\((?P<wrapped_column>.+)\)|(?P<column>.*\S))\[(?P<level>.+)\]"


class UserSpecifiedCoefficients(Estimator):
    """The method of a model that `fl.line` created, which was not estimated from data."""

    @property
    def label(self) -> str:
        return "user-specified"

    def fit(self, problem: RegressionProblem) -> EstimatorResult:
        raise FitlineError("A model with user-specified coefficients cannot be refitted. Pass a formula to fl.fit.")

    def get_update_obstacle(self) -> Unavailable | None:
        return Unavailable("its coefficients are user-specified")


def build_user_specified_result(coef: Mapping[str, float], target: str) -> EstimatorResult:
    """Build a result from coefficients named as in `Model.coef`: area, log(area), x^2, zone[B] or area:zone[B]."""
    if not isinstance(coef, Mapping) or not coef:
        raise FitlineError('`coef` must map names to coefficients, as in fl.line({"Intercept": 1, "x": 2}).')
    for name, value in coef.items():
        validate_number(str(name), value, lambda _: True, "a finite number")
    slopes = {_parse_term(str(name)): float(value) for name, value in coef.items() if name != INTERCEPT_NAME}
    formula = Formula(_parse_target(target), tuple(slopes), INTERCEPT_NAME in coef)
    design = _build_design(formula)
    slope_count = sum(name != INTERCEPT_NAME for name in coef)
    if len(design.components) < slope_count:
        raise FitlineError("Two names in `coef` denote the same term. Specify each term once.")

    values = np.array([float(coef.get(INTERCEPT_NAME, 0.0)), *slopes.values()])
    solution = Solution(
        linear_predictor=LinearMap(np.zeros(len(values)), values[None, :, None]),
        target_offset=0.0,
        coef=values,
        is_estimated=np.r_[formula.has_intercept, np.ones(len(slopes), dtype=bool)],
        residual_norm=np.nan,
        df_model=0.0,
    )
    empty_summary = TrainingSummary(
        row_count=0.0,
        total_weight=0.0,
        log_weight_sum=0.0,
        means=np.zeros(len(values)),
        standard_deviations=np.full(len(values), np.nan),
        row_summary=RowSummary(),
    )
    return EstimatorResult(DesignSpec(design, {}), solution, empty_summary, NOT_FITTED)


def _build_design(formula: Formula) -> Design:
    """Build a design in which the columns of indicators are text and all others are numeric."""
    text_columns = {node.args[0].name for term in formula.terms for node in term if get_operation(node).is_indicator}
    schemas = {
        name: ColumnSchema("text") if name in text_columns else FLOAT64_SCHEMA
        for name in (formula.target_column, *formula.feature_columns)
    }
    return Design(formula, schemas, expand_terms(formula.terms))


def _parse_target(text: str) -> Node:
    try:
        return parse_formula(text)[0]
    except FormulaError:
        return make_column_node(text)


def _parse_term(name: str) -> Term:
    return tuple(_parse_factor(factor_name) for factor_name in re.split(_INTERACTION_SEPARATOR, name))


def _parse_factor(name: str) -> Node:
    """Parse a level indicator or a stateless numeric transform. Any other `name` is a literal column name."""
    if match := re.fullmatch(_INDICATOR_PATTERN, name):
        column = make_column_node(match["wrapped_column"] or match["column"])
        return Node("is", (column,), match["level"])
    try:
        node = parse_equation(name)[0]
        is_transform = _is_stateless_transform(node) and _is_canonical_name(name, node)
    except FormulaError:
        return make_column_node(name)
    return node if is_transform else make_column_node(name)


def _is_stateless_transform(node: Node) -> bool:
    """Return whether `node` is a function call or a power of numbers, with no parameters learned from data."""
    if not (get_operation(node).is_formula_function or node.op == "^"):
        return False
    operations = (get_operation(descendant) for descendant in walk_postorder(node))
    return all(operation.argument_type == "numbers" and not operation.learn_values for operation in operations)


def _is_canonical_name(name: str, node: Node) -> bool:
    """Return whether `node` formats as `name`, ignoring spaces and the choice of power operator."""
    return format_node(node, as_source=True).replace(" ", "") == name.replace(" ", "").replace("**", "^")
