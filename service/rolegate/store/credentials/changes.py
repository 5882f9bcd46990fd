"""The kinds of change to keys and apps, for `CredentialStore.commit`. OAuth's are in store/oauth.

The comments in account.proto and workspace.proto say what each one does.
"""

import secrets
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from rolegate.model import events, key_age
from rolegate.model.errors import FailedPrecondition
from rolegate.model.restrictions import Restrictions
from rolegate.model.selection import Selection
from rolegate.store.credentials import holds, renames, tables
from rolegate.store.credentials.holds import Owner, Reach
from rolegate.store.credentials.listing import ApiKey, ConnectedApp
from rolegate.store.credentials.secret import KEY_PREFIX, digest, new_secret
from rolegate.store.credentials.store import CredentialChange, CredentialStore, OnBehalf, Write
from rolegate.store.credentials.tables import Approval
from rolegate.store.oauth import oauth_clients
from rolegate.store.people.suspensions import require_active
from rolegate.store.sql import history, retries
from rolegate.store.sql.history import Author
from rolegate.store.sql.schema import api_keys, approvals, live, now


@dataclass(frozen=True)
class CreateKey(CredentialChange[tuple[str, ApiKey]]):
    """Returns the secret and the key. A retry returns the first key, with an empty secret."""

    user: str
    workspace: str
    name: str
    restrictions: Restrictions
    request_id: str
    fingerprint: str  # of the whole request, to detect an id that is reused for another

    needs_rules = True

    def has_scopes(self) -> bool:
        return self.restrictions.scopes is not None

    def apply(self, write: Write) -> tuple[str, ApiKey]:
        connection, asked = write.connection, self.restrictions
        write.require_member(self.user, self.workspace)
        if earlier := retries.earlier_outcome(connection, self.request_id, self.fingerprint):
            return "", ApiKey.of(tables.get_key(connection, self.user, earlier[0]))
        if self.has_scopes():
            asked = renames.up_to_date(asked, write.renamed())
        created, max_age = now(), write.policy_for(Selection()).catalog.max_key_age
        end = key_age.end_of_new_key(asked.expire_time, created, max_age)
        tables.require_room(connection, api_keys, self.user)
        secret = new_secret(KEY_PREFIX)
        insert = api_keys.insert().values(
            id=f"key_{secrets.token_hex(8)}",
            token_hash=digest(secret),
            user_id=self.user,
            workspace=self.workspace,
            name=self.name,
            create_time=created,
            **replace(asked, expire_time=end).columns(),
        )
        key = connection.execute(insert.returning(api_keys)).one()
        write.record(self.user, added=[tables.key_event(key)])
        retries.keep_outcome(connection, self.request_id, self.fingerprint, key.id, True)
        return secret, ApiKey.of(key)


@dataclass(frozen=True)
class RotateKey(CredentialChange[tuple[str, ApiKey]]):
    """Returns the new secret and the key. Everything else stays, including a hold."""

    user: str
    key_id: str

    def apply(self, write: Write) -> tuple[str, ApiKey]:
        key = tables.get_key(write.connection, self.user, self.key_id)
        require_active(write.connection, self.user, [key.workspace])
        tables.remember_keys(write.connection, self.user, [key])
        secret = new_secret(KEY_PREFIX)
        update = api_keys.update().where(api_keys.c.id == key.id)
        write.connection.execute(update.values(token_hash=digest(secret)))
        write.record(self.user, added=[events.KeyRotated(key.workspace, key.id)])
        return secret, ApiKey.of(key)


@dataclass(frozen=True)
class RevokeKey(CredentialChange[bool]):
    user: str
    id_or_secret: str  # a leak shows only the secret

    def apply(self, write: Write) -> bool:
        name = self.id_or_secret
        named = (api_keys.c.id == name) | (api_keys.c.token_hash == digest(name))
        gone = tables.delete_keys(write.connection, self.user, named)
        write.record(self.user, removed=gone)
        return bool(gone)


@dataclass(frozen=True)
class RestoreKey(CredentialChange[bool]):
    user: str
    key_id: str

    needs_rules = True

    def apply(self, write: Write) -> bool:
        workspace = tables.get_key(write.connection, self.user, self.key_id).workspace
        write.require_member(self.user, workspace)
        held = holds.held(write.connection, workspace, [self.user], key_id=self.key_id)
        return bool(holds.restore(write.connection, write.author, held))


