"""Build a design from a table and a formula: as the formula specifies, or automatically if only a target is given."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace

from fitline.data.schema import ColumnSchema
from fitline.data.sentinels import check_column_for_sentinels
from fitline.data.table import Table
from fitline.design.design import Design, Weighting, build_initial_design
from fitline.design.lags import attach_lags, get_source_columns, iter_contemporaneous_inputs
from fitline.design.missing_values import LevelPool
from fitline.design.shifted_powers import center_ill_conditioned_powers
from fitline.design.timeline import Timeline
from fitline.errors import DataError, FitlineError, FormulaError, Note, validate_choice
from fitline.formula.expression import Node, get_input_columns, make_column_node, make_missing_indicator_node
from fitline.formula.operations import is_categorical
from fitline.formula.parser import is_computed_column, parse_formula, parse_lag
from fitline.formula.terms import Formula, Term, resolve_formula
from fitline.options.choices import MissingRule
from fitline.preprocessing.automatic import (
    MIN_MISSING_FOR_INDICATOR,
    ExclusionReason,
    find_excluded_columns,
    infer_feature_schemas,
)
from fitline.preprocessing.imputation import learn_imputation
from fitline.preprocessing.knots import learn_knots
from fitline.preprocessing.notes import iter_added_term_notes, iter_column_notes, iter_missing_value_notes
from fitline.preprocessing.pooling import COARSE_POOLING, PoolingPolicy, build_level_pool
from fitline.preprocessing.profile import TableProfile, profile_columns
from fitline.preprocessing.relations import find_redundant_sum_components, select_log_columns
from fitline.preprocessing.seasonality import select_seasonal_terms

_MIN_HIGH_DIMENSIONAL_COLUMNS = 5
_MIN_ROWS_PER_COLUMN = 2  # for a fit without a penalty


@dataclass(frozen=True)
class DesignRequest:
    """The configuration from which `prepare_design` builds a design.

    Attributes:
        formula_text: A formula, or only a target, which selects automatic preprocessing.
        missing_rule: None means "fill" with automatic preprocessing and "drop" otherwise.
        required_columns: Additional columns in which a row must have a value to be used.
        excluded_columns: Columns that `.` and automatic preprocessing do not use as features.
        pooling_policy: How automatic preprocessing pools rare levels.
        should_add_log_terms: Whether automatic preprocessing may add logarithms of numeric columns.
    """

    formula_text: str
    weighting: Weighting = field(default_factory=Weighting)
    missing_rule: MissingRule | None = None
    required_columns: tuple[str, ...] = ()
    excluded_columns: tuple[str, ...] = ()
    pooling_policy: PoolingPolicy = COARSE_POOLING
    should_add_log_terms: bool = True
    timeline: Timeline = field(default_factory=Timeline)


@dataclass(frozen=True)
class PreparedDesign:
    """A design with its learned preprocessing.

    Attributes:
        notes: The preprocessing decisions, for the user.
        is_high_dimensional: Whether automatic preprocessing produced too many columns to fit without a penalty.
        profile: The column statistics, if preprocessing computed them.
    """

    design: Design
    notes: tuple[Note, ...] = ()
    is_high_dimensional: bool = False
    profile: TableProfile | None = None


def prepare_design(table: Table, request: DesignRequest) -> PreparedDesign:
    """Resolve the formula in `request` against `table`, and learn the preprocessing that it needs from the rows."""
    non_feature_columns = (*request.weighting.column_names, *request.excluded_columns)
    formula, is_target_only = resolve_formula(request.formula_text, table, non_feature_columns)
    missing_rule = request.missing_rule
    if missing_rule is None:
        missing_rule = "fill" if is_target_only else "drop"
    validate_choice("missing", missing_rule, ("drop", "fill"))
    should_impute = missing_rule == "fill"
    if should_impute and not formula.has_only_ordinary_terms:
        raise FitlineError(
            "Imputation (missing='fill') would bias a model with fixed effects, random effects or instruments. "
            "Use missing='drop'."
        )

    if is_target_only:
        prepared = _prepare_automatic_design(table, formula, request, should_impute=should_impute)
    elif should_impute:
        prepared = _prepare_imputed_design(table, formula, request)
    else:
        prepared = PreparedDesign(_build_initial_design(table, formula, request))

    design = learn_knots(prepared.design, table)
    design = center_ill_conditioned_powers(design, table)
    if request.timeline.column_names:
        _validate_no_target_leakage(design, table)
        design = _attach_timeline(design, table, request.timeline)
    return prepared if design is prepared.design else replace(prepared, design=design)


def attach_formula_lags(table: Table, request: DesignRequest, *formula_texts: str) -> tuple[Table, DesignRequest]:
    """Add to `table` the lag() and diff() columns in `formula_texts`, or by default in the request's formula.

    Returns:
        The extended table, and the request with the inferred time step. If the target is a difference, the request
        also excludes the differenced columns from the features.
    """
    input_names = _get_lagged_formula_inputs(table, formula_texts or [request.formula_text])
    differences = (
        name for name in input_names if ("diff(" in name or is_computed_column(name)) and not table.match_column(name)
    )
    # Arithmetic would hide a sentinel value such as -999, so the source columns are checked first.
    for name in filter(table.match_column, get_source_columns(differences, table.match_column)):
        check_column_for_sentinels(table, name)
    table, timeline = attach_lags(table, input_names, request.timeline)

    target_lag = parse_lag(input_names[0]) if input_names else None
    if target_lag and target_lag.is_difference:
        target_columns = filter(table.match_column, iter_contemporaneous_inputs(input_names[0]))
        request = replace(request, excluded_columns=(*request.excluded_columns, *target_columns))
    if target_lag and not target_lag.period_count:
        target_columns = filter(table.match_column, get_input_columns(target_lag.argument))
        request = replace(request, excluded_columns=(*request.excluded_columns, *target_columns))
    if timeline is not request.timeline:
        request = replace(request, timeline=timeline)
    return table, request


def _get_lagged_formula_inputs(table: Table, formula_texts: Iterable[str]) -> list[str]:
    """List the inputs, starting with the target, of each formula that calls a function."""
    input_names: list[str] = []
    for text in formula_texts:
        if isinstance(text, str) and "(" in text and table.match_column(text) is None:
            with suppress(FormulaError):  # resolving the formula later raises a more specific error
                input_names += get_input_columns(*filter(None, parse_formula(text)))
    return input_names


def _validate_no_target_leakage(design: Design, table: Table) -> None:
    """Raise `FormulaError` if a feature, such as diff(y), depends on the target's value in the same period."""
    target_columns = set(map(table.match_column, iter_contemporaneous_inputs(design.formula.target_column))) - {None}
    for name in design.feature_columns:
        if not target_columns.isdisjoint(map(table.match_column, iter_contemporaneous_inputs(name))):
            raise FormulaError(
                f"The feature {name} depends on the target's value in the same period. Wrap it in lag(), or remove it."
            )


