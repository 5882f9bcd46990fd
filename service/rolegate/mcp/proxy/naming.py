"""Translates between the names that a client uses and the catalog's, which are `SERVER/name`.

It runs in front of the guard, so the name that is checked is the name that is routed. At an
endpoint with one server, a client uses that server's own names. With every server:

- A tool or a prompt is `SERVER_name`. If that is too long, has characters that model APIs refuse,
  or could be read as another server's, it is cut to fit and ends in a digest.
- A resource keeps its URI, which links and views rely on. Only if the caller may use the same URI
  of two servers does it become `rolegate://SERVER/URI`.
"""

import asyncio
import re
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from hashlib import sha256
from typing import Any, cast

from mcp import MCPError
from mcp.server import OutgoingMiddleware
from mcp.types import INVALID_PARAMS

from rolegate.client import InvalidRequest
from rolegate.common.uri_templates import entry_for
from rolegate.mcp._failures import REFUSED, is_permitted, unknown_tool
from rolegate.mcp.guard import lists
from rolegate.mcp.guard.lists import LISTS, OWN_TOOLS, WITHHELD
from rolegate.mcp.guard.protocol import Context, Json, session_of
from rolegate.mcp.guard.requesters import RequesterResolver
from rolegate.mcp.proxy.extensions import has_view, views_of, without_view
from rolegate.mcp.proxy.transport.session import Handle
from rolegate.mcp.proxy.view import View, view_of

_LONGEST = 64
_UNFIT = re.compile("[^A-Za-z0-9_-]")
_HAS_DIGEST = re.compile(r"_[0-9a-f]{10}\Z").search
_SCHEME = "rolegate://"
_MOST_URIS = 1000  # per request
_SUBSCRIBED = "rolegate.subscribed_as"  # in a session's state


@lru_cache(maxsize=16384)
def merged_name(name: str, servers: frozenset[str]) -> str:
    """Returns what a client calls the catalog's `SERVER/name`, where these servers are merged."""
    server, _, own = name.partition("/")
    plain = f"{server}_{own}"
    fits = len(plain) <= _LONGEST and not _UNFIT.search(plain) and not _HAS_DIGEST(plain)
    if fits and _server_in(plain, servers) == server:
        return plain
    digest = sha256(name.encode(errors="replace")).hexdigest()[:10]
    return f"{_UNFIT.sub('_', plain)[: _LONGEST - 11]}_{digest}"


def _server_in(name: str, servers: Collection[str]) -> str:
    """Returns the longest server's name that `name` begins with, before a "_", or else ""."""
    stem = name[:_LONGEST]
    while stem := stem.rpartition("_")[0]:
        if stem in servers:
            break
    return stem


def shown_name(view: View, name: str) -> str:
    if name in OWN_TOOLS:
        return name
    if view.merged:
        return merged_name(name, frozenset(view.servers))
    return name.removeprefix(view.server.prefix) if view.server else name


def has_links(result: Json) -> bool:
    for block in result.get("content", ()):  # noqa: SIM110 (a generator is slower)
        if block["type"] == "resource_link":
            return True
    return False


