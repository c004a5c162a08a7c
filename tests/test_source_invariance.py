"""One table gives one model from every source, from every partitioning of its rows, and after a write and read."""

import datetime as dt
import tempfile
from itertools import pairwise
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fitline as fl

ROW_COUNT = 90
FORMULA = "y ~ x + count + label + flag + day"
LABEL_SETS = (["-ve", "+ve", "=1"], ["north, east", 'say "a"', "Ünï"], ["a b", "c;d", "e|f"])


def generate_table(seed, labels, scale):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=ROW_COUNT) * scale
    return pl.DataFrame(
        {
            "x": pl.Series(x).scatter([3, 50], None),
            "count": rng.integers(0, 1000, ROW_COUNT),
            "label": rng.permutation(labels * (ROW_COUNT // 3)),
            "flag": rng.random(ROW_COUNT) < 0.5,
            "day": [dt.date(2020, 1, 1) + dt.timedelta(int(days)) for days in rng.integers(0, 900, ROW_COUNT)],
            "y": x / scale + rng.normal(size=ROW_COUNT),
        }
    )


@pytest.mark.parametrize("extension", ["csv", "tsv", "csv.gz", "parquet", "arrow", "jsonl", "xlsx"])
@settings(max_examples=6, deadline=None, derandomize=True)
@given(
    seed=st.integers(0, 1000),
    labels=st.sampled_from(LABEL_SETS),
    scale=st.sampled_from([1e-6, 1.0, 1e9]),
    boundaries=st.sets(st.integers(1, ROW_COUNT - 1), max_size=3),
)
def test_every_source_and_partitioning_gives_one_model(extension, seed, labels, scale, boundaries):
    table = generate_table(seed, labels, scale)
    expected = fl.fit(table, FORMULA).coef
    with tempfile.TemporaryDirectory() as directory:
        for index, (start, stop) in enumerate(pairwise([0, *sorted(boundaries), ROW_COUNT])):
            fl.write(table[start:stop], Path(directory, f"{index}.{extension}"))
        pattern = f"{directory}/*.{extension}"
        dask_frame = dd.from_pandas(table.to_pandas(), npartitions=len(boundaries) + 1)
        in_memory = (table.lazy(), table.to_pandas(), table.to_arrow(), table.to_dicts(), dask_frame)
        for source in (pattern, fl.read(pattern), *in_memory):
            assert fl.fit(source, FORMULA).coef == pytest.approx(expected, rel=1e-8, abs=0)