@dataclass(frozen=True)
class _RestrictApp:
    """The fields of a change that sets an app's restrictions."""

    user: str
    app: str
    restrictions: Restrictions

    def has_scopes(self) -> bool:
        return self.restrictions.scopes is not None

    def _with_new_names(self, write: Write) -> Restrictions:
        """Updates renamed permissions here and in the stored scopes, so the two can be compared."""
        renamed = write.renamed() if self.has_scopes() else {}
        renames.rewrite_app(write.connection, renamed, self.user, self.app)
        return renames.up_to_date(self.restrictions, renamed)

    def _recorded(self, write: Write, before: Approval | None) -> Approval:
        """Records how the approval has changed since `before`, and returns it."""
        query = tables.approvals_of(self.user).where(approvals.c.app == self.app)
        after = write.connection.execute(query).one()
        removed = tables.app_events([before] if before else [])
        write.record(self.user, added=tables.app_events([after]), removed=removed)
        return after


@dataclass(frozen=True)
class ApproveApp(_RestrictApp, CredentialChange[ConnectedApp]):
    """Approves the app, or replaces the user's earlier approval of it.

    An earlier restriction stays unless `restrictions` replaces it or `lifted` names it. Approving
    a workspace again ends a hold there, but the tokens from before the hold lose that workspace.
    """

    name: str
    workspaces: Sequence[str]
    lifted: Collection[str]  # names of fields of Restrictions
    redirect_uri: str = ""  # set by an OAuth consent

    needs_rules = True

    def apply(self, write: Write) -> ConnectedApp:
        write.require_member(self.user, *self.workspaces)
        return ConnectedApp.of(self.approve(write))

    def approve(self, write: Write) -> Approval:
        """The user must have passed `require_member`."""
        connection, user, app = write.connection, self.user, self.app
        asked = self._with_new_names(write)
        # Expired approvals are deleted with their tokens, so that approving again revives no token.
        expired = tables.delete_apps(connection, user, ~live(approvals))
        values: dict[str, Any] = {
            "name": self.name,
            "approve_time": now(),
            "workspaces": list(self.workspaces),
            "sole_workspace": self.workspaces[0] if len(self.workspaces) == 1 else None,
            "holds": None,
        }
        if self.redirect_uri:
            values["redirect_uri"] = self.redirect_uri
        if before := tables.find_approval(connection, user, app):
            omitted = {key for key, value in asked.columns().items() if value is None}
            kept = {key: getattr(Restrictions.of(before), key) for key in omitted - {*self.lifted}}
            working = [one for one in self.workspaces if one not in (before.holds or ())]
            values["name"] = self.name or before.name
            tables.update_approval(connection, before, working, replace(asked, **kept), **values)
        else:
            tables.require_room(connection, approvals, user)
            expired += tables.delete_apps(connection, user, approvals.c.app == app)  # just expired
            values |= {"id": secrets.token_hex(16), "user_id": user, "app": app, **asked.columns()}
            connection.execute(approvals.insert().values(values))
        oauth_clients.note_approved(connection, app)
        # Recorded as "ApproveApp", this would tell one workspace about an approval in another.
        cleanup = Author("RemoveExpiredApp", write.author.caller, revision=write.author.revision)
        history.record(connection, cleanup, removed=tables.app_events(expired))
        return self._recorded(write, before)


@dataclass(frozen=True)
class NarrowApp(_RestrictApp, CredentialChange[ConnectedApp]):
    workspaces: Sequence[str]

    def apply(self, write: Write) -> ConnectedApp:
        asked = self._with_new_names(write)
        before = tables.get_approval(write.connection, self.user, self.app)
        if not (kept := [name for name in before.workspaces if name in self.workspaces]):
            message = "the app has none of those workspaces; RevokeApp takes them all away"
            raise FailedPrecondition(message)
        left = Restrictions.of(before).within(asked)
        if (kept, left) == (before.workspaces, Restrictions.of(before)):
            return ConnectedApp.of(before)
        tables.update_approval(write.connection, before, kept, left)
        return ConnectedApp.of(self._recorded(write, before))


@dataclass(frozen=True)
class IssueAppToken(_RestrictApp, CredentialChange[tuple[str, datetime | None]]):
    """Returns the token, and the time at which it expires."""

    resource: str

    def apply(self, write: Write) -> tuple[str, datetime | None]:
        connection, asked = write.connection, self._with_new_names(write)
        approval = tables.get_approval(connection, self.user, self.app)
        require_active(connection, self.user, approval.workspaces)
        limits = Restrictions.of(approval).within(asked)
        secret = tables.add_token(connection, approval.id, approval, limits, self.resource)
        added = (events.TokensIssued(w, limits, self.app, oauth=False) for w in approval.workspaces)
        write.record(self.user, added=added)
        return secret, limits.expire_time


