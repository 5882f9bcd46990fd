"""The Connected apps page, where a person narrows, restores or removes their apps."""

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
from rolegate.mcp.oauth._offers import (
    BadChoice,
    Choice,
    Offer,
    approvals_of,
    roles_in,
    scopes_of,
)
from rolegate.mcp.oauth._urls import Destination, Urls
from rolegate.pages.serving import Form, Visit, redirect
from rolegate.pages.urls import with_query
from rolegate.v1 import account_pb2 as pb
from rolegate.v1 import policy_pb2
from rolegate.v1.common_pb2 import Scopes
from rolegate.v1.policy_pb2 import WhoAmIResponse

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
        approvals = await approvals_of(self._client, user)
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
        offer = Offer(roles, scopes_of(approval), await _all_permissions(self._client))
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
        approvals = list((await approvals_of(self._client, user)).values())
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


async def _all_permissions(client: AccountClient) -> Collection[policy_pb2.Permission]:
    request = policy_pb2.ListPermissionsRequest()
    listed = await client.call(client.policy.ListPermissions, request)
    return list(listed.permissions)


def _is_signed_out(approval: pb.ConnectedApp) -> bool:
    """Returns whether an OAuth app has no tokens. Another kind may hold the host's own tokens."""
    return bool(approval.redirect_uri and not approval.token_count + approval.refresh_token_count)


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
    scopes, workspaces = scopes_of(approval), list(approval.workspaces)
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
