"""The RPCs by which people join and leave a workspace, in AdminService and in AccountService."""

import secrets
from collections.abc import Callable, Iterable
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import partial

from rolegate.app import messages
from rolegate.app.admin.changes import Changes, read_grant, read_leave, read_retry
from rolegate.app.admin.gate import Gate, read_delegate
from rolegate.app.admin.suspensions import require_store
from rolegate.app.context import CallContext
from rolegate.app.messages import object_message, time_message
from rolegate.app.paging import Page
from rolegate.changes.base import Submission
from rolegate.decision.authorize import authorize
from rolegate.decision.member import Member
from rolegate.decision.partial import PolicyView
from rolegate.model import expiry, names
from rolegate.model.callers import Caller
from rolegate.model.errors import Malformed
from rolegate.model.invitations import (
    LONGEST_LIFE,
    MOST_ITEMS,
    USUAL_LIFE,
    Assignments,
    Invitation,
    canonical_email,
)
from rolegate.model.names import GROUP_PREFIX, quoted
from rolegate.model.request import ObjectAccess
from rolegate.model.rules import has_ended
from rolegate.store.credentials.secret import digest
from rolegate.store.credentials.store import CredentialStore, OnBehalf
from rolegate.store.people import invitations as changes
from rolegate.store.sql import invitations, optimistic
from rolegate.store.sql.invitations import Pending, position
from rolegate.v1 import invitation_pb2 as pb


class Invitations:
    def __init__(self, gate: Gate, rules: Changes, store: CredentialStore | None) -> None:
        self._gate = gate
        self._require_database = rules.require_database
        self._store = store

    async def CreateInvitation(
        self, request: pb.CreateInvitationRequest, context: CallContext
    ) -> pb.CreateInvitationResponse:
        database = self._require_database(request)
        author, invitation = context.author(request), _read_invitation(request)
        change = changes.CreateInvitation(invitation, read_retry(request, author.action))
        on_behalf = await self._on_behalf(request, context)
        judge = partial(change.judged, author=author, sender=read_delegate(request))
        change = await database.read(judge, rules=True)
        secret, pending = await require_store(self._store).commit(change, author, on_behalf)
        return pb.CreateInvitationResponse(secret=secret, invitation=_message(pending))

    async def ListInvitations(
        self, request: pb.ListInvitationsRequest, context: CallContext
    ) -> pb.ListInvitationsResponse:
        database, page = self._require_database(request), Page(request)
        wanted = names.workspace(request.workspace), messages.read_search(request.search)
        fetch = partial(
            database.read, lambda c: invitations.page(c, *wanted, page.after, page.fetch)
        )
        found = map(_message, await self._gate.read(request, context, "view", fetch))
        listed, token = page.fill(found, lambda one: position(one.user or one.email, one.id))
        return pb.ListInvitationsResponse(invitations=listed, next_page_token=token)

    async def WithdrawInvitation(
        self, request: pb.WithdrawInvitationRequest, context: CallContext
    ) -> pb.WithdrawInvitationResponse:
        self._require_database(request)
        workspace, author = names.workspace(request.workspace), context.author(request)
        change = changes.WithdrawInvitation(workspace, names.name(request.id, "id"))
        on_behalf = await self._on_behalf(request, context)
        changed = await require_store(self._store).commit(change, author, on_behalf)
        return pb.WithdrawInvitationResponse(changed=changed)

    async def GetInvitation(
        self, request: pb.GetInvitationRequest, _: CallContext
    ) -> pb.GetInvitationResponse:
        database = self._require_database(request)
        describe = partial(changes.describe, invitee=_read_invitee(request))
        pending, permissions, noun = await database.read(describe, rules=True)
        return pb.GetInvitationResponse(
            invitation=_message(pending), permissions=permissions, workspace_noun=noun
        )

    async def AcceptInvitation(
        self, request: pb.AcceptInvitationRequest, context: CallContext
    ) -> pb.AcceptInvitationResponse:
        database = self._require_database(request)
        change, author = changes.AcceptInvitation(_read_invitee(request)), context.author(request)
        author = author if author.actor else replace(author, actor=request.user)
        change = await database.read(partial(change.judged, author=author), rules=True)
        pending, revision = await require_store(self._store).commit(change, author)
        return pb.AcceptInvitationResponse(invitation=_message(pending), revision=revision)

    async def LeaveWorkspace(
        self, request: pb.LeaveWorkspaceRequest, context: CallContext
    ) -> pb.LeaveWorkspaceResponse:
        database, caller = self._require_database(request), read_delegate(request)
        leave = read_leave(request, caller)
        assert caller
        # Read this first. Leaving deletes the groups of their last sign-in, but the next has them.
        policy, _ = await self._gate.authorize(request, context, None, ())
        remaining = _groups_with_roles(policy, caller, leave.workspace)
        leaving = Submission(leave, caller)
        outcome = await optimistic.make(database, context.author(request), leaving)
        return pb.LeaveWorkspaceResponse(
            revision=outcome.revision, changed=outcome.changed, remaining_groups=remaining
        )

    async def _on_behalf(
        self,
        request: pb.CreateInvitationRequest | pb.WithdrawInvitationRequest,
        context: CallContext,
    ) -> OnBehalf | None:
        if (caller := read_delegate(request)) is None:
            return None
        await self._gate.policy(request, context, "members")  # which records the use of a key
        may = partial(authorize, workspace=request.workspace, task="members")
        return OnBehalf(caller, request.workspace, "", may)


