"""Helps to unit-test the handlers of a guarded server against a real policy."""

import asyncio
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from inspect import isawaitable
from typing import Any, TypeVar, cast

from rolegate import client
from rolegate.client.interface import PolicyClient
from rolegate.client.requests import Check, Resolved, ResolvedObjects
from rolegate.decision.decide import decide
from rolegate.embedded import AsyncEngine, Engine
from rolegate.embedded.runtime import client_decision, read_request
from rolegate.mcp import Call
from rolegate.mcp.guard.call import CallChecker, Target, running
from rolegate.mcp.guard.requesters import CallerState, Requester
from rolegate.model.catalog import Entry

__all__ = ["acting_as"]

_T = TypeVar("_T")

# A handler that is called directly belongs to no tool, so it runs as one that needs nothing.
_HANDLER = Entry("handler", ())


@contextmanager
def acting_as(
    engine: Engine | AsyncEngine,
    user: str | client.Caller,
    workspace: str,
    *,
    unsafe_add_anyone: bool = False,
) -> Iterator[Call]:
    """Makes `current_call()` work in the block, as if `user` had called a tool in `workspace`.

    The call's `require…`, `can` and `filter` ask the engine's policy. This does not check that
    `user` may call any tool; use `engine.check` for that. Raises `Refused` for someone who is
    suspended, and for a key or an app that may not be used in the workspace. `unsafe_add_anyone` is
    as for `protect`.
    """
    caller = client.Caller(user) if isinstance(user, str) else user
    actor = Requester(caller, workspace, CallerState(caller), adds_anyone=unsafe_add_anyone is True)
    scope = CallChecker(cast(PolicyClient, _HandlerChecks(engine)), actor)
    target = Target("tool", _HANDLER.name)
    call = _DirectCall(scope, target, _blocking(scope.check(target)).user)
    with running(call):
        yield call


class _DirectCall(Call):
    def _block_on(self, ask: Callable[..., Coroutine[None, None, _T]], *given: Any) -> _T:
        """Uses a thread of its own, since a test may have no event loop, or be blocking it."""
        return _blocking(ask(*given))


class _HandlerChecks:
    """Stands in for a client, and decides by the engine's policy with `_HANDLER` as its tool."""

    def __init__(self, engine: Engine | AsyncEngine) -> None:
        self._engine = engine
        self.admin, self.call = engine.admin, engine._call  # for `current_call().admin`

    async def can(self, *question: Any, **options: Any) -> Any:
        answer = self._engine.can(*question, **options)
        return await answer if isawaitable(answer) else answer

    async def filter(self, *question: Any) -> Any:
        answer = self._engine.filter(*question)
        return await answer if isawaitable(answer) else answer

    async def check(
        self,
        caller: client.Caller,
        workspace: str,
        *_: object,
        resolved: Resolved,
        resolved_objects: ResolvedObjects = (),
        **__: object,
    ) -> client.Decision:
        runtime, deadline = self._engine._runtime(), self._engine._deadline(None)

        async def answer() -> client.Decision:
            request = read_request(
                Check(caller, workspace, _HANDLER.name, None, resolved, resolved_objects)
            )
            checks = runtime.application.checks
            request.caller = await checks.resolve(request.caller, workspace, deadline)
            policy = await checks.workspace_snapshot(workspace, deadline)
            catalog = replace(policy.catalog, tools={_HANDLER.name: _HANDLER})
            return client_decision(decide(replace(policy, catalog=catalog), request))

        return await asyncio.wrap_future(runtime.submit("acting_as", answer))


def _blocking(work: Coroutine[None, None, _T]) -> _T:
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, work).result()
