"""An MCP server with the SDK's own OAuth, to put behind a gateway as `auth = "oauth"`.

    async with oauth_upstream() as upstream:  # upstream.url is its /mcp
        ...

Its consent page has a field "Account", and the buttons "Allow" and "Deny". Its one tool,
`whoseAccount`, returns the account of the call's token. Refresh tokens work only once.
"""

import asyncio
import secrets
import time
from collections import Counter
from contextlib import asynccontextmanager

from mcp.server.auth import provider
from mcp.server.auth.middleware.auth_context import get_access_token
from mcp.server.auth.routes import build_metadata
from mcp.server.auth.settings import AuthSettings, ClientRegistrationOptions, RevocationOptions
from mcp.server.mcpserver import MCPServer
from mcp.shared.auth import OAuthToken
from starlette.responses import HTMLResponse, JSONResponse, RedirectResponse

from rolegate.pages.urls import with_query
from tests.mcp.support import listening

METADATA = "/.well-known/oauth-authorization-server"
_CONSENT = """<!doctype html><title>Upstream</title><form method="post">
<label>Account <input name="account" value="someone"></label>
<button name="answer" value="allow">Allow</button> <button name="answer" value="deny">Deny</button>
</form>"""


class OAuthUpstream:
    """An ASGI app, and the SDK's `OAuthAuthorizationServerProvider`."""

    def __init__(self):
        self.clients, self.codes, self.access_tokens, self.refresh_tokens = {}, {}, {}, {}
        self.asked = {}  # the authorization requests, by id
        self.reset()

    def reset(self):
        for kept in (self.clients, self.codes, self.access_tokens, self.refresh_tokens, self.asked):
            kept.clear()
        self.lifetime = 3600  # of a new access token, in seconds
        self.metadata = {}  # replaces fields of the authorization server's metadata
        self.answers = {}  # by path, a response to send in place of the real one
        self.requests = Counter()  # by path
        self.refreshes = 0
        self.may_answer_refresh = asyncio.Event()
        self.may_answer_refresh.set()

    def build(self, url):
        self.url, self.issuer = url, url.removesuffix("/mcp")
        self._auth = AuthSettings(
            issuer_url=self.issuer,
            resource_server_url=url,
            validate_token_resource=True,
            required_scopes=["repo"],
            client_registration_options=ClientRegistrationOptions(
                enabled=True, default_scopes=["repo"]
            ),
            revocation_options=RevocationOptions(enabled=True),
        )
        server = MCPServer("upstream", log_level=None, auth_server_provider=self, auth=self._auth)
        server.custom_route("/consent", ["GET", "POST"])(self._consent)

        @server.tool(name="whoseAccount")
        def whose_account() -> str:
            """Returns the name of the connected account."""
            return get_access_token().subject

        self._app = server.streamable_http_app()
        return server.session_manager.run()

    async def __call__(self, scope, receive, send):
        if scope["type"] == "http":
            self.requests[path := scope["path"]] += 1
            usual = self._metadata() if path == METADATA else self._app
            await self.answers.get(path, usual)(scope, receive, send)

    def _metadata(self):
        auth = self._auth
        options = auth.client_registration_options, auth.revocation_options
        fields = build_metadata(auth.issuer_url, None, *options).model_dump(mode="json")
        fields["authorization_response_iss_parameter_supported"] = True
        return JSONResponse(fields | self.metadata)

    async def _consent(self, request):
        if request.method == "GET":
            return HTMLResponse(_CONSENT)
        form, (client, asked) = await request.form(), self.asked[request.query_params["id"]]
        answer = {"error": "access_denied"}
        if form["answer"] == "allow":
            answer = {"code": (code := secrets.token_hex())}
            self.codes[code] = provider.AuthorizationCode(
                **asked.model_dump(exclude={"state", "scopes"}),
                code=code,
                scopes=asked.scopes or [],
                expires_at=time.time() + 300,
                client_id=client.client_id,
                subject=form["account"],
            )
        back = with_query(str(asked.redirect_uri), state=asked.state, iss=self.issuer, **answer)
        return RedirectResponse(back, 303)

    def _issue(self, grant):
        same = grant.model_dump(include={"client_id", "scopes", "resource", "subject"})
        access, refresh = f"access-{secrets.token_hex()}", f"refresh-{secrets.token_hex()}"
        self.access_tokens[access] = provider.AccessToken(token=access, **same)
        self.refresh_tokens[refresh] = provider.RefreshToken(token=refresh, **same)
        return OAuthToken(access_token=access, refresh_token=refresh, expires_in=self.lifetime)

    async def get_client(self, client_id):
        return self.clients.get(client_id)

    async def register_client(self, client_info):
        self.clients[client_info.client_id] = client_info

    async def authorize(self, client, params):
        self.asked[id := secrets.token_hex(8)] = client, params
        return f"{self.issuer}/consent?id={id}"

    async def load_authorization_code(self, client, authorization_code):
        return self.codes.get(authorization_code)

    async def exchange_authorization_code(self, client, authorization_code):
        return self._issue(self.codes.pop(authorization_code.code))

    async def load_refresh_token(self, client, refresh_token):
        return self.refresh_tokens.get(refresh_token)

    async def exchange_refresh_token(self, client, refresh_token, scopes):
        tokens = self._issue(self.refresh_tokens.pop(refresh_token.token))
        self.refreshes += 1
        await self.may_answer_refresh.wait()
        return tokens

    async def load_access_token(self, token):
        return self.access_tokens.get(token)

    async def revoke_token(self, token):
        self.access_tokens.pop(token.token, None)
        self.refresh_tokens.pop(token.token, None)


@asynccontextmanager
async def oauth_upstream():
    upstream = OAuthUpstream()
    async with listening(upstream) as url, upstream.build(url):
        yield upstream


async def consent(browser, authorize_url, account, answer="allow"):
    """Answers the consent page with an HTTP client, and returns the URL of the callback."""
    page = await browser.get(authorize_url, follow_redirects=False)
    form = {"account": account, "answer": answer}
    back = await browser.post(page.headers["location"], data=form, follow_redirects=False)
    return back.headers["location"]
