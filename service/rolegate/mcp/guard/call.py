"""Checks a call, and tells its handler what was checked."""

import os
import secrets
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Generator,
    Iterable,
    Iterator,
    Mapping,
)
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial
from time import time_ns
from typing import Any, Generic, NoReturn, TypeVar, cast

import anyio.from_thread

from rolegate.client import AdminRefused, AsyncWorkspaceAdmin, Caller, Decision, RolegateError
from rolegate.client.interface import AdminClient, PolicyClient
from rolegate.client.methods import AsyncMethods
from rolegate.client.objects import Object, object_text
from rolegate.client.requests import Access, Kind, Resolved
from rolegate.common.selectors import without_empty
from rolegate.mcp import _failures
from rolegate.mcp._failures import (
    SUSPENDED,
    Failure,
    Refused,
    Undecided,
    is_permitted,
    misconfigured,
    refused,
    undecided,
)
from rolegate.mcp.guard.drift import ServedSchemas, is_bound
from rolegate.mcp.guard.requesters import ACTIVE_CONNECTION, Requester
from rolegate.v1.waiting_call_pb2 import (
    ApproveCallRequest,
    DenyCallRequest,
    ListWaitingCallsRequest,
)

ALLOWED = "allowed"  # the outcome of a call that ran

Objects = Iterable[tuple[str, Object, Access]]
_T = TypeVar("_T")
_Object = TypeVar("_Object", bound=Object)

# These codes reject the caller whatever the rules say, so even a dry run enforces them.
_ABOUT_THE_CALLER = {"invalid_token", "app_not_approved", "workspace_not_allowed", SUSPENDED}
# These show that the caller has no access to the workspace at all.
_NO_ACCESS = _ABOUT_THE_CALLER | {"not_a_member"}
# The service would take these for the person's own, if the front end names them by user id.
_APPROVERS_REQUESTS = ListWaitingCallsRequest, ApproveCallRequest, DenyCallRequest


def new_call_id() -> str:
    """Returns an id that begins with the time, so that a database index grows at one end."""
    return f"{time_ns() // 10**6:012x}{os.urandom(6).hex()}"


@dataclass(slots=True)
class Target:
    """The tool, prompt or resource that a call asks for. A resource's `name` is its URI."""

    kind: Kind
    name: str
    arguments: Mapping[str, Any] = field(default_factory=dict)

    def as_checked(self, decision: Decision) -> "Target":
        """Returns the target without the empty arguments that the check took to be absent."""
        if not decision.empty_selectors:
            return self
        return replace(self, arguments=without_empty(decision.empty_selectors, self.arguments))