class Naming:
    """Middleware that rewrites a request's names, and its result's."""

    def __init__(self, requesters: RequesterResolver, guarded: Handle) -> None:
        self._requesters, self._client, self._guarded = requesters, requesters.client, guarded
        self._digested: dict[str, str] = {}  # the catalog's name for each name with a digest
        self._methods: dict[str, Callable[[Context, View, Json], Awaitable[Json]]] = {
            **dict.fromkeys(LISTS, self._list),
            "tools/call": self._call_tool,
            "prompts/get": self._get_prompt,
            "resources/read": self._read,
            "resources/subscribe": self._subscribe,
            "resources/unsubscribe": self._unsubscribe,
            "subscriptions/listen": self._listen,
            "completion/complete": self._complete,
        }

    def __call__(self, ctx: Context) -> Awaitable[Json]:
        view, rename = view_of(ctx), self._methods.get(ctx.method)
        if rename is None or (view.server and not view.server.prefix):
            return self._guarded(ctx)
        ctx.params = params = dict(ctx.params or {})
        return rename(ctx, view, params)

    async def _list(self, ctx: Context, view: View, params: Json) -> Json:
        (section, key, name), page = LISTS[ctx.method], await self._guarded(ctx)
        shown: Callable[[str], str] = partial(shown_name, view)
        if view.merged and section == "resources":
            shown = _UriNames(view.allowed.entries[section] if view.allowed else (), view).shown
        elif view.merged:
            servers = frozenset(view.servers)
            shown = lambda name: name if name in OWN_TOOLS else merged_name(name, servers)  # noqa: E731
        if view.merged and section == "tools" and any(map(has_view, page[key])):
            uris = _UriNames(view.allowed.entries["resources"] if view.allowed else (), view)
            page[key] = [*map(uris.with_own_view_only, page[key])]
        page[key] = [entry | {name: shown(entry[name])} for entry in page[key]]
        if unfit := page.get("_meta", {}).get(WITHHELD):
            renamed = [entry | {name: shown(entry[name])} for entry in unfit]
            page["_meta"] = page["_meta"] | {WITHHELD: renamed}
        return page

    async def _call_tool(self, ctx: Context, view: View, params: Json) -> Json:
        """Its result goes through `finish_call`."""
        if (given := params["name"]) not in OWN_TOOLS:
            view.given = given
            params["name"] = view.name = await self._route_name(ctx, view, given)
        return await self._guarded(ctx)

    async def finish_call(self, ctx: Context, view: View, result: Json) -> Json:
        """Puts a tool's refusal, or its links to resources, in the client's names."""
        blocks = result.get("content", ())
        if result.get("isError") and _is_refusal(result.get("_meta")):
            reworded = partial(with_given_name, view.name, view.given)
            blocks = [b | {"text": reworded(b["text"])} if "text" in b else b for b in blocks]
            return result | {"content": blocks, "_meta": _reword(result["_meta"], reworded)}
        links = [block for block in blocks if block["type"] == "resource_link"]
        if links and view.merged and view.server:
            with suppress(Exception):  # the call has run, so its result must arrive
                listed = await lists.list_allowed(self._client, self._requesters.for_lists(ctx))
                uris = _UriNames(lists.names(listed, "resources"), view)
                for link in links:
                    link["uri"] = uris.shown(view.server.prefix + link["uri"])
        return result

    async def _get_prompt(self, ctx: Context, view: View, params: Json) -> Json:
        given = params["name"]
        params["name"] = await self._route_name(ctx, view, given)
        return await self._checked(ctx, params["name"], given)

    async def _read(self, ctx: Context, view: View, params: Json) -> Json:
        given = params["uri"]
        params["uri"] = name = await self._route_uri(ctx, view, given)
        result = await self._checked(ctx, name, given)
        if view.merged and given.startswith(_SCHEME):
            for contents in result.get("contents", ()):
                contents["uri"] = f"{_SCHEME}{name.partition('/')[0]}/{contents['uri']}"
        return result

    async def _complete(self, ctx: Context, view: View, params: Json) -> Json:
        ref = params["ref"]
        is_prompt = ref["type"] == "ref/prompt"
        key, route = ("name", self._route_name) if is_prompt else ("uri", self._route_template)
        params["ref"] = ref | {key: await route(ctx, view, ref[key])}
        return await self._checked(ctx, params["ref"][key], ref[key])

    async def _subscribe(self, ctx: Context, view: View, params: Json) -> Json:
        given, spellings = params["uri"], _subscribed(ctx)
        params["uri"] = name = await self._route_uri(ctx, view, given)
        is_new, spellings[name] = name not in spellings, given
        try:
            return await _respelling(spellings, ctx, lambda ctx: self._checked(ctx, name, given))
        except BaseException:
            if is_new:
                spellings.pop(name, None)
            raise

    async def _unsubscribe(self, ctx: Context, view: View, params: Json) -> Json:
        spellings = _subscribed(ctx)
        params["uri"] = next((n for n, given in spellings.items() if given == params["uri"]), "")
        spellings.pop(params["uri"], None)
        return await self._guarded(ctx)

    async def _listen(self, ctx: Context, view: View, params: Json) -> Json:
        wanted, spellings = params["notifications"], {}
        if uris := wanted.get("resourceSubscriptions"):
            for given in uris[:_MOST_URIS]:
                with suppress(MCPError):  # the acknowledgement says which were accepted
                    spellings[await self._catalog_uri(ctx, view, given)] = given
            params["notifications"] = wanted | {"resourceSubscriptions": list(spellings)}
        return await _respelling(spellings, ctx, self._guarded)

    async def _checked(self, ctx: Context, name: str, given: str) -> Json:
        """Passes the request on. A refusal then names the entry as the client does."""
        try:
            return await self._guarded(ctx)
        except MCPError as error:
            if error.code != REFUSED or not _is_refusal(error.data):
                raise
            reworded = partial(with_given_name, name, given)
            data = _reword(error.data, reworded)
            raise MCPError(REFUSED, reworded(error.message), data) from None

    async def _route_name(self, ctx: Context, view: View, given: str) -> str:
        """Chooses the server for a tool or a prompt, and returns the catalog's name for it."""
        if view.server:
            return view.server.prefix + given
        if _UNFIT.search(given):  # such as the catalog's own spelling
            raise unknown_tool(given[:200])
        if _HAS_DIGEST(given):
            if given not in self._digested:
                await self._learn_digests(ctx, view)
            name = self._digested.get(given, given)
        else:
            server = _server_in(given, view.servers)
            name = f"{server}/{given[len(server) + 1 :]}" if server else given
        view.server = view.servers.get(name.partition("/")[0]) if "/" in name else None
        return name

    async def _learn_digests(self, ctx: Context, view: View) -> None:
        requester = self._requesters.for_lists(ctx)
        listed = await lists.list_allowed(self._client, requester)
        me = await self._client.who_am_i(requester.caller, requester.workspace)
        hidden = [tool.name for tool in me.hidden_tools]
        for name in (*lists.names(listed, "tools"), *lists.names(listed, "prompts"), *hidden):
            if "/" in name and _HAS_DIGEST(shown := shown_name(view, name)):
                self._digested.setdefault(shown, name)

    async def _route_template(self, ctx: Context, view: View, given: str) -> str:
        """Like `_route_uri`, for a template that the catalog may spell in another way."""
        if view.server is None:
            listed = await lists.list_allowed(self._client, self._requesters.for_lists(ctx))
            entries = lists.names(listed, "resources")
            owners = [s for s in view.servers.values() if entry_for(s.prefix + given, entries)]
            view.server = owners[0] if len(owners) == 1 else None
        return await self._route_uri(ctx, view, given)

    async def _route_uri(self, ctx: Context, view: View, given: str) -> str:
        name = await self._catalog_uri(ctx, view, given)
        view.server = view.server or view.servers.get(name.partition("/")[0])
        return name

    async def _catalog_uri(self, ctx: Context, view: View, given: str) -> str:
        """Finds the server whose part of the catalog has this URI, and returns its name there."""
        if view.server:
            return view.server.prefix + given
        if given.startswith(_SCHEME):
            return given.removeprefix(_SCHEME)
        requester = self._requesters.for_lists(ctx)

        async def refusal_code(name: str) -> str:
            caller, workspace = requester.caller, requester.workspace
            try:
                found = await self._client.check(
                    caller, workspace, name, {}, kind="resource", probe=True
                )
            except InvalidRequest:
                return "invalid_request"
            return found.refusal.code if found.refusal and not is_permitted(found) else ""

        names = [server.prefix + given for server in view.servers.values()]
        codes = dict(zip(names, await asyncio.gather(*map(refusal_code, names)), strict=True))
        if len(allowed := [name for name, code in codes.items() if not code]) > 1:
            choices = " or ".join(_SCHEME + name for name in allowed)
            raise MCPError(INVALID_PARAMS, f"Several servers have this resource; ask for {choices}")
        # If none allows it, let the guard refuse it in the words of one that has it.
        known = (name for name, code in codes.items() if code != "unknown_tool")
        return next(iter(allowed), None) or next(known, names[0] if names else given)


