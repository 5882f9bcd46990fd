"""The pages that list suspensions, and that ask before suspending or resuming.

Suspensions are not rules, so these pages work with rules in files too. Their query has a `user`,
and for an operator a `scope`: "everywhere", or "workspace" for the whole workspace with no user.
"""

from collections.abc import Collection, Sequence

from starlette.responses import Response

from rolegate.console import _words
from rolegate.console._forms import text
from rolegate.console._review import EditPage
from rolegate.console._screen import Screen, render
from rolegate.pages.serving import Form, PageError, redirect
from rolegate.v1 import suspension_pb2 as pb

Row = tuple[pb.Suspension, str]  # with the URL of the page that lifts it

_EVERYWHERE = "*"


async def suspensions_page(screen: Screen) -> Response:
    paging, everywhere = screen.paging(), _scope(screen) == "everywhere"
    place = _place(screen, everywhere)
    found = await screen.items(paging, "ListSuspensions", "suspensions", workspace=place)
    values = {"rows": await rows_of(screen, found), "paging": paging, "everywhere": everywhere}
    return screen.render("suspensions.html", **values)


async def rows_of(screen: Screen, found: Sequence[pb.Suspension]) -> list[Row]:
    locked: Collection[str] = ()
    if people := [one.user for one in found if one.user]:
        locked = await screen.locked(people)
    return [(one, _resume_url(screen, one, locked)) for one in found]


async def about_member(
    screen: Screen, user: str, locked: Collection[str]
) -> tuple[list[Row], bool]:
    """Returns a person's suspensions, and whether to offer another.

    `locked` are the people who have more access than the viewer.
    """
    found = [one for one in await _keeping_out(screen, user) if one.user]
    # An operator who has suspended them here can still do so everywhere.
    widest = _place(screen, screen.admin.operator), _own_source(screen)
    done = any((one.workspace, one.source) == widest for one in found)
    offer = "members" in screen.access.tasks and user not in locked and not done
    return [(one, _resume_url(screen, one, locked)) for one in found], offer


def _resume_url(screen: Screen, suspension: pb.Suspension, locked: Collection[str]) -> str:
    """Returns the page that lifts the suspension, or "" if the viewer cannot lift it."""
    own = suspension.source == _own_source(screen) and "members" in screen.access.tasks
    if not (screen.admin.operator or (own and suspension.user not in locked)):
        return ""
    if not suspension.user:
        return screen.url("resume", scope="workspace")
    scope = "everywhere" if suspension.workspace == _EVERYWHERE else ""
    return screen.url("resume", user=suspension.user, scope=scope, source=suspension.source)


class SuspendPage(EditPage):
    async def render(self, screen: Screen, typed: Form | None, status: int) -> Response:
        if "members" not in screen.access.tasks:
            return screen.refuse("Your role does not let you suspend anyone.")
        whole = _scope(screen) == "workspace"
        user = "" if whole else screen.param("user")
        if not (whole or user):
            return redirect(screen.url("suspensions"))
        listed = None if whole else await screen.search("ListPeople", users=[user])
        is_known = bool(listed and listed.people)
        return screen.render(
            "suspend.html",
            status,
            subject=user,
            is_known=is_known,
            meant=[] if is_known else await screen.people_like(user),
            is_own=_is_own(screen, user),
            typed=typed or Form({"scope": _scope(screen)}),
        )

    async def read(self, screen: Screen, form: Form) -> Response:
        reason, noun = text(form, "reason"), screen.access.workspace_noun
        if _scope(screen) == "workspace":
            await screen.ask("SuspendWorkspace", reason=reason)
            notice = f"Suspended. Every call in this {noun} is refused."
            return screen.done(screen.url("suspensions"), notice)
        user, place = screen.param("user"), _place(screen, form.get("scope") == "everywhere")
        done = await screen.ask("SuspendPerson", workspace=place, user=user, reason=reason)
        if _is_own(screen, user):  # this workspace's pages would refuse them
            why = "You are suspended. Another admin can resume you."
            return render(screen.visit, "refused.html", why=why)
        notice = "Suspended. It counts from the very next call."
        if done.unknown_user:
            notice += " Nobody with this id is known, so check its spelling."
        return screen.done(screen.url("member", user=user), notice)


class ResumePage(EditPage):
    async def render(self, screen: Screen, typed: Form | None, status: int) -> Response:
        if "members" not in screen.access.tasks:
            return screen.refuse("Your role does not let you resume anyone.")
        user, place, source = _which(screen)
        found = await _keeping_out(screen, user)
        for one in found:
            if (bool(one.user), one.workspace, one.source) == (bool(user), place, source):
                others = [other for other in found if user and other != one]
                return screen.render("resume.html", status, suspension=one, others=others)
        return screen.done(screen.url("suspensions"), "That suspension has been lifted already.")

    async def read(self, screen: Screen, form: Form) -> Response:
        user, place, source = _which(screen)
        if not user:
            await screen.ask("ResumeWorkspace")
            notice = "Resumed. People who were suspended one by one stay suspended."
            return screen.done(screen.url("suspensions"), notice)
        done = await screen.ask("ResumePerson", workspace=place, user=user, sources=[source])
        notice = "Resumed. Their roles, keys and apps are as they were."
        if done.remaining:
            notice = "That suspension is lifted, but another still keeps them out."
        back = screen.url("member", user=user)
        return screen.done(screen.url("suspensions") if _words.is_erased(user) else back, notice)


async def _keeping_out(screen: Screen, user: str) -> Sequence[pb.Suspension]:
    """With no user, it returns the first page, on which the workspace's own comes first."""
    listed: pb.ListSuspensionsResponse = await screen.ask("ListSuspensions", user=user)
    return listed.suspensions


def _which(screen: Screen) -> tuple[str, str, int]:
    """Returns the user, the workspace and the source of the suspension that the query names."""
    scope, user, source = _scope(screen), screen.param("user"), screen.param("source")
    if scope == "workspace":
        return "", screen.workspace, pb.SUSPENSION_SOURCE_OPERATOR
    if not user or source not in map(str, _words.SUSPENDERS):
        raise PageError("bad_request")
    return user, _place(screen, scope == "everywhere"), int(source)


def _scope(screen: Screen) -> str:
    return screen.param("scope") if screen.admin.operator else ""


def _place(screen: Screen, everywhere: bool) -> str:
    return _EVERYWHERE if everywhere else screen.workspace


def _own_source(screen: Screen) -> int:
    return pb.SUSPENSION_SOURCE_OPERATOR if screen.admin.operator else pb.SUSPENSION_SOURCE_ADMIN


def _is_own(screen: Screen, user: str) -> bool:
    return user == screen.visit.user and not screen.admin.operator
