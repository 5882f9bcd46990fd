"""Random members, keys and apps make random requests of every kind, on their own behalf.

What anyone holds is read from `decide`, which knows nothing of delegation, at several instants and
for a permission that only a later release has.
"""

import random
from collections import Counter
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from rolegate.client import AdminRefused, RolegateError
from rolegate.decision.compiler import compile_policy
from rolegate.decision.decide import decide
from rolegate.embedded import Engine
from rolegate.model.callers import Caller, Credential
from rolegate.model.catalog import Entry
from rolegate.model.request import ObjectAccess, Request
from rolegate.model.rules import Definition, Grant, GroupMembership, line_of
from rolegate.store.shipped import enforcers
from rolegate.store.sql import rule_tables
from rolegate.store.sql.database import Database
from rolegate.store.sql.schema import api_keys, approvals, history
from rolegate.v1 import admin_pb2
from tests.support import tenants
from tests.support.rpc import call, verdict
from tests.support.services import apply

METHODS = {
    method.name: method.input_type.fields_by_name
    for method in admin_pb2.DESCRIPTOR.services_by_name["AdminService"].methods
    if "on_behalf_of" in method.input_type.fields_by_name
    and not method.name.endswith(("Call", "Calls"))  # those are in test_waiting_calls.py
}
READS = [name for name in METHODS if name.startswith(("List", "Get", "Explain", "Who", "Summ"))]
APART = "DeleteWorkspace", "PreviewChange", "RestoreCredentials"  # the last is in test_holds.py
APART += "CreateInvitation", "WithdrawInvitation", "LeaveWorkspace"  # in test_invitations.py
CHANGES = [name for name in METHODS if name not in (*READS, *APART)]
PREVIEWED = {
    field.message_type.name.removesuffix("Request"): field.name
    for field in admin_pb2.PreviewChangeRequest.DESCRIPTOR.oneofs[0].fields
}
GIVING = [name for name in CHANGES if not name.startswith(("Revoke", "Remove", "Delete"))]
GIVING.append("DeleteRole")  # it moves the members to another role

USERS = ["olga", "adam", "mina", "vera", "bill", "tia", "zoe"]
GROUPS = ["admins", "ops"]
SUBJECTS = [*USERS, *(f"group:{name}" for name in GROUPS)]
CUSTOM = ["A", "B"]
ROLES = ["Owner", "Admin", "Member", "Viewer", "Billing", *CUSTOM]
PERMISSIONS = ["read", "send", "bill", "view", "manage", "audit", "delete"]
ADDRESSES = ["help@acme.example", "ceo@acme.example", "*@acme.example", "*"]
FILES = ["/docs/a", "/docs/**", "/pay/**", "*"]
ENDS = [datetime(year, 1, 1, tzinfo=UTC) for year in (2800, 2900, 2950)]
INSTANTS = [None, *(end + timedelta(days=1) for end in ENDS)]
# For each pattern, a value that no narrower one covers.
VALUES = [("address", a) for a in (*ADDRESSES[:2], "other@acme.example", "a@other.example")]
VALUES += [("file", path) for path in ("/docs/a", "/docs/other", "/pay/a", "/other")]
USES = [ObjectAccess(*value, access) for value in VALUES for access in ("read", "write")]
NAMED = [*PERMISSIONS, "later"]


class State:
    def __init__(self, database, last=None):
        with database.reading() as connection:
            catalog = rule_tables.stored_catalog(connection)
            self.rules = set(rule_tables.read_rules(connection))
            keys, apps, entries = (
                connection.execute(table.select()).all() for table in (api_keys, approvals, history)
            )
        keys.sort(key=lambda key: key.create_time)  # their ids are not seeded
        self.in_order = [(key.workspace, key.user_id, key.id) for key in keys]
        self.in_order += sorted((w, app.user_id, app.app) for app in apps for w in app.workspaces)
        self.credentials = set(self.in_order)
        self.elsewhere = (
            {rule for rule in self.rules if rule.workspace != "acme"},
            {one for one in self.credentials if one[0] != "acme"},
            [entry.id for entry in entries if entry.workspace != "acme"],
        )
        if last and last.rules == self.rules:
            self.policy, self._held = last.policy, last._held
            return
        tools = {name: Entry(name, (name,)) for name in NAMED} | {"use": Entry("use", ())}
        catalog = replace(catalog, permissions=dict.fromkeys(NAMED, "x"), tools=tools)
        self.policy = compile_policy(catalog, self.rules, enforcers())
        self._held = {}

    def held(self, caller, at=None):
        if (key := (repr(caller), at)) not in self._held:
            self._held[key] = self._decided(caller, at)
        return self._held[key]

    def _decided(self, caller, at):
        policy = replace(self.policy, at=at)
        held = {name for name in NAMED if decide(policy, Request(caller, "acme", name))}
        uses = (u for u in USES if held or policy.member_for(caller, "acme"))
        return held | {u for u in uses if decide(policy, Request(caller, "acme", "use", {}, [u]))}

    def owners(self):
        policy = replace(self.policy, at=INSTANTS[-1])
        members = ((user, policy.member(user, "acme")) for user in USERS)
        return [
            user for user, member in members if member and "Owner" in member.role_set().reached()
        ]


