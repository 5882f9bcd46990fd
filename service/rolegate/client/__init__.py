"""The clients with which a front end calls the rolegate service. They never cache a verdict.

Programs use the names in `__all__`. The rest of rolegate may also import this package's modules,
except for those whose names start with an underscore.
"""

from rolegate.client._async import AsyncClient
from rolegate.client._sync import Client
from rolegate.client._values import Caller, Decision
from rolegate.client.channel import Tls
from rolegate.client.errors import AdminRefused, InvalidRequest, RolegateError, Unavailable
from rolegate.client.workspace_admin import AsyncWorkspaceAdmin, WorkspaceAdmin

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
