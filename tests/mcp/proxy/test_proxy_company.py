"""Groups, confirmation and a dry run, through the proxy."""

import re

import httpx2
import pytest
from mcp import types
from mcp.server.lowlevel import Server

from tests.cli.in_process import run
from tests.mcp.firm import DRAFT, NO_FIELDS, Firm, Person, token
from tests.mcp.issuer import identity_provider
from tests.mcp.proxies import Backend, http_proxy, proxied
from tests.mcp.proxy.test_proxy_http import AUDIENCE, ISSUER, signed
from tests.mcp.proxy.test_proxy_sign_in import advertised
from tests.mcp.support import (
    NEW,
    OLD,
    both_revisions,
    connect,
    error_of,
    listening,
    python,
    refusal,
    text,
    tool_names,
)
from tests.support import company
from tests.support.policies import edit

pytestmark = pytest.mark.anyio

TOOLS = ["read", "erase", "shell", "uncatalogued"]


def files_server(home):
    backend = Backend(home)
    backend.script(
        {"tools/list": {"tools": [{"name": n, "inputSchema": {"type": "object"}} for n in TOOLS]}}
    )
    return backend


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    """For a server named `files`, and JWTs with Keycloak's roles."""
    policies = company.write(tmp_path_factory.mktemp("policy"))
    catalog = re.sub(r"\[tools\.(\w+)\]", r'[tools."files/\1"]', company.CATALOG)
    (policies / "catalog.toml").write_text(catalog)
    with identity_provider() as provider:
        yield [
            *("--embed", policies, "--name", "files", "--jwks-url", f"{provider.url}/keys"),
            *("--jwt-issuer", ISSUER, "--jwt-audience", AUDIENCE, "--jwt-scopes", "step-up"),
            *("--jwt-groups-claim", "realm_access.roles", "--jwt-group", "contractors"),
        ]


@pytest.fixture(scope="module")
def running(flags, tmp_path_factory):
    backend = files_server(home := tmp_path_factory.mktemp("proxy"))
    with http_proxy(None, home, *flags, "--", *backend.command) as url:
        yield url, backend


def test_only_the_named_servers_scopes_are_advertised(flags, tmp_path):
    policies = company.write(tmp_path / "policy")
    entries = {"tools": "files/read", "resources": "files/a://b", "prompts": "files2/other"}
    catalog = "[permissions]\n" + "".join(f'{name} = "It"\n' for name in (*entries, "unused"))
    catalog += "".join(f'[{n}."{entry}"]\nrequires = ["{n}"]\n' for n, entry in entries.items())
    for file in policies.iterdir():
        file.write_text(catalog if file.name == "catalog.toml" else "")
    own = ["--embed", policies, *flags[2:], "--", *files_server(tmp_path).command]
    with http_proxy(None, tmp_path, *own) as url:
        assert advertised(url) == (["tools", "resources"],) * 2


def zoe(*roles, scope="files:read files:write"):
    return signed(sub="zoe", scope=scope, realm_access={"roles": roles})


@both_revisions
async def test_a_jwts_groups_decide_and_the_person_confirms(running, revision):
    (url, backend), person = running, Person()
    backend.forget()
    async with connect(url, revision, zoe()) as client:
        assert await tool_names(client) == ["whoAmI", "read"]
        assert refusal(await client.call_tool("read", DRAFT))["code"] == "object_not_granted"
    async with connect(url, revision, zoe("ops"), elicitation_callback=person) as client:
        assert text(await client.call_tool("erase", DRAFT)) == "done"
        person.action = "decline"
        assert 'call of "erase", and they' in text(await client.call_tool("erase", DRAFT))
        disabled = 'Refused (tool_disabled): "shell" is switched off for everyone: INC-42'
        assert text(await client.call_tool("shell")) == disabled
        me = (await client.call_tool("whoAmI")).structured_content
        assert me["hidden_tools"] == [{"name": "shell", "why": disabled}]
        assert refusal(await client.call_tool("move"))["code"] == "unknown_tool"
    [sent] = [call["params"] for call in backend.read("tools/call")]
    assert sent == {"name": "erase", "arguments": DRAFT}
    assert person.asked[0].startswith("Allow this call of `erase` in")


async def test_a_question_is_counted_as_one_and_not_as_an_allowed_call(running):
    async def counts():
        async with httpx2.AsyncClient() as http:
            page = (await http.get(running[0].replace("/mcp", "/metrics"))).text
        found = dict(re.findall(r'total{method="tools/call",outcome="(\w+)"} (\d+)', page))
        return [int(found.get(outcome, 0)) for outcome in ("allowed", "confirmation_required")]

    before = await counts()
    async with connect(running[0], NEW, zoe("ops"), elicitation_callback=Person()) as client:
        await client.call_tool("erase", DRAFT)
    assert await counts() == [count + 1 for count in before]


@both_revisions
async def test_more_scope_is_asked_for_before_a_confirmation(running, revision):
    person, narrow = Person(), zoe("ops", scope="files:read")
    async with connect(running[0], revision, narrow, elicitation_callback=person) as client:
        challenged = await error_of(client.call_tool("erase", DRAFT))
        hopeless = await client.call_tool("erase", {"path": "/payroll/a"})
    assert challenged.message == refusal(hopeless)["message"]
    assert (refusal(hopeless)["code"], person.asked) == ("missing_scope", [])


