"""Invariants that hold for every estimator on every data source.

Add a new estimator to ESTIMATORS and a new data source to SOURCE_FACTORIES. Each test runs on every pair of them. Its
expected values come from a Polars frame in memory, and are computed once per estimator.
"""

import os
import sqlite3
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import adbc_driver_postgresql.dbapi
import dask.dataframe as dd
import duckdb
import numpy as np
import polars as pl
import pyarrow.dataset
import pytest
from oracles import assert_close

import fitline as fl
from fitline.backends.registry import open_table
from fitline.estimators.registry import ESTIMATOR_TYPES

ROW_COUNT = 300
FOLD_COUNT = 3
PARTITION_STARTS = [0, 1, 1, 120]  # the first partition has one row, and the second is empty


class EstimatorCase(NamedTuple):
    options: dict
    formula: str = "y ~ a + log(b) + zone"


ESTIMATORS = {
    "least_squares": EstimatorCase({}),
    "ridge": EstimatorCase({"penalty": fl.Ridge(0.1)}),
    "lasso": EstimatorCase({"penalty": fl.Lasso(0.1)}),
    "elastic_net": EstimatorCase({"penalty": fl.ElasticNet(0.1)}),
    "tuned_lasso": EstimatorCase({"penalty": fl.Lasso(folds=fl.Folds(4, groups="firm"))}),
    "huber": EstimatorCase({"loss": fl.Huber()}),
    "median": EstimatorCase({"loss": "absolute"}),
    "upper_quantile": EstimatorCase({"loss": fl.Quantile(0.8)}),
    "mm": EstimatorCase({"loss": fl.MM()}),
    "bounded": EstimatorCase({"bounds": {"a": (None, 0)}}),
    "gradient_descent": EstimatorCase({"solver": fl.GradientDescent()}),
    "one_way_fixed_effects": EstimatorCase({}, "y ~ a + log(b) | zone"),
    "two_way_fixed_effects": EstimatorCase({}, "y ~ a + log(b) | zone + firm"),
    "instruments": EstimatorCase({}, "y ~ log(b) + zone | a ~ z1 + z2"),
    "deming": EstimatorCase({"loss": fl.Deming(2)}, "y ~ a"),
    "random_intercepts": EstimatorCase({}, "y ~ a + log(b) + (1 | zone)"),
    "ridge_with_fixed_effects": EstimatorCase({"penalty": fl.Ridge(0.1)}, "y ~ a + log(b) | zone"),
    "bounded_lasso": EstimatorCase({"penalty": fl.Lasso(0.1), "bounds": {"a": (None, 0)}}),
    "fixed_effects_and_instruments": EstimatorCase({}, "y ~ log(b) | zone | a ~ z1 + z2"),
}


def write_csv(data, directory):
    data.write_csv(directory / "data.csv")
    return directory / "data.csv"


def write_parquet(data, directory):
    data.write_parquet(directory / "data.parquet")
    return directory / "data.parquet"


def write_partitions(data, directory):
    boundaries = [*PARTITION_STARTS, data.height]
    for index, (start, stop) in enumerate(pairwise(boundaries)):
        data[start:stop].write_parquet(directory / f"{index}.parquet")
    return directory / "*.parquet"


def write_directory(data, directory):
    write_partitions(data, directory)
    return directory


def write_stata(data, directory):
    data.to_pandas().to_stata(directory / "data.dta", write_index=False)
    return directory / "data.dta"


def write_json(data, directory):
    data.write_json(directory / "data.json")
    return directory / "data.json"


def scan_sqlite(data, _):
    connection = sqlite3.connect(":memory:")
    data.to_pandas().to_sql("data", connection, index=False)
    return fl.scan_sql(connection, "SELECT * FROM data")


def scan_postgres(data, _):
    if "FITLINE_POSTGRES" not in os.environ:
        pytest.skip("FITLINE_POSTGRES is not set")
    connection = adbc_driver_postgresql.dbapi.connect(os.environ["FITLINE_POSTGRES"], autocommit=True)
    with connection.cursor() as cursor:
        cursor.adbc_ingest("data", data.to_arrow(compat_level=pl.CompatLevel.oldest()), temporary=True)
    return fl.scan_sql(connection, "SELECT * FROM data")


SOURCE_FACTORIES = {
    "postgres": scan_postgres,
    "directory": write_directory,
    "arrow_dataset": lambda data, directory: pyarrow.dataset.dataset(write_directory(data, directory)),
    "iterator": lambda data, _: open_table(data.iter_slices(110)),  # opened once, since the tests reuse it
    "stata": write_stata,
    "json": write_json,
    "sqlite": scan_sqlite,
    "duckdb": lambda data, _: fl.scan_sql(duckdb.connect().register("data", data), "SELECT * FROM data"),
    "dict": lambda data, _: data.to_dict(as_series=False),
    "pandas": lambda data, _: data.to_pandas(),
    "polars": lambda data, _: data,
    "lazy_frame": lambda data, _: data.lazy(),
    "arrow": lambda data, _: data.to_arrow(),
    "csv": write_csv,
    "parquet": write_parquet,
    "glob": write_partitions,
    "dask": lambda data, _: dd.from_pandas(data.to_pandas(), npartitions=2),
}


