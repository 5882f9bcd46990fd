"""The kinds of change to keys and apps, for `CredentialStore.commit`. OAuth's are in store/oauth.

The comments in account.proto and workspace.proto say what each one does.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import datetime

from rolegate.model.restrictions import Restrictions
from rolegate.store.credentials import apps, holds, in_workspace, keys, renames
from rolegate.store.credentials.listing import ApiKey, ConnectedApp
from rolegate.store.credentials.store import Change, Transaction
from rolegate.store.sql import history, retries
from rolegate.store.sql.schema import now


@dataclass(frozen=True)
class CreateKey(Change[tuple[str, ApiKey]]):
    """Returns the secret and the key. A retry returns the first key, with an empty secret."""

    user: str
    workspace: str
    name: str
    restrictions: Restrictions
    request_id: str
    fingerprint: str  # of the whole request, to detect an id that is reused for another

    gives_access = True

    def has_scopes(self) -> bool:
        return self.restrictions.scopes is not None

    def apply(self, transaction: Transaction) -> tuple[str, ApiKey]:
        connection, author = transaction.connection, transaction.author
        transaction.require_member(self.user, self.workspace)
        if earlier := retries.earlier_outcome(connection, self.request_id, self.fingerprint):
            return "", ApiKey.of(keys.get(connection, self.user, earlier[0]))
        asked = self.restrictions
        if self.has_scopes():
            asked = renames.up_to_date(asked, transaction.renamed())
        secret, key = keys.create(connection, author, self.user, self.workspace, self.name, asked)
        retries.keep_outcome(connection, self.request_id, self.fingerprint, key.id, True)
        return secret, ApiKey.of(key)


@dataclass(frozen=True)
class RotateKey(Change[tuple[str, ApiKey]]):
    """Returns the new secret and the key."""

    user: str
    key_id: str

    def apply(self, transaction: Transaction) -> tuple[str, ApiKey]:
        secret, key = keys.rotate(
            transaction.connection, transaction.author, self.user, self.key_id
        )
        return secret, ApiKey.of(key)


@dataclass(frozen=True)
class RevokeKey(Change[bool]):
    user: str
    id_or_secret: str

    def apply(self, transaction: Transaction) -> bool:
        return keys.revoke(transaction.connection, transaction.author, self.user, self.id_or_secret)


@dataclass(frozen=True)
class RestoreKey(Change[bool]):
    user: str
    key_id: str

    gives_access = True

    def apply(self, transaction: Transaction) -> bool:
        connection = transaction.connection
        workspace = keys.get(connection, self.user, self.key_id).workspace
        transaction.require_member(self.user, workspace)
        held = holds.held(connection, workspace, self.user, key_id=self.key_id)
        return bool(holds.restore(connection, transaction.author, held))


@dataclass(frozen=True)
class _RestrictApp:
    """The fields of a change that sets an app's restrictions."""

    user: str
    app: str
    restrictions: Restrictions

    def has_scopes(self) -> bool:
        return self.restrictions.scopes is not None

    def _with_new_names(self, transaction: Transaction) -> Restrictions:
        """Updates renamed permissions here and in the stored scopes, so the two can be compared."""
        if not self.has_scopes():
            return self.restrictions
        renamed = transaction.renamed()
        renames.rewrite_app(transaction.connection, renamed, self.user, self.app)
        return renames.up_to_date(self.restrictions, renamed)


@dataclass(frozen=True)
class ApproveApp(_RestrictApp, Change[ConnectedApp]):
    name: str
    workspaces: Sequence[str]
    lifted: Collection[str]  # the fields of Restrictions to clear in an earlier approval

    gives_access = True

    def apply(self, transaction: Transaction) -> ConnectedApp:
        transaction.require_member(self.user, *self.workspaces)
        approval = apps.approve(
            transaction.connection,
            transaction.author,
            self.user,
            self.app,
            self.name,
            self.workspaces,
            self._with_new_names(transaction),
            lifted=self.lifted,
        )
        return ConnectedApp.of(approval)


