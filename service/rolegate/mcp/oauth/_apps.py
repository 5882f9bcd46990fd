"""The Connected apps page, where a person reviews, narrows, restores or removes their apps."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

from grpc import StatusCode
from starlette.responses import Response

from rolegate.client import RolegateError, Unavailable
from rolegate.client.interface import AccountClient
from rolegate.mcp._failures import logger
from rolegate.mcp.oauth._documents import publisher_of
from rolegate.mcp.oauth._offers import BadChoice, Choice, Offer, roles_in
from rolegate.mcp.oauth._urls import Destination, Urls
from rolegate.pages.rendering import Form, redirect
from rolegate.pages.visits import Visit
from rolegate.v1 import account_pb2 as pb
from rolegate.v1.common_pb2 import Scopes
from rolegate.v1.oauth_pb2 import Authorization
from rolegate.v1.policy_pb2 import (
    ListPermissionsRequest,
    ListPermissionsResponse,
    Permission,
    WhoAmIResponse,
)

_MOST_APPS = 1000  # the service's limit per user, so one page holds them all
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
    permissions: list[Permission]  # those of its scopes that the catalog knows
    addresses: list[str] | None
    approved: datetime
    last_token: datetime | None
    expires: datetime | None
    access_tokens: int
    refresh_tokens: int
    offer: Offer | None  # None while the policy cannot be read
    choice: Choice  # the values that its form starts with

    @property
    def signed_out(self) -> bool:
        """Whether an OAuth app has no tokens. Another kind may hold the host's own tokens."""
        return self.destination is not None and not (self.access_tokens or self.refresh_tokens)


class AppsPage:
    def __init__(self, client: AccountClient, urls: Urls) -> None:
        self._client = client
        self._urls = urls

    async def show(self, visit: Visit) -> Response:
        apps, values = await self._read(visit.user)
        if (to_remove := visit.request.query_params.get("remove")) is None:
            values |= visit.notice()
            return visit.render("apps.html", apps=list(apps.values()), **values)
        if to_remove not in apps:
            return redirect(self._urls.apps)
        return visit.render("remove.html", app=apps[to_remove], **values)

    async def submit(self, visit: Visit, form: Form) -> Response:
        app, action, choice = form.get("app", ""), form.get("action", ""), Choice.of(form)
        approvals = await approvals_of(self._client, visit.user)
        title = _titles(approvals.values()).get(app, "")
        if action == "remove":
            # On a double click the app is already gone, so take the title from the form.
            title = title or form.get("title", "")
        try:
            if not title:
                raise BadChoice("no_app")
            if action == "remove":
                await self._remove(visit.user, app)
            elif action == "narrow":
                await self._narrow(approvals[app], choice, form.getlist("shown"))
            elif action == "restore":
                await self._restore(visit.user, app, form.get("workspace", ""))
            else:
                raise BadChoice("not_offered")
        except BadChoice as error:
            typed = choice if action == "narrow" else None
            return await self._show_error(visit, app, typed, str(error))
        title = title[:_LONGEST_NOTICE_NAME]
        return visit.redirect_with_notice(self._urls.apps, done=action, done_title=title)

    async def _remove(self, user: str, app: str) -> None:
        request = pb.RevokeAppRequest(user=user, app=app, actor=user)
        await self._client.call(self._client.accounts.RevokeApp, request)

    async def _restore(self, user: str, app: str, workspace: str) -> None:
        request = pb.RestoreAppRequest(user=user, app=app, workspace=workspace, actor=user)
        try:
            await self._client.call(self._client.accounts.RestoreApp, request)
        except RolegateError as error:
            if error.code is StatusCode.FAILED_PRECONDITION:
                raise BadChoice("not_offered") from None
            raise

    async def _narrow(self, approval: pb.ConnectedApp, choice: Choice, shown: list[str]) -> None:
        """Narrows the app, but keeps any workspace that it gained after the form was shown."""
        roles = await roles_in(self._client, approval.user, approval.workspaces)
        offer = Offer(roles, scopes_of(approval))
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
        try:
            await self._client.call(self._client.accounts.NarrowApp, request)
        except RolegateError as error:
            if error.code is StatusCode.FAILED_PRECONDITION:  # changed by another request
                raise BadChoice("not_offered") from None
            raise

    async def _show_error(
        self, visit: Visit, app: str, choice: Choice | None, error: str
    ) -> Response:
        apps, values = await self._read(visit.user)
        values |= {"error": error}
        if app in apps:
            apps[app] = replace(apps[app], choice=choice or apps[app].choice)
            values |= {"error_app": app}
        status = 404 if error == "no_app" else 400
        return visit.render("apps.html", status, apps=list(apps.values()), **values)

    async def _read(self, user: str) -> tuple[dict[str, App], dict[str, Any]]:
        """Returns the person's apps in display order, and the templates' other values."""
        approvals = (await approvals_of(self._client, user)).values()
        workspaces = (name for approval in approvals for name in approval.workspaces)
        try:
            roles = await roles_in(self._client, user, workspaces)
            catalog = await self._client.call(
                self._client.policy.ListPermissions, ListPermissionsRequest()
            )
        except Unavailable as outage:
            # Removing an app needs no policy, so the page must work while the policy is unreadable.
            logger.warning("roles could not be read: %s", outage)
            roles, catalog = {}, ListPermissionsResponse()
        titles = _titles(approvals)
        apps = [_app(found, titles[found.app], roles, catalog.permissions) for found in approvals]
        apps.sort(key=lambda app: (not app.signed_out, app.approved), reverse=True)
        return {app.id: app for app in apps}, {
            "noun": next((me.workspace_noun for me in roles.values()), "workspace"),
            "most_workspaces": max((len(app.workspaces) for app in apps), default=0),
            **dict.fromkeys(("done", "done_title", "error", "error_app"), ""),
        }


async def approvals_of(client: AccountClient, user: str) -> dict[str, pb.ConnectedApp]:
    request = pb.ListConnectedAppsRequest(user=user, page_size=_MOST_APPS)
    listed = await client.call(client.accounts.ListConnectedApps, request)
    return {approval.app: approval for approval in listed.apps}


def scopes_of(holder: pb.ConnectedApp | Authorization) -> list[str] | None:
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
    catalog: Collection[Permission],
) -> App:
    scopes, workspaces = scopes_of(approval), list(approval.workspaces)
    offer = Offer({name: roles[name] for name in workspaces}, scopes) if roles else None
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
        offer=offer,
        choice=Choice(workspaces, "all", [p.name for p in offer.all.permissions] if offer else ()),
    )