@cache
def make_data():
    """Return rows that are sorted by `zone`, so that a partition lacks some levels. `z1` and `z2` instrument `a`."""
    rng = np.random.default_rng(0)
    a = rng.uniform(1, 9, ROW_COUNT)
    b = rng.normal(50, 5, ROW_COUNT)
    zone = rng.integers(0, 3, ROW_COUNT)
    columns = {
        "a": a,
        "b": b,
        "zone": np.array(["east", "north", "west"])[zone],
        "frequency": rng.integers(1, 6, ROW_COUNT),
        "firm": rng.integers(0, 12, ROW_COUNT),
        "z1": a + rng.standard_normal(ROW_COUNT),
        "z2": a + rng.standard_normal(ROW_COUNT),
        "fold_id": np.arange(ROW_COUNT) % FOLD_COUNT,
        "y": 10 + 2 * a + 0.3 * b + zone + rng.standard_normal(ROW_COUNT),
    }
    return pl.DataFrame(columns).sort("zone", maintain_order=True)


def rescale_features(data):
    return data.with_columns(a=pl.col("a") * 1e-7 + 1e-3, b=pl.col("b") * 1e9)


def fit_estimator(estimator_name, source, **options):
    estimator = ESTIMATORS[estimator_name]
    return fl.fit(source, estimator.formula, **estimator.options, **options)


@cache
def fit_in_memory(estimator_name):
    return fit_estimator(estimator_name, make_data())


@cache
def fit_repeated_rows(estimator_name):
    data = make_data()
    return fit_estimator(estimator_name, data[np.repeat(np.arange(ROW_COUNT), data["frequency"])])


@cache
def compute_refit_mse_by_fold(estimator_name):
    data = make_data()
    mse_by_fold = []
    for fold_id in range(FOLD_COUNT):
        model = fit_estimator(estimator_name, data.filter(pl.col("fold_id") != fold_id))
        mse_by_fold.append(model.evaluate(data.filter(fold_id=fold_id)).mse)
    return mse_by_fold


def get_estimates_and_standard_errors(model):
    return model.coefficients().select("estimate", "std_error")


@pytest.fixture(scope="module", autouse=True)
def aggregate_in_databases():
    """A query with fewer rows than its preview is copied, so the preview is shortened."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fitline.backends.sql._PREVIEW_ROW_COUNT", 50)
        yield


@pytest.fixture(scope="module", params=ESTIMATORS)
def estimator_name(request):
    return request.param


@pytest.fixture(scope="module", params=SOURCE_FACTORIES)
def create_source(request, tmp_path_factory):
    """Return a function that converts a Polars frame to one type of data source."""
    source_factory = SOURCE_FACTORIES[request.param]
    return lambda data: source_factory(data, tmp_path_factory.mktemp(request.param))


@pytest.fixture(scope="module")
def source(create_source):
    return create_source(make_data())


@pytest.fixture(scope="module")
def rescaled_source(create_source):
    return create_source(rescale_features(make_data()))


@pytest.fixture(scope="module")
def model(estimator_name, source):
    return fit_estimator(estimator_name, source)


def test_every_registered_estimator_has_a_case():
    option_types = {type(value) for estimator in ESTIMATORS.values() for value in estimator.options.values()}
    assert set(ESTIMATOR_TYPES) <= option_types


def test_coefficients_match_in_memory_fit(estimator_name, model):
    expected = fit_in_memory(estimator_name)
    assert list(model.coef) == list(expected.coef)
    assert_close(get_estimates_and_standard_errors(model), get_estimates_and_standard_errors(expected), 1e-6)


def test_predictions_match_in_memory_predictions(estimator_name, model, source):
    expected = fit_in_memory(estimator_name).predict(make_data())
    assert np.isfinite(expected).all()
    assert_close(model.predict(source), expected, 1e-6)


def test_frequency_weights_match_repeated_rows(estimator_name, source):
    actual = fit_estimator(estimator_name, source, counts="frequency")
    expected = fit_repeated_rows(estimator_name)
    assert_close(get_estimates_and_standard_errors(actual), get_estimates_and_standard_errors(expected), 1e-6)


def test_predictions_are_invariant_to_feature_scaling(estimator_name, rescaled_source):
    if estimator_name == "deming":
        pytest.skip("the variance ratio is in the units of the feature")
    actual = fit_estimator(estimator_name, rescaled_source).predict(rescale_features(make_data()))
    expected = fit_in_memory(estimator_name).predict(make_data())
    assert_close(actual, expected, 1e-6)


def test_save_and_load_preserve_model(model, tmp_path):
    model.save(tmp_path / "model.json")
    loaded_model = fl.load(tmp_path / "model.json")
    assert loaded_model.summary(full=True) == model.summary(full=True)
    assert loaded_model.penalty == model.penalty
    assert loaded_model.intervals(make_data()).equals(model.intervals(make_data()))


def test_sql_predictions_match_predict(model):
    data = make_data()
    assert_close(duckdb.sql(model.to_sql("data")).pl()["prediction"], model.predict(data))


def test_cross_validation_scores_match_refits(estimator_name, source):
    estimator = ESTIMATORS[estimator_name]
    folds = fl.Folds(FOLD_COUNT, groups="fold_id")
    scores = fl.cross_validate(source, estimator.formula, folds=folds, **estimator.options)
    assert_close(sorted(scores.folds["mse"]), sorted(compute_refit_mse_by_fold(estimator_name)), 1e-6)
