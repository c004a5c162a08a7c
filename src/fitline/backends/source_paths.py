"""The files that a lazy frame reads, which an output must not overwrite."""

import glob
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import polars as pl

_SCAN_PATTERN = re.compile(r"SCAN \[(.+?)(, \.\.\. \d+ other sources?)?\]$", re.MULTILINE)
_POLARS_PLAN_HEADER_LENGTH = 79  # "DSL_VERSION", a 4-byte version and a 64-byte hash precede the MessagePack data


def find_polars_sources(query: pl.LazyFrame) -> tuple[Path, ...]:
    """Return the files that `query` scans."""
    scans = _SCAN_PATTERN.findall(query.explain(optimized=False))
    patterns = [path for listing, _ in scans for path in (listing, *listing.split(", "))]
    # The text of a plan names at most two files of a scan. Its serialization names all, but can fail for a UDF.
    if any(omitted_sources for _, omitted_sources in scans):
        with suppress(pl.exceptions.PolarsError, msgspec.DecodeError):
            plan = msgspec.msgpack.decode(query.serialize()[_POLARS_PLAN_HEADER_LENGTH:])
            patterns.extend(_iter_scan_patterns(plan))
    return _expand_patterns(patterns)


def _iter_scan_patterns(plan: Any) -> Iterator[str]:
    if isinstance(plan, dict):
        yield from _iter_paths(plan.get("Paths"))
        plan = list(plan.values())
    if isinstance(plan, list):
        for node in plan:
            yield from _iter_scan_patterns(node)


def find_dask_sources(frame: Any) -> tuple[Path, ...]:
    """Return the files that the leaves of a Dask frame's expression read."""
    leaves = (expression for expression in frame.expr.walk() if not expression.dependencies())
    operands = [
        operand
        for leaf in leaves
        for name, operand in zip(leaf._parameters, leaf.operands, strict=False)
        if name in ("path", "iterables")
    ]
    return _expand_patterns(_iter_paths(operands))


def _iter_paths(value: Any) -> Iterator[str]:
    """Yield the strings and paths in nested containers, Dask tasks and fsspec files."""
    if isinstance(value, str | Path):
        yield str(value)
    elif isinstance(value, dict):
        yield from _iter_paths(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _iter_paths(item)
    elif type(value).__module__.startswith(("dask._task_spec", "fsspec.core")):
        yield from _iter_paths([getattr(value, name, None) for name in ("args", "value", "path")])


def _expand_patterns(patterns: Iterable[str]) -> tuple[Path, ...]:
    paths: list[Path] = []
    for pattern in dict.fromkeys(patterns):
        for match in {*glob.glob(glob.escape(pattern)), *glob.glob(pattern, recursive=True)}:  # noqa: PTH207
            path = Path(match)
            paths.extend(path.rglob("*") if path.is_dir() else [path])
    return tuple(paths)
