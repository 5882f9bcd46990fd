"""The Connected apps page."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime

from grpc import StatusCode
from starlette.responses import Response

from rolegate.client import RolegateError, Unavailable
from rolegate.client._interface import AccountClient
from rolegate.mcp._failures import logger
from rolegate.mcp.oauth._offers import BadChoice, Choice, Offer, roles_in
from rolegate.mcp.oauth._pages import Form, redirect
from rolegate.mcp.oauth._urls import Destination, Urls, with_query
from rolegate.mcp.oauth._visits import Visit
from rolegate.v1 import account_pb2 as pb
from rolegate.v1.common_pb2 import Scopes
from rolegate.v1.oauth_pb2 import Authorization
from rolegate.v1.policy_pb2 import WhoAmIResponse

_MOST_APPS = 1000  # a user's limit, so one page holds them all


@dataclass(frozen=True, slots=True, kw_only=True)
class App:
    id: str
    name: str
    destination: Destination | None  # None if it was not approved through OAuth
    workspaces: list[str]
    scopes: list[str] | None
    addresses: list[str] | None
    approved: datetime
    expires: datetime | None
    access_tokens: int
    refresh_tokens: int
    offer: Offer | None  # None while the policy cannot be read
    choice: Choice  # what it has now


class AppsPage:
    def __init__(self, client: AccountClient, urls: Urls) -> None:
        self._client = client
        self._urls = urls

    async def show(self, visit: Visit) -> Response:
        return await self._render(visit, done=visit.request.query_params.get("done", ""))

    async def submit(self, visit: Visit, form: Form) -> Response:
        app, action = form.get("app", ""), form.get("action")
        try:
            if action == "remove":
                await self._remove(visit.user, app)
            elif action == "narrow":
                await self._narrow(visit.user, app, Choice.of(form))
            else:
                raise BadChoice("not_offered")
        except BadChoice as error:
            return await self._render(visit, error=str(error), error_app=app)
        return redirect(with_query(self._urls.apps, done=action))

    async def _remove(self, user: str, app: str) -> None:
        request = pb.RevokeAppRequest(user=user, app=app, actor=user)
        if not (await self._client.call(self._client.accounts.RevokeApp, request)).changed:
            raise BadChoice("no_app")

    async def _narrow(self, user: str, app: str, choice: Choice) -> None:
        approval = (await approvals_of(self._client, user)).get(app)
        if approval is None:
            raise BadChoice("no_app")
        roles = await roles_in(self._client, user, approval.workspaces)
        scopes = Offer(roles, scopes_of(approval)).scopes(choice)
        request = pb.NarrowAppRequest(
            user=user,
            app=app,
            workspaces=choice.workspaces,
            scopes=None if scopes is None else Scopes(permissions=scopes),
            actor=user,
        )
        try:
            await self._client.call(self._client.accounts.NarrowApp, request)
        except RolegateError as error:
            if error.code is StatusCode.FAILED_PRECONDITION:  # it has just changed elsewhere
                raise BadChoice("not_offered") from None
            raise

    async def _render(
        self, visit: Visit, *, done: str = "", error: str = "", error_app: str = ""
    ) -> Response:
        approvals = (await approvals_of(self._client, visit.user)).values()
        workspaces = (name for approval in approvals for name in approval.workspaces)
        try:
            roles = await roles_in(self._client, visit.user, workspaces)
        except Unavailable as outage:
            # Removing an app needs no policy, and must not wait for one to be mended.
            logger.warning("roles could not be read: %s", outage)
            roles = {}
        apps = [_app(approval, roles) for approval in approvals]
        return visit.render(
            "apps.html",
            {"": 200, "no_app": 404}.get(error, 400),
            apps=sorted(apps, key=lambda app: app.approved, reverse=True),
            noun=next((me.workspace_noun for me in roles.values()), "workspace"),
            done=done,
            error=error,
            error_app=error_app,
        )


async def approvals_of(client: AccountClient, user: str) -> dict[str, pb.ConnectedApp]:
    request = pb.ListConnectedAppsRequest(user=user, page_size=_MOST_APPS)
    listed = await client.call(client.accounts.ListConnectedApps, request)
    return {approval.app: approval for approval in listed.apps}


def scopes_of(holder: pb.ConnectedApp | Authorization) -> list[str] | None:
    return list(holder.scopes.permissions) if holder.HasField("scopes") else None


def _app(approval: pb.ConnectedApp, roles: Mapping[str, WhoAmIResponse]) -> App:
    scopes, workspaces = scopes_of(approval), list(approval.workspaces)
    offer = Offer({name: roles[name] for name in workspaces}, scopes) if roles else None
    has = approval.HasField
    return App(
        id=approval.app,
        name=approval.name,
        destination=Destination.of(approval.redirect_uri) if approval.redirect_uri else None,
        workspaces=workspaces,
        scopes=scopes,
        addresses=list(approval.address_allowlist.addresses) if has("address_allowlist") else None,
        approved=approval.approve_time.ToDatetime(UTC),
        expires=approval.expire_time.ToDatetime(UTC) if has("expire_time") else None,
        access_tokens=approval.token_count,
        refresh_tokens=approval.refresh_token_count,
        offer=offer,
        choice=Choice(workspaces, "all", [p.name for p in offer.all.permissions] if offer else ()),
    )
