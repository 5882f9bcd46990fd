"""Signing in to the proxy at another issuer: its claims, its scopes, and asking for more."""

import asyncio
import re
import time
import tomllib
from importlib.metadata import version

import httpx2
import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from mcp import Client
from mcp.client.oauth import BrowserAuth

from rolegate.mcp import TokenVerifier
from rolegate.mcp.proxy.auth import BearerVerifier, Issuer, ScopeNames
from tests.cli.in_process import run
from tests.mcp.issuer import identity_provider
from tests.mcp.proxies import Backend, http_proxy
from tests.mcp.proxy.test_proxy_http import AUDIENCE, ISSUER, signed
from tests.mcp.support import (
    NEW,
    OLD,
    api_key,
    both_revisions,
    connect,
    edited,
    error_of,
    refusal,
    refusal_code,
    text,
    tool_names,
    until,
)
from tests.support.rpc import SUPPORT

pytestmark = pytest.mark.anyio

PUBLIC = "https://gate.example/mcp"


@pytest.fixture(scope="module")
def provider():
    with identity_provider() as provider:
        yield provider


@pytest.fixture
def bearers(provider, gate):
    def make(clock=time.monotonic, **changes):
        usual = {"url": ISSUER, "audiences": [AUDIENCE], "user_claim": "sub"}
        issuer = Issuer(jwks_url=f"{provider.url}/keys", **usual | changes)
        return BearerVerifier(TokenVerifier(gate), issuer, PUBLIC, clock)

    return make


@pytest.mark.parametrize(
    ("type_", "claims", "accepted"),
    [
        ("at+jwt", {"nonce": "n"}, True),
        ("application/AT+JWT", {}, True),
        ("logout+jwt", {"scope": "a"}, False),
        ("JWT", {"nonce": "n", "at_hash": "h"}, False),
        ("JWT", {"at_hash": "h", "scope": "openid"}, False),
        ("JWT", {"nonce": "n", "azp": "app"}, False),
        ("JWT", {"azp": AUDIENCE, "aud": [AUDIENCE, "other"]}, False),
        ("JWT", {"azp": "phone", "email_verified": True}, False),
        ("JWT", {"azp": "app", "auth_time": 1}, False),
        # Entra: for a person, for an app, and an ID token that was asked for with no nonce.
        ("JWT", {"scp": "a", "azp": AUDIENCE, "azpacr": "0"}, True),
        ("JWT", {"roles": ["a"], "azp": AUDIENCE, "azpacr": "1"}, True),
        ("JWT", {"roles": ["a"], "ver": "2.0", "tid": "t", "preferred_username": "m"}, False),
        # Okta
        (None, {"ver": 1, "cid": "app", "uid": "u", "scp": ["a"], "auth_time": 1}, True),
        (None, {"ver": 1, "amr": ["pwd"], "idp": "i", "auth_time": 1, "at_hash": "h"}, False),
        # Auth0, with a scope and with none.
        ("JWT", {"azp": "app", "scope": "openid a"}, True),
        ("JWT", {"azp": "app"}, True),
        ("JWT", {"name": "Mina", "sid": "s"}, False),
        # Keycloak, some of whose access tokens have a nonce.
        ("JWT", {"typ": "Bearer", "azp": AUDIENCE, "nonce": "n"}, True),
        ("JWT", {"typ": "ID", "azp": AUDIENCE}, False),
        ("JWT", {"typ": "Refresh", "scope": "a"}, False),
        # Cognito
        (None, {"token_use": "access", "client_id": AUDIENCE, "auth_time": 1}, True),
        (None, {"token_use": "id", "cognito:username": "m", "scope": "a"}, False),
    ],
)
async def test_only_an_access_token_passes(bearers, caplog, type_, claims, accepted):
    token = signed(header={"typ": type_}, **{"scope": None, "iat": 1} | claims)
    assert bool(await bearers().verify_token(token)) == accepted
    assert ("may be an ID token" in caplog.text) != accepted


async def test_each_of_several_audiences_is_accepted_and_no_other(bearers):
    verifier = bearers(audiences=[AUDIENCE, f"api://{AUDIENCE}"])
    ours = [AUDIENCE, f"api://{AUDIENCE}", ["other", f"api://{AUDIENCE}"]]
    for audience in (*ours, "other", f"api://{AUDIENCE}/more", f"https://{AUDIENCE}", ""):
        assert bool(await verifier.verify_token(signed(aud=audience))) == (audience in ours)


