"""docs/guides/rollout.md: from a scan of a server, through a dry run, to enforcement."""

import re
import shlex
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from tests.mcp.issuer import identity_provider
from tests.mcp.manual import block, blocks, write_files
from tests.mcp.proxies import http_proxy
from tests.mcp.proxy.test_proxy_http import signed
from tests.mcp.support import NEW, connect, node_module
from tests.mcp.third_party.support import outcome
from tests.support.processes import rolegate

pytestmark = pytest.mark.anyio

PAGE, SHARE = "guides/rollout.md", "/srv/share"
CALLS = [
    ("kim", "staff", "write_file", "projects/y/notes.txt"),
    ("cy", "contractors", "read_text_file", "projects/x/plan.txt"),
    ("cy", "contractors", "read_text_file", "payroll/2026.txt"),
]


def flags_of(command):
    words = shlex.split(block(PAGE, f"rolegate {command} ").replace("\\\n", ""))
    return words[words.index(command) + 1 : words.index("--") if "--" in words else None]


@pytest.fixture
def share():
    """Not under tmp_path, which is so long that a refusal would cut it short."""
    with TemporaryDirectory() as folder:
        yield Path(folder)


async def test_the_guide_leads_from_a_scan_to_enforcement(tmp_path, share, monkeypatch):
    monkeypatch.chdir(tmp_path)
    objects = tmp_path / "policy/objects.csv"
    for *_, name in CALLS:
        (share / name).parent.mkdir(parents=True)
        (share / name).write_text("Text")
    server = (
        "--",
        "node",
        node_module("@modelcontextprotocol/server-filesystem/dist/index.js"),
        share,
    )
    write_files(PAGE, tmp_path)
    grants = objects.read_text().replace(SHARE, str(share))
    objects.unlink()
    draft = rolegate("scan", *flags_of("scan"), *server).stdout
    bound = re.sub(r'^# (?=\[objects\]|"file"|objects =)', "", draft, flags=re.MULTILINE)
    (tmp_path / "policy/catalog.toml").write_text("groups = true\n" + bound)

    async def outcomes(flags):
        def value(flag):
            return flags[flags.index(flag) + 1]

        found = []
        with identity_provider() as issuer:
            local = {value("--jwks-url"): f"{issuer.url}/keys", value("--http"): "127.0.0.1:0"}
            with http_proxy(None, tmp_path, *(local.get(f, f) for f in flags), *server) as url:
                for user, group, tool, name in CALLS:
                    claims = {"iss": value("--jwt-issuer"), "aud": value("--jwt-audience")}
                    async with connect(url, NEW, signed(sub=user, groups=[group], **claims)) as it:
                        await it.list_tools()
                        more = {"content": "Private"} if tool == "write_file" else {}
                        found.append(await outcome(it, tool, {"path": str(share / name), **more}))
        return found

    flags = flags_of("proxy")
    assert await outcomes(flags) == ["done"] * 3
    assert "Private" not in (tmp_path / "dry-run.log").read_text()
    objects.write_text(grants)
    report = rolegate("replay", *flags_of("replay")).stdout
    assert [report.replace(str(share), SHARE)] == blocks(PAGE, "text")
    flags.remove("--unsafe-audit-only")
    assert await outcomes(flags) == ["done", "done", "object_not_granted"]
