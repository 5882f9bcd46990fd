"""Checks the calls and lists that a handler requests of its own server, bypassing middleware."""

import secrets
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from rolegate.mcp._failures import Failure, misconfigured, refused
from rolegate.mcp.guard import lists
from rolegate.mcp.guard.call import (
    ALLOWED,
    Call,
    CallChecker,
    Target,
    running,
    running_call,
    starting_call,
)
from rolegate.mcp.guard.middleware import Guard
from rolegate.mcp.guard.requesters import ACTIVE_CONNECTION

_T = TypeVar("_T")

# For each list method of a server: the catalog's section, and the attribute that names an entry.
LISTS: dict[str, tuple[lists.Section, str]] = {
    "list_tools": ("tools", "name"),
    "list_prompts": ("prompts", "name"),
    "list_resources": ("resources", "uri"),
    "list_resource_templates": ("resources", "uri_template"),
}


async def checked(guard: Guard, target: Target, run: Callable[[], Awaitable[_T]]) -> _T:
    """Runs a tool, prompt or resource, and checks it first unless the guard just has."""
    if call := _own(guard, starting_call(target)):
        try:
            return await run()
        except Failure as failure:
            call._checker.handler_failure = failure
            raise
    if call := _own(guard, running_call()):
        return await _run_nested(call._checker, target, run)
    cause = (
        f"{target.kind} {target.name!r} was called from outside the guard: protect the outermost "
        "server, and call it only from a handler that is still running"
    )
    raise guard.to_sdk_error(misconfigured(cause))


async def filtered(guard: Guard, method: str, entries: Sequence[_T]) -> Sequence[_T]:
    """Filters a list if a handler requested it."""
    if (call := _own(guard, running_call())) is None:
        return entries  # a client requested it, and the middleware will filter it
    return await lists.filter_models(guard.client, call._checker.requester, entries, *LISTS[method])


async def _run_nested(outer: CallChecker, target: Target, run: Callable[[], Awaitable[_T]]) -> _T:
    """Checks and runs a nested call. It is logged separately, under the outer id plus a suffix."""
    call_id = f"{outer.call_id.partition('-')[0]}-{secrets.token_hex(4)}"
    requester = outer.requester
    if target.arguments.get(ACTIVE_CONNECTION) not in (None, "", requester.workspace):
        sentence = f'a call within a call cannot move; give the outer one "{ACTIVE_CONNECTION}"'
        requester = replace(requester, refusal=refused("no_workspace", sentence))
    checker = CallChecker(
        outer.client, requester, outer.to_sdk_error, call_id=call_id, schemas=outer.schemas
    )
    async with checker.reporting(target):
        with running(await checker.admit(target)):
            result = await run()
    await checker.report(target, ALLOWED)
    return result


def _own(guard: Guard, call: Call | None) -> Call | None:
    return call if call and guard.owns(call._checker) else None