class _UriNames:
    """Spells resources' URIs for one caller, given the catalog's entries that they may use."""

    def __init__(self, entries: Collection[str], view: View) -> None:
        self._exact: dict[str, set[str]] = {}  # the servers that have each URI
        self._stems: set[tuple[str, str]] = set()  # servers, and how their templates begin
        for server, _, uri in (entry.partition("/") for entry in entries):
            if server in view.servers and "{" in uri:
                self._stems.add((server, uri.partition("{")[0]))
            elif server in view.servers:
                self._exact.setdefault(uri, set()).add(server)

    def shown(self, name: str) -> str:
        server, _, uri = name.partition("/")
        start, is_template, _ = uri.partition("{")
        owners = {owner for owner, stem in self._stems if start.startswith(stem)}
        owners |= self._exact.get(uri, set())
        if is_template:
            owners.update(owner for owner, stem in self._stems if stem.startswith(start))
            owners.update(*(of for each, of in self._exact.items() if each.startswith(start)))
        return _SCHEME + name if owners - {server} or uri.startswith(_SCHEME) else uri

    def with_own_view_only(self, tool: Json) -> Json:
        """Drops a view whose URI could lead to another server, which would get the tool's results.

        A view's URI must begin with ui://, so it cannot be respelled.
        """
        server = tool["name"].partition("/")[0]
        is_own = all(self.shown(f"{server}/{uri}") == uri for uri in views_of(tool))
        return tool if is_own else without_view(tool)


def _subscribed(ctx: Context) -> dict[str, str]:
    """Returns how the session spelled each resource that it has subscribed to."""
    session = session_of(ctx)
    spellings: dict[str, str] = session.state.setdefault(_SUBSCRIBED, {}) if session else {}
    return spellings


async def _respelling(spellings: dict[str, str], ctx: Context, handle: Handle) -> Json:
    """Handles a request, and spells the URIs in its notifications as the client did."""

    async def respell(message: Any, send: Any) -> Any:
        params = dict(message.params or {})
        if message.method == "notifications/resources/updated":
            if params["uri"] not in spellings:
                return None
            params["uri"] = spellings[params["uri"]]
        elif uris := params.get("notifications", {}).get("resourceSubscriptions"):
            given = {"resourceSubscriptions": [spellings[uri] for uri in uris]}
            params["notifications"] = params["notifications"] | given
        return await send(replace(message, params=params))

    return cast(Json, await OutgoingMiddleware(respell)(ctx, handle))


def _is_refusal(parts: object) -> bool:
    refusal = parts.get("rolegate/refusal") if isinstance(parts, dict) else None
    return isinstance(refusal, dict) and isinstance(refusal.get("message"), str)


def with_given_name(name: str, given: str, text: str) -> str:
    """Returns a refusal's text with the client's name in place of the catalog's."""
    return text.replace(f'"{name}"', f'"{given}"', 1)


def _reword(parts: Json, reworded: Callable[[str], str]) -> Json:
    refusal = parts["rolegate/refusal"]
    return parts | {"rolegate/refusal": refusal | {"message": reworded(refusal["message"])}}
