"""An external sort, in bounded memory, of per-row values by a key column.

A keyed chunk has shape (2 + value_count, row_count): the real and imaginary parts of the sort keys, then the values.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, pairwise
from pathlib import Path

import numpy as np

from fitline.arrays import Floats, Ints
from fitline.data.batch import SortKeys
from fitline.data.table import Table
from fitline.errors import DataError
from fitline.output import TempDirectory

_MAX_BUFFERED_ELEMENTS = 4_000_000
_KEY_SAMPLE_STRIDE = 256  # every 256th key of a spilled run is sampled, to choose the output ranges


def validate_order_column(table: Table, name: str) -> None:
    """Raise `DataError` if the column passed as `order` contains text."""
    if table.get_schema(name).dtype == "text":
        raise DataError(
            f"`order` must be a numeric or date column, but `{name}` contains text. Convert it, or use another column."
        )


def prepend_sort_keys(keys: SortKeys, values: Floats | Sequence[Floats]) -> Floats:
    """Build a keyed chunk from `values`, shape (value_count, row_count). Rows with a missing key are dropped."""
    chunk: Floats = np.vstack([keys.real, keys.imag, *values])
    is_missing = np.isnan(chunk[0])
    return chunk[:, ~is_missing] if is_missing.any() else chunk


def extract_sort_keys(chunk: Floats) -> SortKeys:
    """Return the sort keys of a keyed chunk, shape (row_count,)."""
    keys: SortKeys = chunk[0] + 1j * chunk[1]
    return keys


def sort_by_key(chunks: Iterable[Floats]) -> Iterator[Floats]:
    """Sort the rows of keyed chunks, and yield them in new chunks. The sort is stable, and never splits a tie."""
    temp_directory = TempDirectory()
    run_paths: list[Path] = []
    key_samples: list[Floats] = []
    buffer: list[Floats] = []
    for chunk in chunks:
        buffer.append(chunk)
        if sum(buffered.size for buffered in buffer) > _MAX_BUFFERED_ELEMENTS:
            run = _sort_in_memory(buffer)
            buffer = []
            key_samples.append(run[0, ::_KEY_SAMPLE_STRIDE].copy())
            with temp_directory.reserve_path() as path, path.open("wb") as file:
                np.save(file, run.T.copy())
            run_paths.append(path)
    in_memory_runs = [_sort_in_memory(buffer)] if buffer else []
    if not run_paths:
        yield from in_memory_runs
        return
    for lower, upper in pairwise(_choose_key_boundaries(key_samples)):
        spilled_runs = (np.load(path, mmap_mode="r").T for path in run_paths)
        yield _sort_in_memory([_read_key_range(run, lower, upper) for run in chain(spilled_runs, in_memory_runs)])


def sum_ties(chunk: Floats) -> tuple[Floats, Ints]:
    """Sum the values of a sorted keyed chunk by key.

    Returns:
        The sums, shape (value_count, key_count), and the row count of each key, shape (key_count,).
    """
    row_count = chunk.shape[1]
    is_new_key = np.ones(row_count, dtype=bool)
    is_new_key[1:] = (chunk[:2, 1:] != chunk[:2, :-1]).any(axis=0)
    starts = np.flatnonzero(is_new_key)
    sums = chunk[2:] if is_new_key.all() else np.add.reduceat(chunk[2:], starts, axis=1)
    return sums, np.diff(starts, append=row_count)


def _choose_key_boundaries(key_samples: list[Floats]) -> list[float]:
    """Choose the boundaries of key ranges that each contain about as many rows as the first run."""
    samples_per_run = len(key_samples[0])
    sorted_samples = np.sort(np.concatenate(key_samples))
    return [-np.inf, *np.unique(sorted_samples[samples_per_run::samples_per_run]), np.inf]


def _sort_in_memory(chunks: list[Floats]) -> Floats:
    combined = np.concatenate(chunks, axis=1)
    has_imaginary_keys = combined[1].any()
    order = np.lexsort(combined[1::-1]) if has_imaginary_keys else np.argsort(combined[0], kind="stable")
    return combined.take(order, axis=1)


def _read_key_range(run: Floats, lower: float, upper: float) -> Floats:
    """Copy the rows of a sorted run with `lower` <= key < `upper`. An infinite `upper` is inclusive."""
    start = bisect_left(run[0], lower)
    stop = None if upper == np.inf else bisect_left(run[0], upper)
    return np.array(run[:, start:stop])