async def test_no_id_token_is_addressed_to_the_proxys_url(bearers):
    assert await bearers(audiences=[PUBLIC]).verify_token(signed(aud=PUBLIC, scope=None, iat=1))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"iss": f"{ISSUER}/"}, f'iss is "{ISSUER}/", and must be "{ISSUER}"'),
        ({"iss": None}, "iss is missing"),
        ({"aud": "api://mail"}, 'aud is "api://mail", and must be "mail"'),
        ({"aud": "mai"}, 'aud is "mai"'),
        ({"aud": []}, "aud is []"),
        ({"aud": {"mail": 1}}, 'aud is {"mail": 1}'),
        ({"aud": "a\nERROR" + "x" * 5000}, r'aud is "a\nERROR'),
        ({"aud": None}, "aud is missing"),
        ({"exp": 1}, "exp has passed"),
        ({"exp": None}, "exp is missing"),
        ({"nbf": 2**40}, "nbf or iat is in the future"),
        ({"sub": None}, "sub is missing"),
        ({"kid": "forged"}, "kid is not in the key set"),
        ({"key": ec.generate_private_key(ec.SECP256R1()), "iss": "forged"}, "signature does not"),
        ({"key": "s" * 32, "algorithm": "HS256"}, "alg is not"),
        ("forged.b.c", "form is not"),
        ("forged", "neither a signed JWT nor"),
    ],
)
async def test_the_log_names_what_is_wrong_with_a_token(bearers, caplog, changes, words):
    token = signed(**changes) if isinstance(changes, dict) else changes
    assert await bearers().verify_token(token) is None
    [line] = caplog.messages
    assert words in line
    assert len(line) < 300
    assert not any(secret in line for secret in ("\n", "forged", token[-20:]))


async def test_each_fault_is_logged_once_a_minute_and_hides_no_other(bearers, caplog):
    now = 0
    verifier = bearers(clock=lambda: now)
    for number in range(20):
        await verifier.verify_token(signed(aud=f"other-{number}"))
    await verifier.verify_token(signed(iss="other"))
    assert [line.split()[5] for line in caplog.messages] == ["aud", "iss"]
    now = 60
    await verifier.verify_token(signed(aud="other"))
    assert caplog.messages[2].endswith("(19 more since the last such line)")


async def test_the_key_set_is_fetched_under_rolegates_name(bearers, provider):
    assert await bearers().verify_token(signed(aud=["other", AUDIENCE]))
    assert provider.agents[-1] == f"rolegate/{version('rolegate')}"


@pytest.mark.parametrize(
    ("audience", "claims", "accepted"),
    [
        (None, {"client_id": "two"}, True),
        (None, {"client_id": "one", "aud": PUBLIC}, True),
        (None, {"client_id": "one", "aud": "https://other.example/mcp"}, False),
        (None, {"client_id": "three"}, False),
        (None, {"client_id": ["one"]}, False),
        (None, {"aud": "one", "token_use": "id"}, False),
        (None, {"aud": PUBLIC}, False),
        ("mail", {"client_id": "one", "aud": "mail"}, True),
        ("mail", {"client_id": "one"}, False),
        ("mail", {"client_id": "three", "aud": "mail"}, False),
    ],
)
async def test_a_client_id_stands_in_for_the_audience(bearers, audience, claims, accepted):
    verifier = bearers(audiences=[audience] if audience else [], client_ids=["one", "two"])
    assert bool(await verifier.verify_token(signed(**{"aud": None} | claims))) == accepted


async def test_only_scopes_with_the_prefix_count_unless_the_issuer_leaves_it_out(bearers):
    token = signed(scope="mail/contacts:read emails:send crm/emails:read")
    prefixed = await bearers(scope_names=ScopeNames("mail/")).verify_token(token)
    assert prefixed.scopes == ["contacts:read"]
    entra = ScopeNames("api://mail/", bare=True)
    bare = await bearers(scope_names=entra).verify_token(signed(scope=None, scp="emails:send"))
    assert bare.scopes == ["emails:send"]
    assert entra.to_request(["emails:send", "two words", "é"]) == ["api://mail/emails:send"]


