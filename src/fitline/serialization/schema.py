"""The schema of model file format 3, which docs/model-file.md describes.

These records are independent of the library's own types, and no meaning depends on the order of a JSON object's keys.
A change to a key needs a new `FORMAT_VERSION` and a migration.
`name=` gives a key that was released under another name.
"""

import math
from typing import Any, Literal

from msgspec import Struct, field

from fitline.arrays import Floats, Ints, Mask

FORMAT_NAME = "fitline model"
FORMAT_VERSION = 3

Json = dict[str, Any]
Options = dict[str, Any]  # the `type` of a public options class, and the arguments of its constructor


class ExpressionRecord(Struct, omit_defaults=True):
    """A node of an expression tree."""

    op: str
    args: list["ExpressionRecord"] = []
    name: str = ""
    values: list[float] = []


class InputRecord(Struct):
    """The type and the text format of an input column."""

    dtype: Literal["number", "boolean", "date", "text", "empty", "other"] = field(name="kind")
    epsilon: float
    levels: tuple[str, ...] = ()
    decimal: str = ""
    date_formats: tuple[str, ...] = ()
    is_plain: bool = field(default=False, name="plain")
    time_zone: str = ""
    unit: Literal["", "time_of_day", "duration"] = ""
    suffix: str = ""
    currency: str = ""
    has_ambiguous_thousands: bool = field(default=False, name="doubts_thousands")
    percent: Literal["", "shown", "stored", "text"] = ""
    null_tokens: tuple[str, ...] = ()


class PoolRecord(Struct):
    """The merging of a text column's rare and missing levels."""

    rare_levels: tuple[str, ...] = field(name="rare")
    keeps_missing: bool = field(name="keeps_gaps")
    rare_level: str = "(other)"
    missing_level: str = field(default="(missing)", name="gap_level")
    null_tokens: tuple[str, ...] = field(default=(), name="gap_marks")
    singleton_levels: tuple[str, ...] = ()
    singleton_digests: tuple[str, ...] = ()


class ImputationRecord(Struct):
    """The regressions that impute numeric columns. `level_columns` orders the keys of `levels` and `effects`."""

    names: tuple[str, ...]
    means: Floats
    low: Floats
    high: Floats
    base: Floats
    slopes: Floats
    flags: Floats
    level_columns: list[str]
    levels: dict[str, tuple[str, ...]]
    effects: dict[str, Floats]
    errors: Floats
    sds: Floats
    correlations: Floats


class ComponentRecord(Struct):
    """A term component: the index of its term, and the factors of its product."""

    term: int
    factors: list[ExpressionRecord]


class ColumnRecord(Struct):
    """A column of the design matrix: the index of its term component, and the levels that select it."""

    component: int = field(name="piece")
    levels: tuple[str, ...]


class FactorRecord(Struct):
    """A categorical factor as a formula writes it, and its levels with the reference first."""

    name: str
    levels: list[str]
    row_counts: list[int]


class FixedEffectRecord(Struct):
    """The levels of one fixed effect. The file's `absorbed` orders the columns of `keys`."""

    keys: dict[str, list[Any]]
    row_counts: Floats = field(name="rows")
    weights: Floats = field(name="weight")
    level_effects: Floats = field(name="parts")
    component_codes: Floats = field(name="link")
    leverage_coordinates: Floats | None = None


class FixedEffectsRecord(Struct):
    """All fixed effects."""

    factors: list[FixedEffectRecord]
    df: int
    within_norm: float
    singleton_count: int = field(name="singletons")
    has_converged: bool = field(name="converged")


class RandomTermRecord(Struct):
    """A random term of the formula."""

    group: tuple[str, ...]
    terms: list[list[ExpressionRecord]]
    intercept: bool


class RandomColumnsRecord(Struct):
    """The index of a random term, the levels of its factors, and the map to its standardized columns."""

    term: int
    factors: list[FactorRecord]
    axes: "MapRecord"


class RandomFactorRecord(Struct):
    """The random effects of one grouping, as in `RandomFactor`."""

    columns: list[RandomColumnsRecord]
    keys: dict[str, list[Any]]
    rows: Floats
    covariance: Floats
    mean_variance: float
    modes: Floats
    mode_covariances: Floats
    sensitivities: Floats


