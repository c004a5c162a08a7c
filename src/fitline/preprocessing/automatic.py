"""Column screening for automatic preprocessing: type inference, and heuristics for columns to exclude or report."""

import re
from collections import Counter
from collections.abc import Mapping
from enum import Enum
from functools import partial

import numpy as np
import polars as pl

from fitline.arrays import Floats
from fitline.data.aggregation import ColumnRequest
from fitline.data.batch import Batch
from fitline.data.categorical import Categorical
from fitline.data.schema import ColumnSchema
from fitline.data.table import Table
from fitline.io import type_inference
from fitline.preprocessing.pooling import COARSE_POOLING, RARE_LEVEL_THRESHOLD, build_level_pool
from fitline.preprocessing.profile import NumericColumnProfile, TableProfile

MIN_MISSING_FOR_INDICATOR = 5  # with fewer missing values, an indicator would only fit the noise of those rows

_TYPE_INFERENCE_ROW_COUNT = 2000
_MIN_ALL_DIGIT_FRACTION = 0.8  # of the values of an alphanumeric identifier column

# Row counts from which a column of unique integers is evidence of an identifier.
_MIN_ROWS_FOR_DENSE_SERIAL = 10
_MIN_ROWS_FOR_SPARSE_SERIAL = 1000
_MIN_ROWS_FOR_ROW_NUMBER = 20
_MAX_FIRST_ROW_NUMBER = 2

_MAX_LEVELS_IN_SMALL_TABLE = 5  # so few levels are not free text, even if they outnumber half of the rows

_MIN_DISTINCT_CODES = 3
_MAX_DISTINCT_CODES = 30
_MAX_DISTINCT_CODES_WITHOUT_NAME_MATCH = 6
_MIN_ROWS_PER_CODE = 4

_LEAKAGE_CORRELATION = 0.999
_MIN_ROWS_FOR_CORRELATION = 10
_MAX_ROWS_PER_COMPLETE_PAIR = 5

_ID_NAME_PATTERN = re.compile(r"(?i:(^|[\W_])(id|uuid|guid)($|[\W_]))|[a-z]I[Dd]$|^[A-Z]ID$")
_SERIAL_NAME_PATTERN = re.compile(
    r"(?i)(^|[\W_])(index|idx|row|rowname|order|no|nr|num|number|obs|case|key|serial|record)s?($|[\W_])"
    r"|^(unnamed|column_\d+$|#$)"
)
_QUANTITY_NAME_PATTERN = re.compile(r"(?i)year|time|day|week|month|quarter|period|hour|age|dose|size|^[tx]\d*$")
_SUBJECT_NAME_PATTERN = re.compile(r"(?i)subject|patient|participant|respondent|sample")
_CODE_NAME_PATTERN = re.compile(r"(?i)code|type|class|group|zip|region|origin|categor|state|zone|district|species|kind")
_ALPHANUMERIC_ID_PATTERN = r"^[A-Za-z]?\d+[A-Za-z]{0,2}$"


class ExclusionReason(Enum):
    """Why a column's values are excluded from the model. Each value is the phrase that the model's notes show."""

    IDENTIFIER = "identifiers or row numbers"
    FREE_TEXT = "names or free text"
    CONSTANT = "constant"
    EMPTY = "empty"
    ALMOST_EMPTY = "almost empty"
    UNSUPPORTED_TYPE = "an unsupported type (not numeric, date or text)"
    SUM_COMPONENT = "collinear with a total and its other components"
    CONSTANT_WITH_MISSING = "constant where not missing"  # the column's missing-value indicator is still used


def infer_feature_schemas(table: Table, names: tuple[str, ...]) -> dict[str, ColumnSchema]:
    """Return the schemas of the columns `names`, corrected by a look at the first batch.

    In a table that was parsed from text, a numeric column of alphanumeric identifiers becomes text. In other tables,
    a text column that holds dates or many distinct numbers becomes a date or numeric column.
    """
    schemas = {name: table.get_schema(name) for name in names}
    if table.is_typed_from_text:
        candidates = tuple(
            name for name, schema in schemas.items() if schema.dtype == "number" and not schema.is_plain_numeric
        )
        request = ColumnRequest(candidates)
        infer_overrides = _detect_alphanumeric_identifiers
    else:
        candidates = tuple(
            name for name, schema in schemas.items() if schema.dtype == "text" and not schema.declared_levels
        )
        request = ColumnRequest(candidates, batch_size=_TYPE_INFERENCE_ROW_COUNT)
        infer_overrides = _infer_schemas_from_text
    if not candidates:
        return schemas
    overrides = table.map_first_batch(request, partial(infer_overrides, candidates))
    return schemas | (overrides or {})


