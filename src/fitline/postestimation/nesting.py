"""Whether one model's column space is contained in another's, decided without the training rows."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from fitline.arrays import Floats, compute_norms
from fitline.data.batch import Batch, ColumnValues
from fitline.data.schema import ColumnSchema
from fitline.design.design_batch import encode_features
from fitline.design.design_matrix import build_dense_matrix
from fitline.errors import FitlineError
from fitline.formula.expression import get_input_columns
from fitline.formula.operations import is_categorical
from fitline.results.fitted_model import FittedModel

_ROWS_PER_COLUMN = 10
_MIN_ROW_COUNT = 500
_MAX_COLUMN_COUNT = 1000
_RESIDUAL_TOLERANCE = 1e-7  # relative to a column's norm


def spans_components(larger: FittedModel, smaller: FittedModel, component_indices: Sequence[int]) -> bool:
    """Return whether `larger` spans these components of `smaller`, on synthetic rows within the training ranges."""
    absorbed_groupings = [set(columns) for columns in larger.design.formula.fixed_effects]
    remaining_indices = {
        index
        for index in component_indices
        if not any(
            grouping.issuperset(get_input_columns(*smaller.design.components[index].factors))
            for grouping in absorbed_groupings
        )
    }
    column_count = len(larger.design_spec.column_keys)
    if not remaining_indices or column_count > _MAX_COLUMN_COUNT:
        return not remaining_indices
    try:
        batch = _generate_rows([smaller, larger], _MIN_ROW_COUNT + _ROWS_PER_COLUMN * column_count)
        basis = _build_matrix(larger, batch)[:, 0 if larger.design.formula.has_intercept else 1 :]
        is_tested = [key[0] in remaining_indices for key in smaller.design_spec.column_keys]
        columns = _build_matrix(smaller, batch)[:, is_tested]
    except FitlineError:
        return False
    is_finite = np.isfinite(np.c_[basis, columns]).all(axis=1)
    basis = basis[is_finite] / compute_norms(basis[is_finite], axis=0).clip(np.finfo(np.float64).tiny)
    columns = columns[is_finite]
    residuals = columns - basis @ np.linalg.lstsq(basis, columns, rcond=None)[0]
    is_spanned = compute_norms(residuals, axis=0) < _RESIDUAL_TOLERANCE * compute_norms(columns, axis=0)
    return len(basis) > 2 * column_count and bool(is_spanned.all())


def _generate_rows(fits: Sequence[FittedModel], row_count: int) -> Batch:
    """Draw each input independently: from its levels if a model has it as a factor, and otherwise from its range."""
    generator = np.random.default_rng(0)
    columns: dict[str, ColumnValues] = {}
    schemas = {}
    for fit in fits:
        for name in fit.design.feature_columns:
            schemas[name] = fit.design.schemas[name]
            minimum, maximum = fit.training_summary.row_summary.ranges.get(name, (0.0, 1.0))
            values = generator.uniform(minimum, maximum, row_count)
            columns[name] = values.round() if schemas[name].dtype == "boolean" else values
    for fit in fits:
        for node in filter(is_categorical, fit.design.variables):
            if node.args[0].is_column:
                levels = list(fit.design_spec.get_level_counts(node))
                columns[node.args[0].name] = pl.Series(generator.choice(levels, row_count))
                schemas[node.args[0].name] = ColumnSchema("text")
    return Batch(0, row_count, columns, schemas)


def _build_matrix(fit: FittedModel, batch: Batch) -> Floats:
    design_batch = encode_features(fit.design, fit.design.prepare_batch(batch))
    matrix: Floats = build_dense_matrix(design_batch, fit.design_spec)[0].T
    return matrix
