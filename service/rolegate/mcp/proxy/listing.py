"""Turns an upstream's lists into what may be shown, and remembers them for checking its calls."""

import asyncio
from collections.abc import Callable
from functools import cached_property
from time import monotonic

from mcp import MCPError
from mcp.shared import inbound
from mcp.types.version import LATEST_PROTOCOL_VERSION

from rolegate.mcp.guard.lists import LISTS, OWN_TOOLS, WITHHELD
from rolegate.mcp.guard.protocol import Json
from rolegate.mcp.proxy.lock import ServerLock
from rolegate.mcp.proxy.transport.wire import encode
from rolegate.mcp.proxy.upstream.connection import Request
from rolegate.mcp.proxy.upstream.inventory import pages
from rolegate.mcp.proxy.upstream.reconnect import Upstream
from rolegate.mcp.proxy.upstream.repair import fitted, repaired
from rolegate.mcp.proxy.upstream.settings import MEBIBYTE, UpstreamError, warn_once

_FRESH_FOR = 5.0  # seconds
_MOST_KEPT, _MOST_KEPT_BYTES = 128, 8 * MEBIBYTE  # of pages, per server
_MOST_CHANGED = 1000


class Page:
    """One page of a list, repaired, and without the entries that differ from the lock."""

    def __init__(self, method: str, given: Json, prefix: str, lock: ServerLock | None) -> None:
        self.given = given  # as the upstream sent it
        self.lock = lock  # the one that it was compared with
        self.size = len(encode(given))
        self.changed: set[str] = set()
        self._method, self._prefix = method, prefix
        self._shown: dict[str, Json] = {}
        section, key, _ = LISTS[method]
        self._listed = repaired(method, LATEST_PROTOCOL_VERSION, given)
        self.entries: list[Json] = self._listed[key]
        if section == "tools":
            self.entries = [entry for entry in self.entries if entry["name"] not in OWN_TOOLS]
        if lock and section != "resources":
            self.changed = {e["name"] for e in self.entries if not lock.accepts(section, e)}
            self.entries = [entry for entry in self.entries if entry["name"] not in self.changed]

    @cached_property
    def by_name(self) -> dict[str, Json]:
        return {entry["name"]: entry for entry in self.entries}

    @cached_property
    def with_headers(self) -> set[str]:
        """The tools that have a client repeat some arguments in Mcp-Param headers."""
        schemas = {name: entry.get("inputSchema") for name, entry in self.by_name.items()}
        valid = (
            n for n, schema in schemas.items() if not inbound.find_invalid_x_mcp_header(schema)
        )
        return {name for name in valid if inbound.x_mcp_header_map(schemas[name])}

    def shown(self, version: str) -> Json:
        """Returns the page in this revision, with the catalog's names. Callers share it."""
        if version not in self._shown:
            _, key, name = LISTS[self._method]
            page = fitted(self._method, version, self._listed | {key: self.entries})
            page[key] = [entry | {name: self._prefix + entry[name]} for entry in page[key]]
            if self.changed or WITHHELD in page.get("_meta", {}):
                # What a guarded upstream withholds has not been compared with the lock.
                page["_meta"] = page.get("_meta", {}) | {WITHHELD: []}
            self._shown[version] = page
        return self._shown[version]


