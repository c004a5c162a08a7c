"""The signatures of common file formats that fitline cannot read, so that an error can name the format."""

from pathlib import Path

from fitline.errors import DataError

_FORMAT_NAMES = {
    b"BZh": "a bzip2 archive",
    b"\xfd7zXZ\0": "an xz archive",
    b"\x28\xb5\x2f\xfd": "a Zstandard archive",
    b"7z\xbc\xaf\x27\x1c": "a 7-Zip archive",
    b"Rar!\x1a": "a RAR archive",
    b"SQLite format 3": "a SQLite database",
    b"\x89HDF": "an HDF5 file",
    b"CDF\x01": "a NetCDF file",
    b"CDF\x02": "a NetCDF file",
    b"MATLAB ": "a MATLAB file",
    b"RDX2\n": "an R data file",
    b"RDX3\n": "an R data file",
    b"X\n\0\0\0": "an R data file",
    b"\x93NUMPY": "a NumPy file",
    **{bytes([0x80, protocol, 0x95]): "a Python pickle" for protocol in (4, 5)},
    b"Obj\x01": "an Avro file",
    b"ORC\n": "an ORC file",
    b"%PDF-": "a PDF document",
    b"\x89PNG": "an image",
    b"\xff\xd8\xff": "an image",
    b"<?xml": "an XML document",
    b"<!DOCTYPE html": "an HTML document",
    b"<html": "an HTML document",
}


def create_format_error(source_name: str, format_name: str) -> DataError:
    """Create the error for a file in a format that fitline cannot read."""
    return DataError(
        f"{source_name} is {format_name}, which is an unsupported format. Extract or convert it to CSV or Parquet, "
        "load it with another library and pass the data frame, or for a database use fl.scan_sql (--database)."
    )


def validate_supported_format(path: Path, source_name: str) -> None:
    """Raise `DataError` if the file starts with the signature of an unsupported format."""
    with path.open("rb") as file:
        prefix = file.read(max(map(len, _FORMAT_NAMES)))
    for signature, format_name in _FORMAT_NAMES.items():
        if prefix.startswith(signature):
            raise create_format_error(source_name, format_name)
