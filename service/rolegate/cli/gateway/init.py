"""`rolegate gateway init`."""

from pathlib import Path
from typing import Annotated

import typer

from rolegate.cli.shared import options
from rolegate.cli.shared.options import flag
from rolegate.model import names

From = Annotated[
    Path, flag("--from FILE", "The MCP settings of Claude Desktop, Claude Code, Cursor or VS Code.")
]
Workspace = Annotated[
    str, flag("--workspace NAME", "The workspace that the gateway serves, such as your company.")
]
Timeout = Annotated[int, flag("--timeout SECONDS", "The time to scan each server in.", min=1)]


def init(
    folder: options.TargetFolder, source: From, workspace: Workspace, timeout: Timeout = 180
) -> None:
    """Write a gateway's files from the servers that an MCP client uses.

    It starts each server in FILE and lists its tools, but calls none of them. It writes
    gateway.toml, gateway.lock, and a policy that grants nothing yet. Secrets go to gateway.env,
    which only you can read. Nothing is written if DIR has one of these files.

    It exits 1 if a server had to be left out. That server is in gateway.toml as a comment.
    """
    options.require_gateway()
    from rolegate.cli.gateway.new_gateway import create

    raise typer.Exit(0 if create(folder, source, names.workspace(workspace), timeout) else 1)
