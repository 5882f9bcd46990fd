"""Follows every link and presses every button of the console, as each kind of visitor.

It knows nothing of the pages' wording, so a new page needs only a link that leads to it.
"""

import re
from collections import deque
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta
from functools import cache
from html.parser import HTMLParser
from typing import NamedTuple

import httpx2
import pytest

from rolegate.client import Caller
from rolegate.console._console import operator_site
from rolegate.console._servers import Servers
from rolegate.embedded import AsyncEngine
from rolegate.model.catalog import TASKS
from tests.console.support import ORIGIN, host
from tests.support.rpc import call
from tests.support.services import apply

pytestmark = pytest.mark.anyio

EACH_TASK = "\n".join(f'{task} = "{task}"' for task in TASKS)
CATALOG = f"""\
groups = true

[permissions]
use = "Use the tools"
approve = "Approve refunds"
{EACH_TASK}

[admin]
owner_role = "Owner"
{EACH_TASK}

[objects]
amount = "number"
file = {{ type = "path", protected = ["/payroll/**"] }}

[tools.send]
requires = ["use"]
addresses = {{ from = "write" }}
objects = {{ attachment = "file:read" }}
limit = "20/hour"

[tools.refund]
requires = ["use"]
objects = {{ amount = "amount:write" }}
approval = {{ by = "approve", over = {{ amount = 10 }} }}
"""
ROLES = """\
p, role:Owner, *, *
p, role:Member, *, use
p, role:Clerk, acme, approve
g, role:Clerk, role:Member, acme
g, role:Admin, role:Member, *
g, olga, role:Owner, acme
g, adam, role:Admin, acme
g2, tia, role:Admin, acme, 2900-01-01
g, group:admins, role:Admin, acme
g, group:support, role:Member, acme
g2, mina, group:support, acme, 2950-01-01
g, mina, role:Member, acme
g, sue, role:Clerk, acme
g, view-members, role:only-view, acme
g, view-members, role:only-members, acme
g, view-roles, role:only-view, acme
g, view-roles, role:only-roles, acme
""" + "".join(
    f"p, role:Admin, *, {task}\np, role:only-{task}, *, {task}\ng, {task}, role:only-{task}, acme\n"
    for task in TASKS
)
ADDRESSES = """\
p, olga, acme, *@acme.example, write
p, adam, acme, help@acme.example, read
p, tia, acme, *@acme.example, write
p, mina, acme, ceo@acme.example, write
p, group:support, acme, help@acme.example, write
p, group:support, acme, returns@acme.example, read
"""
OBJECTS = """\
p, olga, acme, file, *, write
p, olga, acme, amount, 0..900, write
p, tia, acme, file, *, write
p, mina, acme, file, /payroll/**, read
p, group:support, acme, file, /docs/**, read
p, role:Member, *, amount, 0..100, write
p, role:Clerk, acme, file, /home/{user}/**, write
"""
ASSERTED = {"gus": ["admins"]}  # he has no line of his own
OPERATOR = "the operator"
VISITORS = [
    *(("database", user) for user in ("olga", "adam", "tia", "gus", "mina", OPERATOR)),
    *(("database", user) for user in (*TASKS, "view-members", "view-roles")),
    ("files", "olga"),
]
# What goes into an empty field of that name.
TYPED = dict.fromkeys(("user", "name", "other"), "newcomer") | {"object": "help@acme.example"}
# Whose pages differ enough for each to be seen. One stands for all the other people and roles.
NOTABLE = {"olga", "mina", "tia", "sue", "ida", "group:support", "Owner", "Clerk"}
ABOUT_ONE = ("/member", "/reach", "/role")
CONTROLS = re.compile(r"</?(?:form|select)\b[^>]*>|<(?:a|input|textarea|option|button)\b[^>]*>")
READS = ("List", "Get", "Who", "Preview", "Explain", "Summarize")


class WouldSave(Exception):
    pass


class ReadOnlyEngine(AsyncEngine):
    """Once it is `sealed`, a request that would change something raises instead."""

    sealed = False

    async def call(self, method, request, **settings):
        reads = request.DESCRIPTOR.name.startswith(READS) or getattr(request, "dry_run", False)
        if self.sealed and not reads:
            raise WouldSave
        return await super().call(method, request, **settings)


