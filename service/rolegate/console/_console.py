"""Assembles the pages into routes, for a host application or for `rolegate console`."""

import logging
import secrets
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from inspect import isawaitable
from os import PathLike

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from rolegate.client import Caller
from rolegate.client.interface import AdminClient, require_interface
from rolegate.console import (
    _activity,
    _credentials,
    _ends,
    _exports,
    _invitations,
    _joining,
    _keys,
    _member,
    _members,
    _newcomers,
    _remedies,
    _roles,
    _servers,
    _suspensions,
    _why,
    _words,
)
from rolegate.console._approvals import ApprovalsPage
from rolegate.console._erasure import ErasurePage
from rolegate.console._forms import no_form
from rolegate.console._review import EditPage
from rolegate.console._screen import Admin, Paging, Screen, Site, render
from rolegate.pages.serving import Pages, SessionCheck, SignedIn, Visit, redirect, same
from rolegate.pages.urls import OwnHostOnly, origin_of, own_url, path_of

Groups = Callable[[Request], Awaitable[Sequence[str]] | Sequence[str]]

_PACKAGE = "rolegate.console"
_OPERATOR_COOKIE = "rolegate_console"
_READ_ONLY_PAGES = {
    "members": _members.members_page,
    "groups": _members.groups_page,
    "suspensions": _suspensions.suspensions_page,
    "roles": _roles.roles_page,
    "scim": _members.scim_page,
    "activity": _activity.activity_page,
    "activity.csv": _exports.activity_csv,
    "history": _activity.history_page,
    "history.csv": _exports.history_csv,
    "why": _why.why_page,
    "reach": _members.reach_page,
}
_PAGES_WITH_FORMS: dict[str, EditPage | _credentials.CredentialsPage | ApprovalsPage] = {
    "member": _member.MemberPage(),
    "selected": _member.SelectedPage(),
    "new-member": _newcomers.NewMemberPage(),
    "allow": _remedies.AllowPage(),
    "suspend": _suspensions.SuspendPage(),
    "resume": _suspensions.ResumePage(),
    "invite": _invitations.InvitePage(),
    "invitations": _invitations.InvitationsPage(),
    "leave": _joining.LeavePage(),
    "role": _roles.RolePage(),
    "new-role": _roles.NewRolePage(),
    "keys": _credentials.CredentialsPage(),
    "approvals": ApprovalsPage(),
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
    verified_email: returns that user's email if your sign-in has verified it, or else None. Without
        it, people can be invited only by their user id.
    invite_url: your own page for inviting people, to use in place of the console's. It gets
        `workspace` in its query.
    unsafe_add_anyone: lets admins make any user id a member, without an invitation.
    keys_url: where to serve the API keys page, on the host of `url`. The default is below `url`.
    account_pages: the title and URL of each other page of a person's account, to link to as well.
    servers: for the gateway. It returns what the Servers page shows to a workspace's admins.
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
        verified_email: _joining.VerifiedEmail | None = None,
        invite_url: str = "",
        unsafe_add_anyone: bool = False,
        keys_url: str = "",
        account_pages: Sequence[tuple[str, str]] = (),
        servers: _servers.ServersIn | None = None,
    ) -> None:
        require_interface(client, AdminClient)
        if not isinstance(unsafe_add_anyone, bool):  # the string "false" must not turn it on
            raise TypeError("`unsafe_add_anyone` is True or False")

        async def admin_for(visit: Visit) -> Admin:
            asserted = groups(visit.request) if groups else ()
            asserted = await asserted if isawaitable(asserted) else asserted
            return Admin(client, Caller(visit.user, groups=asserted))

        self.url: str = str(own_url("url", url)).rstrip("/")
        self.keys_url: str = keys_url or f"{self.url}/account/keys"
        links = {"keys_url": self.keys_url, "apps_url": apps_url, "account_pages": account_pages}
        pages = _pages(self.url, templates, **links)
        sessions = SessionCheck(pages, signed_in, sign_in_url)
        keys = _keys.KeysPage(client, self.keys_url)
        site = Site(
            self.url,
            admin_for,
            invite_url,
            invites=not invite_url,
            knows_emails=verified_email is not None,
            adds_anyone=unsafe_add_anyone,
            has_servers=servers is not None,
        )
        self.routes: list[Route] = [
            *_workspace_routes(site, sessions),
            *_joining.JoinPages(client, pages, self.url, verified_email).routes(sessions),
            sessions.route(self.keys_url, keys.show, keys.submit),
        ]
        if servers:
            show = site.in_workspace(partial(_servers.servers_page, servers))
            self.routes.append(sessions.route(f"{self.url}/servers", show, no_form))


