"""Tells a client that has no valid token where to get one, and which scopes to ask for."""

from mcp.server.auth.handlers.metadata import ProtectedResourceMetadataHandler
from mcp.server.auth.middleware.bearer_auth import AuthenticatedUser, RequireAuthMiddleware
from mcp.server.auth.routes import build_resource_metadata_url
from mcp.shared.auth import ProtectedResourceMetadata
from pydantic import AnyHttpUrl
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from rolegate.client.interface import AccountClient
from rolegate.mcp.proxy.bearers import Issuer
from rolegate.mcp.proxy.scopes import ScopeMode
from rolegate.v1 import policy_pb2

# Balancers refuse large response headers. A client then takes the scopes from the metadata.
_LONGEST_SCOPE_PARAMETER = 2000


class SignIn:
    def __init__(self, url: str, issuer: Issuer, mode: ScopeMode, client: AccountClient) -> None:
        self.metadata_url = build_resource_metadata_url(AnyHttpUrl(url))
        self._url = url
        self._issuer = issuer
        self._mode = mode
        self._client = client

    async def metadata(self, request: Request) -> Response:
        """RFC 9728."""
        metadata = ProtectedResourceMetadata.model_validate(
            {
                "resource": self._url,
                "authorization_servers": [self._issuer.authorization_server or self._issuer.url],
                "scopes_supported": await self._scopes() or None,
            }
        )
        return await ProtectedResourceMetadataHandler(metadata).handle(request)

    def required(self, app: ASGIApp) -> ASGIApp:
        """Middleware that answers 401 to a request with no verified token."""

        async def challenging(scope: Scope, receive: Receive, send: Send) -> None:
            scopes = [] if isinstance(scope["user"], AuthenticatedUser) else await self._scopes()
            if len(" ".join(scopes)) > _LONGEST_SCOPE_PARAMETER:
                scopes = []
            required = RequireAuthMiddleware(app, [], self.metadata_url, scopes_supported=scopes)
            await required(scope, receive, send)

        return challenging

    async def _scopes(self) -> list[str]:
        if self._issuer.advertised or self._mode == "ignore":
            return list(self._issuer.advertised)
        request = policy_pb2.ListPermissionsRequest()
        catalog = await self._client.call(self._client.policy.ListPermissions, request)
        permissions = catalog.permissions
        first = [p for p in permissions if p.read_only and self._mode == "step-up"]
        return self._issuer.scope_names.to_request(p.name for p in first or permissions)
