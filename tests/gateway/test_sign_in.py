"""Signing in at a real OpenID Connect provider, and what follows when it changes its mind."""

import asyncio
from contextlib import AsyncExitStack
from datetime import UTC, datetime
from pathlib import Path

import httpx2
import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from rolegate.client import Caller, Unavailable
from rolegate.gateway.keys import Keys
from rolegate.gateway.settings import Settings
from rolegate.gateway.sign_in import SignIn, records
from rolegate.gateway.sign_in.claims import user_id
from rolegate.gateway.sign_in.errors import SignInError
from rolegate.gateway.vault import Vault
from rolegate.mcp import TokenVerifier
from rolegate.mcp.oauth import _limits
from rolegate.model.people import Profile
from tests.gateway.provider import CLIENT_SECRET
from tests.support import tenants
from tests.support.directory import stored_facts
from tests.support.oauth import App
from tests.support.recording_proxy import RecordingProxy
from tests.support.rpc import fails, new_key, verdict

pytestmark = [pytest.mark.anyio, pytest.mark.policy(tenants)]

URL = "http://127.0.0.1:8000"  # nothing listens there, since browsers call the app directly
MCP = f"{URL}/mcp"
HOUR = 3600


@pytest.fixture
def transport():
    return "embedded"


class Replica:
    """The sign-in of one gateway process. Its page / says who is signed in."""

    def __init__(self, stack, service, client, provider, workspace="acme", key="one", **changes):
        table = provider.settings(**{"groups_claim": "groups"} | changes)
        one = {"workspace": workspace} if workspace else {}
        settings = Settings(file=Path("gateway.toml"), sign_in=table, **one)
        self.vault = Vault(client, Keys(key))
        self.sign_in = SignIn(client, settings, URL, Keys(key), self.vault)
        self.service, self.client, self.provider = service, service.client(), provider
        self._tokens, self._stack = TokenVerifier(client, resource=MCP), stack
        stack.push_async_callback(self.sign_in.aclose)

    async def _home(self, request):
        asked = self.sign_in.signed_in, self.sign_in.verified_email, self.sign_in.session_id
        return JSONResponse([await ask(request) for ask in asked])

    def browser(self, cookies=None):
        app = Starlette(routes=[*self.sign_in.routes, Route("/", self._home)])
        mounts = {URL: httpx2.ASGITransport(app)}
        browser = httpx2.AsyncClient(base_url=URL, mounts=mounts, cookies=cookies, trust_env=False)
        self._stack.push_async_callback(browser.aclose)
        return browser

    async def attempt(self, sub):
        return await self.provider.sign_in(self.browser(), "/sign-in", sub)

    async def signed_in(self, sub):
        browser = self.browser()
        page = await self.provider.sign_in(browser, "/sign-in", sub)
        assert page.status_code == 200, page.text
        return browser

    def connect(self, user):
        """Returns a new app of the user's, and its tokens."""
        app = App(self.client, MCP)
        return app, app.connect(user=user)

    async def refusal(self, token):
        return await self.sign_in.refusal(await self._tokens.verify_token(token))

    async def age(self, user, seconds, **changes):
        """Makes the provider's last answer about the user this old, and its refresh due."""
        (item,) = await self.vault.list(user)
        value = item.value | {"answer_time": item.value["answer_time"] - seconds} | changes
        await self.vault.put(user, "", item.name, value, due=datetime.now(UTC))

    async def refresh(self, user, age=HOUR, **changes):
        """Runs the background job until it has dealt with the user."""
        await self.age(user, age, **changes)
        job = asyncio.create_task(self.sign_in.keep_fresh())
        async with asyncio.timeout(60):
            while (due := (await self.vault.list(user))[0].due) and due <= datetime.now(UTC):
                await asyncio.sleep(0.01)
        job.cancel()
        await self.sign_in.aclose()

    def standing(self, caller):
        """Returns "member", or why the service refuses the caller whatever their role."""
        code = verdict(self.client, caller, tool="pay", arguments={})
        return "member" if code == "missing_permission" else code


@pytest.fixture
async def replica(on_files, provider):
    async with AsyncExitStack() as stack:

        async def make(service=on_files, **changes):
            client = await stack.enter_async_context(service.async_client())
            return Replica(stack, service, client, provider, **changes)

        yield make


@pytest.fixture
async def gateway(replica):
    return await replica()


async def who(browser):
    return (await browser.get("/")).json()[0]


