"""The flags of `proxy` that say which callers share an upstream, and which folders it may use."""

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
    flag(
        "--shared",
        "With --http: let all callers share one upstream server, and any state that it keeps. "
        "By default, each person gets their own.",
    ),
]
PerCaller = Annotated[
    bool,
    flag(
        "--per-caller",
        "With --http: use a separate upstream for each session, key or app, and not one for "
        "each person.",
    ),
]
MaxUpstreams = Annotated[
    int, flag("--max-upstreams N", "With --http: the most upstreams to run at once.", min=1)
]
IdleSeconds = Annotated[
    float,
    flag(
        "--idle-seconds N", "With --http: stop an upstream that has been idle this long.", min=0.1
    ),
]
UnsafeAnyFolder = Annotated[
    bool,
    flag(
        "--unsafe-any-folder",
        "Allow COMMAND's arguments to name a folder that holds rolegate's own files. Use it "
        "only if the server's tools open no files.",
    ),
]
UnsafeRoots = Annotated[
    bool,
    flag(
        "--unsafe-roots",
        "With --http: pass clients' roots on to the server, which may then work in those folders.",
    ),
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
    """Checks the flags, and returns the pool's settings, or None if there is only one upstream."""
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
