"""OAuthService: the stored state of an OAuth authorization server. A front end serves its pages."""

import re
from datetime import UTC, datetime
from urllib.parse import urlsplit

from google.protobuf.duration_pb2 import Duration

from rolegate.app.accounts import read_resource, read_restrictions, read_workspaces
from rolegate.app.context import CallContext
from rolegate.app.messages import scopes_message
from rolegate.common.sockets import is_loopback
from rolegate.model import limits, names
from rolegate.model.catalog import by_new_names
from rolegate.model.errors import Malformed, NotFound, Reason
from rolegate.model.names import quoted
from rolegate.store.oauth import oauth_clients
from rolegate.store.oauth.oauth_clients import AuthorizationClaim, ClientClaim
from rolegate.store.oauth.oauth_grants import CodeExchange, Consent, RefreshExchange, Replay
from rolegate.store.oauth.store import OAuthStore
from rolegate.store.source import Logger, RuleSource
from rolegate.store.sql.history import Author
from rolegate.v1 import oauth_pb2 as pb

_LONGEST_NAME, _LONGEST_STATE, _LONGEST_SCOPE = 100, 2000, 8000
_CHALLENGE = re.compile(r"[A-Za-z0-9_-]{43}")
_VERIFIER = re.compile(r"[A-Za-z0-9._~-]{43,128}")
_AUTH_METHODS = {
    pb.CLIENT_AUTH_METHOD_NONE: oauth_clients.PUBLIC,
    pb.CLIENT_AUTH_METHOD_CLIENT_SECRET_POST: "client_secret_post",
    pb.CLIENT_AUTH_METHOD_CLIENT_SECRET_BASIC: "client_secret_basic",
}
_AUTH_METHOD_NUMBERS = {name: number for number, name in _AUTH_METHODS.items()}

