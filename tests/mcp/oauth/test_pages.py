"""What the two pages show, and which posts they take."""

import re
from datetime import UTC, datetime

import pytest

from rolegate.store.sql import schema
from rolegate.store.sql.database import Database
from rolegate.store.sql.urls import default_url
from tests.mcp.oauth.support import ALLOW, APPS, Host, caller, query, submit, values, words
from tests.mcp.support import demoted, edited
from tests.support.oauth import approval
from tests.support.rpc import call, tool_names, verdict

pytestmark = pytest.mark.anyio

VIEWER = ["emails:read", "templates:read", "contacts:read"]


@pytest.fixture
def rpc(account_service):
    return account_service.rpc


async def test_consent_offers_nothing_beyond_the_role(host, rpc):
    app, vera = await host.app(), host.browser("vera")
    url = await app.consent_url()
    page = await vera.get(url)
    assert (values(page, "workspace"), values(page, "permission")) == (["acme"], VIEWER)
    assert "sendEmail" not in page.text
    for choice, complaint in [
        ({"access": "some", "permission": ["emails:read", "emails:send"]}, "not available"),
        ({"workspace": ["acme", "globex"]}, "not available"),
        ({"access": None}, "not available"),
        ({"workspace": None}, "Choose at least one mailbox"),
        ({"workspace": [f"w{n}" for n in range(101)]}, "at most 100"),
        ({"access": "some"}, "Choose at least one permission"),
    ]:
        page = await submit(vera, url, **ALLOW | choice)
        assert page.status_code == 400
        assert complaint in words(page)
    assert approval(rpc, app.id, "vera") is None


@pytest.mark.parametrize("access", ["all", "read"])
async def test_tools_shown_for_a_choice_are_those_that_it_opens(host, rpc, access):
    app = await host.app()
    url = await app.consent_url()
    option = (await host.browser().get(url)).text.split(f'value="{access}"')[1].split("</ul>")[0]
    shown = [part.partition("<")[0] for part in option.split("<code>")[1:]]
    assert shown == tool_names(rpc, caller(await app.connect(url, access=access)))
    assert ("sendEmail" in shown) == (access == "all")


async def test_catalog_says_what_counts_as_reading(host, account_service):
    app, catalog = await host.app(), account_service.policies / "catalog.toml"
    with edited(catalog, '  "contacts:read",\n', ""):
        tokens = await app.connect(access="read", workspace="globex")
    assert tokens["scope"] == "emails:read templates:read"


async def test_read_only_is_not_preselected_if_it_opens_no_tool(host, account_service):
    url, catalog = await (await host.app()).consent_url(), account_service.policies / "catalog.toml"
    page = await host.browser().get(url)
    assert values(page, "access", checked=True) == ["read"]
    assert "would get none" not in words(page)
    text = catalog.read_text()
    with edited(catalog, text, re.sub(r"requires = \[.+?]", 'requires = ["emails:send"]', text)):
        page = await host.browser().get(url)
    assert values(page, "access", checked=True) == []
    assert "Read only It would get none" in words(page)


async def test_app_that_names_permissions_is_offered_only_those(host):
    app = await host.app()
    url = await app.consent_url(scope="emails:send billing:write offline_access")
    page = await host.browser().get(url)
    assert values(page, "permission") == ["emails:send"]
    assert values(page, "access", checked=True) == ["some"]
    assert (await app.connect(url))["scope"] == "emails:send"


async def test_with_nothing_to_give_there_is_only_deny(host):
    app = await host.app()
    for user, scope, why in (("nobody", None, "no mailbox"), ("vera", "emails:send", "nothing")):
        url = await app.consent_url(scope=scope)
        page = await host.browser(user).get(url)
        assert values(page, "decision") == ["deny"]
        assert why in words(page)
        assert (await submit(host.browser(user), url, **ALLOW)).status_code == 400


async def test_consenting_again_starts_from_the_last_choice(host):
    app = await host.app()
    await app.connect(workspace="globex", access="some", permission="emails:read")
    page = await host.browser().get(await app.consent_url())
    checked = [values(page, name, checked=True) for name in ("workspace", "access", "permission")]
    assert checked == [["globex"], ["some"], ["emails:read"]]
    assert "approved this app before" in words(page)


