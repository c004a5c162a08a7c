"""The rule for how many unparseable tokens a numeric or date column may contain before it is inferred to be text."""

import polars as pl

MAX_DISCRETE_VALUES = 20  # A column with more distinct numbers than this is treated as continuous.

_BASE_DISTINCT_TOKEN_LIMIT = 10
_DISTINCT_VALUES_PER_DISTINCT_TOKEN = 10
_DISCRETE_VALUES_PER_TOKEN = 20


def are_data_entry_errors(unparseable_tokens: pl.Series, parseable_values: pl.Series) -> bool:
    """Return whether the unparseable tokens are errors in a numeric or date column.

    The alternative is a categorical column in which some levels happen to parse.
    """
    distinct_value_count = parseable_values.n_unique()
    is_continuous = distinct_value_count > MAX_DISCRETE_VALUES
    token_count = len(unparseable_tokens)
    if not is_continuous and token_count > 0 and token_count >= len(parseable_values):
        return False
    max_distinct_tokens = max(_BASE_DISTINCT_TOKEN_LIMIT, distinct_value_count // _DISTINCT_VALUES_PER_DISTINCT_TOKEN)
    if unparseable_tokens.n_unique() > max_distinct_tokens:
        return False
    return is_continuous or token_count <= max(1, len(parseable_values) // _DISCRETE_VALUES_PER_TOKEN)
