"""The pages on which a person decides what their apps may do."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

from grpc import StatusCode
from starlette.responses import Response

from rolegate.client import Caller, RolegateError, Unavailable
from rolegate.client.interface import AccountClient
from rolegate.mcp._failures import logger
from rolegate.mcp.oauth._documents import publisher_of
from rolegate.mcp.oauth._offers import (
    MOST_WORKSPACES,
    BadChoice,
    Choice,
    Offer,
    needed_by,
    roles_in,
)
from rolegate.mcp.oauth._urls import Destination, Resource, Urls
from rolegate.pages.serving import Form, PageError, Visit, redirect
from rolegate.pages.urls import with_query
from rolegate.v1 import account_pb2 as pb
from rolegate.v1 import oauth_pb2, policy_pb2
from rolegate.v1.common_pb2 import Scopes
from rolegate.v1.oauth_pb2 import Authorization
from rolegate.v1.policy_pb2 import WhoAmIResponse

_MOST_APPS = 1000  # the service's limit per user, so one page holds them all
_APPS_SHOWN = 25
_LONGEST_NOTICE_NAME = 120  # so that the notice fits in a cookie


@dataclass(frozen=True, slots=True, kw_only=True)
class App:
    """One connected app, as the templates see it."""

    id: str
    name: str
    title: str  # its name, with part of its id if another of the person's apps has that name
    publisher: str | None
    destination: Destination | None  # None if it was not approved through OAuth
    workspaces: list[str]
    held: dict[str, datetime]  # the workspaces in which it is on hold, and since when
    scopes: list[str] | None
    permissions: list[policy_pb2.Permission]  # those of its scopes that the catalog knows
    addresses: list[str] | None
    approved: datetime
    last_token: datetime | None
    expires: datetime | None
    access_tokens: int
    refresh_tokens: int
    signed_out: bool
    offer: Offer | None  # None while the policy cannot be read
    choice: Choice  # the values that its form starts with


@dataclass(frozen=True, slots=True)
class AppsPage:
    """The Connected apps page, where a person narrows, restores or removes their apps."""

    _client: AccountClient
    _urls: Urls

    async def show(self, visit: Visit) -> Response:
        query = visit.request.query_params
        to_remove = query.get("remove")
        apps, values = await self._read(visit.user, to_remove or query.get("app", ""))
        if to_remove is None:
            values |= visit.notice()
            return visit.render("apps.html", apps=list(apps.values()), **values)
        if to_remove not in apps:
            return redirect(self._urls.apps)
        return visit.render("remove.html", app=apps[to_remove], **values)

    async def submit(self, visit: Visit, form: Form) -> Response:
        app, action, choice = form.get("app", ""), form.get("action", ""), Choice.of(form)
        user, typed = visit.user, choice if action == "narrow" else None
        approvals = await _approvals_of(self._client, user)
        title = _titles(approvals.values()).get(app, "")
        if action == "remove":
            # On a double click the app is already gone, so take the title from the form.
            title = title or form.get("title", "")
        try:
            if not title:
                raise BadChoice("no_app")
            if action == "remove":
                revoke = pb.RevokeAppRequest(user=user, app=app, actor=user)
                await self._client.call(self._client.accounts.RevokeApp, revoke)
            elif action == "narrow":
                await self._narrow(approvals[app], choice, form.getlist("shown"))
            elif action == "restore":
                workspace = form.get("workspace", "")
                restore = pb.RestoreAppRequest(user=user, app=app, workspace=workspace, actor=user)
                await self._client.call(self._client.accounts.RestoreApp, restore)
            else:
                raise BadChoice("not_offered")
        except BadChoice as error:
            return await self._show_error(visit, app, typed, str(error))
        except RolegateError as error:
            if error.code is not StatusCode.FAILED_PRECONDITION:
                raise
            # The app has changed since the form was shown, or the person has lost the workspace.
            return await self._show_error(visit, app, typed, "not_offered")
        title = title[:_LONGEST_NOTICE_NAME]
        stays_in_place = action != "remove" and len(approvals) > _APPS_SHOWN
        back = with_query(self._urls.apps, app=app) if stays_in_place else self._urls.apps
        return visit.redirect_with_notice(back, done=action, done_title=title)

    async def _narrow(self, approval: pb.ConnectedApp, choice: Choice, shown: list[str]) -> None:
        """Narrows the app, but keeps any workspace that it gained after the form was shown."""
        roles = await roles_in(self._client, approval.user, approval.workspaces)
        offer = Offer(roles, _scopes_of(approval), await _all_permissions(self._client))
        # On a double click, the form still ticks permissions that the first click removed.
        ticked = offer.by_new_names(choice.permissions)
        left = [p.name for p in offer.all.permissions if p.name in ticked]
        scopes = offer.scopes(replace(choice, permissions=left))
        unseen = [name for name in approval.workspaces if shown and name not in shown]
        request = pb.NarrowAppRequest(
            user=approval.user,
            app=approval.app,
            workspaces=[*dict.fromkeys([*choice.workspaces, *unseen])],
            scopes=None if scopes is None else Scopes(permissions=scopes),
            actor=approval.user,
        )
        await self._client.call(self._client.accounts.NarrowApp, request)

    async def _show_error(
        self, visit: Visit, app: str, choice: Choice | None, error: str
    ) -> Response:
        apps, values = await self._read(visit.user, app)
        values |= {"error": error, "error_app": app if app in apps else ""}
        if choice and app in apps:
            apps[app] = replace(apps[app], choice=choice)
        status = 404 if error == "no_app" else 400
        return visit.render("apps.html", status, apps=list(apps.values()), **values)

    async def _read(self, user: str, wanted: str) -> tuple[dict[str, App], dict[str, Any]]:
        """Returns the page of apps that has `wanted`, or the first, and the other values."""
        approvals = list((await _approvals_of(self._client, user)).values())
        approvals.sort(key=lambda one: (_is_signed_out(one), -one.approve_time.ToMicroseconds()))
        place = next((n for n, one in enumerate(approvals) if one.app == wanted), 0)
        start = place - place % _APPS_SHOWN
        shown = approvals[start : start + _APPS_SHOWN]
        workspaces = (name for approval in shown for name in approval.workspaces)
        try:
            roles = await roles_in(self._client, user, workspaces)
            catalog = await _all_permissions(self._client)
        except Unavailable as outage:
            # Removing an app needs no policy, so the page must work while the policy is unreadable.
            logger.warning("roles could not be read: %s", outage)
            roles, catalog = {}, ()
        titles = _titles(approvals)
        apps = [_app(found, titles[found.app], roles, catalog) for found in shown]
        return {app.id: app for app in apps}, {
            "other_pages": [
                (title, with_query(self._urls.apps, app=approvals[first].app))
                for title, first in (("Previous", start - 1), ("Next", start + _APPS_SHOWN))
                if 0 <= first < len(approvals)
            ],
            "noun": next((me.workspace_noun for me in roles.values()), "workspace"),
            "most_workspaces": max((len(app.workspaces) for app in apps), default=0),
            **dict.fromkeys(("done", "done_title", "error", "error_app"), ""),
        }


async def _approvals_of(client: AccountClient, user: str) -> dict[str, pb.ConnectedApp]:
    request = pb.ListConnectedAppsRequest(user=user, page_size=_MOST_APPS)
    listed = await client.call(client.accounts.ListConnectedApps, request)
    return {approval.app: approval for approval in listed.apps}


async def _all_permissions(client: AccountClient) -> Collection[policy_pb2.Permission]:
    request = policy_pb2.ListPermissionsRequest()
    listed = await client.call(client.policy.ListPermissions, request)
    return list(listed.permissions)


def _is_signed_out(approval: pb.ConnectedApp) -> bool:
    """Returns whether an OAuth app has no tokens. Another kind may hold the host's own tokens."""
    return bool(approval.redirect_uri and not approval.token_count + approval.refresh_token_count)


