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
from rolegate.client.interface import AdminClient, PolicyClient
from rolegate.common.selectors import Tree, fold
from rolegate.mcp._failures import (
    Failure,
    Refused,
    misconfigured,
    not_administered,
    refused,
    undecided,
)
from rolegate.mcp._outcomes import ALLOWED, as_probe, report
from rolegate.mcp.guard.actors import ACTIVE_CONNECTION, Actor
from rolegate.mcp.guard.drift import ServedSchemas, is_bound
from rolegate.mcp.guard.lists import allowed

Kind = Literal["tool", "prompt", "resource"]
Access = Literal["read", "write"]
Object = str | int | PurePath

# These refuse the key or app itself, so a dry run enforces them too.
_ABOUT_THE_CREDENTIAL = frozenset({"invalid_token", "app_not_approved", "workspace_not_allowed"})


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
    last_failure: Failure | None = None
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

    async def check(self, target: Target, *, confirmed: bool = False, **looked_up: Any) -> "Call":
        """`looked_up` is the client's `resolved` or `resolved_objects`."""
        with self._raising():
            user = await self._allowed_user(target, confirmed, looked_up)
        return Call(self, target, user, confirmed=confirmed)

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
            self.last_failure = failure
        except RolegateError as error:
            self.last_failure = undecided(error)
        else:
            return
        raise self.raisable(self.last_failure) from None

    async def administer(self, method: Any, request: Any) -> Any:
        """Calls AdminService. Its refusals and errors reach the model as a check's do."""
        try:
            return await cast(AdminClient, self.client).call(method, request)
        except RolegateError as error:
            self.last_failure = not_administered(error)
        raise self.raisable(self.last_failure)

    async def _allowed_user(
        self, target: Target, confirmed: bool, looked_up: dict[str, Any]
    ) -> str:
        actor = self.actor
        if actor.refusal:
            raise actor.refusal
        if not actor.workspace:
            raise refused("no_workspace", _how_to_choose(actor, target.kind))
        # Only those that are set, since a user's own client may know none of them.
        flags = {"confirmed": confirmed, "audit_only": actor.audit_only}
        options = {"resolved": (), **looked_up, **{flag: True for flag in flags if flags[flag]}}
        if self.probe:
            options |= as_probe(self.client)
        decision = await self.client.check(
            actor.caller,
            actor.workspace,
            target.name,
            target.arguments,
            kind=target.kind,
            call_id=self.call_id,
            **options,
        )
        self.revision = decision.revision
        self.logged = decision.refusal.code if decision.refusal else ALLOWED
        if actor.mode != "pinned" and self.logged not in ("not_a_member", *_ABOUT_THE_CREDENTIAL):
            actor.state.workspaces.add([actor.workspace])
        if not decision.allowed:
            assert decision.refusal is not None
            if not actor.audit_only or decision.refusal.code in _ABOUT_THE_CREDENTIAL:
                raise Refused(decision.refusal)
        elif not actor.audit_only:
            await self._refuse_twins(target)
        return decision.user

    async def _refuse_twins(self, target: Target) -> None:
        """An older service allows "From" beside the "from" it checked, and Go would read that."""
        arguments = target.arguments
        if len(set(map(fold, arguments))) == len(arguments):
            return
        listed = await allowed(self.client, self.actor)
        entries = listed.tools if target.kind == "tool" else listed.prompts
        entry = next((entry for entry in entries if entry.name == target.name), None)
        # With no entry, the policy has changed since the check, and any argument might be bound.
        if not entry or Tree.of((), entry.address_arguments).twins(arguments):
            raise refused("invalid_address", "an address argument is given in two spellings")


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
        stub = cast(AdminClient, self._scope.client).admin
        return AsyncWorkspaceAdmin(self._scope.administer, stub, self.caller, self.workspace)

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
        return self._require(resolved_objects=((kind, text, access),))

    def require_object_blocking(self, kind: str, value: Object, access: Access) -> None:
        """`require_object`, for a handler that is not async."""
        self._block_on(self.require_object, kind, value, access)

    def _block_on(self, require: Callable[..., Coroutine[None, None, None]], *given: Any) -> None:
        anyio.from_thread.run(require, *given)

    async def _require(self, **looked_up: Any) -> None:
        self._scope.unawaited -= 1
        await self._scope.check(self._target, confirmed=self._confirmed, **looked_up)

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