@dataclass(eq=False)
class CallChecker:
    """Makes all the checks of one call, and keeps the decision log in step with its outcome."""

    client: PolicyClient
    requester: Requester
    # Converts a failure to an exception type that the SDK will not mask as a crash.
    to_sdk_error: Callable[[Failure], Failure] = lambda failure: failure
    schemas: ServedSchemas | None = None
    call_id: str = field(default_factory=new_call_id)
    handler_failure: Failure | None = None  # what the handler raised, if it was a Failure
    unawaited: int = 0  # how many `require` calls the handler has made but not awaited
    awaiting_handler: bool = False  # the call is allowed, but its handler has not started
    probe: bool = False  # the checks only decide what to show, so they are not logged
    logged: str = ""  # the outcome that the log has so far: "allowed", or a refusal's code
    revision: str = ""  # the policy's revision at the last check
    is_metered: bool = False  # the tool has a limit or an approval
    counted: bool = False  # a check has allowed the call, so further ones use up nothing
    has_started: bool = False  # its handler has made a check, and so is running
    # Raises a Failure if the front end would not run the call, whatever the policy says.
    vet: Callable[[Target], Awaitable[None]] | None = None

    async def admit(self, given: Target, *, confirmed: bool = False) -> "Call":
        """Makes the checks before a call starts. Run the returned call's target, and not `given`.

        Raises Refused or Undecided.
        """
        droppable, is_vetted = given.kind != "resource", False  # a URI is passed on as it is
        try:
            # 1. Ask. If an allowed call would use something up, this is only a probe.
            may_count = not (self.counted or self.requester.audit_only)
            decision = await self._ask(given, confirmed, droppable, preliminary=may_count)
            target = given.as_checked(decision)
            # 2. In that case, make the front end's own tests, and then ask in earnest.
            if decision.preliminary:
                self.is_metered = True
                if is_vetted := is_permitted(decision):
                    await self.check_schema(target, may_list=True)
                    if self.vet:
                        await self.vet(target)
                decision = await self._ask(target, confirmed, droppable)
                target = target.as_checked(decision)
            self._enforce(decision)
            # 3. For any other call, compare the tool's schema with the catalog now.
            schemas, key = self.schemas, (target.kind, target.name, self.revision)
            may_drift = not (is_vetted or schemas is None or key in schemas.drift.unbound)
            if may_drift and await self.check_schema(target, may_list=True):
                # Listing can take minutes, in which access may have been revoked.
                self._enforce(decision := await self._ask(target, confirmed, droppable))
                target = target.as_checked(decision)
        except (Failure, RolegateError) as error:
            raise self.as_sdk_error(error) from None
        return Call(self, target, decision.user, confirmed, given)

    async def check(
        self,
        target: Target,
        *,
        confirmed: bool = False,
        resolved: Resolved = (),
        objects: Objects = (),
    ) -> "Call":
        """Checks a call that was admitted, or a probe. Raises Refused or Undecided."""
        try:
            texts = [(kind, object_text(value), access) for kind, value, access in objects]
            decision = await self._ask(target, confirmed, resolved=resolved, resolved_objects=texts)
            self._enforce(decision)
        except (Failure, RolegateError) as error:
            raise self.as_sdk_error(error) from None
        return Call(self, target, decision.user, confirmed)

    async def _ask(
        self, target: Target, confirmed: bool, drops_empty: bool = False, **options: Any
    ) -> Decision:
        requester = self.requester
        if requester.refusal:
            raise requester.refusal
        if not requester.workspace:
            raise refused("no_workspace", _how_to_choose(requester, target.kind))
        decision = await self.client.check(
            requester.caller,
            requester.workspace,
            target.name,
            target.arguments,
            kind=target.kind,
            confirmed=confirmed,
            audit_only=requester.audit_only,
            call_id=self.call_id,
            probe=self.probe,
            # If a plain tool has gained a limit or an approval since the first check, count the
            # call after all, unless its handler has started.
            recheck=self.counted and (self.is_metered or self.has_started),
            drops_empty=drops_empty,
            **options,
        )
        self.revision = decision.revision
        if not decision.preliminary:
            self.logged = decision.refusal.code if decision.refusal else ALLOWED
            self.counted |= decision.allowed and not self.probe
            if requester.mode != "pinned" and self.logged not in _NO_ACCESS:
                requester.state.workspaces.add([requester.workspace])
        return decision

    def _enforce(self, decision: Decision) -> None:
        if decision.allowed:
            return
        assert decision.refusal is not None
        if self.probe and is_permitted(decision):  # a limit holds back calls, and hides nothing
            return
        if not self.requester.audit_only or decision.refusal.code in _ABOUT_THE_CALLER:
            raise Refused(decision.refusal)

    async def check_schema(self, target: Target, *, may_list: bool) -> bool:
        """Raises Refused if the tool or prompt lacks an argument that the catalog binds.

        Returns True if the server had to be asked for its list, which only `may_list` permits.
        """
        kind, schemas = target.kind, self.schemas
        if schemas is None or kind == "resource" or self.requester.audit_only:
            return False
        entry = await schemas.drift.entry(self.requester, kind, target.name, self.revision)
        return is_bound(entry) and await schemas.check(kind, entry, may_list=may_list)

    @asynccontextmanager
    async def reporting(self, target: Target) -> AsyncIterator[None]:
        try:
            yield
        except Failure as failure:
            await self.report_failure(target, failure)
            raise

    async def report_failure(self, target: Target, failure: Failure) -> None:
        """Reports to the decision log a refusal or failure that ends the call."""
        if isinstance(failure, Refused):
            await self.report(target, failure.refusal.code, *failure.refusal.arguments[:1])
            return
        cause = failure.data.get("rolegate/error", {})
        never_sent = cause.get("code") == "upstream_unavailable" and cause["retryable"]
        was_checked = self.logged or self.is_metered
        if was_checked and (never_sent or cause.get("code") == "invalid_request"):
            await self.report(target, cause["code"])

    async def report(self, target: Target, outcome: str, argument: str = "") -> None:
        """Reports the outcome, unless the last check has logged the same one, as is usual."""
        ran_anyway = outcome == ALLOWED and self.requester.audit_only
        if outcome != self.logged and not (ran_anyway or self.probe):
            self.logged = outcome
            call = self.requester.caller, self.requester.workspace, target.name
            with _failures.logging_report_errors():
                await self.client.report_outcome(
                    *call, outcome, kind=target.kind, call_id=self.call_id, argument=argument
                )

    def as_sdk_error(self, error: Failure | RolegateError) -> Failure:
        return self.to_sdk_error(error if isinstance(error, Failure) else undecided(error))

    async def administer(self, method: Any, request: Any) -> Any:
        """Calls AdminService, and raises its refusals and errors as `check` does."""
        if isinstance(request, _APPROVERS_REQUESTS):
            sentence = "only a person can see or decide waiting calls, and not their agent"
            raise self.to_sdk_error(refused("beyond_own_access", sentence))
        try:
            return await cast(AdminClient, self.client).call(method, request)
        except AdminRefused as error:
            failure: Failure = Refused(error.refusal)
        except RolegateError as error:
            if error.code.name in ("NOT_FOUND", "ALREADY_EXISTS", "FAILED_PRECONDITION"):
                failure = Undecided("invalid_request", f"Nothing was changed: {error}")
            else:
                failure = undecided(error)
        raise self.to_sdk_error(failure)

    def for_nested_call(self, target: Target) -> "CallChecker":
        """Returns a checker for a handler's own call, which counts as a call of its own."""
        requester = self.requester
        if target.arguments.get(ACTIVE_CONNECTION) not in (None, "", requester.workspace):
            sentence = f'a call within a call cannot move; give the outer one "{ACTIVE_CONNECTION}"'
            requester = replace(requester, refusal=refused("no_workspace", sentence))
        return CallChecker(self.client, requester, self.to_sdk_error, self.schemas, self.inner_id())

    def inner_id(self) -> str:
        """Returns an id for the log that leads to this call, but has an outcome of its own."""
        return f"{self.call_id.partition('-')[0]}-{secrets.token_hex(4)}"


