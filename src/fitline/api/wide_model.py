"""The model of a sparse or very wide matrix."""

import math
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
import polars as pl
from numpy.typing import ArrayLike

from fitline.api.arguments import WeightsArgument, resolve_wide_arguments
from fitline.api.model import Model
from fitline.arrays import Floats, divide_or_nan
from fitline.backends.registry import Data
from fitline.errors import DataError, FitlineError, format_count, warn
from fitline.estimators.elastic_net import describe_penalty
from fitline.estimators.penalties import ElasticNet
from fitline.linalg.feature_matrix import Matrix, is_sparse
from fitline.output import PathLike
from fitline.postestimation.statistics import Stats
from fitline.prediction.metrics import ErrorSums
from fitline.reporting.prediction_error import Miss
from fitline.reporting.summary import build_coefficient_grid
from fitline.results.wide_fit import WideFit
from fitline.scores import Scores
from fitline.serialization.model_file import save_fit
from fitline.specification.model_spec import ModelSpec
from fitline.text.display import DisplayText
from fitline.text.grid import wrapped
from fitline.text.numbers import format_number, format_r2

_SUMMARY_SLOPE_COUNT = 20
_NOT_CONVERGED = "The solver did not converge, so the estimates are inaccurate. Use a larger penalty strength."
_MINIMUM_NORM = "Without a penalty, these are the least-squares coefficients of minimum norm."


class WideModel(Model):
    """A `Model` without a p × p matrix. Every member that needs one raises an error with that reason."""

    _wide_fit: WideFit

    def __init__(self, wide_fit: WideFit) -> None:
        object.__setattr__(self, "_wide_fit", wide_fit)

    @property
    def _fit(self) -> NoReturn:  # type: ignore[override]
        raise FitlineError(
            f"This is unavailable for a model of {self._wide_fit.column_count:,} columns, because it needs a matrix "
            "with an entry for each pair of columns. The model has coef, coefficients, stats, summary, predict, "
            "evaluate and save. For more, refit the columns that a lasso keeps."
        )

    @cached_property
    def input_columns(self) -> list[str]:
        return [f"x{index + 1}" for index in range(self._wide_fit.column_count)]

    @property
    def coef(self) -> dict[str, float]:
        fit = self._wide_fit
        slopes = fit.expand_values(fit.slopes).tolist()
        return {"Intercept": fit.intercept} | dict(zip(self.input_columns, slopes, strict=True))

    @property
    def formula(self) -> str:
        return self.spec.formula

    @property
    def spec(self) -> ModelSpec:
        return self._wide_fit.spec

    @property
    def penalty(self) -> ElasticNet | None:
        return self._wide_fit.penalty

    @property
    def notes(self) -> list[str]:
        fit = self._wide_fit
        notes = [] if fit.has_converged else [_NOT_CONVERGED]
        if fit.dropped_count:
            notes.append(f"Dropped {format_count(fit.dropped_count, 'row')} with a missing target or a weight of zero.")
        return notes

    @cached_property
    def stats(self) -> Stats:
        fit = self._wide_fit
        r2 = 1 - float(divide_or_nan(fit.rmse, fit.target_standard_deviation)) ** 2
        return Stats(n=fit.row_count, n_dropped=fit.dropped_count, r2=r2, rmse=fit.rmse)

    def coefficients(self, level: float = 0.95) -> pl.DataFrame:
        fit = self._wide_fit
        standardized = divide_or_nan(fit.slopes * fit.standard_deviations, fit.target_standard_deviation)
        table = pl.DataFrame({"estimate": np.r_[fit.intercept, fit.expand_values(fit.slopes)]})
        index = pl.int_range(pl.len())
        return table.select(
            pl.when(index == 0).then(pl.lit("Intercept")).otherwise("x" + index.cast(pl.String)).alias("term"),
            "estimate",
            **dict.fromkeys(("std_error", "statistic", "p_value", "ci_low", "ci_high"), math.nan),
            standardized=np.r_[np.nan, fit.expand_values(standardized)],
        )

    def summary(self, *, full: bool = False, level: float = 0.95, miss: Miss | None = None) -> str:
        fit = self._wide_fit
        largest = np.argsort(-np.abs(fit.slopes * fit.standard_deviations), kind="stable")
        column_indices = fit.column_indices if full else fit.column_indices[largest[:_SUMMARY_SLOPE_COUNT]]
        grid = build_coefficient_grid(self.coefficients()[np.r_[0, column_indices + 1]], has_standard_errors=False)
        is_tuned = not math.isnan(fit.held_out_rmse)
        lines = [f"Showing {len(column_indices):,} of {format_count(len(fit.slopes), 'nonzero slope')}."]
        lines.append(f"Training R² {format_r2(self.stats.r2)}, training RMSE {format_number(fit.rmse)}.")
        if is_tuned:
            lines.append(f"Cross-validated RMSE {format_number(fit.held_out_rmse)}.")
        slopes = fit.expand_values(fit.slopes)
        lines.append(describe_penalty(fit.penalty, slopes, is_tuned=is_tuned) if fit.penalty else _MINIMUM_NORM)
        lines.append("Standard errors and checks are unavailable with this many columns.")
        title = f"Linear regression of y on {fit.column_count:,} columns, in {format_count(fit.row_count, 'row')}"
        return DisplayText("\n\n".join([title, str(grid), "\n".join(map(wrapped, [*lines, *self.notes]))]))

    def training_summary(self, *, full: bool = False) -> str:
        return ""

    def predict(self, data: Data) -> Floats:
        predictions = self._wide_fit.predict(_convert_to_matrix(data))
        unpredicted_count = int(np.isnan(predictions).sum())
        if unpredicted_count:
            warn(f"{format_count(unpredicted_count, 'row')} with a missing or infinite value got NaN.")
        return predictions

    def evaluate(
        self, data: Data, y: ArrayLike | None = None, *, weights: WeightsArgument = None, counts: WeightsArgument = None
    ) -> Scores:
        wide_data = resolve_wide_arguments(_convert_to_matrix(data), None, y, weights, counts)
        errors: ErrorSums = wide_data.sum_errors(self._wide_fit, wide_data.row_indices)
        return errors.compute_scores()

    def save(self, path: PathLike, *, sums: bool | None = None) -> None:
        save_fit(self._wide_fit, path)

    def _repr_html_(self) -> str:
        return DisplayText(self.summary())._repr_html_()


def _convert_to_matrix(data: Any) -> Matrix:
    matrix = data if is_sparse(data) else np.asarray(data)
    if matrix.ndim not in (1, 2) or matrix.dtype.kind not in "fiub":
        raise DataError(f"A wide model needs a numeric array or a sparse matrix; got {type(data).__name__}.")
    return matrix.reshape(1, -1) if matrix.ndim == 1 else matrix


def create_wide_model(fit: WideFit) -> WideModel:
    """Wrap a new fit, and warn if its solver did not converge."""
    if not fit.has_converged:
        warn(_NOT_CONVERGED)
    return WideModel(fit)
