"""Nothing that a workspace's admin reads uses the words of policy files, flags or requests."""

import csv
import io
import re
from datetime import UTC, datetime, timedelta
from html import unescape

import pytest

from rolegate.client import Caller, RolegateError
from rolegate.client.requests import admin_request
from rolegate.console import _words
from rolegate.console._screen import Admin
from rolegate.embedded import AsyncEngine
from rolegate.model import events, plain_events
from rolegate.v1.account_pb2 import CreateApiKeyRequest
from tests.console import shop
from tests.console.browsing import press, unfold
from tests.console.support import Person, host, path
from tests.support.policies import append, edit
from tests.support.processes import ROOT
from tests.support.services import apply

pytestmark = pytest.mark.anyio

JARGON = re.compile(
    r"""\b(role|group):\w | \b(p|g2?),\ \w | "\*" | (?<!\w)--[a-z] | \.(csv|toml)\b
    | \d{4}-\d\d-\d\dT | \b[a-z]+_[a-z]+\b | \b[a-z]+:(make|approve|read|all)\b | \?\[\] | \d/hour
    | \b(no\ lines?|catalog|scopes?|allowlist|assert\w+|front\ end|SCIM|Casbin|is\ public)\b
    | \b(Set|Remove|Grant|Revoke|Update|Create)[A-Z] | \b(DOMAIN|FOLDER|PARENT|HOST|HIGH)\b""",
    re.VERBOSE,
)
SOON = datetime.now(UTC) + timedelta(days=2)
MORE_ROLES = """\
g, group:clerks, role:Clerk, acme
g, group:seniors, role:Senior, acme
g2, ida, group:clerks, acme, 2900-01-01
g2, ed, role:Clerk, acme, 2020-01-01
"""
ATTACH = """
[tools.attach]
requires = ["files:read"]
objects = { "files[].path" = "file:read", "cover?" = "file:read:shallow" }
confirm = true

[tools.help]
public = true

[tools.old]
requires = ["files:read"]
disabled = "retired"
"""


def jargon(text):
    return [text[max(found.start() - 40, 0) : found.end() + 20] for found in JARGON.finditer(text)]


def read(page):
    """What the admin reads, but for ids and the quotation of what an agent is told."""
    body = re.sub(r'(?s)<style.*?</style>|<span class="quoted">.*?</span>', "", page.response.text)
    return re.sub(r"\b(key|rgk|inv)_\w+|\s+", " ", unescape(re.sub("<[^>]*>", " ", body)))


def policy(folder):
    """The shop, with ids for its permissions that cannot pass for plain words."""
    catalog, roles = shop.write(folder) / "catalog.toml", folder / "roles.csv"
    ids = {"refund": "refunds:make", "approve": "refunds:approve", "read": "files:read"}
    for old, new in (ids | {"manage": "shop:all"}).items():
        pattern = rf'(?m)^{old}(?= = )|"{old}"'
        catalog.write_text(re.sub(pattern, f'"{new}"', catalog.read_text()))
        roles.write_text(roles.read_text().replace(f"*, {old}\n", f"*, {new}\n"))
    append(roles, MORE_ROLES)
    append(folder / "objects.csv", "p, group:clerks, acme, file, /shop/**, read\n")
    return folder


async def test_the_steps_of_why_and_the_history(tmp_path):
    folder = policy(tmp_path / "policies")
    database = apply(f"sqlite:///{tmp_path}/rolegate.db", folder)
    append(folder / "catalog.toml", ATTACH + '\n[keys]\nmax_age = "90d"\n')
    edit(folder / "catalog.toml", 'audit = "shop:all"', 'audit = "files:read"')
    async with AsyncEngine(database=apply(database, folder), rules="database") as engine:
        request = CreateApiKeyRequest(user="kim", workspace="acme", name="nightly")
        request.scopes.permissions.append("files:read")
        key = (await engine.call(engine.accounts.CreateApiKey, request)).key
        owner = engine.on_behalf_of(Caller("olga"), "acme")
        await owner.invite(["Clerk"], user="zoe")
        olga = Person(host(engine), "olga")
        pages = [await olga.open(name) for name in ("history", "roles", "members", "keys")]
        export = (await olga.open("history.csv")).response.text
        history = "\n".join(row["What"] for row in csv.DictReader(io.StringIO(export)))
        assert "only “Read files”" in history and "2 per hour" in history
        assert jargon(re.sub(r"key_\w+", "", history)) == []
        for user, tool, fields in [
            ("ida", "open", {"arg.path": "/shop/a"}),
            ("ida", "open", {"arg.path": "/srv/payroll/a"}),
            ("ida", "permission:refunds:approve", {}),
            ("ida", "refund", {"arg.amount": "250"}),
            ("ed", "refund", {"arg.amount": "9000"}),
            ("zoe", "tip", {"groups": "seniors\nclerk", "arg.cents": "1"}),
            ("kim", "attach", {"arg.cover?": "relative"}),
            ("kim", "refund", {"via": f"key:{key.id}", "arg.amount": "1"}),
            ("kim", "open", {"via": "app:gone"}),
            ("kim", "open", {"kind": "nothing", "object": "x"}),
            *(("kim", tool, {}) for tool in ("help", "old", "opn")),
        ]:
            pages.append(await olga.open("why", user=user, tool=tool, **fields))
            assert "Passed" in pages[-1].text or "Failed" in pages[-1].text or "kind" in fields
    assert [found for page in pages for found in jargon(read(page))] == []


