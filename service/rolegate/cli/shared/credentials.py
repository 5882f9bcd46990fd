"""What `keys` and `apps` share."""

import re
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any

from rolegate.cli.shared.admin import acting, moment
from rolegate.cli.shared.connection import Connection
from rolegate.cli.shared.options import flag
from rolegate.cli.shared.output import errors, print_json
from rolegate.model.errors import Error
from rolegate.v1 import account_pb2 as pb

Addresses = Annotated[
    list[str] | None,
    flag("--address", "Narrow the owner's addresses to this. May be repeated.", metavar="ADDRESS"),
]

ExpiresIn = Annotated[
    str | None, flag("--expires-in", "Such as 90d, 12h or 15m. Default: never.", metavar="TIME")
]

_UNITS = {"d": "days", "h": "hours", "m": "minutes"}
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
        if not (span := re.fullmatch(r"([0-9]{1,6})([dhm])", expires_in)):
            raise Error("--expires-in takes a number and a unit, such as 90d, 12h or 15m")
        fields["expire_time"] = datetime.now(UTC) + timedelta(**{_UNITS[span[2]]: int(span[1])})
    return fields


def restriction_cells(credential: pb.ApiKey | pb.ConnectedApp) -> list[str]:
    scopes = ", ".join(credential.scopes.permissions) or "none"
    addresses = ", ".join(credential.address_allowlist.addresses) or "none"
    return [
        scopes if credential.HasField("scopes") else "as the role",
        addresses if credential.HasField("address_allowlist") else "as the user",
        moment(credential.expire_time) if credential.HasField("expire_time") else "never",
    ]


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
