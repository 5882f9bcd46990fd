"""`auth = "oauth"`: two replicas of `Accounts` on one engine, before a server with real OAuth."""

import asyncio
import re
import time
from contextlib import asynccontextmanager
from types import SimpleNamespace

import httpx2
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.auth import OAuthClientInformationFull
from starlette.applications import Starlette
from starlette.responses import JSONResponse, RedirectResponse, Response

from rolegate.client import Unavailable
from rolegate.gateway.accounts import Accounts, network
from rolegate.gateway.accounts import auth as auth_module
from rolegate.gateway.accounts.network import Network, OAuthError
from rolegate.gateway.keys import Keys
from rolegate.gateway.settings import Server, Settings
from rolegate.gateway.vault import Vault
from rolegate.mcp._failures import Refused, Undecided
from rolegate.mcp.oauth import _fetcher
from rolegate.mcp.proxy.settings import Person
from rolegate.mcp.proxy.upstream.settings import UpstreamError
from tests.gateway.oauth_upstream import METADATA, consent, oauth_upstream
from tests.support.policies import edit
from tests.support.services import sql

pytestmark = pytest.mark.anyio

URL = "https://gateway.example"  # served within this process
PAGE, CALLBACK = f"{URL}/account/servers", f"{URL}/account/servers/git/callback"
RESOURCE_METADATA = "/.well-known/oauth-protected-resource/mcp"
MINA, VERA = Person("mina", "acme"), Person("vera", "acme")


class Replica:
    """Its browsers name their user and session in headers, in place of signing in."""

    def __init__(self, client, upstream, secret="one"):
        async def session_id(request):
            return request.headers["session"]

        self.upstream, self.changes = upstream, []
        self.vault = Vault(client, Keys(secret))
        self.accounts = Accounts(
            client,
            self._settings(),
            URL,
            Keys(secret),
            self.vault,
            signed_in=lambda request: request.headers["user"],
            session_id=session_id,
            sign_in_url=f"{URL}/sign-in",
            on_change=lambda *change: self.changes.append(change),
        )

    def _settings(self, **keys):
        server = Server(**{"url": self.upstream.url, "auth": "oauth"} | keys)
        return Settings(file="gateway.toml", servers={"git": server})

    def configure(self, **keys):
        self.accounts.use(self._settings(**keys))

    @property
    def auth(self):
        return self.accounts.auth("git")

    def browser(self, user="mina", session="first"):
        return httpx2.AsyncClient(
            mounts={URL: httpx2.ASGITransport(Starlette(routes=self.accounts.routes))},
            headers={"user": user, "session": session},
            follow_redirects=True,
            trust_env=False,
        )

    async def connect(self, person=MINA, account="octomina"):
        """Returns the page at which they end."""
        async with self.browser(person.user) as browser:
            sent = await press(browser, "connect", person.workspace)
            if sent != PAGE:
                sent = await consent(browser, sent, account)
            return (await browser.get(sent)).text

    async def call(self, person=MINA):
        """Does what the relay does for a call, and returns whose account the server saw."""
        await self.auth.require(person)
        async with (
            httpx2.AsyncClient(auth=self.auth.auth_for(person), trust_env=False) as http,
            Client(streamable_http_client(self.upstream.url, http_client=http)) as mcp,
        ):
            return (await mcp.call_tool("whoseAccount")).content[0].text

    async def link(self, person=MINA):
        with pytest.raises(Refused, match="account_not_connected") as refusal:
            await self.auth.require(person)
        return re.search(r"https://\S+", refusal.value.message)[0]

    async def age(self, *fields):
        """Moves these times of mina's account into the past."""
        item = await self.vault.get("mina", "acme", "account git")
        await self.vault.put(*item[:3], item.value | dict.fromkeys(fields, time.time() - 1))


async def press(browser, action, workspace="acme"):
    """Presses a button of the page, and returns where that leads."""
    token = re.search(r'name="csrf_token" value="(\w+)"', (await browser.get(PAGE)).text)[1]
    form = {"csrf_token": token, "server": "git", "workspace": workspace, "action": action}
    return (await browser.post(PAGE, data=form, follow_redirects=False)).headers["location"]


@asynccontextmanager
async def refresh_under_way(upstream, replica):
    """Gives a call that waits for a refresh, which the upstream answers when the block ends."""
    await replica.age("refresh_time", "expire_time")
    upstream.may_answer_refresh.clear()
    waiting = asyncio.create_task(replica.auth.require(MINA))
    while not upstream.refreshes:
        await asyncio.sleep(0.01)
    yield waiting
    upstream.may_answer_refresh.set()


