"""Tests of an instrumental-variables fit, under the covariance type of the fit."""

import math
from collections.abc import Iterator

import numpy as np

from fitline.arrays import Floats
from fitline.covariance.contrast import Contrast, get_coefficient_directions
from fitline.covariance.matrix import Covariance
from fitline.covariance.registry import StandardErrors, create_covariance_estimator
from fitline.data.table import Table
from fitline.distributions import compute_chi2_p_value, compute_f_p_value, find_boundary
from fitline.estimators.base import EstimatorResult
from fitline.estimators.capabilities import MIN_FIRST_STAGE_F, AuxiliaryTest, InstrumentTest

_ANDERSON_RUBIN_LEVEL = 0.95
_GRID_SIZE = 401


class _AuxiliaryCovariances:
    """Computes the covariance of auxiliary regressions."""

    def __init__(self, se: StandardErrors, table: Table, row_count: float) -> None:
        self._estimator = create_covariance_estimator(se)
        self._table = table
        self._row_count = row_count

    def estimate(self, auxiliary: AuxiliaryTest) -> tuple[Contrast, Covariance]:
        """Return the tested coefficients, and the covariance of all coordinates."""
        covariance = self._estimator.compute_sandwich(self._table, auxiliary.equations, self._row_count)
        coordinate_count = get_coefficient_directions(auxiliary.equations.solution).shape[1]
        tested_directions = np.eye(coordinate_count)[coordinate_count - len(auxiliary.tested_coef) :]
        return Contrast(auxiliary.tested_coef, tested_directions), covariance


def iter_instrument_tests(se: StandardErrors, table: Table, result: EstimatorResult) -> Iterator[InstrumentTest]:
    """Yield the tests of strength, endogeneity and overidentification, and the first-stage coefficients."""
    instrumentation = result.instrumentation
    if instrumentation is None:
        return
    covariances = _AuxiliaryCovariances(se, table, result.training_summary.row_count)
    auxiliaries = {auxiliary.test_name: auxiliary for auxiliary in result.auxiliary_tests}
    weak_first_stage = None
    for auxiliary in result.auxiliary_tests:
        if auxiliary.test_name in ("first_stage", "wu_hausman"):
            contrast, covariance = covariances.estimate(auxiliary)
            test = contrast.compute_wald_test(covariance)
            yield InstrumentTest(auxiliary.test_name, auxiliary.column_name, test.f, test.p_value)
            yield from _iter_coefficients(auxiliary, contrast, covariance)
            if auxiliary.test_name == "first_stage" and test.f < MIN_FIRST_STAGE_F:
                weak_first_stage = contrast, covariance
    if not math.isnan(instrumentation.cragg_donald_statistic):
        yield InstrumentTest("cragg_donald", "", instrumentation.cragg_donald_statistic, math.nan)
    if df := instrumentation.overidentification_df:
        statistic = instrumentation.sargan_statistic
        yield InstrumentTest("sargan", "", statistic, compute_chi2_p_value(statistic, df))
        if se != "classical":
            contrast, covariance = covariances.estimate(auxiliaries["hansen_j"])
            statistic = _compute_wald_statistic(contrast.values, _get_covariance_matrix(contrast, covariance))
            yield InstrumentTest("hansen_j", "", statistic, compute_chi2_p_value(statistic, df))
    if weak_first_stage and "reduced_form" in auxiliaries:
        column_name = auxiliaries["reduced_form"].column_name
        regressions = [covariances.estimate(auxiliaries[name]) for name in ("reduced_form", "shifted_reduced_form")]
        limits = _compute_anderson_rubin_limits(weak_first_stage, *regressions)
        estimate = result.solution.coef[result.design_spec.column_names.index(column_name)]
        for name, limit in zip(("anderson_rubin_low", "anderson_rubin_high"), limits, strict=True):
            yield InstrumentTest(name, column_name, float(estimate + limit), math.nan)


def _iter_coefficients(
    auxiliary: AuxiliaryTest, contrast: Contrast, covariance: Covariance
) -> Iterator[InstrumentTest]:
    for name, loadings in auxiliary.coefficient_loadings.items():
        coefficient = Contrast(loadings[None] @ contrast.values, loadings[None] @ contrast.directions)
        columns = {
            key: float(values[0]) for key, values in coefficient.compute_inference_columns(covariance, 0.95).items()
        }
        yield InstrumentTest(
            "coefficient", auxiliary.column_name, columns["estimate"], columns["p_value"], name, columns["std_error"]
        )


def _get_covariance_matrix(contrast: Contrast, covariance: Covariance) -> Floats:
    directions = contrast.directions
    unscaled = np.eye(directions.shape[1]) if covariance.unscaled is None else covariance.unscaled
    return np.asarray(covariance.scale**2 * directions @ unscaled @ directions.T)


def _compute_wald_statistic(values: Floats, matrix: Floats) -> float:
    if not np.isfinite(matrix).all() or np.linalg.matrix_rank(matrix) < len(values):
        return math.nan
    return float(values @ np.linalg.solve(matrix, values))


def _compute_anderson_rubin_limits(
    first_stage: tuple[Contrast, Covariance], reduced: tuple[Contrast, Covariance], shifted: tuple[Contrast, Covariance]
) -> tuple[float, float]:
    """Return the hull of the changes d of the coefficient for which the instruments do not explain e − d·x.

    `reduced` regresses the structural residual e on the instruments, and `shifted` regresses e − s·x for some s. The
    covariance is quadratic in d, so these three determine it. The limits are NaN if every d is rejected.
    """
    slopes = first_stage[0].values
    step = float((reduced[0].values - shifted[0].values) @ slopes / (slopes @ slopes))
    quadratic, constant, at_step = (_get_covariance_matrix(*pair) for pair in (first_stage, reduced, shifted))
    linear = (at_step - constant) / step - step * quadratic

    def is_accepted(angle: float) -> bool:
        change = step * math.tan(angle)
        matrix = constant + change * linear + change**2 * quadratic
        statistic = _compute_wald_statistic(reduced[0].values - change * slopes, matrix) / len(slopes)
        return not compute_f_p_value(statistic, len(slopes), reduced[1].df) < 1 - _ANDERSON_RUBIN_LEVEL

    angles = np.linspace(-math.pi / 2, math.pi / 2, _GRID_SIZE)
    accepted = np.flatnonzero(list(map(is_accepted, angles)))
    if not len(accepted):
        return math.nan, math.nan
    if accepted[0] == 0 or accepted[-1] == _GRID_SIZE - 1:
        return -math.inf, math.inf
    inner_indices = accepted[[0, -1]]
    limits = find_boundary(np.vectorize(is_accepted), angles[inner_indices], angles[inner_indices + np.array([-1, 1])])
    low, high = np.sort(step * np.tan(limits)).tolist()
    return low, high