def jwt_flags(provider):
    return ["--jwt-issuer", provider.url, "--jwks-url", f"{provider.url}/keys"]


@pytest.fixture(scope="module")
def stepping(office_service, provider, tmp_path_factory):
    home = tmp_path_factory.mktemp("step-up")
    backend = Backend(home)
    flags = [*jwt_flags(provider), "--jwt-audience", AUDIENCE, "--jwt-scopes", "step-up"]
    flags += ["--jwt-audience", "api://also-this-one"]
    flags += ["--jwt-scope-prefix", "mail/", "--jwt-advertise", "mail/contacts:read"]
    with http_proxy(office_service, home, *flags, "--", *backend.command) as url:
        yield url, backend
    assert "Traceback" not in (home / "proxy.log").read_text()


@pytest.fixture
def token(provider):
    return lambda scope="mail/contacts:read", **more: signed(iss=provider.url, scope=scope, **more)


async def open_url(url):
    async with httpx2.AsyncClient(follow_redirects=True) as browser:
        (await browser.get(url)).raise_for_status()


@both_revisions
async def test_the_sdks_client_asks_for_more_scope_when_a_call_needs_it(
    stepping, provider, revision
):
    url, backend = stepping
    backend.forget()
    provider.asked.clear()
    auth = BrowserAuth("Assistant", open_url=open_url)
    async with Client(url, auth=auth, mode="legacy" if revision == OLD else "auto") as client:
        assert client.protocol_version == revision
        assert await tool_names(client) == ["whoAmI", "listContacts", "sendEmail"]
        assert text(await client.call_tool("listContacts")) == "done"
        assert provider.asked == [{"mail/contacts:read"}]
        assert text(await client.call_tool("sendEmail", SUPPORT)) == "done"
        assert (await client.get_prompt("draftReply")).description == "draftReply"
    assert provider.asked[1:] == [
        {"mail/contacts:read", "mail/emails:send"},
        {"mail/contacts:read", "mail/emails:send", "mail/drafts:write"},
    ]
    assert [c["params"]["name"] for c in backend.read("tools/call")] == [
        "listContacts",
        "sendEmail",
    ]


@both_revisions
async def test_nobody_is_sent_to_sign_in_where_more_scope_would_not_help(
    stepping, office_service, token, revision
):
    url, _ = stepping
    async with connect(url, revision, token()) as mina:
        assert refusal(await mina.call_tool("createRule"))["code"] == "missing_permission"
        for arguments in ({"from": "olga@acme.example"}, {}, {"from": [SUPPORT["from"]] * 101}):
            assert refusal(await mina.call_tool("sendEmail", arguments))["code"] == "missing_scope"
    async with connect(url, revision, token(sub="vera")) as vera:
        assert await tool_names(vera) == ["whoAmI", "listContacts"]
    key = api_key(office_service, "mina", "acme", scopes={"permissions": ["contacts:read"]})
    async with connect(url, revision, key.token) as keyed:
        assert await tool_names(keyed) == ["whoAmI", "listContacts"]
        assert refusal(await keyed.call_tool("sendEmail", SUPPORT))["code"] == "missing_scope"
        assert await refusal_code(keyed.get_prompt("draftReply")) == "missing_scope"


@both_revisions
async def test_a_client_that_cannot_sign_in_reads_the_refusal_and_goes_on(
    stepping, token, revision
):
    url, backend = stepping
    backend.forget()
    async with connect(url, revision, token(sub="olga")) as olga:
        for request in (olga.call_tool("createRule"), olga.read_resource("mail://invoices")):
            assert (await error_of(request)).message.startswith("Refused (missing_scope)")
        assert (await olga.list_resources()).resources == []
        assert text(await olga.call_tool("listContacts")) == "done"
    assert (len(backend.read("tools/call")), backend.read("resources/read")) == (1, [])


@both_revisions
async def test_a_challenge_leaves_a_call_that_is_under_way_alone(stepping, token, revision):
    url, backend = stepping
    backend.forget()
    async with connect(url, revision, token()) as mina:
        hanging = asyncio.create_task(mina.call_tool("listContacts", {"do": "hang"}))
        await until(lambda: backend.read("tools/call"))
        assert await refusal_code(mina.call_tool("sendEmail", SUPPORT)) == "missing_scope"
        assert not hanging.done()
        hanging.cancel()
        await until(lambda: backend.read("notifications/cancelled"))


