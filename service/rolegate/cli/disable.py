"""`rolegate disable` and `rolegate enable`."""

from typing import Annotated

import typer

from rolegate.cli.shared.admin import Actor, IfRevision, change
from rolegate.cli.shared.connection import Connection, connected
from rolegate.cli.shared.options import Json, flag
from rolegate.model.catalog import Kind
from rolegate.server.tokens import Level

Name = Annotated[str, typer.Argument(help="As the catalog writes it.")]
OfKind = Annotated[Kind, flag("--kind", "What NAME names.")]


@connected(Level.ADMIN)
def disable(
    connection: Connection,
    name: Name,
    reason: Annotated[
        str, flag("--reason", "What those who are refused are told.", metavar="TEXT")
    ],
    kind: OfKind = "tool",
    actor: Actor = "",
    if_revision: IfRevision = None,
    json: Json = False,
) -> None:
    fields = {"name": name, "kind": f"KIND_{kind.upper()}", "reason": reason}
    change(connection, "DisableTool", None, actor, if_revision, json, **fields)


@connected(Level.ADMIN)
def enable(
    connection: Connection,
    name: Name,
    kind: OfKind = "tool",
    actor: Actor = "",
    if_revision: IfRevision = None,
    json: Json = False,
) -> None:
    fields = {"name": name, "kind": f"KIND_{kind.upper()}"}
    change(connection, "EnableTool", None, actor, if_revision, json, **fields)
