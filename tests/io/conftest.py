"""Fixtures for the tests of the readers."""

import pytest


@pytest.fixture
def write_file(tmp_path):
    """Return a function that writes bytes, or text as UTF-8, to a temporary file and returns its path."""

    def write_content(content, file_name="table"):
        path = tmp_path / file_name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write_content
