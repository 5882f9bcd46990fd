"""The two tools that the guard supplies: whoAmI and setActiveConnection."""

import json
from dataclasses import dataclass, replace
from functools import cached_property

from mcp.server.context import CallNext
from mcp.types import ToolListChangedNotification

from rolegate.client import InvalidRequest
from rolegate.client.interface import PolicyClient
from rolegate.mcp._failures import Refused, refused
from rolegate.mcp.guard import lists
from rolegate.mcp.guard.call import CallChecker, Target
from rolegate.mcp.guard.drift import Drift
from rolegate.mcp.guard.list_changes import ListChangeNotifier
from rolegate.mcp.guard.lists import OWN_TOOLS, SWITCH, WHO_AM_I
from rolegate.mcp.guard.protocol import Context, Json, session_of
from rolegate.mcp.guard.requesters import ACTIVE_CONNECTION, Requester, one_workspace_only
from rolegate.mcp.guard.shapes import Schema
from rolegate.mcp.guard.subscriptions import session_listener
from rolegate.v1.common_pb2 import ACCESS_READ, ACCESS_WRITE
from rolegate.v1.policy_pb2 import WhoAmIResponse

_ACCESS = {ACCESS_READ: "read", ACCESS_WRITE: "write"}
WHO_AM_I_TOOL: Json = {
    "name": WHO_AM_I,
    "description": (
        "Who you are acting as: the active workspace, your roles, groups, addresses and objects "
        "there, your other workspaces, and why each hidden tool is hidden. Call it when a tool is "
        "missing or refused."
    ),
    "inputSchema": {"type": "object", "properties": {}},
    "annotations": {"readOnlyHint": True, "openWorldHint": False},
}
SWITCH_TOOL: Json = {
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


@dataclass(frozen=True)
class OwnTools:
    client: PolicyClient
    drift: Drift
    changes: ListChangeNotifier

    async def who_am_i(
        self, ctx: Context, call_next: CallNext, checker: CallChecker, target: Target
    ) -> Json:
        """Describes the caller. It needs no catalog entry, and explains a refused credential."""
        requester = checker.requester
        if requester.refusal and requester.mode == "pinned":
            raise requester.refusal
        me = await self.client.who_am_i(requester.caller, requester.workspace)
        # Listing the server's tools may start an upstream, which a stranger must not cause.
        schemas = {}
        if requester.audit_only or me.roles or any(t.name not in OWN_TOOLS for t in me.tools):
            schemas = await lists.served(ctx, call_next, "tools/list")
        if _refuses_credential(me, requester):
            await checker.report(target, me.refusal.code)
        for hidden in () if requester.audit_only else me.hidden_tools:
            if (hidden.name, hidden.refusal.code) == (WHO_AM_I, "tool_disabled"):
                raise Refused(hidden.refusal)
        return _result(_identity_report(me, _ServerTools(schemas, me, self.drift), requester))

    async def switch(
        self, ctx: Context, call_next: CallNext, checker: CallChecker, target: Target
    ) -> Json:
        """Handles setActiveConnection."""
        if checker.requester.mode == "pinned":
            raise one_workspace_only()
        to = target.arguments.get("workspace")
        # A refusal belongs in the log of the workspace that was asked for.
        checker.requester = replace(checker.requester, workspace=to if isinstance(to, str) else "")
        me = await _require_membership(self.client, checker.requester)
        tools = _ServerTools(await lists.served(ctx, call_next, "tools/list"), me, self.drift)
        moved = checker.requester.switch()
        if moved.switched and (session := session_of(ctx)):
            listener = session_listener(self.changes, session, moved)
            listener.requester = moved
            listener.wake()
            # Also notify on this request's stream, in case the client keeps no other open.
            await ctx.session.send_notification(ToolListChangedNotification(), ctx.request_id)
        report: Json = {
            "workspace": me.workspace,
            "roles": list(me.roles),
            "tools": tools.usable(moved),
            ACTIVE_CONNECTION: me.workspace,
            # Some clients open a session for each call, so even a session may lose the switch.
            "note": f"Pass {ACTIVE_CONNECTION} to every later call, or it may be refused.",
        }
        return _result(report)


class _ServerTools:
    """Splits this server's tools into usable and hidden. The catalog may cover others too."""

    def __init__(self, schemas: dict[str, Schema], me: WhoAmIResponse, drift: Drift) -> None:
        self.schemas = {name: schema for name, schema in schemas.items() if name not in OWN_TOOLS}
        self._me = me
        self._drift = drift

    def usable(self, requester: Requester) -> list[str]:
        if requester.audit_only and not self._me.HasField("refusal"):
            return sorted(self.schemas)
        granted = (tool.name for tool in self._me.tools)
        return [name for name in granted if name in self.schemas and name not in self.hidden]

    @cached_property
    def hidden(self) -> dict[str, str]:
        """Maps each hidden tool to the reason why it is hidden."""
        found = {t.name: t.refusal.message for t in self._me.hidden_tools if t.name in self.schemas}
        for tool in (tool for tool in self._me.tools if tool.name in self.schemas):
            if changed := self._drift.refusal(tool, self.schemas[tool.name]):
                found[tool.name] = changed.message
        return found


def _identity_report(me: WhoAmIResponse, tools: _ServerTools, requester: Requester) -> Json:
    report: Json = {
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
            if requester.mode != "pinned" or m.workspace == me.workspace
        ],
        "tools": tools.usable(requester),
        "hidden_tools": [{"name": name, "why": why} for name, why in tools.hidden.items()],
    }
    if me.app:
        report["app"] = me.app
    if not requester.workspace and not _refuses_credential(me, requester):
        # The service may have described the credential's one workspace, but it is not active.
        report |= {k: [] for k, v in report.items() if isinstance(v, list) and k != "memberships"}
        note = f"No workspace is active. Name one in {ACTIVE_CONNECTION}."
        report |= {"workspace": None, "note": note}
    elif me.HasField("refusal"):
        report["note"] = me.refusal.message
    elif requester.audit_only:
        report |= {"hidden_tools": [], "note": "This is a dry run, so the policy refuses no call."}
    elif not me.roles:
        report["note"] = _not_a_member(me).message
    elif closed := tools.schemas.keys() - {t.name for t in me.tools} - tools.hidden.keys():
        # Give only the number: an admin may have left them out to keep them secret.
        report["note"] = f"The catalog leaves out {len(closed)} of this server's tools."
    return report


def _refuses_credential(me: WhoAmIResponse, requester: Requester) -> bool:
    """Returns whether the key or app is refused, other than for not naming a workspace."""
    return me.HasField("refusal") and bool(requester.workspace or not me.memberships)


async def _require_membership(client: PolicyClient, requester: Requester) -> WhoAmIResponse:
    """Raises Refused unless the caller may switch to the requester's workspace."""
    if not requester.workspace:
        raise InvalidRequest('the argument "workspace" must name a workspace')
    me = await client.who_am_i(requester.caller, requester.workspace)
    if me.HasField("refusal"):
        raise Refused(me.refusal)
    if requester.audit_only:
        return me
    if not me.roles:
        raise _not_a_member(me)
    for hidden in me.hidden_tools:
        if hidden.name == SWITCH:  # the catalog requires a permission for switching
            raise Refused(hidden.refusal)
    return me


def _not_a_member(me: WhoAmIResponse) -> Refused:
    return refused("not_a_member", f"you are not a member of this {me.workspace_noun}")


def _result(report: Json) -> Json:
    text = json.dumps(report, ensure_ascii=False)
    return {"content": [{"type": "text", "text": text}], "structuredContent": report}
