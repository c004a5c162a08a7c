"""The methods of `Model` that compute and evaluate predictions."""

import os
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any, BinaryIO, TypeVar, cast

import polars as pl
from numpy.typing import ArrayLike

from fitline.api.arguments import WeightsArgument, open_model_table, open_weighted_table
from fitline.api.files import check_output
from fitline.arrays import Floats
from fitline.backends.dask import DaskTable
from fitline.backends.registry import Data, open_table
from fitline.backends.spark import append_spark_columns
from fitline.data.memory import is_from_library
from fitline.data.table import Table
from fitline.design.design import Weighting
from fitline.io import writing
from fitline.io.writing import DELIMITED_EXTENSIONS, get_output_extension, write_frames
from fitline.output import PathLike
from fitline.prediction.frames import append_columns, validate_frame
from fitline.prediction.metrics import ErrorSums, sum_prediction_errors
from fitline.prediction.tables import (
    IntervalRequest,
    compute_intervals_lazily,
    predict_lazily,
    predict_table,
    write_partitions,
)
from fitline.reporting import sentences
from fitline.reporting.results import Holdout
from fitline.results.fitted_model import FittedModel
from fitline.scores import Scores
from fitline.serialization.sql_query import validate_no_lags
from fitline.timeseries.forecast import compute_forecast
from fitline.validation import validate_fraction, validate_integer

Frame = TypeVar("Frame")