def _scopes_of(holder: pb.ConnectedApp | Authorization) -> list[str] | None:
    return list(holder.scopes.permissions) if holder.HasField("scopes") else None


def _titles(approvals: Collection[pb.ConnectedApp]) -> dict[str, str]:
    named = Counter(approval.name.casefold() for approval in approvals)

    def title(app: str, name: str) -> str:
        if name and named[name.casefold()] > 1:
            # The id of a client that registered itself is long and random.
            return f"{name} ({app[-6:] if app.startswith('client_') else app})"
        return name or app

    return {approval.app: title(approval.app, approval.name) for approval in approvals}


def _app(
    approval: pb.ConnectedApp,
    title: str,
    roles: Mapping[str, WhoAmIResponse],
    catalog: Collection[policy_pb2.Permission],
) -> App:
    scopes, workspaces = _scopes_of(approval), list(approval.workspaces)
    offer = Offer({name: roles[name] for name in workspaces}, scopes, catalog) if roles else None
    has = approval.HasField
    return App(
        id=approval.app,
        name=approval.name,
        title=title,
        publisher=publisher_of(approval.app) if approval.redirect_uri else None,
        destination=Destination.of(approval.redirect_uri) if approval.redirect_uri else None,
        workspaces=workspaces,
        held={hold.workspace: hold.time.ToDatetime(UTC) for hold in approval.holds},
        scopes=scopes,
        permissions=[permission for permission in catalog if permission.name in (scopes or ())],
        addresses=list(approval.address_allowlist.addresses) if has("address_allowlist") else None,
        approved=approval.approve_time.ToDatetime(UTC),
        last_token=approval.last_token_time.ToDatetime(UTC) if has("last_token_time") else None,
        expires=approval.expire_time.ToDatetime(UTC) if has("expire_time") else None,
        access_tokens=approval.token_count,
        refresh_tokens=approval.refresh_token_count,
        signed_out=_is_signed_out(approval),
        offer=offer,
        choice=Choice(workspaces, "all", [p.name for p in offer.all.permissions] if offer else ()),
    )


