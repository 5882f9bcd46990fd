"""What every outgoing HTTP client shares."""

import os
import ssl
from functools import lru_cache

import httpx2


def tls_context() -> ssl.SSLContext:
    """Returns one context for all clients, since each would load every trusted certificate."""
    return _trusting(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))


@lru_cache(1)
def _trusting(*paths: str | None) -> ssl.SSLContext:
    return httpx2.create_ssl_context()  # it reads the two variables itself
