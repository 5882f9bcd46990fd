"""Checks a call, and tells its handler what was checked."""

from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal

import anyio.from_thread

from rolegate.client import Caller, RolegateError
from rolegate.client._interface import PolicyClient
from rolegate.mcp._failures import Failure, Refused, misconfigured, refused, undecided
from rolegate.mcp.guard.actors import ACTIVE_CONNECTION, Actor

Kind = Literal["tool", "prompt", "resource"]
Access = Literal["read", "write"]


@dataclass(frozen=True, slots=True)
class Target:
    """What is to run: a tool, a prompt or a resource's URI."""

    kind: Kind
    name: str
    arguments: Mapping[str, Any] = field(default_factory=dict)


@dataclass(eq=False)
class RequestScope:
    """One request's way through the guard, which nested calls share."""

    client: PolicyClient
    actor: Actor
    # Gives a failure the type that this SDK lets out of a handler.
    raisable: Callable[[Failure], Failure] = lambda failure: failure
    last_failure: Failure | None = None
    unawaited: int = 0

    async def check(self, target: Target, *resolved: tuple[str, Access]) -> "Call":
        try:
            return Call(self, target, await self._allowed_user(target, resolved))
        except Failure as failure:
            self.last_failure = failure
        except RolegateError as error:
            self.last_failure = undecided(error)
        raise self.raisable(self.last_failure)

    async def _allowed_user(self, target: Target, resolved: tuple[tuple[str, Access], ...]) -> str:
        caller, workspace = self.actor.caller, self.actor.workspace
        if not workspace:
            raise refused("no_workspace", _how_to_choose(self.actor, target.kind))
        decision = await self.client.check(
            caller, workspace, target.name, target.arguments, resolved=resolved, kind=target.kind
        )
        if not decision.allowed:
            assert decision.refusal is not None
            raise Refused(decision.refusal)
        await self._refuse_twins(target)
        return decision.user

    async def _refuse_twins(self, target: Target) -> None:
        """Go's JSON reader, for one, would take "From" in place of the "from" that was checked."""
        folded = [_fold(name) for name in target.arguments]
        if len(set(folded)) == len(folded):
            return
        listed = await self.client.list_tools(self.actor.caller, self.actor.workspace)
        entries = listed.tools if target.kind == "tool" else listed.prompts
        entry = next((entry for entry in entries if entry.name == target.name), None)
        # With no entry, the policy has changed since the check, and any argument might be bound.
        for bound in entry.address_arguments if entry else target.arguments:
            if folded.count(_fold(bound)) > 1:
                raise refused("invalid_address", "an address argument is given in two spellings")


def _how_to_choose(actor: Actor, kind: Kind) -> str:
    if actor.mode != "explicit":
        return "no workspace is active; whoAmI lists yours"
    if kind == "resource":
        return "a resource cannot name a workspace; add ?workspace=NAME to the server's URL"
    return f'the argument "{ACTIVE_CONNECTION}" must name a workspace; whoAmI lists yours'


def _fold(name: str) -> str:
    return name.casefold().replace("_", "").replace("-", "")


class Call:
    """The call that is running. Act for its `user` in its `workspace`: those were checked."""

    def __init__(self, scope: RequestScope, target: Target, user: str) -> None:
        self._scope = scope
        self._target = target
        self._user = user
        self._over = False

    @property
    def user(self) -> str:
        """For a key or an app token, its owner."""
        return self._user

    @property
    def workspace(self) -> str:
        return self._scope.actor.workspace

    @property
    def caller(self) -> Caller:
        """For further questions to the client. It keeps the credential's limits; `user` doesn't."""
        return self._scope.actor.caller

    def require(self, address: str, access: Access) -> Coroutine[None, None, None]:
        """Checks an address that the handler looked up itself. Await it before acting.

        Raises `Refused`, which reaches the model like any other refusal.
        """
        self._scope.unawaited += 1
        return self._require(address, access)

    def require_blocking(self, address: str, access: Access) -> None:
        """`require`, for a handler that is not async and so runs in a worker thread."""
        anyio.from_thread.run(self.require, address, access)

    async def _require(self, address: str, access: Access) -> None:
        self._scope.unawaited -= 1
        await self._scope.check(self._target, (address, access))


_current: ContextVar[Call | None] = ContextVar("rolegate_call", default=None)


def current_call() -> Call:
    """Raises LookupError anywhere but in the handler of a call that the guard has allowed."""
    call = running_call()
    if call is None:
        raise LookupError("no guarded call is running: is the server protected?")
    return call


def running_call() -> Call | None:
    call = _current.get()
    # A task that a handler started keeps its context, and may go on to serve someone else.
    return None if call is None or call._over else call


def recheck() -> Callable[[], Awaitable[None]]:
    """Gives a way to check the running call again, for when it has waited after its check."""
    call = current_call()

    async def check() -> None:
        await call._scope.check(call._target)

    return check


@contextmanager
def running(call: Call) -> Iterator[None]:
    token = _current.set(call)
    try:
        yield
    finally:
        call._over = True
        _current.reset(token)
    if call._scope.unawaited:
        raise misconfigured(f"the handler of {call._target.name!r} did not await require()")