@pytest.mark.parametrize(
    ("scope", "access"),
    [(None, "read"), (None, "all"), ("emails:read emails:send", "all"), ("emails:read", "all")],
)
async def test_consenting_again_names_the_choice_as_it_was_made(host, scope, access):
    app = await host.app()
    both = {"workspace": ["acme", "globex"]}
    await app.connect(await app.consent_url(scope=scope), access=access, **both)
    page = await host.browser().get(await app.consent_url(scope=scope))
    assert values(page, "access", checked=True) == [access]
    assert values(page, "workspace", checked=True) == both["workspace"]


async def test_consent_ticks_nothing_when_every_earlier_workspace_is_lost(host, account_service):
    app, roles = await host.app(), account_service.policies / "roles.csv"
    await app.connect()
    with edited(roles, "g, mina, role:Member, acme", "g, mina, role:Member, initech"):
        page = await host.browser().get(await app.consent_url())
    assert values(page, "workspace", checked=True) == []
    assert "It is on hold in acme" in words(page)


async def test_no_default_is_asked_for_or_taken(host, rpc):
    app = await host.app()
    assert not values(await host.browser().get(await app.consent_url()), "default")
    for workspaces, default in [(["acme", "globex"], ""), (["globex"], "globex")]:
        tokens = await app.connect(workspace=workspaces, default="acme")
        assert rpc.who_am_i(caller(tokens)).default_workspace == default


async def test_held_app_is_shown_and_restored_once_the_person_is_back(host, rpc, account_service):
    app, roles, mina = await host.app(), account_service.policies / "roles.csv", host.browser()
    tokens = await app.connect()
    restore = {"action": "restore", "app": app.id, "workspace": "acme"}
    with edited(roles, "g, mina, role:Member, acme", "g, mina, role:Member, initech"):
        page = await mina.get(APPS)
        assert "On hold in acme" in words(page) and "restore" not in values(page, "action")
        assert (await submit(mina, APPS, **restore)).status_code == 400
    assert "restore" in values(await mina.get(APPS), "action")
    assert verdict(rpc, caller(tokens)) == "workspace_not_allowed"
    await submit(mina, APPS, **restore)
    shown = words(await mina.get(APPS))
    assert "is restored" in shown and "hold in" not in shown
    assert verdict(rpc, caller(tokens)) == "allowed"


@pytest.mark.parametrize("decision", ["allow", "deny"])
async def test_only_the_same_answer_from_the_same_person_and_browser_repeats(host, rpc, decision):
    app, mina = await host.app(), host.browser()
    url, form = await app.consent_url(), ALLOW | {"decision": decision, "access": "read"}
    # Another open request gives each browser a token, since this one's page is gone.
    other = await app.consent_url()
    answers = [query(await submit(mina, other, url, **form)) for _ in "12"]
    assert [answer.get("error") for answer in answers] == [
        None if decision == "allow" else "access_denied"
    ] * 2
    approved = approval(rpc, app.id)
    switched = host.browser("olga")
    switched.cookies["__Host-rolegate_csrf"] = mina.cookies["__Host-rolegate_csrf"]
    for browser, change in [
        (host.browser(), {}),
        (switched, {}),
        (mina, {"decision": "allow", "access": "all"}),
        (mina, {"decision": "deny" if decision == "allow" else "allow"}),
    ]:
        assert (await submit(browser, other, url, **form | change)).status_code == 404
    assert (await mina.get(url)).status_code == 404
    assert approval(rpc, app.id) == approved


async def test_notice_names_the_app_once_and_only_to_its_person(host):
    app, mina, olga = await host.app(client_name="<b>Mailer"), host.browser(), host.browser("olga")
    await app.connect()
    answer = await submit(mina, APPS, action="remove", app=app.id)
    assert answer.headers["location"] == host.oauth.apps_url
    for name in ("__Host-rolegate_csrf", "__Host-rolegate_notice"):
        olga.cookies[name] = mina.cookies[name]
    assert "removed" not in words(await olga.get(APPS, params={"done": "remove"}))
    assert "<b>Mailer is removed" in words(await mina.get(APPS))
    assert "removed" not in words(await mina.get(APPS))


