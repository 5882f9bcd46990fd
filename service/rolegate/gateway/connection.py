"""Opens what the gateway's settings name: its own engine or a service, and its secret key."""

import os
from pathlib import Path
from typing import Any

import platformdirs

from rolegate.client import AsyncClient, Tls
from rolegate.client.channel import is_local
from rolegate.embedded import AsyncEngine, Engine, Webhook
from rolegate.gateway.checks import check_key
from rolegate.gateway.settings import Settings
from rolegate.model.errors import Error
from rolegate.server.tokens import Level, TokenSource, generate_token, least_token


class CommandEngine(Engine):
    """The engine of a command with --gateway. It also starts while the policy folder is invalid.

    A running gateway keeps its last good policy then, so revoking and suspending must still work.
    Whatever needs the rules fails.
    """

    _needs_policy = False


def open_client(settings: Settings) -> AsyncEngine | AsyncClient:
    try:
        if settings.server is None:
            return AsyncEngine(**engine_arguments(settings), webhook=webhook_of(settings))
        state = Path(os.environ.get("ROLEGATE_STATE") or platformdirs.user_state_path("rolegate"))
        return AsyncClient(**client_arguments(settings, Level.ACCOUNT, state))
    except ValueError as error:
        raise Error(str(error)) from None


def engine_arguments(settings: Settings) -> dict[str, Any]:
    names = "policies rules database decision_log decision_log_objects decision_retention_days"
    return {name: getattr(settings, name) for name in names.split()}


def webhook_of(settings: Settings) -> Webhook | None:
    if not (settings.webhook_url and settings.webhook_secret):
        return None
    url, secret = settings.webhook_url, settings.webhook_secret
    console = f"{settings.url}/admin" if settings.url and settings.sign_in else ""
    return Webhook(url.get_secret_value(), secret.get_secret_value(), console)


def client_arguments(settings: Settings, needs: Level, state: Path) -> dict[str, Any]:
    """The token is `server_token` if that is enough, or else the one that any command finds."""
    tls = Tls(ca=settings.server_ca, cert=settings.client_cert, key=settings.client_key)
    token = settings.server_token.get_secret_value() if settings.server_token else None
    if token is None or needs > Level.ACCOUNT:
        token = least_token(needs, state if is_local(settings.server or "") else None) or token
    return {
        "target": settings.server,
        "token": token,
        "tls": tls if settings.server_tls or tls != Tls() else None,
        "unsafe_plaintext": settings.unsafe_server_plaintext,
    }


def read_secret_key(settings: Settings) -> str:
    """Returns `secret_key`, or else the key file's text. On SQLite, it makes that file if need be.

    Any other gateway may have replicas, and with keys of their own they could not read each other's
    cookies or stored tokens.
    """
    if settings.secret_key:
        return settings.secret_key.get_secret_value()
    file = settings.key_file
    if not os.path.lexists(file):
        if not (settings.database or "").startswith("sqlite"):
            raise Error(
                "on PostgreSQL or with `server`, every replica needs the same secret key: make one "
                f"with `openssl rand -hex 32`, and save it as {file}, or put "
                f'secret_key = {{ env = "VARIABLE" }} in {settings.file.name}'
            )
        try:
            generate_token(file)
        except OSError as error:
            fix = f"set secret_key in {settings.file.name}"
            raise Error(f"cannot write {file}: {error.strerror}; {fix}") from None
    key = TokenSource("the secret key", file=file).whole().strip()
    check_key(str(file), key)
    return key