def _infer_schemas_from_text(names: tuple[str, ...], first_batch: Batch) -> dict[str, ColumnSchema]:
    """Return a schema for each of the text columns `names` that holds dates or many distinct numbers."""
    schemas = {}
    for name in names:
        raw_text = first_batch.get_categorical(name).to_series()
        if _is_alphanumeric_identifier(name, raw_text):
            continue
        inferred_schema = type_inference.infer_column_schema(raw_text)
        has_many_numbers = (
            inferred_schema.dtype == "number" and raw_text.n_unique() > type_inference.MAX_DISCRETE_VALUES
        )
        if inferred_schema.dtype == "date" or has_many_numbers:
            schemas[name] = type_inference.resolve_decimal_separator(
                inferred_schema, raw_text, "", is_point_ambiguous=False
            )
    return schemas


def _detect_alphanumeric_identifiers(names: tuple[str, ...], first_batch: Batch) -> dict[str, ColumnSchema]:
    """Return a text schema for each identifier column whose values are all digits, except for a few such as 207a."""
    return {
        name: ColumnSchema("text") for name in names if _is_alphanumeric_identifier(name, first_batch.get_series(name))
    }


def _is_alphanumeric_identifier(name: str, raw_text: pl.Series) -> bool:
    if raw_text.dtype != pl.String or not raw_text.str.contains(_ALPHANUMERIC_ID_PATTERN).all():
        return False
    numeric_values = raw_text.cast(pl.Float64, strict=False).drop_nulls().to_numpy()
    value_count = raw_text.count()
    if not _MIN_ALL_DIGIT_FRACTION * value_count < len(numeric_values) < value_count:
        return False
    if any(pattern.search(name) for pattern in (_ID_NAME_PATTERN, _SERIAL_NAME_PATTERN, _SUBJECT_NAME_PATTERN)):
        return True
    # A typing error is unlikely to be repeated, and a measurement is unlikely to be sorted.
    is_repeated = raw_text.filter(raw_text.str.contains("[A-Za-z]")).is_duplicated().any()
    is_sorted = bool((np.diff(numeric_values) >= 0).all())
    return (is_repeated or is_sorted) and not _QUANTITY_NAME_PATTERN.search(name)


def _is_strictly_increasing(values: Floats) -> bool:
    return bool((np.diff(values) > 0).all())


def find_excluded_columns(profile: TableProfile, schemas: Mapping[str, ColumnSchema]) -> dict[str, ExclusionReason]:
    """Map each column in `schemas` whose values should not enter the model to the reason."""
    samples = profile.get_column_samples()
    exclusions = {}
    for name, schema in schemas.items():
        if name in profile.level_counts:
            reason = _screen_text_column(profile.level_counts[name], profile.row_count)
        elif name in profile.numeric_columns:
            reason = _screen_numeric_column(name, profile.numeric_columns[name], samples[name], profile.row_count)
        else:
            reason = ExclusionReason.UNSUPPORTED_TYPE
        is_sequential_date = reason is ExclusionReason.IDENTIFIER and schema.dtype == "date"
        if reason is not None and not is_sequential_date:
            exclusions[name] = reason
    return exclusions


def _screen_numeric_column(
    name: str, column_profile: NumericColumnProfile, sample: Floats, row_count: int
) -> ExclusionReason | None:
    """Return the reason to exclude a numeric column, or None to keep it."""
    if not column_profile.value_count:
        return ExclusionReason.EMPTY
    missing_count = row_count - column_profile.value_count
    if missing_count and column_profile.value_count < min(RARE_LEVEL_THRESHOLD, row_count / 2):
        return ExclusionReason.ALMOST_EMPTY
    if column_profile.minimum == column_profile.maximum:
        if missing_count >= MIN_MISSING_FOR_INDICATOR:
            return ExclusionReason.CONSTANT_WITH_MISSING
        return ExclusionReason.CONSTANT
    if column_profile.is_integer and _is_identifier(name, column_profile, sample[~np.isnan(sample)], row_count):
        return ExclusionReason.IDENTIFIER
    return None


