"""The vault: what it keeps, who can read it, and when it forgets."""

import asyncio
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest

from rolegate.gateway import vault as vault_module
from rolegate.gateway.keys import Keys
from rolegate.gateway.vault import Vault, WrongKey
from rolegate.model import limits
from tests.support import tenants
from tests.support.authzen import HTTP
from tests.support.policies import append, edit
from tests.support.rpc import call, fails
from tests.support.scim import Provider
from tests.support.services import sql

pytestmark = [pytest.mark.anyio, pytest.mark.policy(tenants)]

KEYS, SECRET = Keys("one"), {"token": "hunter2"}
ZOE = "zoe", "acme", "crm"


@pytest.fixture
def transport():
    return "embedded"


@pytest.fixture
def service(on_any):
    return on_any


@pytest.fixture
async def client(service):
    async with service.async_client() as client:
        yield client


@pytest.fixture
def vault(client):
    return Vault(client, KEYS)


def from_now(**span):
    return datetime.now(UTC) + timedelta(**span)


async def set_line(service, client, subject, *, present, workspace="acme"):
    """Adds or deletes a role's line behind the service's back, in its files or its database."""
    cells = "g", subject, "role:Viewer", workspace
    if service.url:
        columns = "(ptype, v0, v1, v2)"
        insert = f"INSERT INTO casbin_rule {columns} VALUES {cells}"
        sql(
            service.url, insert if present else f"DELETE FROM casbin_rule WHERE {columns} = {cells}"
        )
        return
    roles, line = service.policies / "roles.csv", ", ".join(cells)
    if present:
        roles.write_text(f"{line}\n{roles.read_text()}")
    else:
        edit(roles, f"{line}\n", "")
    await client.list_workspaces()


async def test_a_value_is_kept_for_its_owner_gateway_and_key_alone(service, client, vault):
    first = await vault.put("mina", "acme", "crm", SECRET, version=0)
    assert await vault.get("mina", "acme", "crm") == first
    assert "hunter2" not in repr(first) + str(
        sql(service.database, "SELECT * FROM rolegate_vault_item")
    )
    assert await vault.put("mina", "acme", "crm", {}, version=0) is None
    second = await vault.put("mina", "acme", "crm", {"n": 2}, version=first.version)
    assert await vault.put("mina", "acme", "crm", {}, version=first.version) is None
    assert await vault.list("mina") == [second]
    assert await Vault(client, KEYS, "another gateway").get("mina", "acme", "crm") is None

    with pytest.raises(WrongKey, match="secret_key"):
        await Vault(client, Keys("two")).get("mina", "acme", "crm")
    assert await vault.get("mina", "acme", "crm") == second
    sql(service.database, "UPDATE rolegate_vault_item SET user_id = 'olga'")
    with pytest.raises(WrongKey):
        await vault.get("olga", "acme", "crm")
    assert not await vault.delete("olga", "acme", "crm", version=first.version)
    assert [await vault.delete("olga", "acme", "crm") for _ in range(2)] == [True, False]
    assert await vault.put("olga", "acme", "crm", {}, version=second.version) is None


async def test_due_items_come_oldest_first(client, vault):
    for user, hours in (("a", -1), ("b", -3), ("c", 1), ("d", -2)):
        await vault.put(user, "", "sign-in", SECRET, due=from_now(hours=hours))
    await vault.put("e", "", "other", SECRET, due=from_now(hours=-9))
    await Vault(client, Keys("two")).put("f", "", "sign-in", SECRET, due=from_now(hours=-9))
    assert [item.user for item in await vault.due("sign-in", 2)] == ["b", "d"]
    assert [item.user for item in await vault.due("sign-in", 9)] == ["b", "d", "a"]


async def test_one_holder_at_a_time_among_replicas(client, vault, monkeypatch):
    monkeypatch.setattr(vault_module, "_LEASE_POLL", 0.01)
    await vault.put("", "", "count", {"n": 0})

    async def add(replica):
        async with replica.exclusively("", "", "count") as item:
            await replica.put("", "", "count", {"n": item.value["n"] + 1})

    await asyncio.gather(*map(add, [vault, Vault(client, KEYS), Vault(client, KEYS)] * 2))
    monkeypatch.setattr(vault_module, "LEASE", timedelta(milliseconds=50))
    async with Vault(client, KEYS).exclusively("", "", "count"):  # as a replica that has hung
        await add(vault)
    assert (await vault.get("", "", "count")).value == {"n": 7}


