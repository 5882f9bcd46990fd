"""Who gets into real gateway processes with sign-in, at each endpoint and on the pages."""

import asyncio
import re
from contextlib import AsyncExitStack, asynccontextmanager
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from rolegate.embedded import AsyncEngine
from rolegate.gateway.keys import Keys
from rolegate.gateway.vault import Vault
from tests.gateway.oauth_upstream import consent, oauth_upstream
from tests.gateway.provider import SECRET_KEY
from tests.gateway.support import CATALOG, ROLES, free_port
from tests.mcp.oauth.support import App, error, query, submit, values, words
from tests.mcp.support import refusal, tool_names
from tests.support.oauth import CALLBACK
from tests.support.policies import edit
from tests.support.processes import rolegate
from tests.support.rpc import call
from tests.support.templates import migrated

pytestmark = pytest.mark.anyio

METADATA = "/.well-known/oauth-protected-resource"
VERSION = "io.modelcontextprotocol/protocolVersion"


@pytest.fixture(scope="module")
def tenants(tmp_path_factory, running_provider):
    with running_provider.gateway(tmp_path_factory.mktemp("tenants"), workspace=None) as gateway:
        yield gateway


class Person:
    """A signed-in browser, and an app that they connect."""

    def __init__(self, gateway, browser, app):
        self.gateway, self.browser, self.app = gateway, browser, app

    async def consent_url(self, path):
        return await self.app.consent_url(resource=self.gateway.url + path)

    async def connect(self, path, workspace="acme", access="all", **fields):
        choice = {"decision": "allow", "workspace": workspace, "access": access} | fields
        code = query(await submit(self.browser, await self.consent_url(path), **choice))["code"]
        tokens = await self.app.exchange(code, resource=self.gateway.url + path)
        return tokens.raise_for_status().json()

    async def may_enter(self, tokens, path):
        headers = {"Authorization": f"Bearer {tokens['access_token']}"}
        return (await self.app.host.http.get(path, headers=headers)).status_code != 401

    async def entry(self, token, path="/mcp", tool="crm_listContacts"):
        """Calls a tool, and returns "admitted", "not_provisioned" or the HTTP status."""
        meta = {VERSION: "2026-07-28", "io.modelcontextprotocol/clientCapabilities": {}}
        params = {"name": tool, "_meta": meta}
        headers = {
            "Authorization": f"Bearer {token}",
            "Mcp-Protocol-Version": meta[VERSION],
            "Mcp-Method": "tools/call",
            "Mcp-Name": params["name"],
        }
        body = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
        answer = await self.app.host.http.post(path, json=body, headers=headers)
        if "not_provisioned" in answer.text:
            return "not_provisioned"
        ran = answer.is_success and not answer.json()["result"].get("isError")
        return "admitted" if ran else answer.status_code

    async def tools(self, tokens, path):
        async with self.gateway.connect(tokens["access_token"], path) as client:
            return {*await tool_names(client)} - {"whoAmI"}


@asynccontextmanager
async def signed_in(gateway, provider, user="mina"):
    async with gateway.http() as browser, gateway.http() as http:
        assert (await provider.sign_in(browser, "/", user)).status_code == 200
        registered = await http.post("/register", json={"redirect_uris": [CALLBACK]})
        yield Person(gateway, browser, App(SimpleNamespace(http=http), registered.json()))


def scim_headers(gateway):
    with gateway.engine() as engine:
        secret = engine.create_scim_token("acme", user_id="userName").secret
    return {"Authorization": f"Bearer {secret}"}


async def provision(gateway, headers, user):
    """Returns the URL of the new SCIM user."""
    async with gateway.http(headers=headers) as http:
        made = await http.post("/w/acme/scim/v2/Users", json={"userName": user})
    return f"/w/acme/scim/v2/Users/{made.raise_for_status().json()['id']}"


@pytest.fixture
async def mina(tenants, provider):
    async with signed_in(tenants, provider) as person:
        yield person


async def test_discovery_is_the_same_for_a_workspace_that_does_not_exist(tenants, mina):
    http = mina.app.host.http
    for path in ("/w/acme/mcp", "/w/acme/mcp/crm", "/w/nowhere/mcp", "/w/a%2Fb/mcp"):
        challenged = await http.post(path)
        assert challenged.status_code == 401
        url = tenants.url + METADATA + path
        assert challenged.headers["www-authenticate"] == f'Bearer resource_metadata="{url}"'
        found = (await http.get(url)).json()
        assert (found["resource"], found["authorization_servers"]) == (
            tenants.url + path,
            [tenants.url],
        )
        assert "/consent?" in await mina.consent_url(path)
    for path in ("/mcp", "/w/acme/mcp/unknown", "/w/%2A/mcp", ""):
        assert (await http.get(METADATA + path)).status_code == 404
        assert (await mina.app.authorize(resource=tenants.url + path)).status_code == 400