@dataclass(frozen=True)
class RevokeApp(CredentialChange[bool]):
    user: str
    app: str

    def apply(self, write: Write) -> bool:
        gone = tables.delete_apps(write.connection, self.user, approvals.c.app == self.app)
        write.record(self.user, removed=tables.app_events(gone))
        return bool(gone)


@dataclass(frozen=True)
class RestoreApp(CredentialChange[bool]):
    user: str
    app: str
    workspace: str

    needs_rules = True

    def apply(self, write: Write) -> bool:
        write.require_member(self.user, self.workspace)
        tables.get_approval(write.connection, self.user, self.app)  # raises if there is none
        held = holds.held(write.connection, self.workspace, [self.user], app=self.app)
        return bool(holds.restore(write.connection, write.author, held))


@dataclass(frozen=True)
class RevokeUser(CredentialChange[tuple[int, int]]):
    """Returns how many keys, and how many apps, were deleted."""

    user: str

    def apply(self, write: Write) -> tuple[int, int]:
        keys = tables.delete_keys(write.connection, self.user)
        apps = tables.delete_apps(write.connection, self.user)
        write.record(self.user, removed=keys + tables.app_events(apps))
        return len(keys), len(apps)


@dataclass(frozen=True)
class RevokeInWorkspace(CredentialChange[bool]):
    """Deletes a key, or takes one workspace away from an app. Set either `key_id` or `app`."""

    workspace: str
    user: str
    key_id: str = ""
    app: str = ""

    def apply(self, write: Write) -> bool:
        if self.app:
            gone = tables.revoke_apps(write.connection, self.workspace, self.user, self.app)
        else:
            named = api_keys.c.workspace == self.workspace, api_keys.c.id == self.key_id
            gone = tables.delete_keys(write.connection, self.user, *named)
        write.record(self.user, removed=gone)
        return bool(gone)


@dataclass(frozen=True)
class RestoreHeld(CredentialChange[tuple[int, int]]):
    """Restores the keys and apps on hold that match. An empty field matches everything.

    A named user must be a member again. With no user, it skips the people who are not members, are
    suspended, or whom the caller may not manage. Returns how many were restored, and how many
    were skipped.
    """

    workspace: str
    user: str
    key_id: str
    app: str
    hold_id: str
    among: Collection[Owner] | None = None  # the owners of one step

    needs_rules = True

    async def commit(
        self, store: CredentialStore, author: Author, on_behalf: OnBehalf | None
    ) -> tuple[int, int]:
        """Restores many people's in steps. If it is interrupted, a repeat restores the rest."""
        if self.user:
            return await store.commit(self, author, on_behalf)

        def plan(connection: sa.Connection, _: object) -> list[list[Owner]]:
            counts = Counter(one.owner for one in self._held(connection))
            return holds.steps_of(counts, counts)

        restored = skipped = 0
        async for some in holds.paced(await store.prepare(self.workspace, plan) or [[]]):
            done = await store.commit(replace(self, among=set(some)), author, on_behalf)
            restored, skipped = restored + done[0], skipped + done[1]
        return restored, skipped

    def _held(self, connection: sa.Connection) -> list[Reach]:
        among, named = self.among, [self.user] if self.user else None
        users = named if among is None else {owner.user for owner in among}
        found = holds.held(connection, self.workspace, users, self.key_id, self.app, self.hold_id)
        return [one for one in found if among is None or one.owner in among]

    def apply(self, write: Write) -> tuple[int, int]:
        connection, admin = write.connection, write.on_behalf
        held = self._held(connection)
        owners = {one.owner for one in held}
        wanted = holds.selection_of(owners)
        if self.workspace:  # so that the holds which are due there are placed first
            wanted.add(self.workspace)
        if admin:
            wanted |= admin.selection(admin.caller, *(owner.user for owner in owners))
        policy = write.policy_for(wanted)
        if not self.user:
            owners = {
                owner
                for owner in owners
                if holds.member_until(policy, owner, now())
                and not policy.suspension(owner.workspace, owner.user)
                and (admin is None or admin.may_manage(policy, admin.caller, owner.user))
            }
        holds.require_members(connection, policy, owners, write.folder)
        chosen = [one for one in held if one.owner in owners]
        return holds.restore(connection, write.author, chosen), len(held) - len(chosen)
