"""`rolegate scim`."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Annotated

import typer

from rolegate.cli.shared.admin import Reader, Writer, admin_command
from rolegate.cli.shared.connection import connected
from rolegate.cli.shared.options import Command, flag
from rolegate.cli.shared.output import agreed, moment, warn
from rolegate.model.errors import NotFound
from rolegate.model.scim import UserIdAttribute
from rolegate.model.wording import counted
from rolegate.server.listeners import Listener
from rolegate.server.tokens import Level
from rolegate.v1 import scim_pb2

if TYPE_CHECKING:
    from rolegate.gateway.settings import Settings

scim = typer.Typer(no_args_is_help=True)

TokenId = Annotated[str, typer.Argument(help="As `rolegate scim list` shows it.")]


def _operator_command(name: str) -> Callable[[Command], Command]:
    return lambda command: scim.command(name)(connected(Level.ADMIN)(command))


@_operator_command("token")
def token(
    writer: Writer,
    workspace: str,
    user_id: Annotated[
        UserIdAttribute,
        flag("--user-id", "The attribute that equals the user id which your front ends send."),
    ],
    name: Annotated[str, flag("--name TEXT", "A label, such as the provider's name.")] = "",
    prefix: Annotated[
        list[str] | None, flag("--prefix TEXT", "Reach only ids that start so. Repeatable.")
    ] = None,
    domain: Annotated[
        list[str] | None, flag("--domain DOMAIN", "Reach only ids at this mail domain. Repeatable.")
    ] = None,
) -> None:
    """Make a token for an identity provider, and print its secret."""
    request = scim_pb2.CreateScimTokenRequest(
        workspace=workspace, name=name, user_id_attribute=user_id, prefixes=prefix, domains=domain
    )
    response = writer.send(writer.client.admin.CreateScimToken, request)
    writer.print(response, response.secret)
    warn(f"Made {response.token.id}. Its secret is not shown again.", style="")
    if writer.settings:
        warn(_gateway_address(writer.settings, workspace), style="")
    for warning in response.warnings:
        warn(warning)


@admin_command(scim, "list")
def list_tokens(reader: Reader, workspace: str) -> None:
    """List a workspace's tokens, and count its SCIM users and groups."""
    request = scim_pb2.GetScimStatusRequest(workspace=workspace)
    found = reader.call(reader.client.admin.GetScimStatus, request)
    header = ["ID", "NAME", "USER ID", "ONLY", "CREATED", "LAST USED"]
    reader.print(found, header, _rows(found.tokens))
    users, groups = counted(found.user_count, "user"), counted(found.group_count, "group")
    warn(f"SCIM has {users} and {groups} in {workspace}.", style="")


@_operator_command("rotate")
def rotate(writer: Writer, workspace: str, id: TokenId) -> None:
    """Give a token a new secret, and print it. The old one stops working at once."""
    request = scim_pb2.RotateScimTokenRequest(workspace=workspace, id=id)
    response = writer.send(writer.client.admin.RotateScimToken, request)
    writer.print(response, response.secret)


@_operator_command("revoke")
def revoke(writer: Writer, workspace: str, id: TokenId) -> None:
    """Delete a token, by its id or its secret. People and groups stay as they are."""
    request = scim_pb2.RevokeScimTokenRequest(workspace=workspace, id=id)
    response = writer.send(writer.client.admin.RevokeScimToken, request)
    if not response.changed:
        raise NotFound(f"{workspace} has no such SCIM token")
    writer.print(response, "Revoked.")


@_operator_command("disconnect")
def disconnect(
    writer: Writer,
    workspace: str,
    yes: Annotated[bool, flag("--yes", "Do not ask first.")] = False,
) -> None:
    """Delete a workspace's SCIM tokens, users and groups. It shows what goes, and asks first."""
    request = scim_pb2.DisconnectScimRequest(workspace=workspace, dry_run=not yes)
    gone = writer.send(writer.client.admin.DisconnectScim, request)
    if not gone.ListFields():
        writer.print(gone, f"SCIM has nothing in {workspace}.")
        return
    for line in _effects(gone):
        warn(line, style="")
    if not yes:
        if not agreed(f"Disconnect SCIM from {workspace}?"):
            raise typer.Exit(1)
        request.dry_run = False
        gone = writer.send(writer.client.admin.DisconnectScim, request)
    writer.print(gone, f"Disconnected SCIM from {workspace}.")


def _gateway_address(settings: "Settings", workspace: str) -> str:
    from rolegate.gateway.endpoints import public_url, scim_url

    if settings.server:
        return "This gateway's service serves SCIM, at /WORKSPACE/scim/v2 of its --http address."
    url = public_url(settings, Listener.parse(settings.listen))
    return f"Give your provider this URL: {scim_url(url, workspace)}"


def _effects(gone: scim_pb2.DisconnectScimResponse) -> list[str]:
    users, groups = counted(gone.user_count, "SCIM user"), counted(gone.group_count, "SCIM group")
    return [
        f"This deletes {counted(gone.token_count, 'token')}, {users} and {groups}.",
        f"It ends {counted(gone.membership_count, 'group membership')}. Whoever has no other role "
        "loses access, and their keys and apps go on hold.",
        f"Front ends can assert {counted(gone.managed_name_count, 'group name')} again.",
        "Suspensions, rules, names and emails stay.",
    ]


def _rows(tokens: Iterable[scim_pb2.ScimToken]) -> Iterable[list[str]]:
    for one in tokens:
        only = [f"{prefix}*" for prefix in one.prefixes] + [f"*@{name}" for name in one.domains]
        used = moment(one.last_use_time) if one.HasField("last_use_time") else "never"
        yield [
            one.id,
            one.name,
            one.user_id_attribute,
            " ".join(only),
            moment(one.create_time),
            used,
        ]
