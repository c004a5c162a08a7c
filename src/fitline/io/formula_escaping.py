"""Reversible escaping of text that a spreadsheet would run as a formula (CSV injection).

Writing prefixes an apostrophe to such text, and to text that looks escaped already. Reading removes it.
"""

import polars as pl

_FORMULA_START = r"(?:\s*[=+\-@]|[\t\r])"
_SIGNED_NUMBER_OR_DASHES_PATTERN = r"^ *(?:-+|[-+]\p{Sc}?[\d.,]+(?:[eE][-+]?\d+)? ?(?:[%\p{Sc}]|d)?) *$"


def escape_formulas(text: pl.Series) -> pl.Series:
    """Prefix an apostrophe to text that starts with =, +, - or @, except signed numbers."""
    candidate_indices = text.str.contains(f"^'*{_FORMULA_START}").arg_true()
    is_safe = text[candidate_indices].str.contains(_SIGNED_NUMBER_OR_DASHES_PATTERN)
    formula_indices = candidate_indices.filter(~is_safe)
    if formula_indices.is_empty():
        return text
    return text.clone().scatter(formula_indices, "'" + text[formula_indices])


def unescape_formulas(text: pl.Series) -> pl.Series:
    """Remove the apostrophe that `escape_formulas` adds. A column that is not text is returned unchanged."""
    if text.dtype != pl.String or not text.str.starts_with("'").any():
        return text
    return text.str.replace(f"^'('*{_FORMULA_START})", "${1}")
