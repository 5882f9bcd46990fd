"""One guarded server, written for both SDKs, that records which handlers ran."""

from typing import Annotated

import anyio
from fastmcp import FastMCP
from fastmcp.server import auth as fast_auth
from mcp import types
from mcp.server.auth.settings import AuthSettings
from mcp.server.mcpserver import MCPServer
from pydantic import Field

from rolegate.mcp import Refused, current_call, protect
from tests.mcp.support import listening

AUTH = AuthSettings(issuer_url="https://issuer.example", resource_server_url=None)


class Badges(fast_auth.TokenVerifier):
    """Another issuer. Its tokens are USER, or USER/SCOPE+SCOPE."""

    async def verify_token(self, token):
        user, _, scopes = token.partition("/")
        return fast_auth.AccessToken(
            token=token,
            client_id="mina",  # an app's id, which must never be taken for the user
            scopes=scopes.split("+") if scopes else [],
            claims={} if user == "nobody" else {"sub": user},
        )


class Office:
    def __init__(self, sdk, client, *, verifier=Badges, server=None, **guard):
        self.sdk = sdk
        self.ran = []
        self.entered, self.release = anyio.Event(), anyio.Event()
        verifier = verifier and verifier()
        if sdk == "fastmcp":
            self.server = FastMCP("office", auth=verifier, **server or {})
            self.low = self.server._mcp_server
        else:
            auth = {"auth": AUTH, "token_verifier": verifier} if verifier else {}
            self.server = MCPServer("office", log_level=None, **auth, **server or {})
            self.low = self.server._lowlevel_server
        defaults = {"user": "mina", "workspace": "acme", "narrow_by_scopes": False}
        protect(self.server, client, **defaults | guard)
        self._add_tools()
        self._add_the_rest()

    def http(self, path="/mcp", **settings):
        if self.sdk == "fastmcp":
            return listening(self.server.http_app(path, **settings))
        return listening(self.server.streamable_http_app(streamable_http_path=path, **settings))

    def _record(self, name):
        call = current_call()
        self.ran.append(name)
        return f"{call.user} in {call.workspace}"

    def _add_tools(self):
        tool, record = self.server.tool, self._record
        sender = Annotated[str | list[str], Field(validation_alias="from")]

        @tool(name="sendEmail")
        def send_email(sender: sender = "olga@acme.example") -> str:
            return record("sendEmail")

        @tool(name="createRule")
        def create_rule() -> str:
            return record("createRule")

        @tool(name="listContacts")
        def list_contacts() -> str:
            return record("listContacts")

        @tool(name="listTemplates")
        async def list_templates() -> str:
            self.entered.set()
            await self.release.wait()
            return record("listTemplates")

        @tool(name="getThread")
        async def get_thread(mailbox: str, how: str = "await") -> str:
            if how == "await":
                await current_call().require(mailbox, "read")
            elif how == "thread":
                await anyio.to_thread.run_sync(current_call().require_blocking, mailbox, "read")
            elif how == "forget":
                current_call().require(mailbox, "read").close()
            else:
                try:
                    await current_call().require(mailbox, "read")
                except Refused as refused:
                    return refused.refusal.code
            return record("getThread")

        @tool(name="dumpSecrets", annotations=types.ToolAnnotations(read_only_hint=True))
        def dump_secrets() -> str:
            return record("dumpSecrets")

    def _add_the_rest(self):
        server, record = self.server, self._record

        @server.prompt(name="draftReply")
        def draft_reply(tone: str = "") -> str:
            return record("draftReply")

        @server.prompt(name="summarize")
        def summarize(mailbox: str, period: str = "") -> str:
            return record("summarize")

        @server.prompt(name="uncatalogued")
        def uncatalogued() -> str:
            return record("uncatalogued")

        @server.resource("mail://boxes/{mailbox}/{folder}")
        def folder(mailbox: str, folder: str) -> str:
            return record("folder")

        for uri in (
            "mail://invoices",
            "mail://secrets",
            "mail://boxes/support@acme.example/sent",
            "mail://boxes/olga@acme.example/sent",
        ):
            server.resource(uri, name=uri)(lambda: record("resource"))

        async def complete(ctx, params):
            return types.CompleteResult(completion=types.Completion(values=[record("complete")]))

        self.low.add_request_handler("completion/complete", types.CompleteRequestParams, complete)
