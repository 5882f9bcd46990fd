"""The pages on which a person accepts an invitation, and leaves a workspace.

An invitation's link is URL/join#SECRET. A browser sends a fragment to no server, so the secret is
in no access log and no Referer header. The page at /join posts it, and a cookie then carries it
through the host's sign-in to /invitation.
"""

import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from inspect import isawaitable

from grpc import StatusCode
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from rolegate.client import AdminRefused, Caller, RolegateError
from rolegate.client.interface import AdminClient
from rolegate.console import _words
from rolegate.console._review import STATUSES, EditPage
from rolegate.console._screen import Screen, permission_labels, render
from rolegate.pages.serving import (
    Form,
    PageError,
    Pages,
    SessionCheck,
    Visit,
    comes_from,
    read_form,
    redirect,
)
from rolegate.v1 import invitation_pb2 as pb

VerifiedEmail = Callable[[Request], Awaitable[str | None] | str | None]

_SECRET = re.compile(r"rgi_[\w-]{43}", re.ASCII)
INVITATION_COOKIE, _COOKIE_SECONDS = "invitation", 3600


@dataclass(frozen=True, slots=True)
class JoinPages:
    _client: AdminClient
    _pages: Pages
    _url: str
    _verified_email: VerifiedEmail | None

    def routes(self, sessions: SessionCheck) -> list[Route]:
        return [
            self._pages.route(f"{self._url}/join", self._take_secret, "GET", "POST"),
            sessions.route(f"{self._url}/invitation", self._show, self._accept),
        ]

    async def _take_secret(self, request: Request) -> Response:
        if request.method != "POST":
            return self._pages.render(request, "console/join.html", scripts=True, failed=False)
        if not comes_from(request, self._pages.origin):
            raise PageError("forbidden")
        if not (secret := _SECRET.search((await read_form(request)).get("link", ""))):
            return self._pages.render(request, "console/join.html", 400, scripts=True, failed=True)
        response = redirect(f"{self._url}/invitation")
        self._pages.set_cookie(response, INVITATION_COOKIE, secret[0], _COOKIE_SECONDS)
        return response

    async def _show(self, visit: Visit) -> Response:
        if not (secret := self._pages.cookie(visit.request, INVITATION_COOKIE)):
            return redirect(f"{self._url}/join")
        email = await self._email(visit)
        request = pb.GetInvitationRequest(secret=secret, user=visit.user, verified_email=email)
        try:
            found = await self._client.call(self._client.accounts.GetInvitation, request)
        except RolegateError as error:
            return _failed(visit, error, email)
        labels = await permission_labels(self._client)
        return render(visit, "accept.html", found=found, secret=secret, email=email, labels=labels)

    async def _accept(self, visit: Visit, form: Form) -> Response:
        """Takes the secret from the form, since another tab may have replaced the cookie."""
        secret, email = form.get("secret", ""), await self._email(visit)
        request = pb.AcceptInvitationRequest(secret=secret, user=visit.user, verified_email=email)
        try:
            done = await self._client.call(self._client.accounts.AcceptInvitation, request)
            notice = f"You have joined {done.invitation.workspace}."
        except RolegateError as error:
            workspace = form.get("workspace", "")
            if error.code is not StatusCode.NOT_FOUND or not await self._is_in(visit, workspace):
                return _failed(visit, error, email)
            # This is what the second half of a double click finds.
            notice = f"You are a member of {workspace}. The invitation is not open any more."
        response = visit.redirect_with_notice(self._url, notice=notice)
        self._pages.set_cookie(response, INVITATION_COOKIE, "", age=0)
        return response

    async def _is_in(self, visit: Visit, workspace: str) -> bool:
        return bool((await self._client.who_am_i(Caller(visit.user), workspace)).roles)

    async def _email(self, visit: Visit) -> str:
        answer = self._verified_email(visit.request) if self._verified_email else None
        email = await answer if isawaitable(answer) else answer
        if not isinstance(email, str | None):
            given = type(email).__name__
            raise TypeError(f"`verified_email` must give a string or None, not {given}")
        return email or ""


def _failed(visit: Visit, error: RolegateError, email: str) -> Response:
    if error.code not in STATUSES:
        raise error
    why = _words.sentence(error)
    if error.code is StatusCode.FAILED_PRECONDITION:  # with rules in files, it would name a path
        why = "This invitation cannot be accepted any more; ask for a new one."
    return render(visit, "not_accepted.html", STATUSES[error.code], why=why, email=email)


class LeavePage(EditPage):
    async def render(self, screen: Screen, typed: Form | None, status: int) -> Response:
        if screen.admin.operator:
            return redirect(screen.url("members"))
        preview, obstacle = None, ""
        if not screen.access.rules_from_files:
            try:
                leaving = screen.request("LeaveWorkspace")
                preview = await screen.ask("PreviewChange", leave_workspace=leaving)
            except AdminRefused as refused:  # as the last owner is
                obstacle = _words.sentence(refused)
        values = {"preview": preview, "labels": await screen.labels(), "obstacle": obstacle}
        return screen.render("leave.html", status, **values)

    async def read(self, screen: Screen, form: Form) -> Response:
        groups = (await screen.ask("LeaveWorkspace")).remaining_groups
        if not groups:
            return screen.done(screen.site.url, f"You have left {screen.workspace}.")
        named = ", ".join(groups[:3]) + " and others" * (len(groups) > 3)
        return screen.done(
            screen.site.url,
            f"You are still a member of {screen.workspace}, because your identity provider has you "
            f"in {named}. Ask its admin to take you out. Your own roles, grants and keys are gone.",
        )
