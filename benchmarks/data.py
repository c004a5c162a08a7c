"""Synthetic regression data with correlated features whose means are far from zero."""

import numpy as np
import polars as pl


def generate_arrays(row_count, feature_count, seed=0):
    """Return X, shape (row_count, feature_count), and y, shape (row_count,)."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((row_count, feature_count))
    X += rng.standard_normal((row_count, 1))
    X *= rng.uniform(0.5, 3, feature_count)
    X += rng.uniform(2, 20, feature_count)
    y = 3 + X @ rng.standard_normal(feature_count) + np.sqrt(feature_count) * rng.standard_normal(row_count)
    return X, y


def generate_frame(row_count, feature_count, seed=0):
    """Return the data of `generate_arrays` as a Polars frame with columns x1, x2, ..., y."""
    X, y = generate_arrays(row_count, feature_count, seed)
    features = {f"x{index + 1}": np.ascontiguousarray(X[:, index]) for index in range(feature_count)}
    return pl.DataFrame(features | {"y": y})


def add_categorical_columns(frame, seed=0, **level_counts):
    """Add a text column with the given number of levels for each keyword, and add random level effects to y."""
    rng = np.random.default_rng(seed)
    for name, level_count in level_counts.items():
        codes = rng.integers(0, level_count, frame.height)
        levels = pl.Series(name, [f"{name}{index:04}" for index in range(level_count)])
        level_effects = rng.standard_normal(level_count)
        frame = frame.with_columns(levels[codes], pl.col("y") + level_effects[codes])
    return frame


def add_missing_values(frame, column_names, fraction=0.05, seed=0):
    rng = np.random.default_rng(seed)
    return frame.with_columns(
        frame[name].set(pl.Series(rng.random(frame.height) < fraction), None) for name in column_names
    )


def get_feature_names(frame):
    return [name for name in frame.columns if name != "y"]


def build_formula(feature_count):
    """Return "y ~ x1 + x2 + ...", which both fitline and statsmodels accept."""
    return "y ~ " + " + ".join(f"x{index + 1}" for index in range(feature_count))


def standardize_columns(X):
    return (X - X.mean(axis=0)) / X.std(axis=0)