@asynccontextmanager
async def filled(home, rules):
    """An engine with something for every page to show."""
    (policies := home / "policies").mkdir()
    (policies / "catalog.toml").write_text(CATALOG)
    for name, text in (("roles", ROLES), ("addresses", ADDRESSES), ("objects", OBJECTS)):
        (policies / f"{name}.csv").write_text(text)
    database = f"sqlite:///{home}/rolegate.db"
    if rules == "database":
        database, policies = apply(database, policies), None
    settings = {"database": database, "rules": rules, "decision_log": "database", "timeout": 60}
    async with ReadOnlyEngine(policies, **settings) as engine:
        olga = engine.on_behalf_of(Caller("olga"), "acme")
        for user in ("mina", "newcomer"):
            await engine.set_profile(user, "acme", display_name="A Name", email="a@acme.example")
        soon = datetime.now(UTC) + timedelta(1)
        await engine.record_sign_in("ida", "acme", ["support"], until=soon)
        await engine.create_scim_token("acme", user_id="userName")
        await olga.suspend("sue", reason="On leave")
        if rules == "database":
            engine.invitation = (await olga.invite(["Member"], user="zoe")).secret
        await call(engine, "ApproveApp", user="mina", app="app", name="App", workspaces=["acme"])
        for user in ("olga", "adam", "mina"):
            key = await call(engine, "CreateApiKey", user=user, workspace="acme", name="Key")
        for caller, tool, arguments in (
            (Caller(token=key.token), "refund", {"amount": 50}),
            (Caller("mina", app="app"), "refund", {"amount": 500}),
            (Caller("mina"), "send", {"from": "sales@acme.example", "attachment": "/docs/a"}),
            (Caller("mina"), "send", {"from": "help@acme.example", "attachment": "/docs/a"}),
            (Caller("audit"), "refund", {"amount": 5}),
            (Caller("stranger"), "refund", {"amount": 5}),
            (Caller("sue"), "refund", {"amount": 5}),
        ):
            await engine.check(caller, "acme", tool, arguments)
        engine.sealed = True
        yield engine


@pytest.fixture(scope="module")
async def engines(tmp_path_factory):
    async with (
        filled(tmp_path_factory.mktemp("database"), "database") as database,
        filled(tmp_path_factory.mktemp("files"), "files") as files,
    ):
        yield {"database": database, "files": files}


class Step(NamedTuple):
    """A link, or a form with one of its buttons."""

    kind: str  # "link", "get" or "post"
    url: httpx2.URL
    fields: tuple[tuple[str, str], ...] = ()
    button: tuple[str, ...] = ()
    found_on: object = None

    @property
    def traits(self):
        """A step is taken only if it has a trait that no earlier one had."""
        query = dict(self.fields if self.kind == "get" else self.url.params)
        subject = query.get("user") or query.get("name") or ""
        if self.kind == "post":
            does = [value for name, value in self.fields if name in ("action", "step")]
            traits = [(subject.startswith("group:"), *does)]
        else:
            traits = [bool(query.keys() - {"workspace"}), *query, query.get("code")]
            if self.kind == "link" and subject in NOTABLE and self.url.path.endswith(ABOUT_ONE):
                traits.append(subject)
        return {(self.url.path, self.button, trait) for trait in traits}


