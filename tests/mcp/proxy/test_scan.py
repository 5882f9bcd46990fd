"""Drafting a catalog, and finding drift."""

import asyncio
import json

import pytest
from mcp import types
from mcp.server.lowlevel import Server
from typer.testing import CliRunner

from rolegate.cli.app import app
from rolegate.formats.catalog_file import read_catalog
from rolegate.model.problems import InvalidPolicy
from tests.cli.in_process import run
from tests.mcp.proxies import Backend
from tests.mcp.support import listening
from tests.support.policies import copy_shipped, edit

pytestmark = pytest.mark.anyio

INJECTION = 'fine"]\npublic = true\r[tools.extra]\x7f\u2028\npublic = true'


def tool(name, *arguments, reads=None, description=None):
    return types.Tool(
        name=name,
        description=description,
        input_schema={"type": "object", "properties": {each: {} for each in arguments}},
        annotations=types.ToolAnnotations(read_only_hint=reads),
    )


@pytest.fixture(scope="module")
async def scan():
    pages = [
        [tool("get-env", reads=True, description=INJECTION), tool(INJECTION), tool("whoAmI")],
        [tool("send", "from", "to", reads=False), tool("a.b\\c"), tool("get-env", reads=True)],
    ]

    async def list_tools(ctx, params):
        page = int(params.cursor or 0)
        return types.ListToolsResult(tools=pages[page], next_cursor=None if page else "1")

    async def list_prompts(ctx, params):
        return types.ListPromptsResult(prompts=[types.Prompt(name="reply", description=INJECTION)])

    async def list_resources(ctx, params):
        return types.ListResourcesResult(resources=[types.Resource(uri="notes://a", name="a")])

    async def list_templates(ctx, params):
        uris = ["notes://{name}", "files://{+path}"]
        return types.ListResourceTemplatesResult(
            resource_templates=[types.ResourceTemplate(uri_template=u, name=u) for u in uris]
        )

    server = Server(
        'My "Notes"\n',
        on_list_tools=list_tools,
        on_list_prompts=list_prompts,
        on_list_resources=list_resources,
        on_list_resource_templates=list_templates,
    )
    async with listening(server.streamable_http_app()) as url:
        yield lambda *flags: asyncio.to_thread(
            CliRunner().invoke, app, ["scan", "--upstream", url, *map(str, flags)]
        )


async def test_a_draft_is_a_valid_catalog_in_which_the_servers_words_grant_nothing(scan):
    drafted = await scan()
    assert drafted.exit_code == 0
    catalog = read_catalog(drafted.stdout)
    assert {name: each.requires for name, each in catalog.tools.items()} == dict.fromkeys(
        ["get-env", "send", "a.b\\c"], ("my-notes:write",)
    )
    assert list(catalog.prompts) == ["reply"]
    assert list(catalog.resources) == ["notes://a", "notes://{name}", "files://{+path}"]
    assert catalog.read_only == {"my-notes:read"}
    assert '# objects = { "from?" = "address:write", "to?" = "recipient:write" }' in drafted.stdout
    assert drafted.stdout.count("# Closed, since no catalog can name this") == 1


async def test_hints_are_trusted_only_on_request(scan):
    report = json.loads((await scan("--unsafe-trust-hints", "--prefix", "n", "--json")).stdout)
    tools = read_catalog(report["catalog"]).tools
    assert (tools["get-env"].requires, tools["send"].requires) == (("n:read",), ("n:write",))
    assert report["entries"][0]["read_only_hint"] is True
    assert report["entries"][2] == {
        "kind": "tool",
        "name": "send",
        "description": "",
        "arguments": ["from", "to"],
        "read_only_hint": False,
    }


async def test_each_kind_of_drift_is_reported(scan, tmp_path):
    (tmp_path / "catalog.toml").write_text("""
        read_only = ["read"]
        permissions = { read = "Read" }
        tools.setActiveConnection = { public = true }
        tools.get-env = { requires = ["read"] }
        tools.send = { requires = ["read"], addresses = { sender = "write" } }
        tools.retired = { requires = ["read"] }
        resources."notes://{name}" = { requires = ["read"] }
    """)
    result = await scan("--against", tmp_path, "--json")
    assert result.exit_code == 1
    assert [(d["code"], d["name"]) for d in json.loads(result.stdout)["drift"]] == [
        ("uncatalogued", INJECTION),
        ("argument_gone", "send"),
        ("writes", "send"),
        ("argument_unbound", "send"),
        ("uncatalogued", "a.b\\c"),
        ("uncatalogued", "reply"),
        ("uncatalogued", "files://{+path}"),
        ("not_served", "retired"),
    ]
    assert len((await scan("--against", tmp_path)).stdout.splitlines()) == 9


