"""The provider behind the SDK's OAuth handlers. The service stores and rechecks everything."""

import math
import secrets
from collections.abc import Mapping
from functools import partial
from typing import Any

from google.protobuf.message import Message
from grpc import StatusCode
from mcp.server.auth import provider as sdk
from mcp.shared.auth import OAuthClientInformationFull, OAuthToken
from pydantic import AnyUrl
from starlette.requests import Request

from rolegate.client import InvalidRequest, RolegateError
from rolegate.client.interface import AccountClient
from rolegate.mcp.oauth._documents import BadDocument, Documents, read_document
from rolegate.mcp.oauth._urls import Urls, as_the_sdk_spells, without_port
from rolegate.pages.serving import PageError
from rolegate.pages.urls import with_query
from rolegate.v1 import oauth_pb2 as pb

_METHOD = "CLIENT_AUTH_METHOD_"
_BASIC = "client_secret_basic"
_TOKEN_ERRORS: dict[StatusCode, sdk.TokenErrorCode] = {
    StatusCode.INVALID_ARGUMENT: "invalid_request",
    StatusCode.NOT_FOUND: "invalid_grant",
    StatusCode.FAILED_PRECONDITION: "invalid_client",
}


class _App(OAuthClientInformationFull):
    def validate_scope(self, requested_scope: str | None) -> list[str] | None:
        """Accepts any scope, since the person decides on the consent page."""
        return requested_scope.split() if requested_scope else None

    def validate_redirect_uri(self, redirect_uri: AnyUrl | None) -> AnyUrl:
        """Accepts any port for a loopback URI, since a native app listens on whichever is free."""
        if redirect_uri is not None and redirect_uri.scheme == "http":
            registered = map(without_port, self.redirect_uris or ())
            if without_port(redirect_uri) in registered:
                return redirect_uri
        return super().validate_redirect_uri(redirect_uri)