async def test_namesakes_and_signed_out_apps_can_be_told_apart(host, rpc):
    live, gone = await host.app(), await host.app()
    await live.connect()
    await gone.post("/revoke", token=(await gone.connect())["access_token"])
    call(rpc, "ApproveApp", user="mina", app="by-rpc", name="Backup", workspaces=["acme"])
    cards = words(await host.browser().get(APPS)).split(" Remove ")
    titles = ["Backup", f"Assistant ({live.id[-6:]})", f"Assistant ({gone.id[-6:]})"]
    assert all(map(str.endswith, cards, titles))
    assert ["Signed out" in card for card in cards[1:]] == [False, False, True]
    assert ["Last token" in card for card in cards[1:]] == [False, True, False]


async def test_read_only_app_stays_so_in_words_after_a_demotion(host, account_service):
    await (await host.app()).connect(access="read")
    with demoted(account_service):
        shown = words(await host.browser().get(APPS))
    assert "May do Read only" in shown
    assert "If your role comes to allow it: See rules, See members" in shown


async def test_request_is_answered_once_and_only_allow_allows(host, rpc):
    app, mina = await host.app(), host.browser()
    url = await app.consent_url()
    token = values(await mina.get(url), "csrf_token")[0]
    assert query(await submit(mina, url, **ALLOW | {"decision": None}))["error"] == "access_denied"
    assert (await mina.post(url, data=ALLOW | {"csrf_token": token})).status_code == 404
    assert approval(rpc, app.id) is None


@pytest.mark.parametrize(
    ("uri", "shown"),
    [
        ("https://mail.example.other.example:8443/mail.example", "mail.example.other.example:8443"),
        ("https://mаil.example/", "xn--mil-6cd.example"),
        ("http://localhost:1/", "a program on your device, at localhost:1"),
        ("app://mail.example/", "whichever program opens app: links"),
    ],
)
async def test_consent_names_where_the_code_really_goes(host, uri, shown):
    app = await host.app(redirect_uris=[uri])
    page = await host.browser().get(await app.consent_url(redirect_uri=uri))
    assert f"Returns to {shown} " in words(page)


async def test_stranger_is_sent_to_sign_in_and_back(host):
    url = await (await host.app()).consent_url()
    for page in (url, host.oauth.apps_url):
        for method in ("GET", "POST"):
            answer = await host.http.request(method, page, headers={"Host": "other.example"})
            assert answer.headers["location"].startswith("/login?")
            assert query(answer) == {"next": page}


async def test_post_needs_this_persons_token_from_this_site(host, rpc):
    app, fresh, mina = await host.app(), await host.app(), host.browser()
    await app.connect()
    consent = await fresh.consent_url()
    elsewhere = values(await host.browser().get(consent), "csrf_token")[0]
    for url, form in ((consent, ALLOW), (APPS, {"action": "remove", "app": app.id})):
        for change in (
            {"csrf_token": None},
            {"csrf_token": ""},
            {"csrf_token": elsewhere},
            {"headers": {"Origin": "https://mail.example:8443"}},
            {"headers": {"Origin": "null"}},
            {"headers": {"Sec-Fetch-Site": "same-site"}},
        ):
            assert (await submit(mina, url, **form | change)).status_code == 403, change
        form = form | {"csrf_token": values(await mina.get(url), "csrf_token")[0]}
        switched = host.browser("vera")
        switched.cookies["__Host-rolegate_csrf"] = mina.cookies["__Host-rolegate_csrf"]
        for browser in (switched, host.browser()):
            assert (await browser.post(url, data=form)).status_code == 403
    assert approval(rpc, app.id)
    assert approval(rpc, fresh.id) is approval(rpc, fresh.id, "vera") is None


async def test_app_cannot_use_the_pages_as_its_person(host, account_client):
    app = await host.app()
    bearer = {"Authorization": f"Bearer {(await app.connect(access='read'))['access_token']}"}
    careless = Host(account_client, signed_in=lambda request: request.user.access_token.subject)
    for url in (await app.consent_url(), APPS):
        assert (await careless.http.get(url, headers=bearer)).status_code == 403


async def test_pages_cannot_be_framed_or_cached(host):
    for url in (await (await host.app()).consent_url(), APPS, "/consent", "/authorize"):
        headers = (await host.browser().get(url)).headers
        assert {"default-src 'none'", "frame-ancestors 'none'"} <= set(
            headers["content-security-policy"].split("; ")
        )
        assert (headers["x-frame-options"], headers["cache-control"]) == ("DENY", "no-store")
    cookie = (await host.browser().get(APPS)).headers["set-cookie"].split("; ")
    assert {"Secure", "HttpOnly", "SameSite=lax", "Path=/"} <= set(cookie)


