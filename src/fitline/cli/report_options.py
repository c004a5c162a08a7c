"""The option group for the HTML report and plots."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar

from typer import Option

import fitline as fl
from fitline.cli.job import TrainingJob
from fitline.cli.terminal import print_notice


@dataclass(frozen=True)
class ReportOptions:
    """Options for the HTML report and the plot."""

    topic: ClassVar[str] = "Report and plots"
    report: Annotated[Path | None, Option(metavar="FILE", help="Write a report as one HTML file.")] = None
    plot: Annotated[Path | None, Option(metavar="FILE", help="Write a plot as PNG or SVG.")] = None
    kind: Annotated[fl.PlotKind, Option(help="The type of plot for --plot.")] = "fit"
    column: Annotated[str | None, Option(metavar="NAME", help="The feature, period or term that --kind shows.")] = None
    by: Annotated[
        str | None, Option(metavar="COLUMN", help="The grouping column for --plot, --effects, --means and --contrasts.")
    ] = None

    def __post_init__(self) -> None:
        if self.plot is None and self.kind != "fit":
            raise fl.FitlineError("--kind applies only to a plot. Add --plot FILE.")
        if self.plot is not None:
            fl.check_output(self.plot, kind="plot")

    def write_files(
        self, model: fl.Model, job: TrainingJob, validation: fl.Validation | None = None, *, is_loaded: bool = False
    ) -> None:
        """Write the plot and the report, if they were requested.

        Args:
            is_loaded: Whether the model was loaded from a file. The running command then did not fit it, so the
                report cannot derive the commands of its recommendations from that command.
        """
        level = job.context.params.get("level", 0.95)
        if self.plot:
            model.plot(
                job.train_table, self.kind, level=level, column=self.column, by=self.by, path=self.plot, order=job.order
            )
            print_notice(f"Wrote the plot to {self.plot}.")
        if self.report:
            command = job.format_command(None) if is_loaded else job.format_command
            model.report(
                job.train_table,
                self.report,
                test=job.test_table,
                order=job.order,
                validation=validation,
                command=command,
                level=level,
            )
            print_notice(f"Wrote the report to {self.report}.")
