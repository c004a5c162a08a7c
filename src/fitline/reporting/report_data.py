"""Lazily computed results for plots and reports. Each pass over the rows runs at most once."""

from dataclasses import dataclass, replace

import polars as pl

from fitline.caching import cached_property
from fitline.data.table import Table
from fitline.diagnostics.residual_pass import ResidualSums, RowDiagnostics, compute_residual_sums
from fitline.diagnostics.series import FittedSeries
from fitline.errors import FitlineError
from fitline.postestimation.importance import compute_importance_table
from fitline.reporting.effect_sizes import EffectSize, compute_effect_sizes
from fitline.reporting.results import Checks, diagnose_model
from fitline.results.fitted_model import FittedModel


@dataclass(frozen=True)
class ReportData:
    """A fitted model, its data, and the results that are derived from both.

    Attributes:
        fit: The model to report on.
        table: The data, or None if the caller gave none.
        order: The name of the time column, if any.
        panel: The name of the entity column, if any.
        runs_formula_trials: Whether `checks` fits alternative formulas after a warning or failure.
        column: The input that a plot shows on its x-axis.
        by: The input by whose values that plot is grouped.
        level: The confidence level of every interval.
    """

    fit: FittedModel
    table: Table | None
    order: str | None = None
    panel: str | None = None
    runs_formula_trials: bool = True
    column: str | None = None
    by: str | None = None
    level: float = 0.95

    @property
    def level_text(self) -> str:
        """The confidence level as a percentage, such as "95%"."""
        return f"{100 * self.level:g}%"

    @cached_property
    def importance(self) -> pl.DataFrame:
        """Each input's contribution to R²."""
        return compute_importance_table(self.fit)

    @property
    def required_table(self) -> Table:
        """`table`, for operations that require data. Raises `FitlineError` if it is None."""
        if self.table is None:
            raise FitlineError(
                "This operation requires `data`, because a model stores no rows. Pass it, as in model.plot(data)."
            )
        return self.table

    @cached_property
    def residual_statistics(self) -> ResidualSums:
        """The result of the pass over the residuals."""
        return compute_residual_sums(self.fit, self.required_table, self.order, self.panel)

    @cached_property
    def plotted_rows(self) -> RowDiagnostics:
        """The diagnostics of the rows that plots show."""
        return self.residual_statistics.select_plot_rows()

    @property
    def is_sampled(self) -> bool:
        """Whether `plotted_rows` is a sample of the rows."""
        statistics = self.residual_statistics
        return statistics.row_count > len(self.plotted_rows.row_numbers) >= statistics.random_sample.max_row_count

    @cached_property
    def checks(self) -> Checks:
        """The result of each assumption check."""
        self.fit.get_training_summary_or_raise("assumptions to check")
        timeline = replace(self.fit.design.timeline, time_column=self.order, entity_column=self.panel)
        trial_table = self.required_table if self.runs_formula_trials else None
        return diagnose_model(self.fit, self.residual_statistics, timeline, trial_table)

    @cached_property
    def effect_sizes(self) -> list[EffectSize]:
        """The average marginal effects, in descending order of importance."""
        return compute_effect_sizes(self.fit, self.required_table, self.residual_statistics, self.level)

    @cached_property
    def series(self) -> FittedSeries:
        """The rows in time order."""
        return FittedSeries.from_table(self.fit, self.required_table, self.order, self.panel)
