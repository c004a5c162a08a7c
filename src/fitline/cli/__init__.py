"""The command-line interface. It parses options and prints results, and calls only the public API."""

from fitline.cli.app import main

__all__ = ["main"]
