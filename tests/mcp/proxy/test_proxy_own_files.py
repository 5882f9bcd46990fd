"""An agent cannot reach rolegate's own files through the server behind the proxy."""

import os
import shlex
from contextlib import asynccontextmanager

import pytest

from rolegate.client import AsyncClient
from rolegate.embedded import AsyncEngine
from rolegate.mcp._failures import Refused
from rolegate.mcp.proxy.protection import Protection
from rolegate.mcp.proxy.upstream.settings import UpstreamError, UpstreamSettings
from tests.cli.in_process import run
from tests.mcp.proxies import Backend, http_proxy
from tests.mcp.support import FRONTEND_TOKEN, NEW, api_key, connect
from tests.mcp.third_party.support import outcome
from tests.support import files

pytestmark = pytest.mark.anyio

UNBOUND = '[permissions]\nfiles = "Use files"\n[tools.read_file]\nrequires = ["files"]\n'
REFUSED = "object_not_granted"
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}


@pytest.fixture
def home(tmp_path, monkeypatch):
    (home := tmp_path / "home/work").mkdir(parents=True)
    monkeypatch.chdir(home)
    monkeypatch.setenv("HOME", str(home.parent))
    monkeypatch.delenv("XDG_STATE_HOME", raising=False)
    return home.parent


@asynccontextmanager
async def protecting(policies, *arguments, name=None):
    async with AsyncEngine(policies) as engine:
        protection = Protection(UpstreamSettings(["server", *arguments]), name, engine, [])
        await protection.start()
        yield protection


async def passes(protection, tool, **arguments):
    try:
        await protection.check_call("tools/call", {"name": tool, "arguments": arguments})
    except Refused:
        return False
    return True


@pytest.mark.parametrize(
    ("command", "named"),
    [
        ("-- server HOME", ""),
        ("-- server --dir=HOME/work/", "/work"),
        ("-- server .", "/work"),
        ("-- server ../work/policy", "/work/policy"),
        ("-- server ~/.local", "/.local"),
        ("-- server -d~", ""),
        ("-- server files,file://HOME", ""),
        ("-- docker run -v HOME/work:/data image", "/work"),
        ("-- sh -c 'server ~/work; true'", "/work"),
        ("--env ALLOWED=/opt/none:HOME -- server", ""),
    ],
)
def test_a_server_that_is_given_them_with_no_binding_does_not_start(home, command, named):
    files.write(home / "work/policy", UNBOUND)
    flags = ["--embed", "policy", "--workspace", "acme", "--user", "olga"]
    ran = run("proxy", *flags, *shlex.split(command.replace("HOME", str(home))))
    said = " ".join(ran.err.split())
    assert ran.code == 2 and f"is given {home}{named}, which holds" in said and "`objects`" in said


async def test_a_server_whose_tools_open_no_files_can_be_given_any_folder(home):
    async with AsyncEngine(files.write(home / "policy", UNBOUND)) as engine:
        protection = Protection(
            UpstreamSettings(["server", "--base=/"]), None, engine, [], any_folder=True
        )
        await protection.start()
        assert await passes(protection, "read_file", path="notes")
        assert not await passes(protection, "read_file", path=f"{home}/policy/roles.csv")


async def test_another_servers_bindings_do_not_count(home):
    policies = files.write(home / "policy", files.CATALOG.replace("read_file", '"a/read_file"'))
    async with protecting(policies, "~", name="a"):
        pass
    with pytest.raises(UpstreamError, match="binds no path"):
        async with protecting(policies, "~", name="b"):
            pass


async def test_while_it_is_given_them_only_tools_that_bind_a_path_take_arguments(home):
    policies = files.write(home / "policy")
    async with protecting(policies, "~") as protection:
        assert await passes(protection, "list_directory", path=str(home))
        assert await passes(protection, "by_id")
        assert not await passes(protection, "by_id", id="7")
        for content in ("/* a comment */", "/", "~", ".", "policy", "text/html", "a\0b", str(home)):
            assert await passes(protection, "write_file", path=f"{home}/a", content=content)
        assert not await passes(protection, "read_file", path=f"{home}/a", also="policy/roles.csv")
        unbound = files.CATALOG.replace(', objects = { path = "file:write" }', "")
        (home / "new.toml").write_text(unbound)
        os.replace(home / "new.toml", policies / "catalog.toml")
        assert not await passes(protection, "write_file", path=f"{home}/a")


async def test_neither_an_unbound_argument_nor_a_symlink_nor_a_root_leads_there(home):
    policies = files.write(home / "work/policy")
    (home / "share").mkdir()
    (link := home / "share/link").symlink_to(policies)
    ways = [f"{link}/roles.csv", f"{home}/share/../work/POLICY", "~/work", policies.as_uri()]
    async with protecting(policies, "~/share") as protection:
        assert await passes(protection, "by_id", id=f"{home}/share/a", query="policy", text="/tmp")
        assert not await passes(protection, "read_file", path=f"{link}/roles.csv")
        for way in [*ways, "policy/roles.csv", "policy/new.toml", "policy", "/proc/1/environ"]:
            assert not await passes(protection, "by_id", ids=[{"id": way}]), way
        with pytest.raises(Refused):
            await protection.check_call(
                "resources/read", {"uri": (policies / "roles.csv").as_uri()}
            )
        assert protection.allows_root((home / "share").as_uri())
        for root in [*ways, "file:///", f"file://localhost{home}/.local", "file:///a\0"]:
            assert not protection.allows_root(root), root


async def test_no_root_is_passed_on_until_the_service_has_said_where_its_files_are(socket_path):
    async with AsyncClient(f"unix:{socket_path}", timeout=0.1) as client:
        protection = Protection(UpstreamSettings(["server"]), None, client, [])
        await protection.start()
        assert not protection.allows_root("file:///srv/share")


async def test_a_dry_run_that_asks_a_service_protects_the_files_of_both(serve, tmp_path):
    policies = files.write(tmp_path / "policy")
    service = serve("--policies", policies, ROLEGATE_FRONTEND_TOKEN=FRONTEND_TOKEN)
    (token := tmp_path / "metrics.token").write_text("secret")
    backend = Backend(tmp_path)
    backend.script({"tools/list": {"tools": [{"name": "read_file", "inputSchema": SCHEMA}]}})
    flags = ["--unsafe-audit-only", "--", *backend.command, tmp_path]
    with http_proxy(service, tmp_path, *flags, ROLEGATE_METRICS_TOKEN_FILE=token) as url:
        async with connect(url, NEW, api_key(service, "rita", "acme").token) as rita:
            for path in (policies / "roles.csv", service.state / "rolegate.db", token):
                assert await outcome(rita, "read_file", {"path": str(path)}) == REFUSED, path
            assert await outcome(rita, "read_file", {"path": f"{tmp_path}/notes"}) == "done"
    assert len(backend.read("tools/call")) == 1


async def test_a_relative_path_does_not_lead_there_from_the_servers_folder(home):
    policies = files.write(home / "policy", files.CATALOG.replace('"path"', '"relative-path"'), "")
    (vault := home / "vault").mkdir()
    (vault / "shortcut").symlink_to(policies)
    async with protecting(policies, str(vault)) as protection:
        assert await passes(protection, "read_file", path="./Notes/a.md")
        assert await passes(protection, "list_directory", path=".")
        assert not await passes(protection, "read_file", path="shortcut/roles.csv")
        assert not await passes(protection, "read_file", path="policy/roles.csv")
