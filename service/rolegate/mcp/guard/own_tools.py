"""The two tools that the guard supplies: whoAmI and setActiveConnection."""

import json
from collections.abc import Collection
from dataclasses import replace

from mcp.server.context import CallNext

from rolegate.client import InvalidRequest
from rolegate.client._interface import PolicyClient
from rolegate.mcp._failures import Refused, refused
from rolegate.mcp.guard.active_connection import on_tool
from rolegate.mcp.guard.actors import ACTIVE_CONNECTION, Actor, Context
from rolegate.mcp.guard.lists import Wire, from_server
from rolegate.mcp.guard.views import View
from rolegate.v1.common_pb2 import ACCESS_READ, ACCESS_WRITE
from rolegate.v1.policy_pb2 import WhoAmIResponse

WHO_AM_I = "whoAmI"
SWITCH = "setActiveConnection"
OWN = (WHO_AM_I, SWITCH)

_MOST_PAGES = 100
_ACCESS = {ACCESS_READ: "read", ACCESS_WRITE: "write"}
_WHO_AM_I: Wire = {
    "name": WHO_AM_I,
    "description": (
        "Who you are acting as: the active workspace, your roles, groups, addresses and objects "
        "there, your other workspaces, and why each hidden tool is hidden. Call it when a tool is "
        "missing or refused."
    ),
    "inputSchema": {"type": "object", "properties": {}},
    "annotations": {"readOnlyHint": True, "openWorldHint": False},
}
_SWITCH: Wire = {
    "name": SWITCH,
    "description": (
        "Move to another of your workspaces, where your role may differ. "
        f"Pass the `{ACTIVE_CONNECTION}` that it returns to every later call."
    ),
    "inputSchema": {
        "type": "object",
        "properties": {"workspace": {"type": "string", "description": "As whoAmI names it."}},
        "required": ["workspace"],
    },
    "annotations": {"destructiveHint": False, "idempotentHint": True, "openWorldHint": False},
}
# Even a session cannot promise to keep the switch, since some clients open one for each call.
_IF_FORGOTTEN = {
    "session": "A call without it may run in the default workspace.",
    "stateless": "A call without it runs in the default workspace.",
    "explicit": "Only a user with one workspace may leave it out.",
}


def with_own_tools(tools: list[Wire], view: View, *, first_page: bool) -> list[Wire]:
    """The server's tools of the same names are dropped: calls to them never reach it."""
    tools = [tool for tool in tools if tool["name"] not in OWN]
    if view.actor.mode == "pinned":
        return [_WHO_AM_I] * first_page + tools
    tools = [
        on_tool(tool, view, view.places("tools", tool["name"]), required=view.must_name)
        for tool in tools
    ]
    own = [on_tool(_WHO_AM_I, view, view.workspaces, required=False), _SWITCH]
    return own * first_page + tools


async def served_tools(ctx: Context, call_next: CallNext) -> set[str]:
    """The names of all the server's tools. One catalog may describe several servers."""
    params = {key: value for key, value in (ctx.params or {}).items() if key == "_meta"}
    served: set[str] = set()
    for _ in range(_MOST_PAGES):
        page = await from_server(replace(ctx, method="tools/list", params=params), call_next)
        served.update(tool["name"] for tool in page["tools"])
        if page.get("nextCursor") is None:
            break
        params = params | {"cursor": page["nextCursor"]}
    return served.difference(OWN)


async def who_am_i(client: PolicyClient, actor: Actor, served: set[str]) -> Wire:
    """It needs no entry in the catalog, and explains a refused credential rather than fail."""
    me = await client.who_am_i(actor.caller, actor.workspace)
    for hidden in () if actor.audit_only else me.hidden_tools:
        if (hidden.name, hidden.refusal.code) == (WHO_AM_I, "tool_disabled"):
            raise Refused(hidden.refusal)
    report: Wire = {
        "user": me.user,
        "workspace": me.workspace or None,
        "roles": list(me.roles),
        "permissions": [{"name": p.name, "label": p.label} for p in me.permissions],
        "groups": list(me.groups),
        "addresses": [{"address": a.address, "access": _ACCESS[a.access]} for a in me.addresses],
        "objects": [
            {"kind": o.kind, "object": o.object, "access": _ACCESS[o.access]} for o in me.objects
        ],
        "expiries": [
            {"holder": e.holder, "held": e.held, "until": e.expire_time.ToJsonString()}
            for e in me.expiries
        ],
        "memberships": [
            {"workspace": m.workspace, "roles": list(m.roles)}
            for m in me.memberships
            if actor.mode != "pinned" or m.workspace == me.workspace
        ],
        "tools": _usable(me, served, actor),
        "hidden_tools": [
            {"name": tool.name, "why": tool.refusal.message}
            for tool in me.hidden_tools
            if tool.name in served
        ],
    }
    if me.app:
        report["app"] = me.app
    if not actor.workspace and (me.memberships or not me.HasField("refusal")):
        # The service may have described a credential's default, in which no call would run.
        report |= {k: [] for k, v in report.items() if isinstance(v, list) and k != "memberships"}
        explicit = actor.mode == "explicit"
        how = f"Name one in {ACTIVE_CONNECTION}" if explicit else f"Choose one with {SWITCH}"
        report |= {"workspace": None, "note": f"No workspace is active. {how}."}
    elif me.HasField("refusal"):
        report["note"] = me.refusal.message
    elif actor.audit_only:
        report |= {"hidden_tools": [], "note": "This is a dry run, so the policy refuses no call."}
    elif closed := served - {t.name for t in me.tools} - {t.name for t in me.hidden_tools}:
        # Only how many: an admin may have left them out so that nobody learns of them.
        report["note"] = f"The catalog leaves out {len(closed)} of this server's tools."
    return _result(report)


async def membership(client: PolicyClient, actor: Actor, workspace: object) -> WhoAmIResponse:
    """Raises Refused unless the caller belongs to the workspace, and may go there."""
    if not isinstance(workspace, str) or not workspace:
        raise InvalidRequest('the argument "workspace" must name a workspace')
    me = await client.who_am_i(actor.caller, workspace)
    if me.HasField("refusal"):
        raise Refused(me.refusal)
    if actor.audit_only:
        return me
    if not me.roles:
        raise refused("not_a_member", f"you are not a member of this {me.workspace_noun}")
    for hidden in me.hidden_tools:
        if hidden.name == SWITCH:  # the catalog asks a permission for it
            raise Refused(hidden.refusal)
    return me


def switched(me: WhoAmIResponse, served: set[str], actor: Actor) -> Wire:
    report: Wire = {
        "workspace": me.workspace,
        "roles": list(me.roles),
        "tools": _usable(me, served, actor),
        ACTIVE_CONNECTION: me.workspace,
        "note": f"Pass {ACTIVE_CONNECTION} to every later call. {_IF_FORGOTTEN[actor.mode]}",
    }
    return _result(report)


def _usable(me: WhoAmIResponse, served: Collection[str], actor: Actor) -> list[str]:
    if actor.audit_only and not me.HasField("refusal"):
        return sorted(served)
    return [tool.name for tool in me.tools if tool.name in served]


def _result(report: Wire) -> Wire:
    text = json.dumps(report, ensure_ascii=False)
    return {"content": [{"type": "text", "text": text}], "structuredContent": report}
