"""Verifies rolegate's keys and app tokens for `FastMCP(auth=…)`. Also call `protect`."""

from fastmcp.server import auth

from rolegate.client import RolegateError, Unavailable
from rolegate.client.interface import PolicyClient
from rolegate.mcp import _tokens

__all__ = ["TokenVerifier"]


class _Token(_tokens.RolegateToken, auth.AccessToken):
    pass


class _Unverified(RolegateError, auth.TokenVerificationError):
    """Reports an outage to MultiAuth, which treats any other exception as a bad token."""


class _Unavailable(_Unverified, Unavailable):
    pass


class TokenVerifier(auth.TokenVerifier):
    """See `rolegate.mcp.TokenVerifier`."""

    def __init__(self, client: PolicyClient, *, resource: str = "") -> None:
        super().__init__()
        self._verifier = _tokens.TokenVerifier(client, resource=resource)

    async def verify_token(self, token: str) -> auth.AccessToken | None:
        try:
            verified = await self._verifier.verify_token(token)
        except RolegateError as error:
            kind = _Unavailable if isinstance(error, Unavailable) else _Unverified
            raise kind(str(error), error.code) from None
        return _Token.model_validate(verified.model_dump(exclude_none=True)) if verified else None
