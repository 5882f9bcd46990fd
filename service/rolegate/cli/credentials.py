"""`keys` and `apps`: AccountService from a shell."""

import re
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any

import typer

from rolegate.cli.asking import Scopes
from rolegate.cli.connection import Connection, connected
from rolegate.cli.managing import PAGE, Actor, acting, moment, print_pages
from rolegate.cli.options import Json, flag
from rolegate.cli.output import errors, print_json
from rolegate.core.errors import Error
from rolegate.server.tokens import Level
from rolegate.v1 import account_pb2 as pb

Addresses = Annotated[
    list[str] | None,
    flag("--address", "Narrow the owner's addresses to this. May be repeated.", metavar="ADDRESS"),
]
ExpiresIn = Annotated[
    str | None, flag("--expires-in", "Such as 90d, 12h or 15m. Default: never.", metavar="TIME")
]

_UNITS = {"d": "days", "h": "hours", "m": "minutes"}
_REACH = ["SCOPES", "ADDRESSES", "EXPIRES"]

keys = typer.Typer(help="List and change API keys.", no_args_is_help=True)
apps = typer.Typer(help="List and change connected apps.", no_args_is_help=True)


def register(app: typer.Typer) -> None:
    app.add_typer(keys, name="keys")
    app.add_typer(apps, name="apps")


@keys.command("list")
@connected(Level.ACCOUNT)
def list_keys(connection: Connection, user: str, json: Json = False) -> None:
    """List a user's keys."""
    request = pb.ListApiKeysRequest(user=user, page_size=PAGE)
    print_pages(
        connection.pages(connection.client.accounts.ListApiKeys, request),
        "keys",
        json,
        ["ID", "NAME", "WORKSPACE", *_REACH],
        lambda key: [key.id, key.name, key.workspace, *_reach_cells(key)],
    )


@keys.command("create")
@connected(Level.ACCOUNT)
def create_key(
    connection: Connection,
    user: str,
    workspace: str,
    name: str,
    scope: Scopes = None,
    address: Addresses = None,
    expires_in: ExpiresIn = None,
    actor: Actor = "",
    json: Json = False,
) -> None:
    """Make a key, and print its secret."""
    reach = _reach(scope, address, expires_in)
    made = _call(
        connection, "CreateApiKey", actor, user=user, workspace=workspace, name=name, **reach
    )
    _print_secret(made, json, f"Made {made.key.id}.")


@keys.command("rotate")
@connected(Level.ACCOUNT)
def rotate_key(
    connection: Connection, user: str, key_id: str, actor: Actor = "", json: Json = False
) -> None:
    """Give a key a new secret, and end the old one."""
    made = _call(connection, "RotateApiKey", actor, user=user, id=key_id)
    _print_secret(made, json, "The old secret has ended.")


@keys.command("revoke")
@connected(Level.ACCOUNT)
def revoke_key(
    connection: Connection, user: str, key_id: str, actor: Actor = "", json: Json = False
) -> None:
    """Delete a key, named by its id or its secret."""
    gone = _call(connection, "RevokeApiKey", actor, user=user, id=key_id)
    _print(gone, json, "Revoked." if gone.changed else "Nothing to revoke: no such key of theirs.")


@keys.command("revoke-user")
@connected(Level.ACCOUNT)
def revoke_user(connection: Connection, user: str, actor: Actor = "", json: Json = False) -> None:
    """Delete all of a user's keys, connected apps and tokens."""
    gone = _call(connection, "RevokeUser", actor, user=user)
    _print(gone, json, f"Revoked {gone.keys} key(s) and {gone.apps} app(s).")


@apps.command("list")
@connected(Level.ACCOUNT)
def list_apps(connection: Connection, user: str, json: Json = False) -> None:
    """List a user's connected apps."""
    request = pb.ListConnectedAppsRequest(user=user, page_size=PAGE)
    print_pages(
        connection.pages(connection.client.accounts.ListConnectedApps, request),
        "apps",
        json,
        ["APP", "NAME", "WORKSPACES", "TOKENS", *_REACH],
        lambda a: [a.app, a.name, ", ".join(a.workspaces), str(a.token_count), *_reach_cells(a)],
    )


@apps.command("approve")
@connected(Level.ACCOUNT)
def approve_app(
    connection: Connection,
    user: str,
    app: str,
    workspace: list[str],
    name: Annotated[str, flag("--name", "What the app is called.", metavar="TEXT")] = "",
    scope: Scopes = None,
    address: Addresses = None,
    expires_in: ExpiresIn = None,
    actor: Actor = "",
    json: Json = False,
) -> None:
    """Approve an app for a user, replacing any earlier approval."""
    fields = {"user": user, "app": app, "name": name, "workspaces": workspace}
    approved = _call(
        connection, "ApproveApp", actor, **fields, **_reach(scope, address, expires_in)
    )
    _print(approved, json, "Approved.")


@apps.command("token")
@connected(Level.ACCOUNT)
def issue_token(
    connection: Connection,
    user: str,
    app: str,
    scope: Scopes = None,
    expires_in: ExpiresIn = None,
    actor: Actor = "",
    json: Json = False,
) -> None:
    """Issue a token for an approved app, and print it."""
    reach = _reach(scope, None, expires_in)
    _print_secret(
        _call(connection, "IssueAppToken", actor, user=user, app=app, **reach), json, "Issued."
    )


@apps.command("revoke")
@connected(Level.ACCOUNT)
def revoke_app(
    connection: Connection, user: str, app: str, actor: Actor = "", json: Json = False
) -> None:
    """Delete an approval and all its tokens."""
    gone = _call(connection, "RevokeApp", actor, user=user, app=app)
    _print(gone, json, "Revoked." if gone.changed else "Nothing to revoke: no such app of theirs.")


def _call(connection: Connection, method: str, actor: str, **fields: Any) -> Any:
    request = getattr(pb, f"{method}Request")(actor=acting(actor), **fields)
    return connection.call(getattr(connection.client.accounts, method), request)


def _reach(
    scopes: list[str] | None, addresses: list[str] | None, expires_in: str | None
) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    if scopes:
        fields["scopes"] = {"permissions": scopes}
    if addresses:
        fields["address_allowlist"] = {"addresses": addresses}
    if expires_in is not None:
        if not (span := re.fullmatch(r"([0-9]{1,6})([dhm])", expires_in)):
            raise Error("--expires-in takes a number and a unit, such as 90d, 12h or 15m")
        fields["expire_time"] = datetime.now(UTC) + timedelta(**{_UNITS[span[2]]: int(span[1])})
    return fields


def _reach_cells(credential: pb.ApiKey | pb.ConnectedApp) -> list[str]:
    scopes = ", ".join(credential.scopes.permissions) or "none"
    addresses = ", ".join(credential.address_allowlist.addresses) or "none"
    return [
        scopes if credential.HasField("scopes") else "as the role",
        addresses if credential.HasField("address_allowlist") else "as the user",
        moment(credential.expire_time) if credential.HasField("expire_time") else "never",
    ]


def _print(response: object, json: bool, words: str) -> None:
    if json:
        print_json(response)
    else:
        print(words)


def _print_secret(response: Any, json: bool, words: str) -> None:
    """Standard output holds the secret alone, for a script to keep."""
    if not json:
        errors.print(f"{words} This secret cannot be shown again:")
    _print(response, json, response.token)
