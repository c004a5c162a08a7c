"""The HTML report: its headline section, its code snippets, its size and its number of passes over the rows."""

import html
import re
import shlex
import subprocess

import numpy as np
import pytest
from oracles import assert_close

import fitline as fl
from fitline.data.memory import MemoryTable

IGNORE_WARNINGS = pytest.mark.filterwarnings("ignore::fitline.FitlineWarning")
LOG_FORMULA = "log(y) ~ a + zone"


def render_report(model, data, directory, **options):
    path = directory / "report.html"
    model.report(data, path, **options)
    return path.read_text()


def render_headline(model, data, directory, **options):
    """Return the text of the report's headline section, without tags."""
    report = render_report(model, data, directory, **options)
    section = re.search(r'<section class="top(.*?)</section>', report, re.DOTALL)[1]
    return html.unescape(re.sub(r"<[^>]*>", "", section))


def test_prediction_error_defaults_to_leave_one_out(frame):
    actual = fl.fit(frame, LOG_FORMULA).expected_miss(frame).scores
    expected = fl.cross_validate(frame, LOG_FORMULA, folds="loo")
    assert_close(actual.mae, expected.mae)


def test_prediction_error_uses_validation_scores(frame):
    expected = fl.cross_validate(frame, LOG_FORMULA, folds=5)
    assert fl.fit(frame, LOG_FORMULA).expected_miss(frame, validation=expected).scores == expected


def test_prediction_error_uses_test_rows(frame):
    model = fl.fit(frame, LOG_FORMULA)
    assert model.expected_miss(frame, test=frame[:40]).scores == model.evaluate(frame[:40])


def test_headline_and_summary_show_same_prediction_error(frame, tmp_path):
    model = fl.fit(frame, LOG_FORMULA)
    prediction_error = model.expected_miss(frame, test=frame[:40])
    assert f"{model.evaluate(frame[:40]).mae:.3g}" in str(prediction_error)
    assert str(prediction_error) in render_headline(model, frame, tmp_path, test=frame[:40])
    unwrapped_summary = " ".join(model.summary(miss=prediction_error).split())
    assert str(prediction_error) in unwrapped_summary


@pytest.fixture
def noise_data(rng, frame):
    """25 rows of independent columns. They are drawn from `rng` after `frame`."""
    return {name: rng.standard_normal(25) for name in "abcdefghy"}


def assert_headline_starts_with_warning(headline, expected_warning):
    assert headline.index(expected_warning) < headline.index("Prediction error")
    assert "assumption checks pass" not in headline


@IGNORE_WARNINGS
def test_headline_starts_with_lack_of_predictive_power(noise_data, tmp_path):
    model = fl.select(noise_data, "y ~ .", method="forward")
    assert_headline_starts_with_warning(render_headline(model, noise_data, tmp_path), "no better than their mean")


@IGNORE_WARNINGS
def test_headline_starts_with_convergence_failure(frame, tmp_path):
    model = fl.fit(frame, "y ~ a", solver=fl.GradientDescent(1e-4, epochs=3))
    assert_headline_starts_with_warning(render_headline(model, frame, tmp_path), "did not converge")


@IGNORE_WARNINGS
def test_headline_starts_with_saturated_model_warning(noise_data, tmp_path):
    data = {name: noise_data[name][:5] for name in "abcdy"}
    model = fl.fit(data, "y ~ .")
    assert_headline_starts_with_warning(render_headline(model, data, tmp_path), "5 rows for 5 coefficients")


@IGNORE_WARNINGS
def test_headline_ranks_factor_by_total_importance(rng, tmp_path):
    codes = rng.integers(0, 40, 2000)
    x = rng.standard_normal(2000)
    level_effects = 2 * rng.standard_normal(40)
    data = {"x": x, "town": [f"t{code}" for code in codes], "y": x + level_effects[codes] + x[::-1]}
    model = fl.fit(data, "y ~ x + town")
    importance = dict(model.importance().rows())
    headline = render_headline(model, data, tmp_path)
    town_index = headline.index(f"town explains {importance['town']:.1%}")
    x_index = headline.index(f"x explains {importance['x']:.1%}")
    assert town_index < x_index


@pytest.mark.parametrize(
    "arguments",
    ["fit d.csv 'y ~ x + z' --test 0.2 --se=HC1", "select d.csv y --method forward", "fit d.csv y --penalty lasso"],
)
def test_recommended_commands_run_with_original_flags(rng, program, tmp_path, arguments):
    def run_command(command):
        argv = [program, *shlex.split(command)[1:]]
        return subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True, check=True).stdout

    x, z = rng.uniform(1, 5, (2, 300))
    y = np.exp(x + 0.1 * rng.standard_t(4, 300)) + z
    np.savetxt(tmp_path / "d.csv", np.c_[x, z, y], delimiter=",", header="x,z,y", comments="")
    run_command(f"fitline {arguments} --seed 3 --report report.html")
    snippets = re.findall(r'"code"><pre>(.*?)</pre>', (tmp_path / "report.html").read_text())
    # The last snippet reproduces the model, and is not a recommendation.
    recommended_commands = {html.unescape(snippet) for snippet in snippets[:-1]}
    assert recommended_commands
    for command in recommended_commands:
        assert "--seed 3" in command
        assert "regression" in run_command(command.replace("--report report.html", ""))


@pytest.mark.parametrize(
    "fit_model",
    [
        lambda data: fl.fit(data, "y ~ 1"),
        lambda data: fl.fit(data, "log(y) ~ sold", se=fl.NeweyWest(order="sold"), weights="w"),
        lambda data: fl.fit(data, "y", penalty=fl.Lasso(), missing="drop"),
        lambda data: fl.fit(data, "y ~ zone", solver=fl.GradientDescent(0.5), counts="rooms"),
        lambda data: fl.select(data, "y ~ a + w", method="best", folds=4),
    ],
    ids=["intercept_only", "newey_west", "lasso", "gradient_descent", "best_subset"],
)
def test_python_snippet_reproduces_model(frame, tmp_path, fit_model):
    model = fit_model(frame)
    report = render_report(model, frame, tmp_path, test=frame.head(50))
    snippet = re.findall(r"<pre>(.*?)</pre>", report, re.DOTALL)[-1]
    namespace = {"data": frame}
    exec(html.unescape(snippet), namespace)
    assert namespace["model"].summary() == model.summary()


def test_report_takes_two_passes(frame, tmp_path, monkeypatch):
    model = fl.fit(frame, "y ~ a * zone")
    requests = []
    original_iter_batches = MemoryTable.iter_batches

    def record_pass(table, request):
        requests.append(request)
        return original_iter_batches(table, request)

    monkeypatch.setattr(MemoryTable, "iter_batches", record_pass)
    model.report(frame, tmp_path / "report.html")
    assert len(requests) == 2


def test_report_size_is_bounded_for_many_rows_and_levels(rng, tmp_path):
    data = {
        "x": rng.standard_normal(30_000),
        "g": [f"level {code}" for code in np.arange(30_000) % 450],
        "y": rng.standard_normal(30_000),
    }
    report_path = tmp_path / "report.html"
    fl.fit(data, "y ~ x + g").report(data, report_path)
    assert report_path.stat().st_size < 1_500_000