def test_each_event_about_the_directory_an_app_or_a_provider():
    plain = {"workspace": "acme", "user": "kim", "id": "7", "app": "a", "group": "sales"}
    for type_name, fields in {
        "in_group": {"source": "scim", "until": SOON},
        "managed_group": {},
        "tokens_revoked": {"oauth": True, "reason": "the person signed out"},
        "scim_token": {"name": "Okta", "user_id_attribute": "userName"},
        "scim_token_rotated": {},
        "scim_disconnected": {},
        "invalid_row": {"text": "p, role:Clerk"},
        "renamed_permission": {"old": "files:all", "new": "files:read"},
    }.items():
        kind = events.TYPES[type_name]
        known = {name: plain[name] for name in kind.__dataclass_fields__ if name in plain}
        shown = plain_events.words(kind(**known, **fields), {"files:read": "Read"}, redacted=True)
        assert (jargon(shown), bool(jargon(kind(**known, **fields).words()))) == (
            [],
            type_name != "tokens_revoked",
        )


@pytest.mark.parametrize(
    ("admin", "method", "fields", "says"),
    [
        ("olga", "SetMember", {"user": "vera", "roles": ["Veiwer"]}, 'did you mean "Viewer"?'),
        ("olga", "SetMember", {"user": "vera"}, "remove them"),
        ("olga", "SetMember", {"user": "tia", "roles": ["Billing"]}, "Say when"),
        ("adam", "SetMember", {"user": "vera", "roles": ["Owner"]}, "cannot give the role"),
        ("tia", "SetMember", {"user": "vera", "roles": ["Admin"]}, "until 1 Jan 2900"),
        ("tia", "AddGroupMember", {"user": "vera", "group": "admins"}, "the group admins"),
        ("olga", "AddGroupMember", {"user": "vera", "group": "a", "expire_time": {}}, "The end"),
        ("olga", "GrantObject", {"user": "vera", "kind": "address", "object": "x"}, "one address"),
        ("olga", "GrantObject", {"user": "vera", "kind": "file", "object": "x"}, "whole path"),
        ("olga", "CreateRole", {"name": "Viewer", "permissions": ["bill"]}, "already"),
        ("olga", "CreateRole", {"name": "viewer", "permissions": ["bill"]}, "only in case"),
        ("olga", "CreateRole", {"name": "New", "permissions": ["zzz"]}, "no permission"),
        ("olga", "CreateRole", {"name": "New", "includes": ["New"]}, "cycle"),
        ("olga", "UpdateRole", {"name": "Viewer", "permissions": ["bill"]}, "built in"),
        ("olga", "UpdateRole", {"name": "Gone", "permissions": ["bill"]}, "no role named"),
        ("olga", "DeleteRole", {"name": "Viewer"}, "built in"),
        ("olga", "ListMembers", {"page_token": "?"}, "first page"),
        ("vera", "ListMembers", {}, "Your role"),
    ],
)
async def test_the_errors_of_the_service(account_client, admin, method, fields, says):
    access = {"access": "ACCESS_READ"} if method == "GrantObject" else {}
    request = admin_request(method, workspace="acme", **fields, **access)
    with pytest.raises(RolegateError) as caught:
        await Admin(account_client, Caller(admin)).send(request)
    shown = _words.sentence(caught.value)
    assert (says in shown, jargon(shown)) == (True, []), shown


async def test_a_form_and_why_in_a_browser(page, site):
    await page.goto(site + path("new-role"))
    await page.get_by_label("Name").fill("Viewer")
    await page.get_by_label("Pay").check()
    await press(page, "Review")
    error = await page.get_by_role("alert").inner_text()
    assert error == "There is a role named Viewer already."

    await page.goto(site + path("why", user="tia", tool="pay", groups="admins"))
    await unfold(page)
    steps = await page.get_by_role("list", name="Steps").inner_text()
    assert "pay requires “Pay”" in steps and jargon(steps) == []


def test_every_code_that_a_front_end_reports_has_words():
    source = "".join(file.read_text() for file in (ROOT / "service").rglob("*.py"))
    codes = set(re.findall(r'\brefused\(\s*"(\w+)"', source))
    assert "account_not_connected" in codes
    assert [code for code in codes if _words.reason(code) == "Refused"] == []