@pytest.fixture(scope="module")
async def running(services):
    async with oauth_upstream() as upstream, services("embedded", "files").async_client() as client:
        yield SimpleNamespace(upstream=upstream, client=client)


@pytest.fixture
def service(services):
    return services("embedded", "files")


@pytest.fixture
def upstream(running, service):
    running.upstream.reset()
    return running.upstream


@pytest.fixture
def one(running, upstream):
    return Replica(running.client, upstream)


@pytest.fixture
def other(running, upstream):
    return Replica(running.client, upstream)


async def test_each_person_connects_their_own_account_in_each_workspace(
    one, other, upstream, service
):
    async with one.browser() as browser, other.browser() as elsewhere:
        assert "Not connected" in (await browser.get(await one.link())).text
        assert not upstream.requests
        callback = await consent(browser, await press(browser, "connect"), "octomina")
        assert "is connected" in (await elsewhere.get(callback)).text
    assert other.changes == [("git", "mina", "acme")]
    await one.link(VERA)
    await one.link(Person("mina", "globex"))
    await other.connect(VERA, "octovera")
    assert [await one.call(person) for person in (MINA, VERA)] == ["octomina", "octovera"]
    assert len(upstream.clients) == 1
    stored = str(sql(service.database, "SELECT * FROM rolegate_vault_item"))
    assert "access-" not in stored and "refresh-" not in stored


async def test_a_link_and_a_callback_work_only_in_the_persons_own_session(one, upstream):
    async with one.browser() as mina, one.browser("vera") as vera:
        page = await vera.get(await one.link())
        assert (page.status_code, "<form" in page.text) == (403, False)
        form = {"server": "git", "workspace": "acme", "action": "connect"}
        assert (await mina.post(PAGE, data=form)).status_code == 403
        assert not upstream.requests

        await press(vera, "connect")
        callback = await consent(mina, await press(mina, "connect"), "octomina")
        async with one.browser(session="second") as again, one.browser("") as nobody:
            for browser in (vera, again):
                assert "Nothing was connected" in (await browser.get(callback)).text
            assert "/sign-in?" in str((await nobody.get(callback)).url)
        assert "Nothing was connected" in (await mina.get(callback.replace("state=", "x="))).text
        assert not (upstream.requests["/token"] or one.changes)
        assert "is connected" in (await mina.get(callback)).text
        assert "Nothing was connected" in (await mina.get(callback)).text
    await one.link(VERA)


@pytest.mark.parametrize("replacement", ["iss=x", "other="])
async def test_a_callback_from_another_issuer_is_not_exchanged(one, upstream, replacement):
    async with one.browser() as browser:
        callback = await consent(browser, await press(browser, "connect"), "octomina")
        page = await browser.get(callback.replace("iss=", replacement))
    assert "could not be connected" in page.text and not upstream.requests["/token"]


async def test_only_a_member_who_agrees_gets_connected(one, upstream, service):
    assert "You cannot connect" in await one.connect(Person("vera", "globex"))
    async with one.browser("vera") as vera:
        callback = await consent(vera, await press(vera, "connect"), "octovera", "deny")
        assert "was not allowed" in (await vera.get(callback)).text
        callback = await consent(vera, await press(vera, "connect"), "octovera")
        edit(service.policies / "roles.csv", "g, vera, role:Viewer, acme\n", "")
        assert "You cannot connect" in (await vera.get(callback)).text
    assert not (upstream.access_tokens or upstream.refresh_tokens or await one.vault.list("vera"))


async def test_a_disconnect_revokes_and_counts_at_once_on_every_replica(one, other, upstream):
    await one.connect()
    async with httpx2.AsyncClient(auth=other.auth.auth_for(MINA), trust_env=False) as http:
        assert (await http.post(upstream.url)).status_code != 401
        async with one.browser() as browser:
            await press(browser, "disconnect")
        with pytest.raises(UpstreamError, match="Give them this link"):
            await http.post(upstream.url)
        await other.link()
    assert other.changes == one.changes[1:] == [("git", "mina", "acme")]
    assert not (upstream.access_tokens or upstream.refresh_tokens or await one.vault.list("mina"))


