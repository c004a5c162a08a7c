"""The options that select an estimator, and the one function that maps them to it."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, cast

from fitline.errors import FitlineError, validate_choice
from fitline.estimators.base import Estimator
from fitline.estimators.bounded import BoundedLeastSquares, Bounds, validate_bounds
from fitline.estimators.deming import Deming, DemingRegression
from fitline.estimators.elastic_net import FixedPenalty, PenalizedRegression
from fitline.estimators.fixed_effects import PenalizedWithin, WithinLeastSquares
from fitline.estimators.gradient_descent import DescentEstimator, GradientDescent
from fitline.estimators.huber import Huber, HuberRegression
from fitline.estimators.iv import TwoStageLeastSquares
from fitline.estimators.least_squares import LeastSquares
from fitline.estimators.mm import MM, MMRegression
from fitline.estimators.penalties import ElasticNet, Lasso, Ridge
from fitline.estimators.quantile import Quantile, QuantileRegression
from fitline.formula.terms import Formula

LossChoice = Literal["squared", "huber", "mm", "absolute"] | Deming | Huber | MM | Quantile


class EstimatorType(NamedTuple):
    """A class of options: the keyword of `fit` that takes it, its name in a model file, and its estimator's factory."""

    keyword: str
    file_name: str
    create_estimator: Callable[[Any], Estimator]


def _create_penalized_estimator(penalty: ElasticNet, bounds: Bounds | None = None) -> Estimator:
    return PenalizedRegression(penalty, bounds) if penalty.strength is None else FixedPenalty(penalty, bounds)


ESTIMATOR_TYPES: dict[type, EstimatorType] = {
    Ridge: EstimatorType("penalty", "ridge", _create_penalized_estimator),
    Lasso: EstimatorType("penalty", "lasso", _create_penalized_estimator),
    ElasticNet: EstimatorType("penalty", "elastic_net", _create_penalized_estimator),
    GradientDescent: EstimatorType("solver", "gradient_descent", DescentEstimator),
    Deming: EstimatorType("loss", "deming", DemingRegression),
    Huber: EstimatorType("loss", "huber", HuberRegression),
    MM: EstimatorType("loss", "mm", MMRegression),
    Quantile: EstimatorType("loss", "quantile", QuantileRegression),
}

_NAMED_LOSSES = {"squared": None, "huber": Huber(), "mm": MM(), "absolute": Quantile()}
_EXCLUSION_REASONS = {
    "penalty": "a penalty applies only to least squares",
    "solver": "gradient descent minimizes the unpenalized squared loss",
    "loss": "a non-squared loss has its own solver",
    "bounds": "bounds apply only to exact or penalized least squares",
}


def create_estimator(
    *, penalty: ElasticNet | None, solver: GradientDescent | None, loss: LossChoice, bounds: Bounds | None
) -> Estimator:
    """Create the estimator that the keywords of `fit` select. Raise an error for an invalid value or combination."""
    loss_options = loss
    if _get_keyword(loss) != "loss":
        validate_choice("loss", loss, list(_NAMED_LOSSES))
        loss_options = cast(Any, _NAMED_LOSSES[str(loss)])
    if bounds is not None:
        validate_bounds(bounds)
    if penalty is not None and _get_keyword(penalty) != "penalty":
        raise FitlineError(f"`penalty` must be fl.Ridge(), fl.Lasso() or fl.ElasticNet(); got {penalty!r}.")
    if solver is not None and _get_keyword(solver) != "solver":
        raise FitlineError(f"`solver` must be fl.GradientDescent(), or None for the exact fit; got {solver!r}.")

    all_options = {"penalty": penalty, "solver": solver, "loss": loss_options, "bounds": bounds}
    keywords = [keyword for keyword, options in all_options.items() if options]
    if not keywords:
        return LeastSquares()
    if penalty and keywords == ["penalty", "bounds"]:
        return _create_penalized_estimator(penalty, bounds)
    if len(keywords) > 1:
        first, second = keywords[:2]
        reason = f"{_EXCLUSION_REASONS[first].capitalize()}, and {_EXCLUSION_REASONS[second]}"
        raise FitlineError(f"{reason}. Leave out `{first}` or `{second}`.")
    if bounds:
        return BoundedLeastSquares(bounds)
    options = all_options[keywords[0]]
    return ESTIMATOR_TYPES[type(options)].create_estimator(options)


def adapt_to_formula(estimator: Estimator, formula: Formula) -> Estimator:
    """Wrap an estimator for the formula's fixed effects and instruments, or raise an error if it supports neither."""
    if not (formula.fixed_effects or formula.endogenous):
        return estimator
    if isinstance(estimator, PenalizedRegression) and not (formula.endogenous or estimator.bounds):
        return PenalizedWithin(estimator)
    if not isinstance(estimator, LeastSquares):
        raise FitlineError(
            "Absorbed fixed effects require least squares or a penalty, and instruments require exact least squares. "
            "Leave out `loss`, `bounds`, `penalty` and `solver`, or write the factor as a term with C()."
        )
    if formula.fixed_effects:
        estimator = WithinLeastSquares()
    return TwoStageLeastSquares(estimator) if formula.endogenous else estimator


def _get_keyword(options: object) -> str | None:
    estimator_type = ESTIMATOR_TYPES.get(type(options))
    return estimator_type.keyword if estimator_type else None
