"""An ordered parallel map with a bounded queue, and the thread limits and fork handling that it needs."""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import cache
from itertools import chain, islice
from typing import Any, TypeVar

import numpy as np
import polars as pl

from fitline.errors import FitlineError
from fitline.process_state import SharedOverride

Item = TypeVar("Item")
Result = TypeVar("Result")

_MMAP_THRESHOLD_BYTES = 16_000_000
_POLARS_PROBE_TIMEOUT_SECONDS = 2.0


def get_core_count() -> int:
    """Return the number of cores in the process's CPU affinity, or OMP_NUM_THREADS if that is smaller."""
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    thread_limit = os.environ.get("OMP_NUM_THREADS", "")
    if thread_limit.isdecimal() and int(thread_limit) > 0:
        return min(core_count, int(thread_limit))
    return core_count


@cache
def _get_blas_controller() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


use_single_blas_thread = SharedOverride(lambda: _get_blas_controller().limit(limits=1)).apply

_idle_pools: dict[int, ThreadPoolExecutor] = {}  # by thread count


def _create_pool(thread_count: int) -> ThreadPoolExecutor:
    # Freeing a block this large raises glibc's dynamic mmap threshold (see mallopt(3)). Threads then reuse a batch's
    # memory for the next batch instead of returning it to the operating system. The block is never accessed.
    np.empty(_MMAP_THRESHOLD_BYTES, dtype=np.uint8)
    return ThreadPoolExecutor(thread_count)


@contextmanager
def _acquire_pool(thread_count: int) -> Iterator[ThreadPoolExecutor]:
    """Reuse the idle pool, because starting threads takes about 0.5 ms. A nested pass gets a separate pool."""
    pool = _idle_pools.pop(thread_count, None) or _create_pool(thread_count)
    try:
        yield pool
    finally:
        if _idle_pools.setdefault(thread_count, pool) is not pool:
            pool.shutdown()


def map_in_threads(function: Callable[[Item], Result], items: Iterable[Item]) -> Generator[Result, None, None]:
    """Yield `function(item)` for each item, in order. Use one thread per core, unless there is only one item."""
    remaining_items = iter(items)
    first_items = list(islice(remaining_items, 2))
    thread_count = get_core_count() if len(first_items) > 1 else 1
    if thread_count == 1:
        yield from map(function, chain(first_items, remaining_items))
        return
    pending: deque[Future[Result]] = deque()
    with use_single_blas_thread(), _acquire_pool(thread_count) as pool:
        try:
            while first_items:  # popping releases each item as soon as it has been processed
                pending.append(pool.submit(function, first_items.pop(0)))
            for item in remaining_items:
                pending.append(pool.submit(function, item))
                if len(pending) > thread_count + 1:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            wait(pending)


_is_forked_process = False


def _reset_after_fork() -> None:
    global _is_forked_process
    _is_forked_process = True
    _is_polars_responsive.cache_clear()
    _idle_pools.clear()


def is_forked_process() -> bool:
    """Return whether this process is a fork, in which Polars may deadlock."""
    return _is_forked_process


@cache
def _is_polars_responsive() -> bool:
    probe = threading.Thread(target=lambda: pl.LazyFrame({"a": [2, 1]}).sort("a").collect(), daemon=True)
    probe.start()
    probe.join(_POLARS_PROBE_TIMEOUT_SECONDS)
    return not probe.is_alive()


def validate_polars_thread_pool() -> None:
    """Raise `FitlineError` in a forked process that would wait for Polars threads that exist only in its parent."""
    if _is_forked_process and not _is_polars_responsive():
        raise FitlineError(
            "This process was forked after its parent started the Polars thread pool, so Polars would deadlock. "
            'Start workers with multiprocessing.get_context("spawn") or "forkserver".'
        )


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)
