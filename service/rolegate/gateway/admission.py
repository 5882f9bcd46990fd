"""Once SCIM provisions a workspace, the gateway admits only the people whom SCIM has listed.

Otherwise anyone at the provider whose token names a group with a role would get in, although the
company never assigned them, and so would never deactivate them either.
"""

from collections.abc import Callable
from time import monotonic
from typing import Any

from grpc import StatusCode

from rolegate.client import AdminRefused, Caller, Decision, InvalidRequest, RolegateError
from rolegate.client.interface import AccountClient, AdminClient
from rolegate.mcp._failures import Refused, is_permitted, refused
from rolegate.mcp.guard.requesters import one_workspace_only
from rolegate.mcp.proxy.transport.tokens import REMEMBERED_FOR
from rolegate.v1.account_pb2 import (
    CreateApiKeyRequest,
    ListApiKeysRequest,
    ListConnectedAppsRequest,
)
from rolegate.v1.policy_pb2 import WhoAmIRequest, WhoAmIResponse
from rolegate.v1.profile_pb2 import GetProvisioningRequest

_NOT_PROVISIONED = "your identity provider has not given you access here"
_MOST_REMEMBERED = 100_000


async def admission_refusal(client: AccountClient, user: str, workspace: str) -> Refused | None:
    """Returns why the user may not enter the workspace, if so. Raises RolegateError."""
    request = GetProvisioningRequest(workspace=workspace, user=user)
    try:
        found = await client.call(client.accounts.GetProvisioning, request)
    except InvalidRequest as error:
        return refused("not_a_member", str(error))
    if found.workspace_provisioned and not found.user_provisioned:
        return refused("not_provisioned", _NOT_PROVISIONED)
    return None


class AdmittingChecks:
    """The guard's client. It adds admission to each check, for remembered tokens and open streams.

    An admission is reused while `version` gives the same value. That is the version of the
    directory in the gateway's own engine. A service does not tell its own, so a clock stands in.
    """

    def __init__(self, client: AccountClient, version: Callable[[], object] | None) -> None:
        self._client = client
        self._version = version or (lambda: monotonic() // REMEMBERED_FOR)
        self._admitted: dict[tuple[str, str], object] = {}  # the version, by user and workspace

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)

    async def check(self, caller: Caller, workspace: str, *call: Any, **options: Any) -> Decision:
        decision = await self._client.check(caller, workspace, *call, **options)
        person, version = (decision.user, workspace), self._version()
        if is_permitted(decision) and self._admitted.get(person) != version:
            if refusal := await admission_refusal(self._client, *person):
                raise refusal  # and the guard reports it to the decision log
            if len(self._admitted) >= _MOST_REMEMBERED:
                self._admitted.clear()
            self._admitted[person] = version
        return decision


class AdmittingClient:
    """The client of the pages, on which a workspace is closed to those whom it does not admit.

    If the gateway serves one `workspace`, every other is closed to everyone. Their people may come
    from another provider, where the same id is someone else's.

    Consent offers only the memberships of `who_am_i`, so it needs no rule of its own.
    """

    def __init__(self, client: AdminClient, workspace: str) -> None:
        self._client, self._workspace = client, workspace

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)

    async def who_am_i(self, caller: Caller, workspace: str = "") -> WhoAmIResponse:
        me = await self._client.who_am_i(caller, workspace)
        for held in list(me.memberships):
            name = held.workspace
            if self._is_foreign(name) or await admission_refusal(self._client, me.user, name):
                me.memberships.remove(held)
        return me

    async def call(self, method: Any, request: Any, *, timeout: float | None = None) -> Any:
        workspace, admin = getattr(request, "workspace", ""), getattr(request, "on_behalf_of", None)
        if self._is_foreign(workspace):
            if isinstance(request, WhoAmIRequest):
                return WhoAmIResponse(workspace_noun="workspace")
            refusal = one_workspace_only().refusal
            raise AdminRefused(refusal) if admin else _failed(refusal.message)
        if isinstance(request, ListApiKeysRequest):
            request.workspace = self._workspace or workspace
        elif isinstance(request, CreateApiKeyRequest):
            if await self._refusal(request.user, workspace):
                raise _failed(_NOT_PROVISIONED)
        elif admin and (found := await self._refusal(admin.user, workspace)):
            raise AdminRefused(found.refusal)
        response = await self._client.call(method, request, timeout=timeout)
        if isinstance(request, ListConnectedAppsRequest):
            for app in [app for app in response.apps if all(map(self._is_foreign, app.workspaces))]:
                response.apps.remove(app)
        return response

    def _is_foreign(self, workspace: str) -> bool:
        return bool(self._workspace) and workspace not in ("", self._workspace)

    async def _refusal(self, user: str, workspace: str) -> Refused | None:
        """Leaves a stranger to the service, whose refusal does not say that a workspace exists."""
        if refusal := await admission_refusal(self._client, user, workspace):
            me = await self._client.who_am_i(Caller(user))
            if any(held.workspace == workspace for held in me.memberships):
                return refusal
        return None


def _failed(why: str) -> RolegateError:
    """Returns an error that the pages show beside a form."""
    return RolegateError(why, StatusCode.FAILED_PRECONDITION)
