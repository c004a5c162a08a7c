"""Commands for exploring data and examples: `play`, `example` and `describe`."""

import tempfile
import webbrowser
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import fitline as fl
from fitline.cli.options import DataArgument, InputOptions, JsonOption, validate_output_paths
from fitline.cli.terminal import print_json, print_notice, print_result


def run_play(
    input_options: InputOptions,
    data: Annotated[str | None, Argument(metavar="[DATA]", help="A file. Default: synthetic examples.")] = None,
    formula: Annotated[
        str | None, Argument(metavar="[FORMULA]", help="Such as 'price ~ area', or the target's name.")
    ] = None,
    output_path: Annotated[
        Path | None, Option("-o", "--out", metavar="FILE", help="Write the page to this file instead of opening it.")
    ] = None,
) -> None:
    """Open an interactive page that fits a line by gradient descent.

    \b
    Examples:
      fitline play
      fitline play houses.csv 'price ~ area' -o playground.html
    """
    if data is not None and formula is None:
        raise fl.FitlineError("FORMULA is required with DATA, as in: fitline play houses.csv 'price ~ area'.")
    table = None if data is None else input_options.scan_files(data)
    input_paths = () if table is None else table.paths
    validate_output_paths(input_paths, output_path)
    page_path = output_path or Path(tempfile.mkdtemp(prefix="fitline-"), "playground.html")
    fl.playground(table, formula, page_path)
    print_notice(f"Wrote the playground to {page_path}.")
    if output_path is None:
        is_opened = webbrowser.open(page_path.as_uri())
        if not is_opened:
            print_notice("Could not start a web browser. Open the file in a browser manually.")


def run_example(
    name: Annotated[fl.ExampleName, Argument(metavar="NAME", help="houses, snowfall, cities or advertising.")],
) -> None:
    """Print a synthetic example data set as CSV.

    \b
    Example:
      fitline example houses > houses.csv
    """
    print_result(fl.example(name).read_text(encoding="utf-8").rstrip())


def run_describe(data: DataArgument, input_options: InputOptions, json: JsonOption = False) -> None:
    """Summarize each column, and list the inferred parsing decisions.

    \b
    Example:
      fitline describe houses.csv
    """
    description = fl.describe(input_options.scan_files(data))
    if json:
        print_json(description)
    else:
        print_result(description)
