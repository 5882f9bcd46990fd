"""Derives the blocking API from the async one, so that each method is written once.

A blocking client runs the same coroutines as an async one. Where they would wait for the service,
it blocks instead, so they finish in one step and need no event loop.
"""

from collections.abc import Callable, Coroutine
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

_P = ParamSpec("_P")
_T = TypeVar("_T")


def blocking(
    method: Callable[Concatenate[Any, _P], Coroutine[Any, Any, _T]],
) -> Callable[Concatenate[Any, _P], _T]:
    """Returns the blocking form of an async method, with the same signature and docstring."""

    @wraps(method)
    def run(*arguments: Any, **keywords: Any) -> _T:
        try:
            method(*arguments, **keywords).send(None)
        except StopIteration as finished:
            result: _T = finished.value
            return result
        raise AssertionError("a blocking call was suspended")

    return run
