"""Assembles the pages into routes for a host application to mount."""

import logging
from collections.abc import Awaitable, Callable, Sequence
from inspect import isawaitable
from os import PathLike

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from rolegate.client import Caller
from rolegate.client.interface import AdminClient, PolicyClient, require_interface
from rolegate.console import _words
from rolegate.console._account import KeysPage
from rolegate.console._activity import ActivityPage, HistoryPage
from rolegate.console._admin import Admin, Operator
from rolegate.console._credentials import CredentialsPage
from rolegate.console._exports import ActivityExport, HistoryExport
from rolegate.console._member import GroupsPage, MemberPage, MembersPage, NewMemberPage
from rolegate.console._paging import Paging
from rolegate.console._roles import NewRolePage, RolePage, RolesPage
from rolegate.console._screen import InWorkspace, Screen, Site, WorkspacePage, render
from rolegate.console._why import WhyPage
from rolegate.pages.rendering import Form, PageError, Pages, redirect
from rolegate.pages.urls import origin_of, own_url
from rolegate.pages.visits import SessionCheck, SignedIn, Visit

Groups = Callable[[Request], Awaitable[Sequence[str]] | Sequence[str]]

_IN_A_WORKSPACE: dict[str, WorkspacePage] = {
    "members": MembersPage(),
    "groups": GroupsPage(),
    "member": MemberPage(),
    "new-member": NewMemberPage(),
    "roles": RolesPage(),
    "role": RolePage(),
    "new-role": NewRolePage(),
    "keys": CredentialsPage(),
    "activity": ActivityPage(),
    "activity.csv": ActivityExport(),
    "history": HistoryPage(),
    "history.csv": HistoryExport(),
    "why": WhyPage(),
}


class Console:
    """The admin pages. Add `routes` to your application, at the root of the host in `url`.

    Every request is made on behalf of the person who is signed in, and the service checks their
    rights. The pages keep no state, so any replica can serve any request. `keys_url` is the page on
    which a person manages their own API keys.

    client: a client that has the account token.
    url: the public URL of the pages, such as "https://app.example/admin".
    signed_in: returns the id of the user who made a request, or None if nobody is signed in.
    sign_in_url: where to send people who are not signed in. `next` holds the URL to return to.
    groups: returns the groups that your sign-in has verified for that user, if you use groups.
    templates: a folder of templates that replace the built-in ones of the same name.
    apps_url: the URL of the Connected apps page, to link to from the API keys page.
    invite_url: your page for inviting people, which gets `workspace` in its query. If you set it,
        the console gives roles and groups only to people who are already members.
    """

    def __init__(
        self,
        client: AdminClient,
        *,
        url: str,
        signed_in: SignedIn,
        sign_in_url: str,
        groups: Groups | None = None,
        templates: str | PathLike[str] | None = None,
        apps_url: str = "",
        invite_url: str = "",
    ) -> None:
        require_interface(client, PolicyClient, AdminClient)

        async def admin_for(visit: Visit) -> Admin:
            asserted = groups(visit.request) if groups else ()
            asserted = await asserted if isawaitable(asserted) else asserted
            return Admin(client, Caller(visit.user, groups=asserted))

        self.url: str = str(own_url("url", url)).rstrip("/")
        self.keys_url: str = f"{self.url}/account/keys"
        pages = console_pages(self.url, templates, keys_url=self.keys_url, apps_url=apps_url)
        sessions = SessionCheck(pages, signed_in, sign_in_url)
        self.routes: list[Route] = [
            *workspace_routes(Site(self.url, admin_for, invite_url), sessions),
            sessions.route(self.keys_url, KeysPage(client, self.keys_url)),
        ]


def console_pages(url: str, templates: str | PathLike[str] | None, **links: str) -> Pages:
    origin, logger = origin_of(own_url("url", url)), logging.getLogger("rolegate.console")
    return Pages(
        origin, templates, logger, "rolegate.console", console_url=url, words=_words, **links
    )


def workspace_routes(site: Site, sessions: SessionCheck) -> list[Route]:
    return [
        sessions.route(site.url, _StartPage(site)),
        *(
            sessions.route(f"{site.url}/{path}", InWorkspace(site, page))
            for path, page in _IN_A_WORKSPACE.items()
        ),
    ]


class _StartPage:
    """The first page, on which the admin chooses a workspace."""

    def __init__(self, site: Site) -> None:
        self._admin_for = site.admin_for
        self._chosen = InWorkspace(site, _FirstTab())

    async def show(self, visit: Visit) -> Response:
        query = visit.request.query_params
        if query.get("workspace"):
            return await self._chosen.show(visit)
        admin, paging = await self._admin_for(visit), Paging(query)
        workspaces, noun = await admin.workspaces(paging), "workspace"
        if workspaces:
            noun = (await admin.ask("GetAdminAccess", workspace=workspaces[0][0])).workspace_noun
        values = {"paging": paging, "noun": noun, "operator": isinstance(admin, Operator)}
        return render(visit, "start.html", workspaces=workspaces, **values)

    async def submit(self, visit: Visit, form: Form) -> Response:
        raise PageError("bad_request")


class _FirstTab(WorkspacePage):
    """Redirects to the first tab that the admin may see."""

    async def show(self, screen: Screen) -> Response:
        for _, path in screen.tabs:
            return redirect(screen.url(path))
        return screen.refuse(
            f"Your role in this {screen.access.workspace_noun} opens no admin page."
        )