def profiles(gateway):
    facts = stored_facts(gateway.service.database)
    return {one for one in facts if isinstance(one, Profile)}


@pytest.mark.parametrize(
    ("claims_in", "client"),
    [("userinfo", {}), ("id_token", {"client_id": "public", "client_secret": None})],
)
async def test_a_sign_in_records_groups_and_a_profile(replica, provider, claims_in, client):
    provider.set(claims_in=claims_in)
    gateway = await replica(**client)
    browser = await gateway.signed_in("zoe")
    assert (await browser.get("/")).json()[:2] == ["zoe", "zoe@acme.example"]
    assert gateway.client.who_am_i(Caller("zoe"), "acme").roles == ["Admin"]
    assert profiles(gateway) == {Profile("acme", "zoe", "Zoe", "zoe@acme.example")}
    assert [name for name in browser.cookies if "rolegate" in name] == ["rolegate_session"]


@pytest.mark.parametrize("shape", [str, dict])
async def test_groups_may_come_as_a_string_or_an_object(replica, provider, shape):
    gateway = await replica(groups_separator=",")
    await gateway.signed_in("zoe")
    groups = ["former staff", *provider._accounts["zoe"]["groups"]]
    for given, roles in ((groups[:1], []), (groups, ["Admin"])):
        claim = ",".join(given) if shape is str else {name: {"7": "acme"} for name in given}
        provider.account("zoe", groups=claim)
        await gateway.signed_in("zoe")
        assert gateway.client.who_am_i(Caller("zoe"), "acme").roles == roles


@pytest.mark.parametrize("header", [{}, {"kid": None}, {"kid": "its own"}])
async def test_keys_need_only_their_required_members(gateway, provider, header):
    [key] = httpx2.get(f"{provider.issuer}/jwks", trust_env=False).json()["keys"]
    bare = {name: key[name] for name in ("kty", "n", "e")}
    other = bare | {"e": "Aw"}
    for keys, status in (([other], 502), ([bare | {"use": "enc"}], 502), ([other, bare], 200)):
        provider.set(forged={"jwks": {"keys": keys}, "id_token": {}}, header=header)
        assert (await gateway.attempt("zoe")).status_code == status


async def test_tenants_get_no_groups_and_learn_nothing_of_a_stranger(replica, provider):
    gateway = await replica(workspace=None)
    provider.account("mina", email_verified=False)
    await gateway.signed_in("zoe")
    assert (await (await gateway.signed_in("mina")).get("/")).json()[:2] == ["mina", None]
    assert set(stored_facts(gateway.service.database)) == {
        Profile(workspace, "mina", "Mina") for workspace in ("acme", "globex")
    }


async def test_two_tabs_sign_in_at_once_and_share_a_session(gateway, provider):
    browser = gateway.browser()
    tabs = [await browser.get("/sign-in", params={"next": f"/?tab={tab}"}) for tab in (0, 1)]
    asked = httpx2.URL(tabs[0].headers["location"]).params
    assert asked["scope"] == "openid email profile offline_access groups"
    assert asked["redirect_uri"] == f"{URL}/sign-in/callback"
    assert await gateway.vault.list("zoe") == []
    pages = [await provider.sign_in(browser, tab.headers["location"], "zoe") for tab in tabs]
    assert [page.url for page in pages] == [f"{URL}/?tab=0", f"{URL}/?tab=1"]
    assert pages[0].json() == pages[1].json() != [None] * 3


async def test_abandoned_sign_ins_do_not_pile_up(gateway):
    browser = gateway.browser()
    for _ in range(7):
        await browser.get("/sign-in")
    assert len(browser.cookies) == 4


async def test_next_leads_only_to_the_gateway(gateway, provider):
    browser = await gateway.signed_in("zoe")
    for elsewhere in ("https://a.invalid/", f"{URL}@a.invalid/", f"{URL}0/", "/\n", "/" * 2400):
        url = httpx2.URL("/sign-in", params={"next": elsewhere})
        assert (await provider.sign_in(browser, url, "zoe")).url == f"{URL}/"


async def test_a_callback_works_once_and_only_in_the_browser_that_began(gateway, provider):
    browser, other = gateway.browser(), gateway.browser()
    url = (await browser.get("/sign-in")).headers["location"]
    page = await provider.sign_in(other, url, "zoe")
    assert (page.status_code, "no longer open" in page.text) == (400, True)
    assert await who(other) is None
    assert (await browser.get(page.url)).status_code == 303
    assert (await browser.get(page.url)).status_code == 400


