"""Reads all that a server lists, for `rolegate scan`."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import anyio
from mcp import Client, MCPError, types
from pydantic import ValidationError

from rolegate.mcp.proxy.upstream import Source, Unreachable, cause, connected

_PATIENCE = 120  # seconds, for one page


@dataclass(frozen=True)
class Offering:
    name: str
    tools: list[types.Tool]
    prompts: list[types.Prompt]
    resources: list[types.Resource]
    templates: list[types.ResourceTemplate]


async def survey(source: Source) -> Offering:
    """All that a server lists. Nothing of it is called."""
    async with connected(source) as upstream:
        client = await upstream.client()
        offered = client.server_capabilities
        return Offering(
            client.server_info.name if client.server_info else "",
            await _all(client.list_tools, "tools") if offered.tools else [],
            await _all(client.list_prompts, "prompts") if offered.prompts else [],
            await _all(client.list_resources, "resources") if offered.resources else [],
            await _templates(client) if offered.resources else [],
        )


async def _templates(client: Client) -> list[Any]:
    try:
        return await _all(client.list_resource_templates, "resource_templates")
    except MCPError as error:
        if error.code != types.METHOD_NOT_FOUND:  # the capability does not promise templates
            raise
        return []


async def _all(list_page: Callable[..., Awaitable[Any]], key: str) -> list[Any]:
    entries, cursor = [], None
    for _ in range(1000):
        try:
            with anyio.fail_after(_PATIENCE):
                page = await list_page(cursor=cursor)
        except (TimeoutError, ValidationError) as error:
            raise Unreachable(f"the upstream gave no list of {key}: {cause(error)}") from None
        entries += getattr(page, key)
        if (cursor := page.next_cursor) is None:
            return entries
    raise Unreachable(f"the upstream's list of {key} is over the limit of 1,000 pages")
