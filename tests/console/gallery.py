"""Every page of the console: with much in it and the worst of names, and with nothing in it.

`python -m tests.console.gallery FOLDER` saves screenshots of them all, to look at.
"""

import asyncio
import sys
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

from rolegate.client import Caller
from rolegate.console._servers import Servers
from rolegate.embedded import AsyncEngine
from rolegate.mcp.proxy.settings import ServerStatus
from rolegate.v1.suspension_pb2 import SUSPENSION_SOURCE_ADMIN
from tests.console.support import path, served
from tests.support import company
from tests.support.browser import launched
from tests.support.policies import append, edit
from tests.support.rpc import call
from tests.support.services import apply

MARKUP = "<img src=x onerror=alert(1)>{{7|abs}}&amp;'/../"
PLACE, USER, ROLE, GROUP = (f"{MARKUP}{letter * 120}" for letter in "WURG")
FAR = datetime(2999, 1, 2, 9, 30, tzinfo=UTC)
ADMIN = """
[admin]
owner_role = "Owner"
view = "files:read"
members = "mail:send"
roles = "mail:send"
credentials = "mail:send"
audit = "mail:send"
"""
REFUND = """
[tools.refund]
requires = ["files:read"]
objects = { amount = "amount:write" }
limit = ["20/hour", "100/day"]
approval = { by = "mail:send", over = { amount = 100 } }
"""
OBJECTS = """\
p, role:Reader, *, amount, <=500, write
p, role:Reader, *, file, /home/{user}/**, write
p, role:Owner, *, amount, <=5000, write
"""


def company_policy(folder):
    append(company.write(folder) / "catalog.toml", ADMIN)
    return folder


def _with_refunds(folder):
    objects = 'amount = "number"\nfile = { type = "path", protected = ["/projects/payroll/**"] }'
    edit(folder / "catalog.toml", 'file = "path"', objects)
    append(folder / "catalog.toml", REFUND)
    append(folder / "objects.csv", OBJECTS)
    return folder


@asynccontextmanager
async def gallery(home):
    """Gives the URL of a site, at which olga owns a crowded workspace and a bare one."""
    policies = _with_refunds(company_policy(home / "policies"))
    database = apply(f"sqlite:///{home}/rolegate.db", policies)
    settings = {"database": database, "rules": "database", "decision_log": "database"}
    links = {"apps_url": "/account/apps", "verified_email": lambda _: None, "servers": _servers}
    async with AsyncEngine(**settings, timeout=60) as engine, served(engine, **links) as origin:
        await _crowd(engine)
        await engine.create_workspace("bare", "olga")
        yield origin


def _servers(workspace):
    statuses = [
        ServerStatus("files", "up"),
        ServerStatus("crm", "down", "cannot be reached", locked=False),
        ServerStatus("tracker", "unknown", changed=["close_issue", MARKUP]),
    ]
    return Servers(statuses if workspace == PLACE else [], "https://mcp.acme.example/mcp")