async def test_consent_offers_one_workspace_and_one_endpoints_permissions(mina):
    url = await mina.consent_url("/w/globex/mcp/mail")
    page = await mina.browser.get(url)
    assert values(page, "workspace") == ["globex"]
    assert values(page, "permission") == ["mail:read", "mail:send"]
    for forged in ({"workspace": "acme"}, {"access": "some", "permission": "crm:read"}):
        choice = {"decision": "allow", "workspace": "globex", "access": "all"} | forged
        assert (await submit(mina.browser, url, **choice)).status_code == 400
    stranger = await mina.browser.get(await mina.consent_url("/w/nowhere/mcp"))
    assert "You have no role in nowhere" in words(stranger)


async def test_a_token_works_at_its_endpoint_and_below_it_only(mina):
    paths = "/w/acme/mcp", "/w/acme/mcp/crm", "/w/acme/mcp/mail", "/w/globex/mcp"
    whole, crm = await mina.connect(paths[0]), await mina.connect(paths[1])
    assert [await mina.may_enter(whole, path) for path in paths] == [True, True, True, False]
    assert [await mina.may_enter(crm, path) for path in paths] == [False, True, False, False]
    assert await mina.tools(whole, paths[1]) == {"listContacts"}
    widened = await mina.app.refresh(crm, resource=mina.gateway.url + paths[0])
    assert error(widened) == (400, "invalid_grant")
    unnamed = (await mina.app.refresh(crm)).raise_for_status().json()
    assert [await mina.may_enter(unnamed, path) for path in paths] == [False, True, False, False]


async def test_each_endpoint_keeps_its_own_approval(mina):
    acme, globex = "/w/acme/mcp", "/w/globex/mcp"
    reads = {"crm_listContacts", "mail_listContacts"}
    first = await mina.connect(acme, access="read")
    second = await mina.connect(globex, "globex")
    third = await mina.connect(f"{acme}/mail", access="some", permission="mail:send")
    assert await mina.tools(first, acme) == reads
    assert await mina.tools(second, globex) == reads | {"mail_sendEmail"}
    assert await mina.tools(third, f"{acme}/mail") == {"sendEmail"}

    less = await mina.connect(globex, "globex", "read")
    assert await mina.tools(less, globex) == reads
    assert not await mina.may_enter(second, globex)
    assert await mina.tools((await mina.app.refresh(first)).json(), acme) == reads
    assert await mina.tools(third, f"{acme}/mail") == {"sendEmail"}


async def test_the_pages_lead_to_each_other(tenants, mina):
    home = words(await mina.browser.get("/"))
    assert f"{tenants.url}/w/acme/mcp" in home
    assert f"{tenants.url}/w/globex/mcp/crm" in home
    apps = await mina.browser.get("/account", follow_redirects=True)
    assert f'href="{tenants.url}/account/keys"' in apps.text
    keys = await mina.browser.get("/account/keys")
    assert f'href="{tenants.url}/account/apps"' in keys.text
    assert f"{tenants.url}/sign-in/callback" in tenants.log()


async def test_only_admins_see_servers_and_tenants_see_no_settings(tenants, provider, mina):
    tokens, crm = await mina.connect("/w/globex/mcp", "globex"), tenants.backends["crm"]
    for title in ("As first seen", "Changed"):
        tool = {"name": "merger", "title": title, "inputSchema": {"type": "object"}}
        crm.script({"tools/list": {"tools": [tool]}})
        await mina.tools(tokens, "/w/globex/mcp/crm")
    tenants.reload(colour="blue")
    page = words(await mina.browser.get("/admin/servers?workspace=acme"))
    crm.script({})
    tenants.reload(colour=None)
    assert "is not in force" in page and "1 changed" in page
    assert "colour" not in page and "merger" not in page
    async with signed_in(tenants, provider, "vera") as vera:
        for workspace in ("acme", "globex"):
            refused = await vera.browser.get("/admin/servers", params={"workspace": workspace})
            assert (refused.status_code, "crm" in refused.text) == (403, False)


