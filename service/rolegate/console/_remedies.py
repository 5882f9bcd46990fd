"""Turns the remedies of Why? into changes, so that each takes one review and one save."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from grpc import StatusCode
from starlette.responses import Response

from rolegate.client import AdminRefused, RolegateError
from rolegate.client.requests import access_number
from rolegate.common.rule_lines import split_line
from rolegate.console import _words
from rolegate.console._call import Call, entries_in
from rolegate.console._ends import NEVER, end_of, ends_through
from rolegate.console._forms import FormError
from rolegate.console._member_changes import MemberChange, change_members, has_role, held_by
from rolegate.console._review import STATUSES, Change, EditPage, fingerprint, preview_of
from rolegate.console._roles import all_definitions, own_and_shared
from rolegate.console._screen import Screen
from rolegate.console._words import ROLE
from rolegate.pages.serving import Form, redirect
from rolegate.v1.admin_pb2 import Member
from rolegate.v1.analysis_pb2 import ExplainStep, Remedy

_MOST_IN_A_LINK = 10
_OUTDATED = "Their access has changed meanwhile, so that no longer applies. Here is how it is now."


class Offer(NamedTuple):
    """What an admin can do about a remedy: follow a link, or nothing."""

    title: str = ""
    url: str = ""
    note: str = ""  # why they cannot simply make it
    opens_review: bool = False


@dataclass(slots=True)
class _Additions:
    """What a remedy's lines give."""

    role: str = ""  # to the person
    grants: list[dict[str, Any]] = field(default_factory=list)  # to the person
    widened_role: str = ""
    permissions: list[str] = field(default_factory=list)  # to `widened_role`

    @classmethod
    def of(cls, way: Remedy) -> "_Additions":
        adds = cls()
        for line in way.lines:
            match split_line(line):
                case ["g", _, role, _]:
                    adds.role = role.removeprefix(ROLE)
                case ["p", role, _, permission]:
                    adds.widened_role = role.removeprefix(ROLE)
                    adds.permissions.append(permission)
                case ["p", user, _, *kind, pattern, access]:
                    grant = {"user": user, "kind": "".join(kind) or "address", "object": pattern}
                    adds.grants.append(grant | {"access": access_number(access)})
        return adds


class AllowPage(EditPage):
    """Opens at the review of the remedy that its link names in `give`.

    It decides the call again at each step, and makes the remedy only while Why? still suggests it.
    So an old link cannot turn writing back into reading, or grant to someone who has no role.
    """

    async def show(self, screen: Screen) -> Response:
        if "give" in screen.visit.request.query_params:
            return await self.submit(screen, Form())  # never the query, which could say "save"
        # Activity knows only the call. More than a grant is a choice, which Why? lays out.
        call = await _call(screen)
        answer = await call.explain(screen)
        if answer and answer.remedies and all(map(_needs_at_most_a_grant, answer.steps)):
            least = await offer(screen, call, answer.remedies[0])
            if least.opens_review:
                return redirect(least.url)
        return redirect(f"{screen.site.url}/why?{screen.visit.request.query_params}")

    async def render(self, screen: Screen, typed: Form | None, status: int) -> Response:
        why = (await _call(screen)).url(screen)
        return (
            screen.done(why, f"Nothing was saved. {screen.error}")
            if screen.error
            else redirect(why)
        )

    async def read(self, screen: Screen, form: Form) -> Change | Response:
        call, wanted = await _call(screen), screen.visit.request.query_params.getlist("give")
        answer = await call.explain(screen)
        for way in answer.remedies if answer else ():
            if _named(way) == wanted:
                return (await _changes(screen, call, _Additions.of(way)))[0]
        is_allowed = answer and answer.allowed
        return screen.done(
            call.url(screen), "The call is allowed now." if is_allowed else _OUTDATED
        )


async def offer(screen: Screen, call: Call, way: Remedy) -> Offer:
    """Offers a review only if the service would accept the remedy from this admin."""
    adds = _Additions.of(way)
    if adds.role and adds.permissions:  # the remedy makes up a role
        note = "No role has all that the call needs, so one has to be created first."
        if screen.may_change("roles") and set(adds.permissions) <= set(screen.access.permissions):
            return Offer("Create a role", screen.url("new-role"), note)
        return Offer(note=note)
    try:
        changes = await _changes(screen, call, adds)
        for change in changes:
            await preview_of(screen, change.request(screen))
    except FormError as error:
        return Offer(note=str(error))
    except RolegateError as error:
        if error.code not in STATUSES:
            raise
        return _other_way(screen, call, adds, error)
    url = call.url(screen, "allow", *(("give", line) for line in _named(way)))
    note = "This takes two reviews: first the role, and then the grant." if changes[1:] else ""
    return Offer("Review this change", url, note, opens_review=True)


