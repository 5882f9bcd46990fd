"""`rolegate gateway run`."""

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Literal

import typer

from rolegate.cli.shared.options import flag
from rolegate.model.errors import Error

File = Annotated[Path, typer.Argument(help="The gateway.toml.", metavar="FILE")]
LogLevel = Annotated[
    Literal["info", "warning", "error"],
    flag("--log-level", "Log only messages of this level or above."),
]

_NEEDED = "mcp jinja2 jwt authlib uvicorn httptools uvloop jiter orjson scim2_models"


def run(file: File, log_level: LogLevel = "info") -> None:
    """Serve the MCP servers of FILE at one URL, with sign-in, the console and SCIM.

    A change to FILE, its lock or its secrets is taken up within about a second, or at once on
    SIGHUP. If one is broken, the last good one stays in force. On SIGTERM or SIGINT, running calls
    get ten seconds to finish.
    """
    if not all(map(find_spec, _NEEDED.split())):
        raise Error("the gateway needs more packages: install rolegate with its extra, [gateway]")
    from rolegate.gateway.main import run_gateway

    run_gateway(file, log_level)
