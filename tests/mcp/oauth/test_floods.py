"""Floods of the endpoints that anyone can reach, and the sign-ins that go on beside them."""

import asyncio
import secrets
from collections import Counter
from contextlib import AsyncExitStack
from datetime import timedelta
from types import SimpleNamespace

import httpx2
import pytest
import sqlalchemy as sa
from mcp import Client
from mcp.client.oauth import BrowserAuth
from starlette.requests import Request
from starlette.responses import Response

from rolegate.common import brake, budgets
from rolegate.embedded import AsyncEngine
from rolegate.mcp.oauth import _limits
from rolegate.mcp.oauth._limits import Queue, source_of
from rolegate.pages.serving import PageError
from rolegate.store.oauth import oauth_clients, store
from rolegate.store.shipped import SHIPPED
from rolegate.store.sql import schema
from rolegate.store.sql.database import Database
from tests.mcp.oauth.support import ALLOW, APPS, DOCUMENT, App, Host, Site, error, query, submit
from tests.mcp.support import listening, until
from tests.support.oauth import CALLBACK
from tests.support.templates import migrated

pytestmark = pytest.mark.anyio

both_databases = pytest.mark.parametrize("database", ["sqlite", "postgresql"], indirect=True)


@pytest.fixture
def database(request, tmp_path):
    if getattr(request, "param", "sqlite") == "sqlite":
        return migrated(f"sqlite:///{tmp_path}/rolegate.db")
    return request.getfixturevalue("postgres").new_database()


@pytest.fixture
async def replica(database):
    """Makes a host application with an engine of its own, on the one database."""
    async with AsyncExitStack() as stack:

        async def make(*resource, **settings):
            engine = await stack.enter_async_context(AsyncEngine(SHIPPED, database=database))
            return Host(engine, *resource, **settings)

        yield make


@pytest.fixture
def no_room(monkeypatch):
    """As in a flood, nothing more is stored."""
    monkeypatch.setattr(oauth_clients, "STORED_PER_WINDOW", 0)


@pytest.fixture
def clock(monkeypatch):
    """Budgets refill only when a test moves `now`."""
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(budgets, "monotonic", lambda: clock.now)
    monkeypatch.setattr(_limits, "REFUSAL_SECONDS", 0)
    return clock


@pytest.fixture
def delays(monkeypatch, clock):
    """The waits that brakes ask for, which take no time."""
    delays = []

    async def sleep(seconds):
        if seconds > 0.001:  # and not an error of rounding
            delays.append(seconds)

    monkeypatch.setattr(brake, "asyncio", SimpleNamespace(sleep=sleep))
    return delays


def rows(database, table):
    with Database(database) as opened, opened.reading() as connection:
        return connection.scalar(sa.select(sa.func.count()).select_from(table))


def request_from(address, *forwarded):
    headers = [(b"x-forwarded-for", value.encode()) for value in forwarded]
    return Request({"type": "http", "client": (address, 1), "headers": headers})


@both_databases
async def test_flood_drops_and_refuses_no_sign_in_and_stores_little(replica, database, monkeypatch):
    monkeypatch.setattr(oauth_clients, "STORED_PER_WINDOW", 3)
    monkeypatch.setattr(oauth_clients, "POOL", 6)
    one, other = await replica(), await replica()
    hosted, new = await one.app(), await one.app()
    await hosted.connect()
    begun = [(app, await app.consent_url()) for app in (hosted, new)]

    async def flood():
        for host in (one, other) * 4:
            await (await host.app()).authorize()
            await App(host, {"client_id": hosted.id}).authorize()

    await flood()
    for app in (hosted, await one.app(), one.publish()):
        begun.append((app, await app.consent_url()))
    await flood()
    assert rows(database, schema.clients) == 1 + 3 + 1  # the approved one, strangers and the key
    assert rows(database, schema.authorizations) == 3 + 3 + 1  # and the answered one
    for app, url in begun:
        app.host = other
        assert (await app.refresh(await app.connect(url))).status_code == 200


async def test_official_client_signs_in_when_nothing_is_stored(replica, no_room):
    async def allow(url):
        async with httpx2.AsyncClient(trust_env=False) as http:
            authorize = (await http.get(url)).headers["location"]  # from the client's own listener
            consent = (await http.get(authorize)).headers["location"]
            await http.get((await submit(host.browser(), consent, **ALLOW)).headers["location"])

    async with listening(site := Site()) as url:
        site.host = host = await replica(url)
        async with (
            host.asgi.router.lifespan_context(host.asgi),
            Client(url, auth=BrowserAuth("Assistant", open_url=allow)) as client,
        ):
            assert (await client.call_tool("whoAmI")).structured_content["user"] == "mina"