class LikelihoodRecord(Struct):
    """The likelihood of a model with dependent errors."""

    parameter_count: float
    log_likelihood: float
    restricted: bool
    sigma: float


class WeightingRecord(Struct):
    """The columns of the precision and frequency weights."""

    weights: str | None
    counts: str | None


class TimeStepRecord(Struct):
    """The length of one period."""

    size: float
    unit: Literal["number", "day", "month", "row"]


class TimelineRecord(Struct):
    """The time and entity columns."""

    order: str | None = None
    panel: str | None = None
    step: TimeStepRecord | None = None


class LineRecord(Struct):
    """The linear predictor in extended precision, about an origin."""

    constant: float
    origin: Floats
    weights: Floats


class MapRecord(Struct):
    """A linear map of the design matrix's rows, as float64 components that sum to its matrix."""

    origin: Floats
    components: Floats = field(name="words")


class BorderRecord(Struct):
    """The `rows` of a Gram matrix at `indices`. Its other rows are those of one factor's dummy columns."""

    indices: Ints
    rows: Floats


class BasisRecord(Struct, omit_defaults=True):
    """The orthonormal coordinates, and the dependencies of the aliased columns. `border` replaces the axes' matrix."""

    axes: MapRecord
    aliases: MapRecord
    alias_tolerance: Floats
    alias_effects: Floats
    border: BorderRecord | None = None


class RowCountsRecord(Struct):
    """The dropped rows, and the range of each numeric input."""

    dropped: int
    dropped_by: dict[str, int]
    ranges: dict[str, tuple[float, float]]


class SampleRecord(Struct):
    """The summary of the training rows."""

    row_count: float = field(name="rows")
    total_weight: float = field(name="weight")
    log_weight_sum: float = field(name="log_weight")
    means: Floats
    sds: Floats
    counts: RowCountsRecord = field(name="tally")


class NoteRecord(Struct):
    """A note on a decision of the fit."""

    text: str
    brief: str = ""
    is_warning: bool = field(default=False, name="caution")


class BootstrapRecord(Struct):
    """The wild bootstrap's p-values and interval half-widths."""

    p_values: Floats
    half_widths: Floats = field(name="reaches")
    draw_count: int = field(name="draws")


class CovarianceRecord(Struct, omit_defaults=True):
    """The covariance of the orthonormal coordinates, or the `reason` that there is none."""

    reason: str | None = None
    scale: float = 0.0
    df: float = 0.0
    unscaled: Floats | None = None
    unknown_directions: Floats | None = None
    label: str = ""
    notes: list[NoteRecord] = []
    bootstrap: BootstrapRecord | None = None
    coefficient_df: tuple[Floats, Floats] | None = None  # the loadings and the values
    gradients: Floats | None = None


class ErrorQuantilesRecord(Struct):
    """The empirical quantiles of the prediction error along the fitted values."""

    fitted: Floats
    quantiles: Floats
    fitted_range: tuple[float, float]
    floor: float
    counts_leverage: bool
    max_widening: tuple[float, float] = (math.inf, math.inf)


class ErrorSummaryRecord(Struct):
    """The size of the errors in the target's units."""

    rmse: float
    median: float
    median_fraction: float = field(name="median_share")
    is_held_out: bool
    loss_r2: float = math.nan


class InstrumentTestRecord(Struct):
    """A test of the instruments."""

    test: str
    column: str
    statistic: float
    p_value: float
    instrument: str = ""
    std_error: float = math.nan


class SearchSpecRecord(Struct):
    """The arguments of `select`. `folds` is a number, or the arguments of `Folds`."""

    method: str
    criterion: str
    folds: int | Json


class SpecRecord(Struct):
    """The `ModelSpec`."""

    formula: str
    weights: str | None = None
    counts: str | None = None
    missing: Literal["drop", "fill"] | None = None
    se: str | Options = "classical"
    penalty: Options | None = None
    solver: Options | None = None
    spread: Literal["constant", "varying"] | None = None
    loss: str | Options = "squared"
    bounds: Literal["nonnegative"] | dict[str, tuple[float | None, float | None]] | None = None
    order: str | Json | None = None
    panel: str | None = None
    search: SearchSpecRecord | None = None
    user_specified: bool = False
    ar_order: int | None = None
    likelihood: Literal["reml", "ml"] = "reml"