def _attach_timeline(design: Design, table: Table, timeline: Timeline) -> Design:
    """Add `timeline` to the design, with the schemas of the columns from which lags are computed for new rows."""
    source_columns = get_source_columns(design.schemas, lambda _: False)
    source_schemas = {
        name: table.get_schema(name) for name in (*timeline.column_names, *source_columns) if table.match_column(name)
    }
    return replace(design, timeline=timeline, schemas=source_schemas | design.schemas)


def _build_initial_design(
    table: Table, formula: Formula, request: DesignRequest, schemas: dict[str, ColumnSchema] | None = None
) -> Design:
    """Build the design of `formula` with no learned state. `schemas` overrides the table's column schemas."""
    design = build_initial_design(formula, table, request.weighting, schemas)
    if not request.required_columns:
        return design
    return replace(design, auxiliary_columns=(*design.auxiliary_columns, *request.required_columns))


def _profile_features(
    table: Table, formula: Formula, request: DesignRequest, schemas: dict[str, ColumnSchema]
) -> TableProfile:
    """Profile the columns in `schemas` over the rows that have a target, a weight and the required columns."""
    target_only_design = _build_initial_design(table, replace(formula, terms=()), request)
    return profile_columns(table, target_only_design, schemas)


def _prepare_imputed_design(table: Table, formula: Formula, request: DesignRequest) -> PreparedDesign:
    """Prepare the terms of `formula` with imputation, and add missing-value indicators for numeric columns."""
    initial_design = _build_initial_design(table, formula, request)
    schemas = {name: initial_design.schemas[name] for name in formula.feature_columns}
    code_columns = [name for name in _get_categorical_inputs(initial_design.variables) if schemas[name].dtype != "text"]
    other_inputs = get_input_columns(
        *(node for node in initial_design.expressions if not _get_categorical_inputs([node]))
    )
    # These columns get a missing level and are not imputed, since a value between two codes would not be a level.
    categorical_only_columns = [name for name in code_columns if name not in other_inputs]
    profiled_schemas = {name: schema for name, schema in schemas.items() if name not in categorical_only_columns}
    profile = _profile_features(table, formula, request, profiled_schemas)
    for name in code_columns:
        if name in profile.numeric_columns and profile.count_missing(name) > 0:
            raise DataError(
                f"Column `{name}` has missing values and is used both as categorical and as numeric, so no single "
                "imputed value is valid. Use it in only one way, or pass missing='drop'."
            )

    indicator_terms = _build_indicator_terms(_select_indicator_columns(profile, schemas))
    new_terms = [term for term in indicator_terms if term not in formula.terms]
    formula = replace(formula, terms=tuple(sorted((*formula.terms, *new_terms), key=len)))
    pools = {
        name: build_level_pool(level_counts or Counter(), profile.row_count, None, has_missing_level=True)
        for name, level_counts in profile.level_counts.items()
    }
    pools |= dict.fromkeys(categorical_only_columns, LevelPool())
    design = replace(_build_initial_design(table, formula, request), level_pools=pools)
    imputation = learn_imputation(table, design, profile)
    notes = tuple(iter_missing_value_notes(design, profile))
    return PreparedDesign(replace(design, imputation=imputation), notes, profile=profile)