def _how_to_choose(requester: Requester, kind: Kind) -> str:
    if requester.mode == "pinned":
        return "this token names no single workspace"
    if kind == "resource":
        how = "call setActiveConnection first, or " if requester.mode == "session" else ""
        return f"a resource cannot name a workspace; {how}add ?workspace=NAME to the server's URL"
    return f'the argument "{ACTIVE_CONNECTION}" must name a workspace; whoAmI lists yours'


@dataclass(eq=False, repr=False)
class Call:
    """The call that is running. A handler must act as its `user`, in its `workspace`."""

    _checker: CallChecker
    _target: Target
    _user: str
    _confirmed: bool = False  # covers this call only, not those its handler makes
    _given: Target | None = None  # the target before its empty arguments were dropped
    _finished: bool = False

    @property
    def user(self) -> str:
        """The user's id. For a key or an app token, this is the owner."""
        return self._user

    @property
    def workspace(self) -> str:
        return self._checker.requester.workspace

    @property
    def id(self) -> str:
        """The call's id in the decision log. A nested call has the outer id plus a suffix."""
        return self._checker.call_id

    @property
    def caller(self) -> Caller:
        """Pass this to the client. Unlike `user`, it keeps the key's or app's restrictions."""
        return self._checker.requester.caller

    @property
    def admin(self) -> AsyncWorkspaceAdmin:
        """Administers this workspace with the caller's rights. It needs the account token.

        Its methods raise `Refused`, which reaches the model like any other refusal. It must
        `invite` anyone who is neither a member nor in the workspace's directory.
        """
        checker = self._checker
        return AsyncWorkspaceAdmin(
            checker.administer,
            cast(AdminClient, checker.client).admin,
            self.caller,
            self.workspace,
            known_people_only=not checker.requester.adds_anyone,
        )

    def require(self, address: str, access: Access) -> Coroutine[None, None, None]:
        """Checks an address that the handler looked up itself. Await it before acting.

        Raises `Refused`, which reaches the model like any other refusal.
        """
        self._checker.unawaited += 1
        return self._require(resolved=((address, access),))

    def require_blocking(self, address: str, access: Access) -> None:
        """Like `require`, for a handler that is not async and so runs in a worker thread."""
        self._block_on(self.require, address, access)

    def require_object(
        self, kind: str, value: Object, access: Access
    ) -> Coroutine[None, None, None]:
        """Like `require`, for an object of a kind that the catalog declares."""
        self._checker.unawaited += 1
        return self._require(objects=((kind, value, access),))

    def require_object_blocking(self, kind: str, value: Object, access: Access) -> None:
        """Like `require_object`, for a handler that is not async."""
        self._block_on(self.require_object, kind, value, access)

    def can(self, permission: str, objects: Objects = ()) -> Awaitable[Decision]:
        """Asks whether the caller has a permission, and some (kind, value, access) objects.

        Unlike `require`, it returns a refusal. The answer is logged apart from the call's.
        """
        return _Answer(partial(self._can, permission, objects))

    def can_blocking(self, permission: str, objects: Objects = ()) -> Decision:
        """Like `can`, for a handler that is not async."""
        return self._block_on(self._can, permission, objects)

    def filter(
        self, kind: str, values: Iterable[_Object], access: Access
    ) -> Awaitable[list[_Object]]:
        """Returns the values that are granted to the caller, in order. Nothing is logged."""
        return _Answer(partial(self._filter, kind, values, access))

    def filter_blocking(
        self, kind: str, values: Iterable[_Object], access: Access
    ) -> list[_Object]:
        """Like `filter`, for a handler that is not async."""
        return self._block_on(self._filter, kind, values, access)

    def _block_on(self, ask: Callable[..., Coroutine[None, None, _T]], *given: Any) -> _T:
        return anyio.from_thread.run(ask, *given)

    async def _require(self, resolved: Resolved = (), objects: Objects = ()) -> None:
        self._checker.unawaited -= 1
        self._checker.has_started = True
        await self._checker.check(
            self._target, confirmed=self._confirmed, resolved=resolved, objects=objects
        )

    async def _can(self, permission: str, objects: Objects) -> Decision:
        with self._asking() as client:
            call_id = self._checker.inner_id()
            return await client.can(
                self.caller, self.workspace, permission, objects, call_id=call_id
            )

    async def _filter(self, kind: str, values: Iterable[_Object], access: Access) -> list[_Object]:
        with self._asking() as client:
            return await client.filter(self.caller, self.workspace, kind, values, access)

    @contextmanager
    def _asking(self) -> Iterator[AsyncMethods]:
        """Gives the client, and raises its errors as `require` does."""
        try:
            yield cast(AsyncMethods, self._checker.client)
        except RolegateError as error:
            raise self._checker.as_sdk_error(error) from None


