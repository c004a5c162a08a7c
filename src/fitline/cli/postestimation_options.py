"""Option groups for post-estimation tables, and for files of residuals, fixed effects and training history."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar, Literal, cast

import polars as pl
from typer import Option

import fitline as fl
from fitline.cli.output_options import OutputSection

_SIGNIFICANT_DIGITS = 4


@dataclass(frozen=True)
class PostEstimationOptions:
    """Options that add tests and tables to the model summary."""

    topic: ClassVar[str] = "Post-estimation"
    anova: Annotated[bool, Option("--anova", help="Show the analysis of variance, with a test of each term.")] = False
    anova_type: Annotated[int | None, Option(min=1, max=3, help="The type of sums of squares. Default: 2.")] = None
    wald: Annotated[
        list[str] | None, Option(metavar="EQUATION", help="Test a linear restriction such as 'a = b'. Repeatable.")
    ] = None
    estimate: Annotated[
        list[str] | None,
        Option(metavar="EXPRESSION", help="Estimate a function of the coefficients, such as 'a / b'. Repeatable."),
    ] = None
    covariance: Annotated[bool, Option("--covariance", help="Show the coefficients' covariance matrix.")] = False
    vif: Annotated[bool, Option("--vif", help="Show each term's variance inflation factor.")] = False
    first_stage: Annotated[bool, Option("--first-stage", help="Show the instruments' coefficients.")] = False
    pre_trends: Annotated[
        str | None, Option(metavar="COLUMN", help="Test an event study's periods before the treatment.")
    ] = None
    importance: Annotated[bool, Option("--importance", help="Decompose R² by feature.")] = False
    invert: Annotated[
        list[float] | None, Option(metavar="VALUE", help="Estimate the feature from an observed target. Repeatable.")
    ] = None
    effects: Annotated[bool, Option("--effects", help="Show average marginal effects, in the target's units.")] = False
    step: Annotated[
        float | None, Option(help="--effects: use the finite difference over this increment of each numeric feature.")
    ] = None
    means: Annotated[str | None, Option(metavar="COLUMN", help="Estimate the marginal mean at each level.")] = None
    contrasts: Annotated[str | None, Option(metavar="COLUMN", help="Compare the levels' marginal means.")] = None
    at: Annotated[
        list[str] | None, Option(metavar="COLUMN=VALUES", help="Set a feature, as in 'age=10,40'. Repeatable.")
    ] = None
    against: Annotated[fl.Comparison, Option(help="--contrasts: which levels to compare.")] = "pairs"
    adjust: Annotated[fl.Adjustment, Option(help="--contrasts: the multiple-comparison adjustment.")] = "tukey"

    @property
    def requires_data(self) -> bool:
        """Whether any requested table is an average over the data."""
        return bool(self.effects or self.step or self.means or self.contrasts)

    def create_sections(
        self, model: fl.Model, table: fl.Table | None, level: float, by: str | None
    ) -> list[OutputSection]:
        """Compute the requested tables, at the confidence level `level`. `by` is the value of --by."""
        sections = list(self._create_coefficient_sections(model, level))
        if self.requires_data:
            if table is None:
                raise fl.FitlineError("--effects, --means and --contrasts require data. Add DATA after MODEL.")
            sections.extend(self._create_marginal_sections(model, table, level, by))
        return sections

    def _create_coefficient_sections(self, model: fl.Model, level: float) -> Iterator[OutputSection]:
        if self.anova or self.anova_type:
            anova_type = cast(Literal[1, 2, 3], self.anova_type or 2)
            anova_frame = model.anova(anova_type, residual=True)
            term_rows = anova_frame[:-1]  # the JSON omits the row for the residuals
            yield OutputSection(fl.text.format_table(anova_frame, _SIGNIFICANT_DIGITS), {"anova": term_rows})
        if self.wald:
            test = model.wald_test(*self.wald)
            yield OutputSection(f"Wald test of {' and '.join(self.wald)}: {test}", {"wald": test})
        if self.estimate:
            yield _create_table_section("estimates", model.estimate(*self.estimate, level=level))
        if self.covariance:
            yield _create_table_section("covariance", model.covariance())
        if self.vif:
            yield _create_table_section("vif", model.compute_vif())
        if self.first_stage:
            if model.first_stage is None:
                raise fl.FitlineError("--first-stage requires instruments, as in 'y ~ x | price ~ cost'.")
            yield _create_table_section("first_stage", model.first_stage)
        if self.pre_trends:
            test = model.test_pre_trends(self.pre_trends)
            yield OutputSection(f"Joint test of the periods before the treatment: {test}", {"pre_trends": test})
        if self.importance:
            yield _create_table_section("importance", model.importance())
        if self.invert:
            inverse_predictions = model.invert(self.invert, level)
            observed_values = pl.Series("observed", self.invert)
            yield _create_table_section("inverted", inverse_predictions.insert_column(0, observed_values))

    def _create_marginal_sections(
        self, model: fl.Model, table: fl.Table, level: float, by: str | None
    ) -> Iterator[OutputSection]:
        assignments = (text.partition("=") for text in self.at or ())
        at = {name.strip(): [value.strip() for value in values.split(",")] for name, _, values in assignments}
        if self.effects or self.step:
            yield _create_table_section("effects", model.effects(table, level, by=by, step=self.step, at=at))
        if self.means:
            yield _create_table_section("means", model.means(table, self.means, by=by, at=at, level=level))
        if self.contrasts:
            contrasts = model.contrasts(
                table, self.contrasts, by=by, at=at, against=self.against, adjust=self.adjust, level=level
            )
            yield _create_table_section("contrasts", contrasts)


def _create_table_section(json_key: str, frame: pl.DataFrame) -> OutputSection:
    return OutputSection(fl.text.format_table(frame, _SIGNIFICANT_DIGITS), {json_key: frame})


@dataclass(frozen=True)
class TableFileOptions:
    """Options that write residuals, fixed effects or the training history to files."""

    topic: ClassVar[str] = "Tables to write"
    residuals: Annotated[Path | None, Option(metavar="FILE", help="Write each row's residual and influence.")] = None
    absorbed: Annotated[Path | None, Option(metavar="FILE", help="Write the fixed effect of each level.")] = None
    random_effects: Annotated[Path | None, Option(metavar="FILE", help="Write the random effects of each level.")] = (
        None
    )
    dfbetas: Annotated[bool, Option("--dfbetas", help="--residuals: add each row's influence on each coefficient.")] = (
        False
    )
    history: Annotated[Path | None, Option(metavar="FILE", help="gd: write the cost and coefficients by epoch.")] = None

    def __post_init__(self) -> None:
        if self.dfbetas and not self.residuals:
            raise fl.FitlineError("--dfbetas adds columns to the residuals file. Add --residuals FILE.")
        for path in (self.residuals, self.history, self.absorbed, self.random_effects):
            if path is not None:
                fl.check_output(path, kind="table")

    def write_files(self, model: fl.Model, train_table: fl.Table) -> None:
        """Write the requested files."""
        self.write_history(model.history)
        if self.absorbed:
            fixed_effects = model.absorbed
            if fixed_effects is None:
                raise fl.FitlineError("--absorbed requires a formula with fixed effects, such as 'y ~ x | firm'.")
            fl.write(fixed_effects, self.absorbed)
        if self.random_effects:
            modes = model.random_effects
            if modes is None:
                raise fl.FitlineError("--random-effects requires a formula with a term such as '(1 | school)'.")
            fl.write(modes, self.random_effects)
        if self.residuals:
            model.write_residuals(train_table, self.residuals, dfbetas=self.dfbetas)

    def write_history(self, history: pl.DataFrame | None) -> None:
        """Write the training history if --history was given. It may be that of a run that diverged."""
        if self.history and history is not None:
            fl.write(history, self.history)
