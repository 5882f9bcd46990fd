"""Derives the blocking API from the async one, so that each method is written once.

A blocking client runs the same coroutines as an async one. Where they would wait for the service,
it blocks instead, so they finish in one step and need no event loop.
"""

from collections.abc import Awaitable, Callable
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

_P = ParamSpec("_P")
_T = TypeVar("_T")


def blocking(
    method: Callable[Concatenate[Any, _P], Awaitable[_T]],
) -> Callable[Concatenate[Any, _P], _T]:
    """Returns the blocking form of an async method, with the same signature and docstring."""
    return wraps(method)(lambda *arguments, **keywords: finish(method(*arguments, **keywords)))


def finish(work: Awaitable[_T]) -> _T:
    """Runs work that never suspends, and returns its result."""
    try:
        next(work.__await__())
    except StopIteration as finished:
        return cast(_T, finished.value)
    raise AssertionError("a blocking call was suspended")
