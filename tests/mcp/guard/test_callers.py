"""Whom the guard takes a request to be from."""

import subprocess
import sys

import httpx2
import pytest
from fastmcp.server.auth import MultiAuth, RemoteAuthProvider
from mcp.server.mcpserver import MCPServer

from rolegate import mcp
from rolegate.client import Caller
from rolegate.mcp import fastmcp
from tests.mcp.office import Badges, Office
from tests.mcp.support import (
    NEW,
    OLD,
    api_key,
    app_token,
    both_revisions,
    connect,
    error_of,
    listening,
    refusal,
    stopped,
    text,
    tool_names,
)
from tests.support.rpc import SUPPORT, call

pytestmark = pytest.mark.anyio

HERE = "https://mail.example/mcp"


@pytest.fixture(params=["mcp", "fastmcp"])
def keyed(request, gate):
    """An office that takes rolegate's own keys and tokens."""
    verifier = {"mcp": mcp, "fastmcp": fastmcp}[request.param].TokenVerifier
    return Office(request.param, gate, verifier=lambda: verifier(gate, resource=HERE), workspace="")


async def status(url, token):
    async with httpx2.AsyncClient() as http:
        headers = {"Authorization": f"Bearer {token}".encode("latin-1")}
        return (await http.post(url, headers=headers, json={})).status_code


@both_revisions
async def test_a_keys_own_limits_count(keyed, office_service, revision):
    reading = api_key(office_service, "mina", "acme", scopes={"permissions": ["contacts:read"]})
    nowhere = api_key(office_service, "mina", "acme", address_allowlist={})
    globex = api_key(office_service, "mina", "globex")
    async with keyed.http() as url:
        async with connect(url, revision, reading.token) as client:
            assert await tool_names(client) == ["whoAmI", "setActiveConnection", "listContacts"]
            assert refusal(await client.call_tool("sendEmail", SUPPORT))["code"] == "missing_scope"
        async with connect(url, revision, nowhere.token) as client:
            refused = await client.call_tool("sendEmail", SUPPORT)
            assert refusal(refused)["code"] == "address_not_granted"
        async with connect(url, revision, globex.token) as client:
            assert text(await client.call_tool("listContacts")) == "mina in globex"
            refused = await client.call_tool("setActiveConnection", {"workspace": "acme"})
            assert refusal(refused)["code"] == "workspace_not_allowed"
    assert keyed.ran == ["listContacts"]


@pytest.mark.parametrize("module", [mcp, fastmcp])
async def test_a_key_keeps_its_limits_beside_another_issuer(module, gate, office_service):
    verifiers = {"own": module.TokenVerifier(gate), "other": Badges()}
    office = Office("fastmcp", gate, verifier=lambda: MultiAuth(verifiers=verifiers), workspace="")
    key = api_key(office_service, "mina", "globex")
    async with office.http() as url:
        async with connect(url, NEW, key.token) as client:
            refused = await client.call_tool("listContacts", {"activeConnection": "acme"})
            assert refusal(refused)["code"] == "workspace_not_allowed"
            assert text(await client.call_tool("listContacts")) == "mina in globex"
        async with connect(url, NEW, "vera") as client:
            assert text(await client.call_tool("listContacts")) == "vera in acme"


async def test_an_outage_is_503_however_the_verifier_is_wrapped_or_served(gate, office_service):
    own = fastmcp.TokenVerifier(gate)
    wrapped = [
        RemoteAuthProvider(own, ["https://mail.example"], "https://mail.example"),
        MultiAuth(verifiers=[own]),
    ]
    apps = [Office("fastmcp", gate, verifier=lambda a=a: a).server.http_app() for a in wrapped]
    official = Office("mcp", gate, verifier=lambda: mcp.TokenVerifier(gate))
    apps.append(official.server.sse_app(sse_path="/mcp"))
    async with stopped(office_service), httpx2.AsyncClient() as http:
        for app in apps:
            async with listening(app) as url:
                answer = await http.get(url, headers={"Authorization": "Bearer rgk_any"})
            assert answer.status_code == 503
            assert answer.json()["error"]["data"]["rolegate/error"]["retryable"]


async def test_an_app_has_its_users_role_in_each_workspace(keyed, office_service):
    token = app_token(office_service, "mina", "globex", "acme", app="two-places", resource=HERE)
    async with keyed.http() as url, connect(url, NEW, token) as client:
        sent = await client.call_tool("sendEmail", SUPPORT | {"activeConnection": "acme"})
    assert text(sent) == "mina in acme"