@pytest.mark.parametrize(
    ("forged", "settings", "logged"),
    [
        ({"id_token": {"nonce": "another"}}, {}, "nonce"),
        ({"id_token": {"aud": "another"}}, {}, "aud"),
        ({"id_token": {"iss": "https://a.invalid"}}, {}, "iss"),
        ({"id_token": {"exp": 1}}, {}, "clock"),
        ({"token": {"id_token": None}}, {}, "of no use"),
        ({"userinfo": {"sub": "mina"}}, {}, "someone else"),
        ({"discovery": {"issuer": "https://a.invalid"}}, {}, "sign_in.issuer"),
        ({"discovery": {"token_endpoint": "http://a.invalid"}}, {}, "not an https URL"),
        ({}, {"client_secret": "wrong"}, "sign_in.client_secret"),
    ],
)
async def test_a_wrong_answer_signs_nobody_in(replica, provider, caplog, forged, settings, logged):
    provider.set(forged=forged)
    gateway = await replica(**settings)
    page = await gateway.attempt("zoe")
    assert (page.status_code, "Sign-in is not working" in page.text) == (502, True)
    assert (logged in caplog.text, CLIENT_SECRET in caplog.text) == (True, False), caplog.text
    assert await gateway.vault.list("zoe") == []


async def test_the_provider_may_be_down_at_the_start_or_refuse_someone(gateway, provider):
    provider.set(down=True)
    assert (await gateway.attempt("mina")).status_code == 503
    assert await gateway.refusal(new_key(gateway.client).token) is None
    provider.set(down=False)
    assert "did not sign you in" in (await gateway.attempt("nobody")).text
    await gateway.signed_in("mina")


async def test_entra_is_not_asked_for_consent(gateway, provider):
    provider.set(forged={"discovery": {"tenant_region_scope": "EU"}})
    asked = httpx2.URL((await gateway.browser().get("/sign-in")).headers["location"]).params
    assert ("offline_access" in asked["scope"], "prompt" in asked) == (True, False)


async def test_loopback_is_reached_without_the_environments_proxy(replica, provider, monkeypatch):
    with RecordingProxy() as proxy:
        for name, value in proxy.variables.items():
            monkeypatch.setenv(name, value)
        gateway = await replica(audience=[MCP])
        await gateway.signed_in("zoe")
        assert await gateway.sign_in.verify_jwt(provider.jwt("zoe", MCP), MCP)
    assert proxy.requests == []


@pytest.mark.parametrize(
    ("claim", "value", "others", "outcome"),
    [
        ("upn", "Zoe@Acme.example", {"email_verified": True}, "zoe@acme.example"),
        ("upn", "zoe@acme.example", {"email_verified": "true"}, "zoe@acme.example"),
        ("upn", "zoe@acme.example", {"xms_edov": True}, "zoe@acme.example"),
        ("upn", "zoe@acme.example", {"email_verified": "false"}, "unverified_email"),
        ("upn", "ceo@acme.example", {"email_verified": True}, "unverified_email"),
        ("email", "\u212aim@acme.example", {"email_verified": True}, "\u212aim@acme.example"),
        ("email", "zoe@acme.example", {}, "unverified_email"),
        ("sub", "zoe@acme.example", {}, "unverified_email"),
        ("sub", "samlp|Zoe@acme.example", {}, "samlp|Zoe@acme.example"),
        *(("sub", id, {}, "bad_user_id") for id in ("", 7, "a*b", "role:Owner", "Group:admins")),
    ],
)
def test_what_counts_as_a_user_id(claim, value, others, outcome):
    try:
        found = user_id({"email": "zoe@acme.example", claim: value} | others, claim)
    except SignInError as error:
        found = error.reason
    assert found == outcome


async def test_an_email_stays_with_the_account_that_first_verified_it(replica, provider, caplog):
    gateway, email = await replica(user_claim="email"), "zoe@acme.example"
    provider.account("new", email="Zoe@acme.example", email_verified=False)
    assert "is not verified" in (await gateway.attempt("new")).text
    browser = await gateway.signed_in("zoe")
    assert await who(browser) == email

    provider.account("zoe", email="z@acme.example")
    await gateway.refresh(email)
    assert await who(browser) is None
    provider.account("new", email_verified=True)
    assert "Another account has your id" in (await gateway.attempt("new")).text
    assert "rolegate people erase" in caplog.text
    gateway.client.erase_person(email)
    assert await who(await gateway.signed_in("new")) == email


