"""The playground and the report in Chromium. Console messages, page errors and subresource requests fail a test."""

import re
import shutil

import numpy as np
import polars as pl
import pytest
from oracles import assert_close, get_estimates
from playwright.sync_api import expect, sync_playwright

import fitline as fl
from fitline.formula.operations import OPERATIONS

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on the PATH")
MARKUP_NAME = "</script><b id=leak>$"
EXAMPLE_POINT_COUNT = 24
EMPTY_CHART_POSITION = {"x": 370, "y": 20}
AXIS_LABEL_POSITION = {"x": 10, "y": 130}


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update"]
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)


@pytest.fixture
def page(browser):
    errors = []

    def record_subresource_request(request):
        if not request.is_navigation_request():
            errors.append(request.url)

    page = browser.new_page(viewport={"width": 1360, "height": 900})
    page.on("console", lambda message: errors.append(message.text))
    page.on("pageerror", errors.append)
    page.on("request", record_subresource_request)
    yield page
    page.close()
    assert errors == []


@pytest.fixture(scope="module")
def playground_url(tmp_path_factory):
    """The playground with the bundled example datasets."""
    path = tmp_path_factory.mktemp("playground") / "playground.html"
    return fl.playground(path=path).as_uri()


@pytest.fixture
def playground(page, playground_url):
    page.goto(playground_url)
    return page


@pytest.fixture
def mobile_playground(browser, playground_url):
    context = browser.new_context(viewport={"width": 390, "height": 700}, has_touch=True, is_mobile=True)
    page = context.new_page()
    page.goto(playground_url)
    yield page
    context.close()


def get_center(locator):
    box = locator.bounding_box()
    return {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}


def mask_every_nth_value(column_name, period):
    is_observed = pl.int_range(pl.len()) % period > 0
    return pl.when(is_observed).then(pl.col(column_name))


def parse_update_equations(text):
    """Parse each `← old − rate × gradient = new` into an array row, shape (equation_count, 4)."""
    normalized_text = text.replace("−", "-").replace("(", "").replace(")", "")
    return np.array(re.findall(r"← (\S+) - (\S+) × (\S+) = (\S+)", normalized_text), dtype=float)


@pytest.mark.parametrize(
    ("standardize", "learning_rate", "schedule"), [(True, 0.3, "constant"), (False, 0.02, "inverse")]
)
@pytest.mark.parametrize(("formula_suffix", "parameter_count"), [("", 2), (" - 1", 1)])
def test_displayed_gradient_descent_matches_library(
    page, frame, tmp_path, standardize, learning_rate, schedule, formula_suffix, parameter_count
):
    data = pl.concat([frame] * 3)  # 900 rows exceed the page's sample size.
    data = data.with_columns(mask_every_nth_value("a", 7), mask_every_nth_value("b", 3))
    solver = fl.GradientDescent(learning_rate, schedule, epochs=12, tolerance=0, standardize=standardize)
    with pytest.warns(fl.FitlineWarning, match="missing values"):
        expected_history = fl.fit(data, f"y ~ a{formula_suffix}", solver=solver).history

    page.goto(fl.playground(data, f"y ~ b + a{formula_suffix}", tmp_path / "playground.html").as_uri())
    page.select_option("#feature", "a")
    page.fill("#rate", str(learning_rate))
    page.set_checked("#standardize", standardize)
    page.select_option("#schedule", schedule)
    page.evaluate("setInitialLine({w: 0, b: 0})")
    for _ in range(12):
        page.press("#step", "Enter")

    actual_history = page.evaluate("state.history.map((line) => [line.cost, line.w])")
    assert_close(actual_history, expected_history.select("cost", "coef[a]"), rtol=1e-9)
    equations = parse_update_equations(page.inner_text("#arithmetic"))
    assert len(equations) == parameter_count
    old_values, step_sizes, gradients, new_values = equations.T
    assert_close(old_values - step_sizes * gradients, new_values, rtol=1e-4)


def test_entered_coefficients_update_prediction_and_cost(playground):
    playground.fill("#w", "-0.5")
    playground.fill("#b", "2")
    playground.fill("#prediction-input", "-10")
    model = fl.line({"Intercept": 2, "degrees": -0.5}, target="snowfall")
    expected_cost = model.evaluate(fl.example("snowfall")).cost
    expect(playground.locator("#prediction")).to_have_text("snowfall = 7")
    expect(playground.locator("#cost")).to_contain_text(f"J = {expected_cost:.5g}")


def test_slider_updates_slope_input(playground):
    playground.fill("#w", "-0.5")
    playground.press("#w-slider", "ArrowRight")
    assert float(playground.input_value("#w")) > -0.5


