"""Checks the values that both `gateway.toml` and the flags of `proxy` and `scan` can give.

Each function raises Error. `setting` is the key or flag, for the message.
"""

import re
from contextlib import suppress
from urllib.parse import urlsplit

from pydantic import AnyHttpUrl, AnyUrl

from rolegate.common.sockets import is_loopback
from rolegate.model.errors import Error
from rolegate.model.names import quoted

is_variable = re.compile("[A-Za-z_][A-Za-z0-9_.-]*").fullmatch
is_header = re.compile("[A-Za-z0-9_-]+").fullmatch
is_header_value = re.compile("[ -~]+").fullmatch
is_own_header = re.compile(
    "(?i)accept(-encoding)?|content-.*|mcp-.*|last-event-id|transfer-encoding"
).fullmatch


def check_url(
    setting: str, url: str, *, plaintext: bool, fix: str = "use https, or pass --unsafe-plaintext"
) -> None:
    """Accepts https, and http on loopback or with `plaintext`."""
    try:
        AnyHttpUrl(url)  # as the SDK will read it
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or not url.isprintable() or " " in url:
        raise Error(f"{setting} must be an http or https URL")
    if parts.scheme == "http" and not (plaintext or is_loopback(parts.hostname or "")):
        raise Error(f"{setting} is on another machine: {fix}")


def origin(setting: str, text: str) -> str:
    """Returns the origin as a browser writes it."""
    from rolegate.pages.urls import origin_of

    with suppress(ValueError):
        url = AnyUrl(text)
        found = origin_of(url)
        if url.host and not {"*", ","} & set(url.host) and str(url).removesuffix("/") == found:
            return found
    raise Error(
        f"{setting} {quoted(text)} is not one origin, such as https://app.example, "
        "with no path and no wildcard"
    )


def check_header(setting: str, name: str) -> None:
    if is_own_header(name):
        raise Error(f"{setting} cannot be {name}, which the protocol sets")


def check_variable(setting: str, name: str) -> None:
    if name.upper().startswith("ROLEGATE_"):
        raise Error(f"{setting} cannot be {name}, which is for rolegate alone")


def check_key(setting: str, key: str) -> None:
    if len(key) < 32:
        raise Error(f"{setting} must have at least 32 characters")
