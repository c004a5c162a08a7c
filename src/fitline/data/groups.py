"""Group identity: which rows belong together, whether as a cluster, fold group, panel entity, `by` group or level.

`encode_groups` defines it. Factors and fixed effects display their level labels, so they get the same identity from
`views.merge_variant_levels`, which replaces all labels that have one canonical form by the same label.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fitline.arrays import Ints
from fitline.data.batch import Batch
from fitline.data.categorical import Categorical, compact_codes, factorize
from fitline.data.level_normalization import normalize_labels
from fitline.data.polars_workarounds import encode_as_categorical
from fitline.data.schema import ColumnSchema
from fitline.data.threads import validate_polars_thread_pool

_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_INT64_LIMIT = 2**63
_UNNORMALIZED_TEXT_PATTERN = r"^\s|\s$|^$|[^\x00-\x7f]"  # outer whitespace, an empty string or a non-ASCII character
# Temporary join columns. The NUL prefix prevents a collision with a user's column.
_KEY_INDEX_COLUMN = "\0key_index"
_ROW_INDEX_COLUMN = "\0row_index"


class Groups(NamedTuple):
    """The groups of some rows.

    Attributes:
        codes: The index in `keys` of each row's group, or −1 for a missing value, shape (row_count,).
        keys: The distinct keys. Equal keys mean the same group in every batch and partition.
    """

    codes: Ints
    keys: pl.Series

    def to_categorical(self) -> Categorical:
        """Return the groups with their keys as text."""
        return Categorical(self.codes, tuple(_format_keys(self.keys).to_list()))


def encode_groups(batch: Batch, name: str) -> Groups:
    """Assign each row its group by the column `name`.

    Numbers are grouped by value, whatever their type. Text is grouped by its canonical form, unless the column
    declares its levels.
    """
    schema = batch.schemas[name]
    values = batch.columns[name]
    is_text = schema.dtype == "text"
    is_raw_text = isinstance(values, pl.Series) and values.dtype == pl.String
    if isinstance(values, Categorical) or (is_text and not is_raw_text):
        categorical = batch.get_categorical(name)
        codes, used_codes = compact_codes(categorical.codes, len(categorical.levels))
        groups = Groups(codes, pl.Series(name, categorical.levels, dtype=pl.String)[used_codes])
    else:
        groups = factorize_keys(get_key_column(batch, name, is_text))
    if groups.keys.dtype != pl.String or schema.declared_levels:
        return groups
    return _rename_groups(groups, normalize_labels(groups.keys))


def hash_groups(batch: Batch, names: Sequence[str]) -> NDArray[np.uint64]:
    """Hash each row's combination of groups in columns without missing values, shape (row_count,)."""
    hashes = np.zeros(batch.row_count, dtype=np.uint64)
    for name in names:
        codes, keys = encode_groups(batch, name)
        hashes = hashes * _HASH_MULTIPLIER + _format_keys(keys).hash(0).to_numpy()[codes]
    return hashes


def _format_keys(keys: pl.Series) -> pl.Series:
    """Format keys as text, so that 4 and 4.0 are equal."""
    text = keys.cast(pl.String)
    return text.str.strip_suffix(".0") if keys.dtype.is_float() else text


def get_key_column(batch: Batch, name: str, is_text: bool) -> pl.Series:
    """Return a column as text if `is_text`, else as integers or floats, with null for missing values."""
    values = batch.columns[name]
    if is_text:
        is_string_series = isinstance(values, pl.Series) and values.dtype == pl.String
        if is_string_series and batch.schemas[name].dtype == "text":
            return batch.get_series(name)
        return batch.get_categorical(name).to_series().alias(name)
    integers = batch.get_integers(name)
    return pl.Series(name, batch.get_numbers(name), nan_to_null=True) if integers is None else integers


def factorize_keys(keys: pl.Series) -> Groups:
    """Assign a code to each distinct key. Text is stripped and NFC-normalized, but not put in canonical form."""
    if keys.has_nulls():
        is_present = keys.is_not_null()
        present_groups = factorize_keys(keys.filter(is_present))
        all_codes = np.full(len(keys), -1)
        all_codes[is_present.to_numpy()] = present_groups.codes
        return Groups(all_codes, present_groups.keys)
    if keys.dtype == pl.String:
        groups = _factorize_text(keys)
        if not groups.keys.str.contains(_UNNORMALIZED_TEXT_PATTERN).any():
            return groups
        return _rename_groups(groups, groups.keys.str.strip_chars().str.normalize("NFC"))
    if keys.dtype == pl.Int128:
        return Groups(keys.rank("dense").to_numpy().astype(np.intp) - 1, keys.unique().sort())
    codes, values = factorize(keys.to_numpy())
    has_integral_floats = values.dtype.kind == "f" and (values == values.round()).all()
    if has_integral_floats and np.abs(values).max(initial=0) < _INT64_LIMIT:
        values = values.astype(np.int64)
    return Groups(codes, pl.Series(keys.name, values))


