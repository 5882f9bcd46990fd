"""What one request may reach of the proxy. It travels in the request's context."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from rolegate.mcp.guard.lists import AllowedLists
from rolegate.mcp.guard.protocol import Context
from rolegate.mcp.proxy.caller_session import CallerSession
from rolegate.mcp.proxy.downstream import Downstream
from rolegate.mcp.proxy.server import Server


@dataclass(slots=True)
class View:
    workspace: str
    servers: Mapping[str, Server]  # those of the endpoint, as they were when the request came
    merged: bool  # whether the endpoint has every server, and not one under its own names
    # The only server that the request concerns. It is chosen once, before the request is checked.
    server: Server | None = None
    given: str = ""  # what the client calls the entry that it asks for
    name: str = ""  # and what the catalog does
    # The relay keeps these here, since a view serves a caller's repeated calls of one tool.
    downstream: Downstream | None = None
    session: CallerSession | None = None
    allowed: AllowedLists | None = None  # set for a list
    # What this request found, for whoAmI: why a server could not be asked, and what has changed.
    problems: dict[str, tuple[str, str]] = field(default_factory=dict)
    changed: set[str] = field(default_factory=set)

    def usable(self) -> list[Server]:
        """Returns the servers of which the caller may use something, as far as that is known."""
        servers, allowed = [self.server] if self.server else [*self.servers.values()], self.allowed
        if allowed is None or allowed.unfiltered_sections:
            return servers
        named = {name.partition("/")[0] for entries in allowed.entries.values() for name in entries}
        return [server for server in servers if not server.name or server.name in named]


def view_of(ctx: Context) -> View:
    view: View = ctx.lifespan_context
    return view
