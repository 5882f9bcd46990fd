"""Reduces a URL to its origin, since a grant names only an origin.

The grammar is narrow on purpose. If two parsers could find different hosts in a URL, it is
rejected.
"""

import re
from ipaddress import ip_address

from rolegate.model import addresses, limits
from rolegate.model.errors import Malformed
from rolegate.model.names import ANY, quoted

_DEFAULT_PORTS = {"http": 80, "https": 443, "ws": 80, "wss": 443}
_ORIGIN = r"(?P<scheme>(?i:https?|wss?))://{host}(?::(?P<port>[0-9]{{1,5}}))?"
_URL = re.compile(
    _ORIGIN.format(host=r"(?P<host>[\w.-]++|\[[0-9A-Fa-f:]++\])") + r"(?:[/?#][^\\ ]*+)?", re.ASCII
).fullmatch
_PATTERN = re.compile(
    _ORIGIN.format(host=r"(?P<wide>\*\.)?(?P<host>[^/:@\[]++|\[[0-9A-Fa-f:]++\])")
    + r"(?(port)|(?P<any_port>:\*)?)/?",
    re.ASCII,
).fullmatch
# A browser reads a host that ends in a number as an IPv4 address, even 0x7f.1 or 2130706433.
_ENDS_IN_A_NUMBER = re.compile(r"(?:^|\.)(?:[0-9]++|0x[0-9a-f]*+)$").search


def origin(given: object) -> str | None:
    """Returns SCHEME://HOST, with :PORT unless that is the default. Returns None if invalid."""
    if not isinstance(given, str) or len(given) > limits.OBJECT_TEXT or not given.isprintable():
        return None
    parts = _URL(given)
    return _canonical(parts) if parts else None


def pattern(text: str) -> str:
    if text == ANY:
        return text
    if (parts := _PATTERN(text)) and (canonical := _canonical(parts)):
        if not parts["wide"]:
            return canonical + (parts["any_port"] or "")
        if not (_is_ip(parts["host"]) or parts["any_port"]):
            return canonical.replace("://", "://*.")
    raise Malformed(
        f"{quoted(text)} is not https://HOST, https://HOST:*, https://*.HOST or *; "
        "a grant has no path or user",
        plain=f"{quoted(text)} is not a site without a path, as in https://example.com",
    )


def patterns_over(canonical: str) -> list[str]:
    scheme, _, rest = canonical.partition("://")
    found = [canonical]
    if rest and ANY not in rest:
        host, _, port = rest.rpartition(":")
        found.append(f"{scheme}://{host if host and port.isdigit() else rest}:*")
    elif rest.endswith(":*"):
        return [canonical, ANY]
    while rest := rest.partition(".")[2]:
        found.append(f"{scheme}://*.{rest}")
    return [*found, ANY]


def _canonical(parts: re.Match[str]) -> str | None:
    scheme, host = parts["scheme"].lower(), _host(parts["host"])
    port = int(parts["port"] or _DEFAULT_PORTS[scheme])
    if host is None or not 0 < port < 2**16:
        return None
    return f"{scheme}://{host}" + ("" if port == _DEFAULT_PORTS[scheme] else f":{port}")


def _host(text: str) -> str | None:
    if not _is_ip(text):
        return addresses.domain(text)
    try:
        address = ip_address(text.strip("[]"))
    except ValueError:
        return None
    if address.version == 4:
        return str(address)
    # Python versions disagree on how to spell an IPv4 address inside an IPv6 one.
    return None if address.ipv4_mapped else f"[{address}]"


def _is_ip(host: str) -> bool:
    return host.startswith("[") or _ENDS_IN_A_NUMBER(host.lower()) is not None
