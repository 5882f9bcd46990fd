"""The client's side of MCP's authorization flow, for one server.

The SDK's `OAuthClientProvider` waits for the browser inside one request of one process, so it
cannot serve replicas. This uses its models and its rules for discovery.
"""

import logging
import re
import secrets
import time
from base64 import b64encode
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, TypeVar
from urllib.parse import quote, urljoin

import httpx2
from mcp.client.auth import PKCEParameters, utils
from mcp.shared.auth import (
    OAuthClientInformationFull,
    OAuthMetadata,
    OAuthToken,
    ProtectedResourceMetadata,
)
from mcp.shared.auth_utils import check_resource_allowed, resource_url_from_server_url
from pydantic import BaseModel, ConfigDict, ValidationError

from rolegate.gateway.accounts.network import Answer, Network, OAuthError
from rolegate.gateway.settings import Server
from rolegate.gateway.vault import Vault, WrongKey
from rolegate.pages.urls import with_query

logger = logging.getLogger("rolegate.gateway")

_Model = TypeVar("_Model", bound=BaseModel)

_GRANT_TYPES = ["authorization_code", "refresh_token"]
_AUTH_METHODS = "client_secret_basic", "client_secret_post", "none"
_UNKNOWN_CLIENT = "invalid_client", "unauthorized_client"
_ENDED = "invalid_grant", "bad_refresh_token"  # the second is GitHub's name for it
_REFRESH_MARGIN = 60  # seconds before a token expires
_LONGEST_LIFE = 10**9  # seconds
_FITS_A_HEADER = re.compile(r"[!-~]+").fullmatch


class _Stored(BaseModel):
    model_config = ConfigDict(frozen=True, hide_input_in_errors=True)

    def __repr_args__(self) -> list[Any]:
        return []  # the fields hold secrets


class Client(_Stored):
    id: str
    auth_method: str = "none"
    secret: str = ""  # empty if gateway.toml has it
    secret_end: int = 0  # in seconds since 1970, if it has an end


class Account(_Stored):
    """A person's tokens, with everything that they are bound to.

    A later change to the server's metadata or registration thus never sends them anywhere else.
    """

    id: str  # differs each time that they connect
    time: float  # when they connected
    server_url: str
    resource: str
    issuer: str
    token_endpoint: str
    revocation_endpoint: str
    client: Client
    access_token: str = ""
    refresh_token: str = ""
    refresh_time: float | None = None
    expire_time: float | None = None


class Attempt(_Stored):
    """What the callback needs to finish connecting an account."""

    account: Account  # with no tokens yet
    state: str
    code_verifier: str
    needs_iss: bool


