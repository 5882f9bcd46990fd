"""Released front ends keep checking against today's service.

The first release's cannot show that an argument is absent, nor ask the person to confirm, so a tool
that needs either is refused.
"""

import json
import subprocess
import sys

import pytest

from rolegate.client import Caller
from tests.compat.commits import FIRST, first_release
from tests.mcp.proxies import Backend, proxy_flags
from tests.mcp.support import FRONTEND_TOKEN, both_revisions, connect, python, refusal, text
from tests.support import company
from tests.support.policies import append
from tests.support.processes import ROOT, Server, clean_env
from tests.support.rpc import verdict

# The names are those of backend.py.
MORE_TOOLS = """
[tools.listContacts]
requires = ["mail:send"]

[tools.sendEmail]
requires = ["mail:send"]
addresses = { from = "write" }
objects = { "bcc?" = "recipient:write" }

[tools.createRule]
requires = ["mail:send"]
confirm = true

[tools.notify]
requires = ["mail:send"]
objects = { "to?" = "recipient:write" }
"""
FROM = {"from": "help@acme.example"}
INSIDE, OUTSIDE = ["ana@acme.example"], ["eve@outside.example"]
# A call, and its verdict through today's client and through the first release's.
CALLS = [
    ("listContacts", {}, "allowed", "allowed"),
    ("sendEmail", FROM, "allowed", "object_required"),
    ("sendEmail", FROM | {"bcc": INSIDE}, "allowed", "object_required"),
    ("sendEmail", FROM | {"bcc": OUTSIDE}, "object_not_granted", "object_required"),
    ("createRule", {}, "confirmation_required", "confirmation_required"),
    ("createRule", {"confirmed": True}, "confirmation_required", "confirmation_required"),
    ("notify", {}, "allowed", "object_required"),
    ("notify", {"to": OUTSIDE}, "object_not_granted", "object_required"),
    ("send", company.MAIL | {"bcc": OUTSIDE}, "object_not_granted", "object_required"),
    ("erase", {"path": "/projects/a"}, "confirmation_required", "object_required"),
    ("shell", {}, "tool_disabled", "tool_disabled"),
]


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    home = tmp_path_factory.mktemp("company")
    policies = company.write(home / "policies")
    append(policies / "catalog.toml", MORE_TOOLS)
    with Server(home, "--policies", policies, ROLEGATE_FRONTEND_TOKEN=FRONTEND_TOKEN) as server:
        yield server


def test_a_released_client_is_judged_as_todays_is_or_refused(service, commit, release, released):
    today = [verdict(service.client(), Caller("kim"), "acme", *call[:2]) for call in CALLS]
    assert today == [call[2] for call in CALLS]

    calls = json.dumps([call[:2] for call in CALLS])
    command = [sys.executable, "-m", "tests.compat.checks", service.address, "kim", calls]
    found = json.loads(subprocess.check_output(command, cwd=ROOT, env=clean_env(**released)))
    assert found["code"].startswith(str(release))
    assert found["passes"] == [[call[3] for call in CALLS] if commit == FIRST else today] * 4


@first_release
@pytest.mark.anyio
@both_revisions
async def test_the_released_guard_runs_none_of_those_tools(service, released, tmp_path, revision):
    """It is the one in the released proxy."""
    backend = Backend(tmp_path)
    command = [*proxy_flags(service), "--user", "kim", "--", *backend.command]
    async with connect(python("-m", "rolegate", *command, **released), revision) as client:
        await client.list_tools()
        assert text(await client.call_tool("listContacts")) == "done"
        for tool, arguments, _, code in CALLS[1:]:
            assert refusal(await client.call_tool(tool, arguments))["code"] == code
    assert [call["params"]["name"] for call in backend.read("tools/call")] == ["listContacts"]