async def _crowd(engine):
    everything = {(kind, "*"): "write" for kind in ("file", "site")}
    await engine.create_workspace(PLACE, "olga", addresses={"*": "write"}, objects=everything)
    admin = engine.on_behalf_of(Caller("olga"), PLACE)
    await admin.create_role(ROLE, ["mail:send"], ["Reader"])
    await admin.set_member(f"group:{GROUP}", [ROLE])
    await admin.grant(f"group:{GROUP}", "/projects/**", "read", kind="file")
    await admin.set_member(USER, {ROLE: None, "Staff": FAR})
    await admin.add_to_group(USER, GROUP, until=FAR)
    await engine.set_profile(USER, PLACE, display_name=USER, email=f"{'e' * 99}@acme.example")
    await engine.set_profile("olga", PLACE, display_name="Olga Øst", email="olga@acme.example")
    await engine.record_sign_in("ida", PLACE, [GROUP], until=datetime.now(UTC) + timedelta(1))
    await admin.suspend("ida")
    for number in range(4):
        await admin.grant(USER, f"/{MARKUP[:-4]}/{'folder' * 20}/{number}/**", "write", kind="file")
    await admin.grant(USER, f"{'a' * 60}@{'b' * 60}.example", "read")
    for number in range(30):
        await admin.set_member(f"person-{number:02}@acme.example", ["Reader"])
    for number in range(7):
        await admin.create_role(f"Team {number}", ["web:fetch"])
    for user in (USER, "olga"):
        scopes = {"permissions": ["files:read", "mail:send"]}
        key = {"user": user, "workspace": PLACE, "name": USER, "scopes": scopes}
        token = (await call(engine, "CreateApiKey", **key, expire_time=FAR)).token
        await engine.check(
            Caller(token=token), PLACE, "read", {"path": f"/{MARKUP[:-4]}{'p' * 99}"}
        )
        note = f"{MARKUP}\nPay \u202e005\u202c to ana\u200b@acme.example.\n\n"
        note += "Thanks! " * 12 + "x" * 99
        refund = {"amount": 250, MARKUP: note, "lines": [{"sku": "A-1", "שם": "5"}]}
        await engine.check(Caller(token=token), PLACE, "refund", refund)
    for number in range(3):
        asked = await engine.check(
            Caller(f"person-0{number}@acme.example"), PLACE, "refund", {"amount": 120.5}
        )
        if number == 1:
            await admin.approve(asked.refusal.approval_id)
        elif number == 2:
            await admin.deny(asked.refusal.approval_id, reason=USER)
    await admin.grant(f"role:{ROLE}", "<=900", "write", kind="amount")
    await call(engine, "ApproveApp", user=USER, app="app-1", name=USER, workspaces=[PLACE])
    for user, tool in [(USER, ROLE), (USER, "shell"), ("person-01@acme.example", "move")] * 2:
        await engine.check(Caller(user), PLACE, tool, {})
    await admin.suspend(USER, reason=USER)
    await engine.suspend_person(USER, "*")
    for limits in ({}, {"name": USER, "prefixes": [USER], "domains": ["a.example", "b.example"]}):
        await call(
            engine, "CreateScimToken", workspace=PLACE, user_id_attribute="userName", **limits
        )
    for _ in range(9):
        await engine.check(Caller("olga"), PLACE, "read", {"path": "/a"})