class StatisticsRecord(Struct, omit_defaults=True):
    """The sufficient statistics that `update` needs. `border` replaces `gram`."""

    keys: tuple[tuple[int, tuple[str, ...]], ...]
    origin: Floats
    exponent: Ints
    gram: Floats
    rounded: Floats
    row_count: float
    log_weight_sum: float
    level_counts: dict[str, dict[str, int]]
    border: BorderRecord | None = None


class DownweightingRecord(Struct):
    """The rows whose robustness weight is below one half."""

    row_count: int
    worst_rows: tuple[int, ...]


class PathRecord(Struct):
    """The regularization path."""

    strengths: Floats
    errors: Floats
    columns: Ints
    slopes: Floats


class RegularizationRecord(Struct):
    """The penalty with its strength set, and its path if it was tuned."""

    penalty: Options
    path: PathRecord | None = None


class DescentRecord(Struct):
    """The hyperparameters and the history of a run of gradient descent."""

    rate: float
    schedule: str
    decay: float
    momentum: float
    epochs: int
    tolerance: float | None
    optimality_gap: float
    stable_rate: float
    coordinates: Literal["raw", "standardized", "decorrelated"]
    suboptimality: float
    history: Floats
    best_coef: Floats
    best_cost: float


class InstrumentationRecord(Struct):
    """The overidentification of an instrumental-variables fit."""

    sargan: float
    overidentification_df: int


class ScoresRecord(Struct):
    """Held-out scores."""

    n: int
    cost: float
    mse: float
    rmse: float
    mae: float
    r2: float
    quantile_loss: float | None = None


class SearchStepRecord(Struct):
    """One model that a search visited."""

    change: str
    terms: str
    score: float
    chosen: bool


class SelectionRecord(Struct):
    """The steps and the outer-fold scores of a search."""

    method: str
    criterion: str
    folds: Json
    steps: list[SearchStepRecord]
    scores: ScoresRecord
    fold_scores: list[ScoresRecord]


class ResultRecord(Struct, omit_defaults=True):
    """The capabilities of the estimator's result. Each is absent where the method lacks it."""

    robust_scale: float | None = None
    converged: bool | None = None
    downweighting: DownweightingRecord | None = None
    regularization: RegularizationRecord | None = None
    descent: DescentRecord | None = None
    instrumentation: InstrumentationRecord | None = None
    selection: SelectionRecord | None = None
    sums: StatisticsRecord | None = None
    active_bounds: tuple[str, ...] = ()
    held_out_sd: float | None = None
    correlation_factor: Floats | None = None
    marginal_likelihood: LikelihoodRecord | None = None
    ar_coefficients: tuple[float, ...] = ()


class ModelRecord(Struct, kw_only=True):
    """A model file, apart from its heading and digest. `columns` is None in a file that was migrated from format 1."""

    spec: SpecRecord
    target: ExpressionRecord
    intercept: bool
    terms: list[list[ExpressionRecord]]
    offsets: list[ExpressionRecord]
    fixed_effect_columns: tuple[tuple[str, ...], ...] = field(name="absorbed")
    fixed_effects: FixedEffectsRecord | None = field(name="effects")
    endogenous: list[list[ExpressionRecord]]
    instruments: list[list[ExpressionRecord]]
    inputs: dict[str, InputRecord]
    canonical_labels: dict[str, dict[str, str]] = field(name="spellings")
    pools: dict[str, PoolRecord]
    imputation: ImputationRecord | None
    components: list[ComponentRecord] = field(name="pieces")
    factors: list[FactorRecord]
    columns: list[ColumnRecord] | None
    weighting: WeightingRecord
    required: tuple[str, ...]
    automatic: bool
    timeline: TimelineRecord
    line: LineRecord
    estimates: Floats
    is_estimated: Mask = field(name="estimated")
    residual_norm: float
    df_model: float
    basis: BasisRecord | None
    sample: SampleRecord
    result: ResultRecord
    covariance: CovarianceRecord
    error_quantiles: ErrorQuantilesRecord | None = field(name="spread")
    error_summary: ErrorSummaryRecord | None = field(name="typical_miss")
    random_terms: list[RandomTermRecord] = []
    random_effects: list[RandomFactorRecord] = []
    instrument_tests: list[InstrumentTestRecord]
    notes: list[NoteRecord]
