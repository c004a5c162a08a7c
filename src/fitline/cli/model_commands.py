"""Commands that use a saved model: `predict`, `evaluate`, `update` and `export`."""

import csv
import re
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import fitline as fl
from fitline.cli.options import (
    DataArgument,
    InputOptions,
    JsonOption,
    ModelArgument,
    WeightOptions,
    validate_output_paths,
)
from fitline.cli.output_options import OutputOptions
from fitline.cli.terminal import print_json, print_notice, print_result

_ASSIGNMENT_PATTERN = r"[^/\\*]+=[^*]*$"  # NAME=VALUE, but not a glob or a path such as data/year=2021


def run_predict(
    model_path: ModelArgument,
    data: Annotated[
        list[str],
        Argument(
            metavar="DATA | NAME=VALUE...",
            help="A file, a glob, - for standard input, or the values of one row.",
            show_default=False,
        ),
    ],
    input_options: InputOptions,
    output_path: Annotated[
        Path | None,
        Option(
            "-o", "--out", metavar="FILE", help="CSV, TSV, Parquet, Arrow, JSON Lines or xlsx. Default: CSV on stdout."
        ),
    ] = None,
    level: Annotated[float, Option(help="The confidence level of the intervals.")] = 0.95,
    weights: Annotated[str | None, Option(metavar="COLUMN", help="The precision weights of the new rows.")] = None,
) -> None:
    """Add predictions and their intervals to each row.

    \b
    Examples:
      fitline predict model.json new.csv -o priced.csv
      fitline predict model.json area=120 zone=rural
      cat new.csv | fitline predict model.json - --level 0.9
      fitline predict model.json 'parts/*.parquet' --scheduler tcp://head:8786 -o 'priced/*.parquet'
    """
    if str(output_path) == "-":
        output_path = None
    validate_output_paths([model_path], output_path)
    model = fl.load(model_path)
    is_inline_row = all(_is_assignment(argument) for argument in data)
    with tempfile.TemporaryDirectory() as temporary_directory:
        if is_inline_row:
            _validate_assigned_names(data, [*model.input_columns, *([weights] if weights else [])])
            table = _create_row_table(data, Path(temporary_directory, "row.csv"), input_options)
        else:
            table = input_options.scan_files(data[0] if len(data) == 1 else data)
        if is_inline_row and output_path is None:
            print_result(fl.text.format_table(model.intervals(table, level, weights=weights)))
        else:
            model.write_predictions(table, output_path or sys.stdout.buffer, level, weights=weights)
    for note in table.get_notes():
        print_notice(note)


def _is_assignment(argument: str) -> bool:
    """Return whether `argument` has the form NAME=VALUE and is not an existing path."""
    return re.match(_ASSIGNMENT_PATTERN, argument) is not None and not Path(argument).exists()


def _validate_assigned_names(assignments: list[str], column_names: list[str]) -> None:
    known_names = {name.casefold() for name in column_names}
    for assignment in assignments:
        name = assignment.partition("=")[0].strip()
        if name.casefold() not in known_names:
            raise fl.FitlineError(f"The model has no column `{name}`. Its columns are {', '.join(column_names)}.")


def _create_row_table(assignments: list[str], temporary_path: Path, input_options: InputOptions) -> fl.Table:
    """Create a one-row table from NAME=VALUE pairs. It is written to a file, so that it is parsed like any file."""
    pairs = [assignment.split("=", 1) for assignment in assignments]
    with temporary_path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter="\t")
        writer.writerow(name for name, _ in pairs)
        writer.writerow(value for _, value in pairs)
    tsv_options = replace(input_options, separator="\t", header=True)
    return tsv_options.scan_files(str(temporary_path))


def run_evaluate(
    model_path: ModelArgument,
    data: DataArgument,
    input_options: InputOptions,
    weight_options: WeightOptions,
    json: JsonOption = False,
) -> None:
    """Compute a model's error metrics on labeled data.

    \b
    Example:
      fitline evaluate model.json last_month.csv
    """
    model = fl.load(model_path)
    table = input_options.scan_files(data)
    scores = model.evaluate(table, weights=weight_options.weights, counts=weight_options.counts)
    if json:
        print_json(scores)
    else:
        print_result(scores)


def run_update(
    model_path: ModelArgument,
    data: DataArgument,
    input_options: InputOptions,
    weight_options: WeightOptions,
    output_options: OutputOptions,
) -> None:
    """Update a model with new rows, without its training data.

    \b
    Example:
      fitline update model.json march.csv --save model.json
    """
    table = input_options.scan_files(data)
    validate_output_paths(table.paths, output_options.save)
    model = fl.load(model_path)
    updated_model = model.update(table, weights=weight_options.weights, counts=weight_options.counts)
    output_options.write_output(updated_model)
    if output_options.save is None:
        print_notice(f"{model_path} is unchanged. To save the updated model, add --save FILE.")


def run_merge(
    model_paths: Annotated[
        list[Path], Argument(metavar="MODEL...", help="Files written by --save.", show_default=False)
    ],
    output_options: OutputOptions,
) -> None:
    """Combine models of separate rows into the model of all their rows.

    \b
    Example:
      fitline merge north.json south.json --save model.json
    """
    validate_output_paths(model_paths, output_options.save)
    output_options.write_output(fl.merge_models([fl.load(path) for path in model_paths]))


def run_export(
    model_path: ModelArgument,
    sql: Annotated[str, Option(metavar="TABLE", help="The database table to predict.", show_default=False)],
    dialect: Annotated[fl.SqlDialect, Option(help="The SQL dialect.")] = "duckdb",
    schema: Annotated[str | None, Option(metavar="NAME", help="The table's schema.")] = None,
    name: Annotated[str, Option(metavar="COLUMN", help="The name of the prediction column.")] = "prediction",
) -> None:
    """Print a SQL query that computes a model's predictions.

    \b
    Example:
      fitline export model.json --sql houses --dialect sqlite | sqlite3 houses.db
    """
    query = fl.load(model_path).to_sql(sql, dialect=dialect, schema=schema, name=name) + ";"
    print(fl.text.printable(query) if sys.stdout.isatty() else query)
