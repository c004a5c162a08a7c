"""Predictions for one record or a small array, where opening a table would cost far more than the arithmetic.

A `RowPredictor` reads the coefficients of a `Predictor` and handles only complete, known values. It returns None for
anything else, and the caller then takes the general path, which imputes, warns or raises.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fitline.arrays import Floats
from fitline.design.design import Design
from fitline.formula.transforms import TargetTransform
from fitline.results.predictor import Predictor

_MAX_ARRAY_ELEMENT_COUNT = 20_000
_NUMBER_TYPES = frozenset([int, float, np.float64, np.int64])


class _Component(NamedTuple):
    """A product of columns. `origin` is subtracted from it, and `slopes` has its coefficient for each cell."""

    numeric_columns: tuple[str, ...]
    text_columns: tuple[str, ...]
    origin: float
    slopes: dict[tuple[str, ...], float]


@dataclass(frozen=True)
class RowPredictor:
    """A model whose terms are products of untransformed columns.

    Attributes:
        levels: The training levels of each text column.
        array_origin: With `array_slopes`, the model for arrays. Both are None unless each term is one numeric column.
    """

    constant: float
    components: tuple[_Component, ...]
    levels: dict[str, frozenset[str]]
    transform: TargetTransform
    array_origin: Floats | None
    array_slopes: Floats | None

    @staticmethod
    def from_predictor(predictor: Predictor) -> "RowPredictor | None":
        """Return None if the model needs more than products of its inputs, such as imputation or extended precision."""
        design = predictor.design
        linear_map = predictor.linear_predictor
        if linear_map.is_extended or predictor.solution.has_aliases or not _has_plain_inputs(design):
            return None
        slopes = linear_map.components[0, :, 0]
        constant = predictor.constant + float(slopes[0])
        components = [
            _Component(
                tuple(node.name for node in component.numeric_factors),
                tuple(node.args[0].name for node in component.categorical_factors),
                origin=0.0,
                slopes={},
            )
            for component in design.components
        ]
        columns = zip(predictor.design_spec.column_keys, linear_map.origin.tolist(), slopes.tolist(), strict=True)
        for (index, cell), origin, slope in list(columns)[1:]:
            components[index].slopes[cell] = slope
            if cell:
                constant -= origin * slope
            else:
                components[index] = components[index]._replace(origin=origin)
        levels = {
            node.args[0].name: frozenset(predictor.design_spec.get_level_counts(node))
            for node in design.variables
            if node.args
        }
        is_array_model = not levels and [component.numeric_columns for component in components] == [
            (name,) for name in design.feature_columns
        ]
        array_origin = linear_map.origin[1:] if is_array_model else None
        array_slopes = slopes[1:] if is_array_model else None
        return RowPredictor(constant, tuple(components), levels, design.formula.transform, array_origin, array_slopes)

    def try_predict(self, data: Any) -> Floats | None:
        """Predict a dict of scalars or a small two-dimensional array, or return None."""
        if type(data) is np.ndarray:
            values = self._evaluate_array(data)
        elif type(data) is dict:
            values = self._evaluate_record(data)
        else:
            return None
        if values is None:
            return None
        predictions = self.transform.inverse(values)
        return predictions if all(map(math.isfinite, predictions.tolist() + values.tolist())) else None

    def _evaluate_array(self, rows: Floats) -> Floats | None:
        if self.array_origin is None or self.array_slopes is None or rows.shape[1:] != self.array_slopes.shape:
            return None
        if rows.dtype != np.float64 or not 0 < rows.size <= _MAX_ARRAY_ELEMENT_COUNT:
            return None
        with np.errstate(all="ignore"):
            values: Floats = (rows - self.array_origin) @ self.array_slopes + self.constant
        return values

    def _evaluate_record(self, record: Mapping[str, Any]) -> Floats | None:
        if not record or not all(type(value) is str or type(value) in _NUMBER_TYPES for value in record.values()):
            return None
        if not all(record.get(name) in levels for name, levels in self.levels.items()):
            return None
        total = 0.0
        for numeric_columns, text_columns, origin, slopes in self.components:
            factors = [record.get(name) for name in numeric_columns]
            if not _NUMBER_TYPES.issuperset(map(type, factors)):
                return None
            product = math.prod(map(float, factors))  # type: ignore[arg-type]
            total += (product - origin) * slopes.get(tuple([record[name] for name in text_columns]), 0.0)
        return np.array([total + self.constant])


def _has_plain_inputs(design: Design) -> bool:
    formula = design.formula
    is_preprocessed = design.imputation or design.level_pools or design.timeline.time_column
    if is_preprocessed or formula.fixed_effects or formula.random_terms or formula.offsets:
        return False
    for node in design.variables:
        column = node.args[0] if node.op in ("levels", "C") else node
        if not column.is_column:
            return False
        schema = design.schemas[column.name]
        expected_dtype = "number" if node.is_column else "text"
        if schema.dtype != expected_dtype or schema.null_tokens or schema.percent_scale:
            return False
    return True
