"""The immutable specification of a model, from which every fit, refit and recommendation is made."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import get_args

from fitline.covariance.registry import StandardErrors, create_covariance_estimator
from fitline.design.design import Weighting
from fitline.errors import FitlineError, validate_choice
from fitline.estimators.autoregressive import AR, AutoregressiveGls
from fitline.estimators.base import Estimator
from fitline.estimators.bounded import Bounds
from fitline.estimators.deming import Deming
from fitline.estimators.gradient_descent import GradientDescent
from fitline.estimators.mixed import MixedModel
from fitline.estimators.penalties import ElasticNet
from fitline.estimators.registry import LossChoice, adapt_to_formula, create_estimator
from fitline.estimators.user_specified import UserSpecifiedCoefficients
from fitline.formula.terms import Formula
from fitline.options.choices import Criterion, LikelihoodChoice, MissingRule, SearchMethod, SpreadRule
from fitline.options.rows import Folds, Order

# The column names of weights that were given as arrays.
ARRAY_WEIGHTS_COLUMN = "weights="
ARRAY_COUNTS_COLUMN = "counts="


@dataclass(frozen=True)
class SearchSpec:
    """How `select` searches among a formula's terms.

    Attributes:
        method, criterion, folds: As in `select`.

    Example:
        >>> fl.select(houses, "price ~ area + age", method="best").spec.search.method
        'best'
    """

    method: SearchMethod = "auto"
    criterion: Criterion = "cv"
    folds: int | Folds = 10

    def __post_init__(self) -> None:
        validate_choice("method", self.method, get_args(SearchMethod))
        validate_choice("criterion", self.criterion, get_args(Criterion))
        if self.method == "auto" and self.criterion != "cv":
            raise FitlineError(
                "The automatic search tunes a penalty, which requires criterion='cv'. "
                f"For criterion={self.criterion!r}, use method='stepwise'."
            )


@dataclass(frozen=True)
class ModelSpec:
    """Everything that determines a model, apart from its data. It is validated when it is created.

    `fit` and `cross_validate` take one in place of the formula and the keywords.

    Attributes:
        formula, missing, se, penalty, solver, spread, loss, bounds, order, panel, correlation, likelihood: As in `fit`.
        weights, counts: The column names, or expressions, of the precision and frequency weights.
        search: The search that chooses among the formula's terms, for a model from `select`.
        is_user_specified: Whether the coefficients were given to `line` instead of being estimated.

    Example:
        >>> from dataclasses import replace
        >>> fl.fit(houses, replace(model.spec, se="HC3")).spec.se
        'HC3'
    """

    formula: str
    _: KW_ONLY
    weights: str | None = None
    counts: str | None = None
    missing: MissingRule | None = None
    se: StandardErrors = "classical"
    penalty: ElasticNet | None = None
    solver: GradientDescent | None = None
    spread: SpreadRule | None = None
    loss: LossChoice = "squared"
    bounds: Bounds | None = None
    order: str | Order | None = None
    panel: str | None = None
    correlation: AR | None = None
    likelihood: LikelihoodChoice = "reml"
    search: SearchSpec | None = None
    is_user_specified: bool = False

    def __post_init__(self) -> None:
        create_estimator(penalty=self.penalty, solver=self.solver, loss=self.loss, bounds=self.bounds)
        create_covariance_estimator(self.se).validate_weighting(Weighting(self.weights, self.counts))
        if self.penalty and self.se != "classical":
            raise FitlineError("A penalized fit has no standard errors. Omit `se` or `penalty`.")
        if isinstance(self.loss, Deming) and self.se != "classical":
            raise FitlineError("Deming regression has its own standard errors, by the jackknife. Omit `se`.")
        if self.spread is not None:
            validate_choice("spread", self.spread, get_args(SpreadRule))
        validate_choice("likelihood", self.likelihood, get_args(LikelihoodChoice))
        if self.correlation is not None:
            _validate_correlation(self)
        if self.search and (self.loss != "squared" or self.bounds):
            raise FitlineError(
                "A search ranks least-squares fits. Search without `loss` and `bounds`, then fit with them."
            )
        if isinstance(self.bounds, Mapping):  # copied, so that the caller cannot change it later
            object.__setattr__(self, "bounds", {name: tuple(limits) for name, limits in self.bounds.items()})


def _validate_correlation(spec: ModelSpec) -> None:
    if not isinstance(spec.correlation, AR):
        raise FitlineError(f"`correlation` must be fl.AR(p); got {spec.correlation!r}.")
    if spec.order is None:
        raise FitlineError("Autoregressive errors need a time column. Name it with order= (--order).")
    if spec.counts or spec.search:
        raise FitlineError("Autoregressive errors do not support `counts` or a search.")
    _validate_dependent_errors(spec, "Autoregressive errors")


def _validate_dependent_errors(spec: ModelSpec, subject: str) -> None:
    options = {"penalty": spec.penalty, "solver": spec.solver, "bounds": spec.bounds}
    options |= {"loss": spec.loss != "squared", "se": spec.se != "classical"}  # type: ignore[dict-item]
    for name, is_given in options.items():
        if is_given:
            raise FitlineError(
                f"{subject} are fitted by likelihood, with their own standard errors. Leave out `{name}`."
            )


def create_spec_estimator(spec: ModelSpec, formula: Formula) -> Estimator:
    """Create the estimator for a spec and its parsed formula."""
    if spec.is_user_specified:
        return UserSpecifiedCoefficients()
    if spec.correlation:
        if not formula.has_only_ordinary_terms:
            raise FitlineError(
                "Autoregressive errors cannot be combined with fixed effects, random effects or instruments."
            )
        return AutoregressiveGls(spec.correlation, is_restricted=spec.likelihood == "reml")
    if formula.random_terms:
        _validate_dependent_errors(spec, "Random effects")
        return MixedModel(is_restricted=spec.likelihood == "reml")
    estimator = create_estimator(penalty=spec.penalty, solver=spec.solver, loss=spec.loss, bounds=spec.bounds)
    return adapt_to_formula(estimator, formula)


def has_default_estimator(spec: ModelSpec) -> bool:
    """Return whether the spec selects unconstrained, unpenalized, exact least squares."""
    return spec.loss == "squared" and not (spec.penalty or spec.solver or spec.bounds or spec.correlation)


def get_tuning_folds(spec: ModelSpec) -> Folds | None:
    """Return the folds that the spec's penalty is evaluated on."""
    return Folds.from_option(spec.penalty.folds) if spec.penalty else None


def apply_time_order(spec: ModelSpec, order: str) -> ModelSpec:
    """Return the spec with its penalty's folds and its covariance type following the time column `order`."""
    se = create_covariance_estimator(spec.se).get_options_for_order(order) or spec.se
    if spec.penalty is None:
        return replace(spec, se=se)
    return replace(spec, se=se, penalty=replace(spec.penalty, folds=Folds.from_option(spec.penalty.folds, order)))
