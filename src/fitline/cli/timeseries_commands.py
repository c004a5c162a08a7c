"""`fitline forecast` and `fitline rolling`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import fitline as fl
from fitline.cli.options import (
    DataArgument,
    FormulaArgument,
    InputOptions,
    JsonOption,
    ModelArgument,
    TimeOptions,
    WeightOptions,
    validate_output_paths,
)
from fitline.cli.output_options import OutputPathOption, write_table_output
from fitline.cli.terminal import print_notice

_MAX_PRINTED_ROWS = 100


def run_forecast(
    model_path: ModelArgument,
    history: Annotated[str, Argument(metavar="HISTORY", help="The observed data.", show_default=False)],
    input_options: InputOptions,
    steps: Annotated[int | None, Option(help="The forecast horizon, in periods.")] = None,
    future: Annotated[str | None, Option(metavar="FILE", help="Data with future time values and features.")] = None,
    level: Annotated[float, Option(help="The confidence level of the prediction intervals.")] = 0.95,
    output_path: OutputPathOption = None,
    json: JsonOption = False,
) -> None:
    """Forecast future periods, with prediction intervals.

    \b
    Examples:
      fitline fit sales.csv 'log(sales) ~ month + season(month, 3) + log(lag(sales))' --order month --save model.json
      fitline forecast model.json sales.csv --steps 12
      fitline forecast model.json sales.csv --future prices.csv -o forecast.csv
    """
    if (steps is None) == (future is None):
        raise fl.FitlineError("Specify exactly one of --steps N and --future FILE.")
    history_table = input_options.scan_files(history)
    input_paths = [model_path, *history_table.paths]
    steps_or_future_table: int | fl.Table = steps or 0
    if future:
        future_table = input_options.scan_files(future)
        input_paths.extend(future_table.paths)
        steps_or_future_table = future_table
    validate_output_paths(input_paths, output_path)
    forecasts = fl.load(model_path).forecast(history_table, steps_or_future_table, level)
    write_table_output(forecasts, output_path, as_json=json)


def run_rolling(
    data: DataArgument,
    formula: FormulaArgument,
    time_options: TimeOptions,
    weight_options: WeightOptions,
    input_options: InputOptions,
    window: Annotated[int | None, Option(help="The window size in rows. Default: an expanding window.")] = None,
    min_rows: Annotated[int | None, Option(help="The minimum number of complete rows to fit a window.")] = None,
    plot: Annotated[Path | None, Option(metavar="FILE", help="Plot each coefficient over time, as PNG or SVG.")] = None,
    output_path: OutputPathOption = None,
    json: JsonOption = False,
) -> None:
    """Fit a rolling window, to track the coefficients over time.

    \b
    Example:
      fitline rolling sales.csv 'sales ~ price' --window 24 --order month --plot slopes.png -o slopes.csv
    """
    table = input_options.scan_files(data)
    validate_output_paths(table.paths, output_path, plot)
    result = fl.rolling(
        table,
        formula,
        window,
        order=time_options.create_order(),
        panel=time_options.panel,
        min_rows=min_rows,
        weights=weight_options.weights,
        counts=weight_options.counts,
        keys=True,
    )
    if plot:
        fl.plot_rolling(result, plot)
        print_notice(f"Wrote the plot to {plot}.")
    is_text_output = output_path is None and not json
    if is_text_output and result.height > _MAX_PRINTED_ROWS:
        print_notice(f"Showing the last {_MAX_PRINTED_ROWS} of {result.height:,} rows. To write all, add -o FILE.")
        result = result.tail(_MAX_PRINTED_ROWS)
    write_table_output(result, output_path, as_json=json)
