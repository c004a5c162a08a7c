"""The manual's `python` blocks pass as doctests, its `sh` blocks exit with status 0, and its links resolve."""

import doctest
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

PROJECT_DIRECTORY = Path(__file__).parent.parent
PAGE_PATHS = [PROJECT_DIRECTORY / "README.md", *sorted((PROJECT_DIRECTORY / "docs").glob("*.md"))]
EXAMPLE_PAGE_PATHS = [path for path in PAGE_PATHS if "```" in path.read_text()]


def extract_code_blocks(path, language):
    return re.findall(rf"```{language}\n(.*?)```", path.read_text(), re.DOTALL)


def extract_heading_anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.MULTILINE)
    return [re.sub("[,×]", "", heading).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("path", EXAMPLE_PAGE_PATHS, ids=lambda path: path.name)
def test_page_examples_pass(path, program, tmp_path, monkeypatch):
    """The `sh` blocks run after the `python` blocks in the same directory, so they can read their output files."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(program).parent), prepend=os.pathsep)
    source = "".join(extract_code_blocks(path, "python"))
    source = re.sub(r"\n(?=\n)", "\n<BLANKLINE>", source)
    examples = doctest.DocTestParser().get_doctest(source, {}, path.name, path.name, 0)
    result = doctest.DocTestRunner().run(examples)
    assert result.attempted > 0
    assert result.failed == 0
    for script in extract_code_blocks(path, "sh"):
        subprocess.run(["sh", "-ec", script], check=True)


def test_reference_is_current():
    output = subprocess.check_output([sys.executable, PROJECT_DIRECTORY / "scripts" / "write_reference.py"], text=True)
    assert output == (PROJECT_DIRECTORY / "docs" / "reference.md").read_text(), "Run `make docs`."


def test_site_builds_without_warnings(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    subprocess.run(command, cwd=PROJECT_DIRECTORY, check=True)
    assert (tmp_path / "index.html").exists()


@pytest.mark.parametrize("path", PAGE_PATHS, ids=lambda path: path.name)
def test_relative_links_resolve(path):
    for link_target, anchor in re.findall(r"\]\(([\w./-]+)(?:#([\w-]+))?\)", path.read_text()):
        target_path = path.parent / link_target
        assert target_path.exists()
        if anchor:
            assert anchor in extract_heading_anchors(target_path)
