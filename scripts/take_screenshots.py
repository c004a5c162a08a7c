"""Take the README's screenshots. Run from the project root, after `make demo`."""

import shutil
from pathlib import Path

from playwright.sync_api import Page, sync_playwright

DESCENT_STEP_COUNT = 12


def capture_report(page: Page) -> None:
    page.set_viewport_size({"width": 900, "height": 890})
    page.goto(Path("demo/report.html").resolve().as_uri())
    page.screenshot(path="docs/report.png")


def capture_playground(page: Page) -> None:
    page.set_viewport_size({"width": 1360, "height": 905})
    page.goto(Path("demo/playground.html").resolve().as_uri())
    page.click("#contours", position={"x": 110, "y": 40})
    page.check("#best")
    for _ in range(DESCENT_STEP_COUNT):
        page.click("#step")
    page.screenshot(path="docs/playground.png")


def main() -> None:
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        capture_report(page)
        capture_playground(page)


if __name__ == "__main__":
    main()
