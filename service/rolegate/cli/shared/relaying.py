"""The options of `proxy` that say who shares an upstream, and what it may learn of a client."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated
from urllib.parse import unquote, urlsplit

import typer

from rolegate.cli.shared import upstreams
from rolegate.cli.shared.options import flag, typed
from rolegate.model.errors import Error

if TYPE_CHECKING:
    from rolegate.mcp.proxy.downstream import Roots
    from rolegate.mcp.proxy.pool import Bounds

PerCaller = Annotated[
    bool, flag("--per-caller", "Over HTTP: give each caller an upstream of their own.")
]
MaxUpstreams = Annotated[
    int, flag("--max-upstreams", "With --per-caller: how many at once.", metavar="N", min=1)
]
IdleSeconds = Annotated[
    float,
    flag("--idle-seconds", "With --per-caller: stop one after this long.", metavar="N", min=0.1),
]
UnsafeRoots = Annotated[
    bool, flag("--unsafe-roots", "Pass on every root, though a server may then work in it.")
]


def bounds(context: typer.Context, per_caller: bool, most: int, idle: float) -> Bounds | None:
    from rolegate.mcp.proxy.pool import Bounds

    if not per_caller and (typed(context, "max_upstreams") or typed(context, "idle_seconds")):
        raise Error("--max-upstreams and --idle-seconds need --per-caller")
    return Bounds(most, idle) if per_caller else None


def roots(*, unsafe: bool, over_http: bool, policies: Path | None) -> Roots:
    """A server may take a root as leave to work there, which a remote caller cannot give."""
    if over_http and not unsafe:
        return None
    if unsafe or policies is None:
        return lambda uri: True
    policies = policies.resolve()

    def spares_the_policy(uri: str) -> bool:
        try:
            # Servers differ on whether they decode it, and on what a host in it means.
            paths = {urlsplit(uri).path, uri.removeprefix("file://")}
            folders = [Path(p).expanduser().resolve() for p in paths | set(map(unquote, paths))]
        except (ValueError, OSError, RuntimeError):
            return False
        return not any(policies.is_relative_to(f) or f.is_relative_to(policies) for f in folders)

    return spares_the_policy


def state_key() -> str | None:
    key = upstreams.secret("ROLEGATE_REQUEST_STATE_KEY")
    if key and len(key) < 32:
        raise Error("ROLEGATE_REQUEST_STATE_KEY must have at least 32 characters")
    return key
