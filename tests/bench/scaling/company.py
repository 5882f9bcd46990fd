"""The workspace that is measured, in which everything is in proportion to its people."""

import json
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import partial
from unittest.mock import patch

from rolegate.app.scim.requests import group_change, user_change
from rolegate.embedded import Engine
from rolegate.model.invitations import Invitation
from rolegate.model.people import Profile, Suspension
from rolegate.model.restrictions import Restrictions
from rolegate.model.rules import Grant
from rolegate.model.selection import Selection
from rolegate.store.credentials import holds
from rolegate.store.credentials.changes import ApproveApp, CreateKey
from rolegate.store.credentials.secret import digest
from rolegate.store.credentials.store import Write
from rolegate.store.credentials.vault import ItemId, PutItem
from rolegate.store.people.changes import Suspend, edit_directory
from rolegate.store.people.invitations import CreateInvitation
from rolegate.store.scim.tables import authenticate
from rolegate.store.sql import history
from rolegate.store.sql.database import Database
from rolegate.store.sql.rule_tables import read_policy
from rolegate.store.sql.rule_transaction import write_rules
from tests.support import tenants
from tests.support.scim import GROUP, USER, members
from tests.support.services import apply

WORKSPACE = "acme"
OWNER = "olga"
WIDE = "wanda"  # her groups, grants, workspaces, keys and apps all grow with the workspace
EDITED = "zed"  # whose role is changed between requests
ROLES = ("Viewer", "Member", "Clerk", "Admin")
CATALOG = tenants.CATALOG + '\n[tools.refund]\nrequires = ["read", "bill"]\n'
AUTHOR = history.Author("Benchmark", "admin")
SHARED_ROLES = [line for line in tenants.ROLES.splitlines() if ", *" in line]


def _names(pattern, count):
    return [pattern.format(number) for number in range(count)]


