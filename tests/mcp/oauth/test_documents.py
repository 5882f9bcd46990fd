"""Clients whose id is the URL of a metadata document. No test connects beyond loopback."""

import asyncio
import ssl
from dataclasses import replace
from itertools import repeat

import httpx2
import pytest
from mcp import Client
from mcp.client.oauth import BrowserAuth

from rolegate.mcp.oauth._fetcher import MOST_BYTES, PublicFetcher
from tests.mcp.oauth.support import ALLOW, APPS, DOCUMENT, App, Host, caller, error, submit, words
from tests.support.certificates import self_signed
from tests.support.oauth import CALLBACK
from tests.support.rpc import verdict

pytestmark = pytest.mark.anyio

PUBLIC, PUBLIC_6 = "93.184.215.14", "2606:2800:21f::1"  # only ever given to a stand-in transport
DISCOVERY = "/.well-known/oauth-authorization-server"


async def refusal_of(app, **fields):
    page = await app.authorize(**fields)
    assert (page.status_code, page.headers.get("location")) == (400, None)
    assert "Tell the app" not in page.text
    return words(page)


async def test_app_connects_with_no_registration_and_its_host_is_shown(host, account_service):
    assert (await host.http.get(DISCOVERY)).json()["client_id_metadata_document_supported"]
    app = host.publish()
    url = await app.consent_url()
    assert "Published by publisher.example " in words(await host.browser().get(url))
    host.documents.clear()  # only /authorize fetches
    tokens = (await app.refresh(await app.connect(url))).json()
    assert verdict(account_service.rpc, caller(tokens)) == "allowed"
    assert "Published by publisher.example." in words(await host.browser().get(APPS))
    assert (await app.post("/revoke", token=tokens["access_token"])).status_code == 200
    assert error(await app.refresh(tokens)) == (400, "invalid_grant")


async def test_registered_app_has_no_publisher_whatever_it_claims(host):
    app = await host.app(client_id=DOCUMENT, client_uri=DOCUMENT, document_url=DOCUMENT)
    assert "publisher.example" not in (await host.browser().get(await app.consent_url())).text


async def test_changed_document_counts_at_the_next_sign_in_and_keeps_approvals(host):
    app, moved = host.publish(), CALLBACK + "2"
    tokens = await app.connect()
    host.publish(client_name="Renamed", redirect_uris=[moved])
    assert "not registered" in await refusal_of(app)
    page = await host.browser().get(await app.consent_url(redirect_uri=moved))
    assert "Renamed" in words(page)
    host.documents.clear()
    assert "nothing is there" in await refusal_of(app, redirect_uri=moved)
    assert (await app.refresh(tokens)).status_code == 200


async def test_documents_that_real_clients_publish(host):
    ports = [f"http://{h}:{n}/back" for h in ("127.0.0.1", "localhost") for n in range(9000, 9010)]
    native = host.publish(redirect_uris=ports, grant_types=["authorization_code", "device_code"])
    page = await host.browser().get(
        await native.consent_url(redirect_uri="http://localhost:7/back")
    )
    assert "any program on your device can claim to be it" in words(page)
    signing = host.publish(
        f"{DOCUMENT}?for=mail",
        token_endpoint_auth_method="private_key_jwt",
        token_endpoint_auth_methods_supported=["none", "private_key_jwt"],
    )
    assert await signing.connect()


async def test_unusable_document_is_explained(host):
    for metadata, why in [
        ({"client_id": DOCUMENT + "x"}, "not its own URL"),
        ({"client_id": None}, "client_id: Field required"),
        ({"client_secret": "s"}, "publishes a client_secret"),
        ({"token_endpoint_auth_method": "client_secret_basic"}, 'must be "none"'),
        ({"token_endpoint_auth_method": "private_key_jwt"}, 'must be "none"'),
        ({"grant_types": ["client_credentials"]}, "authorization code flow"),
        ({"redirect_uris": None}, "1 to 10 redirect URIs"),
        ({"redirect_uris": ["http://assistant.example/"]}, "must be https"),
        ({"client_name": "n" * 101}, "limit of 100"),
    ]:
        assert why in await refusal_of(app := host.publish(**metadata)), metadata
    for body in (b"<html>", b"[]", b"\xff", b"[" * 9000, b'{"client_id": "\\ud800"}'):
        host.documents[DOCUMENT] = body
        assert "document cannot be used" in await refusal_of(app)


async def test_url_that_could_mislead_is_not_fetched(host):
    for url in (
        "http://publisher.example/client.json",
        "https://publisher.example",
        "https://trusted.example@publisher.example/client.json",
        "https://trusted.example\\.publisher.example/client.json",
        "https://publisher.example/a/../client.json",
        "https://publisher.example/a/%2E%2e/client.json",
        "https://publisher.example/client.json#part",
        "https://publisher.example:99999/client.json",
        "https://publisher..example/client.json",
        "https://рublisher.example/client.json",
        DOCUMENT + "\n",
        DOCUMENT + "x" * 255,
    ):
        assert "its URL must be https" in await refusal_of(host.publish(url)), url


async def test_documents_can_be_turned_off(host, account_client):
    await host.publish().connect()
    off = Host(account_client, client_documents=False)
    assert not (await off.http.get(DISCOVERY)).json()["client_id_metadata_document_supported"]
    assert "only clients that register" in await refusal_of(App(off, {"client_id": DOCUMENT}))


