"""Answers a request for a list: one page of one server, or the whole lists of several."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from mcp import MCPError, types

from rolegate.mcp._failures import Refused, Undecided
from rolegate.mcp.guard.lists import LISTS, WITHHELD
from rolegate.mcp.guard.protocol import Context, Json
from rolegate.mcp.proxy import handshake
from rolegate.mcp.proxy.downstream import Downstream
from rolegate.mcp.proxy.health import LIST_WITHIN, as_upstream_error
from rolegate.mcp.proxy.listing import Page
from rolegate.mcp.proxy.server import Server
from rolegate.mcp.proxy.upstream import inventory
from rolegate.mcp.proxy.upstream.connection import Request
from rolegate.mcp.proxy.upstream.repair import fitted
from rolegate.mcp.proxy.upstream.settings import log_label, warn_once
from rolegate.mcp.proxy.view import View


class ListRelay:
    def __init__(self, downstream: Callable[[Context, Server], Downstream]) -> None:
        self._downstream = downstream

    async def __call__(self, ctx: Context, view: View, params: Json) -> Json:
        (_, key, name), servers = LISTS[ctx.method], view.usable()
        # whoAmI sets no `allowed`. It must tell of an outage, and not fail or wait because of one.
        for_who_am_i = key == "tools" and view.allowed is None
        if view.server and servers and not (for_who_am_i and view.server.is_watched):
            with suppress(Refused):  # the person has not connected an account
                return await self._page(ctx, view, view.server, params.get("cursor"))
        elif params.get("cursor") is not None and servers:
            raise MCPError(types.INVALID_PARAMS, "Invalid cursor: this list has only one page")
        found = await asyncio.gather(*(self._pages(ctx, view, server) for server in servers))
        # An outage is not an empty list.
        if view.allowed and servers and all(pages is None for pages in found):
            message = f"Unavailable: no server has listed its {key} just now. Try again shortly."
            raise Undecided("upstream_unavailable", message, retryable=True)
        shown = [page.shown(ctx.protocol_version) for pages in found for page in pages or ()]
        result = fitted(ctx.method, ctx.protocol_version, {key: []})
        # A model's API refuses the whole list if two tools have one name.
        result[key] = list({entry[name]: entry for page in shown for entry in page[key]}.values())
        is_whole = len(servers) == (1 if view.server else len(view.servers)) and None not in found
        if not is_whole or any(WITHHELD in page.get("_meta", {}) for page in shown):
            result["_meta"] = {WITHHELD: []}
        return result

    async def _page(self, ctx: Context, view: View, server: Server, cursor: str | None) -> Json:
        """Returns one page of one server, which may take its time."""
        downstream = self._downstream(ctx, server)
        given = {} if cursor is None else {"cursor": cursor}
        request = Request(ctx.method, given, capabilities=downstream.capabilities)
        with await server.lease(downstream, only_lists=True) as session:
            page = server.reader.read(ctx.method, await inventory.page(session.upstream, request))
        server.learn(session, ctx.method, page)
        view.changed.update(server.prefix + name for name in page.changed)
        return page.shown(ctx.protocol_version)

    async def _pages(self, ctx: Context, view: View, server: Server) -> list[Page] | None:
        """Returns one server's part of a merged list, without waiting long. None if it is down."""
        log_label.set(server.settings.source.label)
        await server.health.settled()
        if server.health.state == "down" and not server.needs_person:
            return None
        if not handshake.has_method(server, ctx.method):
            return []
        pages = None
        try:
            if not server.health.is_slow(ctx.method):
                pages = await server.read_list(self._downstream(ctx, server), ctx.method)
        except Refused as refusal:  # the tools are listed, so that a call can say how to connect
            view.problems[server.name] = "not connected", refusal.message
        except TimeoutError:
            view.problems[server.name] = "slow", f"does not list within {LIST_WITHIN:g} seconds"
        except Exception as cause:
            error = as_upstream_error(cause)
            warn_once(f"it is left out of {ctx.method}: {error}")
            view.problems[server.name] = "down", error.what
            server.note(error)
            return None
        pages = server.last_known(ctx.method) if pages is None else pages
        view.changed.update(server.prefix + name for page in pages for name in page.changed)
        return pages
