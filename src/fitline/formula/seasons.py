"""The Fourier terms of season(): sine and cosine pairs with 1, 2, ... cycles per period.

A season node's `values` are (pair_count, period), or (pair_count, period, column_index) for one design matrix column.
`column_index` is 0 for sin1, 1 for cos1, 2 for sin2, and so on.
"""

import math
from typing import NamedTuple

import numpy as np

from fitline.arrays import Floats
from fitline.formula.expression import Node
from fitline.formula.sql import format_float_literal

NAMED_PERIOD_DAYS = {"year": 365.2425, "week": 7.0, "day": 1.0}
UNSPECIFIED_PERIOD = 0.0  # Sentinel for an omitted `period` argument, which means one year.
_ZERO_TOLERANCE = 1e-13


class FourierTerm(NamedTuple):
    """The function function_name(2 * pi * harmonic * time / period), where `function_name` is "sin" or "cos"."""

    function_name: str
    harmonic: int
    period: float


def make_season_node(argument: Node, pair_count: int, period: float) -> Node:
    """Return a node for `pair_count` sine and cosine pairs of `argument`."""
    return Node("season", (argument,), values=(float(pair_count), period))


def expand_fourier_terms(node: Node) -> list[Node]:
    """Return one node for each Fourier term of a season node."""
    column_count = 2 * int(node.values[0])
    return [node._replace(values=(*node.values, float(column_index))) for column_index in range(column_count)]


def get_fourier_term(node: Node) -> FourierTerm:
    """Decode the `values` of a node returned by `expand_fourier_terms`."""
    _, period, column_index = node.values
    pair_index, index_in_pair = divmod(int(column_index), 2)
    function_name = "sin" if index_in_pair == 0 else "cos"
    if period == UNSPECIFIED_PERIOD:
        period = NAMED_PERIOD_DAYS["year"]
    return FourierTerm(function_name, pair_index + 1, period)


def format_season_call(node: Node, argument_text: str) -> str:
    """Format a season() call, with a suffix such as [sin1] if `node` is a single Fourier term."""
    pair_count, period, *column_indices = node.values
    period_text = ""
    if period != UNSPECIFIED_PERIOD:
        period_text = ", period=" + repr(period).removesuffix(".0")
    call_text = f"season({argument_text}, {pair_count:.0f}{period_text})"
    if not column_indices:
        return call_text
    term = get_fourier_term(node)
    return f"{call_text}[{term.function_name}{term.harmonic}]"


def evaluate_fourier_term(node: Node, times: Floats) -> Floats:
    """Evaluate one Fourier term. `times` and the result have shape (row_count,).

    Values within rounding error of zero are set to zero, so a term that is sampled only at its roots is detected as
    aliased.
    """
    function_name, harmonic, period = get_fourier_term(node)
    angular_frequency = 2 * math.pi * harmonic / period
    values: Floats = getattr(np, function_name)(times % period * angular_frequency)
    return np.where(np.abs(values) < _ZERO_TOLERANCE, 0.0, values)


def render_fourier_term(node: Node, time_sql: str) -> str:
    """Render one Fourier term as SQL."""
    function_name, harmonic, period = get_fourier_term(node)
    angular_frequency = 2 * math.pi * harmonic / period
    period_sql = format_float_literal(period)
    time_modulo_period = f"({time_sql} - {period_sql} * FLOOR({time_sql} / {period_sql}))"
    return f"{function_name.upper()}({time_modulo_period} * {format_float_literal(angular_frequency)})"
