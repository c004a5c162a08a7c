"""The model file's record of a wide fit, whose size is linear in the nonzero slopes."""

import numpy as np
from msgspec import Struct

from fitline.arrays import Floats, Ints
from fitline.results.wide_fit import WideFit
from fitline.serialization.decoder import decode_options, decode_spec
from fitline.serialization.encoder import encode_options, encode_spec
from fitline.serialization.schema import Options, SpecRecord


class WideRecord(Struct):
    """The value of the key `wide`. `columns` has the zero-based indices of the nonzero `slopes`."""

    spec: SpecRecord
    penalty: Options | None
    column_count: int
    columns: Ints
    slopes: Floats
    sds: Floats
    intercept: float
    rows: int
    dropped: int
    target_sd: float
    rmse: float
    converged: bool
    held_out_sd: float


def encode_wide_fit(fit: WideFit) -> WideRecord:
    """Convert a wide fit to its record."""
    return WideRecord(
        spec=encode_spec(fit.spec),
        penalty=encode_options(fit.penalty),
        column_count=fit.column_count,
        columns=fit.column_indices,
        slopes=fit.slopes,
        sds=fit.standard_deviations,
        intercept=fit.intercept,
        rows=fit.row_count,
        dropped=fit.dropped_count,
        target_sd=fit.target_standard_deviation,
        rmse=fit.rmse,
        converged=fit.has_converged,
        held_out_sd=fit.held_out_rmse,
    )


def decode_wide_fit(record: WideRecord) -> WideFit:
    """Convert a record to a wide fit. Raise `ValueError` if its arrays do not match."""
    column_indices = record.columns.astype(np.intp)
    are_indices_valid = ((column_indices >= 0) & (column_indices < record.column_count)).all()
    if not (are_indices_valid and column_indices.shape == record.slopes.shape == record.sds.shape):
        raise ValueError("The slopes do not match the columns.")
    return WideFit(
        spec=decode_spec(record.spec),
        penalty=decode_options(record.penalty),
        column_count=record.column_count,
        column_indices=column_indices,
        slopes=record.slopes,
        standard_deviations=record.sds,
        intercept=record.intercept,
        row_count=record.rows,
        dropped_count=record.dropped,
        target_standard_deviation=record.target_sd,
        rmse=record.rmse,
        has_converged=record.converged,
        held_out_rmse=record.held_out_sd,
    )