class OAuthClient:
    """Each method raises OAuthError. `url` is the base of this server's pages at the gateway."""

    def __init__(self, name: str, server: Server, url: str, vault: Vault) -> None:
        self.name, self.server = name, server
        self._redirect_uri, self._document_url = f"{url}/callback", f"{url}/client.json"
        self._vault, self._network = vault, Network(server)

    def document(self) -> dict[str, Any]:
        """Returns the gateway's client metadata document for this server."""
        return self._description("none") | {"client_id": self._document_url}

    def serves(self, account: Account) -> bool:
        """Returns whether the account was connected at the server that gateway.toml names."""
        issuer = self.server.issuer or account.issuer
        return account.server_url == self.server.url and utils.issuers_match(issuer, account.issuer)

    async def begin(self, *, again: bool) -> tuple[str, Attempt]:
        """Returns where to send the person. `again` means that they did not come back last time."""
        resource, scope, metadata = await self._discover()
        client = await self._client(metadata, verify=again)
        account = Account(
            id=secrets.token_hex(8),
            time=time.time(),
            server_url=self.server.url,
            resource=resource,
            issuer=str(metadata.issuer),
            token_endpoint=str(metadata.token_endpoint),
            revocation_endpoint=str(metadata.revocation_endpoint or ""),
            client=client,
        )
        pkce, state = PKCEParameters.generate(), secrets.token_urlsafe(32)
        url = with_query(
            str(self._network.check(str(metadata.authorization_endpoint))),
            response_type="code",
            client_id=client.id,
            redirect_uri=self._redirect_uri,
            state=state,
            code_challenge=pkce.code_challenge,
            code_challenge_method="S256",
            resource=resource,
            scope=scope or None,
            # OpenID Connect ignores offline_access without this.
            prompt="consent" if "offline_access" in scope.split() else None,
        )
        needs_iss = bool(metadata.authorization_response_iss_parameter_supported)
        return url, Attempt(
            account=account, state=state, code_verifier=pkce.code_verifier, needs_iss=needs_iss
        )

    async def finish(self, attempt: Attempt, query: dict[str, str]) -> Account:
        """Exchanges the code in the callback's query, whose state the caller has checked."""
        account = attempt.account
        if query.get("iss", None if attempt.needs_iss else account.issuer) != account.issuer:
            raise OAuthError(f"the callback does not have {account.issuer} as its `iss`")
        if error := query.get("error"):
            raise OAuthError(f"it answered the person with {error}", error)
        return await self._get_tokens(
            account,
            grant_type="authorization_code",
            code=query.get("code", ""),
            code_verifier=attempt.code_verifier,
            redirect_uri=self._redirect_uri,
        )

    async def refresh(self, account: Account) -> Account | None:
        """Returns the account with new tokens, or None if the person must connect it again."""
        if not (token := account.refresh_token):
            return None
        try:
            return await self._get_tokens(account, grant_type="refresh_token", refresh_token=token)
        except OAuthError as error:
            # A wrong secret in gateway.toml can be corrected, and must not disconnect everyone.
            configured = account.client.id == self.server.client_id
            if error.code in _ENDED or (error.code in _UNKNOWN_CLIENT and not configured):
                return None
            raise

    async def revoke(self, account: Account) -> None:
        """Asks the authorization server to end the tokens. It only logs a failure."""
        if not (url := account.revocation_endpoint):
            return
        try:
            for hint in ("refresh_token", "access_token"):
                if token := getattr(account, hint):
                    answer = await self._post(
                        url, account.client, token=token, token_type_hint=hint
                    )
                    if hint == "refresh_token":  # many servers cannot revoke the other kind
                        _require_success(url, answer)
        except OAuthError as error:
            logger.warning("a token of %s could not be revoked: %s", self.name, error)

    async def _discover(self) -> tuple[str, str, OAuthMetadata]:
        """Returns the resource and the scope to ask for, and the authorization server."""
        url, server = self.server.url, self.server
        # 1. The server's refusal may say where its metadata is, and which scope it needs.
        headers = {name: value.get_secret_value() for name, value in server.headers.items()}
        headers["accept"] = "application/json, text/event-stream"
        ping = {"jsonrpc": "2.0", "id": 1, "method": "ping"}
        challenge = (await self._network.send("POST", url, headers, json=ping)).response

        # 2. Its metadata names the issuers. Without any, as before 2025-06-18, it is its own.
        hint = utils.extract_resource_metadata_from_www_auth(challenge)
        places = utils.build_protected_resource_metadata_discovery_urls(hint, url)
        found = await self._first(ProtectedResourceMetadata, places)
        resource = str(found.resource) if found else resource_url_from_server_url(url)
        if found and not check_resource_allowed(str(httpx2.URL(url)), resource):
            raise OAuthError(f"its metadata describes another server, {resource}")
        issuer = server.issuer or str(
            found.authorization_servers[0] if found else urljoin(url, "/")
        )

        # 3. The issuer's metadata names the endpoints.
        places = utils.build_oauth_authorization_server_metadata_discovery_urls(issuer, url)
        if (metadata := await self._first(OAuthMetadata, places)) is None:
            raise OAuthError(f"{issuer} has no OAuth metadata, so it may not use OAuth")
        if not utils.issuers_match(str(metadata.issuer), issuer):
            raise OAuthError(f"the metadata of {issuer} is that of {metadata.issuer}")
        if "S256" not in (metadata.code_challenge_methods_supported or ()):
            raise OAuthError(f"{issuer} does not support PKCE with S256")
        self._network.check(str(metadata.token_endpoint))

        # The issuer's own list of scopes is not used, since it may cover other servers too.
        needed = utils.extract_scope_from_www_auth(challenge)
        scopes = needed.split() if needed else (found and found.scopes_supported) or []
        if scopes and "offline_access" in (metadata.scopes_supported or ()):
            scopes = [*dict.fromkeys([*scopes, "offline_access"])]
        return resource, " ".join(scopes if server.scopes is None else server.scopes), metadata

    async def _first(self, model: type[_Model], urls: Iterable[str]) -> _Model | None:
        for url in urls:
            answer = await self._network.send("GET", url)
            if answer.response.is_server_error:
                _require_success(url, answer)
            with suppress(ValidationError):
                return model.model_validate(answer.fields)
        return None

    async def _client(self, metadata: OAuthMetadata, *, verify: bool) -> Client:
        """Returns the gateway's identity at the issuer.

        Registering comes before a metadata document, since the issuer may be unable to reach a
        company's gateway to read that.
        """
        supported = metadata.token_endpoint_auth_methods_supported or _AUTH_METHODS
        method = next((one for one in _AUTH_METHODS if one in supported), "none")
        if id := self.server.client_id:
            return Client(id=id, auth_method=method if self.server.client_secret else "none")
        fix = f"register {self._redirect_uri} there as a redirect URI, and set `client_id`"
        problem = "it registers no clients"
        if metadata.registration_endpoint:
            try:
                return await self._registered(metadata, method, verify)
            except OAuthError as error:
                problem = str(error)
        if metadata.client_id_metadata_document_supported and self._document_url[:6] == "https:":
            return Client(id=self._document_url)
        raise OAuthError(f"{problem}; {fix}")

    async def _registered(self, metadata: OAuthMetadata, method: str, verify: bool) -> Client:
        """Returns the registration that all replicas share, and makes it if need be."""
        name, url = f"client {self.name}", str(metadata.registration_endpoint)
        made_for = [str(metadata.issuer), self._redirect_uri, self.server.scopes]
        try:
            item = await self._vault.get("", "", name)
            version = item.version if item else 0
        except WrongKey as error:
            logger.error("the registration at %s is replaced, since %s", self.name, error)
            item, version = None, None
        if item and item.value["for"] == made_for:
            client = Client.model_validate(item.value["client"])
            expired = 0 < client.secret_end < time.time()
            if not (expired or (verify and await self._is_forgotten(metadata, client))):
                return client
        answer = await self._network.send("POST", url, json=self._description(method))
        made = _parse(OAuthClientInformationFull, url, answer)
        client = Client(
            id=made.client_id,
            auth_method=(made.token_endpoint_auth_method or method)
            if made.client_secret
            else "none",
            secret=made.client_secret or "",
            secret_end=made.client_secret_expires_at or 0,
        )
        # If another replica was quicker, its client stays, and this one serves only this account.
        value = {"for": made_for, "client": client.model_dump()}
        await self._vault.put("", "", name, value, version=version)
        return client

    async def _is_forgotten(self, metadata: OAuthMetadata, client: Client) -> bool:
        """Asks the token endpoint, since an issuer never redirects back to an unknown client."""
        form = {"grant_type": "refresh_token", "refresh_token": "none"}
        answer = await self._post(str(metadata.token_endpoint), client, **form)
        return answer.fields.get("error") in _UNKNOWN_CLIENT

    def _description(self, auth_method: str) -> dict[str, Any]:
        url = httpx2.URL(self._redirect_uri)
        return {
            "client_name": f"rolegate at {url.netloc.decode()}",
            "application_type": "web" if url.scheme == "https" else "native",
            "redirect_uris": [self._redirect_uri],
            "grant_types": _GRANT_TYPES,
            "response_types": ["code"],
            "token_endpoint_auth_method": auth_method,
        } | ({"scope": " ".join(self.server.scopes)} if self.server.scopes else {})

    async def _get_tokens(self, account: Account, **form: str) -> Account:
        url, start = account.token_endpoint, time.time()
        answer = await self._post(url, account.client, resource=account.resource, **form)
        tokens = _parse(OAuthToken, url, answer)
        if not _FITS_A_HEADER(tokens.access_token):
            raise OAuthError(f"{url} gave a token that no header can hold")
        life = min(max(tokens.expires_in or 0, 0), _LONGEST_LIFE)
        new = {
            "access_token": tokens.access_token,
            "refresh_token": tokens.refresh_token or account.refresh_token,
            "expire_time": start + life if life else None,
        }
        margin = min(_REFRESH_MARGIN, life / 2) if new["refresh_token"] else 0
        new["refresh_time"] = start + life - margin if life else None
        return account.model_copy(update=new)

    async def _post(self, url: str, client: Client, **form: str) -> Answer:
        secret, headers = client.secret, {}
        if client.id == self.server.client_id and self.server.client_secret:
            secret = self.server.client_secret.get_secret_value()
        if client.auth_method == "client_secret_basic":
            pair = f"{quote(client.id, safe='')}:{quote(secret, safe='')}"
            headers["authorization"] = f"Basic {b64encode(pair.encode()).decode()}"
        elif secret:
            form["client_secret"] = secret
        return await self._network.send("POST", url, headers, data=form | {"client_id": client.id})


def _require_success(url: str, answer: Answer) -> None:
    """Some servers send an error with HTTP 200. Its description may quote a secret."""
    status, code = answer.response, answer.fields.get("error")
    if code or not status.is_success:
        code = code if isinstance(code, str) and not status.is_server_error else ""
        raise OAuthError(f"{url} answered HTTP {status.status_code} {code[:40]}".strip(), code)


def _parse(model: type[_Model], url: str, answer: Answer) -> _Model:
    _require_success(url, answer)
    try:
        return model.model_validate(answer.fields)
    except ValidationError as error:  # its message would quote the tokens
        field = error.errors()[0]["loc"][0]
        raise OAuthError(f"the answer of {url} has no valid {field}") from None
