"""Checks a call, and tells its handler what was checked."""

import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from time import time_ns
from typing import Any, Literal, cast

import anyio.from_thread

from rolegate.client import AsyncWorkspaceAdmin, Caller, RolegateError
from rolegate.client._administration import AsyncAdministration
from rolegate.client.interface import PolicyClient
from rolegate.client.requests import Kind, Resolved, ResolvedObjects
from rolegate.mcp._failures import (
    Failure,
    Refused,
    misconfigured,
    not_administered,
    refused,
    undecided,
)
from rolegate.mcp._outcomes import ALLOWED, report
from rolegate.mcp.guard.actors import ACTIVE_CONNECTION, Actor
from rolegate.mcp.guard.drift import ServedSchemas, is_bound

Access = Literal["read", "write"]
Object = str | int | PurePath

# These refuse the key or app itself, so a dry run enforces them too.
_ABOUT_THE_CREDENTIAL = frozenset({"invalid_token", "app_not_approved", "workspace_not_allowed"})
# These show that the caller has no access to the workspace at all.
_NO_ACCESS = _ABOUT_THE_CREDENTIAL | {"not_a_member"}


def new_call_id() -> str:
    """It begins with the time, so that a database's index of them grows at one end."""
    return f"{time_ns() // 10**6:012x}{secrets.token_hex(6)}"


@dataclass(frozen=True, slots=True)
class Target:
    """What is to run: a tool, a prompt or a resource's URI."""

    kind: Kind
    name: str
    arguments: Mapping[str, Any] = field(default_factory=dict)


@dataclass(eq=False)
class RequestScope:
    """One call's way through the guard: its checks, and what the decision log says of it."""

    client: PolicyClient
    actor: Actor
    # Gives a failure the type that this SDK lets out of a handler.
    raisable: Callable[[Failure], Failure] = lambda failure: failure
    handler_failure: Failure | None = None
    unawaited: int = 0
    on_its_way: bool = False  # the call that the guard checked has yet to reach the server
    call_id: str = field(default_factory=new_call_id)
    probe: bool = False  # nothing runs on these checks, so they are not logged
    schemas: ServedSchemas | None = None
    logged: str = ""  # what the last check said: "allowed", or a refusal's code
    revision: str = ""  # of the policy that said so

    async def admit(self, target: Target, *, confirmed: bool = False) -> "Call":
        """A call's first check, which also compares the catalog's bindings with the server."""
        call = await self.check(target, confirmed=confirmed)
        with self._raising():
            if await self.require_fit(target, may_list=True):
                return await self.check(target, confirmed=confirmed)  # a list can take minutes
        return call

    async def check(
        self,
        target: Target,
        *,
        confirmed: bool = False,
        resolved: Resolved = (),
        resolved_objects: ResolvedObjects = (),
    ) -> "Call":
        actor = self.actor
        with self._raising():
            if actor.refusal:
                raise actor.refusal
            if not actor.workspace:
                raise refused("no_workspace", _how_to_choose(actor, target.kind))
            decision = await self.client.check(
                actor.caller,
                actor.workspace,
                target.name,
                target.arguments,
                resolved=resolved,
                resolved_objects=resolved_objects,
                kind=target.kind,
                confirmed=confirmed,
                audit_only=actor.audit_only,
                call_id=self.call_id,
                probe=self.probe,
            )
            self.revision = decision.revision
            self.logged = decision.refusal.code if decision.refusal else ALLOWED
            if actor.mode != "pinned" and self.logged not in _NO_ACCESS:
                actor.state.workspaces.add([actor.workspace])
            if not decision.allowed:
                assert decision.refusal is not None
                if not actor.audit_only or decision.refusal.code in _ABOUT_THE_CREDENTIAL:
                    raise Refused(decision.refusal)
        return Call(self, target, decision.user, confirmed=confirmed)

    async def require_fit(self, target: Target, *, may_list: bool) -> bool:
        """Raises Refused if the server lacks a bound argument. True if it had to be listed."""
        kind, name, schemas = target.kind, target.name, self.schemas
        if schemas is None or kind == "resource" or self.actor.audit_only:
            return False
        entry = await schemas.drift.entry(self.actor, kind, name, self.revision)
        if not is_bound(entry):
            return False
        schema = await schemas.at_hand(kind, name)
        if listing := schema is None and may_list:
            schema = await schemas.fetch(kind, name)
        if schema is not None and (changed := schemas.drift.refusal(entry, schema)):
            raise changed
        return listing

    @asynccontextmanager
    async def reporting(self, target: Target) -> AsyncIterator[None]:
        """Makes sure that the decision log has the refusal that ends this call, if one does."""
        try:
            yield
        except Refused as error:
            await self.report(target, error.refusal.code, *error.refusal.arguments[:1])
            raise
        except Failure as error:
            cause = error.data.get("rolegate/error", {})
            never_sent = cause.get("code") == "upstream_unavailable" and cause["retryable"]
            if self.logged and (never_sent or cause.get("code") == "invalid_request"):
                await self.report(target, cause["code"])
            raise

    async def report(self, target: Target, outcome: str, argument: str = "") -> None:
        """Most calls end as their last check said, and need no report."""
        ran_anyway = outcome == ALLOWED and self.actor.audit_only
        if outcome != self.logged and not (ran_anyway or self.probe):
            self.logged, actor = outcome, self.actor
            details = {"kind": target.kind, "call_id": self.call_id, "argument": argument}
            await report(
                self.client, actor.caller, actor.workspace, target.name, outcome, **details
            )

    @contextmanager
    def _raising(self) -> Iterator[None]:
        try:
            yield
        except Failure as failure:
            raise self.raisable(failure) from None
        except RolegateError as error:
            raise self.raisable(undecided(error)) from None

    async def administer(self, method: str, request: Any) -> Any:
        """Calls AdminService. Its refusals and errors reach the model as a check's do."""
        try:
            return await cast(AsyncAdministration, self.client)._send(method, request)
        except RolegateError as error:
            raise self.raisable(not_administered(error)) from None


