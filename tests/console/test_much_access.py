"""The pages of someone with more groups, apps or workspaces than one page shows."""

import pytest

from rolegate.embedded import AsyncEngine, Engine
from tests.console.support import Page, Person, host
from tests.mcp.oauth.support import APPS, Host, caller, query, submit, values, words
from tests.support import tenants
from tests.support.policies import append
from tests.support.rpc import call, tool_names
from tests.support.services import apply

pytestmark = pytest.mark.anyio

GROUPS = [f"team-{number:02}" for number in range(30)]
WORKSPACES = [f"shop-{number:03}" for number in range(110)]


@pytest.fixture(scope="module")
def rpc(tmp_path_factory):
    home = tmp_path_factory.mktemp("much")
    lines = [f"g, vera, group:{name}, acme" for name in GROUPS]
    lines += [f"g, group:{name}, role:Viewer, acme" for name in GROUPS]
    lines += [f"g, group:{GROUPS[-1]}, role:Billing, acme"]
    lines += [f"g, vera, role:Viewer, {name}" for name in WORKSPACES]
    append(tenants.write(home / "policies") / "roles.csv", "\n".join(lines))
    url = apply(f"sqlite:///{home}/rolegate.db", home / "policies")
    with Engine(database=url, rules="database", timeout=20) as engine:
        engine.url = url
        yield engine


@pytest.fixture
async def client(rpc):
    async with AsyncEngine(database=rpc.url, rules="database", timeout=20) as engine:
        yield engine


async def test_a_persons_groups_are_paged_and_no_role_is_hidden(client):
    olga = Person(host(client), "olga")
    members = await olga.open("members", search="vera")
    assert "Billing, Viewer through 20 more groups" in members.text
    assert GROUPS[10] not in members.text

    person = await olga.open("member", user="vera")
    removal = "Remove from the group {}".format
    assert removal(GROUPS[24]) in person.buttons
    assert removal(GROUPS[25]) not in person.buttons
    review = await (await person.follow("Next")).press(removal(GROUPS[-1]))
    assert f"Take vera out of the group {GROUPS[-1]}?" in review.text

    reach = await olga.open("reach", user="vera")
    assert "and in 21 more ways" in reach.text
    assert GROUPS[-1] not in reach.link_labels()
    assert "Billing" in (await reach.follow("Next roles")).link_labels()
    assert GROUPS[-1] in (await reach.follow("Next groups")).link_labels()


async def test_consent_finds_a_workspace_past_the_first_hundred_and_keeps_it(client, rpc):
    site, last = Host(client), WORKSPACES[-1]
    app, vera = await site.app(), site.browser("vera")
    url = await app.consent_url()
    page = await vera.get(url)
    assert values(page, "workspace") == ["acme", *WORKSPACES[:99]]
    assert "You belong to 11 more" in words(page)
    assert "None matches" in words(await vera.get(f"{url}&search=mall"))
    found = await vera.get(
        "/consent", params=Page(None, page).typed("Search") | {"search": "P-109"}
    )
    assert values(found, "workspace") == [last]

    answer = await submit(vera, str(found.url), decision="allow", workspace=last, access="all")
    tokens = (await app.exchange(query(answer)["code"])).json()
    assert tool_names(rpc, caller(tokens), last) == ["open"]
    assert values(await vera.get(await app.consent_url()), "workspace", checked=True) == [last]


async def test_connected_apps_are_paged_and_an_edit_stays_on_its_page(client, rpc):
    apps = [f"app-{number:02}" for number in range(27)]
    for app in reversed(apps):
        call(rpc, "ApproveApp", user="adam", app=app, workspaces=["acme"])
    adam = Host(client).browser("adam")
    first = await adam.get(APPS)
    second = await adam.get(Page(None, first).links[-1]["href"])
    assert (values(first, "remove"), values(second, "remove")) == (apps[:25], apps[25:])

    choice = {"workspace": "acme", "access": "some", "permission": "read"}
    saved = await submit(adam, APPS, app=apps[-1], action="narrow", **choice)
    assert values(await adam.get(saved.headers["location"]), "remove") == apps[25:]
    assert apps[-1] in words(await adam.get(APPS, params={"remove": apps[-1]}))
