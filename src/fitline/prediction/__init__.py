"""Predictions for new rows, with their intervals, warnings and error metrics."""
