"""Changes to many people go in short transactions, and hold up no other workspace.

Here "many" is more than two. No background job runs, so a test decides when holds are placed.
"""

import asyncio
import json
from datetime import UTC, datetime, timedelta

import pytest
import structlog
from google.protobuf.message_factory import GetMessageClass

from rolegate.app import application
from rolegate.app.context import CallContext
from rolegate.app.scim.endpoint import Request
from rolegate.model.errors import Malformed, Outage
from rolegate.store.credentials import holds
from rolegate.store.credentials.store import CredentialStore
from rolegate.store.membership import in_database
from rolegate.store.sql.database import Database
from tests.support import tenants
from tests.support.policies import append
from tests.support.scim import GROUP, PATCH, USER, members, op
from tests.support.services import apply, sql
from tests.support.templates import migrated

pytestmark = pytest.mark.anyio

SERVICES = application.POLICY_SERVICE, application.ADMIN_SERVICE, application.ACCOUNT_SERVICE
DAY = timedelta(days=1)
PEOPLE = [f"p{number}" for number in range(5)]
stored = pytest.mark.parametrize("source", ["sqlite", "postgresql"])
on_sqlite = pytest.mark.parametrize("source", ["sqlite"])
anywhere = pytest.mark.parametrize("source", ["files", "sqlite", "postgresql"])


class Company:
    """A service in which PEOPLE have a key each, and are members only by SCIM's group "admins"."""

    def __init__(self, folder, url):
        self.url, self.app = url, application.Application(folder, url, structlog.get_logger())

    async def fill(self):
        made = await self.call("CreateScimToken", workspace="acme", user_id_attribute="userName")
        self.secret = made.secret
        self.ids = [await self.add_user(name) for name in PEOPLE]
        self.group = "/Groups/" + (await self.scim("POST", "/Groups", self.listing(self.ids)))["id"]
        self.keys = [await self.new_key(name) for name in PEOPLE]

    async def call(self, rpc, **fields):
        method = next(one.methods_by_name[rpc] for one in SERVICES if rpc in one.methods_by_name)
        request = GetMessageClass(method.input_type)(**fields)
        return await self.app.handler(method)(request, CallContext(None, "admin"))

    async def scim(self, method, path, body=None):
        async def read_body(_):
            return json.dumps(body).encode()

        request = Request("acme", "http://x", method, path, "", f"Bearer {self.secret}", read_body)
        return json.loads((await self.app.scim.handle(request)).body or "{}")

    def listing(self, ids):
        return {"schemas": [GROUP], "displayName": "admins", "members": members(*ids)}

    async def patch(self, *operations):
        await self.scim("PATCH", self.group, {"schemas": [PATCH], "Operations": operations})

    async def add_user(self, name):
        return (await self.scim("POST", "/Users", {"schemas": [USER], "userName": name}))["id"]

    async def new_key(self, user, workspace="acme"):
        return (await self.call("CreateApiKey", user=user, workspace=workspace, name="k")).token

    async def works(self, key, workspace="acme"):
        answer = await self.call(
            "CheckInvoke", caller={"token": key}, workspace=workspace, tool="open"
        )
        return answer.refusal.code == "object_required"  # all else is in order

    async def working(self):
        return [await self.works(key) for key in self.keys]

    async def hold_ids(self, workspace="acme"):
        listed = await self.call("ListCredentials", workspace=workspace)
        return [one.hold.id for one in listed.credentials]

    def entries_per_transaction(self, action):
        query = f"SELECT count(*) FROM rolegate_history WHERE action = '{action}' GROUP BY time"
        return sorted(count for (count,) in sql(self.url, query))

    def places(self):
        query = "SELECT user_id FROM rolegate_in_group WHERE source = 'scim'"
        return sorted(user for (user,) in sql(self.url, query))


@pytest.fixture
async def company(source, request, tmp_path, monkeypatch):
    monkeypatch.setattr(holds, "STEP", 2)
    monkeypatch.setattr(holds, "_PAUSE", 0)
    folder, url = tenants.write(tmp_path / "policies"), f"sqlite:///{tmp_path}/rolegate.db"
    if source == "postgresql":
        url = request.getfixturevalue("postgres").new_database()
    append(folder / "roles.csv", "g, group:staff, role:Viewer, acme")
    apply(migrated(url), folder)
    made = Company(folder if source == "files" else None, url)
    try:
        await made.fill()
        yield made
    finally:
        await made.app.finish()
        made.app.close()