def _groups_with_roles(policy: PolicyView, caller: Caller, workspace: str) -> list[str]:
    """Returns the groups that give a role, of those that an identity provider has them in."""
    links, now = policy.directory.links_of(workspace, caller.user), datetime.now(UTC)
    groups = {link.group for link in links if not has_ended(link, now)}
    groups.update(policy.directory.assertable(workspace, caller.groups))
    index = policy.workspace_for(workspace, caller.user)
    return sorted(group for group in groups if Member(index, "", [group], now).roles)


def _read_invitation(request: pb.CreateInvitationRequest) -> Invitation:
    if bool(request.user) == bool(request.email):
        raise Malformed("an invitation names either a user or an email")
    if request.email and not canonical_email(request.email):
        raise Malformed(f"{quoted(request.email)} is not an email address")
    if not (request.roles or request.groups):
        raise Malformed("an invitation needs a role or a group")
    if max(len(request.roles), len(request.groups), len(request.grants)) > MOST_ITEMS:
        raise Malformed(f"roles, groups or grants are over the limit of {MOST_ITEMS}")
    now = datetime.now(UTC)
    expire_time = now + USUAL_LIFE
    if request.HasField("expire_time"):
        expire_time = expiry.in_the_future(messages.read_time(request.expire_time))
    # The extra minute allows for a caller whose clock is a little ahead.
    if expire_time > now + LONGEST_LIFE + timedelta(minutes=1):
        raise Malformed(f"an invitation can last at most {LONGEST_LIFE.days} days")
    return Invitation(
        workspace=names.workspace(request.workspace),
        id=f"inv_{secrets.token_hex(8)}",
        user=request.user and _read_person(request.user),
        email=canonical_email(request.email),
        roles=_read_assignments(request.roles, names.role),
        groups=_read_assignments(request.groups, names.group),
        grants=tuple(read_grant(one.kind, one.object, one.access) for one in request.grants),
        expire_time=expire_time,
    )


def _read_assignments(given: Iterable[pb.Assignment], valid: Callable[[str], str]) -> Assignments:
    ends: dict[str, datetime | None] = {}
    for one in given:
        if valid(one.name) in ends:
            raise Malformed(f"{quoted(one.name)} is given twice")
        end = messages.read_time(one.expire_time) if one.HasField("expire_time") else None
        ends[one.name] = end and end.replace(microsecond=0)
    return tuple(ends.items())


def _read_invitee(request: pb.GetInvitationRequest | pb.AcceptInvitationRequest) -> changes.Invitee:
    """An email that is not valid counts as none, so it cannot block an invitation by user id."""
    user, email = _read_person(request.user), canonical_email(request.verified_email)
    return changes.Invitee(digest(request.secret), user, email)


def _read_person(user: str) -> str:
    if names.has_prefix(names.user(user), GROUP_PREFIX):
        raise Malformed(f'{quoted(user)} starts with "{GROUP_PREFIX}", but only people are invited')
    return user


def _message(pending: Pending) -> pb.Invitation:
    def assignments(given: Assignments) -> list[pb.Assignment]:
        return [pb.Assignment(name=name, expire_time=time_message(end)) for name, end in given]

    invitation = pending.invitation
    return pb.Invitation(
        id=invitation.id,
        workspace=invitation.workspace,
        user=invitation.user,
        email=invitation.email,
        roles=assignments(invitation.roles),
        groups=assignments(invitation.groups),
        grants=[object_message(ObjectAccess(*grant)) for grant in invitation.grants],
        sender=pending.sender.user,
        create_time=time_message(pending.create_time),
        expire_time=time_message(invitation.expire_time),
    )
