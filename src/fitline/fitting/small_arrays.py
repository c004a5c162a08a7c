"""Default least squares on small float64 arrays, where planning a pass would cost several times the arithmetic.

The statistics come from one matrix product, and go to the same solver as those of any table. Data that needs more,
such as a missing value, a sentinel or extended precision, is left to the general pipeline.
"""

import logging
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from fitline.covariance.matrix import Covariance
from fitline.data.memory import MemoryTable, get_array_columns
from fitline.data.sentinels import is_sentinel_candidate
from fitline.design.accumulation import LevelStatistics, RowSummary, compute_column_rounding
from fitline.design.batch_statistics import MAX_SUM_OF_SQUARES, MIN_SUM_OF_SQUARES
from fitline.design.design_batch import TARGET_KEY
from fitline.design.design_spec import DesignSpec
from fitline.estimators.base import EstimatorResult, TrainingSummary
from fitline.estimators.capabilities import UpdateState
from fitline.fitting.arrays import plan_array_fit
from fitline.linalg.cholesky import solve_least_squares
from fitline.linalg.solution import ColumnRounding
from fitline.linalg.sufficient_statistics import ColumnKey, SufficientStatistics
from fitline.results.fitted_model import EQUATIONS_DISCARDED, FittedModel
from fitline.specification.model_spec import ModelSpec

_logger = logging.getLogger("fitline")

_MAX_ELEMENT_COUNT = 100_000
_MIN_RELATIVE_VARIANCE = 1e-20  # Below it, the general pipeline decides whether a column is constant.
_SPEC = ModelSpec("y ~ .")


class _Template(NamedTuple):
    """What depends only on the number of features."""

    design_spec: DesignSpec
    keys: tuple[ColumnKey, ...]
    rounding: ColumnRounding


@lru_cache(maxsize=64)
def _build_template(feature_count: int) -> _Template:
    table = MemoryTable(get_array_columns(np.empty((0, feature_count))) | {"y": np.empty(0)})
    design_spec = DesignSpec(plan_array_fit(table, _SPEC, "y").problem.design, {})
    return _Template(design_spec, (*design_spec.column_keys, TARGET_KEY), compute_column_rounding(design_spec))


def try_fit_small_arrays(X: Any, y: Any) -> FittedModel | None:
    """Regress `y` on the columns of `X`, or return None. A model that is returned has no notes that are warnings."""
    if type(X) is not np.ndarray or type(y) is not np.ndarray or X.ndim != 2 or y.shape != X.shape[:1]:
        return None
    row_count, feature_count = X.shape
    size = feature_count + 2
    if not X.dtype == y.dtype == np.float64 or not 0 < X.size <= _MAX_ELEMENT_COUNT or row_count < size:
        return None
    values = np.empty((size, row_count))
    values[0] = 1.0
    values[1:-1] = X.T
    values[-1] = y
    minima = np.minimum.reduce(values, axis=1).tolist()[1:]
    maxima = np.maximum.reduce(values, axis=1).tolist()[1:]
    if any(map(is_sentinel_candidate, minima + maxima)):
        return None
    with np.errstate(all="ignore"):
        origin = values @ values[0] / row_count
        origin[0] = 0.0
        values -= origin[:, None]
        gram = values @ values.T
    squares = gram.diagonal()
    for square, mean in zip(squares.tolist(), origin.tolist(), strict=True):
        if not max(MIN_SUM_OF_SQUARES, _MIN_RELATIVE_VARIANCE * row_count * mean * mean) < square < MAX_SUM_OF_SQUARES:
            return None

    design_spec, keys, rounding = _build_template(feature_count)
    exponents = np.zeros(size, dtype=int)
    statistics = SufficientStatistics(keys, origin, exponents, gram[None], squares, float(row_count), 0.0)
    solution = solve_least_squares(statistics, True, rounding)
    if solution is None:
        return None
    _logger.debug("Solved %d columns of a small array by the Cholesky factor of the Gram matrix", size - 1)
    ranges = dict(zip(design_spec.design.feature_columns, zip(minima, maxima, strict=True), strict=False))
    summary = TrainingSummary(
        float(row_count), float(row_count), 0.0, origin[1:], np.sqrt(squares[1:] / row_count), RowSummary(0, {}, ranges)
    )
    update_state = UpdateState(LevelStatistics(statistics, {}))
    result = EstimatorResult(design_spec, solution, summary, EQUATIONS_DISCARDED, update_state=update_state)
    return FittedModel(_SPEC, result, Covariance(result.sigma, result.df_residual))
