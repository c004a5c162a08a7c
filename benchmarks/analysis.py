"""The time of applied analyses, relative to that of the plain fit of the same features."""

import numpy as np
import polars as pl

import fitline as fl
from benchmarks import data
from benchmarks.timing import measure_time, print_row, print_table_header

FEATURES = "x1 + x2 + x3 + zone"
ROW_COUNTS = (1000, 1_000_000)


def measure_relative_times(row_count):
    frame = data.add_categorical_columns(data.generate_frame(row_count, 4), zone=5)
    index = pl.int_range(row_count)
    frame = frame.with_columns(pl.col("y").abs(), t=index, unit=index // 10, period=index % 10, w=1 + index % 3)
    frame = frame.with_columns(treated=pl.col("unit") % 2, z=np.random.default_rng(0).normal(size=row_count))
    model = fl.fit(frame, f"y ~ {FEATURES}")
    survey = fl.Survey("zone", "unit")
    analyses = {
        "plain": lambda: fl.fit(frame, f"y ~ {FEATURES}"),
        "`log10(y + 1)`": lambda: fl.fit(frame, f"log10(y + 1) ~ {FEATURES}"),
        "`I(y / w)`": lambda: fl.fit(frame, f"I(y / w) ~ {FEATURES}"),
        "`lead`": lambda: fl.fit(frame, f"y ~ {FEATURES} + lead(x4)", order="t"),
        "Event study": lambda: fl.fit(frame, "y ~ C(period, ref=4):treated | unit + period").test_pre_trends(),
        "Survey": lambda: fl.fit(frame, f"y ~ {FEATURES}", weights="w", se=survey),
        "Deming": lambda: fl.fit(frame, "y ~ x1", loss=fl.Deming()),
        "Weak instruments": lambda: fl.fit(frame, "y ~ x1 + x2 + zone | x3 ~ z + w"),
        "`means` with `at`": lambda: model.means(frame, "zone", at={"x1": [0, 1]}),
        "`effects` with `at`": lambda: model.effects(frame, at={"x1": [0, 1]}),
        "Dunnett": lambda: model.contrasts(frame, "zone", against="reference", adjust="dunnett"),
        "VIF": model.compute_vif,
    }
    seconds = {name: measure_time(run, time_budget=0.3, delay=0).seconds for name, run in analyses.items()}
    plain_seconds = seconds.pop("plain")
    return {name: value / plain_seconds for name, value in seconds.items()}


def main():
    print_table_header("Time relative to the plain fit", "Analysis", *(f"{count:,} rows" for count in ROW_COUNTS))
    results = [measure_relative_times(row_count) for row_count in ROW_COUNTS]
    for name in results[0]:
        print_row(name, *(f"{ratios[name]:.1f}×" for ratios in results))
