"""The training and test data of a command that fits a model, and the evaluations that use them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Context, Option

import fitline as fl
from fitline.cli.formatting import format_cli_command
from fitline.cli.options import CrossValidationOptions, InputOptions
from fitline.cli.output_options import OutputSection

TestSetOption = Annotated[
    str | None, Option(metavar="FRACTION|FILE", help="Evaluate on a test set: a fraction such as 0.2, or a file.")
]

_MAX_SMALL_ELEMENT_COUNT = 3_000_000  # up to this design matrix size, an extra pass takes negligible time


@dataclass(frozen=True)
class TrainingJob:
    """The data of a running command.

    Attributes:
        order: The time column.
        context: The parsed command line.
    """

    train_table: fl.Table
    test_table: fl.Table | None
    order: str | None
    context: Context

    @staticmethod
    def from_options(
        context: Context,
        data: str,
        test: str | None,
        input_options: InputOptions,
        validation_options: CrossValidationOptions,
    ) -> "TrainingJob":
        """Open the data, and split off or open the test set that `test`, the value of --test, specifies."""
        table = input_options.scan_files(data)
        order = validation_options.order
        if test is None:
            return TrainingJob(table, None, order, context)
        test_fraction = _parse_test_fraction(test)
        if test_fraction is None:
            return TrainingJob(table, input_options.scan_files(test), order, context)
        train_table, test_table = fl.split(
            table, test_fraction, groups=validation_options.groups, order=order, seed=validation_options.seed, lazy=True
        )
        return TrainingJob(train_table, test_table, order, context)

    @property
    def input_paths(self) -> list[Path]:
        """The files that the job reads."""
        test_paths = () if self.test_table is None else self.test_table.paths
        return [*self.train_table.paths, *test_paths]

    def format_command(self, recommendation: fl.Cure | None) -> str:
        """Format the running command, or the command that applies a recommendation."""
        return format_cli_command(self.context, recommendation)

    def evaluate_test_set(self, model: fl.Model) -> list[OutputSection]:
        """Return a section that compares the training and test metrics, or no section if there is no test set."""
        if self.test_table is None:
            return []
        holdout = model.holdout(self.train_table, self.test_table)
        return [OutputSection(str(holdout), {"test": holdout.held_out})]

    def estimate_prediction_error(
        self, model: fl.Model, validation: fl.Validation | None = None, *, has_report: bool
    ) -> fl.Miss | None:
        """Estimate the out-of-sample error. Return None for large data, unless an option or a search requests it."""
        is_requested = has_report or self.test_table is not None or validation is not None
        if is_requested or model.validation is not None or _has_small_design(model):
            return model.expected_miss(self.train_table, test=self.test_table, validation=validation)
        return None

    def summarize_diagnostics(self, model: fl.Model) -> OutputSection:
        """Return a one-line summary of the diagnostic checks, which are skipped for large data."""
        if not _has_small_design(model):
            return OutputSection(
                "To check the assumptions, which takes another pass over the data, run `fitline check`."
            )
        checks = model.check(self.train_table, order=self.order, remedies=False)
        text = checks.line()
        if any(check.verdict in ("warn", "fail") for check in checks.values()):
            text += " For recommendations, run `fitline check` with the same data and model options."
        return OutputSection(fl.text.wrapped(text))


def _has_small_design(model: fl.Model) -> bool:
    return model.stats.n * len(model.coef) <= _MAX_SMALL_ELEMENT_COUNT


def _parse_test_fraction(text: str) -> float | None:
    """Parse a fraction such as 0.2 or 20%. Return None if `text` names an existing file or is not a number."""
    if Path(text).exists():
        return None
    try:
        number = float(text.removesuffix("%"))
    except ValueError:
        return None
    return number / 100 if text.endswith("%") else number
