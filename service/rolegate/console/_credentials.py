"""The page on which an admin lists, revokes and restores a workspace's keys and apps."""

from collections.abc import Sequence
from typing import NamedTuple

from grpc import StatusCode
from starlette.responses import Response

from rolegate.client import AdminRefused, RolegateError
from rolegate.client.paging import MAX_PAGE_SIZE
from rolegate.console._screen import Screen
from rolegate.pages.serving import Form, PageError
from rolegate.v1.workspace_pb2 import Credential

_MOST_SHOWN = 100  # of the keys and apps in one question


class _Id(NamedTuple):
    """Names a key or an app. Forms join the three with tabs, which no name can hold."""

    user: str
    key_id: str
    app: str


class CredentialsPage:
    async def show(self, screen: Screen) -> Response:
        if screen.param("key_id") or screen.param("app"):
            if one := await _find(screen, _in_query(screen)):
                return await _ask_about(screen, one)
            return screen.done(screen.url("keys"), "That key or app no longer reaches here.")
        if screen.param("revoke") == "unused":
            fields = {"unused": True, "search": screen.param("search"), "page_size": MAX_PAGE_SIZE}
            if listed := await screen.search("ListCredentials", **fields):
                return await _ask_about_several(screen, listed.credentials)
        return await _list(screen)

    async def submit(self, screen: Screen, form: Form) -> Response:
        if form.get("step") == "review":
            if not (ticked := _in_form(form)):
                screen.error = "Tick the keys and apps to revoke first."
                return await _list(screen)
            found = [one for which in ticked if (one := await _find(screen, which))]
            return await _ask_about_several(screen, found, gone=len(ticked) - len(found))
        if form.get("step") == "revoke":
            return await _revoke_several(screen, _in_form(form))
        if screen.param("restore"):
            return await _restore(screen, form)
        which = _in_query(screen)
        await screen.ask("RevokeCredential", **which._asdict())
        what = "key" if which.key_id else "app"
        return screen.done(screen.url("keys"), f"Revoked. The {what} no longer works here.")


async def _list(screen: Screen) -> Response:
    paging, unused = screen.paging(), bool(screen.param("unused"))
    credentials = await screen.items(paging, "ListCredentials", "credentials", unused=unused)
    locked = await screen.locked([one.user for one in credentials])
    values = {"credentials": credentials, "locked": locked, "labels": await screen.labels()}
    return screen.render("credentials.html", paging=paging, **values)


async def _find(screen: Screen, which: _Id) -> Credential | None:
    fields = {"user": which.user, "search": which.key_id or which.app, "page_size": MAX_PAGE_SIZE}
    listed = (await screen.ask("ListCredentials", **fields)).credentials
    return next((one for one in listed if (one.user, one.key_id, one.app) == which), None)


async def _ask_about(screen: Screen, one: Credential) -> Response:
    labels = await screen.labels()
    if not screen.param("restore"):
        return screen.render("revoke.html", credential=one, labels=labels)
    if not one.hold.id:
        return screen.done(screen.url("keys"), "That key or app is not on hold.")
    alike = await screen.ask("ListCredentials", hold_id=one.hold.id, page_size=_MOST_SHOWN)
    return screen.render("restore.html", credential=one, alike=alike, labels=labels)


async def _ask_about_several(
    screen: Screen, found: Sequence[Credential], gone: int = 0
) -> Response:
    """The page's form names each one that it lists, so that no other can be revoked with them."""
    locked = set(await screen.locked([*{one.user for one in found}]))
    if not (revocable := [one for one in found if one.user not in locked]):
        why = "Their owners have more access than you" if found else "None of them is left"
        return screen.done(_back(screen), f"{why}, so there is nothing to revoke.")
    shown = revocable[:_MOST_SHOWN]
    return screen.render(
        "revoke_several.html",
        credentials=shown,
        counted=_counted(shown),
        gone=gone,
        locked=len(found) - len(revocable),
        has_more=len(revocable) > len(shown) or len(found) == MAX_PAGE_SIZE,
        labels=await screen.labels(),
        back=_back(screen),
    )


async def _revoke_several(screen: Screen, reviewed: Sequence[_Id]) -> Response:
    """One that is refused does not save the others, since they may have leaked. Safe to repeat."""
    revoked, refused = [], []
    for which in reviewed:
        try:
            await screen.ask("RevokeCredential", **which._asdict())
            revoked.append(which)
        except AdminRefused:
            refused.append(which)
    notice = f"Revoked {_counted(revoked)}." if revoked else "Nothing was revoked."
    if refused:
        notice += f" You may not revoke {_counted(refused)} of people with more access than you."
    return screen.done(_back(screen), notice)


async def _restore(screen: Screen, form: Form) -> Response:
    """Lifts only the hold that the page showed, and not one that was placed since."""
    fields = {"hold_id": form.get("hold_id", "")}
    if form.get("which") != "all":
        fields |= _in_query(screen)._asdict()
    try:
        done = await screen.ask("RestoreCredentials", **fields)
    except RolegateError as error:
        if error.code is not StatusCode.FAILED_PRECONDITION:
            raise
        return screen.refuse("Its owner is not a member. Give them a role first.", 409)
    notice = f"Restored {done.restored:,}." if done.restored else "Nothing was restored."
    if done.still_held:
        why = "whose owners are not members, or have more access than you"
        notice += f" Still on hold: {done.still_held:,}, {why}."
    return screen.done(screen.url("keys"), notice)


def _in_query(screen: Screen) -> _Id:
    return _Id(*map(screen.param, _Id._fields))


def _in_form(form: Form) -> list[_Id]:
    sent = [value.split("\t") for value in dict.fromkeys(form.getlist("credential"))]
    if len(sent) > _MOST_SHOWN or any(len(parts) != len(_Id._fields) for parts in sent):
        raise PageError("bad_request")
    return [_Id(*parts) for parts in sent]


def _back(screen: Screen) -> str:
    """The list, with the filters that it had."""
    return screen.url("keys", unused=screen.param("unused"), search=screen.param("search"))


def _counted(some: Sequence[Credential | _Id]) -> str:
    """Returns words such as "2 keys and 1 app"."""
    keys = sum(bool(one.key_id) for one in some)
    counts = ((keys, "key"), (len(some) - keys, "app"))
    return " and ".join(f"{n} {noun}{'s' * (n != 1)}" for n, noun in counts if n)
