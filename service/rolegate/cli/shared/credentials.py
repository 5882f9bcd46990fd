"""What `keys` and `apps` share."""

from typing import Annotated, Any

from rolegate.cli.shared.admin import acting, end_after, end_word, moment
from rolegate.cli.shared.connection import Connection
from rolegate.cli.shared.options import flag
from rolegate.cli.shared.output import errors, print_json
from rolegate.v1 import account_pb2 as pb
from rolegate.v1.common_pb2 import Hold
from rolegate.v1.workspace_pb2 import Credential

Addresses = Annotated[
    list[str] | None,
    flag("--address", "Narrow the owner's addresses to this. May be repeated.", metavar="ADDRESS"),
]

RESTRICTION_COLUMNS = ["SCOPES", "ADDRESSES", "EXPIRES"]


def call_accounts(connection: Connection, method: str, actor: str, **fields: Any) -> Any:
    request = getattr(pb, f"{method}Request")(actor=acting(actor), **fields)
    return connection.call(getattr(connection.client.accounts, method), request)


def restriction_fields(
    scopes: list[str] | None, addresses: list[str] | None, expires_in: str | None
) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    if scopes:
        fields["scopes"] = {"permissions": scopes}
    if addresses:
        fields["address_allowlist"] = {"addresses": addresses}
    if expires_in is not None:
        fields["expire_time"] = end_after(expires_in)
    return fields


def restriction_cells(credential: pb.ApiKey | pb.ConnectedApp | Credential) -> list[str]:
    scopes = ", ".join(credential.scopes.permissions) or "none"
    addresses = ", ".join(credential.address_allowlist.addresses) or "none"
    return [
        scopes if credential.HasField("scopes") else "as the role",
        addresses if credential.HasField("address_allowlist") else "as the user",
        end_word(credential),
    ]


def hold_cell(hold: Hold) -> str:
    return f"{hold.id} since {moment(hold.time)}" if hold.id else "no"


def print_outcome(response: object, json: bool, words: str) -> None:
    if json:
        print_json(response)
    else:
        print(words)


def print_secret(response: Any, json: bool, words: str) -> None:
    """Standard output holds the secret alone, for a script to keep."""
    if not json:
        errors.print(f"{words} This secret cannot be shown again:")
    print_outcome(response, json, response.token)
