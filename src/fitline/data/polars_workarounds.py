"""Workarounds for Polars, each with the condition for its removal."""

import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import polars as pl

from fitline.errors import DataError
from fitline.process_state import SharedOverride

_TYPE_FALLBACK_VARIABLES = ("POLARS_IMPORT_INTERVAL_AS_STRUCT", "POLARS_IGNORE_TIMEZONE_PARSE_ERROR")


@contextmanager
def _set_type_fallback_variables() -> Iterator[None]:
    added_names = [name for name in _TYPE_FALLBACK_VARIABLES if name not in os.environ]
    os.environ.update(dict.fromkeys(added_names, "1"))
    pl.Config.reload_env_vars()
    try:
        yield
    finally:
        for name in added_names:
            os.environ.pop(name, None)
        pl.Config.reload_env_vars()


# Polars panics on an INTERVAL or fixed-offset column, even an unused one, unless these variables are set.
# Remove this once Polars imports those types by default, or takes an argument for them.
allow_unsupported_arrow_types = SharedOverride(_set_type_fallback_variables).apply


def validate_column_names(names: Iterable[str]) -> None:
    """Raise `DataError` for a name that Polars' series methods would read as a regular expression.

    Remove this once those methods select their column by position.
    """
    for name in names:
        if name.startswith("^") and name.endswith("$"):
            raise DataError(
                f"Column `{name}` starts with ^ and ends with $, which Polars reads as a pattern. Rename it."
            )


def encode_as_categorical(text: pl.Series) -> pl.Series:
    """Dictionary-encode text in a private namespace, which leaves the user's own categories unchanged.

    Remove this once Polars has a stable function that factorizes a series as fast.
    """
    return text.cast(pl.Categorical(uuid.uuid4().hex))