def after_planning(monkeypatch, meanwhile):
    """Runs `meanwhile` between the first plan and its commit. Returns a list of all the plans."""
    plans, prepare = [], CredentialStore.prepare

    async def prepare_and_interfere(*arguments):
        plans.append(plan := await prepare(*arguments))
        if len(plans) == 1:
            await meanwhile()
        return plan

    monkeypatch.setattr(CredentialStore, "prepare", prepare_and_interfere)
    return plans


@anywhere
async def test_who_leaves_with_a_large_group_is_held_though_they_come_straight_back(company):
    assert await company.working() == [True] * 5
    await company.patch(op("replace", "displayName", "nobody"))
    assert not company.entries_per_transaction("HoldCredentials")
    await company.patch(op("replace", "displayName", "admins"))
    assert await company.working() == [False] * 5
    assert company.entries_per_transaction("HoldCredentials") == [1, 2, 2]

    (hold,) = set(await company.hold_ids())
    answer = await company.call("RestoreCredentials", workspace="acme", hold_id=hold)
    assert (answer.restored, answer.still_held) == (5, 0)
    assert company.entries_per_transaction("RestoreCredentials") == [1, 2, 2]
    assert await company.working() == [True] * 5


@on_sqlite
async def test_a_key_is_held_if_a_rule_brings_its_owner_back_first(company, monkeypatch):
    monkeypatch.setattr(in_database, "_MOST_NAMED", 2)
    await company.scim("PUT", company.group, company.listing(company.ids[:1]))
    await company.call("SetMember", workspace="acme", user="p1", roles=["Viewer"])
    assert await company.works(await company.new_key("p1"))
    assert await company.working() == [True, False, False, False, False]


@stored
async def test_another_workspace_does_not_wait_for_the_holds(company, monkeypatch):
    paced, begun, go_on = holds.paced, asyncio.Event(), asyncio.Event()

    async def stuck_in_acme(steps):
        async for step in paced(steps):
            if step[0].workspace == "acme":
                begun.set()
                await go_on.wait()
            yield step

    old = await company.new_key("mina", "globex")
    await company.scim("DELETE", company.group)
    monkeypatch.setattr(holds, "paced", stuck_in_acme)
    own = asyncio.create_task(company.new_key("vera"))
    await begun.wait()

    sql(company.url, "DELETE FROM casbin_rule WHERE v0 = 'mina' AND v2 = 'globex'")
    await company.call("SetMember", workspace="globex", user="mina", roles=["Viewer"])
    new = await company.new_key("mina", "globex")
    assert [await company.works(key, "globex") for key in (old, new)] == [False, True]
    assert sorted(map(bool, await company.hold_ids("globex"))) == [False, True]
    assert not own.done()
    go_on.set()
    assert await company.works(await own)
    assert len({*await company.hold_ids()} - {""}) == 1


@on_sqlite
async def test_a_review_that_is_interrupted_ends_with_one_hold(company, monkeypatch):
    async def only_one(steps):
        yield steps[0]
        raise Outage("the replica has stopped")

    await company.call("RemoveMember", workspace="acme", user="group:admins")
    with monkeypatch.context() as patched, pytest.raises(Outage):
        patched.setattr(holds, "paced", only_one)
        await company.new_key("vera")
    assert 0 < sum(company.entries_per_transaction("HoldCredentials")) < 5
    await company.call("SetMember", workspace="acme", user="group:admins", roles=["Admin"])
    assert await company.working() == [False] * 5
    (hold,) = set(await company.hold_ids())
    assert hold


@on_sqlite
async def test_someone_who_joins_while_a_deletion_is_planned_goes_too(company, monkeypatch):
    late = members(await company.add_user("late"))
    plans = after_planning(monkeypatch, lambda: company.patch(op("add", "members", late)))
    await company.scim("DELETE", company.group)
    assert (company.places(), len(plans)) == ([], 2)


@on_sqlite
async def test_someone_who_is_deleted_while_a_change_is_planned_gets_no_place(company, monkeypatch):
    late = [await company.add_user(name) for name in "abc"]
    after_planning(monkeypatch, lambda: company.scim("DELETE", f"/Users/{late[0]}"))
    with pytest.raises(Malformed, match="no user of this workspace"):
        await company.patch(op("add", "members", members(*late)))
    assert company.places() == PEOPLE


