"""OAuth for each endpoint, and the pages, through real gateway processes with sign-in."""

from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from tests.gateway.provider import CLIENT_SECRET, IdentityProvider
from tests.gateway.support import Gateway, free_port
from tests.mcp.oauth.support import App, error, query, submit, values, words
from tests.mcp.support import refusal, tool_names
from tests.support.oauth import CALLBACK
from tests.support.processes import rolegate
from tests.support.templates import migrated

pytestmark = pytest.mark.anyio

METADATA = "/.well-known/oauth-protected-resource"


@pytest.fixture(scope="module")
def provider():
    with IdentityProvider() as running:
        for user in ("mina", "vera"):
            running.account(user)
        yield running


def with_sign_in(home, provider, **settings):
    variables = {"SECRET": CLIENT_SECRET, "KEY": "the-same-secret-for-every-replica-of-a-test"}
    sign_in = provider.settings(client_secret={"env": "SECRET"})
    return Gateway(home, variables=variables, sign_in=sign_in, **settings)


@pytest.fixture(scope="module")
def tenants(tmp_path_factory, provider):
    with with_sign_in(tmp_path_factory.mktemp("tenants"), provider, workspace=None) as gateway:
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

    async def tools(self, tokens, path):
        async with self.gateway.connect(tokens["access_token"], path) as client:
            return {*await tool_names(client)} - {"whoAmI"}


@asynccontextmanager
async def signed_in(gateway, provider, user="mina"):
    async with gateway.http() as browser, gateway.http() as http:
        assert (await provider.sign_in(browser, "/", user)).status_code == 200
        registered = await http.post("/register", json={"redirect_uris": [CALLBACK]})
        yield Person(gateway, browser, App(SimpleNamespace(http=http), registered.json()))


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
    tenants.reload(colour="blue")
    page = words(await mina.browser.get("/admin/servers?workspace=acme"))
    tenants.reload(colour=None)
    assert "is not in force" in page
    assert "colour" not in page
    async with signed_in(tenants, provider, "vera") as vera:
        for workspace in ("acme", "globex"):
            refused = await vera.browser.get("/admin/servers", params={"workspace": workspace})
            assert (refused.status_code, "crm" in refused.text) == (403, False)


async def test_a_lock_and_sign_in_change_while_it_runs(tmp_path, provider):
    with with_sign_in(tmp_path, provider) as gateway:
        async with signed_in(gateway, provider) as mina:
            tokens, page = await mina.connect("/mcp"), "/admin/servers?workspace=acme"
            assert words(await mina.browser.get(page)).count("Not locked") == 2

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
            gateway.reload(colour=None, sign_in=None)
            assert not await mina.may_enter(tokens, "/mcp")
            assert (await mina.browser.get(page)).status_code == 404
            gateway.reload(sign_in=sign_in | {"audience": "api", "jwt_scopes": "ignore"})
            assert await mina.may_enter(tokens, "/mcp")
            unscoped = {"access_token": provider.jwt("mina", "api")}
            assert "sendEmail" in await mina.tools(unscoped, "/mcp/mail")


async def test_replicas_share_tokens_and_browser_sessions(tmp_path, provider, postgres):
    listen = f"127.0.0.1:{free_port()}"
    shared = {"url": f"http://{listen}", "secret_key": {"env": "KEY"}}
    shared["database"] = migrated(postgres.new_database())
    with (
        with_sign_in(tmp_path / "one", provider, listen=listen, **shared) as one,
        with_sign_in(tmp_path / "other", provider, **shared) as other,
    ):
        async with signed_in(one, provider) as mina:
            tokens = await mina.connect("/mcp", access="read")
            async with other.connect(tokens["access_token"]) as client:
                assert not (await client.call_tool("crm_listContacts", {})).is_error
            apps = f"{other.url}/account/apps"  # cookies go to every port
            assert "Signed in as mina" in words(await mina.browser.get(apps))
            await submit(mina.browser, apps, action="remove", app=mina.app.id)
            assert not await mina.may_enter(tokens, "/mcp")