async def test_signed_client_has_a_secret_and_only_a_long_one_is_refused(replica, no_room):
    host = await replica()
    editor = ["https://insiders.vscode.dev/redirect", "https://vscode.dev/redirect"]
    editor += ["http://127.0.0.1/", "http://127.0.0.1:33418/", CALLBACK]
    app = await host.app(client_name="Visual Studio Code", redirect_uris=editor)
    assert (await app.authorize(redirect_uri=CALLBACK + "2")).status_code == 400
    assert error(await app.exchange("code", client_secret="wrong")) == (401, "invalid_client")
    code = await app.code()
    assert error(await app.exchange(code, client_secret="wrong")) == (401, "invalid_client")
    assert (await app.exchange(code)).status_code == 200
    for changed in (app.id[:20] + app.id[21:], app.id[:-1], app.id + "A", "client_s", "*"):
        assert (await App(host, {"client_id": changed}).authorize()).status_code == 400
    long = await host.register(redirect_uris=[f"{CALLBACK}/{secrets.token_hex(300)}"])
    assert (error(long), long.headers["retry-after"]) == ((429, "temporarily_unavailable"), "5")


@both_databases
async def test_signed_request_is_answered_once_and_expires(replica, no_room, monkeypatch):
    host = await replica()
    app, mina = await host.app(), host.browser()
    allowed, denied, late = [await app.consent_url(scope="emails:read") for _ in range(3)]
    assert (await mina.get(allowed[:-30] + allowed[-29:])).status_code == 404
    for _ in "12":  # a double click
        answer = query(await submit(mina, late, allowed, **ALLOW))
        assert answer["state"] == "a&b=c"
        assert (await app.exchange(answer["code"])).json()["scope"] == "emails:read"
        assert query(await submit(mina, late, denied, decision="deny"))["error"] == "access_denied"
    await submit(mina, APPS, action="remove", app=app.id)
    for url in (allowed, denied):
        assert (await submit(mina, late, url, **ALLOW)).status_code == 404
    monkeypatch.setattr(oauth_clients, "now", lambda: schema.now() + timedelta(minutes=30))
    assert (await mina.get(late)).status_code == 404


async def test_two_hundred_at_once_from_one_address_all_get_a_turn(clock):
    queue = Queue("/register")
    everyone = asyncio.gather(*(queue.enter(request_from("192.0.2.1")) for _ in range(200)))
    async with asyncio.timeout(60):
        while not everyone.done():
            await asyncio.sleep(0)
            clock.now += 1
    assert everyone.result() == [None] * 200


@pytest.mark.parametrize(
    ("flooder", "other"),
    [
        (lambda n: ["192.0.2.1"], ["192.0.2.2"]),
        (lambda n: ["192.0.2.1", f"10.0.0.{n}"], ["192.0.2.2"]),
        (lambda n: [f"2001:db8:0:1::{n}"], ["2001:db8:0:2::1"]),
        (lambda n: [f"2001:db8:1:{n}::1"], ["2001:db8:2::1"]),
        (lambda n: ["10.0.0.1", f"10.1.0.{n}, 192.0.2.1:{n}"], ["10.0.0.1", "192.0.2.2:1"]),
        (lambda n: ["10.0.0.1", "192.0.2.1", "10.0.0.2"], ["10.0.0.1", "192.0.2.2, 10.0.0.2"]),
    ],
    ids=["direct", "forged", "one /64", "one /48", "behind a proxy", "behind two"],
)
async def test_flooder_loses_a_place_and_another_source_goes_ahead(
    clock, monkeypatch, flooder, other
):
    monkeypatch.setattr(_limits, "MOST_WAITING", 20)
    queue, served, refused = Queue("/register", rate=1024, burst=1024), [], []

    async def ask(who, source):
        try:
            await queue.enter(request_from(*source))
            served.append(who)
        except PageError:
            refused.append(who)

    for _ in range(1025):
        await queue.enter(request_from("192.0.2.9"))
    asking = asyncio.gather(*(ask("flooder", flooder(n)) for n in range(30)), ask("other", other))
    await until(lambda: len(refused) == 11)
    clock.now += 1
    await asking
    assert (set(refused), served.index("other"), len(served)) == ({"flooder"}, 1, 20)


def test_spellings_of_one_address_are_one_source_and_nonsense_is_another():
    def sources(*spellings):
        return {tuple(source_of(request_from("10.0.0.1", text))) for text in spellings}

    assert len(sources("192.0.2.1", " 192.0.2.1:80", "::ffff:192.0.2.1")) == 1
    assert len(sources("2001:db8::1", "[2001:DB8::2]:443", "[2001:db8::3]")) == 1
    assert len(sources("", "unknown", "[", ":", "é" * 9000)) == 1
    assert len(source_of(request_from("10.0.0.1", "192.0.2.1," * 5000))) == 4