class PredictionMixin:
    """The prediction and evaluation methods of `Model`."""

    _fit: FittedModel

    def predict(self, data: Data) -> Floats:
        """Predict each row on the target's original scale. For a log-transformed target, this is the median.

        Args:
            data: Data with the model's features.

        Returns:
            An array of shape (row_count,), or a Dask array for Dask data. Rows that cannot be predicted have NaN, and
            are reported in one warning.

        Example:
            >>> model.predict(houses).shape
            (400,)
        """
        row_predictor = self._fit.row_predictor
        if row_predictor and (predictions := row_predictor.try_predict(data)) is not None:
            return predictions
        table = open_model_table(self._fit, data)
        if isinstance(table, DaskTable):
            return predict_lazily(self._fit, table)
        return predict_table(self._fit, table)

    def intervals(self, data: Data, level: float = 0.95, *, weights: WeightsArgument = None) -> pl.DataFrame:
        """Predict each row, with a confidence interval (`ci`) and a prediction interval (`pi`).

        Args:
            data: Data with the model's features.
            level: The confidence level, between 0 and 1.
            weights: The precision weights of the new rows.

        Returns:
            `prediction, ci_low, ci_high, pi_low, pi_high, note`, and `mean` for a transformed target. `note` explains
            why a prediction is missing or less reliable. The result for Dask data is a Dask data frame.

        Example:
            >>> model.intervals({"area": 900, "zone": "rural"})["note"].item()
            'area is outside the training range (46 to 239)'
        """
        request, table = self._create_interval_request(data, level, weights)
        if isinstance(table, DaskTable):
            return compute_intervals_lazily(request, table)
        return pl.concat(request.iterate_frames(table))

    def add_predictions(self, data: Frame, *, level: float | None = None, weights: WeightsArgument = None) -> Frame:
        """Return a copy of a frame with its predictions, so that they stay aligned with its rows.

        Args:
            data: A pandas, Polars, Arrow, Dask or Spark frame. It is not modified, and any index is kept.
            level: If given, the confidence level of the columns of `intervals`, which are added too.
            weights: As for `intervals`.

        Returns:
            A frame of the same type, with the column `prediction`.

        Example:
            >>> model.add_predictions(houses, level=0.9).columns[-6:]
            ['prediction', 'ci_low', 'ci_high', 'pi_low', 'pi_high', 'note']
        """
        names = ["prediction"] if level is None else IntervalRequest(self._fit, level).result_column_names
        validate_frame(data, names)
        rows = cast(Data, data)
        if is_from_library(data, "pyspark"):
            validate_no_lags(self._fit.design, "Spark")
            add_to_batch = partial(self.add_predictions, level=level, weights=weights)
            add_to_batch(cast(Any, data).limit(0).toArrow())  # reports a missing column now, not on the executors
            return cast(Frame, append_spark_columns(data, add_to_batch, list(names)))
        if level is not None:
            columns = self.intervals(rows, level, weights=weights)
        elif is_from_library(data, "dask"):
            request = IntervalRequest(self._fit, 0.95)
            columns = compute_intervals_lazily(request, cast(DaskTable, open_model_table(self._fit, rows)))[names]
        else:
            columns = pl.DataFrame({"prediction": self.predict(rows)})
        return cast(Frame, append_columns(data, columns))

    def forecast(self, history: Data, steps_or_future_rows: int | Data, level: float = 0.95) -> pl.DataFrame:
        """Forecast the periods after `history`. With lags of the target, the forecast is recursive.

        Args:
            history: The data up to the last observed target value, for each entity of a panel. Later rows may supply
                future values of features.
            steps_or_future_rows: The forecast horizon in periods, or data with the future time values and features.
            level: The confidence level, between 0 and 1.

        Returns:
            The `order` column, any `panel` column, and `prediction, pi_low, pi_high`.

        Raises:
            FitlineError: The model was fitted without an `order`, or a feature's future values are missing.

        Example:
            >>> history = {"year": [2019, 2020, 2021, 2022, 2023], "sales": [11, 13, 16, 17, 20]}
            >>> fl.fit(history, "sales ~ year", order="year").forecast(history, 2)["year"].to_list()
            [2024, 2025]
        """
        validate_fraction("level", level)
        if isinstance(steps_or_future_rows, Real):
            validate_integer("steps", steps_or_future_rows, 1)
            return compute_forecast(self._fit, open_table(history), round(steps_or_future_rows), level)
        return compute_forecast(self._fit, open_table(history), open_table(steps_or_future_rows), level)

    def write_predictions(
        self, data: Data, path: PathLike | BinaryIO, level: float = 0.95, *, weights: WeightsArgument = None
    ) -> None:
        """Write the data with the columns of `intervals` appended, in batches, so that it need not fit in memory.

        Args:
            data, level, weights: As in `intervals`.
            path: A file with an extension that `fl.write` supports, or a binary stream for CSV. A `*` in the file name
                is replaced by the partition number; Dask workers then write their own partitions, and partition files
                from an earlier run are deleted.

        Raises:
            FitlineError: `path` is one of the input files, or cannot be written.

        Example:
            >>> model.write_predictions(fl.example("houses"), "priced.parquet")
        """
        request, table = self._create_interval_request(data, level, weights)
        if not isinstance(path, str | os.PathLike):
            request = request.with_input_columns(table, as_written=True)
            writing.write_delimited(request.iterate_frames(table), path)
            return
        output_path = Path(path)
        check_output(output_path, table.paths)
        is_delimited = get_output_extension(output_path) in DELIMITED_EXTENSIONS
        request = request.with_input_columns(table, as_written=is_delimited)
        if "*" in output_path.name:
            write_partitions(request, table, output_path)
        else:
            write_frames(request.iterate_frames(table), output_path)

    def evaluate(
        self, data: Data, y: ArrayLike | None = None, *, weights: WeightsArgument = None, counts: WeightsArgument = None
    ) -> Scores:
        """Compute error metrics on data with known target values.

        Args:
            data, y, weights, counts: See `Model`.

        Returns:
            The `Scores`, on the target's original scale, over the rows that can be predicted.

        Example:
            >>> model.evaluate(houses).n
            400
        """
        errors = self._compute_error_sums(data, y, weights, counts)
        return errors.compute_scores(self._fit.result.loss.quantile)

    def holdout(self, train: Data, test: Data) -> Holdout:
        """Compare the error metrics on the training data with those on held-out data.

        Args:
            train: The training data.
            test: Data that was not used in training.

        Returns:
            Both sets of metrics, and an assessment of overfitting.

        Example:
            >>> train, test = fl.split(houses)
            >>> fl.fit(train, "price ~ area").holdout(train, test).verdict.endswith("no sign of overfitting.")
            True
        """
        training_errors = self._compute_error_sums(train)
        test_errors = self._compute_error_sums(open_model_table(self._fit, test, history=train))
        quantile = self._fit.result.loss.quantile
        return Holdout(
            training_errors.compute_scores(quantile),
            test_errors.compute_scores(quantile),
            sentences.describe_generalization(self._fit, training_errors, test_errors),
        )

    def _compute_error_sums(
        self, data: Data, y: ArrayLike | None = None, weights: WeightsArgument = None, counts: WeightsArgument = None
    ) -> ErrorSums:
        fit, table = open_weighted_table(self._fit, data, y, weights, counts, allow_missing_weights=True)
        return sum_prediction_errors(fit, table)

    def _create_interval_request(
        self, data: Data, level: float, weights: WeightsArgument
    ) -> tuple[IntervalRequest, Table]:
        validate_fraction("level", level)
        # The interval of a new row depends on its precision weight, but not on its frequency weight.
        is_survey = self._fit.covariance_estimator.has_sampling_weights
        weighting_without_counts = Weighting(None if is_survey else self._fit.design.weighting.weight_column)
        fit = self._fit.with_design(weighting=weighting_without_counts)
        fit, table = open_weighted_table(fit, data, weights=weights, allow_missing_weights=True)
        return IntervalRequest(self._fit, level, fit.design.weighting.weight_column), table
