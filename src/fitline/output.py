"""Atomic file output and temporary directories."""

import os
import shutil
import tempfile
import threading
import uuid
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fitline.errors import FitlineError

PathLike = str | os.PathLike[str]
_MAX_QUOTED_PATH_LENGTH = 200
_DIRECTORY_CREATION_LOCK = threading.Lock()


def expand_home_directory(path: PathLike) -> Path:
    """Expand a leading ~ or ~user, and keep a name such as ~sales.csv. Raise `FitlineError` for an invalid path."""
    try:
        expanded_path = Path(os.path.expanduser(path))  # noqa: PTH111  (Path.expanduser raises for an unknown user)
        with suppress(FileNotFoundError, NotADirectoryError):
            expanded_path.stat()
    except (OSError, TypeError, ValueError) as error:
        raise FitlineError(
            f"{str(path)[:_MAX_QUOTED_PATH_LENGTH]!r} is not a usable path: {getattr(error, 'strerror', error)}."
        ) from error
    return expanded_path


@contextmanager
def write_atomically(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` only if the `with` block succeeds.

    A special file, such as a device or a pipe, cannot be replaced, so its own path is yielded.
    """
    expanded_path = expand_home_directory(path)
    destination = expanded_path.resolve()
    is_special_file = expanded_path.exists() and not expanded_path.is_file()
    temp_name = f".{uuid.uuid4().hex}{destination.suffix}"
    write_path = expanded_path if is_special_file else destination.with_name(temp_name)
    try:
        if destination.is_file():
            write_path.touch()
            shutil.copymode(destination, write_path)
        yield write_path
        if not is_special_file:
            write_path.replace(destination)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise FitlineError(
            f"Cannot write {path}: {error.strerror or error}. Check that the directory is writable and has free space."
        ) from error
    finally:
        if not is_special_file and write_path.exists():
            write_path.unlink()


def write_text(path: PathLike, text: str) -> None:
    """Write `text` to `path` atomically, in UTF-8."""
    with write_atomically(path) as temp_path:
        temp_path.write_text(text, encoding="utf-8")


class TempDirectory:
    """A private directory that is created on first use and removed on garbage collection or interpreter exit."""

    def __init__(self) -> None:
        self._directory: Path | None = None

    @contextmanager
    def reserve_path(self, path: Path | None = None) -> Iterator[Path]:
        """Yield a path to write to, and convert an `OSError` in the block, such as a full disk, to `FitlineError`.

        Args:
            path: A path that an earlier call yielded, or None for a new path in the directory.
        """
        try:
            with _DIRECTORY_CREATION_LOCK:
                if self._directory is None:
                    self._directory = Path(tempfile.mkdtemp(prefix="fitline-"))
                    weakref.finalize(self, _remove_directory, self._directory, os.getpid())
            yield path or self._directory / uuid.uuid4().hex
        except OSError as error:
            raise FitlineError(
                f"Cannot write a temporary copy of the data to {tempfile.gettempdir()}: {error.strerror or error}. "
                "Free disk space, or set TMPDIR to a directory on a larger disk."
            ) from error


def _remove_directory(directory: Path, owner_process_id: int) -> None:
    """Remove a temporary directory, unless this is a forked child of the process that owns it."""
    if os.getpid() == owner_process_id:
        shutil.rmtree(directory, ignore_errors=True)


def validate_output_path(path: PathLike, other_paths: Iterable[PathLike]) -> None:
    """Raise `FitlineError` if `path` is the same file as one of `other_paths`, or cannot be written."""
    output_path = expand_home_directory(path)
    if any(_is_same_file(output_path, expand_home_directory(other_path)) for other_path in other_paths):
        raise FitlineError(
            f"{path} would be overwritten, but this command also reads or writes it. Choose another output path."
        )
    if output_path.is_dir():
        raise FitlineError(f"Cannot write {path}: it is a directory. Check the path.")
    if not output_path.parent.is_dir():
        raise FitlineError(f"Cannot write {path}: its parent directory does not exist. Check the path.")
    is_special_file = output_path.exists() and not output_path.is_file()
    if not is_special_file:
        try:
            tempfile.TemporaryFile(dir=output_path.resolve().parent).close()
        except OSError as error:
            raise FitlineError(f"Cannot write {path}: {error.strerror}. Choose a writable directory.") from error


def _is_same_file(first_path: Path, second_path: Path) -> bool:
    """Return whether two paths, which need not exist, refer to one file, including through links."""
    if first_path.resolve() == second_path.resolve():
        return True
    return first_path.is_file() and second_path.is_file() and first_path.samefile(second_path)
