"""What the console's pages share: paging, requests to the service, and the `Screen`."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Concatenate, ParamSpec, TypeVar
from urllib.parse import urlencode

from starlette.datastructures import QueryParams
from starlette.responses import Response

from rolegate.client import AdminRefused, Caller, InvalidRequest
from rolegate.client.interface import AdminClient
from rolegate.client.paging import MAX_PAGE_SIZE
from rolegate.client.requests import admin_request, fill_caller
from rolegate.common.profiles import mentions
from rolegate.console import _words
from rolegate.pages.serving import Visit, redirect
from rolegate.pages.urls import with_query
from rolegate.v1 import policy_pb2
from rolegate.v1.common_pb2 import Profile
from rolegate.v1.workspace_pb2 import GetAdminAccessResponse, ObjectKind

PAGE = 25
_P = ParamSpec("_P")
_T = TypeVar("_T")
_TIMEOUT = 30.0  # a change to a large group takes longer than a check may
# The service's page tokens lead only forward, so the URL keeps those of the last few pages.
_REMEMBERED = 8
# (title, path, admin task). A hidden tab protects nothing: the service checks every request.
_TABS = (
    ("Members", "members", "view"),
    ("Roles", "roles", "view"),
    ("Keys and apps", "keys", "credentials"),
    ("Approvals", "approvals", None),
    ("Activity", "activity", "audit"),
    ("Why?", "why", "view"),
    ("Servers", "servers", "view"),
)


class Paging:
    """Keeps a list's page and search text in the URL. A second list needs a `prefix`."""

    def __init__(self, query: QueryParams, prefix: str = "") -> None:
        self.search_field, self._field = f"{prefix}search", f"{prefix}page"
        self.search = query.get(self.search_field, "").strip()
        self._trail = query.getlist(self._field)
        self._kept = [
            pair for pair in query.multi_items() if pair[0] not in (self._field, "ticked")
        ]
        self._next = ""

    @property
    def token(self) -> str:
        return self._trail[-1] if self._trail else ""

    @property
    def other_fields(self) -> list[tuple[str, str]]:
        """The query's other fields, which the search form must keep."""
        return [(name, value) for name, value in self._kept if name != self.search_field]

    def fields(self, size: int = PAGE) -> dict[str, Any]:
        """Returns the search and paging fields of a list request."""
        return {"search": self.search, "page_size": size, "page_token": self.token}

    def note(self, response: _T) -> _T:
        """Remembers the response's `next_page_token`, and returns the response."""
        self._next = getattr(response, "next_page_token", "")
        return response

    def of(self, items: Iterable[_T], key: Callable[[_T], str]) -> list[_T]:
        """Returns the current page of a list that the service does not page itself."""
        search = self.search.casefold()
        later = (one for one in items if key(one) > self.token and search in key(one).casefold())
        found = sorted(later, key=key)
        self._next = key(found[PAGE - 1]) if len(found) > PAGE else ""
        return found[:PAGE]

    def links(self) -> list[tuple[str, str]]:
        trail, links = self._trail, []
        if trail:
            links.append(("First page", self._url([])))
        if len(trail) > 1:
            links.append(("Previous", self._url(trail[:-1])))
        if self._next:
            links.append(("Next", self._url([*trail, self._next][-_REMEMBERED:])))
        return links

    def _url(self, trail: list[str]) -> str:
        return "?" + urlencode([*self._kept, *((self._field, token) for token in trail)])


@dataclass(frozen=True, slots=True)
class Admin:
    """Sends each request on behalf of `caller`, so the service applies that caller's rights.

    An `operator` has the full rights of the client's token, and is only named in the history.
    """

    client: AdminClient
    caller: Caller
    operator: bool = False

    async def ask(self, method: str, /, **fields: object) -> Any:
        return await self.send(admin_request(method, **fields))

    async def send(self, request: Any) -> Any:
        """Calls the RPC of AdminService that takes this type of request."""
        if not self.operator:
            request.ClearField("on_behalf_of")  # a request for several pages is sent several times
            fill_caller(request.on_behalf_of, self.caller)
        elif hasattr(request, "actor"):
            request.actor = self.caller.user
        method = getattr(self.client.admin, request.DESCRIPTOR.name.removesuffix("Request"))
        return await self.client.call(method, request, timeout=_TIMEOUT)


async def permission_labels(client: AdminClient) -> dict[str, str]:
    listed = await client.call(client.policy.ListPermissions, policy_pb2.ListPermissionsRequest())
    return _words.labels_of(listed.permissions)