async def test_official_client_signs_in_with_its_document(site):
    site.host.publish(redirect_uris=["http://127.0.0.1/cimd/callback"])

    async def allow(url):
        async with httpx2.AsyncClient(trust_env=False) as http:
            authorize = (await http.get(url)).headers["location"]  # from the client's own listener
            consent = (await http.get(authorize)).headers["location"]
            answer = await submit(site.host.browser(), consent, **ALLOW)
            await http.get(answer.headers["location"])

    auth = BrowserAuth("Assistant", open_url=allow, client_metadata_url=DOCUMENT)
    async with Client(f"{site.url}/mcp", auth=auth) as client:
        assert (await client.call_tool("whoAmI")).structured_content["app"] == DOCUMENT


async def test_server_as_shipped_will_not_fetch_from_itself(site, account_client):
    own = site.url.replace("http://127.0.0.1", "https://localhost") + "/back"
    app = App(Host(account_client, client_documents=True), {"client_id": own})
    assert "not on the public internet" in await refusal_of(app)


def fetcher(answer, *addresses, **settings):
    """With a list of the requests that it would have sent."""
    sent = []

    async def resolve(host):
        return addresses

    def handle(request):
        sent.append(request)
        return answer(request)

    return PublicFetcher(resolve, lambda: httpx2.MockTransport(handle), **settings), sent


def streamed(chunks, status=200, **headers):
    async def body():
        for chunk in chunks:
            await asyncio.sleep(0)
            yield chunk

    return lambda request: httpx2.Response(status, headers=headers, content=body())


@pytest.mark.parametrize(
    "addresses",
    [
        *[
            "127.0.0.1",
            "0.0.0.0",
            "10.0.0.1",
            "172.16.0.1",
            "192.168.0.1",
            "169.254.0.1",
            "100.64.0.1",
        ],
        *["192.0.0.100", "198.18.0.1", "224.0.0.1", "255.255.255.255"],
        *["::", "::1", "fd00::1", "fe80::1%eth0", "fec0::1", "ff0e::1", "2001::1", "2002:a00:1::"],
        *["::ffff:10.0.0.1", "::10.0.0.1", "64:ff9b::10.0.0.1"],
        f"{PUBLIC},10.0.0.1",
        "",
    ],
)
async def test_only_public_addresses_are_asked(addresses):
    fetch, sent = fetcher(streamed([b"{}"]), *filter(None, addresses.split(",")))
    with pytest.raises(OSError, match="not on the public internet"):
        await fetch(DOCUMENT)
    assert sent == []


async def test_next_address_is_tried_if_one_does_not_connect():
    def answer(request):
        if request.url.host == PUBLIC_6:
            raise httpx2.ConnectError("no route")
        return streamed([b"{", b"}"])(request)

    fetch, sent = fetcher(answer, PUBLIC_6, f"64:ff9b::{PUBLIC}")
    assert (await fetch(DOCUMENT), len(sent)) == (b"{}", 2)


async def test_redirect_is_not_followed():
    fetch, sent = fetcher(streamed([], 302, location="https://publisher.example/moved"), PUBLIC)
    with pytest.raises(OSError, match="HTTP 302"):
        await fetch(DOCUMENT)
    assert len(sent) == 1


async def test_endless_answer_is_cut_off_by_size_or_by_time():
    assert await fetcher(streamed([b" " * MOST_BYTES]), PUBLIC)[0](DOCUMENT)
    with pytest.raises(OSError, match="limit of 16 KiB"):
        await fetcher(streamed(repeat(b" " * 1000)), PUBLIC)[0](DOCUMENT)

    async def drip():
        yield b"{"
        await asyncio.Event().wait()

    slow, _ = fetcher(lambda request: httpx2.Response(200, content=drip()), PUBLIC, seconds=0.01)
    for fetch in (slow, replace(slow, resolve=lambda host: asyncio.Event().wait())):
        with pytest.raises(OSError, match="did not arrive"):
            await fetch(DOCUMENT)


async def test_connection_goes_to_the_checked_address_and_verifies_the_name(tmp_path):
    files = self_signed(tmp_path, "publisher")  # for the name 127.0.0.1, and no other
    serving, heard, asked = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH), [], []
    serving.load_cert_chain(*files)

    async def answer(reader, writer):
        heard.append(await reader.readuntil(b"\r\n\r\n"))
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n{}")
        writer.close()

    class ToLoopback(httpx2.AsyncHTTPTransport):
        async def handle_async_request(self, request):
            asked.append(request.url.host)
            request.url = request.url.copy_with(host="127.0.0.1", port=port)
            return await super().handle_async_request(request)

    async def resolve(host):
        return [PUBLIC]

    trusting = ssl.create_default_context(cafile=files[0])
    fetch = PublicFetcher(resolve, lambda: ToLoopback(verify=trusting), seconds=60)
    async with await asyncio.start_server(answer, "127.0.0.1", 0, ssl=serving) as server:
        port = server.sockets[0].getsockname()[1]
        assert await fetch("https://127.0.0.1/oauth/client.json") == b"{}"
        with pytest.raises(OSError, match="valid certificate"):
            await fetch(DOCUMENT)
    assert asked == [PUBLIC] * 2
    (request,) = heard
    assert request.startswith(b"GET /oauth/client.json HTTP/1.1\r\n")
    assert b"Host: 127.0.0.1\r\n" in request
