"""Puts the pages together, for a host application to mount."""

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
    """Every request is judged by the service as the person who is signed in.

    The pages keep nothing themselves, so any replica can take any request.

    client: holds the account token.
    url: where the pages are, such as "https://app.example/admin".
    signed_in: gives the user id of the person whose browser made a request, or None.
    sign_in_url: where everyone else is sent, with the URL to come back to as `next`.
    groups: gives the groups that your sign-in has verified for that person, if you assert any.
    templates: a folder of templates that replace those of the same name.
    apps_url: the Connected apps page, to link to beside the person's API keys.
    invite_url: your page for inviting people, which gets the `workspace` in its query. If it is
        given, the console gives a role or a group only to those who are members already.

    Add `routes` to the application at the root of that host. `keys_url` is the page of a person's
    own API keys.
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
    async def show(self, screen: Screen) -> Response:
        for _, path in screen.tabs:
            return redirect(screen.url(path))
        return screen.refuse(
            f"Your role in this {screen.access.workspace_noun} opens no admin page."
        )
