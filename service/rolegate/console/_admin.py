"""Sends the pages' requests to AdminService."""

from typing import Any

from rolegate.client import Caller
from rolegate.client.interface import AdminClient
from rolegate.client.requests import admin_request, describe, fill_caller
from rolegate.console._paging import PAGE, Paging
from rolegate.console._words import labels_of
from rolegate.v1 import policy_pb2

_TIMEOUT = 30.0  # a change to a large group takes longer than a check may


class Admin:
    """Sends each request on behalf of one caller, so the service applies that caller's rights."""

    def __init__(self, client: AdminClient, caller: Caller) -> None:
        self.client = client
        self._caller = caller

    async def ask(self, method: str, /, **fields: object) -> Any:
        return await self.send(method, admin_request(method, **fields))

    async def send(self, method: str, request: Any) -> Any:
        self._sign(request)
        return await self.client.call(getattr(self.client.admin, method), request, timeout=_TIMEOUT)

    async def workspaces(self, paging: Paging) -> list[tuple[str, str]]:
        """Returns one page of the workspaces to choose from, each with a short description."""
        request = describe(policy_pb2.WhoAmIRequest, self._caller, "")
        me = await self.client.call(self.client.policy.WhoAmI, request)
        found = paging.of(me.memberships, lambda held: held.workspace)
        return [(held.workspace, ", ".join(held.roles)) for held in found]

    def _sign(self, request: Any) -> None:
        request.ClearField("on_behalf_of")  # a request for several pages is sent several times
        fill_caller(request.on_behalf_of, self._caller)


async def permission_labels(client: AdminClient) -> dict[str, str]:
    listed = await client.call(client.policy.ListPermissions, policy_pb2.ListPermissionsRequest())
    return labels_of(listed.permissions)


class Operator(Admin):
    """Sends requests with the full rights of the client's token. Used by `rolegate console`."""

    async def workspaces(self, paging: Paging) -> list[tuple[str, str]]:
        listed = paging.note(await self.ask("ListWorkspaces", **paging.fields(PAGE)))
        counts = ((one.name, one.member_count) for one in listed.workspaces)
        return [(name, f"{count:,} member{'s' * (count != 1)}") for name, count in counts]

    def _sign(self, request: Any) -> None:
        if hasattr(request, "actor"):
            request.actor = self._caller.user
