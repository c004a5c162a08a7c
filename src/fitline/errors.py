"""Exceptions, warnings and message formatting. A message names the location, the cause and the corrective action."""

import difflib
import importlib
import inspect
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

NO_ITEM_LIMIT = 1_000_000  # a value of `max_items` that lists every item
_MAX_LISTED_CHOICES = 12

_CONTROL_CODE_POINTS = [
    *range(0x20),  # C0 controls
    *range(0x7F, 0xA0),  # DEL and C1 controls
    *range(0x202A, 0x202F),  # bidirectional embeddings and overrides
    *range(0x2066, 0x206A),  # bidirectional isolates
]
_ESCAPE_SEQUENCES = {code: ascii(chr(code))[1:-1] for code in _CONTROL_CODE_POINTS if chr(code) != "\n"}


class FitlineError(ValueError):
    """The input or a parameter is invalid or unsupported."""


class DataError(FitlineError):
    """The data is invalid."""


class FormulaError(FitlineError):
    """The formula is invalid."""


class UnknownColumnError(DataError, FormulaError):
    """The formula refers to a column that is not in the data. Either may be the cause."""


class RepeatedTimeError(DataError):
    """Two rows of one entity have the same time value."""


class DivergenceError(FitlineError):
    """Gradient descent diverged.

    Attributes:
        stable_rate: The largest learning rate that would not diverge.
        history: The training history up to the divergence, in the format of `Model.history`.
    """

    def __init__(self, message: str, stable_rate: float = float("nan"), history: Any = None) -> None:
        super().__init__(message)
        self.stable_rate = stable_rate
        self.history = history


class FitlineWarning(UserWarning):
    """The result may differ from what the user expects."""


@dataclass(frozen=True)
class Unavailable:
    """A falsy placeholder for a result that cannot be computed.

    Attributes:
        reason: A clause that completes "because …".
    """

    reason: str

    def __bool__(self) -> Literal[False]:
        return False


@dataclass(frozen=True)
class Note:
    """A message about a decision that was made automatically.

    Attributes:
        text: The full message, one sentence.
        summary_text: A shorter version for the model summary, or empty to use `text`.
        is_warning: Whether the note is also issued as a `FitlineWarning`.
    """

    text: str
    summary_text: str = ""
    is_warning: bool = False


def warn(message: str) -> None:
    """Issue a `FitlineWarning` that is attributed to the first stack frame outside fitline."""
    stack_level = 1
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == "fitline":
        stack_level += 1
        frame = frame.f_back
    warnings.warn(printable(message), FitlineWarning, stacklevel=stack_level)


def printable(text: str) -> str:
    """Escape control characters other than newline, so that a column name cannot inject terminal escape sequences."""
    return text.translate(_ESCAPE_SEQUENCES)


def format_name_list(names: Iterable[str], max_items: int = 8) -> str:
    """Quote and join names for a sentence: `a`, `b` and 12 more."""
    return format_phrase_list([f"`{name}`" for name in names], max_items)


def format_phrase_list(items: Sequence[str], max_items: int = 8) -> str:
    """Join phrases for a sentence: a, b and c. Items beyond `max_items` are only counted."""
    phrases = list(items[:max_items])
    if len(items) > max_items:
        phrases.append(f"{len(items) - max_items:,} more")
    parts = [", ".join(phrases[:-1]), *phrases[-1:]]
    return " and ".join(part for part in parts if part)


def format_count(number: float, noun: str) -> str:
    """Format a count with the singular or plural of `noun`: 1 row, 1,200 rows."""
    suffix = "" if number == 1 else "s"
    return f"{number:,.0f} {noun}{suffix}"


def suggest_name(name: str, valid_names: Iterable[str]) -> str:
    """Return a sentence that suggests a close match to the unknown `name`, or else lists `valid_names`."""
    names_by_casefold = {valid_name.casefold(): valid_name for valid_name in valid_names}
    if not names_by_casefold:
        return "There are no names to choose from."
    matches = difflib.get_close_matches(name.casefold(), names_by_casefold, n=1)
    if matches:
        return f"Did you mean `{names_by_casefold[matches[0]]}`?"
    return f"Choose from {format_name_list(names_by_casefold.values(), _MAX_LISTED_CHOICES)}."


def validate_choice(parameter_name: str, value: object, choices: Sequence[str]) -> None:
    """Raise `FitlineError` unless `value` is one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        choice_list = format_name_list(choices, _MAX_LISTED_CHOICES)
        raise FitlineError(f"`{parameter_name}` cannot be {value!r}. Choose from {choice_list}.")


def validate_column_name(name: object) -> None:
    """Raise `FitlineError` unless `name` is a single string rather than, for example, a list."""
    if not isinstance(name, str):
        raise FitlineError(f"Expected a single column name as a string; got {name!r}.")


def import_extra(module_name: str, extra_name: str, subject: str) -> Any:
    """Import an optional dependency, or raise an error that `subject` needs the extra `extra_name`."""
    try:
        return importlib.import_module(module_name)
    except ImportError as error:
        raise FitlineError(
            f"{subject} needs {module_name}. Install fitline with its extra: pip install '.[{extra_name}]'."
        ) from error
