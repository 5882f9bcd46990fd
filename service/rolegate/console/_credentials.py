"""The page that lists, revokes and restores the keys and apps of a workspace."""

from grpc import StatusCode
from starlette.responses import Response

from rolegate.client import RolegateError
from rolegate.console._screen import Screen, WorkspacePage
from rolegate.pages.rendering import Form
from rolegate.v1.workspace_pb2 import Credential

_MOST_SHOWN = 100


class CredentialsPage(WorkspacePage):
    async def show(self, screen: Screen) -> Response:
        labels = await screen.labels()
        if named := screen.param("key_id") or screen.param("app"):
            owner = screen.param("user")
            listed = await screen.ask("ListCredentials", user=owner, search=named, page_size=1000)
            for one in listed.credentials:
                if (one.user, one.key_id, one.app) == (owner, *_which(screen)):
                    if screen.param("restore"):
                        return await self._ask_to_restore(screen, one, labels)
                    return screen.render("revoke.html", credential=one, labels=labels)
            return screen.done(screen.url("keys"), "That key or app no longer reaches here.")
        paging = screen.paging()
        listed = await screen.search("ListCredentials", **paging.fields())
        credentials = paging.note(listed).credentials if listed else []
        locked = (await screen.access_to(one.user for one in credentials)).beyond_own_access
        values = {"credentials": credentials, "locked": locked, "labels": labels}
        return screen.render("credentials.html", paging=paging, **values)

    async def submit(self, screen: Screen, form: Form) -> Response:
        if screen.param("restore"):
            return await self._restore(screen, form)
        key_id, app = _which(screen)
        await screen.ask("RevokeCredential", user=screen.param("user"), key_id=key_id, app=app)
        what = "key" if key_id else "app"
        return screen.done(screen.url("keys"), f"Revoked. The {what} no longer works here.")

    async def _ask_to_restore(
        self, screen: Screen, one: Credential, labels: dict[str, str]
    ) -> Response:
        if not one.hold.id:
            return screen.done(screen.url("keys"), "That key or app is not on hold.")
        alike = await screen.ask("ListCredentials", hold_id=one.hold.id, page_size=_MOST_SHOWN)
        return screen.render("restore.html", credential=one, alike=alike, labels=labels)

    async def _restore(self, screen: Screen, form: Form) -> Response:
        """Lifts only the hold that the page showed, and not one that was placed since."""
        fields = {"hold_id": form.get("hold_id", "")}
        if form.get("which") != "all":
            key_id, app = _which(screen)
            fields |= {"user": screen.param("user"), "key_id": key_id, "app": app}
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


def _which(screen: Screen) -> tuple[str, str]:
    return screen.param("key_id"), screen.param("app")
