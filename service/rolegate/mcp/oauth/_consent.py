"""The consent page, where a person chooses what an app may do, or denies it."""

from grpc import StatusCode
from starlette.responses import Response

from rolegate.client import Caller, RolegateError
from rolegate.client.interface import AccountClient
from rolegate.mcp.oauth._apps import approvals_of, scopes_of
from rolegate.mcp.oauth._documents import publisher_of
from rolegate.mcp.oauth._offers import BadChoice, Choice, Offer, roles_in
from rolegate.mcp.oauth._urls import Destination, Urls
from rolegate.pages.rendering import Form, PageError, redirect
from rolegate.pages.visits import Visit
from rolegate.v1 import oauth_pb2 as pb
from rolegate.v1.account_pb2 import ConnectedApp
from rolegate.v1.common_pb2 import Scopes


class ConsentPage:
    def __init__(self, client: AccountClient, urls: Urls) -> None:
        self._client = client
        self._urls = urls

    async def show(self, visit: Visit) -> Response:
        return await self._render(visit, await self._authorization(visit))

    async def submit(self, visit: Visit, form: Form) -> Response:
        # On a double click the browser discards the first response, so a repeat must succeed too.
        repeat_key = visit.csrf_token
        asked, choice = await self._authorization(visit, repeat_key), Choice.of(form)
        try:
            if form.get("decision") == "allow":
                answer = {"code": await self._approve(visit, asked, choice, repeat_key)}
            else:
                denial = pb.DenyAuthorizationRequest(id=_request_id(visit), repeat_key=repeat_key)
                await self._client.call(self._client.oauth.DenyAuthorization, denial)
                answer = {"error": "access_denied"}
        except BadChoice as error:
            return await self._render(visit, asked, choice, str(error))
        except RolegateError as error:
            if error.code is StatusCode.FAILED_PRECONDITION:  # the user just left a workspace
                return await self._render(visit, asked, choice, "not_offered")
            if error.reason == "TOO_MANY_APPS":
                raise PageError("too_many_apps") from None
            raise _expired_or(error) from None
        state = asked.state if asked.HasField("state") else None
        return redirect(self._urls.answer(asked.redirect_uri, **answer, state=state))

    async def _approve(
        self, visit: Visit, asked: pb.Authorization, choice: Choice, repeat_key: str
    ) -> str:
        offer, _ = await self._offer(visit.user, asked)
        scopes = offer.scopes(choice)
        if scopes is None and offer.limited:
            scopes = offer.held(choice.workspaces, asked.scopes.permissions)
        request = pb.ApproveAuthorizationRequest(
            id=_request_id(visit),
            user=visit.user,
            workspaces=choice.workspaces,
            repeat_key=repeat_key,
            actor=visit.user,
        )
        if scopes is None:
            request.whole_role = True
        else:
            request.scopes.CopyFrom(Scopes(permissions=scopes))
        return (await self._client.call(self._client.oauth.ApproveAuthorization, request)).code

    async def _authorization(self, visit: Visit, repeat_key: str = "") -> pb.Authorization:
        request = pb.GetAuthorizationRequest(id=_request_id(visit), repeat_key=repeat_key)
        try:
            found = await self._client.call(self._client.oauth.GetAuthorization, request)
        except RolegateError as error:
            raise _expired_or(error) from None
        # Reject a request that was made to another MCP server which shares the service.
        if found.authorization.resource != self._urls.resource:
            raise PageError("expired")
        return found.authorization

    async def _offer(self, user: str, asked: pb.Authorization) -> tuple[Offer, str]:
        """Returns what the user can give the app, and the catalog's word for a workspace."""
        me = await self._client.who_am_i(Caller(user))
        roles = await roles_in(self._client, user, (each.workspace for each in me.memberships))
        return Offer(roles, scopes_of(asked)), me.workspace_noun

    async def _render(
        self, visit: Visit, asked: pb.Authorization, choice: Choice | None = None, error: str = ""
    ) -> Response:
        offer, noun = await self._offer(visit.user, asked)
        earlier = (await approvals_of(self._client, visit.user)).get(asked.client.id)
        return visit.render(
            "consent.html",
            400 if error else 200,
            name=asked.client.name,
            publisher=publisher_of(asked.client.id),
            most_workspaces=len(offer.workspaces),
            destination=Destination.of(asked.redirect_uri),
            noun=noun,
            offer=offer,
            choice=choice or _suggestion(offer, earlier),
            approved_before=earlier is not None,
            held=[hold.workspace for hold in earlier.holds] if earlier else [],
            error=error,
        )


def _suggestion(offer: Offer, earlier: ConnectedApp | None) -> Choice:
    """Preselects the person's earlier choice, or else read-only access to one workspace."""
    if earlier is None:
        fallback = "all" if offer.limited and _only_reads(offer) else "some"
        first = next(iter(offer.workspaces), "")
        return Choice([first], "read" if offer.read else fallback)
    scopes = scopes_of(earlier)
    workspaces = [name for name in earlier.workspaces if name in offer.workspaces]
    return Choice(workspaces, offer.access_of(workspaces, scopes), scopes or ())


def _only_reads(offer: Offer) -> bool:
    return all(permission.read_only for permission in offer.all.permissions)


def _request_id(visit: Visit) -> str:
    return visit.request.query_params.get("request", "")


def _expired_or(error: RolegateError) -> Exception:
    return PageError("expired") if error.code is StatusCode.NOT_FOUND else error
