"""Formula parsing, expression trees, and the NumPy and SQL implementations of each formula operation."""
