"""What all the pages about one workspace share."""

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Any

from starlette.responses import Response

from rolegate.client import AdminRefused, InvalidRequest
from rolegate.console import _words
from rolegate.console._admin import Admin, permission_labels
from rolegate.console._paging import Paging
from rolegate.pages.rendering import Form, PageError, redirect
from rolegate.pages.urls import with_query
from rolegate.pages.visits import Visit
from rolegate.v1.workspace_pb2 import GetAdminAccessResponse

# (title, path, admin task). Hiding a tab is only a convenience, since the service checks every
# request.
_TABS = (
    ("Members", "members", "view"),
    ("Roles", "roles", "view"),
    ("Keys and apps", "keys", "credentials"),
    ("Activity", "activity", "audit"),
    ("Why?", "why", "view"),
)


@dataclass(frozen=True, slots=True)
class Site:
    """Where and how the pages are mounted. See `Console`."""

    url: str
    admin_for: Callable[[Visit], Awaitable[Admin]]
    invite_url: str = ""


@dataclass(slots=True)
class Screen:
    """One request for a workspace's page: who the admin is, and what they may do there.

    Templates get it as `screen`, including the templates that a host application replaces.
    """

    site: Site
    visit: Visit
    admin: Admin
    workspace: str
    access: GetAdminAccessResponse
    error: str = ""  # what is wrong with the form or the search that was sent

    @property
    def tabs(self) -> list[tuple[str, str]]:
        return [(title, path) for title, path, task in _TABS if task in self.access.tasks]

    def may_change(self, task: str) -> bool:
        return task in self.access.tasks and not self.access.rules_from_files

    def param(self, name: str) -> str:
        return self.visit.request.query_params.get(name, "").strip()

    def paging(self, prefix: str = "") -> Paging:
        return Paging(self.visit.request.query_params, prefix)

    def url(self, path: str, **fields: object) -> str:
        """Returns the URL of a page in this workspace. Empty fields are left out.

        Names go in the query and not in the path, since a name may hold a slash or be "..".
        """
        given = {name: str(value) for name, value in fields.items() if value}
        return with_query(f"{self.site.url}/{path}", workspace=self.workspace, **given)

    async def ask(self, method: str, /, **fields: object) -> Any:
        """Calls the named RPC of AdminService for this workspace."""
        return await self.admin.ask(method, workspace=self.workspace, **fields)

    async def search(self, method: str, /, **fields: object) -> Any:
        """Like `ask`, for input that the person typed. If that is invalid, sets `error` and returns
        None.
        """
        try:
            return await self.ask(method, **fields)
        except InvalidRequest as error:
            self.error = _words.sentence(str(error))
            return None

    async def access_to(self, subjects: Iterable[str]) -> GetAdminAccessResponse:
        response: GetAdminAccessResponse = await self.ask("GetAdminAccess", users=list(subjects))
        return response

    async def labels(self) -> dict[str, str]:
        return await permission_labels(self.admin.client)

    def render(self, template: str, status: int = 200, /, **values: Any) -> Response:
        status = 400 if self.error and status == 200 else status
        values = {"screen": self, "noun": self.access.workspace_noun, "error": self.error} | values
        return render(self.visit, template, status, **values)

    def refuse(self, why: str, status: int = 403) -> Response:
        return self.render("refused.html", status, why=why)

    def done(self, url: str, notice: str) -> Response:
        return self.visit.redirect_with_notice(url, notice=notice)


class WorkspacePage:
    async def show(self, screen: Screen) -> Response:
        raise NotImplementedError

    async def submit(self, screen: Screen, form: Form) -> Response:
        raise PageError("bad_request")


class InWorkspace:
    """Serves a WorkspacePage, or says why the person may not see it."""

    def __init__(self, site: Site, page: WorkspacePage) -> None:
        self._site, self._page = site, page

    async def show(self, visit: Visit) -> Response:
        return await self._enter(visit, self._page.show)

    async def submit(self, visit: Visit, form: Form) -> Response:
        return await self._enter(visit, lambda screen: self._page.submit(screen, form))

    async def _enter(self, visit: Visit, work: Callable[[Screen], Awaitable[Response]]) -> Response:
        # There is no default workspace, so that a change cannot land in one that nobody chose.
        if not (workspace := visit.request.query_params.get("workspace")):
            return redirect(self._site.url)
        admin, screen = await self._site.admin_for(visit), None
        try:
            access = await admin.ask("GetAdminAccess", workspace=workspace)
            if access.unknown_workspace:  # otherwise a typo in the URL could create a workspace
                return render(visit, "refused.html", 404, why="No rule names this workspace.")
            return await work(screen := Screen(self._site, visit, admin, workspace, access))
        except AdminRefused as refused:
            why = _words.sentence(str(refused))
            if screen is None:
                return render(visit, "refused.html", 403, why=why)
            return screen.refuse(why)


def render(visit: Visit, template: str, status: int = 200, /, **values: Any) -> Response:
    notice = visit.notice().get("notice", "") if visit.request.method == "GET" else ""
    usual = {"screen": None, "error": "", "notice": notice}
    return visit.render(f"console/{template}", status, **usual | values)
