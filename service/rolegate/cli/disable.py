"""`rolegate disable` and `rolegate enable`."""

from typing import Annotated

import typer

from rolegate.cli.shared.admin import Editor
from rolegate.cli.shared.connection import connected
from rolegate.cli.shared.options import flag
from rolegate.model.catalog import Kind
from rolegate.server.tokens import Level
from rolegate.v1 import admin_pb2 as pb
from rolegate.v1 import policy_pb2

Name = Annotated[str, typer.Argument(help="The tool's name in the catalog.")]
OfKind = Annotated[Kind, flag("--kind", "Whether NAME is a tool, a prompt or a resource.")]


@connected(Level.ADMIN)
def disable(
    editor: Editor,
    name: Name,
    reason: Annotated[str, flag("--reason TEXT", "The reason to show to callers who are refused.")],
    kind: OfKind = "tool",
) -> None:
    """It stays off until `rolegate enable`, even if you apply a new catalog."""
    request = pb.DisableToolRequest(name=name, kind=_number(kind), reason=reason)
    editor.change(editor.client.admin.DisableTool, request)


@connected(Level.ADMIN)
def enable(editor: Editor, name: Name, kind: OfKind = "tool") -> None:
    request = pb.EnableToolRequest(name=name, kind=_number(kind))
    editor.change(editor.client.admin.EnableTool, request)


def _number(kind: Kind) -> policy_pb2.Kind.ValueType:
    return policy_pb2.Kind.Value(f"KIND_{kind.upper()}")
