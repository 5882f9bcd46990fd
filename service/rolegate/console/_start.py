"""The first page, on which a workspace is chosen."""

from starlette.responses import Response

from rolegate.console._admin import Operator
from rolegate.console._paging import Paging
from rolegate.console._screen import InWorkspace, Screen, Site, WorkspacePage, render
from rolegate.pages.rendering import Form, PageError, redirect
from rolegate.pages.visits import Visit


class StartPage:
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
