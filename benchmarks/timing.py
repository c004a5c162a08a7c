"""Time fitline and its peers on one workload, check that their results agree, and print Markdown table rows."""

import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

FITLINE_EXECUTABLE = str(Path(sys.executable).with_name("fitline"))
TARGET_MISSED_SUFFIX = " **missed**"
SINGLE_RUN_SECONDS = 10
MIN_RUN_COUNT = 4
MAX_RUN_COUNT = 200
DEFAULT_TIME_BUDGET = 1.5
_COMPARISON_COLUMNS = ("Workload", "fitline", "Fastest peer", "Speedup", "Target", "Other peers")


class Measurement(NamedTuple):
    """A function's return value and its minimum run time."""

    result: Any
    seconds: float


def measure_time(function, time_budget=DEFAULT_TIME_BUDGET, delay=0.25):
    """Call `function` repeatedly: a warm-up and at least three more runs, or once if that takes `SINGLE_RUN_SECONDS`.

    Args:
        time_budget: Seconds after the warm-up during which further runs start.
        delay: Seconds to sleep first, so that the previous library's threads stop busy-waiting.
    """
    time.sleep(delay)
    durations = []
    while True:
        start = time.perf_counter()
        result = function()
        durations.append(time.perf_counter() - start)
        if _has_enough_runs(durations, time_budget):
            return Measurement(result, min(durations))


def _has_enough_runs(durations, time_budget):
    if durations[0] >= SINGLE_RUN_SECONDS:
        return True
    if len(durations) < MIN_RUN_COUNT:
        return False
    return sum(durations[1:]) >= time_budget or len(durations) >= MAX_RUN_COUNT


def format_duration(seconds):
    if seconds >= 0.9995:  # In milliseconds, this would round to 1e+03.
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.3g} ms"


def print_table_header(title, *column_names):
    """Print a heading and a header row. The default columns are those of `print_comparison`."""
    column_names = column_names or _COMPARISON_COLUMNS
    print(f"\n### {title}\n")
    print_row(*column_names)
    print("|" + "---|" * len(column_names))


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def format_peer_label(name, fitline_result, peer_result, tolerance):
    """Return the peer's name, with a flag if its result differs by over `tolerance` times fitline's largest value."""
    if tolerance is None:
        return name
    fitline_values = np.ravel(np.asarray(fitline_result, dtype=float))
    peer_values = np.ravel(np.asarray(peer_result, dtype=float))
    if fitline_values.shape == peer_values.shape:
        max_difference = np.abs(fitline_values - peer_values).max()
        if max_difference <= tolerance * np.abs(fitline_values).max():
            return name
    return f"{name} (disagrees)"


def compare_speed(workload, run_fitline, peers, *, target_speedup, tolerance=1e-6):
    """Time fitline and each peer, and print one row.

    Args:
        workload: The row's label.
        peers: A function without arguments for each peer name. It returns the same numbers as `run_fitline`.
        target_speedup: The required ratio of the fastest peer's time to fitline's.
        tolerance: The relative tolerance for the results, or None to skip the check.
    """
    fitline_run = measure_time(run_fitline)
    peer_seconds = {}
    for name, run_peer in peers.items():
        peer_run = measure_time(run_peer)
        peer_seconds[format_peer_label(name, fitline_run.result, peer_run.result, tolerance)] = peer_run.seconds
    print_comparison(workload, fitline_run.seconds, peer_seconds, target_speedup=target_speedup)


def print_comparison(workload, fitline_seconds, peer_seconds, *, target_speedup):
    """Print one row with fitline's speedup over the fastest peer. `peer_seconds` maps names to times."""
    sorted_names = sorted(peer_seconds, key=peer_seconds.get)
    fastest_peer, *other_peers = (f"{name} {format_duration(peer_seconds[name])}" for name in sorted_names)
    speedup = min(peer_seconds.values()) / fitline_seconds
    speedup_text = f"{speedup:.2f}×" if speedup < 5 else f"{speedup:.1f}×"
    target_text = f"{target_speedup:g}×"
    if speedup < target_speedup:
        target_text += TARGET_MISSED_SUFFIX
    print_row(
        workload, format_duration(fitline_seconds), fastest_peer, speedup_text, target_text, ", ".join(other_peers)
    )


def run_command(*command, **options):
    """Run a subprocess and return its standard output. Raise if it fails."""
    return subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True, **options).stdout