def _named(way: Remedy) -> list[str]:
    """Returns what a link says that it gives. Too many lines would make it too long to follow."""
    lines = list(way.lines)
    return lines if len(lines) <= _MOST_IN_A_LINK else [fingerprint(Remedy(lines=lines))]


def _other_way(screen: Screen, call: Call, adds: _Additions, error: RolegateError) -> Offer:
    note = _words.sentence(error)
    if error.reason == "INVITATION_NEEDED":
        if screen.site.invites or screen.site.invite_url:
            return Offer("Invite them", screen.url("invite", user=call.user), note)
    elif adds.role and error.code is StatusCode.FAILED_PRECONDITION:  # their membership has ended
        return Offer("Choose an end on their page", screen.url("member", user=call.user), note)
    return Offer(note=note)


def _needs_at_most_a_grant(step: ExplainStep) -> bool:
    return step.passed or step.about in ("address", "object", "confirmation", "approval")


async def _call(screen: Screen) -> Call:
    return Call.read(screen, entries_in(await screen.ask("GetMatrix", page_size=1)))


async def _changes(screen: Screen, call: Call, adds: _Additions) -> list[Change]:
    """Returns the change to a role and then the change to the person, if it needs each."""
    if screen.access.rules_from_files:
        raise FormError("The rules come from files, so only the operator can do this.")
    changes = []
    if adds.permissions:
        changes.append(await _to_role(screen, call, adds))
    if adds.role or adds.grants:
        changes.append(await _to_person(screen, call, adds))
    return changes


async def _to_role(screen: Screen, call: Call, adds: _Additions) -> Change:
    if not screen.may_change("roles"):
        raise FormError("Your role does not let you change roles.")
    name = adds.widened_role
    own, shared = own_and_shared(screen, await all_definitions(screen), name)
    fields: dict[str, Any] = {"name": name, "permissions": [*own.permissions, *adds.permissions]}
    fields |= {"includes": list(own.includes), "in_addition": bool(shared.name)}
    return Change(f"Add to the role {name}?", "UpdateRole", fields, call.url(screen))


async def _to_person(screen: Screen, call: Call, adds: _Additions) -> Change:
    if not screen.may_change("members"):
        raise FormError("Your role does not let you change members.")
    changes: list[MemberChange] = [{"grant_object": grant} for grant in adds.grants]
    question, warning = f"Grant this to {call.user}?", ""
    if adds.role:
        held = (await held_by(screen, [call.user]))[call.user]
        assert isinstance(held, Member)  # a group makes no calls
        changes.append({"set_member": await _with_role(screen, call.user, held, adds.role)})
        question = f"Give {call.user} the role {adds.role}{' and a grant' * bool(adds.grants)}?"
        if not (has_role(held) or call.groups):
            warning = "They are not a member, so this makes them one."
        elif not _words.own_roles(held):
            warning = "The role would be their own, so it stays if they leave their groups."
    return replace(change_members(question, changes, call.url(screen)), warning=warning)


async def _with_role(screen: Screen, user: str, held: Member, role: str) -> dict[str, Any]:
    """Returns the fields of a SetMember that adds a role, and makes nobody a member for longer.

    Given no ends, the service keeps those of their roles, and ends the new one with the last.
    """
    givable = next((one for one in screen.access.roles if one.name == role), None)
    if givable is None:
        raise FormError(f"The role {role} goes beyond your own access, so you cannot give it.")
    kept = _words.own_roles(held)
    fields = {"user": user, "roles": [*kept, role]}
    # The service would not count the end of a place that their sign-in gives.
    end = NEVER if kept else max(ends_through(held.groups), default=NEVER)
    if end == NEVER and end_of(givable) == NEVER:
        return fields
    if end == NEVER:
        with suppress(AdminRefused):  # as it is if the admin's own end comes first
            await preview_of(screen, screen.request("SetMember", **fields))
            return fields
    timed = {"role": role, "expire_time": min(end, end_of(givable))}
    return {"user": user, "roles": kept, "timed_roles": [timed]}
