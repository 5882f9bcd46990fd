"""A guarded server for the company's policy, written for both SDKs, and a person at its client."""

import json
from base64 import urlsafe_b64decode, urlsafe_b64encode

from fastmcp import Context as FastContext
from fastmcp.server import auth as fast_auth
from mcp import types
from mcp.server.mcpserver import Context

from rolegate.mcp import current_call
from tests.mcp.office import Office

MORE_ENTRIES = """
[tools.relay]
public = true

[tools.clone]
requires = ["files:read"]
objects = { repos = "repo:read" }

[prompts.compare]
requires = ["files:read"]
objects = { old = "file:read", new = "file:read" }
"""
DRAFT = {"path": "/projects/draft"}
FILES = ["/projects/x/plan", "/projects/y/plan", "/payroll/2026"]
NO_FIELDS = {"type": "object", "properties": {}}


class Person:
    """An elicitation callback. `meanwhile` runs while they think."""

    def __init__(self, action="accept", meanwhile=lambda: None):
        self.action, self.meanwhile, self.asked = action, meanwhile, []

    async def __call__(self, context, params):
        self.asked.append(params.message)
        self.meanwhile()
        if self.action == "error":
            return types.ErrorData(code=types.INTERNAL_ERROR, message="No window")
        return types.ElicitResult(action=self.action)


def token(user, **claims):
    return urlsafe_b64encode(json.dumps({"sub": user, **claims}).encode()).decode()


class Claims(fast_auth.TokenVerifier):
    """Another issuer, whose tokens `token` makes."""

    async def verify_token(self, token):
        claims = json.loads(urlsafe_b64decode(token))
        return fast_auth.AccessToken(token=token, client_id="app", scopes=[], claims=claims)


class Firm(Office):
    def __init__(self, sdk, client, **guard):
        super().__init__(sdk, client, **{"verifier": Claims, "user": "kim"} | guard)

    def _add_tools(self):
        server, record = self.server, self._record
        context = FastContext if self.sdk == "fastmcp" else Context

        @server.tool(name="read")
        async def read(path: str, link: str = "") -> str:
            if link:
                await current_call().require_object("file", link, "read")
            return record("read")

        @server.tool(name="erase")
        def erase(path: str | list[str], link: str = "", note: str = "") -> str:
            if link:
                current_call().require_object_blocking("file", link, "write")
            return record("erase")

        @server.tool(name="move")
        async def move(source: str, destination: str, ctx: context):
            """It has a question of its own."""
            if ctx.request_context.protocol_version < "2026":
                answer = await ctx.session.elicit_form("Overwrite?", NO_FIELDS, ctx.request_id)
            elif not ctx.input_responses:
                assert ctx.request_state is None
                form = types.ElicitRequestFormParams(
                    message="Overwrite?", requested_schema=NO_FIELDS
                )
                asked = {"rolegate_confirmation": types.ElicitRequest(params=form)}
                return types.InputRequiredResult(input_requests=asked, request_state="step: 2")
            else:
                assert ctx.request_state == "step: 2"
                [answer] = ctx.input_responses.values()
            await current_call().require_object("file", source, "write")
            return f"{record('move')}: {answer.action}"

        @server.tool(name="clone")
        def clone(repos: str | list[str] | None, note: str = "") -> str:
            return f"{record('clone')}: {repos}"

        @server.tool(name="relay")
        async def relay(tool: str, arguments: dict) -> str:
            await server.call_tool(tool, arguments)
            return record("relay")

        for name in ("shell", "uncatalogued"):
            server.tool(name=name)(lambda name=name: record(name))

    def _add_the_rest(self):
        server, record = self.server, self._record

        @server.prompt(name="compare")
        def compare(old: str, new: str) -> str:
            return record("compare")

        self.template = "file:///{path*}" if self.sdk == "fastmcp" else "file:///{+path}"

        @server.resource(self.template)
        def file(path: str) -> str:
            return record("file")

        for path in FILES:
            server.resource(f"file://{path}", name=path)(lambda: record("file"))

        async def complete(ctx, params):
            values = [path[params.argument.name == "path" :] for path in FILES]
            return types.CompleteResult(completion=types.Completion(values=values, total=3))

        self.low.add_request_handler("completion/complete", types.CompleteRequestParams, complete)
