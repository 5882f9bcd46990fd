"""The clients with which a front end calls the rolegate service. They never cache a verdict.

Programs use the names in `__all__`. The rest of rolegate may also import this package's modules,
except for those whose names start with an underscore.
"""

from rolegate.client._clients import AsyncClient, Client
from rolegate.client.channel import Tls
from rolegate.client.errors import AdminRefused, InvalidRequest, RolegateError, Unavailable
from rolegate.client.requests import Caller, Decision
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
