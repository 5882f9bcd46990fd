"""The keys and apps that reach a workspace."""

from starlette.responses import Response

from rolegate._pages.rendering import Form
from rolegate.console._screen import Screen, WorkspacePage


class CredentialsPage(WorkspacePage):
    async def show(self, screen: Screen) -> Response:
        labels = await screen.labels()
        if named := screen.param("key_id") or screen.param("app"):
            owner = screen.param("user")
            listed = await screen.ask("ListCredentials", user=owner, search=named, page_size=1000)
            for one in listed.credentials:
                if (one.user, one.key_id, one.app) == (owner, *_which(screen)):
                    return screen.render("revoke.html", credential=one, labels=labels)
            return screen.done(screen.url("keys"), "That key or app no longer reaches here.")
        paging = screen.paging()
        listed = await screen.search("ListCredentials", **paging.fields())
        credentials = paging.note(listed).credentials if listed else []
        locked = (await screen.access_to(one.user for one in credentials)).beyond_own_access
        values = {"credentials": credentials, "locked": locked, "labels": labels}
        return screen.render("credentials.html", paging=paging, **values)

    async def submit(self, screen: Screen, form: Form) -> Response:
        key_id, app = _which(screen)
        await screen.ask("RevokeCredential", user=screen.param("user"), key_id=key_id, app=app)
        what = "key" if key_id else "app"
        return screen.done(screen.url("keys"), f"Revoked. The {what} no longer works here.")


def _which(screen: Screen) -> tuple[str, str]:
    return screen.param("key_id"), screen.param("app")
