"""The service's settings. Creating them raises Error if they are inconsistent or unsafe."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from rolegate.app.logs.common import LogSettings
from rolegate.app.webhook import Webhook
from rolegate.model.errors import Error
from rolegate.server.listeners import Certificates, Listener, Pem
from rolegate.server.tokens import Level, TokenSource, source_of


def configured_webhook(console_url: str | None) -> Webhook | None:
    """Returns the webhook that the environment names. It has no flags, which `ps` would show."""
    url, secret = source_of("ROLEGATE_WEBHOOK_URL"), source_of("ROLEGATE_WEBHOOK_SECRET")
    if not (url or secret or console_url):
        return None
    if not (url and secret):
        raise Error("a webhook needs both ROLEGATE_WEBHOOK_URL and ROLEGATE_WEBHOOK_SECRET")
    try:
        return Webhook(url.whole().strip(), secret.whole().strip(), console_url or "")
    except ValueError as error:
        raise Error(str(error)) from None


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
    webhook: Webhook | None = None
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
