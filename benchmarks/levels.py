"""The time of each operation on a model with a large factor, relative to the time of its fit."""

import tempfile
from pathlib import Path

import fitline as fl
from benchmarks import data
from benchmarks.timing import format_duration, measure_time, print_row, print_table_header

ROW_COUNT = 60_000
LEVEL_COUNTS = (150, 1500)
FORMULA = "y ~ x1 + x2 + store"


def measure_operations(level_count, path):
    """Return the cells of one table row."""
    frame = data.add_categorical_columns(data.generate_frame(ROW_COUNT, 2), store=level_count)
    model, fit_seconds = measure_time(lambda: fl.fit(frame, FORMULA), time_budget=0)
    operations = (lambda: model.effects(frame), lambda: model.check(frame), lambda: model.save(path))
    ratios = [measure_time(operation, time_budget=0).seconds / fit_seconds for operation in operations]
    return [format_duration(fit_seconds), *(f"{ratio:.1f}×" for ratio in ratios), f"{path.stat().st_size / 1e6:.2g} MB"]


def main():
    title = f"A large factor in {ROW_COUNT:,} rows"
    print_table_header(title, "Levels", "`fit`", "`effects`", "`check`", "`save`", "File size")
    with tempfile.TemporaryDirectory() as directory:
        for level_count in LEVEL_COUNTS:
            print_row(f"{level_count:,}", *measure_operations(level_count, Path(directory, "model.json")))
