"""Checks of model assumptions, one per module. They return statistics, which `reporting` describes in words."""
