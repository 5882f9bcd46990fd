"""What `keys`, `apps` and `credentials` share."""

from typing import Annotated

from rolegate.cli.shared.admin import end_after, moment
from rolegate.cli.shared.options import flag
from rolegate.cli.shared.output import errors, print_json
from rolegate.v1 import account_pb2 as pb
from rolegate.v1.common_pb2 import AddressAllowlist, Hold
from rolegate.v1.workspace_pb2 import Credential

Addresses = Annotated[
    list[str] | None,
    flag("--address ADDRESS", "Allow only this address, if the owner may use it. May be repeated."),
]

RESTRICTION_COLUMNS = ["SCOPES", "ADDRESSES", "EXPIRES"]


def restrict(
    request: pb.CreateApiKeyRequest | pb.ApproveAppRequest | pb.IssueAppTokenRequest,
    scopes: list[str] | None,
    expires_in: str | None,
) -> None:
    """Puts --scope and --expires-in into the request, if they were given."""
    if scopes:
        request.scopes.permissions.extend(scopes)
    if expires_in is not None:
        request.expire_time.FromDatetime(end_after(expires_in))


def allowlist(addresses: list[str] | None) -> AddressAllowlist | None:
    return AddressAllowlist(addresses=addresses) if addresses else None


def restriction_cells(credential: pb.ApiKey | pb.ConnectedApp | Credential) -> list[str]:
    scopes = ", ".join(credential.scopes.permissions) or "none"
    addresses = ", ".join(credential.address_allowlist.addresses) or "none"
    return [
        scopes if credential.HasField("scopes") else "as the role",
        addresses if credential.HasField("address_allowlist") else "as the user",
        moment(credential.expire_time) if credential.HasField("expire_time") else "never",
    ]


def hold_cell(hold: Hold) -> str:
    return f"{hold.id} since {moment(hold.time)}" if hold.id else "no"


def print_outcome(response: object, json: bool, words: str) -> None:
    if json:
        print_json(response)
    else:
        print(words)


def print_secret(
    response: pb.CreateApiKeyResponse | pb.RotateApiKeyResponse | pb.IssueAppTokenResponse,
    json: bool,
    words: str,
) -> None:
    """Prints only the secret on standard output, so that a script can capture it."""
    if not json:
        errors.print(f"{words} This secret cannot be shown again:")
    print_outcome(response, json, response.token)
