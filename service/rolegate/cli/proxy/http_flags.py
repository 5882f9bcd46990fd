"""The flags with which `proxy` serves HTTP."""

from __future__ import annotations

import ssl
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rolegate.cli.shared import upstreams
from rolegate.cli.shared.options import flag
from rolegate.cli.shared.output import errors
from rolegate.model.errors import Error
from rolegate.model.names import quoted
from rolegate.server.listeners import Certificates, Listener

if TYPE_CHECKING:
    from rolegate.mcp.proxy.auth import Issuer, ScopeMode
    from rolegate.mcp.proxy.web import Http

Listen = Annotated[
    str | None,
    flag(
        "--http",
        "Serve MCP over HTTP at /mcp, instead of stdio. Callers need a token.",
        metavar="HOST:PORT",
    ),
]
PublicUrl = Annotated[
    str | None,
    flag(
        "--public-url",
        "The URL at which clients reach /mcp, such as through a load balancer.",
        metavar="URL",
    ),
]
AllowOrigin = Annotated[
    list[str] | None,
    flag(
        "--allow-origin",
        "Allow browser requests from this origin (CORS). May be repeated.",
        metavar="ORIGIN",
    ),
]
Cert = Annotated[
    Path | None,
    flag("--http-cert", "Serve HTTPS, with this certificate (PEM).", metavar="FILE", exists=True),
]
Key = Annotated[
    Path | None,
    flag("--http-key", "The private key of --http-cert (PEM).", metavar="FILE", exists=True),
]
Plaintext = Annotated[
    bool,
    flag(
        "--unsafe-http-plaintext",
        "Allow --http on a non-loopback address without TLS, as behind a load balancer that "
        "handles TLS.",
    ),
]


@contextmanager
def listening(
    address: str,
    *,
    public_url: str | None,
    origins: Sequence[str],
    cert: Path | None,
    key: Path | None,
    plaintext: bool,
    issuer: Issuer | None,
    scopes: ScopeMode,
) -> Iterator[tuple[Http, Callable[[], None]]]:
    """Checks the flags and opens the port. Yields the settings, and a function to print the URL."""
    from rolegate.mcp.proxy.web import Http

    listener = Listener.parse(address)
    if listener.path:
        raise Error("--http is HOST:PORT, such as 127.0.0.1:8000")
    tls = _tls(cert, key) if cert or key else None
    if not listener.is_local:
        if not (cert or plaintext):
            raise Error("beyond loopback, --http needs --http-cert or --unsafe-http-plaintext")
        if not public_url:
            raise Error("beyond loopback, --http needs --public-url")
    if public_url:
        upstreams.check_url("--public-url", public_url, plaintext=True)
    origins = [_origin(origin) for origin in origins]
    with listener.bind() as bound:
        bound.listen()
        listener = replace(listener, port=bound.getsockname()[1])
        url = f"{'https' if cert else 'http'}://{listener}/mcp"
        settings = Http(
            listener=bound,
            url=public_url or url,
            local=not public_url,
            tls=tls,
            origins=origins,
            issuer=issuer,
            scopes=scopes,
            metrics_token=upstreams.bearer("ROLEGATE_METRICS_TOKEN"),
        )
        yield settings, partial(errors.print, f"Serving {url}")


def _origin(text: str) -> str:
    from pydantic import AnyUrl

    from rolegate.pages.urls import origin_of

    with suppress(ValueError):
        url = AnyUrl(text)
        origin = origin_of(url)
        if url.host and not {"*", ","} & set(url.host) and str(url).removesuffix("/") == origin:
            return origin
    raise Error(
        f"--allow-origin {quoted(text)} is not one origin, such as https://app.example, "
        "with no path and no wildcard"
    )


def _tls(cert: Path | None, key: Path | None) -> Callable[[], ssl.SSLContext]:
    """Returns a function that gives the TLS context, and reloads it when the files change."""
    from rolegate.mcp._failures import logger

    if not (cert and key):
        raise Error("give both --http-cert and --http-key")
    certificates = Certificates(cert, key)

    def newest() -> ssl.SSLContext:
        certificates.follow(partial(logger.error, "the last good certificate stays in use: %s"))
        return certificates.context

    return newest
