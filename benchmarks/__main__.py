"""Run the named benchmark groups (default: all), each in a separate process, and print Markdown tables."""

import importlib
import os
import platform
import subprocess
import sys
import warnings
from importlib.metadata import version

GROUPS = (
    "quick",
    "fits",
    "edge_cases",
    "commands",
    "descent",
    "inference",
    "losses",
    "panels",
    "few_clusters",
    "time_series",
    "selection",
    "machine_learning",
    "analysis",
    "mixed",
    "mixed_accuracy",
    "sweep",
    "growth",
    "cluster",
    "sources",
    "scale",
    "accuracy",
    "calibration",
    "validity",
    "coverage",
    "search",
)
REPORTED_PACKAGES = (
    "numpy polars numba pandas scikit-learn scikit-learn-intelex polars-ds polars-ols statsmodels glum pyfixest "
    "within-py dask-ml pyspark"
)


def print_environment():
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}")
    print(", ".join(f"{name} {version(name)}" for name in REPORTED_PACKAGES.split()), flush=True)


def main(groups):
    unknown_groups = set(groups) - set(GROUPS)
    if unknown_groups:
        sys.exit(f"Unknown benchmark group: {', '.join(unknown_groups)}. Choose from {', '.join(GROUPS)}.")
    if len(groups) == 1:
        warnings.simplefilter("ignore")
        importlib.import_module(f"benchmarks.{groups[0]}").main()
        return
    print_environment()
    exit_codes = [subprocess.call([sys.executable, "-m", "benchmarks", group]) for group in groups or GROUPS]
    sys.exit(max(exit_codes))


if __name__ == "__main__":
    main(sys.argv[1:])
