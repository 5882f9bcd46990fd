"""The RPCs that suspend and resume people and workspaces."""

import asyncio
import re
from contextlib import suppress
from functools import partial

from rolegate.app.admin.gate import Gate, read_delegate
from rolegate.app.context import CallContext
from rolegate.app.messages import time_message
from rolegate.app.paging import BadPageToken, Page
from rolegate.decision import refusals
from rolegate.decision.authorize import (
    authorize_suspension,
    concerned_by_suspension,
    task_refusal,
)
from rolegate.model import names
from rolegate.model.catalog import Task
from rolegate.model.decision import Refused
from rolegate.model.errors import FailedPrecondition, Malformed, Outage
from rolegate.model.names import ANY, GROUP_PREFIX, quoted
from rolegate.model.people import EVERYONE, EVERYWHERE, HASH_PREFIX, Suspender, Suspension
from rolegate.model.selection import Selection
from rolegate.store.credentials.store import CredentialStore, OnBehalf
from rolegate.store.people.changes import Resume, Suspend
from rolegate.store.people.suspensions import Dated, is_in_directory, list_suspensions
from rolegate.store.sql.database import Database
from rolegate.v1 import suspension_pb2 as pb

SOURCE_NUMBERS: dict[Suspender, pb.SuspensionSource.ValueType] = {
    "operator": pb.SUSPENSION_SOURCE_OPERATOR,
    "admin": pb.SUSPENSION_SOURCE_ADMIN,
    "scim": pb.SUSPENSION_SOURCE_SCIM,
}
_SOURCES = {number: source for source, number in SOURCE_NUMBERS.items()}
_LOOKUP_SECONDS = 2.0  # how long a suspension's answer waits to say that a name is unknown
_HASHED_ID = re.compile(HASH_PREFIX + "[0-9a-f]{32}").fullmatch

_PersonRequest = pb.SuspendPersonRequest | pb.ResumePersonRequest


