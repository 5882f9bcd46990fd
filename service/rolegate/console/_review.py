"""The three steps of every change to the rules: fill in, review the effects, and save.

Only what was reviewed is saved. The review page carries the revision that it was based on, and a
request id that lets the service recognize a double click.
"""

import secrets
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from hashlib import sha256
from typing import Any

from google.protobuf.message import Message
from grpc import StatusCode
from starlette.responses import Response

from rolegate.client import RolegateError
from rolegate.console import _words
from rolegate.console._forms import REVIEWED_AT, FormError
from rolegate.console._screen import Screen
from rolegate.pages.serving import Form
from rolegate.v1.admin_pb2 import PreviewChangeRequest
from rolegate.v1.analysis_pb2 import PreviewChangeResponse

_PREVIEW_FIELDS = {
    one.message_type.name: one.name
    for one in PreviewChangeRequest.DESCRIPTOR.oneofs_by_name["change"].fields
    if one.message_type
}
STATUSES = {
    StatusCode.INVALID_ARGUMENT: 400,
    StatusCode.PERMISSION_DENIED: 403,
    StatusCode.NOT_FOUND: 404,
    StatusCode.ALREADY_EXISTS: 409,
    StatusCode.FAILED_PRECONDITION: 409,
}
_ATTEMPTS, _NAMED_BY_AN_EFFECT = 4, 50
_CHANGED_MEANWHILE = (
    "Someone changed this while you were editing it, so nothing was saved. "
    "The page shows how it is now, and the form still holds what you chose."
)


@dataclass(frozen=True, slots=True)
class Change:
    question: str  # the heading of its review
    method: str
    fields: dict[str, Any]
    then: str  # the URL to go to after saving
    removes: bool = False
    warning: str = ""
    # If the change replaces a whole role or list of roles: the fingerprint of the value that the
    # form was filled in from. It detects that someone else has edited it meanwhile.
    seen: str | None = field(default=None, kw_only=True)
    subjects: Sequence[str] = field(default=(), kw_only=True)  # the people whom it names
    if_idle: str = field(default="", kw_only=True)  # an error, should it change nothing
    saved: str = field(default="Saved. It counts from the very next call.", kw_only=True)
    # Fields for the review to send on saving, so that `read` then comes to the same change.
    pinned: Sequence[tuple[str, str]] = field(default=(), kw_only=True)

    def request(self, screen: Screen) -> Message:
        request: Message = screen.request(self.method, **self.fields)
        return request


class EditPage:
    """A page with a form. A change to the rules is reviewed before it is saved."""

    async def render(self, screen: Screen, typed: Form | None, status: int) -> Response:
        """Renders the page. If `typed` is given, the form is filled in from it."""
        raise NotImplementedError

    async def read(self, screen: Screen, form: Form) -> Change | Response:
        """Returns the change that the form asks for, or another response. Raises FormError."""
        raise NotImplementedError

    async def present(self, screen: Screen) -> str:
        """Returns the fingerprint of the current value, to compare with `Change.seen`."""
        raise NotImplementedError

    async def show(self, screen: Screen) -> Response:
        return await self.render(screen, None, 200)

    async def submit(self, screen: Screen, form: Form) -> Response:
        status = 200
        if REVIEWED_AT not in form:
            form = Form([*form.multi_items(), (REVIEWED_AT, datetime.now(UTC).isoformat())])
        try:
            if form.get("step") != "back":
                change = await self.read(screen, form)
                if isinstance(change, Response):
                    return change
                return await self._review_or_save(screen, form, change)
        except FormError as error:
            screen.error, status = str(error), error.status
        except RolegateError as error:
            if error.code not in STATUSES:
                raise
            screen.error, status = _words.sentence(error), STATUSES[error.code]
        return await self.render(screen, form, status)

    async def _review_or_save(self, screen: Screen, form: Form, change: Change) -> Response:
        request = change.request(screen)
        asked, revision = fingerprint(request), form.get("revision", "")
        saving = form.get("step") == "save" and form.get("asked") == asked
        for _ in range(_ATTEMPTS):
            if saving and await _save(screen, change, revision, form.get("request_id", "")):
                return screen.done(change.then, await _after_saving(screen, change, request))
            preview = await preview_of(screen, request)
            if preview.changed and change.seen is not None:
                # Read this after the preview, so that any later edit fails `if_revision` on saving.
                now = await self.present(screen)
                # The other edit may be this very change, saved by the first half of a double click.
                if now != change.seen and (preview := await preview_of(screen, request)).changed:
                    screen.error = _CHANGED_MEANWHILE
                    # They have been warned, so their next submission may overwrite the new value.
                    warned = Form([*form.multi_items(), ("seen", now)])
                    return await self.render(screen, warned, 409)
            if not preview.changed:
                if change.if_idle and form.get("step") != "save":
                    raise FormError(change.if_idle)
                return screen.done(change.then, "Nothing had to change, since it was already so.")
            revision, preview.revision = preview.revision, ""
            reviewed = fingerprint(preview)
            # If the preview is still the one that was reviewed, retry the save without asking.
            if not saving or reviewed != form.get("reviewed"):
                break
        if is_stale := form.get("step") == "save":
            screen.error = "Someone changed the rules meanwhile, so nothing was saved. Look again."
        own = {"asked": asked, "reviewed": reviewed, "revision": revision}
        own["request_id"] = secrets.token_urlsafe(16)
        fields = review_fields(form, [*own.items(), *change.pinned])
        return await _review(screen, change, preview, fields, is_stale)


