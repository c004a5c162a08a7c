"""Readers and writers for delimited text, JSON Lines, workbooks, Parquet and Arrow files."""
