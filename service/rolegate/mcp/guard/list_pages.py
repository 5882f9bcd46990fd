"""Turns one page of a server's list into the page that the caller sees."""

from collections.abc import Sequence

from rolegate.client.interface import PolicyClient
from rolegate.mcp.guard import lists
from rolegate.mcp.guard.drift import Drift
from rolegate.mcp.guard.lists import LISTS, OWN_TOOLS, AllowedLists
from rolegate.mcp.guard.own_tools import SWITCH_TOOL, WHO_AM_I_TOOL
from rolegate.mcp.guard.protocol import Context, Json, as_plain_call, runs_only_as_task, uncacheable
from rolegate.mcp.guard.requesters import ACTIVE_CONNECTION

# Every tool repeats the workspace names, which fill the model's context. MCP has the same limit for
# a completion.
_MOST_LISTED = 100


async def filter_page(
    client: PolicyClient, drift: Drift, ctx: Context, page: Json, allowed: AllowedLists
) -> Json:
    """Removes the entries that the caller may not use, or that do not match the catalog."""
    section, key, name = LISTS[ctx.method]
    if key == "resources":
        uris = (entry[name] for entry in page[key])
        kept = await lists.readable(client, allowed.requester, allowed.listed, uris)
    else:
        kept = frozenset(entry[name] for entry in page[key] if allowed.shows(section, entry[name]))
    shown, changed = list[Json](), list[Json]()
    for entry in (entry for entry in page[key] if entry[name] in kept):
        bound = allowed.catalog_entries.get((section, entry[name]))
        unfit = bound and drift.refusal(bound, lists.schema_of(entry))
        (changed if unfit and not allowed.requester.audit_only else shown).append(entry)
    if len(shown) < len(page[key]):
        page = page | {"_meta": {**page.get("_meta", {}), lists.WITHHELD: changed}}
    return page | {key: shown}


def decorate_page(ctx: Context, page: Json, allowed: AllowedLists, *, hides_tasks: bool) -> Json:
    """Adds the guard's own tools, and the `activeConnection` argument where it applies."""
    key = LISTS[ctx.method].key
    entries = page[key]
    if key == "tools":
        if hides_tasks:
            entries = [as_plain_call(t) for t in entries if not runs_only_as_task(t)]
        first_page = (ctx.params or {}).get("cursor") is None
        entries = with_own_tools(entries, allowed, first_page=first_page)
    elif key == "prompts" and allowed.must_name_workspace:
        entries = [_prompt_with_choice(prompt, allowed) for prompt in entries]
    return uncacheable(ctx, page | {key: entries})


def with_own_tools(tools: list[Json], allowed: AllowedLists, *, first_page: bool) -> list[Json]:
    """Adds the guard's tools, in place of any of the server's that have the same names."""
    tools = [tool for tool in tools if tool["name"] not in OWN_TOOLS]
    if allowed.requester.mode == "pinned":
        return [WHO_AM_I_TOOL] * first_page + tools
    required = allowed.must_name_workspace
    tools = [
        _with_choice(tool, allowed, allowed.workspaces_for("tools", tool["name"]), required)
        for tool in tools
    ]
    own = [_with_choice(WHO_AM_I_TOOL, allowed, allowed.workspaces, required=False), SWITCH_TOOL]
    return own * first_page + tools


def _with_choice(
    tool: Json, allowed: AllowedLists, workspaces: Sequence[str], required: bool
) -> Json:
    """Adds the argument `activeConnection`, with these workspaces as its choices."""
    argument: Json = {"type": "string", "description": _description(allowed)}
    if len(workspaces) > _MOST_LISTED:
        argument["description"] += " whoAmI lists the choices."
    elif workspaces:
        argument["enum"] = list(workspaces)
    schema = dict(tool["inputSchema"])
    schema["properties"] = {**schema.get("properties", {}), ACTIVE_CONNECTION: argument}
    if required and ACTIVE_CONNECTION not in schema.get("required", ()):
        schema["required"] = [*schema.get("required", ()), ACTIVE_CONNECTION]
    return tool | {"inputSchema": schema}


def _prompt_with_choice(prompt: Json, allowed: AllowedLists) -> Json:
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


def _description(allowed: AllowedLists) -> str:
    if allowed.requester.switched:
        return "The workspace to act in: what setActiveConnection last returned."
    return "The workspace to act in. If it is not clear which one the user means, ask."
