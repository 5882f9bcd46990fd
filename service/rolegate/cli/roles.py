"""`rolegate roles`."""

from typing import Annotated, Any

import typer

from rolegate.cli.shared.admin import PAGE, Actor, IfRevision, bare, change, print_pages
from rolegate.cli.shared.connection import Connection, connected
from rolegate.cli.shared.options import Json, flag
from rolegate.client.paging import join_pages
from rolegate.model.errors import Error
from rolegate.model.wording import some_of
from rolegate.server.tokens import Level
from rolegate.v1 import admin_pb2 as pb

AnyWorkspace = Annotated[str, typer.Argument(help="A workspace, or '*' for all of them.")]
Permissions = Annotated[
    list[str] | None, flag("--permission", "A permission. May be repeated.", metavar="PERMISSION")
]
Includes = Annotated[
    list[str] | None, flag("--include", "A role to include. May be repeated.", metavar="ROLE")
]

roles = typer.Typer(no_args_is_help=True)


@roles.command("list")
@connected(Level.ADMIN, delegable=True)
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
@connected(Level.ADMIN, delegable=True)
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
    change(connection, "CreateRole", workspace, actor, if_revision, json, **fields)


@roles.command("update")
@connected(Level.ADMIN, delegable=True)
def update_role(
    connection: Connection,
    role: str,
    workspace: AnyWorkspace,
    permission: Permissions = None,
    include: Includes = None,
    no_permissions: Annotated[
        bool, flag("--no-permissions", "Leave it no permission of its own.")
    ] = False,
    no_includes: Annotated[bool, flag("--no-includes", "Leave it no included role.")] = False,
    in_addition: Annotated[
        bool, flag("--in-addition", "Set what one workspace adds to a role that all share.")
    ] = False,
    actor: Actor = "",
    if_revision: IfRevision = None,
    json: Json = False,
) -> None:
    """Replace a role's definition. It stops if that would empty a list that you did not name."""
    if (permission and no_permissions) or (include and no_includes):
        raise Error("give a list or its --no-… flag, but not both")
    named = {"permissions": permission or no_permissions, "includes": include or no_includes}
    if not all(named.values()):
        request = pb.ListRolesRequest(workspace=workspace, page_size=PAGE)
        listed = join_pages(connection.pages(connection.client.admin.ListRoles, request), "roles")
        found = (
            one for one in listed.roles if (one.name, one.workspace) == (bare(role), workspace)
        )
        present = next(found, pb.Role())
        for field, given in named.items():
            if not given and (dropped := getattr(present, field)):
                raise Error(
                    f"this would drop the role's {field}: {some_of(dropped, 20)}; "
                    f"name those to keep, or pass --no-{field}"
                )
    fields = _definition(role, permission, include) | {"in_addition": in_addition}
    change(connection, "UpdateRole", workspace, actor, if_revision, json, **fields)


@roles.command("delete")
@connected(Level.ADMIN, delegable=True)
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
    fields = {"name": bare(role), "move_members_to": bare(heir)}
    change(connection, "DeleteRole", workspace, actor, if_revision, json, **fields)


def _definition(
    role: str, permissions: list[str] | None, includes: list[str] | None
) -> dict[str, Any]:
    return {"name": bare(role), "permissions": permissions, "includes": map(bare, includes or ())}
