"""rolegate's keys and app tokens, for `FastMCP(auth=…)`. `rolegate.mcp.protect` does the rest."""

from fastmcp.server import auth
from starlette.middleware import Middleware

from rolegate.client import AsyncClient
from rolegate.mcp import _tokens

__all__ = ["TokenVerifier"]


class _Token(_tokens.RolegateToken, auth.AccessToken):
    pass


class TokenVerifier(auth.TokenVerifier):
    """See `rolegate.mcp.TokenVerifier`."""

    def __init__(self, client: AsyncClient, *, resource: str = "") -> None:
        super().__init__()
        self._verifier = _tokens.TokenVerifier(client, resource=resource)

    async def verify_token(self, token: str) -> auth.AccessToken | None:
        verified = await self._verifier.verify_token(token)
        return _Token.model_validate(verified.model_dump(exclude_none=True)) if verified else None

    def get_middleware(self) -> list[Middleware]:
        return [Middleware(_tokens.OutageResponses), *super().get_middleware()]
