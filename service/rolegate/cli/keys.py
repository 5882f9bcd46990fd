"""`rolegate keys`."""

import typer

from rolegate.cli.shared.admin import PAGE, Actor, ExpiresIn, acting, print_pages
from rolegate.cli.shared.call_flags import Scopes
from rolegate.cli.shared.connection import Connection, connected
from rolegate.cli.shared.credentials import (
    RESTRICTION_COLUMNS,
    Addresses,
    allowlist,
    hold_cell,
    print_outcome,
    print_secret,
    restrict,
    restriction_cells,
)
from rolegate.cli.shared.options import Json
from rolegate.cli.shared.scope_warnings import warn_of_scopes
from rolegate.server.tokens import Level
from rolegate.v1 import account_pb2 as pb

keys = typer.Typer(no_args_is_help=True)


@keys.command("list")
@connected(Level.ACCOUNT)
def list_keys(connection: Connection, user: str, json: Json = False) -> None:
    """List a user's keys."""
    request = pb.ListApiKeysRequest(user=user, page_size=PAGE)
    print_pages(
        connection.pages(connection.client.accounts.ListApiKeys, request),
        "keys",
        json,
        ["ID", "NAME", "WORKSPACE", *RESTRICTION_COLUMNS, "ON HOLD"],
        lambda key: [key.id, key.name, key.workspace, *restriction_cells(key), hold_cell(key.hold)],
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
    """Create a key, and print its secret."""
    request = pb.CreateApiKeyRequest(
        user=user,
        workspace=workspace,
        name=name,
        address_allowlist=allowlist(address),
        actor=acting(actor),
    )
    restrict(request, scope, expires_in)
    made = connection.call(connection.client.accounts.CreateApiKey, request)
    print_secret(made, json, f"Made {made.key.id}.")
    warn_of_scopes(connection, scope, user, workspaces=[workspace])


@keys.command("rotate")
@connected(Level.ACCOUNT)
def rotate_key(
    connection: Connection, user: str, key_id: str, actor: Actor = "", json: Json = False
) -> None:
    """Give a key a new secret. The old one stops working."""
    request = pb.RotateApiKeyRequest(user=user, id=key_id, actor=acting(actor))
    made = connection.call(connection.client.accounts.RotateApiKey, request)
    print_secret(made, json, "The old secret has ended.")


@keys.command("revoke")
@connected(Level.ACCOUNT)
def revoke_key(
    connection: Connection, user: str, key_id: str, actor: Actor = "", json: Json = False
) -> None:
    """Delete a key, named by its id or its secret."""
    request = pb.RevokeApiKeyRequest(user=user, id=key_id, actor=acting(actor))
    gone = connection.call(connection.client.accounts.RevokeApiKey, request)
    print_outcome(
        gone, json, "Revoked." if gone.changed else "Nothing to revoke: no such key of theirs."
    )


@keys.command("restore")
@connected(Level.ACCOUNT)
def restore_key(
    connection: Connection, user: str, key_id: str, actor: Actor = "", json: Json = False
) -> None:
    """Let a key that is on hold work again.

    A key goes on hold when its owner stops being a member, for example by a file edit or an expiry.
    """
    request = pb.RestoreApiKeyRequest(user=user, id=key_id, actor=acting(actor))
    done = connection.call(connection.client.accounts.RestoreApiKey, request)
    print_outcome(done, json, "Restored." if done.changed else "Nothing to restore.")


@keys.command("revoke-user")
@connected(Level.ACCOUNT)
def revoke_user(connection: Connection, user: str, actor: Actor = "", json: Json = False) -> None:
    """Delete all of a user's keys, connected apps and tokens."""
    request = pb.RevokeUserRequest(user=user, actor=acting(actor))
    gone = connection.call(connection.client.accounts.RevokeUser, request)
    print_outcome(gone, json, f"Revoked {gone.keys} key(s) and {gone.apps} app(s).")
