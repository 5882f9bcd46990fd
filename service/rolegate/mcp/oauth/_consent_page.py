"""The consent page, where a person chooses what an app may do, or denies it."""

from collections.abc import Sequence
from dataclasses import dataclass

from grpc import StatusCode
from starlette.responses import Response

from rolegate.client import Caller, RolegateError
from rolegate.client.interface import AccountClient
from rolegate.mcp.oauth._documents import publisher_of
from rolegate.mcp.oauth._offers import (
    MOST_WORKSPACES,
    BadChoice,
    Choice,
    Offer,
    approvals_of,
    needed_by,
    roles_in,
    scopes_of,
)
from rolegate.mcp.oauth._urls import Destination, Resource, Urls
from rolegate.pages.serving import Form, PageError, Visit, redirect
from rolegate.v1 import account_pb2 as pb
from rolegate.v1 import oauth_pb2
from rolegate.v1.common_pb2 import Scopes
from rolegate.v1.oauth_pb2 import Authorization
from rolegate.v1.policy_pb2 import WhoAmIResponse


@dataclass(frozen=True, slots=True)
class ConsentPage:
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
        offer = Offer(roles, scopes_of(asked))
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
        earlier = (await approvals_of(self._client, visit.user)).get(asked.client.id)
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
    scopes = scopes_of(approval)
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
    scopes = scopes_of(earlier)
    workspaces = [name for name in earlier.workspaces if name in offer.workspaces]
    return Choice(workspaces, offer.access_of(workspaces, scopes), scopes or ())


def _request_id(visit: Visit) -> str:
    return visit.request.query_params.get("request", "")


def _search(visit: Visit) -> str:
    return visit.request.query_params.get("search", "").strip()


def _expired_or(error: RolegateError) -> Exception:
    return PageError("expired") if error.code is StatusCode.NOT_FOUND else error
