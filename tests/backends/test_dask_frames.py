"""Indexes, column names and output files of Dask frames, on Dask's default scheduler."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracles import assert_close, get_estimates

import fitline as fl


@pytest.fixture
def weighted_frame(frame):
    return frame.select("a", "w", "y").to_pandas()


def test_weight_series_matches_weight_column(weighted_frame):
    actual = fl.fit(dd.from_pandas(weighted_frame, 2), "y ~ a", weights=weighted_frame["w"])
    expected = fl.fit(weighted_frame, "y ~ a", weights="w")
    assert_close(get_estimates(actual), get_estimates(expected))


def test_weights_with_reordered_index_are_rejected(weighted_frame):
    with pytest.raises(fl.DataError, match="different index"):
        fl.fit(dd.from_pandas(weighted_frame, 2), "y ~ a", weights=weighted_frame["w"][::-1])


@pytest.fixture
def indexed_frame():
    rng = np.random.default_rng(5)
    return pd.DataFrame({"x": rng.normal(size=40), "y": rng.normal(size=40)}, index=np.arange(40) * 3 + 7)


def test_feature_frame_keeps_column_names(indexed_frame):
    dask_frame = dd.from_pandas(indexed_frame, npartitions=3)
    model = fl.fit(dask_frame[["x"]], dask_frame["y"])
    assert list(model.coef) == ["Intercept", "x"]


@pytest.mark.filterwarnings("ignore::fitline.FitlineWarning")
def test_intervals_keep_input_index(indexed_frame):
    dask_frame = dd.from_pandas(indexed_frame, npartitions=3)
    model = fl.fit(dask_frame[["x"]], dask_frame["y"])
    joined_frame = dask_frame.assign(prediction=model.intervals(dask_frame)["prediction"]).compute()
    assert_allclose(joined_frame["prediction"], model.predict(indexed_frame))


@pytest.mark.filterwarnings("ignore::fitline.FitlineWarning")
def test_rewriting_predictions_removes_stale_partition_files(tmp_path):
    data = pd.DataFrame({"x": [1, 2, 3, 4], "y": [1, 3, 2, 5]})
    model = fl.fit(data, "y ~ x")
    output_pattern = tmp_path / "p-*.parquet"
    for partition_count in (4, 2):
        model.write_predictions(dd.from_pandas(data, npartitions=partition_count), output_pattern)
    assert_close(fl.read(str(output_pattern))["prediction"], [1.1, 2.2, 3.3, 4.4])
