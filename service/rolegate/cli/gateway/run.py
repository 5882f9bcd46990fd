"""`rolegate gateway run`."""

from typing import Annotated, Literal

from rolegate.cli.shared.options import GatewayFile, flag, require_gateway

LogLevel = Annotated[
    Literal["info", "warning", "error"],
    flag("--log-level", "Log only messages of this level or above."),
]


def run(file: GatewayFile, log_level: LogLevel = "info") -> None:
    """Serve the MCP servers of FILE at one URL, with sign-in, the console and SCIM.

    A change to FILE, its lock or its secrets is taken up within about a second, or at once on
    SIGHUP. If one is broken, the last good one stays in force. On SIGTERM or SIGINT, running calls
    get ten seconds to finish.
    """
    require_gateway()
    from rolegate.gateway.main import run_gateway

    run_gateway(file, log_level)
