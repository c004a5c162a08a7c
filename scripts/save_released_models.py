"""Save a model of each kind with its expected results, for later releases' tests. Run once per new file format.

python scripts/save_released_models.py tests/serialization/saved/N
"""

import json
import sys
import warnings
from pathlib import Path

import fitline as fl

PREDICTION_ROWS = {
    "id": [1, 2, 3],
    "area": [120, 900, 80],
    "age": [10, 200, 30],
    "rooms": [4, 3, 3],
    "garden": [None, 20, 5],
    "zone": ["rural", "centre", "suburb"],
}


def fit_models():
    """Return the models by file name stem."""
    houses = fl.read(fl.example("houses"))
    base_formula = "price ~ area + zone"
    return {
        "classical": fl.fit(houses, "log(price) ~ poly(age, 2) + spline(area, 3) + zone + offset(rooms / 100)"),
        "redundant": fl.fit(houses, "price ~ area + I(2 * area)", weights="1 / area", se="HC3"),
        "automatic": fl.fit(houses, "price"),
        "selected": fl.select(houses, "price ~ area + age + rooms", method="stepwise", folds=3),
        "lasso": fl.fit(houses, base_formula, penalty=fl.Lasso(100.0)),
        "descent": fl.fit(houses, "price ~ area", solver=fl.GradientDescent()),
        "by_hand": fl.line({"Intercept": 1, "area": 2}, target="price"),
        "huber": fl.fit(houses, base_formula, loss="huber"),
        "mm": fl.fit(houses, base_formula, loss="mm"),
        "quantile": fl.fit(houses, base_formula, loss=fl.Quantile(0.8)),
        "bounded": fl.fit(houses, "price ~ area + age", bounds="nonnegative"),
        "absorbed": fl.fit(houses, "price ~ area | zone + rooms", se=fl.Cluster(["age", "rooms"])),
        "instruments": fl.fit(houses, "price ~ age | area ~ rooms", se=fl.WildBootstrap("age")),
        "mixed": fl.fit(houses, "price ~ area + (area | zone) + (1 | rooms)"),
        "autoregressive": fl.fit(houses, "price ~ area", order="id", correlation=fl.AR(2)),
        "survey": fl.fit(houses, "price ~ area", weights="rooms", se=fl.Survey("zone", "age")),
        "deming": fl.fit(houses, "log10(price + 1) ~ area", loss=fl.Deming(1e-5)),
        "event_study": fl.fit(houses, "I(price / 1000 / area) ~ C(rooms, ref=3):age + age | zone"),
        "lags": fl.fit(houses, "price ~ lag(area) + season(id, 1, period=12)", order="id", se=fl.NeweyWest(2)),
    }


def compute_expected_results(model):
    return {
        "intervals": model.intervals(PREDICTION_ROWS).drop("note").rows(),
        "coefficients": model.coefficients().drop("term").rows(),
        "stats": list(vars(model.stats).values()),
        "formula": model.formula,
        "notes": model.notes,
    }


def main(output_directory):
    warnings.simplefilter("ignore", fl.FitlineWarning)
    output_directory.mkdir()  # Raises if it exists, because the files of a released format must not change.
    expected_results = {"rows": PREDICTION_ROWS}
    for name, model in fit_models().items():
        model.save(output_directory / f"{name}.json")
        expected_results[name] = compute_expected_results(model)
    json_lines = (f" {json.dumps(name)}: {json.dumps(values)}" for name, values in expected_results.items())
    (output_directory / "answers.json").write_text("{\n" + ",\n".join(json_lines) + "\n}\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