class Provider(sdk.OAuthAuthorizationServerProvider[sdk.AuthorizationCode, sdk.RefreshToken, Any]):
    """Serves a single request, because the service needs form fields that the SDK drops.

    A service error is stored in `failure` for the endpoint to raise. If it were raised here, the
    SDK would log it as a bug and send it to the app. `proved` says that the request had a live code
    or token.
    """

    def __init__(
        self, client: AccountClient, urls: Urls, fields: Mapping[str, str], basic_secret: str = ""
    ) -> None:
        self.failure: RolegateError | PageError | None = None
        self.proved = False
        self._document: pb.RegisterClientRequest | None = None
        self._client = client
        self._urls = urls
        self._fields = fields
        self._credentials = pb.ClientCredentials(secret=fields.get("client_secret", basic_secret))

    async def register_client(self, client_info: OAuthClientInformationFull) -> None:
        method = f"{_METHOD}{client_info.token_endpoint_auth_method}".upper()
        request = pb.RegisterClientRequest(
            name=client_info.client_name or "",
            redirect_uris=map(as_the_sdk_spells, client_info.redirect_uris or ()),
            auth_method=pb.ClientAuthMethod.Value(method),
            refreshes="refresh_token" in client_info.grant_types,
        )
        try:
            registered = await self._client.call(self._client.oauth.RegisterClient, request)
        except InvalidRequest as error:
            if error.reason == "INVALID_REDIRECT_URI":
                raise sdk.RegistrationError("invalid_redirect_uri", str(error)) from None
            raise sdk.RegistrationError("invalid_client_metadata", str(error)) from None
        # The SDK builds its response from this object, so update it in place.
        client_info.client_id = registered.client.id
        client_info.client_secret = registered.secret or None
        client_info.client_name = registered.client.name or None
        client_info.grant_types = _grant_types(registered.client)
        client_info.response_types = ["code"]
        if "token_endpoint_auth_method" not in self._fields:
            # RFC 7591's default. It is stored as client_secret_post, so that both ways work.
            client_info.token_endpoint_auth_method = _BASIC

    async def get_client(self, client_id: str) -> OAuthClientInformationFull | None:
        self._credentials.id = client_id
        request = pb.GetClientRequest(client=self._credentials)
        try:
            found = await self._client.call(self._client.oauth.GetClient, request)
        except RolegateError as error:
            if error.code not in (StatusCode.NOT_FOUND, StatusCode.INVALID_ARGUMENT):
                self.failure = error
            return None
        return self._app(found.client, found.authenticated)

    def _app(self, client: pb.OAuthClient, authenticated: bool) -> _App:
        method = pb.ClientAuthMethod.Name(client.auth_method).removeprefix(_METHOD).lower()
        if method == "client_secret_post" and "client_secret" not in self._fields:
            method = _BASIC  # RFC 6749 allows this to any client with a secret
        # The SDK compares secrets itself, but only a hash is stored. So give it the presented
        # secret if the service accepted that, and a random one if not.
        secret = self._credentials.secret if authenticated else secrets.token_hex(32)
        return _App(
            client_id=client.id,
            client_secret=None if method == "none" else secret,
            redirect_uris=[AnyUrl(uri) for uri in client.redirect_uris],
            token_endpoint_auth_method=method,
            grant_types=_grant_types(client),
        )

    async def authorize(
        self, client: OAuthClientInformationFull, params: sdk.AuthorizationParams
    ) -> str:
        if not (resource := self._urls.resource_at(params.resource or self._urls.resource)):
            raise sdk.AuthorizeError("invalid_target", self._wrong_resource())
        request = pb.StartAuthorizationRequest(
            client_id=client.client_id,
            redirect_uri=str(params.redirect_uri),
            redirect_uri_omitted=not params.redirect_uri_provided_explicitly,
            code_challenge=params.code_challenge,
            resource=resource.url,
            scope=" ".join(params.scopes or ()),
            state=params.state,
            document=self._document,
        )
        try:
            started = await self._client.call(self._client.oauth.StartAuthorization, request)
        except InvalidRequest as error:
            raise sdk.AuthorizeError("invalid_request", str(error)) from None
        except RolegateError as error:
            self.failure = error
            raise sdk.AuthorizeError("temporarily_unavailable") from None
        return with_query(self._urls.consent, request=started.id)

    async def load_authorization_code(
        self, client: OAuthClientInformationFull, authorization_code: str
    ) -> sdk.AuthorizationCode | None:
        request = pb.GetCodeRequest(client_id=client.client_id, code=authorization_code)
        try:
            bound = await self._client.call(self._client.oauth.GetCode, request)
        except RolegateError as error:
            if error.code is StatusCode.NOT_FOUND:
                return None
            raise
        return sdk.AuthorizationCode(
            code=authorization_code,
            client_id=client.client_id,
            code_challenge=bound.code_challenge,
            redirect_uri=AnyUrl(bound.redirect_uri),
            # A client that omitted the URI at /authorize may still send it to /token.
            redirect_uri_provided_explicitly=(
                not bound.redirect_uri_omitted or "redirect_uri" in self._fields
            ),
            scopes=[],
            expires_at=math.inf,  # the service finds only live codes
        )

    async def exchange_authorization_code(
        self, client: OAuthClientInformationFull, authorization_code: sdk.AuthorizationCode
    ) -> OAuthToken:
        request = pb.ExchangeCodeRequest(
            client=self._credentials,
            code=authorization_code.code,
            code_verifier=self._fields.get("code_verifier", ""),
            redirect_uri=str(authorization_code.redirect_uri),  # the SDK has verified it
            **self._resource(),
        )
        return await self._exchange(self._client.oauth.ExchangeCode, request)

    async def load_refresh_token(
        self, client: OAuthClientInformationFull, refresh_token: str
    ) -> sdk.RefreshToken:
        """Accepts any token, because a reused one must reach the exchange, which ends its grant.

        The exchange also drops scopes beyond the grant, since a client keeps requesting those that
        the person has taken away.
        """
        scopes = self._fields.get("scope", "").split()
        return sdk.RefreshToken(token=refresh_token, client_id=client.client_id, scopes=scopes)

    async def exchange_refresh_token(
        self, client: OAuthClientInformationFull, refresh_token: sdk.RefreshToken, scopes: list[str]
    ) -> OAuthToken:
        request = pb.ExchangeRefreshTokenRequest(
            client=self._credentials,
            refresh_token=refresh_token.token,
            scope=" ".join(scopes),
            **self._resource(),
        )
        return await self._exchange(self._client.oauth.ExchangeRefreshToken, request)

    async def _exchange(self, method: Any, request: Message) -> OAuthToken:
        try:
            tokens: pb.OAuthTokens = (await self._client.call(method, request)).tokens
        except RolegateError as error:
            if error.code in _TOKEN_ERRORS:
                raise sdk.TokenError(_TOKEN_ERRORS[error.code], str(error)) from None
            raise
        self.proved = True
        return OAuthToken(
            access_token=tokens.access_token,
            expires_in=tokens.lifetime.seconds,
            refresh_token=tokens.refresh_token or None,
            scope=" ".join(tokens.scopes.permissions) if tokens.HasField("scopes") else None,
        )

    async def load_access_token(self, token: str) -> None:
        """Returns None, so /revoke tries `load_refresh_token`. RevokeToken takes either kind."""

    async def revoke_token(self, token: sdk.RefreshToken) -> None:
        request = pb.RevokeTokenRequest(client=self._credentials, token=token.token)
        self.proved = (await self._client.call(self._client.oauth.RevokeToken, request)).changed

    def _resource(self) -> dict[str, Any]:
        """Returns the fields of an exchange that say which resource its grant must be for."""
        urls, named = self._urls, self._fields.get("resource")
        if urls.many and not named:  # some clients name it only at /authorize
            return {"resource": urls.issuer, "or_below": True}
        if not (resource := urls.resource_at(named or urls.resource)):
            raise sdk.TokenError("invalid_target", self._wrong_resource())
        return {"resource": resource.url}

    def _wrong_resource(self) -> str:
        if self._urls.many:
            return f"`resource` must be the URL of an MCP endpoint of {self._urls.issuer}"
        return f"this server issues tokens only for {self._urls.resource}"