@dataclass(frozen=True, slots=True)
class ConsentPage:
    """The consent page, where a person chooses what an app may do, or denies it."""

    _client: AccountClient
    _urls: Urls

    async def show(self, visit: Visit) -> Response:
        return await self._render(visit, await self._authorization(visit))

    async def submit(self, visit: Visit, form: Form) -> Response:
        # On a double click the browser discards the first response, so a repeat must succeed too.
        request_id, repeat_key = _request_id(visit), visit.csrf_token
        asked, choice = await self._authorization(visit, repeat_key), Choice.of(form)
        try:
            if form.get("decision") == "allow":
                answer = {"code": await self._approve(visit, asked, choice)}
            else:
                denial = oauth_pb2.DenyAuthorizationRequest(id=request_id, repeat_key=repeat_key)
                await self._client.call(self._client.oauth.DenyAuthorization, denial)
                answer = {"error": "access_denied"}
        except BadChoice as error:
            return await self._render(visit, asked, choice, str(error))
        except RolegateError as error:
            if error.code is StatusCode.FAILED_PRECONDITION:  # the user just lost a workspace
                return await self._render(visit, asked, choice, "not_offered")
            if error.reason == "TOO_MANY_APPS":
                raise PageError("too_many_apps") from None
            raise _expired_or(error) from None
        state = asked.state if asked.HasField("state") else None
        return redirect(self._urls.answer(asked.redirect_uri, **answer, state=state))

    async def _approve(self, visit: Visit, asked: Authorization, choice: Choice) -> str:
        offer, _ = await self._offer(visit, asked, choice.workspaces)
        scopes = offer.scopes(choice)
        if scopes is None and offer.limited:
            scopes = offer.held(choice.workspaces, [p.name for p in offer.all.permissions])
        request = oauth_pb2.ApproveAuthorizationRequest(
            id=_request_id(visit),
            user=visit.user,
            workspaces=choice.workspaces,
            scopes=None if scopes is None else Scopes(permissions=scopes),
            repeat_key=visit.csrf_token,
            keep_other_resources=self._urls.many,
            actor=visit.user,
        )
        if scopes is None:
            request.whole_role = True
        return (await self._client.call(self._client.oauth.ApproveAuthorization, request)).code

    async def _authorization(self, visit: Visit, repeat_key: str = "") -> Authorization:
        request = oauth_pb2.GetAuthorizationRequest(id=_request_id(visit), repeat_key=repeat_key)
        try:
            found = await self._client.call(self._client.oauth.GetAuthorization, request)
        except RolegateError as error:
            raise _expired_or(error) from None
        self._resource(found.authorization)
        return found.authorization

    def _resource(self, asked: Authorization) -> Resource:
        """Rejects a request that was made to another MCP server which shares the service."""
        resource = self._urls.resource_at(asked.resource)
        if resource is None or resource.url != asked.resource:
            raise PageError("expired")
        return resource

    async def _offer(
        self, visit: Visit, asked: Authorization, ticked: Sequence[str]
    ) -> tuple[Offer, WhoAmIResponse]:
        """Returns what the user can give the app, and their memberships that count here.

        Each workspace costs a request, so it offers those that are ticked and the first that match
        the page's search.
        """
        user, search = visit.user, _search(visit).casefold()
        me, resource = await self._client.who_am_i(Caller(user)), self._resource(asked)
        held = [each for each in me.memberships if resource.workspace in ("", each.workspace)]
        me = WhoAmIResponse(memberships=held, workspace_noun=me.workspace_noun)
        usable = [each.workspace for each in held if not each.suspended]
        found = [name for name in usable if search in name.casefold()] or usable
        offered = {*found[:MOST_WORKSPACES], *ticked[:MOST_WORKSPACES]}
        roles = await roles_in(self._client, user, filter(offered.__contains__, usable))
        offer = Offer(roles, _scopes_of(asked))
        if resource.server:
            prefix, needed = f"{resource.server}/", set[str]()
            for workspace in roles:
                needed |= await needed_by(self._client, user, workspace, prefix)
            ceiling = [p.name for p in offer.all.permissions if p.name in needed]
            offer = Offer(roles, ceiling, prefix=prefix)
        return offer, me

    async def _render(
        self, visit: Visit, asked: Authorization, choice: Choice | None = None, error: str = ""
    ) -> Response:
        earlier = (await _approvals_of(self._client, visit.user)).get(asked.client.id)
        ticked = choice.workspaces if choice else earlier.workspaces if earlier else ()
        offer, me = await self._offer(visit, asked, ticked)
        suspended = [each.workspace for each in me.memberships if each.suspended]
        held = [hold.workspace for hold in earlier.holds] if earlier else []
        if earlier and self._urls.many and not _reaches(earlier, offer):
            earlier = None  # it was for another endpoint
        return visit.render(
            "consent.html",
            400 if error else 200,
            name=asked.client.name,
            publisher=publisher_of(asked.client.id),
            most_workspaces=len(offer.workspaces),
            destination=Destination.of(asked.redirect_uri),
            noun=me.workspace_noun,
            offer=offer,
            choice=choice or _suggestion(offer, earlier),
            approved_before=earlier is not None,
            endpoint=self._resource(asked) if self._urls.many else None,
            held=held,
            not_offered=len(me.memberships) - len(suspended) - len(offer.workspaces),
            search=_search(visit),
            suspended=suspended,
            would_lose=[name for name in suspended if earlier and name in earlier.workspaces],
            error=error,
        )


