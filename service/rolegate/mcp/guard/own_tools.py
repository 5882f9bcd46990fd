"""The two tools that the guard supplies: whoAmI and setActiveConnection."""

import json

from rolegate.client import InvalidRequest
from rolegate.client.interface import PolicyClient
from rolegate.mcp._failures import Refused, refused
from rolegate.mcp.guard.active_connection import on_tool
from rolegate.mcp.guard.actors import ACTIVE_CONNECTION, Actor
from rolegate.mcp.guard.drift import Drift
from rolegate.mcp.guard.lists import OWN_TOOLS, SWITCH, WHO_AM_I, Wire
from rolegate.mcp.guard.shapes import Schema
from rolegate.mcp.guard.views import View
from rolegate.v1.common_pb2 import ACCESS_READ, ACCESS_WRITE
from rolegate.v1.policy_pb2 import WhoAmIResponse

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


def with_own_tools(tools: list[Wire], view: View, *, first_page: bool) -> list[Wire]:
    """The server's tools of the same names are dropped: calls to them never reach it."""
    tools = [tool for tool in tools if tool["name"] not in OWN_TOOLS]
    if view.actor.mode == "pinned":
        return [_WHO_AM_I] * first_page + tools
    tools = [
        on_tool(tool, view, view.places("tools", tool["name"]), required=view.must_name)
        for tool in tools
    ]
    own = [on_tool(_WHO_AM_I, view, view.workspaces, required=False), _SWITCH]
    return own * first_page + tools


class Served:
    """The server's tools. One catalog may describe several servers."""

    def __init__(self, schemas: dict[str, Schema], drift: Drift) -> None:
        self.schemas = {name: schema for name, schema in schemas.items() if name not in OWN_TOOLS}
        self._drift = drift

    def usable(self, me: WhoAmIResponse, actor: Actor) -> list[str]:
        if actor.audit_only and not me.HasField("refusal"):
            return sorted(self.schemas)
        hidden = self.hidden(me)
        return [t.name for t in me.tools if t.name in self.schemas and t.name not in hidden]

    def hidden(self, me: WhoAmIResponse) -> dict[str, str]:
        """Each with why."""
        found = {t.name: t.refusal.message for t in me.hidden_tools if t.name in self.schemas}
        for tool in (tool for tool in me.tools if tool.name in self.schemas):
            if changed := self._drift.refusal(tool, self.schemas[tool.name]):
                found[tool.name] = changed.message
        return found


def who_am_i(me: WhoAmIResponse, served: Served, actor: Actor) -> Wire:
    """It needs no entry in the catalog, and explains a refused credential rather than fail."""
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
        "tools": served.usable(me, actor),
        "hidden_tools": [{"name": name, "why": why} for name, why in served.hidden(me).items()],
    }
    if me.app:
        report["app"] = me.app
    if not actor.workspace and not refuses_credential(me, actor):
        # The service may have described a credential's one workspace, which must now be named.
        report |= {k: [] for k, v in report.items() if isinstance(v, list) and k != "memberships"}
        note = f"No workspace is active. Name one in {ACTIVE_CONNECTION}."
        report |= {"workspace": None, "note": note}
    elif me.HasField("refusal"):
        report["note"] = me.refusal.message
    elif actor.audit_only:
        report |= {"hidden_tools": [], "note": "This is a dry run, so the policy refuses no call."}
    elif not me.roles:
        report["note"] = _not_a_member(me).message
    elif closed := served.schemas.keys() - {t.name for t in me.tools} - served.hidden(me).keys():
        # Only how many: an admin may have left them out so that nobody learns of them.
        report["note"] = f"The catalog leaves out {len(closed)} of this server's tools."
    return _result(report)


def knows_of_tools(me: WhoAmIResponse, actor: Actor) -> bool:
    """Whether whoAmI has anything to say of the server's tools."""
    return actor.audit_only or bool(me.roles) or any(t.name not in OWN_TOOLS for t in me.tools)


def refuses_credential(me: WhoAmIResponse, actor: Actor) -> bool:
    """An app with several workspaces is refused the empty one, which says nothing about it."""
    return me.HasField("refusal") and bool(actor.workspace or not me.memberships)


async def membership(client: PolicyClient, actor: Actor) -> WhoAmIResponse:
    """Raises Refused unless the caller belongs to the actor's workspace, and may go there."""
    if not actor.workspace:
        raise InvalidRequest('the argument "workspace" must name a workspace')
    me = await client.who_am_i(actor.caller, actor.workspace)
    if me.HasField("refusal"):
        raise Refused(me.refusal)
    if actor.audit_only:
        return me
    if not me.roles:
        raise _not_a_member(me)
    for hidden in me.hidden_tools:
        if hidden.name == SWITCH:  # the catalog asks a permission for it
            raise Refused(hidden.refusal)
    return me


def switched(me: WhoAmIResponse, served: Served, actor: Actor) -> Wire:
    report: Wire = {
        "workspace": me.workspace,
        "roles": list(me.roles),
        "tools": served.usable(me, actor),
        ACTIVE_CONNECTION: me.workspace,
        # Even a session cannot promise to keep the switch: some clients open one for each call.
        "note": f"Pass {ACTIVE_CONNECTION} to every later call, or it may be refused.",
    }
    return _result(report)


def _not_a_member(me: WhoAmIResponse) -> Refused:
    return refused("not_a_member", f"you are not a member of this {me.workspace_noun}")


def _result(report: Wire) -> Wire:
    text = json.dumps(report, ensure_ascii=False)
    return {"content": [{"type": "text", "text": text}], "structuredContent": report}
