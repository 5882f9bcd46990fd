"""Sets up either client's gRPC channel: TLS, the caller token, options and the API version."""

import re
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import grpc

from rolegate.common.api_version import versioned
from rolegate.common.sockets import is_loopback

DEFAULT_TARGET = "127.0.0.1:50051"
DEFAULT_TIMEOUT = 5.0

# After a failure the next call waits this long for a connection. That is longer than the pause
# between attempts, so the first call after the service returns gets through.
RECONNECT_WAIT = 0.5

_OPTIONS = (
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 250),
    # An attempt to connect that gets no answer is given up after this long.
    ("grpc.min_reconnect_backoff_ms", 5_000),
    # A connection that has received nothing for 5 s is pinged, and closed after 5 s more. gRPC's
    # core times the answer by ping_timeout, which is a minute by default, and TCP by the other.
    ("grpc.keepalive_time_ms", 5_000),
    ("grpc.keepalive_timeout_ms", 5_000),
    ("grpc.http2.ping_timeout_ms", 5_000),
    ("grpc.keepalive_permit_without_calls", 1),
    # The probe's pings have that time limit too, and their answers queue behind a large message.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 4 * 1024 * 1024),  # the window, which the probe would widen
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.max_receive_message_length", 64 * 1024 * 1024),
    ("grpc.use_local_subchannel_pool", 1),
    # With no retry policy, gRPC sends again only a call that the service never saw, such as one
    # that began just as its connection was retired.
    ("grpc.enable_retries", 1),
    ("grpc.service_config_disable_resolution", 1),
)


@dataclass(frozen=True, slots=True, kw_only=True)
class Tls:
    """The PEM files for a TLS connection. With no `ca`, the roots that gRPC ships are trusted."""

    ca: str | Path | None = None
    cert: str | Path | None = None
    key: str | Path | None = None

    def __post_init__(self) -> None:
        if (self.cert is None) != (self.key is None):
            raise ValueError("a client certificate needs both `cert` and `key`")


def credentials(
    target: str, tls: Tls | None, unsafe_plaintext: bool
) -> grpc.ChannelCredentials | None:
    """Returns None for plaintext. Raises ValueError if plaintext would leave this machine."""
    if tls is not None:
        ca, key, cert = (Path(p).read_bytes() if p else None for p in (tls.ca, tls.key, tls.cert))
        return grpc.ssl_channel_credentials(ca, key, cert)
    if not (unsafe_plaintext or is_local(target)):
        raise ValueError(
            f"{target} is not on this machine, so tokens and verdicts would travel in the clear: "
            "use TLS, or allow unsafe plaintext if something else encrypts the connection"
        )
    return None


def metadata(token: str | None) -> tuple[tuple[str, str], ...]:
    if token is None:
        return ()
    if not re.fullmatch(r"[!-~]+", token):
        raise ValueError("the caller token must be printable ASCII, with no spaces")
    return (("authorization", f"Bearer {token}"),)


def connect(api: ModuleType, target: str, credentials: grpc.ChannelCredentials | None) -> Any:
    """Returns a channel of `api`, which is `grpc` or `grpc.aio`."""
    # gRPC would hand even a loopback connection, and so the token, to the environment's proxy.
    options = (*_OPTIONS, ("grpc.enable_http_proxy", int(not is_local(target))))
    if credentials:
        return api.secure_channel(target, credentials, options)
    return api.insecure_channel(target, options)


class VersionedChannel:
    """Wraps a channel for stubs, so that every RPC states this front end's API version."""

    def __init__(self, channel: grpc.Channel | grpc.aio.Channel) -> None:
        self._channel = channel

    def __getattr__(self, kind: str) -> Any:
        """A stub calls `unary_unary`, `stream_stream` and so on, once for each of its methods."""
        return lambda path, **settings: getattr(self._channel, kind)(versioned(path), **settings)


def is_local(target: str) -> bool:
    """Returns whether a target is on this machine, in any of gRPC's notations for targets."""
    scheme, _, rest = target.partition(":")
    if scheme in ("unix", "unix-abstract"):
        return True
    addresses = [target]
    if scheme in ("ipv4", "ipv6"):
        addresses = rest.lstrip("/").split(",")
    elif scheme == "dns":  # dns://SERVER/HOST is not local, since that server could say anything
        addresses = [re.sub(r"^(///|/(?!/))", "", rest)]
    return all(is_loopback(_host(address)) for address in addresses)


def _host(address: str) -> str:
    parts = re.fullmatch(r"(?:\[(.+)\]|([^:]+))(?::\w+)?", address)
    return parts[1] or parts[2] if parts else address