@dataclass(frozen=True, slots=True)
class Site:
    """Where and how the pages are mounted. See `Console`."""

    url: str
    admin_for: Callable[[Visit], Awaitable[Admin]]
    invite_url: str = ""
    invites: bool = False  # whether the console makes invitation links, and has their page
    knows_emails: bool = False  # whether the host tells it people's verified emails
    adds_anyone: bool = False  # even people who have not accepted an invitation
    has_servers: bool = False  # whether it has the gateway's Servers page

    def in_workspace(
        self, page: Callable[Concatenate["Screen", _P], Awaitable[Response]]
    ) -> Callable[Concatenate[Visit, _P], Awaitable[Response]]:
        """Wraps a workspace's page, to give it a Screen or say why the person may not see it."""

        async def enter(visit: Visit, /, *given: _P.args, **named: _P.kwargs) -> Response:
            # There is no default workspace, so that a change cannot land in one that nobody chose.
            if not (workspace := visit.request.query_params.get("workspace")):
                return redirect(self.url)
            admin, screen = await self.admin_for(visit), None
            try:
                access = await admin.ask("GetAdminAccess", workspace=workspace, omit_grants=True)
                if access.unknown_workspace:  # otherwise a typo in the URL could create a workspace
                    return render(visit, "refused.html", 404, why="No rule names this workspace.")
                screen = Screen(self, visit, admin, workspace, access)
                return await page(screen, *given, **named)
            except AdminRefused as refused:
                why = _words.sentence(refused)
                return screen.refuse(why) if screen else render(visit, "refused.html", 403, why=why)

        return enter


@dataclass(slots=True)
class Screen:
    """One request for a workspace's page: who the admin is, and what they may do there.

    Templates get it as `screen`, including the templates that a host application replaces.
    """

    site: Site
    visit: Visit
    admin: Admin
    workspace: str
    access: GetAdminAccessResponse  # its `objects` and `groups` are empty until `offer`
    error: str = ""  # what is wrong with the form or the search that was sent
    # The names and emails in every answer so far, by user. The macro `person` shows them.
    profiles: dict[str, Profile] = field(default_factory=dict)
    # For each name in the form that is nearly someone's, whom it may stand for.
    lookalikes: Mapping[str, Sequence[str]] = field(default_factory=dict)

    @property
    def tabs(self) -> list[tuple[str, str]]:
        exists = {"servers": self.site.has_servers, "approvals": self.access.has_approvals}
        return [
            (title, path)
            for title, path, task in _TABS
            if exists.get(path, True) and task in (None, *self.access.tasks)
        ]

    @property
    def object_kinds(self) -> Sequence[ObjectKind]:
        """The kinds that a role can be granted: all but "address"."""
        return self.access.kinds[1:]

    @property
    def may_view(self) -> bool:
        return "view" in self.access.tasks

    def group_in(self, subject: str) -> str:
        """Returns NAME for "group:NAME", or "" for a user."""
        is_group = self.access.has_groups and subject.startswith(_words.GROUP)
        return subject.removeprefix(_words.GROUP) if is_group else ""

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

    def request(self, method: str, /, **fields: object) -> Any:
        """Returns a request about this workspace, for the named RPC of AdminService."""
        request = admin_request(method, **{"workspace": self.workspace} | fields)
        if hasattr(request, "known_people_only"):
            request.known_people_only = not self.site.adds_anyone
        return request

    async def ask(self, method: str, /, **fields: object) -> Any:
        response = await self.admin.send(self.request(method, **fields))
        for user, item, name in mentions(response):
            if item.HasField(name):
                self.profiles[user] = getattr(item, name)
        return response

    async def offer(self, subjects: Sequence[str] = ()) -> None:
        """Completes `access` with the grants, and those of these groups, that they may give."""
        self.access = await self.ask("GetAdminAccess", users=subjects)

    async def locked(self, users: Sequence[str]) -> Sequence[str]:
        """Returns those of the people who have more access than the admin."""
        access = await self.ask("GetAdminAccess", users=users, omit_grants=True)
        return list(access.beyond_own_access)

    async def changeable(self, users: Sequence[str]) -> list[str]:
        """Returns those of the people whose roles and grants the admin may change."""
        if not (users and self.may_change("members")):
            return []
        locked = await self.locked(users)
        return [user for user in users if user not in locked]

    async def look_up(self, users: Iterable[str]) -> None:
        """Adds to `profiles` some people whom an answer named without their profiles."""
        wanted = [user for user in dict.fromkeys(users) if user not in self.profiles][
            :MAX_PAGE_SIZE
        ]
        if wanted and self.may_view:
            with suppress(InvalidRequest):  # an id that was typed may be invalid
                await self.ask("ListPeople", users=wanted, page_size=MAX_PAGE_SIZE)

    async def people_like(self, typed: str) -> Any:
        """Returns whom the admin may have meant, if they typed a name or an email for an id.

        The admin must pick one, since anyone can take another person's id as their name.
        """
        if typed and self.may_view:
            with suppress(InvalidRequest):
                found = (await self.ask("ListPeople", search=typed, page_size=PAGE)).people
                return [] if any(one.user == typed for one in found) else found
        return []

    async def search(self, method: str, /, **fields: object) -> Any:
        """Like `ask`, for input that was typed. If it is invalid, sets `error` and returns None."""
        try:
            return await self.ask(method, **fields)
        except InvalidRequest as error:
            self.error = _words.sentence(error)
            return None

    async def items(self, paging: Paging, method: str, field: str, /, **fields: object) -> Any:
        """Returns the items on the current page of a list, which the response has in `field`."""
        listed = await self.search(method, **paging.fields(), **fields)
        return getattr(paging.note(listed), field) if listed else []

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


def render(visit: Visit, template: str, status: int = 200, /, **values: Any) -> Response:
    answers_post = visit.request.method == "POST"  # then layout.html has a script
    notice = "" if answers_post else visit.notice().get("notice", "")
    usual = {"screen": None, "error": "", "notice": notice, "scripts": answers_post}
    return visit.render(f"console/{template}", status, **usual | values)
