"""Regression tables, terminal summaries and notebook representations."""

import re

import numpy as np
import polars as pl
import pytest
from oracles import assert_close
from synthetic_datasets import generate_factorial_data

import fitline as fl

IGNORE_WARNINGS = pytest.mark.filterwarnings("ignore::fitline.FitlineWarning")
MARKUP_NAME = "<i>|z_"


@pytest.fixture(scope="module")
def interaction_models():
    """Two fits of the same interaction, with its factors in opposite orders."""
    data = pl.from_pandas(generate_factorial_data()).rename({"z": MARKUP_NAME})
    return [fl.fit(data, f"y ~ x:`{MARKUP_NAME}`"), fl.fit(data, f"y ~ `{MARKUP_NAME}`:x")]


def parse_numbers(text):
    return [float(number) for number in re.findall(r"-?\d+\.?\d*", text)]


def test_regression_table_merges_reordered_interactions(interaction_models):
    body = fl.table(interaction_models, level=0.9).body
    assert [row[0] for row in body] == ["Intercept", "", f"x:{MARKUP_NAME}", ""]
    for column_index, model in enumerate(interaction_models, start=1):
        expected = model.coefficients(level=0.9).select("estimate", "ci_low", "ci_high").to_numpy().ravel()
        actual = parse_numbers(" ".join(row[column_index] for row in body))
        assert_close(actual, expected, rtol=5e-3)  # Three significant digits.


@pytest.mark.parametrize(
    ("method_name", "expected_name"),
    [
        ("to_html", "x:&lt;i&gt;|z_"),
        ("to_markdown", r"x:\<i\>\|z\_"),
        ("to_latex", r"x:\textless{}i\textgreater{}\textbar{}z\_"),
    ],
)
def test_regression_table_escapes_column_names(interaction_models, method_name, expected_name):
    table = fl.table(interaction_models, level=0.9)
    text = getattr(table, method_name)()
    assert expected_name in text
    assert "<i>" not in text


@IGNORE_WARNINGS
def test_regression_table_shows_method_of_each_model(frame):
    models = [
        fl.fit(frame, "y ~ a", penalty=fl.Ridge(1.0)),
        fl.fit(frame, "y ~ a", penalty=fl.Lasso(0.1)),
        fl.fit(frame, "y ~ a", loss=fl.Quantile(0.9)),
    ]
    rows = [re.split(r" {2,}", line.strip()) for line in str(fl.table(models)).splitlines()]
    assert ["Method", "ridge", "lasso", "quantile 0.9"] in rows
    assert ["Std. errors", "none", "none", "by local density"] in rows


@IGNORE_WARNINGS
@pytest.mark.parametrize("terminal_width", [50, 80])
def test_text_fits_terminal_width(frame, monkeypatch, terminal_width):
    data = frame.rename({"a": "a name that goes on for a good deal longer than most"})
    model = fl.fit(data, "y ~ .", solver=fl.GradientDescent())
    monkeypatch.setenv("COLUMNS", str(terminal_width))
    text = "\n".join([model.summary(), model.training_summary(), fl.text.format_table(model.anova())])
    assert max(map(len, text.splitlines())) <= terminal_width
    assert "p-value" in text


def test_notebook_html_escapes_column_names(frame):
    data = frame.rename({"a": "<img>"})
    model = fl.fit(data, "y ~ `<img>`")
    assert "<td>&lt;img&gt;</td>" in model._repr_html_()
    for result in (model, model.check(data), model.evaluate(data), fl.cross_validate(data, model.formula)):
        markup = result._repr_html_()
        assert "<table>" in markup
        assert "<img>" not in markup


def parse_numeric_cells(result):
    """Return the numbers in the numeric cells of `result`'s notebook table, in row-major order."""
    cells = re.findall(r'<td class="numeric">(.*?)</td>', result._repr_html_())
    return parse_numbers(" ".join(cells))


def test_notebook_html_shows_coefficients(frame):
    model = fl.fit(frame, "y ~ a")
    actual = np.reshape(parse_numeric_cells(model), (2, 5))[:, :4]
    assert_close(actual, model.coefficients().select("estimate", "std_error", "ci_low", "ci_high"), rtol=5e-3)


def test_notebook_html_shows_scores(frame):
    for scores in (fl.fit(frame, "y ~ a").evaluate(frame), fl.cross_validate(frame, "y ~ a")):
        assert_close(
            parse_numeric_cells(scores), [scores.n, scores.rmse, scores.mae, scores.r2, scores.cost], rtol=1e-3
        )