async def test_another_users_apps_are_out_of_reach(host, rpc):
    app, olga = await host.app(), host.browser("olga")
    tokens, url = await app.connect(), await app.consent_url()
    assert app.id not in (await olga.get(APPS, params={"user": "mina"})).text
    for action in ("remove", "narrow"):
        form = {"action": action, "app": app.id, "user": "mina"}
        page = await submit(olga, url, APPS, **form, workspace="acme", access="read")
        assert page.status_code == 404
        assert "not connected to your account" in words(page)
    assert verdict(rpc, caller(tokens)) == "allowed"


async def test_connected_apps_says_what_each_may_do_and_holds(host, rpc, account_service):
    app = await host.app()
    await app.refresh(await app.connect(access="some", permission=["emails:read", "emails:send"]))
    limits = {
        "address_allowlist": {"addresses": ["help@globex.example"]},
        "expire_time": datetime(2099, 3, 4, 5, 6, tzinfo=UTC),
    }
    call(rpc, "ApproveApp", user="mina", app="by-rpc", workspaces=["globex"], **limits)
    approved = approval(rpc, app.id).approve_time.ToDatetime()
    shown = words(await host.browser().get(APPS))
    assert (
        "Self-declared name. Returns to assistant.example. "
        "May do Only what you chose Read email, Send email In acme "
        f"Approved {approved.day} {approved:%b %Y, %H:%M} UTC "
        "Tokens 2 access tokens, 1 refresh token"
    ) in shown
    assert "In globex Addresses help@globex.example" in shown
    assert "Expires 4 Mar 2099, 05:06 UTC Tokens 0 access tokens" in shown
    with demoted(account_service):
        shown = words(await host.browser().get(APPS))
    assert "Only what you chose Read email If your role comes to allow it: Send email" in shown


async def test_narrowing_holds_at_once_and_a_stale_page_undoes_nothing(host, rpc):
    app, mina = await host.app(), host.browser()
    token = caller(await app.connect(workspace=["acme", "globex"]))
    narrow = {"action": "narrow", "app": app.id, "workspace": "acme"}
    assert (await submit(mina, APPS, **narrow, access="all")).status_code == 303
    assert (verdict(rpc, token), verdict(rpc, token, "globex")) == (
        "allowed",
        "workspace_not_allowed",
    )
    await submit(mina, APPS, **narrow, access="read")
    assert verdict(rpc, token) == "missing_scope"
    left = approval(rpc, app.id)
    for stale, status in [
        ({"access": "all"}, 303),
        ({"access": "all", "workspace": ["acme", "globex"]}, 400),
        ({"access": "some", "permission": "emails:send"}, 400),
        ({"action": "widen"}, 400),
    ]:
        assert (await submit(mina, APPS, **narrow | stale)).status_code == status
        assert approval(rpc, app.id) == left


async def test_app_can_be_removed_while_the_policy_is_unreadable(host, rpc, account_service):
    app = await host.app()
    tokens = await app.connect(access="read")
    with edited(account_service.policies / "catalog.toml", "[permissions]", "[permissions"):
        assert "emails:read" not in words(await host.browser().get(APPS))
        confirm = f"{APPS}?remove={app.id}"
        answer = await submit(host.browser(), confirm, APPS, action="remove", app=app.id)
    assert answer.status_code == 303
    assert verdict(rpc, caller(tokens)) == "invalid_token"


async def test_person_at_the_limit_sees_every_app_and_is_told_to_remove_one(host, account_service):
    usual = {"user_id": "mina", "name": "", "workspaces": ["acme"], "approve_time": schema.now()}
    rows = [usual | {"id": f"id-{n}", "app": f"app-{n}"} for n in range(1000)]
    with Database(default_url(account_service.state)) as database, database.writing() as connection:
        connection.execute(schema.approvals.insert(), rows)
    seen, later = set(), [APPS]
    while later:
        page = await host.browser().get(later[0])
        seen.update(values(page, "app"))
        later = re.findall(r'href="([^"]*)">Next<', page.text)
    assert len(seen) == 1000
    page = await submit(host.browser(), await (await host.app()).consent_url(), **ALLOW)
    assert page.status_code == 409
    assert "too many connected apps" in words(page)
