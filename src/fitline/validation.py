"""Range checks for numeric parameters."""

import math
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any

from fitline.errors import FitlineError


def validate_number(parameter_name: str, value: Any, is_valid: Callable[[Any], bool], requirement: str) -> None:
    """Raise `FitlineError` unless `value` is a finite real number, not a Boolean, that satisfies `is_valid`.

    `requirement` describes `is_valid` in the message, where it follows "must be".
    """
    is_finite_number = not isinstance(value, bool) and isinstance(value, Real) and math.isfinite(value)
    if not is_finite_number or not is_valid(value):
        raise FitlineError(f"`{parameter_name}` must be {requirement}; got {value!r}.")


def validate_integer(parameter_name: str, value: Any, minimum: int) -> None:
    """Raise `FitlineError` unless `value` is an integer of at least `minimum`."""

    def is_valid(number: Any) -> bool:
        return isinstance(number, Integral) and int(number) >= minimum

    validate_number(parameter_name, value, is_valid, f"an integer of at least {minimum}")


def validate_fraction(parameter_name: str, value: Any) -> None:
    """Raise `FitlineError` unless `value` is strictly between 0 and 1."""
    validate_number(parameter_name, value, lambda number: 0 < number < 1, "strictly between 0 and 1")
