"""The contents of `gateway.toml`, with its secrets read and its paths made absolute."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, SecretStr

from rolegate.app.logs.stray_output import stderr_for_children
from rolegate.gateway.setting_values import (
    Command,
    File,
    Headers,
    Secret,
    TextOrSecret,
    Variables,
    Words,
)

if TYPE_CHECKING:
    from rolegate.mcp.proxy.upstream.settings import UpstreamSettings

_Count = Annotated[int, Field(ge=1)]
_Text = Annotated[str, Field(min_length=1)]  # an empty value never stands for the default
_Log = Annotated[
    _Text | None, BeforeValidator(lambda v: "database" if v is True else None if v is False else v)
]


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class SignIn(_Table):
    issuer: _Text
    client_id: _Text
    client_secret: Secret | None = None
    user_claim: _Text = "sub"
    groups_claim: _Text | None = None
    groups_separator: _Text | None = None
    scopes: Words | None = None  # to request; by default, the usual ones that it supports
    audience: Words = []
    jwt_scopes: Literal["narrow", "ignore"] = "narrow"


class Server(_Table):
    command: Command = Field(default=[], repr=False)  # an argument may hold a secret
    env: Variables = {}
    url: TextOrSecret = Field(default="", repr=False)  # may hold a secret, unless there is `auth`
    headers: Headers = {}
    auth: Literal["identity", "oauth"] | None = None
    client_id: _Text | None = None  # with "oauth", for a server that registers no clients itself
    client_secret: Secret | None = None
    scopes: Words | None = None
    issuer: _Text | None = None  # the only authorization server to use; it may be an internal one
    shared: bool = False
    max_upstreams: _Count = 1000
    idle_seconds: Annotated[float, Field(ge=0.1, allow_inf_nan=False)] = 600
    max_message_mib: _Count = 32
    discover: bool = True
    unsafe_unlocked: bool = False
    unsafe_any_folder: bool = False
    unsafe_plaintext: bool = False
    cwd: File | None = None  # where the command starts; by default, beside the file

    def source(self, folder: Path) -> "UpstreamSettings":
        """Returns how to reach this server. A command starts in `folder`, unless there is `cwd`."""
        from rolegate.mcp.proxy.upstream.settings import MEBIBYTE, UpstreamSettings

        return UpstreamSettings(
            stderr=stderr_for_children(),
            command=self.command,
            url=self.url,
            headers={name: value.get_secret_value() for name, value in self.headers.items()},
            discover=self.discover,
            largest_message=self.max_message_mib * MEBIBYTE,
            env={name: value.get_secret_value() for name, value in self.env.items()},
            folder=str(self.cwd or folder),
        )


class TopTable(_Table):
    url: _Text = ""  # as clients know it, with no last slash; empty means http:// and `listen`
    listen: str = "127.0.0.1:8000"
    tls_cert: File | None = None
    tls_key: File | None = None
    unsafe_plaintext: bool = False  # beyond loopback, behind a balancer that ends TLS
    allow_origins: Words = []
    workspace: _Text = ""
    policies: File | None = None
    rules: Literal["files", "database"] = "files"
    database: TextOrSecret | None = Field(default=None, repr=False)  # None only with `server`
    decision_log: _Log = "database"  # or an absolute path; the file may say false
    decision_log_objects: bool = False
    decision_retention_days: int | None = None
    server: _Text | None = None
    server_token: Secret | None = None  # the service's account token
    server_tls: bool = False
    server_ca: File | None = None
    client_cert: File | None = None  # to present to the service
    client_key: File | None = None
    unsafe_server_plaintext: bool = False
    secret_key: Secret | None = None  # by default, gateway.key beside the file
    metrics_token: Secret | None = None
    webhook_url: Secret | None = None  # told of each call that waits for approval
    webhook_secret: Secret | None = None
    sign_in: SignIn | None = None
    servers: dict[str, Server] = {}


class Settings(TopTable):
    file: Path  # the file itself; the lock is beside it
    secret_files: list[Path] = []  # those that its secrets were read from
    secrets: list[SecretStr] = []  # all that were read, to keep them out of what is printed

    @property
    def lock_file(self) -> Path:
        return self.file.with_suffix(".lock")

    @property
    def key_file(self) -> Path:
        return self.file.with_suffix(".key")

    @property
    def env_file(self) -> Path:
        """Holds the variables of secrets that the environment does not set."""
        return self.file.with_suffix(".env")

    def holds_secret(self, text: str) -> bool:
        """Looks for each secret that is too long to be there by chance."""
        return any(each.get_secret_value() in text for each in self.secrets if len(each) >= 16)

    def redacted(self, text: str) -> str:
        """Returns a server's text without the secrets that it repeats."""
        values = (secret.get_secret_value() for secret in self.secrets)
        for value in sorted((each for each in values if len(each) > 3), key=len, reverse=True):
            text = text.replace(value, "…")
        return text
