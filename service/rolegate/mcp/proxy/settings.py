"""Describes one server behind the proxy, whether flags or `gateway.toml` name it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import httpx2

from rolegate.mcp.proxy.lock import ServerLock
from rolegate.mcp.proxy.upstream.settings import UpstreamSettings

# A user needs an extra upstream only for a client with other capabilities or its own roots.
_MOST_PER_USER = 4


def prefix_of(name: str | None) -> str:
    """Returns what the names of a server's entries begin with in the catalog."""
    return f"{name}/" if name else ""


class Person(NamedTuple):
    """Whom an upstream serves. The guard has allowed their request."""

    user: str
    workspace: str
    groups: Sequence[str] = ()  # only those that another issuer's token asserts


class UpstreamAuth(Protocol):
    """Tells a server at a URL which person each request is for."""

    @property
    def needs_person(self) -> bool:
        """Whether the server cannot even be listed without someone's account."""

    async def require(self, person: Person) -> None:
        """Raises Refused, with what the person must do, unless it can act as them now."""

    def auth_for(self, person: Person | None) -> httpx2.Auth:
        """Returns what authenticates one upstream's requests. It may raise UpstreamError then.

        With None, the upstream belongs to the gateway, which only reads its handshake and lists.
        """


@dataclass(frozen=True)
class Pooling:
    """Limits the upstreams of a server that has one for each person."""

    most: int = 1000
    idle: float = 600  # seconds
    per_caller: bool = False  # also separate a user's sessions, keys and apps
    wait: float = 0  # seconds for which a request waits for room, if every upstream is busy

    @property
    def share(self) -> int:
        """The most upstreams that one user may hold, so that they cannot lock others out."""
        half = max(1, self.most // 2)
        return half if self.per_caller else min(half, _MOST_PER_USER)


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    """A running server is replaced only if its settings differ, so `auth` must be comparable."""

    name: str  # its entries are NAME/… in the catalog, unless this is empty
    source: UpstreamSettings
    pooling: Pooling | None = Pooling()  # None if all callers share one upstream
    auth: UpstreamAuth | None = None
    lock: ServerLock | None = None  # None accepts any definition
    roots: bool = False  # whether it is given the clients' roots
    any_folder: bool = False  # its command may name a folder that holds rolegate's own files


class ServerStatus(NamedTuple):
    """What anyone in a workspace may know of a server. It names no host and no command."""

    name: str
    state: Literal["up", "down", "starting", "unknown"]
    problem: str = ""  # what is wrong, as in "cannot be reached"
    changed: Sequence[str] = ()  # the tools and prompts that differ from the lock
    locked: bool = True  # False if the lock does not cover it
