"""Admits a SCIM request, and turns whatever goes wrong into a SCIM error."""

import json
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from datetime import timedelta
from functools import partial
from importlib import import_module
from typing import NamedTuple

from rolegate.app.context import WaitLimit
from rolegate.common.text import printable
from rolegate.model.errors import Error, Exhausted, Malformed, Outage, Unauthenticated
from rolegate.store.concurrency import Threads
from rolegate.store.credentials.secret import SECRET, digest
from rolegate.store.credentials.store import CredentialStore
from rolegate.store.fairness import Fairness, Party
from rolegate.store.scim import tables, tokens
from rolegate.store.scim.tables import Json, StoredToken
from rolegate.store.sql.database import Database
from rolegate.store.sql.schema import now

_MOST_AT_ONCE = 64  # requests of one workspace, so that it cannot fill the memory with bodies
_USE_PRECISION = timedelta(minutes=1)
_STATUSES = {
    "INVALID_ARGUMENT": (400, "invalidValue"),
    "FAILED_PRECONDITION": (400, "invalidValue"),
    "UNAUTHENTICATED": (401, ""),
    "PERMISSION_DENIED": (403, ""),
    "NOT_FOUND": (404, ""),
    "ALREADY_EXISTS": (409, "uniqueness"),
    "RESOURCE_EXHAUSTED": (429, ""),
    "UNAVAILABLE": (503, ""),
}
_ERROR_HEADERS = {
    401: {"www-authenticate": 'Bearer realm="rolegate"'},
    429: {"retry-after": "1"},
    503: {"retry-after": "5"},
}


class Request(NamedTuple):
    workspace: str
    base_url: str  # under which "/Users" is, as the client would write it
    method: str
    path: str  # what follows the base URL, with its escapes decoded
    query: str
    authorization: str
    read_body: Callable[[int], Awaitable[bytes | None]]  # gives None if it has more bytes than that


class Response(NamedTuple):
    status: int
    body: bytes = b""
    headers: Mapping[str, str] = {}

    @classmethod
    def of(cls, status: int, document: Json, **headers: str) -> "Response":
        body = json.dumps(document, separators=(",", ":")).encode()
        return cls(status, body, {"content-type": "application/scim+json", **headers})


class ScimError(Malformed):
    """An invalid request for which SCIM has a specific status, `scimType` or header."""

    def __init__(self, status: int, scim_type: str, detail: str, **headers: str) -> None:
        super().__init__(detail)
        self.status, self.scim_type, self.headers = status, scim_type, headers


def error_response(error: Error) -> Response:
    status, scim_type = _STATUSES.get(error.code, (500, ""))
    headers = _ERROR_HEADERS.get(status, {})
    if isinstance(error, ScimError):
        status, scim_type, headers = error.status, error.scim_type, error.headers
    document = {
        "schemas": ["urn:ietf:params:scim:api:messages:2.0:Error"],
        "status": str(status),
        **({"scimType": scim_type} if scim_type else {}),
        "detail": printable(str(error), 500),
    }
    return Response.of(status, document, **headers)


class ScimEndpoint:
    def __init__(
        self, database: Database | None, store: CredentialStore | None, fairness: Fairness
    ) -> None:
        self._fairness = fairness
        self._database = database
        self._store = store
        self._thread = Threads(2, "scim")
        self._waiting = WaitLimit()
        self._running: Counter[str] = Counter()  # by workspace
        self._imported = False
        # Tokens that worked within the last minute, by workspace and hash. See `Exchange`.
        self._senders: dict[tuple[str, str], StoredToken] = {}

    async def handle(self, request: Request) -> Response:
        """Answers a request. A transport gives any Error that this raises to `error_response`."""
        if self._database is None or self._store is None:
            raise ScimError(501, "", "SCIM needs a database, and this service has none")
        key = request.workspace, _token_hash(request)
        # All unknown tokens share one turn, so that they use up no workspace's share.
        party = Party(("scim",), paced=False)
        if key in self._senders:
            party = Party(("scim", request.workspace), request.workspace)
        async with (
            self._waiting.slot(None, party.person) as deadline,
            self._fairness.ticket(party, deadline),
        ):
            if (sender := self._senders.get(key)) is None or not _use_is_noted(sender):
                sender = await self._authenticate(self._database, *key)
            if not self._imported:  # it takes long enough to stall the checks
                await self._thread.run(partial(import_module, "rolegate.app.scim.service"))
                self._imported = True
            from rolegate.app.scim.service import Exchange

            if self._running[request.workspace] >= _MOST_AT_ONCE:
                raise Exhausted(f"a workspace may send {_MOST_AT_ONCE} requests at a time")
            self._running[request.workspace] += 1
            try:
                exchange = Exchange(request, sender, self._database, self._store, self._thread)
                return await exchange.answer()
            except Error as error:
                if not isinstance(error, Outage):  # a revoked token gets 401, whatever it asks
                    await self._authenticate(self._database, *key)
                raise
            finally:
                self._running -= {request.workspace: 1}

    async def _authenticate(self, database: Database, workspace: str, hashed: str) -> StoredToken:
        try:
            sender = await database.read(lambda c: tables.authenticate(c, workspace, hashed))
        except Error:
            self._senders.pop((workspace, hashed), None)
            raise
        if not _use_is_noted(sender):
            with suppress(Outage):
                await database.write(partial(tokens.note_use, token_hash=hashed))
        self._senders[workspace, hashed] = sender
        return sender


def _use_is_noted(sender: StoredToken) -> bool:
    return sender.use_time is not None and now() - sender.use_time <= _USE_PRECISION


def _token_hash(request: Request) -> str:
    scheme, _, secret = request.authorization.partition(" ")
    if scheme.lower() != "bearer" or not SECRET.fullmatch(secret := secret.strip()):
        raise Unauthenticated('send "Authorization: Bearer TOKEN", from `rolegate scim token`')
    return digest(secret)
