"""Conversion between random effects and their records in the model file."""

from collections.abc import Sequence

import polars as pl

from fitline.design.random_effects import RandomColumns, RandomFactor
from fitline.formula.terms import RandomTerm
from fitline.linalg.solution import LinearMap
from fitline.serialization import schema


def encode_level_counts(level_counts: dict[str, dict[str, int]]) -> list[schema.FactorRecord]:
    """List each factor's levels in order."""
    return [schema.FactorRecord(name, list(counts), list(counts.values())) for name, counts in level_counts.items()]


def decode_level_counts(records: Sequence[schema.FactorRecord]) -> dict[str, dict[str, int]]:
    """Invert `encode_level_counts`."""
    return {record.name: dict(zip(record.levels, record.row_counts, strict=True)) for record in records}


def encode_random_factor(factor: RandomFactor, terms: Sequence[RandomTerm]) -> schema.RandomFactorRecord:
    """Encode a factor. Its terms are stored as indices into `terms`, the formula's."""
    columns = [
        schema.RandomColumnsRecord(
            terms.index(columns.term),
            encode_level_counts(columns.level_counts),
            schema.MapRecord(columns.standardizing_map.origin, columns.standardizing_map.components),
        )
        for columns in factor.terms
    ]
    return schema.RandomFactorRecord(
        columns,
        factor.keys.to_dict(as_series=False),
        factor.row_counts,
        factor.covariance,
        factor.mean_variance,
        factor.modes,
        factor.mode_covariances,
        factor.sensitivities,
    )


def decode_random_factor(record: schema.RandomFactorRecord, terms: Sequence[RandomTerm]) -> RandomFactor:
    """Invert `encode_random_factor`."""
    columns = tuple(
        RandomColumns(
            terms[item.term], decode_level_counts(item.factors), LinearMap(item.axes.origin, item.axes.components)
        )
        for item in record.columns
    )
    return RandomFactor(
        columns,
        pl.DataFrame({name: record.keys[name] for name in columns[0].term.group}),
        record.rows,
        record.covariance,
        record.mean_variance,
        record.modes,
        record.mode_covariances,
        record.sensitivities,
    )