def test_checkbox_shows_optimal_line_for_each_loss(playground):
    playground.check("#best")
    expect(playground.locator("#points .best")).to_have_count(3)


@pytest.mark.parametrize(
    ("learning_rate", "schedule", "step_count", "expected_status"),
    [
        ("0.9", "constant", 999, "Converged"),
        ("5", "constant", 999, "The learning rate 5 was above the stability limit of 2:"),
        ("2.2", "inverse", 999, "Converged"),
        ("1.8", "constant", 3, "Overshooting"),
        ("0.001", "constant", 20, "Slow convergence"),
        ("1e-7", "constant", 10**6, "Step limit reached"),
    ],
)
def test_status_tracks_run_until_reset(playground, learning_rate, schedule, step_count, expected_status):
    playground.fill("#rate", learning_rate)
    playground.select_option("#schedule", schedule)
    playground.evaluate("(stepCount) => { while (stepCount-- && !hasEnded(getRunStatus())) takeStep(); }", step_count)
    playground.fill("#rate", "0.5")  # A new learning rate must not change the status of the completed steps.
    expect(playground.locator("#status")).to_contain_text(expected_status)
    playground.click("#run")
    expect(playground.locator("#status")).to_contain_text("Converged")
    playground.click("#reset")
    expect(playground.locator("#equation")).to_have_text("ŷ = 0·x + 0")


def test_zero_learning_rate_disables_run_button(playground):
    playground.fill("#rate", "0")
    expect(playground.locator("#run")).to_be_disabled()


def test_minibatch_descent_on_sample_converges_to_full_data_fit(page, rng, tmp_path):
    x, noise = rng.standard_normal((2, 20_000))
    data = {"x": x, "y": x + 5 * noise}
    page.goto(fl.playground(data, "y ~ x", tmp_path / "playground.html").as_uri())
    page.select_option("#batch", "16")
    page.select_option("#schedule", "inverse")
    page.click("#contours", position={"x": 120, "y": 60})  # Sets the initial coefficients.
    assert page.input_value("#w") != "0"
    line = page.evaluate("() => { for (let i = 0; i < 15000; i++) takeStep(); return state.history.at(-1); }")
    assert_close([line["b"], line["w"]], get_estimates(fl.fit(data, "y ~ x")), atol=0.02)


def test_only_left_click_inside_axes_adds_point(playground):
    playground.click("#points", position=EMPTY_CHART_POSITION, button="right")
    playground.click("#points", position=AXIS_LABEL_POSITION)
    playground.click("#points", position=EMPTY_CHART_POSITION)
    expect(playground.locator(".point")).to_have_count(EXAMPLE_POINT_COUNT + 1)


def add_and_drag_point(page):
    """Add a point and drag it with the mouse, which leaves it selected."""
    page.click("#points", position=EMPTY_CHART_POSITION)
    expect(page.locator(".point")).to_have_count(EXAMPLE_POINT_COUNT + 1)
    center = get_center(page.locator(".point").last)
    page.mouse.move(center["x"], center["y"])
    page.mouse.down()
    page.mouse.move(center["x"] - 30, center["y"] + 15, steps=3)
    page.mouse.up()


def test_moving_point_to_viewport_limit_refits_optimal_lines(playground):
    add_and_drag_point(playground)
    for _ in range(20):
        playground.keyboard.press("ArrowUp")
    assert playground.evaluate("state.points.at(-1).y") == playground.evaluate("state.viewport.yRange[1]")
    assert playground.is_checked("#best")
    edited_data = pl.DataFrame(playground.evaluate("state.points"))
    for loss, line in playground.evaluate("state.problem.optimalLines").items():
        expected = get_estimates(fl.fit(edited_data, "y ~ x", loss=loss))
        assert_close([line["b"], line["w"]], expected, rtol=1e-4)


def test_restore_reverts_point_edits(playground):
    original_points = playground.evaluate("state.points")
    points = playground.locator(".point")
    add_and_drag_point(playground)
    playground.keyboard.press("Delete")
    expect(points).to_have_count(EXAMPLE_POINT_COUNT)
    for button_id, added_count in (("undo", 1), ("add", 2), ("add", 3), ("remove", 2), ("restore", 0)):
        playground.click(f"#{button_id}")
        expect(points).to_have_count(EXAMPLE_POINT_COUNT + added_count)
    assert playground.evaluate("state.points") == original_points


def test_touch_input_drags_and_removes_point(mobile_playground):
    start = get_center(mobile_playground.locator(".point").nth(12))
    session = mobile_playground.context.new_cdp_session(mobile_playground)
    session.send("Input.dispatchTouchEvent", {"type": "touchStart", "touchPoints": [start]})
    for y_offset in range(10, 80, 10):
        position = {"x": start["x"], "y": start["y"] + y_offset}
        session.send("Input.dispatchTouchEvent", {"type": "touchMove", "touchPoints": [position]})
    session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    end = get_center(mobile_playground.locator(".point.selected"))
    assert_close(end["y"], start["y"] + 70, atol=2)
    mobile_playground.tap("#remove")
    expect(mobile_playground.locator(".point")).to_have_count(EXAMPLE_POINT_COUNT - 1)


