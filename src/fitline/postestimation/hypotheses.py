"""Wald tests of linear equations in the coefficients, and delta-method estimates of expressions of them."""

import re
from collections.abc import Callable, Sequence

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fitline.arrays import Floats, compute_norms
from fitline.covariance.contrast import Contrast, warn_non_estimable
from fitline.covariance.matrix import Covariance, WaldTest
from fitline.design.shifted_powers import build_raw_power_transform
from fitline.errors import FormulaError, suggest_name
from fitline.estimators.base import EstimatorResult
from fitline.formula.expression import Node, quote_column_name
from fitline.formula.operations import format_node
from fitline.formula.parser import parse_equation
from fitline.results.fitted_model import FittedModel

_Complexes = NDArray[np.complex128]

_LINEAR_OPERATORS = ("+", "-", "*", "/", "negative")
_DIFFERENTIABLE_OPERATIONS: dict[str, Callable[..., _Complexes]] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "^": np.power,
    "negative": np.negative,
    "exp": np.exp,
    "log": np.log,
    "log10": np.log10,
    "log2": np.log2,
    "sqrt": np.sqrt,
}
# Complex-step differentiation has no subtractive cancellation, so the step can be tiny (Squire and Trapp, 1998).
_COMPLEX_STEP = 1e-100


def compute_wald_test(equations: Sequence[str], result: EstimatorResult, covariance: Covariance) -> WaldTest:
    """Jointly test equations that are linear in the coefficients."""
    if not equations:
        raise FormulaError('Pass at least one equation, such as wald_test("a = b", "c = 0").')
    names = result.design_spec.column_names
    raw_power_transform = build_raw_power_transform(result.design_spec)
    restrictions = np.array([_parse_restriction(equation, names) for equation in equations])
    matrix = restrictions[:, :-1]
    constants = restrictions[:, -1]
    row_norms = compute_norms(matrix)
    if not row_norms.all() or np.linalg.matrix_rank(matrix / row_norms[:, None]) < len(restrictions):
        raise FormulaError("An equation has no coefficient, or is linearly dependent on the others. Remove it.")

    internal_matrix = matrix if raw_power_transform is None else matrix @ raw_power_transform
    contrast = Contrast.from_matrix(result, internal_matrix, constants)
    is_in_non_estimable_equation = matrix[np.isnan(contrast.values)].any(axis=0)
    aliased_columns = np.flatnonzero(is_in_non_estimable_equation & ~result.solution.is_estimated)
    if len(aliased_columns):
        name = names[int(aliased_columns[0])]
        raise FormulaError(f"`{name}` has no estimate, so it cannot be tested. Remove it from the equations.")
    warn_non_estimable([text for text, value in zip(equations, contrast.values, strict=True) if np.isnan(value)])
    return contrast.compute_wald_test(covariance)


def _parse_restriction(equation: str, names: Sequence[str]) -> Floats:
    """Parse an equation into the linear form that it sets to zero, shape (len(names) + 1,)."""
    left, right = parse_equation(_quote_coefficient_names(equation, names))
    return _build_linear_form(left, names) - _build_linear_form(right, names)


def _quote_coefficient_names(text: str, names: Sequence[str]) -> str:
    """Put backticks around names such as zone[B] and x^2, so that users can write them as the summary shows them."""
    names_to_quote = [
        name for name in names if not name.isidentifier() and name in text and not re.fullmatch(r"[\d.]+", name)
    ]
    names_to_quote.sort(key=len, reverse=True)
    name_patterns = [rf"(?<![\w.]){re.escape(name)}(?![\w.])" for name in names_to_quote]
    pattern = "|".join([r"`[^`]*`", *name_patterns])
    return re.sub(pattern, lambda match: match[0] if match[0].startswith("`") else quote_column_name(match[0]), text)


def _build_linear_form(node: Node, names: Sequence[str]) -> Floats:
    """Return each coefficient's multiplier in an expression, followed by its constant, shape (len(names) + 1,)."""
    if node.is_constant:
        return np.append(np.zeros(len(names)), node.values[0])
    if node.op not in _LINEAR_OPERATORS:
        name = format_node(node)
        if name not in names:
            raise _make_unknown_coefficient_error(name, names)
        return np.eye(1, len(names) + 1, names.index(name)).ravel()

    left = _build_linear_form(node.args[0], names)
    if node.op == "negative":
        return -left
    right = _build_linear_form(node.args[-1], names)
    if node.op == "+":
        return left + right
    if node.op == "-":
        return left - right

    if node.op == "*" and right[:-1].any():
        left, right = right, left
    constant = right[-1]
    if right[:-1].any() or (node.op == "/" and constant == 0):
        raise FormulaError(
            f"{format_node(node)} is not linear in the coefficients. Multiply and divide them only by constants."
        )
    scaled: Floats = left * constant if node.op == "*" else left / constant
    return scaled


def _make_unknown_coefficient_error(name: str, names: Sequence[str]) -> FormulaError:
    return FormulaError(f"No coefficient `{name}`. {suggest_name(name, names)}")


def estimate_expressions(expressions: Sequence[str], fit: FittedModel, level: float) -> pl.DataFrame:
    """Tabulate expressions of the coefficients, with standard errors by the delta method."""
    if not expressions:
        raise FormulaError('Pass at least one expression, such as estimate("a + b", "a / b").')
    names = fit.design_spec.column_names
    raw_power_transform = build_raw_power_transform(fit.design_spec)
    coefficients = fit.solution.coef if raw_power_transform is None else raw_power_transform @ fit.solution.coef
    nodes = (Node("-", parse_equation(_quote_coefficient_names(text, names))) for text in expressions)
    with np.errstate(all="ignore"):
        perturbed_values = np.array([_evaluate_with_complex_steps(node, names, coefficients) for node in nodes])
    gradients = perturbed_values.imag / _COMPLEX_STEP
    if raw_power_transform is not None:
        gradients = gradients @ raw_power_transform

    linearized = Contrast.from_matrix(fit.result, gradients)
    warn_non_estimable([text for text, value in zip(expressions, linearized.values, strict=True) if np.isnan(value)])
    estimates = np.where(np.isfinite(linearized.values), perturbed_values.real[:, 0], np.nan)
    columns = Contrast(estimates, linearized.directions).compute_inference_columns(fit.covariance, level)
    return pl.DataFrame({"expression": list(expressions), **columns}).drop("statistic")


def _evaluate_with_complex_steps(node: Node, names: Sequence[str], coefficients: Floats) -> _Complexes:
    """Evaluate an expression once per coefficient, with an imaginary step added to that coefficient.

    Returns:
        Shape (len(names),). The real parts are the value, which is NaN outside the real domain. The imaginary parts
        are the gradient times `_COMPLEX_STEP`.
    """
    if node.is_constant:
        return np.full(len(names), complex(node.values[0]))
    name = format_node(node)
    if name in names:
        index = names.index(name)
        values = np.full(len(names), complex(coefficients[index]))
        values[index] += 1j * _COMPLEX_STEP
        return values
    if node.op not in _DIFFERENTIABLE_OPERATIONS:
        raise _make_unknown_coefficient_error(name, names)
    operation = _DIFFERENTIABLE_OPERATIONS[node.op]
    operands = [_evaluate_with_complex_steps(argument, names, coefficients) for argument in node.args]
    is_in_real_domain = np.isfinite(operation(*(operand.real for operand in operands)))
    return operation(*operands) + np.where(is_in_real_domain, 0.0, np.nan)