async def test_an_invalid_catalog_is_an_error_not_drift(scan, tmp_path):
    (tmp_path / "catalog.toml").write_text("[tools.send]")
    assert isinstance((await scan("--against", tmp_path)).exception, InvalidPolicy)


def test_a_malformed_list_is_named(tmp_path):
    backend = Backend(tmp_path)
    backend.script({"tools/list": {"tools": "none"}})
    ran = run("scan", "--", *backend.command)
    assert (ran.code, ran.out) == (2, "")
    assert "tools is not a list" in ran.err


def test_a_draft_has_no_drift_and_nothing_is_called(tmp_path):
    backend, catalog = Backend(tmp_path), tmp_path / "draft.toml"
    catalog.write_text(CliRunner().invoke(app, ["scan", *backend.command]).stdout)
    result = CliRunner().invoke(app, ["scan", "--against", str(catalog), "--", *backend.command])
    assert (result.exit_code, result.stdout) == (0, "The catalog matches the server.\n")
    assert backend.read("tools/call") == []


def test_two_servers_share_one_catalog_and_none_of_their_entries(tmp_path):
    catalog = copy_shipped(tmp_path / "policies") / "catalog.toml"
    before = catalog.read_text()
    backend = Backend(tmp_path).command
    for name in ("notes", "mail"):
        assert run("scan", "--name", name, "--into", catalog.parent, "--", *backend).code == 0

    merged, shipped = read_catalog(catalog.read_text()), read_catalog(before)
    assert set(before.splitlines()) <= set(catalog.read_text().splitlines())
    assert shipped.tools.items() < merged.tools.items()
    assert merged.tools["mail/sendEmail"].requires == ("mail:write",)
    assert merged.resource("notes/mail://invoices")[0].requires == ("notes:read",)
    assert merged.read_only - shipped.read_only == {"notes:read", "mail:read"}
    assert run("scan", "--name", "mail", "--against", catalog, "--", *backend).code == 0
    edit(catalog, '"notes/sendEmail"', '"notes/retired"')
    drift = run("scan", "--name", "notes", "--against", catalog, "--json", "--", *backend).json
    assert [each["name"] for each in drift["drift"]] == ["notes/sendEmail", "notes/retired"]


def test_a_second_merge_opens_nothing(tmp_path):
    command = ["scan", "--name", "mail", "--into", tmp_path / "new", *Backend(tmp_path).command]
    catalog = tmp_path / "new/catalog.toml"
    assert "Added 7 entries" in run(*command).out
    edit(catalog, '[tools."mail/dumpSecrets"]\nrequires = ["mail:write"]\n', "")
    assert [entry["name"] for entry in run(*command, ROLEGATE_JSON="1").json["added"]] == [
        "mail/dumpSecrets"
    ]
    after = catalog.read_text()
    assert '# [tools."mail/dumpSecrets"]' in after
    assert "mail/dumpSecrets" not in read_catalog(after).tools
    assert "nothing to add" in run(*command).out
    assert catalog.read_text() == after


@pytest.mark.parametrize(
    "before",
    [
        '\ufeff[permissions]\r\nread = "Read" # kept\r\n\r\n[tools.a]\r\nrequires = ["read"]',
        'permissions = { read = "Read" }\nread_only = ["read"]\n[tools.a]\nrequires = ["read"]\n',
        'permissions.read = "Read"\ntools.a.requires = ["read"]\n',
        "[tools.a]\npublic = true\n",
        "# Ours.\r[tools.a]\rpublic = true\r",
    ],
)
def test_a_merge_takes_a_catalog_however_it_is_written(tmp_path, before):
    (catalog := tmp_path / "catalog.toml").write_bytes(before.encode())
    assert run("scan", "--name", "m", "--into", tmp_path, *Backend(tmp_path).command).code == 0
    after = catalog.read_bytes().decode()
    assert read_catalog(after).tools.keys() >= {"a", "m/sendEmail"}
    assert "m:read" in read_catalog(after).read_only
    assert after.count("\r\n") == (after.count("\n") if "\r\n" in before else 0)


@pytest.mark.parametrize("before", ["tools = { a = { public = true } }\n", "[tools.a]\n"])
def test_a_catalog_that_cannot_be_added_to_is_left_alone(tmp_path, before):
    (catalog := tmp_path / "catalog.toml").write_text(before)
    ran = run("scan", "--name", "m", "--into", tmp_path, *Backend(tmp_path).command)
    assert (ran.code, catalog.read_text()) == (2, before)
    assert "catalog.toml" in ran.err