def _factorize_text(text: pl.Series) -> Groups:
    physical_codes = encode_as_categorical(text).to_physical()
    codes, distinct_codes = factorize(physical_codes.to_numpy())
    representative_indices = np.empty(len(distinct_codes), dtype=np.intp)
    representative_indices[codes] = np.arange(len(codes))
    return Groups(codes, text[representative_indices])


def _rename_groups(groups: Groups, new_keys: pl.Series) -> Groups:
    """Replace each group's text key. Groups that get the same key merge, and an empty key is a missing value."""
    is_blank = new_keys == ""
    if new_keys is groups.keys or (not is_blank.any() and new_keys.n_unique() == len(new_keys)):
        return Groups(groups.codes, new_keys)
    merged = _factorize_text(new_keys.filter(~is_blank))
    new_codes = np.full(len(new_keys) + 1, -1)
    new_codes[:-1][~is_blank.to_numpy()] = merged.codes
    return Groups(new_codes[groups.codes], merged.keys)


def canonicalize_keys(keys: pl.DataFrame, schemas: Mapping[str, ColumnSchema]) -> pl.DataFrame:
    """Convert the text columns of `keys` that have no declared levels to canonical form."""
    text_columns = [column for column in keys if column.dtype == pl.String and not schemas[column.name].declared_levels]
    return keys.with_columns(map(normalize_labels, text_columns))


def find_key_indices(known_keys: pl.DataFrame, batch: Batch, training_schemas: Mapping[str, ColumnSchema]) -> Ints:
    """Return the index in `known_keys` of each row's key, or −1, shape (row_count,).

    A text key without an exact match is matched by its canonical form.
    """
    validate_polars_thread_pool()
    row_keys = pl.DataFrame([_cast_key_column(batch, name, dtype) for name, dtype in known_keys.schema.items()])
    indices = join_keys(row_keys, known_keys)
    unmatched_rows = np.flatnonzero(indices < 0)
    if len(unmatched_rows) and pl.String in known_keys.dtypes:
        is_complete = row_keys[unmatched_rows].select(pl.all_horizontal(pl.all().is_not_null())).to_series()
        unmatched_rows = unmatched_rows[is_complete.to_numpy()]
        canonical_row_keys = canonicalize_keys(row_keys[unmatched_rows], training_schemas)
        indices = indices.copy()
        indices[unmatched_rows] = join_keys(canonical_row_keys, canonicalize_keys(known_keys, training_schemas))
    return indices


def _cast_key_column(batch: Batch, name: str, dtype: pl.DataType) -> pl.Series:
    """Read a key column as `dtype`. A value that `dtype` cannot represent, such as 1.5 as an integer, becomes null."""
    is_text = dtype == pl.String
    keys = get_key_column(batch, name, is_text)
    if is_text:
        keys = keys.str.strip_chars().str.normalize("NFC")
    cast_keys = keys.cast(dtype, strict=False)
    if keys.dtype.is_float() and dtype.is_integer():
        return cast_keys.set((keys != keys.round()).fill_null(True), None)
    return cast_keys


def join_keys(row_keys: pl.DataFrame, known_keys: pl.DataFrame) -> Ints:
    """Return the index of a row of `known_keys` that equals each row of `row_keys`, or −1."""
    indexed_keys = known_keys.with_columns(pl.int_range(known_keys.height).alias(_KEY_INDEX_COLUMN))
    indexed_rows = row_keys.with_columns(pl.int_range(row_keys.height).alias(_ROW_INDEX_COLUMN))
    joined = indexed_rows.join(indexed_keys, known_keys.columns, "left", maintain_order="left")
    if joined.height > row_keys.height:  # a model from an earlier release may have several levels per canonical key
        joined = joined.filter(pl.col(_ROW_INDEX_COLUMN).is_first_distinct())
    return joined[_KEY_INDEX_COLUMN].fill_null(-1).to_numpy()
