"""The option classes that `penalty=` accepts."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from fitline.options.rows import Folds
from fitline.validation import validate_number


def validate_nonnegative(parameter_name: str, value: Any) -> None:
    """Raise an error unless `value` is None or a nonnegative number."""
    if value is not None:
        validate_number(parameter_name, value, lambda number: number >= 0, "nonnegative")


@dataclass(frozen=True)
class ElasticNet:
    """A combination of the L1 (lasso) and L2 (ridge) penalties, for correlated columns. Pass it as `penalty=`.

    The fit minimizes Σ(ŷ − y)² / 2n + strength × (l1_ratio·‖β‖₁ + (1 − l1_ratio)·‖β‖² / 2). The intercept is not
    penalized.

    Args:
        strength: The multiplier of the penalty. None selects the best of 100 values by cross-validation.
        l1_ratio: The weight of the L1 penalty, from 0 to 1.
        folds: The cross-validation folds that tune `strength` and estimate the prediction error.
        standardize: Whether to penalize columns scaled to a standard deviation of 1, so that units do not matter.

    Raises:
        FitlineError: A value is outside its range.

    Example:
        >>> fl.fit(houses, "price ~ area + rooms", penalty=fl.ElasticNet(l1_ratio=0.9)).penalty.strength > 0
        True
    """

    strength: float | None = None
    l1_ratio: float = 0.5
    _: KW_ONLY
    folds: int | Folds = 10
    standardize: bool = True

    def __post_init__(self) -> None:
        validate_nonnegative("strength", self.strength)
        validate_number("l1_ratio", self.l1_ratio, lambda ratio: 0 <= ratio <= 1, "from 0 to 1")
        Folds.from_option(self.folds)


@dataclass(frozen=True)
class Ridge(ElasticNet):
    """The L2 penalty, which shrinks every coefficient. It suits many correlated columns with small effects.

    Args:
        strength, folds, standardize: As in `ElasticNet`.

    Example:
        >>> fl.fit(houses, "price ~ area + rooms", penalty=fl.Ridge(0.1)).penalty.strength
        0.1
    """

    l1_ratio: float = field(default=0.0, init=False, repr=False)


@dataclass(frozen=True)
class Lasso(ElasticNet):
    """The L1 penalty, which sets small coefficients to zero. It suits many columns of which few have an effect.

    Args:
        strength, folds, standardize: As in `ElasticNet`.

    Example:
        >>> fl.fit(houses, "price ~ area + rooms", penalty=fl.Lasso(3000)).coef["rooms"]
        0.0
    """

    l1_ratio: float = field(default=1.0, init=False, repr=False)


def get_penalty_name(penalty: ElasticNet) -> str:
    """Return "ridge", "lasso" or "elastic net", by the penalty's L1 ratio."""
    return {0.0: "ridge", 1.0: "lasso"}.get(penalty.l1_ratio, "elastic net")
