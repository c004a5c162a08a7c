"""Event studies: the coefficients of a period factor's interaction with the treatment, in time order."""

from typing import NamedTuple

import numpy as np

from fitline.arrays import Mask
from fitline.covariance.contrast import Contrast
from fitline.covariance.matrix import WaldTest
from fitline.design.design import TermComponent
from fitline.design.design_spec import sort_levels
from fitline.errors import FitlineError
from fitline.formula.expression import Node
from fitline.formula.operations import format_node
from fitline.results.fitted_model import FittedModel


class EventStudy(NamedTuple):
    """The effect in each period relative to the reference period, whose own effect is zero."""

    column_name: str
    periods: list[str]
    effects: Contrast
    reference_index: int

    def find_pre_periods(self) -> Mask:
        """Return the mask of the periods before the reference and, if that is negative, of the other negative ones."""
        is_pre_period = np.arange(len(self.periods)) < self.reference_index
        if self.periods[self.reference_index].startswith("-"):
            is_pre_period = np.char.startswith(self.periods, "-")
            is_pre_period[self.reference_index] = False
        return is_pre_period & np.isfinite(self.effects.values)


def _find_interaction(fit: FittedModel, column_name: str | None) -> tuple[int, TermComponent, Node]:
    for index, component in enumerate(fit.design.components):
        for node in component.categorical_factors:
            is_period = format_node(node.args[0]) == column_name if column_name else bool(node.name)
            if is_period and len(component.factors) == 2:
                return index, component, node
    raise FitlineError(
        f"An event study needs a term such as C({column_name or 'period'}, ref=-1):treated, and the name of its "
        "period column."
    )


def compute_event_study(fit: FittedModel, column_name: str | None) -> EventStudy:
    """Compute each period's difference between the treated and the others, minus that of the reference period."""
    component_index, component, period_node = _find_interaction(fit, column_name)
    level_counts = fit.design_spec.get_level_counts(period_node)
    schema = fit.design.schemas.get(period_node.args[0].name)
    if schema and schema.is_free_text and len(period_node.args) == 1:
        raise FitlineError(
            f"`{period_node.args[0].name}` is text, so the order of its periods is unknown. Convert it to numbers, "
            "dates or a categorical with declared levels."
        )
    periods = sort_levels(fit.design, period_node._replace(name=""), level_counts)
    signs_by_treatment = {(): 1.0}
    for node in set(component.categorical_factors) - {period_node}:
        levels = list(fit.design_spec.get_level_counts(node))
        if len(levels) != 2:
            raise FitlineError(
                f"The treatment `{format_node(node)}` has {len(levels)} levels, not 2. Name the period column."
            )
        signs_by_treatment = {(levels[0],): -1.0, (levels[1],): 1.0}  # type: ignore[dict-item]
    period_index = component.categorical_factors.index(period_node)
    matrix = np.zeros((len(periods), len(fit.design_spec.column_keys)))
    for row, period in zip(matrix, periods, strict=True):
        for treatment, sign in signs_by_treatment.items():
            cell = (*treatment[:period_index], period, *treatment[period_index:])
            if column_index := fit.design_spec.index_by_key.get((component_index, cell)):
                row[column_index] = sign
    reference_index = periods.index(next(iter(level_counts)))
    effects = Contrast.from_matrix(fit.result, matrix - matrix[reference_index])
    return EventStudy(format_node(period_node.args[0]), periods, effects, reference_index)


def compute_pre_trend_test(fit: FittedModel, study: EventStudy) -> WaldTest:
    """Test jointly that the effects before the treatment are zero."""
    is_tested = study.find_pre_periods()
    if not is_tested.any():
        raise FitlineError(f"`{study.column_name}` has no period before the reference period, so there is no test.")
    contrast = Contrast(study.effects.values[is_tested], study.effects.directions[is_tested])
    return contrast.compute_wald_test(fit.get_covariance_or_raise("tests"))
