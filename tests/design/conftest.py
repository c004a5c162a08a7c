"""Fixtures for the direct tests of the design package."""

import numpy as np
import pytest

from fitline.backends.registry import open_table
from fitline.design.design import Weighting
from fitline.preprocessing.pipeline import DesignRequest, prepare_design


@pytest.fixture
def table(frame):
    return open_table(frame)


@pytest.fixture
def design(table):
    """A weighted design with dense columns, dummy columns and their interaction."""
    request = DesignRequest("y ~ a + log(b) + zone + a:zone", Weighting(weight_column="w"))
    return prepare_design(table, request).design


@pytest.fixture
def model_matrix(frame):
    """The model matrix of `design`, computed without fitline, shape (row_count, column_count)."""
    a = frame["a"].to_numpy()
    north = (frame["zone"] == "north").to_numpy().astype(float)
    west = (frame["zone"] == "west").to_numpy().astype(float)
    return np.column_stack([np.ones(len(a)), a, np.log(frame["b"]), north, west, a * north, a * west])
