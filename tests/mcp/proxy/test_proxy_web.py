"""The proxy's HTTP front: its URLs behind a balancer, pages of other sites, and /metrics."""

import asyncio
from collections import Counter

import httpx2
import pytest
from prometheus_client.parser import text_string_to_metric_families
from starlette.applications import Starlette
from starlette.responses import HTMLResponse
from starlette.routing import Route

from tests.cli.in_process import run
from tests.mcp.issuer import identity_provider
from tests.mcp.proxies import Backend, http_proxy
from tests.mcp.proxy.test_proxy_http import AUDIENCE, ISSUER
from tests.mcp.support import (
    OLD,
    api_key,
    both_revisions,
    connect,
    error_of,
    listening,
    status_of_oversized_header,
    stopped,
    until,
)
from tests.support.browser import launched
from tests.support.processes import eventually

pytestmark = pytest.mark.anyio

PUBLIC = "https://gate.example/notes/mcp"  # only a name: nothing connects to it
METADATA = "/.well-known/oauth-protected-resource"
SCRAPER = "metrics-token-for-tests-only"
CLIENT = {"protocolVersion": OLD, "capabilities": {}, "clientInfo": {"name": "", "version": ""}}
HELLO = {"jsonrpc": "2.0", "id": 0, "method": "initialize", "params": CLIENT}
FORGED = {"Host": "evil.example", "X-Forwarded-Host": "evil.example", "X-Forwarded-Proto": "http"}


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


@pytest.fixture(scope="module")
def key(office_service):
    return api_key(office_service, "mina", "acme").token


@pytest.fixture(scope="module")
def balanced(office_service, tmp_path_factory):
    """A client of a proxy that stands behind a balancer."""
    home = tmp_path_factory.mktemp("balanced")
    with identity_provider() as provider:
        flags = ["--public-url", PUBLIC, "--allow-origin", "https://App.example:443/"]
        flags += ["--allow-origin", "chrome-extension://abc", "--jwt-advertise", "emails:read"]
        flags += ["--jwt-issuer", ISSUER, "--jwt-audience", AUDIENCE]
        flags += ["--jwt-authorization-server", f"{ISSUER}/oauth21"]
        flags += ["--jwks-url", f"{provider.url}/keys", "--", *Backend(home).command]
        with (
            http_proxy(office_service, home, *flags, ROLEGATE_METRICS_TOKEN=SCRAPER) as url,
            httpx2.Client(base_url=url.removesuffix("/mcp"), headers=FORGED) as http,
        ):
            yield http


@pytest.fixture(scope="module")
async def site(anyio_backend):
    async with listening(
        Starlette(routes=[Route("/", HTMLResponse("<title>An app</title>"))])
    ) as url:
        yield url.removesuffix("/mcp")


@pytest.fixture(scope="module")
def local(office_service, site, tmp_path_factory):
    home = tmp_path_factory.mktemp("local")
    backend = Backend(home)
    with http_proxy(office_service, home, "--allow-origin", site, "--", *backend.command) as url:
        yield url, backend


def test_an_oversized_header_is_refused(balanced):
    assert status_of_oversized_header(str(balanced.base_url)) == 400


@pytest.mark.parametrize("path", ["/mcp", "/mcp/", "/notes/mcp", "/notes/mcp/"])
def test_each_spelling_is_served_and_challenges_with_the_public_url(balanced, key, path):
    assert '"serverInfo"' in balanced.post(path, json=HELLO, headers=bearer(key)).text
    refused = balanced.post(path, json=HELLO)
    assert refused.status_code == 401
    assert refused.headers["WWW-Authenticate"] == (
        f'Bearer resource_metadata="https://gate.example{METADATA}/notes/mcp", scope="emails:read"'
    )


@pytest.mark.parametrize("path", ["/notes/mcp", "/notes/mcp/", "/mcp", ""])
def test_the_metadata_names_the_public_url_to_any_page(balanced, path):
    answer = balanced.get(METADATA + path, headers={"Origin": "https://any.example"})
    assert answer.headers["Access-Control-Allow-Origin"] == "*"
    assert answer.json() == {
        "resource": PUBLIC,
        "authorization_servers": [f"{ISSUER}/oauth21"],
        "scopes_supported": ["emails:read"],
        "bearer_methods_supported": ["header"],
    }


@pytest.mark.parametrize("path", ["/healthz/", "/metrics/", "/mcp//", "/notes", "/"])
def test_no_other_path_is_redirected(balanced, path):
    assert balanced.get(path).status_code == 404


@pytest.mark.parametrize(
    ("origin", "status", "readable"),
    [
        ("https://app.example", 200, True),
        ("chrome-extension://abc", 200, True),
        ("https://gate.example", 200, True),
        ("http://app.example", 403, False),
        ("https://app.example.evil.example", 403, False),
        ("https://evil.example", 403, False),
        ("null", 403, False),
    ],
)
def test_only_the_allowed_origins_may_call(balanced, key, origin, status, readable):
    asking = {"Origin": origin, "Access-Control-Request-Method": "POST"}
    answer = balanced.post("/mcp", json=HELLO, headers=bearer(key) | {"Origin": origin})
    assert answer.status_code == status
    for each in (answer, balanced.options("/mcp", headers=asking)):
        assert each.headers.get("Access-Control-Allow-Origin") == (origin if readable else None)
        assert "Access-Control-Allow-Credentials" not in each.headers