async def test_userinfo_cannot_verify_the_id_tokens_other_email(replica, provider):
    provider.set(forged={"id_token": {"email": "ceo@acme.example"}})
    assert "is not verified" in (await (await replica(user_claim="email")).attempt("zoe")).text


async def test_a_session_works_on_every_replica_until_it_ends(replica, monkeypatch):
    one, two = await replica(), await replica()
    browser, phone = await one.signed_in("zoe"), await one.signed_in("zoe")
    copy = two.browser(browser.cookies)
    assert await who(copy) == "zoe"
    assert await who((await replica(key="two")).browser(browser.cookies)) is None

    token = (await browser.get("/sign-out")).text.split('"csrf_token" value="')[1].split('"')[0]
    assert (await browser.post("/sign-out")).status_code == 403
    page = await browser.post("/sign-out", data={"csrf_token": token}, follow_redirects=True)
    assert "You are signed out" in page.text
    assert [await who(each) for each in (browser, copy, phone)] == [None, None, "zoe"]
    now = records.time()
    monkeypatch.setattr("rolegate.gateway.sign_in.web.time", lambda: now + 12 * HOUR)
    assert await who(phone) is None


async def test_a_lost_secret_key_costs_only_a_sign_in(replica):
    await (await replica()).signed_in("mina")
    gateway = await replica(key="two")
    assert await gateway.refusal(new_key(gateway.client).token) is None
    assert await who(await gateway.signed_in("mina")) == "mina"


async def test_groups_end_although_the_sign_in_that_gave_them_is_forgotten(replica, provider):
    await (await replica()).signed_in("zoe")
    provider.account("zoe", groups=[])
    gateway = await replica(client_id="public", client_secret=None)
    await gateway.signed_in("zoe")
    assert gateway.standing("zoe") == "not_a_member"


async def test_replicas_refresh_groups_once(replica, provider, on_sql):
    one, two = await replica(on_sql), await replica(on_sql)
    browser = await one.signed_in("zoe")
    (item,) = await one.vault.list("zoe")
    assert (item.due - datetime.now(UTC)).total_seconds() < HOUR
    provider.account("zoe", groups=["admins", "sales"])
    await one.age("zoe", 2 * HOUR)
    browsers = [each.browser(browser.cookies) for each in (one, two) * 2]
    assert await asyncio.gather(*map(who, browsers)) == ["zoe"] * 4
    assert provider.set()["refreshes"] == 1
    assert one.client.who_am_i(Caller("zoe"), "acme").groups == ["admins", "sales"]

    provider.account("zoe", groups=None)
    await two.refresh("zoe")  # with the rotated token, and though she does nothing
    assert (one.standing("zoe"), await who(browser)) == ("not_a_member", "zoe")


@pytest.mark.parametrize(("user", "key_then"), [("zoe", "invalid_token"), ("mina", "member")])
async def test_a_leavers_apps_and_sessions_stop(gateway, provider, user, key_then):
    browser = await gateway.signed_in(user)
    (app, tokens), key = gateway.connect(user), new_key(gateway.client, user)
    assert await gateway.refusal(tokens.access_token) is None
    provider.stop_vouching(user)
    await gateway.refresh(user)
    assert (gateway.standing(app.caller(tokens)), await who(browser)) == ("invalid_token", None)
    with fails("NOT_FOUND"):  # which sends an MCP client to sign in again
        app.refresh(tokens)
    assert gateway.standing(key) == key_then

    provider.account(user, groups=["admins"])
    await gateway.signed_in(user)
    assert (gateway.standing(key), await who(browser)) == (key_then, None)


async def test_a_night_without_the_provider_costs_nothing(gateway, provider):
    browser = await gateway.signed_in("zoe")
    app, tokens = gateway.connect("zoe")
    provider.set(down=True)
    await gateway.refresh("zoe", 16 * HOUR, failures=100)
    assert await gateway.refusal(tokens.access_token) is None
    assert gateway.standing(app.caller(tokens)) == "member"
    provider.set(down=False)
    await gateway.refresh("zoe", 10 * HOUR)
    assert await who(browser) == "zoe"