def _how_to_choose(actor: Actor, kind: Kind) -> str:
    if actor.mode == "pinned":
        return "this token names no single workspace"
    if kind == "resource":
        how = "call setActiveConnection first, or " if actor.mode == "session" else ""
        return f"a resource cannot name a workspace; {how}add ?workspace=NAME to the server's URL"
    return f'the argument "{ACTIVE_CONNECTION}" must name a workspace; whoAmI lists yours'


class Call:
    """The call that is running. Act for its `user` in its `workspace`: those were checked."""

    def __init__(
        self, scope: RequestScope, target: Target, user: str, *, confirmed: bool = False
    ) -> None:
        self._scope = scope
        self._target = target
        self._user = user
        self._confirmed = confirmed  # this call alone, and none that its handler makes
        self._over = False

    @property
    def user(self) -> str:
        """For a key or an app token, its owner."""
        return self._user

    @property
    def workspace(self) -> str:
        return self._scope.actor.workspace

    @property
    def id(self) -> str:
        """Its id in the decision log. That of a call which a handler makes adds a suffix."""
        return self._scope.call_id

    @property
    def caller(self) -> Caller:
        """For further questions to the client. It keeps the credential's limits; `user` doesn't."""
        return self._scope.actor.caller

    @property
    def admin(self) -> AsyncWorkspaceAdmin:
        """Administers this workspace, as far as this caller may. It needs the account token.

        Its methods raise `Refused`, which reaches the model like any other refusal.
        """
        return AsyncWorkspaceAdmin(self._scope.administer, self.caller, self.workspace)

    def require(self, address: str, access: Access) -> Coroutine[None, None, None]:
        """Checks an address that the handler looked up itself. Await it before acting.

        Raises `Refused`, which reaches the model like any other refusal.
        """
        self._scope.unawaited += 1
        return self._require(resolved=((address, access),))

    def require_blocking(self, address: str, access: Access) -> None:
        """`require`, for a handler that is not async and so runs in a worker thread."""
        self._block_on(self.require, address, access)

    def require_object(
        self, kind: str, value: Object, access: Access
    ) -> Coroutine[None, None, None]:
        """`require`, for an object of one of the catalog's kinds."""
        self._scope.unawaited += 1
        text = str(value) if type(value) is int or isinstance(value, PurePath) else value
        return self._require(objects=((kind, cast(str, text), access),))

    def require_object_blocking(self, kind: str, value: Object, access: Access) -> None:
        """`require_object`, for a handler that is not async."""
        self._block_on(self.require_object, kind, value, access)

    def _block_on(self, require: Callable[..., Coroutine[None, None, None]], *given: Any) -> None:
        anyio.from_thread.run(require, *given)

    async def _require(self, resolved: Resolved = (), objects: ResolvedObjects = ()) -> None:
        self._scope.unawaited -= 1
        await self._scope.check(
            self._target, confirmed=self._confirmed, resolved=resolved, resolved_objects=objects
        )

    def _starts(self, target: Target) -> bool:
        """Whether the server is about to run this very call, and not one that a handler makes."""
        first, self._scope.on_its_way = self._scope.on_its_way, False
        return first and target == self._target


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


def starting_call(target: Target) -> Call | None:
    """The checked call that the server is about to run, if `target` is that and no handler's.

    A server may run it as a task, after its request has been answered.
    """
    call = _current.get()
    return call if call and call._starts(target) else None


def recheck() -> Callable[[], Awaitable[None]]:
    """Gives a way to check the running call again, for when it has waited after its check."""
    call = current_call()

    async def check() -> None:
        scope = call._scope
        if call._over:  # the log has what became of it, and a later refusal does not undo that
            scope = replace(scope, actor=scope.actor.later(), probe=True)
        await scope.check(call._target, confirmed=call._confirmed)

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
