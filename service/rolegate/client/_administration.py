"""The methods for a product's admin screens, which every client and engine has."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from rolegate.client._values import Caller
from rolegate.client._workspace_admin import (
    Access,
    AsyncWorkspaceAdmin,
    WorkspaceAdmin,
    access_name,
    blocking,
    pages,
)
from rolegate.client.requests import admin_request
from rolegate.v1 import workspace_pb2


class AsyncAdministration:
    def on_behalf_of(self, caller: Caller, workspace: str) -> AsyncWorkspaceAdmin:
        """Administers a workspace as far as this caller may. It needs the account token."""
        return AsyncWorkspaceAdmin(self._send, caller, workspace)

    async def create_workspace(
        self,
        workspace: str,
        owner: str,
        *,
        addresses: Mapping[str, Access] | None = None,
        objects: Mapping[tuple[str, str], Access] | None = None,
    ) -> bool:
        """Starts a workspace with its first owner. It needs the account token.

        `addresses` maps patterns to the owner's access, and `objects` maps (kind, pattern). If the
        name is taken, the error's code is ALREADY_EXISTS. A repeat of this call returns False.
        """
        request = admin_request(
            "CreateWorkspace",
            workspace=workspace,
            owner=owner,
            addresses=[
                {"address": pattern, "access": access_name(access)}
                for pattern, access in (addresses or {}).items()
            ],
            objects=[
                {"kind": kind, "object": pattern, "access": access_name(access)}
                for (kind, pattern), access in (objects or {}).items()
            ],
        )
        return bool((await self._send("CreateWorkspace", request)).changed)

    async def list_workspaces(self) -> list[workspace_pb2.Workspace]:
        """Every workspace. It needs the admin token; `who_am_i` gives one person's."""
        request = admin_request("ListWorkspaces")
        return list((await pages(self._send, "ListWorkspaces", request, "workspaces")).workspaces)

    async def _send(self: Any, method: str, request: Any) -> Any:
        return await self.call(getattr(self.admin, method), request)


class Administration:
    """`AsyncAdministration` for a blocking client."""

    def on_behalf_of(self, caller: Caller, workspace: str) -> WorkspaceAdmin:
        """Administers a workspace as far as this caller may. It needs the account token."""
        return WorkspaceAdmin(self._async.on_behalf_of(caller, workspace))

    create_workspace = blocking(AsyncAdministration.create_workspace)
    list_workspaces = blocking(AsyncAdministration.list_workspaces)

    @property
    def _async(self) -> AsyncAdministration:
        return _ByBlockingClient(self)


class _ByBlockingClient(AsyncAdministration):
    def __init__(self, client: Any) -> None:
        self._client = client

    async def _send(self, method: str, request: Any) -> Any:
        return self._client.call(getattr(self._client.admin, method), request)
