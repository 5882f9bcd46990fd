"""A host application with the console, and a person who reads its pages and sends its forms."""

import re
from contextlib import asynccontextmanager
from html.parser import HTMLParser
from types import SimpleNamespace
from urllib.parse import urlencode

import httpx2
from starlette.applications import Starlette

from rolegate.console import Console
from tests.mcp.oauth.support import words
from tests.mcp.support import listening

ORIGIN = "https://app.example"


def host(client, origin=ORIGIN, **settings):
    """Its sign-in is a cookie."""
    usual = {"signed_in": lambda request: request.cookies.get("user"), "sign_in_url": "/login"}
    return Starlette(routes=Console(client, url=f"{origin}/admin", **usual | settings).routes)


@asynccontextmanager
async def served(client, **settings):
    """Gives the origin of such an application, on a loopback port."""
    site = {}

    async def app(scope, receive, send):
        if scope["type"] == "http":
            await site["app"](scope, receive, send)

    async with listening(app) as url:
        origin = url.removesuffix("/mcp")
        site["app"] = host(client, origin, **settings)
        yield origin


def path(page, workspace="acme", /, **query):
    return f"/admin/{page}?{urlencode({'workspace': workspace} | query)}"


class Person:
    """No request leaves the process."""

    def __init__(self, app, user):
        self.http = httpx2.AsyncClient(
            transport=httpx2.ASGITransport(app),
            base_url=ORIGIN,
            cookies={"user": user} if user else {},
            follow_redirects=True,
        )

    async def open(self, page, workspace="acme", /, **query):
        return await self.get(path(page, workspace, **query))

    async def get(self, url):
        return Page(self, await self.http.get(url))


class Page(HTMLParser):
    """`forms` holds the fields that each would send as it stands, and its buttons."""

    def __init__(self, person, response):
        super().__init__()
        self.person, self.response, self.status = person, response, response.status_code
        self.forms, self.links, self.offered = [], [], {}
        self.text = words(SimpleNamespace(text=re.sub("<(li|small)", r" <\1", response.text)))
        self._open = self._select = None
        self.feed(response.text)

    def handle_starttag(self, tag, attributes):
        given = dict(attributes)
        name, value = given.get("name"), given.get("value", "")
        if tag == "form":
            self.forms.append({"method": given.get("method"), "fields": {}, "buttons": []})
        elif tag in ("a", "button", "textarea"):
            self._open = given | {"tag": tag, "words": ""}
        elif tag == "select":
            self._select = name
        elif tag == "option" and self._select:
            self.offered.setdefault(self._select, []).append(value)
            if "selected" in given or self._select not in self.forms[-1]["fields"]:
                self.forms[-1]["fields"][self._select] = [value]
        elif tag == "input":
            self.offered.setdefault(name, []).append(value)
            if given.get("type") not in ("checkbox", "radio") or "checked" in given:
                self.forms[-1]["fields"].setdefault(name, []).append(value)

    def handle_data(self, data):
        if self._open:
            self._open["words"] += data

    def handle_endtag(self, tag):
        self._select = None if tag == "select" else self._select
        if self._open and self._open["tag"] == tag:
            element, self._open = self._open, None
            element["label"] = element.get("aria-label") or element["words"].strip()
            if tag == "a":
                self.links.append(element)
            elif tag == "button":
                self.forms[-1]["buttons"].append(element)
            elif "name" in element:
                self.forms[-1]["fields"][element["name"]] = [element["words"]]
            else:
                self.secret = element["words"]

    @property
    def buttons(self):
        return [button["label"] for form in self.forms for button in form["buttons"]]

    def link_labels(self):
        return [link["label"] for link in self.links]

    def form(self, label):
        [(form, button)] = [(f, b) for f in self.forms for b in f["buttons"] if b["label"] == label]
        pressed = {button["name"]: [button["value"]]} if "name" in button else {}
        return form["method"], form["fields"] | pressed

    def typed(self, label):
        return self.form(label)[1]

    async def press(self, label, fields=None, /, **more):
        """Sends a form, with some of its fields changed."""
        method, usual = self.form(label)
        sent, url, http = usual | (fields or {}) | more, self.response.url, self.person.http
        buttons = (button for form in self.forms for button in form["buttons"])
        url = url.join(next(b.get("formaction", "") for b in buttons if b["label"] == label))
        if method == "post":
            return Page(self.person, await http.post(url, data=sent))
        return Page(self.person, await http.get(url.copy_with(query=None), params=sent))

    async def follow(self, label):
        href = next(link["href"] for link in self.links if link["label"].startswith(label))
        return await self.person.get(self.response.url.join(href))