@pytest.mark.parametrize("source", ["files", "sqlite"])
async def test_a_sign_in_and_a_new_key_count_without_outdating_a_plan(company, monkeypatch):
    async def meanwhile():
        end = datetime.now(UTC) + timedelta(hours=1)
        sign_in = {"workspace": "acme", "user": "p4", "groups": ["staff"], "expire_time": end}
        await company.call("RecordSignIn", **sign_in)
        company.keys[3] = await company.new_key("p3")

    await company.call("RevokeUser", user="p3")
    plans = after_planning(monkeypatch, meanwhile)
    answer = await company.scim("PUT", company.group, company.listing(company.ids[:2]))
    assert (company.places(), len(answer["members"]), len(plans)) == (PEOPLE[:2], 2, 1)
    await company.patch(op("add", "members", members(*company.ids[2:4])))
    assert await company.working() == [True, True, False, False, True]


@anywhere
async def test_a_large_workspace_is_disconnected_in_steps_with_one_hold(company):
    gone = await company.call("DisconnectScim", workspace="acme")
    assert (gone.token_count, gone.user_count, gone.membership_count) == (1, 5, 5)
    assert not (await company.call("DisconnectScim", workspace="acme")).ListFields()
    assert not sql(company.url, "SELECT 1 FROM rolegate_person WHERE by_scim")
    assert max(company.entries_per_transaction("DisconnectScim")) == 2
    (hold,) = set(await company.hold_ids())
    assert hold


def stored_ends(company):
    return sql(company.url, "SELECT user_id, CAST(time AS text) FROM rolegate_membership_end")


async def give_until(company, user, end):
    timed = [{"role": "Viewer", "expire_time": end}]
    await company.call("SetMember", workspace="acme", user=user, timed_roles=timed)


@stored
async def test_a_role_that_is_given_an_end_later_puts_keys_on_hold_when_it_ends(company):
    key, end = await company.new_key("vera"), datetime.now(UTC) + timedelta(seconds=2)
    await give_until(company, "vera", end)
    await company.hold_ids()
    assert [user for user, _ in stored_ends(company)] == ["vera"]
    await asyncio.sleep((end - datetime.now(UTC)).total_seconds())
    assert sum(map(bool, await company.hold_ids())) == 1
    assert stored_ends(company) == []
    await company.call(
        "RecordSignIn", workspace="acme", user="vera", groups=["staff"], expire_time=end + DAY
    )
    assert not await company.works(key)


@stored
async def test_a_slow_review_does_not_replace_the_end_that_a_later_one_stored(company):
    await company.new_key("vera")
    reviews = []
    with Database(company.url) as database:
        for year in (2900, 2800):
            await give_until(company, "vera", datetime(year, 6, 1, tzinfo=UTC))
            with database.reading() as connection:
                reviews.append(in_database._review(connection, ["acme"]))
        with database.writing() as connection:
            for review in reversed(reviews):
                review.record(connection, *review.steps)
            reviews[1].finish(connection)
    assert [time[:4] for _, time in stored_ends(company)] == ["2800"]


@on_sqlite
async def test_a_row_id_that_passes_to_another_workspace_puts_nobody_on_hold(company):
    await company.call("SetMember", workspace="globex", user="gus", roles=["Viewer"])
    key = await company.new_key("gus", "globex")
    await company.call("SetMember", workspace="acme", user="p0", roles=["Viewer"])
    await company.hold_ids()
    await company.call("RemoveMember", workspace="acme", user="p0")
    await company.call("SetMember", workspace="globex", user="gus", roles=["Viewer", "Member"])
    await company.call("SetMember", workspace="globex", user="gus", roles=["Member"])
    await company.app._tracker._within("globex")
    await company.call("AddGroupMember", workspace="globex", user="gus", group="idle")
    await company.hold_ids()
    assert await company.works(key, "globex")


@on_sqlite
async def test_two_disconnections_at_once_record_each_removal_once(company, monkeypatch):
    after_planning(monkeypatch, lambda: company.call("DisconnectScim", workspace="acme"))
    await company.call("DisconnectScim", workspace="acme")
    entries = (await company.call("ListHistory", workspace="acme", user="p0")).entries
    removed = [line for one in entries if one.action == "DisconnectScim" for line in one.removed]
    assert len(removed) == len(set(removed)) > 0
