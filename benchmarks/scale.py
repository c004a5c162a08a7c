"""Peak memory of end-to-end commands on a CSV file with a text column, at one size and at ten times that size."""

import os
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks import data
from benchmarks.timing import FITLINE_EXECUTABLE, print_row, print_table_header, run_command

ROW_COUNT = 1_000_000
LARGE_FILE_COPY_COUNT = 10
COMMANDS = (
    "fit DATA y~.",
    "fit DATA y",
    "fit DATA y~. --se HC3",
    "fit DATA y~. --folds 10",
    "fit DATA y~. --report REPORT",
    "fit DATA y~. --loss huber",
    "fit DATA y~x1+x2+x3+x4+x5+x6+x7+x8+x9+x10|zone",
    "check DATA y~.",
    "select DATA y",
    "predict MODEL DATA",
)


def measure_peak_memory(command, data_path, model_path):
    """Run one of `COMMANDS`, and return a table cell with its peak resident memory and its time.

    GNU time forks the command from a small process, so the memory of this process is not counted.
    """
    placeholders = {"DATA": data_path, "MODEL": model_path, "REPORT": os.devnull}
    arguments = [str(placeholders.get(token, token)) for token in command.split()]
    start = time.perf_counter()
    process = subprocess.run(
        ["/usr/bin/time", "-f", "%M", FITLINE_EXECUTABLE, *arguments],
        check=True,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    )
    seconds = time.perf_counter() - start
    peak_kibibytes = int(process.stderr.split()[-1])
    return f"{peak_kibibytes / 1024:.0f} MiB, {seconds:.1f} s"


def main():
    with tempfile.TemporaryDirectory() as directory:
        small_path = Path(directory, "small.csv")
        large_path = Path(directory, "large.csv")
        model_path = Path(directory, "model.json")
        frame = data.add_categorical_columns(data.generate_frame(ROW_COUNT, 10), zone=30)
        frame.write_csv(small_path)
        with large_path.open("wb") as file:
            for copy_index in range(LARGE_FILE_COPY_COUNT):
                frame.write_csv(file, include_header=copy_index == 0)
        run_command(FITLINE_EXECUTABLE, "fit", small_path, "y ~ .", "--save", model_path)

        data_paths = (small_path, large_path)
        file_sizes = (f"{path.stat().st_size / 1e6:,.0f} MB" for path in data_paths)
        print_table_header("Peak memory and time", "Command", *file_sizes)
        for command in COMMANDS:
            escaped_command = command.replace("|", r"\|")
            print_row(f"`{escaped_command}`", *(measure_peak_memory(command, path, model_path) for path in data_paths))
