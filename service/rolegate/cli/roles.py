"""`rolegate roles`."""

from typing import Annotated

import typer

from rolegate.cli.shared.admin import Editor, Reader, admin_command, bare
from rolegate.cli.shared.options import flag
from rolegate.cli.shared.output import access_word
from rolegate.model.errors import Error
from rolegate.model.wording import some_of
from rolegate.v1 import admin_pb2 as pb

AnyWorkspace = Annotated[str, typer.Argument(help="A workspace, or '*' for all of them.")]
Permissions = Annotated[
    list[str] | None, flag("--permission PERMISSION", "A permission for the role. May be repeated.")
]
Includes = Annotated[
    list[str] | None,
    flag("--include ROLE", "Another role whose access this one gets too. May be repeated."),
]

roles = typer.Typer(no_args_is_help=True)


@admin_command(roles, "list")
def list_roles(reader: Reader, workspace: AnyWorkspace = "*") -> None:
    """List the roles that apply in a workspace."""
    request = pb.ListRolesRequest(workspace=workspace)
    found = reader.list_all(reader.client.admin.ListRoles, request, "roles")
    header = ["ROLE", "WORKSPACE", "INCLUDES", "PERMISSIONS"]
    if any(role.objects for role in found.roles):
        header.append("OBJECTS")
    rows = (
        [
            role.name,
            role.workspace,
            ", ".join(role.includes),
            ", ".join(role.permissions),
            _objects(role),
        ][: len(header)]
        for role in found.roles
    )
    reader.print(found, header, rows)


def _objects(role: pb.Role) -> str:
    shown = ", ".join(
        f"{one.kind} {one.object} ({access_word(one.access)})" for one in role.objects
    )
    more = role.object_count - len(role.objects)
    return f"{shown} and {more:,} more" if more else shown


@admin_command(roles, "create")
def create_role(
    editor: Editor,
    role: str,
    workspace: AnyWorkspace,
    permission: Permissions = None,
    include: Includes = None,
) -> None:
    """Define a role."""
    includes = map(bare, include or ())
    request = pb.CreateRoleRequest(
        workspace=workspace, name=bare(role), permissions=permission, includes=includes
    )
    editor.change(editor.client.admin.CreateRole, request)


@admin_command(roles, "update")
def update_role(
    editor: Editor,
    role: str,
    workspace: AnyWorkspace,
    permission: Permissions = None,
    include: Includes = None,
    no_permissions: Annotated[
        bool, flag("--no-permissions", "Remove all of the role's own permissions.")
    ] = False,
    no_includes: Annotated[
        bool, flag("--no-includes", "Remove all of the roles that it includes.")
    ] = False,
    in_addition: Annotated[
        bool,
        flag(
            "--in-addition",
            "For a shared role: set the extra permissions and roles that it has in this workspace.",
        ),
    ] = False,
) -> None:
    """Replace a role's permissions and included roles. Its objects stay.

    Name everything that the role should keep. If it has permissions or included roles and you name
    none, the command stops, unless you pass --no-permissions or --no-includes.
    """
    if (permission and no_permissions) or (include and no_includes):
        raise Error("give a list or its --no-… flag, but not both")
    named = {"permissions": permission or no_permissions, "includes": include or no_includes}
    if not all(named.values()):
        request = pb.ListRolesRequest(workspace=workspace)
        listed = editor.list_all(editor.client.admin.ListRoles, request, "roles").roles
        found = (one for one in listed if (one.name, one.workspace) == (bare(role), workspace))
        present = next(found, pb.Role())
        for field, given in named.items():
            if not given and (dropped := getattr(present, field)):
                raise Error(
                    f"this would drop the role's {field}: {some_of(dropped, 20)}; "
                    f"name those to keep, or pass --no-{field}"
                )
    update = pb.UpdateRoleRequest(
        workspace=workspace,
        name=bare(role),
        permissions=permission,
        includes=map(bare, include or ()),
        in_addition=in_addition,
    )
    editor.change(editor.client.admin.UpdateRole, update)


@admin_command(roles, "delete")
def delete_role(
    editor: Editor,
    role: str,
    workspace: AnyWorkspace,
    move_to: Annotated[
        str, flag("--move-members-to ROLE", "Give the role's members this role instead.")
    ] = "",
) -> None:
    """Delete a role, with the objects that are granted to it."""
    request = pb.DeleteRoleRequest(
        workspace=workspace, name=bare(role), move_members_to=bare(move_to)
    )
    editor.change(editor.client.admin.DeleteRole, request)
