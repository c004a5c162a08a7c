"""Categorical columns, stored as integer codes and level names."""

import unicodedata
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fitline.arrays import Floats, Ints
from fitline.caching import cached_property
from fitline.data import text_parsing
from fitline.data.polars_workarounds import encode_as_categorical
from fitline.data.schema import ColumnSchema
from fitline.data.threads import validate_polars_thread_pool
from fitline.data.tokens import NULL_TOKENS
from fitline.text.numbers import format_days

# A lookup table replaces sorting if it has at most this many entries per row, plus the allowance.
_MAX_LOOKUP_ENTRIES_PER_ROW = 4
_LOOKUP_ENTRY_ALLOWANCE = 1000
_EXACT_INTEGER_LIMIT = 2**53  # float64 represents every integer below this magnitude
MAX_PYTHON_ROW_COUNT = 1500  # Up to this count, a Python loop over text is faster than the calls into Polars.
_MAX_LOOKUP_OFFSET = 2**52
_SINGLE_PRECISION_THRESHOLD = 1e-10  # between the machine epsilons of float64 and float32


@dataclass(frozen=True)
class Categorical:
    """A categorical column.

    Attributes:
        codes: The index in `levels` of each row's value, or −1 for a missing value, shape (row_count,).
        levels: The level names. A level may have no rows.
    """

    codes: Ints
    levels: tuple[str, ...]

    def __getitem__(self, rows: slice | Ints) -> "Categorical":
        return Categorical(self.codes[rows], self.levels)

    def rename_levels(self, names: list[str], missing_label: str | None = None) -> "Categorical":
        """Rename the levels to `names`, and assign missing values to the level `missing_label`, if there is one.

        Levels that get the same name are merged. A level with an empty name becomes a missing value.
        """
        has_same_levels = tuple(names) == self.levels and len(set(names)) == len(names)
        if has_same_levels and (missing_label is None or not self.has_missing):
            return self
        all_names = [*names, missing_label]  # the code −1 selects the last entry
        new_levels = tuple(name for name in dict.fromkeys(all_names) if name)
        code_by_level = {level: code for code, level in enumerate(new_levels)}
        new_codes = np.array([code_by_level.get(name or "", -1) for name in all_names])
        return Categorical(new_codes[self.codes], new_levels)

    @cached_property
    def has_missing(self) -> bool:
        """Whether any value is missing."""
        return bool(self.codes.min(initial=0) < 0)

    def count_levels(self, frequency_weights: Floats | None = None) -> dict[str, int]:
        """Count the rows of each level that occurs. `frequency_weights` has shape (row_count,)."""
        present_rows = self.codes >= 0 if self.has_missing else slice(None)
        weights = None if frequency_weights is None else frequency_weights[present_rows]
        counts = np.bincount(self.codes[present_rows], weights, len(self.levels))
        return {level: int(count) for level, count in zip(self.levels, counts.tolist(), strict=True) if count}

    def to_series(self) -> pl.Series:
        """Return the values as strings, with null for a missing value."""
        validate_polars_thread_pool()
        labels = pl.Series([*self.levels, None], dtype=pl.String)
        return labels[np.where(self.codes < 0, len(self.levels), self.codes)]


def compact_codes(codes: Ints, code_count: int) -> tuple[Ints, Ints]:
    """Renumber the codes that occur to be consecutive from 0.

    Args:
        codes: Codes below `code_count`, or −1 for a missing value, shape (row_count,).
        code_count: The number of possible codes.

    Returns:
        The new code of each row, with −1 preserved, and the old code of each new code.
    """
    codes = codes.astype(np.intp, copy=False)
    if code_count > _MAX_LOOKUP_ENTRIES_PER_ROW * len(codes) + _LOOKUP_ENTRY_ALLOWANCE:
        used_codes = np.unique(codes[codes >= 0])
        return np.where(codes < 0, -1, np.searchsorted(used_codes, codes)), used_codes
    is_used = np.zeros(code_count + 1, dtype=bool)  # the last entry receives the code −1
    is_used[codes] = True
    is_used = is_used[:-1]
    if is_used.all():
        return codes, np.arange(code_count)
    new_codes = np.append(np.cumsum(is_used) - 1, -1)
    return new_codes[codes], np.flatnonzero(is_used)


def normalize_text(text: str) -> str:
    """Strip outer whitespace and apply Unicode NFC normalization."""
    return unicodedata.normalize("NFC", text.strip())


