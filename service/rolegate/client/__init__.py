"""What a front end imports to call rolegate. No verdict is ever cached."""

from rolegate.client._async import AsyncClient
from rolegate.client._channel import Tls
from rolegate.client._errors import AdminRefused, InvalidRequest, RolegateError, Unavailable
from rolegate.client._sync import Client
from rolegate.client._values import Caller, Decision

__all__ = [
    "AdminRefused",
    "AsyncClient",
    "Caller",
    "Client",
    "Decision",
    "InvalidRequest",
    "RolegateError",
    "Tls",
    "Unavailable",
]
