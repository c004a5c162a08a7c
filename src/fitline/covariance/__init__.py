"""Covariance estimators, one class per type of standard error, and linear contrasts."""
