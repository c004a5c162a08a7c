"""Progress reporting for long-running operations. No listener is registered by default."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Listener = Callable[[str], None]

_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


def report_progress(status: str) -> None:
    """Send a status message, such as "epoch 40, cost 4.48", to the current listener, if any."""
    if listener := _listener.get():
        listener(status)


@contextmanager
def watch(listener: Listener) -> Iterator[None]:
    """Report the progress of long-running operations within a `with` block.

    Args:
        listener: Called with each status message, such as "Reading row 262,144".

    Example:
        >>> with fl.watch(print):
        ...     model = fl.fit(houses, "price ~ area", penalty=fl.Ridge(folds=2))
        Cross-validating the penalty on fold 1
        Cross-validating the penalty on fold 2
    """
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)
