"""A lock-free `cached_property`. In Python 3.11, all instances share one lock, which serializes threads."""

import functools
import sys
from contextlib import nullcontext
from typing import TYPE_CHECKING

__all__ = ["cached_property"]

if TYPE_CHECKING or sys.version_info >= (3, 12):
    from functools import cached_property
else:

    class cached_property(functools.cached_property):
        """A property that is computed on first access without locking, as in Python 3.12 and later."""

        def __init__(self, function: object) -> None:
            super().__init__(function)
            self.lock = nullcontext()
