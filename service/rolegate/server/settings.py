"""The service's settings. Creating them raises Error if they are inconsistent or unsafe."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from rolegate.app.logs.common import LogSettings
from rolegate.model.errors import Error
from rolegate.server.listeners import Certificates, Listener, Pem
from rolegate.server.tokens import Level, TokenSource


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    listeners: tuple[Listener, ...]
    http: Listener | None = None
    state: Path
    database: str = field(repr=False)
    rules: Literal["files", "database"]
    policies: Path | None  # not read if the rules are in the database
    tokens: dict[Level, TokenSource] = field(repr=False)
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_client_ca: Path | None = None
    proxy_ends_tls: bool = False
    workers: int = 1
    max_connection_age: float = 300  # seconds; 0 is never
    metrics: Listener | None = None
    decision_log: LogSettings | None = None
    otel: bool = False
    log_level: str = "info"

    @property
    def every_listener(self) -> tuple[Listener, ...]:
        return (*self.listeners, self.http) if self.http else self.listeners

    @property
    def exposed(self) -> bool:
        """Whether other machines can reach the service."""
        return self.proxy_ends_tls or not all(listener.is_local for listener in self.every_listener)

    @property
    def policy_is_open(self) -> bool:
        """Whether checks need no token, as on loopback when no front-end token is set."""
        return not self.exposed and Level.FRONTEND not in self.tokens

    def certificates(self, last_good: Pem | None = None) -> Certificates | None:
        if self.tls_cert is None or self.tls_key is None:
            return None
        return Certificates(self.tls_cert, self.tls_key, self.tls_client_ca, last_good)

    def __post_init__(self) -> None:
        if bool(self.tls_cert) != bool(self.tls_key) or (self.tls_client_ca and not self.tls_cert):
            raise Error("TLS needs both --tls-cert and --tls-key")
        if self.metrics and self.metrics.path:
            raise Error("--metrics takes HOST:PORT")
        if self.http and self.http.path:
            raise Error("--http takes HOST:PORT")
        # Workers share ports, so nothing else would stop two protocols from sharing one.
        taken = {other.port for other in (*self.listeners, self.metrics) if other and other.port}
        if self.http and self.http.port in taken:
            raise Error("--http needs a port of its own")
        if not self.exposed:
            return
        if not self.tokens:
            raise Error("a listener beyond loopback needs a token: set ROLEGATE_FRONTEND_TOKEN")
        if not (self.tls_cert or self.proxy_ends_tls):
            raise Error(
                "a listener beyond loopback needs TLS: give --tls-cert and --tls-key, "
                "or --unsafe-proxy-ends-tls if a proxy in front ends it"
            )
