"""`roles`, `members`, `addresses` and `history`: AdminService from a shell."""

import getpass
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import Annotated, Any, Literal

import typer
from google.protobuf.timestamp_pb2 import Timestamp

from rolegate.cli.asking import access_word
from rolegate.cli.connection import Connection, connected
from rolegate.cli.options import Json, flag
from rolegate.cli.output import out, print_json, print_table
from rolegate.core.names import ROLE_PREFIX, printable
from rolegate.server.tokens import Level
from rolegate.v1 import admin_pb2 as pb
from rolegate.v1 import common_pb2

PAGE = 1000

Actor = Annotated[
    str,
    flag("--actor", "Who makes the change, for the history. Default: your login.", metavar="NAME"),
]
IfRevision = Annotated[
    str | None,
    flag("--if-revision", "Only if the workspace is unchanged since then.", metavar="REVISION"),
]
OnlyUser = Annotated[str, flag("--user", "Only this user.", metavar="USER")]
AnyWorkspace = Annotated[str, typer.Argument(help="A workspace, or '*' for all of them.")]
Permissions = Annotated[
    list[str] | None, flag("--permission", "A permission. May be repeated.", metavar="PERMISSION")
]
Includes = Annotated[
    list[str] | None, flag("--include", "A role to include. May be repeated.", metavar="ROLE")
]

roles = typer.Typer(help="List and change roles.", no_args_is_help=True)
members = typer.Typer(help="List and change who holds which role.", no_args_is_help=True)
addresses = typer.Typer(help="List and change who may use which address.", no_args_is_help=True)


def register(app: typer.Typer) -> None:
    for name, group in (("roles", roles), ("members", members), ("addresses", addresses)):
        app.add_typer(group, name=name)
    app.command()(history)


@roles.command("list")
@connected(Level.ADMIN)
def list_roles(connection: Connection, workspace: AnyWorkspace = "*", json: Json = False) -> None:
    """List the roles that apply in a workspace."""
    request = pb.ListRolesRequest(workspace=workspace, page_size=PAGE)
    print_pages(
        connection.pages(connection.client.admin.ListRoles, request),
        "roles",
        json,
        ["ROLE", "WORKSPACE", "INCLUDES", "PERMISSIONS"],
        lambda role: [
            role.name,
            role.workspace,
            ", ".join(role.includes),
            ", ".join(role.permissions),
        ],
    )


@roles.command("create")
@connected(Level.ADMIN)
def create_role(
    connection: Connection,
    role: str,
    workspace: AnyWorkspace,
    permission: Permissions = None,
    include: Includes = None,
    actor: Actor = "",
    if_revision: IfRevision = None,
    json: Json = False,
) -> None:
    """Define a role."""
    fields = _definition(role, permission, include)
    _change(connection, "CreateRole", workspace, actor, if_revision, json, **fields)


@roles.command("update")
@connected(Level.ADMIN)
def update_role(
    connection: Connection,
    role: str,
    workspace: AnyWorkspace,
    permission: Permissions = None,
    include: Includes = None,
    in_addition: Annotated[
        bool, flag("--in-addition", "Set what one workspace adds to a role that all share.")
    ] = False,
    actor: Actor = "",
    if_revision: IfRevision = None,
    json: Json = False,
) -> None:
    """Replace a role's definition."""
    fields = _definition(role, permission, include) | {"in_addition": in_addition}
    _change(connection, "UpdateRole", workspace, actor, if_revision, json, **fields)


@roles.command("delete")
@connected(Level.ADMIN)
def delete_role(
    connection: Connection,
    role: str,
    workspace: AnyWorkspace,
    heir: Annotated[
        str, flag("--move-members-to", "The role that its members get.", metavar="ROLE")
    ] = "",
    actor: Actor = "",
    if_revision: IfRevision = None,
    json: Json = False,
) -> None:
    """Delete a role."""
    fields = {"name": _bare(role), "move_members_to": _bare(heir)}
    _change(connection, "DeleteRole", workspace, actor, if_revision, json, **fields)


@members.command("list")
@connected(Level.ADMIN)
def list_members(
    connection: Connection, workspace: str, user: OnlyUser = "", json: Json = False
) -> None:
    """List a workspace's members."""
    request = pb.ListMembersRequest(workspace=workspace, user=user, page_size=PAGE)
    pages = connection.pages(connection.client.admin.ListMembers, request)
    print_pages(pages, "members", json, ["USER", "ROLES"], lambda m: [m.user, ", ".join(m.roles)])


@members.command("set")
@connected(Level.ADMIN)
def set_member(
    connection: Connection,
    user: str,
    workspace: str,
    role: list[str],
    actor: Actor = "",
    if_revision: IfRevision = None,
    json: Json = False,
) -> None:
    """Give a user exactly these roles."""
    held = map(_bare, role)
    _change(connection, "SetMember", workspace, actor, if_revision, json, user=user, roles=held)


