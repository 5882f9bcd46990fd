"""One proxy over HTTP, for keys and JWTs, in front of a command."""

import asyncio
import json
import threading
import time
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx2
import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ec

from rolegate.client import Unavailable
from rolegate.mcp import TokenVerifier
from rolegate.mcp.proxy.auth import BearerVerifier, Issuer
from tests.mcp.proxies import Backend, http_proxy
from tests.mcp.support import (
    NEW,
    OLD,
    api_key,
    app_token,
    both_revisions,
    connect,
    demoted,
    error_of,
    hearing,
    refusal,
    refusal_code,
    stopped,
    text,
    tool_names,
    until,
)
from tests.support.rpc import SUPPORT

pytestmark = pytest.mark.anyio

ISSUER, AUDIENCE = "https://issuer.example", "mail"
SIGNING_KEY = ec.generate_private_key(ec.SECP256R1())


def signed(key=SIGNING_KEY, algorithm="ES256", kid="one", header=(), **changes):
    claims = {"iss": ISSUER, "aud": AUDIENCE, "sub": "mina", "exp": time.time() + 600}
    claims = claims | {"scope": "openid contacts:read"} | changes
    present = {name: value for name, value in claims.items() if value is not None}
    return jwt.encode(present, key, algorithm, {"kid": kid, **dict(header)})