def as_caller(subject):
    group = subject.removeprefix("group:")
    return Caller(subject) if group == subject else Caller("somebody", groups=[group])


def some(chance, choices, most=2):
    return chance.sample(choices, chance.randint(1, most))


def random_caller(chance, client, state):
    """The message, and the same caller for `decide`."""
    able = [user for user in USERS if "manage" in state.held(Caller(user))]
    user = chance.choice(able if able and chance.random() < 0.85 else USERS)
    kind = chance.choice(["user", "user", "user", "asserting", "key", "app"])
    if kind == "asserting":
        groups = some(chance, GROUPS)
        return {"user": user, "groups": groups}, Caller(user, groups=groups)
    is_suspended = call(client, "ListSuspensions", workspace="acme", user=user).suspensions
    if kind == "user" or is_suspended or not state.policy.member(user, "acme"):
        return {"user": user}, Caller(user)
    scopes = chance.choice([None, frozenset(PERMISSIONS) - set(some(chance, PERMISSIONS))])
    allowlist = chance.choice([None, frozenset(some(chance, ADDRESSES))])
    narrowed = {
        "scopes": scopes and {"permissions": scopes},
        "address_allowlist": allowlist and {"addresses": allowlist},
    }
    caller = Caller.holding(Credential(user, kind, "id", ("acme",), scopes, allowlist))
    if kind == "key":
        made = call(client, "CreateApiKey", user=user, workspace="acme", name="k", **narrowed)
        return {"token": made.token}, caller
    reach = ["acme", "globex"] if user == "mina" else ["acme"]
    lifted = {"whole_role": scopes is None, "all_addresses": allowlist is None}
    call(client, "ApproveApp", user=user, app="app", workspaces=reach, **narrowed, **lifted)
    return {"user": user, "app": "app"}, caller


def random_fields(chance, method, state):
    if method == "ChangeMembers":
        parts = chance.choices(admin_pb2.MemberChange.DESCRIPTOR.fields, k=chance.randint(2, 3))
        methods = {part: part.message_type.name.removesuffix("Request") for part in parts}
        return {"changes": [{p.name: random_fields(chance, methods[p], state)} for p in parts]}
    kind = chance.choice(["address", "file"])
    custom = {rule.role for rule in state.policy.definitions("acme")}
    roles = [role for role in ROLES if role in custom or role not in CUSTOM]
    fields = {
        "user": chance.choice(USERS if "Group" in method or method in READS else SUBJECTS),
        "roles": some(chance, roles),
        "timed_roles": [{"role": chance.choice(roles), "expire_time": chance.choice(ENDS)}],
        "group": chance.choice(GROUPS),
        "expire_time": chance.choice([None, *ENDS]),
        "name": chance.choice(CUSTOM * 3 + ROLES),
        "permissions": chance.choice([some(chance, PERMISSIONS)] * 5 + [["*"]]),
        "includes": chance.choice([[], [chance.choice(roles)]]),
        "in_addition": True,
        "move_members_to": chance.choice(roles),
        "address": chance.choice(ADDRESSES),
        "access": chance.randint(1, 2),
        "time": chance.choice([None, datetime.now(UTC)]),
        "tool": chance.choice(["send", "open", "pay"]),
        "users": SUBJECTS,
        "since": datetime.now(UTC) - timedelta(hours=1),
        "interval_seconds": 3600,
        "interval_count": 2,
    }
    if method.endswith("Object"):
        fields |= {"kind": kind, "object": chance.choice(FILES if kind == "file" else ADDRESSES)}
    lines = sorted((rule for rule in state.rules if rule.workspace == "acme"), key=str)
    grants = [line for line in lines if isinstance(line, Grant)]
    if method in ("RevokeAddress", "RevokeObject") and grants:
        line = chance.choice(grants)
        fields |= {"user": line.user, "kind": line.kind, "object": line.pattern}
        fields |= {"address": line.pattern} if line.kind == "address" else {}
    places = [line for line in lines if isinstance(line, GroupMembership)]
    if method == "RemoveGroupMember" and places:
        line = chance.choice(places)
        fields |= {"user": line.user, "group": line.group}
    if method == "DeleteRole" and custom:
        fields["name"] = chance.choice(sorted(custom))
    if method == "RevokeCredential":
        _, user, name = chance.choice(state.in_order)
        fields |= {"user": user, "key_id" if name.startswith("key_") else "app": name}
    if method in READS and method != "Explain" and chance.random() < 0.7:
        del fields["user"], fields["group"]
    return {name: value for name, value in fields.items() if name in METHODS[method]}


