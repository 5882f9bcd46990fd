"""After random changes, the answer about each earlier time is the one that was given then."""

import json
import random
from datetime import UTC, datetime, timedelta

import pytest

from rolegate.client import Caller, RolegateError
from rolegate.store.files.folder import read_folder
from rolegate.store.sql.planning import plan_apply
from tests.support import tenants
from tests.support.rpc import call, pages, verdict
from tests.support.services import apply
from tests.support.transports import Embedded

USERS = ["olga", "adam", "mina", "vera", "zoë o'neil"]
SUBJECTS = [*USERS, "group:ops"]
ROLES = ["Viewer", "Member", "Admin", "Clerk"]
HELP = "help@acme.example"
ADDRESSES = [HELP, "*@acme.example", "desk@globex.example"]
QUESTIONS = [
    {"tool": "send", "object": HELP},
    {"tool": "send"},
    {"tool": "open", "object": "/docs/a"},
]


class World:
    def __init__(self, seed, client, folder, url):
        self.random, self.client, self.folder, self.url = random.Random(seed), client, folder, url
        self.names = ["send"]  # of the permission to send, the present one last
        self.keys, self.expiries = {}, []
        for user in USERS[:4]:  # so that from the start, changes have something to take away
            scoped = {"user": user, "name": "first", "scopes": {"permissions": ["send", "view"]}}
            made = call(client, "CreateApiKey", workspace="acme", **scoped)
            self.keys[made.key.id] = user, made.token
            call(client, "ApproveApp", app="a", workspaces=["acme"], **scoped)

    def change(self):
        pick, client = self.random.choice, self.client
        workspace, user, app = pick(["acme"] * 5 + ["globex"]), pick(USERS), pick(["a", "b: [c]"])
        person = {"workspace": workspace, "user": user}
        whose = {"workspace": workspace, "user": pick(SUBJECTS)}
        clerk = {"workspace": workspace, "name": "Clerk"}
        granted = {"permissions": [pick(["read", self.names[-1]])]}
        access = pick(["ACCESS_WRITE"] * 3 + ["ACCESS_READ"])
        path = {"kind": "file", "object": pick(["/docs/**", "/docs/a"])}
        method, fields = pick(
            [
                ("SetMember", whose | {"roles": [pick(ROLES)]}),
                ("SetMember", whose | {"roles": ["Member"]}),
                ("SetMember", whose | {"timed_roles": [{"role": "Member"}]}),
                ("RemoveMember", whose),
                ("AddGroupMember", person | {"group": "ops"}),
                ("RemoveGroupMember", person | {"group": "ops"}),
                *[("GrantAddress", whose | {"address": pick(ADDRESSES), "access": access})] * 3,
                ("RevokeAddress", whose | {"address": pick(ADDRESSES)}),
                ("GrantObject", whose | path | {"access": access}),
                ("CreateRole", clerk | granted),
                ("UpdateRole", clerk | granted),
                ("DeleteRole", clerk | {"move_members_to": pick(ROLES[:3])}),
                ("DisableTool", {"name": pick(["send", "open"]), "reason": "INC-1"}),
                *[("EnableTool", {"name": name}) for name in ("send", "open")],
                *[("CreateApiKey", person | {"name": '": scopes [x]'})] * 4,
                *[("ApproveApp", {"user": user, "app": app, "workspaces": [workspace]})] * 3,
                ("NarrowApp", {"user": user, "app": app, "workspaces": ["acme"]}),
                ("RevokeCredential", person | {"app": app}),
                ("RevokeCredential", person | {"key_id": self.some_key()}),
                ("RevokeUser", {"user": user}),
                *[("apply", {})] * 3,
            ]
        )
        if method == "apply":
            return self.release()
        if method in ("CreateApiKey", "ApproveApp", "NarrowApp"):
            fields |= self.restrictions(expires=method != "NarrowApp")
        for timed in fields.get("timed_roles", ()):
            timed["expire_time"] = self.soon(pick([1, 2, 9999]), whole=True)
        try:
            made = call(client, method, **fields)
        except RolegateError as error:
            assert error.code.name != "INTERNAL"  # many of them make no sense now
            return None
        if method == "CreateApiKey":
            self.keys[made.key.id] = user, made.token
        return None

    def some_key(self):
        """It takes one draw however many there are, so that the clock cannot change later draws."""
        keys = ["none", *self.keys]
        return keys[int(self.random.random() * len(keys))]

    def restrictions(self, expires):
        pick, sends = self.random.choice, self.names[-1]
        scopes = pick([None, [sends], [sends, "read"], ["read"], [f"read {sends}"]])
        allowlist = pick([None, None, [], ADDRESSES[:1], ADDRESSES[1:]])
        fields = {} if scopes is None else {"scopes": {"permissions": scopes}}
        fields |= {} if allowlist is None else {"address_allowlist": {"addresses": allowlist}}
        if expires and pick([False, True]):
            fields["expire_time"] = self.soon(pick([0.3, 9999]))
        return fields

    def soon(self, seconds, whole=False):
        end = datetime.now(UTC) + timedelta(seconds=seconds)
        self.expiries.append(end.replace(microsecond=0) if whole else end)
        return self.expiries[-1]

    def release(self):
        """Now and then it renames a permission, or takes the workspaces back to the folder."""
        pick = self.random.choice
        if pick([False, True]):
            self.names.append(f"send{len(self.names)}")
        *former, sends = self.names
        needs = f"requires = {json.dumps([sends, *pick([[], [], ['view']])])}"
        catalog = tenants.CATALOG.replace('send = "Send"', f'{sends} = "Send"')
        catalog = catalog.replace('requires = ["send"]', needs)
        catalog += "[renamed]\n" + "".join(f'{name} = "{sends}"\n' for name in former)
        roles = tenants.ROLES.replace("*, send", f"*, {sends}")
        roles += pick(["", f"p, role:Viewer, *, {sends}\n"])
        (self.folder / "catalog.toml").write_text(catalog)
        (self.folder / "roles.csv").write_text(roles)
        shared_only = pick([False, True, True])
        folder = read_folder(self.folder)
        plan_apply(self.url, folder, shared_only=shared_only, overwrite=True).commit("ci")

    def snapshot(self):
        """The time and the answers, unless something expired while they were being asked for."""
        start = datetime.now(UTC)
        answers = [holders(self.client, question) for question in QUESTIONS]
        callers = {(user, "", ""): Caller(user) for user in USERS}
        callers |= {(u, key, ""): Caller(token=token) for key, (u, token) in self.keys.items()}
        callers |= {(u, "", app): Caller(u, app=app) for u in USERS for app in ("a", "b: [c]")}
        allowed = {
            who
            for who, caller in callers.items()
            if verdict(self.client, caller, "acme", "send", {"from": HELP}) == "allowed"
        }
        if any(start <= end <= datetime.now(UTC) for end in self.expiries):
            return None
        listed = {(h.user, h.key_id, h.app) for h in answers[0] if not h.conditional}
        assert {who for who in listed if who[0] in USERS} == allowed
        return start, answers


