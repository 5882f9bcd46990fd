"""The form with which a person makes an API key, and the page that shows its secret."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from grpc import StatusCode
from starlette.responses import Response

from rolegate.client import RolegateError
from rolegate.client.interface import AdminClient
from rolegate.common import durations
from rolegate.console import _shown_secrets, _words
from rolegate.console._ends import KEEP, read_first_end
from rolegate.console._forms import REVIEWED_AT, FormError, required, text
from rolegate.console._names import read_list
from rolegate.console._screen import permission_labels, render
from rolegate.mcp._failures import SUSPENDED
from rolegate.mcp.oauth._offers import BadChoice, Choice, Offer
from rolegate.pages.serving import Form, Visit
from rolegate.v1 import account_pb2 as pb
from rolegate.v1.common_pb2 import AddressAllowlist, Scopes
from rolegate.v1.policy_pb2 import Caller, ListAllowedToolsRequest, WhoAmIRequest, WhoAmIResponse

_USUAL_LIFE = "90d"  # what the form suggests if the catalog sets no limit
_STALE = timedelta(minutes=10)
_FORM_ERRORS = (StatusCode.INVALID_ARGUMENT, StatusCode.FAILED_PRECONDITION, StatusCode.NOT_FOUND)


class _OpensNothing(FormError):
    """The key would open no tool. The person may still want it, as for the admin API."""


@dataclass(frozen=True, slots=True)
class NewKeyForm:
    """One request for the form. `max_age` is zero if a key may last for ever."""

    _client: AdminClient
    _keys_url: str
    _visit: Visit
    _workspace: str
    _max_age: timedelta

    async def show(self, typed: Form | None = None, error: Exception | None = None) -> Response:
        me = await self._owner()
        if not me.roles:
            why = f"You have no role of your own in that {me.workspace_noun}, as a key needs."
            if me.refusal.code == SUSPENDED:
                why = "Your access there is suspended, so you cannot make a key."
            return render(self._visit, "refused.html", 403, why=why)
        offer, limit = Offer({self._workspace: me}, None), self._max_age
        if typed is None:
            access = "" if offer.reading_opens_no_tool else "read"
            typed = Form({"access": access, "end.": KEEP if limit else _USUAL_LIFE})
        now = datetime.now(UTC)
        return render(
            self._visit,
            "new_key.html",
            400 if error else 200,
            error=str(error or ""),
            opens_nothing=isinstance(error, _OpensNothing),
            me=me,
            offer=offer,
            typed=typed,
            own={"request_id": secrets.token_urlsafe(16), REVIEWED_AT: now.isoformat()},
            latest=now + limit if limit else None,
            max_age=durations.in_words(limit) if limit else "",
        )

    async def submit(self, form: Form) -> Response:
        try:
            return await self._create(*await self._read(form))
        except FormError as error:
            return await self.show(form, error)
        except RolegateError as error:
            if error.code not in _FORM_ERRORS and error.reason != "TOO_MANY_KEYS":
                raise
            why = _words.sentence(error)
            if error.reason == "REQUEST_ID_REUSED" or error.code is StatusCode.NOT_FOUND:
                why = "This form has made a key before. Send it again to make another."
            return await self.show(form, FormError(why))

    async def _read(self, form: Form) -> tuple[pb.CreateApiKeyRequest, WhoAmIResponse]:
        """Returns the request, and the owner with only the addresses that the key leaves them."""
        name = required(form, "name", "Give the key a name, so that you know it later.")
        allowlist = _read_allowlist(form)
        owner = await self._owner(allowlist)
        choice = Choice([self._workspace], form.get("access", ""), form.getlist("permission"))
        try:
            chosen = Offer({self._workspace: owner}, None).scopes(choice)
        except BadChoice:
            raise FormError("Choose at least one permission, among those that you hold.") from None
        if lacking := owner.ungranted_addresses:
            raise FormError(_lacks(lacking))
        scopes = None if chosen is None else Scopes(permissions=chosen)
        request = pb.CreateApiKeyRequest(
            user=self._visit.user,
            workspace=self._workspace,
            name=name,
            scopes=scopes,
            address_allowlist=allowlist,
            request_id=form.get("request_id", ""),
            actor=self._visit.user,
        )
        if end := _read_end(form):
            request.expire_time.FromDatetime(end)
        if not form.get("anyway") and not await self._opens_something(scopes):
            raise _OpensNothing(
                "These permissions open no tool, so no key was made. "
                "Choose others, or tick “Make it anyway”."
            )
        return request, owner

    async def _create(self, request: pb.CreateApiKeyRequest, owner: WhoAmIResponse) -> Response:
        client, visit = self._client, self._visit
        made = await client.call(client.accounts.CreateApiKey, request)
        key, secret = made.key, made.token
        if not secret:  # the form has been sent before
            if not _shown_secrets.was_lost(visit, key):
                notice = "That key was made already, and its secret cannot be shown again."
                return visit.redirect_with_notice(self._keys_url, notice=notice)
            if resend := _shown_secrets.ask_to_resend(visit, key):
                return resend
            rotate = pb.RotateApiKeyRequest(user=visit.user, id=key.id, actor=visit.user)
            secret = (await client.call(client.accounts.RotateApiKey, rotate)).token
        values = {
            "key": key,
            "secret": secret,
            "addresses": owner.addresses,
            "reload_url": self._keys_url,
        }
        response = render(visit, "secret.html", labels=await permission_labels(client), **values)
        _shown_secrets.remember(visit, response, key)
        return response

    async def _owner(self, allowlist: AddressAllowlist | None = None) -> WhoAmIResponse:
        # Ask without their sign-in groups, since keys do not get those.
        request = WhoAmIRequest(
            caller=Caller(user=self._visit.user),
            workspace=self._workspace,
            omit_memberships=True,
            address_allowlist=allowlist,
        )
        return await self._client.call(self._client.policy.WhoAmI, request)

    async def _opens_something(self, scopes: Scopes | None) -> bool:
        """Whether there is a tool, prompt or resource. With scopes, one that needs them."""
        caller = Caller(user=self._visit.user, scopes=scopes)
        request = ListAllowedToolsRequest(caller=caller, workspace=self._workspace)
        listed = await self._client.call(self._client.policy.ListAllowedTools, request)
        entries = *listed.tools, *listed.prompts, *listed.resources
        return any(scopes is None or entry.requires for entry in entries)


def _read_end(form: Form) -> datetime | None:
    """A length counts from when the form was shown, so both halves of a double click agree.

    If the form was left open, it counts from now, or a short-lived key could be born expired.
    """
    is_stale = form.get(REVIEWED_AT, "") < (datetime.now(UTC) - _STALE).isoformat()
    kept = [pair for pair in form.multi_items() if not (is_stale and pair[0] == REVIEWED_AT)]
    return read_first_end(Form(kept))


def _read_allowlist(form: Form) -> AddressAllowlist | None:
    if not text(form, "addresses"):
        return None
    if not (addresses := read_list(form, "addresses")):
        raise FormError("Type an address, or leave the field empty for all of yours.")
    return AddressAllowlist(addresses=addresses)


def _lacks(addresses: Sequence[str]) -> str:
    named = " or ".join(addresses).replace("*@", "any address at ").replace("*", "any address")
    return f"You do not have {named}, and a key can use only addresses that you have."
