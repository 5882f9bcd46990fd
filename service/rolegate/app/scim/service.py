"""Routes a SCIM request, and answers it."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from scim2_models import ScimFilter, SearchRequest

from rolegate.app.scim import filters, models, requests
from rolegate.app.scim.endpoint import Request, Response, ScimError
from rolegate.model.cancellation import cancellable
from rolegate.model.errors import Conflict, NotFound
from rolegate.store.concurrency import Threads
from rolegate.store.credentials.store import CredentialStore
from rolegate.store.scim import tables
from rolegate.store.scim.changes import DeleteUser, ScimChange
from rolegate.store.scim.groups import DeleteGroup
from rolegate.store.scim.tables import Kind, Resource, StoredToken
from rolegate.store.sql.database import Database
from rolegate.store.sql.history import Author

_T = TypeVar("_T")

MOST_CANDIDATES = 1000  # resources that one filter may have to judge

_KINDS: dict[str, Kind] = {"users": "User", "groups": "Group"}
_DISCOVERY = {name.lower(): name for name in ("ServiceProviderConfig", "ResourceTypes", "Schemas")}
_VERBS = {"POST": "Create", "PUT": "Replace", "PATCH": "Patch", "DELETE": "Delete"}

_Parameters = tuple[SearchRequest[Any], bool]  # and whether the answer shows the members of groups


@requests.reading()
def _read_parameters(kinds: Sequence[Kind], query: str, body: bytes | None) -> _Parameters:
    wanted = requests.search(kinds, query, body)
    return wanted, "Group" in kinds and bool(models.member_attributes(wanted))


_NO_PARAMETERS = {kind: _read_parameters([kind], "", None) for kind in _KINDS.values()}


@dataclass(frozen=True)
class Exchange:
    """One request. All work with the library runs in `thread`, so that checks do not wait.

    `sender` may have been revoked, so every transaction looks it up again.
    """

    request: Request
    sender: StoredToken
    database: Database
    store: CredentialStore
    thread: Threads

    async def answer(self) -> Response:
        endpoint, _, id = self.request.path.strip("/").partition("/")
        endpoint, method = endpoint.lower(), self.request.method
        if endpoint in _DISCOVERY:
            self._allow("GET")
            await self._read(lambda _: None)
            return await self._in_thread(lambda: self._discover(_DISCOVERY[endpoint], id))
        if endpoint in ("bulk", "me"):
            raise ScimError(501, "", "/Bulk and /Me are not supported")
        kind = _KINDS.get(endpoint)
        if (id if kind else endpoint + id) == ".search":
            self._allow("POST")
            body = await self._body(requests.BODY_BYTES)
            return await self._search([kind] if kind else [*_KINDS.values()], body)
        if kind is None:
            raise NotFound("the endpoints are /Users, /Groups, and those of discovery")

        self._allow(*(("GET", "PUT", "PATCH", "DELETE") if id else ("GET", "POST")))
        if method == "DELETE":
            return await self._delete(kind, id)
        if method != "GET":
            return await self._save(kind, id)
        if not id:
            return await self._search([kind], None)
        wanted, members = await self._parameters([kind])
        return await self._show(await self._get(kind, id, members=members), wanted)

    async def _delete(self, kind: Kind, id: str) -> Response:
        change = (DeleteUser if kind == "User" else DeleteGroup)(self.sender, id)
        while True:
            with suppress(Conflict):
                await self._commit(change, kind)
                return Response(204)

    async def _save(self, kind: Kind, id: str) -> Response:
        patch = self.request.method == "PATCH"
        wanted, members = await self._parameters([kind])
        is_silent = patch and kind == "Group" and not wanted.attributes
        members = members and not is_silent
        body = await self._body(
            requests.BODY_BYTES if kind == "User" else requests.GROUP_BODY_BYTES
        )

        def read(old: Resource | None) -> ScimChange[Resource]:
            if kind == "User":
                return requests.user_change(self.sender, old, body, patch=patch)
            return requests.group_change(self.sender, old, body, patch=patch)

        # The change is worked out before the lock is taken, and again if another came in between.
        while True:
            old = await self._get(kind, id) if id else None
            change = await self._in_thread(partial(read, old))
            with suppress(Conflict):
                saved = await self._commit(change, kind)
                with suppress(NotFound):  # another request has deleted it already
                    saved = await self._get(kind, saved.id, members=True) if members else saved
                return Response(204) if is_silent else await self._show(saved, wanted)

    async def _search(self, kinds: Sequence[Kind], body: bytes | None) -> Response:
        wanted, members = await self._parameters(kinds, body)
        token, base_url, start = self.sender.token, self.request.base_url, wanted.start_index or 1
        count = models.PAGE_SIZE if wanted.count is None else wanted.count
        count = min(count, models.MOST_PAGE_SIZE)
        if wanted.filter is None:
            total, ids = await self._read(lambda c: tables.page(c, token, kinds, start - 1, count))
        else:
            matches = await self._matches(kinds, wanted.filter)
            total, ids = len(matches), matches[start - 1 : start - 1 + count]
        if not ids:
            return Response.of(200, models.list_of([], total, start))
        found = await self._read(lambda c: tables.load(c, token, ids, members=members))

        def respond() -> Response:
            documents = [models.document_of(one, base_url, wanted) for one in cancellable(found)]
            return Response.of(200, models.list_of(documents, total, start))

        return await self._in_thread(respond)

    async def _matches(self, kinds: Sequence[Kind], wanted: ScimFilter[Any]) -> list[str]:
        """Returns the ids of all the resources that match a filter."""
        token, limit = self.sender.token, MOST_CANDIDATES + 1

        def candidates(connection: Any) -> list[Resource]:
            members = {*filters.members_named(wanted.ast)}
            if terms := filters.required_terms(wanted.ast):
                each = (tables.matching(connection, token, kind, terms, limit) for kind in kinds)
                ids = [*set().union(*each)]
            else:
                _, ids = tables.page(connection, token, kinds, 0, limit)
            if len(ids) > MOST_CANDIDATES:
                raise ScimError(
                    400,
                    "tooMany",
                    f"this filter would have to look at over {MOST_CANDIDATES:,} resources; narrow "
                    "it with eq on id, userName, externalId, displayName or emails.value",
                )
            found = tables.load(connection, token, ids, members=members or False)
            return [one for one in found if one.kind in kinds]

        if not (found := await self._read(candidates)):
            return []
        base_url = self.request.base_url
        return await self._in_thread(
            lambda: [
                one.id for one in cancellable(found) if wanted.match(models.model_of(one, base_url))
            ]
        )

    def _discover(self, endpoint: str, id: str) -> Response:
        documents = models.discovery(endpoint, self.request.base_url)
        if not id and endpoint != "ServiceProviderConfig":
            return Response.of(200, models.list_of(documents, len(documents)))
        for document in documents:
            if document.get("id", "").lower() == id.lower():
                return Response.of(200, document)
        raise NotFound(f"/{endpoint} has nothing with that id")

    async def _parameters(self, kinds: Sequence[Kind], body: bytes | None = None) -> _Parameters:
        if body is None and "=" not in self.request.query:
            return _NO_PARAMETERS[kinds[0]]
        return await self.thread.run(partial(_read_parameters, kinds, self.request.query, body))

    async def _read(self, work: Callable[[Any], _T]) -> _T:
        def run(connection: Any) -> _T:
            tables.authenticate(connection, self.request.workspace, self.sender.token_hash)
            return work(connection)

        return await self.database.read(run)

    async def _get(self, kind: Kind, id: str, *, members: bool = False) -> Resource:
        token = self.sender.token
        return await self._read(lambda c: tables.get(c, token, kind, id, members=members))

    async def _commit(self, change: ScimChange[_T], kind: Kind) -> _T:
        action = f"Scim{_VERBS[self.request.method]}{kind}"
        return await change.commit(self.store, Author(action, "scim", self.sender.token.id))

    async def _show(self, resource: Resource, wanted: SearchRequest[Any]) -> Response:
        base_url, status = self.request.base_url, 201 if self.request.method == "POST" else 200
        location = models.location(base_url, resource.kind, resource.id)
        return await self._in_thread(
            lambda: Response.of(
                status, models.document_of(resource, base_url, wanted), location=location
            )
        )

    async def _body(self, most_bytes: int) -> bytes:
        if (body := await self.request.read_body(most_bytes)) is None:
            raise ScimError(413, "", f"the request is over the limit of {most_bytes:,} bytes")
        return body

    async def _in_thread(self, work: Callable[[], _T]) -> _T:
        return await self.thread.run(requests.reading()(work))

    def _allow(self, *methods: str) -> None:
        if self.request.method not in methods:
            allowed = ", ".join(methods)
            raise ScimError(405, "", f"this endpoint takes {allowed}", allow=allowed)
