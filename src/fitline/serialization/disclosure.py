"""Disclosure control: whether the sufficient statistics saved for `update` could reveal an individual row."""

import math

from fitline.design.design_batch import TARGET_KEY
from fitline.formula.terms import format_term
from fitline.linalg.covariance_factor import compute_standard_deviations
from fitline.linalg.sufficient_statistics import ColumnKey
from fitline.results.fitted_model import FittedModel
from fitline.results.redaction import compute_upper_fraction

_MIN_CELL_ROW_COUNT = 3  # in a sum of two rows, either contributor could derive the other's values
_ROW_COUNT_TOLERANCE = 0.5  # for counts that are reconstructed from floating-point means
_INDICATOR_RANGE = (0.0, 1.0)


def explain_disclosure(fit: FittedModel) -> str:
    """Describe how the sufficient statistics could reveal a row, or return an empty string if no rule applies."""
    if fit.result.update_state is None:
        return ""
    row_count = fit.training_summary.row_count
    column_count = len(fit.solution.coef) if fit.result.penalty else fit.solution.df_model
    if row_count < column_count + max(_MIN_CELL_ROW_COUNT, column_count / 2):
        return "there are too few rows relative to the number of coefficients"
    level_statistics = fit.result.update_state.first_pass_statistics
    for factor_id, level_counts in level_statistics.level_counts.items():
        if min(level_counts.values()) < _MIN_CELL_ROW_COUNT:
            return f"a level of `{factor_id.strip('`')}` has fewer than {_MIN_CELL_ROW_COUNT} rows"
    statistics = level_statistics.statistics
    columns = zip(statistics.keys[1:], statistics.means[1:], compute_standard_deviations(statistics), strict=True)
    for key, mean, standard_deviation in columns:
        if key != TARGET_KEY and standard_deviation > 0:
            minority_row_count = row_count * _compute_minority_fraction(fit, key, mean, standard_deviation)
            if minority_row_count < _MIN_CELL_ROW_COUNT - _ROW_COUNT_TOLERANCE:
                term = format_term(fit.design.components[key[0]].factors)
                return f"`{term}` isolates fewer than {_MIN_CELL_ROW_COUNT} rows"
    return ""


def _compute_minority_fraction(fit: FittedModel, key: ColumnKey, mean: float, standard_deviation: float) -> float:
    """Return the fraction of rows with the less frequent value of a dummy or two-valued column, and 1 for others."""
    factors = fit.design.components[key[0]].factors
    minimum, maximum = _INDICATOR_RANGE
    if len(factors) == 1:
        minimum, maximum = fit.training_summary.row_summary.ranges.get(factors[0].name, _INDICATOR_RANGE)
    fraction = compute_upper_fraction(mean, standard_deviation, minimum, maximum)
    return 1.0 if math.isnan(fraction) else min(fraction, 1 - fraction)