async def test_refusal_needs_no_service_and_is_logged_once(clock, monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(_limits, "MOST_WAITING", 0)
    async with AsyncEngine(SHIPPED, database=migrated(f"sqlite:///{tmp_path}/gone.db")) as closed:
        host = Host(closed)
    async with listening(host.asgi) as url, httpx2.AsyncClient(trust_env=False) as http:
        for path in ("/register", "/token", "/revoke", "/authorize") * 2:
            answer = await http.post(url.replace("/mcp", path))
            assert (answer.status_code, answer.headers["retry-after"]) == (429, "5")
            says = "Reload the page" if path == "/authorize" else '"temporarily_unavailable"'
            assert says in answer.text
    assert caplog.text.count("too many requests are waiting") == 4


async def test_only_requests_with_bad_secrets_are_slowed(replica, delays):
    host = await replica()
    app = await host.app()
    tokens = await app.connect()
    for _ in range(30):
        assert (await app.refresh({"refresh_token": "made-up"})).status_code == 400
        assert (await app.post("/revoke", token="made-up")).status_code == 200
    assert len(delays) == 2 * (30 - 26)
    for _ in range(25):  # more than the turns that are left
        tokens = (await app.refresh(tokens)).raise_for_status().json()
    assert (await app.post("/revoke", token=tokens["access_token"])).status_code == 200
    assert len(delays) == 2 * (30 - 26)


async def test_made_up_bearer_tokens_are_slowed_and_a_good_one_is_not(replica, delays):
    host = await replica()
    good, verify = await (await host.app()).connect(), host.oauth.token_verifier.verify_token
    assert {await verify(f"rga_{n}") for n in range(110)} == {None}
    assert (await verify(good["access_token"])).subject == "mina"
    assert len(delays) == 110 - 101


async def test_strangers_are_slowed_on_any_page_but_counted_requests_are_not(delays):
    async def app(scope, receive, send):
        if scope["path"] == "/signed-in":
            scope[brake.COUNTED] = True
        await Response()(scope, receive, send)

    transport = httpx2.ASGITransport(brake.SlowStrangers(app))
    async with httpx2.AsyncClient(transport=transport, base_url="http://127.0.0.1") as http:
        for path in ["/anything"] * 103 + ["/signed-in", "/healthz"]:
            assert (await http.get(path)).status_code == 200
    assert len(delays) == 103 - 101


async def test_persons_refreshes_are_limited_but_a_replay_still_ends_the_grant(
    replica, clock, monkeypatch
):
    monkeypatch.setattr(store, "EXCHANGES", (1, 2))
    host = await replica()
    app = await host.app()
    first = await app.connect()
    third = (await app.refresh((await app.refresh(first)).json())).json()
    assert error(await app.refresh(third)) == (429, "temporarily_unavailable")
    allowed = await submit(host.browser("vera"), await app.consent_url(), **ALLOW)
    assert (await app.exchange(query(allowed)["code"])).status_code == 200
    assert error(await app.refresh(first)) == (400, "invalid_grant")
    clock.now += 60
    assert error(await app.refresh(third)) == (400, "invalid_grant")


async def test_one_persons_pages_are_slowed_and_then_refused(replica, delays):
    host = await replica()
    mina, vera = host.browser(), host.browser("vera")
    statuses = Counter([(await mina.post(APPS)).status_code for _ in range(160)])
    assert statuses.keys() == {403, 429}
    slowed = len(delays)
    assert ((await vera.get(APPS)).status_code, len(delays)) == (200, slowed)


async def test_documents_are_shared_and_slow_hosts_hold_up_no_approved_app(replica, clock):
    fetched, released = Counter(), asyncio.Event()

    async def fetch(url):
        fetched[url] += 1
        if url != DOCUMENT:
            await released.wait()
        return await host._published(url)

    host = await replica(client_documents=fetch)
    app = host.publish()
    await app.connect()
    slow = [App(host, {"client_id": f"https://slow.example/{n}"}) for n in range(12)]
    flood = asyncio.gather(*(stranger.authorize() for stranger in slow))
    await until(lambda: len(fetched) == 11)
    assert {(await app.authorize()).status_code for _ in range(35)} == {302}
    assert (fetched[DOCUMENT], len(fetched)) == (31, 11)
    released.set()
    clock.now += 1
    assert {page.status_code for page in await flood} == {400}
