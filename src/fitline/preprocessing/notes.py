"""Notes that report preprocessing decisions to the user."""

from collections.abc import Iterator, Mapping, Sequence

from fitline.design.design import Design
from fitline.design.missing_values import MISSING_LEVEL, OTHER_LEVEL
from fitline.errors import NO_ITEM_LIMIT, Note, format_count, format_name_list, format_phrase_list
from fitline.formula.expression import Node
from fitline.formula.operations import format_node
from fitline.preprocessing.automatic import (
    MIN_MISSING_FOR_INDICATOR,
    ExclusionReason,
    find_category_code_columns,
    find_target_leakage_columns,
)
from fitline.preprocessing.profile import TableProfile

_MAX_NAMES_IN_BRIEF_NOTE = 4
_MAX_COUNTS_IN_BRIEF_NOTE = 3


def iter_column_notes(
    exclusions: Mapping[str, ExclusionReason], design: Design, profile: TableProfile
) -> Iterator[Note]:
    """Yield notes on the columns that automatic preprocessing excluded, encoded or found suspicious."""
    for reason in dict.fromkeys(exclusions.values()):
        if reason is ExclusionReason.CONSTANT_WITH_MISSING:
            template = f"Replaced by a missing-value indicator, as {reason.value}: {{}}."
        else:
            template = f"Excluded as {reason.value}: {{}}."
        yield from _iter_note(template, [name for name in exclusions if exclusions[name] is reason])

    yield from _iter_note("Text columns encoded as categorical: {}.", list(design.level_pools))
    pooled_levels = {name: pool.pooled_level for name, pool in design.level_pools.items() if pool.rare_levels}
    yield from _iter_note(
        "Rare levels were pooled as (other) in {}.",
        [name for name, level in pooled_levels.items() if level == OTHER_LEVEL],
    )
    yield from _iter_note(
        "Rare levels with too few rows to pool were merged into the most frequent level in {}.",
        [name for name, level in pooled_levels.items() if level != OTHER_LEVEL],
    )

    included_columns = [name for name in design.formula.feature_columns if name not in exclusions]
    yield from _iter_note(
        "Dates encoded as days since 1970-01-01: {}.",
        [name for name in included_columns if design.schemas[name].dtype == "date"],
    )
    yield from _iter_note(
        "Treated as numeric: {}. If a column holds category codes, wrap it in C(…) in a formula.",
        [name for name in find_category_code_columns(profile) if name in included_columns],
    )
    yield from _iter_note(
        "Possible target leakage (almost perfect correlation with the target): {}. "
        "Remove any column that is not known before the target is.",
        [name for name in find_target_leakage_columns(profile) if name in included_columns],
        is_warning=True,
    )


def iter_missing_value_notes(design: Design, profile: TableProfile) -> Iterator[Note]:
    """Yield notes on how the missing values of numeric and text columns were handled."""
    missing_counts = {
        name: profile.count_missing(name) for name in design.numeric_inputs if name in profile.numeric_columns
    }
    descriptions = [
        f"`{name}` ({format_count(missing_count, 'row')})"
        for name, missing_count in sorted(missing_counts.items(), key=lambda item: -item[1])
        if missing_count
    ]
    if descriptions:
        prefix = (
            "Missing values were imputed from the other columns, "
            f"with an indicator where {MIN_MISSING_FOR_INDICATOR} or more are missing: "
        )
        yield Note(
            f"{prefix}{format_phrase_list(descriptions, NO_ITEM_LIMIT)}.",
            f"{prefix}{format_phrase_list(descriptions, _MAX_COUNTS_IN_BRIEF_NOTE)}.",
        )

    missing_levels = {}
    for name, pool in design.level_pools.items():
        level_counts = profile.level_counts.get(name)
        if level_counts and level_counts.total() < profile.row_count:
            missing_levels[name] = pool.missing_level
    yield from _iter_note(
        "Missing values were encoded as the level (missing) in {}.",
        [name for name, level in missing_levels.items() if level == MISSING_LEVEL],
    )
    yield from _iter_note(
        "Missing values were merged into another level (a null token such as NA, or the pooled level) in {}.",
        [name for name, level in missing_levels.items() if level != MISSING_LEVEL],
    )


def iter_added_term_notes(log_columns: Sequence[str], seasonal_terms: Sequence[Node]) -> Iterator[Note]:
    """Yield notes on the logarithmic and seasonal terms that automatic preprocessing added."""
    yield from _iter_note(
        "Added a log term for a nonlinear effect: {}. held() clips its input to the training range.", log_columns
    )
    yield from _iter_note(
        "Added seasonal terms that reduce the error on held-out time ranges: {}.",
        [format_node(term) for term in seasonal_terms],
    )


def _iter_note(template: str, names: Sequence[str], *, is_warning: bool = False) -> Iterator[Note]:
    """Yield one note with `names` in place of the {} in `template`, or nothing if `names` is empty."""
    if names:
        full_text = template.replace("{}", format_name_list(names, NO_ITEM_LIMIT))
        brief_text = template.replace("{}", format_name_list(names, _MAX_NAMES_IN_BRIEF_NOTE))
        yield Note(full_text, brief_text, is_warning)
