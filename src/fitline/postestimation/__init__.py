"""Statistics, hypothesis tests and marginal effects that are computed from a fitted model."""