def _is_identifier(name: str, column_profile: NumericColumnProfile, sample: Floats, row_count: int) -> bool:
    """Whether an integer column holds identifiers or row numbers. `sample` is in row order and has no NaN."""
    distinct_count = len(np.unique(sample))
    if _ID_NAME_PATTERN.search(name):
        return distinct_count > 2  # a binary column is an indicator, whatever its name
    if distinct_count < len(sample) or _QUANTITY_NAME_PATTERN.search(name):
        return False
    is_increasing = _is_strictly_increasing(sample)
    is_dense = column_profile.maximum - column_profile.minimum < 2 * row_count
    if _SERIAL_NAME_PATTERN.search(name):
        min_row_count = _MIN_ROWS_FOR_DENSE_SERIAL if is_dense else _MIN_ROWS_FOR_SPARSE_SERIAL
        return is_increasing or row_count >= min_row_count
    return (
        is_increasing
        and is_dense
        and column_profile.minimum <= _MAX_FIRST_ROW_NUMBER
        and row_count >= _MIN_ROWS_FOR_ROW_NUMBER
    )


def _screen_text_column(level_counts: Counter[str] | None, row_count: int) -> ExclusionReason | None:
    """Return the reason to exclude a text column, or None to keep it. `level_counts` is None for too many levels."""
    if level_counts is None or _has_high_cardinality(len(level_counts), row_count):
        return ExclusionReason.FREE_TEXT
    if not level_counts:
        return ExclusionReason.EMPTY
    pool = build_level_pool(level_counts, row_count, COARSE_POOLING, has_missing_level=True)
    first_code = -1 if level_counts.total() < row_count else 0  # the code -1 is a missing value
    distinct_values = Categorical(np.arange(first_code, len(level_counts)), tuple(level_counts))
    if len(pool.apply(distinct_values).count_levels()) > 1:
        return None
    return ExclusionReason.FREE_TEXT if len(pool.rare_levels) == len(level_counts) else ExclusionReason.CONSTANT


def _has_high_cardinality(level_count: int, row_count: int) -> bool:
    if level_count <= row_count / 2:
        return False
    is_unique_per_row = level_count == row_count and row_count > 2
    return level_count > _MAX_LEVELS_IN_SMALL_TABLE or is_unique_per_row


def find_category_code_columns(profile: TableProfile) -> list[str]:
    """List the numeric columns that may encode categories.

    Such a column has few distinct integer values, and either a name that suggests a category or very few values,
    all positive.
    """
    max_distinct_count = min(_MAX_DISTINCT_CODES, profile.row_count / _MIN_ROWS_PER_CODE)
    code_columns = []
    for name, sample in profile.get_column_samples().items():
        if not profile.numeric_columns[name].is_integer:
            continue
        distinct_values = np.unique(sample[~np.isnan(sample)])
        if not _MIN_DISTINCT_CODES <= len(distinct_values) <= max_distinct_count:
            continue
        has_code_values = len(distinct_values) <= _MAX_DISTINCT_CODES_WITHOUT_NAME_MATCH and distinct_values[0] > 0
        if _CODE_NAME_PATTERN.search(name) or has_code_values:
            code_columns.append(name)
    return code_columns


def find_target_leakage_columns(profile: TableProfile) -> list[str]:
    """List the numeric columns that are almost perfectly correlated with the response or with its logarithm."""
    if profile.row_count < _MIN_ROWS_FOR_CORRELATION:
        return []
    response = profile.sample.values[-1]
    with np.errstate(all="ignore"):
        targets = (response, np.log(response))
        return [
            name
            for name, sample in profile.get_column_samples().items()
            if any(_compute_absolute_correlation(sample, target) > _LEAKAGE_CORRELATION for target in targets)
        ]


def _compute_absolute_correlation(feature: Floats, target: Floats) -> float:
    """Compute the absolute Pearson correlation over the rows where both are finite, or 0 if there are too few."""
    is_complete = np.isfinite(feature + target)
    if is_complete.sum() < max(_MIN_ROWS_FOR_CORRELATION, len(is_complete) / _MAX_ROWS_PER_COMPLETE_PAIR):
        return 0.0
    centered_feature = feature[is_complete] - feature[is_complete].mean()
    centered_target = target[is_complete] - target[is_complete].mean()
    norm_product = np.sqrt((centered_feature @ centered_feature) * (centered_target @ centered_target))
    return float(abs(centered_feature @ centered_target) / norm_product)
