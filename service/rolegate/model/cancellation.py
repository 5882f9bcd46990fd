"""Stops work in a thread once its caller has gone. A thread cannot be stopped from outside."""

from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import TypeVar

from rolegate.model.errors import Outage

_T = TypeVar("_T")


class Cancellation:
    requested = False


# Whoever starts work in a thread sets this there.
CANCELLATION: ContextVar[Cancellation | None] = ContextVar("cancellation", default=None)


def raise_if_cancelled() -> None:
    if (cancellation := CANCELLATION.get()) and cancellation.requested:
        raise Outage("the caller gave up")


def cancellable(items: Iterable[_T]) -> Iterator[_T]:
    """Yields the items of a loop that can take long, for as long as someone awaits the result."""
    for item in items:
        raise_if_cancelled()
        yield item
