"""The methods of `Model` that read the training data again: residuals, diagnostic checks, plots and the report."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import polars as pl
from numpy.typing import ArrayLike

from fitline.api.arguments import WeightsArgument, open_model_table, open_weighted_table
from fitline.api.files import check_output
from fitline.api.prediction import PredictionMixin
from fitline.backends.registry import Data
from fitline.io.writing import write_frames
from fitline.options.choices import PlotKind
from fitline.output import PathLike, write_text
from fitline.postestimation.statistics import iterate_residual_frames
from fitline.reporting.prediction_error import Miss, estimate_prediction_error
from fitline.reporting.recommendations import CommandFormatter
from fitline.reporting.report_data import ReportData
from fitline.reporting.results import Checks
from fitline.scores import Validation
from fitline.validation import validate_fraction

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class DiagnosticsMixin(PredictionMixin):
    """The diagnostic and reporting methods of `Model`."""

    def expected_miss(self, data: Data, *, test: Data | None = None, validation: Validation | None = None) -> Miss:
        """Estimate the out-of-sample prediction error, as shown in the report's first line.

        Args:
            data: The training data. Without `test` or `validation`, the estimate is from leave-one-out
                cross-validation, or from k-fold cross-validation if the estimator has no closed form for that.
            test: Held-out data to measure the error on.
            validation: The result of `cross_validate`, which is used if `test` is None.

        Returns:
            A `Miss` with the error metrics. Print it for a one-line summary.

        Example:
            >>> round(model.expected_miss(houses).scores.r2, 3)
            0.812
        """
        test_errors = None
        if test is not None:
            test_errors = self._compute_error_sums(open_model_table(self._fit, test, history=data))
        return estimate_prediction_error(self._create_report_data(data), test_errors, validation)

    def residuals(
        self,
        data: Data,
        y: ArrayLike | None = None,
        *,
        weights: WeightsArgument = None,
        counts: WeightsArgument = None,
        dfbetas: bool = False,
    ) -> pl.DataFrame:
        """Compute each row's residual and influence, on the scale of the formula's left-hand side.

        Args:
            data, y, weights, counts: The training data; see `Model`.
            dfbetas: Add the columns `dfbetas[term]`: the row's influence on each coefficient, in standard errors.

        Returns:
            `fitted, residual, studentized, leverage, cooks_distance`, with NaN for dropped rows. After a Huber or MM
            fit, also each row's robustness `weight`.

        Example:
            >>> round(model.residuals(houses)["leverage"].sum())
            5
        """
        fit, table = open_weighted_table(self._fit, data, y, weights, counts)
        return pl.concat(iterate_residual_frames(fit, table, dfbetas=dfbetas))

    def write_residuals(self, data: Data, path: PathLike, *, dfbetas: bool = False) -> None:
        """Write the result of `residuals` in batches, so that it need not fit in memory.

        Args:
            data, dfbetas: As in `residuals`.
            path: The output file, with an extension that `fl.write` supports.

        Raises:
            FitlineError: `path` is one of the input files, or cannot be written.

        Example:
            >>> model.write_residuals(houses, "residuals.csv")
        """
        fit, table = open_weighted_table(self._fit, data)
        check_output(path, table.paths)
        write_frames(iterate_residual_frames(fit, table, dfbetas=dfbetas), Path(path))

    def check(
        self,
        data: Data,
        y: ArrayLike | None = None,
        *,
        order: str | None = None,
        panel: str | None = None,
        weights: WeightsArgument = None,
        counts: WeightsArgument = None,
        remedies: bool = True,
    ) -> Checks:
        """Run a diagnostic check for each assumption of linear regression.

        Args:
            data, y, weights, counts: The training data; see `Model`.
            order: The time column for the autocorrelation test. Defaults to the model's `order`, or else row order.
            panel: The entity column, such as a person or a firm. Independence is tested within each entity.
            remedies: After a warning or failure, fit and cross-validate candidate models, and recommend the best one
                that resolves it.

        Returns:
            A verdict and a recommendation for each assumption, by name.

        Raises:
            FitlineError: The model has user-specified coefficients.

        Example:
            >>> model.check(houses)["independence"].verdict
            'ok'
        """
        report_data = self._create_report_data(data, y, order, weights, counts)
        report_data = replace(report_data, runs_formula_trials=remedies, panel=panel or report_data.panel)
        return report_data.checks

    def plot(
        self,
        data: Data | None = None,
        kind: PlotKind | ArrayLike = "fit",
        *,
        level: float = 0.95,
        column: str | None = None,
        by: str | None = None,
        path: PathLike | None = None,
        y: ArrayLike | None = None,
        order: str | None = None,
        weights: WeightsArgument = None,
        counts: WeightsArgument = None,
    ) -> "Figure":
        """Plot the fit, a diagnostic, or the progress of the solver.

        Args:
            data, y, weights, counts: See `Model`. The kinds "coefficients", "cost", "contour" and "path" need no data.
            kind: The type of plot. The manual describes each. After `fit(X, y)`, it may be `y`, for the kind "fit".
            level: The confidence level of the intervals.
            column, by: For "curve" and "means": the feature on the x-axis, and a feature to draw one line per level of.
                For "event_study", the period column, and for "added_variable", the coefficient.
            path: A .png or .svg file to also write the figure to.
            order: The time column, for the kind "order".

        Returns:
            A matplotlib figure.

        Raises:
            FitlineError: `kind` requires `data`, or does not apply to this model.

        Example:
            >>> figure = model.plot(houses, "residuals", path="residuals.png")
        """
        from fitline.reporting.plots import draw_plot, write_image

        validate_fraction("level", level)
        if not isinstance(kind, str) and y is None:
            y = kind
            kind = "fit"
        if data is None:
            report_data = ReportData(self._fit, None)
        else:
            report_data = self._create_report_data(data, y, order, weights, counts)
        figure = draw_plot(replace(report_data, column=column, by=by, level=level), str(kind))
        if path is not None:
            input_paths = () if report_data.table is None else report_data.table.paths
            check_output(path, input_paths, "plot")
            write_image(figure, Path(path))
        return figure

    def report(
        self,
        data: Data,
        path: PathLike,
        *,
        y: ArrayLike | None = None,
        test: Data | None = None,
        order: str | None = None,
        weights: WeightsArgument = None,
        counts: WeightsArgument = None,
        validation: Validation | None = None,
        command: str | CommandFormatter | None = None,
        level: float = 0.95,
    ) -> None:
        """Write a report for non-specialists, as one self-contained HTML file.

        Args:
            data, y, weights, counts: The training data; see `Model`.
            path: The file to write.
            test, validation: As in `expected_miss`.
            order: As in `check`.
            command: The command line that created the model, shown instead of the Python call. Alternatively, a
                function that formats the command line for a recommendation (`Cure`), or for this model given None.
            level: The confidence level of the page's intervals.

        Raises:
            FitlineError: The model has user-specified coefficients, or the file cannot be written.

        Example:
            >>> model.report(houses, "report.html")
        """
        from fitline.reporting.html_report import render_report

        validate_fraction("level", level)
        report_data = replace(self._create_report_data(data, y, order, weights, counts), level=level)
        test_table = None if test is None else open_model_table(self._fit, test, history=report_data.table)
        test_paths = () if test_table is None else test_table.paths
        check_output(path, [*report_data.required_table.paths, *test_paths])
        test_errors = None if test_table is None else self._compute_error_sums(test_table)
        write_text(path, render_report(report_data, test_errors, validation, command))

    def _create_report_data(
        self,
        data: Data,
        y: ArrayLike | None = None,
        order: str | None = None,
        weights: WeightsArgument = None,
        counts: WeightsArgument = None,
    ) -> ReportData:
        fit, table = open_weighted_table(self._fit, data, y, weights, counts)
        return ReportData(fit, table, order or fit.order_column, fit.design.timeline.entity_column)
