"""Summaries, diagnostic messages, plots and HTML pages."""