async def test_an_allowed_page_reads_the_challenge_and_keeps_a_session(local, site, key):
    script = """async ([url, key, hello]) => {
        const headers = {"Content-Type": "application/json", "Mcp-Param-Region": "eu"};
        const post = () => fetch(url, {method: "POST", headers, body: JSON.stringify(hello)});
        const challenge = (await post()).headers.get("WWW-Authenticate");
        headers.Authorization = `Bearer ${key}`;
        headers["Mcp-Session-Id"] = (await post()).headers.get("Mcp-Session-Id");
        return [challenge, (await fetch(url, {method: "DELETE", headers})).status];
    }"""
    async with launched() as browser:
        page = await browser.new_page()
        await page.goto(site)
        seen = await page.evaluate(script, [local[0], key, HELLO])
    assert seen == ['Bearer realm="mcp"', 200]


@pytest.mark.parametrize(
    "origin",
    ["*", "null", "app.example", "https://*.example", "https://a.example/app", "https://a,b"],
)
def test_what_is_not_one_origin_is_refused_at_the_start(origin):
    flags = ["--workspace", "acme", "--http", "127.0.0.1:0", "--allow-origin", origin]
    ran = run("proxy", *flags, "--", "cat")
    assert ran.code == 2
    assert "is not one origin" in ran.err


def counts(url):
    """By the series' name without its prefix, and its labels' values."""
    page = httpx2.get(url.replace("/mcp", "/metrics")).raise_for_status().text
    return Counter(
        {
            (sample.name.removeprefix("rolegate_proxy_"), *sample.labels.values()): sample.value
            for family in text_string_to_metric_families(page)
            for sample in family.samples
            if sample.name.startswith("rolegate_") and sample.name.endswith(("_total", "_count"))
        }
    )


@both_revisions
async def test_requests_are_counted_by_method_and_outcome(local, key, revision):
    url, backend = local
    async with connect(url, revision, key) as client:
        await client.list_tools()
        before = counts(url)
        for do in ("nothing", "fail", "babble"):
            await client.call_tool("listContacts", {"do": do})
        await error_of(client.call_tool("listContacts", {"do": "error"}))
        await client.call_tool("createRule")
        await error_of(client.read_resource("mail://invoices"))
        backend.forget()
        hanging = asyncio.create_task(client.call_tool("listContacts", {"do": "hang"}))
        await until(lambda: backend.read("tools/call"))
        hanging.cancel()
        await until(lambda: backend.read("notifications/cancelled"))
    cancelled = ("requests_total", "tools/call", "cancelled")
    eventually(lambda: (counts(url) - before)[cancelled])
    added = counts(url) - before
    assert {key[1:]: n for key, n in added.items() if key[0] == "requests_total"} == {
        ("tools/call", "allowed"): 2,
        ("tools/call", "upstream_unavailable"): 1,
        ("tools/call", "error"): 1,
        ("tools/call", "missing_permission"): 1,
        ("tools/call", "cancelled"): 1,
        ("resources/read", "missing_permission"): 1,
    }
    assert added["request_seconds_count", "tools/call"] == 6


async def test_a_caller_cannot_make_up_labels(local, key):
    url, _ = local
    with httpx2.Client(headers=bearer(key)) as http:
        http.headers["Mcp-Session-Id"] = http.post(url, json=HELLO).headers["Mcp-Session-Id"]
        before = counts(url)
        for number in range(3):
            http.post(url, json={"jsonrpc": "2.0", "id": number, "method": f"made/up{number}"})
    assert counts(url) - before == {
        ("requests_total", "other", "error"): 3,
        ("request_seconds_count", "other"): 3,
        ("http_responses_total", "200"): 3,
    }


async def test_a_bad_token_and_an_outage_are_counted_and_a_page_can_read_both(
    local, site, office_service, key
):
    url, _ = local
    before = counts(url)
    answers = [httpx2.post(url, json=HELLO, headers=bearer("wrong") | {"Origin": site})]
    async with stopped(office_service):
        answers += [httpx2.post(url, json=HELLO, headers=bearer(key) | {"Origin": site})]
    assert [answer.headers["Access-Control-Allow-Origin"] for answer in answers] == [site, site]
    assert counts(url) - before == {("http_responses_total", code): 1 for code in ("401", "503")}
    eventually(lambda: httpx2.post(url, json=HELLO, headers=bearer(key)).is_success)


def test_only_the_metrics_token_opens_the_metrics(balanced, key):
    for headers in ({}, {"Host": "127.0.0.1"}, bearer(key), {"Authorization": "Bearer é".encode()}):
        assert balanced.get("/metrics", headers=headers).status_code == 401
    assert "rolegate_proxy_requests" in balanced.get("/metrics", headers=bearer(SCRAPER)).text
    assert balanced.post("/mcp", json=HELLO, headers=bearer(SCRAPER)).status_code == 401


@pytest.mark.parametrize("header", ["Host", "X-Forwarded-For", "Forwarded"])
def test_with_no_token_a_tunnel_cannot_read_the_metrics(local, header):
    answer = httpx2.get(local[0].replace("/mcp", "/metrics"), headers={header: "far.example"})
    assert answer.status_code == 403


def test_with_no_token_a_proxy_with_a_public_url_has_no_metrics(office_service, key, tmp_path):
    flags = ["--public-url", "https://Gate.example:443", "--", *Backend(tmp_path).command]
    with http_proxy(office_service, tmp_path, *flags) as url:
        assert httpx2.get(url.replace("/mcp", "/metrics")).status_code == 403
        own_page = bearer(key) | {"Origin": "https://gate.example"}
        assert httpx2.post(url.removesuffix("mcp"), json=HELLO, headers=own_page).status_code == 200
