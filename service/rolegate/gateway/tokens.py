"""Decides which bearer tokens an endpoint accepts, and tells a client where to get one."""

from mcp.server.auth.provider import AccessToken
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response

from rolegate.client.interface import AccountClient
from rolegate.gateway.admission import admission_refusal
from rolegate.gateway.endpoints import Endpoints
from rolegate.gateway.sign_in import SignIn
from rolegate.mcp._tokens import KEY_PREFIX, RolegateToken, ScopelessVerifier
from rolegate.mcp.oauth import Resource
from rolegate.mcp.proxy.transport.tokens import PathParams
from rolegate.mcp.proxy.transport.wire import Rejected

METADATA = "/.well-known/oauth-protected-resource"
_NO_ENDPOINT = "There is no MCP endpoint at this URL"


class Tokens:
    """Without `sign_in`, only API keys are accepted, since nobody vouches for an app's owner."""

    def __init__(self, client: AccountClient, endpoints: Endpoints, sign_in: SignIn | None) -> None:
        self._client, self._endpoints, self._sign_in = client, endpoints, sign_in

    async def verify(self, token: str, path: PathParams) -> AccessToken | None:
        """Returns None for a bad token. Raises Refused if SCIM does not admit its owner."""
        endpoint = self._endpoint(path)
        verified = await self._authenticate(token, endpoint)
        if verified is None or (self._sign_in and await self._sign_in.refusal(verified)):
            return None
        sole = verified.only_workspace if isinstance(verified, RolegateToken) else ""
        if sole not in ("", endpoint.workspace):
            return verified  # the guard refuses it, and tells nothing of this workspace
        user = verified.subject or ""
        if refusal := await admission_refusal(self._client, user, endpoint.workspace):
            raise refusal
        return verified

    async def challenge(self, path: PathParams) -> str:
        base, endpoint = self._endpoints.url, self._endpoint(path)
        if self._sign_in is None:
            return 'Bearer realm="mcp"'
        return f'Bearer resource_metadata="{base}{METADATA}{endpoint.url.removeprefix(base)}"'

    async def metadata(self, request: Request) -> Response:
        """Serves an endpoint's protected resource metadata (RFC 9728)."""
        base, path = self._endpoints.url, request.scope["raw_path"].decode("latin-1")
        endpoint = self._endpoints.at(base + (path.removeprefix(METADATA).rstrip("/") or "/mcp"))
        if endpoint is None:
            return PlainTextResponse(f"{_NO_ENDPOINT}.\n", 404)
        # It names no scopes, since the person chooses them on the consent page.
        return JSONResponse(
            {
                "resource": endpoint.url,
                "authorization_servers": [base],
                "bearer_methods_supported": ["header"],
            }
        )

    async def _authenticate(self, token: str, endpoint: Resource) -> AccessToken | None:
        if not token.startswith(KEY_PREFIX):
            if self._sign_in is None:
                return None
            if token.count(".") == 2:
                return await self._sign_in.verify_jwt(token, endpoint.url)
        resources = [endpoint.url]
        if endpoint.server and not token.startswith(KEY_PREFIX):
            resources.append(self._endpoints.url_of(endpoint.workspace))  # that opens every server
        for resource in resources:
            if verified := await ScopelessVerifier(self._client, resource=resource).verify_token(
                token
            ):
                return verified
        return None

    def _endpoint(self, path: PathParams) -> Resource:
        if (endpoint := self._endpoints.find(**path)) is None:
            raise Rejected(404, _NO_ENDPOINT)
        return endpoint