class AuthorizingProvider(Provider):
    """The provider for /authorize, the only endpoint that reads a client's metadata document.

    If the document cannot be used, `bad_document` says why.
    """

    def __init__(
        self, client: AccountClient, urls: Urls, documents: Documents | None, request: Request
    ) -> None:
        super().__init__(client, urls, {})
        self.bad_document = ""
        self._documents, self._request = documents, request

    async def get_client(self, client_id: str) -> OAuthClientInformationFull | None:
        if "://" not in client_id:
            return await super().get_client(client_id)
        try:
            if self._documents is None:
                raise BadDocument("this server takes only clients that register")
            request = await read_document(client_id, partial(self._fetch, self._documents))
            self._document = request
            registered = await self._client.call(self._client.oauth.RegisterClient, request)
        except (BadDocument, InvalidRequest) as error:
            self.bad_document = f"The app's metadata document cannot be used: {error}"
        except (RolegateError, PageError) as error:
            self.failure = error
        else:
            return self._app(registered.client, authenticated=True)
        return None

    async def _fetch(self, documents: Documents, url: str) -> bytes:
        request, approved = pb.GetClientRequest(client=pb.ClientCredentials(id=url)), False
        try:
            found = await self._client.call(self._client.oauth.GetClient, request)
            approved = found.client.approved
        except RolegateError as error:
            if error.code is not StatusCode.NOT_FOUND:
                raise
        return await documents.fetch(url, self._request, approved=approved)


def _grant_types(client: pb.OAuthClient) -> list[str]:
    return ["authorization_code", "refresh_token"] if client.refreshes else ["authorization_code"]
