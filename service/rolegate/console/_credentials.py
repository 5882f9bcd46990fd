"""The page on which an admin lists, revokes and restores a workspace's keys and apps."""

from grpc import StatusCode
from starlette.responses import Response

from rolegate.client import RolegateError
from rolegate.console._screen import Screen
from rolegate.pages.serving import Form
from rolegate.v1.workspace_pb2 import Credential

_MOST_SHOWN = 100  # of the keys and apps that share a hold


class CredentialsPage:
    async def show(self, screen: Screen) -> Response:
        labels = await screen.labels()
        if named := screen.param("key_id") or screen.param("app"):
            owner = screen.param("user")
            listed = await screen.ask("ListCredentials", user=owner, search=named, page_size=1000)
            for one in listed.credentials:
                if (one.user, one.key_id, one.app) == (owner, *_which(screen)):
                    return await self._confirm(screen, one, labels)
            return screen.done(screen.url("keys"), "That key or app no longer reaches here.")
        paging, unused = screen.paging(), bool(screen.param("unused"))
        credentials = await screen.items(paging, "ListCredentials", "credentials", unused=unused)
        owners = [one.user for one in credentials]
        locked = await screen.locked(owners)
        values = {"credentials": credentials, "locked": locked, "labels": labels}
        return screen.render("credentials.html", paging=paging, **values)

    async def submit(self, screen: Screen, form: Form) -> Response:
        if screen.param("restore"):
            return await self._restore(screen, form)
        key_id, app = _which(screen)
        await screen.ask("RevokeCredential", user=screen.param("user"), key_id=key_id, app=app)
        what = "key" if key_id else "app"
        return screen.done(screen.url("keys"), f"Revoked. The {what} no longer works here.")

    async def _confirm(self, screen: Screen, one: Credential, labels: dict[str, str]) -> Response:
        if not screen.param("restore"):
            return screen.render("revoke.html", credential=one, labels=labels)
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
