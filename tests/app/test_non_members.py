"""Someone who is not a member learns nothing of the catalog from a refusal."""

from rolegate.client import Caller
from tests.support import company
from tests.support.rpc import call, verdict

MORE = """
[tools.status]
public = true

[tools.banner]
public = true
disabled = "INC-43"

[prompts.summary]
requires = ["mail:send"]
"""
NAMES = [
    *(("tool", name) for name in ("read", "send", "erase", "shell", "banner", "madeUp")),
    *(("prompt", name) for name in ("summary", "madeUp")),
    *(("resource", uri) for uri in ("file:///a", "file:///a/../b", "made://up")),
]


def test_every_name_gets_the_same_refusal_but_a_public_tools(on_files):
    company.install(on_files)
    (on_files.policies / "catalog.toml").write_text(company.CATALOG + MORE)
    client = on_files.client()
    outsiders = [("eve", "acme"), ("lee", "acme"), ("kim", "nowhere")]
    refusals = [
        client.check(Caller(user), workspace, name, {"path": 7}, kind=kind).refusal
        for user, workspace in outsiders
        for kind, name in NAMES
    ]
    assert refusals[0].code == "not_a_member" and all(one == refusals[0] for one in refusals)
    assert verdict(client, "eve", "acme", "status") == "allowed"
    codes = [verdict(client, "kim", "acme", tool) for tool in ("madeUp", "banner")]
    assert codes == ["unknown_tool", "tool_disabled"]
    # An admin who asks why is told of both obstacles.
    steps = call(client, "Explain", user="eve", workspace="acme", tool="madeUp").steps
    assert [step.about for step in steps if not step.passed] == ["catalog", "membership"]
