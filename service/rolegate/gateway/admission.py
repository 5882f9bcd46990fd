"""Once SCIM provisions a workspace, the gateway admits only the people whom SCIM has listed.

Otherwise anyone at the provider whose token names a group with a role would get in, although the
company never assigned them, and so would never deactivate them either.
"""

from typing import Any

from grpc import StatusCode

from rolegate.client import AdminRefused, Caller, InvalidRequest, RolegateError
from rolegate.client.interface import AccountClient, AdminClient
from rolegate.mcp._failures import Refused, refused
from rolegate.v1.account_pb2 import CreateApiKeyRequest
from rolegate.v1.policy_pb2 import WhoAmIResponse
from rolegate.v1.profile_pb2 import GetProvisioningRequest

_NOT_PROVISIONED = "your identity provider has not given you access here"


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


class AdmittingClient:
    """The client of the pages, on which a workspace is closed to those whom it does not admit.

    Consent offers only the memberships of `who_am_i`, so it needs no rule of its own.
    """

    def __init__(self, client: AdminClient) -> None:
        self._client = client

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)

    async def who_am_i(self, caller: Caller, workspace: str = "") -> WhoAmIResponse:
        me = await self._client.who_am_i(caller, workspace)
        for held in list(me.memberships):
            if await admission_refusal(self._client, me.user, held.workspace):
                me.memberships.remove(held)
        return me

    async def call(self, method: Any, request: Any, *, timeout: float | None = None) -> Any:
        if isinstance(request, CreateApiKeyRequest):
            if await self._refusal(request.user, request.workspace):
                raise RolegateError(_NOT_PROVISIONED, StatusCode.FAILED_PRECONDITION)
        elif admin := getattr(request, "on_behalf_of", None):
            refusal = await self._refusal(admin.user, request.workspace)
            if refusal:
                raise AdminRefused(refusal.refusal)
        return await self._client.call(method, request, timeout=timeout)

    async def _refusal(self, user: str, workspace: str) -> Refused | None:
        """Leaves a stranger to the service, whose refusal does not say that a workspace exists."""
        if refusal := await admission_refusal(self._client, user, workspace):
            me = await self._client.who_am_i(Caller(user))
            if any(held.workspace == workspace for held in me.memberships):
                return refusal
        return None
