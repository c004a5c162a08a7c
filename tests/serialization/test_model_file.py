"""Model files round-trip, and files of released format versions remain readable."""

import inspect
import json
import math
import re
from pathlib import Path

import numpy as np
import pytest
from oracles import assert_close

import fitline as fl

MODEL_FACTORIES = {
    "exact": lambda data: fl.fit(data, "log(price) ~ poly(age, 4) + spline(area, 3) + zone", se=fl.NeweyWest(2)),
    "automatic": lambda data: fl.fit(data, "price"),
    "lasso": lambda data: fl.fit(data, "price ~ area + rooms", penalty=fl.Lasso(folds=fl.Folds(3))),
    "descent": lambda data: fl.fit(data, "price ~ area", solver=fl.GradientDescent(start={"area": 1})),
    "selected": lambda data: fl.select(data, "price", folds=3),
    "user_specified": lambda _: fl.line({"Intercept": 1, "area": 2}, target="price"),
}
# One subdirectory for each released format version. Its answers.json has the outputs of that release.
GOLDEN_DIRECTORY = Path(__file__).with_name("saved")
GOLDEN_MODEL_PATHS = sorted(path for path in GOLDEN_DIRECTORY.glob("*/*.json") if path.stem != "answers")
MANUAL_PATH = Path(__file__).parents[2] / "docs" / "model-file.md"


@pytest.fixture(scope="module", params=MODEL_FACTORIES)
def house_model(request):
    return MODEL_FACTORIES[request.param](fl.example("houses"))


@pytest.fixture
def model_path(tmp_path):
    return tmp_path / "model.json"


def test_round_trip_preserves_summary(house_model, model_path):
    house_model.save(model_path)
    assert fl.load(model_path).summary(full=True) == house_model.summary(full=True)


def test_round_trip_preserves_intervals(house_model, model_path):
    house_model.save(model_path)
    data = fl.example("houses")
    assert fl.load(model_path).intervals(data).equals(house_model.intervals(data))


def test_every_json_key_is_documented(house_model, model_path):
    """Fails if a serialized field is renamed, since that changes the file format."""
    house_model.save(model_path)
    actual_keys = set(re.findall(r'"(\w+)":', model_path.read_text()))
    code_spans = re.findall("`(.*?)`", MANUAL_PATH.read_text())
    documented_keys = set(re.findall(r"\w+", " ".join(code_spans)))
    for options_class in (fl.Folds, fl.NeweyWest, fl.Lasso, fl.GradientDescent):
        documented_keys.update(inspect.signature(options_class).parameters)
    houses = fl.read(fl.example("houses"))
    data_dependent_keys = {*houses.columns, *houses["zone"], "Intercept"}
    assert actual_keys - documented_keys <= data_dependent_keys


@pytest.mark.filterwarnings("ignore::fitline.FitlineWarning")
@pytest.mark.parametrize("path", GOLDEN_MODEL_PATHS, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_released_file_reproduces_recorded_outputs(path):
    recorded_outputs = json.loads(path.with_stem("answers").read_text())
    expected = recorded_outputs[path.stem]
    model = fl.load(path)
    statistics = list(vars(model.stats).values())
    assert_close(model.intervals(recorded_outputs["rows"]).drop("note"), expected["intervals"])
    assert_close(model.coefficients().drop("term"), expected["coefficients"])
    assert_close(statistics[: len(expected["stats"])], expected["stats"])
    assert model.formula == expected["formula"]
    assert len(model.notes) == len(expected["notes"])
    assert "price" in model.summary()


@pytest.mark.parametrize(
    ("corrupt_text", "expected_message"),
    [
        pytest.param(lambda text: text[:200], "cut short", id="truncated"),
        pytest.param(lambda text: text.replace('"version": 1', '"version": 99'), "Upgrade", id="future version"),
        pytest.param(lambda text: text.replace('"Fit"', '"eval"'), "damaged", id="unknown type"),
        pytest.param(lambda _: "[]", "not a fitline model", id="other JSON"),
    ],
)
def test_invalid_model_file_is_rejected(model_path, corrupt_text, expected_message):
    valid_text = (GOLDEN_DIRECTORY / "1" / "exact.json").read_text()
    model_path.write_text(corrupt_text(valid_text))
    with pytest.raises(fl.FitlineError, match=expected_message):
        fl.load(model_path)


def test_omitting_sufficient_statistics_preserves_predictions(frame, model_path):
    model = fl.fit(frame, "y ~ a")
    model.save(model_path, sums=False)
    assert_close(fl.load(model_path).predict(frame), model.predict(frame))


def test_update_requires_sufficient_statistics(frame, model_path):
    fl.fit(frame, "y ~ a").save(model_path, sums=False)
    model = fl.load(model_path)
    with pytest.raises(fl.FitlineError, match="without its sums"):
        model.update(frame)


@pytest.mark.filterwarnings("ignore::fitline.FitlineWarning")
def test_sufficient_statistics_that_disclose_row_are_omitted(model_path):
    model = fl.fit({"g": list("aaaabbbbc"), "y": [1, 2, 3, 4, 5, 6, 7, 8, 91.5]}, "y ~ g")
    with pytest.warns(fl.FitlineWarning, match="sums were omitted"):
        model.save(model_path)
    with pytest.raises(fl.FitlineError, match="without its sums"):
        fl.load(model_path).update({"g": ["a"], "y": [1]})


def evaluate_node(node, row):
    """Evaluate a serialized expression for one row. A categorical factor evaluates to its label."""
    if node["op"] == "column":
        return row[node["name"]]
    if node["op"] == "number":
        return node["values"][0]
    function = {"log": math.log, "^": pow, "levels": str}[node["op"]]
    return function(*(evaluate_node(argument, row) for argument in node["args"]))


def evaluate_column(document, column, row):
    """Evaluate a serialized design matrix column for one row."""
    factors = document["pieces"][column["piece"]]["factors"]
    values = [evaluate_node(factor, row) for factor in factors]
    labels = [value for value in values if isinstance(value, str)]
    if labels != column["levels"]:
        return 0
    return math.prod(value for value in values if not isinstance(value, str))


def test_documented_scoring_algorithm_matches_predict(frame, model_path):
    """Implements the algorithm in docs/model-file.md without fitline."""
    model = fl.fit(frame, "log(y) ~ poly(a, 2) + log(b) * zone")
    model.save(model_path)
    document = json.loads(model_path.read_text())
    model_matrix = [
        [1, *(evaluate_column(document, column, row) for column in document["columns"])]
        for row in frame.iter_rows(named=True)
    ]
    linear_predictor = np.array(model_matrix) @ document["estimates"]
    assert_close(np.exp(linear_predictor), model.predict(frame))
