"""The record of the files that a wildcard output wrote, so that a later run deletes no other file."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from fitline.errors import format_name_list, warn
from fitline.io.streaming import get_file_fingerprint
from fitline.output import write_text


def find_stale_partitions(pattern: Path, new_paths: Sequence[Path]) -> list[Path]:
    """Return the unmodified files that an earlier run wrote for `pattern`, except `new_paths`.

    Warn of other numbered files that match `pattern`, because they would be read together with the output.
    """
    try:
        fingerprints = json.loads(_get_manifest_path(pattern).read_bytes())
    except (OSError, ValueError):
        fingerprints = {}
    numbered_name = re.compile(r"\d{5,}".join(map(re.escape, pattern.name.split("*"))))
    directory_paths = sorted(pattern.parent.resolve().iterdir())
    other_paths = [path for path in directory_paths if numbered_name.fullmatch(path.name) and path not in new_paths]
    stale_paths = [path for path in other_paths if tuple(fingerprints.get(path.name, ())) == get_file_fingerprint(path)]
    unrelated_names = [path.name for path in other_paths if path not in stale_paths]
    if unrelated_names:
        warn(f"{pattern} also matches {format_name_list(unrelated_names)}, which this output leaves unchanged.")
    return stale_paths


def write_manifest(pattern: Path, paths: Sequence[Path]) -> None:
    """Record `paths` in a hidden file beside them. A single file needs no record, since every run replaces it."""
    manifest_path = _get_manifest_path(pattern)
    if len(paths) > 1:
        write_text(
            manifest_path, json.dumps({path.name: get_file_fingerprint(path) for path in paths if path.exists()})
        )
    else:
        manifest_path.unlink(missing_ok=True)


def _get_manifest_path(pattern: Path) -> Path:
    return pattern.with_name(f".{pattern.name.replace('*', '_')}.manifest")