async def test_a_lock_and_sign_in_change_while_it_runs(tmp_path, provider):
    with provider.gateway(tmp_path) as gateway:
        async with signed_in(gateway, provider) as mina:
            tokens, page = await mina.connect("/mcp"), "/admin/servers?workspace=acme"
            assert words(await mina.browser.get(page)).count("Not reviewed") == 2

            locked = rolegate("gateway", "lock", gateway.file, "--yes", **gateway.variables)
            assert locked.returncode == 0, locked.stderr
            changed = {
                "name": "listContacts",
                "description": "New",
                "inputSchema": {"type": "object"},
            }
            gateway.backends["crm"].script({"tools/list": {"tools": [changed]}})
            servers = gateway.settings["servers"]
            servers["crm"]["env"] = {"RESTART": "1"}
            gateway.reload(servers=servers | {"gone": {"command": ["/no/such/program"]}})
            async with gateway.connect(tokens["access_token"]) as client:
                await client.list_tools()
                refused = await client.call_tool("crm_listContacts", {})
            assert refusal(refused)["code"] == "tool_changed"
            gateway.reload(colour="blue")
            shown = words(await mina.browser.get(page))
            for expected in ("Hidden and refused: listContacts", "Down It cannot", '"colour"'):
                assert expected in shown

            sign_in = gateway.settings["sign_in"]
            assert await mina.entry(tokens["access_token"], tool="mail_listContacts") == "admitted"
            gateway.reload(colour=None, sign_in=None)
            assert await mina.entry(tokens["access_token"], tool="mail_listContacts") == 401
            assert (await mina.browser.get(page)).status_code == 404
            gateway.reload(sign_in=sign_in | {"audience": "api", "jwt_scopes": "ignore"})
            assert await mina.may_enter(tokens, "/mcp")
            unscoped = {"access_token": provider.jwt("mina", "api")}
            assert "sendEmail" in await mina.tools(unscoped, "/mcp/mail")


async def test_a_gateway_for_one_workspace_opens_no_other(tmp_path, provider):
    with provider.gateway(tmp_path, servers={}) as gateway:
        gateway.key("mina", "globex")
        async with signed_in(gateway, provider) as mina:
            for path in ("/", "/admin", "/account/keys"):
                assert "globex" not in (await mina.browser.get(path, follow_redirects=True)).text
            for path in ("/admin/members", "/admin/servers", "/account/keys"):
                pages = [
                    await mina.browser.get(f"{path}?workspace={w}") for w in ("acme", "globex")
                ]
                assert [page.status_code for page in pages] == [200, 403]
            token = values(await mina.browser.get("/sign-out"), "csrf_token")[0]
            form = {"csrf_token": token, "name": "k", "access": "all"}
            made = await mina.browser.post("/account/keys?workspace=globex", data=form)
            assert (made.status_code, "rgk_" in made.text) == (403, False)


async def make_overdue(gateway, user):
    async with AsyncEngine(gateway.policies, database=gateway.settings["database"]) as engine:
        vault = Vault(engine, Keys(SECRET_KEY), gateway.settings["url"])
        (item,) = await vault.list(user)
        value = item.value | {"answer_time": item.value["answer_time"] - 7200}
        await vault.put(user, "", item.name, value, due=datetime.now(UTC))


async def test_every_way_into_a_replica_needs_scim_and_the_provider(tmp_path, provider, postgres):
    listen = f"127.0.0.1:{free_port()}"
    shared = {
        "url": f"http://{listen}",
        "database": migrated(postgres.new_database()),
        "roles": ROLES + "g, group:admins, role:Viewer, acme\n",
        "sign_in": {"groups_claim": "groups", "audience": "api://mcp"},
    }
    with (
        provider.gateway(tmp_path / "one", listen=listen, servers={}, **shared) as one,
        provider.gateway(tmp_path / "other", **shared) as other,
    ):
        async with signed_in(one, provider, "zoe") as zoe:
            mcp, apps = f"{other.url}/mcp", f"{other.url}/account/apps"  # cookies go to every port
            assert "Signed in as zoe" in words(await zoe.browser.get(apps))
            app, jwt = await zoe.connect("/mcp"), provider.jwt("zoe", "api://mcp", "crm:read")
            ways, headers = (app["access_token"], one.key("zoe"), jwt), scim_headers(one)
            assert [await zoe.entry(way, mcp) for way in ways] == ["admitted"] * 3

            await provision(one, headers, "mina")
            assert [await zoe.entry(way, mcp) for way in ways] == ["not_provisioned"] * 3
            page = await provider.sign_in(zoe.browser, "/account/keys", "zoe")
            assert (page.status_code, "not been given access" in page.text) == (403, True)

            await provision(one, headers, "zoe")
            tokens = await zoe.connect("/mcp")
            assert await zoe.entry(tokens["access_token"], mcp) == "admitted"
            provider.stop_vouching("zoe")
            await make_overdue(one, "zoe")
            assert "/sign-in?" in (await zoe.browser.get("/")).headers["location"]
            assert await zoe.entry(tokens["access_token"], mcp) == 401
            assert error(await zoe.app.refresh(tokens)) == (400, "invalid_grant")
    assert "does not vouch" in one.log() + other.log()