def _pages(url: str, templates: str | PathLike[str] | None, **links: object) -> Pages:
    origin, logger = origin_of(own_url("url", url)), logging.getLogger(_PACKAGE)
    usual = {"console_url": url, "words": _words, "ends": _ends}
    return Pages(origin, templates, logger, _PACKAGE, **usual, **links)


def _workspace_routes(site: Site, sessions: SessionCheck) -> list[Route]:
    enter = site.in_workspace
    routes = [sessions.route(site.url, partial(_start_page, site), no_form)]
    for path, show in _READ_ONLY_PAGES.items():
        routes.append(sessions.route(f"{site.url}/{path}", enter(show), enter(no_form)))
    for path, page in _PAGES_WITH_FORMS.items():
        routes.append(sessions.route(f"{site.url}/{path}", enter(page.show), enter(page.submit)))
    return routes


async def _start_page(site: Site, visit: Visit) -> Response:
    """Lets the admin choose a workspace, and describes each in a few words."""
    if visit.request.query_params.get("workspace"):
        return await site.in_workspace(_first_tab)(visit)
    admin, paging = await site.admin_for(visit), Paging(visit.request.query_params)
    if admin.operator:
        listed = paging.note(await admin.ask("ListWorkspaces", **paging.fields()))
        workspaces = [(one.name, _words.about_workspace(one)) for one in listed.workspaces]
        noun = "workspace"
        if workspaces:
            noun = (await admin.ask("GetAdminAccess", workspace=workspaces[0][0])).workspace_noun
    else:
        me = await admin.client.who_am_i(admin.caller)
        found = paging.of(me.memberships, lambda held: held.workspace)
        workspaces = [(held.workspace, ", ".join(held.roles) or "Suspended") for held in found]
        noun = me.workspace_noun
    values = {"paging": paging, "noun": noun, "operator": admin.operator}
    return render(visit, "start.html", workspaces=workspaces, **values)


async def _first_tab(screen: Screen) -> Response:
    """Redirects to the first tab that they may see, or else to what they can reach themselves."""
    for _, path in screen.tabs:
        return redirect(screen.url(path))
    return redirect(screen.url("reach", user=screen.visit.user))


def operator_site(
    client: AdminClient, origin: str, user: str, *, delegated: bool
) -> tuple[Starlette, str]:
    """Returns the site of `rolegate console`, and the one-time link that signs a browser in.

    If `delegated`, the pages act with the rights of `user`. Otherwise they have the rights of the
    client's token, and `user` is only the name to record in the history.
    """
    code, session = secrets.token_urlsafe(32), secrets.token_urlsafe(32)
    # A browser sends cookies to every port of a host, but only for a matching path. A secret path
    # therefore hides the session from other local servers.
    url = f"{origin}/{secrets.token_urlsafe(16)}"
    admin = Admin(client, Caller(user), operator=not delegated)
    closed = _pages(origin, None)  # the error page must not reveal the secret path
    used = False

    def signed_in(request: Request) -> str | None:
        return user if same(request.cookies.get(_OPERATOR_COOKIE, ""), session) else None

    async def admin_for(_: Visit) -> Admin:
        return admin

    async def enter(request: Request) -> Response:
        nonlocal used
        if used or request.method != "GET" or not same(request.query_params.get("code", ""), code):
            return closed.render(request, "console/closed.html", 403)
        used, response = True, redirect(url)
        response.set_cookie(_OPERATOR_COOKIE, session, path=path_of(url), httponly=True)
        return response

    sessions = SessionCheck(_pages(url, None), signed_in, f"{origin}/")
    pages = _workspace_routes(Site(url, admin_for, adds_anyone=not delegated), sessions)
    routes = [Route("/", enter), *pages]
    if admin.operator:
        erasure = ErasurePage(admin)
        routes.append(sessions.route(f"{url}/erase", erasure.show, erasure.submit))
    site = Starlette(routes=routes, middleware=[Middleware(OwnHostOnly, origin)])
    return site, f"{origin}/?code={code}"
