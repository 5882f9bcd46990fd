"""Refuses arguments that a server could read otherwise than the service did."""

import json
import re
from collections.abc import Mapping

from rolegate._selectors import Tree, fold
from rolegate.client._interface import PolicyClient
from rolegate.mcp._failures import refused
from rolegate.mcp.guard.actors import Actor
from rolegate.mcp.guard.lists import allowed

_LIKE_JSON = re.compile(r'\s*+(?:[\[{"]|null)').match


async def refuse_ambiguous(
    client: PolicyClient, actor: Actor, kind: str, name: str, arguments: Mapping[str, object]
) -> None:
    """Most calls hold nothing doubtful, and cost no further question to the service."""
    has_twins = len(set(map(fold, arguments))) < len(arguments)
    like_json = {k: v for k, v in arguments.items() if isinstance(v, str) and _LIKE_JSON(v)}
    if not (has_twins or like_json):
        return
    listed = await allowed(client, actor)
    entries = listed.tools if kind == "tool" else listed.prompts
    entry = next((entry for entry in entries if entry.name == name), None)
    # With no entry, the policy has changed since the check, and any argument might be bound.
    # Go's JSON reader takes "From" in place of "from". An older service allows that.
    if has_twins and (not entry or Tree.of((), entry.address_arguments).twins(arguments)):
        raise refused("invalid_address", "an address argument is given in two spellings")
    # The SDKs turn '["a", "b"]' into a list and 'null' into None, but each was checked as a name.
    bound = Tree.of(entry.selectors).below if entry else arguments
    if any(key in bound and _is_json(text) for key, text in like_json.items()):
        raise refused("invalid_object", "an object is given as JSON inside a string")


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True