@dataclass(frozen=True)
class NarrowApp(_RestrictApp, Change[ConnectedApp]):
    workspaces: Sequence[str]

    def apply(self, transaction: Transaction) -> ConnectedApp:
        connection, author = transaction.connection, transaction.author
        asked = self._with_new_names(transaction)
        approval = apps.narrow(connection, author, self.user, self.app, self.workspaces, asked)
        return ConnectedApp.of(approval)


@dataclass(frozen=True)
class IssueAppToken(_RestrictApp, Change[tuple[str, datetime | None]]):
    """Returns the token, and the time at which it expires."""

    resource: str

    def apply(self, transaction: Transaction) -> tuple[str, datetime | None]:
        connection, author = transaction.connection, transaction.author
        asked = self._with_new_names(transaction)
        return apps.issue_token(connection, author, self.user, self.app, asked, self.resource)


@dataclass(frozen=True)
class RevokeApp(Change[bool]):
    user: str
    app: str

    def apply(self, transaction: Transaction) -> bool:
        return apps.revoke(transaction.connection, transaction.author, self.user, self.app)


@dataclass(frozen=True)
class RestoreApp(Change[bool]):
    user: str
    app: str
    workspace: str

    gives_access = True

    def apply(self, transaction: Transaction) -> bool:
        connection = transaction.connection
        transaction.require_member(self.user, self.workspace)
        apps.require(connection, self.user, self.app)
        held = holds.held(connection, self.workspace, self.user, app=self.app)
        return bool(holds.restore(connection, transaction.author, held))


@dataclass(frozen=True)
class RevokeUser(Change[tuple[int, int]]):
    """Returns how many keys, and how many apps, were deleted."""

    user: str

    def apply(self, transaction: Transaction) -> tuple[int, int]:
        connection = transaction.connection
        own_keys, own_apps = keys.delete(connection, self.user), apps.delete(connection, self.user)
        removed = [*map(keys.describe, own_keys), *apps.describe(*own_apps)]
        history.record(connection, transaction.author, self.user, removed=removed)
        return len(own_keys), len(own_apps)


@dataclass(frozen=True)
class RevokeInWorkspace(Change[bool]):
    """Deletes a key, or takes one workspace away from an app. Set either `key_id` or `app`."""

    workspace: str
    user: str
    key_id: str = ""
    app: str = ""

    def apply(self, transaction: Transaction) -> bool:
        connection = transaction.connection
        if self.app:
            removed = apps.leave_workspace(connection, self.user, self.workspace, self.app)
        else:
            removed = in_workspace.revoke_key(connection, self.workspace, self.user, self.key_id)
        history.record(connection, transaction.author, self.user, removed=removed)
        return bool(removed)


@dataclass(frozen=True)
class RestoreHeld(Change[tuple[int, int]]):
    """Restores the keys and apps on hold that match. An empty field matches everything.

    A named user must be a member again. With no user, it skips the people who are not members or
    whom the caller may not manage. Returns how many were restored, and how many were skipped.
    """

    workspace: str
    user: str
    key_id: str
    app: str
    hold_id: str

    gives_access = True

    def apply(self, transaction: Transaction) -> tuple[int, int]:
        connection, admin = transaction.connection, transaction.on_behalf
        held = holds.held(
            connection,
            self.workspace,
            self.user,
            key_id=self.key_id,
            app=self.app,
            hold_id=self.hold_id,
        )
        owners = {one.owner for one in held}
        wanted = holds.selection_of(owners)
        if admin:
            wanted |= admin.selection(admin.caller, *(owner.user for owner in owners))
        policy = transaction.policy_for(wanted)
        if not self.user:
            owners = {
                owner
                for owner in owners
                if holds.member_until(policy, owner, now())
                and (admin is None or admin.may_manage(policy, admin.caller, owner.user))
            }
        transaction.require_members(policy, owners)
        chosen = [one for one in held if one.owner in owners]
        return holds.restore(connection, transaction.author, chosen), len(held) - len(chosen)
