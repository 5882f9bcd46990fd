"""A host application in this process, and a person and an app that speak HTTP to it."""

import asyncio
import json
import re
from html import unescape
from urllib.parse import parse_qsl, urlsplit

import httpx2
from mcp.server.mcpserver import MCPServer
from starlette.responses import PlainTextResponse

from rolegate.client import Caller
from rolegate.mcp import protect
from rolegate.mcp.oauth import AuthorizationServer
from tests.mcp.support import until
from tests.support.oauth import CALLBACK, CHALLENGE, RESOURCE, VERIFIER

ACCOUNT_TOKEN = "account-token-for-tests-only"
APPS = "/account/apps"
DOCUMENT = "https://publisher.example/oauth/client.json"


class Host:
    """Its sign-in is a cookie. No request leaves the process, whatever its URL."""

    def __init__(self, client, resource=RESOURCE, **settings):
        usual = {"signed_in": lambda request: request.cookies.get("user"), "sign_in_url": "/login"}
        usual["client_documents"] = self._published
        self.documents = {}
        self.oauth = AuthorizationServer(client, resource=resource, **usual | settings)
        server = MCPServer(auth=self.oauth.settings, token_verifier=self.oauth.token_verifier)
        protect(server, client)
        self.asgi = server.streamable_http_app()
        self.asgi.routes.extend(self.oauth.routes)
        self.http = self.browser(None)

    async def _published(self, url):
        if url not in self.documents:
            raise OSError("nothing is there")
        document = self.documents[url]
        return document if isinstance(document, bytes) else json.dumps(document).encode()

    def publish(self, url=DOCUMENT, **metadata):
        """An app that does not register, since its id is the URL of this document."""
        usual = {"client_id": url, "client_name": "Assistant", "redirect_uris": [CALLBACK]}
        self.documents[url] = given(usual | metadata)
        return App(self, {"client_id": url})

    def browser(self, user="mina"):
        return httpx2.AsyncClient(
            transport=httpx2.ASGITransport(self.asgi),
            base_url=str(self.oauth.settings.issuer_url),
            cookies={"user": user} if user else {},
        )

    async def register(self, **metadata):
        usual = {"client_name": "Assistant", "redirect_uris": [CALLBACK]}
        return await self.http.post("/register", json=usual | metadata)

    async def app(self, **metadata):
        registered = await self.register(**metadata)
        assert registered.status_code == 201, registered.text
        return App(self, registered.json())


class Site:
    """Serves a `host` to a real client. `/back` stands for an app, and keeps what it is `told`.

    While `double_click` is set, each answer takes 200 ms, and the answer to a first post also waits
    for the second, so that no test depends on how fast it clicks.
    """

    def __init__(self):
        self.told, self.double_click, self.posts = [], False, 0

    async def __call__(self, scope, receive, send):
        async def slowly(message):
            if self.double_click and message["type"] == "http.response.start":
                if scope["method"] == "POST":
                    self.posts += 1
                    await until(lambda: self.posts > 1)
                await asyncio.sleep(0.2)
            await send(message)

        if scope["type"] != "http":
            return
        if scope["path"] == "/back":
            self.told.append(dict(parse_qsl(scope["query_string"].decode())))
            await PlainTextResponse("Back at the app")(scope, receive, slowly)
        else:
            await self.host.asgi(scope, receive, slowly)


class App:
    """Each step takes the fields in which it differs from the usual. None leaves one out."""

    def __init__(self, host, registration):
        self.host = host
        self.id, self.secret = registration["client_id"], registration.get("client_secret")

    async def authorize(self, **fields):
        usual = {
            "client_id": self.id,
            "response_type": "code",
            "code_challenge": CHALLENGE,
            "redirect_uri": CALLBACK,
            "state": "a&b=c",
        }
        return await self.host.http.get("/authorize", params=given(usual | fields))

    async def consent_url(self, **fields):
        return (await self.authorize(**fields)).headers["location"]

    async def code(self, url=None, **choice):
        answer = await submit(
            self.host.browser(), url or await self.consent_url(), **ALLOW | choice
        )
        return query(answer)["code"]

    async def post(self, path, auth=None, **fields):
        form = given({"client_id": self.id, "client_secret": self.secret} | fields)
        return await self.host.http.post(path, data=form, auth=auth)

    async def exchange(self, code, **fields):
        usual = {"code_verifier": VERIFIER, "redirect_uri": CALLBACK}
        return await self.post(
            "/token", grant_type="authorization_code", code=code, **usual | fields
        )

    async def connect(self, url=None, **choice):
        return (await self.exchange(await self.code(url, **choice))).raise_for_status().json()

    async def refresh(self, tokens, **fields):
        token = tokens["refresh_token"]
        return await self.post("/token", grant_type="refresh_token", refresh_token=token, **fields)


ALLOW = {"decision": "allow", "workspace": "acme", "access": "all"}


def button(within, name):
    return within.get_by_role("button", name=name)


def given(fields):
    return {name: value for name, value in fields.items() if value is not None}


def caller(tokens):
    return Caller(token=tokens["access_token"], resource=RESOURCE)


def query(response):
    return dict(parse_qsl(urlsplit(response.headers["location"]).query))


def error(response):
    return response.status_code, response.json()["error"]


def values(page, name, checked=False):
    """Those of the page's fields with this name."""
    found = re.findall(rf'name="{name}" value="([^"]*)"([^>]*)>', page.text)
    return [unescape(value) for value, rest in found if not checked or "checked" in rest]


def words(page):
    """What a person reads."""
    return " ".join(
        unescape(re.sub(r"<style.*?</style>|<[^>]+>", "", page.text, flags=re.S)).split()
    )


async def submit(browser, url, to=None, headers=None, **fields):
    """Opens a page, and posts with its CSRF token."""
    token = values(await browser.get(url), "csrf_token")[0]
    return await browser.post(
        to or url, data=given({"csrf_token": token} | fields), headers=headers
    )
