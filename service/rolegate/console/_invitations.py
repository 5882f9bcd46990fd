"""The pages on which an admin invites people, and lists and withdraws invitations."""

import re
import secrets
from typing import Any

from grpc import StatusCode
from starlette.responses import Response

from rolegate.client import RolegateError
from rolegate.console import _names, _newcomers, _shown_secrets
from rolegate.console._ends import read_first_end
from rolegate.console._forms import FormError, text
from rolegate.console._member_changes import who
from rolegate.console._review import EditPage, review_fields
from rolegate.console._screen import Screen
from rolegate.pages.serving import Form, redirect
from rolegate.v1.invitation_pb2 import CreateInvitationResponse, Invitation

_EMAIL = re.compile(r"[^\s@]+@[^\s@.]+(\.[^\s@.]+)*").fullmatch
_SENT_BEFORE = "That form was sent before, and its links cannot be shown again."


class InvitationsPage(EditPage):
    async def render(self, screen: Screen, typed: Form | None, status: int) -> Response:
        if screen.access.rules_from_files:
            return redirect(screen.url("members"))
        paging = screen.paging()
        pending = await screen.items(paging, "ListInvitations", "invitations")
        return screen.render("invitations.html", status, invitations=pending, paging=paging)

    async def read(self, screen: Screen, form: Form) -> Response:
        if not (ids := form.getlist("id")[: _names.MOST_PEOPLE]):
            raise FormError("First tick the invitations to withdraw.")
        done = [(await screen.ask("WithdrawInvitation", id=one)).changed for one in ids]
        notice = "Withdrawn. Its link does" if sum(done) == 1 else "Withdrawn. Their links do"
        notices = [f"{notice} not work any more."] if any(done) else []
        if late := done.count(False):
            notices.append(f"{late} had been accepted or withdrawn already. See Members.")
        return screen.done(screen.url("invitations"), " ".join(notices))


class InvitePage(EditPage):
    async def render(self, screen: Screen, typed: Form | None, status: int) -> Response:
        if not screen.site.invites:
            return redirect(screen.url("new-member"))
        if "members" not in screen.access.tasks:
            return screen.refuse("Your role does not let you invite anyone.")
        if typed is None:
            typed = Form(
                {"user": _names.as_list(screen.visit.request.query_params.getlist("user"))}
            )
        values = await _newcomers.form_values(screen, typed)
        return screen.render("invite.html", status, **values)

    async def read(self, screen: Screen, form: Form) -> Response:
        if not screen.site.invites:
            return redirect(screen.url("new-member"))
        offers = await _read_offers(screen, form)
        if form.get("step") != "save":
            invitations = [Invitation(**offer) for offer in offers]
            return screen.render(
                "review_invitations.html",
                invitations=invitations,
                warning=_newcomers.warning_about(screen, offers[0]["grants"]),
                whom=who(screen, [one.user or one.email for one in invitations]),
                fields=review_fields(form, [("request_id", secrets.token_urlsafe(16))]),
            )
        try:
            return await _invite(screen, offers, form.get("request_id", ""))
        except RolegateError as error:
            if error.code is StatusCode.NOT_FOUND or error.reason == "REQUEST_ID_REUSED":
                return screen.done(screen.url("invitations"), _SENT_BEFORE)
            raise


async def _read_offers(screen: Screen, form: Form) -> list[dict[str, Any]]:
    """Returns the fields of an invitation for each person."""
    users = await _names.read_people(screen, form, "user")
    emails = _names.read_list(form, "email")
    if wrong := [f"“{email}”" for email in emails if not _EMAIL(email)]:
        raise FormError(
            f"An email needs a name, an @ and a domain, unlike {', '.join(wrong[:10])}."
        )
    await screen.ask("GetAdminAccess", users=users, omit_grants=True)  # it refuses an invalid id
    people = [{"email": email} for email in emails]
    people += ({"user": user} for user in users)
    if not people:
        raise FormError(
            f"Type or paste at least one {'email' if screen.site.knows_emails else 'user id'}."
        )
    _newcomers.require_role_or_group(screen, form)
    roles, group = dict.fromkeys(form.getlist("role")), text(form, "other")
    place = {"name": group, "expire_time": _newcomers.read_group_end(form) if group else None}
    access = {
        "roles": [{"name": role, "expire_time": read_first_end(form, role)} for role in roles],
        "groups": [place] if group else [],
        "grants": _newcomers.read_grants(form),
    }
    return [person | access for person in people]


async def _invite(screen: Screen, offers: list[dict[str, Any]], request_id: str) -> Response:
    """Makes every invitation or none, and shows their links.

    The second half of a double click finds the first invitation made, without its secret. It then
    replaces each one that the first half made.
    """

    async def create(number: int) -> CreateInvitationResponse:
        request = offers[number] | {"request_id": f"{request_id}.{number}"}
        answer: CreateInvitationResponse = await screen.ask("CreateInvitation", **request)
        return answer

    first = await create(0)
    if not first.secret:
        if not _shown_secrets.was_lost(screen.visit, first.invitation):
            return screen.done(screen.url("invitations"), _SENT_BEFORE)
        if resend := _shown_secrets.ask_to_resend(screen.visit, first.invitation):
            return resend
    made = []
    try:
        for number, offer in enumerate(offers):
            one = await create(number) if number else first
            if not (one.secret or first.secret):
                await screen.ask("WithdrawInvitation", id=one.invitation.id)
                one = await screen.ask("CreateInvitation", **offer)
            made += [one] if one.secret else []
    except RolegateError:
        for one in made:
            await screen.ask("WithdrawInvitation", id=one.invitation.id)
        raise
    urls = {"join_url": f"{screen.site.url}/join", "reload_url": screen.url("invitations")}
    response = screen.render("invited.html", made=made, **urls)
    _shown_secrets.remember(screen.visit, response, made[0].invitation)
    return response
