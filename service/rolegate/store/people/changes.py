"""Changes to the directory. `CredentialStore.commit` runs them, as it does changes to keys."""

from collections.abc import Collection, Mapping, Set
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple

import sqlalchemy as sa

from rolegate.decision.directory import Directory
from rolegate.decision.linking import link
from rolegate.decision.partial import PolicyView
from rolegate.decision.policy import Policy
from rolegate.decision.rights import FOREVER
from rolegate.model.people import Fact, InGroup, Suspender, Suspension
from rolegate.model.selection import Selection
from rolegate.store.credentials import holds
from rolegate.store.credentials.holds import Departure, Findings, Owner, member_until
from rolegate.store.credentials.store import CredentialChange, Write
from rolegate.store.membership.in_database import review_later
from rolegate.store.sql import directory
from rolegate.store.sql.directory import Difference, Written
from rolegate.store.sql.schema import now

# As a stored end, it makes a folder's tracker place a hold, whenever the files were saved.
_LONG_AGO = datetime.fromtimestamp(0, UTC)


class Prepared(NamedTuple):
    """A change to many people's groups, which has been worked out without the lock."""

    difference: Difference
    revision: tuple[int, str]  # of the directory
    rules: Policy | None  # a folder's, if the rules are in one
    ends: Mapping[Owner, datetime]  # the ends of membership that change, by those rules


def edit_directory(
    write: Write, added: Collection[Fact] = (), removed: Collection[Fact] = ()
) -> Written:
    """Writes facts, and puts on hold the keys and apps of whoever loses their last role by them.

    A change that adds or removes an `InGroup` must set `needs_rules`. Many holds would take long to
    place, so those are left to the tracker.
    """
    change = directory.difference(write.connection, added, removed)
    return _commit(write, change, change.moved)


def prepare(
    connection: sa.Connection,
    rules: Policy | None,
    added: Collection[Fact],
    removed: Collection[Fact],
) -> Prepared:
    change, findings = directory.difference(connection, added, removed), Findings()
    if rules:
        own = (directory.about(connection, InGroup, *some) for some in change.moved.items())
        old: set[Fact] = {place for some in own for place in some}
        new = old.difference(change.written.removed).union(change.written.added)
        before, after = (link(rules, Directory.of(facts, b"")) for facts in (old, new))
        # Anyone may have a key by the time of the commit.
        everyone = [Owner(name, user) for name, users in change.moved.items() for user in users]
        findings = _judge(before, after, everyone, {}, defer=True)
    return Prepared(change, directory.newest_revision(connection), rules, findings.ends)


def commit_prepared(write: Write, prepared: Prepared) -> Written:
    """Does what `edit_directory` does. The caller must have verified that the difference holds."""
    connection, (change, revision, rules, ends) = write.connection, prepared
    touched = directory.touched_since(connection, *revision)
    if not rules or touched is None or write.policy_for(Selection()).revision != rules.revision:
        return _commit(write, change, change.moved)
    # Those whose groups have changed meanwhile, or whose role has ended, are judged again.
    for owner in holds.stored_ends(connection, now()):
        touched.add(*owner)
    again = {
        name: users if (some := touched.get(name, set())) is None else users & some
        for name, users in change.moved.items()
    }
    sure = {one: end for one, end in ends.items() if one.user not in again[one.workspace]}
    holds.record(connection, Findings(ends=sure))
    return _commit(write, change, again)


def _commit(write: Write, change: Difference, moved: Mapping[str, Set[str]]) -> Written:
    """Stores the difference, and judges the users in `moved`, or has the tracker do that."""
    connection, users = write.connection, set[str]().union(*moved.values())
    are_many = len(users) > 1 and not holds.are_few(connection, users)
    if are_many and write.folder is None:
        write.policy_for(Selection({workspace: set() for workspace in moved}))
        for workspace, some in moved.items():
            review_later(connection, workspace, some)
        return directory.commit(connection, write.author, change)
    found = holds.owners(connection, users) if users else ()
    if not (owners := {one for one in found if one.user in moved.get(one.workspace, ())}):
        return directory.commit(connection, write.author, change)

    before = write.policy_for(selection := holds.selection_of(owners))
    written = directory.commit(connection, write.author, change)
    ends = holds.stored_ends(connection, FOREVER, owners)
    findings = _judge(before, write.policy_for(selection), owners, ends, defer=are_many)
    holds.record(connection, findings, write.author.revision)
    return written


def _judge(
    before: PolicyView,
    after: PolicyView,
    owners: Collection[Owner],
    stored_ends: Mapping[Owner, datetime],
    *,
    defer: bool,
) -> Findings:
    """With `defer`, someone who leaves gets an end that has passed, in place of a departure."""
    at, findings = now(), Findings()
    had_lapsed, findings.lapsed = (holds.lapsed(one, owners, at) for one in (before, after))
    for owner in owners:
        was, end = member_until(before, owner, at), member_until(after, owner, at)
        if was != end:
            findings.ends[owner] = end or FOREVER
        if end and owner in had_lapsed:  # they are back in time to keep their vault items
            findings.lapsed[owner] = end
        leaves = not end and (was or owner in had_lapsed)
        if leaves and defer:
            findings.ends[owner] = _LONG_AGO
        # A role may have expired a moment ago, and this change must not hide that from the tracker.
        elif leaves or (end and not was and stored_ends.get(owner, FOREVER) <= at):
            findings.left[owner] = Departure()
    return findings


@dataclass(frozen=True)
class Suspend(CredentialChange[bool]):
    suspension: Suspension

    def apply(self, write: Write) -> bool:
        return bool(edit_directory(write, added=[self.suspension]))


@dataclass(frozen=True)
class Resume(CredentialChange[bool]):
    """Lifts the suspensions by these sources of exactly this user in exactly this workspace."""

    workspace: str
    user: str
    sources: Collection[Suspender]

    def apply(self, write: Write) -> bool:
        lifted = [Suspension(self.workspace, self.user, source) for source in self.sources]
        return bool(edit_directory(write, removed=lifted))