def review_fields(form: Form, own: Sequence[tuple[str, str]]) -> list[tuple[str, str]]:
    """Returns the hidden fields with which a review sends a form again, with its `own` fields."""
    replaced = {"csrf_token", "step", *dict(own)}
    return [*(pair for pair in form.multi_items() if pair[1] and pair[0] not in replaced), *own]


async def _review(
    screen: Screen,
    change: Change,
    preview: PreviewChangeResponse,
    fields: Sequence[tuple[str, str]],
    is_stale: bool,
) -> Response:
    objects = defaultdict(list)  # by whom they concern, so that each set of people is named once
    for effect in preview.object_effects:
        objects["\n".join(effect.users), effect.user_count].append(effect)
    affected = [user for effect in preview.role_effects for user in effect.users]
    affected += (user for effect in preview.object_effects for user in effect.users)
    # An effect names only its first people, so with more it is not known whom it leaves out.
    is_whole = not preview.truncated and len(change.subjects) <= _NAMED_BY_AN_EFFECT
    unaffected = [name for name in change.subjects if is_whole and name not in affected]
    await screen.look_up(filter(_words.may_be_person, [*affected, *unaffected]))
    losing = (effect for effect in preview.role_effects if effect.lost_permissions)
    loses_own = any(screen.visit.user in effect.users for effect in losing)
    return screen.render(
        "review.html",
        409 if is_stale else 200,
        change=change,
        preview=preview,
        objects=objects,
        unaffected=unaffected,
        fields=fields,
        labels=await screen.labels(),
        loses_own=loses_own and not screen.admin.operator,
    )


async def preview_of(screen: Screen, request: Message) -> PreviewChangeResponse:
    field = _PREVIEW_FIELDS[request.DESCRIPTOR.name]
    preview: PreviewChangeResponse = await screen.ask("PreviewChange", **{field: request})
    return preview


async def _after_saving(screen: Screen, change: Change, request: Message) -> str:
    """Returns the notice. It previews again, since a resent form succeeds but changes nothing."""
    with suppress(RolegateError):  # as when the admin has demoted themselves
        if (await preview_of(screen, request)).changed:
            return "This was saved earlier, and has been changed since. Here is how it is now."
    return change.saved


async def _save(screen: Screen, change: Change, revision: str, request_id: str) -> bool:
    """Saves the change. Returns False if the workspace has changed since `revision`."""
    try:
        await screen.ask(
            change.method, **change.fields, if_revision=revision, request_id=request_id
        )
    except RolegateError as error:
        if error.code is StatusCode.ABORTED:
            return False
        if error.reason != "REQUEST_ID_REUSED":  # the first click saved it, at a later revision
            raise
    return True


def fingerprint(message: Message) -> str:
    return sha256(message.SerializeToString(deterministic=True)).hexdigest()
