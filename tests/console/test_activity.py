"""Activity, its exports, and the way from each refusal to Why?."""

import csv
import io
from datetime import datetime

import pytest

from rolegate.client import Caller
from rolegate.console import _exports
from rolegate.embedded import AsyncEngine
from tests.console.gallery import company_policy
from tests.console.support import Person, host
from tests.support.company import MAIL
from tests.support.rpc import call, verdict
from tests.support.services import sql

pytestmark = pytest.mark.anyio


def table(page):
    assert page.response.headers["content-type"].startswith("text/csv")
    return list(csv.DictReader(io.StringIO(page.response.content.decode("utf-8-sig"))))


async def test_calls_are_counted_ranked_filtered_and_exported(
    as_, rpc, tenants_service, monkeypatch
):
    monkeypatch.setattr(_exports, "MAX_PAGE_SIZE", 10)
    for user, tool in [("olga", "pay")] * 27 + [("vera", "send")] * 2 + [("=1+1", "@Zoë")]:
        verdict(rpc, user, tool=tool)
    verdict(rpc, "mina", "globex", "pay")
    page = await as_("adam").open("activity")
    assert "27 allowed 3 refused" in page.text
    assert "Commonest refusals send The role lacks a permission 2 Why? @Zoë" in page.text
    assert (await page.follow("Next")).text.count("Allowed") == 5 + 1  # and a heading

    vera = await page.press("Filter", user="vera", refused="yes", period="week")
    assert "0 allowed 2 refused" in vera.text
    assert [row["Verdict"] for row in table(await vera.follow("Export"))] == [
        "missing_permission"
    ] * 2
    rows = table(await page.follow("Export"))
    assert (len(rows), rows[0]["Person"], rows[0]["Tool"]) == (30, "'=1+1", "'@Zoë")
    assert datetime.fromisoformat(rows[0]["Time (UTC)"])
    wrong = await page.press("Filter", user="a*b")
    assert (wrong.status, wrong.typed("Filter")["user"]) == (400, ["a*b"])

    newest = "SELECT max(time_us), 1, max(time_us), 7 FROM rolegate_decision"
    sql(tenants_service.url, f"INSERT INTO rolegate_decision_gap {newest}")
    assert "Some decisions were lost" in (await as_("adam").open("activity")).text
    assert [row["Verdict"] for row in table(await page.follow("Export"))].count("gap") == 1


async def test_a_call_is_shown_once_with_what_became_of_it(as_, rpc):
    olga, foreign = Caller("olga"), [("eve@rival.example", "read")]
    for call_id, outcome in (("a", "allowed"), ("b", "last_owner")):
        assert rpc.check(olga, "acme", "pay", call_id=call_id)
        assert not rpc.check(olga, "acme", "pay", call_id=call_id, resolved=foreign)
        rpc.report_outcome(olga, "acme", "pay", outcome, call_id=call_id)
    rpc.report_outcome(olga, "acme", "send", "tool_changed", call_id="c", argument="from")
    page = await as_("adam").open("activity")
    for words in (
        "1 allowed 2 refused",
        "It was refused eve@rival.example, and went on without it",
        "Refused The change would leave no owner",
        "send the argument from Refused The tool has changed",
    ):
        assert words in page.text
    assert [(row["Verdict"], row["Notes"]) for row in table(await page.follow("Export"))] == [
        ("tool_changed", ""),
        ("last_owner", ""),
        ("allowed", "went on without eve@rival.example"),
    ]


async def test_changes_are_listed_in_words_and_exported(as_, rpc):
    assert "Nothing has been changed yet" in (await as_("adam").open("history")).text
    olga = rpc.on_behalf_of(Caller("olga"), "acme")
    olga.set_member("mina", ["Viewer"])
    olga.grant("vera", "/docs/**", "read", kind="file")
    call(rpc, "RemoveMember", workspace="globex", user="mina")
    page = await as_("adam").open("history")
    assert "olga Removed mina has the role Member Added mina has the role Viewer" in page.text
    assert "vera may read the file /docs/**" in page.text and "Globex" not in page.text
    rows = table(await (await page.press("Filter", user="mina", period="hour")).follow("Export"))
    assert [(row["By"], row["Change"]) for row in rows] == [("olga", "removed"), ("olga", "added")]


async def test_each_refusal_leads_to_the_same_refusal_explained(tmp_path):
    settings = {"database": f"sqlite:///{tmp_path}/rolegate.db", "decision_log": "database"}
    async with AsyncEngine(company_policy(tmp_path / "policies"), **settings, timeout=20) as engine:
        narrow = {"workspace": "acme", "name": "k", "scopes": {"permissions": ["web:fetch"]}}
        key = Caller(token=(await call(engine, "CreateApiKey", user="kim", **narrow)).token)
        kim, olga, mine = Caller("kim"), Person(host(engine), "olga"), {"path": "/projects/a"}
        looked_up = {"resolved_objects": [("repo", "acme/site", "write")]}
        payroll = {"resolved_objects": [("file", "/p", "write")]}
        ceo = {"resolved": [("ceo@acme.example", "read")]}
        moving = {"source": "/projects/a", "destination": "/b"}
        for caller, tool, arguments, more, code, words in [
            (Caller("lee"), "read", mine, {}, "not_a_member", "If lee has the role Reader"),
            (
                kim,
                "read",
                {"path": "/pay"},
                {},
                "object_not_granted",
                "If kim may read the file /pay",
            ),
            (kim, "log", {"query": {"repo": "b/c"}}, {}, "object_not_granted", "the repo b/c"),
            (kim, "send", MAIL | {"from": "a@b.example"}, {}, "address_not_granted", "a@b.example"),
            (kim, "send", MAIL | {"files": [{"path": "/x"}]}, {}, "object_not_granted", "file /x"),
            (
                kim,
                "read",
                mine,
                looked_up,
                "object_not_granted",
                "may only read the repo acme/site",
            ),
            (kim, "file:///pay", {}, {"kind": "resource"}, "object_not_granted", "the file /pay"),
            (
                kim,
                "read",
                mine,
                payroll,
                "object_not_granted",
                "If kim may read and write the file /p.",
            ),
            (kim, "move", moving, {}, "object_not_granted", 'Not logged the argument "source"'),
            (kim, "send", MAIL, ceo, "address_not_granted", "If kim may read ceo@acme.example."),
            (key, "read", mine, {}, "missing_scope", "They need a wider key"),
            (kim, "shell", {}, {}, "tool_disabled", "INC-42"),
            (kim, "raed", {}, {}, "unknown_tool", 'did you mean "read"'),
            (kim, "erase", mine, {}, "confirmation_required", "has not confirmed"),
            (
                Caller(token="rgk_" + "a" * 43),
                "read",
                mine,
                {},
                "invalid_token",
                "needs a key or app",
            ),
        ]:
            decision = await engine.check(caller, "acme", tool, arguments, **more)
            assert decision.refusal.code == code
            activity = await olga.open("activity")
            newest = [link for link in activity.links if link["label"].startswith("Why was")]
            link = newest[min(5, activity.text.split("Newest first")[0].count("Why?") - 1)]
            why = await olga.get(link["href"])
            assert (why.status, words in why.text) == (200, True), why.text
            assert "That differs" not in why.text, why.text
