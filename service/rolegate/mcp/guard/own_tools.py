"""What the guard adds to a server: whoAmI, setActiveConnection and `activeConnection`."""

import json
from collections.abc import Callable
from dataclasses import replace

from mcp.types import ToolListChangedNotification

from rolegate.client import InvalidRequest
from rolegate.mcp._failures import SUSPENDED, Refused, refused
from rolegate.mcp.guard.call import CallChecker, Target
from rolegate.mcp.guard.drift import Drift, ServedSchemas
from rolegate.mcp.guard.lists import OWN_TOOLS, SWITCH, WHO_AM_I, AllowedLists
from rolegate.mcp.guard.protocol import Json, session_of
from rolegate.mcp.guard.requesters import ACTIVE_CONNECTION, Requester, one_workspace_only
from rolegate.mcp.guard.shapes import Schema
from rolegate.mcp.guard.subscriptions import ListChangeNotifier
from rolegate.v1.common_pb2 import ACCESS_READ, ACCESS_WRITE, ObjectAccess
from rolegate.v1.policy_pb2 import WhoAmIResponse

_ACCESS = {ACCESS_READ: "read", ACCESS_WRITE: "write"}
_WHO_AM_I_TOOL: Json = {
    "name": WHO_AM_I,
    "description": (
        "Who you are acting as: the active workspace, your roles, groups, addresses and objects "
        "there, your other workspaces, and why each hidden tool is hidden. Call it when a tool is "
        "missing or refused."
    ),
    "inputSchema": {"type": "object", "properties": {}},
    "annotations": {"readOnlyHint": True, "openWorldHint": False},
}
_SWITCH_TOOL: Json = {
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
# Every tool repeats the workspace names, which fill the model's context. MCP has the same limit for
# a completion.
_MOST_LISTED = 100


async def who_am_i(
    checker: CallChecker, target: Target, schemas: ServedSchemas, shown_name: Callable[[str], str]
) -> Json:
    """Describes the caller. It needs no catalog entry, and explains why they are refused."""
    requester = checker.requester
    if requester.refusal and requester.mode == "pinned":
        raise requester.refusal
    me = await checker.client.who_am_i(requester.caller, requester.workspace)
    # Listing the server's tools may start an upstream, which a stranger must not cause.
    served, dry_run = {}, requester.audit_only and not me.HasField("refusal")
    if dry_run or me.roles or any(t.name not in OWN_TOOLS for t in me.tools):
        served = await schemas.listed("tools")
    if _refuses_caller(me, requester):
        await checker.report(target, me.refusal.code)
    for hidden in () if requester.audit_only else me.hidden_tools:
        if hidden.refusal.code == "tool_disabled" and shown_name(hidden.name) == WHO_AM_I:
            raise Refused(hidden.refusal)
    tools = _ServerTools(served, me, requester, schemas.drift)
    return result_of(_identity_report(me, tools, requester))


async def switch(
    checker: CallChecker, target: Target, schemas: ServedSchemas, changes: ListChangeNotifier
) -> Json:
    """Handles setActiveConnection."""
    if checker.requester.mode == "pinned":
        raise one_workspace_only()
    to = target.arguments.get("workspace")
    # A refusal belongs in the log of the workspace that was asked for.
    checker.requester = replace(checker.requester, workspace=to if isinstance(to, str) else "")
    requester, ctx = checker.requester, schemas.ctx
    if not requester.workspace:
        raise InvalidRequest('the argument "workspace" must name a workspace')
    me = await checker.client.who_am_i(requester.caller, requester.workspace)
    if me.HasField("refusal"):
        raise Refused(me.refusal)
    if not (me.roles or requester.audit_only):
        raise _not_a_member(me)
    for hidden in () if requester.audit_only else me.hidden_tools:
        if hidden.name == SWITCH:  # the catalog requires a permission for switching
            raise Refused(hidden.refusal)
    tools = _ServerTools(await schemas.listed("tools"), me, requester, schemas.drift)
    moved = requester.switch()
    if moved.switched and (session := session_of(ctx)):
        listener = changes.listener_of(session, moved)
        listener.requester = moved
        listener.wake()
        # Also notify on this request's stream, in case the client keeps no other open.
        await ctx.session.send_notification(ToolListChangedNotification(), ctx.request_id)
    report: Json = {
        "workspace": me.workspace,
        "roles": list(me.roles),
        "tools": tools.usable,
        ACTIVE_CONNECTION: me.workspace,
        # Some clients open a session for each call, so even a session may lose the switch.
        "note": f"Pass {ACTIVE_CONNECTION} to every later call, or it may be refused.",
    }
    return result_of(report)


class _ServerTools:
    """Sorts this server's tools for one caller. The catalog may cover other servers too."""

    def __init__(
        self, served: dict[str, Schema], me: WhoAmIResponse, requester: Requester, drift: Drift
    ) -> None:
        names = served.keys() - OWN_TOOLS
        granted = [tool for tool in me.tools if tool.name in names]
        # Maps each hidden tool to the reason why it is hidden.
        self.hidden = {t.name: t.refusal.message for t in me.hidden_tools if t.name in names}
        for tool in granted:
            if changed := drift.refusal(tool, served[tool.name]):
                self.hidden[tool.name] = changed.message
        self.usable = [tool.name for tool in granted if tool.name not in self.hidden]
        self.not_in_catalog = names - {*self.usable, *self.hidden}
        if requester.audit_only and not me.HasField("refusal"):
            self.usable = sorted(names)


def _object_report(one: ObjectAccess) -> Json:
    return {"kind": one.kind, "object": one.object, "access": _ACCESS[one.access]}


def _identity_report(me: WhoAmIResponse, tools: _ServerTools, requester: Requester) -> Json:
    report: Json = {
        "user": me.user,
        "workspace": me.workspace or None,
        "roles": list(me.roles),
        "permissions": [{"name": p.name, "label": p.label} for p in me.permissions],
        "groups": list(me.groups),
        "addresses": [{"address": a.address, "access": _ACCESS[a.access]} for a in me.addresses],
        "objects": [*map(_object_report, me.objects)],
        "expiries": [
            {"holder": e.holder, "held": e.held, "until": e.expire_time.ToJsonString()}
            for e in me.expiries
        ],
        "memberships": [
            {"workspace": m.workspace, "roles": list(m.roles)}
            | ({"suspended": True} if m.suspended else {})
            for m in me.memberships
            if requester.mode != "pinned" or m.workspace == me.workspace
        ],
        "tools": tools.usable,
        "hidden_tools": [{"name": name, "why": why} for name, why in tools.hidden.items()],
    }
    if me.protected_objects:
        report["protected_and_not_granted"] = [*map(_object_report, me.protected_objects)]
    if me.app:
        report["app"] = me.app
    if not requester.workspace and not _refuses_caller(me, requester):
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
    elif count := len(tools.not_in_catalog):
        # Give only the number: an admin may have left them out to keep them secret.
        report["note"] = f"The catalog leaves out {count} of this server's tools."
    return report


def _refuses_caller(me: WhoAmIResponse, requester: Requester) -> bool:
    """Returns whether the caller is refused, other than for not naming a workspace."""
    if me.refusal.code == SUSPENDED:
        return True
    return me.HasField("refusal") and bool(requester.workspace or not me.memberships)


def _not_a_member(me: WhoAmIResponse) -> Refused:
    return refused("not_a_member", f"you are not a member of this {me.workspace_noun}")


def result_of(report: Json) -> Json:
    text = json.dumps(report, ensure_ascii=False)
    return {"content": [{"type": "text", "text": text}], "structuredContent": report}


def decorate_tools(tools: list[Json], allowed: AllowedLists, *, first_page: bool) -> list[Json]:
    """Adds the guard's tools, in place of any of the server's that have the same names."""
    tools = [tool for tool in tools if tool["name"] not in OWN_TOOLS]
    if allowed.requester.mode == "pinned":
        return [_WHO_AM_I_TOOL] * first_page + tools
    own = [_with_choice(_WHO_AM_I_TOOL, allowed), _SWITCH_TOOL]
    return own * first_page + [_with_choice(tool, allowed) for tool in tools]


def _with_choice(tool: Json, allowed: AllowedLists) -> Json:
    """Adds the argument `activeConnection`, with the tool's workspaces as its choices."""
    if tool["name"] == WHO_AM_I:
        workspaces, required = allowed.workspaces, False
    else:
        workspaces = allowed.workspaces_for("tools", tool["name"])
        required = allowed.must_name_workspace
    description = "The workspace to act in. If it is not clear which one the user means, ask."
    if allowed.requester.switched:
        description = "The workspace to act in: what setActiveConnection last returned."
    argument: Json = {"type": "string", "description": description}
    if len(workspaces) > _MOST_LISTED:
        argument["description"] += " whoAmI lists the choices."
    elif workspaces:
        argument["enum"] = list(workspaces)
    schema = dict(tool["inputSchema"])
    schema["properties"] = {**schema.get("properties", {}), ACTIVE_CONNECTION: argument}
    if required and ACTIVE_CONNECTION not in schema.get("required", ()):
        schema["required"] = [*schema.get("required", ()), ACTIVE_CONNECTION]
    return tool | {"inputSchema": schema}


def decorate_prompt(prompt: Json, allowed: AllowedLists) -> Json:
    """Adds `activeConnection`. A prompt's argument has no enum, so the text lists choices."""
    workspaces = allowed.workspaces_for("prompts", prompt["name"])
    choices = f": {', '.join(workspaces)}" if len(workspaces) <= _MOST_LISTED else ""
    argument = {
        "name": ACTIVE_CONNECTION,
        "description": f"The workspace to use{choices}.",
        "required": True,
    }
    others = [each for each in prompt.get("arguments", ()) if each["name"] != ACTIVE_CONNECTION]
    return prompt | {"arguments": [argument, *others]}


def complete_workspace(allowed: AllowedLists, prompt: str, typed: str) -> Json:
    """Completes a prompt's `activeConnection` argument."""
    found = [name for name in allowed.workspaces_for("prompts", prompt) if name.startswith(typed)]
    values = found[:_MOST_LISTED]
    return {"completion": {"values": values, "total": len(found), "hasMore": values != found}}