_MOST_URIS = 10
_BAD_URI: Reason = "INVALID_REDIRECT_URI"
# Backslashes, spaces and fragments are refused, since a browser might parse them differently.
_URI = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*:[A-Za-z0-9._~:/?@!$&'()*+,;=%\[\]|^{}-]+")
_HOST = re.compile(r"(?P<host>[A-Za-z0-9._-]+|\[[0-9A-Fa-f:.]+\])(:[0-9]{1,5})?")
# Schemes that a browser acts on itself, or sends over the network in the clear.
_NOT_AN_APP = re.compile(
    "about|blob|chrome.*|data|file|filesystem|ftp|intent|jar|javascript|mailto|vbscript|"
    "view-source|wss?"
)


class OAuthService:
    def __init__(self, store: OAuthStore, rules: RuleSource, log: Logger) -> None:
        self._store = store
        self._rules = rules
        self._log = log

    async def RegisterClient(
        self, request: pb.RegisterClientRequest, _: CallContext
    ) -> pb.RegisterClientResponse:
        secret, client = await self._store.register(_read_registration(request))
        return pb.RegisterClientResponse(client=_client_message(client), secret=secret)

    async def GetClient(self, request: pb.GetClientRequest, _: CallContext) -> pb.GetClientResponse:
        claim = _read_client(request.client)
        client = await self._store.client(claim.id)
        return pb.GetClientResponse(
            client=_client_message(client), authenticated=claim.proves(client)
        )

    async def StartAuthorization(
        self, request: pb.StartAuthorizationRequest, _: CallContext
    ) -> pb.StartAuthorizationResponse:
        client_id = names.name(request.client_id, "client_id")
        if not _CHALLENGE.fullmatch(request.code_challenge):
            raise Malformed("code_challenge must be a SHA-256 digest in unpadded base64url")
        if len(request.state) > _LONGEST_STATE or not request.state.isprintable():
            raise Malformed(f"state is at most {_LONGEST_STATE:,} printable characters")
        scopes = await self._permissions_in(request.scope)
        uri = _read_redirect_uri(request.redirect_uri)
        asked = oauth_clients.AuthorizationRequest(
            redirect_uri=uri,
            redirect_uri_omitted=request.redirect_uri_omitted,
            code_challenge=request.code_challenge,
            resource=_read_resource(request.resource),
            state=request.state if request.HasField("state") else None,
            scopes=None if scopes is None else sorted(scopes),
        )
        document = _read_registration(request.document) if request.HasField("document") else None
        if document and document.document_url != client_id:
            raise Malformed("the document's document_url must be the client_id")
        client = await self._store.client(client_id, document)
        if not client.redirects_to(uri):
            message = f"redirect URI {quoted(uri)} is not one that this client registered"
            raise Malformed(message, _BAD_URI)
        secret = await self._store.start_authorization(client, asked, document)
        return pb.StartAuthorizationResponse(id=secret)

    async def GetAuthorization(
        self, request: pb.GetAuthorizationRequest, _: CallContext
    ) -> pb.GetAuthorizationResponse:
        claim = AuthorizationClaim(request.id, request.repeat_key)
        asked, client = await self._store.authorization(claim)
        authorization = pb.Authorization(
            client=_client_message(client),
            redirect_uri=asked.redirect_uri,
            state=asked.state,
            resource=asked.resource,
            scopes=scopes_message(asked.scopes),
        )
        return pb.GetAuthorizationResponse(authorization=authorization)

    async def ApproveAuthorization(
        self, request: pb.ApproveAuthorizationRequest, context: CallContext
    ) -> pb.ApproveAuthorizationResponse:
        user, workspaces = names.user(request.user), read_workspaces(request.workspaces)
        scopes = read_restrictions(request).scopes
        if scopes is None and not request.whole_role:
            raise Malformed("set scopes, or set whole_role to true")
        claim = AuthorizationClaim(request.id, request.repeat_key)
        consent = Consent(claim, user, workspaces, scopes, request.keep_other_resources)
        code = await self._store.approve(consent, context.author(request))
        return pb.ApproveAuthorizationResponse(code=code)

    async def DenyAuthorization(
        self, request: pb.DenyAuthorizationRequest, _: CallContext
    ) -> pb.DenyAuthorizationResponse:
        await self._store.deny(AuthorizationClaim(request.id, request.repeat_key))
        return pb.DenyAuthorizationResponse()

    async def GetCode(self, request: pb.GetCodeRequest, _: CallContext) -> pb.GetCodeResponse:
        client_id = names.name(request.client_id, "client_id")
        binding = await self._store.code_binding(client_id, request.code)
        return pb.GetCodeResponse(**binding._asdict())

    async def ExchangeCode(
        self, request: pb.ExchangeCodeRequest, context: CallContext
    ) -> pb.ExchangeCodeResponse:
        if not _VERIFIER.fullmatch(request.code_verifier):
            raise Malformed("code_verifier is 43 to 128 letters, digits and marks from -._~")
        exchange = CodeExchange(
            client=_read_client(request.client),
            code=request.code,
            verifier=request.code_verifier,
            redirect_uri=request.redirect_uri,
            resource=_read_resource(request.resource),
            or_below=request.or_below,
        )
        tokens = await self._exchange("ExchangeCode", exchange, context)
        return pb.ExchangeCodeResponse(tokens=tokens)

    async def ExchangeRefreshToken(
        self, request: pb.ExchangeRefreshTokenRequest, context: CallContext
    ) -> pb.ExchangeRefreshTokenResponse:
        exchange = RefreshExchange(
            client=_read_client(request.client),
            token=request.refresh_token,
            resource=_read_resource(request.resource),
            or_below=request.or_below,
            scopes=await self._permissions_in(request.scope),
        )
        tokens = await self._exchange("ExchangeRefreshToken", exchange, context)
        return pb.ExchangeRefreshTokenResponse(tokens=tokens)

    async def RevokeToken(
        self, request: pb.RevokeTokenRequest, context: CallContext
    ) -> pb.RevokeTokenResponse:
        client = _read_client(request.client)
        author = Author("RevokeToken", context.sender, client.id)
        changed = await self._store.revoke_token(client, request.token, author)
        return pb.RevokeTokenResponse(changed=changed)

    async def _exchange(
        self, rpc: str, exchange: CodeExchange | RefreshExchange, context: CallContext
    ) -> pb.OAuthTokens:
        outcome = await self._store.exchange(
            exchange, Author(rpc, context.sender, exchange.client.id)
        )
        if isinstance(outcome, Replay):
            self._log.warning(
                "grant ended by a replay", method=rpc, user=outcome.user, app=outcome.app
            )
            raise NotFound("this was spent already, so every token that came from it is revoked")
        assert outcome.restrictions.expire_time is not None
        seconds = round((outcome.restrictions.expire_time - datetime.now(UTC)).total_seconds())
        return pb.OAuthTokens(
            access_token=outcome.access_token,
            lifetime=Duration(seconds=max(seconds, 0)),
            refresh_token=outcome.refresh_token,
            scopes=scopes_message(outcome.restrictions.scopes),
        )

    async def _permissions_in(self, scope: str) -> frozenset[str] | None:
        """Returns the catalog's permissions that an OAuth `scope` names, or None if it names none.

        A client that sends only `offline_access`, say, does not mean to ask for no permissions.
        """
        if len(scope) > _LONGEST_SCOPE:
            raise Malformed(f"scope is over the limit of {_LONGEST_SCOPE:,} characters")
        if not scope.strip():
            return None
        catalog = (await self._rules.refreshed()).catalog
        asked = by_new_names(scope.split(), catalog.renamed)
        return asked.intersection(catalog.permissions) or None


def _read_registration(request: pb.RegisterClientRequest) -> oauth_clients.Registration:
    name = names.display_name(request.name).strip()
    if len(name) > _LONGEST_NAME:
        raise Malformed(f"name is over the limit of {_LONGEST_NAME} characters")
    if not 1 <= len(request.redirect_uris) <= _MOST_URIS:
        raise Malformed(f"a client has 1 to {_MOST_URIS} redirect URIs", _BAD_URI)
    uris = list(dict.fromkeys(map(_read_redirect_uri, request.redirect_uris)))
    if (method := _AUTH_METHODS.get(request.auth_method)) is None:
        raise Malformed("auth_method is required")
    if url := request.document_url:
        if not names.name(url, "document_url").startswith("https://"):
            raise Malformed("document_url must be an https URL")
        if method != oauth_clients.PUBLIC:
            raise Malformed("a client with a metadata document has no secret")
    return oauth_clients.Registration(name, uris, method, request.refreshes, url)


def _read_client(client: pb.ClientCredentials) -> ClientClaim:
    return ClientClaim(names.name(client.id, "the client's id"), client.secret)


def _read_resource(resource: str) -> str:
    # A token with no resource would be valid at every server.
    if not resource:
        raise Malformed("resource is empty")
    return read_resource(resource)


def _client_message(client: oauth_clients.Client) -> pb.OAuthClient:
    return pb.OAuthClient(
        id=client.id,
        name=client.name,
        redirect_uris=client.redirect_uris,
        auth_method=_AUTH_METHOD_NUMBERS[client.auth_method],
        refreshes=client.refreshes,
        approved=client.approved,
    )


def _read_redirect_uri(uri: str) -> str:
    if problem := _uri_problem(uri):
        raise Malformed(f"redirect URI {quoted(uri)} {problem}", _BAD_URI)
    return uri


def _uri_problem(uri: str) -> str | None:
    if len(uri) > limits.URI:
        return f"is over the limit of {limits.URI:,} characters"
    try:
        parts = urlsplit(uri)
        _ = parts.port
    except ValueError:
        return "is not a URI"
    if not _URI.fullmatch(uri) or "@" in parts.netloc:
        return "must be an absolute URI in ASCII, with no fragment or user name"
    if parts.scheme not in ("http", "https"):
        return "has a scheme that is no app's own" if _NOT_AN_APP.fullmatch(parts.scheme) else None
    authority = _HOST.fullmatch(parts.netloc)
    if authority is None:
        return "has no valid host"
    if parts.scheme == "http" and not is_loopback(authority["host"], strict=True):
        return "must be https, unless it is on loopback"
    return None
