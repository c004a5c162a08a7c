"""Terminal output: results go to stdout, and progress, notices, warnings and errors to stderr."""

import dataclasses
import json
import math
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import polars as pl

import fitline as fl

ERROR_EXIT_CODE = 2
_SPINNER_DELAY_SECONDS = 0.3  # shorter operations show no progress


class _ProgressSpinner:
    """A spinner with the latest progress message. Rich is imported only when the spinner is first shown."""

    def __init__(self) -> None:
        self._start_time = time.monotonic()
        self._rich_status: Any = None

    def update(self, message: str) -> None:
        if time.monotonic() - self._start_time < _SPINNER_DELAY_SECONDS:
            return
        from rich.console import Console
        from rich.text import Text

        if self._rich_status is None:
            self._rich_status = Console(stderr=True).status("")
            self._rich_status.start()
        self._rich_status.update(Text(message))

    def clear(self) -> None:
        if self._rich_status is not None:
            self._rich_status.stop()
        self._start_time = time.monotonic()
        self._rich_status = None


_spinner = _ProgressSpinner()


@contextmanager
def display_progress() -> Iterator[None]:
    """Display the progress of long operations, if stderr is a terminal."""
    progress_callback = _spinner.update if sys.stderr.isatty() else _ignore_progress
    try:
        with fl.watch(progress_callback):
            yield
    finally:
        _spinner.clear()


def _ignore_progress(_message: str) -> None:
    pass


def print_error(message: str) -> None:
    """Print an error message to stderr."""
    print_notice(f"Error: {message}")


def print_warning(message: str) -> None:
    """Print a warning to stderr."""
    print_notice(f"Warning: {message}")


def print_notice(message: str) -> None:
    """Print a message that is not part of the result to stderr."""
    _spinner.clear()
    print(fl.text.printable(message), file=sys.stderr)


def print_result(*sections: object) -> None:
    """Print the non-empty sections to stdout, separated by blank lines."""
    _spinner.clear()
    text = "\n\n".join(str(section) for section in sections if section)
    print(fl.text.printable(text), flush=True)


def print_json(value: object) -> None:
    """Print `value` to stdout as strict JSON, with null for non-finite numbers."""
    print_result(json.dumps(_convert_to_json_value(value), indent=2, allow_nan=False))


def _convert_to_json_value(value: Any) -> Any:
    """Recursively convert data frames and dataclasses to lists and dicts, and non-finite numbers to None."""
    if isinstance(value, pl.DataFrame):
        value = value.to_dicts()
    elif dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {key: _convert_to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_convert_to_json_value(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value
