"""TLS for an event loop's server whose certificate can be renewed while it runs."""

import ssl
from collections.abc import Callable
from typing import Any


def renewing(newest: Callable[[], ssl.SSLContext]) -> ssl.SSLContext:
    """A context that hands each new connection to `newest()`, with its rules for clients too."""

    class Renewing(ssl.SSLContext):
        def wrap_bio(self, *arguments: Any, **settings: Any) -> ssl.SSLObject:
            return newest().wrap_bio(*arguments, **settings)

    return Renewing(ssl.PROTOCOL_TLS_SERVER)