@pytest.fixture(scope="module")
def jwks_url():
    key = jwt.algorithms.ECAlgorithm.to_jwk(SIGNING_KEY.public_key(), as_dict=True)

    class Keys(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(503 if self.path == "/down" else 200)
            self.end_headers()
            keys = json.dumps({"keys": [key | {"kid": "one"}]})
            self.wfile.write(keys.encode() if self.path == "/" else b"<html>")

    with HTTPServer(("127.0.0.1", 0), Keys) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@pytest.fixture(scope="module")
def running(office_service, jwks_url, tmp_path_factory):
    home = tmp_path_factory.mktemp("proxy")
    backend = Backend(home)
    jwts = ["--jwt-issuer", ISSUER, "--jwt-audience", AUDIENCE, "--jwks-url", jwks_url]
    variables = {"ROLEGATE_ADMIN_TOKEN": "secret", "rolegate_odd": "secret", "BACKEND_KEY": "its"}
    variables |= {"BILLING_DSN": "secret", "TZ": "UTC", "all_proxy": "http://me:secret@127.0.0.1:1"}
    flags = [*jwts, "--shared", "--env", "BACKEND_KEY", "--env", "BACKEND_MODE=a=b"]
    with http_proxy(office_service, home, *flags, "--", *backend.command, **variables) as url:
        yield url, backend


@pytest.fixture
def url(running):
    return running[0]


@pytest.fixture
def backend(running):
    running[1].forget()
    return running[1]


@pytest.fixture(scope="module")
def mina(office_service):
    return app_token(office_service, "mina", "globex", "acme", app="proxied")


@both_revisions
async def test_each_caller_gets_their_own_reach(url, backend, office_service, mina, revision):
    async with connect(url, revision, api_key(office_service, "vera", "acme").token) as vera:
        assert (vera.server_info.name, vera.instructions) == ("backend", "Be brief.")
        assert await tool_names(vera) == ["whoAmI", "listContacts"]
        assert refusal(await vera.call_tool("sendEmail", SUPPORT))["code"] == "missing_permission"
        assert (await vera.list_prompts()).prompts == []
        assert await refusal_code(vera.get_prompt("draftReply")) == "missing_permission"
        assert await refusal_code(vera.read_resource("mail://invoices")) == "missing_permission"
    assert not any(map(backend.read, ["tools/call", "prompts/get", "resources/read"]))
    async with connect(url, revision, mina) as client:
        assert await tool_names(client) == ["whoAmI", "listContacts", "sendEmail"]
        assert text(await client.call_tool("sendEmail", SUPPORT)) == "done"
        assert (await client.get_prompt("draftReply")).description == "draftReply"
    async with connect(url, revision, api_key(office_service, "bill", "acme").token) as bill:
        [invoices] = (await bill.list_resources()).resources
        assert (await bill.read_resource(invoices.uri)).contents[0].text == "paid"


@both_revisions
async def test_no_call_is_checked_in_another_workspace(url, backend, office_service, revision):
    async with connect(url, revision, api_key(office_service, "adam", "globex").token) as adam:
        for tool, arguments in (
            ("createRule", {}),
            ("createRule", {"activeConnection": "globex"}),
            ("setActiveConnection", {"workspace": "globex"}),  # the upstream has one too
        ):
            assert refusal(await adam.call_tool(tool, arguments))["code"] == "workspace_not_allowed"
    assert backend.read("tools/call") == []


@both_revisions
async def test_progress_errors_and_cancellation_pass_through(url, backend, mina, revision):
    steps = []

    async def on_progress(*step):
        steps.append(step)

    async with connect(url, revision, mina) as client:
        await client.call_tool("listContacts", {"do": "progress"}, progress_callback=on_progress)
        await until(lambda: len(steps) == 2)
        assert steps == [(1, 2, "on"), (2, 2, "on")]

        error = await error_of(client.call_tool("listContacts", {"do": "error"}))
        assert (error.code, error.message, error.data) == (4711, "out of paper", {"tray": 2})
        failed = await client.call_tool("listContacts", {"do": "fail"})
        assert (failed.is_error, text(failed)) == (True, "no luck")

        backend.forget()
        hanging = asyncio.create_task(client.call_tool("listContacts", {"do": "hang"}))
        await until(lambda: backend.read("tools/call"))
        hanging.cancel()
        await until(lambda: backend.read("notifications/cancelled"))
        [call], [cancelled] = backend.read("tools/call"), backend.read("notifications/cancelled")
        assert cancelled["params"]["requestId"] == call["id"]


async def test_the_child_gets_only_harmless_variables_and_those_named_for_it(url, mina):
    async with connect(url, NEW, mina) as client:
        names = (await client.call_tool("listContacts")).structured_content["env"]
    assert {"PATH", "TZ", "BACKEND_KEY", "BACKEND_MODE"} <= set(names)
    assert not {"BILLING_DSN", "all_proxy"} & set(names)
    assert not [name for name in names if name.upper().startswith("ROLEGATE_")]


async def test_a_crashed_child_is_started_again_and_the_call_is_not_repeated(url, backend, mina):
    async with connect(url, OLD, mina) as client:
        failed = await client.call_tool("listContacts", {"do": "crash"})
        assert failed.meta["rolegate/error"] == {"code": "upstream_unavailable", "retryable": False}
        assert len(backend.read("tools/call")) == 1
        assert text(await client.call_tool("listContacts")) == "done"


async def test_a_call_that_waited_for_the_child_to_start_is_checked_again(
    url, backend, office_service, mina
):
    async with connect(url, NEW, mina) as client:
        await client.call_tool("listContacts", {"do": "crash"})
        backend.forget()
        with ExitStack() as starting:
            starting.enter_context(backend.slow_to_start())
            waiting = asyncio.create_task(client.call_tool("sendEmail", SUPPORT))
            await until(lambda: backend.read("initialize"))
            with demoted(office_service):
                starting.close()
                assert refusal(await waiting)["code"] == "missing_permission"
    assert backend.read("tools/call") == []


async def test_a_malformed_answer_is_not_blamed_on_the_caller(url, mina):
    async with connect(url, NEW, mina) as client:
        failed = await client.call_tool("listContacts", {"do": "babble"})
    assert failed.meta["rolegate/error"] == {"code": "upstream_unavailable", "retryable": False}


async def test_nothing_is_forwarded_while_the_service_is_stopped(url, backend, office_service):
    async with connect(url, OLD, signed()) as old, connect(url, NEW, signed()) as new:
        async with stopped(office_service):
            for client in (old, new):
                failed = await client.call_tool("listContacts")
                assert failed.meta["rolegate/error"] == {"code": "unavailable", "retryable": True}
        assert backend.read("tools/call") == []
        for client in (old, new):
            assert text(await client.call_tool("listContacts")) == "done"


@both_revisions
async def test_changes_of_policy_and_of_the_upstream_are_told(url, office_service, mina, revision):
    async with hearing(url, revision, mina) as (client, heard):
        await client.call_tool("listContacts", {"do": "grow"})
        await until(lambda: heard)
        with demoted(office_service):
            await until(lambda: len(heard) > 1)
            assert "sendEmail" not in await tool_names(client)


async def test_what_is_forwarded_is_what_was_parsed_and_checked(url, backend, mina):
    def call(params):
        return f'{{"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {{{params}}}}}'

    headers = {"Authorization": f"Bearer {mina}", "Content-Type": "application/json"}
    headers["Accept"] = "application/json, text/event-stream"
    hello = {"protocolVersion": OLD, "capabilities": {}, "clientInfo": {"name": "", "version": ""}}
    async with httpx2.AsyncClient(headers=headers) as http:
        opened = await http.post(
            url, json={"jsonrpc": "2.0", "id": 0, "method": "initialize", "params": hello}
        )
        http.headers["Mcp-Session-Id"] = opened.headers["Mcp-Session-Id"]
        for body in (
            "[" + call('"name": "listContacts"') + "," + call('"name": "createRule"') + "]",
            call('"name": "listContacts", "name": "createRule"'),
            call('"name": ["listContacts"]'),
            call('"name": "sendEmail", "arguments": "{}"'),
            call('"name": "createRule"').replace('"id": 1,', ""),
            call(
                '"name": "sendEmail", "arguments": '
                '{"from": "support@acme.example", "FROM": "olga@acme.example"}'
            ),
        ):
            await http.post(url, content=body)
        twins = '"name": "listContacts", "Name": "createRule", "Arguments": {"a": 1}'
        answer = await http.post(url, content=call(twins + ', "_meta": {"user": "olga"}'))
        assert "done" in answer.text
    [forwarded] = backend.read("tools/call")
    assert not forwarded["params"].pop("_meta", None)
    assert forwarded["params"] == {"name": "listContacts", "arguments": {}}


async def test_a_jwts_scopes_narrow_its_users_role(url):
    async with connect(url, NEW, signed()) as client:
        assert await tool_names(client) == ["whoAmI", "listContacts"]
        assert refusal(await client.call_tool("sendEmail", SUPPORT))["code"] == "missing_scope"
    async with connect(url, OLD, signed(scope=None, scp=["emails:send"])) as client:
        assert await tool_names(client) == ["whoAmI", "sendEmail"]
    async with connect(url, OLD, signed(scope=None)) as client:
        assert await tool_names(client) == ["whoAmI"]


async def test_another_claim_can_name_the_user_and_scopes_can_be_ignored(
    office_service, jwks_url, tmp_path
):
    flags = ["--jwt-issuer", ISSUER, "--jwt-audience", AUDIENCE, "--jwks-url", jwks_url]
    flags += ["--jwt-user-claim", "login", "--jwt-scopes", "ignore"]
    with http_proxy(office_service, tmp_path, *flags, "--", *Backend(tmp_path).command) as url:
        async with connect(url, NEW, signed(sub="olga", login="mina", scope=None)) as client:
            assert await tool_names(client) == ["whoAmI", "listContacts", "sendEmail"]
        only_sub = {"Authorization": f"Bearer {signed()}"}
        assert httpx2.post(url, json={}, headers=only_sub).status_code == 401


async def test_any_other_bearer_is_challenged(url, office_service):
    bad = [
        signed(iss="https://other.example"),
        signed(aud="other"),
        signed(aud=None),
        signed(exp=time.time() - 600),
        signed(exp=None),
        signed(nbf=time.time() + 600),
        signed(sub=None),
        signed(kid="unknown"),
        signed(ec.generate_private_key(ec.SECP256R1())),
        signed("s" * 32, "HS256"),
        signed(None, "none"),
        "a.b.c",
        "nonsense",
        app_token(office_service, "mina", "acme", resource="https://other.example/mcp"),
    ]
    async with httpx2.AsyncClient() as http:
        for token in bad:
            answer = await http.post(url, json={}, headers={"Authorization": f"Bearer {token}"})
            assert answer.status_code == 401, token
        challenge = (await http.post(url, json={})).headers["WWW-Authenticate"]
        metadata = (await http.get(challenge.split('resource_metadata="')[1].split('"')[0])).json()
        assert (metadata["resource"], metadata["authorization_servers"]) == (url, [ISSUER])
        assert (await http.get(url.replace("/mcp", "/healthz"))).text == "ok\n"
        foreign_page = {"Authorization": f"Bearer {signed()}", "Origin": "https://other.example"}
        assert (await http.post(url, json={}, headers=foreign_page)).status_code == 403


@pytest.mark.parametrize("path", ["down", "not-json"])
async def test_a_key_set_that_cannot_be_read_is_an_outage_not_a_bad_token(gate, jwks_url, path):
    issuer = Issuer(url=ISSUER, audiences=[AUDIENCE], jwks_url=jwks_url + path, user_claim="sub")
    with pytest.raises(Unavailable):
        await BearerVerifier(TokenVerifier(gate), issuer).verify_token(signed())
