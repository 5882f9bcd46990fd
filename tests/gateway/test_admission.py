"""Who gets into a real gateway process: by the provider's word, and by SCIM's."""

from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from rolegate.embedded import AsyncEngine
from rolegate.gateway.keys import Keys
from rolegate.gateway.vault import Vault
from tests.gateway.provider import CLIENT_SECRET, IdentityProvider
from tests.gateway.support import ROLES, Gateway
from tests.mcp.oauth.support import App, error, query, submit, values, words
from tests.support.oauth import CALLBACK
from tests.support.rpc import call
from tests.support.templates import migrated

pytestmark = pytest.mark.anyio

KEY = "the-secret-key-of-a-gateway-in-a-test"
HELLO = {
    "protocolVersion": "2025-11-25",
    "capabilities": {},
    "clientInfo": {"name": "t", "version": "1"},
}


@pytest.fixture(scope="module")
def provider():
    with IdentityProvider() as running:
        yield running


def with_sign_in(home, provider, sign_in, **settings):
    return Gateway(
        home,
        variables={"SECRET": CLIENT_SECRET, "KEY": KEY},
        secret_key={"env": "KEY"},
        sign_in=provider.settings(client_secret={"env": "SECRET"}, **sign_in),
        servers={},
        **settings,
    )


async def new_app(http):
    registered = await http.post("/register", json={"redirect_uris": [CALLBACK]})
    return App(SimpleNamespace(http=http), registered.json())


async def entry(http, token, path="/mcp"):
    """Returns "admitted", the code of the refusal, or the HTTP status."""
    hello = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": HELLO}
    headers = {"Authorization": f"Bearer {token}", "Accept": "application/json, text/event-stream"}
    answer = await http.post(path, json=hello, headers=headers)
    if "not_provisioned" in answer.text:
        return "not_provisioned"
    return "admitted" if "serverInfo" in answer.text else answer.status_code


def scim_headers(gateway):
    with gateway.engine() as engine:
        secret = engine.create_scim_token("acme", user_id="userName").secret
    return {"Authorization": f"Bearer {secret}"}


async def provision(http, headers, user):
    made = await http.post("/w/acme/scim/v2/Users", json={"userName": user}, headers=headers)
    return f"/w/acme/scim/v2/Users/{made.raise_for_status().json()['id']}"


async def connect(browser, app, resource):
    choice = {"decision": "allow", "workspace": "acme", "access": "all"}
    code = query(await submit(browser, await app.consent_url(resource=resource), **choice))["code"]
    return (await app.exchange(code, resource=resource)).json()


async def make_overdue(gateway, user):
    async with AsyncEngine(gateway.policies, database=gateway.settings["database"]) as engine:
        vault = Vault(engine, Keys(KEY))
        (item,) = await vault.list(user)
        value = item.value | {"answer_time": item.value["answer_time"] - 7200}
        await vault.put(user, "", item.name, value, due=datetime.now(UTC))


async def test_every_way_in_needs_scim_and_then_the_provider(tmp_path, provider):
    provider.account("zoe", groups=["sales"])
    sign_in = {"groups_claim": "groups", "audience": "api://mcp"}
    roles = ROLES + "g, group:sales, role:Viewer, acme\n"
    with with_sign_in(tmp_path, provider, sign_in, roles=roles) as gateway:
        async with gateway.http() as browser, gateway.http() as http:
            app, mcp = await new_app(http), f"{gateway.url}/mcp"
            page = await provider.sign_in(browser, await app.consent_url(resource=mcp), "zoe")
            assert values(page, "workspace") == ["acme"]
            tokens = await connect(browser, app, mcp)
            ways = tokens["access_token"], gateway.key("zoe"), provider.jwt("zoe", "api://mcp")
            headers = scim_headers(gateway)
            assert [await entry(http, way) for way in ways] == ["admitted"] * 3

            await provision(http, headers, "mina")
            assert [await entry(http, way) for way in ways] == ["not_provisioned"] * 3
            page = await provider.sign_in(browser, "/account/keys", "zoe")
            assert (page.status_code, "not been given access" in page.text) == (403, True)

            await provision(http, headers, "zoe")
            tokens = await connect(browser, app, mcp)
            assert await entry(http, tokens["access_token"]) == "admitted"
            provider.stop_vouching("zoe")
            await make_overdue(gateway, "zoe")
            assert await entry(http, tokens["access_token"]) == 401
            assert error(await app.refresh(tokens)) == (400, "invalid_grant")
            assert "/sign-in?" in (await browser.get("/")).headers["location"]
    assert "does not vouch" in gateway.log()


async def test_scim_closes_one_tenant_on_every_page(tmp_path, provider, postgres):
    provider.account("mina")
    database = migrated(postgres.new_database())
    with with_sign_in(tmp_path, provider, {}, workspace=None, database=database) as gateway:
        async with gateway.http() as browser, gateway.http() as http:
            await provider.sign_in(browser, "/", "mina")
            app, headers = await new_app(http), scim_headers(gateway)

            async def open_to_her(workspace):
                url = f"{gateway.url}/w/{workspace}/mcp"
                consent = await browser.get(await app.consent_url(resource=url))
                console = await browser.get("/admin/members", params={"workspace": workspace})
                home = await browser.get("/")
                return {bool(values(consent, "workspace")), console.is_success, url in home.text}

            assert await open_to_her("acme") == {True}
            vera = await provision(http, headers, "vera")
            assert (await open_to_her("acme"), await open_to_her("globex")) == ({False}, {True})
            made = await submit(browser, "/account/keys?workspace=acme", name="k", access="all")
            assert "has not given you access" in words(made)

            (await http.delete(vera, headers=headers)).raise_for_status()
            assert await open_to_her("acme") == {False}
            with gateway.engine() as engine:
                call(engine, "DisconnectScim", workspace="acme")
            assert await open_to_her("acme") == {True}