def require_within_reach(caller, before, after):
    for at in INSTANTS:
        own = before.held(caller, at)
        for subject in SUBJECTS:
            gained = after.held(as_caller(subject), at) - before.held(as_caller(subject), at)
            assert gained <= own, (subject, at)
    touched = {rule.user for rule in before.rules ^ after.rules if not isinstance(rule, Definition)}
    touched |= {user for _, user, _ in before.credentials - after.credentials}
    for subject in touched:
        assert before.held(as_caller(subject)) & set(NAMED) <= before.held(caller), subject
    if caller.groups:
        assert after.held(Caller(caller.user)) <= before.held(Caller(caller.user))


def attempt(client, method, **fields):
    try:
        seen = call(client, method, **fields)
    except AdminRefused as error:
        return error.refusal, error.refusal.code
    except RolegateError as error:
        assert error.code.name not in ("INTERNAL", "UNAVAILABLE"), (method, fields)
        return error, "failed"
    return seen, "changed" if getattr(seen, "changed", False) else "answered"


def run(client, url, seed, outcomes, steps=200):
    chance = random.Random(seed)
    for workspace in ("acme", "globex"):  # for the decisions
        assert verdict(client, "mina", workspace, "pay") == "missing_permission"
    call(client, "CreateApiKey", user="mina", workspace="globex", name="globex key")
    with Database(url) as database:
        state = State(database)
        for step in range(steps):
            method = (
                chance.choice(READS + CHANGES + GIVING * 3)
                if step < steps - 12
                else "DeleteWorkspace"
            )
            message, caller = random_caller(chance, client, state)
            before = State(database, state) if caller.credential else state
            fields = random_fields(chance, method, before)
            workspace = chance.choice(["acme"] * 20 + ["globex", "*"])
            where = {"workspace": workspace, "on_behalf_of": message}
            previewed = method in PREVIEWED and workspace == "acme" and step % 3 == 0
            if previewed := previewed and "view" in before.held(caller):
                change = {PREVIEWED[method]: fields | {"workspace": workspace}}
                preview, foretold = attempt(client, "PreviewChange", **where, **change)
            seen, outcome = attempt(client, method, **where, **fields)
            outcomes.update([outcome, (method, outcome)])
            state, what = State(database, state), (seed, step, method, message, fields)

            if previewed and "changed" in (foretold, outcome) and state.rules != before.rules:
                assert set(preview.added) == set(map(line_of, state.rules - before.rules)), what
                assert set(preview.removed) == set(map(line_of, before.rules - state.rules)), what
            elif previewed and outcome != "changed":
                # A preview authorizes first, while a change first reports a malformed request.
                assert foretold == outcome or (foretold, outcome) == ("suspended", "failed"), what
            assert state.elsewhere == before.elsewhere, what
            assert workspace != "acme" or "globex" not in str(seen).lower(), what
            # Anyone may ask what they themselves can reach, in any workspace.
            is_own = method == "GetReach" and fields.get("user") == message.get("user", "")
            assert workspace == "acme" or is_own or outcome not in ("changed", "answered"), what
            if outcome != "changed":
                assert (state.rules, state.credentials) == (before.rules, before.credentials), what
                continue
            assert ("delete" if method == "DeleteWorkspace" else "manage") in before.held(caller)
            try:
                require_within_reach(caller, before, state)
            except AssertionError as error:
                error.add_note(str(what))
                raise
            assert state.owners() or method == "DeleteWorkspace", what


def outcomes_of(request, tmp_path, source, seeds, **length):
    """Runs each seed on a new database, and counts how the requests ended."""
    outcomes, folder = Counter(), tenants.write(tmp_path / "policy")
    for seed in seeds:
        url = f"sqlite:///{tmp_path}/{seed}.db"
        if source == "postgresql":
            url = request.getfixturevalue("postgres").new_database()
        apply(url, folder)
        with Engine(database=url, rules="database", decision_log="database", timeout=20) as client:
            run(client, url, seed, outcomes, **length)
    return outcomes


@pytest.mark.parametrize(("source", "seed", "steps"), [("sqlite", 0, 200), ("postgresql", 5, 90)])
def test_a_short_run_gives_nobody_what_the_caller_lacks(request, tmp_path, source, seed, steps):
    outcomes = outcomes_of(request, tmp_path, source, [seed], steps=steps)
    assert outcomes.keys() >= {"changed", "answered", "beyond_own_access", "missing_permission"}


@pytest.mark.soak
@pytest.mark.parametrize(("source", "seeds"), [("sqlite", range(5)), ("postgresql", range(5, 10))])
def test_nobody_gains_what_the_caller_lacks_and_no_other_workspace_is_touched(
    request, tmp_path, source, seeds
):
    outcomes = outcomes_of(request, tmp_path, source, seeds)
    assert [method for method in READS if not outcomes[method, "answered"]] == []
    assert [m for m in (*CHANGES, "DeleteWorkspace") if not outcomes[m, "changed"]] == []
    assert all(outcomes[code] for code in ("beyond_own_access", "last_owner", "missing_permission"))
