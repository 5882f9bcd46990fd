"""The gateway's Servers page: which servers are down, unlocked, or differ from the lock."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from starlette.responses import Response

from rolegate.console._screen import Screen
from rolegate.mcp.proxy.settings import ServerStatus


class Servers(NamedTuple):
    statuses: Sequence[ServerStatus]
    url: str  # of the endpoint that has them all. Each one's own is below it.
    problems: Sequence[str] = ()  # why the gateway's files are not in force as they stand
    hides_names: bool = False  # of changed tools, which may be another tenant's own


ServersIn = Callable[[str], Servers]  # takes a workspace


async def servers_page(servers_in: ServersIn, screen: Screen) -> Response:
    noun = screen.access.workspace_noun
    if "view" not in screen.access.tasks:  # the service is asked nothing, so it cannot refuse
        return screen.refuse(f"Your role in this {noun} does not open this page.")
    return screen.render("servers.html", servers=servers_in(screen.workspace))
