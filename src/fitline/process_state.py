"""Temporary changes to process-wide settings, which are restored when the last concurrent user finishes."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager


class SharedOverride:
    """A process-wide override that the first user applies and the last one reverts, in any order of threads.

    Args:
        create_context: Creates a context manager that applies the override on entry and reverts it on exit.
    """

    def __init__(self, create_context: Callable[[], AbstractContextManager[object]]) -> None:
        self._create_context = create_context
        self._user_count = 0
        self._exit_stack = ExitStack()
        self._reset_lock()
        if hasattr(os, "register_at_fork"):  # another thread may hold the lock at the moment of a fork
            os.register_at_fork(after_in_child=self._reset_lock)

    def _reset_lock(self) -> None:
        self._lock = threading.Lock()

    @contextmanager
    def apply(self) -> Iterator[None]:
        """Keep the override in force within a `with` block."""
        with self._lock:
            if self._user_count == 0:
                self._exit_stack.enter_context(self._create_context())
            self._user_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._user_count -= 1
                if self._user_count == 0:
                    self._exit_stack.close()
