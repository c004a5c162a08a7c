"""Plain-text formatting. The names in `__all__` are public; the submodules are internal."""

import polars as pl

from fitline.errors import printable
from fitline.text.grid import Grid, wrapped

__all__ = ["format_table", "printable", "wrapped"]


def format_table(table: pl.DataFrame, digits: int = 5) -> str:
    """Format a table as text, with numbers aligned on the decimal point.

    Args:
        table: Any table that fitline returns.
        digits: The number of significant digits.

    Returns:
        The table as a multiline string.

    Example:
        >>> print(fl.text.format_table(fl.fit(houses, "price ~ area").anova().select("term", "df")))
        term  df
        ────────
        area   1
    """
    return str(Grid.from_frame(table, digits))
