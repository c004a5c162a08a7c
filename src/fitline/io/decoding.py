"""Convert an input file to the form that the parser requires: uncompressed UTF-8 with LF or CRLF line endings."""

import codecs
import gzip
import shutil
from pathlib import Path

from fitline.errors import DataError
from fitline.output import TempDirectory

BUFFER_BYTES = 1 << 20
_GZIP_SIGNATURE = b"\x1f\x8b"
_MAX_SIGNATURE_BYTES = 16


def decompress_if_gzipped(path: Path, temp_directory: TempDirectory) -> Path:
    """Return the path of a decompressed copy of a gzip file, or `path` itself for any other file."""
    if not has_signature(path, _GZIP_SIGNATURE):
        return path
    with gzip.open(path) as source:
        # Read the gzip header first, so that a corrupt one is not reported as a failure to write the copy.
        source.peek(1)
        with temp_directory.reserve_path() as copy_path, copy_path.open("wb") as target:
            shutil.copyfileobj(source, target, BUFFER_BYTES)
    return copy_path


def has_signature(path: Path, *signatures: bytes) -> bool:
    """Return whether the file starts with one of `signatures`."""
    with path.open("rb") as file:
        return file.read(_MAX_SIGNATURE_BYTES).startswith(signatures)


def convert_to_utf8(path: Path, encoding: str | None, temp_directory: TempDirectory, source_name: str) -> Path:
    """Return the path of a UTF-8 copy of the file, or `path` itself if it is UTF-8 and has no CR-only line endings.

    If `encoding` is None, it is detected from the content. `source_name` identifies the file in error messages.
    """
    encoding = codecs.lookup(encoding or _detect_encoding(path, source_name)).name
    with path.open("rb") as file:
        first_line = file.readline(BUFFER_BYTES)
    has_cr_line_endings = b"\r" in first_line.removesuffix(b"\r\n")
    if encoding == "utf-8" and not has_cr_line_endings:
        return path
    try:
        with (
            temp_directory.reserve_path() as copy_path,
            path.open(encoding=encoding) as source,
            copy_path.open("w", encoding="utf-8") as target,
        ):
            shutil.copyfileobj(source, target, BUFFER_BYTES)
    except UnicodeError as error:
        raise make_encoding_error(source_name) from error
    return copy_path


def _read_first_non_ascii_block(path: Path) -> bytes:
    """Return the first block that contains a non-ASCII or NUL byte, or b"" if the whole file has none."""
    with path.open("rb") as file:
        while block := file.read(BUFFER_BYTES):
            if b"\0" in block:
                return block
            if not block.isascii():
                # Read to the end of the line, so that no multibyte character is truncated.
                return block + file.readline(BUFFER_BYTES)
    return b""


def _detect_encoding(path: Path, source_name: str) -> str:
    """Detect the encoding from the first non-ASCII block, at any offset in the file."""
    block = _read_first_non_ascii_block(path)
    if not block:
        return "utf-8"
    from charset_normalizer import from_bytes

    candidates = ["utf_16", "utf_16_le", "utf_16_be"] if b"\0" in block else ["utf_8", "cp1252"]
    matches = from_bytes(
        block, cp_isolation=candidates, threshold=1.0, language_threshold=1.0, preemptive_behaviour=False
    )
    # Prefer UTF-8, because text in another encoding is rarely valid UTF-8 by chance.
    best_match = min(matches, key=lambda match: match.encoding != "utf_8", default=None)
    if best_match is None:
        raise make_encoding_error(source_name)
    return best_match.encoding


def make_encoding_error(source_name: str) -> DataError:
    """Create the error for bytes that are invalid in the detected or specified encoding."""
    return DataError(
        f"Cannot decode {source_name} as text. The encodings detected automatically are UTF-8, UTF-16 and "
        "Windows-1252. Specify the file's encoding with encoding= in fl.read (--encoding on the command line)."
    )
