"""The ways in which a host application can set the authorization server up."""

import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from tests.mcp.manual import ADDRESS, block
from tests.mcp.oauth.support import ACCOUNT_TOKEN, ALLOW, APPS, Host, caller, query, values, words
from tests.mcp.support import refusal
from tests.support.oauth import RESOURCE
from tests.support.rpc import verdict

pytestmark = pytest.mark.anyio


async def test_each_step_may_reach_another_replica(host, account_service):
    async with account_service.async_client(ACCOUNT_TOKEN) as client:
        app, replica = await host.app(), Host(client)
        app.host = replica
        url, here, there = await app.consent_url(), host.browser(), replica.browser()
        token = values(await here.get(url), "csrf_token")[0]
        there.cookies = here.cookies
        code = query(await there.post(url, data=ALLOW | {"csrf_token": token}))["code"]
    app.host = host
    assert verdict(account_service.rpc, caller((await app.exchange(code)).json())) == "allowed"


async def test_issuer_with_a_path_leaves_the_hosts_own_routes_free(account_client, account_service):
    async def signed_in(request):
        return request.cookies.get("user")

    issuer = "https://id.example/oauth"
    host = Host(account_client, issuer=f"{issuer}/", signed_in=signed_in)
    own = "https://mail.example/.well-known/oauth-protected-resource/mcp"
    assert (await host.http.get(own)).json()["authorization_servers"] == [issuer]
    found = await host.http.get("https://id.example/.well-known/oauth-authorization-server/oauth")
    assert (found.json()["issuer"], found.json()["token_endpoint"]) == (issuer, f"{issuer}/token")
    assert (await host.http.post("https://id.example/register")).status_code == 404
    assert verdict(account_service.rpc, caller(await (await host.app()).connect())) == "allowed"


@pytest.mark.parametrize("sdk", ["mcp", "fastmcp"])
async def test_documented_server_holds_an_app_to_its_consent(
    sdk, host, account_service, monkeypatch
):
    monkeypatch.setenv("ROLEGATE_ACCOUNT_TOKEN", ACCOUNT_TOKEN)
    code, module = block("guides/consent.md", "AuthorizationServer("), {}
    code += block("guides/consent.md", "FastMCP(") if sdk == "fastmcp" else ""
    code = code.replace("request.session", "request.cookies")
    exec(code.replace(ADDRESS, account_service.address), module)
    module["server"].tool(name="saveContact")(lambda: "saved")
    host.asgi = app = module["app"]
    host.http = http = host.browser(None)
    async with module["client"], app.router.lifespan_context(app):
        resource = (await http.get("/.well-known/oauth-protected-resource/mcp")).json()
        issuer = (await http.get("/.well-known/oauth-authorization-server")).json()["issuer"]
        assert resource["authorization_servers"] == [issuer]
        tokens = await (await host.app()).connect(access="read")
        http.headers["Authorization"] = f"Bearer {tokens['access_token']}"
        async with Client(streamable_http_client(RESOURCE, http_client=http)) as client:
            assert refusal(await client.call_tool("saveContact"))["code"] == "missing_scope"


async def test_templates_can_be_replaced_or_extended_and_still_escape(account_client, tmp_path):
    (tmp_path / "style.css").write_text("body { color: teal }")
    (tmp_path / "consent.html").write_text(
        '{% extends "rolegate/consent.html" %}{% block footer %}Acme asks: {{ name }}{% endblock %}'
    )
    host = Host(account_client, templates=tmp_path)
    page = await host.browser().get(await (await host.app(client_name="<i>")).consent_url())
    assert "Acme asks: &lt;i&gt;" in page.text
    assert "Read only" in words(page)
    assert "color: teal" in (await host.browser().get(APPS)).text


async def test_signed_in_must_give_a_user_id(account_client):
    with pytest.raises(TypeError, match="`signed_in` must give a string"):
        await Host(account_client, signed_in=lambda request: True).http.get(APPS)


@pytest.mark.parametrize(
    "setting",
    [
        {"resource": "http://mail.example/mcp"},
        {"resource": "/mcp"},
        {"resource": "https://mail.example/mcp?workspace=acme"},
        {"issuer": "http://id.example"},
        {"issuer": ""},
        {"templates": "no-such-folder"},
    ],
)
async def test_unsafe_or_mistaken_setting_is_named_at_once(account_client, setting):
    with pytest.raises(ValueError, match=f"`{next(iter(setting))}` must be"):
        Host(account_client, **setting)