async def test_many_calls_on_two_replicas_share_one_refresh(one, other, upstream):
    await one.connect()
    await one.age("refresh_time")
    await asyncio.gather(*(replica.auth.require(MINA) for replica in [one, other] * 10))
    assert upstream.refreshes == 1
    upstream.access_tokens.clear()  # so each call gets a 401
    assert await asyncio.gather(*(each.call() for each in [one, other] * 2)) == ["octomina"] * 4
    assert upstream.refreshes == 2


async def test_a_refresh_outlasts_its_caller_and_a_database_outage(one, upstream, monkeypatch):
    async def fails_once(*_, **__):
        del one.vault.put
        raise Unavailable("the database is restarting")

    monkeypatch.setattr(auth_module, "_SAVE_PAUSES", [0])
    await one.connect()
    async with refresh_under_way(upstream, one) as waiting:
        waiting.cancel()
        one.vault.put = fails_once
    await one.accounts.aclose()
    assert (await one.call(), upstream.refreshes) == ("octomina", 1)


async def test_a_refresh_does_not_undo_a_disconnect(one, other, upstream):
    await one.connect()
    async with refresh_under_way(upstream, one) as waiting, other.browser() as browser:
        await press(browser, "disconnect")
    with pytest.raises(Refused):
        await waiting
    assert not (upstream.access_tokens or upstream.refresh_tokens or await one.vault.list("mina"))


async def test_a_disconnect_revokes_what_a_refresh_has_just_stored(one, other, upstream):
    async def after_a_refresh(*item, **version):
        del one.vault.delete
        await other.age("refresh_time")
        await other.auth.require(MINA)
        return await one.vault.delete(*item, **version)

    await one.connect()
    one.vault.delete = after_a_refresh
    await one.auth.disconnect(MINA[:2])
    assert not (upstream.refresh_tokens or await one.vault.list("mina"))


async def test_an_outage_keeps_the_account_and_an_ended_grant_gives_the_link(one, upstream, caplog):
    await one.connect()
    await one.age("refresh_time")
    upstream.answers["/token"] = Response("a firewall says no", 403)
    assert await one.call() == "octomina"
    await one.age("expire_time")
    upstream.answers["/token"] = JSONResponse({"error": "invalid_grant"}, 503)
    with pytest.raises(Undecided, match="Try again"):
        await one.call()
    upstream.answers.clear()
    assert await one.call() == "octomina"

    upstream.refresh_tokens.clear()
    await one.age("refresh_time")
    await one.link()
    assert not await one.vault.list("mina")
    assert "access-" not in caplog.text and "refresh-" not in caplog.text


async def test_a_server_that_rejects_every_token_causes_one_refresh(one, upstream):
    await one.connect()
    upstream.answers["/mcp"] = Response(status_code=401)
    async with httpx2.AsyncClient(auth=one.auth.auth_for(MINA), trust_env=False) as http:
        for _ in range(3):
            with pytest.raises(UpstreamError, match="Give them this link"):
                await http.post(upstream.url)
    assert upstream.refreshes == 1


async def test_tokens_stay_with_their_url_issuer_and_key(one, running, upstream, caplog):
    await one.connect()
    before = one.auth
    one.configure()
    assert one.auth is before
    for edited in ({"url": f"{upstream.url}/other"}, {"issuer": f"{upstream.issuer}/other"}):
        one.configure(**edited)
        await one.link()
        async with one.browser() as browser:
            assert "has moved" in (await browser.get(PAGE)).text

    misconfigured = Replica(running.client, upstream, "two")
    await misconfigured.link()
    async with misconfigured.browser() as browser:
        assert "secret_key" in (await browser.get(PAGE)).text and "secret_key" in caplog.text
    one.configure()
    assert await one.call() == "octomina"


async def test_a_configured_client_whose_secret_is_corrected(one, upstream):
    upstream.clients["known"] = OAuthClientInformationFull(
        client_id="known",
        client_secret="s:3 %",
        token_endpoint_auth_method="client_secret_basic",
        redirect_uris=[CALLBACK],
        scope="repo wiki",
    )
    one.configure(client_id="known", client_secret="s:3 %", scopes=["repo", "wiki"])
    await one.connect()
    assert [token.scopes for token in upstream.access_tokens.values()] == [["repo", "wiki"]]
    await one.age("refresh_time", "expire_time")
    one.configure(client_id="known", client_secret="wrong")
    with pytest.raises(Undecided):
        await one.call()
    one.configure(client_id="known", client_secret="s:3 %")
    assert (await one.call(), upstream.requests["/register"]) == ("octomina", 0)