def _reaches(approval: pb.ConnectedApp, offer: Offer) -> bool:
    """Returns whether the approval has any of the offer's workspaces, and of its permissions."""
    scopes = _scopes_of(approval)
    overlaps = scopes is None or any(p.name in scopes for p in offer.all.permissions)
    return overlaps and not offer.workspaces.keys().isdisjoint(approval.workspaces)


def _suggestion(offer: Offer, earlier: pb.ConnectedApp | None) -> Choice:
    """Preselects the person's earlier choice, or else read-only access to one workspace."""
    if earlier is None:
        only_reads = all(permission.read_only for permission in offer.all.permissions)
        fallback = "all" if offer.limited and only_reads else "some"
        first = next(iter(offer.workspaces), "")
        if offer.reading_opens_no_tool:
            return Choice([first], "")  # more than reading is never chosen for them
        return Choice([first], "read" if offer.read else fallback)
    scopes = _scopes_of(earlier)
    workspaces = [name for name in earlier.workspaces if name in offer.workspaces]
    return Choice(workspaces, offer.access_of(workspaces, scopes), scopes or ())


def _request_id(visit: Visit) -> str:
    return visit.request.query_params.get("request", "")


def _search(visit: Visit) -> str:
    return visit.request.query_params.get("search", "").strip()


def _expired_or(error: RolegateError) -> Exception:
    return PageError("expired") if error.code is StatusCode.NOT_FOUND else error
