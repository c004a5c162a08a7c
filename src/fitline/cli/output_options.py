"""Options for printing and saving models and result tables."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, ClassVar

import polars as pl
from typer import Option

import fitline as fl
from fitline.cli.options import JsonOption
from fitline.cli.terminal import print_json, print_notice, print_result

OutputPathOption = Annotated[Path | None, Option("-o", "--out", metavar="FILE", help="Write the table to a file.")]


@dataclass(frozen=True)
class OutputSection:
    """A section that follows the model summary, in both output formats."""

    text: str
    json_entries: Mapping[str, object] = field(default_factory=dict)


@dataclass(frozen=True)
class OutputOptions:
    """Options for printing and saving a model."""

    topic: ClassVar[str] = "Output"
    save: Annotated[Path | None, Option(metavar="FILE", help="Save the model as JSON.")] = None
    sums: Annotated[
        bool | None,
        Option(
            "--sums/--no-sums",
            help="Save the sufficient statistics that `update` needs. Default: unless they would disclose a row.",
        ),
    ] = None
    full: Annotated[bool, Option("--all", help="Show every coefficient and every note in full.")] = False
    level: Annotated[float, Option(help="The confidence level.")] = 0.95
    json: JsonOption = False

    def write_output(
        self, model: fl.Model, sections: Sequence[OutputSection] = (), prediction_error: fl.Miss | None = None
    ) -> None:
        """Save the model if --save was given, and print its summary followed by `sections`."""
        if self.save:
            model.save(self.save, sums=self.sums)
        if self.json:
            self._print_model_json(model, sections)
        else:
            print_result(
                model.summary(full=self.full, level=self.level, miss=prediction_error),
                model.training_summary(full=self.full),
                *(section.text for section in sections),
            )
        if self.save:
            print_notice(f"Saved the model to {self.save}.")

    def _print_model_json(self, model: fl.Model, sections: Sequence[OutputSection]) -> None:
        entries: dict[str, object] = {
            "formula": model.formula,
            "coefficients": model.coefficients(self.level),
            "stats": model.stats,
            "notes": model.notes,
        }
        instrument_tests = model.instruments
        if instrument_tests is not None:
            entries["instruments"] = instrument_tests
            entries["first_stage"] = model.first_stage
        variance_components = model.variance_components
        if variance_components is not None:
            entries["variance_components"] = variance_components
        if model.ar_coefficients:
            entries["ar_coefficients"] = model.ar_coefficients
        for section in sections:
            entries.update(section.json_entries)
        print_json(entries)


def write_table_output(table: pl.DataFrame, output_path: Path | None, *, as_json: bool) -> None:
    """Write `table` to `output_path`, or print it if that is None. JSON is printed in either case."""
    if output_path:
        fl.write(table, output_path)
    if as_json:
        print_json(table)
    elif not output_path:
        print_result(fl.text.format_table(table))
