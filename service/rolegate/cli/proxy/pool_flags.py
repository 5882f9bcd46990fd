"""The options of `proxy` that say who shares an upstream, and what it may learn of a client."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from rolegate.cli.shared import upstreams
from rolegate.cli.shared.options import flag, typed
from rolegate.model.errors import Error

if TYPE_CHECKING:
    from rolegate.mcp.proxy.pool import Pooling

Shared = Annotated[
    bool,
    flag("--shared", "Over HTTP: everyone shares one upstream, and any state that it keeps."),
]
PerCaller = Annotated[
    bool,
    flag("--per-caller", "Over HTTP: an upstream for each session, key or app, not each person."),
]
MaxUpstreams = Annotated[
    int, flag("--max-upstreams", "Over HTTP: how many run at once.", metavar="N", min=1)
]
IdleSeconds = Annotated[
    float,
    flag("--idle-seconds", "Over HTTP: stop an idle one after this long.", metavar="N", min=0.1),
]
UnsafeAnyFolder = Annotated[
    bool,
    flag(
        "--unsafe-any-folder",
        "Let COMMAND name a folder that holds rolegate's files. For tools that open no files.",
    ),
]
UnsafeRoots = Annotated[
    bool, flag("--unsafe-roots", "Over HTTP too, pass on roots, in which a server may work.")
]


def pooling(
    context: typer.Context,
    *,
    over_http: bool,
    shared: bool,
    per_caller: bool,
    most: int,
    idle: float,
) -> Pooling | None:
    """None if there is to be only one upstream."""
    from rolegate.mcp.proxy.pool import Pooling

    if over_http and not shared:
        return Pooling(most, idle, per_caller)
    if shared and not over_http:
        raise Error("--shared needs --http")
    if per_caller or typed(context, "max_upstreams") or typed(context, "idle_seconds"):
        why = "do not go with --shared" if shared else "need --http"
        raise Error(f"--per-caller, --max-upstreams and --idle-seconds {why}")
    return None


def state_key() -> str | None:
    key = upstreams.secret("ROLEGATE_REQUEST_STATE_KEY")
    if key and len(key) < 32:
        raise Error("ROLEGATE_REQUEST_STATE_KEY must have at least 32 characters")
    return key
