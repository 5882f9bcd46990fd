"""The page on which people manage their own API keys. A key never exceeds its owner's role."""

from dataclasses import dataclass
from typing import Any

from grpc import StatusCode
from starlette.responses import Response

from rolegate.client import Caller, RolegateError
from rolegate.client.interface import AdminClient
from rolegate.console._new_key import NewKeyForm
from rolegate.console._screen import Paging, permission_labels, render
from rolegate.pages.serving import Form, Visit, redirect
from rolegate.v1 import account_pb2 as pb

_MOST_KEYS = 1000  # the service's limit for one user, so one request lists them all
_NO_KEYS = "This server has no API keys, since that needs a database."


@dataclass(frozen=True, slots=True)
class KeysPage:
    _client: AdminClient
    _url: str

    async def show(self, visit: Visit) -> Response:
        query = visit.request.query_params
        if query.get("workspace"):
            return await self._new_key(visit, None)
        unused = bool(query.get("unused"))
        if (listed := await self._list(visit, _MOST_KEYS, unused)) is None:
            return render(visit, "refused.html", 404, why=_NO_KEYS)
        keys = listed.keys
        values: dict[str, Any] = {"labels": await permission_labels(self._client), "unused": unused}
        for action in ("revoke", "restore"):
            if action in query:
                for key in keys:
                    if key.id == query[action] and (action == "revoke" or key.hold.id):
                        return render(visit, f"{action}_own.html", key=key, **values)
                return redirect(self._url)
        paging = Paging(query)
        found = paging.of(keys, lambda key: f"{key.name} {key.workspace} {key.id}")
        # Ask without their sign-in groups, since keys do not get those.
        me = await self._client.who_am_i(Caller(visit.user))
        return render(visit, "account.html", keys=found, paging=paging, me=me, **values)

    async def submit(self, visit: Visit, form: Form) -> Response:
        if key_id := visit.request.query_params.get("revoke"):
            request = pb.RevokeApiKeyRequest(user=visit.user, id=key_id, actor=visit.user)
            await self._client.call(self._client.accounts.RevokeApiKey, request)
            return visit.redirect_with_notice(self._url, notice="Revoked. The key no longer works.")
        if key_id := visit.request.query_params.get("restore"):
            return await self._restore(visit, key_id)
        return await self._new_key(visit, form)

    async def _new_key(self, visit: Visit, sent: Form | None) -> Response:
        if (listed := await self._list(visit, 1)) is None:
            return render(visit, "refused.html", 404, why=_NO_KEYS)
        workspace = visit.request.query_params.get("workspace", "")
        form = NewKeyForm(self._client, self._url, visit, workspace, listed.max_age.ToTimedelta())
        return await (form.show() if sent is None else form.submit(sent))

    async def _list(
        self, visit: Visit, most: int, unused: bool = False
    ) -> pb.ListApiKeysResponse | None:
        """Returns None if the service has no database."""
        request = pb.ListApiKeysRequest(user=visit.user, unused=unused, page_size=most)
        try:
            return await self._client.call(self._client.accounts.ListApiKeys, request)
        except RolegateError as error:
            if error.code is not StatusCode.FAILED_PRECONDITION:
                raise
            return None

    async def _restore(self, visit: Visit, key_id: str) -> Response:
        request = pb.RestoreApiKeyRequest(user=visit.user, id=key_id, actor=visit.user)
        try:
            await self._client.call(self._client.accounts.RestoreApiKey, request)
        except RolegateError as error:
            if error.code is StatusCode.NOT_FOUND:
                return visit.redirect_with_notice(self._url, notice="That key has been revoked.")
            if error.code is not StatusCode.FAILED_PRECONDITION:
                raise
            why = "You have no role of your own there, so the key stays on hold."
            if error.reason == "SUSPENDED":
                why = "Your access there is suspended, so the key stays on hold."
            return render(visit, "refused.html", 409, why=why)
        return visit.redirect_with_notice(self._url, notice="Restored. The key is not on hold.")
