"""A model with too many columns for a p × p matrix: its coefficients, and the statistics that need none."""

import math
from dataclasses import dataclass

import numpy as np

from fitline.arrays import Floats, Ints
from fitline.errors import DataError, format_count
from fitline.estimators.penalties import ElasticNet
from fitline.linalg.feature_matrix import Matrix
from fitline.specification.model_spec import ModelSpec


@dataclass(frozen=True)
class WideFit:
    """The fit of a matrix whose columns are named x1, x2, …

    Attributes:
        penalty: The penalty with its strength, or None for the least-squares solution of minimum norm.
        column_indices: The columns whose slope is not zero, in increasing order.
        slopes: Their slopes.
        standard_deviations: Their standard deviations.
        rmse: The weighted root mean squared training error.
        held_out_rmse: The cross-validated error at a tuned strength, and otherwise NaN.
    """

    spec: ModelSpec
    penalty: ElasticNet | None
    column_count: int
    column_indices: Ints
    slopes: Floats
    standard_deviations: Floats
    intercept: float
    row_count: int
    dropped_count: int
    target_standard_deviation: float
    rmse: float
    has_converged: bool
    held_out_rmse: float = math.nan

    def expand_values(self, values: Floats) -> Floats:
        """Return one value for each column, from `values` at `column_indices` and zero elsewhere."""
        expanded = np.zeros(self.column_count)
        expanded[self.column_indices] = values
        return expanded

    def predict(self, features: Matrix) -> Floats:
        """Predict each row of a dense or sparse matrix. A row with a missing or infinite value gets NaN."""
        if features.shape[1] != self.column_count:
            raise DataError(
                f"The array has {format_count(features.shape[1], 'column')} and the model needs {self.column_count:,}."
            )
        with np.errstate(all="ignore"):
            predictions = features @ self.expand_values(self.slopes) + self.intercept
        return np.where(np.isfinite(predictions), predictions, np.nan)
