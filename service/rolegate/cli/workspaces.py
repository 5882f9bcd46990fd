"""`rolegate workspaces`."""

from typing import Annotated

import typer

from rolegate.cli.shared.admin import PAGE, Actor, Editor, acting, print_change, print_pages
from rolegate.cli.shared.connection import Connection, connected
from rolegate.cli.shared.options import Json, flag
from rolegate.cli.shared.output import agreed
from rolegate.model.names import quoted
from rolegate.server.tokens import Level
from rolegate.v1 import workspace_pb2 as pb
from rolegate.v1.common_pb2 import ACCESS_WRITE

workspaces = typer.Typer(no_args_is_help=True)


@workspaces.command("list")
@connected(Level.ADMIN)
def list_workspaces(connection: Connection, json: Json = False) -> None:
    """List the workspaces that have rules."""
    request = pb.ListWorkspacesRequest(page_size=PAGE)
    print_pages(
        connection.pages(connection.client.admin.ListWorkspaces, request),
        "workspaces",
        json,
        ["WORKSPACE", "MEMBERS", "RULES"],
        lambda one: [one.name, str(one.member_count), str(one.rule_count)],
    )


@workspaces.command("create")
@connected(Level.ACCOUNT)
def create_workspace(
    connection: Connection,
    workspace: str,
    owner: str,
    address: Annotated[
        list[str] | None,
        flag("--address ADDRESS", "Give the owner write access to this address. May be repeated."),
    ] = None,
    actor: Actor = "",
    json: Json = False,
) -> None:
    """Create a workspace with its first owner."""
    request = pb.CreateWorkspaceRequest(workspace=workspace, owner=owner, actor=acting(actor))
    for pattern in address or ():
        request.addresses.add(address=pattern, access=ACCESS_WRITE)
    print_change(connection.call(connection.client.admin.CreateWorkspace, request), json)


@workspaces.command("delete")
@connected(Level.ADMIN, delegable=True)
def delete_workspace(
    editor: Editor,
    workspace: str,
    yes: Annotated[bool, flag("--yes", "Do not ask for confirmation.")] = False,
) -> None:
    """Delete a workspace's rules, keys and app access. Exits 1 if you do not confirm."""
    if not (yes or agreed(f"Delete {quoted(workspace)}, with its rules, keys and app access?")):
        raise typer.Exit(1)
    editor.change(
        editor.client.admin.DeleteWorkspace, pb.DeleteWorkspaceRequest(workspace=workspace)
    )