async def test_scim_closes_one_tenant_to_calls_and_on_every_page(tenants, mina):
    browser, headers, key = mina.browser, scim_headers(tenants), tenants.key()

    async def open_to_her(workspace):
        path = f"/w/{workspace}/mcp"
        offered = values(await browser.get(await mina.consent_url(path)), "workspace")
        console = await browser.get("/admin/members", params={"workspace": workspace})
        return {bool(offered), console.is_success, path in (await browser.get("/")).text}

    try:
        assert await open_to_her("acme") == {True}
        assert await mina.entry(key, "/w/acme/mcp") == "admitted"
        vera = await provision(tenants, headers, "vera")
        assert await mina.entry(key, "/w/acme/mcp") == "not_provisioned"
        assert (await open_to_her("acme"), await open_to_her("globex")) == ({False}, {True})
        made = await submit(browser, "/account/keys?workspace=acme", name="k", access="all")
        assert "has not given you access" in words(made)
        (await mina.app.host.http.delete(vera, headers=headers)).raise_for_status()
        assert await open_to_her("acme") == {False}
        with tenants.engine() as engine:
            call(engine, "DisconnectScim", workspace="acme")
        assert await open_to_her("acme") == {True}
        assert await mina.entry(key, "/w/acme/mcp") == "admitted"
        scim_headers(tenants)  # with a token, the user whom SCIM has deleted counts again
        assert await mina.entry(key, "/w/acme/mcp") == "not_provisioned"
    finally:
        with tenants.engine() as engine:
            call(engine, "DisconnectScim", workspace="acme")
            engine.resume_person("vera", "acme")


async def test_accounts_from_the_refusal_to_leaving(tmp_path, provider):
    async def whose(key, revision="2026-07-28"):
        async with gateway.connect(key, revision=revision) as client:
            return (await client.call_tool("git_whoseAccount", {})).content[0].text

    async def press(browser, action):
        form = dict(re.findall(r'type="hidden" name="(\w+)" value="(\w+)"', page.text))
        sent = await browser.post("/account/servers", data=form | {"action": action})
        return sent.headers["location"]

    async with oauth_upstream() as upstream, AsyncExitStack() as stack:
        catalog = CATALOG + '"git/whoseAccount" = { requires = ["crm:read"] }\n'
        servers = {"git": {"url": upstream.url, "auth": "oauth"}}
        gateway = provider.gateway(tmp_path, catalog=catalog, servers=servers).start()
        stack.push_async_callback(asyncio.to_thread, gateway.stop)  # it ends upstream sessions
        keys = {user: gateway.key(user) for user in ("mina", "vera")}
        for user, key in keys.items():
            browser, refused = await stack.enter_async_context(gateway.http()), await whose(key)
            assert refused.startswith("Refused (account_not_connected)")
            page = await provider.sign_in(browser, re.search(r"http://\S+", refused)[0], user)
            callback = await consent(browser, await press(browser, "connect"), f"octo{user}")
            assert "is connected" in (await browser.get(callback, follow_redirects=True)).text
        assert await whose(keys["mina"]) == "octomina"
        assert await whose(keys["vera"], "2025-11-25") == "octovera"
        upstream.access_tokens.clear()
        assert (await whose(keys["vera"]), upstream.refreshes) == ("octovera", 1)

        await press(browser, "disconnect")
        assert "account_not_connected" in await whose(keys["vera"])
        member, other = "g, mina, role:Admin, acme", "g, someone, role:Admin, acme"
        edit(gateway.policies / "roles.csv", member, other)
        refused = await browser.get("/mcp", headers={"Authorization": f"Bearer {keys['mina']}"})
        assert refused.status_code == 401
        edit(gateway.policies / "roles.csv", other, member)
        assert "account_not_connected" in await whose(gateway.key("mina"))
    assert not re.search("(access|refresh)-[0-9a-f]{9}|Traceback", gateway.log())
