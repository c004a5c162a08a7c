"""Preprocessing that is learned from the training rows: column screening, knots, level pooling and imputation."""
