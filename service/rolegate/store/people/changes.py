"""Changes to the directory. `CredentialStore.commit` runs them, as it does changes to keys."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import UTC, datetime

from rolegate.decision.rights import FOREVER
from rolegate.model.people import Fact, Suspender, Suspension
from rolegate.model.selection import Selection
from rolegate.store.credentials import holds
from rolegate.store.credentials.holds import Departure, Findings, member_until
from rolegate.store.credentials.store import CredentialChange, Write
from rolegate.store.membership.in_database import review_later
from rolegate.store.sql import directory
from rolegate.store.sql.directory import Difference, Written
from rolegate.store.sql.schema import now

_LONG_AGO = datetime.fromtimestamp(0, UTC)  # as an end, it is due, and before every file was saved


def edit_directory(
    write: Write, added: Collection[Fact] = (), removed: Collection[Fact] = ()
) -> Written:
    """Writes facts, and puts on hold the keys and apps of whoever loses their last role by them.

    A change that adds or removes an `InGroup` must set `needs_rules`.
    """
    return commit_edit(write, directory.difference(write.connection, added, removed))


def commit_edit(write: Write, change: Difference) -> Written:
    """Does what `edit_directory` does, given the difference.

    Many holds would take long to place, so it leaves those to the tracker.
    """
    connection, moved = write.connection, change.moved
    users = set[str]().union(*moved.values())
    are_many = len(users) > 1 and not holds.are_few(connection, users)
    if are_many and write.folder is None:
        write.policy_for(Selection({workspace: set() for workspace in moved}))
        for workspace, some in moved.items():
            review_later(connection, workspace, some)
        return directory.commit(connection, write.author, change)
    found = holds.owners(connection, users) if users else ()
    if not (owners := {one for one in found if one.user in moved.get(one.workspace, ())}):
        return directory.commit(connection, write.author, change)

    selection, at = holds.selection_of(owners), now()
    before = write.policy_for(selection)
    written = directory.commit(connection, write.author, change)
    after, findings = write.policy_for(selection), Findings()
    # A role may have expired a moment ago, and this change must not hide that from the tracker.
    expired = holds.stored_ends(connection, at, owners)
    had_lapsed, findings.lapsed = (holds.lapsed(one, owners, at) for one in (before, after))
    for owner in owners:
        was, end = member_until(before, owner, at), member_until(after, owner, at)
        if was != end:
            findings.ends[owner] = end or FOREVER
        if end and owner in had_lapsed:  # they are back in time to keep their vault items
            findings.lapsed[owner] = end
        if are_many and was and not end:
            findings.ends[owner] = _LONG_AGO
        elif (not end and (was or owner in had_lapsed)) or (end and not was and owner in expired):
            findings.left[owner] = Departure()
    holds.record(connection, findings, write.author.revision)
    return written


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