class Offered(HTMLParser):
    """The steps that a page offers. A form goes as it stands, and again filled in a little."""

    def __init__(self, response):
        super().__init__()
        self.url, self.links, self.forms, self.controls = response.url, [], {}, []
        self._form = self._select = None
        self.feed("".join(CONTROLS.findall(response.text)))  # the rest would take most of the time

    def handle_starttag(self, tag, attributes):
        given = dict(attributes)
        if tag == "a":
            self.links.append(given["href"].partition("#")[0])
        elif tag == "form":
            self._form = given.get("id", len(self.forms))
            self.forms[self._form] = given
        elif tag == "option" and self._select:
            if "selected" in given or "value" not in self._select:
                self._select["value"] = given.get("value", "")
        elif tag in ("input", "textarea", "select", "button") and "disabled" not in given:
            self.controls.append(control := {"tag": tag, "form": self._form} | given)
            self._select = control if tag == "select" else None

    def handle_endtag(self, tag):
        self._form = None if tag == "form" else self._form
        self._select = None if tag == "select" else self._select

    def steps(self, followed):
        for href in self.links:
            if (key := (href, href.startswith(("http", "/")) or self.url.path)) not in followed:
                followed.add(key)
                yield Step("link", self.url.join(href), found_on=self.url)
        for key, form in self.forms.items():
            fields, unticked, buttons = [], {}, []
            for one in (one for one in self.controls if one["form"] == key):
                pair = one.get("name"), one.get("value") or ""
                if one["tag"] == "button":
                    buttons.append((one, [pair] if pair[0] else []))
                elif one.get("type") == "checkbox" and "checked" not in one:
                    unticked[pair[0]] = pair
                elif pair[0] and (one.get("type") != "radio" or "checked" in one):
                    fields.append(pair)
            filled_in = [(name, value or TYPED.get(name, "")) for name, value in fields]
            filled_in += unticked.values()
            for button, pressed in buttons:
                action = button.get("formaction", form.get("action"))
                url = self.url.join(action) if action else self.url
                method = button.get("formmethod", form.get("method", "get"))
                for variant, sent in (("as it stands", fields), ("filled in", filled_in)):
                    if sent is fields or sent != fields:
                        name = (variant, *(name for name, _ in pressed))
                        yield Step(method, url, (*sent, *pressed), name, self.url)


async def crawl(http, start):
    """Returns the faults that it found, and the paths that answered."""
    faults, queue = [], deque([start])
    reached, followed, seen = set(), set(), set()
    while queue:
        step = queue.popleft()
        fields = httpx2.QueryParams(step.fields)
        try:
            if step.kind == "post":
                response = await http.post(step.url, data={n: fields.get_list(n) for n in fields})
            else:
                response = await http.get(step.url, params=fields if step.kind == "get" else None)
        except WouldSave:
            continue
        except Exception as error:
            faults.append(f"{error!r} from {step}")
            continue
        if response.is_server_error or (step.kind == "link" and response.is_error):
            faults.append(f"{response.status_code} from {step}")
        reached |= {one.url.path for one in (*response.history, response) if not one.is_error}
        if "html" in response.headers["content-type"]:
            for offered in Offered(response).steps(followed):
                if offered.url.host == start.url.host and not offered.traits <= seen:
                    seen |= offered.traits
                    queue.append(offered)
    return faults, reached


@cache  # so that its templates are compiled once
def console(engine):
    return host(
        engine,
        groups=lambda request: ASSERTED.get(request.cookies["user"], ()),
        verified_email=lambda _: None,
        servers=lambda _: Servers([], f"{ORIGIN}/mcp"),
    )


def browser(app, user):
    transport = httpx2.ASGITransport(app)
    return httpx2.AsyncClient(transport=transport, cookies={"user": user}, follow_redirects=True)


@pytest.mark.parametrize(("rules", "user"), VISITORS)
async def test_all_that_a_page_offers_works(engines, rules, user):
    engine = engines[rules]
    app, url = console(engine), f"{ORIGIN}/admin"
    if user == OPERATOR:
        app, url = operator_site(engine, "http://127.0.0.1:1", "root", delegated=False)
    async with browser(app, user) as http:
        faults, reached = await crawl(http, Step("link", httpx2.URL(url)))
    assert not faults, "\n".join(faults)
    if rules == "database" and user in ("olga", OPERATOR):
        missed = {one.path.rpartition("/")[2] for one in app.routes if one.path not in reached}
        # Only an invitation's link leads to olga's two. The operator cannot use the other two.
        assert missed <= ({"join", "invitation"} if user == "olga" else {"invite", "leave"})


async def test_an_invitations_link_leads_to_pages_that_work(engines):
    engine = engines["database"]
    pasted = Step("post", httpx2.URL(f"{ORIGIN}/admin/join"), (("link", engine.invitation),))
    async with browser(console(engine), "zoe") as http:
        faults, reached = await crawl(http, pasted)
    assert not faults, "\n".join(faults)
    assert {"/admin/join", "/admin/invitation"} <= reached