def _get_categorical_inputs(nodes: Iterable[Node]) -> tuple[str, ...]:
    """List the columns that `nodes` use directly as categorical variables."""
    return get_input_columns(*(node for node in nodes if is_categorical(node) and node.args[0].is_column))


def _select_indicator_columns(profile: TableProfile, names: Iterable[str]) -> list[str]:
    """Select the numeric columns among `names` that have enough missing values for an indicator."""
    return [
        name
        for name in names
        if name in profile.numeric_columns and profile.count_missing(name) >= MIN_MISSING_FOR_INDICATOR
    ]


def _build_indicator_terms(names: Iterable[str]) -> list[Term]:
    return [(make_missing_indicator_node(name),) for name in names]


def _build_log_term(name: str) -> Term:
    """Build the term log(held(name)). Clipping to the training range keeps the logarithm defined for new rows."""
    clipped_column = Node("held", (make_column_node(name),))
    return (Node("log", (clipped_column,)),)


def _prepare_automatic_design(
    table: Table, formula: Formula, request: DesignRequest, *, should_impute: bool
) -> PreparedDesign:
    """Screen the candidate features of `formula`, add log, seasonal and indicator terms, and pool rare levels."""
    schemas = infer_feature_schemas(table, formula.feature_columns)
    supported_schemas = {name: schema for name, schema in schemas.items() if schema.dtype != "other"}
    profile = _profile_features(table, formula, request, supported_schemas)
    exclusions = _screen_columns(profile, schemas)
    included_columns = [name for name in schemas if name not in exclusions]
    numeric_inputs = [name for name in included_columns if name in profile.numeric_columns]

    log_candidates = [name for name in numeric_inputs if schemas[name].dtype == "number"]
    log_columns = select_log_columns(profile, log_candidates, formula) if request.should_add_log_terms else []
    seasonal_terms = select_seasonal_terms(profile, numeric_inputs, schemas, formula)
    indicator_columns = [name for name, reason in exclusions.items() if reason is ExclusionReason.CONSTANT_WITH_MISSING]
    if should_impute:
        indicator_columns += _select_indicator_columns(profile, included_columns)
    terms = (
        *((make_column_node(name),) for name in included_columns),
        *map(_build_log_term, log_columns),
        *((node,) for node in seasonal_terms),
        *_build_indicator_terms(indicator_columns),
    )

    pools = {}
    for name in included_columns:
        if level_counts := profile.level_counts.get(name):
            pools[name] = build_level_pool(
                level_counts, profile.row_count, request.pooling_policy, has_missing_level=should_impute
            )
    design = _build_initial_design(table, replace(formula, terms=terms), request, schemas)
    design = replace(design, level_pools=pools, is_automatic=True)

    notes = list(iter_column_notes(exclusions, design, profile))
    if should_impute:
        notes += iter_missing_value_notes(design, profile)
        design = replace(design, imputation=learn_imputation(table, design, profile))
    notes += iter_added_term_notes(log_columns, seasonal_terms)
    return PreparedDesign(design, tuple(notes), _is_high_dimensional(design, profile), profile)


def _screen_columns(profile: TableProfile, schemas: dict[str, ColumnSchema]) -> dict[str, ExclusionReason]:
    """Find the columns to exclude: first one column at a time, then by linear dependencies among the others."""
    exclusions = find_excluded_columns(profile, schemas)
    remaining_columns = [name for name in profile.numeric_columns if name not in exclusions]
    sum_components = find_redundant_sum_components(profile, remaining_columns)
    return exclusions | dict.fromkeys(sum_components, ExclusionReason.SUM_COMPONENT)


def _is_high_dimensional(design: Design, profile: TableProfile) -> bool:
    """Whether the design matrix has too few rows per column for a fit without a penalty."""
    column_count = len(design.formula.terms)
    for name, pool in design.level_pools.items():
        level_count = len(profile.level_counts[name] or ())
        if pool.rare_levels:
            level_count -= len(pool.rare_levels) - 1
        column_count += level_count - 2  # the term is already counted once, and the reference level has no column
    return column_count >= _MIN_HIGH_DIMENSIONAL_COLUMNS and column_count > profile.row_count / _MIN_ROWS_PER_COLUMN
