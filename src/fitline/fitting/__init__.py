"""The fit pipeline: from a `ModelSpec` and a table to a fitted model."""
