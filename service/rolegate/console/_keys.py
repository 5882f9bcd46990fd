"""The page on which people manage their own API keys. A key never exceeds its owner's role."""

import secrets
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

from grpc import StatusCode
from starlette.responses import Response

from rolegate.client import Caller, RolegateError
from rolegate.client.interface import AdminClient
from rolegate.common import durations
from rolegate.console import _shown_secrets, _words
from rolegate.console._credentials import CredentialsPage as CredentialsPage
from rolegate.console._forms import FormError, read_end, required, text
from rolegate.console._screen import Paging, permission_labels, render
from rolegate.mcp.oauth._offers import BadChoice, Choice, Offer, roles_in
from rolegate.pages.serving import Form, Visit, redirect
from rolegate.v1 import account_pb2 as pb
from rolegate.v1 import common_pb2

_MOST_KEYS = 1000  # the service's limit for one user, so one request lists them all
_USUAL_LIFE = timedelta(days=90)  # what the form suggests if the catalog sets no limit
_NO_KEYS = "This server has no API keys, since that needs a database."
_FORM_ERRORS = (StatusCode.INVALID_ARGUMENT, StatusCode.FAILED_PRECONDITION, StatusCode.NOT_FOUND)


@dataclass(frozen=True, slots=True)
class KeysPage:
    _client: AdminClient
    _url: str

    async def show(self, visit: Visit) -> Response:
        query = visit.request.query_params
        if query.get("workspace"):
            return await self._new_key_form(visit, None)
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
        try:
            return await self._create(visit, form)
        except FormError as error:
            return await self._new_key_form(visit, form, str(error))
        except RolegateError as error:
            if error.code not in _FORM_ERRORS and error.reason != "TOO_MANY_KEYS":
                raise
            again = error.reason == "REQUEST_ID_REUSED" or error.code is StatusCode.NOT_FOUND
            reused = "This form has made a key before. Send it again to make another."
            why = reused if again else _words.sentence(str(error))
            return await self._new_key_form(visit, form, why)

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

    async def _create(self, visit: Visit, form: Form) -> Response:
        workspace = visit.request.query_params.get("workspace", "")
        name = required(form, "name", "Give the key a name, so that you know it later.")
        choice = Choice([workspace], form.get("access", ""), form.getlist("permission"))
        offer = Offer(await roles_in(self._client, visit.user, [workspace]), None)
        try:
            scopes = offer.scopes(choice)
        except BadChoice:
            raise FormError("Choose at least one permission, among those that you hold.") from None
        request = pb.CreateApiKeyRequest(
            user=visit.user,
            workspace=workspace,
            name=name,
            scopes=None if scopes is None else common_pb2.Scopes(permissions=scopes),
            request_id=form.get("request_id", ""),
            actor=visit.user,
        )
        if typed := text(form, "addresses"):
            if not (addresses := typed.replace(",", " ").replace(";", " ").split()):
                raise FormError("Type an address, or leave the field empty for all of yours.")
            request.address_allowlist.addresses.extend(addresses)
        if end := read_end(form):
            request.expire_time.FromDatetime(end)
        made = await self._client.call(self._client.accounts.CreateApiKey, request)
        secret = made.token
        if not secret and _shown_secrets.was_lost(visit, made.key):
            rotate = pb.RotateApiKeyRequest(user=visit.user, id=made.key.id, actor=visit.user)
            secret = (await self._client.call(self._client.accounts.RotateApiKey, rotate)).token
        if not secret:
            notice = "That key was made already, and its secret cannot be shown again."
            return visit.redirect_with_notice(self._url, notice=notice)
        labels = await permission_labels(self._client)
        response = render(visit, "secret.html", key=made.key, secret=secret, labels=labels)
        _shown_secrets.remember(visit, response, made.key)
        return response

    async def _new_key_form(self, visit: Visit, typed: Form | None, error: str = "") -> Response:
        workspace = visit.request.query_params.get("workspace", "")
        me = (await roles_in(self._client, visit.user, [workspace]))[workspace]
        if not me.roles:
            why = f"You have no role of your own in that {me.workspace_noun}, as a key needs."
            return render(visit, "refused.html", 403, why=why)
        if (listed := await self._list(visit, 1)) is None:
            return render(visit, "refused.html", 404, why=_NO_KEYS)
        limit = listed.max_age.ToTimedelta()
        if typed is None:
            end = "" if limit else (datetime.now(UTC) + _USUAL_LIFE).date().isoformat()
            typed = Form({"access": "read", "end_date.": end})
        offer, request_id = Offer({workspace: me}, None), secrets.token_urlsafe(16)
        values = {"me": me, "offer": offer, "typed": typed, "request_id": request_id}
        values["max_age"] = durations.in_words(limit) if limit else ""
        return render(visit, "new_key.html", 400 if error else 200, error=error, **values)
