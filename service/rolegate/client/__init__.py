"""What a front end imports to call rolegate. No verdict is ever cached."""

from rolegate.client._async import AsyncClient
from rolegate.client._errors import AdminRefused, InvalidRequest, RolegateError, Unavailable
from rolegate.client._sync import Client
from rolegate.client._values import Caller, Decision
from rolegate.client._workspace_admin import AsyncWorkspaceAdmin, WorkspaceAdmin
from rolegate.client.channel import Tls

__all__ = [
    "AdminRefused",
    "AsyncClient",
    "AsyncWorkspaceAdmin",
    "Caller",
    "Client",
    "Decision",
    "InvalidRequest",
    "RolegateError",
    "Tls",
    "Unavailable",
    "WorkspaceAdmin",
]
