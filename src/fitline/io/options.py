"""User-specified options that override format detection when a file is read."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass

from fitline.errors import FitlineError, validate_choice


@dataclass(frozen=True)
class ReadOptions:
    """Options for reading a file, named as in `fl.read`. A value of None is inferred from the file."""

    separator: str | None = None  # " " matches any run of spaces and tabs
    decimal: str | None = None
    header: bool | None = None
    sheet: str | int | None = None  # a name or a 1-based index
    encoding: str | None = None
    dayfirst: bool | None = None
    gaps: Sequence[str] | None = None  # additional null tokens; an empty list keeps sentinel values such as −999
    text: Sequence[str] = ()  # columns to keep as raw text

    def __post_init__(self) -> None:
        if self.separator is not None and (len(self.separator.encode()) != 1 or self.separator in '"\r\n'):
            raise FitlineError(
                "`separator` must be one ASCII character other than a double quote or a line break, such as ';'; "
                f"got {self.separator!r}."
            )
        if self.decimal is not None:
            validate_choice("decimal", self.decimal, (".", ","))
        for name in ("header", "dayfirst"):
            value = getattr(self, name)
            if not isinstance(value, bool | None):
                raise FitlineError(f"`{name}` must be True, False or None; got {value!r}.")
        for name in ("gaps", "text"):
            value = getattr(self, name)
            if isinstance(value, str):
                raise FitlineError(f"`{name}` must be a list, such as [{value!r}]; got the string {value!r}.")
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError as error:
            raise FitlineError(
                f"`encoding` must be the name of a text encoding, such as 'utf-8' or 'cp1252'; got {self.encoding!r}."
            ) from error
