"""Turns a page of a server's list into the page that a caller is shown."""

from rolegate.client.interface import PolicyClient
from rolegate.mcp.guard import active_connection, lists, own_tools, tasks
from rolegate.mcp.guard.actors import Context
from rolegate.mcp.guard.drift import Drift
from rolegate.mcp.guard.lists import LISTS, Wire
from rolegate.mcp.guard.views import View


async def usable_part(
    client: PolicyClient, drift: Drift, ctx: Context, page: Wire, view: View
) -> Wire:
    section, key, name = LISTS[ctx.method]
    if key == "resources":
        uris = (entry[name] for entry in page[key])
        kept = await lists.readable(client, view.actor, view.listed, uris)
    else:
        kept = frozenset(entry[name] for entry in page[key] if view.shows(section, entry[name]))
    shown, changed = list[Wire](), list[Wire]()
    for entry in (entry for entry in page[key] if entry[name] in kept):
        bound = view.catalogued.get((section, entry[name]))
        unfit = bound and drift.refusal(bound, lists.schema_of(entry))
        (changed if unfit and not view.actor.audit_only else shown).append(entry)
    if len(shown) < len(page[key]):
        page = page | {"_meta": {**page.get("_meta", {}), lists.WITHHELD: changed}}
    return page | {key: shown}


def as_offered(ctx: Context, page: Wire, view: View, *, hides_tasks: bool) -> Wire:
    """With the guard's own tools, and the argument that names a workspace."""
    key = LISTS[ctx.method][1]
    entries = page[key]
    if key == "tools":
        if hides_tasks:
            entries = [tasks.as_plain_call(t) for t in entries if not tasks.runs_only_as_task(t)]
        first_page = (ctx.params or {}).get("cursor") is None
        entries = own_tools.with_own_tools(entries, view, first_page=first_page)
    elif key == "prompts" and view.must_name:
        entries = [active_connection.on_prompt(prompt, view) for prompt in entries]
    return lists.private(ctx, page | {key: entries})
