"""The transformations that a formula can apply to its target, and their inverses."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fitline.arrays import Floats
from fitline.formula.expression import Node
from fitline.formula.sql import format_float_literal


@dataclass(frozen=True)
class TargetTransform:
    """Elementwise functions that convert predictions from the transformed scale to the target's original scale.

    Attributes:
        inverse: The inverse transformation.
        inverse_sql: SQL template of `inverse`, with the placeholders {0}, {least} and {greatest}.
        inverse_derivative: The derivative of `inverse`.
        original_scale_mean: Computes the target's mean from the mean and variance of a normal distribution on the
            transformed scale.
        is_log: Whether differences on the transformed scale correspond to ratios of the target.
    """

    inverse: Callable[[Floats], Floats]
    inverse_sql: str
    inverse_derivative: Callable[[Floats], Floats]
    original_scale_mean: Callable[[Floats, Floats], Floats]
    is_log: bool = False


def _invert_log(values: Floats) -> Floats:
    with np.errstate(over="ignore"):
        return np.exp(values)


def _invert_log1p(values: Floats) -> Floats:
    with np.errstate(over="ignore"):
        return np.expm1(values)


# Evaluates to NULL for a NULL argument and on overflow.
_EXP_SQL = "EXP(NULLIF({greatest}({least}({0}, 709.7e0), -700e0), 709.7e0))"

# Keyed by the function's name. "column" is the identity transformation.
_BASE_TRANSFORMS = {
    "column": TargetTransform(
        inverse=np.asarray,
        inverse_sql="{0}",
        inverse_derivative=np.ones_like,
        original_scale_mean=lambda mean, _: mean,
    ),
    "log": TargetTransform(
        inverse=_invert_log,
        inverse_sql=_EXP_SQL,
        inverse_derivative=_invert_log,
        original_scale_mean=lambda mean, variance: _invert_log(mean + variance / 2),
        is_log=True,
    ),
    "log1p": TargetTransform(
        inverse=_invert_log1p,
        inverse_sql=f"{_EXP_SQL} - 1",
        inverse_derivative=_invert_log,
        original_scale_mean=lambda mean, variance: _invert_log1p(mean + variance / 2),
    ),
    "sqrt": TargetTransform(
        inverse=lambda values: values.clip(0) ** 2,
        inverse_sql="POWER(NULLIF({greatest}({least}({0}, 1e154), 0e0), 1e154), 2)",
        inverse_derivative=lambda values: 2 * values.clip(0),
        original_scale_mean=lambda mean, variance: mean.clip(0) ** 2 + variance,
    ),
}
# Each invertible function is a base transformation divided by a constant.
INVERTIBLE_FUNCTIONS = {
    **{name: (name, 1.0) for name in ("log", "log1p", "sqrt")},
    "log10": ("log", math.log(10)),
    "log2": ("log", math.log(2)),
}


class Affine(NamedTuple):
    """The function `scale` · x + `shift`."""

    scale: float = 1.0
    shift: float = 0.0

    def apply(self, values: Floats) -> Floats:
        """Evaluate the function."""
        return self.scale * values + self.shift

    def render_sql(self, expression: str) -> str:
        """Render the function of a SQL expression."""
        return f"({format_float_literal(self.scale)} * ({expression}) + {format_float_literal(self.shift)})"


class TargetInverse(NamedTuple):
    """The column as a function of the target expression: `after`(inverse of `base_name`(`before`(target)))."""

    before: Affine
    base_name: str
    after: Affine


def _invert_arithmetic(node: Node) -> tuple[Node, Affine]:
    """Remove the outer arithmetic with constants. Return the operand, and the function from `node`'s value to it."""
    inverse = Affine()
    while node.op == "I" or (node.op in ("+", "-", "*", "/") and any(operand.is_constant for operand in node.args)):
        if node.op == "I":
            node = node.args[0]
            continue
        operand, constant = node.args
        if operand.is_constant and node.op in ("+", "*"):
            operand, constant = constant, operand
        if not constant.is_constant or (node.op in ("*", "/") and not constant.values[0]):
            break
        value = constant.values[0]
        if node.op in ("+", "-"):
            inverse = Affine(inverse.scale, inverse.shift + (value if node.op == "-" else -value))
        else:
            factor = value if node.op == "/" else 1 / value
            inverse = Affine(inverse.scale * factor, inverse.shift * factor)
        node = operand
    return node, inverse


def find_target_inverse(node: Node) -> TargetInverse | None:
    """Invert an increasing function of one column: arithmetic around at most one of `INVERTIBLE_FUNCTIONS`."""
    node, before = _invert_arithmetic(node)
    base_name = "column"
    after = Affine()
    if node.op in INVERTIBLE_FUNCTIONS:
        base_name, factor = INVERTIBLE_FUNCTIONS[node.op]
        before = Affine(before.scale * factor, before.shift * factor)
        node, after = _invert_arithmetic(node.args[0])
    return TargetInverse(before, base_name, after) if node.is_column else None


@lru_cache(maxsize=256)
def create_target_transform(node: Node) -> TargetTransform:
    """Create the transformation of a target that `find_target_inverse` can invert."""
    inverse = find_target_inverse(node)
    assert inverse is not None
    before, base_name, after = inverse
    base = _BASE_TRANSFORMS[base_name]
    if before == after == Affine():
        return base
    return TargetTransform(
        inverse=lambda values: after.apply(base.inverse(before.apply(values))),
        inverse_sql=after.render_sql(base.inverse_sql.replace("{0}", before.render_sql("{0}"))),
        inverse_derivative=lambda values: after.scale * before.scale * base.inverse_derivative(before.apply(values)),
        original_scale_mean=lambda mean, variance: after.apply(
            base.original_scale_mean(before.apply(mean), before.scale**2 * variance)
        ),
    )