def test_the_challenge_keeps_the_tokens_scopes_and_stays_one_header(stepping, token):
    url, _ = stepping
    scopes = ["openid", "mail/contacts:read", 'mail/a"\r\nb', "mail/offline_access"]
    headers = {"Authorization": f"Bearer {token(scopes)}", "MCP-Protocol-Version": NEW}
    headers |= {"Mcp-Method": "tools/call", "Mcp-Name": "sendEmail"}
    meta = {"protocolVersion": NEW, "clientCapabilities": {}}
    params = {"name": "sendEmail", "arguments": SUPPORT}
    params["_meta"] = {f"io.modelcontextprotocol/{key}": value for key, value in meta.items()}
    body = {"jsonrpc": "2.0", "id": 7, "method": "tools/call", "params": params}
    answer = httpx2.post(url, json=body, headers=headers)
    assert (answer.status_code, answer.json()["id"]) == (403, 7)
    assert answer.headers["WWW-Authenticate"] == (
        'Bearer error="insufficient_scope", scope="mail/contacts:read mail/emails:send", '
        f'resource_metadata="{url[:-4]}/.well-known/oauth-protected-resource/mcp"'
    )


async def test_a_cognito_token_is_accepted_by_flags(office_service, provider, token, tmp_path):
    flags = [*jwt_flags(provider), "--jwt-client-id", "app", "--jwt-scope-prefix", "mail/"]
    with http_proxy(office_service, tmp_path, *flags, "--", *Backend(tmp_path).command) as url:
        async with connect(url, NEW, token(aud=None, client_id="app")) as client:
            assert await tool_names(client) == ["whoAmI", "listContacts"]
            assert refusal(await client.call_tool("sendEmail", SUPPORT))["code"] == "missing_scope"
        other = {"Authorization": f"Bearer {token(aud=None, client_id='other')}"}
        assert httpx2.post(url, json={}, headers=other).status_code == 401
    assert 'its client_id is "other", and must be "app"' in (tmp_path / "proxy.log").read_text()


def advertised(url):
    """In the challenge, and in the metadata."""
    challenge = httpx2.post(url, json={}).headers["WWW-Authenticate"]
    fields = dict(re.findall(r'(\w+)="([^"]*)"', challenge))
    metadata = httpx2.get(fields["resource_metadata"]).json()
    return fields.get("scope", "").split(), metadata.get("scopes_supported", [])


@pytest.mark.parametrize("mode", ["narrow", "step-up", "ignore"])
def test_the_catalogs_permissions_are_advertised(provider, policies, tmp_path, mode):
    file = policies / "catalog.toml"
    catalog = tomllib.loads(file.read_text())
    names = {"narrow": catalog["permissions"], "step-up": catalog["read_only"], "ignore": []}[mode]
    scopes = [f"mail/{name}" for name in names]
    flags = [*jwt_flags(provider), "--jwt-audience", AUDIENCE, "--jwt-scopes", mode]
    flags += ["--jwt-scope-prefix", "mail/", "--embed", policies]
    with http_proxy(None, tmp_path, *flags, "--", *Backend(tmp_path).command) as url:
        assert advertised(url) == (scopes, scopes)
        if mode == "narrow":
            many = [f"more:{number}" for number in range(300)]
            lines = "".join(f'"{name}" = "More"\n' for name in [*many, "two words"])
            with edited(file, "[permissions]\n", f"[permissions]\n{lines}"):
                assert advertised(url) == ([], [f"mail/{name}" for name in many] + scopes)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([], "all of"),
        (["--jwt-audience", "mail", "--jwt-bare-scopes"], "needs --jwt-scope-prefix"),
        (["--jwt-audience", "mail", "--jwt-advertise", "a b"], "cannot be in a scope"),
        (["--jwt-audience", "mail", "--jwt-scope-prefix", 'a"'], "cannot be in a scope"),
    ],
)
def test_a_mistake_in_the_flags_is_named(provider, flags, words):
    usual = ["--workspace", "acme", "--http", "127.0.0.1:0", *jwt_flags(provider)]
    ran = run("proxy", *usual, *flags, "--", "cat")
    assert ran.code == 2
    assert words in ran.err