class Company:
    """Each person has a role, a team, a place in "everyone", an address and a profile."""

    def __init__(self, size):
        self.size = size
        self.people = _names("user-{:05}@example.org", size)
        self.members = sorted([OWNER, *self.people, WIDE, EDITED])
        self.former = _names("was-{:05}", size // 10)  # their roles have ended
        self.teams = _names("team-{:04}", size // 20)
        self.synced_groups = _names("synced-{:04}", size // 100)
        self.groups = sorted(["archive", "everyone", "synced", *self.synced_groups, *self.teams])
        self.custom_roles = ["Clerk", *_names("Custom{:03}", size // 125)]
        self.files = _names("/files/{:05}", size // 10)  # granted to WIDE
        self.archives = _names("/archive/{:05}/**", size // 10)  # granted to the group "archive"
        self.customers = _names("customer-{:04}", size // 20)  # the other workspaces
        self.wide_customers = self.customers[::10]
        self.wide_keys = _names("Script {:04}", size // 40)
        self.wide_apps = _names("app-{:04}", size // 200)
        self.with_keys, self.with_apps = self.people[::5], self.people[1::20]
        self.synced = self.people[: size // 4]  # by SCIM
        self.suspended = self.people[18::20]
        self.invited = _names("new-{:05}@example.org", size // 20)
        self.granted_later = self.people[size * 7 // 10 :]  # each in a change of its own
        self.someone = self.people[size - 20]  # a Viewer with a key, near the end of every list

    def address_of(self, user):
        return user.replace("example.org", "acme.example")

    def name_of(self, user):
        return f"Person No{user[5:10]}"

    def build(self, url, folder):
        """Uses the store's own changes, in few transactions, since RPCs would take minutes."""
        apply(url, self._write_policy(folder))
        with Engine(database=url, rules="database", timeout=600) as engine:
            secret = engine.create_scim_token(WORKSPACE, user_id="userName").secret
        with Database(url) as database:
            for step in (partial(self._sync, secret), self._add_to_directory, self._issue):
                with database.writing() as connection:
                    step(_write(connection))
                with database.writing() as connection:
                    if url.startswith("postgresql"):  # in place of autovacuum
                        connection.exec_driver_sql("ANALYZE")
            for grant in self._later_grants():
                with database.writing() as connection:
                    write_rules(connection, [grant], {}, [], None)
                    history.record(connection, AUTHOR, "", [grant], [])

    def _write_policy(self, folder):
        held = [(OWNER, "role:Owner"), (WIDE, "role:Admin"), (EDITED, "role:Viewer")]
        for number, user in enumerate(self.people):
            team = self.teams[number % len(self.teams)]
            held += [(user, f"role:{ROLES[number % 4]}"), (user, f"group:{team}")]
            held.append((user, "group:everyone"))
        held += [(WIDE, f"group:{name}") for name in (*self.teams, "archive")]
        held += [(f"group:{name}", "role:Viewer") for name in (*self.teams, "archive", "everyone")]
        roles = [*SHARED_ROLES, *(f"g, {who}, {what}, {WORKSPACE}" for who, what in held)]
        roles += [f"p, role:{name}, {WORKSPACE}, read" for name in self.custom_roles]
        roles += [f"g2, {user}, role:Viewer, {WORKSPACE}, 2020-01-01" for user in self.former]
        for name in self.customers:
            roles += [f"g, boss@{name}, role:Owner, {name}", f"g, group:staff, role:Viewer, {name}"]
            roles += [f"g, {user}@{name}, group:staff, {name}" for user in "abc"]
        roles += [f"g, {WIDE}, role:Member, {name}" for name in self.wide_customers]
        addresses = [f"p, {OWNER}, {WORKSPACE}, *@acme.example, write"]
        for user in self.people[: -len(self.granted_later)]:
            addresses.append(f"p, {user}, {WORKSPACE}, {self.address_of(user)}, write")
        objects = [f"p, {OWNER}, {WORKSPACE}, file, *, write"]
        objects += [f"p, group:{team}, {WORKSPACE}, file, /{team}/**, read" for team in self.teams]
        objects += [f"p, {WIDE}, {WORKSPACE}, file, {path}, read" for path in self.files]
        folder.mkdir(parents=True)
        (folder / "catalog.toml").write_text(CATALOG)
        for name, lines in (("roles", roles), ("addresses", addresses), ("objects", objects)):
            (folder / f"{name}.csv").write_text("\n".join([*lines, ""]))
        return folder

    def _sync(self, secret, write):
        sender, ids = authenticate(write.connection, WORKSPACE, digest(secret)), []
        for user in self.synced:
            body = {"schemas": [USER], "userName": user, "externalId": user[:10]}
            body |= {"displayName": self.name_of(user), "emails": [{"value": user}]}
            change = user_change(sender, None, json.dumps(body).encode(), patch=False)
            ids.append(change.apply(write).id)
        count = len(self.synced_groups)
        groups = {name: ids[number::count] for number, name in enumerate(self.synced_groups)}
        for name, some in (groups | {"synced": ids}).items():
            body = json.dumps({"schemas": [GROUP], "displayName": name, "members": members(*some)})
            with patch.object(holds, "STEP", len(ids)):  # nobody waits for the lock here
                group_change(sender, None, body.encode(), patch=False).apply(write)

    def _add_to_directory(self, write):
        others = self.people[len(self.synced) :]
        edit_directory(write, [Profile(WORKSPACE, u, self.name_of(u), u) for u in others])
        for user in self.suspended:
            Suspend(Suspension(WORKSPACE, user, "admin", "On leave")).apply(write)
        end = datetime.now(UTC) + timedelta(days=7)
        for number, email in enumerate(self.invited):
            given = (("Viewer", None),), (), (), end
            invitation = Invitation(WORKSPACE, f"inv_{number:016x}", "", email, *given)
            CreateInvitation(invitation, None).apply(write)

    def _issue(self, write):
        policy = write.policy_for(Selection({WORKSPACE: None}))
        write = replace(write, policy_for=lambda _: policy)
        keys = [(user, "Nightly") for user in self.with_keys]
        for user, name in keys + [(WIDE, name) for name in self.wide_keys]:
            CreateKey(user, WORKSPACE, name, Restrictions(), "", "").apply(write)
        apps = [(user, "assistant") for user in self.with_apps]
        for user, app in apps + [(WIDE, app) for app in self.wide_apps]:
            ApproveApp(user, app, Restrictions(), app, [WORKSPACE], ()).apply(write)
        for user in self.with_keys:
            item = ItemId(user, WORKSPACE, "gateway", "mail")
            PutItem(item, b"x" * 200, "first", datetime.now(UTC), None).apply(write)

    def _later_grants(self):
        for user in self.granted_later:
            yield Grant(user, WORKSPACE, "address", self.address_of(user), "write")
        for pattern in self.archives:
            yield Grant("group:archive", WORKSPACE, "file", pattern, "read")


def _write(connection):
    return Write(connection, AUTHOR, None, partial(read_policy, connection), dict, None)
