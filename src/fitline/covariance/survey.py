"""Design-based covariance for stratified cluster samples, by linearization (Binder, 1983)."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from fitline.arrays import Floats
from fitline.covariance.base import CovarianceEstimator
from fitline.covariance.cluster_meat import set_classical_intercept_variance
from fitline.covariance.cluster_scores import build_cluster_request
from fitline.covariance.matrix import Covariance
from fitline.data.aggregation import Aggregation, ColumnRequest, compact_parts
from fitline.data.batch import Batch
from fitline.data.groups import encode_groups
from fitline.data.table import Table
from fitline.design.design import Weighting
from fitline.design.fitted_rows import FittedRows
from fitline.errors import DataError, FitlineError, format_count, validate_column_name
from fitline.estimators.capabilities import EstimatingEquations


@dataclass(frozen=True)
class Survey:
    """Standard errors for a survey, in which `weights` are sampling weights. Pass it as `se=`.

    Args:
        strata: The column of the strata, if the sample is stratified.
        cluster: The column of the primary sampling units, which are nested in the strata. By default each row is one.

    Raises:
        FitlineError: An argument is not a column name.

    Example:
        >>> "4 strata" in fl.fit(houses, "price ~ area", weights="rooms", se=fl.Survey(strata="zone")).summary()
        True
    """

    strata: str | None = None
    cluster: str | None = None

    def __post_init__(self) -> None:
        for name in (self.strata, self.cluster):
            if name is not None:
                validate_column_name(name)


class _UnitSums(NamedTuple):
    """Sums of the scores, in columns after the keys, and the sum of their outer products over single rows.

    The keys are `stratum` and `unit`. Without clusters `unit` is constant, and `count` is the number of rows.
    """

    frames: list[pl.DataFrame]
    row_grams: dict[Any, Floats]


@dataclass(frozen=True)
class _UnitAggregation(Aggregation[_UnitSums]):
    request: ColumnRequest
    equations: EstimatingEquations
    design: Survey

    @property
    def required_columns(self) -> ColumnRequest:
        return self.request

    def compute_batch(self, batch: Batch) -> _UnitSums | None:
        rows = FittedRows.from_complete_cases(batch, self.equations.design_spec, self.equations.solution)
        if not rows.design_batch.row_count:
            return None
        scores = (rows.orthonormal_coordinates * self.equations.compute_psi(rows)).T
        frame = pl.DataFrame(scores, orient="row").with_columns(
            count=1, stratum=_get_keys(rows.batch, self.design.strata), unit=_get_keys(rows.batch, self.design.cluster)
        )
        row_grams = {} if self.design.cluster else _compute_grams(frame)
        return _UnitSums([frame.group_by("stratum", "unit").sum()], row_grams)

    def merge(self, earlier: _UnitSums, later: _UnitSums) -> _UnitSums:
        row_grams = earlier.row_grams | {
            key: gram + earlier.row_grams.get(key, 0) for key, gram in later.row_grams.items()
        }
        frames = compact_parts(
            earlier.frames + later.frames, len, lambda parts: _sum_by(parts, "stratum", "unit"), ratio=2, slack=0
        )
        return _UnitSums(frames, row_grams)


def _get_keys(batch: Batch, name: str | None) -> pl.Series | int:
    if name is None:
        return 0
    codes, keys = encode_groups(batch, name)
    return keys[codes]


def _sum_by(frames: list[pl.DataFrame], *key_names: str) -> pl.DataFrame:
    return pl.concat(frames, how="vertical_relaxed").group_by(key_names).sum().sort(key_names)


def _get_scores(frame: pl.DataFrame) -> Floats:
    return frame.drop("stratum", "unit", "count", strict=False).to_numpy()


def _compute_grams(frame: pl.DataFrame) -> dict[Any, Floats]:
    """Sum the outer products of the rows' scores in each stratum."""
    scores = {stratum: _get_scores(rows) for (stratum,), rows in frame.group_by("stratum")}
    return {stratum: values.T @ values for stratum, values in scores.items()}


@dataclass(frozen=True)
class SurveyCovariance(CovarianceEstimator):
    """The variance of the sampling units' scores within strata, as if the units were drawn with replacement."""

    options: Survey

    @property
    def cluster_columns(self) -> tuple[str, ...]:
        return (self.options.cluster,) if self.options.cluster else ()

    @property
    def required_columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(filter(None, (self.options.strata, self.options.cluster))))

    @property
    def has_sampling_weights(self) -> bool:
        return True

    @property
    def short_label(self) -> str:
        return "survey"

    def validate_weighting(self, weighting: Weighting) -> None:
        if weighting.count_column:
            raise FitlineError("A survey takes its sampling weights as `weights`. Leave out `counts`.")

    def compute_meat(
        self, table: Table, equations: EstimatingEquations, classical: Covariance, row_count: float
    ) -> Covariance:
        request = build_cluster_request(table, equations, self.required_columns, is_sparse=False)
        frames, grams = table.aggregate(_UnitAggregation(request, equations, self.options))
        units = _sum_by(frames, "stratum", "unit").drop("unit")
        if self.options.cluster:
            units = units.with_columns(count=1)
            grams = _compute_grams(units)
        strata = _sum_by([units], "stratum")
        meat = np.zeros_like(next(iter(grams.values())))
        for stratum, unit_count, total in zip(strata["stratum"], strata["count"], _get_scores(strata), strict=True):
            if unit_count < 2:
                subject = f"The stratum `{stratum}` of `{self.options.strata}`" if self.options.strata else "The sample"
                raise DataError(f"{subject} has one sampling unit, so its variance is unknown. Merge it with another.")
            meat += (grams[stratum] - np.outer(total, total) / unit_count) * unit_count / (unit_count - 1)
        if equations.design_spec.fixed_effects:
            set_classical_intercept_variance(meat)
        total_unit_count = int(strata["count"].sum())
        df = total_unit_count - strata.height + 1 - len(meat)
        if df < 1:
            raise DataError(f"The survey has too few sampling units, {total_unit_count}, for {len(meat)} coefficients.")
        strata_text = f" in {strata.height:,} strata" if self.options.strata else ""
        label = f"design-based, from {format_count(total_unit_count, 'sampling unit')}{strata_text}"
        return Covariance(equations.scale, float(df), meat, label=label)
