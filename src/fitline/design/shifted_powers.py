"""Center the base of a polynomial whose values are far from zero relative to their range, such as a timestamp.

The raw powers of such a base are collinear even in extended precision. If the model contains all lower-order terms,
the powers of (base - center) span the same column space, and the binomial theorem recovers the raw coefficients.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from math import comb

import numpy as np

from fitline.arrays import Floats
from fitline.data.batch import Batch
from fitline.data.table import Table
from fitline.design.design import Design, TermComponent
from fitline.design.design_spec import DesignSpec
from fitline.formula.expression import Node, split_integer_power
from fitline.formula.operations import evaluate_node

_MAX_CANCELLATION = 1e15  # a base is centered if (|center| / range) ** degree exceeds this
_INTERCEPT_INDEX = -1  # the term component index in the intercept's column key

_Monomial = frozenset[tuple[Node, int]]  # the (base, exponent) pairs of a product; empty for the intercept


def center_ill_conditioned_powers(design: Design, table: Table) -> Design:
    """Center each polynomial base whose raw powers are ill-conditioned in the first batch of `table`.

    Any centering that `design` already has is discarded first.
    """
    design = _replace_bases(design, {node: node.args[0] for node in _get_shifted_bases(design)})
    degrees = _get_polynomial_degrees(design)
    bases = [base for base in degrees if _has_lower_order_terms(design, base)]
    if not bases:
        return design

    first_batch_values = table.map_first_batch(
        design.build_column_request(include_target=False), partial(_evaluate_bases, design, bases)
    )
    shifted_bases = {}
    for base, values in zip(bases, first_batch_values or (), strict=False):
        finite_values = values[np.isfinite(values)]
        if not len(finite_values):
            continue
        center = float(finite_values.min() / 2 + finite_values.max() / 2)
        value_range = float(np.ptp(finite_values))
        if abs(center) > value_range * _MAX_CANCELLATION ** (1 / degrees[base]):
            shifted_bases[base] = Node("shifted", (base,), values=(center,))
    return _replace_bases(design, shifted_bases)


def build_raw_power_transform(encoding: DesignSpec) -> Floats | None:
    """Build the matrix that maps the coefficients of centered powers to those of raw powers.

    Returns:
        Shape (parameter_count, parameter_count), or None if no base is centered.
    """
    transform = None
    for base in _get_shifted_bases(encoding.design):
        expansion = _build_binomial_expansion(encoding, base)
        transform = expansion if transform is None else expansion @ transform
    return transform


def _build_binomial_expansion(encoding: DesignSpec, base: Node) -> Floats:
    """Build the matrix whose column j expands design column j in raw powers of one shifted `base`."""
    components = encoding.design.components
    index_by_monomial = {_get_monomial(component.factors): index for index, component in enumerate(components)}
    index_by_monomial[frozenset()] = _INTERCEPT_INDEX
    center = base.values[0]
    expansion = np.eye(len(encoding.column_keys))
    for column_index, (component_index, levels) in enumerate(encoding.column_keys[1:], 1):
        exponents = dict(map(split_integer_power, components[component_index].factors))
        degree = exponents.get(base, 0)
        for lower_degree in range(degree):
            lower_component_index = index_by_monomial[_replace_exponent(exponents, base, lower_degree)]
            row_index = encoding.index_by_key[lower_component_index, levels]
            expansion[row_index, column_index] = comb(degree, lower_degree) * (-center) ** (degree - lower_degree)
    return expansion


def _get_shifted_bases(design: Design) -> list[Node]:
    return [node for node in design.variables if node.op == "shifted"]


def _get_polynomial_degrees(design: Design) -> dict[Node, int]:
    """Map each base that has an exponent above 1 to its largest exponent."""
    degrees: dict[Node, int] = {}
    for base, exponent in (split_integer_power(node) for node in design.variables if node.args):
        if exponent > 1:
            degrees[base] = max(exponent, degrees.get(base, 0))
    return degrees


def _evaluate_bases(design: Design, bases: list[Node], batch: Batch) -> list[Floats]:
    prepared_batch = design.prepare_batch(batch)
    return [evaluate_node(base, prepared_batch) for base in bases]


def _get_monomial(factors: Iterable[Node]) -> _Monomial:
    return frozenset(map(split_integer_power, factors))


def _replace_exponent(exponents: dict[Node, int], base: Node, new_exponent: int) -> _Monomial:
    """Return the monomial of `exponents` with `base` raised to `new_exponent`. Factors with exponent 0 are omitted."""
    new_exponents = exponents | {base: new_exponent}
    return frozenset((node, exponent) for node, exponent in new_exponents.items() if exponent)


def _has_lower_order_terms(design: Design, base: Node) -> bool:
    """Whether centering `base` preserves the column space of the design.

    That requires an intercept and, for each term component that contains `base`, the components that result from
    lowering the exponent of `base` by one or from removing one other factor.
    """
    monomials = {_get_monomial(component.factors) for component in design.components}
    monomials.add(frozenset())
    for component in design.components:
        exponents = dict(map(split_integer_power, component.factors))
        if base not in exponents:
            continue
        has_repeated_base = len(exponents) != len(component.factors)
        if has_repeated_base or len(component.categorical_factors) > 1:
            return False
        for node, exponent in exponents.items():
            lower_exponent = exponent - 1 if node == base else 0
            if _replace_exponent(exponents, node, lower_exponent) not in monomials:
                return False
    return design.formula.has_intercept


def _replace_bases(design: Design, replacements: Mapping[Node, Node]) -> Design:
    """Apply `replacements` to the factors of the design and to the bases of its powers."""
    if not replacements:
        return design
    components = tuple(
        TermComponent.from_factors(
            component.term_index, tuple(_replace_base(factor, replacements) for factor in component.factors)
        )
        for component in design.components
    )
    return replace(design, components=components)


def _replace_base(factor: Node, replacements: Mapping[Node, Node]) -> Node:
    if factor in replacements:
        return replacements[factor]
    if factor.op in ("I", "^") and split_integer_power(factor)[0] in replacements:
        return factor._replace(args=(_replace_base(factor.args[0], replacements), *factor.args[1:]))
    return factor
