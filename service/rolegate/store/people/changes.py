"""Changes to the directory. `CredentialStore.commit` runs them, as it does changes to keys."""

from collections.abc import Collection
from dataclasses import dataclass

from rolegate.decision.rights import FOREVER
from rolegate.model.people import Fact, InGroup, Suspender, Suspension
from rolegate.store.credentials import holds
from rolegate.store.credentials.holds import Departure, Findings, Owner, member_until
from rolegate.store.credentials.store import CredentialChange, Write
from rolegate.store.sql import directory
from rolegate.store.sql.directory import Written
from rolegate.store.sql.schema import now


def edit_directory(
    write: Write, added: Collection[Fact] = (), removed: Collection[Fact] = ()
) -> Written:
    """Writes facts, and puts on hold the keys and apps of whoever loses their last role by them.

    A change that adds or removes an `InGroup` must set `needs_rules`.
    """
    moved = {Owner(f.workspace, f.user) for f in (*added, *removed) if isinstance(f, InGroup)}
    connection, users = write.connection, {owner.user for owner in moved}
    if not (owners := moved and moved & holds.owners(connection, users)):
        return directory.write(connection, write.author, added, removed)

    selection, at = holds.selection_of(owners), now()
    before = write.policy_for(selection)
    written = directory.write(connection, write.author, added, removed)
    after, findings = write.policy_for(selection), Findings()
    # A role may have expired a moment ago, and this change must not hide that from the tracker.
    expired = holds.stored_ends(connection, at)
    had_lapsed, findings.lapsed = (holds.lapsed(one, owners, at) for one in (before, after))
    for owner in owners:
        was, end = member_until(before, owner, at), member_until(after, owner, at)
        if was != end:
            findings.ends[owner] = end or FOREVER
        if end and owner in had_lapsed:  # they are back in time to keep their vault items
            findings.lapsed[owner] = end
        if (not end and (was or owner in had_lapsed)) or (end and not was and owner in expired):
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