def test_mobile_layout_keeps_chart_and_controls_usable(mobile_playground):
    mobile_playground.locator("#standardize").scroll_into_view_if_needed()
    expect(mobile_playground.locator("#points")).to_be_in_viewport(ratio=1)
    expect(mobile_playground.locator("#run")).to_be_in_viewport(ratio=1)
    assert mobile_playground.locator("#rate-slider").bounding_box()["width"] > 300


def test_back_navigation_keeps_dataset_selector_in_sync(playground):
    playground.select_option("#dataset", "cities")
    playground.goto("about:blank")
    playground.go_back()
    assert playground.input_value("#dataset") == playground.evaluate("state.dataset.name")


def fill_what_if_inputs(page, row):
    for label in page.locator(".inputs label").all():
        column_name = label.locator("bdi").inner_text()
        value = str(row[column_name].item())
        choices = label.locator("option").all_inner_texts()
        if choices:
            label.locator("select").select_option(label=value if value in choices else "(any other)")
        else:
            label.locator("input").first.fill(value)


@pytest.mark.filterwarnings("ignore::fitline.FitlineWarning")
@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("log(y) ~ spline(a, 3) * zone + b^2 + C(rooms) + season(sold, 2) + C(weekday(sold))", {}),
        ('sqrt(y) ~ curve(a, 3) + centered(held(b)):a + I(b > 0.1) + I(zone == "north") + offset(w)', {"se": "HC3"}),
        ("y ~ a + b + zone", {"se": fl.Cluster("rooms"), "spread": "constant"}),
        ("y ~ a + I(2 * a) + b | zone + rooms", {}),
        ("y ~ a + b", {"penalty": fl.Lasso()}),
        ("y ~ a + b", {"loss": "huber"}),
        ("y", {}),
    ],
)
def test_what_if_panel_matches_intervals(page, frame, tmp_path, formula, options):
    model = fl.fit(frame, formula, **options)
    report_path = tmp_path / "report.html"
    model.report(frame, report_path)
    page.goto(report_path.as_uri())
    for row in (frame[3], frame[50].with_columns(a=9.0)):
        fill_what_if_inputs(page, row)
        actual = [float(page.get_attribute("#answer", f"data-{name}")) for name in ("prediction", "low", "high")]
        expected = model.intervals(row).select("prediction", "pi_low", "pi_high").row(0)
        assert_close(actual, expected, rtol=1e-8)


@pytest.fixture(scope="module", params=["report", "playground"])
def markup_page_url(request, tmp_path_factory):
    """A page for data with a column named `MARKUP_NAME`."""
    rng = np.random.default_rng(0)
    x = rng.uniform(1, 9, 300)
    zone_codes = rng.integers(0, 3, 300)
    zones = np.array(["east", "north", "west"])[zone_codes]
    data = pl.DataFrame({MARKUP_NAME: x, "zone": zones, "y": 25 + 2 * x + zone_codes + rng.normal(0, 1.8, 300)})
    path = tmp_path_factory.mktemp("markup") / "page.html"
    if request.param == "report":
        fl.fit(data, "y").report(data, path)
    else:
        fl.playground(data, "y", path)
    return path.as_uri()


@pytest.mark.parametrize("markup_page_url", ["report"], indirect=True)
def test_what_if_panel_implements_every_runtime_operation(page, markup_page_url):
    page.goto(markup_page_url)
    unimplemented_operations = set(OPERATIONS) - set(page.evaluate("Object.keys(OPERATIONS)"))
    # These operations are resolved before the page is written.
    assert unimplemented_operations == {"column", "C", "levels", "level", "poly"}


def test_page_escapes_column_names(page, markup_page_url):
    page.goto(markup_page_url)
    assert MARKUP_NAME in page.inner_text("body")
    assert page.locator("#leak").count() == 0


@pytest.mark.parametrize("viewport_width", [360, 1360])
def test_page_renders_without_overflow_or_broken_images(page, markup_page_url, viewport_width):
    page.set_viewport_size({"width": viewport_width, "height": 800})
    page.goto(markup_page_url)
    assert page.evaluate("document.documentElement.scrollWidth") <= viewport_width
    assert page.evaluate("[...document.querySelectorAll('td')].every((td) => td.scrollWidth <= td.clientWidth + 1)")
    assert page.evaluate("[...document.images].every((image) => image.naturalWidth > 0)")