class Suspensions:
    """The operator's changes need no rules, so they work while those are broken or locked."""

    def __init__(
        self, gate: Gate, database: Database | None, store: CredentialStore | None
    ) -> None:
        self._gate = gate
        self._database = database
        self._store = store

    async def SuspendPerson(
        self, request: pb.SuspendPersonRequest, context: CallContext
    ) -> pb.SuspendPersonResponse:
        workspace, user = _read_person(request)
        reason = names.label(request.reason, "reason")
        on_behalf = await self._on_behalf(request, context)
        if on_behalf and _HASHED_ID(user):  # it may stand for an owner who has come back
            raise Malformed(f"{quoted(user)} is the hash of a user id; give the id itself")
        suspension = Suspension(workspace, user, _source(on_behalf), reason)
        store, author = require_store(self._store), context.author(request)
        changed = await store.commit(Suspend(suspension), author, on_behalf)
        unknown_workspace, unknown_user = await self._unknown(workspace, user)
        return pb.SuspendPersonResponse(
            changed=changed, unknown_user=unknown_user, unknown_workspace=unknown_workspace
        )

    async def ResumePerson(
        self, request: pb.ResumePersonRequest, context: CallContext
    ) -> pb.ResumePersonResponse:
        workspace, user = _read_person(request)
        if not _SOURCES.keys() >= set(request.sources):
            raise Malformed("sources holds a value that names no source")
        on_behalf = await self._on_behalf(request, context)
        sources = {_SOURCES[number] for number in request.sources} or {_source(on_behalf)}
        if on_behalf and (others := sources - {"admin"}):
            raise Refused(refusals.not_own_suspension(min(others)))
        everywhere = await self._shows_everywhere(request, context, "members")
        change, author = Resume(workspace, user, sources), context.author(request)
        changed = await require_store(self._store).commit(change, author, on_behalf)
        assert self._database is not None
        left = await self._database.read(
            lambda c: list_suspensions(c, workspace or None, user, everywhere=everywhere)
        )
        remaining = (suspension_message(one, redacted=bool(on_behalf)) for one in left)
        return pb.ResumePersonResponse(changed=changed, remaining=remaining)

    async def SuspendWorkspace(
        self, request: pb.SuspendWorkspaceRequest, context: CallContext
    ) -> pb.SuspendWorkspaceResponse:
        workspace = names.workspace(request.workspace)
        reason = names.label(request.reason, "reason")
        change = Suspend(Suspension(workspace, EVERYONE, "operator", reason))
        changed = await require_store(self._store).commit(change, context.author(request))
        unknown, _ = await self._unknown(workspace, EVERYONE)
        return pb.SuspendWorkspaceResponse(changed=changed, unknown_workspace=unknown)

    async def ResumeWorkspace(
        self, request: pb.ResumeWorkspaceRequest, context: CallContext
    ) -> pb.ResumeWorkspaceResponse:
        change = Resume(names.workspace(request.workspace), EVERYONE, ["operator"])
        changed = await require_store(self._store).commit(change, context.author(request))
        return pb.ResumeWorkspaceResponse(changed=changed)

    async def ListSuspensions(
        self, request: pb.ListSuspensionsRequest, context: CallContext
    ) -> pb.ListSuspensionsResponse:
        workspace = _read_workspace(request.workspace) if request.workspace else None
        user, page = request.user and names.user(request.user), Page(request)
        if len(after := page.after.split("\t") if page.after else []) not in (0, 3):
            raise BadPageToken
        search = names.label(request.search, "search")
        everywhere = await self._shows_everywhere(request, context, "view")
        wanted = workspace, user, after, page.fetch, search, everywhere

        async def fetch() -> list[Dated]:
            database = self._database
            return await database.read(lambda c: list_suspensions(c, *wanted)) if database else []

        fetched = await self._gate.read(request, context, "view", fetch)
        found, token = page.cut(fetched, lambda one: "\t".join(_position(one[0])))
        redacted = request.HasField("on_behalf_of")
        listed = [suspension_message(one, redacted=redacted) for one in found]
        if redacted and any(one.reason for one in listed):
            policy, caller = await self._gate.authorize(request, context, "view", ())
            if caller and task_refusal(policy, caller, request.workspace, "members"):
                for one in listed:
                    one.reason = ""
        return pb.ListSuspensionsResponse(suspensions=listed, next_page_token=token)

    async def _on_behalf(self, request: _PersonRequest, context: CallContext) -> OnBehalf | None:
        if (caller := read_delegate(request)) is None:
            return None
        workspace, user = request.workspace, request.user
        policy = await self._gate.whole_workspace(request, context, "members")
        others = await self._gate.in_thread(partial(concerned_by_suspension, policy, workspace))
        resuming = isinstance(request, pb.ResumePersonRequest)
        may = partial(
            authorize_suspension, workspace=workspace, user=user, others=others, resuming=resuming
        )
        return OnBehalf(caller, workspace, user, may, others=others)

    async def _shows_everywhere(
        self,
        request: pb.ResumePersonRequest | pb.ListSuspensionsRequest,
        context: CallContext,
        task: Task,
    ) -> bool:
        """Returns whether the caller may learn that the request's user is suspended everywhere."""
        if not (request.user and request.HasField("on_behalf_of")):
            return True
        policy = await self._gate.policy(request, context, task, request.user)
        return bool(policy.directory.suspenders(EVERYWHERE, request.user))

    async def _unknown(self, workspace: str, user: str) -> tuple[bool, bool]:
        """Returns whether the workspace is unknown, and whether the user is unknown there.

        The suspension has been made by now, so this must not fail, or wait long for the rules.
        """
        with suppress(Outage, TimeoutError):
            async with asyncio.timeout(_LOOKUP_SECONDS):
                if not (user and await self._knows(workspace, user)):
                    return bool(workspace) and not await self._knows(workspace, EVERYONE), True
        return False, False

    async def _knows(self, workspace: str, user: str) -> bool:
        assert self._database is not None
        is_listed = partial(is_in_directory, workspace=workspace, user=user)
        if user != EVERYONE and await self._database.read(is_listed):
            return True
        if workspace == EVERYWHERE:
            policy = await self._gate.source.refreshed()
            return any(policy.knows(name, user) for name in policy.workspaces)
        wanted = Selection({workspace: {user} if user else None})
        return (await self._gate.source.refreshed_for(lambda: wanted)).knows(workspace, user)


def require_store(store: CredentialStore | None) -> CredentialStore:
    if store is None:
        raise FailedPrecondition("the directory is kept in a database, and none was given")
    return store


def suspension_message(dated: Dated, *, redacted: bool) -> pb.Suspension:
    """With `redacted`, it leaves out the operator's reason."""
    suspension, time = dated
    return pb.Suspension(
        workspace=suspension.workspace or ANY,
        user=suspension.user,
        source=SOURCE_NUMBERS[suspension.source],
        reason="" if redacted and suspension.source == "operator" else suspension.reason,
        create_time=time_message(time),
    )


def _source(on_behalf: OnBehalf | None) -> Suspender:
    return "admin" if on_behalf else "operator"


def _position(suspension: Suspension) -> tuple[str, str, str]:
    return suspension.workspace, suspension.user, suspension.source


def _read_workspace(text: str) -> str:
    return EVERYWHERE if text == ANY else names.workspace(text)


def _read_person(request: _PersonRequest) -> tuple[str, str]:
    if names.is_group(user := names.user(request.user)):
        raise Malformed(
            f'{quoted(user)} starts with "{GROUP_PREFIX}", but only people are suspended'
        )
    return _read_workspace(request.workspace), user
