"""The public functions for rolling-window regression."""

from pathlib import Path
from typing import TYPE_CHECKING

import polars as pl

from fitline.api.arguments import WeightsArgument, resolve_arguments
from fitline.api.files import check_output
from fitline.backends.registry import Data
from fitline.fitting.pipeline import plan_fit
from fitline.options.rows import Order
from fitline.output import PathLike
from fitline.timeseries.rolling import fit_rolling_windows
from fitline.validation import validate_integer

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def rolling(
    data: Data,
    formula: str,
    window: int | None = None,
    *,
    order: str | Order | None = None,
    panel: str | None = None,
    min_rows: int | None = None,
    weights: WeightsArgument = None,
    counts: WeightsArgument = None,
    keys: bool = False,
) -> pl.DataFrame:
    """Fit a regression on the rolling window that ends at each row, to show how the coefficients change over time.

    Args:
        data, formula, weights, counts: As in `fit`. The columns that the formula uses are loaded into memory.
        window: The window size in rows, including rows with missing values. None gives an expanding window.
        order: The time column. Defaults to row order.
        panel: The entity column. Each window contains rows of one entity.
        min_rows: The minimum number of complete rows for a window to be fitted. By default, it must be full.
        keys: Include the `order` and `panel` columns at the start of the result.

    Returns:
        One row for each input row, in input order: `n, coef[term], se[term], r2`, and `forecast`, which is the
        prediction of the row from the previous window. A statistic is NaN until the window is full, and where it is
        not estimable.

    Raises:
        FitlineError: As in `fit`; or time values repeat; or the formula has stateful transforms, such as spline().

    Example:
        >>> fl.rolling({"x": [1, 2, 3, 4], "y": [2, 4, 7, 11]}, "y ~ x", 2)["coef[x]"].round(9).to_list()
        [nan, 2.0, 3.0, 4.0]
    """
    if window is not None:
        validate_integer("window", window, 1)
    if min_rows is not None:
        validate_integer("min_rows", min_rows, 1)
    table, spec = resolve_arguments(data, formula, None, weights, counts, order=order, panel=panel)
    excluded_columns = (panel,) if panel else ()
    plan = plan_fit(table, spec, excluded=excluded_columns).merge_case_variants()
    return fit_rolling_windows(plan.problem, window, min_rows, with_keys=keys)


def plot_rolling(table: pl.DataFrame, path: PathLike | None = None) -> "Figure":
    """Plot each rolling-window coefficient over time, with its 95% confidence band.

    Args:
        table: The result of `rolling`. With `keys=True`, the x-axis is time and each entity has its own line.
        path: A .png or .svg file to also write the figure to.

    Returns:
        A matplotlib figure.

    Raises:
        FitlineError: The table is not from `rolling`, or the file cannot be written.

    Example:
        >>> figure = fl.plot_rolling(fl.rolling(houses, "price ~ area", 50), "slopes.png")
    """
    from fitline.reporting.plots import write_image
    from fitline.reporting.plots.series import plot_rolling_coefficients

    figure = plot_rolling_coefficients(table)
    if path is not None:
        check_output(path, (), "plot")
        write_image(figure, Path(path))
    return figure