async def test_limits_and_strangers(vault, monkeypatch):
    with fails("FAILED_PRECONDITION", "not a member"):
        await vault.put(*ZOE, SECRET)
    with fails("INVALID_ARGUMENT", "user is empty"):
        await vault.put("", "acme", "crm", SECRET)
    with fails("INVALID_ARGUMENT", "32,768 bytes"):
        await vault.put("zoe", "", "crm", {"token": "x" * 32768})
    monkeypatch.setattr(limits, "VAULT_USER_BYTES", 80)
    for _ in range(2):
        await vault.put("zoe", "", "one", SECRET)
    with fails("FAILED_PRECONDITION", "limit"):
        await vault.put("zoe", "", "two", SECRET)


async def test_someone_who_leaves_and_returns_finds_nothing_there(service, client, vault):
    for workspace in ("acme", "globex"):
        await set_line(service, client, "zoe", present=True, workspace=workspace)
    for workspace in ("", "acme", "globex"):
        await vault.put("zoe", workspace, "crm", SECRET)
    await set_line(service, client, "zoe", present=False)
    await set_line(service, client, "zoe", present=True)
    assert await vault.get(*ZOE) is None
    assert [item.workspace for item in await vault.list("zoe")] == ["", "globex"]


async def test_losing_the_group_or_the_groups_role_is_leaving(service, client, vault):
    await set_line(service, client, "group:chess", present=True)
    await client.record_sign_in("zoe", "acme", ["chess"], until=from_now(days=1))
    await vault.put(*ZOE, SECRET)
    await client.record_sign_in("zoe", "acme", [], until=from_now(days=1))
    await client.record_sign_in("zoe", "acme", ["chess"], until=from_now(days=1))
    assert await vault.put(*ZOE, SECRET, version=0)
    await set_line(service, client, "group:chess", present=False)
    assert await vault.get(*ZOE) is None


async def test_items_wait_for_the_next_sign_in_when_its_groups_expire(
    service, client, vault, monkeypatch
):
    async def sign_in(user, group, **span):
        answer = await client.record_sign_in(user, "acme", [group], until=from_now(**span))
        return answer.expire_time.ToDatetime(UTC)

    async def owners():
        items = await vault.due("crm", 9)  # it waits for the review of memberships that have ended
        return {item.user for item in items}

    users = "zoe", "yan", "xia"
    for user in users:
        await sign_in(user, "admins", days=1)
        await vault.put(user, "acme", "crm", SECRET, due=from_now(days=-1))
    ends = await asyncio.gather(*(sign_in(user, "admins", seconds=2) for user in users))
    await asyncio.sleep((max(ends) - from_now()).total_seconds() + 0.01)
    assert await owners() == {*users}
    await sign_in("zoe", "admins", days=1)
    await sign_in("yan", "chess", days=1)
    assert await owners() == {"zoe", "xia"}

    query = "SELECT time FROM rolegate_membership_end WHERE user_id = 'xia'"
    assert str(sql(service.database, query)[0].time) > str(from_now(days=29))
    monkeypatch.setattr(limits, "VAULT_LAPSE_DAYS", 0)
    past = "UPDATE rolegate_membership_end SET time = '2020-01-01 00:00:00.000000'"
    sql(service.database, f"{past} WHERE user_id = 'xia'")
    assert await owners() == {"zoe"}


async def test_a_suspension_keeps_items_and_an_erasure_deletes_them(client, vault):
    item = await vault.put("mina", "acme", "crm", SECRET)
    await vault.put("mina", "", "sign-in", SECRET)
    await client.suspend_person("mina", "acme")
    assert await vault.put("mina", "acme", "crm", {"token": "new"}, version=item.version)
    assert len(await vault.list("mina")) == 2
    await client.erase_person("mina")
    assert await vault.list("mina") == []


async def test_a_removed_member_and_a_deleted_workspace_lose_them(on_sql):
    async with on_sql.async_client() as client:
        vault = Vault(client, KEYS)
        for user in ("mina", "olga"):
            await vault.put(user, "acme", "crm", SECRET)
        call(on_sql.client(), "RemoveMember", workspace="acme", user="mina")
        assert sql(on_sql.url, "SELECT user_id FROM rolegate_vault_item") == [("olga",)]
        call(on_sql.client(), "DeleteWorkspace", workspace="acme")
        assert sql(on_sql.url, "SELECT user_id FROM rolegate_vault_item") == []


async def test_scim_deletes_them_although_a_file_still_lists_the_person(serve, policies, tmp_path):
    append(policies / "roles.csv", "g, zoe, role:Viewer, acme")
    server = serve(*HTTP, "--policies", policies, "--database", f"sqlite:///{tmp_path}/r.db")
    token = server.client().create_scim_token("acme", user_id="userName")
    async with server.async_client() as client:
        vault = Vault(client, KEYS)
        item = await vault.put(*ZOE, SECRET)
        with closing(Provider(server, token.secret)) as provider:
            zoe = provider.add_user("zoe")
            assert await vault.get(*ZOE) == item
            provider.send("DELETE", f"/Users/{zoe}", expect=204)
        assert await vault.get(*ZOE) is None
