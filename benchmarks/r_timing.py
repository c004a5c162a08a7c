"""Time peers that are written in R. `Rscript` must be on the PATH, with the packages that a benchmark loads."""

import json
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import timing
from benchmarks.timing import Measurement, format_peer_label, measure_time, print_comparison, run_command

_SCRIPT_TEMPLATE = """
suppressMessages({{ {setup} }})
run_peer <- function() {{ {expression} }}
durations <- c()
repeat {{
  start <- Sys.time()
  result <- suppressWarnings(suppressMessages(run_peer()))
  durations <- c(durations, as.numeric(Sys.time() - start, units = "secs"))
  if (durations[1] >= {timing.SINGLE_RUN_SECONDS}) break
  if (length(durations) < {timing.MIN_RUN_COUNT}) next
  if (sum(durations) >= {timing.DEFAULT_TIME_BUDGET} || length(durations) >= {timing.MAX_RUN_COUNT}) break
}}
cat(jsonlite::toJSON(list(seconds = min(durations), result = as.numeric(result)), digits = NA))
"""


class RPeer(NamedTuple):
    """R code that reads the data frame `d`: an untimed setup, and the timed expression."""

    setup: str
    expression: str


def measure_time_in_r(columns, peer):
    """Time an `RPeer`. `columns` maps names to the numeric values that make up `d`."""
    with tempfile.TemporaryDirectory() as directory:
        column_readers = []
        for name, values in columns.items():
            np.asarray(values, dtype=np.float64).tofile(Path(directory, name))
            column_readers.append(f'{name} = readBin("{directory}/{name}", "double", {len(values)})')
        setup = f"d <- data.frame({', '.join(column_readers)}); {peer.setup}"
        script_path = Path(directory, "peer.R")
        script_path.write_text(_SCRIPT_TEMPLATE.format(setup=setup, expression=peer.expression, timing=timing))
        output = json.loads(run_command("Rscript", script_path))
    return Measurement(output["result"], output["seconds"][0])


def compare_speed_with_r(workload, run_fitline, columns, r_peers, python_peers, *, target_speedup, tolerance=1e-4):
    """Like `timing.compare_speed`, with an additional `RPeer` for each name in `r_peers`."""
    fitline_run = measure_time(run_fitline)
    peer_runs = {name: measure_time_in_r(columns, peer) for name, peer in r_peers.items()}
    peer_runs |= {name: measure_time(run_peer) for name, run_peer in python_peers.items()}
    peer_seconds = {
        format_peer_label(name, fitline_run.result, peer_run.result, tolerance): peer_run.seconds
        for name, peer_run in peer_runs.items()
    }
    print_comparison(workload, fitline_run.seconds, peer_seconds, target_speedup=target_speedup)
