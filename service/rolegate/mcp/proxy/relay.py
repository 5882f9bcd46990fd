"""A server whose handlers ask the upstream. Each request is built anew from what was checked."""

from importlib.metadata import version
from typing import Any

from mcp import types
from mcp.server.lowlevel import Server
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler
from mcp.shared.dispatcher import ProgressFnT
from mcp.types.version import MODERN_PROTOCOL_VERSIONS

from rolegate.mcp.guard.actors import Context
from rolegate.mcp.proxy.upstream import Upstream

Page = types.PaginatedRequestParams | None


async def relay(upstream: Upstream) -> Server[Any]:
    client = await upstream.client()
    offered = client.server_capabilities
    info = client.server_info or types.Implementation(name="rolegate", version=version("rolegate"))
    handlers = _Handlers(upstream, has_tools=offered.tools is not None)
    return Server(
        info.name,
        version=info.version,
        title=info.title,
        instructions=client.instructions,
        get_tool_input_schema=handlers.schemas.get,
        on_list_tools=handlers.list_tools,
        on_call_tool=handlers.call_tool,
        on_list_prompts=handlers.list_prompts if offered.prompts else None,
        on_get_prompt=handlers.get_prompt if offered.prompts else None,
        on_list_resources=handlers.list_resources if offered.resources else None,
        on_list_resource_templates=handlers.list_templates if offered.resources else None,
        on_read_resource=handlers.read_resource if offered.resources else None,
        on_completion=handlers.complete if offered.completions else None,
        # Nothing is published here: the guard writes to each stream what concerns its caller.
        on_subscriptions_listen=ListenHandler(InMemorySubscriptionBus()),
    )


class _Handlers:
    def __init__(self, upstream: Upstream, *, has_tools: bool) -> None:
        # As last listed. Without them the SDK would list the tools again before every call.
        self.schemas: dict[str, dict[str, Any]] = {}
        self._ask = upstream.ask
        self._has_tools = has_tools

    async def list_tools(self, ctx: Context, page: Page) -> types.ListToolsResult:
        if not self._has_tools:
            return types.ListToolsResult(tools=[])
        listed = await self._ask(lambda client: client.list_tools(cursor=_cursor(page)))
        if _cursor(page) is None:
            self.schemas.clear()
        for tool in listed.tools:
            self.schemas[tool.name] = tool.input_schema
            if _older(ctx) and (tool.output_schema or {}).get("type") != "object":
                tool.output_schema = None
        return listed

    async def call_tool(
        self, ctx: Context, params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        progress = _progress(ctx)
        result = await self._ask(
            lambda client: client.call_tool(params.name, params.arguments, None, progress)
        )
        if _older(ctx) and not isinstance(result.structured_content, dict):
            return types.CallToolResult(**result.model_dump(exclude={"structured_content"}))
        return result

    async def list_prompts(self, ctx: Context, page: Page) -> types.ListPromptsResult:
        return await self._ask(lambda client: client.list_prompts(cursor=_cursor(page)))

    async def get_prompt(
        self, ctx: Context, params: types.GetPromptRequestParams
    ) -> types.GetPromptResult:
        return await self._ask(lambda client: client.get_prompt(params.name, params.arguments))

    async def list_resources(self, ctx: Context, page: Page) -> types.ListResourcesResult:
        return await self._ask(lambda client: client.list_resources(cursor=_cursor(page)))

    async def list_templates(self, ctx: Context, page: Page) -> types.ListResourceTemplatesResult:
        return await self._ask(lambda client: client.list_resource_templates(cursor=_cursor(page)))

    async def read_resource(
        self, ctx: Context, params: types.ReadResourceRequestParams
    ) -> types.ReadResourceResult:
        return await self._ask(lambda client: client.read_resource(params.uri))

    async def complete(
        self, ctx: Context, params: types.CompleteRequestParams
    ) -> types.CompleteResult:
        argument = {"name": params.argument.name, "value": params.argument.value}
        given = params.context.arguments if params.context else None
        return await self._ask(lambda client: client.complete(params.ref, argument, given))


def _cursor(page: Page) -> str | None:
    return page.cursor if page else None


def _older(ctx: Context) -> bool:
    """Before 2026, structured output had to be an object. The text content says the same."""
    return ctx.protocol_version not in MODERN_PROTOCOL_VERSIONS


def _progress(ctx: Context) -> ProgressFnT | None:
    wanted = (ctx.meta or {}).get("progress_token") is not None
    return ctx.session.report_progress if wanted else None
