"""Synthetic data, and the command line as a function."""

import datetime
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from hypothesis import settings

settings.register_profile("quick", max_examples=int(os.environ.get("EXAMPLES", "40")), deadline=None, derandomize=True)
settings.load_profile("quick")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def frame(rng):
    """300 rows with a column of every kind. `y` is positive."""
    row_count = 300
    a = rng.uniform(1, 9, row_count)
    b = rng.normal(50, 5, row_count)
    zone = rng.integers(0, 3, row_count)
    return pl.DataFrame(
        {
            "a": a,
            "b": b,
            "rooms": rng.integers(1, 6, row_count),
            "zone": np.array(["east", "north", "west"])[zone],
            "lift": rng.random(row_count) < 0.4,
            "sold": [
                datetime.date(2020, 1, 1) + datetime.timedelta(int(days)) for days in rng.permutation(900)[:row_count]
            ],
            "firm": rng.integers(0, 40, row_count),
            "w": rng.uniform(0.5, 2, row_count),
            "y": 10 + 2 * a + 0.3 * b + zone + rng.standard_normal(row_count),
        }
    )


@pytest.fixture
def program():
    return str(Path(sys.executable).with_name("fitline"))


@pytest.fixture
def cli(program, frame, tmp_path):
    """Return a function that runs the program in a directory that has `frame` as rows.csv."""
    frame.write_csv(tmp_path / "rows.csv")

    def run(*arguments, status=0, **options):
        result = subprocess.run(
            [program, *map(str, arguments)], cwd=tmp_path, capture_output=True, text=True, **options
        )
        assert result.returncode == status, result.stderr
        assert "Traceback" not in result.stderr
        return result

    return run


@pytest.fixture(params=["numpy", "compiled"])
def each_engine(request, monkeypatch):
    """Run a test once with NumPy and once with the compiled kernels, whatever the size of its data."""
    min_element_count = 0 if request.param == "compiled" else 2**62
    monkeypatch.setattr("fitline.linalg.engine.MIN_JIT_ELEMENT_COUNT", min_element_count)
    monkeypatch.setattr("fitline.linalg.demeaning._MIN_JIT_ENTRIES", min_element_count)


@pytest.fixture(autouse=True)
def wide_terminal(monkeypatch):
    """Text fits the terminal, so tests must not depend on the one that they run in."""
    monkeypatch.setenv("COLUMNS", "1000")