async def tour(page, origin):
    """Leads the browser to each page in turn, and yields its name."""

    async def press(name):
        async with page.expect_navigation():
            await page.get_by_role("button", name=name, exact=True).click()

    async def unfold():
        await page.evaluate("document.querySelectorAll('details').forEach(d => d.open = true)")

    async def be(user):
        await page.context.add_cookies([{"name": "user", "value": user, "url": origin}])

    plain = ["members", "groups", "new-member", "roles", "new-role", "keys", "activity"]
    plain.append("suspensions")
    plain += ["invite", "invitations", "leave", "approvals", "servers"]
    await be("olga")
    for name, workspace in (("crowded", PLACE), ("bare", "bare")):
        for each in (*plain, "history", "why", "scim"):
            await page.goto(origin + path(each, workspace))
            yield f"{name}-{each}"
        for each, query in {
            "person": {"user": USER},
            "group": {"user": f"group:{GROUP}"},
            "role": {"name": ROLE},
        }.items():
            await page.goto(
                origin + path("role" if each == "role" else "member", workspace, **query)
            )
            await unfold()
            yield f"{name}-{each}"

    await page.goto(origin + path("reach", PLACE, user=USER))
    yield "reach"
    await page.goto(origin + path("member", PLACE, user=USER))
    await press("Remove from this company")
    yield "review-removal"
    await page.goto(origin + path("members", PLACE, search="person-", ticked="all"))
    await press("Change the ticked people")
    await unfold()
    yield "selected"
    await page.get_by_role("checkbox", name="Staff").check()
    await press("Review roles")
    yield "review-selected"
    await page.goto(origin + path("new-member", PLACE))
    await page.get_by_label("User ids").fill(f"OLGA\n{'e' * 99}@acme.example")
    await page.get_by_role("checkbox", name="Staff").check()
    await (
        page.get_by_role("group", name="When Staff ends").get_by_label("Ends").select_option("date")
    )
    await press("Review")
    yield "whom-meant"
    await page.goto(origin + path("member", PLACE, user="olga"))
    await press("Remove every site")
    yield "review-last-grant"
    await page.goto(origin + path("suspend", PLACE, user=USER))
    yield "review-suspension"
    await page.goto(origin + path("resume", PLACE, user=USER, source=SUSPENSION_SOURCE_ADMIN))
    yield "review-resumption"
    await page.goto(origin + path("role", PLACE, name="Reader"))
    await unfold()
    await press("Review")
    yield "form-error"
    await page.get_by_label("Change files").check()
    await press("Review")
    yield "review-role"
    await page.goto(origin + path("role", PLACE, name="Reader"))
    await page.get_by_text("Grant an amount").click()
    await page.get_by_role("combobox", name="Amount").fill("<=750")
    await press("Review grant")
    yield "review-role-grant"
    await page.goto(origin + path("why", PLACE, user="olga", tool="refund", **{"arg.amount": 250}))
    yield "why-approval"
    await page.goto(origin + path("keys", PLACE))
    await page.get_by_role("link", name="Revoke").first.click()
    await page.get_by_text("Revoke this key?").wait_for()
    yield "revoke"
    await page.goto(origin + path("keys", PLACE, ticked="all"))
    await press("Revoke the ticked ones")
    yield "revoke-several"
    for number, tool in enumerate(("move", "read")):
        await page.goto(origin + path("activity", PLACE, tool=tool, refused="yes"))
        await page.get_by_role("link", name="Why was").last.click()
        await page.get_by_text("What would allow it").wait_for()
        yield f"why-{number}"
    await page.goto(f"{origin}/admin")
    yield "start"
    await page.goto(f"{origin}/admin/account/keys")
    yield "account"
    await press("Make a key")
    await page.get_by_label("Only what I choose").check()
    yield "new-key"
    await page.get_by_label("Name").fill(USER)
    await page.get_by_label("Read files").check()
    await press("Make the key")
    yield "secret"
    await page.goto(f"{origin}/admin/account/keys")
    await page.get_by_role("link", name="Revoke").first.click()
    await page.get_by_text("Revoke this key?").wait_for()
    yield "revoke-own"

    await page.goto(origin + path("invite", PLACE, user=MARKUP) + "&user=zoe")
    await unfold()
    await page.get_by_role("checkbox").first.check()
    await page.get_by_label("Address or object").first.fill("help@acme.example")
    yield "invite-with-grant"
    await press("Review")
    yield "review-invitations"
    await press("Make the links")
    yield "invited"
    link = await page.get_by_label("Link for zoe").input_value()
    await page.goto(origin + path("invitations", PLACE))
    yield "invitations"
    await page.goto(f"{origin}/admin/join")
    yield "join"
    await page.get_by_role("textbox").fill(link)
    await press("Continue")
    yield "not-accepted"
    await be("zoe")
    await page.reload()
    yield "accept"

    await be("stranger")
    for name, where in {"start": "/admin", "account": "/admin/account/keys"}.items():
        await page.goto(origin + where)
        yield f"bare-{name}"
    await page.goto(origin + path("members", PLACE))
    yield "refused"


async def main(folder):
    with TemporaryDirectory() as home:
        async with gallery(Path(home)) as origin, launched() as browser:
            for width, scheme in product((1200, 360), ("light", "dark")):
                size = {"width": width, "height": 500}
                page = await browser.new_page(viewport=size, color_scheme=scheme)
                async for name in tour(page, origin):
                    file = folder / f"{width}-{scheme}-{name}.png"
                    await page.screenshot(path=file, full_page=True)


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1])))