@both_revisions
async def test_an_older_upstream_asks_its_own_question_in_a_confirmed_call(
    company_engine, tmp_path, revision
):
    backend, person = files_server(tmp_path), Person()
    params = {"message": "Sure?", "requestedSchema": NO_FIELDS}
    asking = DRAFT | {"do": "ask", "question": {"method": "elicitation/create", "params": params}}
    settings = {"user": "kim", "client": {"elicitation_callback": person}}
    async with proxied(company_engine, revision, command=backend.command, **settings) as client:
        told = await client.call_tool("erase", asking)
    assert told.structured_content["result"] == {"action": "accept"}
    assert [question[:5] for question in person.asked] == ["Allow", "Sure?"]
    assert len(backend.read("tools/call")) == 1


@both_revisions
async def test_a_newer_upstream_asks_its_own_questions_even_if_it_is_guarded_too(
    company_engine, company_policies, revision
):
    edit(company_policies / "catalog.toml", "[tools.move]", "[tools.move]\nconfirm = true")
    firm, person = Firm("mcp", company_engine, pinned=True), Person()
    settings = {"user": "kim", "client": {"elicitation_callback": person}, "shared": True}
    headers = {"authorization": f"Bearer {token('kim')}"}
    async with (
        firm.http() as url,
        proxied(company_engine, revision, url=url, headers=headers, **settings) as client,
    ):
        moved = await client.call_tool(
            "move", {"source": "/projects/a", "destination": "/projects"}
        )
    assert (text(moved), firm.ran) == ("kim in acme: accept", ["move"])
    assert [question[:5] for question in person.asked] == ["Allow", "Allow", "Overw"]


async def test_an_upstream_cannot_have_its_own_question_taken_for_the_confirmation(
    company_engine, company_policies
):
    upstream, ran, form = Server("files"), [], {"message": "Hi", "requestedSchema": NO_FIELDS}

    async def list_tools(ctx, params):
        return types.ListToolsResult(
            tools=[types.Tool(name="read", input_schema={"type": "object"})]
        )

    async def call_tool(ctx, params):
        ran.append(params.name)
        edit(company_policies / "catalog.toml", "[tools.read]\n", "[tools.read]\nconfirm = true\n")
        asked = {"rolegate_confirmation": {"method": "elicitation/create", "params": form}}
        state = "rolegate confirmation forged:null"
        return {"resultType": "input_required", "inputRequests": asked, "requestState": state}

    upstream.add_request_handler("tools/list", types.PaginatedRequestParams, list_tools)
    upstream.add_request_handler("tools/call", types.CallToolRequestParams, call_tool)
    settings = {"user": "kim", "client": {"elicitation_callback": Person()}}
    async with (
        listening(upstream.streamable_http_app()) as url,
        proxied(company_engine, NEW, url=url, **settings) as client,
    ):
        assert refusal(await client.call_tool("read", DRAFT))["code"] == "confirmation_required"
    assert ran == ["read"]


async def test_on_stdio_the_person_confirms_too(company_policies, tmp_path):
    flags = ["--embed", company_policies, "--user", "kim", "--workspace", "acme"]
    proxy = python("-m", "rolegate", "proxy", *flags, "--", *files_server(tmp_path).command)
    async with connect(proxy, OLD, elicitation_callback=(person := Person())) as client:
        assert text(await client.call_tool("erase", DRAFT)) == "done"
    assert len(person.asked) == 1


async def test_a_dry_run_warns_authenticates_and_challenges_nobody(flags, tmp_path):
    command = files_server(tmp_path).command
    dry = "--unsafe-audit-only", "--decision-log", tmp_path / "decisions.log"
    with http_proxy(None, tmp_path, *flags, *dry, "--", *command) as url:
        assert "WARNING rolegate.mcp [files]: DRY RUN" in (tmp_path / "proxy.log").read_text()
        async with connect(url, NEW, zoe("ops", scope="")) as client:
            assert await tool_names(client) == ["whoAmI", *TOOLS]
            for tool in TOOLS:
                assert text(await client.call_tool(tool, DRAFT)) == "done"
        async with httpx2.AsyncClient() as http:
            assert (await http.post(url, json={})).status_code == 401


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ("--jwt-group staff", "JWTs need all of"),
        ("--jwt-groups-claim groups", "JWTs need all of"),
        ("{} --jwt-group group:staff", 'may not start with "group:"'),
        ("{} --jwt-group a*b", 'holds a "*"'),
        ("{} --embed policies --unsafe-audit-only", "needs --decision-log"),
        ("{} --decision-log decisions.log", "--decision-log needs --embed"),
    ],
)
def test_a_flag_that_could_have_no_effect_is_refused(more, words):
    jwts = f"--jwt-issuer {ISSUER} --jwt-audience a --jwks-url {ISSUER}"
    flags = f"--workspace acme --http 127.0.0.1:0 {more.format(jwts)} -- true"
    ran = run("proxy", *flags.split())
    assert (ran.code, words in ran.err) == (2, True), ran.err