def holders(client, question, **more):
    found = list(pages(client, "WhoCan", workspace="acme", **question, **more))
    assert not found[0].uncertainties
    return [holder for page in found for holder in page.holders]


def during(rows, instant):
    for row in rows:
        ended = row.HasField("end_time") and row.end_time.ToDatetime(UTC) <= instant
        if row.start_time.ToDatetime(UTC) <= instant and not ended:
            alone = type(row).FromString(row.SerializeToString())
            alone.ClearField("start_time")
            alone.ClearField("end_time")
            yield alone


@pytest.mark.parametrize(
    ("steps", "enough"), [(40, 11), pytest.param(70, 20, marks=pytest.mark.soak)]
)
def test_each_past_answer_is_the_one_that_was_given_then(database, tmp_path, steps, enough):
    folder = tenants.write(tmp_path / "policy")
    with Embedded(folder, apply(database, folder), "database") as service:
        client = service.client()
        world = World(database.partition(":")[0], client, folder, database)
        snapshots = [world.snapshot()]  # it has keys for sure; later ones depend on the clock
        for step in range(steps):
            world.change()
            if step % 2:
                snapshots.append(world.snapshot())
        snapshots = list(filter(None, snapshots))
        assert len(snapshots) > enough
        assert any(holder.key_id or holder.app for _, each in snapshots for holder in each[0])

        middle = snapshots[5:-5]
        period = {"time": middle[0][0], "end_time": middle[-1][0] + timedelta(microseconds=1)}
        for number, question in enumerate(QUESTIONS):
            for instant, answers in snapshots:
                assert holders(client, question, time=instant) == answers[number]
            rows = holders(client, question, **period, page_size=3)
            assert rows == holders(client, question, **period)
            for instant, answers in middle:
                assert list(during(rows, instant)) == answers[number]
