"""How the run time of each workload scales with ten times the rows, for each input format. There are no peers."""

import tempfile
from functools import partial
from pathlib import Path

import dask.dataframe
import numpy as np

import fitline as fl
from benchmarks import data
from benchmarks.timing import format_duration, measure_time, print_row, print_table_header

SMALL_ROW_COUNT = 100_000
LARGE_ROW_COUNT = 1_000_000
PERIOD_COUNT = 200
INPUT_FORMATS = ("Polars", "pandas", "Parquet", "CSV", "Dask")
PANEL_OPTIONS = {"order": "t", "panel": "unit"}
WORKLOADS = {
    "Huber": lambda source: fl.fit(source, "y ~ x1 + x2 + g", loss="huber"),
    "MM": lambda source: fl.fit(source, "y ~ x1 + x2", loss="mm"),
    "Quantile": lambda source: fl.fit(source, "y ~ x1 + x2 + g", loss=fl.Quantile(0.9)),
    "Fixed effects, two-way clustering": lambda source: fl.fit(
        source, "y ~ x1 + x2 | unit + t", se=fl.Cluster(["unit", "t"])
    ),
    "Instruments": lambda source: fl.fit(source, "y ~ x1 | x2 ~ x3", se="HC1"),
    "Wild bootstrap": lambda source: fl.fit(source, "y ~ x1 + x2", se=fl.WildBootstrap("g")),
    "Fit and contrasts": lambda source: fl.fit(source, "y ~ x1 * g").contrasts(source, "g"),
    "Lags in a panel, and a forecast": lambda source: fl.fit(
        source, "y ~ lag(y) + lag(y, 12)", **PANEL_OPTIONS
    ).forecast(source, 6),
    "Rolling windows in a panel": lambda source: fl.rolling(source, "y ~ x1 + x2", 50, **PANEL_OPTIONS),
}


def create_sources(row_count, directory):
    """Return the same panel data in each of `INPUT_FORMATS`, by format name."""
    entities, periods = np.divmod(np.arange(row_count), PERIOD_COUNT)
    frame = data.add_categorical_columns(data.generate_frame(row_count, 3), g=12).with_columns(unit=entities, t=periods)
    csv_path = Path(directory, f"{row_count}.csv")
    parquet_path = Path(directory, f"{row_count}.parquet")
    frame.write_csv(csv_path)
    frame.write_parquet(parquet_path)
    pandas_frame = frame.to_pandas()
    dask_frame = dask.dataframe.from_pandas(pandas_frame, npartitions=4).persist()
    return {"Polars": frame, "pandas": pandas_frame, "Parquet": parquet_path, "CSV": csv_path, "Dask": dask_frame}


def measure_scaling(run_workload, small_source, large_source):
    """Return a table cell with the time on `large_source`, and its ratio to the time on `small_source`."""
    small_seconds = measure_time(partial(run_workload, small_source), time_budget=0, delay=0).seconds
    large_seconds = measure_time(partial(run_workload, large_source), time_budget=0, delay=0).seconds
    return f"{format_duration(large_seconds)}, {large_seconds / small_seconds:.0f}×"


def main():
    title = f"Time at {LARGE_ROW_COUNT:,} rows, and its ratio to the time at {SMALL_ROW_COUNT:,}"
    print_table_header(title, "Workload", *INPUT_FORMATS)
    with tempfile.TemporaryDirectory() as directory:
        small_sources = create_sources(SMALL_ROW_COUNT, directory)
        large_sources = create_sources(LARGE_ROW_COUNT, directory)
        for workload, run_workload in WORKLOADS.items():
            cells = [measure_scaling(run_workload, small_sources[name], large_sources[name]) for name in INPUT_FORMATS]
            print_row(workload, *cells)