async def test_bad_revoked_and_misdirected_tokens_are_challenged(keyed, office_service):
    elsewhere = app_token(office_service, "mina", "acme", resource="https://other.example/mcp")
    key = api_key(office_service, "mina", "acme")
    async with keyed.http() as url:
        assert await status(url, key.token) != 401
        call(office_service.client(), "RevokeApiKey", user="mina", id=key.key.id)
        for token in (key.token, elsewhere, "nonsense", "é", "x" * 3000, "x" * 9000):
            assert await status(url, token) == 401


@pytest.mark.parametrize(
    ("workspace", "answer"),
    [
        (lambda token: "acme", "Refused (workspace_not_allowed)"),
        (lambda token: token.claims["tenant"], "mina in globex"),
    ],
)
async def test_a_workspace_function_confines_keys_too(gate, office_service, workspace, answer):
    office = Office("mcp", gate, verifier=lambda: mcp.TokenVerifier(gate), workspace=workspace)
    key = api_key(office_service, "mina", "globex")
    async with office.http() as url, connect(url, NEW, key.token) as client:
        assert text(await client.call_tool("listContacts")).startswith(answer)


async def test_on_stdio_a_key_brings_its_own_workspace(office, office_service):
    key = api_key(office_service, "mina", "globex")
    async with connect(office(user=Caller(token=key.token), workspace="").low, OLD) as client:
        assert text(await client.call_tool("listContacts")) == "mina in globex"


async def test_who_am_i_explains_a_dead_key(office):
    async with connect(office(user=Caller(token="revoked")).low, OLD) as client:
        assert await tool_names(client) == ["whoAmI"]
        me = (await client.call_tool("whoAmI")).structured_content
    assert me["note"].startswith("Refused (invalid_token)")


async def test_http_without_authentication_never_acts_as_the_configured_user(office):
    office = office(verifier=None, user="olga")
    async with office.http() as url, connect(url, NEW) as client:
        failed = await client.call_tool("listContacts")
        assert failed.meta["rolegate/error"]["code"] == "misconfigured"
        await error_of(client.list_tools())
    assert office.ran == []


async def test_stdio_without_a_user_runs_nothing(office):
    office = office(user=None)
    async with connect(office.low, NEW) as client:
        assert (await client.call_tool("listContacts")).is_error
    assert office.ran == []


async def test_a_token_with_no_subject_is_not_taken_for_its_client(office):
    async with office().http() as url, connect(url, NEW, "nobody") as client:
        assert refusal(await client.call_tool("listContacts"))["code"] == "invalid_token"


async def test_another_issuers_app_can_be_held_to_its_approval(office, office_service):
    def identify(token):
        return Caller(token.claims["sub"], app=token.scopes[0])

    app_token(office_service, "mina", "globex", app="approved")
    async with office(identify=identify, narrow_by_scopes=True, workspace="").http() as url:
        async with connect(url, NEW, "mina/approved") as client:
            assert text(await client.call_tool("listContacts")) == "mina in globex"
        async with connect(url + "?workspace=acme", NEW, "mina/unknown") as client:
            assert refusal(await client.call_tool("listContacts"))["code"] == "app_not_approved"


async def test_a_wrong_front_end_token_is_no_refusal_and_not_worth_retrying(office_service):
    async with office_service.async_client(token="wrong") as gate:
        office = Office("mcp", gate)
        async with connect(office.low, NEW) as client:
            failed = await client.call_tool("listContacts")
    assert failed.meta["rolegate/error"] == {"code": "misconfigured", "retryable": False}
    assert office.ran == []


async def test_settings_that_cannot_work_are_errors(gate, office_service):
    for settings, words in (
        ({"pinned": True}, "needs a `workspace`"),
        ({"unsafe_open_methods": ["tools/call"]}, "cannot be opened"),
        ({"identify": Caller, "narrow_by_scopes": False}, "decides on scopes"),
    ):
        with pytest.raises(ValueError, match=words):
            mcp.protect(MCPServer(log_level=None), gate, **settings)
    with pytest.raises(TypeError, match="AsyncClient"):
        mcp.protect(MCPServer(log_level=None), office_service.client())
    with pytest.raises(ValueError, match="protected already"):
        mcp.protect(Office("mcp", gate).server, gate)


def test_the_official_sdk_is_guarded_without_fastmcp_or_the_services_code():
    program = """
import pathlib, sys
sys.modules.update(dict.fromkeys(["fastmcp", "casbin", "sqlalchemy", "rolegate.model"]))
from rolegate.client import AsyncClient
from rolegate.demo import mail_server
mail_server(AsyncClient(), pathlib.Path("unused"), user="mina")
"""
    subprocess.run([sys.executable, "-c", program], check=True)