def categorize_text(values: pl.Series) -> Categorical:
    """Convert text to categories with normalized level names. A blank string is a missing value."""
    if len(values) <= MAX_PYTHON_ROW_COUNT and values.dtype == pl.String:
        return _categorize_labels(values.to_list())
    if values.dtype not in (pl.Enum, pl.Categorical):
        values = encode_as_categorical(values.cast(pl.String))
    physical_codes = values.to_physical().cast(pl.Int64)
    if physical_codes.has_nulls():
        physical_codes = physical_codes.fill_null(-1)
    categories: Any = getattr(values.dtype, "categories", None)
    names = categories if isinstance(categories, pl.Series) else categories.to_series()
    codes, used_codes = compact_codes(physical_codes.to_numpy(), len(names))
    levels = names.to_list() if len(used_codes) == len(names) else names[used_codes].to_list()
    # An empty level must differ from its normalized name, or `rename_levels` would not remove it.
    raw_levels = tuple(level or " " for level in levels)
    return Categorical(codes, raw_levels).rename_levels(list(map(normalize_text, levels)))


def _categorize_labels(labels: list[str | None]) -> Categorical:
    names = {label: normalize_text(label or "") for label in dict.fromkeys(labels)}
    levels = tuple(filter(None, dict.fromkeys(names.values())))
    code_by_level = {level: code for code, level in enumerate(levels)}
    code_by_label = {label: code_by_level.get(name, -1) for label, name in names.items()}
    return Categorical(np.fromiter(map(code_by_label.__getitem__, labels), np.intp, len(labels)), levels)


def factorize(values: NDArray[Any]) -> tuple[Ints, NDArray[Any]]:
    """Return each value's index among the sorted distinct values, or −1 for NaN, and the distinct values.

    Integers in a narrow range are factorized with a lookup table, without sorting.
    """
    is_float = values.dtype.kind == "f"
    is_present = values == values if is_float else np.True_
    present_values = values if is_present.all() else values[is_present]
    minimum = present_values.min().item() if len(present_values) else 0
    maximum = present_values.max().item() if len(present_values) else 0
    has_narrow_range = (
        maximum - minimum < _MAX_LOOKUP_ENTRIES_PER_ROW * len(values) and abs(minimum) < _MAX_LOOKUP_OFFSET
    )
    if has_narrow_range and (not is_float or (present_values == np.rint(present_values)).all()):
        integers = values if present_values is values else np.where(is_present, values, np.float64(minimum - 1))
        integers = integers.astype(np.intp, copy=False)
        offsets = integers - int(minimum) if minimum else integers
        codes, used_offsets = compact_codes(offsets, int(maximum - minimum) + 1)
        return codes, (used_offsets + minimum).astype(values.dtype)
    distinct_values = np.unique(present_values)
    return np.where(is_present, np.searchsorted(distinct_values, values), -1), distinct_values


def categorize_numbers(values: NDArray[Any], schema: ColumnSchema) -> Categorical:
    """Convert numbers to categories, named so that 4 and 4.0 are the same level."""
    codes, distinct_values = factorize(values)
    return Categorical(codes, tuple(_format_level(value, schema) for value in distinct_values.tolist()))


def categorize_numeric_text(text: pl.Series, schema: ColumnSchema) -> Categorical:
    """Convert the text of a numeric column to categories. An unparseable token is a separate level."""
    categorical = categorize_text(text)
    numbers = text_parsing.parse_column(pl.Series(categorical.levels, dtype=pl.String), schema)
    names = [_format_token(token, number, schema) for token, number in zip(categorical.levels, numbers, strict=True)]
    return categorical.rename_levels(names)


def _format_token(token: str, number: float | None, schema: ColumnSchema) -> str:
    """Return the level name of a token that parses as `number`, or "" for a null token."""
    if token.lower() in NULL_TOKENS:
        return ""
    if number is None or (token.isdecimal() and number >= _EXACT_INTEGER_LIMIT):
        return token
    return _format_level(number, schema)


def _format_level(value: float, schema: ColumnSchema) -> str:
    if schema.dtype == "boolean" and value in (0, 1):
        return str(bool(value))
    if schema.dtype == "date" and np.isfinite(value):
        return format_days(value)
    if float(value).is_integer():
        return str(int(value))
    if schema.machine_epsilon > _SINGLE_PRECISION_THRESHOLD:
        return str(np.float32(value))
    return str(value)
