"""Recommended refits, and the Python calls that reproduce a model or apply a recommendation."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from fitline.errors import FitlineError
from fitline.options.rows import Folds
from fitline.results.fitted_model import FittedModel
from fitline.specification.formatting import format_python_call
from fitline.specification.model_spec import ModelSpec, SearchSpec, create_spec_estimator


@dataclass(frozen=True)
class Cure:
    """A change to the model specification that a diagnostic check recommends.

    Attributes:
        label: A short description of the change.
        call: The function to call, "fit" or "select".
        formula: The formula argument of that call.
        settings: The keyword arguments to add or replace.
        spec: The model's `ModelSpec` with the change applied.

    Example:
        >>> model.check(houses)["constant_variance"].cures[0].settings
        {'se': 'HC3'}
    """

    label: str
    call: str
    formula: str
    settings: Mapping[str, object] = field(default_factory=dict)
    spec: ModelSpec = field(kw_only=True, repr=False)


# Formats the command that applies a recommendation or, given None, the command that reproduces the model.
CommandFormatter = Callable[[Cure | None], str]


def recommend_refit(fit: FittedModel, label: str, formula: str = "", **settings: Any) -> Cure | None:
    """Return the recommendation to refit with `formula` or `settings`, or None if the new spec would be invalid.

    Imputation or a penalty that a search or automatic mode chose is added to `settings` if the new call would not
    choose it again.
    """
    is_selected = fit.result.selection is not None
    if is_selected and "se" in settings:
        return None
    if not formula:
        formula = str(fit.design.formula) if is_selected else fit.spec.formula

    has_explicit_terms = "~" in formula
    if fit.design.imputation and has_explicit_terms:
        settings["missing"] = "fill"
    penalty = fit.result.penalty
    if penalty and (is_selected or (fit.design.is_automatic and has_explicit_terms)):
        settings.setdefault("penalty", replace(penalty, strength=None, folds=Folds().k))

    try:
        spec = replace(fit.spec, formula=formula, search=None, **settings)
        # The HC3 recommendation includes the prediction intervals that are the default with HC3.
        if settings.get("se") == "HC3" and spec.spread == "constant":
            spec = replace(spec, spread=None)
        create_spec_estimator(spec, fit.design.formula)
    except FitlineError:
        return None
    return Cure(label, "fit", formula, settings, spec=spec)


def recommend_search(fit: FittedModel, **settings: Any) -> Cure:
    """Return the recommendation to run the automatic search on the model's formula, with the same column roles."""
    spec = fit.spec
    base_spec = ModelSpec(
        spec.formula, weights=spec.weights, counts=spec.counts, missing=spec.missing, order=spec.order, panel=spec.panel
    )
    search_spec = replace(base_spec, search=SearchSpec(), **settings)
    return Cure("Model search", "select", spec.formula, settings, spec=search_spec)


def format_python_command(fit: FittedModel, recommendation: Cure | None = None) -> str:
    """Format the call that applies `recommendation` or, if it is None, a script that reproduces the model."""
    if recommendation is not None:
        return format_python_call(recommendation.spec)
    return f"import fitline as fl\n\n{format_python_call(fit.spec)}"
