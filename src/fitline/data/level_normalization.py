"""The canonical form of a text label. Labels that differ only in case, width or a final period are one group."""

import re
import string
import unicodedata
from collections.abc import Collection, Mapping

import polars as pl

from fitline.data.categorical import Categorical

# Case is significant in a short code: one or two letters, or a genotype such as AAa.
_GENOTYPE = "|".join(f"[{letter}{letter.upper()}]+" for letter in string.ascii_lowercase)
_SHORT_CODE_PATTERN = rf"[^a-zA-Z]*(?:[a-zA-Z][^a-zA-Z]*){{1,2}}|{_GENOTYPE}"
_SHORT_CODE = re.compile(_SHORT_CODE_PATTERN)
_MIN_VECTORIZED_LABEL_COUNT = 500


def normalize_label(label: str) -> str:
    """Return the canonical form of a label that has no outer whitespace."""
    normalized = label if label.isascii() else unicodedata.normalize("NFKC", label)
    normalized = normalized.rstrip(".") or normalized
    is_short_code = normalized.isascii() and _SHORT_CODE.fullmatch(normalized)
    return normalized if is_short_code else normalized.casefold()


def normalize_labels(labels: pl.Series) -> pl.Series:
    """Apply `normalize_label` to a series without nulls. The ASCII labels of a long series are vectorized in Polars."""
    if len(labels) < _MIN_VECTORIZED_LABEL_COUNT:
        return pl.Series(labels.name, [normalize_label(label) for label in labels.to_list()], dtype=pl.String)
    if not labels.str.contains(r"[A-Z]|\.$|[^\x00-\x7f]").any():
        return labels
    is_short_code = labels.str.contains(f"^(?:{_SHORT_CODE_PATTERN})$")
    keys = labels.zip_with(is_short_code, labels.str.to_lowercase())
    special_indices = labels.str.contains(r"\.$|[^\x00-\x7f]").arg_true()
    if len(special_indices):
        keys = keys.scatter(special_indices, [normalize_label(label) for label in labels[special_indices].to_list()])
    return keys


def has_variant_levels(levels: Collection[str]) -> bool:
    """Return whether two distinct levels have the same canonical form."""
    return len(set(map(normalize_label, levels))) < len(levels)


def has_variant_labels(labels: pl.Series) -> bool:
    """Return whether two distinct labels have the same canonical form. `labels` may be long and have duplicates."""
    keys = normalize_labels(labels)
    return keys is not labels and keys.n_unique() < labels.n_unique()


def apply_preferred_labels(categorical: Categorical, preferred_labels: Mapping[str, str]) -> Categorical:
    """Rename each level whose canonical form is a key of `preferred_labels`."""
    names = [preferred_labels.get(normalize_label(level), level) for level in categorical.levels]
    return categorical.rename_levels(names)


def choose_preferred_labels(row_counts: Mapping[str, int]) -> dict[str, str]:
    """Map each canonical form to its most frequent label. Ties prefer title case, then the shorter label."""
    ascending_labels = sorted(row_counts, key=lambda label: (row_counts[label], label.istitle(), -len(label), label))
    return {normalize_label(label): label for label in ascending_labels}