@dataclass(eq=False)
class _Answer(Generic[_T]):
    """An answer to await. A coroutine would be true, so a forgotten `await` would allow."""

    _ask: Callable[[], Awaitable[_T]]

    def __await__(self) -> Generator[Any, None, _T]:
        return self._ask().__await__()

    def __bool__(self) -> NoReturn:
        raise TypeError("await this answer, or use the method's _blocking form")


_current: ContextVar[Call | None] = ContextVar("rolegate_call", default=None)


def current_call() -> Call:
    """Returns the running call. Raises LookupError outside the handler of an allowed call."""
    call = running_call()
    if call is None:
        raise LookupError("no guarded call is running: is the server protected?")
    return call


def running_call() -> Call | None:
    call = _current.get()
    # A task that a handler started inherits this variable, and may outlive the call.
    return None if call is None or call._finished else call


def starting_call(target: Target) -> Call | None:
    """Returns the checked call if the server is about to run it as `target`, or else None.

    The call may count as finished already, since a server can run it as a background task.
    """
    call = _current.get()
    if call is None or not call._checker.awaiting_handler:
        return None
    call._checker.awaiting_handler = False  # whatever comes next is a nested call
    return call if target == call._target else None


def given_arguments() -> Mapping[str, Any]:
    """Returns the running call's arguments as the client sent them, with the empty ones."""
    call = current_call()
    return (call._given or call._target).arguments


def rechecker() -> Callable[[], Awaitable[None]]:
    """Returns a function that checks the running call again, for use after a long wait."""
    call = current_call()

    async def check() -> None:
        checker = call._checker
        if call._finished:  # its outcome is logged, and must not be overwritten
            checker = replace(checker, requester=checker.requester.refreshed(), probe=True)
        await checker.check(call._target, confirmed=call._confirmed)

    return check


# This is a class, since every call enters it and `contextmanager` is slow.
class running:
    """Makes `call` the current call. Raises if its handler forgot to await a `require`."""

    def __init__(self, call: Call) -> None:
        self._call = call

    def __enter__(self) -> None:
        self._token = _current.set(self._call)

    def __exit__(self, failed: object, *_: object) -> None:
        call = self._call
        call._finished = True
        _current.reset(self._token)
        if call._checker.unawaited and not failed:
            raise misconfigured(f"the handler of {call._target.name!r} did not await require()")