async def test_after_a_night_without_the_gateway_it_asks_before_it_serves(gateway, provider):
    await gateway.signed_in("mina")
    _, tokens = gateway.connect("mina")
    provider.stop_vouching("mina")
    await gateway.age("mina", 16 * HOUR)
    assert (await gateway.refusal(tokens.access_token)).refusal.code == "invalid_token"


async def test_apps_end_when_the_provider_has_been_silent_for_a_day(gateway, provider):
    browser = await gateway.signed_in("mina")
    app, tokens = gateway.connect("mina")
    provider.set(down=True)
    await gateway.age("mina", 24 * HOUR)
    with pytest.raises(Unavailable):  # the network may just be starting
        await gateway.refusal(tokens.access_token)
    assert await who(browser) is None
    for _ in range(3):
        assert app.approval()
        await gateway.refresh("mina")
    assert app.approval() is None


async def test_apps_end_after_a_day_if_there_is_no_refresh_token(gateway, provider, caplog):
    provider.set(refresh_tokens=False)
    await gateway.signed_in("mina")
    assert "offline_access" in caplog.text
    app, tokens = gateway.connect("mina")
    assert await gateway.refusal(tokens.access_token) is None
    await gateway.refresh("mina", 24 * HOUR)
    assert app.approval() is None


async def test_the_app_of_someone_who_never_signed_in_is_refused(gateway, replica, provider):
    (app, tokens), (other, _) = gateway.connect("mina"), gateway.connect("mina")
    with pytest.raises(Unavailable):
        await (await replica(issuer=f"{provider.issuer}/typo")).refusal(tokens.access_token)
    assert app.approval()
    assert await gateway.refusal(tokens.access_token)
    assert (app.approval(), bool(other.approval())) == (None, True)


async def test_holds_from_a_long_outage_are_lifted_but_no_others(gateway, provider, monkeypatch):
    await gateway.signed_in("zoe")
    earlier = new_key(gateway.client, "zoe")
    for groups in ([], ["admins"]):
        provider.account("zoe", groups=groups)
        await gateway.refresh("zoe")
    (app, tokens), key = gateway.connect("zoe"), new_key(gateway.client, "zoe")
    with monkeypatch.context() as patch:
        patch.setattr(records, "ANSWER_LIFETIME", 2)
        await gateway.refresh("zoe")
    async with asyncio.timeout(60):
        while gateway.standing("zoe") == "member":
            await asyncio.sleep(0.05)
    await gateway.refresh("zoe")
    callers = app.caller(tokens), key, earlier
    assert [*map(gateway.standing, callers)] == ["member", "member", "invalid_token"]


async def test_the_providers_jwts_count_only_with_an_audience(replica, provider):
    async def owner(gateway, audience, resource=MCP):
        verified = await gateway.sign_in.verify_jwt(provider.jwt("zoe", audience), resource)
        return verified and verified.subject

    assert await owner(await replica(), MCP) is None
    gateway = await replica(audience=[MCP, "api://mcp", f"{MCP}/crm"], user_claim="email")
    provider.set(down=True)
    with pytest.raises(Unavailable):
        await owner(gateway, MCP)
    provider.set(down=False)
    owners = [await owner(gateway, audience) for audience in (MCP, "api://mcp", "api://other")]
    assert owners == ["zoe@acme.example", "zoe@acme.example", None]
    owners = [await owner(gateway, f"{MCP}/crm", MCP + path) for path in ("/crm", "/crm2", "")]
    assert owners == ["zoe@acme.example", None, None]
    provider.account("zoe", email_verified=False)
    assert await owner(gateway, MCP) is None


async def test_a_refused_callback_can_be_reloaded(gateway, provider, monkeypatch):
    browser = gateway.browser()
    monkeypatch.setattr(_limits, "REFUSAL_SECONDS", 0)
    with monkeypatch.context() as flood:
        flood.setattr(_limits, "MOST_WAITING", 0)
        refused = await provider.sign_in(browser, "/sign-in", "mina")
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "5")
    assert (await browser.get(refused.url, follow_redirects=True)).json()[0] == "mina"


async def test_long_consent_urls_survive_sign_in_within_a_balancers_limit(gateway, provider):
    browser, page = gateway.browser(), f"{URL}/?request={'r' * 2300}"
    for _ in range(4):
        await browser.get("/sign-in", params={"next": page})
    assert sum(len(cookie.value) for cookie in browser.cookies.jar) <= 7000
    assert (await provider.sign_in(browser, f"/sign-in?next={page}", "mina")).url == page
