"""Stata, SPSS and SAS files, through pyreadstat."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import polars as pl

from fitline.data.memory import MemoryTable
from fitline.data.schema import declare_null_tokens, get_schema_for_polars_dtype
from fitline.data.sentinels import replace_null_tokens
from fitline.errors import format_name_list, import_extra
from fitline.io.decoding import has_signature
from fitline.io.options import ReadOptions
from fitline.io.streaming import make_read_error

_SIGNATURES_BY_READER = {
    "read_dta": (b"<stata_dta>", *(bytes([release, order, 1]) for release in (113, 114, 115) for order in (1, 2))),
    "read_sav": (b"$FL2", b"$FL3"),
    "read_sas7bdat": (b"\0" * 12 + b"\xc2\xea\x81\x60",),
    "read_xport": (b"HEADER RECORD***",),
}


def try_open_statistical_file(path: Path, source_name: str, options: ReadOptions) -> MemoryTable | None:
    """Read a Stata, SPSS or SAS file into memory. Return None if the file has another format."""
    reader_names = [name for name, signatures in _SIGNATURES_BY_READER.items() if has_signature(path, *signatures)]
    if not reader_names:
        return None
    pyreadstat = import_extra("pyreadstat", "readstat", f"{source_name}, a Stata, SPSS or SAS file,")
    try:
        frame, metadata = getattr(pyreadstat, reader_names[0])(path, encoding=options.encoding, output_format="polars")
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError) as error:
        raise make_read_error(source_name, error) from error
    columns = replace_null_tokens(frame, options.gaps).to_dict()
    partly_labeled_names = []
    for name, labels in metadata.variable_value_labels.items():
        codes = set(columns[name].drop_nulls().unique())
        if codes <= labels.keys():
            columns[name] = _apply_value_labels(columns[name], labels, codes)
        elif codes & labels.keys():
            partly_labeled_names.append(name)
    for name, storage_type in metadata.readstat_variable_types.items():
        if storage_type == "float" and columns[name].dtype == pl.Float64:
            columns[name] = columns[name].cast(pl.Float32)
    notes = []
    if partly_labeled_names:
        notes.append(f"Kept the codes of {format_name_list(partly_labeled_names)}, since only some have a value label.")
    schemas = {
        name: declare_null_tokens(get_schema_for_polars_dtype(column.dtype), options.gaps)
        for name, column in columns.items()
    }
    table = MemoryTable(columns, schemas, notes)
    table.variable_labels = {name: label for name, label in metadata.column_names_to_labels.items() if label}
    return table


def _apply_value_labels(column: pl.Series, labels: Mapping[Any, str], codes: set[Any]) -> pl.Series:
    """Convert codes to levels in their declared order. A blank or repeated label is followed by its code."""
    used_labels = {code: label.strip() for code, label in labels.items() if code in codes}
    label_counts = Counter(used_labels.values())
    levels = {
        code: label if label and label_counts[label] == 1 else f"{label} ({str(code).removesuffix('.0')})".strip()
        for code, label in used_labels.items()
    }
    dtype = pl.Enum(list(levels.values()))
    return pl.Series(column.name, list(map(levels.get, column)), dtype)
