"""What each kind of report concludes in a browser, and the playground's lines, on data with a known answer."""

import re
import shutil

import numpy as np
import polars as pl
import pytest
from oracles import assert_close
from playwright.sync_api import sync_playwright
from typer.testing import CliRunner

import fitline as fl
from fitline.cli.app import app

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on the PATH")
ROW_COUNT = 1500
EXPECTED_CONCLUSIONS = {
    "least_squares": ("y ~ x", {}, r"least-squares model.*x is 1 higher, y is on average (2\.0|1\.9)"),
    "lasso": ("y ~ x + noise", {"penalty": fl.Lasso(0.3)}, r"Kept: x\. Dropped: noise\."),
    "quantile": ("y ~ x", {"loss": fl.Quantile(0.9)}, r"(89|90)\.\d% of the.*the 0\.9 quantile of y is.*Quantile loss"),
    "huber": ("y ~ x", {"loss": "huber"}, r"robust regression.*of the robust loss.*y is typically"),
    "fixed_effects": ("y ~ x | firm", {}, r"within the same firm.*of the variance within groups"),
    "instruments": ("y ~ 1 | x ~ z", {}, r"only path from z to y is through x"),
    "season": ("y ~ season(t, 1, period=12)", {}, r"follows a season in t, with a cycle of 12\."),
    "mixed": ("y ~ x + (1 | firm)", {}, r"mixed model: each firm"),
    "autoregressive": ("y ~ x", {"order": "t", "correlation": fl.AR(1)}, r"autoregressive errors"),
    "survey": ("y ~ x", {"weights": "w", "se": fl.Survey("firm")}, r"survey regression"),
    "deming": ("y ~ x", {"loss": fl.Deming()}, r"Deming regression"),
}


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    z, noise, error = rng.normal(size=(3, ROW_COUNT))
    t = np.arange(ROW_COUNT)
    x = 0.8 * z + 0.6 * rng.normal(size=ROW_COUNT)
    firm = rng.integers(0, 10, ROW_COUNT)
    columns = {"t": t, "x": x, "z": z, "noise": noise, "firm": firm, "w": rng.uniform(1e-6, 3e-6, ROW_COUNT)}
    return pl.DataFrame(columns | {"y": 100 + 2 * x + np.sin(t * np.pi / 6) + firm / 10 + error})


@pytest.fixture(scope="module")
def page():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()


@pytest.fixture(scope="module")
def firefox(tmp_path_factory):
    """Playwright cannot drive a stock Firefox, so this uses its own protocol, Marionette."""
    binary = shutil.which("firefox-esr") or shutil.which("firefox")
    if not binary:
        pytest.skip("firefox is not on the PATH")
    workspace = str(tmp_path_factory.mktemp("firefox"))
    client = pytest.importorskip("marionette_driver.marionette").Marionette(
        bin=binary, headless=True, workspace=workspace, gecko_log=workspace
    )
    client.start_session()
    yield client
    client.quit(in_app=False)
    client.cleanup()


def open_report(page, model, data, directory, **options):
    model.report(data, directory / "report.html", **options)
    page.goto((directory / "report.html").as_uri())
    return " ".join(page.inner_text("main").split())


@pytest.mark.parametrize("kind", EXPECTED_CONCLUSIONS)
def test_report_states_what_the_model_means(page, data, tmp_path, kind):
    formula, options, pattern = EXPECTED_CONCLUSIONS[kind]
    assert re.search(pattern, open_report(page, fl.fit(data, formula, **options), data, tmp_path))
    if kind == "lasso":
        assert page.locator("#what-if input[type=range]").count() == 1
    if kind == "instruments":
        assert not page.locator("img[alt*=leverage]").count()


@pytest.mark.parametrize("kind", EXPECTED_CONCLUSIONS)
def test_firefox_shows_the_same_conclusions(firefox, data, tmp_path, kind):
    formula, options, pattern = EXPECTED_CONCLUSIONS[kind]
    fl.fit(data, formula, **options).report(data, tmp_path / "report.html")
    firefox.navigate((tmp_path / "report.html").as_uri())
    text = " ".join(firefox.execute_script("return document.body.innerText").split())
    assert re.search(pattern, text)
    assert kind == "mixed" or re.search(r"Predicted y: (9|10)\d", text)


def test_firefox_runs_the_playground(firefox, tmp_path):
    firefox.navigate(fl.playground(path=tmp_path / "play.html").as_uri())
    firefox.find_element("id", "run").click()
    assert (
        pytest.importorskip("marionette_driver")
        .Wait(firefox, timeout=30)
        .until(lambda client: "Converged" in client.find_element("id", "status").text)
    )


def test_what_if_uses_the_new_rows_weight_and_the_level(page, data, tmp_path):
    model = fl.fit(data, "y ~ x", weights="w")
    assert "95%" not in open_report(page, model, data, tmp_path, level=0.8).partition("Assumption checks")[0]
    page.fill("#what-if input[type=number] >> nth=0", "1")
    page.fill("#row-weight", "1e-6")
    expected = model.intervals({"x": [1], "w": [1e-6]}, 0.8)["pi_high"]
    assert_close(page.get_attribute("#answer", "data-high"), expected[0], 1e-7)


def test_command_line_report_shows_flags_and_keeps_earlier_files(page, tmp_path):
    arguments = ["fit", str(fl.example("houses")), "price ~ area + zone", "--save", str(tmp_path / "model.json")]
    assert CliRunner().invoke(app, [*arguments, "--report", str(tmp_path / "report.html")]).exit_code == 0
    page.goto((tmp_path / "report.html").as_uri())
    recommendations = " ".join(page.locator(".recommendation").all_inner_texts())
    assert "--se HC3" in recommendations
    assert not re.search(r"--save|--report|se=|`", recommendations)


@pytest.mark.parametrize("loss", ["squared", "absolute", "huber"])
def test_playground_lines_are_those_of_all_rows(page, data, tmp_path, loss):
    page.goto(fl.playground(data, "y ~ noise", tmp_path / "play.html").as_uri())
    page.select_option("#loss", loss)
    optimum = page.evaluate("state.problem.optimum")
    assert_close([optimum["b"], optimum["w"]], list(fl.fit(data, "y ~ noise", loss=loss).coef.values()), 1e-6)
    assert page.evaluate("state.problem.computeGradient(state.problem.optimum)") == [0, 0]


def test_playground_samples_a_sparse_column_and_names_omitted_terms(page, data, tmp_path):
    sparse = data.with_columns(x=pl.when(pl.col("t") % 100 == 0).then("x"))
    page.goto(fl.playground(sparse, "y ~ x + C(firm)", tmp_path / "play.html").as_uri())
    assert page.locator(".point").count() == ROW_COUNT // 100
    assert "C(firm)" in page.inner_text("#data-description")
