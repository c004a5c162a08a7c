"""Options for the structure of the rows: cross-validation folds and time order."""

from dataclasses import dataclass, replace

from fitline.errors import FitlineError, validate_choice
from fitline.validation import validate_integer, validate_number


@dataclass(frozen=True)
class Folds:
    """The assignment of rows to cross-validation folds. Pass it as `folds=`.

    Args:
        k: The number of folds.
        groups: A grouping column. All rows of a group are assigned to the same fold.
        order: A time column. Each fold is then predicted by a model trained on all earlier rows.
        seed: The random seed of the assignment.

    Raises:
        FitlineError: `k` is less than 2, or both `groups` and `order` are set.

    Example:
        >>> fl.cross_validate(houses, "price ~ area", folds=fl.Folds(4, groups="zone")).folds.height
        4
    """

    k: int = 10
    groups: str | None = None
    order: str | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        validate_integer("folds", self.k, 2)
        validate_integer("seed", self.seed, 0)
        if self.groups is not None and self.order is not None:
            raise FitlineError(
                "`groups` and `order` are mutually exclusive in cross-validation; "
                f"got groups={self.groups!r} and order={self.order!r}. Omit one of them."
            )

    @staticmethod
    def from_option_or_loo(folds: "int | str | Folds", order: str | None = None) -> "Folds | None":
        """Convert a `folds=` argument as `from_option` does, but return None for "loo" (leave-one-out)."""
        if folds != "loo":
            return Folds.from_option(folds, order)
        if order is not None:
            raise FitlineError(
                "Leave-one-out cross-validation would train on future rows. With `order`, set `folds` to a number."
            )
        return None

    @staticmethod
    def from_option(folds: "int | str | Folds", order: str | None = None) -> "Folds":
        """Convert a `folds=` argument. The time column `order` applies unless `folds` sets its own."""
        if isinstance(folds, str):
            raise FitlineError(
                f"`folds` cannot be {folds!r} here. Pass a number or fl.Folds; "
                "'loo' applies only to cross-validating and comparing unpenalized fits."
            )
        if not isinstance(folds, Folds):
            folds = Folds(folds)
        if order is None or folds.order:
            return folds
        return replace(folds, order=order)


_NAMED_STEPS = ("second", "minute", "hour", "day", "week", "month", "quarter", "year", "row")


@dataclass(frozen=True)
class Order:
    """A time column with an explicit period length, for when it cannot be inferred. Pass it as `order=`.

    Args:
        column: The name of a numeric or date column.
        step: "row" makes each row one period after the previous, as for trading days. Otherwise a number in the
            column's units or, for dates, "second", "minute", "hour", "day", "week", "month", "quarter" or "year".

    Raises:
        FitlineError: `step` is none of these values.

    Example:
        >>> prices = {"day": [1, 2, 3, 6, 7, 8], "price": [10, 12, 11, 15, 14, 17]}
        >>> fl.fit(prices, "price ~ lag(price)", order=fl.Order("day", step="row")).stats.n
        5
    """

    column: str
    step: float | str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.column, str):
            raise FitlineError(f"`order` must be a single column name; got {type(self.column).__name__}.")
        if isinstance(self.step, str):
            validate_choice("step", self.step, _NAMED_STEPS)
        elif self.step is not None:
            validate_number("step", self.step, lambda step: step > 0, "positive")