class PageReader:
    """Makes one server's Pages. A list seldom changes, so an equal page is read only once."""

    def __init__(self, prefix: str, lock: ServerLock | None, on_change: Callable[[], None]) -> None:
        """`on_change` is called when an entry is first found to differ from the lock."""
        self.prefix = prefix
        self.lock = lock
        self.changed: set[tuple[str, str]] = set()  # by section and name, as last seen by anyone
        self._on_change = on_change
        self._kept: dict[tuple[str, bytes], Page] = {}  # by method and text; the oldest is first

    def use(self, lock: ServerLock | None) -> None:
        self.lock, self.changed, self._kept = lock, set(), {}

    def read(self, method: str, given: Json) -> Page:
        """Raises UpstreamError if the page cannot be repaired."""
        key = method, encode(given)
        if (page := self._kept.pop(key, None)) is None:
            page = Page(method, given, self.prefix, self.lock)
            size = sum(kept.size for kept in self._kept.values())
            while len(self._kept) >= _MOST_KEPT or size > _MOST_KEPT_BYTES:
                size -= self._kept.pop(next(iter(self._kept))).size
        self._kept[key] = page
        if page.changed or self.changed:
            self._note(LISTS[method].section, page)
        return page

    async def read_all(self, upstream: Upstream, method: str, capabilities: Json) -> list[Page]:
        """Raises MCPError or UpstreamError."""
        request = Request(method, capabilities=capabilities)
        return [self.read(method, given) async for given in pages(upstream, request)]

    def _note(self, section: str, page: Page) -> None:
        self.changed -= {(section, name) for name in page.by_name}
        for name in page.changed:
            if (section, name) not in self.changed and len(self.changed) < _MOST_CHANGED:
                self.changed.add((section, name))
                warn_once(
                    f"{name!r:.80} differs from the lock, and is hidden and refused; "
                    "`rolegate gateway lock` shows the difference"
                )
                self._on_change()


class Definitions:
    """One upstream's tools or prompts, as it last listed them."""

    def __init__(self, method: str, upstream: Upstream, reader: PageReader) -> None:
        self.has_list = False
        self._method, self._upstream, self._reader = method, upstream, reader
        self._section = LISTS[method].section
        self.pages: dict[str, Page] = {}  # the page that each name is on
        self._listed_at = -1
        self._fresh_until = 0.0
        self._listing: asyncio.Task[None] | None = None

    def knows(self, name: str) -> bool:
        """Returns whether the entry is cached, and the upstream has announced no change since."""
        return name in self.pages and self._listed_at == self._upstream.changes

    def is_recent(self, name: str) -> bool:
        """Like `knows`, but the cache also expires, since a server can change silently.

        A command that is not locked is taken at its word, as only its arguments' names matter.
        """
        reader, page = self._reader, self.pages.get(name)
        if not page or self._listed_at != self._upstream.changes or page.lock is not reader.lock:
            return False
        if reader.lock is None and self._upstream.source.command:
            return True
        if reader.changed and (self._section, name) in reader.changed:
            # Another upstream has shown a change, which this one may have made too.
            return name in page.changed and monotonic() < self._fresh_until
        return monotonic() < self._fresh_until

    def learn(self, page: Page) -> None:
        """Updates the known entries. It adds none, since only a whole list can remove any."""
        if self.pages:
            self.pages |= dict.fromkeys(self.pages.keys() & (*page.by_name, *page.changed), page)

    async def find(self, name: str, capabilities: Json, *, recent: bool = False) -> Page | None:
        """Returns the page that the entry is on, or None if it is absent or `has_list` is false.

        On a cache miss the upstream is listed again, since not every server announces new tools.
        """
        is_known = self.is_recent if recent else self.knows
        earlier = self._listing if self._listing and not self._listing.done() else None
        # A listing that is under way may predate the entry, so wait and look again.
        if earlier and not is_known(name):
            await asyncio.wait([earlier])
        if not is_known(name) and not (earlier and not self.has_list):
            await self._upstream.connection()
            if self._listing is None or self._listing.done():
                self._listing = self._upstream.spawn(self._list(capabilities))
            await asyncio.wait([self._listing])
        return self.pages.get(name) if self.has_list else None

    async def _list(self, capabilities: Json) -> None:
        changes = self._upstream.changes
        try:
            listed = await self._reader.read_all(self._upstream, self._method, capabilities)
        except BaseException as error:
            self.has_list, self._listed_at = False, -1
            if not isinstance(error, MCPError | UpstreamError):
                raise
            warn_once(f"the upstream's {self._section} cannot be listed: {error}")
        else:
            changed = {name: page for page in listed for name in page.changed}
            # A name that is listed twice counts as changed if either entry has.
            self.pages = {name: page for page in listed for name in page.by_name} | changed
            self.has_list, self._listed_at = True, changes
            self._fresh_until = monotonic() + _FRESH_FOR