async def test_a_metadata_document_serves_where_nothing_can_be_registered(one, upstream):
    upstream.metadata["client_id_metadata_document_supported"] = True
    upstream.answers["/register"] = Response(status_code=403)
    async with one.browser("") as issuer:
        document = (await issuer.get(url := f"{PAGE}/git/client.json")).json()
    upstream.clients[url] = OAuthClientInformationFull(**document, scope="repo")
    await one.connect()
    assert await one.call() == "octomina"


async def test_a_registration_that_the_issuer_has_forgotten_is_made_again(one, upstream):
    await one.connect()
    upstream.clients.clear()
    async with one.browser("vera") as vera:
        assert (await vera.get(await press(vera, "connect"))).status_code == 400
    assert "is connected" in await one.connect(VERA)
    await one.age("refresh_time")
    await one.link()


async def test_a_server_with_no_resource_metadata_is_its_own_issuer(one, upstream):
    upstream.answers[RESOURCE_METADATA] = Response(status_code=404)
    one.configure(scopes=["repo"])
    await one.connect()
    assert await one.call() == "octomina"


@pytest.mark.parametrize(
    ("path", "answer", "logged"),
    [
        ("", {"issuer": "https://other.example"}, "is that of https://other.example"),
        ("", {"code_challenge_methods_supported": ["plain"]}, "PKCE"),
        ("", {"authorization_endpoint": "javascript:alert(1)"}, "no OAuth metadata"),
        ("", {"registration_endpoint": None}, f"register {CALLBACK} there"),
        ("", {"padding": "x" * 70_000}, "over the limit of 64 KiB"),
        (METADATA, RedirectResponse("/consent"), "no OAuth metadata"),
        (METADATA, Response("[" * 60_000), "no OAuth metadata"),
        ("/token", JSONResponse({"access_token": "access-\n"}), "no header can hold"),
        ("/token", JSONResponse({"refresh_token": "access-1"}), "no valid access_token"),
    ],
    ids=range(9),
)
async def test_a_bad_answer_connects_nothing(one, upstream, caplog, path, answer, logged):
    upstream.answers, upstream.metadata = ({path: answer}, {}) if path else ({}, answer)
    assert "could not be connected" in await one.connect()
    assert logged in caplog.text and "access-" not in caplog.text
    await one.link()


async def test_a_server_cannot_get_tokens_that_are_meant_for_another(one, upstream, caplog):
    claims = {"resource": f"{upstream.issuer}/other", "authorization_servers": [upstream.issuer]}
    upstream.answers[RESOURCE_METADATA] = JSONResponse(claims)
    assert "could not be connected" in await one.connect()
    assert "describes another server" in caplog.text


@pytest.mark.parametrize("endpoint", ["authorization_endpoint", "token_endpoint"])
async def test_a_remote_server_must_name_https_urls(one, upstream, caplog, monkeypatch, endpoint):
    monkeypatch.setattr(network, "is_loopback", lambda _: False)
    monkeypatch.setenv("no_proxy", "*")
    one.configure(scopes=["repo"])
    upstream.metadata[endpoint] = upstream.issuer.replace("127.0.0.1", "localhost")
    assert "could not be connected" in await one.connect()
    assert "not an https URL" in caplog.text


async def test_a_public_issuer_is_reached_at_the_address_that_was_checked(
    one, upstream, monkeypatch
):
    monkeypatch.setattr(_fetcher, "_is_public", lambda address: address == "127.0.0.1")
    monkeypatch.setattr(Network, "_is_trusted", lambda *_: False)
    one.configure(unsafe_plaintext=True)
    await one.connect()
    assert await one.call() == "octomina"


async def test_metadata_cannot_steer_a_request_to_the_gateways_own_network(upstream):
    inside = upstream.issuer + METADATA
    remote = Server(url="https://git.example/mcp", unsafe_plaintext=True)
    for url in (inside, inside.replace("127.0.0.1", "localhost")):
        with pytest.raises(OAuthError, match="not on the public internet"):
            await Network(remote).send("GET", url)
    assert not upstream.requests
    vouched = Network(remote.model_copy(update={"issuer": upstream.issuer}))
    assert (await vouched.send("GET", inside)).fields["issuer"] == upstream.issuer
