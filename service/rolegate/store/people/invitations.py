"""Making, reading, accepting and withdrawing invitations, with rules in the database.

An invitation holds a `Join`, which `make_change` judges as the sender twice: as a dry run when the
invitation is made, and for real when it is accepted.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import sqlalchemy as sa

from rolegate.changes.base import Retry, Submission
from rolegate.changes.make import make_change
from rolegate.changes.members import Join, canonical_pattern
from rolegate.decision import refusals
from rolegate.decision.member import Member
from rolegate.decision.rights import permissions_of
from rolegate.model.callers import Caller, Claim
from rolegate.model.catalog import Catalog
from rolegate.model.decision import Refused
from rolegate.model.errors import FailedPrecondition, Forbidden, Malformed, NotFound
from rolegate.model.invitations import LIFE_WITH_ASSERTED_GROUPS, Invitation, InvitationAccepted
from rolegate.model.names import GROUP_PREFIX, quoted
from rolegate.model.people import Profile
from rolegate.model.restrictions import Restrictions
from rolegate.model.selection import ROLE_LINES, Selection
from rolegate.store.credentials import claims, renames, tables
from rolegate.store.credentials.holds import PolicyFor
from rolegate.store.credentials.secret import digest, new_secret
from rolegate.store.credentials.store import CredentialChange, Write
from rolegate.store.sql import directory, invitations, optimistic, retries, rule_transaction
from rolegate.store.sql.history import Author
from rolegate.store.sql.invitations import Pending, Sender
from rolegate.store.sql.optimistic import Judged
from rolegate.store.sql.rule_tables import read_roles
from rolegate.store.sql.rule_transaction import RuleTransaction
from rolegate.store.sql.schema import now

_SECRET_PREFIX = "rgi_"  # noqa: S105
_UNKNOWN_USER = "<invited>"  # stands in for the owner of an email until they accept


@dataclass(frozen=True)
class CreateInvitation(CredentialChange[tuple[str, Pending]]):
    """Returns the secret and the invitation. A retry returns the first, with an empty secret."""

    invitation: Invitation
    retry: Retry | None
    needs_groups: bool = (
        False  # the sender's asserted groups are kept only if the change needs them
    )

    needs_rules = True

    def judged(self, connection: sa.Connection, author: Author, sender: Caller | None) -> Self:
        """Judges the change as if it were made now. No lock is needed, since it is judged again."""
        invitation, rules = self.invitation, RuleTransaction(connection, author)
        if self.retry and rules.earlier_outcome(self.retry):
            return self
        rules.require_policy()
        if not rules.has_workspace(invitation.workspace):
            noun = rules.catalog.workspace_noun
            raise NotFound(f"there is no {noun} {quoted(invitation.workspace)}")
        caller = sender and claims.look_up(connection, sender)
        trial = Submission(
            _join(invitation, invitation.user or _UNKNOWN_USER), caller, dry_run=True
        )
        make_change(rules, trial)
        grants = ((k, canonical_pattern(rules, k, p), access) for k, p, access in invitation.grants)
        judged = replace(self, invitation=replace(invitation, grants=tuple(grants)))
        if caller and caller.groups:
            try:
                make_change(rules, replace(trial, on_behalf_of=replace(caller, groups=())))
            except Refused:
                return replace(judged, needs_groups=True)
        return judged

    def apply(self, write: Write) -> tuple[str, Pending]:
        connection, invitation = write.connection, self.invitation
        if self.retry and (earlier := retries.earlier_outcome(connection, *self.retry)):
            for first in invitations.find(connection, id=earlier[0]):
                return "", first
            raise NotFound("this request made an invitation, which is not pending any more")

        given = write.on_behalf.caller if write.on_behalf else None
        caller = given and claims.look_up(connection, given)
        ends = [end for _, end in (*invitation.roles, *invitation.groups) if end]
        if self.needs_groups:
            ends.append(now() + LIFE_WITH_ASSERTED_GROUPS)
        elif caller:
            caller = replace(caller, groups=())
        expire_time = min([invitation.expire_time, *ends]).replace(microsecond=0)

        sender = _sender(connection, caller, given.claim) if caller and given else Sender()
        pending = Pending(replace(invitation, expire_time=expire_time), sender, now())
        secret = new_secret(_SECRET_PREFIX)
        invitations.add(connection, pending, digest(secret))
        write.record(invitation.user, added=[pending.invitation])
        if self.retry:
            retries.keep_outcome(connection, *self.retry, invitation.id, True)
        return secret, pending


@dataclass(frozen=True)
class WithdrawInvitation(CredentialChange[bool]):
    workspace: str
    id: str

    def apply(self, write: Write) -> bool:
        gone = invitations.delete_one(write.connection, self.workspace, self.id)
        write.record("", removed=gone)
        return bool(gone)


class Invitee(NamedTuple):
    """Someone who presents a secret. The host vouches for `user` and `verified_email`."""

    token_hash: str
    user: str
    verified_email: str  # canonical, or empty

    def find(self, connection: sa.Connection) -> Pending:
        """Returns their invitation. It tells nobody else anything about it."""
        for pending in invitations.find(connection, token_hash=self.token_hash):
            if pending.invitation.is_for(self.user, self.verified_email):
                return pending
            if pending.invitation.email and not self.verified_email:
                raise Forbidden("this invitation is for an email, and you have no verified one")
            raise Forbidden("this invitation is for someone else")
        raise NotFound("this invitation has been used or withdrawn, has expired, or never existed")


def describe(connection: sa.Connection, invitee: Invitee) -> tuple[Pending, tuple[str, ...], str]:
    """Returns an invitation, the permissions that it gives, and what a workspace is called."""
    pending = invitee.find(connection)
    invitation, workspace = pending.invitation, pending.invitation.workspace
    groups = [group for group, _ in invitation.groups]
    subjects = {ROLE_LINES, *(GROUP_PREFIX + group for group in groups)}
    policy = read_roles(connection, Selection({workspace: subjects}))
    index, catalog = policy.workspace_for(workspace, *subjects), policy.catalog
    roles = {*Member(index, "", groups, None).roles, *(role for role, _ in invitation.roles)}
    held = index.definitions.role_set(tuple(sorted(roles & index.roles())))
    return pending, permissions_of(catalog, held), catalog.workspace_noun


@dataclass(frozen=True)
class AcceptInvitation(CredentialChange[tuple[Pending, str]]):
    """Returns the invitation and the new revision. The locks let only one acceptance find it."""

    invitee: Invitee
    verdict: Judged | None = None

    needs_rules = True

    def judged(self, connection: sa.Connection, author: Author) -> Self:
        """Judges the change before any lock is taken, since that can take long."""
        rules = RuleTransaction(connection, author)
        pending = self._find(connection, rules, partial(read_roles, connection))
        with _cause_hidden():
            verdict = optimistic.judge(connection, author, self._join(connection, rules, pending))
        return replace(self, verdict=verdict if isinstance(verdict, Judged) else None)

    def apply(self, write: Write) -> tuple[Pending, str]:
        connection, user = write.connection, self.invitee.user
        rules = rule_transaction.begin(connection, write.author)
        pending = self._find(connection, rules, write.policy_for)
        invitation, workspace = pending.invitation, pending.invitation.workspace
        with _cause_hidden():
            join, verdict = self._join(connection, rules, pending), self.verdict
            outcome = verdict and optimistic.commit(connection, write.author, join, verdict)
            revision = (outcome or make_change(rules, join)).revision

        invitations.delete_one(connection, workspace, invitation.id)
        write.record(user, added=[InvitationAccepted(workspace, invitation.id, user)])
        known = next(directory.about(connection, Profile, workspace, [user]), None)
        if not (profile := known or Profile(workspace, user)).by_scim:
            profile = replace(profile, email=self.invitee.verified_email or profile.email)
            directory.write(connection, write.author, added=[profile])
        return pending, revision

    def _find(
        self, connection: sa.Connection, rules: RuleTransaction, policy_for: PolicyFor
    ) -> Pending:
        pending, user = self.invitee.find(connection), self.invitee.user
        workspace = pending.invitation.workspace
        if scope := policy_for(Selection({workspace: {user}})).suspension(workspace, user):
            raise Refused(refusals.suspended(rules.catalog, scope))
        return pending

    def _join(
        self, connection: sa.Connection, rules: RuleTransaction, pending: Pending
    ) -> Submission:
        invitation, sender = pending.invitation, pending.sender
        if not rules.has_workspace(invitation.workspace):  # an apply or plain SQL has emptied it
            raise FailedPrecondition("the workspace is gone")
        caller = _caller(connection, sender, rules.catalog) if sender.user else None
        return Submission(_join(invitation, self.invitee.user), caller)


@contextmanager
def _cause_hidden() -> Iterator[None]:
    """The cause would tell an outsider what the sender holds, or what became of them."""
    try:
        yield
    except (Refused, Malformed, FailedPrecondition):
        raise FailedPrecondition(
            "this invitation cannot be accepted any more; ask for a new one"
        ) from None


def _join(invitation: Invitation, user: str) -> Join:
    return Join(invitation.workspace, user, invitation.roles, invitation.groups, invitation.grants)


def _sender(connection: sa.Connection, caller: Caller, claim: Claim | None) -> Sender:
    """Returns what to store of a caller whose key or app has been looked up from `claim`."""
    if claim is None or (credential := caller.credential) is None:
        return Sender(caller.user, _list(caller.scopes), sorted(caller.groups))
    sender = Sender(caller.user, _list(claim.scopes), key_hash=claim.key_hash)
    if credential.kind == "key":
        return sender
    return sender._replace(
        app=credential.id,
        approval_id=tables.get_approval(connection, caller.user, credential.id).id,
        token_scopes=_list(credential.scopes),
        token_addresses=_list(credential.addresses),
    )


def _caller(connection: sa.Connection, sender: Sender, catalog: Catalog) -> Caller:
    """Returns the sender as a caller, who is rejected if their key or app has ended."""
    user, scopes = sender.user, _set(sender.scopes)
    if sender.key_hash:
        return Caller.claiming(Claim(scopes, key_hash=sender.key_hash))
    if not sender.app:
        return Caller(user, scopes, groups=sender.groups or ())
    claimed = Caller.claiming(Claim(scopes, user=user, app=sender.app))
    app = claims.look_up(connection, claimed).credential
    if app is None or tables.get_approval(connection, user, app.id).id != sender.approval_id:
        return replace(claimed, claim=None)
    token = Restrictions(_set(sender.token_scopes), _set(sender.token_addresses))
    left = Restrictions(app.scopes, app.addresses).within(
        renames.up_to_date(token, catalog.renamed)
    )
    return Caller.holding(replace(app, scopes=left.scopes, addresses=left.addresses), scopes)


def _list(names: frozenset[str] | None) -> list[str] | None:
    return None if names is None else sorted(names)


def _set(names: list[str] | None) -> frozenset[str] | None:
    return None if names is None else frozenset(names)
