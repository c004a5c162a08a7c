"""The dummy columns that reference coding omits, as combinations of the design matrix columns.

A penalty on all levels' dummies shrinks the levels toward each other, and does not depend on the reference level.
"""

from itertools import product

import numpy as np

from fitline.arrays import Floats
from fitline.design.design_spec import DesignSpec
from fitline.formula.expression import Node

# The numeric factors of a column, and the level of each of its categorical factors.
_Cell = tuple[frozenset[Node], frozenset[tuple[Node, str]]]


def build_reference_columns(design_spec: DesignSpec) -> Floats:
    """Return the omitted dummies' coefficients on the features, up to a constant, shape (feature_count, count)."""
    components = design_spec.design.components
    column_count = len(design_spec.column_keys)
    if not design_spec.level_counts:
        return np.empty((column_count - 1, 0))
    index_by_cell: dict[_Cell, int] = (
        {(frozenset(), frozenset()): 0} if design_spec.design.formula.has_intercept else {}
    )
    for index, (component_index, levels) in enumerate(design_spec.column_keys[1:], 1):
        component = components[component_index]
        assignments = frozenset(zip(component.categorical_factors, levels, strict=True))
        index_by_cell[frozenset(component.numeric_factors), assignments] = index

    combinations = []
    for component in components:
        level_lists = [list(design_spec.get_level_counts(node)) for node in component.categorical_factors]
        if len(component.factors) == 1 and sum(map(len, level_lists)) <= 2:
            continue  # The two dummies of a binary factor differ only in sign.
        for levels in product(*level_lists):
            assignments = frozenset(zip(component.categorical_factors, levels, strict=True))
            cell = (frozenset(component.numeric_factors), assignments)
            if cell not in index_by_cell:
                combinations.append(_expand_cell(design_spec, index_by_cell, cell))
    matrix = np.array(combinations).reshape(len(combinations), column_count)
    return matrix[np.isfinite(matrix).all(axis=1), 1:].T


def _expand_cell(design_spec: DesignSpec, index_by_cell: dict[_Cell, int], cell: _Cell) -> Floats:
    """Write a reference level's dummy as the lower-order column minus the other levels' dummies. NaN if none exists."""
    column_count = len(design_spec.column_keys)
    if cell in index_by_cell:
        return np.eye(1, column_count, index_by_cell[cell]).ravel()
    numeric_factors, assignments = cell
    for node, level in assignments:
        reference_level, *other_levels = design_spec.get_level_counts(node)
        if level != reference_level:
            continue
        remainder = assignments - {(node, level)}
        combination = _expand_cell(design_spec, index_by_cell, (numeric_factors, remainder))
        for other_level in other_levels:
            combination -= _expand_cell(
                design_spec, index_by_cell, (numeric_factors, remainder | {(node, other_level)})
            )
        if np.isfinite(combination).all():
            return combination
    return np.full(column_count, np.nan)
