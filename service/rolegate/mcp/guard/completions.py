"""Completions are open to those who may use the prompt or resource that they complete."""

import re
from urllib.parse import quote

from mcp.types import CompleteRequestParams, PromptReference

from rolegate.client._interface import PolicyClient
from rolegate.mcp.guard.actors import Actor
from rolegate.mcp.guard.call import Kind, Target
from rolegate.mcp.guard.lists import allowed

_VARIABLE = re.compile(r"\{(\w+)\}")


async def completed(
    client: PolicyClient, actor: Actor, params: CompleteRequestParams
) -> tuple[Target, str | None]:
    """What to check; or, where the address is still being typed, the user whose list shows it."""
    listed = await allowed(client, actor)
    kind: Kind
    if isinstance(params.ref, PromptReference):
        kind, name, entries = "prompt", params.ref.name, listed.prompts
    else:
        kind, name, entries = "resource", params.ref.uri, listed.resources
    values = dict(params.context.arguments or {}) if params.context else {}
    values.pop(params.argument.name, None)

    entry = next((entry for entry in entries if entry.name == name), None)
    bound = entry.address_arguments if entry else ()
    given = [values[argument] for argument in bound if argument in values]
    if params.argument.name in bound:
        if not given:
            return Target(kind, name, values), listed.user
        values[params.argument.name] = given[0]  # so that the others are checked
    if kind == "resource" and entry:
        uri = _VARIABLE.sub(lambda match: quote(values.get(match[1]) or "x", safe=""), name)
        return Target(kind, uri), None
    return Target(kind, name, values), None
