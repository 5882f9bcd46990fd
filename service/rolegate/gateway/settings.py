"""The contents of `gateway.toml`, with its secrets read and its paths made absolute."""

from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, SecretStr

if TYPE_CHECKING:
    from rolegate.mcp.proxy.upstream.settings import UpstreamSettings

# The keys that only a running gateway needs. The others say where the policy is.
SERVING = (
    *("servers", "sign_in", "secret_key", "metrics_token"),
    *("url", "listen", "tls_cert", "tls_key", "allow_origins"),
)
_Count = Annotated[int, Field(ge=1)]


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class SignIn(_Table):
    issuer: str
    client_id: str
    client_secret: SecretStr | None = None
    user_claim: str = "sub"
    groups_claim: str | None = None
    scopes: list[str] | None = None  # to request; by default, the usual ones that it supports
    audience: list[str] = []  # the file may give one string
    jwt_scopes: Literal["narrow", "ignore"] = "narrow"


class Server(_Table):
    command: list[str] = Field(default=[], repr=False)  # an argument may hold a secret
    env: dict[str, SecretStr] = {}  # the file may give plain text, or a secret
    url: str = Field(default="", repr=False)  # may hold a secret, unless there is `auth`
    headers: dict[str, SecretStr] = {}  # by names in lower case
    auth: Literal["identity", "oauth"] | None = None
    client_id: str | None = None  # with "oauth", for a server that registers no clients itself
    client_secret: SecretStr | None = None
    scopes: list[str] | None = None
    issuer: str | None = None  # the only authorization server to use; it may be an internal one
    shared: bool = False
    max_upstreams: _Count = 100
    idle_seconds: Annotated[float, Field(ge=0.1, allow_inf_nan=False)] = 600
    max_message_mib: _Count = 32
    discover: bool = True
    unsafe_unlocked: bool = False
    unsafe_any_folder: bool = False
    unsafe_plaintext: bool = False
    cwd: Path | None = None  # where the command starts; by default, beside the file

    def source(self, folder: Path) -> "UpstreamSettings":
        """Returns how to reach this server. A command starts in `folder`, unless there is `cwd`."""
        from rolegate.mcp.proxy.upstream.settings import MEBIBYTE, UpstreamSettings

        return UpstreamSettings(
            command=self.command,
            url=self.url,
            headers={name: value.get_secret_value() for name, value in self.headers.items()},
            discover=self.discover,
            largest_message=self.max_message_mib * MEBIBYTE,
            env={name: value.get_secret_value() for name, value in self.env.items()},
            folder=str(self.cwd or folder),
        )


class Settings(_Table):
    file: Path  # the file itself; the lock is beside it
    secret_files: list[Path] = []  # those that its secrets were read from
    url: str = ""  # as clients know it, with no last slash; empty means http:// and `listen`
    listen: str = "127.0.0.1:8000"
    tls_cert: Path | None = None
    tls_key: Path | None = None
    unsafe_plaintext: bool = False  # beyond loopback, behind a balancer that ends TLS
    allow_origins: list[str] = []
    workspace: str = ""
    policies: Path | None = None
    rules: Literal["files", "database"] = "files"
    database: str | None = Field(default=None, repr=False)  # None only with `server`
    decision_log: str | None = "database"  # or an absolute path; the file may say false
    decision_log_objects: bool = False
    decision_retention_days: int | None = None
    server: str | None = None
    server_token: SecretStr | None = None  # the service's account token
    server_tls: bool = False
    server_ca: Path | None = None
    client_cert: Path | None = None  # to present to the service
    client_key: Path | None = None
    unsafe_server_plaintext: bool = False
    secret_key: SecretStr | None = None  # by default, gateway.key beside the file
    metrics_token: SecretStr | None = None
    sign_in: SignIn | None = None
    servers: dict[str, Server] = {}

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


def read_settings(file: Path, *, without: Collection[str] = ()) -> Settings:
    """Raises Error, with the place and a fix for each mistake.

    The keys in `without` are read as absent, so their secrets need not be set.
    """
    from rolegate.gateway.settings_file import SettingsFile

    return SettingsFile(file).read(without)