@members.command("remove")
@connected(Level.ADMIN)
def remove_member(
    connection: Connection,
    user: str,
    workspace: str,
    actor: Actor = "",
    if_revision: IfRevision = None,
    json: Json = False,
) -> None:
    """Remove a user's roles, addresses, keys and app access in a workspace."""
    _change(connection, "RemoveMember", workspace, actor, if_revision, json, user=user)


@addresses.command("list")
@connected(Level.ADMIN)
def list_addresses(
    connection: Connection, workspace: str, user: OnlyUser = "", json: Json = False
) -> None:
    """List a workspace's address grants."""
    request = pb.ListAddressesRequest(workspace=workspace, user=user, page_size=PAGE)
    print_pages(
        connection.pages(connection.client.admin.ListAddresses, request),
        "addresses",
        json,
        ["USER", "ADDRESS", "ACCESS"],
        lambda grant: [grant.user, grant.address, access_word(grant.access)],
    )


@addresses.command("grant")
@connected(Level.ADMIN)
def grant_address(
    connection: Connection,
    user: str,
    workspace: str,
    address: str,
    access: Literal["read", "write"],
    actor: Actor = "",
    if_revision: IfRevision = None,
    json: Json = False,
) -> None:
    """Set a user's access to an address, '*@DOMAIN' or '*'."""
    number = common_pb2.Access.Value(f"ACCESS_{access.upper()}")
    fields = {"user": user, "address": address, "access": number}
    _change(connection, "GrantAddress", workspace, actor, if_revision, json, **fields)


@addresses.command("revoke")
@connected(Level.ADMIN)
def revoke_address(
    connection: Connection,
    user: str,
    workspace: str,
    address: str,
    actor: Actor = "",
    if_revision: IfRevision = None,
    json: Json = False,
) -> None:
    """Remove one grant. A wider grant that covers the address stays."""
    fields = {"user": user, "address": address}
    _change(connection, "RevokeAddress", workspace, actor, if_revision, json, **fields)


@connected(Level.ADMIN)
def history(
    connection: Connection,
    workspace: Annotated[str, flag("--workspace", "Only this workspace.", metavar="NAME")] = "",
    user: OnlyUser = "",
    limit: Annotated[int, flag("--limit", "How many changes.", min=1, max=10**9, metavar="N")] = 50,
    json: Json = False,
) -> None:
    """Show who changed what, newest first."""
    request = pb.ListHistoryRequest(workspace=workspace, user=user, page_size=min(limit, PAGE))
    pages = connection.pages(connection.client.admin.ListHistory, request)
    entries = list(islice((entry for page in pages for entry in page.entries), limit))
    if json:
        print_json({"entries": entries})
        return
    for entry in entries:
        by = f"{entry.actor} ({entry.caller})" if entry.actor else entry.caller
        where = entry.workspace and f" in {entry.workspace}"
        title = f"{moment(entry.time)}  {entry.action}{where} by {by}, revision {entry.revision}"
        out.print(printable(title, 1000), style="bold")
        for sign, lines, colour in (("-", entry.removed, "red"), ("+", entry.added, "green")):
            for line in lines:
                out.print(f"  {sign} {printable(line, 2000)}", style=colour)


def print_pages(
    pages: Iterable[Any],
    field: str,
    json: bool,
    header: Sequence[str],
    row: Callable[[Any], Sequence[str]],
) -> None:
    first, *rest = pages
    for page in rest:
        getattr(first, field).extend(getattr(page, field))
    first.ClearField("next_page_token")
    if json:
        print_json(first)
    else:
        print_table(header, map(row, getattr(first, field)))


def moment(time: Timestamp) -> str:
    return f"{time.ToDatetime():%Y-%m-%d %H:%M:%S}Z"


def acting(actor: str) -> str:
    try:
        return actor or getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return ""


def _definition(
    role: str, permissions: list[str] | None, includes: list[str] | None
) -> dict[str, Any]:
    return {"name": _bare(role), "permissions": permissions, "includes": map(_bare, includes or ())}


def _bare(role: str) -> str:
    return role.removeprefix(ROLE_PREFIX)


def _change(
    connection: Connection,
    method: str,
    workspace: str,
    actor: str,
    if_revision: str | None,
    json: bool,
    **fields: Any,
) -> None:
    request = getattr(pb, f"{method}Request")(
        workspace=workspace, actor=acting(actor), if_revision=if_revision, **fields
    )
    outcome = connection.call(getattr(connection.client.admin, method), request)
    if json:
        print_json(outcome)
    else:
        print(
            f"{'Changed' if outcome.changed else 'Nothing to change'}; revision {outcome.revision}."
        )
